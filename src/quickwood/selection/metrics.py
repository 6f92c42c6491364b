"""Scores of predictions that are already made.

The figures are those of `sklearn.metrics`, which takes longer to import than a small table takes
to fit, and which gives no loss for each row.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from quickwood.model.fitted import FittedModel
from quickwood.model.outputs import by_target, class_numbers
from quickwood.model.tasks import Task
from quickwood.runtime.arrays import Array, Floats, Ints, dot
from quickwood.selection.concordance import concordance_index
from quickwood.selection.ranking_metrics import Ranking

# From predictions (rows, ..., outputs) and targets (rows, 1..., targets) to losses (rows, ...).
RowLoss = Callable[[Floats, Floats], Floats]
Scores = dict[str, float]

LABELS = {
    "log_loss": "log loss",
    "brier": "Brier score",
    "accuracy": "accuracy",
    "f1": "F1",
    "macro_f1": "macro F1",
    "auc": "AUC",
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R²",
    "pinball_loss": "pinball loss",
    "coverage": "share at or below",
    "quantiles_loss": "quantiles' pinball loss",
    "interval_coverage": "share in the interval",
    "interval_width": "interval width",
    "poisson_deviance": "Poisson deviance",
    "gamma_deviance": "gamma deviance",
    "tweedie_deviance": "Tweedie deviance",
    "concordance": "concordance",
    "ndcg": "NDCG",
    "best_first": "best row first",
}
RARE_SHARE = 0.25  # A class with less of the weight than this is the one that people look for.
_TINY = float(np.finfo(np.float64).eps)


@dataclasses.dataclass(frozen=True)
class Metric:
    """A mean over rows of a loss, which the true probability, mean or quantile makes smallest."""

    name: str  # A key of LABELS.
    row_losses: RowLoss
    quantile: float | None = None  # The one that is asked for; None for a mean or for shares.
    accepts: Callable[[Floats], bool] = lambda targets: True

    @property
    def label(self) -> str:
        return LABELS[self.name]

    def mean(self, predictions: Floats, targets: Array, weights: Floats | None = None) -> float:
        """The weighted mean loss, or NaN if the metric is not defined for these targets."""
        if not self.accepts(targets):
            return math.nan
        columns = (array.reshape(len(array), -1) for array in (predictions, targets))
        return float(np.average(self.row_losses(*columns), weights=weights))


def _no_row_losses(predictions: Floats, targets: Floats) -> Floats:
    raise ValueError("A score of the order of rows has no loss for each row")


@dataclasses.dataclass(frozen=True)
class OrderMetric(Metric):
    """How well the predictions order the rows, where higher is better. Targets have two columns."""

    row_losses: RowLoss = _no_row_losses
    # From targets, predictions and weights to this score and those that are printed beside it.
    scores: Callable[[Floats, Floats, Floats], Scores] = dataclasses.field(kw_only=True)

    def mean(self, predictions: Floats, targets: Array, weights: Floats | None = None) -> float:
        """The score, or NaN if no rows can be compared."""
        weights = np.ones(len(targets)) if weights is None else weights
        return self.scores(targets, predictions.ravel(), weights)[self.name]


CONCORDANCE = OrderMetric(
    "concordance", scores=lambda *row: {"concordance": concordance_index(*row)}
)


def ndcg(n_counted: int, has_linear_gain: bool) -> OrderMetric:
    """The NDCG metric, for targets that are a grade and the number of a query."""

    def scores(targets: Floats, predictions: Floats, weights: Floats) -> Scores:
        ranking = Ranking.of(targets[:, 0], targets[:, 1], predictions, weights)
        return {
            "ndcg": ranking.ndcg(n_counted, has_linear_gain),
            "best_first": ranking.best_first(),
        }

    return OrderMetric("ndcg", scores=scores)


def ndcg_settings(parameters: Mapping[str, Any]) -> tuple[int, bool]:
    """The arguments of `ndcg`, from a ranker's parameters."""
    return parameters.get("ndcg_at", 10), parameters.get("gain") == "linear"


