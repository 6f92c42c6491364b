"""The local table, and the split methods of the nodes that read it.

- `_try_all_cuts`, in a small node, tries each row's key as the cut, which is exact.
- `_try_grid`, in a middle node, cuts the node's own range of keys into cells.
- `_try_one_cut` tries an extra tree's random cut, at both sizes.

`_try_pairs` stands in for the first and the last where a node has several pairs of sums.
"""

from typing import NamedTuple, TypeAlias

import numpy as np

from quickwood.grow.cart.histogram import cell_bits, shift_for
from quickwood.grow.cart.levels import level_keys
from quickwood.grow.cart.packed.amounts import items_of
from quickwood.grow.cart.packed.cells import (
    cell_size,
    lane_slot,
    scan_cells,
)
from quickwood.grow.cart.packed.scores import (
    Splits,
    has_one_pair,
    ints,
    keep_better,
    n_all_pairs,
    no_splits,
    pair_score,
    random_cuts,
    try_sums,
)
from quickwood.grow.cart.packed.scratch import HALF, PAIR_SUMS, SPARE_CUTS, WIDTH, Packed
from quickwood.grow.cart.workspace import MISSING, RANDOM, SQUARED_ERROR, Work
from quickwood.runtime.arrays import Floats, Ints, Record
from quickwood.runtime.jit import inline, subroutine
from quickwood.runtime.machine import prefetch
from quickwood.runtime.sorting import LOW_HALF
from quickwood.runtime.span import view
from quickwood.runtime.vectors import (
    Vector,
    convert,
    lane_bits,
    lane_numbers,
    larger,
    largest_lane,
    load,
    shuffle,
    smaller,
    splat,
    store,
    vector,
    where,
)

_SMALL_ROWS = 16
_AHEAD = 24  # Rows between the one that is prefetched and the one that is copied.


Sums: TypeAlias = tuple[Vector, Vector]  # Of weights and of signals.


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
    table, items, state = work.table, items_of(packed, node), packed.state[0]
    keys, masks, biases, stride = packed.local_keys, packed.masks, packed.biases, len(packed.masks)
    by_row, row_width, n_rows = table.by_row, table.row_width, len(items)
    for i in range(-_AHEAD, n_rows):
        coming = (items[smaller(i + _AHEAD, n_rows - 1)] & LOW_HALF) * row_width
        prefetch(by_row, coming)
        prefetch(by_row, coming + (row_width >> 1))
        prefetch(by_row, coming + row_width - 1)
        if i < 0:
            continue
        packed.local_rows[i] = row = items[i] & LOW_HALF
        items[i] += i - row
        own = by_row[row * row_width :]
        for column in range(0, stride, WIDTH):
            ranks = _eight_ranks(own, column, table.rank_width) & load(masks, column, WIDTH)
            store(keys, i * stride + column, ranks - load(biases, column, WIDTH) & MISSING)
    for number in range(state.n_reordered):
        column = packed.reordered_columns[number]
        order, codes = level_keys(work, column), keys[column:]
        for i in range(n_rows):
            codes[i * stride] = order[smaller(codes[i * stride], len(order) - 1)]
    if work.settings.criterion == SQUARED_ERROR:
        for i in range(len(items)):
            packed.local_targets[i] = work.settings.targets[packed.local_rows[i]]
    if not state.has_counts:
        for i in range(len(items)):
            packed.local_weights[i] = weights[packed.local_rows[i]]
    state.local_stop = node.stop


@inline
def _keep_key(
    bounds: tuple[Vector, ...], keys: Ints, position: int, key: Vector
) -> tuple[Vector, Vector, Vector]:
    """Store a row's keys, and update the lowest, 1 past the highest that is not missing (which the
    1 wraps round to the bottom), and the highest of all."""
    store(keys, position * WIDTH, key)
    return smaller(bounds[0], key), larger(bounds[1], key + 1), larger(bounds[2], key)


@inline
def _fetch(packed: Packed, items: Ints, columns: Ints, n_lanes: int, is_run: bool) -> Extent:
    """Fill `packed.keys` with the columns' keys. In a run the columns are neighbours.

    Up to four columns are in both halves of the lanes.
    """
    table, keys, stride = packed.local_keys, packed.keys, len(packed.masks)
    bounds = ints(MISSING), ints(0), ints(0)
    a, b, c, d = table[columns[0] :], table[columns[1] :], table[columns[2] :], table[columns[3] :]
    if n_lanes <= HALF:
        for i in range(len(items)):
            row = (items[i] & LOW_HALF) * stride
            key = vector(np.int32(a[row]), b[row], c[row], d[row])
            bounds = _keep_key(bounds, keys, i, shuffle(key, key, 0, 1, 2, 3, 0, 1, 2, 3))
    elif is_run:
        for i in range(len(items)):
            bounds = _keep_key(bounds, keys, i, load(a, (items[i] & LOW_HALF) * stride, WIDTH))
    else:
        e = table[columns[4] :]
        f = table[columns[5] :]
        g = table[columns[6] :]
        h = table[columns[7] :]
        for i in range(len(items)):
            row = (items[i] & LOW_HALF) * stride
            key = vector(np.int32(a[row]), b[row], c[row], d[row], e[row], f[row], g[row], h[row])
            bounds = _keep_key(bounds, keys, i, key)
    return Extent(bounds[0], bounds[1] - 1, bounds[2] == MISSING)


