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
_CELL = 2 * LANES  # A column's weights and then its freedoms, which fill one cache line.
# Passes over the rows. Small tables afford more, which rows of great weight need.
_FEWEST_PASSES, _MOST_PASSES, _STEP_BUDGET = 4, 24, 5_000_000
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
def _scores_of(rows: SparseRows, row: int, cells: Float32s) -> tuple[Vector, Vector]:
    """The row's scores, and how far they move when its multiples grow by 1."""
    total = reach = splat(np.float32(0), 8)
    for place in range(rows.start[row], rows.start[row + 1]):
        cell, amount = rows.columns[place] * _CELL, rows.amounts[place]
        total += load(cells, cell, 8) * amount
        reach += load(cells, cell + LANES, 8) * (amount * amount)
    return total, reach


@kernel
def _descend(
    rows: SparseRows, goals: Goals, order: Int64s, multiples: Float32s, cells: Float32s
) -> None:
    for index in range(len(order)):
        row = order[index]
        at, (scores, reach) = row * LANES, _scores_of(rows, row, cells)
        weight, old = load(goals.weights, at, 8), load(multiples, at, 8)
        error = load(goals.targets, at, 8) - scores
        new = old + (weight * error - old) / (weight * reach + np.float32(1))
        new = smaller(larger(new, load(goals.lowest, at, 8)), load(goals.highest, at, 8))
        store(multiples, at, new)
        for place in range(rows.start[row], rows.start[row + 1]):
            cell = rows.columns[place] * _CELL
            step = (new - old) * rows.amounts[place] * load(cells, cell + LANES, 8)
            store(cells, cell, load(cells, cell, 8) + step)


@kernel
def _score_rows(rows: SparseRows, cells: Float32s, scores: Float32s, reaches: Float32s) -> None:
    for row in range(len(rows.start) - 1):
        total, reach = _scores_of(rows, row, cells)
        store(scores, row * LANES, total)
        store(reaches, row * LANES, reach)


@kernel
def _sum_by_column(rows: SparseRows, goals: Goals, cells: Float32s) -> None:
    """Add to each column's cell the weighted targets, and the weights, of the rows that have it."""
    for row in range(len(rows.start) - 1):
        weight = load(goals.weights, row * LANES, 8)
        weighted = weight * load(goals.targets, row * LANES, 8)
        for place in range(rows.start[row], rows.start[row + 1]):
            cell = rows.columns[place] * _CELL
            store(cells, cell, load(cells, cell, 8) + weighted)
            store(cells, cell + LANES, load(cells, cell + LANES, 8) + weight)


def _new_cells(n_columns: int) -> Float32s:
    return reserve(n_columns * _CELL, np.float32).reshape(n_columns, 2, LANES)


def freedom_by_effect(rows: SparseRows, n_columns: int, goals: Goals) -> Float32s:
    """Each column's freedom in `fit_lanes`: more for those whose rows have unusual targets.

    It is scaled so that the average row is as free as with a freedom of 1 everywhere.
    """
    _sum_by_column(rows, goals, cells := _new_cells(n_columns))
    cells[:, 1] = np.square(cells[:, 0] / (cells[:, 1] + 1))
    scores, reaches = np.empty_like(goals.targets), np.empty_like(goals.targets)
    _score_rows(rows, cells, scores, reaches)
    total = (reaches * goals.weights).sum(axis=0, dtype=np.float64)
    scale = goals.weights.sum(axis=0, dtype=np.float64) / np.maximum(total, 1e-12)
    return cells[:, 1] * scale.astype(np.float32)


def fit_lanes(
    rows: SparseRows, n_columns: int, goals: Goals, freedom: Float32s | float = 1.0
) -> tuple[Float32s, Float32s]:
    """The models' weights as (columns, lanes), and the rows' scores as (rows, lanes).

    A column's penalty is divided by its `freedom`, which has the shape of the weights.
    """
    cells, multiples = _new_cells(n_columns), np.zeros_like(goals.targets)
    cells[:, 1] = freedom
    rng, taking_part = np.random.default_rng(0), np.flatnonzero(goals.weights.any(axis=1))
    for _ in range(np.clip(_STEP_BUDGET // len(rows.columns), _FEWEST_PASSES, _MOST_PASSES)):
        order: Ints = rng.permutation(taking_part)
        for first in range(0, len(order), _ROWS_A_CALL):
            _descend(rows, goals, order[first : first + _ROWS_A_CALL], multiples, cells)
    _score_rows(rows, cells, scores := np.empty_like(multiples), multiples)
    return cells[:, 0], scores