# Its mean is the square of the score that it is named for.
SQUARED_ERROR = Metric("rmse", lambda p, y: ((p - y) ** 2).mean(axis=-1))
ABSOLUTE_ERROR = Metric("mae", lambda p, y: np.abs(p - y).mean(axis=-1), quantile=0.5)


def pinball_loss(quantile: float) -> Metric:
    def row_losses(predictions: Floats, targets: Floats) -> Floats:
        excess = targets - predictions
        return np.maximum(quantile * excess, (quantile - 1) * excess).mean(axis=-1)

    return Metric("pinball_loss", row_losses, quantile)


def deviance(power: float) -> Metric:
    """Tweedie's deviance, which is Poisson's at a power of 1 and the gamma deviance at 2."""

    def row_losses(predictions: Floats, y: Floats) -> Floats:
        mean = np.maximum(predictions, 1e-100)  # A tree's mean of zeros still has a finite loss.
        if power == 1:
            half = y * np.log(np.where(y > 0, y, 1) / mean) - y + mean
        elif power == 2:
            half = np.log(mean / y) + y / mean - 1
        else:
            low, high = 1 - power, 2 - power
            half = y**high / (low * high) - y * mean**low / low + mean**high / high
        return 2 * half.mean(axis=-1)

    def accepts(y: Floats) -> bool:
        return bool(y.min() > 0 if power == 2 else y.min() >= 0)

    family = {1.0: "poisson", 2.0: "gamma"}.get(power, "tweedie")
    return Metric(f"{family}_deviance", row_losses, accepts=accepts)


def true_shares(shares: Floats, targets: Floats) -> Floats:
    """Each row's probability of its own class."""
    return np.take_along_axis(shares, targets.astype(np.intp), axis=-1)[..., 0]


LOG_LOSS = Metric("log_loss", lambda p, y: -np.log(true_shares(p, y).clip(_TINY, 1 - _TINY)))


def log_loss(n_classes: Sequence[int]) -> Metric:
    """`LOG_LOSS`, averaged over targets that have so many classes each."""

    def row_losses(shares: Floats, targets: Floats) -> Floats:
        parts = enumerate(by_target(shares, n_classes))
        return np.mean([LOG_LOSS.row_losses(own, targets[..., [i]]) for i, own in parts], axis=0)

    return Metric("log_loss", row_losses) if len(n_classes) > 1 else LOG_LOSS


def brier_score(n_classes: Sequence[int]) -> Metric:
    """The squared error of the shares, averaged over targets that have so many classes each."""

    def row_losses(shares: Floats, targets: Floats) -> Floats:
        # With two classes, both make the same error, and it is counted once.
        losses = [
            (1 - 2 * true_shares(own, targets[..., [index]]) + (own * own).sum(axis=-1))
            / (2 if n_classes[index] == 2 else 1)
            for index, own in enumerate(by_target(shares, n_classes))
        ]
        return np.mean(losses, axis=0)

    return Metric("brier", row_losses)


def mistakes(n_classes: Sequence[int]) -> RowLoss:
    """1 for a row with any wrong class. Its mean is 1 less the accuracy."""
    return lambda shares, targets: (class_numbers(shares, n_classes) != targets).any(axis=-1) * 1.0


def unexplained_variance(targets: Floats, weights: Floats) -> RowLoss:
    """Squared errors over the variance of `targets` (rows, targets). Its mean is 1 less R²."""
    variance = np.average((targets - np.average(targets, 0, weights)) ** 2, 0, weights)
    variance[variance == 0] = np.inf  # Nothing can explain a constant.
    return lambda predictions, y: ((predictions - y) ** 2 / variance).mean(axis=-1)


