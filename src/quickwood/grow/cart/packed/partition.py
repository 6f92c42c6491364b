"""Carries out a node's split."""

import numpy as np

from quickwood.data.ranks import edge_rows, rank_at
from quickwood.grow.cart.levels import close_set, lists_all_levels, mark_level
from quickwood.grow.cart.packed.amounts import is_local, items_from
from quickwood.grow.cart.packed.large import bytes_of, fetch_keys
from quickwood.grow.cart.packed.scores import ints
from quickwood.grow.cart.packed.scratch import WIDTH, Packed
from quickwood.grow.cart.partition import add_two_children
from quickwood.grow.cart.workspace import MISSING, Work
from quickwood.model.trees import MISSING_LEFT
from quickwood.runtime.arrays import Array, Ints, Record
from quickwood.runtime.jit import inline, subroutine
from quickwood.runtime.machine import count_ones
from quickwood.runtime.sorting import LOW_HALF
from quickwood.runtime.span import view
from quickwood.runtime.vectors import (
    Vector,
    convert,
    lane_bits,
    larger,
    largest_lane,
    load,
    permute,
    reinterpret,
    smaller,
    splat,
    store,
    vector,
    where,
)


@inline
def push_chosen(packed: Packed, top: int, four: Vector, chosen: int) -> int:
    """Push those of four items whose bits are set on the stack with this top. Returns the new."""
    order = convert(load(packed.lane_orders, WIDTH * chosen, WIDTH), np.int32)
    store(packed.items, top - 4, reinterpret(permute(reinterpret(four, np.int32), order), np.int64))
    return top - count_ones(chosen)


@inline
def _padded_items(packed: Packed, node: Record) -> Ints:
    """Items move eight at a time from the last, so the first is repeated in the room before it."""
    items = packed.items[packed.tops[node.buffer] - WIDTH :]
    store(items, 0, splat(items[WIDTH], WIDTH))
    return items[: WIDTH + node.stop - node.start]


@subroutine
def _move_by_sides(packed: Packed, node: Record) -> int:
    """Give each child its items by `packed.sides`, and count the left one's.

    Finding the sides in the same loop would make each step wait for the last one's stores.
    """
    items, sides, first = packed.items, packed.sides, packed.tops[node.buffer]
    left, right = packed.tops[1 - node.buffer], first + node.stop - node.start
    for number, place in enumerate(range(right - WIDTH, first - WIDTH, -WIDTH)):
        low, high = load(items, place, 4), load(items, place + 4, 4)
        own = 255 << larger(first - place, 0) & 255
        lefts, rights = sides[number] & own, ~sides[number] & own
        left = push_chosen(packed, push_chosen(packed, left, high, lefts >> 4), low, lefts & 15)
        right = push_chosen(packed, push_chosen(packed, right, high, rights >> 4), low, rights & 15)
    n_left = packed.tops[1 - node.buffer] - left
    packed.tops[1 - node.buffer], packed.tops[node.buffer] = left, right
    return n_left


@inline
def _move(packed: Packed, node: Record) -> tuple[Ints, Ints]:
    """The items of the left child and of the right, after `_move_by_sides`."""
    n_left = _move_by_sides(packed, node)
    lefts = packed.items[packed.tops[1 - node.buffer] :][:n_left]
    return lefts, items_from(packed, node)[: node.stop - node.start - n_left]


@inline
def _of_eight_rows(values: Array, items: Ints, step: int, dtype: type) -> Vector:
    rows = view(items, np.uint32)
    return vector(
        dtype(values[rows[0] * step]), values[rows[2] * step], values[rows[4] * step],
        values[rows[6] * step], values[rows[8] * step], values[rows[10] * step],
        values[rows[12] * step], values[rows[14] * step],
    )  # fmt: skip


@inline
def _row_of_largest(numbers: Vector, rows: Vector) -> int:
    return largest_lane(where(numbers == largest_lane(numbers), rows, 0))


