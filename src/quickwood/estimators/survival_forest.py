"""A random forest for the time to an event."""

import dataclasses
from typing import Any, Self

import numpy as np

from quickwood.data.limits import MAX_ROWS
from quickwood.data.outcomes import survival_table
from quickwood.data.training import TrainingTable
from quickwood.estimators import forest_fit
from quickwood.estimators.declarations import (
    BOOL,
    COUNT,
    Recorded,
    check_parameters,
    estimator,
    number,
    parameter,
    same_as,
    whole,
)
from quickwood.estimators.forest import Forest
from quickwood.estimators.survival import OUTCOMES, SurvivalModel
from quickwood.estimators.tree_parameters import columns_per_split, row_count
from quickwood.grow.bags import Bags
from quickwood.grow.cart.rules import TreeRules
from quickwood.grow.forest import as_ensemble
from quickwood.grow.out_of_bag import out_of_bag
from quickwood.grow.survival.forest import grow_survival_forest
from quickwood.model.ensemble import Ensemble
from quickwood.model.files.container import require
from quickwood.runtime.docstrings import described
from quickwood.runtime.progress import progress_bar
from quickwood.runtime.threads import thread_count
from quickwood.selection.concordance import concordance_index
from quickwood.selection.expansion import Wanted, expand


@estimator
class RandomSurvivalForest(SurvivalModel):
    """Trees for the time to an event, on bootstrap samples, split by the log-rank test.

    A row's survival curve is the mean of the Kaplan-Meier curves in its leaves. Its risk, which
    `predict` gives, is its chance of an event by the time of a random training event.

    Examples
    --------
    >>> import numpy as np
    >>> import quickwood as qw
    >>> rng = np.random.default_rng(0)
    >>> X = rng.random((600, 3))
    >>> days = rng.exponential(100 * np.exp(-4 * X[:, 0]))
    >>> y = {"event": days < 60, "time": days.clip(max=60)}
    >>> forest = qw.RandomSurvivalForest(oob_score=True, random_state=0).fit(X, y)
    >>> forest.oob_score_ > 0.7
    True
    >>> forest.predict_survival_function(X[:2], [7, 30, 60]).shape
    (2, 3)
    """

    n_estimators: int = same_as(Forest, "n_estimators", default=300, kw_only=False)
    max_depth: int | None = same_as(Forest, "max_depth", default=None)
    min_samples_split: float = same_as(Forest, "min_samples_split", default=2)
    min_samples_leaf: Any = parameter(
        'The fewest rows in a leaf: a count, or a share of the table. "auto" is 20, or a thirtieth '
        "of a table of under 600 rows.",
        COUNT, number("(0, 1)"), "auto", default="auto",
    )  # fmt: skip
    max_features: float | str | None = same_as(Forest, "max_features", default="sqrt")
    bootstrap: bool = same_as(Forest, "bootstrap", default=True)
    max_samples: Any = parameter(
        "The rows that each tree draws: a count, a share of the table, or None for as many as it "
        'has. It needs `bootstrap`. "auto" is half, or None without `bootstrap`.',
        whole(1, MAX_ROWS), number("(0, inf)", takes_whole=False), None, "auto", default="auto",
    )  # fmt: skip
    oob_score: bool = parameter(
        "Whether to predict each row's risk from the trees that did not draw it, and score that by "
        "the concordance index. It needs `bootstrap`.",
        BOOL, default=False,
    )  # fmt: skip
    categorical_features: Any = same_as(Forest, "categorical_features", default=None)
    date_features: Any = same_as(Forest, "date_features", default="auto")
    text_features: Any = same_as(Forest, "text_features", default="auto")
    min_category_rows: int = same_as(Forest, "min_category_rows", default=2)
    random_state: Any = same_as(Forest, "random_state", default=None)
    n_jobs: int | None = same_as(Forest, "n_jobs", default=None)
    verbose: int = same_as(Forest, "verbose", default=0)

    event_times_ = Recorded("The distinct times of the training events, at which curves step.")
    oob_score_ = Recorded("With `oob_score`: the concordance index of the out-of-bag risks.")
    oob_prediction_ = Recorded("With `oob_score`: each row's risk, or NaN if every tree drew it.")

    estimators_samples_ = Forest.estimators_samples_

    @described(y=OUTCOMES)
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Grow the trees.

        Returns
        -------
        self
        """
        check_parameters(self)
        if self.max_samples not in (None, "auto") and not self.bootstrap:
            raise ValueError("max_samples cannot be set if bootstrap=False")
        table = survival_table(
            X,
            y,
            sample_weight,
            categorical_features=self.categorical_features,
            min_category_rows=self.min_category_rows,
            n_jobs=self.n_jobs,
        )
        wanted = Wanted(self.date_features, self.text_features, self.categorical_features, ())
        table = expand(table, wanted, None, self.n_jobs)
        bags, rules = self._bags(table), self._rules(*table.matrix.shape)
        seeds, n_threads = forest_fit.new_seeds(self), thread_count(self.n_jobs)
        with progress_bar("Growing trees", len(seeds), self.verbose) as advance:
            trees, curves, times = grow_survival_forest(
                table, rules, bags, seeds, n_threads=n_threads, advance=advance
            )
        ensemble, records = (
            as_ensemble(trees, table, rules),
            forest_fit.bag_records(self, table, bags),
        )
        if self.oob_score:
            records |= self._out_of_bag_records(table, ensemble, bags)
        return self._set_fitted(
            table, ensemble, event_times_=times, leaf_curves_=list(curves), **records
        )

    def _bags(self, table: TrainingTable) -> Bags:
        drawn = self.max_samples
        if drawn == "auto":  # Censored times are noisy, and smaller bags make trees agree less.
            drawn = 0.5 if self.bootstrap else None
        bags = forest_fit.row_bags(dataclasses.replace(self, max_samples=drawn), table)
        return bags.with_copies(table.matrix, table.targets).with_weights(table.weights)

    def _rules(self, n_rows: int, n_columns: int) -> TreeRules:
        leaf_rows = self.min_samples_leaf
        if leaf_rows == "auto":
            leaf_rows = min(max(n_rows // 30, 1), 20)
        return TreeRules(
            criterion="loss",
            max_depth=self.max_depth and row_count(self.max_depth, n_rows),
            min_samples_split=row_count(self.min_samples_split, n_rows),
            min_samples_leaf=row_count(leaf_rows, n_rows),
            max_features=columns_per_split(self.max_features, n_columns),
        )

    def _out_of_bag_records(
        self, table: TrainingTable, ensemble: Ensemble, bags: Bags
    ) -> dict[str, Any]:
        unscored = table._replace(targets=np.zeros((len(table.weights), 1)))
        found = out_of_bag(ensemble, unscored, bags, self.n_jobs)
        weights = table.weights / table.weights.max() * ~np.isnan(found.predictions[:, 0])
        return {
            "oob_score_": concordance_index(table.targets, found.predictions, weights),
            "oob_prediction_": forest_fit.over_given_rows(table, found.predictions)[:, 0],
        }

    def _check_model(self) -> None:
        require("leaf_curves_" in self._model.records, "leaf_curves_ is missing")
