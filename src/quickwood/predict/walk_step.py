"""Moves a batch of walkers one level down their trees.

A walker is one row on its way down one tree. The batch is a single int32 array that holds each
field for all the walkers together, so that eight walkers fill a vector. A step is a series of short
loops over the batch, each with at most one load that may miss the cache, so the misses overlap.
"""

from typing import NamedTuple

import numpy as np

from quickwood.data.cells import Cells, any_value, eight_stored, is_sparse, prefetch_value
from quickwood.model.trees import CATEGORICAL, MISSING_LEFT, SplitTests, goes_left
from quickwood.predict.keyed_nodes import (
    BUCKET,
    FLAG_BITS,
    HOLDS_SET,
    MISSING_KEY,
    KeyedNodes,
    bucket_of,
    keys_of,
)
from quickwood.runtime.arrays import Ints
from quickwood.runtime.jit import inline, subroutine
from quickwood.runtime.machine import rarely, trailing_zeros
from quickwood.runtime.span import on_stack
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

WALKERS = 128

# Where each field starts in the batch. These four last from one step to the next:
PLACE = 0 * WALKERS  # The node that it stands at, or the complement of its leaf's label.
ROW = 1 * WALKERS  # Where its row's keys start.
REPORT = 2 * WALKERS  # Where its leaf is to be written.
NODE = 3 * WALKERS  # The node to fetch: `PLACE`, or node 0 once that is a leaf.
# The node's four words, as `KeyedNodes` describes them:
_LIMIT, _TEST, _LEFT, _RIGHT = 4 * WALKERS, 5 * WALKERS, 6 * WALKERS, 7 * WALKERS
_KEY = 8 * WALKERS  # Of the row, in the node's slot.
_ADDRESS = 9 * WALKERS  # What the next loop is to read, of the keys or of the sets.
BATCH_SIZE = 10 * WALKERS


class Paths(NamedTuple):
    """The trees, and how the walkers get their keys."""

    keyed: KeyedNodes
    has_tables: bool  # Some category set is a hash table.
    # A few steps among many columns are quickest if each key is read when it is needed.
    reads_lazily: bool
    rules: SplitTests  # For the exact answer where keys cannot give it.


@inline
def keys_a_row(paths: Paths, cells: Cells) -> int:
    """How far apart two rows' keys are. 1 means that none are held, and `ROW` is the row itself."""
    return 1 if paths.reads_lazily and not is_sparse(cells) else paths.keyed.n_slots


@inline
def _two_nodes(nodes: Ints, numbers: Ints, i: int) -> Vector:
    first, second = load(nodes, 4 * numbers[i], 4), load(nodes, 4 * numbers[i + 4], 4)
    return shuffle(first, second, 0, 1, 2, 3, 4, 5, 6, 7)


@inline
def _fetch_nodes(nodes: Ints, batch: Ints, count: int) -> None:
    """Copy each walker's node into its fields, and set `_ADDRESS` to the key that it tests."""
    for i in range(0, count, 8):
        numbers = batch[NODE + i :]
        a, b = _two_nodes(nodes, numbers, 0), _two_nodes(nodes, numbers, 1)
        c, d = _two_nodes(nodes, numbers, 2), _two_nodes(nodes, numbers, 3)
        # Transpose eight nodes of four words into four vectors: the first two words, then the rest.
        ab, cd = shuffle(a, b, 0, 8, 1, 9, 4, 12, 5, 13), shuffle(c, d, 0, 8, 1, 9, 4, 12, 5, 13)
        test = shuffle(ab, cd, 2, 3, 10, 11, 6, 7, 14, 15)
        store(batch, _LIMIT + i, shuffle(ab, cd, 0, 1, 8, 9, 4, 5, 12, 13))
        store(batch, _TEST + i, test)
        store(batch, _ADDRESS + i, load(batch, ROW + i, 8) + (test >> FLAG_BITS))
        ab = shuffle(a, b, 2, 10, 3, 11, 6, 14, 7, 15)
        cd = shuffle(c, d, 2, 10, 3, 11, 6, 14, 7, 15)
        store(batch, _LEFT + i, shuffle(ab, cd, 0, 1, 8, 9, 4, 5, 12, 13))
        store(batch, _RIGHT + i, shuffle(ab, cd, 2, 3, 10, 11, 6, 7, 14, 15))


@inline
def _fetch_keys(keys: Ints, batch: Ints, count: int) -> None:
    """Set `_KEY` from the block's keys."""
    for i in range(0, count, 8):
        store(batch, _KEY + i, gather(keys, batch, _ADDRESS + i, 8))


@subroutine
def _make_keys(keyed: KeyedNodes, cells: Cells, start: int, batch: Ints, count: int) -> None:
    """Set `_KEY` from the dense table itself. All the cells are asked for before any is read."""
    positions, n_codes = on_stack(WALKERS, np.int64), on_stack(WALKERS, np.int32)
    for i in range(count):
        slot = batch[_TEST + i] >> FLAG_BITS
        row, column = start + batch[ROW + i], keyed.slot_column[slot]
        prefetch_value(cells, row, column)
        positions[i] = row * cells.row_stride + column * cells.column_stride
        n_codes[i] = keyed.slot_codes[slot]
    for i in range(0, count, 8):
        values = eight_stored(cells, 0, 1, positions[i:])
        store(batch, _KEY + i, keys_of(values, load(n_codes, i, 8)))


