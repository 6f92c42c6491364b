"""Turns the grower's nodes into the arrays of a model."""

from typing import NamedTuple

import numpy as np

from quickwood.data.cells import Cells, any_value
from quickwood.data.edges import threshold_between
from quickwood.grow.cart.workspace import LEAF
from quickwood.model.trees import CATEGORICAL, Trees
from quickwood.runtime.arrays import Array, Floats, Ints
from quickwood.runtime.jit import kernel
from quickwood.runtime.random import draw_fraction


class Grown(NamedTuple):
    nodes: Array
    row_ids: Ints  # Both buffers.
    leaf_node: Ints
    value_node: Ints  # The node that gives each row of `Trees.values`.


@kernel
def settle_rows(nodes: Array, row_ids: Ints) -> None:
    """Bring every leaf's rows to the first buffer, so that each node's range there is its own."""
    n_rows = len(row_ids) >> 1
    for number in range(len(nodes)):
        node = nodes[number]
        if node.left == LEAF and node.buffer == 1:
            for position in range(node.start, node.stop):
                row_ids[position] = row_ids[n_rows + position]


@kernel
def pack_nodes(
    grown: Grown, cells: Cells, is_random: bool, pure_class: Floats, value_of_class: Ints,
    stack: Ints, trees: Trees,
) -> tuple[int, int]:  # fmt: skip
    """Fill all but the values; pure leaves of one class share theirs. Counts splits and values."""
    n_splits = n_leaves = n_values = 0
    stack[0], stack[1], size = 0, -1, 2
    while size > 0:
        size -= 2
        number, link = stack[size], stack[size + 1]
        node = grown.nodes[number]
        if link >= 0:
            trees.children[link] = ~n_leaves if node.left == LEAF else n_splits
        if node.left == LEAF:
            value = n_values
            if node.is_pure and len(value_of_class) > 0:
                label = int(pure_class[grown.row_ids[node.start]])
                value = value_of_class[label] = (
                    n_values if value_of_class[label] < 0 else value_of_class[label]
                )
            grown.value_node[value] = node.cut if node.answers_for_parent else number
            n_values += value == n_values
            grown.leaf_node[n_leaves], trees.leaf_value[n_leaves] = number, value
            trees.leaf_weight[n_leaves], trees.leaf_rows[n_leaves] = (
                node.weight,
                node.stop - node.start,
            )
            if len(trees.leaf_impurity) > 0:
                trees.leaf_impurity[n_leaves] = node.cost / node.weight if node.weight > 0 else 0.0
            n_leaves += 1
            continue
        threshold = float(node.cut) if node.flags & CATEGORICAL else np.inf
        if node.flags & CATEGORICAL == 0 and node.focus >= 0:
            low, high = (
                any_value(cells, node.cut, node.column),
                any_value(cells, node.focus, node.column),
            )
            share = draw_fraction(~trees.seed[0], n_splits) if is_random else 0.5
            threshold = threshold_between(low, high, share)
        trees.column[n_splits], trees.flags[n_splits] = node.column, node.flags
        trees.threshold[n_splits] = threshold
        if len(trees.gain) > 0:
            trees.gain[n_splits] = node.gain if node.gain > 0 else 0.0
        for side in (1, 0):
            stack[size], stack[size + 1] = node.left + side, 2 * n_splits + side
            size += 2
        n_splits += 1
    return n_splits, n_values


@kernel
def class_shares(
    grown: Grown, weights: Floats, targets: Floats, class_start: Ints, values: Floats
) -> None:
    n_targets, width = len(class_start) - 1, class_start[len(class_start) - 1]
    for value in range(len(values) // width):
        node, shares, total = grown.nodes[grown.value_node[value]], values[value * width :], 0.0
        for position in range(node.start, node.start + 1 if node.is_pure else node.stop):
            row = grown.row_ids[position]
            total += weights[row]
            for target in range(n_targets):
                shares[class_start[target] + int(targets[row * n_targets + target])] += weights[row]
        for label in range(width):
            shares[label] /= total


@kernel
def label_rows(grown: Grown, n_leaves: int, row_leaves: Ints) -> None:
    for leaf in range(n_leaves):
        node = grown.nodes[grown.leaf_node[leaf]]
        for position in range(node.start, node.stop):
            row_leaves[grown.row_ids[position]] = leaf
