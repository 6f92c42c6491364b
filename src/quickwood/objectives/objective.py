"""What every loss provides."""

import dataclasses
import math
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Protocol, Self

import numpy as np

from quickwood.model.ensemble import Link
from quickwood.objectives.averages import weighted_mean
from quickwood.runtime.arrays import Array, Floats, Ints, binary_scale
from quickwood.runtime.vectors import Vector


class Formula(NamedTuple):
    """A loss of one row, as `@inline` functions of `(parameter, target, score)`.

    They serve scalars and vectors alike, and are compiled into the CPU's and the GPU's kernels.
    """

    # The gradient in the score, and the hessian or a larger curvature where that is zero.
    derivatives: Callable[[float, Vector, Vector], tuple[Vector, Vector]]
    value: Callable[[float, Vector, Vector], Vector]  # Up to a term without the score.


class Derivatives(Protocol):
    """Follows the scores of one booster, for an objective with no formula."""

    def update(self, scores: Floats, out: Floats, n_threads: int) -> None:
        """Fill `out`, which is (2, outputs, rows), with gradients and hessians before weighting."""

    def mean_loss(self, held_out: bool, n_threads: int) -> float:
        """The mean loss of the held-out or the training rows, at the last update's scores."""


@dataclasses.dataclass(frozen=True)
class Objective:
    """A loss and all that follows from it. The defaults suit a regressor whose score is its answer.

    A subclass with a `name` is offered as `GradientBoostingRegressor(loss=name)`. Scores and
    offsets are of shape (rows, outputs), and targets of shape (rows,).
    """

    name: ClassVar[str] = ""
    formula: ClassVar[Formula | None] = None  # Without one, `start` gives the derivatives.
    link: ClassVar[Link] = "identity"
    backends: ClassVar[frozenset[str]] = frozenset({"cpu", "cuda"})
    parameter_name: ClassVar[str | None] = None  # The estimator's parameter for `parameter`.
    predicts_mean: ClassVar[bool] = False  # If so, predictions must add up to the targets.
    max_step: ClassVar[float] = math.inf  # Of a leaf, before the learning rate.
    # If so, rows with tiny gradients are fitted already, not drowned by an outlier.
    has_bounded_gradients: ClassVar[bool] = False
    has_values: ClassVar[bool] = True  # Whether the loss of any scores is known, as trials need.
    default_l2: ClassVar[float] = 0.5  # Of a booster that chooses its own settings.

    parameter: float = 0.0
    n_outputs: int = 1

    @classmethod
    def for_targets(cls, given: float | None, targets: Floats, weights: Floats) -> Self:
        """The loss with the user's value for `parameter_name`, or its default on these targets."""
        return cls() if given is None else cls(given)

    def __str__(self) -> str:
        return f"loss={self.name!r}"

    def require_device(self, backend: str) -> None:
        if backend not in self.backends:
            raise ValueError(f"device={backend!r} does not support {self}; use device='cpu'")

    def check_targets(self, targets: Floats) -> None:
        """Raise a ValueError for a target outside the loss's domain."""

    def essential_kinds(self, targets: Floats) -> Array | None:
        """A number for each row, where training must keep some rows of every number."""
        return None

    def first_scores(self, targets: Floats, weights: Floats, offset: Floats | None) -> Floats:
        """The best constant for each output, or near it; the trees take up the rest.

        Rows with a weight of 0 are held out, and must not affect it.
        """
        rows: slice | Array = slice(None) if weights.all() else weights > 0
        own_offset = None if offset is None else offset[rows]
        return self.best_constant(targets[rows], weights[rows], own_offset)

    def best_constant(self, targets: Floats, weights: Floats, offset: Floats | None) -> Floats:
        """The score with the least loss. For a mean, predictions then add up to the targets."""
        residuals = targets if offset is None else targets - offset[:, 0]
        return np.array([weighted_mean(residuals, weights)])

    @property
    def leaf_quantile(self) -> float | None:
        """The quantile of its residuals that each leaf takes, or None for a Newton step."""
        return None

    def correction(self, targets: Floats, weights: Floats, scores: Floats) -> float:
        """What to add to every score, going by these rows that the model has not seen."""
        return 0.0

    def unit_for(self, targets: Floats) -> float:
        """What to divide the targets by, as squares of extreme ones would overflow or vanish."""
        magnitude = max(targets.max(), -targets.min())
        is_extreme = self.link == "identity" and not 1e-100 < magnitude < 1e100
        return binary_scale(magnitude) if is_extreme and self.formula else 1.0

    def in_units(self, unit: float) -> Self:
        """The same loss for targets that are divided by `unit`."""
        return self

    def gradient_unit(self, unit: float) -> float:
        """What dividing the targets by `unit` divides the gradients by."""
        return unit

    def with_context(self, context: Floats | None) -> Self:
        """The loss for rows that each have a number beside their target: a query or a time."""
        return self

    @property
    def queries(self) -> Ints | None:
        """Each row's query, where a split or a sample of the rows must keep those whole."""
        return None

    def start(self, targets: Floats, weights: Floats, held_out: Array | None) -> Derivatives:
        """Make what computes one booster's derivatives, for a loss with no `formula`."""
        raise NotImplementedError
