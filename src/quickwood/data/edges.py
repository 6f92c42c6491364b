"""Finds which of up to 255 sorted edges a value lies between, in a few instructions."""

from typing import NamedTuple

import numpy as np

from quickwood.runtime.arrays import Array, Floats, Ints
from quickwood.runtime.jit import inline, subroutine
from quickwood.runtime.machine import count_ones, rarely
from quickwood.runtime.span import on_stack
from quickwood.runtime.vectors import Vector, convert, lane_bits, load, permute, splat, store, where

MAX_EDGES = 255
_ROW = 256
_GUIDES = 32
# Every eighth edge, in the order of a binary search: level `k` of it starts at 2**k.
_GUIDE_EDGES = [0] + [(2 * i + 1 << 7 - k) - 1 for k in range(5) for i in range(1 << k)]
TILE = 256


class EdgeIndex(NamedTuple):
    """Lists of edges, each padded with infinity."""

    exact: Floats
    rounded: Array  # As float32: the guides, then all the edges.


def index_edges(edges: Floats, owner: Ints, position: Ints, n_lists: int) -> EdgeIndex:
    """`edges[i]` becomes entry `position[i]` of list `owner[i]`."""
    exact = np.full((n_lists, _ROW), np.inf)
    exact[owner, position] = edges
    with np.errstate(over="ignore"):
        rounded = np.hstack([exact.take(_GUIDE_EDGES, axis=1), exact], dtype=np.float32)
    return EdgeIndex(exact, rounded)


@inline
def _descend(node: Vector, guide: Vector, keys: Vector) -> Vector:
    return 2 * node + convert(guide < keys, np.int32)


@inline
def _first_of_eight(guides: Array, keys: Vector) -> Vector:
    """Five steps of a binary search for eight keys, all in registers."""
    top = load(guides, 0, 8)
    node = _descend(splat(np.int32(1), 8), splat(guides[1], 8), keys)
    node = _descend(node, permute(top, node), keys)
    node = _descend(node, permute(top, node), keys)
    node = _descend(node, permute(load(guides, 8, 8), node & 7), keys)
    low, high = permute(load(guides, 16, 8), node & 7), permute(load(guides, 24, 8), node & 7)
    return _descend(node, where(node < 24, low, high), keys) - _GUIDES << 3


@subroutine
def find_bins(
    index: EdgeIndex, number: int, tile: Floats, count: int, missing: int, bins: Array
) -> None:
    """Set `bins[i]` to how many edges of list `number` lie below `tile[i]`, or to `missing`."""
    exact, guides = index.exact[number * _ROW :], index.rounded[number * (_GUIDES + _ROW) :]
    keys, firsts, has_gaps = on_stack(TILE, np.float32), on_stack(TILE, np.int32), 0
    for i in range(0, count, 8):
        rounded = convert(load(tile, i, 8), np.float32)
        store(keys, i, rounded)
        store(firsts, i, _first_of_eight(guides, rounded))
        has_gaps |= lane_bits(rounded == rounded) ^ 255
    for i in range(count):
        found = firsts[i]
        found += count_ones(lane_bits(load(guides, _GUIDES + found, 8) < keys[i]))
        # Rounding keeps order, so it can only have hidden edges that round to the key itself.
        while rarely(exact[found] < tile[i]):
            found += 1
        bins[i] = found
    for i in range(count if has_gaps else 0):
        bins[i] = where(keys[i] == keys[i], bins[i], missing)


@inline
def threshold_between(low: float, high: float, share: float) -> float:
    """A point that share of the way up, or `low` if it is not finite or rounds up to `high`."""
    point = low * (1 - share) + high * share
    return point if low <= point < high and point > -np.inf else low
