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
def _descend(node: Vector, is_tied: Vector, guide: Vector, keys: Vector) -> tuple[Vector, Vector]:
    return 2 * node + convert(guide < keys, np.int32), is_tied | (guide == keys)


@inline
def _guides_below(guides: Array, keys: Vector) -> tuple[Vector, Vector]:
    """A binary search for eight keys, all in registers. Also says which keys equal a guide."""
    top, root = load(guides, 0, 8), splat(np.int32(1), 8)
    node, is_tied = _descend(root, root < 0, splat(guides[1], 8), keys)
    node, is_tied = _descend(node, is_tied, permute(top, node), keys)
    node, is_tied = _descend(node, is_tied, permute(top, node), keys)
    node, is_tied = _descend(node, is_tied, permute(load(guides, 8, 8), node & 7), keys)
    low, high = permute(load(guides, 16, 8), node & 7), permute(load(guides, 24, 8), node & 7)
    node, is_tied = _descend(node, is_tied, where(node < 24, low, high), keys)
    return node - _GUIDES, is_tied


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
    shift, has_ties = 0 if exact[_GUIDES - 1] == np.inf else 3, 0
    for i in range(0, count, 8):
        rounded = convert(load(tile, i, 8), np.float32)
        below, is_tied = _guides_below(guides, rounded)
        store(keys, i, rounded)
        store(found, i, below << shift)
        has_ties |= lane_bits(is_tied)
    for i in range(count if shift or has_ties else 0):
        below = found[i]
        if shift:
            below += count_ones(lane_bits(load(guides, _GUIDES + below, 8) < keys[i]))
        # Rounding keeps order, so it can only have hidden edges that round to the key itself.
        while rarely(exact[below] < tile[i]):
            below += 1
        found[i] = below
    for i in range(count):
        bins[i] = where(keys[i] == keys[i], found[i], missing)


@inline
def threshold_between(low: float, high: float, share: float) -> float:
    """A point that share of the way up, or `low` if it is not finite or rounds up to `high`."""
    point = low * (1 - share) + high * share
    return point if low <= point < high and point > -np.inf else low
