"""Moves a shard's rows from a node to its children."""

import numpy as np

from quickwood.data.cells import count_below
from quickwood.grow.boost.state import WITH_MISSING, Rows
from quickwood.model.trees import CATEGORICAL, MISSING_LEFT
from quickwood.runtime.arrays import Array, Ints, Record
from quickwood.runtime.jit import inline, subroutine
from quickwood.runtime.machine import count_ones
from quickwood.runtime.vectors import convert, larger, load, permute, store, where

# For each choice of sides for eight rows: the left ones in order, then the right ones reversed.
_GOES_LEFT = np.arange(256)[:, None] >> np.arange(8) & 1
LANE_ORDERS = np.argsort(np.where(_GOES_LEFT, np.arange(8), 15 - np.arange(8))).astype(np.uint8)


@inline
def range_of(rows: Rows, shard: int, number: int) -> Ints:
    n_nodes = len(rows.ranges) // (2 * (len(rows.shard_start) - 1))
    return rows.ranges[2 * (shard * n_nodes + number) :]


@inline
def rows_in(rows: Rows, shard: int, number: int, buffer: int) -> Ints:
    bounds, first = range_of(rows, shard, number), buffer * rows.table.n_rows
    return rows.order[first + bounds[0] : first + bounds[1]]


@subroutine
def _toggle_sparse_column(rows: Rows, shard: int, column: int) -> None:
    """Write the shard's part of the column, less its zero bin, or wipe it again."""
    table = rows.table
    first, zero_bin = table.column_start[column], table.columns[column].zero_bin
    entry_rows = table.column_rows[first : table.column_start[column + 1]]
    start = count_below(entry_rows, rows.shard_start[shard])
    for entry in range(start, count_below(entry_rows, rows.shard_start[shard + 1])):
        rows.expanded[entry_rows[entry]] ^= table.by_column[first + entry] ^ zero_bin


@inline
def _scatter(source: Ints, target: Ints, bins: Array, is_left: Array, lane_orders: Array) -> int:
    """The right side is filled from its end. Either way rows stay in table order, up or down."""
    n_left, end, n_vectored = 0, len(source) - 1, larger(len(source) - 8 & -8, 0)
    # Eight rows are written to both ends, which is safe while sixteen places are free.
    for i in range(0, n_vectored, 8):
        sides = 0
        for lane in range(8):
            sides += is_left[bins[source[i + lane]]] << lane
        moved = permute(load(source, i, 8), convert(load(lane_orders, 8 * sides, 8), np.int32))
        store(target, n_left, moved)
        store(target, n_left + end - i - 7, moved)
        n_left += count_ones(sides)
    for i in range(n_vectored, len(source)):
        row = source[i]
        goes_left = is_left[bins[row]]
        target[n_left + ((goes_left - 1) & (end - i))] = row
        n_left += goes_left
    return n_left


@subroutine
def split_rows(
    rows: Rows, worker: int, shard: int, number: int, node: Record, left_bins: Array
) -> None:
    """`left_bins` is the node's row of `Tree.left_bins`."""
    table, n_rows = rows.table, rows.table.n_rows
    column, bounds = table.columns[node.column], range_of(rows, shard, number)
    is_sparse = len(table.row_start) > 0
    flip = column.zero_bin if is_sparse else 0
    is_left = rows.is_left[worker * rows.is_left_size :]
    if node.flags & CATEGORICAL:
        for bin_ in range(column.missing_bin):
            side = left_bins[bin_]
            is_left[bin_ ^ flip] = where(side == WITH_MISSING, node.flags & MISSING_LEFT, side)
    elif is_sparse:
        for bin_ in range(column.missing_bin):
            is_left[bin_ ^ flip] = bin_ <= node.bin
    else:
        last = node.bin
        for bin_ in range(column.missing_bin):
            is_left[bin_] = where(bin_ <= last, 1, 0)
    is_left[column.missing_bin ^ flip] = node.flags & MISSING_LEFT
    if is_sparse:
        _toggle_sparse_column(rows, shard, node.column)
    bins = rows.expanded if is_sparse else table.by_column[node.column * n_rows :]
    target = rows.order[(1 - node.buffer) * n_rows + bounds[0] :]
    middle = bounds[0] + _scatter(
        rows_in(rows, shard, number, node.buffer), target, bins, is_left, rows.lane_orders
    )
    if is_sparse:
        _toggle_sparse_column(rows, shard, node.column)
    children = range_of(rows, shard, node.left)
    children[0], children[1], children[2], children[3] = bounds[0], middle, middle, bounds[1]