@inline
def _move_by_key(
    packed: Packed, node: Record, keys: Ints, step: int, by_row: bool
) -> tuple[Ints, Ints]:
    """Give each child its items, and the node the nearest rows on either side of its cut.

    `keys` go by row, or else by position among the `_padded_items`.
    """
    # Where missing values go left, all keys rise by 1, which wraps those round to 0.
    rise = node.flags & MISSING_LEFT
    past_cut, padded, sides = node.cut + rise + 1, _padded_items(packed, node), packed.sides
    # Unsigned, the nearest distance on the left is the largest, and so is the right's complement.
    below = above = splat(np.uint32(0), WIDTH)
    below_rows = above_rows = ints(0)
    for number, place in enumerate(range(len(padded) - WIDTH, 0, -WIDTH)):
        items = padded[place:]
        key = _of_eight_rows(keys, items, step, np.int32) if by_row else load(keys, place, WIDTH)
        distance = (key + rise & MISSING) - past_cut
        rows, unsigned = convert(load(items, 0, WIDTH), np.int32), reinterpret(distance, np.uint32)
        below, above = larger(below, unsigned), larger(above, unsigned ^ LOW_HALF)
        below_rows = where(below == unsigned, rows, below_rows)
        above_rows = where(above == unsigned ^ LOW_HALF, rows, above_rows)
        sides[number] = lane_bits(distance < 0)
    node.cut = _row_of_largest(below, below_rows)
    has_above = past_cut + (largest_lane(above) ^ LOW_HALF) - rise < MISSING
    node.focus = where(has_above, _row_of_largest(above, above_rows), -1)
    return _move(packed, node)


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
def _move_by_byte(work: Work, packed: Packed, node: Record) -> tuple[Ints, Ints]:
    """As `_move_by_key`, for a cut between two bytes."""
    own, row_bytes = work.table.columns[node.column], bytes_of(work, packed, node.column)
    has_missing_byte = own.bias > 0 or own.byte_shift > 0
    last_left = (node.cut >> own.byte_shift) + has_missing_byte
    # Where missing values go right, all bytes fall by 1, which wraps those round to 255.
    fall = int(has_missing_byte and node.flags & MISSING_LEFT == 0)
    padded, sides = _padded_items(packed, node), packed.sides
    for number, place in enumerate(range(len(padded) - WIDTH, 0, -WIDTH)):
        eight = _of_eight_rows(row_bytes, padded[place:], 1, np.uint8)
        sides[number] = lane_bits(convert(eight - fall, np.int32) <= last_left - fall)
    lefts, rights = _move(packed, node)
    if own.n_levels == 0:
        below = _nearest_byte(lefts, row_bytes, last_left, -1)
        above = _nearest_byte(rights, row_bytes, last_left + 1, 1)
        if own.byte_shift > 0:
            edges = edge_rows(work.table.by_column, own)
            below = edges[2 * row_bytes[below] + 1]
            above = edges[2 * row_bytes[above]] if above >= 0 else -1
        node.cut, node.focus = below, above
    return lefts, rights


@subroutine
def _split_large(work: Work, packed: Packed, node: Record) -> int:
    own, cut = work.table.columns[node.column], node.cut
    if cut + 1 & (1 << own.byte_shift) - 1 or cut == MISSING - 1:
        fetch_keys(work, packed, _padded_items(packed, node), node.column)
        lefts, rights = _move_by_key(packed, node, packed.keys, 1, False)
    else:
        lefts, rights = _move_by_byte(work, packed, node)
    if own.n_levels > 0:
        if not lists_all_levels(work, node.column):
            ranks, width, mask = work.table.by_column[own.offset :], own.width, own.mask
            listed = rights if node.flags & MISSING_LEFT else lefts
            for i in range(len(listed)):
                mark_level(work, (rank_at(ranks, (listed[i] & LOW_HALF) * width) & mask) - 1)
        node.cut = cut
        close_set(work, node)
    return len(lefts)


@subroutine
def _split_local(work: Work, packed: Packed, node: Record) -> int:
    keys, stride, cut = packed.local_keys[node.column :], len(packed.masks), node.cut
    lefts, rights = _move_by_key(packed, node, keys, stride, True)
    if work.table.columns[node.column].n_levels == 0:
        node.cut = packed.local_rows[node.cut]
        node.focus = packed.local_rows[node.focus] if node.focus >= 0 else -1
        return len(lefts)
    if not lists_all_levels(work, node.column):
        levels = work.key_levels[work.level_start[node.column] :]
        listed = rights if node.flags & MISSING_LEFT else lefts
        for i in range(len(listed)):
            mark_level(work, levels[keys[(listed[i] & LOW_HALF) * stride]])
    node.cut = cut
    close_set(work, node)
    return len(lefts)


@inline
def split_node(work: Work, packed: Packed, node: Record) -> None:
    if is_local(packed, node):
        n_left = _split_local(work, packed, node)
    else:
        n_left = _split_large(work, packed, node)
    add_two_children(work, node, n_left)
    work.nodes[node.left + 1].buffer = node.buffer
