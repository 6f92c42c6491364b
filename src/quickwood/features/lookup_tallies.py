"""Learns the lookups of `lookup_choice.py` from a table in parts, whose tallies add up.

A cell is the rows that have one key and are in one fold. All its rows get one out-of-fold value.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from quickwood.features.lookup import Lookup
from quickwood.features.lookup_choice import (
    FOLDS,
    LEAST_WEIGHT,
    digits_of,
    shrunk_means,
    statistic_targets,
)
from quickwood.runtime.arrays import Array, Floats, Ints

Sources = tuple[int, ...]


class Tally(NamedTuple):
    """The sums that the lookups of one column, or of one pair, are learned from."""

    cells: Ints  # Ascending.
    sums: Floats  # For each cell: of rows, of weights, and then of each weighted target.
    squares: Floats  # Of each target, weighted, over all the rows.


class Learned(NamedTuple):
    """The lookups of one `Tally`: a mean for each target, and then the count."""

    lookups: list[Lookup]
    cells: Ints
    own: Floats  # (lookups, cells): what the training rows get.


def _cells(matrix: Array, sources: Sources, folds: Ints) -> Ints:
    keys = digits_of(matrix[:, sources[-1]])
    if sources[1:]:
        keys |= digits_of(matrix[:, sources[0]]) << 32
    return keys * FOLDS + folds


def _added_up(cells: Ints, terms: Sequence[Floats] | Floats, squares: Floats) -> Tally:
    found, cell = np.unique(cells, return_inverse=True)
    return Tally(found, np.array([np.bincount(cell, one, len(found)) for one in terms]), squares)


class Tallier(NamedTuple):
    """What all the parts of a table must do alike."""

    sources: list[Sources]
    classes: Ints | None  # As `statistic_classes` gives them.
    centres: Floats  # About the mean of each of the `statistic_targets`,
    spread: float  # and no less than any one's distance from it.
    top_weight: float
    n_rows: int

    def tally(self, matrix: Array, targets: Floats, weights: Floats, folds: Ints) -> list[Tally]:
        """Add up some training rows. The terms are rounded so that their sums are exact."""
        grid = 2.0 ** (self.n_rows.bit_length() - 51)
        weights = np.rint(np.maximum(weights / self.top_weight, LEAST_WEIGHT) / grid) * grid
        aims = np.array(statistic_targets(targets, self.classes)) - self.centres[:, None]
        aims /= self.spread
        amounts = np.rint(aims * weights / grid) * grid
        terms, squares = [np.ones(len(weights)), weights, *amounts], (amounts * aims).sum(axis=1)
        return [_added_up(_cells(matrix, own, folds), terms, squares) for own in self.sources]

    def learn(self, tallies: list[Tally]) -> list[Learned]:
        """Make the lookups from the tallies of all the training rows."""
        return list(map(_learn, self.sources, tallies))


def merged(*parts: list[Tally]) -> list[Tally]:
    """The tallies of the rows of all these parts."""
    return [
        _added_up(np.concatenate(cells), np.hstack(sums), np.sum(squares, axis=0))
        for cells, sums, squares in (zip(*alike, strict=True) for alike in zip(*parts, strict=True))
    ]


def _learn(sources: Sources, tally: Tally) -> Learned:
    keys, group = np.unique(tally.cells // FOLDS, return_inverse=True)
    counts, weights, *amounts = tally.sums
    found = [
        shrunk_means(group, tally.cells % FOLDS, weights, own, squares, int(counts.sum()))
        for own, squares in zip(amounts, tally.squares, strict=True)
    ]
    sizes: Array = np.bincount(group, counts)
    tables, own = zip(*found, (sizes, sizes[group] - 1), strict=True)
    lookups = [Lookup(sources, keys, table, 0.0) for table in tables]
    return Learned(lookups, tally.cells, np.array(own))


def own_values(
    learned: list[Learned], wanted: Sequence[Sources], matrix: Array, folds: Ints, is_trained: Array
) -> tuple[Floats, ...]:
    """`Extension.own` of some rows, for the lookups that have the `wanted` sources."""
    values: list[Floats] = []
    for one in learned:
        if (sources := one.lookups[0].sources) in wanted:
            own = np.full((len(one.own), len(folds)), np.nan)
            cells = _cells(matrix, sources, folds)[is_trained]
            own[:, is_trained] = one.own[:, np.searchsorted(one.cells, cells)]
            values.extend(own)
    return tuple(values)
