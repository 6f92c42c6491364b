"""Builds histograms.

Rows are added to a packed scratch histogram, a tile of columns at a time so that it stays in the
first-level cache. Before a sum can overflow, the scratch is emptied into the node's histogram.
"""

import numpy as np

from quickwood.data.bins import BinTable
from quickwood.grow.boost.partition import rows_in
from quickwood.grow.boost.state import Rows
from quickwood.grow.boost.sums import NARROW_ROWS, load_sums, plane_size, store_sums, unpack
from quickwood.runtime.arrays import Array, Ints, Record
from quickwood.runtime.jit import inline, subroutine
from quickwood.runtime.machine import prefetch
from quickwood.runtime.span import element_size, on_stack, view
from quickwood.runtime.vectors import (
    convert,
    gather,
    larger,
    load,
    reinterpret,
    shuffle,
    smaller,
    splat,
    store,
)

STRIP = 32  # Places of a dense row in the scratch, which has room for one more.
BYTE_STRIDE = 264  # Not a power of two, or the columns' first bins would share a cache set.
# A narrow tile would wait on its own last addition, so the last tile takes in a few more columns.
_TILE, _WIDEST = 8, 12
_BLOCK = 1024
_AHEAD = 32
_CACHED_ROWS = 100_000  # The amounts of more do not stay in the second-level cache.
_STARTS = _BLOCK + _AHEAD


@inline
def _stride(rows: Rows) -> int:
    """From one dense column's scratch to the next: a constant where bins are bytes."""
    return BYTE_STRIDE if element_size(rows.table.by_row) == 1 else rows.scratch_size // (STRIP + 1)


@inline
def _add_four(scratch: Ints, stride: int, bins: Array, width: int, amount: int) -> None:
    """Add a row to up to four columns. Loads are the limit, so four bytes are read as one word."""
    if element_size(bins) == 1 and width >= 4:
        word = convert(reinterpret(load(view(bins, np.uint8), 0, 4), np.uint32), np.int64)
        for column in range(4):
            scratch[column * stride + (word >> 8 * column & 255)] += amount
        return
    for column in range(4):
        if column < width:
            scratch[column * stride + bins[column]] += amount


@inline
def _add_tile(
    scratch: Ints, stride: int, bins: Array, starts: Ints, amounts: Ints, width: int, fetched: int,
    packed: Ints, coming: Ints,
) -> None:  # fmt: skip
    """Also asks for the first `fetched` bins of the rows just ahead, and for the amounts of any
    `coming` rows. Asked for all at once, before the loop, most would be dropped."""
    for i in range(len(amounts)):
        own, amount = bins[starts[i] :], amounts[i]
        if fetched > 0:
            prefetch(bins, starts[i + _AHEAD])
            prefetch(bins, starts[i + _AHEAD] + fetched - 1)
        if len(coming) > 0:
            prefetch(packed, coming[i])
        for first in range(0, _WIDEST, 4):
            if first < width:
                _add_four(scratch[first * stride :], stride, own[first:], width - first, amount)


@subroutine
def _add_dense(
    rows: Rows, scratch: Ints, row_ids: Ints, packed: Ints, first: int, stop: int
) -> None:
    n_places, by_row, stride = len(rows.table.place_start) - 1, rows.table.by_row, _stride(rows)
    room, starts = on_stack(_BLOCK, np.int64), on_stack(_STARTS, np.int64)
    for start in range(0, len(row_ids), _BLOCK):
        block = row_ids[start:]
        amounts = room[: smaller(_BLOCK, len(block))]
        n_vectored = len(amounts) & -4
        for i in range(0, n_vectored, 4):
            store(amounts, i, gather(packed, block, i, 4))
            store(starts, i, convert(load(block, i, 4), np.int64) * n_places)
        for i in range(n_vectored, len(amounts)):
            amounts[i] = packed[block[i]]
        for i in range(n_vectored, len(amounts) + _AHEAD):
            starts[i] = block[smaller(i, len(block) - 1)] * n_places
        coming = block[smaller(_BLOCK, len(block) - len(amounts)) :]
        is_far = len(block) > _BLOCK and len(packed) > _CACHED_ROWS
        last = first + larger(stop - first - _WIDEST + _TILE - 1, 0) // _TILE * _TILE
        for place in range(first, last + 1, _TILE):
            tile, bins, width = scratch[(place - first) * stride :], by_row[place:], stop - place
            fetched, none = width * (place == first), block[:0]
            # The first tile fetches bins, so the next block's amounts are left to any second.
            fetches_amounts = is_far and place == smaller(first + _TILE, last)
            # Each call is compiled for its own constants.
            if place == last and width != _TILE:
                wanted = coming if fetches_amounts else none
                _add_tile(tile, stride, bins, starts, amounts, width, fetched, packed, wanted)
            elif fetches_amounts:
                _add_tile(tile, stride, bins, starts, amounts, _TILE, fetched, packed, coming)
            elif place == first:
                _add_tile(tile, stride, bins, starts, amounts, _TILE, width, packed, none)
            else:
                _add_tile(tile, stride, bins, starts, amounts, _TILE, 0, packed, none)


