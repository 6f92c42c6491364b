"""A loss for each of several outputs: targets, labels, or the levels of one target's quantiles."""

import dataclasses
from collections.abc import Iterator
from statistics import NormalDist
from typing import Self

import numpy as np

from quickwood.objectives.objective import Objective
from quickwood.runtime.arrays import Floats


@dataclasses.dataclass(frozen=True, kw_only=True)
class Several(Objective):
    """A weighted sum of losses of one kind, each with its own score.

    Targets have a column for each loss, or are one flat array that all of them share.
    """

    backends = frozenset({"cpu"})

    losses: tuple[Objective, ...]
    loss_weights: tuple[float, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "n_outputs", len(self.losses))
        for name in ("formula", "link", "max_step", "has_bounded_gradients"):
            object.__setattr__(self, name, getattr(self.losses[0], name))

    def __str__(self) -> str:
        return "several targets or labels"

    def with_targets(self, targets: Floats) -> Iterator[tuple[Objective, Floats]]:
        """Each loss, and its own targets."""
        columns = list(targets.T) if targets.ndim > 1 else [targets] * self.n_outputs
        return zip(self.losses, columns, strict=True)

    def check_targets(self, targets: Floats) -> None:
        for loss, own in self.with_targets(targets):
            loss.check_targets(own)

    def best_constant(self, targets: Floats, weights: Floats, offset: Floats | None) -> Floats:
        return np.concatenate([
            loss.best_constant(own, weights, None if offset is None else offset[:, [output]])
            for output, (loss, own) in enumerate(self.with_targets(targets))
        ])  # fmt: skip

    def in_units(self, unit: float) -> Self:
        return dataclasses.replace(self, losses=tuple(one.in_units(unit) for one in self.losses))

    def gradient_unit(self, unit: float) -> float:
        return self.losses[0].gradient_unit(unit)

    def random_mix(self, rng: np.random.Generator) -> Floats:
        """How much of each output's gradient goes into the one that a shared tree is grown on."""
        return rng.integers(2, size=self.n_outputs) * 2.0 - 1


def normal_scores(levels: Floats) -> Floats:
    """The standard normal distribution's quantiles at these levels."""
    return np.array([NormalDist().inv_cdf(level) for level in levels])


class Levels(Several):
    """Pinball losses at several levels of one target."""

    def random_mix(self, rng: np.random.Generator) -> Floats:
        """Mostly the spread, as the levels start from a model that has the location already."""
        scores = normal_scores(np.array([loss.parameter for loss in self.losses]))
        return scores + rng.standard_normal() * 0.5
