"""Computes gradients and rounds them to integers.

Rounding is stochastic, so sums are unbiased, and keyed by tree and row, so it is repeatable. The
scale follows from the largest gradient. It seldom changes between rounds, so one pass rounds at
the last scale while it measures, and is repeated only if that was wrong.
"""

import numpy as np

from quickwood.grow.boost import state
from quickwood.grow.boost.state import LossRows, Rows
from quickwood.grow.boost.sums import NARROW_ROWS, SUM_BITS, WIDE_BITS, nearest_integer, pack
from quickwood.objectives.registry import derivatives
from quickwood.runtime.arrays import Array, Floats, Ints, Record
from quickwood.runtime.jit import inline, subroutine
from quickwood.runtime.machine import bit_length, rarely
from quickwood.runtime.random import draw
from quickwood.runtime.span import on_stack
from quickwood.runtime.vectors import (
    Vector,
    convert,
    lane_bits,
    larger,
    load,
    multiply_add,
    reinterpret,
    smaller,
    splat,
    store,
    vector,
    where,
)

WIDTH = 8
_BIAS = 1023
BLOCK = 256


@inline
def power_of_two(exponent: int) -> float:
    return reinterpret(exponent + _BIAS << 52, np.float64)


@inline
def load_rows(values: Array, row: int, stop: int) -> Vector:
    """A vector of rows' values as floats, with zeros for the rows from `stop` on."""
    if rarely(row + WIDTH > stop):
        return _load_last(values, row, stop)
    return convert(load(values, row, WIDTH), np.float64)


@subroutine
def _load_last(values: Array, row: int, stop: int) -> Vector:
    padded = on_stack(WIDTH, np.float64)
    for lane in range(WIDTH):
        padded[lane] = values[row + lane] if row + lane < stop else 0.0
    return load(padded, 0, WIDTH)


@inline
def row_noise(key: int, rows: Vector) -> Vector:
    """32 random bits for each uint32 row number."""
    bits = (rows ^ key) * 0x9E3779B1
    bits = (bits ^ bits >> 16) * 0x85EBCA6B + (key >> 32)
    bits = (bits ^ bits >> 13) * 0xC2B2AE35
    return bits ^ bits >> 16


@inline
def rounded(number: Vector, scale: float, noise: Vector) -> Vector:
    """`number * scale`, rounded up or down by the noise's low 16 bits so that it is unbiased."""
    offset = multiply_add(
        convert(convert(noise & 0xFFFF, np.int32), np.float64), 2.0**-16, 2.0**-17 - 0.5
    )
    return nearest_integer(multiply_add(number, scale, offset))


@inline
def _row_numbers(first: int) -> Vector:
    return vector(np.uint32(0), 1, 2, 3, 4, 5, 6, 7) + first


@subroutine
def derive_block(loss_rows: LossRows, output: int, start: int, stop: int, out: Floats) -> None:
    """Fill `out` with weighted gradients, and `out[BLOCK:]` with hessians; 0 if held out."""
    n_rows, loss = len(loss_rows.targets), loss_rows.loss
    scores = loss_rows.scores[output * n_rows :]
    for row in range(start, stop, WIDTH):
        target, score = load_rows(loss_rows.targets, row, stop), load_rows(scores, row, stop)
        if len(loss_rows.weights) > 0:
            weight = load_rows(loss_rows.weights, row, stop)
        else:
            weight = where(_row_numbers(row) < stop, 1.0, 0.0)
        if len(loss_rows.held_out) > 0:
            weight *= 1 - load_rows(loss_rows.held_out, row, stop)
        if len(loss_rows.log_totals) > 0:
            target = where(target == output, 1.0, 0.0)
            score = smaller(score - load_rows(loss_rows.log_totals, row, stop), 0.0)
        if len(loss_rows.given) > 0:
            gradient = load_rows(loss_rows.given[output * n_rows :], row, stop)
            hessian = load_rows(
                loss_rows.given[len(loss_rows.scores) + output * n_rows :], row, stop
            )
        else:
            gradient, hessian = derivatives(loss, loss_rows.parameter, target, score)
        store(out, row - start, where(weight > 0, gradient * weight, 0.0))
        store(out, BLOCK + row - start, where(weight > 0, hessian * weight, 0.0))


@inline
def _measure(numbers: Floats, count: int, spread: Ints, top: int, logs: int) -> None:
    """Add the numbers' binary exponents to a spread.

    `spread[top]` keeps the largest, `spread[logs]` their sum, and the field after it their count.
    Zeros are left out.
    """
    largest = total = n_nonzero = splat(np.int32(0), WIDTH)
    for i in range(0, count, WIDTH):
        exponent = convert(reinterpret(load(numbers, i, WIDTH), np.uint64) >> 52, np.int32) & 2047
        largest, total = larger(largest, exponent), total + exponent
        n_nonzero += convert(exponent > 0, np.int32)
    for lane in range(WIDTH):
        spread[top] = larger(spread[top], largest[lane])
        spread[logs] += total[lane]
        spread[logs + 1] += n_nonzero[lane]


