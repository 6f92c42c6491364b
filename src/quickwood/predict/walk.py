"""Walks rows down trees of any size.

Many (tree, row) pairs step together, as `walk_step.py` describes. This module keeps that batch
full: it admits new walkers, retires those that have reached a leaf, and adds up the leaves.
"""

import copy
from typing import NamedTuple

import numpy as np

from quickwood.data.cells import Cells, eight_values, is_sparse, stored_value
from quickwood.model.trees import Trees, split_tests
from quickwood.predict.crowns import Crowns, fill_exits, scratch_for
from quickwood.predict.keyed_nodes import KeyedNodes, key_of, keyed_nodes, keys_of
from quickwood.predict.leaf_values import LeafValues, add_leaves
from quickwood.predict.links import Totals, finish_rows
from quickwood.predict.walk_step import (
    BATCH_SIZE,
    NODE,
    PLACE,
    REPORT,
    ROW,
    WALKERS,
    Paths,
    keys_a_row,
    step,
)
from quickwood.runtime.arrays import Array, Floats, Int32s, Int64s, Ints, UInt16s
from quickwood.runtime.jit import inline, kernel, subroutine
from quickwood.runtime.machine import bit_length
from quickwood.runtime.span import on_stack, view
from quickwood.runtime.vectors import lane_bits, larger, load, smaller, store

_GROUP = 1024  # With fewer rows than this, several trees are walked at once.
_SLOTS_A_STEP = 3  # With more, keys are read as they are needed.
_STEPS_BELOW_CROWNS = 2  # Between looks for walkers that are at a leaf.
_ROW_SCRATCH = 2 * _GROUP  # The words that a lone row may take on the stack.
_CACHED_SPLITS, _CACHED_ROWS = 8192, 128
_NO_LABELS = np.zeros((0, 1), np.int32)
_NO_SCORES = np.zeros((0, 1))
_DOUBLE = np.dtype(np.float64)


class _Walk(NamedTuple):
    paths: Paths
    leaves: LeafValues
    totals: Totals


class _Exits(NamedTuple):
    """Where rows leave the trees' crowns, as in `Crowns`. Empty to walk from the roots."""

    codes: UInt16s  # (trees, at least the rows).
    places: Int32s
    start: Int64s


_FROM_ROOTS = _Exits(np.zeros(0, np.uint16), np.zeros(0, np.int32), np.zeros(0, np.int64))


class Walker:
    """Finds rows' leaves, and labels each by its row of values or else by its number in the tree.

    `n_steps` is about how many splits a row meets in all the trees.
    """

    def __init__(
        self, trees: Trees, n_columns: int, leaves: LeafValues, labels_values: bool, totals: Totals,
        n_steps: float,
    ) -> None:  # fmt: skip
        keyed, has_tables = keyed_nodes(trees, n_columns, labels_values)
        is_lazy = keyed.n_slots > _SLOTS_A_STEP * n_steps
        self.paths = Paths(keyed, has_tables, is_lazy, split_tests(trees))
        self._walk = _Walk(self.paths, leaves, totals)
        self._sparse_words = keyed.n_slots // 2 + 1 + totals.stride
        self._dense_words = 1 + totals.stride if is_lazy else self._sparse_words
        self._crowns: Crowns | None = None
        self.suits_lone_rows = max(self._dense_words, n_columns) <= _ROW_SCRATCH - _GROUP

    def below(self, crowns: Crowns) -> "Walker":
        """A walker for dense tables that starts where rows leave the crowns, with their labels."""
        walker = copy.copy(self)
        walker._crowns = crowns
        # Exits are read once and in order, so they may take four times the room of other scratch.
        walker._dense_words += len(crowns.exit_start) // 16
        return walker

    def row_words(self, is_dense: bool) -> int:
        """The scratch that a row takes, in eight bytes."""
        return self._dense_words if is_dense else self._sparse_words

    def _run(
        self, cells: Cells, start: int, n_rows: int, n_classes: int, out: Floats, labels: Ints
    ) -> None:
        exits, crowns = _FROM_ROOTS, self._crowns
        if crowns is not None:
            codes = np.empty((len(crowns.exit_start) - 1, n_rows + 63 & -64), np.uint16)
            fill_exits(crowns, cells, start, n_rows, *scratch_for(crowns), codes)
            exits = _Exits(codes, crowns.exit_places, crowns.exit_start)
        scratch = np.empty(n_rows * self.row_words(not len(cells.row_start)) + _GROUP)
        _walk_rows(self._walk, exits, cells, start, n_rows, scratch, n_classes, out, labels)

    def score(self, cells: Cells, start: int, n_classes: int, out: Floats) -> None:
        """Fill `out`, as `finish_rows` does, for the rows from `start` on."""
        self._run(cells, start, len(out), n_classes, out, _NO_LABELS)

    def score_row(self, row: Array, n_classes: int, out: Floats) -> None:
        """`score` for a table of one row, with less to set up, if it `suits_lone_rows`."""
        _walk_row(self._walk, _FROM_ROOTS, np.ascontiguousarray(row, _DOUBLE), n_classes, out)

    def label(self, cells: Cells, start: int, labels: Ints) -> None:
        """Fill `labels`, of shape (rows, trees), for the rows from `start` on."""
        self._run(cells, start, len(labels), 0, _NO_SCORES, labels)


