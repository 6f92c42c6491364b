"""What the estimators of one ensemble share: `fitted.py`, joined with scikit-learn's classes."""

import numbers
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

from quickwood.data.pairing import refuse_reordered
from quickwood.data.training import TrainingTable
from quickwood.estimators.fitted import FittedClassifier, FittedRegressor, FittedTrees


def draw_seeds(random_state: Any, count: int) -> list[int]:
    """Seeds from a `random_state` parameter. A larger count only adds to the list."""
    if not isinstance(random_state, numbers.Integral):
        random_state = (random_state or np.random).randint(2**31 - 1)
    return np.random.SeedSequence(int(random_state)).generate_state(count).tolist()


class ScoredClassifier(ClassifierMixin):
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy of `predict(X)`."""
        refuse_reordered(X=X, y=y, sample_weight=sample_weight)
        return super().score(X, y, sample_weight)


class ScoredRegressor(RegressorMixin):
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The R² of `predict(X)`."""
        refuse_reordered(X=X, y=y, sample_weight=sample_weight)
        return super().score(X, y, sample_weight)


class TreeModel(FittedTrees, BaseEstimator):
    def _set_fitted(self, table: TrainingTable, **state: Any) -> Self:
        if table.classes:
            state["classes_"] = list(table.classes) if table.classes[1:] else table.classes[0]
        return self._replace_state(schema_=table.schema, **state)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags


class TreeClassifier(ScoredClassifier, FittedClassifier, TreeModel):
    pass


class TreeRegressor(ScoredRegressor, FittedRegressor, TreeModel):
    pass
