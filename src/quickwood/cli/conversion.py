"""The commands that change a model's format: export and convert."""

from pathlib import Path

import quickwood
from quickwood.cli.printing import Printer, counted, listed
from quickwood.estimators.convert import convert_to
from quickwood.estimators.plain import load_plain, plain_class
from quickwood.runtime.files import atomic_write


def export(printer: Printer, model: Path, output: Path) -> None:
    if output.suffix.lower() != ".onnx":
        raise ValueError("--output must end in .onnx")
    graph = quickwood.to_onnx(load_plain(model))
    with atomic_write(output) as file:
        file.write(graph.SerializeToString())
    inputs, outputs = (
        [end.name for end in ends] for ends in (graph.graph.input, graph.graph.output)
    )
    lines = [f"Wrote {output}", f"  Inputs: {listed(inputs)}", f"  Outputs: {listed(outputs)}"]
    printer.add(lines, output=output, inputs=inputs, outputs=outputs)


def convert(printer: Printer, model: Path, output: Path) -> None:
    converted = convert_to(plain_class, model)
    converted.save(output)
    n_trees = converted.ensemble_.n_trees
    printer.add([f"Saved {counted(n_trees, 'tree')} as {output}"], trees=n_trees, output=output)
