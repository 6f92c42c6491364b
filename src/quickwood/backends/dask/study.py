"""What the client learns about a table before boosting: a sample, some totals, and its order."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from quickwood.backends.dask.rows import Piece, Rows, stacked
from quickwood.data.binning import sample_rows
from quickwood.objectives.averages import weight_unit
from quickwood.objectives.objective import Objective
from quickwood.objectives.summary import Summary, joined, summarise, summarise_targets
from quickwood.runtime.arrays import Floats, Ints
from quickwood.selection.split_rule import SplitRule
from quickwood.selection.splits import Splitter, plan_splits
from quickwood.selection.time_order import studied_rows

_SPREAD_ROWS = 20_000


class Study(NamedTuple):
    """What a fit must know of its rows before it starts: of all, or of one partition."""

    sample: Piece  # Of the training rows: those that one machine chooses its bins from.
    targets: Summary  # Of the training rows.
    weights: Summary  # Likewise.
    time_range: Floats  # Likewise, of the finite places. It has two values or none.
    target_range: Floats
    weight_range: Floats
    log_weights: float  # Their sum.
    total_weight: float

    @property
    def weight_unit(self) -> float:
        return weight_unit(self.weights.values, self.weights.weights)


def _range(values: Floats) -> Floats:
    return np.array([values.min(), values.max()]) if len(values) else values


def _study_piece(piece: Piece, objective: Objective, sampled: Ints) -> Study:
    places, weights = np.zeros(0) if piece.places is None else piece.places, piece.weights
    return Study(
        piece.among(sampled),
        summarise_targets(objective, piece.targets, weights, piece.offset),
        summarise(weights, np.ones(len(weights))),
        _range(places[np.isfinite(places)]),
        _range(piece.targets),
        _range(weights),
        float(np.log2(weights).sum()),
        float(weights.sum()),
    )


def study_tables(tables: list[Rows], objective: Objective) -> Study:
    """One pass over each. The first is the training table."""
    work = partial(_study_piece, objective=objective, sampled=sample_rows(tables[0].n_rows))
    futures = [rows.submit(work) for rows in tables]
    training, *others = map(tables[0].partitions.cluster.results, futures)
    every = sum(others, training)
    return Study(
        stacked([one.sample for one in training]),
        joined(one.targets for one in training),
        joined(one.weights for one in training),
        _range(np.concatenate([one.time_range for one in training])),
        _range(np.concatenate([one.target_range for one in every])),
        _range(np.concatenate([one.weight_range for one in every])),
        math.fsum(one.log_weights for one in every),
        math.fsum(one.total_weight for one in every),
    )


def plan_split_rule(rows: Rows, validation: str, seed: int) -> SplitRule:
    """Choose how to split the rows, by `plan_splits` on stretches of them or on a sample."""
    views = studied_rows(rows.n_rows), sample_rows(rows.n_rows, _SPREAD_ROWS)
    numbers = np.union1d(*views)
    gathered = rows.take(numbers)

    def plan(view: Ints) -> Splitter:
        piece = gathered.take(np.searchsorted(numbers, view))
        table = rows.source.reader.outline()._replace(
            matrix=piece.matrix, targets=piece.targets[:, None], weights=piece.weights
        )
        return plan_splits(table, validation, piece.groups)

    near, far = map(plan, views)
    # A stretch may be too short to show a date's steps.
    has_clock = far.order is not None and far.order.column is not None
    return SplitRule.like(far if has_clock else near, seed)
