"""The GPU's passes over all rows: gradients before a tree, and scores and losses after it.

Where the CPU takes eight rows in a vector, a thread takes one, through the same formulas.
"""

import numpy as np

from quickwood.backends.cuda.partition import (
    ROWS_A_THREAD,
    append_chunk,
    cell_of,
    first_in_chunk,
    leaf_of,
)
from quickwood.backends.cuda.state import DIGIT_BITS, DeviceTable, Workspace, digit_count
from quickwood.backends.cuda.threads import (
    Thread,
    add_atomically,
    gather_warps,
    grid_number,
    grid_size,
    raise_atomically,
    sync_block,
    warp_float_sum,
    warp_max,
    warp_sum,
)
from quickwood.grow.boost import state
from quickwood.grow.boost.gradients import power_of_two, rounded, row_noise
from quickwood.grow.boost.state import LossRows
from quickwood.objectives.registry import derivatives, loss_value
from quickwood.runtime.arrays import Array, Floats, Ints
from quickwood.runtime.elementary import exp, log
from quickwood.runtime.jit import inline
from quickwood.runtime.random import draw
from quickwood.runtime.span import on_stack
from quickwood.runtime.vectors import convert, larger, reinterpret, smaller, vector


@inline
def lay_out_rows(thread: Thread, table: DeviceTable) -> None:
    """Fill `by_row` from `by_column`."""
    n_columns = len(table.by_column) // table.n_rows
    for row in range(grid_number(thread), table.n_rows, grid_size(thread)):
        for column in range(table.n_tiles << table.tile_bits):
            bin_ = table.by_column[column * table.n_rows + row] if column < n_columns else 0
            table.by_row[cell_of(table, row, column)] = bin_


@inline
def _is_held_out(loss_rows: LossRows, row: int) -> bool:
    return len(loss_rows.held_out) > 0 and loss_rows.held_out[row] != 0


@inline
def _weight_of(loss_rows: LossRows, row: int) -> float:
    return loss_rows.weights[row] if len(loss_rows.weights) > 0 else 1.0


@inline
def _noise(loss_rows: LossRows, key: int, row: int) -> int:
    """By way of a vector of one lane, since only those wrap around at 32 bits."""
    return convert(row_noise(key, vector(np.uint32(loss_rows.first_row + row)))[0], np.int64)


@inline
def _derivatives_of(loss_rows: LossRows, output: int, row: int) -> tuple[float, float]:
    """Weighted. Held-out rows have none."""
    target, score = loss_rows.targets[row], loss_rows.scores[output * len(loss_rows.targets) + row]
    weight = 0.0 if _is_held_out(loss_rows, row) else _weight_of(loss_rows, row)
    if len(loss_rows.log_totals) > 0:
        target = 1.0 if target == output else 0.0
        score = smaller(score - loss_rows.log_totals[row], 0.0)
    gradient, hessian = derivatives(loss_rows.loss, loss_rows.parameter, target, score)
    return (gradient * weight, hessian * weight) if weight > 0 else (0.0, 0.0)


@inline
def _write_digits(table: DeviceTable, row: int, n_digits: int, gradient: int, hessian: int) -> None:
    """The last digit keeps the sign."""
    mask = (1 << DIGIT_BITS) - 1
    for digit in range(n_digits - 1):
        table.digits[digit * table.n_rows + row] = (gradient & mask) << 16 | hessian & mask
        gradient, hessian = gradient >> DIGIT_BITS, hessian >> DIGIT_BITS
    table.digits[(n_digits - 1) * table.n_rows + row] = gradient << 16 | hessian


@inline
def _with_exponent(measures: tuple[int, int, int], number: float) -> tuple[int, int, int]:
    """The largest binary exponent, and the sum and count of those of non-zero numbers."""
    top, total, count = measures
    exponent = reinterpret(number, np.int64) >> 52 & 2047
    return larger(top, exponent), total + exponent, count + smaller(exponent, 1)


@inline
def _add_to_spread(
    thread: Thread, measures: tuple[int, int, int], spread: Ints, top_field: int, logs_field: int
) -> None:
    top = warp_max(thread, gather_warps(thread, warp_max(thread, measures[0])))
    total = warp_sum(thread, gather_warps(thread, warp_sum(thread, measures[1])))
    count = warp_sum(thread, gather_warps(thread, warp_sum(thread, measures[2])))
    if thread.number == 0:
        raise_atomically(spread, top_field, top)
        add_atomically(spread, logs_field, total)
        add_atomically(spread, logs_field + 1, count)