@subroutine
def round_gradients(
    loss_rows: LossRows, rows: Rows, shard: int, output: int, key: int, scale: Record, spread: Ints
) -> None:
    """Fill `rows.packed` for the shard at the given scale, and measure its spread."""
    block, plane = on_stack(512, np.float64), len(rows.packed) // 3
    gradient_scale = power_of_two(scale.bits - scale.gradient_exponent)
    hessian_scale = power_of_two(scale.bits - scale.hessian_exponent)
    for field in range(state.SAMPLED):
        spread[field] = 0
    for start in range(rows.shard_start[shard], rows.shard_start[shard + 1], BLOCK):
        count = smaller(BLOCK, rows.shard_start[shard + 1] - start)
        derive_block(loss_rows, output, start, start + count, block)
        _measure(block, count, spread, state.TOP_GRADIENT, state.GRADIENT_LOGS)
        _measure(block[BLOCK:], count, spread, state.TOP_HESSIAN, state.HESSIAN_LOGS)
        packed, is_precise = rows.packed[start:], scale.is_precise
        for i in range(0, count, WIDTH):
            noise = row_noise(key, _row_numbers(loss_rows.first_row + start + i))
            gradient = rounded(load(block, i, WIDTH), gradient_scale, noise)
            hessian = rounded(load(block, BLOCK + i, WIDTH), hessian_scale, noise >> 16)
            store(packed, i, gradient if is_precise else pack(gradient, hessian, 1))
            if is_precise:
                store(packed, plane + i, hessian)
                store(packed, 2 * plane + i, splat(1, WIDTH))


@subroutine
def fit_scale(loss_rows: LossRows, spreads: Ints, scale: Record) -> bool:
    """Set the scale that the shards' spreads call for.

    Returns whether it was that already. If not, the gradients must be rounded again.
    """
    total = on_stack(8, np.int64)
    for field in range(state.SAMPLED):
        total[field] = 0
        for place in range(field, len(spreads), state.SPREAD_SIZE):
            is_top = field <= state.TOP_HESSIAN
            total[field] = (
                larger(total[field], spreads[place]) if is_top else total[field] + spreads[place]
            )
    bits = SUM_BITS - bit_length(smaller(loss_rows.total_rows, NARROW_ROWS))
    is_precise = loss_rows.has_wide_weights
    # An outlier may set so coarse a scale that a typical row rounds to 0. Then use wide sums.
    if not loss_rows.has_bounded_gradients:
        for top in range(state.TOP_HESSIAN + 1):
            logs = state.GRADIENT_LOGS + 2 * top
            is_precise |= total[logs] < (total[top] - bits) * total[logs + 1]
    gradient_exponent = larger(total[state.TOP_GRADIENT] + 1 - _BIAS, -900)
    hessian_exponent = larger(total[state.TOP_HESSIAN] + 1 - _BIAS, -900)
    bits = WIDE_BITS - bit_length(loss_rows.total_rows) if is_precise else bits
    was_right = scale.gradient_exponent == gradient_exponent and scale.bits == bits
    was_right &= scale.hessian_exponent == hessian_exponent and scale.is_precise == is_precise
    scale.gradient_exponent, scale.hessian_exponent = gradient_exponent, hessian_exponent
    scale.bits, scale.is_precise = bits, is_precise
    return was_right


@subroutine
def subsample(loss_rows: LossRows, rows: Rows, shard: int, key: int) -> int:
    """Put the rows that the tree learns from in front of the shard's others, and count them."""
    start, stop, order = rows.shard_start[shard], rows.shard_start[shard + 1], rows.order
    if loss_rows.subsample == 1 and len(loss_rows.held_out) == 0:
        for row in range(start, stop):
            order[row] = row
        return stop - start
    key, limit, n_sampled = draw(key, 0), int(loss_rows.subsample * 2**24), 0
    for first in range(start, stop, WIDTH):
        is_in = (
            convert(row_noise(key, _row_numbers(loss_rows.first_row + first)) >> 8, np.int32)
            < limit
        )
        if len(loss_rows.held_out) > 0:
            is_in &= load_rows(loss_rows.held_out, first, stop) == 0
        chosen = lane_bits(is_in)
        for row in range(first, smaller(first + WIDTH, stop)):
            order[n_sampled + where(chosen & 1 != 0, start, stop - 1 - (row - start))] = row
            n_sampled, chosen = n_sampled + (chosen & 1), chosen >> 1
    return n_sampled
