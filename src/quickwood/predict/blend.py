"""Evaluates small trees for a block of rows at once, without walking.

Each column is binned against the model's own thresholds into planes of one byte a row. Then every
split, children first, picks each row's leaf number from its two children with one vector compare
and one blend.
"""

from typing import Annotated, NamedTuple

import numpy as np

from quickwood.data.cells import Cells, is_sparse, read_column, stored_value
from quickwood.data.edges import TILE, EdgeIndex, bin_of, find_bins, index_edges
from quickwood.model.trees import CATEGORICAL, MISSING_LEFT, Trees
from quickwood.predict.links import Totals, finish_rows
from quickwood.runtime.arrays import Array, Floats, Int32s, Int64s, Ints, UInt8s, record_type
from quickwood.runtime.jit import inline, kernel, subroutine
from quickwood.runtime.span import aligned, on_stack, view
from quickwood.runtime.vectors import load, smaller, splat, store, vector, where

MAX_LEAVES = 256
ROWS = TILE
LANES = 64
_GROUP = 4  # Trees whose vectors are added in one pass.
_PLACES = _GROUP * ROWS
# A column's bins take two planes, one for each side that missing values may go to.
_EDGES = 254  # Thresholds in one such pair; a column with more takes several pairs.
_LEVELS = 7  # Categories in one plane, a bit each. The sign bit stays clear.
# The scratch starts with a plane of zeros, which is the result of any child that is a leaf. Then
# come the stack of results, the answers to a tree's category tests, and the bins.
_FIRST_RESULT = ROWS
_FIRST_ANSWER = _FIRST_RESULT + MAX_LEAVES // 2 * ROWS
_FIRST_BINS = _FIRST_ANSWER + MAX_LEAVES * ROWS

# result = passed + shift if plane & mask > limit else failed. Planes are offsets into the scratch.
# `result + bias`, modulo 256, is the number of the row's leaf within the split's subtree. Leaving
# the bias out until the root saves an add at each split.
STEP = record_type(
    plane=np.int32, passed=np.int32, failed=np.int32, result=np.int32,
    mask=np.int8, limit=np.int8, shift=np.int8, bias=np.int8,
)  # fmt: skip
# A set whose levels span several planes is first gathered into an answer, one test a plane.
TEST = record_type(plane=np.int32, answer=np.int32, mask=np.int8, keep=np.int8)


class Program(NamedTuple):
    """The trees as steps on planes, and how a block's columns become planes."""

    steps: Annotated[Array, STEP]
    split_start: Int64s
    leaf_values: Floats  # (leaves, width), and a row of zeros.
    width: int  # 1, or that of all the outputs, padded to a multiple of 4.
    output: Int32s
    pair_column: Int64s  # The first plane of a pair has missing values last, the second first.
    last_pair: Int32s  # Of each column, counted from 1; 0 if it has none.
    edges: EdgeIndex
    # Each category in use has a bit in some plane, which is set for the rows that hold it.
    category_column: Int64s
    code_start: Int64s
    code_bit: Int64s  # `plane << 3 | bit`, or -1.
    tests: Annotated[Array, TEST]
    test_start: Int64s  # Of each tree.
    n_bytes: int
    totals: Totals


@kernel
def _link_steps(trees: Trees, steps: Annotated[Array, STEP]) -> None:
    """Give each step the planes of its children's results and of its own, and its offsets.

    Steps run in reverse preorder, so results form a stack, with a left child's above its sibling's.
    """
    n_leaves = on_stack(MAX_LEAVES, np.int64)
    for tree in range(len(trees.weight)):
        top, first = _FIRST_RESULT, trees.split_start[tree]
        for split in range(trees.split_start[tree + 1] - 1, first - 1, -1):
            step = steps[split]
            left = trees.children[2 * split]
            right = trees.children[2 * split + 1]
            left_plane, left_bias, n_left, right_plane, right_bias, n_right = 0, 0, 1, 0, 0, 1
            if left >= 0:
                top -= ROWS
                left_plane, left_bias, n_left = top, steps[first + left].bias, n_leaves[left]
            if right >= 0:
                top -= ROWS
                right_plane, right_bias, n_right = top, steps[first + right].bias, n_leaves[right]
            n_leaves[split - first], step.result, top = n_left + n_right, top, top + ROWS
            right_bias += n_left
            set_goes_left = trees.flags[split] & (CATEGORICAL | MISSING_LEFT) == CATEGORICAL
            if set_goes_left:
                step.passed, step.failed, step.bias = left_plane, right_plane, right_bias
                step.shift = left_bias - right_bias
            else:
                step.passed, step.failed, step.bias = right_plane, left_plane, left_bias
                step.shift = right_bias - left_bias