@subroutine
def _add_sparse(rows: Rows, scratch: Ints, row_ids: Ints, packed: Ints) -> int:
    """Returns the rows' total, from which each column's zeros follow."""
    row_start, slots, total = rows.table.row_start, rows.table.row_slots, 0
    for i in range(len(row_ids)):
        amount = packed[row_ids[i]]
        for entry in range(row_start[row_ids[i]], row_start[row_ids[i] + 1]):
            scratch[slots[entry]] += amount
        total += amount
    return total


@inline
def _accumulate(bins: Ints, column: Record, histogram: Ints, unpacks: bool, is_fresh: bool) -> None:
    """Move the running sums of the bins into the histogram, overwriting one that `is_fresh`."""
    carry = zeros = splat(0, 4)
    first = column.slot
    for slot in range(first, first + column.n_slots, 4):
        sums = load(bins, slot - first, 4)
        store(bins, slot - first, zeros)
        sums += shuffle(zeros, sums, 0, 4, 2, 6)
        sums += shuffle(zeros, sums, 0, 1, 5, 5)
        sums, carry = sums + carry, carry + shuffle(sums, sums, 3, 3, 3, 3)
        if not unpacks:
            store(histogram, slot, sums if is_fresh else sums + load(histogram, slot, 4))
            continue
        gradient, hessian, count = unpack(sums)
        if not is_fresh:
            more_gradient, more_hessian, more_count = load_sums(histogram, True, slot)
            gradient, hessian = gradient + more_gradient, hessian + more_hessian
            count += more_count
        store_sums(histogram, True, slot, gradient, hessian, count)


@inline
def _take_high_bits(joint: Ints, bits: int, low_bits: int, bins: Ints) -> None:
    """Sum a joint histogram over its low bits into `bins`, and fold the high bits out of it."""
    size = 1 << low_bits
    for bin_ in range(1 << bits):
        total, lanes = 0, splat(0, 4)
        for i in range(0, size & -4, 4):
            sums = load(joint, bin_ * size + i, 4)
            store(joint, bin_ * size + i, splat(0, 4))
            store(joint, i, load(joint, i, 4) + sums)
            lanes += sums
        for i in range(size & 3):
            amount, joint[bin_ * size + i] = joint[bin_ * size + i], 0
            joint[i], total = joint[i] + amount, total + amount
        bins[bin_] = total + lanes[0] + lanes[1] + lanes[2] + lanes[3]


