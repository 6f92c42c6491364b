"""Chooses the batches of nodes in which a cluster or a GPU grows a tree.

Nodes that are likely to be chosen are expanded ahead of their turn, so a tree takes about as many
batches as it has levels. That never changes the tree.
"""

from typing import NamedTuple

import numpy as np

from quickwood.grow.boost import allocation, state
from quickwood.grow.boost.gradients import fit_scale
from quickwood.grow.boost.state import NONE, LossRows, Rules, Search, Tree
from quickwood.grow.boost.tree import (
    add_children,
    children_by_size,
    is_leaf,
    may_split,
    next_to_expand,
    plant_root,
    send_missing_to_heavier,
)
from quickwood.runtime.arrays import Array, Int64s, Ints, Record
from quickwood.runtime.heap import pop_node, push_node
from quickwood.runtime.jit import inline, subroutine

_POOL_BYTES = 256 << 20  # Beyond this, some histograms are rebuilt rather than kept.
_BATCH_BYTES = 32 << 20


class Planner(NamedTuple):
    tree: Tree
    search: Search
    pool: Int64s
    histogram_size: int
    free: Int64s  # How many places in the pool are free, then which.
    heap: Int64s
    split: Int64s
    built: Int64s
    derived: Int64s  # For each built node, a sibling that has the parent's histogram, or NONE.


def node_capacity(rules: Rules, total_rows: int) -> int:
    """Nodes to make room for: twice a full tree's, as some are expanded and never chosen."""
    return 4 * allocation.most_leaves(rules, total_rows)


def make_planner(columns: Array, rules: Rules, total_rows: int, search_bytes: int = 0) -> Planner:
    """Allocate a planner. A built node takes `search_bytes` beside its histogram."""
    n_nodes, size = node_capacity(rules, total_rows), allocation.histogram_size(columns)
    n_kept = min(n_nodes // 2, _POOL_BYTES // (8 * size))
    n_built = max(2, min(n_nodes, _BATCH_BYTES // (8 * size + search_bytes)))
    return Planner(
        tree=allocation.make_tree(rules, columns, n_nodes),
        search=allocation.make_search(columns, 1),
        pool=np.empty(n_kept * size, np.int64),
        histogram_size=size,
        free=np.empty(n_kept + 1, np.int64),
        heap=np.empty(n_nodes, np.int64),
        split=np.empty(n_nodes, np.int64),
        built=np.empty(n_built, np.int64),
        derived=np.empty(n_built, np.int64),
    )


def useful_lookahead(lookahead: float, rules: Rules, total_rows: int) -> float:
    """`lookahead`, or 1 where the leaf limit cannot bind, so that every split will be chosen."""
    unlimited = allocation.most_leaves(rules._replace(max_leaves=2**62), total_rows)
    return float(lookahead) if rules.max_leaves < unlimited else 1.0


@inline
def pooled(planner: Planner, place: int) -> Ints:
    return planner.pool[place * planner.histogram_size :][: planner.histogram_size]


@inline
def acquire_histogram(planner: Planner, number: int) -> int:
    """Give the node a place in the pool and return it, or NONE if the pool is full."""
    if planner.free[0] > 0:
        planner.tree.nodes[number].histogram = planner.free[planner.free[0]]
        planner.free[0] -= 1
    return planner.tree.nodes[number].histogram


@inline
def release_histogram(planner: Planner, number: int) -> None:
    node = planner.tree.nodes[number]
    if node.histogram != NONE:
        planner.free[0] += 1
        planner.free[planner.free[0]], node.histogram = node.histogram, NONE


@inline
def _expand(planner: Planner, number: int, n_built: int) -> int:
    tree, node = planner.tree, planner.tree.nodes[number]
    add_children(tree, number)
    small, large = children_by_size(node)
    if node.histogram != NONE and may_split(tree, tree.nodes[large]):
        tree.nodes[large].histogram, node.histogram = node.histogram, NONE
        planner.built[n_built], planner.derived[n_built] = small, large
        return n_built + 1
    release_histogram(planner, number)
    for child in range(node.left, node.left + 2):
        if may_split(tree, tree.nodes[child]):
            planner.built[n_built], planner.derived[n_built] = child, NONE
            n_built += 1
    return n_built


@subroutine
def plan_batch(planner: Planner, lookahead: float) -> tuple[int, int]:
    """List the next batch's `split` and `built` nodes, and count them.

    These are the nodes that would be chosen next if nothing better were found below them, over
    `lookahead` of the splits that the tree may still make. At 1 a tree takes the fewest batches,
    and near 0 nothing is expanded in vain.
    """
    tree, heap = planner.tree, planner.heap
    if next_to_expand(tree) == NONE:
        return 0, 0
    progress = tree.progress[0]
    n_open, room = progress.n_open, tree.rules.max_leaves - progress.n_leaves
    n_spare = (len(tree.nodes) - progress.n_nodes) // 2 - (len(tree.nodes) // 4 - progress.n_leaves)
    for i in range(n_open):
        heap[i] = tree.open_nodes[i]
    n_split = n_built = turn = 0
    while n_open > 0 and turn < lookahead * room and n_built + 2 <= len(planner.built):
        number = pop_node(heap, n_open, tree.nodes)
        left, n_open, turn = tree.nodes[number].left, n_open - 1, turn + 1
        if left != NONE:
            for child in range(left, left + 2):
                if tree.nodes[child].column != NONE:
                    push_node(heap, n_open, tree.nodes, child)
                    n_open += 1
        elif n_split <= n_spare:
            planner.split[n_split] = number
            n_split, n_built = n_split + 1, _expand(planner, number, n_built)
    return n_split, n_built if room > 1 else 0


@subroutine
def plant_tree(
    planner: Planner, loss_rows: LossRows, key: int, spreads: Ints, scale: Record
) -> bool:
    """Start a tree whose first batch is its root, and return True.

    If the gradients were rounded at the wrong scale, only correct `scale` and return False.
    """
    if not fit_scale(loss_rows, spreads, scale):
        return False
    count = 0
    for place in range(state.SAMPLED, len(spreads), state.SPREAD_SIZE):
        count += spreads[place]
    plant_root(planner.tree, key, count, scale)
    planner.built[0], planner.derived[0], planner.free[0] = 0, NONE, len(planner.free) - 1
    for place in range(1, len(planner.free)):
        planner.free[place] = len(planner.free) - 1 - place
    return True


@subroutine
def weigh_nodes(tree: Tree, weights: Ints, quantum: float) -> None:
    """Give a grown tree its weights, and a side for missing values where a split met none.

    `weights` are in quanta for each node without children, and 0 for the others. Without sample
    weights there are none, and a row weighs 1.
    """
    for number in range(len(weights) - 1, -1, -1):
        if is_leaf(tree, number):
            tree.nodes[number].weight = weights[number] * quantum
        if number > 0:
            weights[tree.nodes[number].parent] += weights[number]
    send_missing_to_heavier(tree)
