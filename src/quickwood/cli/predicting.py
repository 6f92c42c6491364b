"""The commands that apply a saved model to a file: predict and evaluate."""

import contextlib
from collections.abc import Callable, Generator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

import quickwood
from quickwood.cli import anomalies
from quickwood.cli.columns import read_weights
from quickwood.cli.dataset import paired_targets
from quickwood.cli.decisions import (
    decision_for,
    outputs,
    positive_remark,
    scorecard_for,
    scored_outputs,
    with_intervals,
)
from quickwood.cli.model_input import (
    ModelInput,
    find_context,
    find_target,
    open_for,
    positional_names,
)
from quickwood.cli.printing import Printer, label_text, note, score_lines
from quickwood.cli.several import has_several_targets, mean_scorecard, one_target, target_names
from quickwood.cli.summaries import classes_of, offset_roles
from quickwood.cli.tables.formats import fingerprint
from quickwood.cli.tables.table import ReadOptions
from quickwood.cli.tables.writing import write_rows
from quickwood.explain.wording import exact
from quickwood.model.files.models import read_model
from quickwood.model.fitted import FittedModel
from quickwood.model.outputs import by_target
from quickwood.model.targets import is_booster
from quickwood.predict import answers as model_answers
from quickwood.predict.answers import offers
from quickwood.predict.offsets import exposures_in
from quickwood.predict.quantiles import model_quantiles
from quickwood.predict.survival import survival_curves
from quickwood.runtime.arrays import Floats
from quickwood.runtime.wording import counted
from quickwood.selection.metrics import SQUARED_ERROR, Scorecard

_FLATTERED = "the model was trained on this file, so these scores flatter it; try cv"
Answer = Callable[[pl.DataFrame], dict[str, Any]]  # Output columns, by name, for some rows.


def answer_rows(
    model: FittedModel,
    answer: Answer,
    width: int,
    file: str,
    options: ReadOptions,
    keep: Sequence[str],
    output: Path | None,
    as_json: bool,
    scheduler: str | None = None,
) -> None:
    """Write one row for each row of the file, holding only a batch at a time."""

    def frames(file: str, options: ReadOptions, notes: list[str]) -> Generator[pl.DataFrame]:
        with open_for(model, file, options) as conventions:
            kept = conventions.table.columns(keep)
            source = ModelInput(model, conventions, kept)
            for block in source.batches(width):
                features = source.features(block)
                # A file with no rows still gets its header, from a row of gaps.
                results = answer(features if features.height else source.row_of_gaps(features))
                if clash := next((name for name in kept if name in results), None):
                    raise ValueError(f"cannot keep {clash!r}: the output has a column of that name")
                answers = pl.DataFrame(results).head(features.height)
                yield pl.DataFrame({name: block.columns[name] for name in kept} | answers.to_dict())
        notes += source.notes

    notes: list[str] = []
    if scheduler:
        from quickwood.cli.cluster import read_on_workers

        rows = read_on_workers(scheduler, frames, file, options, notes)
    else:
        rows = frames(file, options, notes)
    with contextlib.closing(rows):
        write_rows(rows, output, as_json)
    for text in notes:
        note(text)


def _each_target(model: FittedModel, features: pl.DataFrame) -> dict[str, Any]:
    """The output columns of a model of several targets."""
    found, names = model_answers.outputs(model, features, model.n_jobs), target_names(model)
    if not model.classes:
        return {f"prediction_{name}": own for name, own in zip(names, found.T, strict=True)}
    columns: dict[str, Any] = {}
    for name, classes, shares in zip(
        names, model.classes, by_target(found, [2] * len(names)), strict=True
    ):
        columns[f"prediction_{name}"] = pl.Series(classes.tolist(), strict=False)[shares.argmax(1)]
        headings = (f"probability_{name}_{label_text(label)}" for label in classes.tolist())
        columns.update(zip(headings, shares.T, strict=True))
    return columns


def predict(
    model: Path,
    threshold: float | None,
    positive_label: str | None,
    quantiles: list[float] | None,
    times: list[float] | None,
    device: str,
    **given: Any,
) -> None:
    if device == "cuda" and (quantiles or times):
        raise ValueError("--quantiles and --times cannot be combined with --device cuda")
    fitted = read_model(model)
    if times and fitted.task.name != "survival":
        raise ValueError("--times needs a survival model, which is fitted with --event")
    if device == "cuda":
        fitted = quickwood.on_gpu(fitted)
    if has_several_targets(fitted):
        if quantiles or threshold is not None or positive_label is not None:
            raise ValueError("--quantiles, --threshold and --positive-label are for one target")
        answer_rows(fitted, partial(_each_target, fitted), 3 * fitted.n_targets, **given)
        return
    classes = classes_of(fitted)
    decision = decision_for(classes, positive_label, threshold)
    if positive_label is not None and threshold is None:
        raise ValueError("--positive-label changes nothing without --threshold")
    if threshold is not None and not offers(fitted, "predict_proba"):
        raise ValueError("--threshold needs a model that gives probabilities")
    if quantiles and not fitted.has_quantiles:
        raise ValueError("--quantiles needs a regression fitted with --set quantiles=true")
    labels = pl.Series(classes, strict=False)

    def answer(features: pl.DataFrame) -> dict[str, Any]:
        if fitted.task.name == "anomaly":
            return anomalies.answer_columns(fitted, features)
        found = outputs(fitted, features)
        columns = {"prediction": labels[decision.choose(found)] if classes else found}
        if offers(fitted, "predict_proba"):
            names = (f"probability_{label_text(label)}" for label in classes)
            columns.update(zip(names, found.T, strict=True))
        if quantiles:
            names = (f"quantile_{quantile}" for quantile in quantiles)
            values = model_quantiles(fitted, features, quantiles, fitted.n_jobs)
            columns.update(zip(names, values.T, strict=True))
        if times:
            chances = survival_curves(fitted, features, np.array(times), fitted.n_jobs)
            columns.update(zip((f"survival_{exact(t)}" for t in times), chances.T, strict=True))
        return columns

    answer_rows(fitted, answer, len(classes) + len(quantiles or times or ()), **given)


