"""Gradient boosting for classes and for numbers."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from quickwood.data.pairing import refuse_reordered
from quickwood.data.training import TrainingTable
from quickwood.estimators.base import (
    Classifier,
    Regressor,
    predict_quantiles,
    predict_quantiles_one,
)
from quickwood.estimators.boosting_base import GradientBoosting
from quickwood.estimators.boosting_targets import (
    loss_of_each,
)
from quickwood.estimators.declarations import (
    ARRAY,
    BOOL,
    DICT,
    FUNCTION,
    POSITIVE,
    estimator,
    number,
    parameter,
)
from quickwood.model.outputs import by_target, squeezed
from quickwood.objectives.log_loss import SoftLogistic, log_loss
from quickwood.objectives.objective import Objective
from quickwood.objectives.own_loss import OwnRegression, own_class_loss
from quickwood.objectives.registry import REGRESSION_LOSSES
from quickwood.predict.answers import outputs, predictions
from quickwood.predict.links import class_shares, inverse_link
from quickwood.runtime.arrays import Array, Floats
from quickwood.runtime.docstrings import described


@estimator
class GradientBoostingClassifier(GradientBoosting, Classifier):
    """Gradient-boosted trees for classes, which by default choose their own settings.

    Examples
    --------
    >>> import quickwood as qw
    >>> from sklearn.datasets import load_breast_cancer
    >>> X, y = load_breast_cancer(return_X_y=True)
    >>> model = qw.GradientBoostingClassifier(random_state=0).fit(X[::2], y[::2])
    >>> model.score(X[1::2], y[1::2]) > 0.9
    True
    """

    loss: Any = parameter(
        "What is minimised. A function `loss(y, raw)` gets class numbers and raw scores, and "
        "returns each row's gradients and hessians. With \"cross_entropy\", y has each row's "
        "probability of class 1.",
        "log_loss", "cross_entropy", FUNCTION, default="log_loss",
    )  # fmt: skip
    class_weight: Any = parameter(
        'Multiplies each row\'s weight, by its label. "balanced" gives every class the same total.',
        DICT, "balanced", None, default=None,
    )  # fmt: skip

    def _objective(self, table: TrainingTable) -> Objective:
        if self._has_soft_labels:
            return loss_of_each(table, lambda _: SoftLogistic())
        n_classes = len(table.classes[0])
        loss = own_class_loss(self.loss, n_classes) if callable(self.loss) else log_loss(n_classes)
        return loss_of_each(table, lambda _: loss)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = tags.classifier_tags.multi_label = True
        return tags

    def _shares(self, raw: Floats) -> Floats:
        return class_shares(self._model.ensemble.link, raw)

    def _by_label(self, shares: Floats) -> Any:
        n_labels = len(self._model.classes)
        return shares if n_labels == 1 else by_target(shares, [2] * n_labels)

    def _all_shares(self, X: Any, offset: Any) -> Floats:
        if offset is not None:
            return self._shares(self._raw_scores(X, offset))
        return outputs(self._model, X, self.n_jobs)

    def _margins(self, raw: Floats) -> Floats:
        return squeezed(raw * self.ensemble_.margin_unit)

    def _labels(self, shares: Floats) -> Array:
        return self._task.decide(shares, self._model.classes)

    @described()
    def decision_function(self, X: Any, offset: Any = None) -> Floats:
        """Give the raw scores: the log odds of the second class, or a score for each of many.

        Returns
        -------
        scores : array of shape (rows,) or (rows, classes)
        """
        return self._margins(self._raw_scores(X, offset))

    @described()
    def predict_proba(self, X: Any, offset: Any = None) -> Any:
        """Predict each class's probability, in the order of `classes_`.

        Returns
        -------
        probabilities : array of shape (rows, classes)
            A list of arrays for several labels.
        """
        return self._by_label(self._all_shares(X, offset))

    @described()
    def predict(self, X: Any, offset: Any = None) -> Array:
        """Predict each row's likeliest class.

        Returns
        -------
        labels : array of shape (rows,) or (rows, labels)
        """
        if offset is None:
            return predictions(self._model, X, self.n_jobs)
        return self._labels(self._all_shares(X, offset))

    @described()
    def predict_log_proba(self, X: Any, offset: Any = None) -> Any:
        """Predict the logarithm of each class's probability.

        Returns
        -------
        logarithms : array of shape (rows, classes)
        """
        with np.errstate(divide="ignore"):
            return self._by_label(np.log(self._all_shares(X, offset)))

    @described()
    def score(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> float:
        """Measure the accuracy of the predictions.

        Returns
        -------
        accuracy : float
        """
        from sklearn.metrics import accuracy_score  # Slow to import.

        refuse_reordered(X=X, y=y, sample_weight=sample_weight)
        return float(accuracy_score(y, self.predict(X, offset), sample_weight=sample_weight))

    @described()
    def staged_decision_function(self, X: Any, offset: Any = None) -> Iterator[Floats]:
        """Give the raw scores after each round.

        Yields
        ------
        scores : array of shape (rows,) or (rows, classes)
        """
        return map(self._margins, self._staged_raw_scores(X, offset))

    @described()
    def staged_predict_proba(self, X: Any, offset: Any = None) -> Iterator[Floats]:
        """Predict each class's probability after each round.

        Yields
        ------
        probabilities : array of shape (rows, classes)
        """
        return map(self._by_label, map(self._shares, self._staged_raw_scores(X, offset)))

    @described()
    def staged_predict(self, X: Any, offset: Any = None) -> Iterator[Array]:
        """Predict after each round.

        Yields
        ------
        predictions : array of shape (rows,)
        """
        return map(self._labels, map(self._shares, self._staged_raw_scores(X, offset)))


@estimator
class GradientBoostingRegressor(GradientBoosting, Regressor):
    """Gradient-boosted trees for numbers, which by default choose their own settings.

    Examples
    --------
    >>> import quickwood as qw
    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True)
    >>> model = qw.GradientBoostingRegressor(random_state=0).fit(X[:300], y[:300])
    >>> model.score(X[300:], y[300:]) > 0.3
    True
    """

    loss: Any = parameter(
        "What is minimised. A function `loss(y, raw)` gets targets and raw scores, and returns "
        "each row's gradient and hessian.",
        *REGRESSION_LOSSES, FUNCTION, default="squared_error",
    )  # fmt: skip
    quantile: float | None = parameter(
        'The level that the loss "quantile" predicts.', number("(0, 1)"), None, default=None
    )
    huber_delta: float | None = parameter(
        'The error above which the loss "huber" is linear; by default 1.345 robust deviations.',
        POSITIVE, None, default=None,
    )  # fmt: skip
    tweedie_power: float | None = parameter(
        'The power of the loss "tweedie", between Poisson\'s and the gamma\'s; by default 1.5.',
        number("(1, 2)"), None, default=None,
    )  # fmt: skip

    quantiles: Any = parameter(
        "Levels for `predict_quantiles`, such as [0.05, 0.95], or True for any level. They are "
        "calibrated on held-out rows, and `predict` stays as it is.",
        BOOL, ARRAY, default=False,
    )  # fmt: skip

    predict_quantiles = predict_quantiles
    predict_quantiles_one = predict_quantiles_one

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _objective(self, table: TrainingTable) -> Objective:
        for kind in REGRESSION_LOSSES.values():
            name = kind.parameter_name
            if name and getattr(self, name) is not None and self.loss != kind.name:
                raise ValueError(f"{name} is only for loss={kind.name!r}")
        if callable(self.loss):
            return loss_of_each(table, lambda _: OwnRegression(function=self.loss))
        kind = REGRESSION_LOSSES[self.loss]
        given = getattr(self, kind.parameter_name) if kind.parameter_name else None
        return loss_of_each(table, lambda targets: kind.for_targets(given, targets, table.weights))

    def _predictions(self, raw: Floats) -> Floats:
        return squeezed(inverse_link(self._model.ensemble.link, raw))

    @described()
    def predict(self, X: Any, offset: Any = None) -> Floats:
        """Predict a number for each row.

        Returns
        -------
        predictions : array of shape (rows,) or (rows, targets)
        """
        return self._predictions(self._raw_scores(X, offset))

    @described()
    def score(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> float:
        """Measure the R² of the predictions.

        Returns
        -------
        r2 : float
        """
        from sklearn.metrics import r2_score  # Slow to import.

        refuse_reordered(X=X, y=y, sample_weight=sample_weight)
        return float(r2_score(y, self.predict(X, offset), sample_weight=sample_weight))

    @described()
    def staged_predict(self, X: Any, offset: Any = None) -> Iterator[Floats]:
        """Predict after each round.

        Yields
        ------
        predictions : array of shape (rows,)
        """
        return map(self._predictions, self._staged_raw_scores(X, offset))
