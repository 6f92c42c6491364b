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
from quickwood.runtime.arrays import Array, Floats, Ints, by_rows, for_kernel
from quickwood.runtime.threads import thread_count

_LEVELS = np.linspace(0, 1, 201)
_MOST_FOR_TIES = 0.2  # Of the share beyond a level.
_JUMP = 0.01  # In the share that is covered, from one level to the next.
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


def _column_quantiles(table: Floats, weights: Floats, shares: Floats) -> Floats:
    """Each column's weighted quantile at its own level, for a table of (rows, levels)."""
    order = np.argsort(table, axis=0)
    running = np.cumsum(weights[order], axis=0)
    place, column = (running >= shares * running[-1]).argmax(axis=0), np.arange(len(shares))
    return table[order[place, column], column]


def _covered(quantiles: Floats, truth: Floats, weights: Floats) -> Floats:
    """The share of the targets that each level's quantile covers.

    An interval holds the targets that equal its ends, so those count as inside. But where they are
    many, as with counts, no level could make up for them and still be near its quantile. Then a
    target that equals the quantiles of many levels is covered a little more by each of them.
    """
    is_tied, is_below = truth[:, None] == quantiles, truth[:, None] < quantiles
    passed = (is_tied.cumsum(axis=1) - 0.5) / np.maximum(is_tied.sum(axis=1, keepdims=True), 1)
    gradual = np.average(np.where(is_tied, passed, is_below), 0, weights)
    closed = np.average(is_below | (is_tied & (_LEVELS > 0.5)), 0, weights)
    most = _MOST_FOR_TIES * np.minimum(_LEVELS, 1 - _LEVELS)
    return np.maximum.accumulate(closed.clip(gradual - most, gradual + most))


def correction(
    predicted: Callable[[Floats], Floats], truth: Floats, weights: Floats,
    by_half: Callable[[Floats], Floats] | None = None, share_of_trees: float = 1.0,
) -> Correction:  # fmt: skip
    """What makes `predicted(levels)` cover its share of these targets, which it has not seen.

    An interval that is too wide gets levels nearer the median. One that is too narrow is widened by
    a constant, the one of least pinball loss: a level further out would jump to the few extreme
    targets in a row's leaves.

    Fewer trees cover less, by an amount in proportion to one over their number. So if `predicted`
    has only a `share_of_trees`, `by_half` of those tells how much more the whole forest covers.
    """
    if len(truth) < _FEWEST_TESTS:
        return _no_correction()
    weights, wanted = capped_weights(weights / weights.max()), _LEVELS
    covered = _covered(predicted(_LEVELS), truth, weights)
    if by_half is not None:
        gain = (covered - _covered(by_half(_LEVELS), truth, weights)) * (1 - share_of_trees)
        wanted = _LEVELS - np.interp(_LEVELS, np.maximum.accumulate(covered + gain), gain)
        wanted = np.maximum.accumulate(wanted.clip(0, 1))
    enough = np.searchsorted(covered[:-1], wanted - 1e-9)
    not_too_many = np.searchsorted(covered[1:], wanted + 1e-9, "right")
    # A shift makes up a small shortfall. At a jump it would add a whole step to every level above.
    is_jump = covered[enough] - covered[not_too_many] > _JUMP
    levels = _LEVELS[np.where(is_jump & (_LEVELS > 0.5), enough, not_too_many)]
    levels = np.clip(levels, np.minimum(_LEVELS, 0.5), np.maximum(_LEVELS, 0.5))
    levels[[0, -1]] = 0, 1
    shifts = _column_quantiles(_errors(truth[:, None], predicted(levels)), weights, wanted)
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
        if not len(rows):
            return _no_correction()
        originals = everyone if bags.originals is None else bags.originals.astype(np.int64)
        hidden = Hidden(originals[np.argsort(table.targets[:, 0], kind="stable")], originals[rows])
        tested = _take(table, rows)
        leaves = self._leaves(self.ensemble, tested)

        def by_trees(is_used: Array) -> Callable[[Floats], Floats]:
            used = for_kernel(np.where(is_used, leaves, -1), np.int32)
            return partial(leaf_quantiles, lookup, used, n_jobs=self.n_jobs, hidden=hidden)

        half = by_trees(is_unseen & (is_unseen.cumsum(axis=1) % 2 == 1))
        truth, share = tested.targets[:, 0], float(is_unseen.mean())
        return correction(by_trees(is_unseen), truth, tested.weights, half, share)

    def _trial_correction(self, table: TrainingTable) -> Correction:
        """Learn the correction from a forest on some of the rows, tested on the others.

        `table` has the targets that are stored, which may not be those that trees fit.
        """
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
