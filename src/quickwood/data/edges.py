"""Finds which of up to 255 sorted edges a value lies between, in a few instructions."""

from typing import NamedTuple

import numpy as np

from quickwood.runtime.arrays import Array, Floats, Ints
from quickwood.runtime.jit import inline
from quickwood.runtime.machine import count_ones
from quickwood.runtime.vectors import lane_bits, load, where

MAX_EDGES = 255
_ROW = 256
_GUIDE = 16


class EdgeIndex(NamedTuple):
    """Lists of edges, each padded with infinity."""

    exact: Floats
    rounded: Array  # As float32: every 16th edge, then all of them.


def index_edges(edges: Floats, owner: Ints, position: Ints, n_lists: int) -> EdgeIndex:
    """`edges[i]` becomes entry `position[i]` of list `owner[i]`."""
    exact = np.full((n_lists, _ROW), np.inf)
    exact[owner, position] = edges
    with np.errstate(over="ignore"):
        rounded = np.hstack([exact[:, _GUIDE - 1 :: _GUIDE], exact], dtype=np.float32)
    return EdgeIndex(exact, rounded)


@inline
def find_bins(index: EdgeIndex, number: int, values: Floats, missing: int, bins: Array) -> None:
    """Set `bins[i]` to how many edges of list `number` lie below `values[i]`, or to `missing`."""
    exact = index.exact[number * _ROW :]
    rounded = index.rounded[number * (_GUIDE + _ROW) :]
    guide = load(rounded, 0, 16)
    is_short = exact[_GUIDE - 1] == np.inf
    for i in range(len(values)):
        value = values[i]
        key = np.float32(value)
        found = 0 if is_short else _GUIDE * count_ones(lane_bits(guide < key))
        found += count_ones(lane_bits(load(rounded, _GUIDE + found, 16) < key))
        # Rounding keeps order, so it can only have hidden edges that round to the key itself.
        while exact[found] < value:
            found += 1
        bins[i] = where(value == value, found, missing)


@inline
def threshold_between(low: float, high: float, share: float) -> float:
    """A point that share of the way up, or `low` if it is not finite or rounds up to `high`."""
    point = low * (1 - share) + high * share
    return point if low <= point < high and point > -np.inf else low
