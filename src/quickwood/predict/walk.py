"""Walks rows down trees of any size.

Many (tree, row) pairs step together, so that their cache misses overlap and no branch depends on
the data. Values and thresholds are compared as 32-bit keys; the rare pair that keys cannot tell
apart is settled in float64.
"""

from typing import NamedTuple

import numpy as np

from quickwood.data.cells import (
    Cells,
    any_value,
    dense_value,
    eight_values,
    is_sparse,
    stored_value,
)
from quickwood.model.trees import CATEGORICAL, MISSING_LEFT, Rules, Trees, goes_left, rules_of
from quickwood.predict.keyed_nodes import (
    BUCKET,
    MISSING_KEY,
    KeyedNodes,
    bucket_of,
    key_of,
    keyed_nodes,
    keys_of,
)
from quickwood.predict.links import Totals, finish_rows
from quickwood.runtime.arrays import Floats, Int32s, Ints
from quickwood.runtime.jit import inline, kernel, subroutine
from quickwood.runtime.machine import bit_length, rarely, trailing_zeros
from quickwood.runtime.span import on_stack, view
from quickwood.runtime.vectors import (
    Vector,
    gather,
    lane_bits,
    larger,
    load,
    shuffle,
    smaller,
    store,
    where,
)

_WALKERS = 128
_GROUP = 1024  # With fewer rows than this, several trees are walked at once.
_SLOTS_A_STEP = 3
_CACHED_SPLITS, _CACHED_ROWS = 8192, 128
_NO_LABELS = np.zeros((0, 1), np.int32)
_NO_SCORES = np.zeros((0, 1))


class _Walk(NamedTuple):
    keyed: KeyedNodes
    has_tables: bool
    # A few steps among many columns are quickest if each key is read when it is needed.
    reads_lazily: bool
    rules: Rules
    weight: Floats
    values: Floats
    width: int
    totals: Totals


class Walker:
    """With `values`, padded to `totals.stride`, it labels a leaf by its row of them."""

    def __init__(
        self, trees: Trees, n_columns: int, values: Floats | None, totals: Totals, n_steps: float
    ) -> None:
        keyed, has_tables = keyed_nodes(trees, n_columns, values is not None)
        is_lazy = keyed.n_slots > _SLOTS_A_STEP * n_steps
        values = _NO_SCORES if values is None else values
        rules, width = rules_of(trees), values.shape[1]
        self._walk = _Walk(keyed, has_tables, is_lazy, rules, trees.weight, values, width, totals)
        self._sparse_words = keyed.n_slots // 2 + 1 + totals.stride
        self._dense_words = 1 + totals.stride if is_lazy else self._sparse_words

    def row_words(self, is_dense: bool) -> int:
        """The scratch that a row takes, in eight bytes."""
        return self._dense_words if is_dense else self._sparse_words

    def score(self, cells: Cells, start: int, n_classes: int, out: Floats) -> None:
        """Fill `out`, as `finish_rows` does, for the rows from `start` on."""
        scratch = np.empty(len(out) * self.row_words(not len(cells.row_start)) + _GROUP)
        _walk_rows(self._walk, cells, start, len(out), scratch, n_classes, out, _NO_LABELS)

    def label(self, cells: Cells, start: int, labels: Ints) -> None:
        scratch = np.empty(len(labels) * self.row_words(not len(cells.row_start)) + _GROUP)
        _walk_rows(self._walk, cells, start, len(labels), scratch, 0, _NO_SCORES, labels)


@inline
def _keys_held(walk: _Walk, cells: Cells) -> int:
    """For each row."""
    return 1 if walk.reads_lazily and not is_sparse(cells) else walk.keyed.n_slots


