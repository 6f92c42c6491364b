"""Evaluates the tops of trees for a block of rows at once, with one bit for each row.

A tree's crown is the splits that many rows meet, which may be all of them. Rows leave it by exits,
each a leaf or a deeper split, numbered from left to right. A split lies between exits `k - 1` and
`k`, and finds the mask of the rows whose exit is `k` or later from two masks that it inherits:

    from_here = beyond_subtree | (from_subtree & goes_right)

The Gray codes of `k - 1` and `k` differ in just one bit. So XOR of each split's mask into that
bit's plane leaves in the planes the Gray code of every row's exit.
"""

from typing import Annotated, NamedTuple

import numpy as np

from quickwood.data.cells import Cells
from quickwood.model.trees import CATEGORICAL, MISSING_LEFT, Trees, root_of, runs
from quickwood.predict.keyed_nodes import place_of
from quickwood.predict.leaf_values import LeafValues, add_leaves
from quickwood.predict.links import Totals, finish_rows
from quickwood.predict.row_masks import (
    NO_ROWS,
    ROWS,
    WORDS,
    Tests,
    answer_tests,
    list_tests,
    most_masks,
)
from quickwood.runtime.arrays import (
    Array,
    Bools,
    Floats,
    Int32s,
    Int64s,
    Ints,
    UInt16s,
    record_type,
)
from quickwood.runtime.jit import inline, kernel, subroutine
from quickwood.runtime.machine import bit_length, prefetch, trailing_zeros
from quickwood.runtime.span import aligned, on_stack, view
from quickwood.runtime.vectors import Vector, convert, larger, load, smaller, splat, store, vector

_AHEAD = 12  # Steps.
MAX_SPLITS = 4000  # In one crown. A step can then name its masks in sixteen bits.
_PLANES = 12
# So many steps in preorder run level by level, so that few wait for the store of the one before.
_BATCH = 64
_SLOTS = MAX_SPLITS + _BATCH  # For the steps' own masks, at most.
_GROUP = 4  # The codes of a set are joined so many at a time.
# The masks begin with these. Then come the steps' own, one for each of a tree's
# groups of codes, and those of `answer_tests`.
_ALL_ROWS, FIRST_PLANE, _FIRST_OWN = WORDS, 3 * WORDS, (3 + _PLANES) * WORDS
_HAS_GAPS = 2 * WORDS  # One word, which is 0 if the block has no missing number.

# Rows go right if they are in the mask of `test` or in the mask `other`, but not in both.
STEP = record_type(
    test=np.int32, other=np.int32,
    from_subtree=np.uint16, beyond_subtree=np.uint16, from_here=np.uint16, plane=np.uint16,
)  # fmt: skip


class Crowns(NamedTuple):
    tests: Tests
    steps: Annotated[Array, STEP]  # Each after its parent, and then `_AHEAD` blank ones.
    step_start: Int64s  # Of each tree, as are the other starts.
    exit_places: Int32s  # By Gray code: a split, or the complement of a leaf's label.
    exit_start: Int64s
    # The tests for the sets' codes, in groups. A running XOR is kept after each group, and a set's
    # rows are the XOR of the ones before and after it.
    groups: Int32s
    group_start: Int64s
    first_running: int
    first_free: int
    n_words: int
    # `mask_of` for the tests after those of `tests`: no rows, all rows, and each running XOR.
    fixed_masks: Int32s


