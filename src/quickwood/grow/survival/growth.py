"""The loop that grows survival trees, straight into a model's arrays."""

from typing import Annotated

import numpy as np

from quickwood.data.cells import any_value
from quickwood.data.edges import threshold_between
from quickwood.grow.survival.search import GAP, Work, find_split, key_of, sum_at_risk, tied_events
from quickwood.model.leaf_curves import LeafCurves
from quickwood.model.trees import CATEGORICAL, MISSING_LEFT, Trees
from quickwood.runtime.arrays import Array, Floats, Int32s, Int64s, record_type
from quickwood.runtime.jit import inline, kernel, subroutine
from quickwood.runtime.random import draw
from quickwood.runtime.sorting import sort_by_high_half

# A node that waits its turn. `link` is its place in its parent's `children`, or -1.
PENDING = record_type(
    start=np.int32, stop=np.int32, depth=np.int32, n_constant=np.int32, link=np.int64
)
SPLITS, LEAVES, SETS, STEPS, N_COUNTS = range(5)  # What is counted of the trees so far.


@subroutine
def _write_leaf(
    work: Work, rows: Int32s, leaf: int, trees: Trees, curves: LeafCurves, first_step: int
) -> None:
    """Write the rows' Kaplan-Meier curve, and the risk that sums it up."""
    at_risk, first, step, surviving, risk = work.expected, 0, first_step, 1.0, 0.0
    sum_at_risk(work, rows, at_risk)
    while first < len(rows):
        stop, events = tied_events(work, rows, first)
        if events > 0:
            moment, drop = work.moments[rows[first]], surviving * min(events / at_risk[first], 1.0)
            curves.step_time[step], curves.step_drop[step] = moment - 1, drop
            step, surviving = step + 1, surviving - drop
            risk += drop * work.later_share[moment]
        first = stop
    curves.n_steps[leaf], trees.leaf_value[leaf], trees.values[leaf] = step - first_step, leaf, risk
    trees.leaf_weight[leaf], trees.leaf_rows[leaf] = at_risk[0], len(rows)


@subroutine
def _partition(work: Work, rows: Int32s) -> int:
    """Move the best split's left rows to the front, keeping each side's order, and count them."""
    search, table = work.search[0], work.table
    column, n_left, n_right, left_weight = search.column, 0, 0, 0.0
    has_levels, last_key = table.columns[column].n_levels > 0, 0
    if has_levels:
        for index in range(search.n_levels):
            work.is_left_level[work.levels[index]] = index < search.n_left_levels
    else:
        last_key = key_of(table, column, search.low_row)
    for position in range(len(rows)):
        row = rows[position]
        key = key_of(table, column, row)
        is_left = work.is_left_level[key] != 0 if has_levels else key <= last_key
        is_left = search.gaps_go_left if key == GAP else is_left
        rows[n_left] = work.spare[n_right] = row
        n_left, n_right = n_left + is_left, n_right + 1 - is_left
        left_weight += work.weights[row] * is_left
    for index in range(n_right):
        rows[n_left + index] = work.spare[index]
    if not search.has_gaps:
        search.gaps_go_left = 2 * left_weight > search.weight
    return n_left


@inline
def _write_set(work: Work, trees: Trees, number: int) -> None:
    """Write the categories that go the other way to gaps."""
    search, start = work.search[0], trees.set_start[number]
    n_left = search.n_left_levels
    keys = work.levels[n_left : search.n_levels] if search.gaps_go_left else work.levels[:n_left]
    for index in range(len(keys)):
        work.items[index] = np.int64(keys[index] - 1) << 32
    sort_by_high_half(work.items[: len(keys)], work.spare)
    for index in range(len(keys)):
        trees.set_codes[start + index] = work.items[index] >> 32
    trees.set_start[number + 1] = start + len(keys)


@inline
def _write_split(work: Work, trees: Trees, counts: Int64s) -> None:
    search, split, cells = work.search[0], counts[SPLITS], work.table.cells
    flags, threshold = MISSING_LEFT if search.gaps_go_left else 0, np.inf
    if work.table.columns[search.column].n_levels > 0:
        _write_set(work, trees, counts[SETS])
        flags, threshold = flags | CATEGORICAL, float(counts[SETS])
        counts[SETS] += 1
    elif search.high_row >= 0:
        low = any_value(cells, search.low_row, search.column)
        threshold = threshold_between(low, any_value(cells, search.high_row, search.column), 0.5)
    trees.column[split], trees.threshold[split] = search.column, threshold
    trees.flags[split], trees.gain[split] = flags, search.statistic
    counts[SPLITS] += 1


@subroutine
def _grow_tree(
    work: Work, by_time: Int32s, seed: int, pending: Array, trees: Trees, curves: LeafCurves,
    counts: Int64s,
) -> bool:  # fmt: skip
    """Add a tree of the rows that have weight."""
    search, n_rows, n_pending, n_leaves = work.search[0], 0, 1, 0
    for position in range(len(by_time)):
        work.rows[n_rows] = by_time[position]
        n_rows += work.weights[by_time[position]] > 0
    for column in range(len(work.columns)):
        work.columns[column] = column
    root, first_split = pending[0], counts[SPLITS]
    root.start, root.stop, root.depth, root.n_constant, root.link = 0, n_rows, 0, 0, -1
    while n_pending > 0:
        n_pending -= 1
        node, split = pending[n_pending], counts[SPLITS] - first_split
        start, stop, depth = node.start, node.stop, node.depth
        search.start, search.stop, search.n_constant = start, stop, node.n_constant
        search.column, rows = -1, work.rows[start:stop]
        if depth < work.max_depth and len(rows) >= work.min_rows_to_split:
            find_split(work, draw(seed, split + n_leaves))
        if node.link >= 0:
            trees.children[node.link] = split if search.column >= 0 else ~n_leaves
        if search.column < 0:
            _write_leaf(work, rows, counts[LEAVES], trees, curves, counts[STEPS])
            counts[STEPS] += curves.n_steps[counts[LEAVES]]
            counts[LEAVES] += 1
            n_leaves += 1
            continue
        if trees.set_start[counts[SETS]] + len(work.levels) > len(trees.set_codes):
            return False
        middle = start + _partition(work, rows)
        _write_split(work, trees, counts)
        for side in range(2):  # The left child is on top, so that splits come in preorder.
            child = pending[n_pending + 1 - side]
            child.start, child.stop = (middle, stop) if side else (start, middle)
            child.depth, child.n_constant = depth + 1, search.n_constant
            child.link = 2 * (first_split + split) + side
        n_pending += 2
    return True


@kernel
def grow_trees(
    work: Work, by_time: Int32s, seeds: Int64s, weights: Floats, pending: Annotated[Array, PENDING],
    trees: Trees, curves: LeafCurves, counts: Int64s,
) -> bool:  # fmt: skip
    """Grow a tree for each seed and row of `weights`, unless `trees.set_codes` proves too short."""
    for field in range(N_COUNTS):
        counts[field] = 0
    for tree in range(len(seeds)):
        for row in range(len(by_time)):
            work.weights[row] = weights[tree * len(by_time) + row]
        if not _grow_tree(work, by_time, seeds[tree], pending, trees, curves, counts):
            return False
        trees.split_start[tree + 1] = counts[SPLITS]
        trees.weight[tree], trees.seed[tree] = 1.0, seeds[tree]
    return True
