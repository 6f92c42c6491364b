"""Searches a bundle: spreads the rows over cells in key order, and scans the cells.

Each way for rows to find their cells is a function:

- `_search_counted`, in a small node, counts the smaller keys, which is exact;
- `_search_grid` cuts the node's own range of keys evenly, so resolution rises with depth until it
  is exact. An extra tree's grid has two cells, on either side of one random cut;
- `_search_sorted`, for an exact tree where neither will do, sorts the rows.
"""

from typing import NamedTuple

import numpy as np

from quickwood.grow.cart.keys import Extent
from quickwood.grow.cart.scan import (
    Choices,
    cell_size,
    end_scan,
    lane_offset,
    offer_split,
    scan_cells,
)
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
    largest_lane,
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
_COPY = MAX_CELLS // 4  # From one copy of a lane's cells to the next.


class Grid(NamedTuple):
    """Cells of equal width in each lane. The first and the last also take all keys beyond them."""

    second_start: Vector  # The lowest key of cell 2.
    shift: Vector  # A cell is `1 << shift` keys wide.
    last_cell: Vector


@inline
def next_draw(work: Work, limit: int) -> int:
    """The tree's next random whole number below `limit`."""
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
    """Add the rows from `first` on to the cells at `offsets`, which has one for each lane."""
    n_entries, cells = work.settings.n_entries, work.cells
    for entry in range(first * n_entries, (first + 1) * n_entries):
        amounts, pair_offset = rows.amounts[2 * entry :], rows.pair_offset[entry:]
        for i in range(len(offsets) >> 2):
            pairs, added = cells[pair_offset[i * n_entries] :], load(amounts, 2 * i * n_entries, 2)
            own = offsets[i * LANES :]
            if n_lanes == 1:
                _add(pairs, own[0], added)
                continue
            # All loads come first, since a load may have to wait for any store before it.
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
def _grid_cell(keys: Vector, grid: Grid) -> Vector:
    """Each key's cell, which is 0 for a missing one."""
    cell = smaller(larger((keys - grid.second_start >> grid.shift) + 2, 1), grid.last_cell)
    return where(keys == MISSING, 0, cell)


@inline
def _grid_up_to(high: Vector, live: Vector, second_start: Vector, shift: Vector, most: int) -> Grid:
    """A grid of at most so many cells that ends at `high`. Lanes that are not live have one."""
    last_cell = _grid_cell(high, Grid(second_start, shift, splat(np.int32(most), LANES)))
    return Grid(second_start, shift, where(live, last_cell, 1))


@inline
def random_cuts(work: Work, extent: Extent) -> Vector:
    """For each lane a key below its highest, if there is one."""
    span = larger(extent.high - smaller(extent.low, extent.high), 1)
    return extent.low + vector(
        np.int32(next_draw(work, span[0])), next_draw(work, span[1]),
        next_draw(work, span[2]), next_draw(work, span[3]),
    )  # fmt: skip


@inline
def shift_for(span: Vector, cell_bits: int) -> Vector:
    """The shift that brings each span below `1 << cell_bits`. A float's exponent counts bits."""
    exponent = (reinterpret(convert(span, np.float32), np.int32) >> 23) - 126
    return larger(exponent - cell_bits, 0)


@subroutine
def _merge_copies(cells: Floats, size: int, is_copied: Vector, last_cell: Vector) -> None:
    """Move the other three copies of the copied lanes' cells into the first."""
    is_merged = shuffle(is_copied, is_copied, 0, 0, 2, 2, 1, 1, 3, 3)
    for offset in range(0, (largest_lane(where(is_copied, last_cell, 0)) + 1) * size, PAIR):
        total = load(cells, offset, PAIR)
        for copy in range(offset + _COPY * size, MAX_CELLS * size, _COPY * size):
            sums = load(cells, copy, PAIR)
            total += where(is_merged, sums, 0.0)
            store(cells, copy, where(is_merged, 0.0, sums))
        store(cells, offset, total)


@inline
def _row_in_four() -> Vector:
    """For the keys of four rows in one vector, which of the rows each belongs to."""
    return vector(np.int32(0), 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3)


