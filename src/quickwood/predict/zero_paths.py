"""Takes sparse rows down deep trees, skipping from one of a row's entries to the next.

Trees that are grown on a sparse table are mostly long paths, which a row follows for as long as it
has zeros. Here each such path is a run of stops that ends in a leaf, so following it is a scan.
"""

from typing import NamedTuple

import numpy as np

from quickwood.data.cells import Cells, stored_value
from quickwood.model.trees import SplitTests, Trees, goes_left, root_of, split_tests
from quickwood.predict.keyed_nodes import place_of
from quickwood.predict.leaf_values import LeafValues, add_leaves
from quickwood.predict.links import Totals, finish_rows
from quickwood.runtime.arrays import Floats, Int32s, Int64s
from quickwood.runtime.jit import inline, kernel
from quickwood.runtime.span import on_stack

# A row's values are held in slots. Leaves test the first, which is never zero.
_ALWAYS_SET, _UNUSED, _FIRST_SLOT = range(3)


class _Paths(NamedTuple):
    slot: Int32s  # Of each stop.
    place: Int32s  # Its split, or the complement of its leaf's label.
    turn: Int64s  # The stop where rows leave its path, twice, plus 1 if that is to the left.
    roots: Int64s
    column_slots: Int32s
    rules: SplitTests


@inline
def _lay_path(trees: Trees, tree: int, child: int, paths: _Paths, stop: int) -> int:
    """Write the stops from `child` down to the leaf of a row of zeros. Returns the next free."""
    while child >= 0:
        split = trees.split_start[tree] + child
        paths.slot[stop], paths.place[stop] = paths.column_slots[trees.column[split]], split
        side = int(not goes_left(trees, split, 0.0))
        child, paths.turn[stop], stop = trees.children[2 * split + side], side, stop + 1
    paths.slot[stop], paths.place[stop] = _ALWAYS_SET, place_of(trees, tree, child, True)
    return stop + 1


@kernel
def _lay_paths(trees: Trees, paths: _Paths) -> None:
    stop = free = 0
    for tree in range(len(trees.weight)):
        paths.roots[tree], free = free, _lay_path(trees, tree, root_of(trees, tree), paths, free)
        while stop < free:
            if paths.place[stop] >= 0:
                other = trees.children[2 * paths.place[stop] + 1 - paths.turn[stop]]
                paths.turn[stop] += 2 * free
                free = _lay_path(trees, tree, other, paths, free)
            stop += 1


@inline
def _leaf_of(paths: _Paths, stop: int, values: Floats) -> int:
    while True:
        while values[paths.slot[stop]] == 0:
            stop += 1
        split, turn = paths.place[stop], paths.turn[stop]
        if split < 0:
            return split
        is_left = goes_left(paths.rules, split, values[paths.slot[stop]])
        stop = turn >> 1 if is_left == (turn & 1 == 1) else stop + 1


@kernel
def _score_rows(
    paths: _Paths, leaves: LeafValues, totals: Totals, cells: Cells, start: int, stop: int,
    values: Floats, sums: Floats, n_classes: int, out: Floats,
) -> None:  # fmt: skip
    """`values` and `sums` start as zeros. A tree at a time, so that it stays in the cache."""
    leaf, values[_ALWAYS_SET] = on_stack(1, np.int32), 1.0
    for tree in range(len(paths.roots)):
        for row in range(start, stop):
            first, last = cells.row_start[row], cells.row_start[row + 1]
            for entry in range(first, last):
                values[paths.column_slots[cells.columns[entry]]] = stored_value(cells, entry)
            leaf[0] = _leaf_of(paths, paths.roots[tree], values)
            add_leaves(leaves, tree, leaf, sums[(row - start) * totals.stride :], totals.stride)
            for entry in range(first, last):
                values[paths.column_slots[cells.columns[entry]]] = 0.0
    finish_rows(totals, sums, n_classes, out)


class ZeroPathScorer:
    """Scores a sparse table."""

    def __init__(self, trees: Trees, n_columns: int, leaves: LeafValues, totals: Totals) -> None:
        used = np.flatnonzero(np.bincount(trees.column))
        column_slots = np.full(n_columns, _UNUSED, np.int32)
        column_slots[used] = _FIRST_SLOT + np.arange(len(used))
        n_stops = len(trees.column) + len(trees.leaf_value)
        self._paths = _Paths(
            np.empty(n_stops, np.int32), np.empty(n_stops, np.int32), np.zeros(n_stops, np.int64),
            np.empty(len(trees.weight), np.int64), column_slots, split_tests(trees),
        )  # fmt: skip
        _lay_paths(trees, self._paths)
        self._leaves, self._totals, self._n_slots = leaves, totals, _FIRST_SLOT + len(used)

    def row_words(self, is_dense: bool) -> int:
        """The scratch that a row takes, in eight bytes."""
        return self._totals.stride

    def score(self, cells: Cells, start: int, n_classes: int, out: Floats) -> None:
        """Fill `out`, as `finish_rows` does, for the rows from `start` on."""
        values, sums = np.zeros(self._n_slots), np.zeros(len(out) * self._totals.stride)
        _score_rows(
            self._paths, self._leaves, self._totals, cells, start, start + len(out), values, sums,
            n_classes, out,
        )  # fmt: skip
