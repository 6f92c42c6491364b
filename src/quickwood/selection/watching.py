"""Grows a booster in tasks, which callbacks follow and may stop. The trees are the same."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence

from quickwood.grow.boost.rounds import Run, Stopping, boost, grow_in_turns
from quickwood.model.ensemble import Ensemble
from quickwood.runtime.progress import Advance
from quickwood.runtime.watcher import Watcher
from quickwood.selection.backend import Backend
from quickwood.selection.tasks import side_by_side

# A default model has thousands of small rounds, and a callback may score every task's model.
_MOST_STEPS = 20


def boost_by_rounds(
    watcher: Watcher, name: str, runs: Sequence[Run], stopping: Stopping, n_threads: int,
    advance: Advance, model_after: Callable[[int], Ensemble],
) -> int:  # fmt: skip
    """`boost`, as a stage of this `name` in which each round is a task."""
    with watcher.stage(name, stopping.max_rounds) as stage:

        @contextlib.contextmanager
        def as_task(n_rounds: int) -> Iterator[None]:
            task = stage.begin("round")
            yield
            stage.end(task, lambda: model_after(n_rounds))

        stopping = dataclasses.replace(stopping, is_halted=lambda: stage.is_stopped)
        return boost(runs, stopping, n_threads, advance, as_task)


def boost_by_steps(
    watcher: Watcher, runs: Sequence[Run], stoppings: Sequence[Stopping], backend: Backend,
    n_columns: int, advance: Advance, model_after: Callable[..., Ensemble],
) -> None:  # fmt: skip
    """Grow the runs side by side, each by the same share of its rounds in each task.

    `model_after` takes the rounds of each run.
    """
    n_steps = min(_MOST_STEPS, max(one.max_rounds for one in stoppings))

    def grow(index: int, stopping: Stopping, _: int) -> None:
        grow_in_turns([runs[index]], stopping, 1, advance)

    with watcher.stage("boosting", n_steps) as stage, contextlib.ExitStack() as stack:
        for run in runs:
            stack.enter_context(run.booster.running())
        for step in range(1, n_steps + 1):
            task = stage.begin("step")
            goals = [
                dataclasses.replace(one, max_rounds=math.ceil(one.max_rounds * step / n_steps))
                for one in stoppings
            ]
            side_by_side(grow, goals, backend, n_columns, all_are_held=True)
            stage.end(task, functools.partial(model_after, *(run.n_rounds for run in runs)))
            if stage.is_stopped or stoppings[0].is_over():
                break
