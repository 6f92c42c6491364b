"""What a forest keeps to predict quantiles: its leaves' targets, and a correction of the levels.

A row's quantiles rest on a few training rows, so its raw intervals may cover more or less than
they say. Rows that trees did not see show which level to ask for in place of each.
"""

from typing import Any, NamedTuple

import numpy as np

from quickwood.data.training import TrainingTable
from quickwood.grow.bags import Bags, capped_weights
from quickwood.grow.cart.grower import TreeRules
from quickwood.grow.forest import as_ensemble, grow_forest
from quickwood.grow.out_of_bag import out_of_bag
from quickwood.model.ensemble import Ensemble
from quickwood.predict.leaves import leaf_blocks
from quickwood.predict.quantiles import Lookup, blind_to, checked_lookup, collect_targets
from quickwood.predict.scores import predict
from quickwood.runtime.arrays import Bools, Floats, Int32s, Int64s, Ints, for_kernel
from quickwood.runtime.jit import kernel
from quickwood.runtime.threads import thread_count

_LEVELS = np.linspace(0, 1, 201)
_FEWEST_TESTS, _MOST_TESTS = 200, 10_000  # Of the rows that judge the levels.
# A forest whose trees see every row is judged by a trial forest on some of them.
_TRIAL_SHARE, _MOST_TRIAL_ROWS = 0.8, 50_000


class _Tests(NamedTuple):
    """Rows whose targets are compared with the distributions that are predicted for them."""

    targets: Floats
    originals: Int64s  # A leaf's members with the same original are the row itself or its copies.
    is_unseen: Bools  # (rows, trees).


@kernel
def _rank_targets(
    lookup: Lookup, originals: Int64s, tests: _Tests, leaves: Int32s, ranks: Floats
) -> None:
    """Fill `ranks` (rows, 2) with the predicted shares below each target, and up to it.

    `originals` is by position in `lookup.targets`. A row that no tree can judge gets NaN.
    """
    n_trees = len(lookup.first_leaf) - 1
    for row in range(len(tests.targets)):
        below = up_to = n_judges = 0.0
        for tree in range(n_trees):
            if not tests.is_unseen[row * n_trees + tree]:
                continue
            leaf = 2 * (lookup.first_leaf[tree] + leaves[row * n_trees + tree])
            total = less = same = 0.0
            for index in range(lookup.bounds[leaf], lookup.bounds[leaf + 1]):
                member = lookup.members[index]
                weight = lookup.weights[member] * (originals[member] != tests.originals[row])
                total += weight
                less += weight * (lookup.targets[member] < tests.targets[row])
                same += weight * (lookup.targets[member] == tests.targets[row])
            if total > 0:
                below, up_to = below + less / total, up_to + (less + same) / total
                n_judges += 1
        ranks[2 * row], ranks[2 * row + 1] = below / n_judges, up_to / n_judges


def corrected_levels(ranks: Floats, weights: Floats) -> Floats:
    """The level to ask for in place of each of some evenly spaced ones, given tests' `ranks`.

    A level stays as it is if ties in the targets can account for what it covers.
    """
    is_judged = ~np.isnan(ranks[:, 0])
    if is_judged.sum() < _FEWEST_TESTS:
        return _LEVELS.copy()
    weights, bounds = capped_weights(weights[is_judged] / weights[is_judged].max()), []
    for side in ranks[is_judged].T:
        order = np.argsort(side)
        running = np.cumsum(weights[order])
        bounds.append(side[order][np.searchsorted(running, _LEVELS * running[-1])])
    levels = np.clip(_LEVELS, *bounds).clip(0, 1)
    levels[0], levels[-1] = 0, 1
    return levels


class QuantileForest(NamedTuple):
    """A grown forest, and how it was grown."""

    ensemble: Ensemble
    table: TrainingTable
    rules: TreeRules
    bags: Bags
    n_jobs: int | None

    def state(self) -> dict[str, Any]:
        """The fitted attributes that `predict_quantiles` reads."""
        targets, signs, state = self.table.targets[:, 0], self.rules.monotonic, {}
        if signs is not None:
            state["target_range_"] = np.array([targets.min(), targets.max()])
            targets = targets - self._unseen_predictions()
        table = self.table._replace(targets=targets[:, None])
        stored = collect_targets(blind_to(self.ensemble, signs), table, self.n_jobs)
        state["leaf_targets_"] = list(stored)  # type: ignore[assignment]
        if self.bags.replace_rows:
            levels = self._out_of_bag_levels(table, checked_lookup(self.ensemble, stored))
        else:
            levels = self._trial_levels(table)
        return state | {"quantile_levels_": levels}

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

    def _out_of_bag_levels(self, table: TrainingTable, lookup: Lookup) -> Floats:
        bags, everyone = self.bags, np.arange(self.bags.n_rows, dtype=np.int64)
        rows = self._sample(everyone, _MOST_TESTS)
        originals = everyone if bags.originals is None else bags.originals.astype(np.int64)
        is_unseen = [bags.counts(seed)[rows] == 0 for seed in self.ensemble.trees.seed]
        tests = _Tests(table.targets[rows, 0], originals[rows], np.column_stack(is_unseen))
        by_target = originals[np.argsort(table.targets[:, 0], kind="stable")]
        return self._levels(self.ensemble, lookup, by_target, tests, _take(table, rows))

    def _trial_levels(self, table: TrainingTable) -> Floats:
        """`table` has the targets that are stored, which may not be those that trees fit."""
        n_rows, n_columns = table.matrix.shape
        n_trained = min(int(_TRIAL_SHARE * n_rows), _MOST_TRIAL_ROWS)
        if n_rows - n_trained < _FEWEST_TESTS:
            return _LEVELS.copy()
        split = Bags(n_rows, n_trained, False, n_columns, n_columns)
        split = split.with_copies(self.table.matrix, self.table.targets)
        is_trained = split.counts(self.ensemble.trees.seed[0]) > 0
        trained, rows = np.flatnonzero(is_trained), np.flatnonzero(~is_trained)
        whole = Bags(len(trained), len(trained), False, n_columns, n_columns)
        trial = self._regrown(_take(self.table, trained), whole)
        blind = blind_to(trial, self.rules.monotonic)
        lookup = checked_lookup(trial, collect_targets(blind, _take(table, trained), self.n_jobs))
        held_out = _take(table, self._sample(rows, _MOST_TESTS))
        n_tests = len(held_out.targets)
        is_unseen = np.ones((n_tests, trial.n_trees), bool)
        tests = _Tests(held_out.targets[:, 0], np.full(n_tests, -1, np.int64), is_unseen)
        return self._levels(trial, lookup, np.zeros(len(trained), np.int64), tests, held_out)

    def _levels(
        self,
        ensemble: Ensemble,
        lookup: Lookup,
        originals: Int64s,
        tests: _Tests,
        tested: TrainingTable,
    ) -> Floats:
        ranks, blind = np.empty((len(tests.targets), 2)), blind_to(ensemble, self.rules.monotonic)
        for start, leaves in leaf_blocks(blind, tested.matrix, self.n_jobs):
            rows = slice(start, start + len(leaves))
            block = _Tests(*(for_kernel(field[rows], field.dtype.type) for field in tests))
            _rank_targets(lookup, originals, block, leaves, ranks[rows])
        return corrected_levels(ranks, tested.weights)


def _take(table: TrainingTable, rows: Ints) -> TrainingTable:
    matrix = table.matrix if isinstance(table.matrix, np.ndarray) else table.matrix.tocsr()
    return table._replace(
        matrix=matrix[rows], targets=table.targets[rows], weights=table.weights[rows]
    )
