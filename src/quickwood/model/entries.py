"""Reads leaf values in either form that trees hold them in: a full table, or its entries."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from quickwood.model.trees import Trees, runs
from quickwood.runtime.arrays import Floats, Int32s, Int64s, Ints
from quickwood.runtime.jit import inline


class Entries(NamedTuple):
    """A table without its zeros. Row `r` has the entries from `start[r]` to `start[r + 1]`."""

    start: Int64s
    output: Int32s  # Ascending within a row.
    value: Floats

    @property
    def row(self) -> Ints:
        """The row that each entry is in."""
        return np.repeat(np.arange(len(self.start) - 1), np.diff(self.start))

    def table(self, rows: Ints, width: int) -> Floats:
        """These rows in full, with shape (rows, width)."""
        counts = self.start[rows + 1] - self.start[rows]
        chosen, table = runs(self.start[rows], counts), np.zeros((len(rows), width))
        table[np.repeat(np.arange(len(rows)), counts), self.output[chosen]] = self.value[chosen]
        return table


NO_ENTRIES = Entries(np.zeros(1, np.int64), np.zeros(0, np.int32), np.zeros(0))


@inline
def add_row(entries: Entries, row: int, weight: float, sums: Floats) -> None:
    """Add a row of the table, times `weight`, to `sums`."""
    for entry in range(entries.start[row], entries.start[row + 1]):
        sums[entries.output[entry]] += weight * entries.value[entry]


def _from_counts(counts: Ints, output: Ints, value: Floats) -> Entries:
    return Entries(np.append(0, np.cumsum(counts, dtype=np.int64)), output.astype(np.int32), value)


def entries_of(trees: Trees) -> Entries:
    """The non-zero leaf values, by the rows that `leaf_value` names."""
    if trees.is_sparse:
        return _from_counts(trees.entry_count, trees.entry_output, trees.entry_value)
    is_set = trees.values != 0
    return _from_counts(is_set.sum(axis=1), np.nonzero(is_set)[1], trees.values[is_set])


def value_table(trees: Trees, rows: Ints) -> Floats:
    """Some of the rows that `leaf_value` names, in full."""
    if trees.is_sparse:
        return entries_of(trees).table(rows, trees.values.shape[1])
    return trees.values[rows]


def vote_entries(shares: Entries, output_sizes: Sequence[int]) -> Entries:
    """For each row and target, a 1 for the first class that has the largest share."""
    n_rows, n_targets, ends = len(shares.start) - 1, len(output_sizes), np.cumsum(output_sizes)
    ballot = shares.row * n_targets + np.searchsorted(ends, shares.output, "right")
    largest = np.zeros(n_rows * n_targets)
    np.maximum.at(largest, ballot, shares.value)
    leading = np.flatnonzero(shares.value == largest[ballot])
    first = leading[np.diff(ballot[leading], prepend=-1) > 0]
    winners = np.tile(ends - output_sizes, n_rows)
    winners[ballot[first]] = shares.output[first]
    return _from_counts(np.full(n_rows, n_targets), winners, np.ones(len(winners)))
