"""Walks rows down trees of any size.

Many (tree, row) pairs step together, so that their cache misses overlap and no branch depends on
the data. Values and thresholds are compared as 32-bit keys; the rare pair that keys cannot tell
apart is settled in float64.
"""

from typing import NamedTuple

import numpy as np

from quickwood.data.cells import Cells, any_value, dense_value, is_sparse, stored_value
from quickwood.model.trees import (
    CATEGORICAL,
    MISSING_LEFT,
    Rules,
    Trees,
    goes_left,
    root_of,
    rules_of,
)
from quickwood.runtime.arrays import Floats, Ints
from quickwood.runtime.jit import FixedTypes, inline, kernel, subroutine
from quickwood.runtime.machine import bit_length, rarely, trailing_zeros
from quickwood.runtime.span import on_stack
from quickwood.runtime.vectors import (
    Vector,
    convert,
    gather,
    lane_bits,
    larger,
    load,
    reinterpret,
    shuffle,
    smaller,
    store,
    where,
)

_WALKERS = 128
_GROUP = 1024  # With fewer rows than this, several trees are walked at once.
_MISSING_KEY = 2**31 - 1
_UNDECIDED = 1  # The key in slot 0. It is odd, so a node that tests it is settled exactly.


class Walk(NamedTuple):
    """A node is four int32: key, `slot << 2 | flags`, left and right.

    A child below zero is the complement of the leaf's label. A slot is a column of the block of
    keys. A category's key is its code plus 1, and a category node's key is the word of
    `right_bits` where its bits start. Word 0 is empty.
    """

    nodes: Ints
    tree_table: Ints  # Two a tree: its root and its first output.
    slots: Ints  # Two a slot: its column, and its number of codes or 0.
    column_slots: Ints  # Two a column: its slot as a number and as a category, or 0.
    right_bits: Ints


@inline
def _number_key(value: float) -> int:
    """An order-preserving key. An even key is one number; an odd key is all between two such."""
    rounded = np.float32(value + 0.0)
    bits = convert(reinterpret(rounded, np.int32), np.int64)
    key = (bits ^ (bits >> 63 & 0x7FFFFFFF)) - (rounded > value) | (rounded != value)
    return where(value == value, key, _MISSING_KEY)


@inline
def _key(value: float, n_codes: int) -> int:
    if n_codes == 0:
        return _number_key(value)
    return int(where((value >= 0) & (value < n_codes), value + 1, 0.0))


@kernel
def _count_codes(trees: Trees, n_codes: Ints) -> None:
    """Two a column: 1 if it is split as a number, and the codes that its category sets span."""
    for split in range(len(trees.column)):
        place, count = 2 * trees.column[split], 1
        if trees.flags[split] & CATEGORICAL:
            place, number = place + 1, int(trees.threshold[split])
            if trees.set_start[number + 1] > trees.set_start[number]:
                count = trees.set_codes[trees.set_start[number + 1] - 1] + 1
        n_codes[place] = larger(n_codes[place], count)


@inline
def _add_category_bits(trees: Trees, split: int, n_codes: int, start: int, bits: Ints) -> int:
    """Write which keys go right, if there is room. Returns the words needed, or 0 if too many."""
    number = int(trees.threshold[split])
    codes = trees.set_codes[trees.set_start[number] : trees.set_start[number + 1]]
    n_words = (n_codes + 32) >> 5
    if n_words > 32 + 8 * len(codes) or start + n_words >= 2**26:
        return 0
    if start + n_words <= len(bits):
        for word in range(start, start + n_words):
            bits[word] = (trees.flags[split] & MISSING_LEFT) - 1
        for i in range(len(codes)):
            bits[start + ((codes[i] + 1) >> 5)] ^= 1 << ((codes[i] + 1) & 31)
    return n_words


@inline
def _link(trees: Trees, tree: int, child: int, label_values: bool) -> int:
    first = trees.split_start[tree]
    if child >= 0:
        return first + child
    return ~trees.leaf_value[first + tree + ~child] if label_values else child


