"""The workers of the active client, and waiting for them without hanging."""

import threading
import time
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import distributed

from quickwood.runtime.threads import thread_count

POLL_SECONDS = 0.5
_STALL_SECONDS = 300.0  # Long enough for an adaptive cluster to start a machine.
_FETCH_SECONDS = 30.0  # For a small result, which only a worker that is now lost can make again.
_FAN_IN = 8


class ClusterError(RuntimeError):
    """A fit cannot go on, because the cluster has no workers, or keeps losing them."""


class WorkerLostError(ClusterError):
    """A worker has gone, with state that Dask cannot rebuild by itself."""


class Worker(NamedTuple):
    address: str
    n_threads: int
    memory: float  # Its limit in bytes.


class Cluster:
    def __init__(self, n_jobs: int | None) -> None:
        try:
            self.client: Any = distributed.get_client()
        except ValueError:
            raise ValueError(
                "There is no Dask client: start one first, such as distributed.Client()"
            ) from None
        self._most_threads = thread_count(n_jobs) if n_jobs not in (None, -1) else 2**30

    def _facts(self) -> dict[str, Any]:
        """What the scheduler knows of each worker that is not shutting down, by address."""
        facts = self.client.scheduler_info(n_workers=-1)["workers"]
        return {a: one for a, one in facts.items() if one["status"] in ("running", "paused")}

    def workers(self) -> list[Worker]:
        """The workers that there are now. If an adaptive cluster has none, a task starts one."""
        while not (facts := self._facts()):
            self.result(self.client.submit(int, pure=False))
        return [
            Worker(address, min(one["nthreads"], self._most_threads), one["memory_limit"] or 2**60)
            for address, one in sorted(facts.items())
        ]

    def _can_run(self, needed: Collection[str]) -> bool:
        facts = self._facts()
        if lost := [address for address in needed if address not in facts]:
            raise WorkerLostError(f"Worker {lost[0]} was lost")
        running = {address for address in facts if facts[address]["status"] == "running"}
        return bool(running) and running.issuperset(needed)

    def result(self, future: Any, needed: Collection[str] = ()) -> Any:
        """Wait for a task or an actor's call. Unlike Dask, it gives up on a stalled cluster.

        Raises WorkerLostError if it waits while one of the `needed` addresses has no worker.
        """
        last_running, is_task = time.monotonic(), isinstance(future, distributed.Future)
        is_done = threading.Event()
        if is_task and not future.done():
            # Dask's own timeouts can cancel the client's next fetch, and keep the future alive.
            future.add_done_callback(lambda _: is_done.set())
        while True:
            try:
                if not is_task:
                    return future.result(timeout=POLL_SECONDS)
                if not future.done() and is_done.wait(POLL_SECONDS):
                    is_done.clear()  # Its result may be lost again.
                if future.done():
                    return future.result(timeout=_FETCH_SECONDS if needed else None)
            except TimeoutError as error:
                error.__traceback__ = None  # A cycle through it would keep the callers' futures.
                if future.status == "error" if is_task else future.done():
                    return future.result()  # The error may be its own.
            if self._can_run(needed):
                last_running = time.monotonic()
            if time.monotonic() > last_running + _STALL_SECONDS:
                raise ClusterError(
                    f"For {_STALL_SECONDS:.0f} s the cluster has had no workers, or they have been "
                    "paused for lack of memory. Add workers or memory, or use smaller partitions"
                )

    def results(self, futures: list[Any], needed: Collection[str] = ()) -> list[Any]:
        return [self.result(future, needed) for future in futures]

    def reduced(self, merge: Callable[..., Any], futures: list[Any]) -> Any:
        """A future of `merge(*results)`, which the workers compute a few at a time."""
        while len(futures) > 1:
            futures = [
                self.client.submit(merge, *futures[i : i + _FAN_IN], pure=False)
                for i in range(0, len(futures), _FAN_IN)
            ]
        return futures[0]
