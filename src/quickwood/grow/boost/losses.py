"""Sums the loss of the training rows and that of the held-out rows, in one pass."""

import numpy as np

from quickwood.grow.boost.gradients import WIDTH, load_rows
from quickwood.grow.boost.state import LossRows
from quickwood.objectives.registry import loss_value
from quickwood.runtime.arrays import Floats
from quickwood.runtime.elementary import exp, log
from quickwood.runtime.jit import inline, kernel, subroutine
from quickwood.runtime.span import on_stack
from quickwood.runtime.threads import run_tasks
from quickwood.runtime.vectors import Vector, larger, load, smaller, splat, store, vector, where

BLOCK = 1024  # Rows that are summed apart, so that threads do not change the total.


@inline
def count_blocks(n_rows: int) -> int:
    return (n_rows + BLOCK - 1) // BLOCK


@subroutine
def _total_exponents(loss_rows: LossRows, start: int, stop: int) -> None:
    """Fill `log_totals` with the log of each row's softmax denominator. Writes whole vectors."""
    n_rows, scores = len(loss_rows.targets), loss_rows.scores
    for row in range(start, stop, WIDTH):
        top, total = splat(-np.inf, WIDTH), splat(0.0, WIDTH)
        for first in range(0, len(scores), n_rows):
            top = larger(top, load_rows(scores[first:], row, stop))
        for first in range(0, len(scores), n_rows):
            total += exp(load_rows(scores[first:], row, stop) - top)
        store(loss_rows.log_totals, row, top + log(total))


@inline
def _formula_losses(loss_rows: LossRows, row: int, stop: int) -> Vector:
    targets = load_rows(loss_rows.targets, row, stop)
    if len(loss_rows.log_totals) > 0:
        own, n_rows = on_stack(WIDTH, np.float64), len(loss_rows.targets)
        for lane in range(WIDTH):
            at = smaller(row + lane, stop - 1)
            own[lane] = loss_rows.scores[int(loss_rows.targets[at]) * n_rows + at]
        scores = load(own, 0, WIDTH) - load_rows(loss_rows.log_totals, row, stop)
    else:
        scores = load_rows(loss_rows.scores, row, stop)
    return loss_value(loss_rows.loss, loss_rows.parameter, targets, scores)


@subroutine
def _sum_sides(loss_rows: LossRows, known: Floats, start: int, stop: int, sums: Floats) -> None:
    trained = held_out = splat(0.0, WIDTH)
    for row in range(start, stop, WIDTH):
        if len(known) > 0:
            losses = load_rows(known, row, stop)
        else:
            losses = _formula_losses(loss_rows, row, stop)
        losses = where(vector(0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0) < stop - row, losses, 0.0)
        if len(loss_rows.weights) > 0:
            losses *= load_rows(loss_rows.weights, row, stop)
        if len(loss_rows.held_out) > 0:
            is_held_out = load_rows(loss_rows.held_out, row, stop) > 0
            held_out += where(is_held_out, losses, 0.0)
            losses = where(is_held_out, 0.0, losses)
        trained += losses
    sums[0] = sums[1] = 0.0
    for lane in range(WIDTH):
        sums[0] += trained[lane]
        sums[1] += held_out[lane]


@inline
def review_share(loss_rows: LossRows, known: Floats, task: int, n_tasks: int, sums: Floats) -> None:
    """For a task's share of the blocks, bring `log_totals` up to date and fill `sums`.

    `sums` is (blocks, 2), or empty if no loss is wanted. `known` has each row's loss, or is empty
    for the formula to give it.
    """
    n_rows = len(loss_rows.targets)
    n_blocks = count_blocks(n_rows)
    for block in range(task * n_blocks // n_tasks, (task + 1) * n_blocks // n_tasks):
        start, stop = block * BLOCK, smaller((block + 1) * BLOCK, n_rows)
        if len(loss_rows.log_totals) > 0:
            _total_exponents(loss_rows, start, stop)
        if len(sums) > 0:
            _sum_sides(loss_rows, known, start, stop, sums[2 * block :])


@kernel
def _review_share(
    loss_rows: LossRows, known: Floats, task: int, n_tasks: int, sums: Floats
) -> None:
    review_share(loss_rows, known, task, n_tasks, sums)


NOTHING = np.zeros(0)


def update_totals(loss_rows: LossRows, n_threads: int = 1) -> None:
    """Bring `log_totals` up to date with the scores."""
    run_tasks(
        lambda task, _: _review_share(loss_rows, NOTHING, task, n_threads, NOTHING),
        n_threads,
        n_threads,
    )


def side_losses(loss_rows: LossRows, n_threads: int = 1, known: Floats = NOTHING) -> Floats:
    """The weighted loss of the training rows and of the held-out ones. Updates the totals too."""
    sums = np.empty((count_blocks(len(loss_rows.targets)), 2))
    run_tasks(
        lambda task, _: _review_share(loss_rows, known, task, n_threads, sums), n_threads, n_threads
    )
    return sums.cumsum(axis=0)[-1]  # Block after block, as the engine adds them.


def side_weights(loss_rows: LossRows) -> Floats:
    """The weight of the training rows, and that of the held-out rows."""
    weights, is_held_out = loss_rows.row_weights(), loss_rows.held_out.view(bool)
    if not len(is_held_out):
        return np.array([weights.sum(), 0.0])
    return np.array([weights.sum(where=~is_held_out), weights.sum(where=is_held_out)])
