"""Adds the leaves that a block of rows has reached in one tree to the rows' sums."""

from typing import NamedTuple

import numpy as np

from quickwood.model.entries import NO_ENTRIES, Entries, add_row, table_entries
from quickwood.runtime.arrays import Floats, Int32s, Ints
from quickwood.runtime.jit import inline
from quickwood.runtime.vectors import load, store

_FEWEST_SPARSE_LANES = 8


class LeafValues(NamedTuple):
    """What each tree adds. A leaf's label is its row of `values`."""

    weight: Floats  # Of each tree.
    output: Int32s  # Each tree's first.
    values: Floats  # (labels, width).
    width: int  # 1, or a multiple of 4.
    entries: Entries  # The same table without its zeros, if that is quicker to add.


def leaf_values(weight: Floats, output: Ints, values: Floats, labels: Ints) -> LeafValues:
    """Choose how to add the values: leaves with few of many classes are added as entries.

    `labels` has each leaf's row of `values`.
    """
    width, entries = values.shape[1], NO_ENTRIES
    if width >= _FEWEST_SPARSE_LANES and len(values):
        sample = values[labels[:: 1 + len(labels) // 500]]
        if np.count_nonzero(sample) < len(sample) * (1 + width / 16):
            entries = table_entries(values)
    return LeafValues(weight, output, values, width, entries)


@inline
def add_leaves(leaves: LeafValues, tree: int, places: Ints, sums: Floats, stride: int) -> None:
    """`places` has the complement of each row's label, and a row's sums are `stride` apart."""
    weight, values, width = leaves.weight[tree], leaves.values, leaves.width
    entries, sums = leaves.entries, sums[leaves.output[tree] :]
    if width == 1:
        for row in range(len(places)):
            sums[row * stride] += weight * values[~places[row]]
    elif len(entries.value) > 0:
        for row in range(len(places)):
            add_row(entries, ~places[row], weight, sums[row * stride :])
    else:
        for lane in range(0, width, 4):
            for row in range(len(places)):
                leaf, cell = load(values, ~places[row] * width + lane, 4), row * stride + lane
                store(sums, cell, load(sums, cell, 4) + leaf * weight)
