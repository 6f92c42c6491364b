"""Whether a table is the one that a model was fitted on.

A model keeps no rows, but it knows how many reached each leaf, and another table will not put the
same numbers there.
"""

import dataclasses
from typing import Literal

import numpy as np

from quickwood.data.training import TrainingTable
from quickwood.explain.subject import Subject, keep_rows
from quickwood.model.trees import slice_trees
from quickwood.predict.scores import apply
from quickwood.runtime.arrays import Array, Ints, Matrix

Origin = Literal["training", "out_of_bag", "new", "unknown"]
_CHECKED_TREES = 4


def _surplus(subject: Subject, tree: int, matrix: Matrix) -> Ints:
    """By how many rows the table exceeds each leaf's training rows."""
    alone = dataclasses.replace(
        subject.ensemble, trees=slice_trees(subject.ensemble.trees, tree, tree + 1)
    )
    expected = alone.trees.leaf_rows
    return (
        np.bincount(apply(alone, matrix, subject.n_jobs)[:, 0], minlength=len(expected)) - expected
    )


def _checked_trees(subject: Subject) -> list[int]:
    return np.unique(
        np.linspace(0, subject.ensemble.n_trees - 1, _CHECKED_TREES, dtype=int)
    ).tolist()


def _given_rows(data: TrainingTable) -> Ints:
    return np.arange(data.n_given_rows) if data.kept is None else data.kept


def out_of_bag_problem(subject: Subject, data: TrainingTable) -> str | None:
    """Why out-of-bag figures cannot be had from this table, or None if they can."""
    model = subject.model
    if not (subject.has_trees and hasattr(model, "estimators_samples_")):
        return f"this {subject.kind} has no bags of rows; use permutation_importance on new rows"
    given = _given_rows(data)
    for tree in _checked_trees(subject):
        drawn, left_out = np.unique(model.estimators_samples_[tree]), model.out_of_bag_rows(tree)
        n_fitted = len(drawn) + len(left_out)
        if n_fitted != data.n_given_rows and not hasattr(model, "kept_rows_"):
            return f"the model was fitted on {n_fitted:,} rows, but X has {data.n_given_rows:,}"
        is_drawn = np.isin(given, drawn, kind="table")
        if _surplus(subject, tree, keep_rows(data, np.flatnonzero(is_drawn)).matrix).any():
            return (
                "X is not the table that the model was fitted on, with its rows in the same order"
            )
    if not any(len(model.out_of_bag_rows(tree)) for tree in range(subject.ensemble.n_trees)):
        return "every tree saw every row; fit with bootstrap=True"
    return None


def origin_of(subject: Subject, data: TrainingTable) -> Origin:
    """ "new" only means that some training rows are absent; "unknown", that all may be there."""
    if not subject.has_trees or not subject.ensemble.n_trees:
        return "unknown"
    if out_of_bag_problem(subject, data) is None:
        return "out_of_bag"
    surplus = np.concatenate(
        [_surplus(subject, tree, data.matrix) for tree in _checked_trees(subject)]
    )
    return "new" if surplus.min() < 0 else "unknown" if surplus.any() else "training"


def bagged_rows(subject: Subject, data: TrainingTable) -> tuple[TrainingTable, Array]:
    """The rows that some tree left out and, for each tree, a bit for each of those that it saw."""
    given, seen = _given_rows(data), []
    for tree in range(subject.ensemble.n_trees):
        saw = np.ones(data.n_given_rows, bool)
        saw[subject.model.out_of_bag_rows(tree)] = False
        seen.append(np.packbits(saw[given], bitorder="little"))

    def unpacked(bits: Array) -> Array:
        return np.unpackbits(bits, count=len(given), bitorder="little")

    rows = np.flatnonzero(unpacked(~np.bitwise_and.reduce(seen)))
    if len(rows) < len(given):
        data, seen = (
            keep_rows(data, rows),
            [np.packbits(unpacked(bits)[rows], bitorder="little") for bits in seen],
        )
    return data, np.array(seen)