@inline
def round_gradients(thread: Thread, work: Workspace, output: int, key: int) -> None:
    """Fill `digits` at the output's last scale, and measure the `spread`."""
    loss_rows, scale = work.loss_rows, work.scales[output]
    gradient_scale = power_of_two(scale.bits - scale.gradient_exponent)
    hessian_scale = power_of_two(scale.bits - scale.hessian_exponent)
    n_digits = larger(digit_count(scale.bits), 1)
    gradients = hessians = (0, 0, 0)
    for row in range(grid_number(thread), work.table.n_rows, grid_size(thread)):
        gradient, hessian = _derivatives_of(loss_rows, output, row)
        gradients, hessians = _with_exponent(gradients, gradient), _with_exponent(hessians, hessian)
        noise = _noise(loss_rows, key, row)
        _write_digits(
            work.table, row, n_digits, rounded(gradient, gradient_scale, noise),
            rounded(hessian, hessian_scale, noise >> 16),
        )  # fmt: skip
    _add_to_spread(thread, gradients, work.spread, state.TOP_GRADIENT, state.GRADIENT_LOGS)
    _add_to_spread(thread, hessians, work.spread, state.TOP_HESSIAN, state.HESSIAN_LOGS)
    sync_block(thread)  # Before the scratch is used again.


@inline
def subsample(thread: Thread, work: Workspace, key: int) -> None:
    """List the rows that the tree learns from, and count them in the `spread`."""
    loss_rows, table, size = work.loss_rows, work.table, ROWS_A_THREAD * thread.block_size
    key, limit = draw(key, 0), int(loss_rows.subsample * 2**24)
    rows, n_sampled = on_stack(ROWS_A_THREAD, np.int32), work.spread[state.SAMPLED :]
    for chunk in range(thread.block * size, table.n_rows, thread.n_blocks * size):
        chosen = 0
        for turn in range(ROWS_A_THREAD):
            rows[turn] = row = chunk + first_in_chunk(thread) + turn * thread.warp_size
            is_in = row < table.n_rows and not _is_held_out(loss_rows, row)
            chosen |= (is_in and _noise(loss_rows, key, row) >> 8 < limit) << turn
        append_chunk(thread, rows, chosen, 0, n_sampled, table.order, table.order)


@inline
def add_steps(thread: Thread, work: Workspace, output: int, first_block: int) -> None:
    """Add the finished tree to the scores. Blocks before `first_block` take no part."""
    scores, n_idle = (
        work.loss_rows.scores[output * work.table.n_rows :],
        first_block * thread.block_size,
    )
    for row in range(grid_number(thread) - n_idle, work.table.n_rows, grid_size(thread) - n_idle):
        before = 0.0 if work.numbers_leaves else scores[row]
        scores[row] = before + work.steps[leaf_of(work, row)]


@inline
def _total_exponents(loss_rows: LossRows, row: int) -> None:
    scores, n_rows, top, total = loss_rows.scores, len(loss_rows.targets), -np.inf, 0.0
    for place in range(row, len(scores), n_rows):
        top = larger(top, scores[place])
    for place in range(row, len(scores), n_rows):
        total += exp(scores[place] - top)
    loss_rows.log_totals[row] = top + log(total)


@inline
def total_exponents(thread: Thread, loss_rows: LossRows) -> None:
    """Fill `log_totals`, for softmax."""
    for row in range(grid_number(thread), len(loss_rows.targets), grid_size(thread)):
        _total_exponents(loss_rows, row)


@inline
def _block_sum(thread: Thread, value: float) -> float:
    bits = gather_warps(thread, reinterpret(warp_float_sum(thread, value), np.int64))
    return warp_float_sum(thread, reinterpret(bits, np.float64))


@inline
def sum_losses(thread: Thread, loss_rows: LossRows, losses: Floats) -> None:
    """Each block's weighted loss, of training rows and of held-out ones."""
    n_rows, training, held_out = len(loss_rows.targets), 0.0, 0.0
    for row in range(grid_number(thread), n_rows, grid_size(thread)):
        target, score = loss_rows.targets[row], loss_rows.scores[row]
        if len(loss_rows.log_totals) > 0:
            score = loss_rows.scores[int(target) * n_rows + row] - loss_rows.log_totals[row]
        loss = loss_value(loss_rows.loss, loss_rows.parameter, target, score)
        if _is_held_out(loss_rows, row):
            held_out += _weight_of(loss_rows, row) * loss
        else:
            training += _weight_of(loss_rows, row) * loss
    training, held_out = _block_sum(thread, training), _block_sum(thread, held_out)
    if thread.number == 0:
        losses[2 * thread.block], losses[2 * thread.block + 1] = training, held_out


@inline
def take_rows(
    thread: Thread, source: Array, rows: Ints, row_step: int, value_step: int, target: Array
) -> None:
    """Fill `target`, of shape (values, rows), with the values of these rows."""
    for place in range(grid_number(thread), len(target), grid_size(thread)):
        target[place] = source[rows[place % len(rows)] * row_step + place // len(rows) * value_step]
