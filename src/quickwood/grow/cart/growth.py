"""The loop that grows one tree, depth first or best first."""

import numpy as np

from quickwood.grow.cart.absolute import summarise_medians
from quickwood.grow.cart.levels import order_levels_at_root
from quickwood.grow.cart.multiway import split_multiway
from quickwood.grow.cart.partition import push_pending, split_in_two
from quickwood.grow.cart.search import find_split
from quickwood.grow.cart.summary import summarise
from quickwood.grow.cart.workspace import EXACT, LEAF, Work
from quickwood.runtime.arrays import Floats, Ints
from quickwood.runtime.heap import pop_node, push_node
from quickwood.runtime.jit import inline, kernel, subroutine
from quickwood.runtime.random import draw
from quickwood.runtime.vectors import larger, smaller

_VISITS_A_CALL = 30_000_000  # Of a row in a column: a fraction of a second.


@kernel
def plant(
    weights: Floats, targets: Floats, row_ids: Ints, items: Floats, position: Ints
) -> tuple[int, float, float]:
    """Buffer the rows that have weight. Returns their count, total weight and largest weight."""
    n_targets, n_rows, total, largest = len(targets) // len(weights), 0, 0.0, 0.0
    for row in range(len(weights)):
        weight = weights[row]
        row_ids[n_rows], items[2 * n_rows] = row, weight
        items[2 * n_rows + 1] = targets[row * n_targets]
        if len(position) > 0:
            position[row] = n_rows if weight > 0 else -1
        n_rows, total, largest = n_rows + (weight > 0), total + weight, larger(largest, weight)
    return n_rows, total, largest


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
    summarise_medians(work.medians, work, number)


@inline
def _has_split(work: Work, number: int) -> bool:
    node, settings, state = work.nodes[number], work.settings, work.state[0]
    _read_node(work, number)
    is_small = node.stop - node.start < settings.min_rows_to_split
    is_light = node.weight < 2 * state.min_leaf_weight
    if node.is_pure or is_small or is_light or node.depth >= settings.max_depth:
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
def grow_for_a_while(work: Work, n_root_rows: int) -> bool:
    """Returns whether the tree is finished. It stops early to let Python see Ctrl-C, or to have
    `set_codes` enlarged."""
    settings, state, visits = work.settings, work.state[0], 0
    if state.n_nodes == 0:
        root = work.nodes[0]
        root.start, root.stop, root.depth, root.n_constant, root.buffer = 0, n_root_rows, 0, 0, 0
        root.left, root.answers_for_parent, state.n_nodes = LEAF, False, 1
        work.bounds[0], work.bounds[1] = -np.inf, np.inf
        state.random = draw(state.seed, -1)
        push_pending(work, 0)
    while visits < _VISITS_A_CALL:
        if work.set_start[state.n_sets] + len(work.level_sums) > len(work.set_codes):
            break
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
            return True
        node = work.nodes[number]
        if settings.is_multiway and work.table.columns[node.column].n_levels > 0:
            split_multiway(work.multiway, work, number)
        else:
            split_in_two(work, number)
        if len(settings.direction) > 0:
            _read_node(work, node.left)
            _read_node(work, node.left + 1)
            _bound_by_sibling(work, number)
    return False
