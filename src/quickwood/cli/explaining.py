"""The commands that look into a saved model: show, explain and report."""

from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

import quickwood
from quickwood.cli import scoring
from quickwood.cli.model_input import ModelInput, find_target, metadata, open_for
from quickwood.cli.predicting import answer_rows, is_training_file
from quickwood.cli.printing import Printer, counted, listed, printable
from quickwood.cli.summaries import (
    describe_columns,
    describe_importances,
    describe_task,
    fitted_kinds,
)
from quickwood.cli.tables.table import ReadOptions
from quickwood.estimators.plain import load_plain
from quickwood.explain.subject import subject_of
from quickwood.runtime.files import atomic_write

_PICTURES = (".png", ".svg", ".pdf")


def _summarise(printer: Printer, model: Any) -> None:
    line, facts = type(model).__name__, {}
    if ensemble := getattr(model, "ensemble_", None):
        facts = {"trees": ensemble.n_trees, "leaves": len(ensemble.trees.leaf_value)}
        leaves = counted(facts["leaves"], "leaf", "leaves")
        line += f": {counted(ensemble.n_trees, 'tree')}, {leaves}"
    if rows := metadata(model).get("rows"):
        line += f", trained on {counted(rows, 'row')}"
    printer.add([line], estimator=type(model).__name__, trained_rows=rows, **facts)
    describe_columns(printer, fitted_kinds(model))
    describe_task(printer, metadata(model).get("target"), scoring.classes_of(model))
    parameters, defaults = model.get_params(deep=False), type(model)().get_params(deep=False)
    changed = [f"{n}={v!r}" for n, v in parameters.items() if repr(v) != repr(defaults[n])]
    printer.add([f"Parameters: {listed(changed, 50)}"] if changed else [], parameters=parameters)
    describe_importances(printer, model)


def _draw(model: Any, tree: int, limit: dict[str, Any], output: Path) -> None:
    suffix = output.suffix.lower()
    if suffix not in (*_PICTURES, ".dot"):
        raise ValueError(f"--output must end in {', '.join(_PICTURES)} or .dot")
    with atomic_write(output) as file:
        if suffix == ".dot":
            file.write(quickwood.export_graphviz(model, tree=tree, **limit).encode())
        else:
            import matplotlib

            matplotlib.use("Agg")
            figure: Any = quickwood.plot_tree(model, tree=tree, **limit).figure
            figure.savefig(file, format=suffix[1:], bbox_inches="tight")


def show(
    printer: Printer, model: Path, tree: int | None, depth: int | None, output: Path | None
) -> None:
    if tree is None and depth is None and output is None:
        _summarise(printer, quickwood.load(model))  # Only the estimator knows its defaults.
        return
    fitted = load_plain(model)
    if not hasattr(fitted, "ensemble_"):
        raise ValueError(f"a {type(fitted).__name__} has no trees of its own to show")
    if (index := (tree or 1) - 1) >= fitted.ensemble_.n_trees:
        raise ValueError(f"no tree {tree}: the model has {fitted.ensemble_.n_trees:,}")
    limit: dict[str, Any] = {} if depth is None else {"max_depth": depth}
    if output:
        _draw(fitted, index, limit, output)
        printer.add([f"Drew tree {index + 1} in {output}"], tree=index + 1, output=output)
    else:
        text = quickwood.export_text(fitted, index, **limit).rstrip("\n")
        printer.add([text], tree=index + 1, text=text)


def _explain_in_words(model: Any, row: int, file: str, options: ReadOptions) -> str:
    with open_for(model, file, options) as conventions:
        source, n_passed = ModelInput(model, conventions, []), 0
        for block in source.batches(1):
            if row <= n_passed + len(block.lines):
                features = source.features(block.slice(row - n_passed - 1, 1))
                return quickwood.explain_prediction(model, features)
            n_passed += len(block.lines)
    raise ValueError(f"no row {row}: the file has {n_passed:,}")


def explain(model: Path, label: str | None, row: int | None, **given: Any) -> None:
    fitted = load_plain(model)
    if row is not None:
        if label is not None or given["keep"] or given["output"] or given["as_json"]:
            raise ValueError("--row prints words; it takes no --label, --keep, --output or --json")
        print(printable(_explain_in_words(fitted, row, given["file"], given["options"]).rstrip()))
        return
    classes, names = scoring.classes_of(fitted), fitted.schema_.names
    if label is not None and not classes:
        raise ValueError("--label is for classes, not for regression")
    if not hasattr(fitted, "expected_value_"):
        raise ValueError(f"a {type(fitted).__name__} has no exact contributions; try report")
    wanted = None if label is None else scoring.find_label(label, classes)
    labels = pl.Series(classes, strict=False)

    def answer(features: pl.DataFrame) -> dict[str, Any]:
        found, values = scoring.outputs(fitted, features), fitted.shap_values(features)
        base = np.broadcast_to(fitted.expected_value_, (len(found), *values.shape[2:]))
        columns: dict[str, Any] = {"prediction": found}
        if classes:
            chosen = found.argmax(1)
            about = chosen if wanted is None else np.full(len(found), wanted)
            if values.ndim == 3:
                rows = np.arange(len(found))
                values, base = values[rows, :, about], base[rows, about]
            else:
                about = np.full(len(found), len(classes) - 1 if wanted is None else wanted)
                if wanted == 0 and len(classes) == 2:  # The library explains the second class.
                    is_margin = subject_of(fitted).terms()[0][1].link == "logistic"
                    values, base = 0 - values, (0 if is_margin else 1) - base
            columns = {"prediction": labels[chosen], "explained_class": labels[about]}
        parts = zip((f"contribution_{name}" for name in names), values.T, strict=True)
        return {**columns, "base": base, **dict(parts)}

    answer_rows(fitted, answer, len(names) * max(len(classes), 1), **given)


def report(
    printer: Printer, model: Path, file: str, options: ReadOptions, target: str | None, output: Path
) -> None:
    fitted = quickwood.load(model)
    classes, frames, parts = scoring.classes_of(fitted), [], []
    with open_for(fitted, file, options) as conventions:
        target = find_target(fitted, conventions, target)
        source = ModelInput(fitted, conventions, [target])
        for block, labels in source.labelled_batches(target):
            if classes and len(unknown := (labels == len(classes)).arg_true()):
                reason = "is not one of the model's classes; pass --na with it to skip such rows"
                source.cells(block, target).refuse(unknown[0], reason)
            frames.append(source.features(block))
            parts.append(pl.Series(classes, strict=False)[labels] if classes else labels)
    y = pl.concat(parts).alias(target)
    rows: Any = "training" if is_training_file(fitted, file) else "auto"
    quickwood.report(fitted, pl.concat(frames, how="vertical_relaxed"), y, output, rows=rows)
    printer.add(
        [f"Wrote a report on {counted(len(y), 'row')} to {output}"], rows=len(y), output=output
    )
    printer.add_notes(source.notes)
