"""Answers a model's tests for a block of rows, as masks with one bit for each row.

A test is "the number is above this threshold" or "the category is this code". A block has few
distinct values in a column, so most tests share a mask, and `mask_of` says which each one has.
"""

from typing import NamedTuple

import numpy as np

from quickwood.data.cells import Cells, read_column
from quickwood.data.edges import MAX_EDGES, TILE, EdgeIndex, find_bins, index_edges
from quickwood.runtime.arrays import Floats, Int32s, Int64s, Ints
from quickwood.runtime.jit import inline, subroutine
from quickwood.runtime.machine import bit_length
from quickwood.runtime.span import on_stack, view
from quickwood.runtime.vectors import lane_bits, load, smaller, splat, store, where

ROWS = 1024
WORDS = ROWS // 64  # Of a mask, which is named by the word that it starts at.
NO_ROWS = 0  # The mask with no bit set.
_FEW_THRESHOLDS = 16  # Up to here, comparing with each is quicker than a search.


class Tests(NamedTuple):
    """Tests are numbered with the thresholds first, by column, and then the codes."""

    number_column: Int64s
    threshold_start: Int64s
    # Ascending in each column, and padded with infinity to whole spans, by at least one.
    thresholds: Floats
    span: Int64s  # For each column: a power of two.
    guides: EdgeIndex  # The last threshold of each span.
    category_column: Int64s
    code_start: Int64s
    code_test: Int32s  # The test for each of a column's codes, or -1.
    n_tests: int


