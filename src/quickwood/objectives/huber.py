"""Huber's loss: squared for errors up to delta, and absolute beyond."""

from typing import Self

import numpy as np

from quickwood.objectives.averages import weighted_quantile
from quickwood.objectives.objective import Formula, Objective
from quickwood.objectives.quantile import AbsoluteError
from quickwood.runtime.arrays import Floats
from quickwood.runtime.jit import inline
from quickwood.runtime.vectors import Vector, larger, smaller


@inline
def _derivatives(delta: float, target: Vector, score: Vector) -> tuple[Vector, Vector]:
    error = score - target
    curvature = smaller(delta / larger(error, 0 - error), 1.0)
    return smaller(larger(error, -delta), delta), curvature


@inline
def _value(delta: float, target: Vector, score: Vector) -> Vector:
    size = larger(score - target, target - score)
    inner = smaller(size, delta)
    return inner * (size - inner / 2)


class Huber(Objective):
    name = "huber"
    formula = Formula(_derivatives, _value)
    parameter_name = "huber_delta"

    @classmethod
    def for_targets(cls, given: float | None, targets: Floats, weights: Floats) -> Self:
        """The loss with the given delta, or else with 1.345 robust deviations.

        That is 95% as efficient as least squares on normal noise.
        """
        if given is not None:
            return cls(given)
        distance = np.abs(targets - weighted_quantile(targets, weights, 0.5))
        spread = weighted_quantile(distance, weights, 0.5) or np.average(distance, weights=weights)
        return cls(float(1.345 / 0.6745 * spread) or 1.0)

    def best_constant(self, targets: Floats, weights: Floats, offset: Floats | None) -> Floats:
        return AbsoluteError().best_constant(targets, weights, offset)

    def in_units(self, unit: float) -> Self:
        return type(self)(self.parameter / unit)