# By a regressor's `loss` or `criterion`, from its parameters. Any other gets the squared error.
_METRIC_OF_LOSS: dict[str, Callable[[Mapping[str, Any]], Metric]] = {
    "absolute_error": lambda _: ABSOLUTE_ERROR,
    "huber": lambda _: ABSOLUTE_ERROR,
    "quantile": lambda parameters: pinball_loss(parameters.get("quantile") or 0.5),
    "poisson": lambda _: deviance(1),
    "gamma": lambda _: deviance(2),
    "tweedie": lambda parameters: deviance(parameters.get("tweedie_power") or 1.5),
}


class Aim(NamedTuple):
    """What decides how a model is best judged."""

    task: Task
    parameters: Mapping[str, Any]
    is_boosted: bool
    predicts_positive_means: bool = False


@functools.singledispatch
def aim_of(model: FittedModel) -> Aim:
    """Classes of estimators register how to get theirs, which needs no fit."""
    if not model.has_trees:
        return Aim(model.task, model.recipe.parameters, False)
    trees = model.ensemble
    return Aim(model.task, model.recipe.parameters, trees.combiner == "sum", trees.link == "exp")


def _metric_of_loss(parameters: Mapping[str, Any]) -> Metric | None:
    """That of a regressor's own loss, or of its members'."""
    loss = str(parameters.get("loss") or parameters.get("criterion"))
    if loss in _METRIC_OF_LOSS:
        return _METRIC_OF_LOSS[loss](parameters)
    member = parameters.get("estimator")
    return None if member is None else _metric_of_loss(member.get_params(deep=False))


def leading_metric(model: Any, n_classes: Sequence[int]) -> Metric:
    """The metric that suits the task and loss of a `FittedModel` or an estimator.

    `n_classes` has a count for each target, and is empty for regression.
    """
    aim = aim_of(model)
    if aim.task.name == "survival":
        return CONCORDANCE
    if aim.task.name == "ranking":
        return ndcg(*ndcg_settings(aim.parameters))
    if len(n_classes):
        # A tree or a forest may give a class a share of 0, and one such row would decide log loss.
        return log_loss(n_classes) if aim.is_boosted else brier_score(n_classes)
    # A converted model has no loss, so its link tells.
    by_link = deviance(1) if aim.predicts_positive_means else SQUARED_ERROR
    return _metric_of_loss(aim.parameters) or by_link


class Decision(NamedTuple):
    """How probabilities become a class."""

    positive: int | None = None  # The class that F1, AUC and the threshold are about.
    threshold: float | None = None

    def choose(self, shares: Floats) -> Ints:
        if self.threshold is None:
            return shares.argmax(1)
        others = shares.copy()
        others[:, self.positive] = -1
        is_positive = shares[:, self.positive] >= self.threshold
        return np.where(is_positive, self.positive or 0, others.argmax(1))


def positive_class(y: Array, weights: Floats | None = None) -> int:
    """Which of two classes to score: the second, unless the first is rare."""
    return 0 if 0 < np.average(y == 0, weights=weights) < RARE_SHARE else 1


def auc(is_positive: Array, share: Floats, weights: Floats) -> float:
    """The chance that a positive row has a higher share than a negative one; a tie counts half."""
    _, rank = np.unique(share, return_inverse=True)
    positives, negatives = (
        np.bincount(rank, weights * side) for side in (is_positive, ~is_positive)
    )
    wins = dot(positives, negatives.cumsum() - negatives / 2)
    return float(wins / (positives.sum() * negatives.sum()))


def class_totals(y: Ints, chosen: Ints, weights: Floats, n_classes: int) -> Floats:
    """Three rows: the weight that is of each class, that is predicted as it, and that is both."""
    pairs = [(y, weights), (chosen, weights), (y, weights * (chosen == y))]
    return np.array([np.bincount(codes, counts, n_classes) for codes, counts in pairs])


