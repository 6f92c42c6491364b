"""Shared trees for many classes on the GPU. `grow/boost/shared.py` explains them.

The leaves' sums are floats, so they are added in the CPU's order: row by row within each block of
rows, and then block by block.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from quickwood.backends.cuda.booster import GPUBooster
from quickwood.backends.cuda.device import allocate, clear, copy_to, download, upload, zeros
from quickwood.backends.cuda.rows import sum_losses
from quickwood.backends.cuda.threads import (
    Thread,
    grid_number,
    grid_size,
    lanes_where,
    preload,
)
from quickwood.data.bins import BinTable
from quickwood.grow.boost.record import LEAF, Notes
from quickwood.grow.boost.shared import (
    Classes,
    classes_of,
    count_blocks,
    draw_halves,
    fill_steps,
    halves_of,
    move_some_rows,
    numbering_rules,
)
from quickwood.grow.boost.state import LossRows, Rules
from quickwood.objectives.log_loss import Logistic
from quickwood.objectives.objective import Objective
from quickwood.runtime.arrays import Float32s, Floats, Int64s
from quickwood.runtime.elementary import exp
from quickwood.runtime.jit import inline
from quickwood.runtime.machine import count_ones
from quickwood.runtime.vectors import convert, smaller

_SUM_BYTES = 128 << 20  # Of the blocks' sums. A larger table is summed in several launches.


class Leaves(NamedTuple):
    lengths: Int64s  # The report's: the tree's splits come first.
    block_sums: Floats  # (blocks of rows, most leaves, 2, width).
    sums: Floats  # (most leaves, 2, width).
    steps: Floats  # (most leaves, width), in the report.
    factors: Float32s


@inline
def _rows_in_leaf(thread: Thread, classes: Classes, leaf: int, first: int, stop: int) -> int:
    """A bit for each of a warp of rows from `first` on. Their data is fetched all at once."""
    row = first + thread.lane
    is_in = row < stop and classes.half_scores[row] == leaf
    if is_in:
        preload(classes.shares, row * classes.width)
        preload(classes.weights, row)
        preload(classes.labels, row)
    return lanes_where(thread, is_in)


@inline
def _class_sums(
    thread: Thread, classes: Classes, leaf: int, label: int, start: int, stop: int
) -> tuple[float, float]:
    """One class's gradient and hessian over a leaf's rows. The warp has one leaf."""
    gradient = hessian = 0.0
    for turn in range(2):  # The CPU adds every share before it subtracts for the rows' own classes.
        for first in range(start, stop, thread.warp_size):
            chosen = _rows_in_leaf(thread, classes, leaf, first, stop)
            while chosen != 0:
                row = first + count_ones(~chosen & chosen - 1)
                chosen &= chosen - 1
                if turn == 0:
                    share = convert(classes.shares[row * classes.width + label], np.float64)
                    part = share * classes.weights[row]
                    gradient, hessian = gradient + part, hessian + part * (1 - share)
                elif classes.labels[row] == label:
                    gradient -= classes.weights[row]
    return gradient, hessian


@inline
def _block_count(classes: Classes, leaves: Leaves, first_block: int) -> int:
    n_left = count_blocks(classes) - first_block
    return smaller(n_left, len(leaves.block_sums) // len(leaves.sums))


@inline
def sum_blocks(thread: Thread, classes: Classes, leaves: Leaves, first_block: int) -> None:
    """A warp for each block of rows, leaf, and warp of classes."""
    width, n_leaves = classes.width, leaves.lengths[0] + 1
    n_parts = (width + thread.warp_size - 1) // thread.warp_size
    n_tasks = _block_count(classes, leaves, first_block) * n_leaves * n_parts
    first_task = thread.warp * thread.n_blocks + thread.block
    for task in range(first_task, n_tasks, grid_size(thread) // thread.warp_size):
        block, leaf = task // (n_parts * n_leaves), task // n_parts % n_leaves
        label = task % n_parts * thread.warp_size + thread.lane
        start = (first_block + block) * classes.block_rows
        stop = smaller(start + classes.block_rows, len(classes.labels))
        gradient, hessian = _class_sums(
            thread, classes, leaf, smaller(label, width - 1), start, stop
        )
        if label < width:
            own = leaves.block_sums[block * len(leaves.sums) + 2 * width * leaf :]
            own[label], own[width + label] = gradient, hessian


@inline
def add_blocks(thread: Thread, classes: Classes, leaves: Leaves, first_block: int) -> None:
    n_cells = 2 * classes.width * (leaves.lengths[0] + 1)
    for cell in range(grid_number(thread), n_cells, grid_size(thread)):
        total = leaves.sums[cell] if first_block > 0 else 0.0
        for block in range(_block_count(classes, leaves, first_block)):
            total += leaves.block_sums[block * len(leaves.sums) + cell]
        leaves.sums[cell] = total


@inline
def take_steps(thread: Thread, classes: Classes, leaves: Leaves, rules: Rules, key: int) -> None:
    """Fill the leaves' steps and factors, and draw the next round's halves."""
    width = classes.width
    for leaf in range(grid_number(thread), leaves.lengths[0] + 1, grid_size(thread)):
        steps = leaves.steps[leaf * width :][:width]
        fill_steps(rules, width, leaves.sums[2 * leaf * width :], steps)
        for label in range(width):
            leaves.factors[leaf * width + label] = exp(steps[label])
    if grid_number(thread) == 0:
        draw_halves(classes, key)


@inline
def move_all_rows(thread: Thread, classes: Classes, factors: Float32s) -> None:
    for row in range(grid_number(thread), len(classes.labels), grid_size(thread)):
        move_some_rows(classes, row, row + 1, factors)


class GPUSharedBooster(GPUBooster):
    """As `SharedBooster`, whose model it grows."""

    def __init__(
        self, table: BinTable, objective: Objective, loss_rows: LossRows, rules: Rules,
        n_threads: int,
    ) -> None:  # fmt: skip
        on_host = classes_of(loss_rows)
        width = on_host.width
        halves = halves_of(loss_rows, on_host)
        super().__init__(table, Logistic(), halves, numbering_rules(rules), n_threads, width)
        halves, report = self._work.loss_rows, self._work.report
        self._classes = classes = upload(
            on_host._replace(half_targets=halves.targets, half_scores=halves.scores)
        )
        size, self._n_blocks = report.notes.vectors.size, count_blocks(on_host)
        self._n_at_once = max(1, min(self._n_blocks, _SUM_BYTES // (16 * size)))
        self._leaves = leaves = Leaves(
            report.lengths, allocate(2 * size * self._n_at_once, np.float64),
            zeros(2 * size, np.float64), report.notes.vectors, allocate(size, np.float32),
        )  # fmt: skip
        self._sum_blocks = self._launch(sum_blocks, classes, leaves, 0)
        self._add_blocks = self._launch(add_blocks, classes, leaves, 0)
        self._take_steps = self._launch(take_steps, classes, leaves, upload(rules), 0)
        self._move_rows = self._launch(move_all_rows, classes, leaves.factors)
        # The formula of softmax negates a score, and these scores are the rows' losses.
        scored = halves._replace(loss=loss_rows.loss, scores=classes.losses)
        self._sum_losses = self._launch(sum_losses, scored, report.losses)
        self._move_by_ones()

    def _move_by_ones(self) -> None:
        """Pose the problem of two halves, with every row in one leaf that changes nothing."""
        clear(self._classes.half_scores)
        copy_to(self._leaves.factors, np.ones(self._classes.width, np.float32))
        self._move_rows()

    def skip_rounds(self, keys: list[int]) -> None:
        with self._gpu.active():
            for key in keys:
                self._take_steps(key)
            self._move_by_ones()

    def add_round(self, keys: list[int]) -> list[Notes]:
        (key,) = keys
        with self._gpu.active():
            self._grow_tree(0, key)
            for first_block in range(0, self._n_blocks, self._n_at_once):
                self._sum_blocks(first_block)
                self._add_blocks(first_block)
            self._take_steps(key)
            self._move_rows()
            report = self._fetch_report(self._losses is not None)
        (notes,) = self._trees_in(report)
        numbers = notes.leaves.view(LEAF)["value"].astype(np.intp)
        return [notes._replace(vectors=report["vectors"][numbers, : self._classes.n_classes])]

    def mean_loss(self, held_out: bool) -> float:
        return -super().mean_loss(held_out)

    def scores(self, held_out: bool) -> Floats:
        """Up to a constant in each row."""
        with self._gpu.active():
            shares = download(self._classes.shares).reshape(-1, self._classes.width)
        return np.log(
            self._rows_of(shares, held_out)[:, : self._classes.n_classes], dtype=np.float64
        )

    def keep_held_out_scores(self) -> Callable[[], Floats]:
        classes = self._classes
        fetch = self._keep_held_out(classes.shares, classes.n_classes, classes.width, 1)
        return lambda: np.log(fetch(), dtype=np.float64, order="C")
