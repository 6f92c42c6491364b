"""How a GPU's threads work together. A kernel is an ordinary helper that takes a `Thread` first.

Threads come in warps, which exchange values; warps in blocks, which share fast memory; and blocks
in a grid. Every thread of a warp, block or grid must reach a function that names it, or it hangs.
`instructions.py` has the operations' instructions.
"""

from typing import Any, NamedTuple

import numpy as np

from quickwood.runtime.arrays import Array, Int64s
from quickwood.runtime.helpers import inline, operation
from quickwood.runtime.vectors import Vector, larger, reinterpret

WARP_SIZE = 32
SCRATCH_WORDS = 2 * WARP_SIZE  # At the start of shared memory, for sums over a block's warps.


class Thread(NamedTuple):
    number: int  # Within its block.
    lane: int  # Within its warp.
    warp: int
    block: int
    warp_size: int
    block_size: int  # A power of two, and at most a warp of warps.
    n_blocks: int
    shared: Int64s


@operation
def sync_warp(thread: Thread) -> None:
    """Wait for the warp, and see what it wrote."""


@operation
def sync_block(thread: Thread) -> None:
    """Wait for the block, and see what it wrote."""


@operation
def fence() -> None:
    """Order the memory accesses before and after it, as other blocks see them."""


@operation
def poll(span: Int64s, index: int) -> Any:
    """Read a number that another block may be changing."""


@operation
def from_lane(thread: Thread, value: int, lane: int) -> Any:
    """The `value` that this lane of the warp passed."""


@operation
def lanes_where(thread: Thread, condition: bool) -> Any:
    """A bit for each lane of the warp whose condition holds."""


@operation
def add_atomically(span: Array, index: int, amount: int) -> Any:
    """Add to a 32-bit or 64-bit integer, and return what it held."""


@operation
def raise_atomically(span: Array, index: int, value: int) -> Any:
    """Set an integer to `value` if that is larger."""


@operation
def load_four(span: Array, number: int) -> Vector:
    """The four elements from `4 * number` on, in one access. The span must start aligned."""


@operation
def load_joined(span: Array, number: int) -> Any:
    """Like `load_four`, as one integer with the first element in its low bits."""


@operation
def preload(span: Array, index: int) -> None:
    """Start to bring `span[index]` into the processor's cache."""


@operation
def opaque(number: int) -> Any:
    """The same 32-bit number, which the compiler must treat as a new one."""


@inline
def afresh(thread: Thread) -> Thread:
    """The same thread, for the next step of a long kernel.

    Otherwise the compiler works out every step's addresses at the start, runs out of registers,
    and reads them back from memory in the hot loops.
    """
    number, size = opaque(thread.number) & thread.block_size - 1, thread.warp_size
    return Thread(
        number, number & size - 1, number // size, opaque(thread.block), size, thread.block_size,
        opaque(thread.n_blocks), thread.shared,
    )  # fmt: skip


@inline
def grid_number(thread: Thread) -> int:
    return thread.block * thread.block_size + thread.number


@inline
def grid_size(thread: Thread) -> int:
    return thread.n_blocks * thread.block_size


@inline
def sync_grid(thread: Thread, arrivals: Int64s) -> None:
    """Wait for all blocks, and see what they wrote. Only a cooperative launch runs all at once.

    `arrivals[0]` starts at 0 and only grows, by `n_blocks` at each meeting.
    """
    sync_block(thread)
    if thread.number == 0:
        fence()
        goal = (add_atomically(arrivals, 0, 1) // thread.n_blocks + 1) * thread.n_blocks
        while poll(arrivals, 0) < goal:
            pass
        fence()
    sync_block(thread)


@inline
def _float_from_lane(thread: Thread, value: float, lane: int) -> float:
    return reinterpret(from_lane(thread, reinterpret(value, np.int64), lane), np.float64)


@inline
def sum_before(thread: Thread, value: int) -> int:
    """The sum over the warp's lower lanes."""
    total, distance = value, 1
    while distance < thread.warp_size:
        other = from_lane(thread, total, larger(thread.lane - distance, 0))
        total += other if thread.lane >= distance else 0
        distance *= 2
    return total - value


@inline
def warp_sum(thread: Thread, value: int) -> int:
    return from_lane(thread, sum_before(thread, value) + value, thread.warp_size - 1)


@inline
def warp_max(thread: Thread, value: int) -> int:
    distance = 1
    while distance < thread.warp_size:
        value = larger(value, from_lane(thread, value, thread.lane ^ distance))
        distance *= 2
    return value


@inline
def warp_float_max(thread: Thread, value: float) -> float:
    distance = 1
    while distance < thread.warp_size:
        value = larger(value, _float_from_lane(thread, value, thread.lane ^ distance))
        distance *= 2
    return value


@inline
def warp_float_sum(thread: Thread, value: float) -> float:
    """In a fixed order, so that it repeats."""
    distance = 1
    while distance < thread.warp_size:
        value += _float_from_lane(thread, value, thread.lane ^ distance)
        distance *= 2
    return value


@inline
def gather_warps(thread: Thread, value: int) -> int:
    """Lane `i` of every warp gets the value of the block's warp `i`, or 0 if there is none."""
    sync_block(thread)
    if thread.lane == 0:
        thread.shared[thread.warp] = value
    sync_block(thread)
    return thread.shared[thread.lane] if thread.lane * thread.warp_size < thread.block_size else 0
