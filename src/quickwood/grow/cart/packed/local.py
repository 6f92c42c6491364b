"""The local table, and the split methods of the nodes that read it.

- `_try_all_cuts`, in a small node, tries each row's key as the cut, which is exact.
- `_try_grid`, in a middle node, cuts the node's own range of keys into cells.
- `_try_random_cuts` serves extra trees at both sizes.
"""

from typing import NamedTuple

import numpy as np

from quickwood.grow.cart.histogram import cell_bits, shift_for
from quickwood.grow.cart.levels import level_keys
from quickwood.grow.cart.packed.amounts import items_of
from quickwood.grow.cart.packed.cells import cell_size, lane_slot, scan_cells
from quickwood.grow.cart.packed.scores import (
    Splits,
    has_one_pair,
    ints,
    keep_better,
    lane_numbers,
    largest_lane,
    n_all_pairs,
    no_splits,
    pair_score,
    random_cuts,
    try_sums,
)
from quickwood.grow.cart.packed.scratch import PAIR_SUMS, WIDTH, Packed
from quickwood.grow.cart.workspace import MISSING, RANDOM, SQUARED_ERROR, Work
from quickwood.runtime.arrays import Floats, Ints, Record
from quickwood.runtime.jit import inline, subroutine
from quickwood.runtime.machine import prefetch
from quickwood.runtime.sorting import LOW_HALF
from quickwood.runtime.span import view
from quickwood.runtime.vectors import (
    Vector,
    convert,
    gather,
    lane_bits,
    larger,
    load,
    shuffle,
    smaller,
    splat,
    store,
    where,
)

SMALL_ROWS = 12
_AHEAD = 8  # Rows between the one that is prefetched and the one that is copied.


class Extent(NamedTuple):
    """Of each lane's keys. `low` is above `high` where all are missing."""

    low: Vector
    high: Vector
    has_missing: Vector


@inline
def _eight_ranks(ranks: Ints, column: int, width: int) -> Vector:
    if width == 1:
        return convert(load(ranks, column, WIDTH), np.int32)
    if width == 2:
        return convert(load(view(ranks, np.uint16), column, WIDTH), np.int32)
    return load(view(ranks, np.int32), column, WIDTH)


@subroutine
def make_local(work: Work, packed: Packed, node: Record, weights: Floats) -> None:
    """Copy the node's rows into the local table, and number its items by that."""
    table, items, state = work.table, items_of(work, packed, node), packed.state[0]
    keys, masks, biases, stride = packed.local_keys, packed.masks, packed.biases, len(packed.masks)
    for i in range(len(items)):
        coming = items[smaller(i + _AHEAD, len(items) - 1)] & LOW_HALF
        prefetch(table.by_row, coming * table.row_width)
        prefetch(table.by_row, (coming + 1) * table.row_width - 1)
        packed.local_rows[i] = row = items[i] & LOW_HALF
        items[i] += i - row
        own = table.by_row[row * table.row_width :]
        for column in range(0, stride, WIDTH):
            ranks = _eight_ranks(own, column, table.rank_width) & load(masks, column, WIDTH)
            store(keys, i * stride + column, ranks - load(biases, column, WIDTH) & MISSING)
    for number in range(len(packed.category_columns)):
        column = packed.category_columns[number]
        order = level_keys(work, column)
        for place in range(column, len(items) * stride, stride):
            keys[place] = order[smaller(keys[place], len(order) - 1)]
    if work.settings.criterion == SQUARED_ERROR:
        for i in range(len(items)):
            packed.local_targets[i] = work.settings.targets[packed.local_rows[i]]
    if not state.has_counts:
        for i in range(len(items)):
            packed.local_weights[i] = weights[packed.local_rows[i]]
    state.local_stop = node.stop


@inline
def _fetch(packed: Packed, items: Ints, columns: Ints, n_lanes: int, is_run: bool) -> Extent:
    """Fill `packed.keys` with the columns' keys. In a run the columns are neighbours."""
    table, keys, stride = packed.local_keys, packed.keys, len(packed.masks)
    # Adding 1 wraps MISSING round to the bottom, and so leaves it out of `above`.
    low, above, top, first = ints(MISSING), ints(0), ints(0), columns[0]
    for i in range(len(items)):
        row = table[(items[i] & LOW_HALF) * stride :]
        if is_run:
            key = load(row, first, WIDTH)
        elif n_lanes <= 4:
            key = shuffle(gather(row, columns, 0, 4), splat(np.int32(0), 4), 0, 1, 2, 3, 4, 5, 6, 7)
        else:
            key = gather(row, columns, 0, WIDTH)
        store(keys, i * WIDTH, key)
        low, above, top = smaller(low, key), larger(above, key + 1), larger(top, key)
    return Extent(low, above - 1, top == MISSING)


@inline
def _sum_up_to(packed: Packed, n_rows: int, cut: Vector) -> tuple[Vector, Vector]:
    """The weight and signal of the rows whose keys are up to the cut, where there is one pair."""
    keys, halves = packed.keys, view(packed.amounts, np.int32)
    units = signal = ints(0)
    for i in range(n_rows):
        is_left = load(keys, i * WIDTH, WIDTH) <= cut
        units += where(is_left, ints(halves[2 * i]), 0)
        signal += where(is_left, ints(halves[2 * i + 1]), 0)
    return units, signal


