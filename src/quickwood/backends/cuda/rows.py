"""`HeldRows` on the GPU."""

import numpy as np

from quickwood.backends.cuda import row_kernels as kernels
from quickwood.backends.cuda.device import (
    Buffers,
    DeviceArray,
    allocate,
    blocks_for,
    download,
    upload,
)
from quickwood.backends.cuda.row_steps import DeviceTable
from quickwood.data.bins import BinTable
from quickwood.grow.boost import allocation, state
from quickwood.grow.boost.batched import Batch, Grown, node_capacity
from quickwood.grow.boost.losses import SOFTMAX
from quickwood.grow.boost.state import NONE, Objective, Rules, Tree
from quickwood.runtime.arrays import Array, Floats, Ints

_LEFT_ON_DEVICE = np.zeros(0, np.int64)
_LOSS_BLOCKS = 1024


def _upload_bins(table: BinTable) -> DeviceArray:
    columns, n_rows, by_column = table.columns, table.n_rows, table.by_column
    by_row = allocate(n_rows * len(columns), by_column.dtype)
    if len(table.column_start):
        by_column = np.repeat(columns["zero_bin"].astype(by_column.dtype), n_rows)
        firsts = np.repeat(np.arange(len(columns)) * n_rows, np.diff(table.column_start))
        by_column[firsts + table.column_rows] = table.by_column
    kernels.transpose_bins(blocks_for(n_rows), upload(by_column), n_rows, by_row)
    return by_row


def _tiles(columns: Array) -> Ints:
    """The first and the stop column of each `TILE_SLOTS` slots. A column may be in several."""
    ends = columns["slot"] + columns["n_slots"]
    starts = np.arange(0, ends[-1], kernels.TILE_SLOTS)
    stops = np.searchsorted(columns["slot"], starts + kernels.TILE_SLOTS)
    return np.column_stack([np.searchsorted(ends, starts, "right"), stops])


class DeviceRows:
    """It returns no histograms: `GPUBooster` has it build them where they are searched."""

    def __init__(self, table: BinTable, objective: Objective, rules: Rules) -> None:
        n_rows, columns = table.n_rows, table.columns
        self._table = DeviceTable(
            n_rows, len(columns), _upload_bins(table), upload(columns["slot"]),
            allocate(2 * n_rows, np.int32), allocate(3 * n_rows, np.int64),
        )  # fmt: skip
        objective = objective._replace(weights=np.ascontiguousarray(objective.row_weights()))
        self._objective, self._tiles = upload(objective), upload(_tiles(columns))
        self._tree = upload(allocation.make_tree(rules, columns, 1))
        self._size, self._buffers = allocation.histogram_size(columns), Buffers()
        self._held_out = objective.held_out if len(objective.held_out) else np.zeros(n_rows, bool)
        self._weights = np.bincount(self._held_out, objective.weights, 2)
        # Each node's part of `order`. The host can tell, as histograms count rows.
        self._ranges = np.zeros((node_capacity(rules, objective.total_rows), 2), np.int64)
        self._output, self._n_planes, self._has_totals = 0, 1, False

    def device_tree(self, **arrays: Array) -> Tree:
        """A tree with these arrays on the device, until the next call."""
        sent = {name: self._buffers.send(name, values) for name, values in arrays.items()}
        return self._tree._replace(**sent)

    def _blocks(self, numbers: Ints, rows_a_block: int) -> tuple[int, DeviceArray]:
        """How many blocks cover these nodes' rows, and each one's task and range."""
        starts, stops = self._ranges[numbers].T
        counts = -((starts - stops) // rows_a_block)
        tasks = np.repeat(np.arange(len(numbers)), counts)
        ranks = np.arange(len(tasks)) - (np.cumsum(counts) - counts)[tasks]
        firsts = starts[tasks] + ranks * rows_a_block
        blocks = np.column_stack([tasks, firsts, np.minimum(firsts + rows_a_block, stops[tasks])])
        return len(tasks), self._buffers.send("blocks", blocks)

    def _total_exponents(self) -> None:
        if self._objective.loss == SOFTMAX and not self._has_totals:
            kernels.fill_log_totals(blocks_for(self._table.n_rows), self._objective)
        self._has_totals = True

    def start_tree(self, output: int, key: int, scale: Array) -> tuple[Ints, Ints]:
        if output == 0:
            self._total_exponents()
        self._output, self._n_planes = output, 3 if scale["is_precise"][0] else 1
        spread = self._buffers.send("spread", np.zeros(state.SPREAD_SIZE, np.int64))
        kernels.round_gradients(
            blocks_for(self._table.n_rows), self._objective, self._table,
            self._buffers.send("scale", scale), output, key, spread,
        )  # fmt: skip
        spread = download(spread)
        self._ranges[0] = 0, spread[state.SAMPLED]
        return spread, _LEFT_ON_DEVICE

    def expand(self, batch: Batch) -> Ints:
        starts, stops = self._ranges[batch.numbers].T
        shift = self._table.n_rows * (1 - 2 * batch.nodes["buffer"].astype(np.int64))
        middles, lefts = starts + batch.nodes["left_count"], batch.nodes["left"]
        self._ranges[lefts] = np.column_stack([starts + shift, middles + shift])
        self._ranges[lefts + 1] = np.column_stack([middles + shift, stops + shift])
        cursors = self._buffers.send("cursors", self._ranges[lefts])
        tree = self.device_tree(nodes=batch.nodes, left_bins=batch.left_bins)
        n_blocks, blocks = self._blocks(batch.numbers, kernels.SPLIT_ROWS)
        kernels.split_rows(n_blocks, self._table, tree, blocks, cursors)
        return _LEFT_ON_DEVICE

    def build_histograms(self, numbers: Ints, sums: DeviceArray) -> None:
        """Add these nodes' rows to a wide histogram each, which is not cumulative."""
        n_blocks, blocks = self._blocks(numbers, kernels.HISTOGRAM_ROWS)
        n_blocks *= self._tiles.size // 2 * self._n_planes
        kernels.build_histograms(
            n_blocks, self._table, blocks, self._tiles, self._n_planes, self._size, sums
        )

    def weigh_leaves(self, grown: Grown) -> Ints:
        leaves = np.flatnonzero(grown.nodes["left"] == NONE)
        totals = self._buffers.send("weights", np.zeros(len(leaves), np.int64))
        n_blocks, blocks = self._blocks(leaves, kernels.HISTOGRAM_ROWS)
        kernels.weigh_rows(n_blocks, self._objective, self._table, blocks, totals)
        weights = np.zeros(len(grown.nodes), np.int64)
        weights[leaves] = download(totals)
        return weights

    def add_tree(self, grown: Grown) -> None:
        tree, scores = self.device_tree(**grown._asdict()), self._objective.scores
        kernels.add_tree(blocks_for(self._table.n_rows), self._table, tree, scores, self._output)
        self._has_totals = False

    def losses(self) -> Floats:
        self._total_exponents()
        n_blocks = min(blocks_for(-(-self._table.n_rows // 4)), _LOSS_BLOCKS)
        sums = self._buffers.take("losses", 2 * n_blocks, np.float64)
        kernels.sum_losses(n_blocks, self._objective, sums)
        return np.column_stack([download(sums).reshape(-1, 2).sum(axis=0), self._weights])

    def scores(self, held_out: bool) -> Floats:
        scores = download(self._objective.scores).reshape(-1, self._table.n_rows)
        return scores.T[self._held_out == held_out]