def _positions_in_runs(owner: Ints) -> Ints:
    """Each element's place among the equal ones of an ascending array."""
    return np.arange(len(owner)) - np.searchsorted(owner, owner)


def _bin_numbers(trees: Trees, splits: Ints, steps: Array) -> tuple[Ints, EdgeIndex]:
    """Fill in the tests of the splits on numbers. Returns each pair's column, and its edges."""
    values, value_number = np.unique(trees.threshold[splits], return_inverse=True)
    keys = trees.column[splits].astype(np.int64) << 32 | value_number
    keys, edge = np.unique(keys, return_inverse=True)
    position = _positions_in_runs(keys >> 32) % _EDGES
    pair = np.cumsum(position == 0) - 1
    missing_left = trees.flags[splits] & MISSING_LEFT
    steps["plane"][splits] = _FIRST_BINS + (2 * pair[edge] + missing_left) * ROWS
    steps["limit"][splits], steps["mask"][splits] = position[edge] + missing_left - 128, -1
    pair_column = keys[position == 0] >> 32
    return pair_column, index_edges(values[keys & 0xFFFFFFFF], pair, position, len(pair_column))


def _test_categories(
    trees: Trees, splits: Ints, steps: Array, first_plane: int
) -> tuple[Ints, Ints, Ints, Array, Ints, int]:
    """Fill in the category splits' tests. Returns `Program.category_column` to `n_bytes`."""
    sets = trees.threshold[splits].astype(np.int64)
    owner = np.repeat(np.arange(len(sets)), trees.set_start[sets + 1] - trees.set_start[sets])
    codes = trees.set_codes[trees.set_start[sets][owner] + _positions_in_runs(owner)]
    columns, slot = np.unique(trees.column[splits][owner], return_inverse=True)
    n_codes = np.zeros(len(columns) + 1, np.int64)
    np.maximum.at(n_codes, slot + 1, codes + 1)
    code_start = np.cumsum(n_codes)
    used, number = np.unique(code_start[slot] + codes, return_inverse=True)
    place = _positions_in_runs(np.searchsorted(code_start, used, "right")) % _LEVELS
    plane = first_plane + (np.cumsum(place == 0) - 1) * ROWS
    code_bit = np.full(code_start[-1], -1, np.int64)
    code_bit[used] = plane << 3 | place
    groups, group = np.unique(owner << 32 | plane[number], return_inverse=True)
    split = splits[groups >> 32]
    tree = np.searchsorted(trees.split_start, split, "right") - 1
    tests = np.zeros(len(groups), TEST)
    tests["plane"], tests["mask"] = groups & 0xFFFFFFFF, np.bincount(group, 1 << place[number])
    tests["keep"] = np.where(_positions_in_runs(split) > 0, -1, 0)
    tests["answer"] = _FIRST_ANSWER + (split - trees.split_start[tree]) * ROWS
    is_gathered = np.bincount(split)[split] > 1
    steps["plane"][split] = np.where(is_gathered, tests["answer"], tests["plane"])
    steps["mask"][split] = np.where(is_gathered, -1, tests["mask"])
    test_start = np.searchsorted(tree[is_gathered], np.arange(len(trees.split_start)))
    n_bytes = first_plane + int((place == 0).sum()) * ROWS
    return columns.astype(np.int64), code_start, code_bit, tests[is_gathered], test_start, n_bytes


