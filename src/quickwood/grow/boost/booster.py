"""What the boosting loop needs of a booster, wherever its rows are."""

import abc
import contextlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from quickwood.data.bins import BinTable
from quickwood.grow.boost.record import Notes
from quickwood.grow.boost.state import LossRows, Rules
from quickwood.objectives.objective import Objective
from quickwood.runtime.arrays import Floats, Int64s
from quickwood.runtime.jit import kernel
from quickwood.runtime.random import draw

Score = Callable[["Booster", bool], float]  # Of the held-out rows or the others; higher is better.


class History(NamedTuple):
    """What a booster's rounds have given so far."""

    notes: list[Notes]
    train_scores: list[float]  # Before the first round and after each, if they are measured.
    validation_scores: list[float]
    # Likewise, what gives the held-out rows' raw scores; None once it is known not to be needed.
    kept: list[Callable[[], Floats] | None]


class Booster(abc.ABC):
    """Adds rounds of trees to one table's scores."""

    @abc.abstractmethod
    def add_round(self, keys: list[int]) -> list[Notes]:
        """One tree for each output, whose random draws are keyed by `keys`."""

    @abc.abstractmethod
    def mean_loss(self, held_out: bool) -> float: ...

    @abc.abstractmethod
    def scores(self, held_out: bool) -> Floats:
        """Shape (rows, outputs)."""

    def running(self) -> contextlib.AbstractContextManager[None]:
        """Encloses all of its rounds."""
        return contextlib.nullcontext()

    def use_threads(self, n_threads: int) -> None:  # noqa: B027
        """Between rounds, take up threads that have become free. The trees stay the same."""

    def skip_rounds(self, keys: list[int]) -> None:  # noqa: B027
        """Make the draws that outlast a round as these earlier rounds, of one tree each, did."""

    def keep_held_out_scores(self) -> Callable[[], Floats]:
        """A function that gives `scores(True)` as they are now. Few are ever called."""
        kept = self.scores(True)
        return lambda: kept

    def measure(self, history: History, score: Score | None, keeps: bool) -> None:
        """Append the present `score` of each side, and if it `keeps` them, the raw scores."""
        if score is not None:
            history.train_scores.append(score(self, False))
            history.validation_scores.append(score(self, True))
        if keeps:
            history.kept.append(self.keep_held_out_scores())

    def add_rounds(self, keys: Int64s, history: History, score: Score | None, keeps: bool) -> None:
        """A round for each row of `keys`, and `measure` after each."""
        for own in keys.tolist():
            history.notes.extend(self.add_round(own))
            self.measure(history, score, keeps)


MakeBooster = Callable[[BinTable, Objective, LossRows, Rules, int], Booster]


def score_by_loss(booster: Booster, held_out: bool) -> float:
    return -booster.mean_loss(held_out)


@kernel
def _draw_keys(seed: int, first: int, keys: Int64s) -> None:
    for i in range(len(keys)):
        keys[i] = draw(seed, first + i)


def tree_keys(seed: int, first_round: int, n_rounds: int, n_outputs: int) -> Int64s:
    """The keys of the trees' random draws, as (rounds, outputs)."""
    keys = np.empty((n_rounds, n_outputs), np.int64)
    _draw_keys(seed, first_round * n_outputs, keys)
    return keys
