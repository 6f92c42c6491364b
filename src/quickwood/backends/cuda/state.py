"""What a booster holds on the GPU, and how blocks share out the rows of a batch of nodes."""

from typing import Annotated, NamedTuple

import numpy as np

from quickwood.backends.cuda.threads import Thread
from quickwood.data.bins import Bins
from quickwood.data.cells import count_below
from quickwood.grow.boost.planner import Planner
from quickwood.grow.boost.record import Notes
from quickwood.grow.boost.state import SCALE, LossRows
from quickwood.runtime.arrays import Array, Floats, Int32s, Int64s, Ints, UInt8s, record_type
from quickwood.runtime.jit import inline
from quickwood.runtime.vectors import smaller

# Shared memory has native atomic adds only for 32 bits. So a rounded gradient or hessian is cut
# into digits, which are summed one at a time over few enough rows. Most fits need one digit.
DIGIT_BITS = 14
STRETCH_ROWS = (1 << 31 - DIGIT_BITS) - 1
_NODE_COST = 2048  # What starting on another node costs a block, in rows.

JOB = record_type(is_planted=np.int64, n_split=np.int64, n_built=np.int64)


class DeviceTable(NamedTuple):
    """By row, the columns are cut into tiles of `1 << tile_bits`: from 4 to 32, with padding."""

    n_rows: int
    n_tiles: int
    tile_bits: int
    shared_bins: int  # Higher bins of a column are summed in global memory.
    all_bins_fit: bool
    by_row: Bins  # (tiles, rows, columns of a tile).
    by_column: Bins
    order: Int32s  # Two buffers of row numbers, in no fixed order within a node.
    digits: Int32s  # (digits, rows): a gradient's in the high half, and a hessian's in the low.


class Report(NamedTuple):
    """What the host learns of a round. It is one stretch of memory, so that it takes one copy."""

    losses: Floats  # (blocks, 2): of the training rows and the held-out ones.
    lengths: Int64s  # (outputs, 2), from `write_notes`.
    notes: Notes  # An equal part of each array for each output.


class Workspace(NamedTuple):
    """A pair is a node of `planner.built`, and its sibling in `planner.derived` if it has one.

    `planner.search` has a group for each column. Each pair has an equal part of its `allowed` and
    candidates, and each searching warp of its levels.
    """

    table: DeviceTable
    loss_rows: LossRows
    planner: Planner
    report: Report
    lookahead: float
    n_searchers: int
    numbers_leaves: bool  # Then a row's score is replaced by the number of its leaf.
    job: Annotated[Array, JOB]
    arrivals: Int64s
    scales: Annotated[Array, SCALE]
    spread: Int64s
    # For each pair.
    sums: Int64s  # A wide histogram that is not cumulative; all zero between batches.
    places: Int64s  # Of the built node's histogram in the pool, even if it is not kept.
    built_ends: Int64s
    shuffled: Int32s  # As in `Tree`, for each side.
    on_path: UInt8s
    # For each node of `planner.split`.
    split_ends: Int64s
    n_moved: Int64s  # Rows that went left in the low half, and right in the high.
    # For each node.
    starts: Int64s  # In `table.order`.
    routes: Int32s  # See `partition.write_route`.
    steps: Floats
    weights: Int64s


@inline
def part_of(array: Array, number: int, n_parts: int) -> Array:
    size = len(array) // n_parts
    return array[number * size :][:size]


@inline
def digit_count(bits: int) -> int:
    return (bits + DIGIT_BITS - 1) // DIGIT_BITS


@inline
def line_up(nodes: Array, numbers: Ints, ends: Ints) -> None:
    """Lay these nodes' rows end to end, for `own_share` and `next_stretch`."""
    total = 0
    for task in range(len(numbers)):
        total += nodes[numbers[task]].count + _NODE_COST
        ends[task] = total


@inline
def own_share(thread: Thread, ends: Ints, n_passes: int) -> tuple[int, int]:
    """The block's range of positions, in so many passes over the nodes that were lined up."""
    total = n_passes * ends[len(ends) - 1] if len(ends) > 0 else 0
    return total * thread.block // thread.n_blocks, total * (thread.block + 1) // thread.n_blocks


@inline
def next_stretch(ends: Ints, position: int, limit: int) -> tuple[int, int, int, int, int]:
    """The pass and the task at a position, a range of its node's rows, and the next position.

    The range may be empty.
    """
    turn = position // ends[len(ends) - 1]
    place = position - turn * ends[len(ends) - 1]
    task = count_below(ends, place + 1)
    start = ends[task - 1] if task > 0 else 0
    length = smaller(smaller(limit - position, ends[task] - place), STRETCH_ROWS)
    stop = smaller(place + length, ends[task] - _NODE_COST)
    return turn, task, place - start, stop - start, position + length