def _compile_program(trees: Trees, n_columns: int, values: Floats, totals: Totals) -> Program:
    steps = np.zeros(len(trees.column), STEP)
    _link_steps(trees, steps)
    is_category = trees.flags & CATEGORICAL != 0
    pair_column, edges = _bin_numbers(trees, np.flatnonzero(~is_category), steps)
    first_plane = _FIRST_BINS + 2 * len(pair_column) * ROWS
    categories = _test_categories(trees, np.flatnonzero(is_category), steps, first_plane)
    weights = np.repeat(trees.weight, np.diff(trees.split_start) + 1)
    leaf_values = np.zeros((len(weights) + 1, values.shape[1]))
    np.multiply(weights[:, None], values[trees.leaf_value], out=leaf_values[:-1])
    last_pair = np.zeros(n_columns, np.int32)
    np.maximum.at(last_pair, pair_column, np.arange(1, len(pair_column) + 1))
    return Program(
        steps, trees.split_start, leaf_values, values.shape[1],
        trees.output, pair_column, last_pair, edges, *categories, totals,
    )  # fmt: skip


@subroutine
def _fill_sparse(program: Program, cells: Cells, start: int, n_rows: int, planes: Array) -> None:
    """As `_fill_planes`, for a sparse table and a model with no categories."""
    bins = planes[_FIRST_BINS:]
    for pair in range(len(program.pair_column)):
        signed = splat(np.uint8(bin_of(program.edges, pair, 0.0) ^ 128), ROWS)
        store(bins, 2 * pair * ROWS, signed)
        store(bins, (2 * pair + 1) * ROWS, signed + 1)
    for row in range(n_rows):
        for entry in range(cells.row_start[start + row], cells.row_start[start + row + 1]):
            column = cells.columns[entry]
            pair = program.last_pair[column] - 1
            while pair >= 0 and program.pair_column[pair] == column:
                signed_bin = bin_of(program.edges, pair, stored_value(cells, entry)) ^ 128
                bins[2 * pair * ROWS + row] = signed_bin
                bins[(2 * pair + 1) * ROWS + row] = signed_bin + 1
                pair -= 1


@subroutine
def _fill_planes(program: Program, cells: Cells, start: int, n_rows: int, planes: Array) -> None:
    """Write the planes of bins and of categories, for a block of a dense table."""
    tile = on_stack(ROWS, np.float64)
    values = tile[:n_rows]
    for pair in range(len(program.pair_column)):
        read_column(cells, program.pair_column[pair], start, values)
        bins = planes[_FIRST_BINS + 2 * pair * ROWS :]
        find_bins(program.edges, pair, tile, n_rows, 255, bins)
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
def _answer_tests(tests: Array, planes: Array) -> None:
    """Join the planes of each set that spans several. `keep` is 0 where a new set starts."""
    found = splat(np.int8(0), ROWS)
    for i in range(len(tests)):
        test = tests[i]
        found = found & test.keep | load(planes, test.plane, ROWS) & test.mask
        store(planes, test.answer, found)


@inline
def _run_steps(steps: Array, n_rows: int, planes: Array) -> None:
    """Leave the number of each row's leaf in one tree at `_FIRST_RESULT`."""
    for i in range(len(steps) - 1, -1, -1):
        step = steps[i]
        plane, passed, failed = planes[step.plane :], planes[step.passed :], planes[step.failed :]
        result, mask, limit, shift = planes[step.result :], step.mask, step.limit, step.shift
        for lane in range(0, n_rows, LANES):
            passes = load(plane, lane, LANES) & mask > limit
            if_passed, if_failed = load(passed, lane, LANES) + shift, load(failed, lane, LANES)
            store(result, lane, where(passes, if_passed, if_failed))
    if len(steps) > 0:
        store(planes, _FIRST_RESULT, load(planes, _FIRST_RESULT, ROWS) + steps[0].bias)


@inline
def _add_leaves(leaves: Array, values: Floats, sums: Floats, n_rows: int) -> None:
    # Rows past the end hold some leaf of this tree too, so whole vectors are safe.
    for row in range(0, n_rows, 4):
        a, b, c, d = leaves[row], leaves[row + 1], leaves[row + 2], leaves[row + 3]
        store(sums, row, load(sums, row, 4) + vector(values[a], values[b], values[c], values[d]))


