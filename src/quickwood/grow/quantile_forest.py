"""What a forest keeps to predict quantiles: its leaves' targets, and a correction for each level.

A row's quantiles rest on a few training rows, so its raw intervals may cover more or less than
they say. They are corrected by what they cover of rows that the trees did not see.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from quickwood.data.training import TrainingTable
from quickwood.grow.bags import Bags, capped_weights
from quickwood.grow.cart.grower import TreeRules
from quickwood.grow.forest import as_ensemble, grow_forest
from quickwood.grow.out_of_bag import out_of_bag
from quickwood.model.ensemble import Ensemble
from quickwood.predict.quantiles import (
    Hidden,
    Lookup,
    blind_to,
    checked_lookup,
    collect_targets,
    leaf_quantiles,
)
from quickwood.predict.scores import apply, predict
from quickwood.runtime.arrays import Floats, Ints, by_rows, for_kernel
from quickwood.runtime.threads import thread_count

_LEVELS = np.linspace(0, 1, 201)
_FEWEST_TESTS, _MOST_TESTS = 200, 10_000  # Of the rows that judge the levels.
# A forest whose trees see every row is judged by a trial forest on some of them.
_TRIAL_SHARE, _MOST_TRIAL_ROWS = 0.8, 50_000


class Correction(NamedTuple):
    """For evenly spaced levels from 0 to 1: the level to look up, and what to add to the answer.

    Neither falls from one level to the next, so quantiles do not cross.
    """

    levels: Floats
    shifts: Floats


def _no_correction() -> Correction:
    return Correction(_LEVELS.copy(), np.zeros(len(_LEVELS)))


def _errors(truth: Floats, predicted: Floats) -> Floats:
    """Their differences, kept so far within the range of floats that a few can be added."""
    largest = np.finfo(np.float64).max / 4
    with np.errstate(over="ignore"):
        return (truth - predicted).clip(-largest, largest)


def _column_quantiles(table: Floats, weights: Floats) -> Floats:
    """Of each column of (rows, levels), its weighted quantile at that level."""
    order = np.argsort(table, axis=0)
    running = np.cumsum(weights[order], axis=0)
    place, column = (running >= _LEVELS * running[-1]).argmax(axis=0), np.arange(len(_LEVELS))
    return table[order[place, column], column]


def correction(predicted: Callable[[Floats], Floats], truth: Floats, weights: Floats) -> Correction:
    """What makes `predicted(levels)` cover its share of these targets, which it has not seen.

    An interval that is too wide gets levels nearer the median. One that is too narrow is widened by
    a constant, the one of least pinball loss: a level further out would jump to the few extreme
    targets in a row's leaves. Nothing changes where ties account for the coverage.
    """
    if len(truth) < _FEWEST_TESTS:
        return _no_correction()
    weights, raw = capped_weights(weights / weights.max()), predicted(_LEVELS)
    # The shares of the rows that are below each level's quantile, and up to it.
    below, up_to = (
        np.average(side(truth[:, None], raw), axis=0, weights=weights)
        for side in (np.less, np.less_equal)
    )
    enough = _LEVELS[np.searchsorted(up_to[:-1], _LEVELS - 1e-9)]
    not_too_many = _LEVELS[np.searchsorted(below[1:], _LEVELS + 1e-9, "right")]
    levels = np.clip(_LEVELS, enough, not_too_many)
    levels = np.clip(levels, np.minimum(_LEVELS, 0.5), np.maximum(_LEVELS, 0.5))
    levels[[0, -1]] = 0, 1
    shifts = _column_quantiles(_errors(truth[:, None], predicted(levels)), weights)
    middle = len(_LEVELS) // 2
    shifts[[0, middle, -1]] = 0  # The ends would be set by one row each.
    shifts[middle:] = np.maximum.accumulate(shifts[middle:])
    shifts[middle::-1] = np.minimum.accumulate(shifts[middle::-1])
    return Correction(levels, shifts)


class QuantileForest(NamedTuple):
    """A grown forest, and how it was grown."""

    ensemble: Ensemble
    table: TrainingTable
    rules: TreeRules
    bags: Bags
    n_jobs: int | None

    def state(self) -> dict[str, Any]:
        """The fitted attributes that `predict_quantiles` reads."""
        targets, signs = self.table.targets[:, 0], self.rules.monotonic
        target_range = np.array([targets.min(), targets.max()])
        if signs is not None:
            targets = _errors(targets, self._unseen_predictions())
        table = self.table._replace(targets=targets[:, None])
        stored = collect_targets(blind_to(self.ensemble, signs), table, self.n_jobs)
        if self.bags.replace_rows:
            found = self._out_of_bag_correction(table, checked_lookup(self.ensemble, stored))
        else:
            found = self._trial_correction(table)
        return {
            "leaf_targets_": list(stored),
            "target_range_": target_range,
            "quantile_levels_": found.levels,
            "quantile_shifts_": found.shifts,
        }

    def _regrown(self, table: TrainingTable, bags: Bags) -> Ensemble:
        seeds, n_threads = self.ensemble.trees.seed.tolist(), thread_count(self.n_jobs)
        trees = grow_forest(
            table, self.rules, bags, seeds, n_threads=n_threads, advance=lambda: None
        )
        return as_ensemble(trees, table, self.rules, self.ensemble.combiner)

    def _unseen_predictions(self) -> Floats:
        """Each row's out-of-bag prediction, from a bagged twin if the forest saw every row."""
        ensemble, table, bags = self.ensemble, self.table, self.bags
        if not bags.replace_rows:
            bags = bags._replace(replace_rows=True).with_copies(table.matrix, table.targets)
            ensemble = self._regrown(table, bags)
        predicted = out_of_bag(ensemble, table, bags, self.n_jobs).predictions[:, 0]
        in_every_bag = np.flatnonzero(np.isnan(predicted))
        seen = predict(ensemble, _take(table, in_every_bag).matrix, self.n_jobs)
        predicted[in_every_bag] = seen[:, 0]
        return predicted

    def _sample(self, rows: Ints, most: int) -> Ints:
        generator = np.random.default_rng(self.ensemble.trees.seed[0])
        return np.sort(generator.choice(rows, min(most, len(rows)), replace=False))

    def _leaves(self, ensemble: Ensemble, table: TrainingTable) -> Ints:
        return apply(blind_to(ensemble, self.rules.monotonic), table.matrix, self.n_jobs)

    def _out_of_bag_correction(self, table: TrainingTable, lookup: Lookup) -> Correction:
        bags, everyone = self.bags, np.arange(self.bags.n_rows, dtype=np.int64)
        rows = self._sample(everyone, _MOST_TESTS)
        is_unseen = np.transpose(
            [bags.counts(seed)[rows] == 0 for seed in self.ensemble.trees.seed]
        )
        rows, is_unseen = rows[is_unseen.any(axis=1)], is_unseen[is_unseen.any(axis=1)]
        originals = everyone if bags.originals is None else bags.originals.astype(np.int64)
        hidden = Hidden(originals[np.argsort(table.targets[:, 0], kind="stable")], originals[rows])
        tested = _take(table, rows)
        leaves = for_kernel(np.where(is_unseen, self._leaves(self.ensemble, tested), -1), np.int32)
        predicted = partial(leaf_quantiles, lookup, leaves, n_jobs=self.n_jobs, hidden=hidden)
        return correction(predicted, tested.targets[:, 0], tested.weights)

    def _trial_correction(self, table: TrainingTable) -> Correction:
        """`table` has the targets that are stored, which may not be those that trees fit."""
        n_rows, n_columns = table.matrix.shape
        n_trained = min(int(_TRIAL_SHARE * n_rows), _MOST_TRIAL_ROWS)
        if n_rows - n_trained < _FEWEST_TESTS:
            return _no_correction()
        split = Bags(n_rows, n_trained, False, n_columns, n_columns)
        split = split.with_copies(self.table.matrix, self.table.targets)
        is_trained = split.counts(self.ensemble.trees.seed[0]) > 0
        trained, rows = np.flatnonzero(is_trained), np.flatnonzero(~is_trained)
        whole = Bags(len(trained), len(trained), False, n_columns, n_columns)
        trial = self._regrown(_take(self.table, trained), whole)
        blind = blind_to(trial, self.rules.monotonic)
        lookup = checked_lookup(trial, collect_targets(blind, _take(table, trained), self.n_jobs))
        tested = _take(table, self._sample(rows, _MOST_TESTS))
        predicted = partial(leaf_quantiles, lookup, self._leaves(trial, tested), n_jobs=self.n_jobs)
        return correction(predicted, tested.targets[:, 0], tested.weights)


def _take(table: TrainingTable, rows: Ints) -> TrainingTable:
    matrix = by_rows(table.matrix)
    return table._replace(
        matrix=matrix[rows], targets=table.targets[rows], weights=table.weights[rows]
    )