@subroutine
def _fill_keys(keyed: KeyedNodes, cells: Cells, start: int, n_rows: int, keys: Ints) -> None:
    """Write each row's key for every slot. May write up to seven keys past the last row's."""
    n_slots = keyed.n_slots
    for row in range(n_rows):
        row_keys = keys[row * n_slots :]
        if is_sparse(cells):
            for slot in range(n_slots):
                row_keys[slot] = keyed.slot_codes[slot] != 0  # The key of a zero.
            for entry in range(cells.row_start[start + row], cells.row_start[start + row + 1]):
                for kind in range(2):
                    slot = keyed.column_slots[2 * cells.columns[entry] + kind]
                    if slot > 0:
                        row_keys[slot] = key_of(stored_value(cells, entry), keyed.slot_codes[slot])
            continue
        for first in range(0, n_slots, 8):
            lanes = eight_values(cells, start + row, keyed.slot_column[first:])
            store(row_keys, first, keys_of(lanes, load(keyed.slot_codes, first, 8)))


@inline
def _admit(batch: Ints, i: int, place: int, first_key: int, report: int) -> None:
    batch[PLACE + i], batch[NODE + i] = place, larger(place, 0)
    batch[ROW + i], batch[REPORT + i] = first_key, report


@inline
def _retire(batch: Ints, count: int, places: Ints) -> int:
    """Report the walkers that are at a leaf, and move the last ones into the gaps; count the rest.

    It goes backwards, so that a walker that is moved is known not to be at a leaf.
    """
    for first in range((count - 1) & -32, -1, -32):
        in_use = (1 << smaller(count - first, 32)) - 1
        done = lane_bits(load(batch, PLACE + first, 32) < 0) & in_use
        while done:
            lane = bit_length(done) - 1
            done, i, count = done ^ 1 << lane, first + lane, count - 1
            places[batch[REPORT + i]] = batch[PLACE + i]
            for field in range(PLACE, NODE + 1, WALKERS):
                batch[field + i] = batch[field + count]
    return count