@inline
def _add_vectors(places: Ints, values: Floats, width: int, sums: Floats) -> None:
    """Add the leaves of a `_GROUP` of trees. They start at `places` (trees, ROWS) in `values`."""
    for row in range(len(sums) // width):
        a, b = values[places[row] :], values[places[ROWS + row] :]
        c, d = values[places[2 * ROWS + row] :], values[places[3 * ROWS + row] :]
        own = sums[row * width :]
        for i in range(0, width, 4):
            total = load(own, i, 4) + load(a, i, 4) + load(b, i, 4) + load(c, i, 4) + load(d, i, 4)
            store(own, i, total)


@kernel
def _blend_rows(
    program: Program, cells: Cells, start: int, stop: int, planes: UInt8s, scratch: Floats,
    n_classes: int, out: Floats,
) -> None:  # fmt: skip
    """Fill `out` for the rows from `start` to `stop`, a block at a time.

    A block's sums are (outputs, rows) if a leaf is one number, and otherwise (rows, outputs).
    """
    stride, planes, width = program.totals.stride, aligned(planes), program.width
    sums, out_width = scratch[: stride * ROWS], len(out) // (stop - start)
    places = on_stack(_PLACES, np.int32)
    store(planes, 0, splat(np.uint8(0), ROWS))
    for block in range(start, stop, ROWS):
        n_rows = smaller(ROWS, stop - block)
        if is_sparse(cells):
            _fill_sparse(program, cells, block, n_rows, planes)
        else:
            _fill_planes(program, cells, block, n_rows, planes)
        for cell in range(len(sums)):
            sums[cell] = 0.0
        for tree in range(len(program.output)):
            first, last = program.split_start[tree], program.split_start[tree + 1]
            signed = view(planes, np.int8)
            _answer_tests(
                program.tests[program.test_start[tree] : program.test_start[tree + 1]], signed
            )
            if n_rows == ROWS:  # A constant count unrolls.
                _run_steps(program.steps[first:last], ROWS, signed)
            else:
                _run_steps(program.steps[first:last], n_rows, signed)
            leaves = planes[_FIRST_RESULT if last > first else 0 :]
            if width == 1:
                values = program.leaf_values[first + tree :]
                _add_leaves(leaves, values, sums[program.output[tree] * ROWS :], n_rows)
                continue
            own = places[tree % _GROUP * ROWS :]
            for row in range(n_rows):
                own[row] = (first + tree + leaves[row]) * width
            if tree + 1 == len(program.output):
                for i in range((tree % _GROUP + 1) * ROWS, len(places)):
                    places[i] = len(program.leaf_values) - width
            if tree % _GROUP == _GROUP - 1 or tree + 1 == len(program.output):
                _add_vectors(places, program.leaf_values, width, sums[: n_rows * width])
        by_row = sums
        if width == 1 and stride > 1:
            by_row = scratch[stride * ROWS :]
            for output in range(stride):
                for row in range(n_rows):
                    by_row[row * stride + output] = sums[output * ROWS + row]
        finish_rows(
            program.totals, by_row[: n_rows * stride], n_classes, out[(block - start) * out_width :]
        )


class Blender:
    """For trees of at most `MAX_LEAVES` leaves, and a dense table if they have category splits."""

    def __init__(self, trees: Trees, n_columns: int, values: Floats, totals: Totals) -> None:
        self._program = program = _compile_program(trees, n_columns, values, totals)
        self._n_bytes, self._n_sums = program.n_bytes + 64, 2 * totals.stride * ROWS

    def row_words(self, is_dense: bool) -> int:
        """Its scratch does not grow with the rows."""
        return 1

    def score(self, cells: Cells, start: int, n_classes: int, out: Floats) -> None:
        """Fill `out`, as `finish_rows` does, for the rows from `start` on."""
        planes, sums = np.empty(self._n_bytes, np.uint8), np.empty(self._n_sums)
        _blend_rows(self._program, cells, start, start + len(out), planes, sums, n_classes, out)
