"""The `Booster` of `device="cuda"`: a launch for each tree, and one copy back for each round."""

from collections.abc import Callable
from typing import Any

import numpy as np

from quickwood.backends.cuda import device
from quickwood.backends.cuda.device import Launch, allocate, download, upload, zeros
from quickwood.backends.cuda.growth import grow_tree
from quickwood.backends.cuda.histograms import BANKS, BIN_BYTES
from quickwood.backends.cuda.rows import lay_out_rows, sum_losses, take_rows, total_exponents
from quickwood.backends.cuda.state import DIGIT_BITS, JOB, DeviceTable, Report, Workspace
from quickwood.backends.cuda.threads import WARP_SIZE
from quickwood.data.bins import BinTable
from quickwood.grow.boost import allocation, state
from quickwood.grow.boost.booster import Booster
from quickwood.grow.boost.losses import side_weights
from quickwood.grow.boost.planner import make_planner, useful_lookahead
from quickwood.grow.boost.record import Notes
from quickwood.grow.boost.state import LossRows, Rules, Search
from quickwood.grow.boost.sums import WIDE_BITS
from quickwood.objectives.objective import Objective
from quickwood.runtime.arrays import Array, Floats
from quickwood.runtime.cached import cached_property

BLOCK_SIZE = 1024  # One block fills a processor.
_LOOKAHEAD = 0.5
_LEVEL_BYTES = 64 << 20  # Of scratch for sorting the levels of categories.


def _dense_columns(table: BinTable) -> Array:
    if len(table.column_start) == 0:
        return table.by_column
    columns, n_rows = table.columns, table.n_rows
    by_column = np.repeat(columns["zero_bin"].astype(table.by_column.dtype), n_rows)
    firsts = np.repeat(np.arange(len(columns)) * n_rows, np.diff(table.column_start))
    by_column[firsts + table.column_rows] = table.by_column
    return by_column


