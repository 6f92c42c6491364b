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
from quickwood.runtime.jit import inline, kernel
from quickwood.runtime.machine import bit_length
from quickwood.runtime.span import on_stack
from quickwood.runtime.vectors import convert, larger, load, reinterpret, smaller, store, where

_WALKERS = 128
_GROUP = 1024  # With fewer rows than this, several trees are walked at once.
_MISSING_KEY = 2**31 - 1
_UNDECIDED = 1  # The key in slot 0. It is odd, so a node that tests it is settled exactly.


class Walk(NamedTuple):
    """A node is four int32: key, `slot << 2 | flags`, left and right.

    A child below zero is the complement of the leaf's label. A slot is a column of the block of
    keys. A category's key is its code plus 1, and a category node's key is where its bits start
    in `right_bits`, whose first four bits serve every numeric node.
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
                key = n_words << 5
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
        walk.right_bits[0] = 0b0010
        self._arguments = walk, rules_of(trees), trees.weight
        self.n_slots = len(slots)

    def run(
        self, cells: Cells, start: int, stop: int, values: Floats, out: Floats, labels: Ints
    ) -> None:
        """For these rows, add the leaves' `values` to `out`, or if given fill `labels` instead."""
        scratch = np.empty((stop - start) * (self.n_slots + 1) + _GROUP, np.int32)
        _walk_rows(
            *self._arguments, cells, start, stop, scratch,
            values, values.shape[1], out, out.shape[1], labels,
        )  # fmt: skip


@inline
def _fill_keys(walk: Walk, cells: Cells, start: int, n_rows: int, keys: Ints) -> bool:
    """Returns whether plain comparisons will do: there is no category or missing value."""
    n_slots = len(walk.slots) >> 1
    largest = 0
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
                        key = _key(stored_value(cells, entry), walk.slots[2 * slot + 1])
                        row_keys[slot], largest = key, larger(largest, key)
        else:
            for slot in range(1, n_slots):
                value = dense_value(cells, start + row, walk.slots[2 * slot])
                key = _key(value, walk.slots[2 * slot + 1])
                row_keys[slot], largest = key, larger(largest, key)
    return largest != _MISSING_KEY and len(walk.right_bits) == 1


class _Block(NamedTuple):
    """Walker `w` is row `w & row_mask`; `place[w]` is its node, and in the end its leaf."""

    cells: Cells
    start: int
    keys: Ints
    row_mask: int
    place: Ints


@inline
def _step(walk: Walk, rules: Rules, block: _Block, walkers: Ints, is_plain: bool) -> int:
    """Move each walker down one level, and keep those that have not reached a leaf."""
    n_slots = len(walk.slots) >> 1
    kept = 0
    for i in range(len(walkers)):
        walker = walkers[i]
        row, split = walker & block.row_mask, block.place[walker]
        node = walk.nodes[4 * split :]
        limit, test = node[0], node[1]
        key = block.keys[row * n_slots + (test >> 2)]
        side = int(key > limit)
        if not is_plain:
            side += ((key == _MISSING_KEY) & test) << 1
            bit = where(test & CATEGORICAL != 0, limit + key, side)
            side = walk.right_bits[bit >> 5] >> (bit & 31) & 1
        if key == limit | 1:
            value = any_value(block.cells, block.start + row, rules.column[split])
            side = int(not goes_left(rules, split, value))
        child = node[2 + side]
        block.place[walker], walkers[kept] = child, walker
        kept += child >= 0
    return kept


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
    block = _Block(cells, start, scratch[:n_keys], (1 << row_bits) - 1, scratch[n_keys:])
    is_plain = _fill_keys(walk, cells, start, n_rows, block.keys)
    walkers = on_stack(_WALKERS, np.int32)
    group = larger(_GROUP >> row_bits, 1)
    for first in range(0, n_trees, group):
        n_members = smaller(group, n_trees - first)
        member = row = n_walking = 0
        while member < n_members or n_walking > 0:
            while member < n_members and n_walking < _WALKERS:
                root = walk.tree_table[2 * (first + member)]
                count = smaller(_WALKERS - n_walking, n_rows - row)
                for i in range(count):
                    walker = (member << row_bits) + row + i
                    block.place[walker], walkers[n_walking + i] = root, walker
                n_walking += count if root >= 0 else 0
                row += count
                if row == n_rows:
                    member, row = member + 1, 0
            # Two calls, so that the plain loop is compiled without the other's work.
            if is_plain:
                n_walking = _step(walk, rules, block, walkers[:n_walking], True)
            else:
                n_walking = _step(walk, rules, block, walkers[:n_walking], False)
        for tree in range(first, first + n_members):
            place = block.place[(tree - first) << row_bits :][:n_rows]
            if len(labels) > 0:
                for row in range(n_rows):
                    labels[(start + row) * n_trees + tree] = ~place[row]
            else:
                sums = out[start * stride + walk.tree_table[2 * tree + 1] :]
                _add_values(place, weight[tree], values, width, sums, stride)
