"""Fits eight linear models of sparse rows at once, one in each vector lane.

The models differ only in the weights and targets of the rows, so all the folds of a cross-fit cost
about as much as one. The method is coordinate descent on the dual of ridge regression: a model is
a sum of the rows, and each step sets one row's multiple to the best value given the others'.
"""

from typing import NamedTuple

import numpy as np

from quickwood.runtime.arrays import Float32s, Int32s, Int64s, Ints, reserve
from quickwood.runtime.jit import inline, kernel
from quickwood.runtime.vectors import Vector, larger, load, smaller, splat, store

LANES = 8
# Passes over the rows. Small tables afford more, which rows of great weight need.
_FEWEST_PASSES, _MOST_PASSES, _STEP_BUDGET = 6, 30, 20_000_000
_ROWS_A_CALL = 20_000  # So that Ctrl-C is seen.


class SparseRows(NamedTuple):
    start: Int64s
    columns: Int32s
    amounts: Float32s


class Goals(NamedTuple):
    """Each has the shape (rows, lanes)."""

    targets: Float32s
    weights: Float32s  # Over the penalty. A row with 0 takes no part.
    # Bounds on a row's multiple. With a bound of 0, passing the target on that side costs nothing.
    lowest: Float32s
    highest: Float32s


@inline
def _scores_of(rows: SparseRows, row: int, models: Float32s) -> Vector:
    total = splat(np.float32(0), 8)
    for place in range(rows.start[row], rows.start[row + 1]):
        total += load(models, rows.columns[place] * LANES, 8) * rows.amounts[place]
    return total


@kernel
def _descend(
    rows: SparseRows, goals: Goals, order: Int64s, multiples: Float32s, models: Float32s
) -> None:
    for index in range(len(order)):
        row = order[index]
        at, squares = row * LANES, np.float32(0)
        for place in range(rows.start[row], rows.start[row + 1]):
            squares += rows.amounts[place] * rows.amounts[place]
        weight, old = load(goals.weights, at, 8), load(multiples, at, 8)
        error = load(goals.targets, at, 8) - _scores_of(rows, row, models)
        new = old + (weight * error - old) / (weight * squares + np.float32(1))
        new = smaller(larger(new, load(goals.lowest, at, 8)), load(goals.highest, at, 8))
        store(multiples, at, new)
        for place in range(rows.start[row], rows.start[row + 1]):
            cell = rows.columns[place] * LANES
            store(models, cell, load(models, cell, 8) + (new - old) * rows.amounts[place])


@kernel
def _score_rows(rows: SparseRows, models: Float32s, out: Float32s) -> None:
    for row in range(len(rows.start) - 1):
        store(out, row * LANES, _scores_of(rows, row, models))


def fit_lanes(rows: SparseRows, n_columns: int, goals: Goals) -> tuple[Float32s, Float32s]:
    """The models' weights as (columns, lanes), and the rows' scores as (rows, lanes)."""
    models, multiples = reserve(n_columns * LANES, np.float32), np.zeros_like(goals.targets)
    rng, taking_part = np.random.default_rng(0), np.flatnonzero(goals.weights.any(axis=1))
    for _ in range(np.clip(_STEP_BUDGET // len(rows.columns), _FEWEST_PASSES, _MOST_PASSES)):
        order: Ints = rng.permutation(taking_part)
        for first in range(0, len(order), _ROWS_A_CALL):
            _descend(rows, goals, order[first : first + _ROWS_A_CALL], multiples, models)
    _score_rows(rows, models, scores := np.empty_like(multiples))
    return models.reshape(-1, LANES), scores