def _device_table(table: BinTable, gpu: device.Gpu) -> DeviceTable:
    n_rows, n_columns = table.n_rows, len(table.columns)
    tile_bits = (min(max(n_columns, 4), BANKS) - 1).bit_length()
    n_tiles, widest = -(-n_columns >> tile_bits), int(table.columns["n_slots"].max())
    room = (gpu.shared_bytes - device.SCRATCH_BYTES) // BIN_BYTES & -4
    shared_bins = min(widest, room)
    most_digits = -((n_rows.bit_length() - WIDE_BITS) // DIGIT_BITS)
    found = DeviceTable(
        n_rows, n_tiles, tile_bits, shared_bins, widest == shared_bins,
        by_row=allocate(n_tiles * n_rows << tile_bits, table.by_column.dtype),
        by_column=upload(_dense_columns(table)),
        order=allocate(2 * n_rows, np.int32),
        digits=allocate(most_digits * n_rows, np.int32),
    )  # fmt: skip
    device.for_each_row(lay_out_rows, n_rows, found)
    return found


def _report_layout(one_tree: Notes, n_outputs: int, n_blocks: int, width: int) -> Any:
    """The arrays of a `Report` as the fields of one record."""
    parts = {name: getattr(one_tree, name) for name in ("splits", "leaves", "in_set")}
    return np.dtype([
        ("losses", np.float64, (n_blocks, 2)),
        ("lengths", np.int64, (n_outputs, 2)),
        ("vectors", np.float64, (len(one_tree.leaves), width)),
        *((name, array.dtype, (n_outputs, len(array))) for name, array in parts.items()),
    ])  # fmt: skip


def _report_in(memory: device.DeviceArray, layout: Any) -> Report:
    losses, lengths, vectors, splits, leaves, in_set = (
        memory.part(offset, int(np.prod(kind.shape)), kind.base)
        for kind, offset in layout.fields.values()
    )
    return Report(losses, lengths, Notes(splits, leaves, in_set, vectors))


class GPUBooster(Booster):
    """It stays on the GPU that was current when it was made, whichever thread then calls it.

    A `width` is for shared trees: it makes room in the report for so many values a leaf.
    """

    def __init__(
        self, table: BinTable, objective: Objective, loss_rows: LossRows, rules: Rules,
        n_threads: int, width: int = 0,
    ) -> None:  # fmt: skip
        self._gpu = gpu = device.current_gpu()
        self._held_out, self._weights = loss_rows.held_out, side_weights(loss_rows)
        n_leaves = allocation.most_leaves(rules, loss_rows.total_rows)
        notes = allocation.make_notes(table.columns, n_leaves)
        self._layout = _report_layout(notes, len(loss_rows.scores), gpu.n_processors, width)
        self._report = zeros(self._layout.itemsize, np.uint8)
        report = _report_in(self._report, self._layout)
        self._work: Any = _workspace(table, loss_rows, rules, report, gpu)
        work = self._work
        self._grow_tree = self._launch(grow_tree, work, 0, 0, n_bins=work.table.shared_bins)
        self._sum_losses = self._launch(sum_losses, work.loss_rows, report.losses)
        self._total_exponents = None
        if len(loss_rows.log_totals) > 0:
            self._total_exponents = self._launch(total_exponents, work.loss_rows)
            self._total_exponents()
        # Once a loss has been asked for, each round's comes back with its trees.
        self._losses: Floats | None = None

    def _launch(self, kernel: Callable[..., None], *arguments: Any, n_bins: int = 0) -> Launch:
        """With a block on each processor, and shared memory for a histogram of so many bins."""
        return Launch(
            kernel, *arguments, n_blocks=self._gpu.n_processors, block_size=BLOCK_SIZE,
            shared_bytes=device.SCRATCH_BYTES + n_bins * BIN_BYTES,
        )  # fmt: skip

    def _fetch_report(self, with_losses: bool) -> Array:
        if with_losses:
            self._sum_losses()
        report = download(self._report).view(self._layout)[0]
        self._losses = report["losses"].sum(axis=0) if with_losses else None
        return report

    @staticmethod
    def _trees_in(report: Array) -> list[Notes]:
        trees = zip(report["splits"], report["leaves"], report["in_set"], strict=True)
        lengths = report["lengths"].tolist()
        return [Notes(*tree).copy(*own) for tree, own in zip(trees, lengths, strict=True)]

    def add_round(self, keys: list[int]) -> list[Notes]:
        with self._gpu.active():
            for output, key in enumerate(keys):
                self._grow_tree(output, key)
            if self._total_exponents is not None:
                self._total_exponents()
            return self._trees_in(self._fetch_report(self._losses is not None))

    def mean_loss(self, held_out: bool) -> float:
        if self._losses is None:
            with self._gpu.active():
                self._fetch_report(True)
        assert self._losses is not None
        return float(self._losses[int(held_out)] / self._weights[int(held_out)])

    def _rows_of(self, values: Array, held_out: bool) -> Array:
        if len(self._held_out) == 0:
            return values[:0] if held_out else values
        return values[self._held_out == held_out]

    def scores(self, held_out: bool) -> Floats:
        with self._gpu.active():
            scores = download(self._work.loss_rows.scores)
        return self._rows_of(scores.reshape(-1, self._work.table.n_rows).T, held_out)

    @cached_property
    def _held_out_rows(self) -> device.DeviceArray:
        return upload(np.flatnonzero(self._held_out))

    def _keep_held_out(
        self, source: device.DeviceArray, n_values: int, row_step: int, value_step: int
    ) -> Callable[[], Array]:
        """Set the held-out rows' values aside on the GPU. The result fetches (rows, values)."""
        gpu = self._gpu
        with gpu.active():
            rows = self._held_out_rows
            kept = allocate(n_values * rows.size, source.dtype)
            device.for_each_row(take_rows, kept.size, source, rows, row_step, value_step, kept)

        def fetch() -> Array:
            with gpu.active():
                return download(kept).reshape(n_values, -1).T

        return fetch

    def keep_held_out_scores(self) -> Callable[[], Floats]:
        scores, n_rows = self._work.loss_rows.scores, self._work.table.n_rows
        return self._keep_held_out(scores, scores.size // n_rows, 1, n_rows)


def _workspace(
    table: BinTable, loss_rows: LossRows, rules: Rules, report: Report, gpu: device.Gpu
) -> Workspace:
    columns, n_columns = table.columns, len(table.columns)
    width = int(columns["n_slots"][columns["is_category"]].max(initial=0))
    search_bytes = 2 * n_columns * (state.CANDIDATE.itemsize + width + 6)
    planner = make_planner(columns, rules, loss_rows.total_rows, search_bytes)
    n_nodes, n_pairs, size = len(planner.tree.nodes), len(planner.built), planner.histogram_size
    n_warps = gpu.n_processors * BLOCK_SIZE // WARP_SIZE
    n_searchers = max(1, min(n_warps, n_pairs * n_columns, _LEVEL_BYTES // (32 * (width + 8))))
    search = Search(
        group_start=np.arange(n_columns + 1),
        allowed=np.ones(2 * n_pairs * n_columns, np.uint8),
        candidates=allocate(2 * n_pairs * n_columns, state.CANDIDATE),
        candidate_bins=allocate(2 * n_pairs * n_columns * width, np.uint8),
        level_sums=zeros(3 * n_searchers * (width + 8), np.int64),
        level_order=allocate(n_searchers * width, np.int64),
    )
    pool = zeros(len(planner.pool) + n_pairs * size, np.int64)
    return Workspace(
        table=_device_table(table, gpu),
        loss_rows=upload(loss_rows),
        planner=upload(planner._replace(search=search, pool=pool)),
        report=report,
        lookahead=useful_lookahead(_LOOKAHEAD, rules, loss_rows.total_rows),
        n_searchers=n_searchers,
        numbers_leaves=report.notes.vectors.size > 0,
        job=zeros(1, JOB),
        arrivals=zeros(1, np.int64),
        scales=zeros(len(loss_rows.scores), state.SCALE),
        spread=zeros(state.SPREAD_SIZE, np.int64),
        sums=zeros(n_pairs * size, np.int64),
        places=allocate(n_pairs, np.int64),
        built_ends=allocate(n_pairs, np.int64),
        shuffled=allocate(2 * n_pairs * n_columns, np.int32),
        on_path=zeros(2 * n_pairs * n_columns, np.uint8),
        split_ends=allocate(n_nodes, np.int64),
        n_moved=allocate(n_nodes, np.int64),
        starts=allocate(n_nodes, np.int64),
        routes=zeros(4 * n_nodes, np.int32),
        steps=allocate(n_nodes, np.float64),
        weights=allocate(n_nodes, np.int64),
    )