@inline
def _names_set(test: Vector) -> Vector:
    """Whether the node's limit says where in `sets` its categories are."""
    return test & (CATEGORICAL | HOLDS_SET) == CATEGORICAL


@subroutine
def _search_tables(sets: Ints, batch: Ints, count: int) -> None:
    """Decide the nodes whose set is a hash table, and leave the chosen child in `_LEFT`."""
    matches = on_stack(WALKERS, np.int32)
    for i in range(0, count, 8):
        table = -1 - load(batch, _LIMIT + i, 8)
        has_table = _names_set(load(batch, _TEST + i, 8)) & (table >= 0)
        bucket = (table >> 5) + bucket_of(load(batch, _KEY + i, 8), (1 << (table & 31)) - 1)
        store(batch, _ADDRESS + i, where(has_table, bucket * BUCKET, 0))
    for i in range(count):
        matches[i] = lane_bits(load(sets, batch[_ADDRESS + i], 8) == batch[_KEY + i])
    for i in range(0, count, 8):
        test, limit = load(batch, _TEST + i, 8), load(batch, _LIMIT + i, 8)
        has_table = _names_set(test) & (limit < 0)
        # The set goes the opposite way to missing values.
        goes_right = smaller(load(matches, i, 8), 1) == test & MISSING_LEFT
        left, right = load(batch, _LEFT + i, 8), load(batch, _RIGHT + i, 8)
        store(batch, _LEFT + i, where(has_table & goes_right, right, left))


@inline
def _locate_bits(batch: Ints, count: int) -> None:
    """Set `_ADDRESS` to the word with the key's bit, or to a zero word if the node has no bits."""
    for i in range(0, count, 8):
        limit = load(batch, _LIMIT + i, 8)
        has_bits = _names_set(load(batch, _TEST + i, 8)) & (limit > 0)
        store(batch, _ADDRESS + i, where(has_bits, limit + (load(batch, _KEY + i, 8) >> 5), 0))


@subroutine
def _settle(paths: Paths, cells: Cells, start: int, batch: Ints, i: int) -> None:
    """Decide one walker's node from the value itself, and make both its children the chosen one."""
    split, row = batch[PLACE + i], start + batch[ROW + i] // keys_a_row(paths, cells)
    if goes_left(paths.rules, split, any_value(cells, row, paths.rules.column[split])):
        batch[_RIGHT + i] = batch[_LEFT + i]
    else:
        batch[_LEFT + i] = batch[_RIGHT + i]


@inline
def _move_down(paths: Paths, cells: Cells, start: int, batch: Ints, count: int) -> None:
    """Set `PLACE` and `NODE` to the child that the key leads to. A walker at a leaf stays."""
    sets, has_categories = paths.keyed.sets, len(paths.rules.set_start) > 1
    for i in range(0, count, 8):
        key, limit = load(batch, _KEY + i, 8), load(batch, _LIMIT + i, 8)
        test, place = load(batch, _TEST + i, 8), load(batch, PLACE + i, 8)
        is_number = test & CATEGORICAL == 0
        goes_right = (key > limit) & ((key < MISSING_KEY) | (test & MISSING_LEFT == 0))
        if has_categories:
            bits = where(test & HOLDS_SET > 0, limit, 0)
            if len(sets) > BUCKET:
                bits |= gather(sets, batch, _ADDRESS + i, 8)
            goes_right = (goes_right & is_number) | (bits >> (key & 31) & 1 > 0)
        # An odd key stands for a range of values, which the threshold may lie within.
        undecided = lane_bits((key == limit | 1) & is_number & (place >= 0))
        while rarely(undecided != 0):
            _settle(paths, cells, start, batch, i + trailing_zeros(undecided))
            undecided &= undecided - 1
        child = where(goes_right, load(batch, _RIGHT + i, 8), load(batch, _LEFT + i, 8))
        place = where(place < 0, place, child)
        store(batch, PLACE + i, place)
        store(batch, NODE + i, larger(place, 0))


@subroutine
def step(paths: Paths, cells: Cells, start: int, keys: Ints, batch: Ints, count: int) -> None:
    """Move the first `count` walkers down one level. Their rows are counted from `start`.

    Whole vectors are moved, so the lasting fields must be valid for the unused walkers too.
    """
    keyed, count = paths.keyed, count + 7 & -8
    _fetch_nodes(keyed.nodes, batch, count)
    if keys_a_row(paths, cells) == 1:
        _make_keys(keyed, cells, start, batch, count)
    else:
        _fetch_keys(keys, batch, count)
    if paths.has_tables:
        _search_tables(keyed.sets, batch, count)
    if len(keyed.sets) > BUCKET:
        _locate_bits(batch, count)
    _move_down(paths, cells, start, batch, count)
