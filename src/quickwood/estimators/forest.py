"""Random forests and extremely randomised trees."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import is_classifier
from sklearn.utils._param_validation import StrOptions

from quickwood.estimators.bagged import Bagged
from quickwood.estimators.base import TreeClassifier, TreeRegressor
from quickwood.estimators.fitted import FittedQuantiles
from quickwood.estimators.members import tree_like
from quickwood.estimators.parameters import (
    CLASSIFIER_CONSTRAINTS,
    REGRESSOR_CONSTRAINTS,
    TreeParameters,
)
from quickwood.estimators.tree import DecisionTree, SeveralTargets
from quickwood.model.nodes import node_shapes
from quickwood.predict.leaves import path_matrix
from quickwood.runtime.arrays import Ints


@dataclass(eq=False, repr=False, kw_only=True)
class Forest(TreeParameters, SeveralTargets, Bagged):
    _splitter: ClassVar[str] = "best"

    aggregation: Any = "mean"

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Grow the trees on an array, sparse matrix or frame, which may hold text and gaps."""
        self._validate_params()
        if self.max_samples is not None and not self.bootstrap:
            raise ValueError("max_samples cannot be set if bootstrap=False")
        quantiles = getattr(self, "quantiles", False)
        table, state = self._grow(X, y, sample_weight, self.aggregation, multi_output=not quantiles)
        return self._set_fitted(table, **state)

    def _tree(self) -> DecisionTree:
        return tree_like(self, is_classifier(self), splitter=self._splitter)

    def decision_path(self, X: Any) -> tuple[Any, Ints]:
        """A sparse matrix that marks each row's nodes in all trees, and where each tree starts."""
        from scipy.sparse import hstack

        reached = enumerate(self.apply(X).T)
        paths = [path_matrix(node_shapes(self.ensemble_, tree), nodes) for tree, nodes in reached]
        return hstack(paths, format="csr"), np.cumsum([0, *(path.shape[1] for path in paths)])


@dataclass(eq=False, repr=False, kw_only=True)
class ForestClassifier(Forest, TreeClassifier):
    _parameter_constraints: ClassVar = {
        **CLASSIFIER_CONSTRAINTS,
        "class_weight": [dict, list, StrOptions({"balanced", "balanced_subsample"}), None],
    }

    criterion: str = "gini"
    max_features: float | str | None = "sqrt"
    class_weight: Any = None


@dataclass(eq=False, repr=False, kw_only=True)
class ForestRegressor(Forest, FittedQuantiles, TreeRegressor):
    _parameter_constraints = REGRESSOR_CONSTRAINTS

    criterion: str = "squared_error"
    max_features: float | str | None = 1.0
    quantiles: bool = False


class RandomForestClassifier(ForestClassifier):
    """Trees on bootstrap samples, with a fresh sample of the columns at each split.

    Takes scikit-learn's parameters, those of `TreeParameters`, and `aggregation`: the "mean" of
    the trees' probabilities, or their majority "vote".
    """


class RandomForestRegressor(ForestRegressor):
    """Trees on bootstrap samples, with a fresh sample of the columns at each split.

    Takes scikit-learn's parameters, those of `TreeParameters`, `aggregation` ("mean" or "median"),
    and `quantiles`, which keeps the training targets for `predict_quantiles`.
    """


@dataclass(eq=False, repr=False, kw_only=True)
class ExtraTreesClassifier(ForestClassifier):
    """Like `RandomForestClassifier`, with random thresholds and, by default, all rows."""

    _splitter = "random"

    bootstrap: bool = False


@dataclass(eq=False, repr=False, kw_only=True)
class ExtraTreesRegressor(ForestRegressor):
    """Like `RandomForestRegressor`, with random thresholds and, by default, all rows."""

    _splitter = "random"

    bootstrap: bool = False
