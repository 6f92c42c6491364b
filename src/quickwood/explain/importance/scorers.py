"""scikit-learn's scorers, applied to predictions that are already made."""

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.metrics import get_scorer

from quickwood.data.training import TrainingTable
from quickwood.explain.provenance import given_targets
from quickwood.model.outputs import by_target, class_labels, class_numbers, squeezed
from quickwood.runtime.arrays import Array, Floats
from quickwood.selection.metrics import Decision


class _EchoRegressor(RegressorMixin, BaseEstimator):
    """Stands in for the model before a scorer: its X is the predictions."""

    def predict(self, X: Floats) -> Array:
        return squeezed(X)


class _EchoClassifier(ClassifierMixin, BaseEstimator):
    def __init__(self, classes: tuple[Array, ...], decision: Decision) -> None:
        self.decision = decision
        self.classes, self.classes_ = classes, classes[0] if len(classes) == 1 else list(classes)

    def predict(self, X: Floats) -> Array:
        if self.decision.threshold is not None:
            return self.classes[0][self.decision.choose(X)]
        return class_labels(class_numbers(X, tuple(map(len, self.classes))), self.classes)

    def predict_proba(self, X: Floats) -> Any:
        return X if len(self.classes) == 1 else by_target(X, tuple(map(len, self.classes)))


def scorer_for(scoring: Any, data: TrainingTable, decision: Decision) -> Callable[[Floats], float]:
    """A scikit-learn scorer, or its name, as a function of the predictions for `data`."""
    if not (isinstance(scoring, str) or callable(scoring)):
        raise TypeError(f"scoring must be one scikit-learn scorer or its name, not {scoring!r}")
    scorer = get_scorer(scoring)
    echo = _EchoClassifier(data.classes, decision) if data.classes else _EchoRegressor()
    y = given_targets(data)
    weights = {"sample_weight": data.weights} if np.ptp(data.weights) > 0 else {}
    return lambda predictions: float(scorer(echo, predictions, y, **weights))
