"""The GPU's passes over the training rows.

Rows within a node are in no fixed order, which integer sums do not show. A kernel that takes
`blocks` gives each block three numbers: a task, and a range of `table.order` within one node.
"""

import numpy as np
from numba import cuda

from quickwood.backends.cuda.device import IS_SIMULATED, THREADS, DeviceKernel
from quickwood.backends.cuda.row_steps import (
    DeviceTable,
    round_row,
    row_loss,
    side_of,
    step_of,
    total_exponents,
    whole_weight,
)
from quickwood.grow.boost import state
from quickwood.grow.boost.state import SAMPLED, SPREAD_SIZE, Objective, Tree
from quickwood.grow.boost.sums import NARROW_ROWS, unpack
from quickwood.runtime.arrays import Array, Floats, Ints

TILE_SLOTS = 32 if IS_SIMULATED else 4096  # Of a histogram in shared memory.
HISTOGRAM_ROWS = 50 if IS_SIMULATED else NARROW_ROWS  # Of a block: packed sums cannot overflow.
SPLIT_ROWS = 4 * THREADS
_TWO_A_THREAD = 2 * THREADS


@DeviceKernel
def transpose_bins(by_column: Array, n_rows: int, by_row: Array) -> None:
    row, n_columns = cuda.grid(1), len(by_row) // n_rows
    if row < n_rows:
        for column in range(n_columns):
            by_row[row * n_columns + column] = by_column[column * n_rows + row]


@DeviceKernel
def fill_log_totals(objective: Objective) -> None:
    if cuda.grid(1) < len(objective.targets):
        total_exponents(objective, cuda.grid(1))


@DeviceKernel
def round_gradients(
    objective: Objective, table: DeviceTable, scales: Array, output: int, key: int, spread: Ints
) -> None:
    """Also lists the sampled rows in the first buffer, and adds to `spread`."""
    own = cuda.shared.array(SPREAD_SIZE, np.int32)
    first_place = cuda.shared.array(1, np.int64)
    thread, row, rank = cuda.threadIdx.x, cuda.grid(1), -1
    if thread < SPREAD_SIZE:
        own[thread] = 0
    cuda.syncthreads()
    if row < table.n_rows:
        gradient, hessian, is_sampled = round_row(objective, table.packed, scales, output, key, row)
        cuda.atomic.max(own, state.TOP_GRADIENT, gradient)
        cuda.atomic.add(own, state.GRADIENT_LOGS, gradient)
        cuda.atomic.add(own, state.GRADIENTS, min(gradient, 1))
        cuda.atomic.max(own, state.TOP_HESSIAN, hessian)
        cuda.atomic.add(own, state.HESSIAN_LOGS, hessian)
        cuda.atomic.add(own, state.HESSIANS, min(hessian, 1))
        if is_sampled:
            rank = cuda.atomic.add(own, SAMPLED, 1)
    cuda.syncthreads()
    if thread <= state.TOP_HESSIAN:
        cuda.atomic.max(spread, thread, own[thread])
    elif thread < SAMPLED:
        cuda.atomic.add(spread, thread, own[thread])
    elif thread == SAMPLED:
        first_place[0] = cuda.atomic.add(spread, SAMPLED, own[SAMPLED])
    cuda.syncthreads()
    if rank >= 0:
        table.order[first_place[0] + rank] = row


@DeviceKernel
def split_rows(table: DeviceTable, tree: Tree, blocks: Ints, cursors: Ints) -> None:
    """Task `t` is node `t` of `tree`. Its children's rows go on from `cursors[2 * t + side]`."""
    counts = cuda.shared.array(2, np.int32)
    first_places = cuda.shared.array(2, np.int64)
    thread, at = cuda.threadIdx.x, 3 * cuda.blockIdx.x
    task, stop = blocks[at], blocks[at + 2]
    for first in range(blocks[at + 1], stop, THREADS):
        row = side = rank = 0
        if thread < 2:
            counts[thread] = 0
        cuda.syncthreads()
        if first + thread < stop:
            row = table.order[first + thread]
            side = side_of(table, tree, task, row)
            rank = cuda.atomic.add(counts, side, 1)
        cuda.syncthreads()
        if thread < 2:
            first_places[thread] = cuda.atomic.add(cursors, 2 * task + thread, counts[thread])
        cuda.syncthreads()
        if first + thread < stop:
            table.order[first_places[side] + rank] = row


@DeviceKernel
def build_histograms(
    table: DeviceTable, blocks: Ints, tiles: Ints, n_planes: int, size: int, sums: Ints
) -> None:
    """Add to each task's wide histogram in `sums`. There is a block for each of `blocks`, each
    tile of slots, and each plane of precise gradients. `tiles` are ranges of columns."""
    own = cuda.shared.array(TILE_SLOTS, np.int64)
    thread, block, n_tiles = cuda.threadIdx.x, cuda.blockIdx.x, len(tiles) // 2
    tile, plane = block % n_tiles, block // n_tiles % n_planes
    at, first_slot = 3 * (block // (n_tiles * n_planes)), tile * TILE_SLOTS
    for slot in range(thread, TILE_SLOTS, THREADS):
        own[slot] = 0
    cuda.syncthreads()
    for place in range(blocks[at + 1] + thread, blocks[at + 2], THREADS):
        row = table.order[place]
        amount = table.packed[plane * table.n_rows + row]
        for column in range(tiles[2 * tile], tiles[2 * tile + 1]):
            slot = table.slots[column] - first_slot + table.bins[row * table.n_columns + column]
            if 0 <= slot < TILE_SLOTS:
                cuda.atomic.add(own, slot, amount)
    cuda.syncthreads()
    plane_size = size // 3
    for slot in range(thread, TILE_SLOTS, THREADS):
        target = blocks[at] * size + plane * plane_size + first_slot + slot
        if own[slot] != 0 and n_planes > 1:
            cuda.atomic.add(sums, target, own[slot])
        elif own[slot] != 0:
            gradient, hessian, count = unpack(own[slot])
            cuda.atomic.add(sums, target, gradient)
            cuda.atomic.add(sums, target + plane_size, hessian)
            cuda.atomic.add(sums, target + 2 * plane_size, count)


@DeviceKernel
def weigh_rows(objective: Objective, table: DeviceTable, blocks: Ints, totals: Ints) -> None:
    at, total = 3 * cuda.blockIdx.x, 0
    for place in range(blocks[at + 1] + cuda.threadIdx.x, blocks[at + 2], THREADS):
        total += whole_weight(objective, table.order[place])
    cuda.atomic.add(totals, blocks[at], total)


@DeviceKernel
def add_tree(table: DeviceTable, tree: Tree, scores: Floats, output: int) -> None:
    row = cuda.grid(1)
    if row < table.n_rows:
        scores[output * table.n_rows + row] += step_of(table, tree, row)


@DeviceKernel
def sum_losses(objective: Objective, sums: Floats) -> None:
    """Each block's training and held-out loss, added in a fixed order so that they repeat."""
    own = cuda.shared.array(_TWO_A_THREAD, np.float64)
    thread = cuda.threadIdx.x
    own[2 * thread] = own[2 * thread + 1] = 0.0
    for row in range(cuda.grid(1), len(objective.targets), cuda.gridsize(1)):
        loss, side = row_loss(objective, row)
        own[2 * thread + side] += loss
    cuda.syncthreads()
    if thread < 2:
        total = 0.0
        for other in range(THREADS):
            total += own[2 * other + thread]
        sums[2 * cuda.blockIdx.x + thread] = total
