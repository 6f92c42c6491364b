"""Tells whether a table's rows are in time order, so that new rows will be later ones."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from quickwood.data.schema import Schema
from quickwood.runtime.arrays import Array, Floats, Matrix, dot

_FEWEST_ROWS = 40
_FEWEST_MOMENTS = 4
_STUDIED_ROWS, _STRETCHES = 20_000, 10
_MOST_STUDIED_COLUMNS = 300
_ORDERLY_STEPS = 0.85  # Of a date's changes, in one direction. The rest start a new store, say.
_LEAST_CORRELATION, _SIGNIFICANCE = 0.1, 4.5
_SMOOTH_ROWS = 20  # Under a sorted column of fine values, so many rows in a row are alike.
_MOST_SORT_KEYS = 3
_FEW_VALUES, _SWEEPS = 20, 5
# Not "lead_time" or "per_day", which are lengths of time.
_TIME_NAME = re.compile(
    r"(.*[^a-z])?(?<!per.)(date|timestamp|epoch|year|quarter|month|week)|time|day"
)


class TimeOrder(NamedTuple):
    times: Array  # For each row, a number that is larger for later rows.
    column: int | None  # That has the times; None if they are the rows' positions.
    reason: str


def studied_rows(n_rows: int) -> Array:
    """Stretches of neighbouring rows, spread over the table."""
    if n_rows <= _STUDIED_ROWS:
        return np.arange(n_rows)
    length = _STUDIED_ROWS // _STRETCHES
    starts = np.linspace(0, n_rows - length, _STRETCHES).astype(np.intp)
    return (starts[:, None] + np.arange(length)).ravel()


def _orderliness(values: Array) -> float:
    """The share of a column's changes that go its usual way, or 0 if that could be chance."""
    steps = np.diff(values[np.isfinite(values)].astype(np.float64))
    n_changes, n_rises = np.count_nonzero(steps), np.count_nonzero(steps > 0)
    if n_changes + 1 < _FEWEST_MOMENTS or 2 * len(steps) < len(values):
        return 0.0
    share = max(n_rises, n_changes - n_rises) / n_changes
    # Shuffled values rise half the time. Short histories of many customers still beat that.
    is_beyond_chance = share > 0.6 and (2 * share - 1) * n_changes**0.5 > _SIGNIFICANCE
    return share if share >= _ORDERLY_STEPS or is_beyond_chance else 0.0


def _by_column(schema: Schema, matrix: Array) -> TimeOrder | None:
    """The most orderly date column, or a sorted number column that is named like one."""
    found = []
    for index, column in enumerate(schema.columns):
        words = re.sub("(?<=[a-z])(?=[A-Z])", " ", column.name).lower()
        if column.kind == "date" or (column.kind == "number" and _TIME_NAME.fullmatch(words)):
            share = _orderliness(matrix[:, index])
            if share == 1 or (share and column.kind == "date"):
                found.append((column.kind == "date", share, -index))
    if not found:
        return None
    _, share, index = max(found)
    within = "" if share == 1 else ", within groups"
    return TimeOrder(
        column_times(matrix[:, -index]),
        -index,
        f"the rows are in order of {schema.names[-index]!r}{within}",
    )


def column_times(values: Array) -> Floats:
    """A row with no time counts as the earliest, so it is always trained on."""
    return np.where(np.isfinite(values), values.astype(np.float64), -np.inf)


def _sort_keys(sample: Array) -> Iterator[Array]:
    """For each column that the rows were sorted by, first key first: where its blocks start."""
    # Rare categories are gaps, wherever they were sorted to. So a gap is read as the last value.
    is_gap = ~np.isfinite(sample)
    last = np.maximum.accumulate(np.where(is_gap, 0, np.arange(len(sample))[:, None]))
    values = np.take_along_axis(sample, np.maximum(last, is_gap.argmin(axis=0)), 0)
    steps = np.diff(np.nan_to_num(values) / 2, axis=0)
    starts = np.zeros(len(sample) - 1, bool)
    for _ in range(_MOST_SORT_KEYS):
        inner = steps[~starts]
        rises, falls = (inner > 0).sum(axis=0), (inner < 0).sum(axis=0)
        changes = rises + falls
        # A column that counts the rows, or the time steps, gives no other reason for their order.
        counts_rows = (inner[1:] == inner[:-1]).sum(axis=0, where=inner[1:] != 0) > 0.8 * len(inner)
        is_key = (changes > 0) & (np.minimum(rises, falls) == 0) & ~counts_rows
        for column in np.flatnonzero(~is_key & (changes > 0) & (changes < 0.6 * len(inner))):
            # Grouped but not sorted: no value comes back once it has ended.
            is_key[column] = not starts.any() and (
                len(np.unique(values[:, column])) == changes[column] + 1
            )
        if not is_key.any():
            return
        column = np.flatnonzero(is_key)[changes[is_key].argmin()]
        if changes[column] > 0.6 * len(inner):
            # A first key of fine values may be the time. A later one settles the whole order.
            yield starts.any() | (np.arange(1, len(sample)) % _SMOOTH_ROWS == 0)
            return
        starts = starts | (steps[:, column] != 0) | is_gap[1:, column] | is_gap[:-1, column]
        yield starts


