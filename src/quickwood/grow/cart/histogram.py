"""Searches a bundle: spreads the rows over cells in key order, and scans the cells.

Rows find their cells in one of four ways:

- in a small node, by counting the smaller keys, which is exact;
- by cutting the node's own range of keys evenly, so resolution rises with depth until it is exact;
- for an exact tree where neither will do, by sorting, and a histogram's worth at a time;
- for extra trees, by their side of one random cut.
"""

import numpy as np

from quickwood.grow.cart.keys import Extent
from quickwood.grow.cart.scan import cell_size, end_scan, lane_offset, offer_split, scan_cells
from quickwood.grow.cart.workspace import (
    EXACT,
    LANES,
    MAX_CELLS,
    MISSING,
    PAIR,
    RANDOM,
    SPARE_CELLS,
    Rows,
    Sorting,
    Work,
)
from quickwood.runtime.arrays import Floats, Ints, Record
from quickwood.runtime.jit import inline, subroutine
from quickwood.runtime.machine import bit_length, trailing_zeros
from quickwood.runtime.sorting import LOW_HALF, sort_by_high_half
from quickwood.runtime.span import on_stack
from quickwood.runtime.vectors import (
    Vector,
    convert,
    lane_bits,
    larger,
    load,
    reinterpret,
    shuffle,
    smaller,
    splat,
    store,
    vector,
    where,
)

BLOCK = 128
_OFFSETS = BLOCK * LANES
_CUTS = (MAX_CELLS + 1) * LANES
_COUNTED_ROWS = 8
_COPY = MAX_CELLS // 4


@inline
def next_draw(work: Work, limit: int) -> int:
    state = work.state[0]
    state.random = state.random * 6364136223846793005 + 1442695040888963407  # Knuth's generator.
    return (state.random >> 32 & LOW_HALF) * limit >> 32


@inline
def _add(cells: Floats, offset: int, amounts: Vector) -> None:
    store(cells, offset, load(cells, offset, 2) + amounts)


@inline
def add_row(work: Work, rows: Rows, position: int, offset: int) -> None:
    n_entries = work.settings.n_entries
    for entry in range(position * n_entries, (position + 1) * n_entries):
        _add(work.cells, offset + rows.pair_offset[entry], load(rows.amounts, 2 * entry, 2))


@inline
def _add_block(work: Work, rows: Rows, first: int, offsets: Ints, n_lanes: int) -> None:
    n_entries, cells = work.settings.n_entries, work.cells
    for entry in range(first * n_entries, (first + 1) * n_entries):
        amounts, pair_offset = rows.amounts[2 * entry :], rows.pair_offset[entry:]
        for i in range(len(offsets) >> 2):
            pairs, added = cells[pair_offset[i * n_entries] :], load(amounts, 2 * i * n_entries, 2)
            own = offsets[i * LANES :]
            if n_lanes == 1:
                _add(pairs, own[0], added)
                continue
            # Loads before stores, which they would otherwise wait behind.
            a, b, c, d = own[0], own[1] + 4, own[2] + 2, own[3] + 6
            sums = load(pairs, a, 2), load(pairs, b, 2), load(pairs, c, 2), load(pairs, d, 2)
            store(pairs, a, sums[0] + added)
            store(pairs, b, sums[1] + added)
            store(pairs, c, sums[2] + added)
            store(pairs, d, sums[3] + added)


@inline
def _four_times(lanes: Vector) -> Vector:
    return shuffle(lanes, lanes, 0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3)


@inline
def _count_smaller(keys: Ints, n_rows: int, size: int, offsets: Ints, high: Vector) -> Vector:
    """Returns each lane's last cell."""
    last = splat(np.int32(1), LANES)
    for j in range(n_rows):
        last += convert(load(keys, j * LANES, LANES) < high, np.int32)
    for i in range(0, n_rows, 4):
        own, count = load(keys, i * LANES, 16), splat(np.int32(1), 16)
        for j in range(n_rows):
            count += convert(_four_times(load(keys, j * LANES, LANES)) < own, np.int32)
        store(offsets, i * LANES, where(own == MISSING, 0, count * size))
    return last


@inline
def _even_cell(keys: Vector, origin: Vector, shift: Vector, last: Vector) -> Vector:
    """Keys below the origin share cell 1, and those past the last cell's start share that."""
    return smaller(larger((keys - origin >> shift) + 2, 1), last)


@inline
def random_cuts(work: Work, extent: Extent) -> Vector:
    """For each lane a key below its highest, if there is one."""
    span = larger(extent.high - smaller(extent.low, extent.high), 1)
    return extent.low + vector(
        np.int32(next_draw(work, span[0])), next_draw(work, span[1]),
        next_draw(work, span[2]), next_draw(work, span[3]),
    )  # fmt: skip


