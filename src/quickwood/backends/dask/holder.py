"""The actor that keeps a worker's binned rows for the length of a boosting fit.

Holders form a tree. The first grows the boosted trees; each passes requests on to its children,
and adds their histograms to its own.
"""

import contextlib
import copy
import mmap
import pickle
import tempfile
import weakref
from collections.abc import Callable
from typing import Any

import distributed
import numpy as np
import psutil

from quickwood.backends.dask.cluster import POLL_SECONDS, ClusterError, Worker
from quickwood.data.bins import BinTable
from quickwood.grow.boost.batched import Batch, BatchedBooster, Grown
from quickwood.grow.boost.blocks import Block, BlockRows, make_block
from quickwood.grow.boost.record import Notes
from quickwood.grow.boost.state import LossRows
from quickwood.runtime.arrays import Array, Floats, Ints

FAN_OUT = 4
# Of the worker's memory limit. While it uses more, blocks go to its local directory.
_RESIDENT_SHARE = 0.6
_SCRATCH_ROW_BYTES = 24

# Tasks reach the holder on their own worker through this, without copying their arguments.
_HOLDERS: "weakref.WeakValueDictionary[str, Holder]" = weakref.WeakValueDictionary()


def _with_arrays(value: Any, change: Callable[[Array], Any]) -> Any:
    """Nested tuples with each of their arrays changed."""
    if isinstance(value, tuple):
        members = [_with_arrays(member, change) for member in value]
        return getattr(value, "_make", tuple)(members)
    return change(value) if isinstance(value, np.ndarray) else value


def _writable(array: Array) -> Array:
    """One that came from another worker may not be."""
    return np.require(array, None, ["C", "W", "A"])


def _mapped(block: Block, folder: str) -> tuple[Block, mmap.mmap]:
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


def hand_over(name: str, parts: list[tuple[BinTable, LossRows]]) -> None:
    for table, loss_rows in parts:
        _HOLDERS[name].keep(table, loss_rows)


def close(names: list[str]) -> None:
    for name in names:
        if holder := _HOLDERS.pop(name, None):
            holder.close()


class Holder:
    def __init__(self, name: str, worker: Worker, rules: bytes) -> None:
        _HOLDERS[name] = self
        self._worker, self._rules = worker, pickle.loads(rules)
        self._folder = distributed.get_worker().local_directory
        self._blocks: dict[int, tuple[Block, mmap.mmap | None]] = {}  # By their first rows.
        self._untouched_bytes = 0  # Of blocks in memory, which the process has yet to use.
        self._children: list[Any] = []
        self._rows: BlockRows | None = None
        self._booster: BatchedBooster | None = None
        self._is_closed = False

    def keep(self, table: BinTable, loss_rows: LossRows) -> None:
        table, loss_rows = _with_arrays((table, loss_rows), _writable)
        scores = np.zeros((len(loss_rows.scores), table.n_rows))
        block, memory = make_block(table, loss_rows._replace(scores=scores), self._rules), None
        untouched = self._untouched_bytes + scores.nbytes + _SCRATCH_ROW_BYTES * table.n_rows
        if psutil.Process().memory_info().rss + untouched > _RESIDENT_SHARE * self._worker.memory:
            block, memory = _mapped(block, self._folder)
        else:
            self._untouched_bytes = untouched
        self._blocks[loss_rows.first_row] = block, memory

    def close(self) -> None:
        self._is_closed, self._blocks, self._children = True, {}, []
        self._rows = self._booster = None

    def _require_rows(self, rows: object) -> None:
        """Dask makes a new, empty holder on a worker that restarts at the same address."""
        if not rows:
            raise ClusterError(
                f"Worker {self._worker.address} has lost its rows, so the fit has stopped"
            )

    def begin(self, children: list[Any], base: list[float], holds_out: bool) -> int:
        """Start a model from these scores, and count the rows that are here."""
        self._require_rows(self._blocks)
        blocks, maps = zip(*(self._blocks[row] for row in sorted(self._blocks)), strict=True)

        def release(index: int) -> None:
            """Dask counts mapped pages as the worker's memory. The system still caches them."""
            if maps[index] is not None and hasattr(mmap, "MADV_DONTNEED"):
                maps[index].madvise(mmap.MADV_DONTNEED)

        for index, block in enumerate(blocks):
            block.loss_rows.scores[:] = np.array(base)[:, None]
            release(index)
        if not holds_out:
            nobody = np.zeros(0, np.uint8)
            blocks = tuple(Block(own._replace(held_out=nobody), rows) for own, rows in blocks)
        self._children = list(map(copy.copy, children))
        for child in self._children:
            # With this future, which no worker is told about, a failed call would never end.
            child._future = None
        self._booster = None
        self._rows = BlockRows(blocks, self._rules, self._worker.n_threads, release)
        self._template = blocks[0].rows.table.columns, blocks[0].loss_rows
        return sum(block.rows.table.n_rows for block in blocks)

    def _answer(self, future: Any) -> Any:
        while not self._is_closed:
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
        if self._booster is None:
            self._booster = BatchedBooster(_AllRows(self), *self._template, self._rules)
        booster = self._booster
        notes: list[Notes] = booster.add_round(keys)
        losses = [booster.mean_loss(held_out) for held_out in (False, True) if measures]
        return pickle.dumps((notes, losses))


class _AllRows:
    """`HeldRows` for the whole tree of holders. Calls with no result travel with the next."""

    def __init__(self, holder: Holder) -> None:
        self._holder = holder
        self._calls: list[tuple[str, tuple[Any, ...]]] = []

    def _ask(self, method: str, *arguments: Any) -> list[Array]:
        calls, self._calls = [*self._calls, (method, arguments)], []
        return self._holder.serve(pickle.dumps(calls, protocol=4))

    def start_tree(self, output: int, key: int, scale: Array) -> tuple[Ints, Ints]:
        spreads, histogram = self._ask("start_tree", output, key, scale)
        return spreads, histogram

    def expand(self, batch: Batch) -> Ints:
        if len(batch.built):
            return self._ask("expand", batch)[0]
        self._calls.append(("expand", (batch,)))
        return np.zeros(0, np.int64)

    def weigh_leaves(self, grown: Grown) -> Ints:
        return self._ask("weigh_leaves", grown)[0]

    def add_tree(self, grown: Grown) -> None:
        self._calls.append(("add_tree", (grown,)))

    def losses(self) -> Floats:
        return self._ask("losses")[0]

    def scores(self, held_out: bool) -> Floats:
        raise NotImplementedError("No process holds the scores of all rows")
