"""Grows isolation trees: random splits of a small sample, which set unusual rows apart soonest."""

import math
from typing import NamedTuple

import numpy as np

from quickwood.data.cells import Cells, any_value, cells_of
from quickwood.model.isolation import score_terms
from quickwood.model.trees import CATEGORICAL, MISSING_LEFT, Trees, join_trees, make_trees
from quickwood.runtime.arrays import Floats, Int32s, Int64s, Ints, Matrix, UInt8s, by_rows
from quickwood.runtime.jit import inline, kernel, subroutine
from quickwood.runtime.random import draw, draw_below, draw_fraction
from quickwood.runtime.threads import run_tasks
from quickwood.runtime.vectors import larger, smaller

_NO_COLUMN = -1
_THREADED_ROWS = 4_000  # A tree of fewer rows is grown sooner than it is handed to a thread.


class _Tree(NamedTuple):
    """One tree's sample, its scratch, and the arrays of `Trees` that it fills."""

    cells: Cells
    n_levels: Int32s
    columns: Int64s  # That it may split on, in any order.
    rows: Int64s  # Each node has a range of them.
    values: Floats  # Of those rows, in the column at hand.
    stack: Int64s  # For each node to come: its range, its depth, and its place in `children`.
    column: Int32s
    threshold: Floats
    flags: UInt8s
    children: Int32s
    leaf_rows: Int64s
    leaf_depth: Int64s
    set_members: Int64s  # A split's number times 2**32, plus a code. With repeats.


@subroutine
def _draw_column(tree: _Tree, start: int, stop: int, key: int) -> tuple[int, float, float, int]:
    """Read a random column that varies in the node; give it, its finite range and its gaps."""
    columns = tree.columns
    for turn in range(len(columns)):
        pick = turn + draw_below(key, turn, len(columns) - turn)
        columns[turn], columns[pick] = columns[pick], columns[turn]
        low, high, n_gaps, varies = np.inf, -np.inf, 0, False
        for i in range(start, stop):
            value = tree.values[i] = any_value(tree.cells, tree.rows[i], columns[turn])
            n_gaps += value != value
            varies |= value != tree.values[start]
            if abs(value) < np.inf:
                low, high = smaller(low, value), larger(high, value)
        if varies and n_gaps < stop - start:
            return columns[turn], low, high, n_gaps
    return _NO_COLUMN, 0.0, 0.0, 0


@inline
def _goes_left(value: float, threshold: float, is_category: bool, key: int) -> bool:
    """Each category, and a gap, takes a side at random."""
    if value != value:
        return draw(key, -1) & 1 == 1
    return draw(key, int(value)) & 1 == 1 if is_category else value <= threshold


@subroutine
def _partition(
    tree: _Tree, start: int, stop: int, threshold: float, is_category: bool, key: int
) -> int:
    middle = start
    for i in range(start, stop):
        if _goes_left(tree.values[i], threshold, is_category, key):
            tree.rows[middle], tree.rows[i] = tree.rows[i], tree.rows[middle]
            tree.values[middle], tree.values[i] = tree.values[i], tree.values[middle]
            middle += 1
    return middle


@inline
def _draw_threshold(low: float, high: float, key: int) -> float:
    """Even over the finite range, or else at an end of it, to set gaps or infinities apart."""
    if low < high and draw_below(key, -3, 4) > 0:
        share = draw_fraction(key, -2)
        return low * (1 - share) + high * share
    return high if draw(key, -4) & 1 else -np.inf


