"""Predictions with one group of columns swapped for another row's, for all groups in one pass.

A row walks each tree once. It is walked again, for a group and a donor row, only from the first
split at which the donor's value turns the other way. All walkers step together, so that their
cache misses overlap and no branch depends on the way that they go.
"""

from typing import NamedTuple

import numpy as np

from quickwood.model.trees import CATEGORICAL, MISSING_LEFT, Trees, goes_left, root_of
from quickwood.runtime.arrays import Array, Floats, Ints
from quickwood.runtime.jit import inline, kernel
from quickwood.runtime.span import view
from quickwood.runtime.vectors import where

# A walker is `group << 11 | donor << 8 | row`. Donor 0 is the row itself.
BLOCK_ROWS = 256
MOST_DONORS = 7
MOST_GROUPS = 1 << 16
_ROW, _DONOR_AND_ROW, _GROUP_SHIFT = 0xFF, 0x7FF, 11
_WALKERS = 512
# A node is six int32. The first two are its threshold or, for a category set whose codes are all
# below _OTHER_CODE, a mask of the codes that go right. A child below 0 is `~row of values`.
_CELL, _KIND, _CHILDREN, NODE_SIZE = 2, 3, 4, 6
_OTHER_CODE = 63
_LARGE_SET = 4  # Beside MISSING_LEFT and CATEGORICAL in a node's kind; the group is above them.


class Block(NamedTuple):
    cells: Floats  # (1 + donors, BLOCK_ROWS, used columns)
    n_cells: int  # In a row.
    n_rows: int
    n_donors: int
    n_groups: int
    seen: Array  # (trees, BLOCK_ROWS / 8): bits of the rows that a tree must not predict.
    own: Floats  # (rows, outputs): the sums of the rows as they are.
    change: Floats  # (rows, groups, donors, outputs): what a swap adds to them.


class Scratch(NamedTuple):
    turned: Ints  # (rows, groups): `tree << 8 | donors` that have left the row's path. Starts at 0.
    walkers: Ints  # Both (BLOCK_ROWS + rows * groups * donors + 1,)
    places: Ints
    active: Ints  # (_WALKERS,)


def scratch_for(n_groups: int, n_donors: int) -> Scratch:
    walkers, places = np.empty((2, BLOCK_ROWS * (1 + n_groups * n_donors) + 1), np.int32)
    turned = np.zeros(BLOCK_ROWS * n_groups, np.int64)
    return Scratch(turned, walkers, places, np.empty(_WALKERS, np.int32))


@kernel
def pack_nodes(trees: Trees, cell_of: Ints, group_of: Ints, nodes: Ints) -> None:
    """`cell_of` and `group_of` are by column. A column in no group has the group `n_groups`."""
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
    if kind & _LARGE_SET:
        return int(not goes_left(trees, split, value))
    side |= int(value != value) & ~kind
    code = int(where((value >= 0) & (value < _OTHER_CODE), value, _OTHER_CODE))
    return where(kind & CATEGORICAL != 0, view(node, np.int64)[0] >> code & 1, side)


@inline
def _fork(trees: Trees, nodes: Ints, tree: int, block: Block, work: Scratch, is_plain: bool) -> int:
    """Walk the rows themselves, start a walker wherever a donor turns off, and count those."""
    first = trees.split_start[tree]
    root = first if root_of(trees, tree) >= 0 else ~trees.leaf_value[first + tree]
    n_active, end = 0, BLOCK_ROWS
    for row in range(block.n_rows):
        work.places[row], work.active[n_active] = root, row
        n_active += ~block.seen[(tree * BLOCK_ROWS + row) >> 3] >> (row & 7) & int(root >= 0)
    while n_active > 0:
        kept = 0
        for index in range(n_active):
            row = work.active[index]
            split = work.places[row]
            node = nodes[NODE_SIZE * split :]
            cells, group = (
                block.cells[row * block.n_cells + node[_CELL] :],
                node[_KIND] >> _GROUP_SHIFT,
            )
            side = _side(trees, split, node, cells[0], is_plain)
            child, other = node[_CHILDREN + side], node[_CHILDREN + 1 - side]
            work.places[row], work.active[kept] = child, row
            kept += child >= 0
            if group < block.n_groups:
                turned = work.turned[row * block.n_groups + group]
                turned = where(turned >> 8 == tree, turned, tree << 8)
                for donor in range(1, block.n_donors + 1):
                    value = cells[donor * BLOCK_ROWS * block.n_cells]
                    turns = (_side(trees, split, node, value, is_plain) ^ side) & ~turned >> donor
                    work.walkers[end], work.places[end] = (
                        group << _GROUP_SHIFT | donor << 8 | row,
                        other,
                    )
                    end += turns
                    turned |= turns << donor
                work.turned[row * block.n_groups + group] = turned
        n_active = kept
    return end


@inline
def _finish(
    trees: Trees, nodes: Ints, end: int, block: Block, work: Scratch, is_plain: bool
) -> None:
    """Take every walker to its leaf."""
    waiting, n_active = BLOCK_ROWS, 0
    while waiting < end or n_active > 0:
        while waiting < end and n_active < _WALKERS:
            work.active[n_active] = waiting
            n_active += work.places[waiting] >= 0
            waiting += 1
        kept = 0
        for index in range(n_active):
            number = work.active[index]
            walker, split = work.walkers[number], work.places[number]
            node = nodes[NODE_SIZE * split :]
            row = walker & where(walker ^ node[_KIND] <= _DONOR_AND_ROW, _DONOR_AND_ROW, _ROW)
            value = block.cells[row * block.n_cells + node[_CELL]]
            child = node[_CHILDREN + _side(trees, split, node, value, is_plain)]
            work.places[number], work.active[kept] = child, number
            kept += child >= 0
        n_active = kept


@kernel
def rewalk(
    trees: Trees,
    nodes: Ints,
    values: Floats,
    width: int,
    block: Block,
    work: Scratch,
    is_plain: bool,
) -> None:
    """Add every tree's `values`, times its weight. A plain block meets no category or gap."""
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
                own, leaf = (
                    block.own[row * n_outputs + first :],
                    values[~work.places[row] * width :],
                )
                for output in range(width):
                    own[output] += weight * leaf[output]
        for number in range(BLOCK_ROWS, end):
            walker = work.walkers[number]
            row, donor = walker & _ROW, (walker & _DONOR_AND_ROW) >> 8
            swap = (row * block.n_groups + (walker >> _GROUP_SHIFT)) * block.n_donors + donor - 1
            change = block.change[swap * n_outputs + first :]
            old, new = values[~work.places[row] * width :], values[~work.places[number] * width :]
            if width == 1:
                change[0] += weight * (new[0] - old[0])
            else:
                for output in range(width):
                    change[output] += weight * (new[output] - old[output])
