"""The workers of the active client, and waiting for them without hanging."""

import time
from collections.abc import Collection
from typing import Any, NamedTuple

import distributed

from quickwood.runtime.threads import thread_count

POLL_SECONDS = 0.5
_STALL_SECONDS = 60.0


class ClusterError(RuntimeError):
    """A fit cannot go on, because workers are lost or out of memory."""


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
        most_threads = thread_count(n_jobs) if n_jobs not in (None, -1) else 2**30
        self.workers = [
            Worker(address, min(facts["nthreads"], most_threads), facts["memory_limit"] or 2.0**60)
            for address, facts in sorted(self._facts().items())
        ]
        if not self.workers:
            raise ClusterError("The cluster has no workers; wait with client.wait_for_workers(1)")

    def _facts(self) -> dict[str, Any]:
        return self.client.scheduler_info(n_workers=-1)["workers"]

    def check(self, needed: Collection[str]) -> bool:
        """Whether tasks can run. The `needed` workers hold state that Dask cannot rebuild."""
        facts = self._facts()
        if lost := [address for address in needed if address not in facts]:
            raise ClusterError(
                f"Worker {lost[0]} was lost, and its rows with it, so the fit has stopped. "
                "Its log may say why; fit again to use the workers that there are now"
            )
        running = {address for address in facts if facts[address]["status"] == "running"}
        return bool(running) and running.issuperset(needed)

    def result(self, future: Any, needed: Collection[str] = ()) -> Any:
        """Of a task or an actor's call, for which Dask itself would wait for ever."""
        last_running = time.monotonic()
        while not future.done():
            try:
                return future.result(timeout=POLL_SECONDS)
            except TimeoutError:
                if self.check(needed):
                    last_running = time.monotonic()
            if time.monotonic() > last_running + _STALL_SECONDS:
                raise ClusterError(
                    f"The workers have been gone, or paused for lack of memory, for "
                    f"{_STALL_SECONDS:.0f} s. Use smaller partitions, or give them more memory"
                )
        return future.result()

    def results(self, futures: list[Any], needed: Collection[str] = ()) -> list[Any]:
        return [self.result(future, needed) for future in futures]
