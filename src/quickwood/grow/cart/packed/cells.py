"""Histograms of amounts: where a lane's sums lie in a cell, and the scan for the best cut."""

import numpy as np

from quickwood.grow.cart.packed.scores import (
    Splits,
    has_one_pair,
    ints,
    keep_better,
    n_all_pairs,
    no_splits,
    pair_score,
    try_sums,
)
from quickwood.grow.cart.packed.scratch import PAIR_SUMS, WIDTH, Packed
from quickwood.grow.cart.workspace import Work
from quickwood.runtime.arrays import Ints
from quickwood.runtime.jit import inline, subroutine
from quickwood.runtime.span import view
from quickwood.runtime.vectors import Vector, lane_bits, load, shuffle, splat, store, where


@inline
def lane_slot(lane: int) -> int:
    """Where a lane's amount lies. Two bits swap, so that one instruction parts the halves."""
    return lane & 1 | (lane & 2) << 1 | (lane & 4) >> 1


@inline
def cell_size(packed: Packed) -> int:
    return n_all_pairs(packed) * WIDTH


@inline
def read_pair(halves: Ints, offset: int) -> tuple[Vector, Vector]:
    """The weights and the signals of all lanes, from the cells as int32."""
    low, high = load(halves, offset, WIDTH), load(halves, offset + WIDTH, WIDTH)
    units = shuffle(low, high, 0, 2, 8, 10, 4, 6, 12, 14)
    return units, shuffle(low, high, 1, 3, 9, 11, 5, 7, 13, 15)


@inline
def _take_pair(halves: Ints, offset: int) -> tuple[Vector, Vector]:
    units, signal = read_pair(halves, offset)
    store(halves, offset, splat(np.int32(0), PAIR_SUMS))
    return units, signal


@inline
def _scan_one_pair(packed: Packed, first: int, last: int, only: Vector) -> Splits:
    halves, total, best = view(packed.cells, np.int32), packed.totals[0], no_splits()
    missing_units, missing_signal = _take_pair(halves, 0)
    any_missing, is_random = lane_bits(missing_units > 0) != 0, lane_bits(only > 0) != 0
    units, signal, cut = ints(0), ints(0), ints(first - 1)
    for cell in range(first, last + 1):
        added_units, added_signal = _take_pair(halves, cell * PAIR_SUMS)
        units, signal, cut = units + added_units, signal + added_signal, cut + 1
        if is_random and lane_bits(cut == only) == 0:
            continue
        score = pair_score(units, signal, total)
        best = keep_better(
            best, where(cut == only, score, np.nan) if is_random else score, cut, units
        )
        if any_missing:
            score = pair_score(units + missing_units, signal + missing_signal, total)
            is_tried = (units > 0) & (cut == only) if is_random else units > 0
            best = keep_better(best, where(is_tried, score, np.nan), cut, 0 - units - missing_units)
    return best


@inline
def _scan_pairs(work: Work, packed: Packed, first: int, last: int, only: Vector) -> Splits:
    halves, left, missing = view(packed.cells, np.int32), packed.left, packed.missing
    size, weighed = 2 * cell_size(packed), packed.state[0].n_pairs * PAIR_SUMS
    best, left_units, missing_units = no_splits(), ints(0), ints(0)
    for offset in range(0, size, PAIR_SUMS):
        units, signal = _take_pair(halves, offset)
        store(missing, offset, units)
        store(missing, offset + WIDTH, signal)
        store(left, offset, splat(np.int32(0), PAIR_SUMS))
        missing_units += units if offset < weighed else ints(0)
    for cell in range(first, last + 1):
        for offset in range(0, size, PAIR_SUMS):
            units, signal = _take_pair(halves, cell * size + offset)
            store(left, offset, load(left, offset, WIDTH) + units)
            store(left, offset + WIDTH, load(left, offset + WIDTH, WIDTH) + signal)
            left_units += units if offset < weighed else ints(0)
        is_tried = (only == 0) | (only == cell)
        if lane_bits(is_tried):
            best = try_sums(work, packed, best, ints(cell), is_tried, left_units, missing_units)
    return best


@subroutine
def scan_cells(work: Work, packed: Packed, first: int, last: int, only: Vector) -> Splits:
    """Try a cut after each cell from `first` to `last`, and empty them. A split's `cut` is its last
    cell on the left. Unless `only` is all 0, it holds the one cell to try in each lane."""
    if has_one_pair(packed):
        return _scan_one_pair(packed, first, last, only)
    return _scan_pairs(work, packed, first, last, only)