@subroutine
def _fill_keys(keyed: KeyedNodes, cells: Cells, start: int, n_rows: int, keys: Ints) -> None:
    """May write up to seven keys more."""
    n_slots = keyed.n_slots
    for row in range(n_rows):
        row_keys = keys[row * n_slots :]
        if is_sparse(cells):
            for slot in range(n_slots):
                row_keys[slot] = keyed.slot_codes[slot] != 0
            for entry in range(cells.row_start[start + row], cells.row_start[start + row + 1]):
                for kind in range(2):
                    slot = keyed.column_slots[2 * cells.columns[entry] + kind]
                    if slot > 0:
                        row_keys[slot] = key_of(stored_value(cells, entry), keyed.slot_codes[slot])
            continue
        for first in range(0, n_slots, 8):
            lanes = eight_values(cells, start + row, keyed.slot_column[first:])
            store(row_keys, first, keys_of(lanes, load(keyed.slot_codes, first, 8)))


# Fields of the walkers, as offsets into one array. `_PLACE` is a node, and in the end a leaf;
# `_ROW` is where the row's keys start, and `_NAME` where the leaf is reported.
_PLACE, _ROW, _NAME, _INDEX, _LIMIT, _TEST, _LEFT, _RIGHT, _KEY, _FOUND, _FIELDS = range(
    0, 11 * _WALKERS, _WALKERS
)


@subroutine
def _settle(walk: _Walk, cells: Cells, start: int, walkers: Ints, i: int) -> None:
    split, row = walkers[_PLACE + i], start + walkers[_ROW + i] // _keys_held(walk, cells)
    is_left = goes_left(walk.rules, split, any_value(cells, row, walk.rules.column[split]))
    walkers[(_RIGHT if is_left else _LEFT) + i] = walkers[(_LEFT if is_left else _RIGHT) + i]


@inline
def _two_nodes(nodes: Ints, indices: Ints, i: int) -> Vector:
    first, second = load(nodes, 4 * indices[i], 4), load(nodes, 4 * indices[i + 4], 4)
    return shuffle(first, second, 0, 1, 2, 3, 4, 5, 6, 7)


@inline
def _fetch_nodes(nodes: Ints, walkers: Ints, i: int) -> None:
    """Eight walkers' nodes, transposed into their fields."""
    indices = walkers[_INDEX + i :]
    a, b = _two_nodes(nodes, indices, 0), _two_nodes(nodes, indices, 1)
    c, d = _two_nodes(nodes, indices, 2), _two_nodes(nodes, indices, 3)
    ab, cd = shuffle(a, b, 0, 8, 1, 9, 4, 12, 5, 13), shuffle(c, d, 0, 8, 1, 9, 4, 12, 5, 13)
    test = shuffle(ab, cd, 2, 3, 10, 11, 6, 7, 14, 15)
    store(walkers, _LIMIT + i, shuffle(ab, cd, 0, 1, 8, 9, 4, 5, 12, 13))
    store(walkers, _TEST + i, test)
    store(walkers, _INDEX + i, load(walkers, _ROW + i, 8) + (test >> 2))
    ab, cd = shuffle(a, b, 2, 10, 3, 11, 6, 14, 7, 15), shuffle(c, d, 2, 10, 3, 11, 6, 14, 7, 15)
    store(walkers, _LEFT + i, shuffle(ab, cd, 0, 1, 8, 9, 4, 5, 12, 13))
    store(walkers, _RIGHT + i, shuffle(ab, cd, 2, 3, 10, 11, 6, 7, 14, 15))


@subroutine
def _read_keys(keyed: KeyedNodes, cells: Cells, start: int, walkers: Ints, count: int) -> None:
    values = on_stack(_WALKERS, np.float64)
    for i in range(count):
        slot = walkers[_TEST + i] >> 2
        values[i] = dense_value(cells, start + walkers[_ROW + i], keyed.slot_column[slot])
        walkers[_KEY + i] = keyed.slot_codes[slot]
    for i in range(0, count, 8):
        store(walkers, _KEY + i, keys_of(load(values, i, 8), load(walkers, _KEY + i, 8)))