@kernel
def _link_steps(
    trees: Trees, in_crown: Bools, labels_values: bool, scratch: Int32s,
    steps: Annotated[Array, STEP], turns: Int64s, exit_start: Int64s, exit_places: Int32s,
) -> int:  # fmt: skip
    """Fill the exits, and the steps in preorder but for their tests. Returns the first free mask.

    The steps are to run in the order of their `turns`.
    """
    path, held_for, stack = scratch, scratch[_SLOTS:], scratch[2 * _SLOTS :]
    n_steps, n_slots, batch, slot = 0, 0, 0, 0
    for tree in range(len(trees.weight)):
        first, first_step, n_exits, size = trees.split_start[tree], n_steps, 0, 1
        # A child, its two inherited masks, its depth, and its parent's step if it is the right.
        store(stack, 0, vector(np.int32(root_of(trees, tree)), _ALL_ROWS, NO_ROWS, 0))
        stack[4] = -1
        while size > 0:
            size -= 1
            top = stack[5 * size :]
            child, from_subtree, beyond, depth, parent = top[0], top[1], top[2], top[3], top[4]
            if parent >= 0:
                steps[parent].plane = FIRST_PLANE + trailing_zeros(n_exits) * WORDS
            if child < 0 or not in_crown[first + child]:
                code = n_exits ^ n_exits >> 1
                exit_places[exit_start[tree] + code] = place_of(trees, tree, child, labels_values)
                n_exits += 1
                continue
            if (n_steps - first_step) % _BATCH == 0:
                # Of the earlier batches' masks, only those of the ancestors are read again.
                batch, slot = batch + 1, 0
                for level in range(depth):
                    held_for[path[level]] = batch
            while held_for[slot] == batch:
                slot += 1
            path[depth], own, slot = slot, _FIRST_OWN + slot * WORDS, slot + 1
            step, children = steps[n_steps], trees.children[2 * (first + child) :]
            step.from_subtree, step.beyond_subtree, step.from_here = from_subtree, beyond, own
            store(top, 0, vector(np.int32(children[1]), own, beyond, depth + 1))
            store(top, 5, vector(np.int32(children[0]), from_subtree, own, depth + 1))
            top[4], top[9], turns[n_steps] = n_steps, -1, batch * MAX_SPLITS + depth
            size, n_steps, n_slots = size + 2, n_steps + 1, larger(n_slots, slot)
    return _FIRST_OWN + n_slots * WORDS


