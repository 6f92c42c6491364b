"""The split method of large nodes, whose rows find their cells by one byte a column.

A column of more than 255 values has several to a byte. Where a node holds only a few of such a
column's bytes, its rows go back to their ranks, and the node's own range is cut into cells.
"""

import numpy as np

from quickwood.data.ranks import rank_at
from quickwood.grow.cart.histogram import shift_for
from quickwood.grow.cart.levels import level_keys
from quickwood.grow.cart.packed.amounts import items_of
from quickwood.grow.cart.packed.cells import cell_size, lane_slot, read_pair, scan_cells
from quickwood.grow.cart.packed.scores import (
    Splits,
    ints,
    no_splits,
    random_cuts,
)
from quickwood.grow.cart.packed.scratch import PAIR_SUMS, WIDTH, Packed
from quickwood.grow.cart.workspace import MAX_CELLS, MISSING, RANDOM, Work
from quickwood.runtime.arrays import Ints, Record
from quickwood.runtime.jit import inline, subroutine
from quickwood.runtime.machine import trailing_zeros
from quickwood.runtime.sorting import LOW_HALF
from quickwood.runtime.span import on_stack, view
from quickwood.runtime.vectors import (
    Vector,
    lane_bits,
    lane_numbers,
    larger,
    largest_lane,
    load,
    smaller,
    where,
)

_FEWEST_BYTES = 16


@inline
def bytes_of(work: Work, packed: Packed, column: int) -> Ints:
    if packed.is_reordered[column]:
        return packed.level_bytes[packed.level_byte_start[column] :]
    return work.table.by_column[work.table.columns[column].byte_offset :]


@inline
def _add_columns(
    items: Ints, amounts: Ints, pair_offset: Ints, four: tuple[Ints, ...], n_columns: int,
    cells: Ints, size: int,
) -> None:  # fmt: skip
    """Add the rows in the first of four columns. `pair_offset` is empty if there is one pair."""
    for i in range(len(items)):
        row, amount = items[i] & LOW_HALF, amounts[i]
        pair = cells[pair_offset[i] :] if len(pair_offset) > 0 else cells
        a, b, c, d = four[0][row], four[1][row], four[2][row], four[3][row]
        pair[a * size + lane_slot(0)] += amount
        if n_columns > 1:
            pair[b * size + lane_slot(1)] += amount
        if n_columns > 2:
            pair[c * size + lane_slot(2)] += amount
        if n_columns > 3:
            pair[d * size + lane_slot(3)] += amount


@subroutine
def add_by_bytes(
    work: Work, packed: Packed, items: Ints, amounts: Ints, pair_offset: Ints, columns: Ints,
    cells: Ints,
) -> None:  # fmt: skip
    """Add the rows in up to four columns. Constants give the usual cases loops of their own."""
    last, size = len(columns) - 1, cell_size(packed)
    four = (
        bytes_of(work, packed, columns[0]), bytes_of(work, packed, columns[smaller(1, last)]),
        bytes_of(work, packed, columns[smaller(2, last)]), bytes_of(work, packed, columns[last]),
    )  # fmt: skip
    if size > WIDTH and last == 3:
        _add_columns(items, amounts, pair_offset, four, 4, cells, size)
    elif size > WIDTH:
        _add_columns(items, amounts, pair_offset, four, last + 1, cells, size)
    elif last == 0:
        _add_columns(items, amounts, pair_offset[:0], four, 1, cells, WIDTH)
    elif last == 1:
        _add_columns(items, amounts, pair_offset[:0], four, 2, cells, WIDTH)
    elif last == 2:
        _add_columns(items, amounts, pair_offset[:0], four, 3, cells, WIDTH)
    else:
        _add_columns(items, amounts, pair_offset[:0], four, 4, cells, WIDTH)


@subroutine
def fetch_keys(work: Work, packed: Packed, items: Ints, column: int) -> tuple[int, int]:
    """Fill `packed.keys` with one column's keys, and return the lowest and the highest."""
    own, order, keys = work.table.columns[column], level_keys(work, column), packed.keys
    ranks, width, mask, bias = work.table.by_column[own.offset :], own.width, own.mask, own.bias
    low, above, is_reordered = MISSING, 0, packed.is_reordered[column]
    for i in range(len(items)):
        key = (rank_at(ranks, (items[i] & LOW_HALF) * width) & mask) - bias & MISSING
        if is_reordered:
            key = order[smaller(key, len(order) - 1)]
        keys[i], low, above = key, smaller(low, key), larger(above, key + 1 & MISSING)
    return low, above - 1


@subroutine
def _add_by_keys(packed: Packed, n_rows: int, lane: int, low: int, shift: int) -> None:
    """Add the rows by `packed.keys`. The first and last cells also take all keys beyond them."""
    cells = packed.cells[lane_slot(lane) :]
    size = cell_size(packed)
    n_pairs = packed.state[0].n_pairs
    keys, amounts, pair_offset = packed.keys, packed.amounts, packed.pair_offset
    counts_rows = len(packed.ones) > 0
    for i in range(n_rows):
        cell = smaller(larger((keys[i] - low >> shift) + 1, 1), MAX_CELLS)
        own = cells[where(keys[i] == MISSING, 0, cell) * size :]
        own[pair_offset[i] if n_pairs > 1 else 0] += amounts[i]
        if counts_rows:
            own[n_pairs * WIDTH] += 1


