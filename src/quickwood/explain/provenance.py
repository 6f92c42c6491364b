"""Whether a table is the one that a model was fitted on.

A model keeps no rows, but it knows how many reached each leaf, and another table will not put the
same numbers there.
"""

import contextlib
import dataclasses
from typing import Any, Literal

import numpy as np

from quickwood.data.training import TrainingTable
from quickwood.explain.subject import Subject, keep_rows
from quickwood.grow.bags import drawn_rows, left_out_rows
from quickwood.model.nodes import node_table
from quickwood.model.outputs import class_labels, squeezed
from quickwood.model.trees import slice_trees
from quickwood.predict.scores import apply
from quickwood.runtime.arrays import Array, Ints, Matrix
from quickwood.selection.expansion import is_training_table, learned_columns

Origin = Literal["training", "out_of_bag", "new", "unknown"]
_NOT_TRAINING_TABLE = (
    "X is not the table that the model was fitted on, with its rows in the same order"
)


def looked_up_columns(subject: Subject) -> set[int]:
    """The encoded columns in which training rows had other values than they get now."""
    derived = enumerate(subject.ensemble.derived, subject.ensemble.n_columns)
    looked_up = {number for number, feature in derived if feature.learns_target}
    # A sum of a learned score had other values too.
    learned = set(learned_columns(subject.schema))
    derived = enumerate(subject.ensemble.derived, subject.ensemble.n_columns)
    return looked_up | learned | {n for n, one in derived if learned.intersection(one.sources)}


def _leaf_counts(subject: Subject, tree: int, matrix: Matrix) -> Ints:
    """Two rows: how many training rows reached each leaf, and how many of the table's do."""
    trees = slice_trees(subject.ensemble.trees, tree, tree + 1)
    alone = dataclasses.replace(subject.ensemble, trees=trees)
    found = np.bincount(apply(alone, matrix, subject.n_jobs)[:, 0], minlength=len(trees.leaf_rows))
    if not (looked_up := looked_up_columns(subject)):
        return np.array([trees.leaf_rows, found])
    # Looked-up columns had other values during the fit, so all below such a split is one leaf.
    nodes = node_table(alone, 0)
    top = np.arange(nodes.node_count)
    for node in nodes.split_nodes:
        if top[node] != node or nodes.feature[node] in looked_up:
            top[[nodes.children_left[node], nodes.children_right[node]]] = top[node]
    starts = np.unique(top[nodes.leaf_nodes], return_index=True)[1]
    return np.add.reduceat([trees.leaf_rows, found], starts, axis=1)


def some_trees(subject: Subject, most: int) -> list[int]:
    """At most so many trees, spread over the model."""
    return np.unique(np.linspace(0, subject.ensemble.n_trees - 1, most, dtype=int)).tolist()


def out_of_bag_problem(subject: Subject, data: TrainingTable) -> str | None:
    """Why out-of-bag figures cannot be had from this table, or None if they can."""
    model = subject.model
    if not (subject.has_trees and model.has_bags):
        return f"this {subject.kind} has no bags of rows; use permutation_importance on new rows"
    if learned_columns(subject.schema) and not is_training_table(data):
        return _NOT_TRAINING_TABLE
    given = data.given_rows
    for tree in some_trees(subject, 3):
        drawn, left_out = np.unique(drawn_rows(model, tree)), left_out_rows(model, tree)
        n_fitted = len(drawn) + len(left_out)
        if n_fitted != data.n_given_rows and "kept_rows_" not in model.records:
            return f"the model was fitted on {n_fitted:,} rows, but X has {data.n_given_rows:,}"
        is_drawn = np.isin(given, drawn, kind="table")
        fitted, found = _leaf_counts(
            subject, tree, keep_rows(data, np.flatnonzero(is_drawn)).matrix
        )
        if (fitted != found).any():
            return _NOT_TRAINING_TABLE
    if not any(len(left_out_rows(model, tree)) for tree in range(subject.ensemble.n_trees)):
        return "every tree saw every row; fit with bootstrap=True"
    return None


def given_targets(data: TrainingTable) -> Array:
    """The targets as a caller would give them."""
    return class_labels(data.targets, data.classes) if data.classes else squeezed(data.targets)


def origin_of(subject: Subject, data: TrainingTable) -> Origin:
    """A table is new if it lacks some training rows, and training if they make up much of it."""
    if (wrapping := subject.wrapping) and data.source:
        if wrapping.encodes_target:
            return "unknown"
        core, prepared = subject.core, wrapping.prepared(data.source.source)
        origin = origin_of(core, core.reading(prepared).read(prepared, given_targets(data)))
        return "training" if origin == "out_of_bag" else origin
    if not subject.has_trees or not subject.ensemble.n_trees:
        return "unknown"
    if out_of_bag_problem(subject, data) is None:
        return "out_of_bag"
    has_scores = bool(learned_columns(subject.schema))
    if has_scores and is_training_table(data):
        return "training"
    trees = some_trees(subject, 60 if looked_up_columns(subject) else 12)  # Each tells less then.
    counts = [_leaf_counts(subject, tree, data.matrix) for tree in trees]
    if any((found < fitted).any() for fitted, found in counts):
        return "new"
    shares = np.array([fitted.sum() / found.sum() for fitted, found in counts])
    if has_scores:  # Few splits lie above the first score, so the counts prove little.
        return "unknown"
    if shares.min() == 1:
        return "training"
    # Each tree may have seen its own share of the rows. Its counts then scatter about that share
    # of the table's, with a relative variance of 1 - share if it is theirs, or else 1 + share.
    freedom = np.array([np.count_nonzero(found) - 1 for _, found in counts])
    scatter = sum(
        ((fitted - share * found) ** 2 / np.maximum(share * found, 1e-9)).sum()
        for share, (fitted, found) in zip(shares, counts, strict=True)
    )
    is_clear = shares.mean() >= 0.4 and freedom.sum() >= 20
    return "training" if is_clear and scatter < freedom @ (1 - shares / 2) else "unknown"


def read_with_origin(
    subject: Subject, X: Any, y: Any, sample_weight: Any
) -> tuple[TrainingTable, Origin]:
    """The rows that have weight, and which table they are from."""
    data = subject.read(X, y, sample_weight)
    origin = origin_of(subject, data)
    if origin == "new" and data.kept is not None:  # The fit may have had the rows of no weight.
        with contextlib.suppress(ValueError):  # Unless they cannot even be read.
            origin = origin_of(subject, subject.read(X, y))
            origin = "training" if origin == "out_of_bag" else origin
    return data, origin


def bagged_rows(subject: Subject, data: TrainingTable) -> tuple[TrainingTable, Array]:
    """The rows that some tree left out and, for each tree, a bit for each of those that it saw."""
    given, seen = data.given_rows, []
    for tree in range(subject.ensemble.n_trees):
        saw = np.ones(data.n_given_rows, bool)
        saw[left_out_rows(subject.model, tree)] = False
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
