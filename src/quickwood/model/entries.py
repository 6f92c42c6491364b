"""Reads leaf values in either form that trees hold them in: a full table, or its entries."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from quickwood.model.outputs import class_numbers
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


def table_entries(table: Floats) -> Entries:
    """The entries of a full table."""
    is_set = table != 0
    return _from_counts(is_set.sum(axis=1), np.nonzero(is_set)[1], table[is_set])


def entries_of(trees: Trees) -> Entries:
    """The non-zero leaf values, by the rows that `leaf_value` names."""
    if trees.is_sparse:
        return _from_counts(trees.entry_count, trees.entry_output, trees.entry_value)
    return table_entries(trees.values)


def value_table(trees: Trees, rows: Ints) -> Floats:
    """Some of the rows that `leaf_value` names, in full."""
    if trees.is_sparse:
        return entries_of(trees).table(rows, trees.values.shape[1])
    return trees.values[rows]


def vote_entries(trees: Trees, output_sizes: Sequence[int]) -> Entries:
    """For each row of values and each target, a 1 for the first class with the largest share."""
    n_rows, n_targets = trees.n_value_rows, len(output_sizes)
    starts = np.cumsum([0, *output_sizes[:-1]])
    winners = np.tile(starts, n_rows)
    if trees.is_sparse:
        shares = entries_of(trees)
        ballot = shares.row * n_targets + np.searchsorted(starts, shares.output, "right") - 1
        ballots, first = np.unique(ballot, return_index=True)
        winners[ballots] = shares.output[np.lexsort((-shares.value, ballot))[first]]
    else:
        winners += class_numbers(trees.values, output_sizes).ravel()
    return _from_counts(np.full(n_rows, n_targets), winners, np.ones(len(winners)))
