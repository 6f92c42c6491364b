"""Grows independent models side by side, which fills more cores than sharing out each tree does."""

import dataclasses
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

from quickwood.grow.boost.rounds import Stopping
from quickwood.objectives.several import Several
from quickwood.runtime.threads import run_tasks
from quickwood.selection.backend import Backend

Result = TypeVar("Result")
# With fewer cells, a round that needs Python is mostly that, and threads only wait for each other.
_FEWEST_CELLS = 20_000
_MOST_CELLS = 30_000_000  # Over all the models at once, each of which holds a binned table.


def side_by_side(
    grow: Callable[[int, Stopping, int], Result],
    stoppings: Sequence[Stopping],
    backend: Backend,
    n_columns: int,
    all_are_held: bool = False,
) -> list[Result]:
    """Call `grow(index, stopping, n_threads)` for each model. The results do not depend on how many
    run at once. If one fails or the user interrupts, the others stop after their round.

    If `all_are_held` in memory anyway, none waits for room.
    """
    n_cells, halt = backend.n_rows * n_columns, threading.Event()
    needs_python = backend.objective.formula is None or isinstance(backend.objective, Several)
    n_threads = 1 if needs_python and n_cells < _FEWEST_CELLS else backend.n_threads
    n_with_room = len(stoppings) if all_are_held else _MOST_CELLS // n_cells
    n_at_once = max(1, min(n_threads, len(stoppings), n_with_room))

    finished: list[int] = []

    def later_threads() -> int:
        n_left = len(stoppings) - len(finished)
        return n_threads // n_left if n_left < n_at_once else 0

    def task(index: int, _: int) -> Result:
        stopping = dataclasses.replace(
            stoppings[index], is_halted=halt.is_set, later_threads=later_threads
        )
        try:
            return grow(index, stopping, n_threads // n_at_once)
        except BaseException:
            halt.set()
            raise
        finally:
            finished.append(index)

    try:
        return run_tasks(task, len(stoppings), n_at_once)
    finally:
        halt.set()
