"""Scores splits from sums of amounts, in eight columns at once.

Gini and squared error are both variances, so one formula serves: a split's score is the squared
difference of its sides' mean signals, times both sides' weights. That is its gain times the node's
weight. No operation is fused or reordered, so every CPU finds the same bits.
"""

from typing import NamedTuple

import numpy as np

from quickwood.grow.cart.packed.scratch import PAIR_SUMS, WIDTH, Packed
from quickwood.grow.cart.workspace import Work
from quickwood.runtime.jit import inline
from quickwood.runtime.vectors import (
    Vector,
    convert,
    lane_bits,
    larger,
    load,
    splat,
    store,
    where,
)


class Splits(NamedTuple):
    """The best split in each lane."""

    score: Vector  # Minus infinity if there is none.
    cut: Vector  # Keys up to this go left.
    left_units: Vector  # The left side's weight, negated if missing values go left.


@inline
def ints(number: int) -> Vector:
    return splat(np.int32(number), WIDTH)


@inline
def random_lanes(packed: Packed) -> Vector:
    """24 random bits in each lane."""
    state = load(packed.random, 0, WIDTH) * 741103597 + 1  # A multiplier of L'Ecuyer's.
    store(packed.random, 0, state)
    return state >> 8 & 0xFFFFFF


@inline
def random_cuts(packed: Packed, low: Vector, high: Vector) -> Vector:
    """In each lane a number from `low` to below `high`, or `low` if there is none."""
    span = larger(high - low, 1)
    fraction = convert(random_lanes(packed), np.float32) * 2.0**-24
    step = convert(fraction * convert(span, np.float32), np.int32)
    return low + where(step < span, step, 0)


@inline
def no_splits() -> Splits:
    return Splits(splat(np.float32(-np.inf), WIDTH), ints(0), ints(0))


@inline
def keep_better(best: Splits, score: Vector, cut: Vector, left_units: Vector) -> Splits:
    """A score of NaN is never better."""
    is_better = score > best.score
    return Splits(
        larger(score, best.score),
        where(is_better, cut, best.cut),
        where(is_better, left_units, best.left_units),
    )


@inline
def _contrast(
    left_signal: Vector, signal: int, left_weight: Vector, right_weight: Vector
) -> Vector:
    """The squared difference of the sides' means, times their squared weights."""
    left, right = convert(left_signal, np.float32), convert(signal - left_signal, np.float32)
    difference = left * right_weight - right * left_weight
    return difference * difference


@inline
def pair_score(left_units: Vector, left_signal: Vector, total: int) -> Vector:
    """The score where the node has one pair and no count. It is NaN if a side is empty."""
    left, right = convert(left_units, np.float32), convert(total - left_units, np.float32)
    return _contrast(left_signal, total >> 32, left, right) / (left * right)


@inline
def has_one_pair(packed: Packed) -> bool:
    return packed.state[0].n_pairs == 1 and len(packed.ones) == 0


@inline
def n_all_pairs(packed: Packed) -> int:
    """With the pair that counts rows."""
    return packed.state[0].n_pairs + (len(packed.ones) > 0)


@inline
def _left_sums(packed: Packed, offset: int, with_missing: bool) -> Vector:
    sums = load(packed.left, offset, WIDTH)
    return sums + load(packed.missing, offset, WIDTH) if with_missing else sums


@inline
def _score_sums(work: Work, packed: Packed, left_units: Vector, with_missing: bool) -> Vector:
    """The score of the left side in `packed.left`, or NaN if it is not allowed."""
    state, totals = packed.state[0], packed.totals
    left, right = convert(left_units, np.float32), convert(state.units - left_units, np.float32)
    contrast = splat(np.float32(0), WIDTH)
    for pair in range(state.n_pairs):
        second = _left_sums(packed, pair * PAIR_SUMS + WIDTH, with_missing)
        contrast += _contrast(second, totals[pair] >> 32, left, right)
        if state.n_pairs > 1:
            first = _left_sums(packed, pair * PAIR_SUMS, with_missing) - second
            contrast += _contrast(first, totals[pair] - (totals[pair] >> 32), left, right)
    if len(packed.ones) > 0:
        count = _left_sums(packed, state.n_pairs * PAIR_SUMS, with_missing)
        fewest = work.settings.min_leaf_rows
        is_allowed = (count >= fewest) & (count <= totals[state.n_pairs] - fewest)
        contrast = where(is_allowed, contrast, np.nan)
    return contrast / (left * right)


@inline
def try_sums(
    work: Work, packed: Packed, best: Splits, cut: Vector, is_tried: Vector, left_units: Vector,
    missing_units: Vector,
) -> Splits:  # fmt: skip
    """Try the left side in `packed.left`, with missing values on the right and then on the left."""
    is_tried &= left_units > 0
    score = _score_sums(work, packed, left_units, False)
    best = keep_better(best, where(is_tried, score, np.nan), cut, left_units)
    if lane_bits(missing_units > 0):
        score = _score_sums(work, packed, left_units + missing_units, True)
        best = keep_better(
            best, where(is_tried, score, np.nan), cut, 0 - left_units - missing_units
        )
    return best
