"""Shares the steps of one kernel among threads, with hand-offs of well under a microsecond.

The leader posts a step of several tasks, and any thread claims them. It waits only for tasks that
another thread has started, so a helper that the system has paused, or never ran, holds nothing up.
"""

import contextlib
from collections.abc import Iterator

import numpy as np

from quickwood.runtime.arrays import Ints, reserve
from quickwood.runtime.jit import inline
from quickwood.runtime.machine import atomic_add, atomic_load, atomic_replace, yield_core

CLOSED = -1
_LINE = 16  # Numbers from one shared counter to the next, so that they share no cache line.
_POSTED, _IS_CLOSED, _HINT, _IS_RESTING, _FINISHED, _CLAIMS = 0, 1, 2, 3, _LINE, 2 * _LINE
_TASK_BITS, _KIND_BITS = 16, 4
_SPINS = 16383  # Looks between offers of the core to other threads.
_PATIENCE = 120 * _SPINS


def make_board(max_tasks: int) -> Ints:
    return reserve(_CLAIMS + max_tasks * _LINE, np.int64)


def close_board(board: Ints) -> None:
    board[_IS_CLOSED] = 1


@contextlib.contextmanager
def resting(board: Ints) -> Iterator[None]:
    """No step will come meanwhile, so helpers stop looking for one at once."""
    board[_IS_RESTING] = 1
    try:
        yield
    finally:
        board[_IS_RESTING] = 0


@inline
def post_step(board: Ints, kind: int, n_tasks: int, hint: int) -> int:
    """Returns the step: a number that grows with each post, and holds its kind and task count."""
    board[_FINISHED], board[_HINT] = 0, hint
    previous = board[_POSTED]
    serial = (previous >> _TASK_BITS + _KIND_BITS) + 1
    step = (serial << _KIND_BITS | kind) << _TASK_BITS | n_tasks
    atomic_add(board, _POSTED, step - previous)
    return step


@inline
def hint(board: Ints) -> int:
    """A number that arrives with the step, in its cache line. It may be a later step's."""
    return board[_HINT]


@inline
def kind_of(step: int) -> int:
    return step >> _TASK_BITS & (1 << _KIND_BITS) - 1


@inline
def task_count(step: int) -> int:
    return step & (1 << _TASK_BITS) - 1


@inline
def claim(board: Ints, step: int, task: int) -> bool:
    last = atomic_load(board, _CLAIMS + task * _LINE)
    return last < step and atomic_replace(board, _CLAIMS + task * _LINE, last, step)


@inline
def report_done(board: Ints, step: int) -> bool:
    """Returns whether that was the step's last task."""
    return atomic_add(board, _FINISHED, 1) + 1 == task_count(step)


@inline
def await_tasks(board: Ints, step: int) -> None:
    spins = 0
    while atomic_load(board, _FINISHED) < task_count(step):
        spins += 1
        if spins & _SPINS == 0:
            yield_core()


@inline
def await_step(board: Ints, seen: int) -> int:
    """The next step, or `seen` after a millisecond or so with none, or `CLOSED`."""
    for spins in range(1, _PATIENCE):
        step = atomic_load(board, _POSTED)
        if step != seen:
            return step
        if spins & _SPINS == 0:
            if atomic_load(board, _IS_CLOSED):
                return CLOSED
            if atomic_load(board, _IS_RESTING):
                break
            yield_core()
    return seen
