"""Log loss, for classes. Targets are class numbers."""

from typing import ClassVar

import numpy as np

from quickwood.model.ensemble import Link
from quickwood.objectives.averages import coarse_mean, weighted_mean
from quickwood.objectives.objective import Formula, Objective
from quickwood.runtime.arrays import Array, Floats
from quickwood.runtime.elementary import exp, log
from quickwood.runtime.jit import inline
from quickwood.runtime.vectors import Vector, larger, smaller, where


@inline
def _logistic_derivatives(parameter: float, target: Vector, score: Vector) -> tuple[Vector, Vector]:
    odds = exp(score)
    rest = 1 / (1 + odds)
    share = odds * rest
    return share * (1 - target) - rest * target, share * rest


@inline
def _logistic_value(parameter: float, target: Vector, score: Vector) -> Vector:
    return larger(score, 0.0) - target * score + log(1 + exp(smaller(score, 0 - score)))


@inline
def _softmax_derivatives(parameter: float, is_own: Vector, score: Vector) -> tuple[Vector, Vector]:
    """One class's derivatives. `score` is the log of its probability; `is_own` marks its rows."""
    share = exp(score)
    rest = 1 - share
    return where(is_own > 0, 0 - rest, share), share * rest


@inline
def _softmax_value(parameter: float, target: Vector, score: Vector) -> Vector:
    """A row's loss, where `score` is the log of the probability of its own class."""
    return 0 - score


class Logistic(Objective):
    """Two classes. The score is the log odds of the second."""

    formula: ClassVar[Formula | None] = Formula(_logistic_derivatives, _logistic_value)
    link: ClassVar[Link] = "logistic"
    max_step = 10.0
    has_bounded_gradients = True

    def __str__(self) -> str:
        return "loss='log_loss'"

    def essential_kinds(self, targets: Floats) -> Array | None:
        return targets.astype(np.intp)

    def best_constant(self, targets: Floats, weights: Floats, offset: Floats | None) -> Floats:
        is_pair = self.link == "logistic"
        if is_pair and weights.strides == (0,):  # With equal weights, a count is ten times faster.
            n_second = np.count_nonzero(targets != 0)
            totals = np.array([len(targets) - n_second, n_second])
        else:
            totals = np.bincount(targets.astype(np.intp), weights, self.n_outputs + is_pair)
        logs = np.log(
            [max(coarse_mean(one, 1.0, 0.0, 1.0), 1e-15) for one in totals / totals.sum()]
        )
        scores = logs[1:] - logs[0] if is_pair else logs - logs.mean()
        return scores if offset is None else scores - np.average(offset, axis=0, weights=weights)


class Softmax(Logistic):
    """Any other number of classes, with a score for each."""

    formula: ClassVar[Formula | None] = Formula(_softmax_derivatives, _softmax_value)
    link = "softmax"


class SoftLogistic(Logistic):
    """Two classes, where a target is the probability of the second."""

    def __str__(self) -> str:
        return "loss='cross_entropy'"

    def essential_kinds(self, targets: Floats) -> None:
        return None

    def best_constant(self, targets: Floats, weights: Floats, offset: Floats | None) -> Floats:
        share = np.clip([weighted_mean(targets, weights)], 1e-15, 1 - 1e-15)
        scores = np.log(share / (1 - share))
        return scores if offset is None else scores - np.average(offset, axis=0, weights=weights)


def log_loss(n_classes: int) -> Objective:
    return Logistic() if n_classes == 2 else Softmax(n_outputs=n_classes)
