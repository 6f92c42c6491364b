"""The boosting loop: rounds, score history, early stopping and the time limit."""

import dataclasses
import math
import time
from collections.abc import Callable, Sequence

import numpy as np

from quickwood.grow.boost.booster import Booster, tree_keys
from quickwood.grow.boost.record import Notes
from quickwood.runtime.threads import run_tasks


@dataclasses.dataclass
class Run:
    """One model in training. `score(booster, held_out)`, if given, is better when higher."""

    booster: Booster
    n_outputs: int
    seed: int
    score: Callable[[Booster, bool], float] | None = None
    first_round: int = 0
    notes: list[Notes] = dataclasses.field(default_factory=list)
    train_scores: list[float] = dataclasses.field(default_factory=list)
    validation_scores: list[float] = dataclasses.field(default_factory=list)

    @property
    def n_rounds(self) -> int:
        return len(self.notes) // self.n_outputs

    def measure(self) -> None:
        if self.score is not None:
            self.train_scores.append(self.score(self.booster, False))
            self.validation_scores.append(self.score(self.booster, True))

    def grow_to(self, n_rounds: int) -> None:
        for number in range(self.first_round + self.n_rounds, self.first_round + n_rounds):
            self.notes += self.booster.add_round(tree_keys(self.seed, number, self.n_outputs))
            self.measure()


@dataclasses.dataclass(frozen=True)
class Stopping:
    max_rounds: int
    patience: int | None = None  # Rounds without a gain of over `tolerance` in validation score.
    tolerance: float = 0.0
    deadline: float = math.inf  # On `time.monotonic`.


def boost(
    runs: Sequence[Run],
    stopping: Stopping,
    n_threads: int,
    advance: Callable[[], None],
    turn: int = 1,
) -> int:
    """Grow the runs in step, and return the best number of rounds: at least one.

    Several runs are folds, judged by their mean score. They share the threads, one each, and
    take a `turn` of so many rounds between looks at that score.
    """
    done = best = 0
    best_score = -math.inf
    with runs[0].booster.running():
        for run in runs:
            run.measure()
        while done < stopping.max_rounds and (done == 0 or time.monotonic() < stopping.deadline):
            goal = min(done + turn, stopping.max_rounds)
            run_tasks(lambda i, _, goal=goal: runs[i].grow_to(goal), len(runs), n_threads)  # type: ignore[misc]
            while done < goal:
                done += 1
                advance()
                if stopping.patience is None:
                    best = done
                    continue
                score = sum(run.validation_scores[done] for run in runs) / len(runs)
                if best == 0 or score > best_score + stopping.tolerance:
                    best, best_score = done, score
                elif done - best >= stopping.patience:
                    for run in runs:
                        del run.train_scores[done + 1 :], run.validation_scores[done + 1 :]
                    return best
    return best


def assign_folds(
    strata: np.ndarray, groups: np.ndarray | None, n_folds: float, seed: int
) -> np.ndarray:
    """Each row's fold. With a fractional count, folds have their share and the last is short.

    Whole groups go to a fold; without groups, each stratum is spread evenly over the folds.
    """
    rng = np.random.default_rng(seed)
    if groups is not None:
        codes = np.unique(groups, return_inverse=True)[1]
        codes = rng.permutation(codes.max() + 1)[codes]
        sizes = np.bincount(codes)
        folds = ((np.cumsum(sizes) - sizes) * n_folds / len(codes)).astype(np.int64)
        return folds[codes]
    order = rng.permutation(len(strata))
    order = order[np.argsort(strata[order], kind="stable")]
    folds = np.empty(len(strata), np.int64)
    folds[order] = (np.arange(len(strata)) + n_folds / 2) % n_folds
    return folds
