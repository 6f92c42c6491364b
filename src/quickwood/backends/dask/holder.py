"""The actor that keeps a worker's binned rows while one model is boosted.

Holders form a tree. The first grows the boosted trees; each passes requests on to its children,
and adds their histograms to its own.
"""

import contextlib
import copy
import mmap
import pickle
import tempfile
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import distributed
import numpy as np
import psutil

from quickwood.backends.dask.binning import Binned
from quickwood.backends.dask.cluster import POLL_SECONDS, Worker, WorkerLostError
from quickwood.backends.dask.quantile_leaves import QuantileLeader, QuantileRows
from quickwood.backends.dask.shared_trees import SharedLeader, SharedRows
from quickwood.grow.boost.batched import Batch, BatchedBooster, Grown
from quickwood.grow.boost.blocks import BinnedBlock, BlockRows, make_block
from quickwood.grow.boost.record import Notes
from quickwood.grow.boost.shared import Classes, halves_of
from quickwood.grow.boost.state import Rules
from quickwood.objectives.objective import Objective
from quickwood.runtime.arrays import Array, Floats, Ints

FAN_OUT = 4
# Of the worker's memory limit. While it uses more, blocks go to its local directory.
_RESIDENT_SHARE = 0.6
_SCRATCH_ROW_BYTES = 24

# Tasks reach the holder on their own worker through this, without copying their arguments.
_HOLDERS: "weakref.WeakValueDictionary[str, Holder]" = weakref.WeakValueDictionary()


class Setup(NamedTuple):
    objective: Objective
    rules: Rules
    weight: float  # No less than that of all the rows.


class _Kept(NamedTuple):
    block: BinnedBlock
    classes: Classes | None


def _with_arrays(value: Any, change: Callable[[Array], Any]) -> Any:
    """Nested tuples with each of their arrays changed."""
    if isinstance(value, tuple):
        members = [_with_arrays(member, change) for member in value]
        return getattr(value, "_make", tuple)(members)
    return change(value) if isinstance(value, np.ndarray) else value


def _writable(array: Array) -> Array:
    """One that came from another worker may not be."""
    return np.require(array, None, ["C", "W", "A"])


def _mapped(block: _Kept, folder: str) -> tuple[_Kept, mmap.mmap]:
    """The block with its arrays in a file, which has no name and so is never left behind."""
    with tempfile.TemporaryFile(dir=folder) as file:
        places: dict[int, int] = {}

        def write(array: Array) -> None:
            file.write(bytes(64 - file.tell() % 64))
            places[id(array)] = file.tell()
            file.write(array.ravel().view(np.uint8).data)  # In a map, a full disk would crash.

        _with_arrays(block, write)
        file.flush()
        memory = mmap.mmap(file.fileno(), 0)
    mapped = _with_arrays(block, lambda a: np.ndarray(a.shape, a.dtype, memory, places[id(a)]))
    return mapped, memory


def count_rows(blocks: list[Binned]) -> int:
    return sum(block.table.n_rows for block in blocks)


def hand_over(name: str, blocks: list[Binned]) -> None:
    if (holder := _HOLDERS.get(name)) is not None:  # If not, the client finds rows missing.
        for block in blocks:
            holder.keep(block)


def stay(name: str) -> None:
    """Run for as long as the holder is open, without taking one of the worker's threads.

    Dask does not count an actor's calls as work, so an adaptive cluster would close the worker.
    """
    distributed.secede()
    worker, closed = distributed.get_worker(), getattr(_HOLDERS.get(name), "closed", None)
    while closed and name in _HOLDERS and worker.status.name in ("running", "paused"):
        closed.wait(POLL_SECONDS)


def close(names: list[str]) -> None:
    for name in names:
        if holder := _HOLDERS.pop(name, None):
            holder.close()


