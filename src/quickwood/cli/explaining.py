"""The commands that explain a saved model on a file: explain and report."""

from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

import quickwood
from quickwood.cli import anomalies
from quickwood.cli.dataset import paired_targets
from quickwood.cli.decisions import find_label, outputs
from quickwood.cli.model_input import ModelInput, find_context, find_target, open_for
from quickwood.cli.predicting import answer_rows, is_training_file
from quickwood.cli.printing import Printer, printable
from quickwood.cli.several import has_several_targets, one_target, target_number
from quickwood.cli.summaries import (
    classes_of,
)
from quickwood.cli.tables.table import ReadOptions
from quickwood.explain.shap.tables import base_values, table_shap
from quickwood.explain.subject import UnexplainableError, subject_of
from quickwood.model.files.models import read_model
from quickwood.model.fitted import FittedModel, fitted_model
from quickwood.runtime.wording import counted


def _explain_in_words(model: FittedModel, row: int, file: str, options: ReadOptions) -> str:
    with open_for(model, file, options) as conventions:
        source, n_passed = ModelInput(model, conventions, []), 0
        for block in source.batches(1):
            if row <= n_passed + len(block.lines):
                features = source.features(block.slice(row - n_passed - 1, 1))
                return quickwood.explain_prediction(model, features)
            n_passed += len(block.lines)
    raise ValueError(f"no row {row}: the file has {n_passed:,}")


def explain(
    model: Path, label: str | None, row: int | None, target: str | None, **given: Any
) -> None:
    fitted = read_model(model)
    if target is not None and not has_several_targets(fitted):
        raise ValueError("--target is for a booster of several targets")
    fitted = one_target(fitted, target)
    if row is not None:
        if label is not None or given["keep"] or given["output"] or given["as_json"]:
            raise ValueError("--row prints words; it takes no --label, --keep, --output or --json")
        print(printable(_explain_in_words(fitted, row, given["file"], given["options"]).rstrip()))
        return
    classes, names = classes_of(fitted), fitted.schema.names
    if label is not None and not classes:
        raise ValueError("--label is for classes, not for regression")
    subject = subject_of(fitted)
    try:
        expected = base_values(subject)
    except UnexplainableError:
        raise ValueError(f"a {subject.kind} has no exact contributions; try report") from None
    wanted = None if label is None else find_label(label, classes)
    labels = pl.Series(classes, strict=False)

    def answer(features: pl.DataFrame) -> dict[str, Any]:
        found, values = outputs(fitted, features), table_shap(subject, features)
        base = np.broadcast_to(expected, (len(found), *values.shape[2:]))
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
                    is_margin = subject.terms()[0][1].link == "logistic"
                    values, base = 0 - values, (0 if is_margin else 1) - base
            columns = {"prediction": labels[chosen], "explained_class": labels[about]}
        parts = zip((f"contribution_{name}" for name in names), values.T, strict=True)
        return {**columns, "base": base, **dict(parts)}

    answer_rows(fitted, answer, len(names) * max(len(classes), 1), **given)


def report(
    printer: Printer,
    model: Path,
    file: str,
    options: ReadOptions,
    target: str | None,
    output: Path,
    validation: Any,
    query: str | None,
    event: str | None,
) -> None:
    estimator = quickwood.load(model)  # The report may fit a copy of it.
    if has_several_targets(fitted_model(estimator)):
        estimator = estimator.for_target(target_number(fitted_model(estimator), target))
    fitted = fitted_model(estimator)
    if fitted.task.name == "anomaly":
        return anomalies.report(
            printer, estimator, output, file=file, options=options, target=target
        )
    classes, frames, parts, contexts = classes_of(fitted), [], [], []
    with open_for(fitted, file, options) as conventions:
        target = find_target(fitted, conventions, target)
        context = find_context(fitted, conventions, query, event)
        source = ModelInput(fitted, conventions, [target, *filter(None, [context])])
        for block, labels in source.labelled_batches(target):
            if classes and len(unknown := (labels == len(classes)).arg_true()):
                reason = "is not one of the model's classes; pass --na with it to skip such rows"
                source.cells(block, target).refuse(unknown[0], reason)
            contexts += [source.context(block, context, target, labels)] if context else []
            frames.append(source.features(block))
            parts.append(pl.Series(classes, strict=False)[labels] if classes else labels)
    y: Any = pl.concat(parts).alias(target)
    if contexts:
        y = paired_targets(fitted.task.name, y, pl.concat(contexts))
    rows: Any = "training" if is_training_file(fitted, file) else "auto"
    quickwood.report(
        estimator,
        pl.concat(frames, how="vertical_relaxed"),
        y,
        output,
        rows=rows,
        validation=validation,
    )
    printer.add(
        [f"Wrote a report on {counted(len(y), 'row')} to {output}"], rows=len(y), output=output
    )
    printer.add_notes(source.notes)
