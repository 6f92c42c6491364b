"""Poisson's deviance, for counts. The score is the logarithm of the mean."""

import numpy as np

from quickwood.objectives.averages import weighted_mean
from quickwood.objectives.objective import Formula, Objective
from quickwood.runtime.arrays import Array, Floats
from quickwood.runtime.elementary import exp
from quickwood.runtime.jit import inline
from quickwood.runtime.vectors import Vector


@inline
def _derivatives(parameter: float, target: Vector, score: Vector) -> tuple[Vector, Vector]:
    mean = exp(score)
    return mean - target, mean


@inline
def _value(parameter: float, target: Vector, score: Vector) -> Vector:
    return exp(score) - target * score


class Poisson(Objective):
    name = "poisson"
    formula = Formula(_derivatives, _value)
    link = "exp"
    predicts_mean = True
    max_step = 5.0  # A Newton step on a log scale overshoots badly where the mean is near zero.

    def check_targets(self, targets: Floats) -> None:
        if len(outside := targets[targets < 0]):
            raise ValueError(f"{self} needs non-negative y, but y has {outside[0]}")

    def essential_kinds(self, targets: Floats) -> Array:
        return (targets > 0).astype(np.intp)

    def best_constant(self, targets: Floats, weights: Floats, offset: Floats | None) -> Floats:
        if not targets.any():
            raise ValueError(f"{self} needs some y above 0, but all are 0")
        exposure = 1.0 if offset is None else weighted_mean(np.exp(offset[:, 0]), weights)
        return np.log([weighted_mean(targets, weights) / exposure])