@inline
def _shift_for(span: Vector, cell_bits: int) -> Vector:
    exponent = (reinterpret(convert(span, np.float32), np.int32) >> 23) - 126
    return larger(exponent - cell_bits, 0)


@subroutine
def _merge_copies(cells: Floats, size: int, is_copied: Vector, last: Vector) -> None:
    last = where(is_copied, last, 0)
    is_merged = shuffle(is_copied, is_copied, 0, 0, 2, 2, 1, 1, 3, 3)
    for offset in range(
        0, (larger(larger(last[0], last[1]), larger(last[2], last[3])) + 1) * size, PAIR
    ):
        total = load(cells, offset, PAIR)
        for copy in range(offset + _COPY * size, MAX_CELLS * size, _COPY * size):
            sums = load(cells, copy, PAIR)
            total += where(is_merged, sums, 0.0)
            store(cells, copy, where(is_merged, 0.0, sums))
        store(cells, offset, total)


@inline
def _row_in_four() -> Vector:
    return vector(np.int32(0), 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3)


@inline
def _likely_key(keys: Ints, n_rows: int) -> Vector:
    first, middle = load(keys, 0, LANES), load(keys, (n_rows >> 1) * LANES, LANES)
    return where(first == middle, first, load(keys, (n_rows - 1) * LANES, LANES))


@subroutine
def _merge_spares(cells: Floats, size: int, homes: Vector) -> None:
    spares = cells[(MAX_CELLS + 1) * size :]
    for lane in range(LANES):
        for offset in range(lane_offset(lane), size, PAIR):
            total = splat(0.0, 2)
            for spare in range(offset, SPARE_CELLS * size, size):
                total += load(spares, spare, 2)
                store(spares, spare, splat(0.0, 2))
            _add(cells, homes[lane] * size + offset, total)


@subroutine
def _search_cells(
    work: Work, node: Record, rows: Rows, n_rows: int, n_lanes: int, live: Vector,
    has_missing: Vector, is_counted: bool, origin: Vector, shift: Vector, last: Vector,
) -> None:  # fmt: skip
    """Where rows are counted, `origin` holds each lane's highest key, and the rest follows."""
    offsets, size, keys = on_stack(_OFFSETS, np.int32), cell_size(work), rows.keys
    if is_counted:
        last = _count_smaller(keys, n_rows, size, offsets, origin)
    # In a lane with few cells, neighbouring rows use different copies of them, since each add to
    # one cell must wait for the one before.
    is_copied = (last < _COPY) & live & (splat(n_rows, LANES) > 2 * BLOCK)
    copies = where(_four_times(is_copied), _row_in_four() * _COPY, 0)
    # In any other lane only one key has copies, past the last cell: one that may be most rows'.
    common = _likely_key(keys, n_rows) if n_rows > BLOCK else splat(np.int32(-1), LANES)
    common = where(is_copied, -1, common)
    commons, spares = _four_times(common), _row_in_four() + MAX_CELLS + 1
    origins, shifts, lasts = _four_times(origin), _four_times(shift), _four_times(last)
    for first in range(0, n_rows, BLOCK):
        count = smaller(BLOCK, n_rows - first)
        for i in range(0, 0 if is_counted else count, 4):
            key = load(keys, (first + i) * LANES, 16)
            cell = where(key == MISSING, 0, _even_cell(key, origins, shifts, lasts))
            store(offsets, i * LANES, where(key == commons, spares, cell + copies) * size)
        _add_block(work, rows, first, offsets[: count * LANES], n_lanes)
    if lane_bits(is_copied):
        _merge_copies(work.cells, size, is_copied, last)
    if n_rows > BLOCK:
        homes = where(common == MISSING, 0, _even_cell(common, origin, shift, last))
        _merge_spares(work.cells, size, homes)
    n_cells = larger(larger(last[0], last[1]), larger(last[2], last[3]))
    best = scan_cells(work, node, n_cells, where(live, last, 0), has_missing)
    end_scan(work)
    improved = lane_bits(best.choice >= 0)
    while improved:
        lane = trailing_zeros(improved)
        improved &= improved - 1
        choice, cut = int(best.choice[lane]), MISSING - 1
        if choice >> 1 < last[lane]:
            cut = origin[lane] + ((choice >> 1) - 1 << shift[lane]) - 1
            if is_counted:
                cut = 0
                for i in range(lane, n_rows * LANES, LANES):
                    is_left = (offsets[i] > 0) & (offsets[i] <= (choice >> 1) * size)
                    cut = larger(cut, where(is_left, keys[i], 0))
        offer_split(
            work,
            node,
            lane,
            best.bar[lane] - work.state[0].tolerance,
            cut,
            choice & 1,
            has_missing[lane],
        )


