"""Predictions with one group of columns swapped for another row's, for all groups in one pass.

A row walks each tree once. It is walked again, for a group and a donor row, only from the first
split at which the donor's value turns the other way. All walkers step together, so that their
cache misses overlap and no branch depends on the way that they go.
"""

from typing import NamedTuple

import numpy as np

from quickwood.model.entries import Entries, add_row
from quickwood.model.trees import CATEGORICAL, MISSING_LEFT, Trees, goes_left, root_of
from quickwood.runtime.arrays import Floats, Int32s, Int64s, Ints, UInt8s
from quickwood.runtime.jit import inline, kernel
from quickwood.runtime.machine import bit_length, count_ones, rarely
from quickwood.runtime.span import on_stack, view
from quickwood.runtime.vectors import lane_bits, larger, load, smaller, splat, store, where

# A walker is `group << 11 | row << 3 | donor`. Donor 0 is the row itself.
BLOCK_ROWS = 256
LANES = 8  # A row and its donors.
MOST_GROUPS = 1 << 16
_ROW_SHIFT, _GROUP_SHIFT = 3, 11
_IN_GROUP = (1 << _GROUP_SHIFT) - 1
_WALKERS = 512
# For each set of lanes, as bits, its members first.
_MEMBERS = np.argsort(~np.arange(256)[:, None] >> np.arange(LANES) & 1, kind="stable").astype(
    np.int32
)
# A node is six int32. The first two are its threshold or, for a category set whose codes are all
# below _OTHER_CODE, a mask of the codes that go right. A child below 0 is `~row of values`.
_CELL, _KIND, _CHILDREN, NODE_SIZE = 2, 3, 4, 6
_OTHER_CODE = 63
_LARGE_SET = 4  # Beside MISSING_LEFT and CATEGORICAL in a node's kind; the group is above them.


class SwappedRows(NamedTuple):
    cells: Floats  # (rows, used columns, LANES), and then the first lane again, to spare the cache.
    n_cells: int  # In a row.
    n_rows: int
    n_donors: int
    n_groups: int
    seen: UInt8s  # (trees, BLOCK_ROWS / 8): bits of the rows that a tree must not predict.
    own: Floats  # (rows, outputs): the sums of the rows as they are.
    change: Floats  # (rows, groups, donors, outputs): what a swap adds to them.


class Scratch(NamedTuple):
    turned: Int64s  # (rows, groups + 1): `tree << 8 | donors` that have left the row's path.
    walkers: Int32s  # The rows themselves come first, in BLOCK_ROWS places.
    places: Int32s
    members: Int32s


def scratch_for(n_groups: int, n_donors: int) -> Scratch:
    walkers, places = np.empty((2, BLOCK_ROWS * (1 + n_groups * n_donors) + LANES), np.int32)
    return Scratch(np.zeros(BLOCK_ROWS * (n_groups + 1), np.int64), walkers, places, _MEMBERS)


@kernel
def pack_nodes(trees: Trees, cell_of: Int64s, group_of: Int64s, nodes: Int32s) -> None:
    """Write the splits into `nodes`, with the cell and the group of each one's column.

    A column in no group has the group `n_groups`.
    """
    for tree in range(len(trees.weight)):
        start = trees.split_start[tree]
        for split in range(start, trees.split_start[tree + 1]):
            node, column = nodes[NODE_SIZE * split :], trees.column[split]
            kind = trees.flags[split] & (MISSING_LEFT | CATEGORICAL)
            view(node, np.float64)[0] = trees.threshold[split]
            if kind & CATEGORICAL:
                number, mask = int(trees.threshold[split]), (kind & MISSING_LEFT) - 1
                for place in range(trees.set_start[number], trees.set_start[number + 1]):
                    if trees.set_codes[place] >= _OTHER_CODE:
                        kind |= _LARGE_SET
                        break
                    mask ^= 1 << trees.set_codes[place]
                view(node, np.int64)[0] = mask
            node[_CELL], node[_KIND] = cell_of[column], group_of[column] << _GROUP_SHIFT | kind
            for side in range(2):
                child = trees.children[2 * split + side]
                link = start + child if child >= 0 else ~trees.leaf_value[start + tree + ~child]
                node[_CHILDREN + side] = link


@inline
def _side(trees: Trees, split: int, node: Ints, value: float, is_plain: bool) -> int:
    side = int(value > view(node, np.float64)[0])
    if is_plain:
        return side
    kind = node[_KIND]
    side |= int(value != value) & ~kind
    if len(trees.set_start) == 1:
        return side
    if rarely(kind & _LARGE_SET != 0):
        return int(not goes_left(trees, split, value))
    code = int(larger(smaller(value, float(_OTHER_CODE)), -1.0)) & _OTHER_CODE
    return where(kind & CATEGORICAL != 0, view(node, np.int64)[0] >> code & 1, side)


@inline
def _sides(
    trees: Trees, split: int, node: Ints, cells: Floats, n_lanes: int, is_plain: bool
) -> int:
    """`_side` for each lane, as bits."""
    values, kind = load(cells, 0, LANES), node[_KIND]
    sides = lane_bits(values > view(node, np.float64)[0])
    if is_plain:
        return sides
    if kind & CATEGORICAL == 0:
        return sides | (lane_bits(values == values) ^ 0xFF) * (~kind & MISSING_LEFT)
    sides = 0
    for lane in range(n_lanes):
        sides |= _side(trees, split, node, cells[lane], False) << lane
    return sides