def exposures_of(model: FittedModel, features: pl.DataFrame) -> Floats:
    """What multiplies each row's predicted rate, which is 1 for a model with no exposure."""
    found = None
    if offset_roles(model):
        found = exposures_in(model.ensemble, model.schema.encode(features))
    return np.ones(features.height) if found is None else found


def is_training_file(model: FittedModel, file: str) -> bool:
    known = model.metadata.get("fingerprint")  # A pipe or a folder has none.
    return known is not None and known == fingerprint(file)


def _evaluate_several(
    printer: Printer, model: FittedModel, file: str, options: ReadOptions, weight: str | None
) -> None:
    """The mean of the targets' scores, on the rows that have them all."""
    parts, each_classes = [], [own.tolist() for own in model.classes] or [[]] * model.n_targets
    with open_for(model, file, options) as conventions:
        aliases, table = positional_names(model, conventions), conventions.table
        names = [table.column(aliases.get(name, name)) for name in target_names(model)]
        weight = weight and table.column(weight)
        source = ModelInput(model, conventions, [*names, *filter(None, [weight])])
        for block in source.batches(2 * len(names)):
            pairs = zip(names, each_classes, strict=True)
            labels = np.column_stack([source.labels(block, *pair).cast(float) for pair in pairs])
            is_labelled = ~np.isnan(labels).any(axis=1)
            block = block.filter(pl.Series(is_labelled))
            if n_rows := int(is_labelled.sum()):
                weights = read_weights(source.cells(block, weight)) if weight else np.ones(n_rows)
                found = model_answers.outputs(model, source.features(block), model.n_jobs)
                parts.append((labels[is_labelled], found, np.asarray(weights)))
    if not any(weights.any() for *_, weights in parts):
        raise ValueError("no row has every target" + (" and a weight" if weight else ""))
    y, found, weights = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
    y = y.astype(np.intp) if model.classes else y
    card = mean_scorecard(model, bool(model.classes), y, weights)
    scores, baseline = card.scores(y, found, weights), card.baseline(y, weights)
    heading = f"Score on {counted(len(y), 'row')} (mean of {len(names)} targets):"
    lines = [heading, *score_lines({"model": scores, "baseline": baseline})]
    printer.add(lines, rows=len(y), target=names, scores=scores, baseline=baseline)
    printer.add_notes(source.notes + [_FLATTERED] * is_training_file(model, file))


def evaluate(
    printer: Printer,
    model: Path,
    file: str,
    options: ReadOptions,
    target: str | None,
    weight: str | None,
    threshold: float | None,
    positive_label: str | None,
    query: str | None,
    event: str | None,
) -> None:
    fitted = read_model(model)
    is_for_one = (target, threshold, positive_label, query, event) != (None,) * 5
    if has_several_targets(fitted) and not is_for_one:
        return _evaluate_several(printer, fitted, file, options, weight)
    fitted = one_target(fitted, target)
    classes = classes_of(fitted)
    decision = decision_for(classes, positive_label, threshold)
    if fitted.task.name == "anomaly":
        rows = anomalies.read_for(printer, fitted, file, options, target)
        return anomalies.describe_scores(printer, fitted, *rows)
    has_intervals = fitted.has_quantiles and is_booster(fitted)
    form = Scorecard(SQUARED_ERROR)  # Only for the columns that are predicted.
    form = with_intervals(form, fitted.recipe) if has_intervals else form
    parts, contexts = [], []
    with open_for(fitted, file, options) as conventions:
        target = find_target(fitted, conventions, target)
        weight = weight and conventions.table.column(weight)
        context = find_context(fitted, conventions, query, event)
        source = ModelInput(fitted, conventions, [target, *filter(None, [weight, context])])
        for block, labels in source.labelled_batches(target):
            weights = read_weights(source.cells(block, weight)) if weight else np.ones(len(labels))
            features = source.features(block)
            contexts += [source.context(block, context, target, labels)] if context else []
            parts.append(
                (
                    labels,
                    scored_outputs(form, fitted, features),
                    weights,
                    exposures_of(fitted, features),
                )
            )
    y, found, weights, exposures = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
    if contexts:
        y = paired_targets(fitted.task.name, pl.Series(y), pl.concat(contexts))
    if not weights.any():
        raise ValueError("every row has a weight of 0")
    card = scorecard_for(fitted, classes, decision, y, weights)
    card = with_intervals(card, fitted.recipe) if has_intervals else card
    scores = card.scores(y, found, weights)
    baseline = card.baseline(y, weights, None, exposures if np.ptp(exposures) else None)
    notes = source.notes
    if is_training_file(fitted, file):
        notes.append(_FLATTERED)
    heading = f"Score on {counted(len(y), 'row')}{positive_remark(classes, card)}:"
    lines = [heading, *score_lines({"model": scores, "baseline": baseline})]
    printer.add(lines, rows=len(y), target=target, scores=scores, baseline=baseline)
    printer.add_notes(notes)
