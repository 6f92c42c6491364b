"""`HeldRows` for blocks of a table that are in this process."""

import math
from collections.abc import Callable, Sequence
from typing import Annotated, NamedTuple, TypeVar

import numpy as np

from quickwood.data.bins import BinTable
from quickwood.grow.boost import allocation, state
from quickwood.grow.boost.batched import Batch, Grown
from quickwood.grow.boost.gradients import round_gradients, subsample
from quickwood.grow.boost.histogram import add_histogram, build_histogram
from quickwood.grow.boost.losses import NOTHING, side_losses, side_weights, update_totals
from quickwood.grow.boost.partition import range_of, split_rows
from quickwood.grow.boost.planner import node_capacity
from quickwood.grow.boost.scores import add_tree, weigh_leaves
from quickwood.grow.boost.state import SCALE, LossRows, Rows, Rules, Tree
from quickwood.grow.boost.sums import plane_size
from quickwood.runtime.arrays import Array, Floats, Int64s, Ints, reserve
from quickwood.runtime.jit import kernel
from quickwood.runtime.threads import run_tasks

Result = TypeVar("Result")


class BinnedBlock(NamedTuple):
    """A stretch of the table that starts at `loss_rows.first_row`."""

    loss_rows: LossRows
    rows: Rows


def make_block(table: BinTable, loss_rows: LossRows, rules: Rules) -> BinnedBlock:
    n_nodes = node_capacity(rules, loss_rows.total_rows)
    return BinnedBlock(loss_rows, allocation.make_rows(table, n_nodes, 1))


@kernel
def _start(
    block: BinnedBlock, output: int, key: int, scale: Annotated[Array, SCALE], spread: Int64s
) -> None:
    round_gradients(block.loss_rows, block.rows, 0, output, key, scale[0], spread)
    root = range_of(block.rows, 0, 0)
    root[0], root[1] = 0, subsample(block.loss_rows, block.rows, 0, key)
    spread[state.SAMPLED] = root[1]


@kernel
def _expand(rows: Rows, batch: Batch, is_precise: bool, totals: Int64s, spare: Int64s) -> None:
    for i in range(len(batch.numbers)):
        left_bins = batch.left_bins[i * (len(batch.left_bins) // len(batch.numbers)) :]
        split_rows(rows, 0, 0, batch.numbers[i], batch.nodes[i], left_bins)
    for i in range(len(batch.built)):
        number, buffer, columns = batch.built[i], batch.buffers[i], (0, len(rows.table.columns))
        bounds = range_of(rows, 0, number)
        if bounds[0] < bounds[1]:
            build_histogram(rows, 0, (0, 1), number, buffer, columns, spare, True, is_precise)
            add_histogram(totals[i * len(spare) :][: len(spare)], spare, True, 0, plane_size(spare))


@kernel
def _follow(block: BinnedBlock, tree: Tree, output: int, weights: Int64s) -> None:
    """Sum the block's weight in each leaf into `weights` or, if that is empty, add the tree."""
    if len(weights) > 0:
        weigh_leaves(tree, block.loss_rows, block.rows, 0, weights)
    else:
        add_tree(tree, block.rows, 0, 0, block.loss_rows.scores[output * block.rows.table.n_rows :])


class BlockRows:
    """Threads share out the blocks. `release(index)` is called whenever one has been read."""

    def __init__(
        self, blocks: Sequence[BinnedBlock], rules: Rules, n_threads: int,
        release: Callable[[int], None] = lambda _: None,
    ) -> None:  # fmt: skip
        self._blocks, table, loss_rows = blocks, blocks[0].rows.table, blocks[0].loss_rows
        self._n_threads, self._release = min(n_threads, len(blocks)), release
        self._tree = allocation.make_tree(rules, table.columns, 1)
        self._size = allocation.histogram_size(table.columns)
        self._spares = [reserve(self._size, np.int64) for _ in range(self._n_threads)]
        self._totals = np.empty((self._n_threads, 0, self._size), np.int64)
        self._output, self._is_precise, self._has_totals = 0, False, False
        self._is_softmax = len(loss_rows.log_totals) > 0

    def _for_each(self, work: Callable[[BinnedBlock, int], Result]) -> list[Result]:
        def task(index: int, thread: int) -> Result:
            result = work(self._blocks[index], thread)
            self._release(index)
            return result

        return run_tasks(task, len(self._blocks), self._n_threads)

    def _total_exponents(self) -> None:
        if self._is_softmax and not self._has_totals:
            self._for_each(lambda block, _: update_totals(block.loss_rows))
        self._has_totals = True

    def start_tree(self, output: int, key: int, scale: Array) -> tuple[Ints, Ints]:
        if output == 0:
            self._total_exponents()
        self._output, self._is_precise = output, bool(scale["is_precise"][0])

        def start(block: BinnedBlock, _: int) -> Ints:
            spread = np.zeros(state.SPREAD_SIZE, np.int64)
            _start(block, output, key, scale, spread)
            return spread

        spreads, root = np.array(self._for_each(start)), np.zeros(1, np.int64)
        no_nodes = self._tree.nodes[:0], np.zeros((0, 0), np.uint8)
        return spreads, self.expand(Batch(root[:0], *no_nodes, root, root.astype(np.uint8)))

    def expand(self, batch: Batch) -> Ints:
        if len(batch.built) > self._totals.shape[1]:  # Fresh pages cost more than clearing these.
            self._totals = np.empty((self._n_threads, len(batch.built), self._size), np.int64)
        totals = self._totals[:, : len(batch.built)]
        totals.fill(0)
        self._for_each(
            lambda block, thread: _expand(
                block.rows, batch, self._is_precise, totals[thread], self._spares[thread]
            )
        )
        for other in totals[1:]:
            totals[0] += other
        return totals[0]

    def _follow(self, grown: Grown, n_weights: int) -> Ints:
        tree = self._tree._replace(**grown._asdict())

        def follow(block: BinnedBlock, _: int) -> Ints:
            weights = np.zeros(n_weights, np.int64)
            _follow(block, tree, self._output, weights)
            return weights

        return np.sum(self._for_each(follow), axis=0)

    def weigh_leaves(self, grown: Grown) -> Ints:
        return self._follow(grown, len(grown.nodes))

    def add_tree(self, grown: Grown) -> None:
        self._follow(grown, 0)
        self._has_totals = False

    def losses(self) -> Floats:
        parts = self._for_each(lambda block, _: sums_by_side(block.loss_rows))
        self._has_totals = True
        return np.apply_along_axis(math.fsum, 0, parts)

    def scores(self, held_out: bool) -> Floats:
        return np.concatenate([own.scores.T[_side(own, held_out)] for own, _ in self._blocks])


def _side(loss_rows: LossRows, held_out: bool) -> Ints:
    if len(loss_rows.held_out) == 0:
        return np.arange(0 if held_out else len(loss_rows.targets), dtype=np.int32)
    return np.flatnonzero(loss_rows.held_out == held_out).astype(np.int32)


def sums_by_side(loss_rows: LossRows, known: Floats = NOTHING) -> Floats:
    """The loss and the weight, of the training rows and then of the held-out rows."""
    return np.column_stack([side_losses(loss_rows, 1, known), side_weights(loss_rows)])
