"""What forests and bagging share: bags, warm starts and out-of-bag estimates."""

import warnings
import zlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from quickwood.data.limits import MAX_ROWS, check_limit
from quickwood.data.training import TrainingTable
from quickwood.estimators.base import draw_seeds
from quickwood.estimators.members import LazyList, TreeCollection
from quickwood.estimators.parameters import count_of
from quickwood.grow.bags import Bags, stored_bags
from quickwood.grow.forest import as_ensemble, grow_forest
from quickwood.grow.out_of_bag import OutOfBag, out_of_bag
from quickwood.grow.quantile_forest import QuantileForest
from quickwood.model.ensemble import Combiner
from quickwood.model.outputs import class_labels, class_numbers, squeezed
from quickwood.runtime.arrays import Floats, Ints
from quickwood.runtime.progress import progress_bar
from quickwood.runtime.threads import thread_count


@dataclass(eq=False, repr=False, kw_only=True)
class Bagged(TreeCollection):
    """Members fitted independently, each on its own sample of the rows.

    Fitted state beyond the trees: `bags_`, with `bag_originals_` and `bag_chances_` where the table
    has copies or weights, from which each member's sample is drawn again; `kept_rows_`, if
    zero-weight rows were dropped; `monotonic_signs_`, if constrained; and the out-of-bag results.
    """

    n_estimators: int = field(default=100, kw_only=False)
    bootstrap: bool = True
    max_samples: float | None = None
    oob_score: Any = False
    warm_start: bool = False
    n_jobs: int | None = None
    verbose: int = 0
    random_state: Any = None

    def _bags(self, table: TrainingTable) -> Bags:
        n_rows, n_columns = len(table.weights), table.schema.width
        n_drawn = n_rows if self.max_samples is None else count_of(self.max_samples, n_rows)
        check_limit(n_drawn, MAX_ROWS, "rows in a bag")
        if self.oob_score and not self.bootstrap:
            raise ValueError("Out of bag estimation only available if bootstrap=True")
        if n_drawn > n_rows and not self.bootstrap:
            raise ValueError(f"max_samples must be at most the {n_rows} rows if bootstrap=False")
        return Bags(n_rows, n_drawn, bool(self.bootstrap), n_columns, n_columns)

    def _continues(self) -> bool:
        return self.warm_start and self.__sklearn_is_fitted__()

    def _known_classes(self) -> list[Any]:
        classes = getattr(self, "classes_", []) if self._continues() else []
        return classes if isinstance(classes, list) else [classes]

    def _new_seeds(self) -> list[int]:
        n_fitted = len(self.estimators_) if self._continues() else 0
        if self.n_estimators < n_fitted:
            raise ValueError(
                f"n_estimators={self.n_estimators} must be larger or equal to "
                f"len(estimators_)={n_fitted} when warm_start==True"
            )
        if self.n_estimators == n_fitted:
            message = "Warm-start fitting without increasing n_estimators does not fit new trees."
            warnings.warn(message, stacklevel=4)
        return draw_seeds(self.random_state, self.n_estimators)[n_fitted:]

    def _bag_state(self, table: TrainingTable, bags: Bags) -> dict[str, Any]:
        checksum = zlib.crc32(table.targets[:: bags.n_rows // 4096 + 1].tobytes())
        described = {"sizes": bags.sizes, "target_checksum": checksum}
        arrays = {
            "bag_originals_": bags.originals,
            "bag_chances_": bags.chances,
        }
        if self._continues() and not (
            getattr(self, "bags_", None) == described
            and all(
                np.array_equal(vars(self).get(name, ()), () if new is None else new)
                for name, new in arrays.items()
            )
        ):
            if self.oob_score or getattr(self, "quantiles", False):
                raise ValueError(
                    "A warm start with oob_score or quantiles needs the same rows, weights and "
                    "sampling as the earlier fits"
                )
            return {}
        state = {"bags_": described, "kept_rows_": table.kept, **arrays}
        return {name: value for name, value in state.items() if value is not None}

    def _constraint_state(self, signs: Ints | None) -> dict[str, Any]:
        if signs is None:
            return {}
        if self._continues() and (signs * (signs - vars(self).get("monotonic_signs_", 0))).any():
            raise ValueError(
                "A warm start cannot add to monotonic_cst, as the earlier trees may not obey it"
            )
        return {"monotonic_signs_": signs}

    def _grow(
        self, X: Any, y: Any, sample_weight: Any, combiner: Combiner, **options: Any
    ) -> tuple[TrainingTable, dict[str, Any]]:
        """The training table and the fitted state. `options` go to `training_table`."""
        tree, seeds = self._tree(), self._new_seeds()
        earlier = self.ensemble_ if self._continues() else None
        if earlier is not None:
            options.update(schema=self.schema_, classes=self._known_classes())
        # Text features would tie later fits to these very rows.
        table = tree._read_table(
            X, y, sample_weight, not self.warm_start, n_jobs=self.n_jobs, **options
        )
        bags = self._bags(table).with_copies(table.matrix, table.targets)
        bags = bags.with_weights(table.weights)
        state = self._bag_state(table, bags)
        splitter = "cells" if tree.splitter == "best" else "random"
        rules = tree._rules(table, splitter, bags.n_drawn_columns)
        state |= self._constraint_state(rules.monotonic)
        width = sum(table.output_sizes) or table.targets.shape[1]
        if earlier and (earlier.criterion, earlier.n_outputs) != (rules.criterion, width):
            raise ValueError("A warm start cannot change the criterion or the number of targets")
        with progress_bar("Growing trees", len(seeds), self.verbose) as advance:
            trees = grow_forest(
                table,
                rules,
                bags,
                seeds,
                n_threads=thread_count(self.n_jobs),
                advance=advance,
                balanced=getattr(tree, "class_weight", None) == "balanced_subsample",
                earlier=earlier.trees if earlier else None,
            )
        ensemble = state["ensemble_"] = as_ensemble(trees, table, rules, combiner)
        if self.oob_score:
            state |= self._oob_state(table, out_of_bag(ensemble, table, bags, self.n_jobs))
        if getattr(self, "quantiles", False):
            state |= QuantileForest(ensemble, table, rules, bags, self.n_jobs).state()
        return table, state

    def _oob_state(self, table: TrainingTable, found: OutOfBag) -> dict[str, Any]:
        """The out-of-bag attributes, laid out as in scikit-learn over the rows given to `fit`."""
        predicted, score = found.predictions, found.scores[-1]
        if callable(self.oob_score) and not np.isnan(score):
            score = self.oob_score(*_scored_pair(table, predicted))
        if table.kept is not None:
            kept, predicted = predicted, np.full((table.n_given_rows, predicted.shape[1]), np.nan)
            predicted[table.kept] = kept
        state = {"oob_score_": float(score), "oob_scores_": found.scores}
        if not table.classes:
            return state | {"oob_prediction_": squeezed(predicted)}
        sizes = np.array(table.output_sizes)
        if len(sizes) > 1:
            padded = np.zeros((len(predicted), len(sizes), sizes.max()))
            padded[:, np.arange(sizes.max()) < sizes[:, None]] = predicted
            predicted = padded.transpose(0, 2, 1)
        return state | {
            "oob_decision_function_": predicted,
            "oob_brier_scores_": found.brier_scores,
        }

    def oob_curve(self) -> Floats:
        """The out-of-bag accuracy or R² after 1, 2, ... members, on the rows left out so far."""
        self._check_fitted()
        if not hasattr(self, "oob_scores_"):
            raise ValueError("oob_curve needs a model that was fitted with oob_score=True")
        return self.oob_scores_.copy()

    def _member_seeds(self) -> Ints:
        return self.ensemble_.trees.seed

    def _fitted_bags(self) -> Bags:
        self._check_fitted()
        if "bags_" not in vars(self):
            raise AttributeError("The members' bags are unknown: they were not fitted on one table")
        return stored_bags(vars(self))

    def _given_rows(self, rows: Ints) -> Ints:
        return self.kept_rows_[rows] if hasattr(self, "kept_rows_") else rows

    def out_of_bag_rows(self, tree: int) -> Ints:
        """The rows with weight, numbered as given to `fit`, that this member did not see."""
        counts = self._fitted_bags().counts(self._member_seeds()[tree])
        return self._given_rows(np.flatnonzero(counts == 0))

    @property
    def estimators_samples_(self) -> LazyList:
        """The rows that each member drew, with repeats."""
        bags, seeds = self._fitted_bags(), self._member_seeds()

        def drawn(tree: int) -> Ints:
            return self._given_rows(np.repeat(np.arange(bags.n_rows), bags.counts(seeds[tree])))

        return LazyList(len(seeds), drawn)


def _scored_pair(table: TrainingTable, predicted: Floats) -> tuple[Any, Any]:
    """The true and predicted targets of the rows that have a prediction, for a user's metric."""
    scored = ~np.isnan(predicted[:, 0])
    truth, predicted = table.targets[scored], predicted[scored]
    if not table.classes:
        return squeezed(truth), squeezed(predicted)
    chosen = class_numbers(predicted, table.output_sizes)
    return class_labels(truth, table.classes), class_labels(chosen, table.classes)
