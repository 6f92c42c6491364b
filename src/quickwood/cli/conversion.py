"""The commands that change a model's format: export and convert."""

from pathlib import Path

import quickwood
from quickwood.cli.printing import Printer, listed
from quickwood.estimators.convert import converted_model
from quickwood.model.files.models import read_model, write_model
from quickwood.runtime.files import atomic_write
from quickwood.runtime.wording import counted


def export(printer: Printer, model: Path, output: Path) -> None:
    if output.suffix.lower() != ".onnx":
        raise ValueError("--output must end in .onnx")
    graph = quickwood.to_onnx(read_model(model))
    with atomic_write(output) as file:
        file.write(graph.SerializeToString())
    inputs, outputs = (
        [end.name for end in ends] for ends in (graph.graph.input, graph.graph.output)
    )
    lines = [f"Wrote {output}", f"  Inputs: {listed(inputs)}", f"  Outputs: {listed(outputs)}"]
    printer.add(lines, output=output, inputs=inputs, outputs=outputs)


def convert(printer: Printer, model: Path, output: Path) -> None:
    converted = converted_model(model)
    write_model(output, converted)
    n_trees = converted.ensemble.n_trees
    printer.add([f"Saved {counted(n_trees, 'tree')} as {output}"], trees=n_trees, output=output)
