"""The boosting loop: rounds, score history, early stopping and the time limit."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Sequence

from quickwood.grow.boost.booster import Booster, History, Score, tree_keys
from quickwood.runtime.arrays import Floats
from quickwood.runtime.progress import Advance
from quickwood.runtime.threads import run_tasks

_SECONDS_A_TURN = 0.01


@dataclasses.dataclass
class Run:
    """One model in training."""

    booster: Booster
    n_outputs: int
    seed: int
    score: Score | None = None
    first_round: int = 0
    keeps_scores: bool = False  # The held-out rows', before the first round and at the best.
    replay: Callable[[int], Floats] | None = None  # If given, it computes those instead.
    history: History = dataclasses.field(default_factory=lambda: History([], [], [], []))

    @property
    def n_rounds(self) -> int:
        return len(self.history.notes) // self.n_outputs

    def grow_to(self, n_rounds: int) -> None:
        first, count = self.first_round + self.n_rounds, n_rounds - self.n_rounds
        keys = tree_keys(self.seed, first, count, self.n_outputs)
        self.booster.add_rounds(keys, self.history, self.score, self.keeps_scores)

    def held_out_scores(self, n_rounds: int) -> Floats | None:
        """After no rounds or the best number, if they were kept."""
        if self.replay is not None:
            return self.replay(n_rounds)
        kept = self.history.kept[n_rounds] if self.keeps_scores else None
        return None if kept is None else kept()


@dataclasses.dataclass(frozen=True)
class Stopping:
    max_rounds: int
    patience: int | None = None  # Rounds without a gain of over `tolerance` in validation score.
    tolerance: float = 0.0
    deadline: float = math.inf  # On `time.monotonic`.
    is_halted: Callable[[], bool] = lambda: False
    # Its share of the threads, once other models have finished and left theirs; 0 until then.
    later_threads: Callable[[], int] = lambda: 0

    def is_over(self) -> bool:
        return time.monotonic() >= self.deadline or self.is_halted()


def boost(
    runs: Sequence[Run],
    stopping: Stopping,
    n_threads: int,
    advance: Advance = lambda score=None: None,
    around: Callable[[int], contextlib.AbstractContextManager[object]] | None = None,
) -> int:
    """Start the runs and `grow_in_turns`."""
    with contextlib.ExitStack() as stack:
        for run in runs:
            stack.enter_context(run.booster.running())
            run.booster.measure(run.history, run.score, run.keeps_scores)
        return grow_in_turns(runs, stopping, n_threads, advance, around)


def grow_in_turns(
    runs: Sequence[Run],
    stopping: Stopping,
    n_threads: int,
    advance: Advance,
    around: Callable[[int], contextlib.AbstractContextManager[object]] | None = None,
) -> int:
    """Grow the runs in step, and return the best number of rounds: at least one.

    Several runs are folds, judged by their mean score, and up to `n_threads` grow at once. A turn
    is a moment's worth of rounds, and never goes past one at which the runs could stop, so its
    length changes nothing. With `around` it is one round, which that encloses, given its number.
    """
    done, best, best_score, turn = runs[0].n_rounds, 0, -math.inf, 1
    while done < stopping.max_rounds and (done == 0 or not stopping.is_over()):
        if (n_free := stopping.later_threads()) > n_threads:
            n_threads = n_free
            for run in runs:
                run.booster.use_threads(n_threads // len(runs))
        goal, began = min(done + turn, stopping.max_rounds), time.monotonic()
        if stopping.patience is not None:
            goal = min(goal, max(best, 1) + stopping.patience)
        with around(goal) if around else contextlib.nullcontext():
            run_tasks(lambda i, _, goal=goal: runs[i].grow_to(goal), len(runs), n_threads)  # type: ignore[misc]
        if around is None:
            pace = (time.monotonic() - began) / (goal - done)
            turn = max(1, int(_SECONDS_A_TURN / max(pace, _SECONDS_A_TURN / (8 * turn))))
        stale = [best]
        for number in range(done + 1, goal + 1):
            stale.append(number)
            if stopping.patience is None:
                advance()
                best = number
                continue
            score = sum([run.history.validation_scores[number] for run in runs]) / len(runs)
            advance(score)
            if best == 0 or score > best_score + stopping.tolerance:
                best, best_score = number, score
        for run in runs:
            if run.keeps_scores:
                for number in set(stale) - {0, best}:
                    run.history.kept[number] = None
        done = goal
        if stopping.patience is not None and done - best >= stopping.patience:
            break
    return best
