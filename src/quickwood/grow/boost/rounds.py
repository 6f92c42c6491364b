"""The boosting loop: rounds, score history, early stopping and the time limit."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Sequence

from quickwood.grow.boost.booster import Booster, tree_keys
from quickwood.grow.boost.record import Notes
from quickwood.runtime.arrays import Floats
from quickwood.runtime.progress import Advance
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
    # If given, it keeps the held-out rows' raw scores before the first round and at the best.
    keep_scores: Callable[[], Callable[[], Floats]] | None = None
    kept_scores: dict[int, Callable[[], Floats]] = dataclasses.field(default_factory=dict)

    @property
    def n_rounds(self) -> int:
        return len(self.notes) // self.n_outputs

    def measure(self) -> None:
        if self.score is not None:
            self.train_scores.append(self.score(self.booster, False))
            self.validation_scores.append(self.score(self.booster, True))
        if self.keep_scores is not None:
            self.kept_scores[self.n_rounds] = self.keep_scores()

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
    is_halted: Callable[[], bool] = lambda: False

    def is_over(self) -> bool:
        return time.monotonic() >= self.deadline or self.is_halted()


def boost(
    runs: Sequence[Run],
    stopping: Stopping,
    n_threads: int,
    advance: Advance = lambda score=None: None,
    turn: int = 1,
    around: Callable[[int], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
) -> int:
    """Grow the runs in step, and return the best number of rounds: at least one.

    Several runs are folds, judged by their mean score. Up to `n_threads` grow at once, and
    take a `turn` of so many rounds between looks at that score. `around` encloses each turn,
    given the rounds at its end.
    """
    done = best = 0
    best_score = -math.inf
    with contextlib.ExitStack() as stack:
        for run in runs:
            stack.enter_context(run.booster.running())
            run.measure()
        while done < stopping.max_rounds and (done == 0 or not stopping.is_over()):
            goal = min(done + turn, stopping.max_rounds)
            with around(goal):
                run_tasks(lambda i, _, goal=goal: runs[i].grow_to(goal), len(runs), n_threads)  # type: ignore[misc]
            while done < goal:
                done += 1
                if stopping.patience is None:
                    advance()
                    best = done
                    continue
                score = sum(run.validation_scores[done] for run in runs) / len(runs)
                advance(score)
                if best == 0 or score > best_score + stopping.tolerance:
                    best, best_score = done, score
                elif done - best >= stopping.patience:
                    for run in runs:
                        del run.train_scores[done + 1 :], run.validation_scores[done + 1 :]
                    return best
            for run in runs:
                run.kept_scores = {k: v for k, v in run.kept_scores.items() if k in (0, best)}
    return best