class Holder:
    def __init__(self, name: str, worker: Worker, setup: bytes) -> None:
        _HOLDERS[name] = self
        self._worker = worker
        self._setup: Setup = pickle.loads(setup)
        self._folder = distributed.get_worker().local_directory
        self._blocks: dict[int, tuple[_Kept, mmap.mmap | None]] = {}  # By their first rows.
        self._untouched_bytes = 0  # Of blocks in memory, which the process has yet to use.
        self._children: list[Any] = []
        self._rows: BlockRows | None = None
        self._booster: BatchedBooster | None = None
        self.closed = threading.Event()

    def keep(self, binned: Binned) -> None:
        table, loss_rows, classes = _with_arrays(binned, _writable)
        if classes is not None:  # They share arrays, which a copy from another worker does not.
            loss_rows = halves_of(loss_rows, classes)
        kept, memory = _Kept(make_block(table, loss_rows, self._setup.rules), classes), None
        untouched = self._untouched_bytes + _SCRATCH_ROW_BYTES * table.n_rows
        if psutil.Process().memory_info().rss + untouched > _RESIDENT_SHARE * self._worker.memory:
            kept, memory = _mapped(kept, self._folder)
        else:
            self._untouched_bytes = untouched
        self._blocks[loss_rows.first_row] = kept, memory

    def close(self) -> None:
        self.closed.set()
        self._blocks, self._children = {}, []
        self._rows = self._booster = None

    def _require_rows(self, rows: object) -> None:
        """Dask makes a new, empty holder on a worker that restarts at the same address."""
        if not rows:
            raise WorkerLostError(f"Worker {self._worker.address} has lost its rows")

    def begin(self, children: list[Any]) -> int:
        """Get ready for the first call, and count the rows that are here."""
        self._require_rows(self._blocks)
        kept, maps = zip(*(self._blocks[row] for row in sorted(self._blocks)), strict=True)
        blocks, classes = zip(*kept, strict=True)

        def release(index: int) -> None:
            """Dask counts mapped pages as the worker's memory. The system still caches them."""
            if maps[index] is not None and hasattr(mmap, "MADV_DONTNEED"):
                maps[index].madvise(mmap.MADV_DONTNEED)

        self._children = list(map(copy.copy, children))
        for child in self._children:
            # With this future, which no worker is told about, a failed call would never end.
            child._future = None
        (objective, rules, weight), n_threads = self._setup, self._worker.n_threads
        common = _AllRows(self), blocks[0].rows.table.columns, blocks[0].loss_rows, rules
        if classes[0] is not None:
            self._rows = SharedRows(blocks, classes, rules, n_threads, release)
            self._booster = SharedLeader(*common, objective.n_outputs, weight)
        elif objective.leaf_quantile is not None:
            self._rows = QuantileRows(blocks, rules, n_threads, release)
            self._booster = QuantileLeader(*common, objective.leaf_quantile)
        else:
            self._rows = BlockRows(blocks, rules, n_threads, release)
            self._booster = BatchedBooster(*common)
        return sum(block.rows.table.n_rows for block in blocks)

    def _answer(self, future: Any) -> Any:
        while not self.closed.is_set():
            with contextlib.suppress(TimeoutError):
                return future.result(timeout=POLL_SECONDS)
            if future.done():
                return future.result()
        raise InterruptedError("The fit has ended")

    def serve(self, request: bytes) -> list[Array]:
        """Make some calls of `HeldRows` here and below. The last one's result is summed."""
        self._require_rows(self._rows)
        futures = [child.serve(request) for child in self._children]
        for method, arguments in pickle.loads(request):
            result = getattr(self._rows, method)(*arguments)
        *spreads, total = result if isinstance(result, tuple) else [result]
        for future in futures:
            *its_spreads, its_total = self._answer(future)
            spreads += its_spreads
            total += its_total
        return [np.concatenate(spreads), total] if spreads else [total]

    def lead(self, keys: list[int], measures: bool) -> bytes:
        """Add a round, if there are `keys`. Returns its notes, and the two mean losses if asked."""
        self._require_rows(self._rows)
        booster = self._booster
        assert booster is not None
        notes: list[Notes] = booster.add_round(keys)
        losses = [booster.mean_loss(held_out) for held_out in (False, True) if measures]
        return pickle.dumps((notes, losses))


class _AllRows:
    """`HeldRows` for the whole tree of holders. Calls with no result travel with the next."""

    def __init__(self, holder: Holder) -> None:
        # Weak, so that a holder goes as soon as Dask drops it, as when its client has gone.
        self._holder = weakref.proxy(holder)
        self._calls: list[tuple[str, tuple[Any, ...]]] = []

    def tell(self, method: str, *arguments: Any) -> None:
        self._calls.append((method, arguments))

    def ask(self, method: str, *arguments: Any) -> list[Array]:
        calls, self._calls = [*self._calls, (method, arguments)], []
        return self._holder.serve(pickle.dumps(calls, protocol=4))

    def start_tree(self, output: int, key: int, scale: Array) -> tuple[Ints, Ints]:
        spreads, histogram = self.ask("start_tree", output, key, scale)
        return spreads, histogram

    def expand(self, batch: Batch) -> Ints:
        if len(batch.built):
            return self.ask("expand", batch)[0]
        self.tell("expand", batch)
        return np.zeros(0, np.int64)

    def weigh_leaves(self, grown: Grown) -> Ints:
        return self.ask("weigh_leaves", grown)[0]

    def add_tree(self, grown: Grown) -> None:
        self.tell("add_tree", grown)

    def losses(self) -> Floats:
        return self.ask("losses")[0]

    def scores(self, held_out: bool) -> Floats:
        raise NotImplementedError("No process holds the scores of all rows")
