"""The `Booster` of `device="cuda"`: the batched driver, with the histograms left on the GPU."""

import numpy as np
from numba import cuda

from quickwood.backends.cuda.device import (
    THREADS,
    Buffers,
    DeviceKernel,
    allocate,
    download,
    upload,
)
from quickwood.backends.cuda.rows import DeviceRows
from quickwood.backends.cuda.search_steps import (
    Histograms,
    prepare_pairs,
    search_pair,
    settle_pairs,
)
from quickwood.data.bins import BinTable
from quickwood.grow.boost.allocation import make_search
from quickwood.grow.boost.batched import BatchedBooster, copy_records
from quickwood.grow.boost.state import NONE, Objective, Rules, Search, Tree
from quickwood.objectives.objective import Objective as Loss
from quickwood.runtime.arrays import Array, Ints

_MAX_GROUPS = 256
_WARP = min(THREADS, 32)  # Searches are few and long, so small blocks spread them over the GPU.
_NO_HISTOGRAMS = np.zeros(0, np.int64)


@DeviceKernel
def search_pairs(tree: Tree, search: Search, histograms: Histograms) -> None:
    """A thread for each pair of nodes and group of columns."""
    task, n_groups = cuda.grid(1), len(search.group_start) - 1
    if task < len(tree.nodes) // 3 * n_groups:
        search_pair(tree, search, histograms, task // n_groups, task % n_groups)


def _group_count(columns: Array) -> int:
    """Each group has scratch for the widest category column, which must not dwarf a histogram."""
    widest = (columns["n_slots"] * columns["is_category"]).max()
    return int(min(len(columns), _MAX_GROUPS, 2 * columns["n_slots"].sum() // max(widest, 1)))


class GPUBooster(BatchedBooster):
    _rows: DeviceRows

    def __init__(
        self, table: BinTable, loss: Loss, objective: Objective, rules: Rules, n_threads: int
    ) -> None:
        super().__init__(DeviceRows(table, objective, rules), table.columns, objective, rules)
        size, n_pairs = self._planner.histogram_size, len(self._planner.built)
        # After the planner's places come those of histograms that are searched and not kept.
        self._n_kept = len(self._planner.free) - 1
        self._histograms = Histograms(
            size,
            upload(np.zeros(n_pairs * size, np.int64)),
            allocate((self._n_kept + n_pairs) * size, np.int64),
            allocate(3, np.int64),
        )
        self._search = make_search(table.columns, _group_count(table.columns))
        self._group_start, self._buffers = upload(self._search.group_start), Buffers()

    def _pairs(self, n_pairs: int) -> Array:
        """The nodes that `search_pair` takes. Those that are absent are copied but never read."""
        planner, nodes = self._planner, self._planner.tree.nodes
        built, derived = planner.built[:n_pairs], planner.derived[:n_pairs]
        numbers = np.column_stack([built, derived, nodes["parent"][built]])
        pairs = copy_records(nodes, numbers.ravel())
        own, other = pairs["histogram"][::3], pairs["histogram"][1::3]
        own[own == NONE] = self._n_kept + np.flatnonzero(own == NONE)
        other[derived == NONE] = NONE
        return pairs

    def _find_splits(self, n_pairs: int) -> None:
        planner, one = self._planner, self._search
        self._rows.build_histograms(planner.built[:n_pairs], self._histograms.sums)
        on_host = one._replace(allowed=np.tile(one.allowed, n_pairs))
        prepare_pairs(planner, on_host, n_pairs)
        scratch = {
            name: self._buffers.take(name, n_pairs * array.size, array.dtype)
            for name, array in one._asdict().items()
            if name not in ("group_start", "allowed")
        }
        allowed = self._buffers.send("allowed", on_host.allowed)
        search = Search(self._group_start, allowed, **scratch)
        tree = self._rows.device_tree(progress=planner.tree.progress, nodes=self._pairs(n_pairs))
        n_tasks = n_pairs * (len(one.group_start) - 1)
        search_pairs(-(-n_tasks // _WARP), tree, search, self._histograms, n_threads=_WARP)
        on_host = on_host._replace(
            candidates=download(search.candidates),
            candidate_bins=download(search.candidate_bins),
        )
        root = _NO_HISTOGRAMS
        if planner.built[0] == 0:  # Of the root's histogram, only the last bin of a column is read.
            n_bins = planner.tree.columns["missing_bin"][0] + 1
            root = np.repeat(download(self._histograms.totals), n_bins)
        settle_pairs(planner, on_host, n_pairs, root)

    def _next_batch(self, histograms: Ints, n_built: int) -> tuple[int, int]:
        if n_built > 0:
            self._find_splits(n_built)
        return super()._next_batch(_NO_HISTOGRAMS, 0)