@kernel
def _grow(tree: _Tree, max_depth: int, seed: int) -> tuple[int, int]:
    """Grow one tree in preorder, and return its numbers of splits and of set members."""
    stack, size, n_splits, n_leaves, n_members = tree.stack, 4, 0, 0, 0
    stack[0], stack[1], stack[2], stack[3] = 0, len(tree.rows), 0, -1
    while size > 0:
        size -= 4
        start, stop, depth, place = stack[size], stack[size + 1], stack[size + 2], stack[size + 3]
        key, column, low, high, n_gaps = draw(seed, n_splits + n_leaves), _NO_COLUMN, 0.0, 0.0, 0
        if depth < max_depth and stop - start > 1:
            column, low, high, n_gaps = _draw_column(tree, start, stop, key)
        if place >= 0:
            tree.children[place] = ~n_leaves if column == _NO_COLUMN else n_splits
        if column == _NO_COLUMN:
            tree.leaf_rows[n_leaves], tree.leaf_depth[n_leaves] = stop - start, depth
            n_leaves += 1
            continue
        is_category, middle, threshold = tree.n_levels[column] > 0, start, 0.0
        while middle in (start, stop):  # The column varies, so some draw parts the rows.
            key = draw(key, -5)
            threshold = _draw_threshold(low, high, key)
            middle = _partition(tree, start, stop, threshold, is_category, key)
        # A gap or a category that the node never met is unusual, so it takes the smaller side.
        gaps_go_left = 2 * middle < start + stop
        if n_gaps > 0:
            gaps_go_left = _goes_left(np.nan, threshold, is_category, key)
        tree.column[n_splits], tree.threshold[n_splits] = column, threshold
        tree.flags[n_splits] = MISSING_LEFT * gaps_go_left | CATEGORICAL * is_category
        if is_category:
            for i in range(middle if gaps_go_left else start, stop if gaps_go_left else middle):
                tree.set_members[n_members] = n_splits << 32 | int(tree.values[i])
                n_members += 1
        for first, last, side in ((middle, stop, 1), (start, middle, 0)):
            stack[size], stack[size + 1], stack[size + 2] = first, last, depth + 1
            stack[size + 3], size = 2 * n_splits + side, size + 4
        n_splits += 1
    return n_splits, n_members


def _one_tree(
    cells: Cells, n_levels: Ints, columns: Ints, rows: Ints, seed: int, number: int
) -> Trees:
    size, max_depth = len(rows), max(len(rows) - 1, 1).bit_length()
    tree = _Tree(
        cells, n_levels, columns.astype(np.int64), rows.astype(np.int64), np.empty(size),
        np.empty(4 * max_depth + 8, np.int64), np.empty(size, np.int32), np.empty(size),
        np.empty(size, np.uint8), np.empty(2 * size, np.int32), np.empty(size, np.int64),
        np.empty(size, np.int64), np.empty(size * max_depth, np.int64),
    )  # fmt: skip
    n_splits, n_members = _grow(tree, max_depth, seed)
    threshold, flags = tree.threshold[:n_splits], tree.flags[:n_splits]
    members, on_sets = np.unique(tree.set_members[:n_members]), np.flatnonzero(flags & CATEGORICAL)
    threshold[on_sets] = np.arange(len(on_sets))
    leaf_rows = tree.leaf_rows[: n_splits + 1]
    return make_trees(
        split_start=[0, n_splits],
        weight=[1.0],
        output=[0],
        round=[number],
        seed=[0],
        column=tree.column[:n_splits],
        threshold=threshold,
        children=tree.children[: 2 * n_splits].reshape(-1, 2),
        flags=flags,
        gain=np.ones(n_splits),
        leaf_value=np.arange(n_splits + 1),
        leaf_weight=leaf_rows,
        leaf_rows=leaf_rows,
        leaf_impurity=[],
        values=score_terms(tree.leaf_depth[: n_splits + 1], leaf_rows, size)[:, None],
        set_start=np.searchsorted(members >> 32, np.concatenate([on_sets, [n_splits]])),
        set_codes=members & 0xFFFFFFFF,
    )


class Sampling(NamedTuple):
    """What each tree is grown on."""

    n_rows: int
    n_columns: int
    with_replacement: bool


def grow_isolation_trees(
    matrix: Matrix, n_levels: Ints, weights: Floats, sampling: Sampling, seeds: list[int],
    first_round: int, n_threads: int,
) -> Trees:  # fmt: skip
    """A tree for each seed. Rows of uneven weight are drawn by weight, with replacement."""
    matrix = by_rows(matrix)
    cells, (n_rows, n_columns) = cells_of(matrix), matrix.shape
    running = np.cumsum(weights) if weights.min() < weights.max() else None

    def grow(index: int, _: int) -> Trees:
        rng = np.random.default_rng(seeds[index])
        if running is None:
            rows = rng.choice(n_rows, sampling.n_rows, sampling.with_replacement)
        else:
            rows = np.searchsorted(running[:-1], rng.random(sampling.n_rows) * running[-1], "right")
        # Of a sparse table, only the columns that the sample has entries in can vary.
        is_dense = isinstance(matrix, np.ndarray)
        columns = np.arange(n_columns) if is_dense else np.unique(matrix[rows].indices)
        kept = math.ceil(len(columns) * sampling.n_columns / n_columns)
        columns = rng.permutation(columns)[:kept]
        return _one_tree(cells, n_levels, columns, rows, seeds[index], first_round + index)

    n_threads = n_threads if sampling.n_rows >= _THREADED_ROWS else 1
    return join_trees(run_tasks(grow, len(seeds), n_threads))
