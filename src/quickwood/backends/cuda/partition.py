"""Sends rows down a tree on the GPU: to the root, to a node's children, and to their leaves."""

import numpy as np

from quickwood.backends.cuda.state import DeviceTable, Workspace, next_stretch, own_share
from quickwood.backends.cuda.threads import (
    WARP_SIZE,
    Thread,
    add_atomically,
    afresh,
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
from quickwood.runtime.vectors import Vector

ROWS_A_THREAD = 8
_COLUMN, _LAST_LEFT, _MISSING_LEFT, _LEFT_CHILD = range(4)


@inline
def write_route(tree: Tree, number: int, left: int, routes: Ints) -> None:
    """Keep what a row needs of a node in four numbers, which are one load.

    They are its column; its last bin on the left, or NONE for a category; the bin of missing values
    if they go left, or else NONE; and its left child.
    """
    node, route = tree.nodes[number], routes[4 * number :]
    route[_LEFT_CHILD] = left
    if left != NONE:
        missing_bin = tree.columns[node.column].missing_bin
        route[_COLUMN], route[_LAST_LEFT] = node.column, node.bin
        route[_MISSING_LEFT] = missing_bin if node.flags & MISSING_LEFT else NONE
        if node.flags & CATEGORICAL:
            route[_LAST_LEFT], left_bins_of(tree, number)[missing_bin] = NONE, WITH_MISSING


@inline
def _number_goes_left(route: Vector, bin_: int) -> bool:
    return (bin_ <= route[_LAST_LEFT]) | (bin_ == route[_MISSING_LEFT])


@inline
def _level_goes_left(route: Vector, left_bins: Ints, bin_: int) -> bool:
    side = left_bins[bin_]
    return (side == 1) | (side == WITH_MISSING) & (route[_MISSING_LEFT] != NONE)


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
        if route[_LAST_LEFT] == NONE:
            goes_left = _level_goes_left(route, left_bins_of(work.planner.tree, number), bin_)
        else:
            goes_left = _number_goes_left(route, bin_)
        number = route[_LEFT_CHILD] + 1 - goes_left
        route = load_four(work.routes, number)
    return number


@inline
def first_in_chunk(thread: Thread) -> int:
    """Where in a block's chunk a thread's rows start. The others follow, a warp apart."""
    return thread.warp * ROWS_A_THREAD * thread.warp_size + thread.lane


@inline
def _reserve_places(thread: Thread, count: int, total: Ints) -> int:
    """Add the block's counts to `total[0]`, and return where the warp's part starts."""
    counts, firsts, last_lane = thread.shared, thread.shared[WARP_SIZE:], thread.warp_size - 1
    count += sum_before(thread, count)
    if thread.lane == last_lane:
        counts[thread.warp] = count
    sync_block(thread)
    if thread.warp == 0:
        own = counts[thread.lane] if thread.lane * thread.warp_size < thread.block_size else 0
        before, first = sum_before(thread, own), 0
        if thread.lane == last_lane:
            first = add_atomically(total, 0, before + own)
        firsts[thread.lane] = from_lane(thread, first, last_lane) + before
    sync_block(thread)
    return firsts[thread.warp]


@inline
def _append(thread: Thread, rows: Ints, chosen: int, target: Ints) -> None:
    lower_lanes, count = (1 << thread.lane) - 1, 0
    for turn in range(ROWS_A_THREAD):
        is_chosen = chosen & 1 << turn != 0
        lanes = lanes_where(thread, is_chosen)
        if is_chosen:
            target[count + count_ones(lanes & lower_lanes)] = rows[turn]
        count += count_ones(lanes)


@inline
def append_chunk(
    thread: Thread, rows: Ints, lefts: int, rights: int, n_moved: Ints, left: Ints, right: Ints
) -> None:
    """Add the block's rows to two lists. `lefts` and `rights` have a bit for each of the thread's.

    `n_moved[0]` has both lengths. A chunk keeps its order, so that later reads stay close together.
    """
    firsts = _reserve_places(thread, count_ones(lefts) + (count_ones(rights) << 32), n_moved)
    _append(thread, rows, lefts, left[firsts & LOW_HALF :])
    _append(thread, rows, rights, right[firsts >> 32 :])


@inline
def _split_chunk(thread: Thread, work: Workspace, task: int, source: Ints) -> None:
    table, number = work.table, work.planner.split[task]
    route, first = load_four(work.routes, number), first_in_chunk(thread)
    column = table.by_column[route[_COLUMN] * table.n_rows :]
    rows, bins = on_stack(ROWS_A_THREAD, np.int32), on_stack(ROWS_A_THREAD, np.int32)
    present = lefts = 0
    # Loads come in runs with nothing between them, so that they overlap.
    for turn in range(ROWS_A_THREAD):
        is_present = turn * thread.warp_size < len(source) - first
        rows[turn] = source[first + turn * thread.warp_size] if is_present else 0
        present |= is_present << turn
    for turn in range(ROWS_A_THREAD):
        bins[turn] = column[rows[turn]]
    if route[_LAST_LEFT] == NONE:
        left_bins = left_bins_of(work.planner.tree, number)
        for turn in range(ROWS_A_THREAD):
            lefts |= _level_goes_left(route, left_bins, bins[turn]) << turn
    else:
        for turn in range(ROWS_A_THREAD):
            lefts |= _number_goes_left(route, bins[turn]) << turn
    starts = work.starts[route[_LEFT_CHILD] :]
    append_chunk(
        thread, rows, present & lefts, present & ~lefts, work.n_moved[task:],
        table.order[starts[0] :], table.order[starts[1] :],
    )  # fmt: skip


@inline
def split_rows(thread: Thread, work: Workspace, n_split: int) -> None:
    """Move the rows of each node of `planner.split` to its children."""
    ends = work.split_ends[:n_split]
    position, limit = own_share(thread, ends, 1)
    while position < limit:
        _, task, first, stop, position = next_stretch(ends, position, limit)
        rows = work.table.order[work.starts[work.planner.split[task]] :]
        for chunk in range(first, stop, ROWS_A_THREAD * thread.block_size):
            _split_chunk(afresh(thread), work, task, rows[chunk:stop])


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