@subroutine
def _search_tables(sets: Ints, walkers: Ints, count: int) -> None:
    """A walker whose node is a hash table gets the answer as its right or left child."""
    for i in range(0, count, 8):
        table = -1 - load(walkers, _LIMIT + i, 8)
        has_table = (load(walkers, _TEST + i, 8) & CATEGORICAL > 0) & (table >= 0)
        bucket = (table >> 5) + bucket_of(load(walkers, _KEY + i, 8), (1 << (table & 31)) - 1)
        store(walkers, _FOUND + i, where(has_table, bucket * BUCKET, 0))
    for i in range(count):
        walkers[_FOUND + i] = lane_bits(load(sets, walkers[_FOUND + i], 8) == walkers[_KEY + i])
    for i in range(0, count, 8):
        test, limit = load(walkers, _TEST + i, 8), load(walkers, _LIMIT + i, 8)
        has_table = (test & CATEGORICAL > 0) & (limit < 0)
        goes_right = smaller(load(walkers, _FOUND + i, 8), 1) == test & MISSING_LEFT
        left, right = load(walkers, _LEFT + i, 8), load(walkers, _RIGHT + i, 8)
        store(walkers, _LEFT + i, where(has_table & goes_right, right, left))


@subroutine
def _step(walk: _Walk, cells: Cells, start: int, keys: Ints, walkers: Ints, count: int) -> None:
    """Move each walker down one level, in short loops that each wait for one load at most."""
    nodes, sets, count = walk.keyed.nodes, walk.keyed.sets, count + 7 & -8
    for i in range(0, count, 8):
        _fetch_nodes(nodes, walkers, i)
    is_lazy = _keys_held(walk, cells) == 1
    if is_lazy:
        _read_keys(walk.keyed, cells, start, walkers, count)
    for i in range(0, 0 if is_lazy else count, 8):
        store(walkers, _KEY + i, gather(keys, walkers, _INDEX + i, 8))
    for i in range(0, count if len(sets) > BUCKET else 0, 8):
        limit = load(walkers, _LIMIT + i, 8)
        has_bits = (load(walkers, _TEST + i, 8) & CATEGORICAL > 0) & (limit > 0)
        store(walkers, _INDEX + i, where(has_bits, limit + (load(walkers, _KEY + i, 8) >> 5), 0))
    if walk.has_tables:
        _search_tables(sets, walkers, count)
    for i in range(0, count, 8):
        key, limit = load(walkers, _KEY + i, 8), load(walkers, _LIMIT + i, 8)
        test, place = load(walkers, _TEST + i, 8), load(walkers, _PLACE + i, 8)
        is_number = test & CATEGORICAL == 0
        goes_right = (key > limit) & ((key < MISSING_KEY) | (test & MISSING_LEFT == 0))
        if len(sets) > BUCKET:
            bit = gather(sets, walkers, _INDEX + i, 8) >> (key & 31) & 1
            goes_right = (goes_right & is_number) | (bit > 0)
        undecided = lane_bits((key == limit | 1) & is_number & (place >= 0))
        while rarely(undecided != 0):
            _settle(walk, cells, start, walkers, i + trailing_zeros(undecided))
            undecided &= undecided - 1
        child = where(goes_right, load(walkers, _RIGHT + i, 8), load(walkers, _LEFT + i, 8))
        place = where(place < 0, place, child)
        store(walkers, _PLACE + i, place)
        store(walkers, _INDEX + i, larger(place, 0))


@inline
def _retire(walkers: Ints, count: int, places: Ints) -> int:
    """Report the walkers that have reached a leaf, and move others into their slots."""
    for first in range((count - 1) & -32, -1, -32):
        done = (
            lane_bits(load(walkers, _PLACE + first, 32) < 0) & (1 << smaller(count - first, 32)) - 1
        )
        while done:
            i = bit_length(done) - 1
            done, i, count = done ^ 1 << i, first + i, count - 1
            places[walkers[_NAME + i]] = walkers[_PLACE + i]
            for field in range(_PLACE, _LIMIT, _WALKERS):
                walkers[field + i] = walkers[field + count]
    return count