@inline
def _likely_key(keys: Ints, n_rows: int) -> Vector:
    """A guess at each lane's commonest key: the majority of the first, middle and last rows'."""
    first, middle = load(keys, 0, LANES), load(keys, (n_rows >> 1) * LANES, LANES)
    return where(first == middle, first, load(keys, (n_rows - 1) * LANES, LANES))


@subroutine
def _merge_spares(cells: Floats, size: int, homes: Vector) -> None:
    """Move each lane's spare cells into its cell in `homes`."""
    spares = cells[(MAX_CELLS + 1) * size :]
    for lane in range(LANES):
        for offset in range(lane_offset(lane), size, PAIR):
            total = splat(0.0, 2)
            for spare in range(offset, SPARE_CELLS * size, size):
                total += load(spares, spare, 2)
                store(spares, spare, splat(0.0, 2))
            _add(cells, homes[lane] * size + offset, total)


@inline
def _best_cells(
    work: Work, node: Record, last_cell: Vector, live: Vector, has_missing: Vector
) -> Choices:
    """Scan the cells, and leave them empty."""
    best = scan_cells(work, node, largest_lane(last_cell), where(live, last_cell, 0), has_missing)
    end_scan(work)
    return best


@inline
def _offer_choice(
    work: Work, node: Record, best: Choices, lane: int, cut: int, has_missing: Vector
) -> None:
    gain, missing_left = best.bar[lane] - work.state[0].tolerance, int(best.choice[lane]) & 1
    offer_split(work, node, lane, gain, cut, missing_left, has_missing[lane])


@subroutine
def _search_counted(
    work: Work, node: Record, rows: Rows, n_rows: int, n_lanes: int, live: Vector, extent: Extent
) -> None:
    """A row's cell is 1 plus the number of smaller keys. It takes up to `BLOCK` rows."""
    offsets, size, keys = on_stack(_OFFSETS, np.int32), cell_size(work), rows.keys
    last_cell = splat(np.int32(1), LANES)  # Of idle lanes too, whose cells must also be emptied.
    for j in range(n_rows):
        last_cell += convert(load(keys, j * LANES, LANES) < extent.high, np.int32)
    for i in range(0, n_rows, 4):
        own, cell = load(keys, i * LANES, 16), splat(np.int32(1), 16)
        for j in range(n_rows):
            cell += convert(_four_times(load(keys, j * LANES, LANES)) < own, np.int32)
        store(offsets, i * LANES, where(own == MISSING, 0, cell * size))
    _add_block(work, rows, 0, offsets[: n_rows * LANES], n_lanes)
    best = _best_cells(work, node, last_cell, live, extent.has_missing)
    improved = lane_bits(best.choice >= 0)
    while improved:
        lane, improved = trailing_zeros(improved), improved & improved - 1
        left_cells, cut = int(best.choice[lane]) >> 1, MISSING - 1
        if left_cells < last_cell[lane]:
            cut = 0
            for i in range(lane, n_rows * LANES, LANES):
                is_left = (offsets[i] > 0) & (offsets[i] <= left_cells * size)
                cut = larger(cut, where(is_left, keys[i], 0))
        _offer_choice(work, node, best, lane, cut, extent.has_missing)


@inline
def _fill_grid(work: Work, rows: Rows, n_rows: int, n_lanes: int, live: Vector, grid: Grid) -> None:
    """Add the rows to their cells.

    An add to a cell waits for the last add to that cell, so in a large node neighbouring rows are
    kept apart. A lane of few cells has four copies of them all. Any other lane has four spare cells
    for its commonest key. Both are merged afterwards.
    """
    offsets, size, keys = on_stack(_OFFSETS, np.int32), cell_size(work), rows.keys
    is_copied = (grid.last_cell < _COPY) & live & (splat(n_rows, LANES) > 2 * BLOCK)
    copies = where(_four_times(is_copied), _row_in_four() * _COPY, 0)
    common = _likely_key(keys, n_rows) if n_rows > BLOCK else splat(np.int32(-1), LANES)
    common = where(is_copied, -1, common)
    commons, spares = _four_times(common), _row_in_four() + MAX_CELLS + 1
    grids = Grid(
        _four_times(grid.second_start), _four_times(grid.shift), _four_times(grid.last_cell)
    )
    for first in range(0, n_rows, BLOCK):
        count = smaller(BLOCK, n_rows - first)
        for i in range(0, count, 4):
            key = load(keys, (first + i) * LANES, 16)
            cell = where(key == commons, spares, _grid_cell(key, grids) + copies)
            store(offsets, i * LANES, cell * size)
        _add_block(work, rows, first, offsets[: count * LANES], n_lanes)
    if lane_bits(is_copied):
        _merge_copies(work.cells, size, is_copied, grid.last_cell)
    if n_rows > BLOCK:
        _merge_spares(work.cells, size, _grid_cell(common, grid))


