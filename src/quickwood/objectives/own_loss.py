"""A user's own loss: a function of the targets and raw scores that returns the derivatives."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar

import numpy as np

from quickwood.objectives.log_loss import Logistic, Softmax
from quickwood.objectives.objective import Derivatives, Formula, Objective
from quickwood.runtime.arrays import Array, Floats

LossFunction = Callable[[Array, Floats], tuple[Array, Array]]
_LOG_RANGE = 50.0  # Holds the logarithm of any likely target.


@dataclasses.dataclass(frozen=True)
class _OwnLoss(Objective):
    formula: ClassVar[Formula | None] = None
    backends = frozenset({"cpu"})
    has_bounded_gradients = False
    has_values = False

    function: LossFunction = dataclasses.field(kw_only=True)

    def __str__(self) -> str:
        return "a function as the loss"

    def start(self, targets: Floats, weights: Floats, held_out: Array | None) -> Derivatives:
        return _Path(self, targets, weights, held_out)

    def derivatives(self, targets: Floats, scores: Floats) -> tuple[Array, Array]:
        """Gradients and hessians. These and the scores are (outputs, rows)."""
        raw = scores[0].copy() if len(scores) == 1 else scores.T.copy()  # The function may write.
        result = self.function(targets.copy(), raw)
        if [np.shape(part) for part in (result if np.iterable(result) else ())] != [raw.shape] * 2:
            raise ValueError(f"The loss function must return two arrays of shape {raw.shape}")
        gradient, hessian = (np.asarray(part).T.reshape(scores.shape) for part in result)
        return gradient, hessian


class _Path:
    """The function gives no values, so each row's is integrated along the path of its scores."""

    def __init__(
        self, loss: _OwnLoss, targets: Floats, weights: Floats, held_out: Array | None
    ) -> None:
        self._loss, self._targets, self._weights, self._held_out = loss, targets, weights, held_out
        self._losses = np.zeros(len(targets))
        self._last_scores: Floats | None = None

    def update(self, scores: Floats, out: Floats, n_threads: int) -> None:
        gradient, hessian = self._loss.derivatives(self._targets, scores)
        if not (np.isfinite(gradient).all() and np.isfinite(hessian).all()):
            raise ValueError("The loss function returned a gradient or hessian that is not finite")
        if self._last_scores is not None:
            self._losses += ((out[0] + gradient) * (scores - self._last_scores)).sum(0) / 2
        if self._held_out is not None:
            self._last_scores = scores.copy()
        out[0], out[1] = gradient, np.maximum(hessian, 0)

    def mean_loss(self, held_out: bool, n_threads: int) -> float:
        rows = self._held_out == held_out
        return float(np.average(self._losses[rows], weights=self._weights[rows]))


class OwnRegression(_OwnLoss):
    def first_scores(self, targets: Floats, weights: Floats, offset: Floats | None) -> Floats:
        """The constant at which the gradients sum to 0, as the raw score may be on any scale.

        The function always sees every row, as it may know them by position.
        """
        from scipy.optimize import brentq

        start = np.zeros((1, len(targets))) if offset is None else offset.T
        residuals = targets - start[0]

        def gradients(constant: float) -> Floats:
            with np.errstate(all="ignore"):
                return self.derivatives(targets, start + constant)[0][0]

        def slope(constant: float) -> float:
            with np.errstate(all="ignore"):
                return float(np.nan_to_num((gradients(constant) * weights)[weights > 0].sum()))

        # A loss that only compares rows, such as Cox's, is the same at every constant.
        at_zero = gradients(0.0)
        is_balanced = abs(at_zero.sum()) <= 1e-6 * np.abs(at_zero).sum()
        if is_balanced and np.allclose(at_zero, gradients(1.0), 1e-5, 1e-6 * np.abs(at_zero).max()):
            return np.zeros(1)
        low, high = min(residuals.min(), 0) - _LOG_RANGE, max(residuals.max(), 0) + _LOG_RANGE
        if not slope(low) < 0 < slope(high):
            return super().first_scores(targets, weights, offset)
        tolerance = 1e-9 * min(np.ptp(residuals[weights > 0]) or 1, 1)
        return np.array([brentq(slope, low, high, xtol=tolerance, maxiter=200, disp=False)])


class OwnLogistic(_OwnLoss, Logistic):
    pass


class OwnSoftmax(_OwnLoss, Softmax):
    pass


def own_class_loss(function: LossFunction, n_classes: int) -> Objective:
    if n_classes == 2:
        return OwnLogistic(function=function)
    return OwnSoftmax(n_outputs=n_classes, function=function)
