"""Scores of predictions that are already made."""

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.metrics import get_scorer

from quickwood.data.training import TrainingTable
from quickwood.model.outputs import by_target, class_labels, class_numbers, squeezed
from quickwood.runtime.arrays import Array, Floats

# Maps predictions (rows, ..., outputs) and targets (rows, 1..., targets) to a loss (rows, ...).
RowLoss = Callable[[Floats, Floats], Floats]


def true_shares(shares: Floats, targets: Floats) -> Floats:
    return np.take_along_axis(shares, targets.astype(np.intp), axis=-1)[..., 0]


def row_losses(data: TrainingTable) -> dict[str | None, RowLoss]:
    """The loss of each score that is a constant less a mean over rows. None is the default."""
    sizes = data.output_sizes
    losses: dict[str | None, RowLoss]
    if sizes:
        losses = {"accuracy": lambda p, y: (class_numbers(p, sizes) != y).any(axis=-1) * 1.0}
        losses[None] = losses["accuracy"]
        if len(sizes) == 1:
            tiny, scale = np.finfo(float).eps, 0.5 if sizes[0] == 2 else 1.0
            losses["neg_log_loss"] = lambda p, y: -np.log(true_shares(p, y).clip(tiny, 1 - tiny))
            losses["neg_brier_score"] = lambda p, y: (
                scale * (1 - 2 * true_shares(p, y) + (p * p).sum(axis=-1))
            )
    else:
        centred = data.targets - np.average(data.targets, 0, data.weights)
        variance = np.average(centred**2, 0, data.weights)
        variance[variance == 0] = np.inf  # Nothing can explain a constant.
        losses = {
            "r2": lambda p, y: ((p - y) ** 2 / variance).mean(axis=-1),
            "neg_mean_squared_error": lambda p, y: ((p - y) ** 2).mean(axis=-1),
            "neg_mean_absolute_error": lambda p, y: np.abs(p - y).mean(axis=-1),
        }
        losses[None] = losses["r2"]
    return losses


class _EchoRegressor(RegressorMixin, BaseEstimator):
    """Stands in for the model before a scorer: its X is the predictions."""

    def predict(self, X: Floats) -> Array:
        return squeezed(X)


class _EchoClassifier(ClassifierMixin, BaseEstimator):
    def __init__(self, classes: tuple[Array, ...]) -> None:
        self.classes, self.classes_ = classes, classes[0] if len(classes) == 1 else list(classes)

    def predict(self, X: Floats) -> Array:
        return class_labels(class_numbers(X, tuple(map(len, self.classes))), self.classes)

    def predict_proba(self, X: Floats) -> Any:
        return X if len(self.classes) == 1 else by_target(X, tuple(map(len, self.classes)))


def scorer_for(scoring: Any, data: TrainingTable) -> Callable[[Floats], float]:
    """A scikit-learn scorer, or its name, as a function of the predictions for `data`."""
    if not (isinstance(scoring, str) or callable(scoring)):
        raise TypeError(f"scoring must be one scikit-learn scorer or its name, not {scoring!r}")
    scorer = get_scorer(scoring)
    echo = _EchoClassifier(data.classes) if data.classes else _EchoRegressor()
    y = class_labels(data.targets, data.classes) if data.classes else squeezed(data.targets)
    weights = {"sample_weight": data.weights} if np.ptp(data.weights) > 0 else {}
    return lambda predictions: float(scorer(echo, predictions, y, **weights))