@subroutine
def _search_grid(
    work: Work, node: Record, rows: Rows, n_rows: int, n_lanes: int, live: Vector,
    has_missing: Vector, grid: Grid,
) -> None:  # fmt: skip
    """Try a cut after each cell of the grid."""
    _fill_grid(work, rows, n_rows, n_lanes, live, grid)
    best = _best_cells(work, node, grid.last_cell, live, has_missing)
    improved = lane_bits(best.choice >= 0)
    while improved:
        lane, improved = trailing_zeros(improved), improved & improved - 1
        left_cells, cut = int(best.choice[lane]) >> 1, MISSING - 1
        if left_cells < grid.last_cell[lane]:
            cut = grid.second_start[lane] + (left_cells - 1 << grid.shift[lane]) - 1
        _offer_choice(work, node, best, lane, cut, has_missing)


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
    """Give each distinct key a cell, and scan a histogram's worth of them at a time."""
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
                _offer_choice(work, node, best, lane, cut, extent.has_missing)
    end_scan(work)


@inline
def cell_bits(n_rows: int) -> int:
    """Log2 of a node's number of cells: about one for eight rows, as more cost more to scan."""
    return smaller(larger(bit_length(n_rows) - 3, 4), 8)


@inline
def search_bundle(
    work: Work, node: Record, rows: Rows, n_rows: int, n_lanes: int, live: Vector, extent: Extent
) -> None:
    """Offer the best split of each live lane, by the scheme that suits the tree and the node."""
    splitter, n_node_rows = work.settings.splitter, node.stop - node.start
    low, high = where(live, extent.low, 0), where(live, extent.high, 0)
    is_small = n_node_rows <= (BLOCK if splitter == EXACT else _COUNTED_ROWS)
    if splitter == RANDOM:
        second_start, shift = random_cuts(work, extent) + 1, splat(np.int32(31), LANES)
    elif is_small and lane_bits(high - low >= n_node_rows):
        _search_counted(work, node, rows, n_rows, n_lanes, live, extent)
        return
    else:
        shift = shift_for(high - low, 8 if splitter == EXACT else cell_bits(n_node_rows))
        second_start = low + (1 << shift)
    if splitter == EXACT and lane_bits(shift > 0):
        _search_sorted(work.sorting, work, node, rows, n_rows, shift > 0, extent)
        live &= shift == 0
        if lane_bits(live) == 0:
            return
    grid = _grid_up_to(high, live, second_start, shift, MAX_CELLS)
    _search_grid(work, node, rows, n_rows, n_lanes, live, extent.has_missing, grid)


@inline
def refine_cut(work: Work, node: Record, live: Vector, extent: Extent) -> None:
    """Search again, finely, around the node's cut in the live lane."""
    n_rows = node.stop - node.start
    width = 1 << shift_for(extent.high - extent.low, cell_bits(n_rows))
    if lane_bits(live & (width > 1)) == 0 or node.cut == MISSING - 1:
        return
    # The cells on either side of the cut become 128, between a first and a last for the other keys.
    second_start, shift = larger(node.cut - width, extent.low) + 1, shift_for(2 * width - 1, 7)
    grid = _grid_up_to(extent.high, live, second_start, shift, 130)
    n_lanes = 1 if live[0] else LANES
    _search_grid(work, node, work.rows, n_rows, n_lanes, live, extent.has_missing, grid)
