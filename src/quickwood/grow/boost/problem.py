"""Sets up boosters on a table in memory."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from quickwood.data.binning import Binning, choose_bins, sample_rows
from quickwood.data.bins import BinTable, bin_table
from quickwood.grow.boost.booster import Booster, ThreadBooster
from quickwood.grow.boost.extension import Extended, Extension, kind_of
from quickwood.grow.boost.objective import Loss, make_objective
from quickwood.grow.boost.state import Objective, Rules
from quickwood.model.ensemble import DerivedColumn
from quickwood.runtime.arrays import Array, Floats, Ints, Matrix

PAIR_BINS = 64


class Features(NamedTuple):
    binning: Binning
    table: BinTable
    derived: tuple[DerivedColumn, ...]


def _rules_with(rules: Rules, derived: tuple[DerivedColumn, ...], n_columns: int) -> Rules:
    """A derived column is unconstrained, and joins each group that has all its sources."""
    if len(rules.direction):
        rules = rules._replace(direction=np.pad(rules.direction, (0, len(derived))))
    if len(rules.group_start) == 0:
        return rules
    groups = [
        [*group, *(n_columns + i for i, d in enumerate(derived) if np.isin(d.sources, group).all())]
        for group in np.split(rules.group_columns, rules.group_start[1:-1])
    ]
    starts = np.cumsum([0, *map(len, groups)], dtype=np.int64)
    return rules._replace(group_start=starts, group_columns=np.concatenate(groups).astype(np.int64))


@dataclasses.dataclass
class Problem:
    """The training rows, and after them any validation rows, which are a second part."""

    parts: list[Matrix]
    n_levels: Ints
    targets: Floats
    weights: Floats
    loss: Loss
    max_bins: int
    n_threads: int
    make_booster: Callable[[BinTable, Loss, Objective, Rules, int], Booster] = ThreadBooster
    _plain: Features | None = None

    def _bin(self, parts: list[Matrix], derived: tuple[DerivedColumn, ...]) -> Features:
        is_pair = [False] * len(self.n_levels) + [kind_of(d) == "category_pairs" for d in derived]
        limits = np.where(is_pair, min(PAIR_BINS, self.max_bins), self.max_bins)
        n_levels = np.pad(self.n_levels, (0, len(derived)))
        matrix, weights = parts[0], self.weights[: parts[0].shape[0]]
        if derived:
            rows = sample_rows(len(weights))
            matrix, weights = matrix[rows], weights[rows]
        binning = choose_bins(matrix, weights, n_levels, limits, self.n_threads)
        return Features(binning, bin_table(binning, parts, self.n_threads), derived)

    def features(self, extension: Extension) -> Features:
        if not extension.columns:
            self._plain = self._plain or self._bin(self.parts, ())
            return self._plain
        parts = [Extended(self.parts[0], extension)]
        parts += [Extended(part, extension._replace(own=())) for part in self.parts[1:]]
        return self._bin(parts, extension.columns)

    def booster(
        self, features: Features, rules: Rules, subsample: float, held_out: Array | None,
        scores: Floats, n_threads: int,
    ) -> Booster:  # fmt: skip
        """`scores` is (outputs, rows), and becomes the booster's."""
        objective = make_objective(
            self.loss, self.targets, self.weights, held_out, scores, subsample
        )
        rules = _rules_with(rules, features.derived, len(self.n_levels))
        return self.make_booster(features.table, self.loss, objective, rules, n_threads)
