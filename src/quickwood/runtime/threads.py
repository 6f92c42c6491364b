"""A thread pool that is safe under concurrent calls, nesting and `fork`."""

import contextlib
import functools
import itertools
import numbers
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

Result = TypeVar("Result")
MAX_THREADS = 1024


@functools.cache
def _usable_cores() -> int:
    import joblib  # Slow to import, and a one-row prediction never asks.

    return int(joblib.cpu_count())


@functools.cache
def _idle_threads() -> list[ThreadPoolExecutor]:
    """One executor a thread: a shared one loses count of its idle threads on a busy machine, and
    starts ever more."""
    return []


def _borrow(idle: list[ThreadPoolExecutor]) -> ThreadPoolExecutor:
    try:
        return idle.pop()
    except IndexError:
        return ThreadPoolExecutor(1, thread_name_prefix="quickwood")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle_threads.cache_clear)


def thread_count(n_jobs: int | None = None) -> int:
    """The threads for `n_jobs`: None and -1 are every usable core, -2 all but one, and so on."""
    if n_jobs is not None and (not isinstance(n_jobs, numbers.Integral) or n_jobs == 0):
        raise ValueError(f"n_jobs must be None or a whole number other than 0, not {n_jobs!r}")
    if n_jobs is not None and n_jobs > 0:
        return min(int(n_jobs), MAX_THREADS)
    cores = _usable_cores()
    limit = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if limit.isdigit() and int(limit) > 0:
        cores = min(cores, int(limit))
    return max(1, cores + 1 + (n_jobs or -1))


@contextlib.contextmanager
def assisted(
    assist: Callable[[int], Any], n_threads: int, stop: Callable[[], Any]
) -> Iterator[None]:
    """Run `assist(1)` to `assist(n_threads - 1)` beside the block; `stop` must make them return.

    A helper that has not started when the block ends is never waited for.
    """
    idle = _idle_threads()
    threads = [_borrow(idle) for _ in range(1, n_threads)]
    helpers: list[Future[Any]] = []
    try:
        # At interpreter exit they take no work, and the caller does all of it.
        with contextlib.suppress(RuntimeError):
            helpers.extend(thread.submit(assist, i) for i, thread in enumerate(threads, 1))
        yield
    finally:
        stop()
        for helper in helpers:
            if not helper.cancel():
                helper.result()
        idle.extend(reversed(threads))


def run_tasks(task: Callable[[int, int], Result], n_tasks: int, n_threads: int) -> list[Result]:
    """`[task(index, worker) for index in range(n_tasks)]`, shared among threads.

    `worker` is below `n_threads`, and no two tasks with the same worker run at once, so it can
    pick scratch memory. The caller is worker 0. After an error or Ctrl-C no new task starts.
    """
    if n_threads <= 1 or n_tasks <= 1:
        return [task(index, 0) for index in range(n_tasks)]
    results: list[Any] = [None] * n_tasks
    tickets = itertools.count()
    stopped = threading.Event()

    def work(worker: int) -> None:
        try:
            while not stopped.is_set() and (index := next(tickets)) < n_tasks:
                results[index] = task(index, worker)
        finally:
            stopped.set()  # Either every task is taken or one has failed.

    with assisted(work, min(n_threads, n_tasks), stopped.set):
        work(0)
    return results
