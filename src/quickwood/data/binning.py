"""Chooses each column's bins for boosting."""

from typing import NamedTuple

import numpy as np

from quickwood.data.cells import cells_of, column_blocks, read_columns
from quickwood.data.edges import threshold_between
from quickwood.runtime.arrays import Bools, Floats, Int64s, Ints, Matrix, for_kernel
from quickwood.runtime.jit import inline, kernel
from quickwood.runtime.threads import run_tasks
from quickwood.runtime.vectors import larger, reinterpret, smaller

SAMPLE_ROWS = 100_000
_TAIL_SHARE = 0.015  # Makes each tail bin about 0.7 of the size of the one before it.
_TAIL_ROWS = 3.0


class Binning(NamedTuple):
    """Column `c` has `marks[start[c]:start[c + 1]]`, one for each bin but the last, for missing.

    A number's mark is its bin's upper edge, so the last is infinity. A category's is its code;
    categories with no bin count as missing.
    """

    start: Int64s
    marks: Floats
    is_category: Bools


class _Marks(NamedTuple):
    """Some columns' marks, one column's after another."""

    marks: Floats
    counts: Ints


def sample_rows(n_rows: int, count: int = SAMPLE_ROWS) -> Ints:
    """The rows that bins are chosen from: one from each of equal stretches of the table."""
    if n_rows <= count:
        return np.arange(n_rows)
    bounds = np.arange(count + 1) * n_rows // count
    return np.random.default_rng(0).integers(bounds[:-1], bounds[1:])


@inline
def _stretched(below: float, total: float) -> float:
    """The share of the weight below, plus some of its logit, so that the tails get finer bins."""
    low, high = below + _TAIL_ROWS, larger(total - below, 0.0) + _TAIL_ROWS
    twos = (reinterpret(low, np.int64) - reinterpret(high, np.int64)) * 2.0**-52
    return below / total + _TAIL_SHARE * 0.693 * twos


@inline
def _merge_equal(values: Floats, weights: Floats, mass: Floats) -> int:
    """Leave the distinct values in front, with the weight up to and including each in `mass`."""
    count, total, previous = 0, 0.0, np.nan
    for i in range(len(values)):
        value = values[i]
        if value != value:
            break
        total += weights[i] if len(weights) > 0 else 1.0
        count += value != previous
        values[count - 1], mass[count - 1], previous = value, total, value
    return count


@inline
def _even_edges(values: Floats, mass: Floats, max_bins: int, marks: Floats) -> int:
    total = mass[len(mass) - 1]
    before, whole = _stretched(0.0, total), _stretched(total, total) - _stretched(0.0, total)
    for i in range(len(mass)):
        after = _stretched(mass[i], total)
        mass[i], before = after - before, after
    # A value heavier than a bin fills just one, and leaves the others more.
    size, n_heavy, n_before = whole / max_bins, 0, -1
    while n_heavy > n_before:
        n_before, n_heavy, light = n_heavy, 0, whole
        for i in range(len(mass)):
            if mass[i] > size:
                n_heavy, light = n_heavy + 1, light - mass[i]
        size = light / larger(max_bins - n_heavy, 1)
    n_edges, filled = 0, 0.0
    for i in range(len(mass) - 1):
        filled += smaller(mass[i], size)
        is_due = filled + smaller(mass[i + 1], size) / 2 > (n_edges + 1) * size
        if (is_due or mass[i] > size or mass[i + 1] > size) and n_edges < max_bins - 1:
            marks[n_edges] = threshold_between(values[i], values[i + 1], 0.5)
            n_edges += 1
    return n_edges


@inline
def _bin_limit(mass: Floats, max_bins: int) -> int:
    """Where one value has nine rows in ten, the few others do not get a bin each."""
    heaviest = total = 0.0
    for i in range(len(mass)):
        heaviest, total = larger(heaviest, mass[i] - total), mass[i]
    if heaviest < 0.9 * total:
        return max_bins
    return int(smaller(larger((total - heaviest) / 8, 16.0), max_bins))


@kernel
def _mark_columns(
    start: Int64s, values: Floats, weights: Floats, limits: Int64s, mass: Floats, marks: Floats,
    counts: Int64s,
) -> None:  # fmt: skip
    """Each column's values are sorted. Its marks go to the front of its part of `marks`."""
    n_marks = 0
    for column in range(len(counts)):
        own = values[start[column] : start[column + 1]]
        own_weights = weights[start[column] :] if len(weights) > 0 else weights
        n_distinct = _merge_equal(own, own_weights, mass)
        n_edges = larger(n_distinct - 1, 0)
        limit = _bin_limit(mass[:n_distinct], limits[column])
        if n_distinct > limit:
            n_edges = _even_edges(own, mass[:n_distinct], limit, marks[n_marks:])
        else:
            for i in range(n_edges):
                marks[n_marks + i] = threshold_between(own[i], own[i + 1], 0.5)
        marks[n_marks + n_edges], counts[column] = np.inf, n_edges + 1
        n_marks += n_edges + 1


