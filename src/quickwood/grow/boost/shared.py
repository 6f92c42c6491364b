"""Boosts many classes with one tree a round, whose leaves move every class.

Each round splits the classes into two random halves, and grows the tree that a booster of those
two would. Its leaves then take a Newton step for each class. So all classes learn from every tree,
and a round costs little more than one tree of a single class.
"""

from typing import NamedTuple

import numpy as np

from quickwood.grow.boost.gains import best_value
from quickwood.grow.boost.state import LossRows, Rules
from quickwood.objectives.log_loss import Logistic
from quickwood.objectives.registry import formula_number
from quickwood.runtime.arrays import Float32s, Floats, Int32s
from quickwood.runtime.elementary import exp, log
from quickwood.runtime.jit import inline, kernel, subroutine
from quickwood.runtime.random import draw_below
from quickwood.runtime.vectors import Vector, convert, larger, load, shuffle, smaller, splat, store

_LANES = 8
_LEAST_SHARE = 1e-25  # So that no class is lost for good to underflow.
_LARGEST_STEP = 20.0  # With the least share, it keeps float32 in range.
BLOCK_ROWS = 1 << 16  # The most that are summed apart.
_FEWEST_BLOCK_ROWS, _BLOCKS = 2048, 32


class Classes(NamedTuple):
    """Classes are padded to `width`, a whole number of vectors."""

    n_classes: int
    width: int
    block_rows: int  # Summed apart. It depends on the table alone, and so do the sums.
    labels: Int32s
    weights: Floats  # 0 where held out.
    shares: Float32s  # (rows, width) float32: each row's probabilities.
    is_class: Float32s
    in_half: Float32s
    losses: Floats
    # The problem of the two halves. Once its tree is grown, a score is the number of a leaf.
    half_targets: Floats
    half_scores: Floats


class LeafSteps(NamedTuple):
    """Scratch from which the leaves get their steps. All is empty if the classes share no tree."""

    rules: Rules
    sums: Floats  # (blocks of rows, leaves, 2, width).
    steps: Floats  # (leaves, width).
    factors: Float32s  # Their exponentials.


@inline
def _total(lanes: Vector) -> float:
    lanes += shuffle(lanes, lanes, 4, 5, 6, 7, 0, 1, 2, 3)
    lanes += shuffle(lanes, lanes, 2, 3, 0, 1, 6, 7, 4, 5)
    return lanes[0] + lanes[1]


@subroutine
def _add_to_leaves(classes: Classes, start: int, stop: int, sums: Floats) -> None:
    """Add to each leaf's gradients, which its hessians follow."""
    width = classes.width
    for row in range(start, stop):
        own, weight = sums[2 * width * int(classes.half_scores[row]) :], classes.weights[row]
        for lane in range(0, width, _LANES):
            share = convert(load(classes.shares, row * width + lane, _LANES), np.float64)
            gradient = share * weight
            store(own, lane, load(own, lane, _LANES) + gradient)
            store(own, width + lane, load(own, width + lane, _LANES) + gradient * (1 - share))
    for row in range(start, stop):
        cell = 2 * width * int(classes.half_scores[row]) + classes.labels[row]
        sums[cell] -= classes.weights[row]


@kernel
def _sum_leaves(classes: Classes, start: int, stop: int, sums: Floats) -> None:
    _add_to_leaves(classes, start, stop, sums)


@inline
def count_blocks(classes: Classes) -> int:
    return (len(classes.labels) + classes.block_rows - 1) // classes.block_rows