@subroutine
def _empty_scratch(
    rows: Rows, scratch: Ints, places: tuple[int, int], columns: tuple[int, int], total: int,
    histogram: Ints, unpacks: bool, is_fresh: bool,
) -> None:  # fmt: skip
    """For the columns that are in both ranges. A sparse table's places are its columns."""
    table, is_sparse = rows.table, len(rows.table.row_start) > 0
    first_place, stop_place = places
    first, stop = columns
    for place in range(first_place, stop_place):
        low, high, joint = place, place + 1, scratch
        if not is_sparse:
            low, high = table.place_start[place], table.place_start[place + 1]
            joint = scratch[(place - first_place) * _stride(rows) :]
        low_bits = 0
        for number in range(low, high):
            low_bits += table.columns[number].bits
        for number in range(low, high):
            column, bins = table.columns[number], joint
            if is_sparse:
                bins, absent = scratch[column.slot :], total
                for i in range(column.n_slots):
                    absent -= bins[i]
                bins[column.zero_bin] += absent
            elif high - low > 1:
                bins, low_bits = scratch[STRIP * _stride(rows) :], low_bits - column.bits
                _take_high_bits(joint, column.bits, low_bits, bins)
            if first <= number < stop:
                _accumulate(bins, column, histogram, unpacks, is_fresh)
            else:
                for i in range(column.n_slots):
                    bins[i] = 0
        joint[0] = 0


@inline
def end_of_strip(table: BinTable, first: int) -> int:
    """Where the columns end that are built together with this one."""
    if len(table.row_start) > 0:
        return first + STRIP
    return table.place_start[
        smaller(table.columns[first].place + STRIP, len(table.place_start) - 1)
    ]


@subroutine
def build_histogram(
    rows: Rows, worker: int, shards: tuple[int, int], number: int, buffer: int,
    columns: tuple[int, int], histogram: Ints, is_wide: bool, is_precise: bool,
) -> None:  # fmt: skip
    """Overwrite a range of columns with the sums of a node's rows in a range of shards.

    A sparse table can only be built whole. Precise gradients take one pass for each plane.
    """
    scratch, is_sparse = rows.scratch[worker * rows.scratch_size :], len(rows.table.row_start) > 0
    first_shard, stop_shard = shards
    low, high = columns
    if not is_sparse:
        low, high = rows.table.columns[low].place, rows.table.columns[high - 1].place + 1
    strip, unpacks = high if is_sparse else STRIP, is_wide and not is_precise
    for plane in range(3 if is_precise else 1):
        packed = rows.packed[plane * (len(rows.packed) // 3) :]
        target = histogram[plane * plane_size(histogram) :]
        for first in range(low, high, strip):
            places, n_held, total, is_fresh = (first, smaller(first + strip, high)), 0, 0, True
            for shard in range(first_shard, stop_shard):
                row_ids = rows_in(rows, shard, number, buffer)
                while len(row_ids) > 0:
                    if n_held == NARROW_ROWS:
                        _empty_scratch(
                            rows, scratch, places, columns, total, target, unpacks, is_fresh
                        )
                        n_held, total, is_fresh = 0, 0, False
                    count = smaller(len(row_ids), NARROW_ROWS - n_held) if unpacks else len(row_ids)
                    if is_sparse:
                        total += _add_sparse(rows, scratch, row_ids[:count], packed)
                    else:
                        _add_dense(rows, scratch, row_ids[:count], packed, *places)
                    row_ids, n_held = row_ids[count:], n_held + count * unpacks
            _empty_scratch(rows, scratch, places, columns, total, target, unpacks, is_fresh)


@subroutine
def add_histogram(target: Ints, source: Ints, is_wide: bool, first: int, stop: int) -> None:
    """Over a range of slots."""
    for start in range(0, len(target) if is_wide else 1, plane_size(target)):
        for slot in range(start + first, start + stop, 4):
            store(target, slot, load(target, slot, 4) + load(source, slot, 4))


@subroutine
def subtract_histogram(
    parent: Ints,
    child: Ints,
    first: int,
    stop: int,
    was_wide: bool,
    child_is_wide: bool,
    is_wide: bool,
) -> None:
    """Turn a range of the parent's slots into its other child's, which may be narrow."""
    if not was_wide:
        for slot in range(first, stop, 4):
            store(parent, slot, load(parent, slot, 4) - load(child, slot, 4))
        return
    for slot in range(first, stop, 4):
        gradient, hessian, count = load_sums(parent, True, slot)
        its_gradient, its_hessian, its_count = load_sums(child, child_is_wide, slot)
        store_sums(
            parent, is_wide, slot, gradient - its_gradient, hessian - its_hessian, count - its_count
        )