def _number_marks(
    start: Ints, values: Floats, weights: Floats, limits: Ints, mass: Floats
) -> _Marks:
    """The marks of columns of sorted values. `mass` is scratch, as long as the longest column."""
    counts = np.minimum(np.diff(start), limits[: len(start) - 1]) + 1
    marks = np.empty(counts.sum())
    _mark_columns(start, values, weights, limits, mass, marks, counts)
    return _Marks(marks[: counts.sum()].copy(), counts)


def _dense_marks(
    matrix: Matrix, rows: Ints | None, weights: Floats, limits: Ints, n_threads: int
) -> _Marks:
    cells, n_rows = cells_of(matrix), len(weights)
    blocks = column_blocks(n_rows, matrix.shape[1], n_threads)
    is_weighted = bool((weights != 1).any())
    # Made on this thread, so that what it allocates next can reuse the memory.
    scratch = np.empty((min(n_threads, len(blocks)), 2, len(blocks[0]), n_rows))

    def mark_block(number: int, worker: int) -> _Marks:
        block, ordered_weights = blocks[number], np.zeros(0)
        values, mass = scratch[worker, :, : len(block)]
        if rows is None:
            read_columns(cells, block.start, n_rows, values)
        else:
            for column, own in zip(block, values, strict=True):
                own[:] = matrix[:, column].take(rows)
        if is_weighted:
            order = np.argsort(values, axis=1)
            values, ordered_weights = np.take_along_axis(values, order, 1), weights[order].ravel()
        else:
            values.sort(axis=1)
        start = np.arange(len(values) + 1) * n_rows
        return _number_marks(start, values.ravel(), ordered_weights, limits[block.start :], mass[0])

    marks, counts = zip(*run_tasks(mark_block, len(blocks), n_threads), strict=True)
    return _Marks(np.concatenate(marks), np.concatenate(counts))


def _sparse_marks(matrix: Matrix, weights: Floats, limits: Ints) -> _Marks:
    """A column's absent entries stand as one zero with all their weight."""
    matrix = matrix.tocsc()
    counts = np.diff(matrix.indptr)
    owner, entry_weights = np.repeat(np.arange(len(counts)), counts), weights[matrix.indices]
    zeros = np.flatnonzero(counts < len(weights))
    zero_weights = weights.sum() - np.bincount(owner, entry_weights, len(counts))[zeros]
    owner, values = np.append(owner, zeros), np.append(matrix.data, np.zeros(len(zeros)))
    order = np.lexsort((values, owner))
    start = np.searchsorted(owner[order], np.arange(len(counts) + 1))
    ordered_weights = np.append(entry_weights, zero_weights)[order]
    return _number_marks(start, values[order], ordered_weights, limits, np.empty(counts.max() + 1))


def _commonest_codes(column: Matrix, weights: Floats, max_bins: int) -> Floats:
    codes = np.ravel(column if isinstance(column, np.ndarray) else column.toarray())
    totals = np.bincount(np.fmax(codes + 1, 0).astype(np.intp), weights, 2)[1:]
    commonest = np.argsort(-totals, kind="stable")[
        : min(max_bins, max(np.count_nonzero(totals), 1))
    ]
    return np.sort(commonest).astype(np.float64)


def choose_bins(
    matrix: Matrix, weights: Floats, n_levels: Ints, limits: Ints, n_threads: int
) -> Binning:
    """Choose each column's bins on a sample. One within its limit gets a bin for each value."""
    is_dense, rows = isinstance(matrix, np.ndarray), None
    if len(weights) > SAMPLE_ROWS:
        rows = sample_rows(len(weights))
        weights = weights[rows]
        if not (is_dense and matrix.flags.f_contiguous):  # Otherwise a column is sampled at a time.
            matrix, rows = matrix[rows], None
    weights, limits = for_kernel(weights, np.float64), for_kernel(limits, np.int64)
    if is_dense:
        marks, counts = _dense_marks(
            matrix, rows, weights, limits, n_threads if matrix.size > 20_000 else 1
        )
    else:
        marks, counts = _sparse_marks(matrix, weights, limits)
    if np.any(n_levels):
        by_column = np.split(marks, np.cumsum(counts)[:-1])
        for column in np.flatnonzero(n_levels).tolist():
            codes = matrix[:, [column]] if rows is None else matrix[:, column].take(rows)
            by_column[column] = _commonest_codes(codes, weights, limits[column])
            counts[column] = len(by_column[column])
        marks = np.concatenate(by_column)
    return Binning(np.append(0, np.cumsum(counts)), marks, np.asarray(n_levels) > 0)
