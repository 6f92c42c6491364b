"""The loop that grows one tree, depth first or best first."""

import numpy as np

from quickwood.grow.cart.absolute import summarise_medians
from quickwood.grow.cart.levels import order_levels_at_root
from quickwood.grow.cart.multiway import split_multiway
from quickwood.grow.cart.partition import push_pending, split_in_two
from quickwood.grow.cart.search import find_split
from quickwood.grow.cart.summary import summarise
from quickwood.grow.cart.workspace import ABSOLUTE_ERROR, EXACT, LEAF, SAFE_HIGH, SAFE_LOW, Work
from quickwood.runtime.arrays import Floats, Record
from quickwood.runtime.heap import pop_node, push_node
from quickwood.runtime.jit import inline, kernel, subroutine
from quickwood.runtime.random import draw
from quickwood.runtime.vectors import larger, reinterpret, smaller

VISITS_A_CALL = 30_000_000  # Of a row in a column: a fraction of a second.


PAUSED, DONE, NO_ROWS = range(3)


@inline
def weight_scale(largest: float) -> float:
    """The power of two that weights are divided by, which is 1 unless they are extreme."""
    if SAFE_LOW < largest < SAFE_HIGH:
        return 1.0
    exponent = reinterpret(larger(largest, 1e-300), np.int64) >> 52
    return reinterpret(exponent << 52, np.float64)


@inline
def start_tree(work: Work, seed: int, n_rows: int, weight: float) -> None:
    """Make a root of so many rows, and set the rules that depend on their weight."""
    settings, state, root = work.settings, work.state[0], work.nodes[0]
    state.min_leaf_weight = larger(settings.min_weight_share * weight, 5e-324)
    state.min_gain = settings.min_impurity_decrease * weight
    state.seed, state.random = seed, draw(seed, -1)
    state.n_nodes, state.n_pending, state.n_waiting, state.n_sets = 1, 0, 0, 0
    state.n_splits = state.n_leaves = state.n_pure_leaves = 0
    root.start, root.stop, root.depth, root.n_constant, root.buffer = 0, n_rows, 0, 0, 0
    root.left, root.answers_for_parent = LEAF, False
    work.bounds[0], work.bounds[1] = -np.inf, np.inf
    push_pending(work, 0)


@inline
def may_split(work: Work, node: Record) -> bool:
    """Whether the rules let a node that has been read be searched."""
    is_small = node.stop - node.start < work.settings.min_rows_to_split
    is_light = node.weight < 2 * work.state[0].min_leaf_weight
    return not (node.is_pure | is_small | is_light | (node.depth >= work.settings.max_depth))


@inline
def has_room_for_a_set(work: Work) -> bool:
    needed: int = work.set_start[work.state[0].n_sets] + len(work.level_sums)
    return needed <= len(work.set_codes)


@subroutine
def _plant(work: Work, weights: Floats, seed: int) -> bool:
    """Make a root of the rows that have weight, and say whether there are any."""
    settings, state, items = work.settings, work.state[0], work.items
    n_rows, total, largest = 0, 0.0, 0.0
    for row in range(len(weights)):
        weight = weights[row]
        work.row_ids[n_rows], items[2 * n_rows] = row, weight
        items[2 * n_rows + 1] = settings.targets[row * settings.n_targets]
        if len(work.position) > 0:
            work.position[row] = n_rows if weight > 0 else -1
        n_rows, total, largest = n_rows + (weight > 0), total + weight, larger(largest, weight)
    state.weight_scale = weight_scale(largest)
    if state.weight_scale != 1:
        total = 0.0
        for i in range(n_rows):
            items[2 * i] /= state.weight_scale
            total += items[2 * i]
    start_tree(work, seed, n_rows, total)
    return n_rows > 0


@inline
def _settle_rows(work: Work) -> None:
    """Bring every leaf's rows to the first buffer, so that each node's range there is its own."""
    row_ids, n_rows = work.row_ids, work.table.n_rows
    for number in range(work.state[0].n_nodes):
        node = work.nodes[number]
        if (node.left == LEAF) & (node.buffer == 1):
            for position in range(node.start, node.stop):
                row_ids[position] = row_ids[n_rows + position]


@inline
def _bound_by_sibling(work: Work, number: int) -> None:
    """Give the children their bounds: a constrained split keeps them either side of their mean."""
    node, bounds = work.nodes[number], work.bounds
    for side in range(2):
        bounds[2 * (node.left + side)] = bounds[2 * number]
        bounds[2 * (node.left + side) + 1] = bounds[2 * number + 1]
    direction = work.settings.direction[node.column]
    if direction != 0:
        middle = (work.node_values[node.left] + work.node_values[node.left + 1]) / 2
        middle = smaller(larger(middle, bounds[2 * number]), bounds[2 * number + 1])
        bounds[2 * node.left + (direction > 0)] = middle
        bounds[2 * (node.left + 1) + (direction < 0)] = middle


@subroutine
def _read_node(work: Work, number: int) -> None:
    summarise(work, number)
    if work.settings.criterion == ABSOLUTE_ERROR:
        summarise_medians(work.medians, work, number)


@inline
def _has_split(work: Work, number: int) -> bool:
    node, settings, state = work.nodes[number], work.settings, work.state[0]
    _read_node(work, number)
    if not may_split(work, node):
        return False
    if len(settings.direction) > 0:
        state.lower = work.bounds[2 * number] - state.pivot
        state.upper = work.bounds[2 * number + 1] - state.pivot
    if number == 0 and settings.splitter != EXACT and not settings.is_multiway:
        order_levels_at_root(work)
    find_split(work, number)
    return node.column >= 0 and (
        state.min_gain == 0 or node.gain + state.tolerance >= state.min_gain
    )


@kernel
def grow_for_a_while(work: Work, weights: Floats, seed: int, is_new: bool) -> int:
    """Grow a new tree, or go on with the last. It pauses so that Python can see Ctrl-C, or enlarge
    `set_codes`."""
    settings, state, visits = work.settings, work.state[0], 0
    if is_new and not _plant(work, weights, seed):
        return NO_ROWS
    while visits < VISITS_A_CALL and has_room_for_a_set(work):
        if state.n_pending > 0:
            state.n_pending -= 1
            number = work.pending[state.n_pending]
            visits += (
                work.nodes[number].stop - work.nodes[number].start + 8
            ) * settings.max_features
            if not _has_split(work, number):
                continue
            if settings.max_leaves > 0:
                push_node(work.waiting, state.n_waiting, work.nodes, number)
                state.n_waiting += 1
                continue
        elif state.n_waiting > 0 and state.n_nodes < 2 * settings.max_leaves - 1:
            number = pop_node(work.waiting, state.n_waiting, work.nodes)
            state.n_waiting -= 1
        else:
            _settle_rows(work)
            return DONE
        node = work.nodes[number]
        if settings.is_multiway and work.table.columns[node.column].n_levels > 0:
            split_multiway(work, number)
        else:
            split_in_two(work, number)
        if len(settings.direction) > 0:
            _read_node(work, node.left)
            _read_node(work, node.left + 1)
            _bound_by_sibling(work, number)
    return PAUSED
