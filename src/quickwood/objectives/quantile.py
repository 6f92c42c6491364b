"""The pinball loss, and the absolute error, which is its case for the median."""

import dataclasses
from typing import Self

import numpy as np

from quickwood.objectives.averages import weighted_quantile
from quickwood.objectives.objective import Formula, Objective
from quickwood.objectives.squared_error import ones_like
from quickwood.runtime.arrays import Floats
from quickwood.runtime.jit import inline
from quickwood.runtime.vectors import Vector, where


@inline
def _derivatives(share: float, target: Vector, score: Vector) -> tuple[Vector, Vector]:
    error = score - target
    return where(error > 0, 1 - share, where(error < 0, -share, 0.0)), ones_like(error)


@inline
def _value(share: float, target: Vector, score: Vector) -> Vector:
    error = score - target
    return error * where(error > 0, 1 - share, -share)


@dataclasses.dataclass(frozen=True)
class AbsoluteError(Objective):
    name = "absolute_error"
    formula = Formula(_derivatives, _value)
    backends = frozenset({"cpu"})

    parameter: float = 0.5

    def best_constant(self, targets: Floats, weights: Floats, offset: Floats | None) -> Floats:
        residuals = targets if offset is None else targets - offset[:, 0]
        return np.array([weighted_quantile(residuals, weights, self.parameter)])

    def gradient_unit(self, unit: float) -> float:
        return 1.0

    @property
    def leaf_quantile(self) -> float:
        return self.parameter


class Quantile(AbsoluteError):
    name = "quantile"
    parameter_name = "quantile"

    @classmethod
    def for_targets(cls, given: float | None, targets: Floats, weights: Floats) -> Self:
        if given is None:
            raise ValueError("loss='quantile' needs the parameter quantile, such as quantile=0.9")
        return cls(given)

    def correction(self, targets: Floats, weights: Floats, scores: Floats) -> float:
        """Trees hug their training rows, so too many new rows fall beyond the fitted quantile."""
        return float(self.best_constant(targets, weights, scores)[0])
