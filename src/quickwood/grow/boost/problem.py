"""Sets up boosters on a table in memory: derived columns, bins and first scores."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from quickwood.data.binning import Binning, choose_bins
from quickwood.data.bins import BinTable, bin_table
from quickwood.grow.boost.booster import Booster, ThreadBooster
from quickwood.grow.boost.objective import Loss, make_objective
from quickwood.grow.boost.state import Objective, Rules
from quickwood.grow.boost.statistics import (
    MAX_CLASSES,
    NATIVE_LEVELS,
    derive_columns,
    statistic_targets,
)
from quickwood.model.ensemble import DerivedColumn
from quickwood.predict.derived import append_derived, make_lookups
from quickwood.runtime.arrays import Array, Floats, Ints, Matrix

PAIR_BINS = 64
THIN_ROWS = 100  # A level, on average.


class Features(NamedTuple):
    binning: Binning
    table: BinTable
    derived: tuple[DerivedColumn, ...]


def _may_share_a_path(rules: Rules, *columns: int) -> bool:
    groups = np.split(rules.group_columns, rules.group_start[1:-1])
    return len(rules.group_start) == 0 or any(np.isin(columns, group).all() for group in groups)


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
    rules: Rules
    subsample: float
    max_bins: int
    derives_columns: bool
    n_threads: int
    make_booster: Callable[[BinTable, Loss, Objective, Rules, int], Booster] = ThreadBooster
    _plain: Features | None = None

    def _bin(
        self, parts: list[Matrix], derived: tuple[DerivedColumn, ...]
    ) -> tuple[Binning, BinTable]:
        is_pair = [False] * len(self.n_levels) + [len(column.sources) > 1 for column in derived]
        limits = np.where(is_pair, min(PAIR_BINS, self.max_bins), self.max_bins)
        n_levels = np.pad(self.n_levels, (0, len(derived)))
        weights = self.weights[: parts[0].shape[0]]
        binning = choose_bins(parts[0], weights, n_levels, limits, self.n_threads)
        return binning, bin_table(binning, parts, self.n_threads)

    def features(self, held_out: Array | None, seed: int) -> Features:
        derived: tuple[DerivedColumn, ...] = ()
        matrix, n_columns = self.parts[0], len(self.n_levels)
        many_levels = np.flatnonzero(self.n_levels > NATIVE_LEVELS).tolist()
        if self.derives_columns and self.n_levels.any() and isinstance(matrix, np.ndarray):
            rows = np.arange(len(matrix)) if held_out is None else np.flatnonzero(~held_out)
            derived, values = derive_columns(
                {
                    column: matrix[:, column][rows]
                    for column in np.flatnonzero(self.n_levels).tolist()
                },
                many_levels,
                statistic_targets(self.targets[rows], self.loss.n_outputs),
                self.weights[rows],
                lambda *pair: (
                    self.rules.max_path_columns == 0 and _may_share_a_path(self.rules, *pair)
                ),
                seed,
                self.n_threads,
            )
        if not derived:
            self._plain = self._plain or Features(*self._bin(self.parts, ()), ())
            return self._plain
        lookups = make_lookups(derived)
        parts = [append_derived(lookups, part) for part in self.parts]
        for column, own in enumerate(values, n_columns):
            parts[0][:, column][rows] = own
        # Native splits on many thin levels overfit, and would crowd out the derived columns.
        thin = [c for c in many_levels if len(rows) < THIN_ROWS * self.n_levels[c]]
        for part in parts if self.loss.n_outputs <= MAX_CLASSES else ():
            part[:, thin] = np.nan
        return Features(*self._bin(parts, derived), derived)

    def booster(
        self, features: Features, held_out: Array | None, scores: Floats, n_threads: int
    ) -> Booster:
        """`scores` is (outputs, rows), and becomes the booster's."""
        objective = make_objective(
            self.loss, self.targets, self.weights, held_out, scores, self.subsample
        )
        rules = _rules_with(self.rules, features.derived, len(self.n_levels))
        return self.make_booster(features.table, self.loss, objective, rules, n_threads)