@dataclasses.dataclass(frozen=True)
class Scorecard:
    """The scores that are printed for a model with one target. The leading one comes first.

    Targets are numbers, or class numbers. Predictions are numbers, or a column for each class.
    A class that the model lacks is numbered after all of its own.
    """

    leading: Metric
    n_classes: int = 0
    decision: Decision = Decision()  # noqa: RUF009

    def scores(self, y: Array, predictions: Floats, weights: Floats) -> Scores:
        if isinstance(self.leading, OrderMetric):
            return self.leading.scores(y, predictions, weights)
        found = (self._class_scores if self.n_classes else self._number_scores)(
            y, predictions, weights
        )
        return {self.leading.name: found[self.leading.name]} | found

    def _class_scores(self, y: Ints, shares: Floats, weights: Floats) -> Scores:
        has_unknown = y.max() >= shares.shape[1]
        if has_unknown:
            shares = np.pad(shares, [(0, 0), (0, 1)])
        positive, width = self.decision.positive, shares.shape[1]
        true, predicted, right = class_totals(y, self.decision.choose(shares), weights, width)
        judged = np.flatnonzero(true + predicted) if positive is None else np.array([positive])
        aucs = [auc(y == c, shares[:, c], weights) for c in judged if 0 < true[c] < true.sum()]
        f1 = [2 * right[c] / (true[c] + predicted[c]) if right[c] else 0.0 for c in judged]
        brier = brier_score([width]).mean(shares, y, weights)
        return {
            "log_loss": LOG_LOSS.mean(shares, y, weights),
            "brier": brier / 2 if self.n_classes == 2 < width else brier,
            "accuracy": right.sum() / true.sum(),
            "macro_f1" if positive is None else "f1": sum(f1) / len(f1),
            "auc": sum(aucs) / len(aucs) if aucs else math.nan,
        }

    def _number_scores(self, y: Floats, predictions: Floats, weights: Floats) -> Scores:
        own = {self.leading.name: self.leading.mean(predictions, y, weights)}
        if self.leading.name == "pinball_loss":  # A quantile is not meant to be near the target.
            return own | {"coverage": float(np.average(y <= predictions, weights=weights))}
        squared_error = SQUARED_ERROR.mean(predictions, y, weights)
        variance = SQUARED_ERROR.mean(np.full(len(y), np.average(y, weights=weights)), y, weights)
        return own | {
            "rmse": math.sqrt(squared_error),
            "mae": ABSOLUTE_ERROR.mean(predictions, y, weights),
            "r2": 1 - squared_error / variance if np.ptp(y[weights > 0]) else math.nan,
        }

    def constant(self, y: Array, weights: Floats, exposures: Floats | None = None) -> Any:
        """The best prediction that ignores the columns: class shares, a mean or a quantile.

        Given `exposures`, it is the overall rate.
        """
        if isinstance(self.leading, OrderMetric):  # Any constant leaves the order to chance.
            return 0.0
        if exposures is not None:
            return (y * weights).sum() / (exposures * weights).sum()
        if self.n_classes:
            return np.bincount(y, weights, self.n_classes) / weights.sum()
        if self.leading.quantile is None:
            return np.average(y, weights=weights)
        return np.quantile(y, self.leading.quantile, weights=weights, method="inverted_cdf")

    def baseline(
        self, y: Array, weights: Floats, constant: Any = None, exposures: Floats | None = None
    ) -> Scores:
        """The scores of giving every row the same `constant`, by default that of these rows.

        Given `exposures`, the constant is a rate, which each row's exposure multiplies.
        """
        constant = self.constant(y, weights, exposures) if constant is None else constant
        if not self.n_classes:
            sizes = np.ones(len(y)) if exposures is None else exposures
            return self.scores(y, constant * sizes, weights)
        # One weighted row for each class scores the same as all rows.
        totals: Array = np.bincount(y, weights)
        present = np.flatnonzero(totals)
        return self.scores(present, np.tile(constant, (len(present), 1)), totals[present])