def _number_tests(columns: Ints, thresholds: Floats) -> tuple[Tests, Ints]:
    """The tests of these thresholds alone, and the test of each split."""
    values, value_number = np.unique(thresholds, return_inverse=True)
    keys, key_number = np.unique(columns.astype(np.int64) << 32 | value_number, return_inverse=True)
    used, first, owner, counts = np.unique(
        keys >> 32, return_index=True, return_inverse=True, return_counts=True
    )
    position, edges = np.arange(len(keys)) - first[owner], values[keys & 0xFFFFFFFF]
    span = 1 << np.frexp(counts // MAX_EDGES)[1].astype(np.int64)
    start = np.append(0, np.cumsum((counts // span + 1) * span))
    padded, test = np.full(start[-1], np.inf), start[owner] + position
    padded[test] = edges
    is_last = (position + 1) % span[owner] == 0
    guides = index_edges(
        edges[is_last], owner[is_last], (position // span[owner])[is_last], len(used)
    )
    none = np.zeros(0, np.int64)
    return Tests(used, start, padded, span, guides, none, none, none, len(padded)), test[key_number]


def list_tests(
    number_columns: Ints, thresholds: Floats, code_columns: Ints, codes: Ints
) -> tuple[Tests, Ints, Ints]:
    """The distinct tests; then the test of each of the thresholds, and of each of the codes."""
    numbers, threshold_tests = _number_tests(number_columns, thresholds)
    n_before, used = numbers.n_tests, np.unique(code_columns).astype(np.int64)
    owner, n_codes = np.searchsorted(used, code_columns), np.zeros(len(used) + 1, np.int32)
    np.maximum.at(n_codes, owner + 1, codes + 1)
    code_start = np.cumsum(n_codes, dtype=np.int64)
    places, is_used = code_start[owner] + codes, np.zeros(code_start[-1], bool)
    is_used[places] = True
    code_test = np.where(is_used, n_before - 1 + np.cumsum(is_used), -1).astype(np.int32)
    tests = numbers._replace(
        category_column=used,
        code_start=code_start,
        code_test=code_test,
        n_tests=n_before + int(is_used.sum()),
    )
    return tests, threshold_tests, code_test[places]


def most_masks(tests: Tests) -> int:
    """How many masks `answer_tests` may make, beside those of missing values."""
    n_codes = min(tests.n_tests - len(tests.thresholds), ROWS * len(tests.category_column))
    return int(np.minimum(np.diff(tests.threshold_start), ROWS).sum()) + n_codes + len(tests.span)


@inline
def _set_bit(masks: Ints, mask: int, row: int) -> None:
    view(masks[mask:], np.uint8)[row >> 3] |= 1 << (row & 7)


@inline
def _compare_each(thresholds: Floats, values: Floats, masks: Ints, free: int, mask_of: Ints) -> int:
    """Give each threshold a mask of its own, from `free` on. Returns the next free mask."""
    for test in range(len(thresholds)):
        threshold, pieces = thresholds[test], view(masks[free:], np.uint16)
        for piece in range(ROWS // 16):
            pieces[piece] = lane_bits(load(values, 16 * piece, 16) > threshold)
        mask_of[test], free = free, free + WORDS
    return free


@inline
def _count_below(tests: Tests, number: int, values: Floats, n_rows: int, bins: Ints) -> None:
    """Set each row's bin to how many of the column's thresholds lie below it; 0 if missing."""
    thresholds, span = tests.thresholds[tests.threshold_start[number] :], tests.span[number]
    for first in range(0, n_rows, TILE):
        count = smaller(TILE, n_rows - first)
        find_bins(tests.guides, number, values[first:], count, 0, bins[first:])
    shift = bit_length(span) - 1
    for row in range(n_rows):
        bins[row] <<= shift
    while span > 1:
        span >>= 1
        middles = thresholds[span - 1 :]
        for row in range(n_rows):
            bins[row] += where(middles[bins[row]] < values[row], span, 0)


@inline
def _bisect_masks(bins: Ints, masks: Ints, free: int, mask_of: Ints) -> int:
    """Give each threshold a mask of its own, from the bins' bits. Returns the next free mask.

    Mask `k` has the rows in bin `k` or above. Midway between two masks that are made, it is the
    rows of the upper one, and those of the lower one whose bin has the bit that halves the range.
    """
    n_bins, plane = len(mask_of), on_stack(WORDS, np.int64)
    store(masks, free, splat(-1, WORDS))
    store(masks, free + n_bins * WORDS, splat(0, WORDS))
    for level in range(bit_length(n_bins - 1) - 1, -1, -1):
        step, pieces = 1 << level, view(plane, np.uint32)
        for piece in range(ROWS // 32):
            pieces[piece] = lane_bits(load(bins, 32 * piece, 32) << 15 - level < 0)
        has_bit = load(plane, 0, WORDS)
        for k in range(step, n_bins, 2 * step):
            reached = load(masks, free + (k - step) * WORDS, WORDS)
            past = load(masks, free + smaller(k + step, n_bins) * WORDS, WORDS)
            store(masks, free + k * WORDS, past | reached & has_bit)
    for test in range(n_bins):
        mask_of[test] = free + (test + 1) * WORDS
    return free + (n_bins + 1) * WORDS


@inline
def _share_masks(bins: Ints, masks: Ints, free: int, mask_of: Ints) -> int:
    """Make a mask for each bin that has rows, of them and all above. Returns the next free mask."""
    for test in range(len(mask_of)):
        mask_of[test] = 0
    for row in range(len(bins)):
        mask_of[bins[row]] = WORDS
    # The rows above threshold `t` are those of the first bin after `t` that has any.
    last = free
    for test in range(len(mask_of)):
        last += mask_of[test]
        mask_of[test] = last
    for mask in range(free, last + WORDS, WORDS):
        store(masks, mask, splat(0, WORDS))
    for row in range(len(bins)):
        _set_bit(masks, mask_of[bins[row]] - WORDS, row)
    above = splat(0, WORDS)
    for mask in range(last - WORDS, free - 1, -WORDS):
        above |= load(masks, mask, WORDS)
        store(masks, mask, above)
    return last + WORDS


@inline
def _mark_codes(code_test: Ints, values: Floats, masks: Ints, free: int, mask_of: Ints) -> int:
    """Give a mask to each tested code that some row has. Returns the next free mask."""
    for row in range(len(values)):
        test = code_test[int(values[row])] if 0 <= values[row] < len(code_test) else -1
        if test < 0:
            continue
        if mask_of[test] == NO_ROWS:
            store(masks, free, splat(0, WORDS))
            mask_of[test], free = free, free + WORDS
        _set_bit(masks, mask_of[test], row)
    return free


@subroutine
def answer_tests(
    tests: Tests, cells: Cells, start: int, n_rows: int, masks: Ints, free: int, mask_of: Ints
) -> None:
    """Fill `mask_of` for up to `ROWS` rows of a dense table. Bits past the last row mean nothing.

    From `free` on, `masks` gets the missing rows of each number column, and then the tests' masks.
    """
    values, bins = on_stack(ROWS, np.float64), on_stack(ROWS, np.int32)
    short_bins = on_stack(ROWS, np.int16)
    missing, free = view(masks[free:], np.uint16), free + len(tests.number_column) * WORDS
    for row in range(n_rows, ROWS):
        values[row] = 0.0
    for number in range(len(tests.number_column)):
        read_column(cells, tests.number_column[number], start, values[:n_rows])
        for piece in range(ROWS // 16):
            lanes = load(values, 16 * piece, 16)
            missing[number * (ROWS // 16) + piece] = ~lane_bits(lanes == lanes)
        first, stop = tests.threshold_start[number], tests.threshold_start[number + 1]
        if stop - first <= _FEW_THRESHOLDS + 1:
            thresholds = tests.thresholds[first : stop - 1]
            free = _compare_each(thresholds, values, masks, free, mask_of[first:])
            continue
        _count_below(tests, number, values, n_rows, bins)
        if stop - first <= n_rows:
            for row in range(ROWS):
                short_bins[row] = where(row < n_rows, bins[row], 0)
            free = _bisect_masks(short_bins, masks, free, mask_of[first:stop])
        else:
            free = _share_masks(bins[:n_rows], masks, free, mask_of[first:stop])
    for test in range(len(tests.thresholds), tests.n_tests):
        mask_of[test] = NO_ROWS
    for number in range(len(tests.category_column)):
        read_column(cells, tests.category_column[number], start, values[:n_rows])
        code_test = tests.code_test[tests.code_start[number] : tests.code_start[number + 1]]
        free = _mark_codes(code_test, values[:n_rows], masks, free, mask_of)