@inline
def _add_values(
    place: Ints, weight: float, values: Floats, width: int, out: Floats, stride: int
) -> None:
    if width == 1:
        for row in range(len(place)):
            out[row * stride] += weight * values[~place[row]]
    else:
        for lane in range(0, width, 4):
            for row in range(len(place)):
                leaf, cell = load(values, ~place[row] * width + lane, 4), row * stride + lane
                store(out, cell, load(out, cell, 4) + leaf * weight)


@subroutine
def _walk_block(
    walk: _Walk, cells: Cells, start: int, n_rows: int, scratch: Floats, n_classes: int,
    out: Floats, labels: Ints,
) -> None:  # fmt: skip
    keyed, n_trees, stride, n_held = (
        walk.keyed,
        len(walk.weight),
        walk.totals.stride,
        _keys_held(walk, cells),
    )
    sums, keys = scratch[: n_rows * stride], view(scratch[n_rows * stride :], np.int32)
    places, row_bits = keys[n_rows * n_held :], bit_length(n_rows - 1)
    if n_held > 1:
        _fill_keys(keyed, cells, start, n_rows, keys)
    for i in range(len(sums)):
        sums[i] = 0.0
    walkers = on_stack(_FIELDS, np.int32)
    for i in range(_LIMIT):
        walkers[i] = 0
    # Between looks for walkers that have finished: more in deeper trees.
    n_steps = smaller(bit_length(len(keyed.nodes) // n_trees) // 3, 4) + (len(keyed.nodes) > 0)
    n_steps = smaller(n_steps, 2) if n_held == 1 else n_steps  # An idle step reads the table.
    group = larger(_GROUP >> row_bits, 1)
    for first in range(0, n_trees, group):
        n_members = smaller(group, n_trees - first)
        member = row = count = 0
        while member < n_members or count > 0:
            while member < n_members and count < _WALKERS:
                root = keyed.tree_table[2 * (first + member)]
                n_new = smaller(_WALKERS - count, n_rows - row)
                for i in range(n_new):
                    new = walkers[count + i :]
                    new[_PLACE], new[_INDEX] = root, larger(root, 0)
                    new[_ROW], new[_NAME] = (row + i) * n_held, (member << row_bits) + row + i
                count, row = count + n_new, row + n_new
                if row == n_rows:
                    member, row = member + 1, 0
            for _ in range(n_steps):
                _step(walk, cells, start, keys, walkers, count)
            count = _retire(walkers, count, places)
        for tree in range(first, first + n_members):
            place = places[(tree - first) << row_bits :][:n_rows]
            if len(labels) > 0:
                for row in range(n_rows):
                    labels[row * n_trees + tree] = ~place[row]
            else:
                own = sums[keyed.tree_table[2 * tree + 1] :]
                _add_values(place, walk.weight[tree], walk.values, walk.width, own, stride)
    if len(out) > 0:
        finish_rows(walk.totals, sums, n_classes, out)


@kernel
def _walk_rows(
    walk: _Walk, cells: Cells, start: int, n_rows: int, scratch: Floats, n_classes: int,
    out: Floats, labels: Int32s,
) -> None:  # fmt: skip
    """Small trees all stay in the cache, beside a few rows. A large one stays for all the rows."""
    step = _CACHED_ROWS if len(walk.keyed.nodes) < 4 * _CACHED_SPLITS else n_rows
    for row in range(0, n_rows, step):
        own_out, own_labels = out[len(out) // n_rows * row :], labels[len(labels) // n_rows * row :]
        count = smaller(step, n_rows - row)
        _walk_block(walk, cells, start + row, count, scratch, n_classes, own_out, own_labels)
