"""Losses that need more than a row's target and score: its query, or its time and risk set."""

import dataclasses
from typing import Protocol, Self

import numpy as np

from quickwood.objectives.objective import Derivatives, Objective
from quickwood.runtime.arrays import Array, Floats, Ints

BLOCK_ROWS = 1 << 14  # Of one task. Blocks do not depend on the threads, so neither do the sums.


class RowSet(Protocol):
    """A loss over some rows, which no other row affects. Scores are those of the whole table."""

    @property
    def weight(self) -> float:
        """The total weight of its terms."""

    def derive(self, scores: Floats, out: Floats, n_threads: int) -> None:
        """Write its rows' gradients and hessians in `out`, which is (2, all rows)."""

    def terms(self, scores: Floats, n_threads: int) -> Floats:
        """The weighted loss of each row or query. A set that derives has its latest scores."""


@dataclasses.dataclass(frozen=True)
class JointObjective(Objective):
    """A loss with kernels of its own, which reads each row's `context` beside its target."""

    backends = frozenset({"cpu"})

    context: Floats = dataclasses.field(default_factory=lambda: np.zeros(0), compare=False)

    def with_context(self, context: Floats | None) -> Self:
        assert context is not None
        return dataclasses.replace(self, context=context)

    def best_constant(self, targets: Floats, weights: Floats, offset: Floats | None) -> Floats:
        """A loss that only compares rows is the same at every constant."""
        return np.zeros(1)

    def row_set(self, rows: Ints, targets: Floats, weights: Floats) -> RowSet:
        """The loss over these rows of the `targets`, `weights` and `context`."""
        raise NotImplementedError

    def start(self, targets: Floats, weights: Floats, held_out: Array | None) -> Derivatives:
        sides = [np.ones(len(targets), bool)] if held_out is None else [~held_out, held_out]
        return _Sides([self.row_set(np.flatnonzero(side), targets, weights) for side in sides])


class _Sides:
    """The training rows and any held-out rows, which so feed no gradient."""

    def __init__(self, sides: list[RowSet]) -> None:
        self._sides, self._scores = sides, np.zeros(0)

    def update(self, scores: Floats, out: Floats, n_threads: int) -> None:
        self._scores = scores
        self._sides[0].derive(scores, out, n_threads)

    def mean_loss(self, held_out: bool, n_threads: int) -> float:
        side = self._sides[held_out]
        return float(side.terms(self._scores, n_threads).sum()) / (side.weight or 1.0)


def block_starts(allowed: Ints, n_rows: int) -> Ints:
    """Which of the ascending `allowed` places, from 0 to `n_rows`, bound the blocks."""
    wanted = np.append(np.arange(0, n_rows, BLOCK_ROWS), n_rows)
    return np.unique(np.searchsorted(allowed, wanted))