def make_crowns(trees: Trees, in_crown: Bools, labels_values: bool) -> Crowns:
    """Lay out the splits that `in_crown` marks.

    It may mark up to `MAX_SPLITS` in each tree, and with each must mark all those above it.
    """
    splits = np.flatnonzero(in_crown)
    steps, step_start = np.zeros(len(splits), STEP), np.searchsorted(splits, trees.split_start)
    exit_start = np.append(0, np.cumsum(1 << np.frexp(np.diff(step_start))[1].astype(np.int64)))
    exit_places, turns = np.zeros(exit_start[-1], np.int32), np.empty(len(steps), np.int64)
    scratch = np.zeros(7 * _SLOTS, np.int32)
    running = _link_steps(
        trees, in_crown, labels_values, scratch, steps, turns, exit_start, exit_places
    )

    columns, thresholds, flags = trees.column[splits], trees.threshold[splits], trees.flags[splits]
    is_set, missing_right = flags & CATEGORICAL != 0, flags & MISSING_LEFT == 0
    sets = thresholds[is_set].astype(np.int64)
    sizes = trees.set_start[sets + 1] - trees.set_start[sets]
    codes = trees.set_codes[runs(trees.set_start[sets], sizes)]
    tests, threshold_tests, code_tests = list_tests(
        columns[~is_set], thresholds[~is_set], np.repeat(columns[is_set], sizes), codes
    )

    # A set that goes left gets one more test, which all rows pass, so that the XOR is the others.
    none, n_groups = tests.n_tests, -(-(sizes + missing_right[is_set]) // _GROUP)
    set_start = np.append(0, np.cumsum(n_groups))
    groups = np.full(_GROUP * set_start[-1], none, np.int32)
    groups[runs(_GROUP * set_start[:-1], sizes)] = code_tests
    groups[(_GROUP * set_start[:-1] + sizes)[missing_right[is_set]]] = none + 1
    tree_sets = np.searchsorted(np.flatnonzero(is_set), step_start)
    group_start = set_start[tree_sets]
    before = set_start[:-1] - np.repeat(group_start[:-1], np.diff(tree_sets))
    steps["test"][is_set] = none + 2 + before
    steps["other"][is_set] = running + (before + n_groups) * WORDS

    free = running + (int(np.diff(group_start).max(initial=0)) + 1) * WORDS
    missing = free + np.searchsorted(tests.number_column, columns[~is_set]) * WORDS
    steps["test"][~is_set] = threshold_tests
    steps["other"][~is_set] = np.where(missing_right[~is_set], missing, NO_ROWS)
    n_words = free + (len(tests.number_column) + most_masks(tests)) * WORDS
    fixed_masks = np.append([NO_ROWS, _ALL_ROWS], np.arange(running, free, WORDS)).astype(np.int32)
    steps = np.append(steps[np.argsort(turns, kind="stable")], np.zeros(_AHEAD, STEP))
    return Crowns(
        tests, steps, step_start, exit_places, exit_start, groups, group_start, running, free,
        n_words, fixed_masks,
    )  # fmt: skip


def scratch_for(crowns: Crowns) -> tuple[Ints, Ints]:
    """The `masks` and `mask_of` that one thread needs."""
    masks = np.empty(crowns.n_words + 8, np.int64)
    return masks, np.empty(crowns.tests.n_tests + len(crowns.fixed_masks), np.int32)


@inline
def on_cache_lines(masks: Array) -> Ints:
    return view(aligned(view(masks, np.uint8)), np.int64)


@inline
def start_block(
    crowns: Crowns, cells: Cells, start: int, n_rows: int, masks: Ints, mask_of: Ints
) -> None:
    store(masks, NO_ROWS, splat(0, WORDS))
    store(masks, _ALL_ROWS, splat(-1, WORDS))
    store(masks, crowns.first_running, splat(0, WORDS))
    for i in range(len(crowns.fixed_masks)):
        mask_of[crowns.tests.n_tests + i] = crowns.fixed_masks[i]
    answer_tests(crowns.tests, cells, start, n_rows, masks, crowns.first_free, mask_of)
    gaps = 0
    for word in range(len(crowns.tests.number_column) * WORDS):
        gaps |= masks[crowns.first_free + word]
    masks[_HAS_GAPS] = gaps


@inline
def _join_sets(groups: Ints, masks: Ints, mask_of: Ints, target: int) -> None:
    running = splat(0, WORDS)
    for i in range(0, len(groups), _GROUP):
        for member in range(_GROUP):
            running ^= load(masks, mask_of[groups[i + member]], WORDS)
        target += WORDS
        store(masks, target, running)


@inline
def _run_steps(steps: Array, n_steps: int, masks: Ints, mask_of: Ints, has_others: bool) -> None:
    """Do the first `n_steps`. The masks of a large model's tests must be asked for early."""
    # An index is taken as signed, so the unsigned fields that may be large are widened first.
    for i in range(n_steps):
        step, coming = steps[i], mask_of[steps[i + _AHEAD].test]
        prefetch(masks, coming)
        prefetch(masks, coming + WORDS // 2)
        goes_right = load(masks, mask_of[step.test], WORDS)
        if has_others:
            goes_right ^= load(masks, step.other, WORDS)
        from_here = goes_right & load(masks, convert(step.from_subtree, np.int64), WORDS)
        from_here |= load(masks, convert(step.beyond_subtree, np.int64), WORDS)
        plane = step.plane
        store(masks, convert(step.from_here, np.int64), from_here)
        store(masks, plane, load(masks, plane, WORDS) ^ from_here)


@inline
def _read_planes(planes: Ints, n_planes: int, n_rows: int, exits: Ints) -> None:
    """Turn planes of bits into a number for each row. Writes whole vectors of 64."""
    pieces = view(planes, np.uint16)
    for first in range(0, n_rows, 64):
        a = b = c = d = splat(np.uint16(0), 16)
        for plane in range(n_planes - 1, -1, -1):
            own = pieces[plane * (ROWS // 16) + (first >> 4) :]
            a, b = _with_bit(a, own[0]), _with_bit(b, own[1])
            c, d = _with_bit(c, own[2]), _with_bit(d, own[3])
        store(exits, first, a)
        store(exits, first + 16, b)
        store(exits, first + 32, c)
        store(exits, first + 48, d)


@inline
def _with_bit(numbers: Vector, bits: int) -> Vector:
    """Shift each of sixteen numbers left, and bring in its own one of the bits."""
    lanes = vector(
        np.uint16(1), 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768
    )
    return numbers + numbers + convert(lanes & bits == lanes, np.uint16)


@inline
def fill_planes(crowns: Crowns, tree: int, n_planes: int, masks: Ints, mask_of: Ints) -> None:
    """Leave the Gray code of each row's exit from the tree's crown in the planes."""
    first, stop = crowns.group_start[tree], crowns.group_start[tree + 1]
    _join_sets(crowns.groups[_GROUP * first : _GROUP * stop], masks, mask_of, crowns.first_running)
    for plane in range(n_planes):
        store(masks, FIRST_PLANE + plane * WORDS, splat(0, WORDS))
    has_others = stop > first or masks[_HAS_GAPS] != 0
    first, stop = crowns.step_start[tree], crowns.step_start[tree + 1]
    if has_others:  # Each call is compiled for its own constant.
        _run_steps(crowns.steps[first:], stop - first, masks, mask_of, True)
    else:
        _run_steps(crowns.steps[first:], stop - first, masks, mask_of, False)


@subroutine
def _find_exits(
    crowns: Crowns, tree: int, n_rows: int, masks: Ints, mask_of: Ints, exits: Ints
) -> None:
    """Set `exits` to the Gray code of each row's exit from the tree's crown."""
    n_planes = bit_length(crowns.step_start[tree + 1] - crowns.step_start[tree])
    fill_planes(crowns, tree, n_planes, masks, mask_of)
    _read_planes(masks[FIRST_PLANE:], n_planes, n_rows, exits)


@kernel
def fill_exits(
    crowns: Crowns, cells: Cells, start: int, n_rows: int, masks: Int64s, mask_of: Int32s,
    exits: UInt16s,
) -> None:  # fmt: skip
    """Fill `exits`, of shape (trees, rows rounded up to 64), for the rows from `start` on."""
    masks, n_trees = on_cache_lines(masks), len(crowns.step_start) - 1
    for first in range(0, n_rows, ROWS):
        count = smaller(ROWS, n_rows - first)
        start_block(crowns, cells, start + first, count, masks, mask_of)
        for tree in range(n_trees):
            own = exits[tree * (len(exits) // n_trees) + first :]
            _find_exits(crowns, tree, count, masks, mask_of, own)


@kernel
def _score_rows(
    crowns: Crowns, leaves: LeafValues, totals: Totals, cells: Cells, start: int, stop: int,
    masks: Int64s, mask_of: Int32s, sums: Floats, n_classes: int, out: Floats,
) -> None:  # fmt: skip
    """Fill `out` for the rows from `start` to `stop`, a block at a time."""
    masks, stride, out_width = on_cache_lines(masks), totals.stride, len(out) // (stop - start)
    exits, places = on_stack(ROWS, np.uint16), on_stack(ROWS, np.int32)
    for first in range(start, stop, ROWS):
        n_rows = smaller(ROWS, stop - first)
        start_block(crowns, cells, first, n_rows, masks, mask_of)
        for cell in range(len(sums)):
            sums[cell] = 0.0
        for tree in range(len(leaves.weight)):
            _find_exits(crowns, tree, n_rows, masks, mask_of, exits)
            exit_places = crowns.exit_places[crowns.exit_start[tree] :]
            for row in range(n_rows):
                places[row] = exit_places[exits[row]]
            add_leaves(leaves, tree, places[:n_rows], sums, stride)
        finish_rows(totals, sums[: n_rows * stride], n_classes, out[(first - start) * out_width :])


class CrownScorer:
    """Scores a dense table with trees that are all crown."""

    def __init__(self, trees: Trees, leaves: LeafValues, totals: Totals) -> None:
        self._crowns = make_crowns(trees, np.ones(len(trees.column), bool), True)
        self._leaves, self._totals = leaves, totals

    def row_words(self, is_dense: bool) -> int:
        """Its scratch does not grow with the rows."""
        return 1

    def score(self, cells: Cells, start: int, n_classes: int, out: Floats) -> None:
        """Fill `out`, as `finish_rows` does, for the rows from `start` on."""
        _score_rows(
            self._crowns, self._leaves, self._totals, cells, start, start + len(out),
            *scratch_for(self._crowns), np.empty(self._totals.stride * ROWS), n_classes, out,
        )  # fmt: skip
