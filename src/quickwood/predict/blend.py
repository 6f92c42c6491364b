"""Evaluates small trees for a block of rows at once, without walking.

Each column is binned against the model's own thresholds into planes of one byte a row. Then every
split, children first, picks each row's leaf number from its two children with one vector compare
and one blend.
"""

from typing import NamedTuple

import numpy as np

from quickwood.data.cells import Cells, read_column
from quickwood.data.edges import EdgeIndex, find_bins, index_edges
from quickwood.model.trees import CATEGORICAL, MISSING_LEFT, Trees
from quickwood.runtime.arrays import Array, Floats, Ints, aligned_zeros
from quickwood.runtime.jit import inline, kernel
from quickwood.runtime.span import on_stack, view
from quickwood.runtime.vectors import load, smaller, splat, store, vector, where

MAX_LEAVES = 256
ROWS = 256
LANES = 64
_EDGES = 254  # To a pair of planes; a column with more thresholds takes several pairs.
_STEP = 8
# Plane 0 is all zeros, the number of a leaf within itself. The next is a category test's answer,
# and then comes the stack of results.
_ANSWER = ROWS
_FIRST_RESULT = 2 * ROWS
_FIRST_BINS = _FIRST_RESULT + MAX_LEAVES // 2 * ROWS


class Program(NamedTuple):
    """A step is: plane, limit, left result, right result, leaves on the left, its own result, and
    its range of `tests`. Planes and results are given as offsets into the scratch bytes."""

    steps: Ints
    split_start: Ints
    leaf_values: Floats
    output: Ints
    pair_column: Ints  # The first plane of a pair has missing values last, the second first.
    edges: EdgeIndex
    # Each category in use has a bit in some plane, which is set for the rows that hold it.
    category_column: Ints
    code_start: Ints
    code_bit: Ints  # `plane offset << 3 | bit`, or -1.
    tests: Ints  # `plane offset << 8 | mask`.
    n_bytes: int


@kernel
def _link_steps(trees: Trees, steps: Ints) -> None:
    """In reverse preorder a split finds its left child's result on top of its right child's."""
    n_leaves = on_stack(MAX_LEAVES, np.int64)
    for tree in range(len(trees.weight)):
        top = _FIRST_RESULT
        first = trees.split_start[tree]
        for split in range(trees.split_start[tree + 1] - 1, first - 1, -1):
            step = steps[_STEP * split :]
            n_leaves[split - first] = 0
            for side in range(2):
                child = trees.children[2 * split + side]
                top -= ROWS if child >= 0 else 0
                step[2 + side] = top if child >= 0 else 0
                n_leaves[split - first] += n_leaves[child] if child >= 0 else 1
                if side == 0:
                    step[4] = n_leaves[split - first]
            step[5] = top
            top += ROWS


def _positions_in_runs(owner: Ints) -> Ints:
    return np.arange(len(owner)) - np.searchsorted(owner, owner)


def _bin_numbers(trees: Trees, splits: Ints, steps: Ints) -> tuple[Ints, EdgeIndex]:
    values, value_number = np.unique(trees.threshold[splits], return_inverse=True)
    keys = trees.column[splits].astype(np.int64) << 32 | value_number
    keys, edge = np.unique(keys, return_inverse=True)
    position = _positions_in_runs(keys >> 32) % _EDGES
    pair = np.cumsum(position == 0) - 1
    missing_left = trees.flags[splits] & MISSING_LEFT
    steps[splits, 0] = _FIRST_BINS + (2 * pair[edge] + missing_left) * ROWS
    steps[splits, 1] = position[edge] + missing_left - 128
    pair_column = keys[position == 0] >> 32
    return pair_column, index_edges(values[keys & 0xFFFFFFFF], pair, position, len(pair_column))


def _test_categories(
    trees: Trees, splits: Ints, steps: Ints, first_plane: int
) -> tuple[Ints, Ints, Ints, Ints, int]:
    sets = trees.threshold[splits].astype(np.int64)
    owner = np.repeat(np.arange(len(sets)), trees.set_start[sets + 1] - trees.set_start[sets])
    codes = trees.set_codes[trees.set_start[sets][owner] + _positions_in_runs(owner)]
    columns, slot = np.unique(trees.column[splits][owner], return_inverse=True)
    n_codes = np.zeros(len(columns) + 1, np.int64)
    np.maximum.at(n_codes, slot + 1, codes + 1)
    code_start = np.cumsum(n_codes)
    used, bit = np.unique(code_start[slot] + codes, return_inverse=True)
    code_bit = np.full(code_start[-1], -1, np.int64)
    number = np.arange(len(used))
    code_bit[used] = (first_plane + (number >> 3) * ROWS) << 3 | number & 7
    groups, group = np.unique(owner << 32 | bit >> 3, return_inverse=True)
    masks = np.bincount(group, 1 << (bit & 7), len(groups)).astype(np.int64)
    tests = (first_plane + (groups & 0xFFFFFFFF) * ROWS) << 8 | masks
    bounds = np.searchsorted(groups >> 32, np.arange(len(sets) + 1))
    # The low bit of the range's start is the answer for rows in the set: 1 is right.
    steps[splits, 0], steps[splits, 7] = _ANSWER, bounds[1:]
    steps[splits, 6] = bounds[:-1] << 1 | trees.flags[splits] & MISSING_LEFT
    n_bytes = first_plane + (len(used) + 7) // 8 * ROWS
    return columns.astype(np.int64), code_start, code_bit, tests, n_bytes


