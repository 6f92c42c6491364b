"""Trees as the walker reads them: 16-byte nodes that compare 32-bit keys."""

from typing import NamedTuple

import numpy as np

from quickwood.model.trees import CATEGORICAL, MISSING_LEFT, Trees, root_of
from quickwood.runtime.arrays import Int32s, Ints, reserve
from quickwood.runtime.jit import inline, kernel, subroutine
from quickwood.runtime.machine import bit_length
from quickwood.runtime.span import on_stack
from quickwood.runtime.vectors import Vector, convert, larger, reinterpret, splat, where

MISSING_KEY = 2**31 - 1
UNDECIDED = 1  # The key in slot 0. It is odd, so a node that tests it is settled exactly.
BUCKET = 8
_MOST_WORDS = 1 << 26
_MOST_BUCKET_BITS = 12


class KeyedNodes(NamedTuple):
    """A node is four int32: key, `slot << 2 | flags`, left and right.

    A child below zero is the complement of the leaf's label. A slot is a column of the block of
    keys. A category's key is its code plus 1. A category node's key is the word of `sets` where
    its bits start, which are set for the keys that go right. If those would be mostly unused, it
    is the complement of `first bucket << 5 | bits of the hash`, for a hash table of its set's keys.
    """

    nodes: Int32s
    tree_table: Int32s  # Two a tree: its root and its first output.
    n_slots: int
    slot_column: Int32s  # Padded to whole vectors.
    slot_codes: Int32s  # The number of its codes; 0 for numbers, and -1 in slot 0.
    column_slots: Int32s  # Two a column: its slot as a number and as a category, or 0.
    sets: Int32s  # The first bucket is empty.


@inline
def keys_of(values: Vector, n_codes: Vector) -> Vector:
    """A number's key keeps order. An even key is one number; an odd key is all between two such."""
    rounded = convert(values + 0.0, np.float32)
    bits, back = reinterpret(rounded, np.int32), convert(rounded, np.float64)
    key = (bits ^ (bits >> 31 & 0x7FFFFFFF)) - convert(back > values, np.int32)
    key |= convert((back > values) | (back < values), np.int32)
    is_code = (values >= 0) & (values < convert(n_codes, np.float64))
    code = convert(where(is_code, values + 1, 0.0), np.int32)
    key = where(n_codes > 0, code, where(values == values, key, MISSING_KEY))
    return where(n_codes < 0, UNDECIDED, key)


@subroutine
def key_of(value: float, n_codes: int) -> int:
    return keys_of(splat(value, 2), splat(np.int32(n_codes), 2))[0]


@inline
def bucket_of(key: Vector, mask: Vector) -> Vector:
    return key * 0x61C88647 >> 16 & mask


@kernel
def _count_codes(trees: Trees, n_codes: Int32s) -> None:
    """Two a column: 1 if it is split as a number, and the codes that its category sets span."""
    for split in range(len(trees.column)):
        place, count = 2 * trees.column[split], 1
        if trees.flags[split] & CATEGORICAL:
            place, number = place + 1, int(trees.threshold[split])
            if trees.set_start[number + 1] > trees.set_start[number]:
                count = trees.set_codes[trees.set_start[number + 1] - 1] + 1
        n_codes[place] = larger(n_codes[place], count)


