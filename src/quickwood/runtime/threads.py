"""A thread pool that is safe under concurrent calls, nesting and `fork`."""

import contextlib
import functools
import itertools
import numbers
import os
import sys
import threading
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import Any, TypeVar

Result = TypeVar("Result")
MAX_THREADS = 1024


@functools.cache
def _cores_within_quota(n_allowed: int) -> int:
    """Reading a container's quota is slow, so it is read again only when the affinity changes."""
    try:
        import joblib  # Slow to import, and a one-row prediction never asks.
    except ImportError:  # An install for serving has only NumPy.
        return n_allowed or os.cpu_count() or 1
    return int(joblib.cpu_count())


def _usable_cores() -> int:
    return _cores_within_quota(
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0
    )


def _most_threads() -> int:
    """Threads that share a tree wait for each other by spinning, so each needs its own core."""
    return min(_usable_cores(), MAX_THREADS)


@functools.cache
def _openmp_runtimes() -> list[Any]:
    pools = sys.modules["threadpoolctl"].ThreadpoolController()
    return list(pools.select(user_api="openmp").lib_controllers)


def _pool_limit() -> int:
    """The threads that OpenMP libraries are held to, as users expect that to hold for ours."""
    given = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    limits = [int(given)] if given.isdigit() and int(given) > 0 else []
    if "sklearn" in sys.modules and "threadpoolctl" in sys.modules:  # scikit-learn brings OpenMP.
        limits += [runtime.num_threads for runtime in _openmp_runtimes()]
    return min(limits, default=MAX_THREADS)


class _Job:
    """Run by a helper thread, unless its caller withdraws it first.

    An executor's futures take several times as long, which shows in every small prediction.
    """

    def __init__(self, work: Callable[[int], Any], number: int) -> None:
        self._work: Any = work
        self._number, self._claim, self._running = number, threading.Lock(), threading.Lock()
        self._running.acquire()
        self.error: BaseException | None = None

    def run(self) -> None:
        if self._claim.acquire(blocking=False):
            try:
                self._work(self._number)
            except BaseException as error:
                self.error = error
            self._work = None
            self._running.release()

    def withdraw_or_await(self) -> None:
        if self._claim.acquire(blocking=False):
            self._work = None
            return
        # In turns, as a library's signal handler can keep Ctrl-C from ending an endless wait.
        while not self._running.acquire(timeout=0.1):
            pass


def _serve(jobs: "SimpleQueue[_Job]") -> None:
    while True:
        jobs.get().run()


@functools.cache
def _idle_threads() -> "list[SimpleQueue[_Job]]":
    """The queue of each helper that is not in use."""
    return []


def _borrow(idle: "list[SimpleQueue[_Job]]") -> "SimpleQueue[_Job]":
    try:
        return idle.pop()
    except IndexError:
        jobs: SimpleQueue[_Job] = SimpleQueue()
        threading.Thread(target=_serve, args=(jobs,), name="quickwood", daemon=True).start()
        return jobs


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle_threads.cache_clear)


def thread_count(n_jobs: int | None = None) -> int:
    """The threads for `n_jobs`: None and -1 are every usable core, -2 all but one, and so on."""
    if n_jobs is not None and (not isinstance(n_jobs, numbers.Integral) or n_jobs == 0):
        raise ValueError(f"n_jobs must be None or a whole number other than 0, not {n_jobs!r}")
    if n_jobs is not None and n_jobs > 0:
        return 1 if n_jobs == 1 else min(int(n_jobs), _most_threads())
    return max(1, min(_usable_cores(), _pool_limit()) + 1 + (n_jobs or -1))


@contextlib.contextmanager
def assisted(
    assist: Callable[[int], Any], n_threads: int, stop: Callable[[], Any], abandons: bool = False
) -> Iterator[None]:
    """Run `assist(1)` to `assist(n_threads - 1)` beside the block; `stop` must make them return.

    A helper that has not started when the block ends is never waited for. With `abandons`, nor
    is any other after Ctrl-C.
    """
    idle, queues, jobs = _idle_threads(), [], []
    try:
        # At interpreter exit no thread can start, and the caller does all the work.
        with contextlib.suppress(RuntimeError):
            for number in range(1, n_threads):
                queues.append(_borrow(idle))
                jobs.append(_Job(assist, number))
                queues[-1].put(jobs[-1])
        yield
    except KeyboardInterrupt:
        if abandons:
            queues, jobs = [], []
        raise
    finally:
        stop()
        try:
            for job in jobs:
                job.withdraw_or_await()
        finally:
            idle.extend(reversed(queues))
    for job in jobs:
        if job.error is not None:
            raise job.error


def run_tasks(
    task: Callable[[int, int], Result], n_tasks: int, n_threads: int, *, abandons: bool = False
) -> list[Result]:
    """`[task(index, worker) for index in range(n_tasks)]`, shared among threads.

    `worker` is below `n_threads`, and no two tasks with the same worker run at once, so it can
    pick scratch memory. The caller is worker 0. After an error or Ctrl-C no new task starts.
    Tasks that have begun are waited for, unless `abandons` lets them run on after Ctrl-C, which
    suits long ones that write to no shared memory.
    """
    if n_threads <= 1 or n_tasks <= 1:
        return [task(index, 0) for index in range(n_tasks)]
    results: list[Any] = [None] * n_tasks
    tickets = itertools.count()
    is_stopped = False

    def stop() -> None:
        nonlocal is_stopped
        is_stopped = True

    def work(worker: int) -> None:
        try:
            while not is_stopped and (index := next(tickets)) < n_tasks:
                results[index] = task(index, worker)
        finally:
            stop()  # Either every task is taken or one has failed.

    with assisted(work, min(n_threads, n_tasks), stop, abandons):
        work(0)
    return results


def run_blocks(
    task: Callable[[int, int], Result], n_rows: int, step: int, n_threads: int
) -> list[Result]:
    """`task(start, stop)` for each block of `step` rows, shared among threads."""
    return run_tasks(
        lambda i, _: task(i * step, min(n_rows, (i + 1) * step)), -(-n_rows // step), n_threads
    )