def _neighbours_agree(values: Floats, starts: Array) -> bool:
    """Whether neighbours in a block are more alike than any two rows of that block."""
    block = np.append(0, np.cumsum(starts))
    sizes = np.bincount(block)
    centred = values - (np.bincount(block, values) / sizes)[block]
    # Per block, both have the same expectation if its rows are shuffled.
    near = (np.diff(values)[~starts] ** 2).sum() / 2
    far = dot(centred, centred)
    if far <= 1e-12 * dot(values, values):
        return False
    correlation = 1 - near / far
    # A few far values, such as a rare class, are less evidence than their table's size.
    n_telling = min(far**2 / (centred**4).sum() * 3, np.count_nonzero(~starts))
    return bool(correlation > max(_LEAST_CORRELATION, _SIGNIFICANCE / n_telling**0.5))


def _follows_from_traits(sample: Array, target: Floats) -> bool:
    """Whether every column has few values, and their effects add up to nearly all of the target.

    Such rows are listed by kind, as in a catalogue: like rows are neighbours, and no time shows.
    """
    columns = []
    for values in sample.T:
        levels, codes = np.unique(values, return_inverse=True)
        if len(levels) > _FEW_VALUES:
            return False
        columns.append(codes)
    if sum(codes.max() for codes in columns) > len(target) / _SMOOTH_ROWS:
        return False  # So many effects would fit anything.
    left = target - target.mean()
    for codes in columns * _SWEEPS:
        left = left - (np.bincount(codes, left) / np.bincount(codes))[codes]
    return bool(left.var() < _LEAST_CORRELATION * target.var())


def _depend_on_neighbours(matrix: Matrix, target: Floats, rows: Array) -> bool:
    """Whether neighbouring targets are alike, and neither sorting nor their traits explain it."""
    levels, codes, counts = np.unique(target[rows], return_inverse=True, return_counts=True)
    ranks = ((np.cumsum(counts) - counts / 2) / len(rows))[codes]
    if not _neighbours_agree(ranks, np.zeros(len(rows) - 1, bool)):
        return False
    steps = np.diff(codes)
    is_in_blocks = np.count_nonzero(steps) < 2 * len(levels) <= len(rows) / 2
    if is_in_blocks or steps.min() >= 0 or steps.max() <= 0:
        return False  # Sorted by the target.
    sample = matrix[:, :_MOST_STUDIED_COLUMNS][rows]
    sample = sample if isinstance(sample, np.ndarray) else sample.toarray()
    keys = _sort_keys(np.column_stack([ranks, sample]))
    is_unsorted = all(_neighbours_agree(ranks, starts) for starts in keys)
    return is_unsorted and not _follows_from_traits(sample, ranks)


def find_time_order(
    schema: Schema, matrix: Matrix, target: Floats, copies: Array | None
) -> TimeOrder | None:
    """The order in time that the rows are in, if any. `copies` is as `find_copies` gives it."""
    n_rows = len(target)
    if n_rows < _FEWEST_ROWS:
        return None
    if isinstance(matrix, np.ndarray) and (order := _by_column(schema, matrix)):
        return order
    positions = np.arange(n_rows)
    views = [positions]
    if copies is not None:
        # Copies fake an order: beside their originals, in a block at the end, or, in a shuffled
        # table, as a much copied row is first met early. A real order shows without either.
        views = [positions[copies == positions], positions[np.diff(copies, prepend=-1) != 0]]
    for rows in views:
        if len(rows) < _FEWEST_ROWS:
            return None
        if not _depend_on_neighbours(matrix, target, rows[studied_rows(len(rows))]):
            return None
    return TimeOrder(positions, None, "neighbouring rows depend on each other")
