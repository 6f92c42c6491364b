"""Scores every cut of a line of running sums, a vector of cuts at a time."""

import numpy as np

from quickwood.grow.boost.gains import best_value, free_score, loss_drop
from quickwood.grow.boost.limits import GRADIENT_UNIT, Limits
from quickwood.grow.boost.sums import (
    COUNT_BITS,
    GRADIENT_SHIFT,
    NARROW_ROWS,
    as_float,
    pack,
    plane_size,
)
from quickwood.runtime.arrays import Ints
from quickwood.runtime.jit import inline, subroutine
from quickwood.runtime.machine import has_wide_vectors
from quickwood.runtime.vectors import (
    Vector,
    convert,
    half_words,
    lane_numbers,
    larger,
    largest_lane,
    load,
    multiply_add,
    reinterpret,
    smaller,
    splat,
    where,
)

MOST_LANES = 16  # A scan reads whole vectors, so every line of sums is padded by so many.


@inline
def _narrow_sides(
    limits: Limits, sums: Ints, slot: int, extra: int, lanes: Vector
) -> tuple[Vector, Vector, Vector, Vector, Vector]:
    """As `sides_of`, with lanes in the order of `half_words`."""
    packed = load(sums, slot, lanes) + extra
    low, high = half_words(packed, 0), half_words(packed, 1)
    gradient = reinterpret(high, np.int32) >> GRADIENT_SHIFT - 32
    hessian = reinterpret(
        low >> COUNT_BITS | (high & (1 << GRADIENT_SHIFT - 32) - 1) << 32 - COUNT_BITS, np.int32
    )
    count = reinterpret(low & NARROW_ROWS, np.int32)
    return (
        convert(gradient, np.float32), convert(hessian, np.float32),
        convert(limits.gradient - gradient, np.float32),
        convert(limits.hessian - hessian, np.float32),
        (count >= limits.min_rows) & (count <= limits.n_rows - limits.min_rows),
    )  # fmt: skip


@inline
def sides_of(
    limits: Limits, gradient: Vector, hessian: Vector, count: Vector
) -> tuple[Vector, Vector, Vector, Vector, Vector]:
    """From the float64 sums on the left of some cuts: the gradient and hessian of the left and of
    the right in float32, and whether both have enough rows."""
    unit = GRADIENT_UNIT if limits.is_wide else 1.0
    return (
        convert(gradient * unit, np.float32), convert(hessian, np.float32),
        convert((limits.gradient - gradient) * unit, np.float32),
        convert(limits.hessian - hessian, np.float32),
        (count >= limits.min_rows) & (count <= limits.n_rows - limits.min_rows),
    )  # fmt: skip


@inline
def _wide_sides(
    limits: Limits, sums: Ints, slot: int, extra: tuple[int, int, int], lanes: Vector
) -> tuple[Vector, Vector, Vector, Vector, Vector]:
    size = plane_size(sums)
    extra_gradient, extra_hessian, extra_count = extra
    gradient = as_float(load(sums, slot, lanes) + extra_gradient)
    hessian = as_float(load(sums, size + slot, lanes) + extra_hessian)
    count = as_float(load(sums, 2 * size + slot, lanes) + extra_count)
    return sides_of(limits, gradient, hessian, count)


@inline
def cut_scores(
    limits: Limits, sides: tuple[Vector, Vector, Vector, Vector, Vector], is_cut: Vector,
    direction: int, is_free: bool,
) -> Vector:  # fmt: skip
    """Minus infinity in lanes that hold no cut, or one that the rules forbid."""
    left_g, left_h, right_g, right_h, is_valid = sides
    is_valid &= (smaller(left_h, right_h) >= limits.min_hessian) & is_cut
    left_h = multiply_add(left_h, limits.hessian_unit, limits.l2)
    right_h = multiply_add(right_h, limits.hessian_unit, limits.l2)
    if is_free:
        score = free_score(left_g, left_h, right_g, right_h)
    else:
        left = best_value(left_g, left_h, limits.l1, limits.lower, limits.upper)
        right = best_value(right_g, right_h, limits.l1, limits.lower, limits.upper)
        is_valid &= (right - left) * direction >= 0
        score = loss_drop(left_g, left_h, limits.l1, left) + loss_drop(
            right_g, right_h, limits.l1, right
        )
    return where(is_valid, score, -np.inf)


@inline
def _scan_as(
    limits: Limits, sums: Ints, slot: int, n_bins: int, extra: tuple[int, int, int],
    direction: int, is_wide: bool, is_free: bool, lanes: Vector,
) -> tuple[float, int]:  # fmt: skip
    """It takes a bin for each of the `lanes` at once."""
    best, best_bin = splat(np.float32(-np.inf), lanes), splat(np.int32(0), lanes)
    bins = lanes if is_wide else convert(half_words(convert(lanes, np.int64), 0), np.int32)
    packed_extra = pack(*extra)
    for first in range(slot, slot + n_bins, len(lanes)):
        if is_wide:
            sides = _wide_sides(limits, sums, first, extra, lanes)
        else:
            sides = _narrow_sides(limits, sums, first, packed_extra, lanes)
        score = cut_scores(limits, sides, bins < n_bins, direction, is_free)
        best, best_bin = larger(score, best), where(score > best, bins, best_bin)
        bins += len(lanes)
    top = largest_lane(best)
    return np.float64(top), -largest_lane(where(best == top, 0 - best_bin, -n_bins))


@subroutine
def scan(
    limits: Limits, sums: Ints, slot: int, n_bins: int, extra: tuple[int, int, int], direction: int
) -> tuple[float, int]:
    """The best score with `extra` and the first bins on the left, and the lowest such last bin."""
    is_wide, is_free, lanes = limits.is_wide, limits.is_free, lane_numbers(8)
    if is_wide or not is_free:
        return _scan_as(limits, sums, slot, n_bins, extra, direction, is_wide, is_free, lanes)
    if has_wide_vectors():  # The common case is compiled on its own.
        return _scan_as(limits, sums, slot, n_bins, extra, 0, False, True, lane_numbers(MOST_LANES))
    return _scan_as(limits, sums, slot, n_bins, extra, 0, False, True, lanes)
