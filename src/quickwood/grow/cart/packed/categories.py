"""Orders each category column at a tree's root, as `levels.py` describes, from the amounts."""

from quickwood.data.ranks import byte_key, rank_at
from quickwood.grow.cart.levels import (
    draw_focus_row,
    keeps_code_order,
    level_keys,
    order_by_code,
    order_root_levels,
)
from quickwood.grow.cart.packed.amounts import items_of
from quickwood.grow.cart.packed.scratch import CLASS_SHIFT, Packed
from quickwood.grow.cart.workspace import MISSING, Work
from quickwood.runtime.arrays import Ints
from quickwood.runtime.jit import subroutine
from quickwood.runtime.sorting import LOW_HALF
from quickwood.runtime.vectors import where


@subroutine
def _sum_levels(work: Work, packed: Packed, items: Ints, column: int) -> tuple[int, float]:
    """Fill `level_sums` and `touched`. Returns the number of levels, and the total signal."""
    own, sums, amounts = work.table.columns[column], packed.level_amounts, packed.amounts
    ranks, width, mask = work.table.by_column[own.offset :], own.width, own.mask
    has_focus = packed.state[0].n_pairs > 1
    focus = items[draw_focus_row(work, column, len(items))] >> CLASS_SHIFT
    if width == 1 and not has_focus:  # The usual case, in a loop of its own.
        for i in range(len(items)):
            sums[ranks[items[i] & LOW_HALF]] += amounts[i]
    else:
        for i in range(len(items)):
            amount = amounts[i]
            if has_focus:
                units = amount & LOW_HALF
                amount = where(items[i] >> CLASS_SHIFT == focus, units << 32 | units, units)
            sums[rank_at(ranks, (items[i] & LOW_HALF) * width) & mask] += amount
    n_levels, total, sums[0] = 0, sums[0] >> 32, 0
    for level in range(own.n_levels):
        amount, sums[level + 1] = sums[level + 1], 0
        work.level_sums[2 * level], work.level_sums[2 * level + 1] = amount & LOW_HALF, amount >> 32
        work.touched[n_levels] = level
        n_levels, total = n_levels + (amount != 0), total + (amount >> 32)
    return n_levels, float(total)


@subroutine
def _write_bytes(work: Work, packed: Packed, column: int) -> None:
    own, keys, rank_bytes = work.table.columns[column], level_keys(work, column), work.touched
    ranks, width, mask = work.table.by_column[own.offset :], own.width, own.mask
    rank_bytes[0], row_bytes = 0, packed.level_bytes[packed.level_byte_start[column] :]
    for level in range(own.n_levels):
        rank_bytes[level + 1] = byte_key(
            where(keys[level] < MISSING, keys[level], -1), own.byte_shift
        )
    for row in range(work.table.n_rows):
        row_bytes[row] = rank_bytes[rank_at(ranks, row * width) & mask]


@subroutine
def order_categories(work: Work, packed: Packed) -> None:
    """The root must have been read, and not yet be local."""
    items, state = items_of(work, packed, work.nodes[0]), packed.state[0]
    state.n_reordered = 0
    for i in range(len(work.columns)):
        column = work.columns[i]
        n_codes, packed.is_reordered[column] = work.table.columns[column].n_levels, False
        if 0 < n_codes <= 2 or keeps_code_order(work, column):  # Two levels have only one split.
            order_by_code(work, column)
        elif n_codes > 0:
            n_levels, total = _sum_levels(work, packed, items, column)
            order_root_levels(work, column, n_levels, float(state.units), total)
            packed.is_reordered[column], packed.reordered_columns[state.n_reordered] = True, column
            state.n_reordered += 1
            if len(items) > len(packed.local_rows):
                _write_bytes(work, packed, column)
        packed.optimism[column] = work.optimism[column]
