"""Grows a tree best first, from histograms alone.

A driver asks `next_to_expand` for a node, calls `add_children`, searches their histograms and calls
`settle_split` on each. It may also expand other nodes ahead of their turn, to save round trips:
that never changes the tree.
"""

import numpy as np

from quickwood.grow.boost.columns import sample_tree_columns
from quickwood.grow.boost.gains import best_value, loss_drop
from quickwood.grow.boost.gradients import power_of_two
from quickwood.grow.boost.limits import is_wide
from quickwood.grow.boost.state import NONE, Search, Tree
from quickwood.grow.boost.sums import sums_at
from quickwood.model.trees import CATEGORICAL, MET_MISSING, MISSING_LEFT
from quickwood.runtime.arrays import Array, Ints, Record
from quickwood.runtime.heap import pop_node, push_node
from quickwood.runtime.jit import inline, subroutine
from quickwood.runtime.random import draw
from quickwood.runtime.vectors import larger, smaller

_ROUNDING_GAIN = 4.0  # Rounding alone seldom makes a larger gain, in squared quanta a row.


@inline
def left_bins_of(tree: Tree, number: int) -> Array:
    width = len(tree.left_bins) // len(tree.nodes)
    return tree.left_bins[number * width :][:width]


@subroutine
def _value_and_drop(tree: Tree, node: Record, gradient: int, hessian: int) -> tuple[float, float]:
    """Of some rows of the node, within its bounds."""
    progress = tree.progress[0]
    curvature = larger(hessian + progress.l2, 1.0)
    value = best_value(float(gradient), curvature, progress.l1, node.lower, node.upper)
    return value, loss_drop(float(gradient), curvature, progress.l1, value)


@inline
def _add_node(tree: Tree, parent: int, key: int, count: int) -> Record:
    node = tree.nodes[tree.progress[0].n_nodes]
    tree.progress[0].n_nodes += 1
    node.parent, node.key, node.count, node.weight = parent, key, count, count
    node.column = node.left = node.histogram = NONE
    node.is_chosen = False
    return node


@subroutine
def plant_root(tree: Tree, key: int, count: int, scale: Record) -> None:
    progress, rules = tree.progress[0], tree.rules
    progress.n_nodes, progress.n_leaves, progress.n_open = 0, 1, 0
    progress.is_precise = scale.is_precise
    progress.gradient_quantum = power_of_two(scale.gradient_exponent - scale.bits)
    progress.hessian_quantum = power_of_two(scale.hessian_exponent - scale.bits)
    progress.l1 = smaller(rules.l1 / progress.gradient_quantum, 1e30)
    progress.l2 = smaller(rules.l2 / progress.hessian_quantum, 1e300)
    progress.min_hessian = larger(rules.min_leaf_hessian / progress.hessian_quantum, 1.0)
    root = _add_node(tree, NONE, key, count)
    root.depth, root.buffer, root.lower, root.upper = 0, 0, -np.inf, np.inf
    root.gradient, root.hessian = 0, 2**62  # Until its histogram is built.
    sample_tree_columns(tree, draw(key, -1))


@inline
def may_split(tree: Tree, node: Record) -> bool:
    rules = tree.rules
    is_large = (
        node.count >= 2 * rules.min_leaf_rows and node.hessian >= 2 * tree.progress[0].min_hessian
    )
    return is_large and node.depth < rules.max_depth


@inline
def children_by_size(node: Record) -> tuple[int, int]:
    """The child with fewer rows, whose histogram is the quicker to build, and the other."""
    is_left_larger = 2 * node.left_count > node.count
    return node.left + is_left_larger, node.left + 1 - is_left_larger


@inline
def _open(tree: Tree, number: int) -> None:
    if tree.nodes[number].column != NONE:
        push_node(tree.open_nodes, tree.progress[0].n_open, tree.nodes, number)
        tree.progress[0].n_open += 1


