"""Sends a large block of rows down a tree one node at a time, by splitting lists of rows.

A node's category set is then read once for all its rows, so this suits trees with many large sets.
Nodes are taken level by level, so that one need not wait for the one before it.
"""

from typing import NamedTuple

import numpy as np

from quickwood.data.cells import Cells, dense_value, read_column
from quickwood.model.trees import CATEGORICAL, MISSING_LEFT, goes_left
from quickwood.predict.keyed_nodes import FLAG_BITS, KeyedNodes, keys_of
from quickwood.predict.leaf_values import LeafValues, add_leaves
from quickwood.predict.links import Totals, finish_rows
from quickwood.predict.walk_step import Paths
from quickwood.runtime.arrays import Floats, Int32s, Ints, UInt8s
from quickwood.runtime.jit import inline, kernel, subroutine
from quickwood.runtime.machine import count_ones, prefetch, rarely, trailing_zeros
from quickwood.runtime.span import on_stack
from quickwood.runtime.vectors import (
    convert,
    gather,
    lane_bits,
    load,
    permute,
    smaller,
    splat,
    store,
    vector,
)

ROWS = 1 << 15  # In a block, so that most nodes get many.
_TILE = 256
# For each choice of sides for eight rows: the left ones in order, then the right ones.
_LANE_ORDERS = np.argsort(np.arange(256)[:, None] >> np.arange(8) & 1, kind="stable").astype("u1")


class _Block(NamedTuple):
    """Scratch. `size` is the rows plus 8, as vectors are read and written past a list's end."""

    cells: Cells
    start: int
    size: int
    keys: Int32s  # (slots, size).
    lists: Int32s  # (2 levels, 2 * size): left lists grow up from the front, and right ones down.
    # Three queues of (place, start of its list, rows): two levels of splits, and a level's leaves.
    queues: Int32s
    marks: Int32s  # For each key: 1 plus the last split whose set held it.
    finished: Int32s  # (2, size): rows that have reached a leaf, and the leaves.
    places: Int32s  # The same leaves, by row.
    lane_orders: UInt8s


@inline
def _fill_keys(keyed: KeyedNodes, block: _Block) -> None:
    tile, n_rows = on_stack(_TILE, np.float64), len(block.places)
    for first in range(0, n_rows, _TILE):
        values = tile[: smaller(_TILE, n_rows - first)]
        for slot in range(keyed.n_slots):
            read_column(block.cells, keyed.slot_column[slot], block.start + first, values)
            n_codes, keys = splat(np.int32(keyed.slot_codes[slot]), 8), block.keys[first:]
            for i in range(0, len(values), 8):
                store(keys, slot * block.size + i, keys_of(load(tile, i, 8), n_codes))


@inline
def _deal(block: _Block, first: int, n_rows: int, sides: int, left: int, right: int) -> int:
    """Add up to eight rows of a list to the ends of the children's. Returns how many went right."""
    sides &= (1 << smaller(n_rows, 8)) - 1
    order = convert(load(block.lane_orders, 8 * sides, 8), np.int32)
    rows = permute(load(block.lists, first, 8), order)
    store(block.lists, left, rows)
    store(block.lists, right - 8, rows)
    return count_ones(sides)


@subroutine
def _settle(paths: Paths, block: _Block, split: int, rows: Ints, undecided: int, sides: int) -> int:
    """Correct the bits of `sides` for the rows whose keys cannot decide the split."""
    undecided &= (1 << smaller(len(rows), 8)) - 1
    while undecided:
        lane, undecided = trailing_zeros(undecided), undecided & undecided - 1
        value = dense_value(block.cells, block.start + rows[lane], paths.rules.column[split])
        sides = sides & ~(1 << lane) if goes_left(paths.rules, split, value) else sides | 1 << lane
    return sides


