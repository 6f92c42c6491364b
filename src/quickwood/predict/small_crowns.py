"""Scores trees that are all crown, have at most 256 leaves, and hold one number in each.

A row's leaf then fits in a byte, and the tree's values in a few registers. Rows are taken in
whatever order the vectors leave them, and put back once all the trees have been added.
"""

import numpy as np

from quickwood.data.cells import Cells
from quickwood.model.trees import Trees, runs
from quickwood.predict.crowns import (
    FIRST_PLANE,
    Crowns,
    fill_planes,
    make_crowns,
    on_cache_lines,
    scratch_for,
    start_block,
)
from quickwood.predict.leaf_values import LeafValues
from quickwood.predict.links import Totals, finish_rows
from quickwood.predict.row_masks import ROWS, WORDS
from quickwood.runtime.arrays import Floats, Int32s, Int64s, Ints
from quickwood.runtime.builds import chosen_build
from quickwood.runtime.jit import inline, kernel
from quickwood.runtime.span import on_stack, view
from quickwood.runtime.vectors import (
    Vector,
    convert,
    interleave,
    load,
    permute,
    reinterpret,
    smaller,
    store,
    vector,
    where,
)

MAX_LEAVES = 256
_LANES = 32  # Rows that are looked up together, and values in one register.
_PIECE = 8 * _LANES  # Rows whose bits are turned into bytes together.
_PAGE = 2 * _LANES  # Values that are in registers at once.
_LEAF_WORDS = ROWS // 8


@inline
def _swap_bits(low: Vector, high: Vector, distance: int, mask: int) -> tuple[Vector, Vector]:
    changes = (low >> distance ^ high) & mask
    return low ^ changes << distance, high ^ changes


@inline
def _number_leaves(planes: Ints, n_rows: int, leaves: Ints) -> None:
    """From eight planes of Gray code. In a piece, row `8 * i + j` goes to byte `32 * j + i`."""
    for piece in range(0, (n_rows + 63) >> 6, 4):
        own, out = planes[piece:], leaves[8 * piece :]
        # Each bit of a number is the XOR of the Gray code's bits from there up.
        h = load(own, 7 * WORDS, 4)
        g = load(own, 6 * WORDS, 4) ^ h
        f = load(own, 5 * WORDS, 4) ^ g
        e = load(own, 4 * WORDS, 4) ^ f
        d = load(own, 3 * WORDS, 4) ^ e
        c = load(own, 2 * WORDS, 4) ^ d
        b = load(own, WORDS, 4) ^ c
        a = load(own, 0, 4) ^ b
        # Three rounds of swaps transpose each square of eight bits by eight planes.
        fours, twos, ones = 0x0F0F0F0F0F0F0F0F, 0x3333333333333333, 0x5555555555555555
        (a, e), (b, f) = _swap_bits(a, e, 4, fours), _swap_bits(b, f, 4, fours)
        (c, g), (d, h) = _swap_bits(c, g, 4, fours), _swap_bits(d, h, 4, fours)
        (a, c), (b, d) = _swap_bits(a, c, 2, twos), _swap_bits(b, d, 2, twos)
        (e, g), (f, h) = _swap_bits(e, g, 2, twos), _swap_bits(f, h, 2, twos)
        _store_swapped(out, 0, a, b, ones)
        _store_swapped(out, 8, c, d, ones)
        _store_swapped(out, 16, e, f, ones)
        _store_swapped(out, 24, g, h, ones)


@inline
def _store_swapped(out: Ints, place: int, low: Vector, high: Vector, mask: int) -> None:
    low, high = _swap_bits(low, high, 1, mask)
    store(out, place, low)
    store(out, place + 4, high)


@inline
def _add(sums: Floats, place: int, values: Vector) -> None:
    store(sums, place, load(sums, place, 8) + reinterpret(values, np.float64))


@inline
def _add_from_memory(values: Floats, leaves: Ints, sums: Floats) -> None:
    """Loads are the limit here, so four rows' leaves are read as one word."""
    words = view(leaves, np.uint32)
    for first in range(0, len(words), 4):
        for i in range(4):
            word, place = convert(words[first + i], np.int64), 4 * (first + i)
            a, b, c, d = word & 255, word >> 8 & 255, word >> 16 & 255, word >> 24
            four = vector(values[a], values[b], values[c], values[d])
            store(sums, place, load(sums, place, 4) + four)


@inline
def _pick(low: Vector, high: Vector, leaves: Vector, is_here: Vector) -> Vector:
    lanes = leaves & _LANES - 1
    found = where(leaves & _LANES == 0, permute(low, lanes), permute(high, lanes))
    return where(is_here, found, 0)


