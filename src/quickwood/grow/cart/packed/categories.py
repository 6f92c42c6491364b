"""Orders each category column at a tree's root, as `levels.py` describes, from the amounts."""

import numpy as np

from quickwood.data.ranks import byte_key, rank_at
from quickwood.grow.cart.levels import (
    draw_focus_row,
    keeps_code_order,
    level_keys,
    order_by_code,
    order_root_levels,
)
from quickwood.grow.cart.packed.amounts import items_of
from quickwood.grow.cart.packed.cells import cell_size, lane_slot
from quickwood.grow.cart.packed.large import add_by_bytes
from quickwood.grow.cart.packed.scratch import CLASS_SHIFT, HALF, WIDTH, Packed
from quickwood.grow.cart.workspace import MISSING, Work
from quickwood.runtime.arrays import Ints
from quickwood.runtime.jit import inline, subroutine
from quickwood.runtime.sorting import LOW_HALF
from quickwood.runtime.span import on_stack
from quickwood.runtime.vectors import load, permute, smaller, store, where

_VECTOR_BYTES = 32


@inline
def _focus_class(work: Work, items: Ints, column: int) -> int:
    return items[draw_focus_row(work, column, len(items))] >> CLASS_SHIFT


@inline
def _sum_many_levels(work: Work, packed: Packed, items: Ints, column: int) -> None:
    """Fill `level_amounts` by rank. Of many classes, the signal is being in the column's focus."""
    own, sums, amounts = work.table.columns[column], packed.level_amounts, packed.amounts
    ranks, width, mask = work.table.by_column[own.offset :], own.width, own.mask
    has_focus, focus = packed.state[0].n_pairs > 1, _focus_class(work, items, column)
    for i in range(len(items)):
        amount = amounts[i]
        if has_focus:
            units = amount & LOW_HALF
            amount = where(items[i] >> CLASS_SHIFT == focus, units << 32 | units, units)
        sums[rank_at(ranks, (items[i] & LOW_HALF) * width) & mask] += amount


@inline
def _take_lane(work: Work, packed: Packed, items: Ints, column: int, lane: int) -> None:
    """As `_sum_many_levels`, by emptying a lane of the cells."""
    cells, size, n_pairs = (
        packed.cells[lane_slot(lane) :],
        cell_size(packed),
        packed.state[0].n_pairs,
    )
    focus = _focus_class(work, items, column)
    for rank in range(work.table.columns[column].last_byte + 1):
        own = cells[rank * size :]
        amount = own[0]
        if n_pairs > 1:
            pair, units = own[work.class_slot[focus]], 0
            is_second = packed.class_factors[focus] > 1
            signal = pair >> 32 if is_second else (pair & LOW_HALF) - (pair >> 32)
            for offset in range(0, size, WIDTH):
                units += own[offset] & LOW_HALF
            amount = signal << 32 | units
        for offset in range(0, size, WIDTH):
            own[offset] = 0
        packed.level_amounts[rank] = amount


@inline
def _write_bytes(work: Work, packed: Packed, column: int) -> None:
    own, keys, rank_bytes = work.table.columns[column], level_keys(work, column), work.touched
    ranks, width, mask = work.table.by_column[own.offset :], own.width, own.mask
    rank_bytes[0], row_bytes = 0, packed.level_bytes[packed.level_byte_start[column] :]
    for level in range(own.n_levels):
        rank_bytes[level + 1] = byte_key(
            where(keys[level] < MISSING, keys[level], -1), own.byte_shift
        )
    n_vectored = 0
    if own.n_levels < _VECTOR_BYTES:
        few, n_vectored = on_stack(_VECTOR_BYTES, np.uint8), work.table.n_rows & -_VECTOR_BYTES
        for rank in range(_VECTOR_BYTES):
            few[rank] = rank_bytes[smaller(rank, own.n_levels)]
        lookup = load(few, 0, _VECTOR_BYTES)
        for row in range(0, n_vectored, _VECTOR_BYTES):
            store(row_bytes, row, permute(lookup, load(ranks, row, _VECTOR_BYTES)))
    for row in range(n_vectored, work.table.n_rows):
        row_bytes[row] = rank_bytes[rank_at(ranks, row * width) & mask]


@subroutine
def _order_column(work: Work, packed: Packed, n_rows: int, column: int) -> None:
    """From its `level_amounts`, which this empties."""
    sums = packed.level_amounts
    n_levels, total, sums[0] = 0, sums[0] >> 32, 0
    for level in range(work.table.columns[column].n_levels):
        amount, sums[level + 1] = sums[level + 1], 0
        work.level_sums[2 * level], work.level_sums[2 * level + 1] = amount & LOW_HALF, amount >> 32
        work.touched[n_levels] = level
        n_levels, total = n_levels + (amount != 0), total + (amount >> 32)
    order_root_levels(work, column, n_levels, float(packed.state[0].units), float(total))
    packed.is_reordered[column], packed.optimism[column] = True, work.optimism[column]
    if n_rows > len(packed.local_rows):
        _write_bytes(work, packed, column)


@subroutine
def order_categories(work: Work, packed: Packed) -> None:
    """The root must have been read, and not yet be local."""
    items, state, listed = (
        items_of(packed, work.nodes[0]),
        packed.state[0],
        packed.reordered_columns,
    )
    n_narrow = n_listed = 0  # Columns whose ranks are bytes are listed first.
    for i in range(len(work.columns)):
        column = work.columns[i]
        own = work.table.columns[column]
        packed.is_reordered[column], packed.optimism[column] = False, 0.0
        if 0 < own.n_levels <= 2 or keeps_code_order(work, column):  # Two have only one split.
            order_by_code(work, column)
        elif own.n_levels > 0:
            listed[n_listed], n_listed = column, n_listed + 1
            if own.width == 1:
                listed[n_listed - 1] = listed[n_narrow]
                listed[n_narrow], n_narrow = column, n_narrow + 1
    state.n_reordered, pair_offset = (
        n_listed,
        packed.pair_offset[: len(items) * (state.n_pairs > 1)],
    )
    for place in range(n_listed):
        if place >= n_narrow:
            _sum_many_levels(work, packed, items, listed[place])
        else:
            if place % HALF == 0:
                four = listed[place : smaller(place + HALF, n_narrow)]
                add_by_bytes(work, packed, items, packed.amounts, pair_offset, four, packed.cells)
            _take_lane(work, packed, items, listed[place], place % HALF)
        _order_column(work, packed, len(items), listed[place])
