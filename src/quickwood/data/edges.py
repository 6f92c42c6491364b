"""Finds which of up to 255 sorted edges a value lies between, in a few instructions."""

from typing import NamedTuple

import numpy as np

from quickwood.runtime.arrays import Array, Float32s, Floats, Ints
from quickwood.runtime.jit import inline, subroutine
from quickwood.runtime.machine import count_ones, rarely
from quickwood.runtime.span import on_stack
from quickwood.runtime.vectors import Vector, convert, lane_bits, load, permute, splat, store, where

MAX_EDGES = 255
_ROW = 256
_GUIDES = 32
# Every eighth edge, or all of a short list, in the order of a binary search.
# Level `k` of it starts at 2**k.
_GUIDE_EDGES = np.array([0] + [(2 * i + 1 << 7 - k) - 1 for k in range(5) for i in range(1 << k)])
TILE = 256


class EdgeIndex(NamedTuple):
    """Lists of edges, each padded with infinity."""

    exact: Floats
    rounded: Float32s  # As float32: the guides, then all the edges.


def index_edges(edges: Floats, owner: Ints, position: Ints, n_lists: int) -> EdgeIndex:
    """`edges[i]` becomes entry `position[i]` of list `owner[i]`."""
    exact = np.full((n_lists, _ROW), np.inf)
    exact[owner, position] = edges
    with np.errstate(over="ignore"):
        is_short = exact[:, _GUIDES - 1, None] == np.inf
        guides = np.where(is_short, exact.take(_GUIDE_EDGES >> 3, 1), exact.take(_GUIDE_EDGES, 1))
        rounded = np.hstack([guides, exact], dtype=np.float32)
    return EdgeIndex(exact, rounded)


@inline
def _guide_at(guides: Array, level: int, node: Vector) -> Vector:
    """`guides[node]` for nodes of one level, from registers."""
    if level < 3:
        return permute(load(guides, 0, 8), node)
    if level == 3:
        return permute(load(guides, 8, 8), node & 7)
    low, high = permute(load(guides, 16, 8), node & 7), permute(load(guides, 24, 8), node & 7)
    return where(node < 24, low, high)


@inline
def _descend(guides: Array, level: int, keys: Array, nodes: Array) -> int:
    """One step of a binary search for each key. Not 0 if some key equals its guide."""
    is_tied = splat(np.int32(0), 8)
    for i in range(0, len(keys), 8):
        node, own = load(nodes, i, 8), load(keys, i, 8)
        guide = _guide_at(guides, level, node)
        store(nodes, i, 2 * node + convert(guide < own, np.int32))
        is_tied |= where(guide == own, np.int32(-1), 0)
    return lane_bits(is_tied < 0)


@inline
def _search_guides(guides: Array, keys: Array, nodes: Array) -> int:
    """All the steps after the first. Taken level by level, none waits for the one before."""
    has_ties = _descend(guides, 1, keys, nodes) | _descend(guides, 2, keys, nodes)
    return has_ties | _descend(guides, 3, keys, nodes) | _descend(guides, 4, keys, nodes)


@inline
def bin_of(index: EdgeIndex, number: int, value: float) -> int:
    """One value's bin, as `find_bins` gives it, but `MAX_EDGES` if it is missing."""
    edges, below = index.exact[number * _ROW :], 0
    for level in range(8):
        step = _ROW // 2 >> level
        below += where(edges[below + step - 1] < value, step, 0)
    return where(value == value, below, MAX_EDGES)


@subroutine
def find_bins(
    index: EdgeIndex, number: int, tile: Floats, count: int, missing: int, bins: Array
) -> None:
    """Set `bins[i]` to how many edges of list `number` lie below `tile[i]`, or to `missing`."""
    exact, guides = index.exact[number * _ROW :], index.rounded[number * (_GUIDES + _ROW) :]
    keys, found = on_stack(TILE, np.float32), on_stack(TILE, np.int32)
    n_keys, has_ties = count + 7 & -8, 0
    for i in range(0, count, 8):
        rounded = convert(load(tile, i, 8), np.float32)
        store(keys, i, rounded)
        store(found, i, 2 + convert(rounded > guides[1], np.int32))
        has_ties |= lane_bits(rounded == guides[1])
    if exact[_GUIDES - 1] == np.inf:  # Every edge is a guide.
        has_ties |= _search_guides(guides, keys[:n_keys], found)
        for i in range(0, count, 8):
            store(found, i, load(found, i, 8) - _GUIDES)
    else:
        _search_guides(guides, keys[:n_keys], found)
        is_tied = splat(np.int32(0), 8)
        for i in range(count):
            first = 8 * (found[i] - _GUIDES)
            edges = load(guides, _GUIDES + first, 8)
            found[i] = first + count_ones(lane_bits(edges < keys[i]))
            is_tied |= where(edges == keys[i], np.int32(-1), 0)
        has_ties = lane_bits(is_tied < 0)
    # Rounding keeps order, so it can only have hidden edges that round to the key itself.
    for i in range(count if has_ties else 0):
        while rarely(exact[found[i]] < tile[i]):
            found[i] += 1
    for i in range(count):
        bins[i] = where(keys[i] == keys[i], found[i], missing)


@inline
def threshold_between(low: float, high: float, share: float) -> float:
    """A point that share of the way up, or `low` if it is not finite or rounds up to `high`."""
    point = low * (1 - share) + high * share
    return point if low <= point < high and point > -np.inf else low