@inline
def _add_from_registers(page: Ints, number: int, leaves: Ints, sums: Floats) -> None:
    """Add a page of values, held as four runs of their 16-bit quarters. Other rows get 0."""
    a0, a1 = load(page, 0, _LANES), load(page, _LANES, _LANES)
    b0, b1 = load(page, 2 * _LANES, _LANES), load(page, 3 * _LANES, _LANES)
    c0, c1 = load(page, 4 * _LANES, _LANES), load(page, 5 * _LANES, _LANES)
    d0, d1 = load(page, 6 * _LANES, _LANES), load(page, 7 * _LANES, _LANES)
    for first in range(0, len(leaves), _LANES):
        own = convert(load(leaves, first, _LANES), np.uint16)
        is_here = own & -_PAGE == number * _PAGE
        a, b = _pick(a0, a1, own, is_here), _pick(b0, b1, own, is_here)
        c, d = _pick(c0, c1, own, is_here), _pick(d0, d1, own, is_here)
        low = reinterpret(interleave(a, b, 0), np.uint32)
        high = reinterpret(interleave(c, d, 0), np.uint32)
        _add(sums, first, interleave(low, high, 0))
        _add(sums, first + 8, interleave(low, high, 1))
        low = reinterpret(interleave(a, b, 1), np.uint32)
        high = reinterpret(interleave(c, d, 1), np.uint32)
        _add(sums, first + 16, interleave(low, high, 0))
        _add(sums, first + 24, interleave(low, high, 1))


@inline
def _place_of(row: int, in_registers: bool) -> int:
    """Where a row's sum is, after `_number_leaves` and the adding."""
    lane = row >> 3 & _LANES - 1
    if in_registers:
        lane = (lane & 6) * 4 + (lane >> 3) * 2 + (lane & 1)
    return (row & -_PIECE) + (row & 7) * _LANES + lane


@kernel
def _score_rows(
    crowns: Crowns, values: Floats, value_start: Int64s, in_registers: bool, output: Int32s,
    totals: Totals, cells: Cells, start: int, stop: int, masks: Int64s, mask_of: Int32s,
    scratch: Floats, n_classes: int, out: Floats,
) -> None:  # fmt: skip
    """Fill `out` for the rows from `start` to `stop`. A block's sums are (outputs, places)."""
    masks, stride, out_width = on_cache_lines(masks), totals.stride, len(out) // (stop - start)
    words, scratch = on_stack(_LEAF_WORDS, np.int64), view(on_cache_lines(scratch), np.float64)
    sums, by_row = scratch[: stride * ROWS], scratch[stride * ROWS :]
    for first in range(start, stop, ROWS):
        n_rows = smaller(ROWS, stop - first)
        leaves = view(words, np.uint8)[: n_rows + _PIECE - 1 & -_PIECE]
        start_block(crowns, cells, first, n_rows, masks, mask_of)
        for cell in range(len(sums)):
            sums[cell] = 0.0
        for tree in range(len(output)):
            fill_planes(crowns, tree, 8, masks, mask_of)
            _number_leaves(masks[FIRST_PLANE:], n_rows, words)
            own = values[value_start[tree] : value_start[tree + 1]]
            own_sums = sums[output[tree] * ROWS :]
            if in_registers:
                for page in range(len(own) // _PAGE):
                    _add_from_registers(
                        view(own[page * _PAGE :], np.uint16), page, leaves, own_sums
                    )
            else:
                _add_from_memory(own, leaves, own_sums)
        for column in range(stride):
            for row in range(n_rows):
                by_row[row * stride + column] = sums[column * ROWS + _place_of(row, in_registers)]
        finish_rows(
            totals, by_row[: n_rows * stride], n_classes, out[(first - start) * out_width :]
        )


class SmallCrownScorer:
    """Scores a dense table. `in_registers` is quicker with AVX-512, and far slower without."""

    def __init__(
        self, trees: Trees, leaves: LeafValues, totals: Totals, in_registers: bool | None = None
    ) -> None:
        if in_registers is None:
            in_registers = chosen_build().name == "avx512"
        crowns = make_crowns(trees, np.ones(len(trees.column), bool), True)
        sizes = np.diff(trees.split_start) + 1
        unit = _PAGE if in_registers else 1
        start = np.append(0, np.cumsum(-(-sizes // unit) * unit))
        numbers = runs(np.zeros_like(sizes), sizes)
        exits = np.repeat(crowns.exit_start[:-1], sizes) + (numbers ^ numbers >> 1)
        values = np.zeros(start[-1])
        values[runs(start[:-1], sizes)] = (
            np.repeat(trees.weight, sizes) * leaves.values[~crowns.exit_places[exits], 0]
        )
        if in_registers:
            quarters = values.view(np.uint16).reshape(-1, _PAGE, 4).transpose(0, 2, 1)
            values = quarters.ravel().view(np.float64)
        self._model = (crowns, values, start, in_registers, leaves.output, totals)
        self._n_sums = 2 * totals.stride * ROWS + 8

    def row_words(self, is_dense: bool) -> int:
        """Its scratch does not grow with the rows."""
        return 1

    def score(self, cells: Cells, start: int, n_classes: int, out: Floats) -> None:
        """Fill `out`, as `finish_rows` does, for the rows from `start` on."""
        scratch = (*scratch_for(self._model[0]), np.empty(self._n_sums))
        _score_rows(*self._model, cells, start, start + len(out), *scratch, n_classes, out)
