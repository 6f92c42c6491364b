"""Bagging of trees, or of any estimator."""

from dataclasses import dataclass, field
from functools import reduce
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import is_classifier
from sklearn.utils import _safe_indexing
from sklearn.utils._param_validation import Interval, RealNotInt
from sklearn.utils.metaestimators import available_if
from sklearn.utils.parallel import Parallel, delayed

from quickwood.data.tables import open_table
from quickwood.data.training import TrainingTable, fit_schema
from quickwood.estimators.bagged import Bagged
from quickwood.estimators.base import TreeClassifier, TreeRegressor
from quickwood.estimators.members import (
    ForeignData,
    LazyList,
    aligned,
    fit_member,
    foreign_data,
    take_columns,
)
from quickwood.estimators.parameters import CONSTRAINTS, count_of
from quickwood.estimators.wrapping import Wrapping
from quickwood.grow.bags import Bags
from quickwood.grow.out_of_bag import OutOfBag
from quickwood.model.outputs import outputs_of
from quickwood.runtime.arrays import Floats, Ints, Matrix


@dataclass(eq=False, repr=False, kw_only=True)
class Bagging(Bagged, Wrapping):
    _parameter_constraints: ClassVar = {
        **CONSTRAINTS,
        "max_features": [
            Interval(Integral, 1, None, closed="left"),
            Interval(RealNotInt, 0, 1, closed="right"),
        ],
    }

    n_estimators: int = field(default=10, kw_only=False)
    max_features: float = 1.0
    bootstrap_features: bool = False

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit each member on its own sample of the rows and columns."""
        self._check_parameters()
        if self._continues() and self._is_foreign() != ("members_" in vars(self)):
            raise ValueError("A warm start cannot change between trees and other estimators")
        if self._is_foreign():
            return self._fit_foreign(X, y, sample_weight)
        multi_output = not is_classifier(self)
        table, state = self._grow(X, y, sample_weight, "mean", multi_output=multi_output)
        return self._set_fitted(table, **state)

    def _bags(self, table: TrainingTable) -> Bags:
        bags = super()._bags(table)
        n_drawn = count_of(self.max_features, bags.n_columns)
        if n_drawn > bags.n_columns:
            raise ValueError(f"max_features must be at most the {bags.n_columns} columns")
        return bags._replace(n_drawn_columns=n_drawn, replace_columns=bool(self.bootstrap_features))

    def _fit_foreign(self, X: Any, y: Any, sample_weight: Any) -> Self:
        seeds = self._new_seeds()
        earlier = vars(self) if self._continues() else {}
        X = aligned(self.schema_, X) if earlier else X
        data = foreign_data(self, X, y, sample_weight, self._known_classes())
        bags = self._bags(data.table)
        if (matrix := _encoded(data.X, self.n_jobs)) is not None:
            bags = bags.with_copies(matrix, data.table.targets)
        bags = bags.with_weights(data.table.weights)
        draw_weights = bags.draw_weights(data.table.weights)
        state = self._bag_state(data.table, bags)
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
        for name, new in (("members_", members), ("columns_", columns), ("seeds_", seeds)):
            state[name] = earlier.get(name, []) + new
        if self.oob_score:
            state |= self._oob_state(data.table, _foreign_out_of_bag(data, bags, state))
        return self._set_fitted(data.table, **state)

    def _with_inputs(self, X: Any) -> Any:
        inputs = (take_columns(X, columns) for columns in self.columns_)
        return zip(self.members_, inputs, strict=True)

    def _predict_members(self, X: Any) -> Floats:
        classes = getattr(self, "classes_", None)
        outputs = Parallel(self.n_jobs, return_as="generator")(
            delayed(outputs_of)(member, part, classes) for member, part in self._with_inputs(X)
        )
        return reduce(np.add, outputs) / len(self.members_)

    def _member_seeds(self) -> Ints:
        return np.array(self.seeds_) if "members_" in vars(self) else super()._member_seeds()

    @property
    def estimators_features_(self) -> LazyList:
        """The distinct columns that each member drew."""
        self._check_fitted()
        seeds = self._member_seeds()

        def drawn(index: int) -> Ints:
            if "members_" in vars(self):
                columns = self.columns_[index]
            else:
                columns = self._fitted_bags().columns(seeds[index])
            return np.arange(self.n_features_in_) if columns is None else columns

        return LazyList(len(seeds), drawn)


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


def _foreign_out_of_bag(data: ForeignData, bags: Bags, state: dict[str, Any]) -> OutOfBag:
    """Like `out_of_bag`, for other libraries' estimators."""
    from sklearn.metrics import accuracy_score, r2_score  # Slow to import.

    table, classes = data.table, data.table.classes[0] if data.table.classes else None
    total = np.zeros((bags.n_rows, sum(table.output_sizes) or table.targets.shape[1]))
    voters, curve, brier_scores = np.zeros((bags.n_rows, 1)), [], []
    for member, columns, seed in zip(
        state["members_"], state["columns_"], state["seeds_"], strict=True
    ):
        if len(rows := np.flatnonzero(bags.counts(seed) == 0)):
            left_out = take_columns(_safe_indexing(data.X, rows), columns)
            total[rows] += outputs_of(member, left_out, classes)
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


class BaggingClassifier(Bagging, TreeClassifier):
    """The mean probabilities of `estimator`, by default a tree, over samples of the table."""

    @available_if(lambda self: hasattr(self.estimator, "decision_function"))  # type: ignore[untyped-decorator]
    def decision_function(self, X: Any) -> Floats:
        """The mean of the members' decision functions."""
        self._check_fitted()
        if any(len(member.classes_) != self.n_classes_ for member in self.members_):
            raise ValueError("decision_function needs every member to have seen every class")
        inputs = self._with_inputs(aligned(self.schema_, X))
        return np.mean([member.decision_function(part) for member, part in inputs], axis=0)


class BaggingRegressor(Bagging, TreeRegressor):
    """The mean prediction of `estimator`, by default a tree, over samples of the table."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