@inline
def _steps_between_looks(paths: Paths, n_held: int) -> int:
    """How often to step before retiring: a look costs time, and so does a step made at a leaf."""
    n_words, n_trees = len(paths.keyed.nodes), len(paths.keyed.roots)
    if n_words == 0:
        return 0
    n_steps = smaller(bit_length(n_words // n_trees) // 3, 4) + 1
    return smaller(n_steps, 2) if n_held == 1 else n_steps  # Lazy steps cost more.


@inline
def _walk_from_roots(
    paths: Paths, cells: Cells, start: int, n_rows: int, keys: Ints, batch: Ints, roots: Ints,
    places: Ints,
) -> None:  # fmt: skip
    """Fill `places`, of shape (roots, rows), with the complements of the leaves' labels."""
    n_held = keys_a_row(paths, cells)
    n_steps = _steps_between_looks(paths, n_held)
    member = row = count = 0
    while member < len(roots) or count > 0:
        while member < len(roots) and count < WALKERS:
            root, n_new = roots[member], smaller(WALKERS - count, n_rows - row)
            for i in range(n_new):
                _admit(batch[count:], i, root, (row + i) * n_held, member * n_rows + row + i)
            count, row = count + n_new, row + n_new
            if row == n_rows:
                member, row = member + 1, 0
        for _ in range(n_steps):
            step(paths, cells, start, keys, batch, count)
        count = _retire(batch, count, places)


@inline
def _walk_from_exits(
    paths: Paths, cells: Cells, start: int, keys: Ints, batch: Ints, codes: Ints, exit_places: Ints,
    places: Ints,
) -> None:  # fmt: skip
    """Fill `places` for one tree, from the code of each row's exit. Many exits are leaves."""
    n_held, row, count = keys_a_row(paths, cells), 0, 0
    while row < len(codes) or count > 0:
        while row < len(codes) and count < WALKERS - 16:
            stop = smaller(row + WALKERS - count, len(codes))
            for new in range(row, stop):
                places[new] = place = exit_places[codes[new]]
                _admit(batch, count, place, new * n_held, new)
                count += place >= 0
            row = stop
        for _ in range(_STEPS_BELOW_CROWNS):
            step(paths, cells, start, keys, batch, count)
        count = _retire(batch, count, places)


@subroutine
def _walk_block(
    walk: _Walk, exits: _Exits, cells: Cells, start: int, n_rows: int, scratch: Floats,
    n_classes: int, out: Floats, labels: Ints,
) -> None:  # fmt: skip
    """Take some rows through all the trees, and fill either `out` or `labels`."""
    paths, roots, stride = walk.paths, walk.paths.keyed.roots, walk.totals.stride
    n_trees, n_held = len(roots), keys_a_row(paths, cells)
    sums, keys = scratch[: n_rows * stride], view(scratch[n_rows * stride :], np.int32)
    places, batch = keys[n_rows * n_held :], on_stack(BATCH_SIZE, np.int32)
    if n_held > 1:
        _fill_keys(paths.keyed, cells, start, n_rows, keys)
    for i in range(len(sums)):
        sums[i] = 0.0
    for i in range(WALKERS):
        _admit(batch, i, 0, 0, 0)
    has_exits = len(exits.codes) > 0
    group = 1 if has_exits else larger(_GROUP // n_rows, 1)
    for first in range(0, n_trees, group):
        stop = smaller(first + group, n_trees)
        if has_exits:
            codes = exits.codes[first * (len(exits.codes) // n_trees) :][:n_rows]
            exit_places = exits.places[exits.start[first] :]
            _walk_from_exits(paths, cells, start, keys, batch, codes, exit_places, places)
        else:
            _walk_from_roots(paths, cells, start, n_rows, keys, batch, roots[first:stop], places)
        for tree in range(first, stop):
            own = places[(tree - first) * n_rows :][:n_rows]
            if len(labels) > 0:
                for row in range(n_rows):
                    labels[row * n_trees + tree] = ~own[row]
            else:
                add_leaves(walk.leaves, tree, own, sums, stride)
    if len(out) > 0:
        finish_rows(walk.totals, sums, n_classes, out)


@kernel
def _walk_rows(
    walk: _Walk, exits: _Exits, cells: Cells, start: int, n_rows: int, scratch: Floats,
    n_classes: int, out: Floats, labels: Int32s,
) -> None:  # fmt: skip
    """Walk the rows in blocks that suit the cache.

    A small model stays there whole, beside a few rows. Of a large one, each tree stays while all
    the rows pass through it.
    """
    is_small = len(walk.paths.keyed.nodes) < 4 * _CACHED_SPLITS and len(exits.codes) == 0
    size = _CACHED_ROWS if is_small else n_rows
    for row in range(0, n_rows, size):
        own_out, own_labels = out[len(out) // n_rows * row :], labels[len(labels) // n_rows * row :]
        count = smaller(size, n_rows - row)
        _walk_block(walk, exits, cells, start + row, count, scratch, n_classes, own_out, own_labels)


@kernel
def _walk_row(walk: _Walk, exits: _Exits, row: Floats, n_classes: int, out: Floats) -> None:
    """Walk one row from the roots. The arrays of `exits` are empty, and stand for all that are."""
    cells = Cells(view(row, np.uint8), False, False, 0, 1, exits.start, exits.start)
    scratch = on_stack(_ROW_SCRATCH, np.float64)
    _walk_block(walk, exits, cells, 0, 1, scratch, n_classes, out, exits.places)
