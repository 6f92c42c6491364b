"""Carries out a node's split."""

import numpy as np

from quickwood.data.ranks import edge_rows, rank_at
from quickwood.grow.cart.levels import close_set, lists_all_levels, mark_level
from quickwood.grow.cart.packed.amounts import is_local, items_of
from quickwood.grow.cart.packed.large import bytes_of, fetch_keys
from quickwood.grow.cart.packed.scratch import Packed
from quickwood.grow.cart.partition import add_two_children, nearest_rows
from quickwood.grow.cart.workspace import MISSING, Work
from quickwood.model.trees import MISSING_LEFT
from quickwood.runtime.arrays import Ints, Record
from quickwood.runtime.jit import inline, subroutine
from quickwood.runtime.sorting import LOW_HALF
from quickwood.runtime.vectors import larger, smaller, where


@inline
def _move_by_key(
    node: Record, items: Ints, moved: Ints, keys: Ints, step: int, by_row: bool
) -> int:
    """Move left items to the front and right ones to the back, and count the left ones. The node
    gets the nearest rows on either side of its cut. `keys` go by row or by position."""
    # Where missing values go left, all keys rise by 1, which wraps those round to 0.
    rise = node.flags & MISSING_LEFT
    past_cut = node.cut + rise + 1 << 32
    n_left, end, below, above = 0, len(items) - 1, np.uint64(0), np.uint64(2**63 - 1)
    for i in range(len(items)):
        item = items[i]
        key = keys[(item & LOW_HALF) * step if by_row else i] + rise & MISSING
        distance = (key << 32 | item & LOW_HALF) - past_cut
        moved[n_left] = moved[n_left + end - i] = item
        n_left -= distance >> 63
        below, above = larger(below, np.uint64(distance)), smaller(above, np.uint64(distance))
    nearest_rows(node, below, above, past_cut)
    return n_left


@inline
def _nearest_byte(items: Ints, row_bytes: Ints, start: int, direction: int) -> int:
    """A row with the first byte that there is from `start` on in that direction, or else -1."""
    nearest, least = -1, 256
    for i in range(len(items)):
        row = items[i] & LOW_HALF
        distance = (row_bytes[row] - start) * direction & 511  # Above 255 if it is behind.
        nearest, least = where(distance < least, row, nearest), smaller(distance, least)
        if least == 0:
            break
    return nearest


@subroutine
def _move_by_byte(work: Work, packed: Packed, node: Record, items: Ints, moved: Ints) -> int:
    """As `_move_by_key`, for a cut between two bytes."""
    own, row_bytes = work.table.columns[node.column], bytes_of(work, packed, node.column)
    has_missing_byte = own.bias > 0 or own.byte_shift > 0
    last_left = (node.cut >> own.byte_shift) + has_missing_byte
    # Where missing values go right, all bytes fall by 1, which wraps those round to 255.
    fall = int(has_missing_byte and node.flags & MISSING_LEFT == 0)
    n_left, end, first_right = 0, len(items) - 1, last_left + 1 - fall
    for i in range(len(items)):
        moved[n_left] = moved[n_left + end - i] = item = items[i]
        n_left += (row_bytes[item & LOW_HALF] - fall & 255) < first_right
    if own.n_levels == 0:
        below = _nearest_byte(moved[:n_left], row_bytes, last_left, -1)
        above = _nearest_byte(moved[n_left:], row_bytes, last_left + 1, 1)
        if own.byte_shift > 0:
            edges = edge_rows(work.table.by_column, own)
            below = edges[2 * row_bytes[below] + 1]
            above = edges[2 * row_bytes[above]] if above >= 0 else -1
        node.cut, node.focus = below, above
    return n_left


@subroutine
def _split_large(work: Work, packed: Packed, node: Record, items: Ints, moved: Ints) -> int:
    own, cut = work.table.columns[node.column], node.cut
    if cut + 1 & (1 << own.byte_shift) - 1 or cut == MISSING - 1:
        fetch_keys(work, packed, items, node.column)
        n_left = _move_by_key(node, items, moved, packed.keys, 1, False)
    else:
        n_left = _move_by_byte(work, packed, node, items, moved)
    if own.n_levels > 0:
        if not lists_all_levels(work, node.column):
            ranks, width, mask = work.table.by_column[own.offset :], own.width, own.mask
            listed = moved[n_left:] if node.flags & MISSING_LEFT else moved[:n_left]
            for i in range(len(listed)):
                mark_level(work, (rank_at(ranks, (listed[i] & LOW_HALF) * width) & mask) - 1)
        node.cut = cut
        close_set(work, node)
    return n_left


@subroutine
def _split_local(work: Work, packed: Packed, node: Record, items: Ints, moved: Ints) -> int:
    keys, stride, cut = packed.local_keys[node.column :], len(packed.masks), node.cut
    n_left = _move_by_key(node, items, moved, keys, stride, True)
    if work.table.columns[node.column].n_levels == 0:
        node.cut = packed.local_rows[node.cut]
        node.focus = packed.local_rows[node.focus] if node.focus >= 0 else -1
        return n_left
    if not lists_all_levels(work, node.column):
        levels = work.key_levels[work.level_start[node.column] :]
        listed = moved[n_left:] if node.flags & MISSING_LEFT else moved[:n_left]
        for i in range(len(listed)):
            mark_level(work, levels[keys[(listed[i] & LOW_HALF) * stride]])
    node.cut = cut
    close_set(work, node)
    return n_left


@inline
def split_node(work: Work, packed: Packed, node: Record) -> None:
    items = items_of(work, packed, node)
    moved = packed.items[(1 - node.buffer) * work.table.n_rows + node.start :][: len(items)]
    if is_local(packed, node):
        n_left = _split_local(work, packed, node, items, moved)
    else:
        n_left = _split_large(work, packed, node, items, moved)
    add_two_children(work, node, n_left)