@inline
def _with_row(sums: Sums, is_left: Vector, units: Vector, signal: Vector) -> Sums:
    return sums[0] + where(is_left, units, 0), sums[1] + where(is_left, signal, 0)


@inline
def _sum_up_to(packed: Packed, n_rows: int, cut: Vector) -> Sums:
    """The weight and signal of the rows whose keys are up to the cut, where there is one pair."""
    keys, halves, sums = packed.keys, view(packed.amounts, np.int32), (ints(0), ints(0))
    for i in range(n_rows):
        is_left = load(keys, i * WIDTH, WIDTH) <= cut
        sums = _with_row(sums, is_left, ints(halves[2 * i]), ints(halves[2 * i + 1]))
    return sums


@inline
def _missing_sums(packed: Packed, n_rows: int, any_missing: bool) -> Sums:
    if not any_missing:
        return ints(0), ints(0)
    units, signal = _sum_up_to(packed, n_rows, ints(MISSING - 1))
    return packed.totals[0] - units, (packed.totals[0] >> 32) - signal


@inline
def _try_cut(
    best: Splits, cut: Vector, left: Sums, missing: Sums, any_missing: bool, total: int
) -> Splits:
    """With missing values on the right, and then on the left."""
    best = keep_better(best, pair_score(left[0], left[1], total), cut, left[0])
    if any_missing:
        units = left[0] + missing[0]
        score = pair_score(units, left[1] + missing[1], total)
        best = keep_better(best, where(cut < MISSING, score, np.nan), cut, 0 - units)
    return best


@inline
def _cuts_at(keys: Ints, offset: int, step: int) -> Vector:
    """One row's keys; or, where a step passes two rows, the next one's in the upper half."""
    lower, upper = load(keys, offset, HALF), load(keys, offset + step - HALF, HALF)
    return shuffle(lower, upper, 0, 1, 2, 3, 4, 5, 6, 7)


@inline
def _better_half(best: Splits, step: int) -> Splits:
    """Where the halves have tried different cuts of the same columns, the lower gets the best."""
    score = where(step > WIDTH, _upper_half(best.score), best.score)
    return keep_better(best, score, _upper_half(best.cut), _upper_half(best.left_units))


@inline
def _upper_half(lanes: Vector) -> Vector:
    return shuffle(lanes, lanes, 4, 5, 6, 7, 4, 5, 6, 7)


@inline
def _try_all_cuts(packed: Packed, n_rows: int, step: int, any_missing: bool) -> Splits:
    """Try each row's key as the cut, three vectors at a time, where there is one pair."""
    keys, halves, total = packed.keys, view(packed.amounts, np.int32), packed.totals[0]
    best, missing = no_splits(), _missing_sums(packed, n_rows, any_missing)
    offset = 0
    while offset < n_rows * WIDTH:
        a, b = _cuts_at(keys, offset, step), _cuts_at(keys, offset + step, step)
        c, offset = _cuts_at(keys, offset + 2 * step, step), offset + 3 * step
        left_a = left_b = left_c = ints(0), ints(0)
        for i in range(n_rows):
            key = load(keys, i * WIDTH, WIDTH)
            units = ints(halves[2 * i])
            signal = ints(halves[2 * i + 1])
            left_a = _with_row(left_a, key <= a, units, signal)
            left_b = _with_row(left_b, key <= b, units, signal)
            left_c = _with_row(left_c, key <= c, units, signal)
        best = _try_cut(best, a, left_a, missing, any_missing, total)
        best = _try_cut(best, b, left_b, missing, any_missing, total)
        best = _try_cut(best, c, left_c, missing, any_missing, total)
    return best


@inline
def _try_one_cut(packed: Packed, n_rows: int, cut: Vector, any_missing: bool) -> Splits:
    left, missing = _sum_up_to(packed, n_rows, cut), _missing_sums(packed, n_rows, any_missing)
    return _try_cut(no_splits(), cut, left, missing, any_missing, packed.totals[0])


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
def _try_pairs(
    work: Work, packed: Packed, n_rows: int, cuts: Ints, n_cuts: int, step: int, any_missing: bool
) -> Splits:
    best, missing_units = no_splits(), ints(0)
    if any_missing:
        missing_units = _sum_pairs(packed, n_rows, ints(MISSING), ints(MISSING), packed.missing)
    offset = 0
    while offset < n_cuts * WIDTH:
        cut, offset = _cuts_at(cuts, offset, step), offset + step
        units = _sum_pairs(packed, n_rows, ints(0), cut, packed.left)
        best = try_sums(work, packed, best, cut, cut < MISSING, units, missing_units)
    return best


