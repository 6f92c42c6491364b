"""Predictions and scores of some of a model's trees: the first few, or those out of bag."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from quickwood.data.training import TrainingTable
from quickwood.explain.metrics import row_losses
from quickwood.explain.provenance import bagged_rows
from quickwood.explain.subject import Subject, keep_rows, sample_rows
from quickwood.explain.swaps import out_of_bag_medians, predictions_of
from quickwood.model.trees import slice_trees
from quickwood.predict.leaves import first_leaves
from quickwood.predict.scores import apply, predict
from quickwood.runtime.arrays import Array, Floats, Ints, Matrix

_POINTS = 30
_MOST_LEAVES = 1 << 24  # Rows times trees.


class Curve(NamedTuple):
    label: str
    rounds: Ints
    scores: Floats


def fitted_curves(subject: Subject) -> list[Curve]:
    """The curves that the model recorded while it was fitted."""
    recorded = {
        "Out of bag": "oob_scores_",
        "Training": "train_score_",
        "Validation": "validation_score_",
    }
    found = {label: getattr(subject.model, name, ()) for label, name in recorded.items()}
    # A booster's first score is that of no tree.
    return [
        Curve(label, np.arange(len(scores)) + (label == "Out of bag"), np.asarray(scores))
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
    values = ensemble.added_values
    leaves = (apply(ensemble, matrix) + first_leaves(ensemble)[:-1]).T
    sums, total = np.zeros((matrix.shape[0], ensemble.n_outputs)), np.zeros((matrix.shape[0], 1))
    for tree, output in enumerate(trees.output):
        weight = trees.weight[tree] * (1 if counts is None else counts[tree, :, None])
        sums[:, output : output + values.shape[1]] += (
            weight * values[trees.leaf_value[leaves[tree]]]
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


def measured_curve(subject: Subject, data: TrainingTable, label: str, out_of_bag: bool) -> Curve:
    """Accuracy or R² on a sample of the table, after some of the rounds."""
    ensemble, counts = subject.ensemble, None
    if not ensemble.n_trees:
        raise ValueError("The model has no trees")
    data = keep_rows(
        data, sample_rows(len(data.targets), min(10_000, 200 + _MOST_LEAVES // ensemble.n_trees))
    )
    if out_of_bag:
        data, counts = _left_out(subject, data)
    ends = np.append(np.flatnonzero(np.diff(ensemble.trees.round)) + 1, ensemble.n_trees)
    rounds = np.unique(
        (1 + np.linspace(0, 1, _POINTS) ** 2 * (len(ends) - 1)).round().astype(np.int64)
    )
    scores: list[Any] = []
    for predictions in _stages(subject, data.matrix, ends[rounds - 1], counts):
        if len(rows := np.flatnonzero(~np.isnan(predictions[:, 0]))):
            scored = keep_rows(data, rows)
            losses = row_losses(scored)[None](predictions[rows], scored.targets)
            scores.append(1 - np.average(losses, weights=scored.weights))
        else:
            scores.append(np.nan)
    return Curve(label, rounds, np.array(scores))
