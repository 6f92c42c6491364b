"""Chooses weighted sums of two number columns, on which one split does the work of a staircase."""

import itertools
from collections.abc import Callable

import numpy as np

from quickwood.model.ensemble import WeightedSum
from quickwood.predict.derived import append_derived, make_lookups
from quickwood.runtime.arrays import Floats, Ints

_FEWEST_VALUES = 11  # Trees combine coarser columns well enough by themselves.
_SUMMED_COLUMNS = 10
_RIVAL_COLUMNS = 20
_MOST_SUMS = 16


def _spreads(sample: Floats, columns: list[int]) -> tuple[dict[int, float], dict[int, float]]:
    """Between the 5th and 95th percentiles, of the columns that are fine enough to sum. Also
    their medians."""
    spreads, medians = {}, {}
    for column in columns:
        values = np.sort(sample[:, column]).astype(np.float64, copy=False)
        values = values[np.isfinite(values)]
        if np.count_nonzero(values[1:] != values[:-1]) + 1 >= _FEWEST_VALUES:
            tail = len(values) // 20
            spreads[column] = float(values[-1 - tail] / 2 - values[tail] / 2)
            medians[column] = float(values[len(values) // 2])
    return {
        column: spread for column, spread in spreads.items() if 1e-100 < spread < 1e100
    }, medians


def choose_sums(
    sample: Floats,
    n_levels: Ints,
    columns: list[int],
    may_pair: Callable[[int, int], bool],
    gains_of: Callable[[Floats, Ints], Floats],
) -> tuple[WeightedSum, ...]:
    """Of the sums and differences of the best `columns`, at equal spread, those that gain most.

    `gains_of(matrix, n_levels)` fits a small model to these rows, and gives each column's gain.
    """
    spreads, medians = _spreads(sample, columns)
    if len(spreads) < 2:
        return ()
    ranked = list(range(len(n_levels)))
    if len(spreads) > _SUMMED_COLUMNS or len(ranked) > _RIVAL_COLUMNS:
        ranked = np.argsort(-gains_of(sample, n_levels), kind="stable").tolist()
    summed = sorted([column for column in ranked if column in spreads][:_SUMMED_COLUMNS])
    sums = [
        WeightedSum(
            (first, second),
            sign * spreads[first] / spreads[second],
            (medians[first], medians[second]),
        )
        for first, second in itertools.combinations(summed, 2)
        if may_pair(first, second)
        for sign in (1, -1)
    ]
    if len(sums) <= _MOST_SUMS:
        return tuple(sums)
    rivals = sorted({*ranked[:_RIVAL_COLUMNS], *summed})
    values = append_derived(make_lookups(sums), sample)[:, len(n_levels) :]
    matrix = np.concatenate([sample.T[rivals], values.T]).T
    gains = gains_of(matrix, np.pad(n_levels[rivals], (0, len(sums))))[len(rivals) :]
    return tuple(sums[i] for i in np.argsort(-gains, kind="stable")[:_MOST_SUMS] if gains[i] > 0)
