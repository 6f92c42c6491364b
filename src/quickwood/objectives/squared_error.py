"""Least squares."""

from quickwood.objectives.objective import Formula, Objective
from quickwood.runtime.jit import inline
from quickwood.runtime.vectors import Vector, where


@inline
def ones_like(numbers: Vector) -> Vector:
    return where(numbers == numbers, 1.0, 1.0)


@inline
def _derivatives(parameter: float, target: Vector, score: Vector) -> tuple[Vector, Vector]:
    return score - target, ones_like(score)


@inline
def _value(parameter: float, target: Vector, score: Vector) -> Vector:
    error = score - target
    return error * error / 2


class SquaredError(Objective):
    name = "squared_error"
    formula = Formula(_derivatives, _value)
    predicts_mean = True