@inline
def _split_list(
    paths: Paths, block: _Block, split: int, first: int, count: int, left: int, right: int
) -> int:
    """Write a node's left rows from `left` up, and its right rows, which it counts, from `right`
    down."""
    limit, test = paths.keyed.nodes[4 * split], paths.keyed.nodes[4 * split + 1]
    keys, rows, n_right = block.keys[(test >> FLAG_BITS) * block.size :], block.lists[first:], 0
    missing_left = test & MISSING_LEFT
    if test & CATEGORICAL:
        marks, rules, number = block.marks, paths.rules, int(paths.rules.threshold[split])
        for i in range(rules.set_start[number], rules.set_start[number + 1]):
            marks[rules.set_codes[i] + 1] = split + 1
        for i in range(0, count, 8):
            own = rows[i:]
            found = vector(
                np.int32(marks[keys[own[0]]]), marks[keys[own[1]]], marks[keys[own[2]]],
                marks[keys[own[3]]], marks[keys[own[4]]], marks[keys[own[5]]],
                marks[keys[own[6]]], marks[keys[own[7]]],
            )  # fmt: skip
            sides = lane_bits(found == split + 1) ^ missing_left - 1
            n_right += _deal(
                block, first + i, count - i, sides, left + i - n_right, right - n_right
            )
        return n_right
    for i in range(0, count, 8):
        key = gather(keys, rows, i, 8)
        # Adding 1 turns the missing key, which is the largest, into the smallest.
        sides, ties = lane_bits(key + missing_left > limit + missing_left), key == limit | 1
        if rarely(lane_bits(ties) != 0):
            sides = _settle(paths, block, split, rows[i:count], lane_bits(ties), sides)
        n_right += _deal(block, first + i, count - i, sides, left + i - n_right, right - n_right)
    return n_right


@inline
def _enqueue(queue: Ints, end: int, place: int, first: int, count: int, is_wanted: bool) -> int:
    queue[end], queue[end + 1], queue[end + 2] = place, first, count
    return end + 3 * (is_wanted & (count > 0))


@subroutine
def _sift_tree(paths: Paths, block: _Block, root: int) -> None:
    """Fill `block.places` with the complement of each row's leaf label."""
    size, nodes, finished = block.size, paths.keyed.nodes, block.finished
    n_rows, leaves = len(block.places), block.queues[6 * size :]
    for row in range(n_rows):
        block.lists[row], finished[row], finished[size + row] = row, row, root
    end, level, n_finished = _enqueue(block.queues, 0, root, 0, n_rows, root >= 0), 0, 0
    while end > 0:
        splits, below = block.queues[3 * size * level :], block.queues[3 * size * (1 - level) :]
        level, below_end, leaves_end = 1 - level, 0, 0
        left, right = 2 * size * level, 2 * size * (level + 1)
        for i in range(0, end, 3):
            split, count = splits[i], splits[i + 2]
            n_right = _split_list(paths, block, split, splits[i + 1], count, left, right)
            for side in range(2):
                child = nodes[4 * split + 2 + side]
                first, share = (right - n_right, n_right) if side else (left, count - n_right)
                prefetch(nodes, 4 * child)
                below_end = _enqueue(below, below_end, child, first, share, child >= 0)
                leaves_end = _enqueue(leaves, leaves_end, child, first, share, child < 0)
            left, right = left + count, right - count
        for i in range(0, leaves_end, 3):
            for lane in range(0, leaves[i + 2], 8):
                store(finished, n_finished + lane, load(block.lists, leaves[i + 1] + lane, 8))
                store(finished, size + n_finished + lane, splat(np.int32(leaves[i]), 8))
            n_finished += leaves[i + 2]
        end = below_end
    for i in range(n_rows):
        block.places[finished[i]] = finished[size + i]


@kernel
def _sift_rows(
    paths: Paths, leaves: LeafValues, totals: Totals, block: _Block, sums: Floats, n_classes: int,
    out: Floats,
) -> None:  # fmt: skip
    _fill_keys(paths.keyed, block)
    for tree in range(len(leaves.weight)):
        _sift_tree(paths, block, paths.keyed.roots[tree])
        add_leaves(leaves, tree, block.places, sums, totals.stride)
    finish_rows(totals, sums, n_classes, out)


class Sieve:
    """Scores a dense table, with a walker's nodes."""

    def __init__(self, paths: Paths, leaves: LeafValues, totals: Totals) -> None:
        self._paths, self._leaves, self._totals = paths, leaves, totals

    def row_words(self, is_dense: bool) -> int:
        """The scratch that a row takes, in eight bytes."""
        return self._paths.keyed.n_slots // 2 + 8 + self._totals.stride

    def score(self, cells: Cells, start: int, n_classes: int, out: Floats) -> None:
        """Fill `out`, as `finish_rows` does, for the rows from `start` on."""
        keyed, size = self._paths.keyed, len(out) + 8
        block = _Block(
            cells, start, size,
            keys=np.empty(keyed.n_slots * size, np.int32),
            lists=np.zeros(4 * size + 8, np.int32),  # What lies past a list must be some row too.
            queues=np.empty(9 * size, np.int32),
            marks=np.zeros(int(keyed.slot_codes.max()) + 2, np.int32),
            finished=np.empty(2 * size, np.int32),
            places=np.empty(len(out), np.int32),
            lane_orders=_LANE_ORDERS,
        )  # fmt: skip
        sums = np.zeros(len(out) * self._totals.stride)
        _sift_rows(self._paths, self._leaves, self._totals, block, sums, n_classes, out)
