"""Sums the rows of a batch of nodes into histograms, on the GPU.

A block sums a tile of columns in shared memory, laid out as (bins, 3 planes, 32 banks). A thread
takes four columns of a row, and the lanes of a warp always add to 32 different banks, so that none
waits for another. A tile of fewer than 32 columns is repeated across the banks.
"""

import numpy as np

from quickwood.backends.cuda.state import DIGIT_BITS, Workspace, next_stretch, own_share
from quickwood.backends.cuda.threads import (
    SCRATCH_WORDS,
    Thread,
    add_atomically,
    afresh,
    load_joined,
    sync_block,
)
from quickwood.grow.boost.sums import plane_size
from quickwood.runtime.arrays import Ints
from quickwood.runtime.jit import inline
from quickwood.runtime.span import element_size, on_stack, view

BANKS = 32
BIN_BYTES = 3 * BANKS * 4
_ROWS_IN_FLIGHT = 4  # For each thread, to hide the time that a load takes.


@inline
def _shared_sums(thread: Thread) -> Ints:
    return view(thread.shared[SCRATCH_WORDS:], np.int32)


@inline
def clear_shared_sums(thread: Thread) -> None:
    """Once a launch: they are left all zero after each use."""
    own = _shared_sums(thread)
    for cell in range(thread.number, len(own), thread.block_size):
        own[cell] = 0


@inline
def _add_to_node(
    work: Workspace, sums: Ints, digit: int, column: int, bin_: int, gradient: int, hessian: int,
    count: int,
) -> None:  # fmt: skip
    slot, size = work.planner.tree.columns[column].slot + bin_, plane_size(sums)
    add_atomically(sums, slot, gradient << DIGIT_BITS * digit)
    add_atomically(sums, size + slot, hessian << DIGIT_BITS * digit)
    if digit == 0:
        add_atomically(sums, 2 * size + slot, count)


@inline
def _add_rows(
    thread: Thread, work: Workspace, rows: Ints, tile: int, digit: int, sums: Ints, all_fit: bool
) -> None:
    """`all_fit` says that every bin has a place in shared memory."""
    table, own = work.table, _shared_sums(thread)
    lane_bits, bin_bits = table.tile_bits - 2, 8 * element_size(table.by_row)
    part, step = thread.number & (1 << lane_bits) - 1, thread.block_size >> lane_bits
    bins = table.by_row[(tile * table.n_rows << table.tile_bits) + 4 * part :]
    digits = table.digits[digit * table.n_rows :]
    # Lanes eight apart have the same four banks, and each starts at another of them.
    first_bank, shift = 4 * (thread.number & 7), thread.number >> 3 & 3
    words, amounts = on_stack(_ROWS_IN_FLIGHT, np.int64), on_stack(_ROWS_IN_FLIGHT, np.int32)
    for first in range(thread.number >> lane_bits, len(rows), _ROWS_IN_FLIGHT * step):
        for turn in range(_ROWS_IN_FLIGHT):
            row = rows[first + turn * step] if first + turn * step < len(rows) else 0
            words[turn], amounts[turn] = load_joined(bins, row << lane_bits), digits[row]
        for turn in range(_ROWS_IN_FLIGHT):
            if first + turn * step < len(rows):
                gradient, hessian = amounts[turn] >> 16, amounts[turn] & 0xFFFF
                for i in range(4):
                    which = i ^ shift
                    bin_ = words[turn] >> bin_bits * which & (1 << bin_bits) - 1
                    if all_fit or bin_ < table.shared_bins:
                        cell = 3 * BANKS * bin_ + first_bank + which
                        add_atomically(own, cell, gradient)
                        add_atomically(own, cell + BANKS, hessian)
                        add_atomically(own, cell + 2 * BANKS, 1)
                    else:
                        column = (tile << table.tile_bits) + 4 * part + which
                        _add_to_node(work, sums, digit, column, bin_, gradient, hessian, 1)


@inline
def _hand_over(thread: Thread, work: Workspace, tile: int, digit: int, sums: Ints) -> None:
    """Move the shared sums to the node's. Four lanes take neighbouring bins, as one access."""
    table, own = work.table, _shared_sums(thread)
    for place in range(thread.number, table.shared_bins * BANKS, thread.block_size):
        bin_, bank = (place >> 7 << 2) + (place & 3), place >> 2 & BANKS - 1
        cell = 3 * BANKS * bin_ + bank
        gradient, hessian, count = own[cell], own[cell + BANKS], own[cell + 2 * BANKS]
        column = (tile << table.tile_bits) + (bank & (1 << table.tile_bits) - 1)
        if count > 0:
            own[cell] = own[cell + BANKS] = own[cell + 2 * BANKS] = 0
            if column < len(work.planner.tree.columns):
                _add_to_node(work, sums, digit, column, bin_, gradient, hessian, count)


@inline
def build_histograms(thread: Thread, work: Workspace, n_pairs: int, n_digits: int) -> None:
    """Add the rows of each node of `planner.built` to its pair's `sums`."""
    table, size, ends = work.table, work.planner.histogram_size, work.built_ends[:n_pairs]
    position, limit = own_share(thread, ends, n_digits * table.n_tiles)
    while position < limit:
        turn, pair, first, stop, position = next_stretch(ends, position, limit)
        if first < stop:
            tile, digit = turn % table.n_tiles, turn // table.n_tiles
            rows = table.order[work.starts[work.planner.built[pair]] :][first:stop]
            sums = work.sums[pair * size :][:size]
            if table.all_bins_fit:  # The common case is compiled on its own.
                _add_rows(afresh(thread), work, rows, tile, digit, sums, True)
            else:
                _add_rows(afresh(thread), work, rows, tile, digit, sums, False)
            sync_block(thread)
            _hand_over(afresh(thread), work, tile, digit, sums)
            sync_block(thread)