@inline
def _units_in(halves: Ints, cell: int, size: int) -> Vector:
    """Above 0 in the lanes where the cell has rows."""
    units = read_pair(halves, cell * size)[0]
    for offset in range(cell * size + PAIR_SUMS, (cell + 1) * size, PAIR_SUMS):
        units |= read_pair(halves, offset)[0]
    return units


@subroutine
def _filled_cells(packed: Packed, n_cells: int) -> tuple[Vector, Vector, Vector]:
    """Each lane's first and last cell with rows, and whether it has missing values."""
    halves, size = view(packed.cells, np.int32), 2 * cell_size(packed)
    unseen, n_before, last = ints(-1), ints(0), ints(0)
    for cell in range(1, n_cells + 1):
        is_empty = _units_in(halves, cell, size) == 0
        unseen &= where(is_empty, ints(-1), 0)
        n_before, last = n_before - unseen, where(is_empty, last, ints(cell))
    return n_before + 1, last, _units_in(halves, 0, size) > 0


@inline
def _in_keys(best: Splits, low: Vector, shift: Vector) -> Splits:
    """The same splits, with cuts as keys rather than cells."""
    cut = where(best.cut == MAX_CELLS, MISSING - 1, low + (best.cut << shift) - 1)
    return Splits(best.score, cut, best.left_units)


@subroutine
def search_large(
    work: Work, packed: Packed, node: Record, columns: Ints, n_lanes: int
) -> tuple[Splits, Vector, Vector]:
    """Each lane's best split, whether it has missing values, and whether it varies."""
    items, cells, size = items_of(packed, node), packed.cells, cell_size(packed)
    n_pairs, n_cells = packed.state[0].n_pairs, 1
    for lane in range(n_lanes):
        n_cells = larger(n_cells, work.table.columns[columns[lane]].last_byte + 1)
    pair_offset = packed.pair_offset[: len(items) * (n_pairs > 1)]
    # Byte 0 goes to cell 1. Where it stands for missing values, it is then moved to cell 0.
    for lane in range(0, n_lanes, 4):
        four, own = columns[lane : smaller(lane + 4, n_lanes)], cells[size + lane_slot(lane) :]
        add_by_bytes(work, packed, items, packed.amounts, pair_offset, four, own)
        if len(packed.ones) > 0:
            counts = own[n_pairs * WIDTH :]
            add_by_bytes(work, packed, items, packed.ones, pair_offset[:0], four, counts)
    lows, shifts = on_stack(WIDTH, np.int32), on_stack(WIDTH, np.int32)
    for lane in range(WIDTH):
        lows[lane] = shifts[lane] = 0
    for lane in range(n_lanes):
        column = work.table.columns[columns[lane]]
        shifts[lane] = column.byte_shift
        if column.bias > 0 or column.byte_shift > 0:
            lows[lane] = -1 << column.byte_shift
            for offset in range(lane_slot(lane), size, WIDTH):
                cells[offset], cells[size + offset] = cells[size + offset], 0
    first, last, has_missing = _filled_cells(packed, n_cells)
    is_coarse = (load(shifts, 0, WIDTH) > 0) & (last > 0) & (last - first < _FEWEST_BYTES)
    coarse = lane_bits(is_coarse)
    while coarse:
        lane, coarse = trailing_zeros(coarse), coarse & coarse - 1
        for offset in range(lane_slot(lane), size, WIDTH):
            cells[offset] = 0
        for offset in range(first[lane] * size + lane_slot(lane), (last[lane] + 1) * size, WIDTH):
            cells[offset] = 0
        low, high = fetch_keys(work, packed, items, columns[lane])
        shift = shift_for(ints(high - low), 7)[0]
        _add_by_keys(packed, len(items), lane, low, shift)
        lows[lane], shifts[lane], is_own = low, shift, lane_numbers(WIDTH) == lane
        first, last = where(is_own, 1, first), where(is_own, ints((high - low >> shift) + 1), last)
    only = random_cuts(packed, first, last) if work.settings.splitter == RANDOM else ints(0)
    best = scan_cells(work, packed, -largest_lane(0 - first), largest_lane(last), only)
    varies = (first < last) | (has_missing & (last > 0))
    return _in_keys(best, load(lows, 0, WIDTH), load(shifts, 0, WIDTH)), has_missing, varies


@subroutine
def refine_cut(work: Work, packed: Packed, node: Record, column: int, cut: int) -> Splits:
    """Search the cells on either side of the cut again in lane 0, ever more finely."""
    items, shift = items_of(packed, node), work.table.columns[column].byte_shift
    fetch_keys(work, packed, items, column)
    best = no_splits()
    while shift > 0 and cut < MISSING - 1:
        # The two cells become 128, after one that takes all lower keys.
        finer = larger(shift - 6, 0)
        low, shift = cut + 1 - (1 << shift) - (1 << finer), finer
        _add_by_keys(packed, len(items), 0, low, shift)
        best = _in_keys(scan_cells(work, packed, 1, MAX_CELLS, ints(0)), ints(low), ints(shift))
        cut = best.cut[0]
    return best