@subroutine
def settle_split(tree: Tree, search: Search, side: int, number: int) -> None:
    """Give the node the best of the groups' candidates, if it gains anything."""
    node, winner = tree.nodes[number], side
    for index in range(side + 2, len(search.candidates), 2):
        one, other = search.candidates[index], search.candidates[winner]
        winner = index if (one.score, one.tie_break) > (other.score, other.tie_break) else winner
    best = search.candidates[winner]
    if best.column == NONE:
        return
    value, drop = _value_and_drop(tree, node, node.gradient, node.hessian)
    _, left_drop = _value_and_drop(tree, node, best.left_gradient, best.left_hessian)
    _, right_drop = _value_and_drop(
        tree, node, node.gradient - best.left_gradient, node.hessian - best.left_hessian
    )
    node.gain = left_drop + right_drop - drop
    if (
        node.gain * (node.hessian + tree.progress[0].l2)
        <= _ROUNDING_GAIN * (1 + value * value) * node.count
    ):
        return
    node.column, node.bin, node.flags = best.column, best.bin, best.flags
    node.left_gradient, node.left_hessian = best.left_gradient, best.left_hessian
    node.left_count = best.left_count
    left_bins = left_bins_of(tree, number)
    for bin_ in range(tree.columns[best.column].missing_bin if best.flags & CATEGORICAL else 0):
        left_bins[bin_] = search.candidate_bins[winner * len(left_bins) + bin_]


@subroutine
def settle_root(tree: Tree, search: Search, histogram: Ints) -> None:
    root = tree.nodes[0]
    root.gradient, root.hessian, _ = sums_at(
        histogram, is_wide(tree, root), tree.columns[0].missing_bin
    )
    root.value, _ = _value_and_drop(tree, root, root.gradient, root.hessian)
    if may_split(tree, root):
        settle_split(tree, search, 0, 0)
        _open(tree, 0)


@subroutine
def next_to_expand(tree: Tree) -> int:
    """Choose the best splits while their children are known. NONE means that the tree is done."""
    progress = tree.progress[0]
    while progress.n_open > 0 and progress.n_leaves < tree.rules.max_leaves:
        if tree.nodes[tree.open_nodes[0]].left == NONE:
            return tree.open_nodes[0]
        node = tree.nodes[pop_node(tree.open_nodes, progress.n_open, tree.nodes)]
        node.is_chosen = True
        progress.n_open -= 1
        progress.n_leaves += 1
        _open(tree, node.left)
        _open(tree, node.left + 1)
    return NONE


@subroutine
def add_children(tree: Tree, number: int) -> None:
    node = tree.nodes[number]
    node.left = tree.progress[0].n_nodes
    for side in range(2):
        count = node.count - node.left_count if side else node.left_count
        child = _add_node(tree, number, draw(node.key, side), count)
        child.gradient = node.gradient - node.left_gradient if side else node.left_gradient
        child.hessian = node.hessian - node.left_hessian if side else node.left_hessian
        child.depth = node.depth + 1
        child.buffer = 1 - node.buffer
        child.lower = node.lower
        child.upper = node.upper
        child.value, _ = _value_and_drop(tree, node, child.gradient, child.hessian)
    direction = tree.rules.direction[node.column] if len(tree.rules.direction) > 0 else 0
    if direction != 0:
        low, high = tree.nodes[node.left + (direction < 0)], tree.nodes[node.left + (direction > 0)]
        low.upper = high.lower = (low.value + high.value) / 2
        # The order was checked in float32.
        low.value, high.value = smaller(low.value, low.upper), larger(high.value, high.lower)


@inline
def is_leaf(tree: Tree, number: int) -> bool:
    """Of the finished tree, rather than a split or a node that was expanded in vain."""
    node = tree.nodes[number]
    return not node.is_chosen and (number == 0 or tree.nodes[node.parent].is_chosen)


@inline
def leaf_step(tree: Tree, node: Record) -> float:
    """What the leaf adds to the score."""
    progress, limit = tree.progress[0], tree.rules.max_step
    value = node.value * (progress.gradient_quantum / progress.hessian_quantum)
    return smaller(larger(value, -limit), limit) * tree.rules.learning_rate


@subroutine
def send_missing_to_heavier(tree: Tree) -> None:
    """For the splits that met none, once the leaves have their weights."""
    for number in range(tree.progress[0].n_nodes - 1, -1, -1):
        node = tree.nodes[number]
        if node.is_chosen:
            left, right = tree.nodes[node.left].weight, tree.nodes[node.left + 1].weight
            node.weight = left + right
            node.flags |= MISSING_LEFT * (node.flags & MET_MISSING == 0 and left > right)
