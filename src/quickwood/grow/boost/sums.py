"""Integer sums of gradient, hessian and row count.

Integers add up the same in any order, so the model does not depend on how rows are shared out.
Up to `NARROW_ROWS` rows, the three sums are packed in one int64, and one add updates them all.
Above that, or when gradients need more bits, a histogram is wide: three planes, one for each.
Stored histograms are cumulative within each column.
"""

import numpy as np

from quickwood.runtime.arrays import Ints
from quickwood.runtime.elementary import ROUNDER, ROUNDER_BITS
from quickwood.runtime.jit import inline
from quickwood.runtime.vectors import Vector, load, reinterpret, store

COUNT_BITS, SUM_BITS = 13, 25
WIDE_BITS = 51  # So that a sum converts to float64 by adding a constant.
NARROW_ROWS = (1 << COUNT_BITS) - 1
GRADIENT_SHIFT = COUNT_BITS + SUM_BITS


@inline
def pack(gradient: Vector, hessian: Vector, count: Vector) -> Vector:
    return (gradient << GRADIENT_SHIFT) + (hessian << COUNT_BITS) + count


@inline
def unpack(packed: Vector) -> tuple[Vector, Vector, Vector]:
    hessian = packed >> COUNT_BITS & (1 << SUM_BITS) - 1
    return packed >> GRADIENT_SHIFT, hessian, packed & NARROW_ROWS


@inline
def plane_size(histogram: Ints) -> int:
    return len(histogram) // 3


@inline
def sums_at(histogram: Ints, is_wide: bool, slot: int) -> tuple[int, int, int]:
    if not is_wide:
        return unpack(histogram[slot])
    size = plane_size(histogram)
    return histogram[slot], histogram[size + slot], histogram[2 * size + slot]


@inline
def load_sums(histogram: Ints, is_wide: bool, slot: int) -> tuple[Vector, Vector, Vector]:
    first, size = load(histogram, slot, 4), plane_size(histogram)
    if not is_wide:
        return unpack(first)
    return first, load(histogram, size + slot, 4), load(histogram, 2 * size + slot, 4)


@inline
def store_sums(
    histogram: Ints, is_wide: bool, slot: int, gradient: Vector, hessian: Vector, count: Vector
) -> None:
    store(histogram, slot, gradient if is_wide else pack(gradient, hessian, count))
    if is_wide:
        store(histogram, plane_size(histogram) + slot, hessian)
        store(histogram, 2 * plane_size(histogram) + slot, count)


@inline
def nearest_integer(number: Vector) -> Vector:
    return reinterpret(number + ROUNDER, np.int64) - ROUNDER_BITS


@inline
def as_float(integer: Vector) -> Vector:
    return reinterpret(integer + ROUNDER_BITS, np.float64) - ROUNDER