@inline
def _add_lanes(cells: Ints, offsets: Ints, amounts: Ints, pair_offset: Ints, n_lanes: int) -> None:
    for i in range(len(amounts)):
        own, amount = offsets[i * WIDTH :], amounts[i]
        pair = cells[pair_offset[i] :] if len(pair_offset) > 0 else cells
        a, b, c, d = own[0], own[1], own[2], own[3]
        pair[a + lane_slot(0)] += amount
        if n_lanes > 1:
            pair[b + lane_slot(1)] += amount
        if n_lanes > 2:
            pair[c + lane_slot(2)] += amount
        if n_lanes > 3:
            pair[d + lane_slot(3)] += amount


@subroutine
def _add_rows(cells: Ints, offsets: Ints, amounts: Ints, pair_offset: Ints, n_lanes: int) -> None:
    """Add each amount to its row's cells. `pair_offset` is empty where there is one pair."""
    for lane in range(0, n_lanes, 4):
        four, own = cells[lane_slot(lane) :], offsets[lane:]
        if n_lanes - lane >= 4:  # Constants give the usual cases loops of their own.
            _add_lanes(four, own, amounts, pair_offset, 4)
        elif n_lanes - lane == 3:
            _add_lanes(four, own, amounts, pair_offset, 3)
        else:
            _add_lanes(four, own, amounts, pair_offset, n_lanes - lane)


@subroutine
def _try_grid(
    work: Work, packed: Packed, n_rows: int, n_lanes: int, low: Vector, high: Vector
) -> Splits:
    keys, size, n_pairs = packed.keys, cell_size(packed), packed.state[0].n_pairs
    span = where(lane_numbers(WIDTH) < n_lanes, high - smaller(low, high), 0)
    shift = shift_for(span, cell_bits(n_rows))
    for offset in range(0, n_rows * WIDTH, WIDTH):
        key = load(keys, offset, WIDTH)
        store(keys, offset, where(key == MISSING, 0, ((key - low >> shift) + 1) * size))
    pair_offset = packed.pair_offset[: n_rows if n_pairs > 1 else 0]
    _add_rows(packed.cells, keys, packed.amounts[:n_rows], pair_offset, n_lanes)
    if n_all_pairs(packed) > n_pairs:
        counts = packed.cells[n_pairs * WIDTH :]
        _add_rows(counts, keys, packed.ones[:n_rows], pair_offset[:0], n_lanes)
    best = scan_cells(work, packed, 1, largest_lane(span >> shift) + 1, ints(0))
    return Splits(best.score, low + (best.cut << shift) - 1, best.left_units)


@inline
def search_local(
    work: Work, packed: Packed, node: Record, columns: Ints, n_lanes: int, is_run: bool
) -> tuple[Splits, Vector, Vector]:
    """Each lane's best split, whether it has missing values, and whether it varies."""
    items = items_of(packed, node)
    n_rows, extent = len(items), _fetch(packed, items, columns, n_lanes, is_run)
    varies = (extent.low < extent.high) | (extent.has_missing & (extent.low == extent.high))
    if lane_bits(varies) & (1 << n_lanes) - 1 == 0:
        return no_splits(), extent.has_missing, varies
    keys, any_missing = packed.keys, lane_bits(extent.has_missing) != 0
    if work.settings.splitter == RANDOM:
        cut = random_cuts(packed, smaller(extent.low, extent.high), extent.high)
        if has_one_pair(packed):
            best = _try_one_cut(packed, n_rows, cut, any_missing)
        else:
            store(keys, n_rows * WIDTH, cut)
            best = _try_pairs(work, packed, n_rows, keys[n_rows * WIDTH :], 1, WIDTH, any_missing)
    elif n_rows > _SMALL_ROWS:
        best = _try_grid(work, packed, n_rows, n_lanes, extent.low, extent.high)
    else:
        step = where(n_lanes <= HALF, 2 * WIDTH, WIDTH)
        for spare in range(SPARE_CUTS):  # They part nothing.
            store(keys, (n_rows + spare) * WIDTH, ints(MISSING))
        if has_one_pair(packed):
            best = _try_all_cuts(packed, n_rows, step, any_missing)
        else:
            best = _try_pairs(work, packed, n_rows, keys, n_rows, step, any_missing)
        best = _better_half(best, step)
    return best, extent.has_missing, varies