@kernel
def _fill_nodes(trees: Trees, walk: Walk, label_values: bool) -> int:
    n_words = 1
    for tree in range(len(trees.weight)):
        walk.tree_table[2 * tree] = _link(trees, tree, root_of(trees, tree), label_values)
        walk.tree_table[2 * tree + 1] = trees.output[tree]
        for split in range(trees.split_start[tree], trees.split_start[tree + 1]):
            flags = trees.flags[split] & (MISSING_LEFT | CATEGORICAL)
            slot = walk.column_slots[2 * trees.column[split] + (flags >> 1)]
            key = _number_key(trees.threshold[split])
            if flags & CATEGORICAL:
                n_codes = walk.slots[2 * slot + 1]
                added = _add_category_bits(trees, split, n_codes, n_words, walk.right_bits)
                key = n_words
                n_words += added
                if added == 0:
                    key, slot, flags = _UNDECIDED, 0, 0
            walk.nodes[4 * split], walk.nodes[4 * split + 1] = key, slot << 2 | flags
            for side in range(2):
                child = trees.children[2 * split + side]
                walk.nodes[4 * split + 2 + side] = _link(trees, tree, child, label_values)
    return n_words


class Walker:
    """Labels a leaf by its row of `values`, or else by its number within its tree."""

    def __init__(self, trees: Trees, n_columns: int, label_values: bool) -> None:
        n_codes = np.zeros(2 * n_columns, np.int32)
        _count_codes(trees, n_codes)
        used = np.flatnonzero(n_codes)
        column_slots = np.zeros_like(n_codes)
        column_slots[used] = np.arange(1, len(used) + 1)
        slots = np.zeros((len(used) + 1, 2), np.int32)
        slots[1:, 0], slots[1:, 1] = used // 2, n_codes[used] * (used % 2)
        nodes = np.empty((len(trees.column), 4), np.int32)
        tree_table = np.empty((len(trees.weight), 2), np.int32)
        walk = Walk(nodes, tree_table, slots, column_slots, np.zeros(1, np.int32))
        n_words = _fill_nodes(trees, walk, label_values)
        if n_words > 1:
            walk = walk._replace(right_bits=np.zeros(n_words, np.int32))
            _fill_nodes(trees, walk, label_values)
        self._model = walk, rules_of(trees), trees.weight
        self._walk_rows = FixedTypes(_walk_rows)
        self.n_slots = len(slots)

    def run(
        self, start: int, stop: int, cells: Cells, values: Floats, out: Floats, labels: Ints
    ) -> None:
        """For these rows, add the leaves' `values` to `out`, or if given fill `labels` instead."""
        scratch = np.empty((stop - start) * (self.n_slots + 1) + _GROUP, np.int32)
        walk, rules, weight = self._model
        self._walk_rows.call((
            walk, rules, weight, cells, start, stop, scratch,
            values, values.shape[1], out, out.shape[1], labels,
        ))  # fmt: skip


@subroutine
def _fill_keys(walk: Walk, cells: Cells, start: int, n_rows: int, keys: Ints) -> None:
    n_slots = len(walk.slots) >> 1
    for row in range(n_rows):
        row_keys = keys[row * n_slots :]
        row_keys[0] = _UNDECIDED
        if is_sparse(cells):
            for slot in range(1, n_slots):
                row_keys[slot] = smaller(walk.slots[2 * slot + 1], 1)
            for entry in range(cells.row_start[start + row], cells.row_start[start + row + 1]):
                for kind in range(2):
                    slot = walk.column_slots[2 * cells.columns[entry] + kind]
                    if slot > 0:
                        row_keys[slot] = _key(stored_value(cells, entry), walk.slots[2 * slot + 1])
        else:
            for slot in range(1, n_slots):
                value = dense_value(cells, start + row, walk.slots[2 * slot])
                row_keys[slot] = _key(value, walk.slots[2 * slot + 1])


# Fields of the walkers, as offsets into one array. `_PLACE` is a node, and in the end a leaf;
# `_ROW` is where the row's keys start, and `_NAME` where the leaf is reported.
_PLACE, _ROW, _NAME, _INDEX, _LIMIT, _TEST, _LEFT, _RIGHT, _KEY, _FIELDS = range(
    0, 10 * _WALKERS, _WALKERS
)