@inline
def sum_share(classes: Classes, leaves: LeafSteps, n_leaves: int, task: int, n_tasks: int) -> None:
    """Fill the sums of a task's share of the blocks."""
    n_blocks, size = count_blocks(classes), 2 * n_leaves * classes.width
    for block in range(task * n_blocks // n_tasks, (task + 1) * n_blocks // n_tasks):
        sums, start = leaves.sums[block * size :], block * classes.block_rows
        for cell in range(size):
            sums[cell] = 0.0
        stop = smaller(start + classes.block_rows, len(classes.labels))
        _add_to_leaves(classes, start, stop, sums)


@inline
def fill_steps(rules: Rules, width: int, sums: Floats, steps: Floats) -> None:
    limit = rules.max_step
    for leaf in range(len(steps) // width):
        for label in range(width):
            gradient = sums[2 * leaf * width + label]
            hessian = larger(sums[(2 * leaf + 1) * width + label] + rules.l2, 1e-30)
            step = best_value(gradient, hessian, rules.l1, -limit, limit) * rules.learning_rate
            steps[leaf * width + label] = smaller(larger(step, -_LARGEST_STEP), _LARGEST_STEP)


@kernel
def _fill_steps(rules: Rules, width: int, sums: Floats, steps: Floats) -> None:
    fill_steps(rules, width, sums, steps)


@inline
def draw_halves(classes: Classes, key: int) -> None:
    in_half = classes.in_half
    for label in range(classes.n_classes):
        pick = label + draw_below(key, 2 + label, classes.n_classes - label)
        in_half[label], in_half[pick] = in_half[pick], in_half[label]


@inline
def _prepare_move(classes: Classes, key: int, steps: Floats, factors: Float32s) -> None:
    for cell in range(len(steps)):
        factors[cell] = exp(steps[cell])
    draw_halves(classes, key)


@kernel
def _take_steps(classes: Classes, key: int, steps: Floats, factors: Float32s) -> None:
    _prepare_move(classes, key, steps, factors)


@subroutine
def settle_steps(classes: Classes, leaves: LeafSteps, n_leaves: int, key: int) -> None:
    """From the blocks' sums, fill the steps and factors, and draw the next round's halves."""
    size, totals = 2 * n_leaves * classes.width, leaves.sums
    for block in range(1, count_blocks(classes)):
        sums = totals[block * size :]
        for cell in range(0, size, _LANES):
            store(totals, cell, load(totals, cell, _LANES) + load(sums, cell, _LANES))
    steps = leaves.steps[: n_leaves * classes.width]
    fill_steps(leaves.rules, classes.width, totals, steps)
    _prepare_move(classes, key, steps, leaves.factors)


@inline
def move_some_rows(classes: Classes, start: int, stop: int, factors: Float32s) -> None:
    """Scale each row's shares by its leaf's factors, and pose the next problem of two halves."""
    width, scores, losses = classes.width, classes.half_scores, classes.losses
    for row in range(start, stop):
        shares, own = classes.shares[row * width :], factors[width * int(scores[row]) :]
        inside = outside = splat(np.float32(0), _LANES)
        for lane in range(0, width, _LANES):
            share = larger(load(shares, lane, _LANES) * load(own, lane, _LANES), _LEAST_SHARE)
            share *= load(classes.is_class, lane, _LANES)
            store(shares, lane, share)
            part = share * load(classes.in_half, lane, _LANES)
            inside, outside = inside + part, outside + (share - part)
        one, other = _total(inside), _total(outside)
        scale = np.float32(1) / (one + other)
        for lane in range(0, width, _LANES):
            store(shares, lane, load(shares, lane, _LANES) * scale)
        label = classes.labels[row]
        classes.half_targets[row] = classes.in_half[label]
        scores[row], losses[row] = np.float64(one) / other, shares[label]
    for row in range(start, stop):
        scores[row], losses[row] = log(scores[row]), -log(losses[row])


@kernel
def move_rows(classes: Classes, start: int, stop: int, factors: Float32s) -> None:
    """`move_some_rows`, for Python to call."""
    move_some_rows(classes, start, stop, factors)


def leaf_sums(classes: Classes, n_leaves: int, start: int, stop: int) -> Floats:
    """The gradients and hessians of these rows, as (leaves, 2, width)."""
    sums = np.zeros((n_leaves, 2, classes.width))
    _sum_leaves(classes, start, stop, sums)
    return sums


def leaf_steps(rules: Rules, sums: Floats) -> Floats:
    """From the `leaf_sums` of all the rows, as (leaves, width)."""
    steps = np.empty_like(sums[:, 0])
    _fill_steps(rules, steps.shape[1], sums, steps)
    return steps


def next_factors(classes: Classes, steps: Floats, key: int) -> Float32s:
    """The exponentials of the steps, for `move_rows`. It also draws the next round's halves."""
    factors = np.empty(steps.shape, np.float32)
    _take_steps(classes, key, steps, factors)
    return factors


def halves_of(loss_rows: LossRows, classes: Classes) -> LossRows:
    """The problem of the two halves, which `move_rows` keeps up to date."""
    return loss_rows._replace(
        loss=formula_number(Logistic()),
        targets=classes.half_targets,
        scores=classes.half_scores,
        log_totals=np.zeros(0),
    )


def numbering_rules(rules: Rules) -> Rules:
    """Under these a leaf adds just its value to a score, so the value can be its number."""
    return rules._replace(learning_rate=1.0, max_step=np.inf)


def classes_of(loss_rows: LossRows) -> Classes:
    """They are ready after `pose_halves`."""
    n_classes, n_rows = loss_rows.scores.shape
    width = n_classes + -n_classes % _LANES
    shares = np.zeros((n_rows, width), np.float32)
    shares[:, :n_classes] = np.exp(loss_rows.scores - loss_rows.scores.max(axis=0)).T
    is_class = (np.arange(width) < n_classes).astype(np.float32)
    weights = loss_rows.row_weights() * (loss_rows.held_out == 0 if len(loss_rows.held_out) else 1)
    block_rows = min(max(-(-n_rows // _BLOCKS), _FEWEST_BLOCK_ROWS), BLOCK_ROWS)
    return Classes(
        n_classes, width, block_rows, loss_rows.targets.astype(np.int32), weights, shares, is_class,
        is_class * (np.arange(width, dtype=np.float32) % 2), np.zeros(n_rows), np.zeros(n_rows),
        np.zeros((1, n_rows)),
    )  # fmt: skip


def pose_halves(classes: Classes) -> None:
    """Pose the problem of two halves, with every row in one leaf that changes nothing."""
    classes.half_scores.fill(0)
    move_rows(classes, 0, len(classes.labels), np.ones(classes.width, np.float32))


def first_classes(loss_rows: LossRows) -> Classes:
    classes = classes_of(loss_rows)
    pose_halves(classes)
    return classes


def make_leaf_steps(classes: Classes, rules: Rules, n_leaves: int) -> LeafSteps:
    size = n_leaves * classes.width
    sums = np.empty(2 * size * count_blocks(classes))
    return LeafSteps(rules, sums, np.empty(size), np.empty(size, np.float32))


_NO_FLOATS, _NO_SINGLES = np.zeros(0), np.zeros(0, np.float32)
NO_CLASSES = Classes(
    0, 0, 1, np.zeros(0, np.int32), _NO_FLOATS, _NO_SINGLES, _NO_SINGLES, _NO_SINGLES, _NO_FLOATS,
    _NO_FLOATS, _NO_FLOATS,
)  # fmt: skip
