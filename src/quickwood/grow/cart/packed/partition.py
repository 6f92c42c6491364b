"""Carries out a node's split."""

import numpy as np

from quickwood.data.ranks import rank_at
from quickwood.grow.cart.levels import close_set, level_keys, lists_all_levels, mark_level
from quickwood.grow.cart.packed.amounts import is_local, items_of
from quickwood.grow.cart.packed.scratch import Packed
from quickwood.grow.cart.partition import add_two_children, nearest_rows
from quickwood.grow.cart.workspace import MISSING, Work
from quickwood.model.trees import MISSING_LEFT
from quickwood.runtime.arrays import Ints, Record
from quickwood.runtime.jit import inline, subroutine
from quickwood.runtime.sorting import LOW_HALF
from quickwood.runtime.span import view
from quickwood.runtime.vectors import larger, smaller


@inline
def _move_by_number(
    node: Record, items: Ints, moved: Ints, ranks: Ints, step: int, mask: int, bias: int
) -> int:
    """Move left items to the front and right ones to the back, and count the left ones. The node
    gets the nearest rows on either side of its cut."""
    # Where missing values go left, all keys rise by 1, which wraps those round to 0.
    rise = node.flags & MISSING_LEFT
    past_cut, lowered = node.cut + rise + 1 << 32, bias - rise
    n_left, end, below, above = 0, len(items) - 1, np.uint64(0), np.uint64(2**63 - 1)
    for i in range(len(items)):
        item = items[i]
        key = (rank_at(ranks, (item & LOW_HALF) * step) & mask) - lowered & MISSING
        distance = (key << 32 | item & LOW_HALF) - past_cut
        moved[n_left] = moved[n_left + end - i] = item
        n_left += distance >> 63 & 1
        below, above = larger(below, np.uint64(distance)), smaller(above, np.uint64(distance))
    nearest_rows(node, below, above, past_cut)
    return n_left


@subroutine
def _split_large(work: Work, node: Record, items: Ints, moved: Ints) -> int:
    own, order = work.table.columns[node.column], level_keys(work, node.column)
    ranks, width, mask = work.table.by_column[own.offset :], own.width, own.mask
    if own.n_levels == 0:
        return _move_by_number(node, items, moved, ranks, width, mask, own.bias)
    goes_left, n_left, end = work.touched, 0, len(items) - 1  # By rank.
    goes_left[0] = node.flags & MISSING_LEFT
    for level in range(own.n_levels):
        goes_left[level + 1] = order[level] <= node.cut
    for i in range(len(items)):
        moved[n_left] = moved[n_left + end - i] = item = items[i]
        n_left += goes_left[rank_at(ranks, (item & LOW_HALF) * width) & mask]
    if not lists_all_levels(work, node.column):
        listed = moved[n_left:] if node.flags & MISSING_LEFT else moved[:n_left]
        for i in range(len(listed)):
            mark_level(work, (rank_at(ranks, (listed[i] & LOW_HALF) * width) & mask) - 1)
    close_set(work, node)
    return n_left


@inline
def _split_local(work: Work, packed: Packed, node: Record, items: Ints, moved: Ints) -> int:
    keys, stride, cut = packed.local_keys[node.column :], len(packed.masks), node.cut
    n_left = _move_by_number(node, items, moved, view(keys, np.uint8), 4 * stride, -1, 0)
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
        n_left = _split_large(work, node, items, moved)
    add_two_children(work, node, n_left)