@inline
def sort_lane(sorting: Sorting, keys: Ints, n_rows: int, lane: int, low: int, high: int) -> Ints:
    """The rows as `key << 32 | position`, in order. Keys count from `low`, and missing is last."""
    order = sorting.order[lane * n_rows :][:n_rows]
    for i in range(n_rows):
        order[i] = smaller(keys[i * LANES + lane], high + 1) - low << 32 | i
    sort_by_high_half(order, sorting.spare)
    return order


@subroutine
def _search_sorted(
    sorting: Sorting,
    work: Work,
    node: Record,
    rows: Rows,
    n_rows: int,
    live: Vector,
    extent: Extent,
) -> None:
    size, cuts = cell_size(work), on_stack(_CUTS, np.int32)
    done, present, last = on_stack(4, np.int64), on_stack(4, np.int64), on_stack(4, np.int32)
    for lane in range(LANES):
        done[lane] = present[lane] = 0
        if live[lane]:
            low, high = extent.low[lane], extent.high[lane]
            order, count = sort_lane(sorting, rows.keys, n_rows, lane, low, high), n_rows
            while order[count - 1] >> 32 > high - low:
                count -= 1
                add_row(work, rows, order[count] & LOW_HALF, lane_offset(lane))
            present[lane] = count
    while lane_bits(load(done, 0, LANES) < load(present, 0, LANES)):
        n_cells = 0
        for lane in range(LANES):
            order, i, cell, previous = sorting.order[lane * n_rows :], done[lane], 0, -1
            while i < present[lane]:
                key = order[i] >> 32
                if (cell == MAX_CELLS) & (key != previous):
                    break
                cell += key != previous
                add_row(work, rows, order[i] & LOW_HALF, cell * size + lane_offset(lane))
                cuts[cell * LANES + lane], previous, i = key, key, i + 1
            done[lane], n_cells = i, larger(n_cells, cell)
            last[lane] = cell + (i < present[lane])
        best = scan_cells(work, node, n_cells, load(last, 0, LANES), extent.has_missing & live)
        for lane in range(LANES):
            choice = int(best.choice[lane])
            if choice >= 0:
                cut = cuts[(choice >> 1) * LANES + lane] + extent.low[lane]
                gain = best.bar[lane] - work.state[0].tolerance
                offer_split(work, node, lane, gain, cut, choice & 1, extent.has_missing[lane])
    end_scan(work)


@inline
def cell_bits(n_rows: int) -> int:
    """More cells than this cost more to scan than the rows do to add, and gain nothing."""
    return smaller(larger(bit_length(n_rows) - 3, 4), 8)


@inline
def search_bundle(
    work: Work, node: Record, rows: Rows, n_rows: int, n_lanes: int, live: Vector, extent: Extent
) -> None:
    splitter, n_node_rows = work.settings.splitter, node.stop - node.start
    low, high = where(live, extent.low, 0), where(live, extent.high, 0)
    shift = _shift_for(high - low, 8 if splitter == EXACT else cell_bits(n_node_rows))
    origin = low + (1 << shift)
    is_counted = n_node_rows <= (BLOCK if splitter == EXACT else _COUNTED_ROWS)
    is_counted &= lane_bits(high - low >= n_node_rows) != 0
    if splitter == RANDOM:
        origin, shift, is_counted = random_cuts(work, extent) + 1, splat(np.int32(31), LANES), False
    elif splitter == EXACT and not is_counted and lane_bits(shift > 0):
        _search_sorted(work.sorting, work, node, rows, n_rows, shift > 0, extent)
        live &= shift == 0
        if lane_bits(live) == 0:
            return
    last = where(live, _even_cell(high, origin, shift, splat(np.int32(MAX_CELLS), LANES)), 1)
    origin = high if is_counted else origin
    _search_cells(
        work, node, rows, n_rows, n_lanes, live, extent.has_missing, is_counted, origin, shift, last
    )


@inline
def refine_cut(work: Work, node: Record, live: Vector, extent: Extent) -> None:
    """Search again, finely, around the node's cut in the live lane."""
    n_rows = node.stop - node.start
    width = 1 << _shift_for(extent.high - extent.low, cell_bits(n_rows))
    if lane_bits(live & (width > 1)) == 0 or node.cut == MISSING - 1:
        return
    origin = larger(node.cut - width, extent.low) + 1
    shift = _shift_for(2 * width - 1, 7)
    last = where(live, _even_cell(extent.high, origin, shift, splat(np.int32(130), LANES)), 1)
    n_lanes = 1 if live[0] else LANES
    _search_cells(
        work, node, work.rows, n_rows, n_lanes, live, extent.has_missing, False, origin, shift, last
    )
