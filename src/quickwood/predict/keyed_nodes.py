"""Trees as the walker reads them: 16-byte nodes that compare 32-bit keys."""

from typing import NamedTuple

import numpy as np

from quickwood.model.trees import CATEGORICAL, MISSING_LEFT, Trees, root_of
from quickwood.runtime.arrays import Float32s, Int32s, Ints, reserve
from quickwood.runtime.jit import inline, kernel, subroutine
from quickwood.runtime.machine import bit_length
from quickwood.runtime.span import on_stack
from quickwood.runtime.vectors import Vector, convert, larger, reinterpret, splat, where

MISSING_KEY = 2**31 - 1
UNDECIDED = 1  # The key in slot 0. It is odd, so a node that tests it is settled exactly.
BUCKET = 8
HOLDS_SET, FLAG_BITS = 4, 3  # A flag beside the model's two: the limit is the set itself.
_MOST_WORDS = 1 << 26
_MOST_BUCKET_BITS = 12


class KeyedNodes(NamedTuple):
    """A node is four int32: its limit, `slot << 3 | flags`, and its left and right children.

    A child below zero is the complement of a leaf's label. Each column that the trees use has a
    slot among a row's keys, and a category's key is its code plus 1. The limit is one of:

    - for a number, the key of the threshold;
    - for a category of up to 32 keys, a bit for each, set for those that go right;
    - for a larger one, the word of `sets` where such bits start;
    - where those bits would be mostly unused, the complement of `first bucket << 5 | hash bits`,
      for a hash table in `sets` of the keys in the set.
    """

    nodes: Int32s
    roots: Int32s  # Of each tree, written as a child is.
    n_slots: int
    slot_column: Int32s  # Padded to whole vectors.
    slot_codes: Int32s  # The number of its codes; 0 for numbers, and -1 in slot 0.
    column_slots: Int32s  # Two a column: its slot as a number and as a category, or 0.
    sets: Int32s  # The first bucket is empty.


@inline
def keys_of(values: Vector, n_codes: Vector) -> Vector:
    """The int32 keys of values whose slots have these `slot_codes`.

    A number's key is its float32 bits, ordered as integers. An even key stands for exactly one
    number, and an odd key for all that lie between two such. So keys compare as the numbers do,
    unless they are equal and odd. A category with no known code has key 0.
    """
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
    """Fill two counts for each column: 1 if it is split as a number, and its highest code + 1."""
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


@inline
def _codes_of(trees: Trees, split: int) -> Ints:
    number = int(trees.threshold[split])
    return trees.set_codes[trees.set_start[number] : trees.set_start[number + 1]]


@inline
def _small_set(trees: Trees, split: int) -> int:
    codes, bits = _codes_of(trees, split), (trees.flags[split] & MISSING_LEFT) - 1
    for i in range(len(codes)):
        bits ^= 2 << codes[i]
    return bits


@subroutine
def _add_set(trees: Trees, split: int, n_codes: int, start: int, sets: Ints) -> tuple[int, int]:
    """Write the split's set as bits or as a hash table from word `start`, if `sets` has room.

    Returns the node's limit and the next free word. A set that would take too much memory in both
    ways gives zeros, and its node is then always settled from the value itself.
    """
    codes, n_words = _codes_of(trees, split), (n_codes + 32) >> 5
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
def place_of(trees: Trees, tree: int, child: int, labels_values: bool) -> int:
    """A child as walkers name it: a split among all trees', or the complement of a leaf's label."""
    first = trees.split_start[tree]
    if child >= 0:
        return first + child
    return ~trees.leaf_value[first + tree + ~child] if labels_values else child


@kernel
def _fill_nodes(trees: Trees, keyed: KeyedNodes, labels_values: bool) -> tuple[int, bool]:
    """Write the nodes, and the sets if `keyed.sets` has room for them.

    Returns the words that the sets need, and whether any is a hash table.
    """
    n_words, has_tables = BUCKET, False
    for tree in range(len(trees.weight)):
        keyed.roots[tree] = place_of(trees, tree, root_of(trees, tree), labels_values)
        for split in range(trees.split_start[tree], trees.split_start[tree + 1]):
            flags = trees.flags[split] & (MISSING_LEFT | CATEGORICAL)
            slot = keyed.column_slots[2 * trees.column[split] + (flags >> 1)]
            if flags & CATEGORICAL and keyed.slot_codes[slot] < 32:
                key, flags = _small_set(trees, split), flags | HOLDS_SET
            elif flags & CATEGORICAL:
                key, end = _add_set(trees, split, keyed.slot_codes[slot], n_words, keyed.sets)
                n_words, has_tables = larger(n_words, end), has_tables or key < 0
                if end == 0:
                    key, slot, flags = UNDECIDED, 0, 0
            else:
                key = key_of(trees.threshold[split], 0)
            keyed.nodes[4 * split], keyed.nodes[4 * split + 1] = key, slot << FLAG_BITS | flags
            for side in range(2):
                child = trees.children[2 * split + side]
                keyed.nodes[4 * split + 2 + side] = place_of(trees, tree, child, labels_values)
    return n_words, has_tables


@kernel
def _fill_shares(trees: Trees, shares: Float32s) -> None:
    for tree in range(len(trees.weight)):
        first, stop = trees.split_start[tree], trees.split_start[tree + 1]
        own, leaf_rows = shares[first:stop], trees.leaf_rows[first + tree :]
        for split in range(len(own) - 1, -1, -1):
            total = 0.0
            for side in range(2):
                child = trees.children[2 * (first + split) + side]
                rows = larger(leaf_rows[larger(~child, 0)], 1)  # A converted model may have none.
                total += where(child >= 0, own[larger(child, 0)], np.float32(rows))
            own[split] = total
        for split in range(len(own) - 1, -1, -1):
            own[split] /= own[0]


def split_shares(trees: Trees) -> Float32s:
    """The share of its tree's training rows that met each split. It never grows down a path."""
    shares = np.zeros(len(trees.column), np.float32)
    _fill_shares(trees, shares)
    return shares


def keyed_nodes(trees: Trees, n_columns: int, labels_values: bool) -> tuple[KeyedNodes, bool]:
    """The trees' nodes, and whether any category set is a hash table.

    A leaf's label is its row of `values` if `labels_values`, and otherwise its number in the tree.
    """
    n_codes = np.zeros(2 * n_columns, np.int32)
    _count_codes(trees, n_codes)
    used = np.flatnonzero(n_codes > 0)
    n_slots, column_slots = len(used) + 1, np.zeros(2 * n_columns, np.int32)
    column_slots[used] = np.arange(1, n_slots)
    columns, codes = np.zeros((2, n_slots + 7), np.int32)
    columns[1:n_slots], codes[1:n_slots], codes[0] = used // 2, n_codes[used] * (used % 2), -1
    keyed = KeyedNodes(
        np.empty((len(trees.column), 4), np.int32), np.empty(len(trees.weight), np.int32),
        n_slots, columns, codes, column_slots, np.zeros(BUCKET, np.int32),
    )  # fmt: skip
    n_words, has_tables = _fill_nodes(trees, keyed, labels_values)
    if n_words > BUCKET:
        keyed = keyed._replace(sets=reserve(n_words, np.int32))
        _fill_nodes(trees, keyed, labels_values)
    return keyed, has_tables
