"""Splits a table that no one process holds, by a rule that any part of it can apply alone.

A `Splitter` studies a sample. The rule then gives each row a place, which is its time or a random
number, and a fold holds out a span of places.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from quickwood.data.copies import row_hashes
from quickwood.runtime.arrays import Array, Floats, Ints, Matrix
from quickwood.selection.splits import Splitter
from quickwood.selection.time_order import TimeOrder, column_times


class FoldRule(NamedTuple):
    """Holds out the places from `start` up to `stop`."""

    start: float
    stop: float
    trains_on_later: bool
    # Rows are always trained on if `kinds_of` their targets is one of the `spared`.
    spared: tuple[int, ...] = ()
    kinds_of: Callable[[Floats], Array | None] | None = None

    def sides(self, places: Floats, targets: Floats) -> tuple[Array, Array]:
        """Which of these rows are trained on, and which are held out."""
        is_held_out = (self.start <= places) & (places < self.stop)
        is_trained = ~is_held_out if self.trains_on_later else places < self.start
        if self.kinds_of is None or (kinds := self.kinds_of(targets)) is None:
            return is_trained, is_held_out
        is_spared = np.isin(kinds, self.spared)
        return is_trained | is_spared, is_held_out & ~is_spared


@dataclasses.dataclass(frozen=True)
class SplitRule:
    """Rows are known by their `firsts`: the number in the table of each, or of its original."""

    seed: int
    is_ordered: bool = False
    time_column: int | None = None  # Without one, rows in order go by their numbers.
    reason: str = Splitter.reason

    @classmethod
    def like(cls, splitter: Splitter, seed: int) -> "SplitRule":
        """The rule for a whole table, of which the `splitter` has studied a sample."""
        order = splitter.order
        return cls(seed, order is not None, order.column if order else None, splitter.reason)

    def places(self, matrix: Matrix, firsts: Ints, groups: Ints | None) -> Floats:
        """Equal for copies, and at random also within a group. `groups` are below 2**52."""
        if not self.is_ordered:
            keys = (firsts if groups is None else groups) + self.seed
            return row_hashes(keys.astype(np.float64)[:, None]) / 2.0**63
        if self.time_column is None:
            return firsts.astype(np.float64)
        return column_times(matrix[:, self.time_column])

    def splitter(self, places: Floats, targets: Floats, essential: Ints | None) -> Splitter:
        """A `Splitter` that follows the rule on some rows that one process has gathered."""
        if self.is_ordered:
            order = TimeOrder(places, self.time_column, self.reason)
            return Splitter(targets, essential, order=order, reason=self.reason)
        _, units = np.unique(places, return_inverse=True)
        groups = units if units.max() + 1 < len(units) else None
        return Splitter(targets, essential, groups=groups, reason=self.reason)

    def folds(self, sample: Floats, n_folds: int, share: float) -> list[FoldRule]:
        """Up to `n_folds` that each hold out a `share`, given the places of a sample of rows."""
        if not self.is_ordered and share * len(sample) < 100 < len(np.unique(sample)):
            # So few of the sample would misjudge the span, and random places are spread evenly.
            starts = (1 - share * np.arange(n_folds, 0, -1)).tolist()
        else:
            splitter = Splitter(sample, order=TimeOrder(sample, None, self.reason))
            starts = [sample[fold.held_out].min() for fold in splitter.folds(n_folds, 0, share)]
        stops = [*starts[1:], np.inf]
        return [FoldRule(*span, not self.is_ordered) for span in zip(starts, stops, strict=False)]


def fold_edges(sample: Floats, n_folds: int) -> Floats:
    """`np.searchsorted` in these gives every place a fold, as `Splitter.fold_numbers` does."""
    return np.sort(sample)[np.arange(1, n_folds) * len(sample) // n_folds]
