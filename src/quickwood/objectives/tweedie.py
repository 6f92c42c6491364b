"""Tweedie's deviance, for amounts that are often 0, and the gamma deviance for positive ones."""

import dataclasses

from quickwood.objectives.objective import Formula
from quickwood.objectives.poisson import Poisson
from quickwood.runtime.arrays import Floats
from quickwood.runtime.elementary import exp
from quickwood.runtime.jit import inline
from quickwood.runtime.vectors import Vector


@inline
def _derivatives(power: float, target: Vector, score: Vector) -> tuple[Vector, Vector]:
    low, high = target * exp((1 - power) * score), exp((2 - power) * score)
    return high - low, (2 - power) * high - (1 - power) * low


@inline
def _value(power: float, target: Vector, score: Vector) -> Vector:
    low = target * exp((1 - power) * score) / (power - 1)
    return low + (score if power == 2 else exp((2 - power) * score) / (2 - power))


@dataclasses.dataclass(frozen=True)
class Tweedie(Poisson):
    name = "tweedie"
    formula = Formula(_derivatives, _value)
    parameter_name = "tweedie_power"

    parameter: float = 1.5


@dataclasses.dataclass(frozen=True)
class Gamma(Poisson):
    name = "gamma"
    formula = Tweedie.formula

    parameter: float = 2.0

    def check_targets(self, targets: Floats) -> None:
        if len(outside := targets[targets <= 0]):
            raise ValueError(f"{self} needs positive y, but y has {outside[0]}")
