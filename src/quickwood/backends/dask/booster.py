"""The client's side of boosting: it shares out the binned rows, and asks for each round."""

import contextlib
import pickle
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from quickwood.backends.dask import holder
from quickwood.backends.dask.cluster import POLL_SECONDS, Cluster, ClusterError, WorkerLostError
from quickwood.backends.dask.holder import FAN_OUT, Holder, Setup
from quickwood.grow.boost.booster import Booster
from quickwood.grow.boost.record import Notes
from quickwood.runtime.arrays import Floats

_MOST_ATTEMPTS = 5  # At one round. Beyond that, the fit itself is what ends the workers.

# Gives futures of the binned rows, with the scores that they have after these trees and keys.
BinRows = Callable[[list[Notes], list[int]], list[Any]]


def share_out(sizes: list[int], speeds: list[int], homes: list[int | None]) -> list[int]:
    """A worker for each group of rows: its home, unless that has had its share by then."""
    room = np.array(speeds) * (sum(sizes) / sum(speeds))
    places, moved = [0] * len(sizes), []
    for index in np.argsort(sizes, kind="stable")[::-1].tolist():
        home = homes[index]
        if home is not None and room[home] >= 0.9 * sizes[index]:
            places[index], room[home] = home, room[home] - sizes[index]
        else:
            moved.append(index)
    for index in moved:
        places[index] = place = int(np.argmax((room - sizes[index]) / speeds))
        room[place] -= sizes[index]
    return places


class Holders:
    """A holder on each worker that has rows. Any call may raise WorkerLostError."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self.names: dict[str, str] = {}  # By address.
        self._futures: list[Any] = []
        self._actors: list[Any] = []

    def _result(self, future: Any) -> Any:
        try:
            return self._cluster.result(future, self.names)
        except OSError as error:
            time.sleep(POLL_SECONDS)  # For the scheduler to learn who it was.
            raise WorkerLostError(f"A worker failed: {error}") from error

    def _call(self, number: int, method: str, *arguments: Any) -> Any:
        try:
            return getattr(self._actors[number], method)(*arguments)
        except RuntimeError as error:  # Dask already knows that the actor is lost.
            raise WorkerLostError(str(error)) from error

    def _submit(self, address: str, task: Any, *arguments: Any, **options: Any) -> Any:
        client, name = self._cluster.client, self.names[address]
        future = client.submit(task, name, *arguments, workers=[address], pure=False, **options)
        self._futures.append(future)
        return future

    def deliver(self, groups: list[Any], setup: Setup) -> None:
        """Take over these futures of binned rows, and empty the list, so that Dask drops them."""
        cluster, client = self._cluster, self._cluster.client
        sizes = cluster.results(client.map(holder.count_rows, groups, pure=False))
        groups[:] = [group for group, size in zip(groups, sizes, strict=True) if size]
        sizes, workers = list(filter(None, sizes)), cluster.workers()
        numbers = {worker.address: number for number, worker in enumerate(workers)}
        located = client.who_has(groups)
        homes = [numbers.get(next(iter(located.get(group.key, ())), "")) for group in groups]
        places = share_out(sizes, [worker.n_threads for worker in workers], homes)
        # In the order of addresses, so that no two fits can wait for each other.
        chosen = [workers[place] for place in sorted(set(places))]
        self.names = {one.address: f"quickwood-holder-{uuid.uuid4().hex}" for one in chosen}
        made = [self._submit(w.address, Holder, w, pickle.dumps(setup), actor=True) for w in chosen]
        self._actors = list(map(self._result, made))
        for address in self.names:
            self._submit(address, holder.stay)
        handed = [
            self._submit(workers[place].address, holder.hand_over, group)
            for group, place in zip(groups, places, strict=True)
        ]
        groups.clear()
        cluster.results(handed, self.names)
        children = [self._actors[FAN_OUT * i + 1 :][:FAN_OUT] for i in range(len(chosen))]
        calls = [self._call(number, "begin", own) for number, own in enumerate(children)]
        if (n_held := sum(map(self._result, calls))) != sum(sizes):
            raise WorkerLostError(f"The workers hold {n_held:,} of the {sum(sizes):,} rows")

    def lead(self, keys: list[int], measures: bool) -> tuple[list[Notes], list[float]]:
        return pickle.loads(self._result(self._call(0, "lead", keys, measures)))

    def close(self) -> None:
        with contextlib.suppress(OSError):
            client = self._cluster.client
            client.run(holder.close, list(self.names.values()), on_error="ignore")
            client.cancel(self._futures)  # Without waiting for garbage collection.
        self._futures, self._actors = [], []


class ClusterBooster(Booster):
    """A `Booster` whose rows are with the workers while it is running.

    If a worker is lost, the rows are binned again for the workers that there are by then, and the
    round is grown anew. If it `measures`, each round also brings back the mean losses.
    """

    def __init__(self, cluster: Cluster, bin_rows: BinRows, setup: Setup, measures: bool) -> None:
        self._cluster, self._bin_rows, self._setup = cluster, bin_rows, setup
        self._measures = measures
        self._holders: Holders | None = None
        self._notes: list[Notes] = []
        self._keys: list[int] = []
        self._losses: list[float] = []

    def _close(self) -> None:
        if self._holders is not None:
            self._holders.close()
        self._holders = None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._close()

    def _lead(self, keys: list[int]) -> tuple[list[Notes], list[float]]:
        for _ in range(_MOST_ATTEMPTS):
            try:
                if self._holders is None:
                    self._holders = Holders(self._cluster)
                    self._holders.deliver(self._bin_rows(self._notes, self._keys), self._setup)
                return self._holders.lead(keys, self._measures)
            except WorkerLostError as error:
                reason = str(error)
                self._close()
        raise ClusterError(
            f"Workers were lost {_MOST_ATTEMPTS} times in one round, so the fit has stopped. "
            f"Their logs may say why, such as a lack of memory. {reason}"
        )

    def add_round(self, keys: list[int]) -> list[Notes]:
        notes, self._losses = self._lead(keys)
        self._notes += notes
        self._keys += keys
        return notes

    def mean_loss(self, held_out: bool) -> float:
        if not self._losses:
            self.add_round([])
        return self._losses[held_out]

    def scores(self, held_out: bool) -> Floats:
        raise NotImplementedError("No process holds the scores of all rows")
