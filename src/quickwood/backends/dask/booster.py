"""The client's side of boosting: it shares out the binned rows, and asks for each round."""

import contextlib
import pickle
import time
import uuid
from collections.abc import Iterator
from typing import Any

import numpy as np

from quickwood.backends.dask import holder
from quickwood.backends.dask.cluster import POLL_SECONDS, Cluster, ClusterError
from quickwood.backends.dask.holder import FAN_OUT, Holder
from quickwood.grow.boost.record import Notes
from quickwood.grow.boost.state import Rules
from quickwood.runtime.arrays import Floats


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


class ClusterBooster:
    """A `Booster` whose rows are with the workers' holders, until it is closed."""

    def __init__(self, cluster: Cluster, rules: Rules) -> None:
        self._cluster, self._rules = cluster, rules
        self._names: dict[str, str] = {}  # Of the holders, by address.
        self._futures: list[Any] = []
        self._holders: list[Any] = []
        self._n_rows, self._measures = 0, False
        self._losses: list[float] = []

    def _result(self, future: Any) -> Any:
        try:
            return self._cluster.result(future, self._names)
        except OSError as error:
            time.sleep(POLL_SECONDS)  # For the scheduler to learn who it was.
            self._cluster.check(self._names)
            raise ClusterError(f"A worker failed, so the fit has stopped: {error}") from error

    def deliver(self, groups: list[Any], sizes: list[int]) -> None:
        """Take over these futures of binned rows, and empty the list, so that Dask drops them."""
        cluster, client, workers = self._cluster, self._cluster.client, self._cluster.workers
        cluster.results([client.submit(len, group) for group in groups])
        numbers = {worker.address: number for number, worker in enumerate(workers)}
        located = client.who_has(groups)
        homes = [numbers.get(next(iter(located.get(group.key, ())), "")) for group in groups]
        places = share_out(sizes, [worker.n_threads for worker in workers], homes)
        # In the order of addresses, so that no two fits can wait for each other.
        for worker in (workers[place] for place in sorted(set(places))):
            name = self._names[worker.address] = f"quickwood-holder-{uuid.uuid4().hex}"
            arguments = name, worker, pickle.dumps(self._rules)
            self._futures.append(
                client.submit(Holder, *arguments, key=name, actor=True, workers=[worker.address])
            )
        self._holders = list(map(self._result, self._futures))
        handed = [
            client.submit(holder.hand_over, self._names[address], group, workers=[address])
            for group, address in zip(groups, (workers[p].address for p in places), strict=True)
        ]
        groups.clear()
        self._futures += handed
        cluster.results(handed, self._names)
        self._n_rows = sum(sizes)

    def _call(self, number: int, method: str, *arguments: Any) -> Any:
        try:
            return getattr(self._holders[number], method)(*arguments)
        except RuntimeError:  # Dask already knows that the actor is lost.
            self._cluster.check(self._names)
            raise

    def begin(self, base: Floats, holds_out: bool) -> None:
        """Start a model. If it `holds_out` rows, each round also measures the losses."""
        calls = [
            self._call(
                i, "begin", self._holders[FAN_OUT * i + 1 :][:FAN_OUT], base.tolist(), holds_out
            )
            for i in range(len(self._holders))
        ]
        if (n_held := sum(map(self._result, calls))) != self._n_rows:
            raise ClusterError(f"The workers hold {n_held:,} of the {self._n_rows:,} rows")
        self._measures = holds_out
        self.add_round([])

    def close(self) -> None:
        with contextlib.suppress(OSError):
            names = list(self._names.values())
            self._cluster.client.run(holder.close, names, on_error="ignore")
            self._cluster.client.cancel(self._futures)  # Without waiting for garbage collection.
        self._futures, self._holders = [], []

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        yield

    def add_round(self, keys: list[int]) -> list[Notes]:
        answer = self._result(self._call(0, "lead", keys, self._measures))
        notes, self._losses = pickle.loads(answer)
        return notes

    def mean_loss(self, held_out: bool) -> float:
        return self._losses[held_out]

    def scores(self, held_out: bool) -> Floats:
        raise NotImplementedError("No process holds the scores of all rows")
