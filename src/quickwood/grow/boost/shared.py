"""Boosts many classes with one tree a round, whose leaves move every class.

Each round splits the classes into two random halves, and grows the tree that a booster of those
two would. Its leaves then take a Newton step for each class. So all classes learn from every tree,
and a round costs little more than one tree of a single class.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from quickwood.data.bins import BinTable
from quickwood.grow.boost.booster import ThreadBooster
from quickwood.grow.boost.gains import best_value
from quickwood.grow.boost.record import LEAF, Notes
from quickwood.grow.boost.state import LossRows, Rules
from quickwood.objectives.log_loss import Logistic
from quickwood.objectives.objective import Objective
from quickwood.objectives.registry import formula_number
from quickwood.runtime.arrays import Array, Float32s, Floats, Int32s
from quickwood.runtime.elementary import exp, log
from quickwood.runtime.jit import inline, kernel
from quickwood.runtime.random import draw_below
from quickwood.runtime.threads import run_tasks
from quickwood.runtime.vectors import Vector, convert, larger, load, shuffle, smaller, splat, store

_LANES = 8
_LEAST_SHARE = 1e-25  # So that no class is lost for good to underflow.
_LARGEST_STEP = 20.0  # With the least share, it keeps float32 in range.
BLOCK_ROWS = 1 << 16  # Fixed, so that sums do not depend on the threads.


class Classes(NamedTuple):
    """Classes are padded to `width`, a whole number of vectors."""

    n_classes: int
    width: int
    labels: Int32s
    weights: Floats  # 0 where held out.
    shares: Float32s  # (rows, width) float32: each row's probabilities.
    is_class: Float32s
    in_half: Float32s
    losses: Floats
    # The problem of the two halves. Once its tree is grown, a score is the number of a leaf.
    half_targets: Floats
    half_scores: Floats


@inline
def _total(lanes: Vector) -> float:
    lanes += shuffle(lanes, lanes, 4, 5, 6, 7, 0, 1, 2, 3)
    lanes += shuffle(lanes, lanes, 2, 3, 0, 1, 6, 7, 4, 5)
    return lanes[0] + lanes[1]


@kernel
def _sum_leaves(classes: Classes, start: int, stop: int, sums: Floats) -> None:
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


@kernel
def _take_steps(classes: Classes, key: int, steps: Floats, factors: Float32s) -> None:
    for cell in range(len(steps)):
        factors[cell] = exp(steps[cell])
    draw_halves(classes, key)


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
    """They are ready once `move_rows` has moved them by factors of 1."""
    n_classes, n_rows = loss_rows.scores.shape
    width = n_classes + -n_classes % _LANES
    shares = np.zeros((n_rows, width), np.float32)
    shares[:, :n_classes] = np.exp(loss_rows.scores - loss_rows.scores.max(axis=0)).T
    is_class = (np.arange(width) < n_classes).astype(np.float32)
    weights = loss_rows.row_weights() * (loss_rows.held_out == 0 if len(loss_rows.held_out) else 1)
    return Classes(
        n_classes, width, loss_rows.targets.astype(np.int32), weights, shares, is_class,
        is_class * (np.arange(width, dtype=np.float32) % 2), np.zeros(n_rows), np.zeros(n_rows),
        np.zeros((1, n_rows)),
    )  # fmt: skip


class SharedBooster(ThreadBooster):
    """For log loss over three or more classes. `loss_rows.scores` is only read, at the start."""

    def __init__(
        self,
        table: BinTable,
        objective: Objective,
        loss_rows: LossRows,
        rules: Rules,
        n_threads: int,
    ) -> None:
        self._classes = classes = classes_of(loss_rows)
        self._rules, halves = rules, halves_of(loss_rows, classes)
        super().__init__(table, Logistic(), halves, numbering_rules(rules), n_threads)
        self._move(np.ones(classes.width, np.float32))

    def _by_block(self, task: Callable[[int, int], Any]) -> list[Any]:
        n_rows = len(self._classes.labels)
        return run_tasks(
            lambda i, _: task(i * BLOCK_ROWS, min(n_rows, (i + 1) * BLOCK_ROWS)),
            -(-n_rows // BLOCK_ROWS),
            self._task_threads(),
        )

    def _move(self, factors: Array) -> None:
        self._by_block(lambda start, stop: move_rows(self._classes, start, stop, factors))

    def skip_rounds(self, keys: list[int]) -> None:
        """Draw the halves as these earlier rounds did. Otherwise a model that is continued a
        round at a time would only ever part the odd classes from the even."""
        for key in keys:
            next_factors(self._classes, np.zeros(0), key)
        self._classes.half_scores.fill(0)
        self._move(np.ones(self._classes.width, np.float32))

    def _number_leaves(self, nodes: Array) -> Floats:
        self._classes.half_scores.fill(0)
        return np.cumsum(~nodes["is_chosen"]) - 1.0

    def add_round(self, keys: list[int]) -> list[Notes]:
        classes, (key,) = self._classes, keys
        notes = self._add_tree(0, 0, key, self._number_leaves)
        numbers = notes.leaves.view(LEAF)["value"].astype(np.intp)
        sums, *others = self._by_block(functools.partial(leaf_sums, classes, len(numbers)))
        steps = leaf_steps(self._rules, sum(others, sums))
        self._move(next_factors(classes, steps, key))
        return [notes._replace(vectors=steps[numbers, : classes.n_classes])]

    def mean_loss(self, held_out: bool) -> float:
        (rows, weight), losses = self._rows_and_weight(held_out), self._classes.losses
        if self._loss_rows.weight_quantum:
            losses = losses * self._loss_rows.weights
        return float(losses.take(rows).sum()) / weight

    def scores(self, held_out: bool) -> Floats:
        """Up to a constant in each row."""
        rows = self._rows_and_weight(held_out)[0]
        return np.log(self._classes.shares[rows, : self._classes.n_classes], dtype=np.float64)

    def keep_held_out_scores(self) -> Callable[[], Floats]:
        shares = self._classes.shares.take(self._rows_and_weight(True)[0], axis=0)
        n_classes = self._classes.n_classes
        return lambda: np.log(shares[:, :n_classes], dtype=np.float64)