@inline
def _try_one_pair(packed: Packed, n_rows: int, cuts: Ints, extent: Extent) -> Splits:
    best, total, any_missing = no_splits(), packed.totals[0], lane_bits(extent.has_missing) != 0
    missing_units = missing_signal = ints(0)
    if any_missing:
        units, signal = _sum_up_to(packed, n_rows, ints(MISSING - 1))
        missing_units, missing_signal = total - units, (total >> 32) - signal
    for offset in range(0, len(cuts), WIDTH):
        cut = load(cuts, offset, WIDTH)
        units, signal = _sum_up_to(packed, n_rows, cut)
        best = keep_better(best, pair_score(units, signal, total), cut, units)
        if any_missing:
            units += missing_units
            score = pair_score(units, signal + missing_signal, total)
            best = keep_better(best, where(cut < MISSING, score, np.nan), cut, 0 - units)
    return best


@inline
def _sum_pairs(packed: Packed, n_rows: int, low: Vector, high: Vector, sums: Ints) -> Vector:
    """Sum the rows whose keys are from `low` to `high` by pair, and return their weight."""
    keys, halves, n_pairs = packed.keys, view(packed.amounts, np.int32), packed.state[0].n_pairs
    for pair in range(n_pairs):
        store(sums, pair * PAIR_SUMS, splat(np.int32(0), PAIR_SUMS))
    all_units = count = ints(0)
    for i in range(n_rows):
        key, own = load(keys, i * WIDTH, WIDTH), sums[2 * packed.pair_offset[i] :]
        is_in = (key >= low) & (key <= high)
        units = where(is_in, ints(halves[2 * i]), 0)
        store(own, 0, load(own, 0, WIDTH) + units)
        store(own, WIDTH, load(own, WIDTH, WIDTH) + where(is_in, ints(halves[2 * i + 1]), 0))
        all_units, count = all_units + units, count + convert(is_in, np.int32)
    store(sums, n_pairs * PAIR_SUMS, count)
    return all_units


@subroutine
def _try_pairs(work: Work, packed: Packed, n_rows: int, cuts: Ints, any_missing: bool) -> Splits:
    best, missing_units = no_splits(), ints(0)
    if any_missing:
        missing_units = _sum_pairs(packed, n_rows, ints(MISSING), ints(MISSING), packed.missing)
    for offset in range(0, len(cuts), WIDTH):
        cut = load(cuts, offset, WIDTH)
        units = _sum_pairs(packed, n_rows, ints(0), cut, packed.left)
        best = try_sums(work, packed, best, cut, cut < MISSING, units, missing_units)
    return best


@inline
def _add_rows(cells: Ints, offsets: Ints, amounts: Ints, pair_offset: Ints, n_lanes: int) -> None:
    """Add each amount to its row's cells. `pair_offset` is empty where there is one pair."""
    for i in range(len(amounts)):
        own, amount = offsets[i * WIDTH :], amounts[i]
        pair = cells[pair_offset[i] :] if len(pair_offset) > 0 else cells
        for lane in range(WIDTH):
            if lane < n_lanes:
                pair[own[lane] + lane_slot(lane)] += amount


@subroutine
def _try_grid(
    work: Work, packed: Packed, n_rows: int, n_lanes: int, low: Vector, high: Vector
) -> Splits:
    keys, size, n_pairs = packed.keys, cell_size(packed), packed.state[0].n_pairs
    span = where(lane_numbers() < n_lanes, high - smaller(low, high), 0)
    shift = shift_for(span, cell_bits(n_rows))
    for offset in range(0, n_rows * WIDTH, WIDTH):
        key = load(keys, offset, WIDTH)
        store(keys, offset, where(key == MISSING, 0, ((key - low >> shift) + 1) * size))
    pair_offset = packed.pair_offset[: n_rows if n_pairs > 1 else 0]
    _add_rows(packed.cells, keys, packed.amounts[:n_rows], pair_offset, n_lanes)
    if n_all_pairs(packed) > n_pairs:
        counts = packed.cells[n_pairs * WIDTH :]
        _add_rows(counts, keys, packed.ones[:n_rows], pair_offset[:0], n_lanes)
    best = scan_cells(work, packed, 1, largest_lane(span >> shift)[0] + 1, ints(0))
    return Splits(best.score, low + (best.cut << shift) - 1, best.left_units)


@inline
def search_local(
    work: Work, packed: Packed, node: Record, columns: Ints, n_lanes: int, is_run: bool
) -> tuple[Splits, Vector, Vector]:
    """Each lane's best split, whether it has missing values, and whether it varies."""
    items = items_of(work, packed, node)
    n_rows, extent = len(items), _fetch(packed, items, columns, n_lanes, is_run)
    varies = (extent.low < extent.high) | (extent.has_missing & (extent.low == extent.high))
    if lane_bits(varies) & (1 << n_lanes) - 1 == 0:
        return no_splits(), extent.has_missing, varies
    cuts = packed.keys[: n_rows * WIDTH]
    if work.settings.splitter == RANDOM:
        cuts = packed.keys[n_rows * WIDTH :][:WIDTH]
        store(cuts, 0, random_cuts(packed, smaller(extent.low, extent.high), extent.high))
    elif n_rows > SMALL_ROWS:
        best = _try_grid(work, packed, n_rows, n_lanes, extent.low, extent.high)
        return best, extent.has_missing, varies
    if has_one_pair(packed):
        best = _try_one_pair(packed, n_rows, cuts, extent)
    else:
        best = _try_pairs(work, packed, n_rows, cuts, lane_bits(extent.has_missing) != 0)
    return best, extent.has_missing, varies
