"""Puts a category's levels in the order in which they may be cut."""

import numpy as np

from quickwood.grow.boost.limits import Limits, bin_sums
from quickwood.grow.boost.sums import (
    as_float,
    plane_size,
    unpack,
)
from quickwood.runtime.arrays import Floats, Ints, Record
from quickwood.runtime.jit import inline, subroutine
from quickwood.runtime.sorting import LOW_HALF, sort_by_high_half
from quickwood.runtime.span import view
from quickwood.runtime.vectors import (
    Vector,
    lane_bits,
    lane_numbers,
    larger,
    largest_lane,
    load,
    shuffle,
    smaller,
    splat,
    store,
    where,
)

_CATEGORY_PRIOR_ROWS = 10.0


@inline
def _ratio(limits: Limits, gradient: Vector, hessian: Vector) -> Vector:
    """What a category's levels are ordered by, shrunk toward the node's mean."""
    prior = _CATEGORY_PRIOR_ROWS * limits.hessian / limits.n_rows + 1
    mean = limits.gradient / (limits.hessian + 1)
    return (gradient - mean * hessian) / (hessian + prior)


@inline
def level_ratio(limits: Limits, histogram: Ints, column: Record, level: int) -> tuple[float, int]:
    """One level's ratio, and its rows."""
    gradient, hessian, count = bin_sums(limits, histogram, column.slot, level)
    return _ratio(limits, gradient, hessian), count


@inline
def ratio_key(ratio: float, low: float, high: float) -> int:
    """Sixteen bits that order the ratios from `low` to `high`."""
    return int((ratio - low) * (65535 / (high - low) if high > low else 0.0))


@inline
def level_sum(plane: Ints, level: int) -> int:
    """One level's own part of a column's running sums."""
    return plane[level] - where(level > 0, plane[larger(level - 1, 0)], 0)


@inline
def _eight_levels(plane: Ints, first: int) -> Vector:
    """The levels' own parts of a column's running sums."""
    sums = load(plane, first, 8)
    if first > 0:
        return sums - load(plane, first - 1, 8)
    return sums - shuffle(splat(0, 8), sums, 0, 8, 9, 10, 11, 12, 13, 14)


@inline
def _list_levels(
    limits: Limits, histogram: Ints, column: Record, min_rows: int, order: Ints, ratios: Floats
) -> tuple[int, float, float]:
    """Fill `ratios` by level, and list the levels with enough rows in `order`.

    Returns their count, and the range of all the ratios.
    """
    own, size, n_levels = histogram[column.slot :], plane_size(histogram), 0
    low, high = splat(np.inf, 8), splat(-np.inf, 8)
    for first in range(0, column.missing_bin, 8):
        gradient = _eight_levels(own, first)
        if limits.is_wide:
            hessian, count = _eight_levels(own[size:], first), _eight_levels(own[2 * size :], first)
        else:
            gradient, hessian, count = unpack(gradient)
        is_level = lane_numbers(8) < column.missing_bin - first
        ratio = _ratio(limits, as_float(gradient), as_float(hessian))
        store(ratios, first, ratio)
        low = smaller(low, where(is_level, ratio, np.inf))
        high = larger(high, where(is_level, ratio, -np.inf))
        has_enough = lane_bits(is_level & (count >= min_rows))
        for lane in range(8):
            order[n_levels] = first + lane
            n_levels += has_enough >> lane & 1
    return n_levels, -largest_lane(0 - low), largest_lane(high)


@subroutine
def sort_levels(
    limits: Limits, histogram: Ints, column: Record, min_rows: int, order: Ints, sums: Ints
) -> int:
    """List the levels with enough rows in `order`, by value, with running `sums`; count them.

    The other levels go with the missing values.
    """
    ratios = view(sums, np.float64)
    n_levels, low, high = _list_levels(limits, histogram, column, min_rows, order, ratios)
    for i in range(n_levels):
        order[i] |= ratio_key(ratios[order[i]], low, high) << 32
    sort_by_high_half(order[:n_levels], order[len(order) >> 1 :])
    for plane in range(3 if limits.is_wide else 1):
        source, total = histogram[plane * plane_size(histogram) + column.slot :], 0
        for i in range(n_levels):
            total += level_sum(source, order[i] & LOW_HALF)
            sums[plane * plane_size(sums) + i] = total
    return n_levels
