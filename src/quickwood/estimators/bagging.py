"""Bagging of trees, or of any estimator."""

from typing import Any, Self

import numpy as np
from sklearn.utils import _safe_indexing
from sklearn.utils.metaestimators import available_if
from sklearn.utils.parallel import Parallel, delayed

from quickwood.data.containers import aligned, take_columns
from quickwood.data.tables import open_table
from quickwood.data.training import TrainingTable, fit_schema
from quickwood.estimators import forest_fit
from quickwood.estimators.any_estimator import OfAnyEstimator
from quickwood.estimators.base import Classifier, Regressor
from quickwood.estimators.declarations import (
    BOOL,
    COUNT,
    SHARE,
    estimator,
    parameter,
    same_as,
)
from quickwood.estimators.forest import Forest
from quickwood.estimators.members import (
    ForeignData,
    LazyList,
    fit_member,
    foreign_data,
    member_model,
)
from quickwood.estimators.tree_parameters import count_of
from quickwood.grow.bags import Bags, member_seeds, stored_bags
from quickwood.grow.out_of_bag import OutOfBag
from quickwood.model.ensemble import Ensemble
from quickwood.model.fitted import SampleAverage
from quickwood.predict.answers import margins, outputs_among
from quickwood.runtime.arrays import Floats, Ints, Matrix
from quickwood.runtime.docstrings import described