@inline
def _fork(
    trees: Trees, nodes: Ints, tree: int, block: SwappedRows, work: Scratch, is_plain: bool
) -> int:
    """Walk the rows themselves, start a walker wherever a donor turns off, and count those."""
    active, sides = on_stack(BLOCK_ROWS, np.int32), on_stack(BLOCK_ROWS, np.int32)
    first, places, donors = trees.split_start[tree], work.places, (2 << block.n_donors) - 2
    root = first if root_of(trees, tree) >= 0 else ~trees.leaf_value[first + tree]
    count, end = 0, BLOCK_ROWS
    for row in range(block.n_rows):
        places[row], active[count] = root, row
        count += ~block.seen[(tree * BLOCK_ROWS + row) >> 3] >> (row & 7) & int(root >= 0)
    while count > 0:
        for i in range(count):
            split = places[active[i]]
            node = nodes[NODE_SIZE * split :]
            cells = block.cells[(active[i] * block.n_cells + node[_CELL]) * LANES :]
            sides[i] = _sides(trees, split, node, cells, 1 + block.n_donors, is_plain)
        kept = 0
        for i in range(count):
            row, side = active[i], sides[i] & 1
            node = nodes[NODE_SIZE * places[row] :]
            child, other, group = (
                node[_CHILDREN + side],
                node[_CHILDREN + 1 - side],
                node[_KIND] >> _GROUP_SHIFT,
            )
            turned = larger(work.turned[row * (block.n_groups + 1) + group], tree << 8)
            turning = (sides[i] ^ -side) & ~turned & where(group < block.n_groups, donors, 0)
            work.turned[row * (block.n_groups + 1) + group] = turned | turning
            members = load(work.members, turning * LANES, LANES)
            store(work.walkers, end, members | (group << _GROUP_SHIFT | row << _ROW_SHIFT))
            store(places, end, splat(np.int32(other), LANES))
            places[row], active[kept] = child, row
            end += count_ones(turning)
            kept += child >= 0
        count = kept
    return end


@inline
def _finish(
    trees: Trees, nodes: Ints, end: int, block: SwappedRows, work: Scratch, is_plain: bool
) -> None:
    """Take every walker to its leaf, in short loops that each wait for one load at most."""
    names, places = on_stack(_WALKERS, np.int32), on_stack(_WALKERS, np.int32)
    walkers, indices = on_stack(_WALKERS, np.int32), on_stack(_WALKERS, np.int32)
    cells, n_cells, own_start = block.cells, block.n_cells, block.n_rows * block.n_cells * LANES
    waiting, count = BLOCK_ROWS, 0
    while waiting < end or count > 0:
        for name in range(waiting, min(end, waiting + _WALKERS - count)):
            names[count], places[count], walkers[count] = (
                name,
                work.places[name],
                work.walkers[name],
            )
            count += places[count] >= 0
            waiting += 1
        for i in range(count):
            node, walker = nodes[NODE_SIZE * places[i] :], walkers[i]
            cell = ((walker & _IN_GROUP) >> _ROW_SHIFT) * n_cells + node[_CELL]
            is_swapped = walker ^ node[_KIND] <= _IN_GROUP
            indices[i] = where(is_swapped, cell * LANES + (walker & LANES - 1), own_start + cell)
        for i in range(count):
            node = nodes[NODE_SIZE * places[i] :]
            places[i] = node[_CHILDREN + _side(trees, places[i], node, cells[indices[i]], is_plain)]
        for first in range((count - 1) & -32, -1, -32):
            done = lane_bits(load(places, first, 32) < 0) & (1 << min(count - first, 32)) - 1
            while done:
                i = bit_length(done) - 1
                done, i, count = done ^ 1 << i, first + i, count - 1
                work.places[names[i]] = places[i]
                names[i], places[i], walkers[i] = names[count], places[count], walkers[count]


@kernel
def rewalk(
    trees: Trees,
    nodes: Int32s,
    values: Floats,
    entries: Entries,
    block: SwappedRows,
    work: Scratch,
    is_plain: bool,
) -> None:
    """Add every tree's leaf, times its weight. A plain block meets no category or gap.

    Leaves of one number are in `values`. If that is empty, the leaves are in `entries`.
    """
    n_outputs = len(block.own) // block.n_rows
    for tree in range(len(trees.weight)):
        if is_plain:  # Each case is compiled without the other's work.
            end = _fork(trees, nodes, tree, block, work, True)
            _finish(trees, nodes, end, block, work, True)
        else:
            end = _fork(trees, nodes, tree, block, work, False)
            _finish(trees, nodes, end, block, work, False)
        weight, first = trees.weight[tree], trees.output[tree]
        for row in range(block.n_rows):
            if not block.seen[(tree * BLOCK_ROWS + row) >> 3] >> (row & 7) & 1:
                own, leaf = block.own[row * n_outputs + first :], ~work.places[row]
                if len(values) > 0:
                    own[0] += weight * values[leaf]
                else:
                    add_row(entries, leaf, weight, own)
        for number in range(BLOCK_ROWS, end):
            walker = work.walkers[number]
            row, donor = (walker & _IN_GROUP) >> _ROW_SHIFT, walker & LANES - 1
            swap = (row * block.n_groups + (walker >> _GROUP_SHIFT)) * block.n_donors + donor - 1
            change = block.change[swap * n_outputs + first :]
            old, new = ~work.places[row], ~work.places[number]
            if len(values) > 0:
                change[0] += weight * (values[new] - values[old])
            else:
                add_row(entries, old, -weight, change)
                add_row(entries, new, weight, change)
