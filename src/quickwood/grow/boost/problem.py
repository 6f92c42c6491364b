"""Sets up boosters on a table in memory."""

import dataclasses
from typing import NamedTuple

import numpy as np

from quickwood.data.binning import Binning, choose_bins, sample_rows
from quickwood.data.bins import BinTable, bin_table
from quickwood.data.queries import whole_queries
from quickwood.features.feature import CellFeature
from quickwood.grow.boost.booster import Booster, MakeBooster
from quickwood.grow.boost.extension import Extended, Extension
from quickwood.grow.boost.loss_rows import make_loss_rows
from quickwood.grow.boost.state import Rules
from quickwood.objectives.objective import Objective
from quickwood.runtime.arrays import Array, Floats, Ints, Matrix
from quickwood.runtime.cached import cached_property

PAIR_BINS = 64
_BLOCK_CELLS = 1 << 18


class Features(NamedTuple):
    binning: Binning
    table: BinTable
    derived: tuple[CellFeature, ...]


def rules_with(rules: Rules, derived: tuple[CellFeature, ...], n_columns: int) -> Rules:
    """A derived column is unconstrained, and joins each group that has all its sources."""
    if len(rules.direction):
        rules = rules._replace(direction=np.pad(rules.direction, (0, len(derived))))
    return rules.with_groups([
        [*group, *(n_columns + i for i, d in enumerate(derived) if np.isin(d.sources, group).all())]
        for group in rules.groups()
    ])  # fmt: skip


@dataclasses.dataclass
class Problem:
    """The training rows, and after them any validation rows, which are a second part."""

    parts: list[Matrix]
    n_levels: Ints
    targets: Floats
    weights: Floats
    objective: Objective
    max_bins: int
    n_threads: int
    context: Floats | None = None  # See `Objective.with_context`.

    def sample(self, rows: Ints, count: int) -> Ints:
        """About so many of these ascending rows, in whole queries if there are such."""
        if (queries := self.objective.with_context(self.context).queries) is None:
            return rows[sample_rows(len(rows), count)]
        return rows[whole_queries(queries[rows], count)]

    @cached_property
    def _own_bins(self) -> Binning:
        matrix, limits = self.parts[0], np.full(len(self.n_levels), self.max_bins)
        weights = self.weights[: matrix.shape[0]]
        return choose_bins(matrix, weights, self.n_levels, limits, self.n_threads)

    def _derived_bins(self, extension: Extension) -> Binning:
        """Only the derived columns are sampled, as a copy of a wide table would be large."""
        table = Extended(self.parts[0], extension)
        rows, step = sample_rows(table.shape[0]), 1 + _BLOCK_CELLS // table.shape[1]
        sample = np.empty((len(rows), len(extension.columns)), order="F")
        for first in range(0, len(rows), step):
            block = slice(first, first + step)
            sample[block] = table[rows[block]][:, len(self.n_levels) :]
        is_pair = [column.setting == "category_pairs" for column in extension.columns]
        limits = np.where(is_pair, min(PAIR_BINS, self.max_bins), self.max_bins)
        return choose_bins(sample, self.weights[rows], 0 * limits, limits, self.n_threads)

    def binning(self, extension: Extension) -> Binning:
        if not (extension.columns or extension.hidden or extension.coarse):
            return self._own_bins
        both = [self._own_bins, *([self._derived_bins(extension)] if extension.columns else [])]
        marks = [own for bins in both for own in np.split(bins.marks, bins.start[1:-1])]
        for column in extension.hidden:
            marks[column] = np.zeros(1)
        for column, edges in extension.coarse:
            marks[column] = np.append(edges, np.inf)
        start = np.cumsum([0, *map(len, marks)], dtype=np.int64)
        return Binning(
            start, np.concatenate(marks), np.concatenate([bins.is_category for bins in both])
        )

    @cached_property
    def _own_features(self) -> Features:
        return Features(self._own_bins, bin_table(self._own_bins, self.parts, self.n_threads), ())

    def features(self, extension: Extension) -> Features:
        if not (extension.columns or extension.hidden or extension.coarse):
            return self._own_features
        parts = [Extended(self.parts[0], extension)]
        parts += [Extended(part, extension._replace(own=())) for part in self.parts[1:]]
        binning = self.binning(extension)
        return Features(binning, bin_table(binning, parts, self.n_threads), extension.columns)

    def booster(
        self, kind: MakeBooster, features: Features, rules: Rules, subsample: float,
        held_out: Array | None, scores: Floats, n_threads: int, weights: Floats | None = None,
    ) -> Booster:  # fmt: skip
        """`scores` is (outputs, rows), and becomes the booster's. `weights` replace the table's."""
        weights = self.weights if weights is None else weights
        loss_rows = make_loss_rows(
            self.objective, self.targets, weights, held_out, scores, subsample
        )
        rules = rules_with(rules, features.derived, len(self.n_levels))
        objective = self.objective.with_context(self.context)
        return kind(features.table, objective, loss_rows, rules, n_threads)