@subroutine
def _settle(walk: Walk, rules: Rules, cells: Cells, start: int, walkers: Ints, i: int) -> None:
    split, row = walkers[_PLACE + i], start + walkers[_ROW + i] // (len(walk.slots) >> 1)
    is_left = goes_left(rules, split, any_value(cells, row, rules.column[split]))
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
def _step(
    walk: Walk, rules: Rules, cells: Cells, start: int, keys: Ints, walkers: Ints, count: int
) -> None:
    """Move each walker down one level, in short loops that each wait for one load at most."""
    nodes, right_bits = walk.nodes, walk.right_bits
    for i in range(0, count, 8):
        _fetch_nodes(nodes, walkers, i)
    for i in range(0, count, 8):
        key = gather(keys, walkers, _INDEX + i, 8)
        store(walkers, _KEY + i, key)
        is_category = load(walkers, _TEST + i, 8) & CATEGORICAL > 0
        store(walkers, _INDEX + i, where(is_category, load(walkers, _LIMIT + i, 8) + (key >> 5), 0))
    for i in range(0, count, 8):
        key, limit = load(walkers, _KEY + i, 8), load(walkers, _LIMIT + i, 8)
        test, place = load(walkers, _TEST + i, 8), load(walkers, _PLACE + i, 8)
        is_number = test & CATEGORICAL == 0
        goes_right = (key > limit) & ((key < _MISSING_KEY) | (test & MISSING_LEFT == 0))
        if len(right_bits) > 1:
            bit = gather(right_bits, walkers, _INDEX + i, 8) >> (key & 31) & 1
            goes_right = (goes_right & is_number) | (bit > 0)
        undecided = lane_bits((key == limit | 1) & is_number & (place >= 0))
        while rarely(undecided != 0):
            _settle(walk, rules, cells, start, walkers, i + trailing_zeros(undecided))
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


@kernel
def _walk_rows(
    walk: Walk, rules: Rules, weight: Floats, cells: Cells, start: int, stop: int, scratch: Ints,
    values: Floats, width: int, out: Floats, stride: int, labels: Ints,
) -> None:  # fmt: skip
    n_rows, n_trees = stop - start, len(weight)
    n_keys, row_bits = n_rows * (len(walk.slots) >> 1), bit_length(n_rows - 1)
    keys, places, n_slots = scratch[:n_keys], scratch[n_keys:], len(walk.slots) >> 1
    _fill_keys(walk, cells, start, n_rows, keys)
    walkers = on_stack(_FIELDS, np.int32)
    for i in range(_LIMIT):
        walkers[i] = 0
    # Between looks for walkers that have finished: more in deeper trees.
    n_steps = smaller(bit_length(len(walk.nodes) // n_trees) // 3, 4) + (len(walk.nodes) > 0)
    group = larger(_GROUP >> row_bits, 1)
    for first in range(0, n_trees, group):
        n_members = smaller(group, n_trees - first)
        member = row = count = 0
        while member < n_members or count > 0:
            while member < n_members and count < _WALKERS:
                root = walk.tree_table[2 * (first + member)]
                n_new = smaller(_WALKERS - count, n_rows - row)
                for i in range(n_new):
                    new = walkers[count + i :]
                    new[_PLACE], new[_INDEX] = root, larger(root, 0)
                    new[_ROW], new[_NAME] = (row + i) * n_slots, (member << row_bits) + row + i
                count, row = count + n_new, row + n_new
                if row == n_rows:
                    member, row = member + 1, 0
            for _ in range(n_steps):
                _step(walk, rules, cells, start, keys, walkers, count)
            count = _retire(walkers, count, places)
        for tree in range(first, first + n_members):
            place = places[(tree - first) << row_bits :][:n_rows]
            if len(labels) > 0:
                for row in range(n_rows):
                    labels[(start + row) * n_trees + tree] = ~place[row]
            else:
                sums = out[start * stride + walk.tree_table[2 * tree + 1] :]
                _add_values(place, weight[tree], values, width, sums, stride)