def compile_program(trees: Trees) -> Program:
    """For trees of one number a leaf and at most `MAX_LEAVES` leaves."""
    steps = np.zeros((len(trees.column), _STEP), np.int32)
    _link_steps(trees, steps)
    is_category = trees.flags & CATEGORICAL != 0
    pair_column, edges = _bin_numbers(trees, np.flatnonzero(~is_category), steps)
    first_plane = _FIRST_BINS + 2 * len(pair_column) * ROWS
    categories = _test_categories(trees, np.flatnonzero(is_category), steps, first_plane)
    weights = np.repeat(trees.weight, np.diff(trees.split_start) + 1)
    values = weights * trees.values[trees.leaf_value, 0]
    return Program(steps, trees.split_start, values, trees.output, pair_column, edges, *categories)


@inline
def _fill_planes(program: Program, cells: Cells, start: int, n_rows: int, planes: Array) -> None:
    values = on_stack(ROWS, np.float64)[:n_rows]
    for pair in range(len(program.pair_column)):
        read_column(cells, program.pair_column[pair], start, values)
        bins = planes[_FIRST_BINS + 2 * pair * ROWS :]
        find_bins(program.edges, pair, values, 255, bins)
        for lane in range(0, n_rows, LANES):
            # Shifted by 128, since vector units compare signed bytes.
            signed = load(bins, lane, LANES) ^ 128
            store(bins, lane, signed)
            store(bins, ROWS + lane, signed + 1)
    for cell in range(_FIRST_BINS + 2 * len(program.pair_column) * ROWS, program.n_bytes):
        planes[cell] = 0
    for slot in range(len(program.category_column)):
        read_column(cells, program.category_column[slot], start, values)
        code_bit = program.code_bit[program.code_start[slot] : program.code_start[slot + 1]]
        for row in range(n_rows):
            bit = code_bit[int(values[row])] if 0 <= values[row] < len(code_bit) else -1
            if bit >= 0:
                planes[(bit >> 3) + row] |= 1 << (bit & 7)


@inline
def _answer_category(tests: Ints, in_set: int, planes: Array) -> None:
    found = splat(np.int8(0), ROWS)
    for i in range(len(tests)):
        found |= load(planes, tests[i] >> 8, ROWS) & tests[i]
    store(planes, _ANSWER, where(found == 0, splat(np.int8(1 - in_set), ROWS), in_set))


@inline
def _run_steps(program: Program, first: int, stop: int, n_rows: int, planes: Array) -> None:
    for split in range(stop - 1, first - 1, -1):
        step = program.steps[_STEP * split :]
        plane, limit, left, right = step[0], step[1], step[2], step[3]
        n_left, result = step[4], step[5]
        if plane == _ANSWER:
            _answer_category(program.tests[step[6] >> 1 : step[7]], step[6] & 1, planes)
        for lane in range(0, n_rows, LANES):
            goes_right = load(planes, plane + lane, LANES) > limit
            on_left = load(planes, left + lane, LANES)
            on_right = load(planes, right + lane, LANES) + n_left
            store(planes, result + lane, where(goes_right, on_right, on_left))


@inline
def _add_leaves(leaves: Array, values: Floats, sums: Floats, n_rows: int) -> None:
    # Rows past the end hold some leaf of this tree too, so whole vectors are safe.
    for row in range(0, n_rows, 4):
        a, b, c, d = leaves[row], leaves[row + 1], leaves[row + 2], leaves[row + 3]
        store(sums, row, load(sums, row, 4) + vector(values[a], values[b], values[c], values[d]))


@kernel
def _blend_rows(
    program: Program, cells: Cells, start: int, stop: int, planes: Array, sums: Floats, out: Floats
) -> None:
    n_outputs = len(sums) // ROWS
    for block in range(start, stop, ROWS):
        n_rows = smaller(ROWS, stop - block)
        _fill_planes(program, cells, block, n_rows, planes)
        for cell in range(len(sums)):
            sums[cell] = 0.0
        for tree in range(len(program.output)):
            first, last = program.split_start[tree], program.split_start[tree + 1]
            if n_rows == ROWS:  # A constant count unrolls.
                _run_steps(program, first, last, ROWS, view(planes, np.int8))
            else:
                _run_steps(program, first, last, n_rows, view(planes, np.int8))
            leaves = planes[_FIRST_RESULT if last > first else 0 :]
            values = program.leaf_values[first + tree :]
            _add_leaves(leaves, values, sums[program.output[tree] * ROWS :], n_rows)
        for output in range(n_outputs):
            for row in range(n_rows):
                out[(block + row) * n_outputs + output] = sums[output * ROWS + row]


def run_program(program: Program, cells: Cells, start: int, stop: int, out: Floats) -> None:
    """Write the sums of the trees for these rows of a dense table to `out`."""
    planes = aligned_zeros(program.n_bytes, np.uint8)
    _blend_rows(program, cells, start, stop, planes, np.empty(out.shape[1] * ROWS), out)