@inline
def _bucket_bits(codes: Ints) -> int:
    """The fewest bits of the hash at which no bucket overflows, or -1 if that takes too many."""
    counts, least = on_stack(4096, np.int32), bit_length(larger(len(codes) - 1, 0) // BUCKET)
    for bits in range(least, min(least + 4, _MOST_BUCKET_BITS + 1)):
        fullest = 0
        for bucket in range(1 << bits):
            counts[bucket] = 0
        for i in range(len(codes)):
            bucket = bucket_of(codes[i] + 1, (1 << bits) - 1)
            counts[bucket] += 1
            fullest = larger(fullest, counts[bucket])
        if fullest <= BUCKET:
            return bits
    return -1


@subroutine
def _add_set(trees: Trees, split: int, n_codes: int, start: int, sets: Ints) -> tuple[int, int]:
    """Write it, if there is room. Returns the node's key and the next free word, or zeros."""
    number = int(trees.threshold[split])
    codes = trees.set_codes[trees.set_start[number] : trees.set_start[number + 1]]
    n_words = (n_codes + 32) >> 5
    bits = _bucket_bits(codes) if n_words > 4 * (BUCKET + len(codes)) else -1
    if bits >= 0:
        start, n_words = start + BUCKET - 1 & -BUCKET, BUCKET << bits
    if n_words > 32 + 16 * len(codes) or start + n_words >= _MOST_WORDS:
        return 0, 0
    if start + n_words <= len(sets):
        for word in range(start, start + n_words):
            sets[word] = -1 if bits >= 0 else (trees.flags[split] & MISSING_LEFT) - 1
        for i in range(len(codes)):
            key = codes[i] + 1
            if bits < 0:
                sets[start + (key >> 5)] ^= 1 << (key & 31)
                continue
            word = start + BUCKET * bucket_of(key, (1 << bits) - 1)
            while sets[word] >= 0:
                word += 1
            sets[word] = key
    return start if bits < 0 else ~(start // BUCKET << 5 | bits), start + n_words


@inline
def _link(trees: Trees, tree: int, child: int, label_values: bool) -> int:
    first = trees.split_start[tree]
    if child >= 0:
        return first + child
    return ~trees.leaf_value[first + tree + ~child] if label_values else child


@kernel
def _fill_nodes(trees: Trees, keyed: KeyedNodes, label_values: bool) -> tuple[int, bool]:
    """Returns the words that the sets need, and whether any is a hash table."""
    n_words, has_tables = BUCKET, False
    for tree in range(len(trees.weight)):
        keyed.tree_table[2 * tree] = _link(trees, tree, root_of(trees, tree), label_values)
        keyed.tree_table[2 * tree + 1] = trees.output[tree]
        for split in range(trees.split_start[tree], trees.split_start[tree + 1]):
            flags = trees.flags[split] & (MISSING_LEFT | CATEGORICAL)
            slot = keyed.column_slots[2 * trees.column[split] + (flags >> 1)]
            if flags & CATEGORICAL:
                key, end = _add_set(trees, split, keyed.slot_codes[slot], n_words, keyed.sets)
                n_words, has_tables = larger(n_words, end), has_tables or key < 0
                if end == 0:
                    key, slot, flags = UNDECIDED, 0, 0
            else:
                key = key_of(trees.threshold[split], 0)
            keyed.nodes[4 * split], keyed.nodes[4 * split + 1] = key, slot << 2 | flags
            for side in range(2):
                child = trees.children[2 * split + side]
                keyed.nodes[4 * split + 2 + side] = _link(trees, tree, child, label_values)
    return n_words, has_tables


@kernel
def _count_steps(trees: Trees, depths: Int32s) -> float:
    total = 0.0
    for tree in range(len(trees.weight)):
        first, weight, steps = trees.split_start[tree], 0.0, 0.0
        for split in range(first, trees.split_start[tree + 1]):
            for side in range(2):
                child = trees.children[2 * split + side]
                if child >= 0:
                    depths[first + child] = depths[split] + 1
                else:
                    rows = trees.leaf_rows[first + tree + ~child] + 1.0
                    weight, steps = weight + rows, steps + rows * (depths[split] + 1)
        total += steps / larger(weight, 1.0)
    return total


def mean_steps(trees: Trees) -> float:
    """How many splits a typical row meets in all the trees."""
    return _count_steps(trees, np.zeros(len(trees.column), np.int32))


def keyed_nodes(trees: Trees, n_columns: int, label_values: bool) -> tuple[KeyedNodes, bool]:
    """Also whether there are hash tables. A leaf's label is its row of `values`, or its number."""
    n_codes = np.zeros(2 * n_columns, np.int32)
    _count_codes(trees, n_codes)
    used = np.flatnonzero(n_codes > 0)
    n_slots, column_slots = len(used) + 1, np.zeros(2 * n_columns, np.int32)
    column_slots[used] = np.arange(1, n_slots)
    columns, codes = np.zeros((2, n_slots + 7), np.int32)
    columns[1:n_slots], codes[1:n_slots], codes[0] = used // 2, n_codes[used] * (used % 2), -1
    keyed = KeyedNodes(
        np.empty((len(trees.column), 4), np.int32), np.empty((len(trees.weight), 2), np.int32),
        n_slots, columns, codes, column_slots, np.zeros(BUCKET, np.int32),
    )  # fmt: skip
    n_words, has_tables = _fill_nodes(trees, keyed, label_values)
    if n_words > BUCKET:
        keyed = keyed._replace(sets=reserve(n_words, np.int32))
        _fill_nodes(trees, keyed, label_values)
    return keyed, has_tables
