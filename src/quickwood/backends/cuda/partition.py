"""Sends rows down a tree on the GPU: to the root, to a node's children, and to their leaves."""

import numpy as np

from quickwood.backends.cuda.state import DeviceTable, Workspace, next_stretch, own_share
from quickwood.backends.cuda.threads import (
    WARP_SIZE,
    Thread,
    add_atomically,
    from_lane,
    lanes_where,
    load_four,
    sum_before,
    sync_block,
    warp_sum,
)
from quickwood.grow.boost.state import NONE, WITH_MISSING, Tree
from quickwood.grow.boost.sums import nearest_integer
from quickwood.grow.boost.tree import left_bins_of
from quickwood.model.trees import CATEGORICAL, MISSING_LEFT
from quickwood.runtime.arrays import Ints
from quickwood.runtime.jit import inline
from quickwood.runtime.machine import count_ones
from quickwood.runtime.sorting import LOW_HALF
from quickwood.runtime.span import on_stack
from quickwood.runtime.vectors import Vector, smaller, where

ROWS_A_THREAD = 8
LEFT, RIGHT, NOWHERE = range(3)
_COLUMN, _LAST_LEFT, _MISSING, _LEFT_CHILD = range(4)


@inline
def write_route(tree: Tree, number: int, left: int, routes: Ints) -> None:
    """Keep what a row needs of a node in four numbers, which are one load."""
    node, route = tree.nodes[number], routes[4 * number :]
    route[_LEFT_CHILD] = left
    if left != NONE:
        route[_COLUMN] = node.column
        route[_LAST_LEFT] = NONE if node.flags & CATEGORICAL else node.bin
        route[_MISSING] = 2 * tree.columns[node.column].missing_bin + (node.flags & MISSING_LEFT)


@inline
def _side_of(tree: Tree, number: int, route: Vector, bin_: int) -> int:
    missing_left = route[_MISSING] & 1
    if bin_ == route[_MISSING] >> 1:
        return 1 - missing_left
    if route[_LAST_LEFT] != NONE:
        return LEFT if bin_ <= route[_LAST_LEFT] else RIGHT
    is_left = left_bins_of(tree, number)[bin_]
    return 1 - (missing_left if is_left == WITH_MISSING else is_left)


@inline
def cell_of(table: DeviceTable, row: int, column: int) -> int:
    """A place in `table.by_row`."""
    tile, within = column >> table.tile_bits, column & (1 << table.tile_bits) - 1
    return (tile * table.n_rows + row << table.tile_bits) + within


@inline
def leaf_of(work: Workspace, row: int) -> int:
    number, route = 0, load_four(work.routes, 0)
    while route[_LEFT_CHILD] != NONE:
        bin_ = work.table.by_row[cell_of(work.table, row, route[_COLUMN])]
        number = route[_LEFT_CHILD] + _side_of(work.planner.tree, number, route, bin_)
        route = load_four(work.routes, number)
    return number


@inline
def chunk_place(thread: Thread, turn: int) -> int:
    """Where in a block's chunk a thread's rows are. Each warp has neighbouring ones."""
    return (thread.warp * ROWS_A_THREAD + turn) * thread.warp_size + thread.lane


@inline
def append_chunk(
    thread: Thread, rows: Ints, sides: Ints, n_moved: Ints, order: Ints, left: int, right: int
) -> None:
    """Add the block's rows to two lists, which start at `left` and `right` in `order`.

    `n_moved[0]` has both lengths. A chunk keeps its order, so that later reads stay close together.
    """
    ranks, lower_lanes = on_stack(ROWS_A_THREAD, np.int32), (1 << thread.lane) - 1
    n_left = n_right = 0
    for turn in range(ROWS_A_THREAD):
        lefts = lanes_where(thread, sides[turn] == LEFT)
        rights = lanes_where(thread, sides[turn] == RIGHT)
        is_left = sides[turn] == LEFT
        n_lower = count_ones(where(is_left, lefts, rights) & lower_lanes)
        ranks[turn] = where(is_left, n_left, n_right) + n_lower
        n_left, n_right = n_left + count_ones(lefts), n_right + count_ones(rights)
    counts, firsts = thread.shared, thread.shared[WARP_SIZE:]
    if thread.lane == 0:
        counts[thread.warp] = n_left + (n_right << 32)
    sync_block(thread)
    if thread.warp == 0:
        own = counts[thread.lane] if thread.lane * thread.warp_size < thread.block_size else 0
        before, first, last_lane = sum_before(thread, own), 0, thread.warp_size - 1
        if thread.lane == last_lane:
            first = add_atomically(n_moved, 0, before + own)
        firsts[thread.lane] = from_lane(thread, first, last_lane) + before
    sync_block(thread)
    left, right = left + (firsts[thread.warp] & LOW_HALF), right + (firsts[thread.warp] >> 32)
    for turn in range(ROWS_A_THREAD):
        if sides[turn] != NOWHERE:
            order[where(sides[turn] == LEFT, left, right) + ranks[turn]] = rows[turn]


@inline
def split_rows(thread: Thread, work: Workspace, n_split: int) -> None:
    """Move the rows of each node of `planner.split` to its children."""
    table, tree, ends = work.table, work.planner.tree, work.split_ends[:n_split]
    rows, sides = on_stack(ROWS_A_THREAD, np.int32), on_stack(ROWS_A_THREAD, np.int32)
    position, limit = own_share(thread, ends, 1)
    while position < limit:
        _, task, first, stop, position = next_stretch(ends, position, limit)
        number = work.planner.split[task]
        route, source = load_four(work.routes, number), table.order[work.starts[number] :]
        bins = table.by_column[route[_COLUMN] * table.n_rows :]
        left, right = work.starts[route[_LEFT_CHILD]], work.starts[route[_LEFT_CHILD] + 1]
        for chunk in range(first, stop, ROWS_A_THREAD * thread.block_size):
            # Loads come in runs with no branch between them, so that they overlap.
            for turn in range(ROWS_A_THREAD):
                rows[turn] = source[smaller(chunk + chunk_place(thread, turn), stop - 1)]
            for turn in range(ROWS_A_THREAD):
                sides[turn] = bins[rows[turn]]
            for turn in range(ROWS_A_THREAD):
                side = _side_of(tree, number, route, sides[turn])
                sides[turn] = where(chunk + chunk_place(thread, turn) < stop, side, NOWHERE)
            append_chunk(thread, rows, sides, work.n_moved[task:], table.order, left, right)


@inline
def weigh_rows(thread: Thread, work: Workspace, n_listed: int) -> None:
    """Add up the `weights` of the nodes in `planner.split`, in whole quanta."""
    ends, scale = work.split_ends[:n_listed], 1 / work.loss_rows.weight_quantum
    position, limit = own_share(thread, ends, 1)
    while position < limit:
        _, task, first, stop, position = next_stretch(ends, position, limit)
        number, total = work.planner.split[task], 0
        rows = work.table.order[work.starts[number] :]
        for place in range(first + thread.number, stop, thread.block_size):
            total += nearest_integer(work.loss_rows.weights[rows[place]] * scale)
        total = warp_sum(thread, total)
        if thread.lane == 0:
            add_atomically(work.weights, number, total)
