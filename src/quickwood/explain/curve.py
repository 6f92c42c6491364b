"""Predictions and scores of some of a model's trees: the first few, or those out of bag."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from quickwood.data.training import TrainingTable
from quickwood.explain.importance.swaps import out_of_bag_medians, predictions_of
from quickwood.explain.importance.tables import default_metric
from quickwood.explain.provenance import bagged_rows
from quickwood.explain.subject import Subject, keep_rows, thinned
from quickwood.model.trees import slice_trees
from quickwood.predict.leaves import first_leaves
from quickwood.predict.offsets import row_offsets
from quickwood.predict.scores import apply, predict
from quickwood.runtime.arrays import Array, Floats, Ints, Matrix
from quickwood.selection.metrics import SQUARED_ERROR, Metric, OrderMetric, unexplained_variance

_POINTS = 30
_MOST_LEAVES = 1 << 24  # Rows times trees.


class Curve(NamedTuple):
    label: str
    measure: str  # What the scores are, as the name of an axis.
    rounds: Ints
    scores: Floats


def _loss_axis(label: str) -> str:
    return f"{label[0].upper()}{label[1:]} (lower is better)"


def fitted_curves(subject: Subject) -> list[Curve]:
    """The curves that the model recorded while it was fitted."""
    records = subject.model.records
    if "oob_scores_" in records:
        scores, measure = records["oob_scores_"], "Accuracy" if subject.classes else "R²"
        if subject.model.task.name == "survival":
            measure = "Concordance"
        if "oob_brier_scores_" in records:
            scores, measure = records["oob_brier_scores_"], _loss_axis("Brier score")
            scores = scores / 2 if subject.is_binary else scores  # It sums both classes' errors.
        return [Curve("Out of bag", measure, np.arange(len(scores)) + 1, scores)]
    recorded = {"Training": "train_score_", "Validation": "validation_score_"}
    found = {label: records.get(name, ()) for label, name in recorded.items()}
    # A booster's first score is that of no tree.
    return [
        Curve(label, "Score (higher is better)", np.arange(len(scores)), np.asarray(scores))
        for label, scores in found.items()
        if len(scores)
    ]


def _stages(subject: Subject, matrix: Matrix, ends: Ints, counts: Array | None) -> Iterator[Floats]:
    """The predictions of the trees before each end. `counts` marks each tree's rows."""
    ensemble, trees = subject.ensemble, subject.ensemble.trees
    if ensemble.combiner.endswith("median"):
        for end in ends:
            first = dataclasses.replace(ensemble, trees=slice_trees(trees, 0, end))
            yield (
                predict(first, matrix)
                if counts is None
                else out_of_bag_medians(first, matrix, counts[:end])
            )
        return
    entries, width = ensemble.added_entries, trees.values.shape[1]
    leaves = (apply(ensemble, matrix) + first_leaves(ensemble)[:-1]).T
    sums, total = row_offsets(ensemble, matrix), np.zeros((matrix.shape[0], 1))
    for tree, output in enumerate(trees.output):
        weight = trees.weight[tree] * (1 if counts is None else counts[tree, :, None])
        sums[:, output : output + width] += weight * entries.table(
            trees.leaf_value[leaves[tree]], width
        )
        total += weight
        if tree + 1 in ends:
            yield predictions_of(subject, sums.copy(), np.where(total > 0, total, np.nan))


def _left_out(subject: Subject, data: TrainingTable) -> tuple[TrainingTable, Array]:
    data, seen = bagged_rows(subject, data)
    return data, np.unpackbits(~seen, axis=1, count=len(data.targets), bitorder="little")


def out_of_bag_predictions(subject: Subject, data: TrainingTable) -> tuple[TrainingTable, Floats]:
    """The rows that some tree left out, and what those trees predict for them."""
    ensemble, (data, counts) = subject.ensemble, _left_out(subject, data)
    return data, next(_stages(subject, data.matrix, np.array([ensemble.n_trees]), counts))


def _curve_score(metric: Metric, predictions: Floats, data: TrainingTable) -> float:
    """The metric's mean loss; for the squared error, R², which needs no unit."""
    if metric is not SQUARED_ERROR:
        return metric.mean(predictions, data.targets, data.weights)
    losses = unexplained_variance(data.targets, data.weights)(predictions, data.targets)
    return float(1 - np.average(losses, weights=data.weights))


def measured_curve(subject: Subject, data: TrainingTable, label: str, out_of_bag: bool) -> Curve:
    """The leading metric on a sample of the table, after some of the rounds."""
    ensemble, metric, counts = subject.ensemble, default_metric(subject, data), None
    if not ensemble.n_trees:
        raise ValueError("The model has no trees")
    data = thinned(subject, data, min(10_000, 200 + _MOST_LEAVES // ensemble.n_trees))
    if out_of_bag:
        data, counts = _left_out(subject, data)
    ends = np.append(np.flatnonzero(np.diff(ensemble.trees.round)) + 1, ensemble.n_trees)
    rounds = np.unique(
        (1 + np.linspace(0, 1, _POINTS) ** 2 * (len(ends) - 1)).round().astype(np.int64)
    )
    scores: list[Any] = []
    for predictions in _stages(subject, data.matrix, ends[rounds - 1], counts):
        if len(rows := np.flatnonzero(~np.isnan(predictions[:, 0]))):
            scores.append(_curve_score(metric, predictions[rows], keep_rows(data, rows)))
        else:
            scores.append(np.nan)
    measure = "R²" if metric is SQUARED_ERROR else _loss_axis(metric.label)
    if isinstance(metric, OrderMetric):
        measure = measure.replace("lower", "higher")
    return Curve(label, measure, rounds, np.array(scores))