@estimator
class Bagging(OfAnyEstimator):
    """Members that are fitted apart, each on its own sample of the rows and columns."""

    _bodies = (Ensemble, SampleAverage)

    n_estimators: int = same_as(Forest, "n_estimators", default=10, kw_only=False)
    bootstrap: bool = same_as(Forest, "bootstrap", default=True)
    max_samples: float | None = same_as(Forest, "max_samples", default=None)
    max_features: float = parameter(
        "The columns that each member draws: a count, or a share.", COUNT, SHARE, default=1.0
    )
    bootstrap_features: bool = parameter(
        "Whether columns are drawn with replacement.", BOOL, default=False
    )
    oob_score: Any = same_as(Forest, "oob_score", default=False)
    warm_start: bool = same_as(Forest, "warm_start", default=False)
    n_jobs: int | None = same_as(Forest, "n_jobs", default=None)
    verbose: int = same_as(Forest, "verbose", default=0)

    # Its bags are a forest's.
    estimators_samples_, out_of_bag_rows = Forest.estimators_samples_, Forest.out_of_bag_rows
    oob_score_, oob_prediction_ = Forest.oob_score_, Forest.oob_prediction_
    oob_decision_function_ = Forest.oob_decision_function_
    oob_brier_scores_, oob_curve = Forest.oob_brier_scores_, Forest.oob_curve

    @described()
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit each member on its own sample of the rows and columns.

        Returns
        -------
        self
        """
        self._check_parameters()
        if (earlier := self._earlier_model()) and self._is_foreign() == earlier.has_trees:
            raise ValueError("A warm start cannot change between trees and other estimators")
        if self._is_foreign():
            return self._fit_foreign(X, y, sample_weight)
        table, ensemble, records = forest_fit.grow(
            self, X, y, sample_weight, "mean", multi_output=not self._task.has_classes
        )
        return self._set_fitted(table, ensemble, **records)

    def _bags(self, table: TrainingTable) -> Bags:
        bags = forest_fit.row_bags(self, table)
        n_drawn = count_of(self.max_features, bags.n_columns)
        if n_drawn > bags.n_columns:
            raise ValueError(f"max_features must be at most the {bags.n_columns} columns")
        return bags._replace(n_drawn_columns=n_drawn, replace_columns=bool(self.bootstrap_features))

    def _fit_foreign(self, X: Any, y: Any, sample_weight: Any) -> Self:
        seeds, earlier = forest_fit.new_seeds(self), self._earlier_model()
        X = aligned(earlier.schema, X) if earlier else X
        data = foreign_data(self, X, y, sample_weight, earlier.classes if earlier else ())
        bags = self._bags(data.table)
        if (matrix := _encoded(data.X, self.n_jobs)) is not None:
            bags = bags.with_copies(matrix, data.table.targets)
        bags = bags.with_weights(data.table.weights)
        draw_weights = bags.draw_weights(data.table.weights)
        records = forest_fit.bag_records(self, data.table, bags)
        columns = [bags.columns(seed) for seed in seeds]
        if columns and columns[0] is not None and (name := _column_role(self.estimator)):
            raise ValueError(
                f"The members' {name} must reach each of them, so bagging cannot draw columns. "
                "Use the booster's own colsample_bytree instead of max_features"
            )
        members = Parallel(self.n_jobs, verbose=self.verbose)(
            delayed(fit_member)(
                self.estimator,
                take_columns(data.X, drawn),
                data.y,
                draw_weights * bags.counts(seed),
                seed,
            )
            for seed, drawn in zip(seeds, columns, strict=True)
        )
        if earlier and isinstance(earlier.body, SampleAverage):
            members, columns = [*self._members, *members], [*earlier.body.columns, *columns]
            seeds = earlier.records["seeds_"] + seeds
        body = SampleAverage(list(map(member_model, members)), columns)
        if self.oob_score:
            found = _foreign_out_of_bag(data, bags, body, seeds)
            records |= forest_fit.out_of_bag_records(data.table, found, self.oob_score)
        return self._set_fitted(data.table, body, members, seeds_=seeds, **records)

    @property
    def estimators_features_(self) -> LazyList:
        """The distinct columns that each member drew."""
        model = self._model

        def drawn(index: int) -> Ints:
            if isinstance(model.body, SampleAverage):
                columns = model.body.columns[index]
            else:
                columns = stored_bags(model).columns(member_seeds(model)[index])
            return np.arange(self.n_features_in_) if columns is None else columns

        return LazyList(len(self), drawn)


def _encoded(X: Any, n_jobs: int | None) -> Matrix | None:
    """The table as numbers, to find copies in, or None if only its estimator can read it."""
    try:
        return fit_schema(open_table(X), None, 1, n_jobs)[1]
    except (TypeError, ValueError):
        return None


def _column_role(estimator: Any) -> str | None:
    """A parameter, however deep, that gives one column of the table a role of its own."""
    roles = ("exposure_column", "offset_column")
    given = estimator.get_params().items()
    return next((name for name, value in given if name.endswith(roles) and value is not None), None)


def _foreign_out_of_bag(
    data: ForeignData, bags: Bags, body: SampleAverage, seeds: list[int]
) -> OutOfBag:
    """Like `out_of_bag`, for other libraries' estimators."""
    from sklearn.metrics import accuracy_score, r2_score  # Slow to import.

    table = data.table
    total = np.zeros((bags.n_rows, sum(table.output_sizes) or table.targets.shape[1]))
    voters, curve, brier_scores = np.zeros((bags.n_rows, 1)), [], []
    for member, columns, seed in zip(body.members, body.columns, seeds, strict=True):
        if len(rows := np.flatnonzero(bags.counts(seed) == 0)):
            left_out = take_columns(_safe_indexing(data.X, rows), columns)
            total[rows] += outputs_among(member, left_out, table.classes)
            voters[rows] += 1
        scored = voters[:, 0] > 0
        truth, mean = table.targets[scored], total[scored] / voters[scored]
        if scored.sum() < 2:
            curve.append(np.nan)
        else:
            curve.append(
                accuracy_score(truth, mean.argmax(1)) if table.classes else r2_score(truth, mean)
            )
        if table.classes:
            errors = mean - (truth == np.arange(mean.shape[1]))
            brier_scores.append((errors**2).sum(axis=1).mean() if scored.any() else np.nan)
    predictions = total / np.where(voters > 0, voters, np.nan)
    return OutOfBag(predictions, np.array(curve), np.array(brier_scores))


@estimator
class BaggingClassifier(Bagging, Classifier):
    """The mean probabilities of `estimator`, by default a tree, over samples of the table.

    Examples
    --------
    >>> import quickwood as qw
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> bagging = qw.BaggingClassifier(max_features=2, random_state=0).fit(X, y)
    >>> len(bagging), len(bagging.estimators_features_[0])
    (10, 2)
    """

    @available_if(lambda self: hasattr(self.estimator, "decision_function"))  # type: ignore[untyped-decorator]
    @described()
    def decision_function(self, X: Any) -> Floats:
        """Average the members' decision functions, if they have one.

        Returns
        -------
        scores : array of shape (rows,) or (rows, classes)
        """
        return margins(self._model, X, self.n_jobs)


@estimator
class BaggingRegressor(Bagging, Regressor):
    """The mean prediction of `estimator`, by default a tree, over samples of the table.

    Examples
    --------
    >>> import quickwood as qw
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import LinearRegression
    >>> X, y = load_diabetes(return_X_y=True)
    >>> bagging = qw.BaggingRegressor(LinearRegression(), oob_score=True, random_state=0)
    >>> bagging.fit(X, y).oob_score_ > 0.4
    True
    """

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
