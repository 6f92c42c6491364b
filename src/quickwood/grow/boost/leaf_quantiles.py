"""Refits a grown tree's leaves to quantiles of their rows' residuals.

The gradient of a quantile loss says only which way to go, and not how far. So the residuals are
gathered by leaf, a shard of rows to a thread, and each leaf's quantiles are then selected, a share
of the leaves to a thread. Weights are summed as integers, so the order of the rows does not matter.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from quickwood.grow.boost.partition import rows_in
from quickwood.grow.boost.state import LossRows, Rows, Tree
from quickwood.grow.boost.sums import nearest_integer
from quickwood.grow.boost.tree import is_leaf
from quickwood.runtime.arrays import Floats, Int64s, Ints
from quickwood.runtime.jit import inline, subroutine
from quickwood.runtime.random import draw_below
from quickwood.runtime.vectors import larger, smaller, where


class LeafQuantiles(NamedTuple):
    """The levels to find, the answers, and scratch. All are empty for a loss with Newton steps."""

    levels: Floats
    found: Floats  # (nodes, levels). Only the leaves' rows are written.
    residuals: Floats  # One leaf's after another, in the order of the nodes.
    weights: Int64s  # Of those, in `weight_quantum`. Empty if all weights are 1.


def make_leaf_quantiles(
    levels: Sequence[float], loss_rows: LossRows, n_nodes: int
) -> LeafQuantiles:
    n_rows = len(loss_rows.targets) if len(levels) else 0
    return LeafQuantiles(
        np.array(levels, np.float64),
        np.zeros((n_nodes, len(levels))),
        np.empty(n_rows),
        np.empty(n_rows if loss_rows.weight_quantum else 0, np.int64),
    )


@inline
def _weight_below(values: Floats, weights: Ints, pivot: float) -> tuple[int, int]:
    """The weight of the values below the pivot, and of those up to and including it."""
    below = up_to = 0
    for i in range(len(values)):
        weight = weights[i] if len(weights) > 0 else 1
        below += where(values[i] < pivot, weight, 0)
        up_to += where(values[i] <= pivot, weight, 0)
    return below, up_to


@inline
def _move_forward(values: Floats, weights: Ints, pivot: float, takes_equal: bool) -> int:
    """Swap the values below the pivot to the front, without a branch, and return their count."""
    count = 0
    for i in range(len(values)):
        value = values[i]
        values[i], values[count] = values[count], value
        if len(weights) > 0:
            weights[i], weights[count] = weights[count], weights[i]
        count += (value < pivot) | ((value == pivot) & takes_equal)
    return count


@subroutine
def _select(values: Floats, weights: Ints, needed: int) -> float:
    """The lowest value at which the running weight reaches `needed`. Reorders both arrays."""
    while True:
        size = len(values)
        a, b = values[draw_below(size, 0, size)], values[draw_below(size, 1, size)]
        pivot = larger(smaller(a, b), smaller(larger(a, b), values[size // 2]))
        below, up_to = _weight_below(values, weights, pivot)
        if below < needed <= up_to or pivot != pivot:
            return pivot
        count = _move_forward(values, weights, pivot, needed > up_to)
        n_weights = smaller(count, len(weights))
        if needed > up_to:
            values, weights, needed = values[count:], weights[n_weights:], needed - up_to
        else:
            values, weights = values[:count], weights[:n_weights]


@inline
def weight_needed(total: int, level: float) -> int:
    """The least whole weight from 1 whose share of the total, as a float, reaches the level."""
    low, high = 1, total
    while low < high:
        middle = low + (high - low) // 2
        low, high = (low, middle) if middle / total >= level else (middle + 1, high)
    return low


@subroutine
def find_quantiles(values: Floats, weights: Ints, levels: Floats, found: Floats) -> None:
    """Fill `found` with the `weighted_quantile` at each level. Reorders the values and weights.

    There must be some values. `weights` may be empty.
    """
    total, is_even = 0, True
    for i in range(len(weights)):
        total, is_even = total + weights[i], is_even & (weights[i] == weights[0])
    for i in range(len(levels)):
        if is_even:
            found[i] = _select(values, weights[:0], larger(math.ceil(levels[i] * len(values)), 1))
        else:
            found[i] = _select(values, weights, weight_needed(total, levels[i]))


@subroutine
def gather_residuals(
    quantiles: LeafQuantiles, tree: Tree, loss_rows: LossRows, rows: Rows, shard: int
) -> None:
    """Write the residuals of the shard's sampled rows to their leaves' parts of the scratch."""
    targets, scores, leaf_start = loss_rows.targets, loss_rows.scores, 0
    for number in range(tree.progress[0].n_nodes):
        if not is_leaf(tree, number):
            continue
        node, start = tree.nodes[number], leaf_start
        for earlier in range(shard):
            start += len(rows_in(rows, earlier, number, node.buffer))
        row_ids, residuals = rows_in(rows, shard, number, node.buffer), quantiles.residuals[start:]
        for i in range(len(row_ids)):
            residuals[i] = targets[row_ids[i]] - scores[row_ids[i]]
        if len(quantiles.weights) > 0:
            weights, scale = quantiles.weights[start:], 1 / loss_rows.weight_quantum
            for i in range(len(row_ids)):
                weights[i] = nearest_integer(loss_rows.weights[row_ids[i]] * scale)
        leaf_start += node.count


@subroutine
def select_quantiles(quantiles: LeafQuantiles, tree: Tree, task: int, n_tasks: int) -> None:
    """Fill `found` for the leaves whose middle lies in this task's share of the residuals."""
    n_levels, start, total = len(quantiles.levels), 0, tree.nodes[0].count
    for number in range(tree.progress[0].n_nodes):
        count = tree.nodes[number].count
        if not is_leaf(tree, number) or count == 0:
            continue
        if (start + count // 2) * n_tasks // total == task:
            weights = quantiles.weights
            if len(weights) > 0:
                weights = weights[start : start + count]
            values, found = (
                quantiles.residuals[start:][:count],
                quantiles.found[number * n_levels :],
            )
            find_quantiles(values, weights, quantiles.levels, found)
        start += count


@inline
def _restore_order(tree: Tree) -> None:
    """Clip the values, so that a constrained split's two sides lie either side of their means."""
    nodes, n_nodes = tree.nodes, tree.progress[0].n_nodes
    for number in range(n_nodes - 1, -1, -1):
        node = nodes[number]
        if node.is_chosen:
            left, right = nodes[node.left], nodes[node.left + 1]
            node.value = (left.value * left.count + right.value * right.count) / node.count
    for number in range(n_nodes):
        node = nodes[number]
        if not node.is_chosen:
            continue
        left, right = nodes[node.left], nodes[node.left + 1]
        left.lower = right.lower = node.lower
        left.upper = right.upper = node.upper
        middle = (
            smaller(larger(left.value, node.lower), node.upper)
            + smaller(larger(right.value, node.lower), node.upper)
        ) / 2
        direction = tree.rules.direction[node.column]
        if direction > 0:
            left.upper = right.lower = middle
        elif direction < 0:
            left.lower = right.upper = middle
    for number in range(n_nodes):
        node = nodes[number]
        node.value = smaller(larger(node.value, node.lower), node.upper)


@subroutine
def take_quantiles(quantiles: LeafQuantiles, tree: Tree, level: int) -> None:
    """Make each leaf's value its quantile at `levels[level]`, within the monotonic constraints."""
    progress = tree.progress[0]
    in_quanta = progress.hessian_quantum / progress.gradient_quantum
    for number in range(progress.n_nodes):
        node = tree.nodes[number]
        value = quantiles.found[number * len(quantiles.levels) + level]
        node.value = value * in_quanta if node.count > 0 else 0.0
    if len(tree.rules.direction) > 0:
        _restore_order(tree)
