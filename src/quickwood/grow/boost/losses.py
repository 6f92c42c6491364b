"""Each loss and its derivatives in the raw score, for scalars and vectors alike.

To add a loss, give it a code, a branch in both functions and a row in `objective.py`.
"""

from quickwood.runtime.elementary import exp, log
from quickwood.runtime.jit import inline
from quickwood.runtime.vectors import Vector, larger, smaller, where

SQUARED, QUANTILE, HUBER, POISSON, TWEEDIE, LOGISTIC, SOFTMAX, GIVEN = range(8)


@inline
def derivatives(
    loss: int, parameter: float, target: Vector, score: Vector
) -> tuple[Vector, Vector]:
    """The gradient, and the hessian or a larger curvature where that is zero.

    Under SOFTMAX the target says whether the row is of this class, and the score is the log of
    its probability.
    """
    error = score - target
    one = where(error == error, 1.0, 1.0)
    if loss == SQUARED:
        return error, one
    if loss == QUANTILE:
        return where(error > 0, 1 - parameter, where(error < 0, -parameter, 0.0)), one
    if loss == HUBER:
        curvature = smaller(parameter / larger(error, 0 - error), 1.0)
        return smaller(larger(error, -parameter), parameter), curvature
    if loss == TWEEDIE:
        low, high = target * exp((1 - parameter) * score), exp((2 - parameter) * score)
        return high - low, (2 - parameter) * high - (1 - parameter) * low
    mean = exp(score)
    if loss == POISSON:
        return mean - target, mean
    rest = 1 - mean
    if loss == LOGISTIC:
        rest = 1 / (1 + mean)
        mean = mean * rest
    return where(target > 0, 0 - rest, mean), mean * rest


@inline
def loss_value(loss: int, parameter: float, target: Vector, score: Vector) -> Vector:
    """Up to a term without the score. Under SOFTMAX, the score is that of the row's own class."""
    error = score - target
    if loss == SQUARED:
        return error * error / 2
    if loss == QUANTILE:
        return error * where(error > 0, 1 - parameter, -parameter)
    if loss == HUBER:
        size = larger(error, 0 - error)
        inner = smaller(size, parameter)
        return inner * (size - inner / 2)
    if loss == POISSON:
        return exp(score) - target * score
    if loss == TWEEDIE:
        low = target * exp((1 - parameter) * score) / (parameter - 1)
        return low + (score if parameter == 2 else exp((2 - parameter) * score) / (2 - parameter))
    if loss == SOFTMAX:
        return 0 - score
    return larger(score, 0.0) - target * score + log(1 + exp(smaller(score, 0 - score)))
