"""Appends a grown tree to the arrays of a model."""

from typing import NamedTuple

import numpy as np

from quickwood.data.cells import any_value
from quickwood.data.edges import threshold_between
from quickwood.grow.cart.rules import TreeRules
from quickwood.grow.cart.workspace import LEAF, RANDOM, Work
from quickwood.model.trees import CATEGORICAL, FIELD_TYPES, LEAF_FIELDS, SPLIT_FIELDS, Trees
from quickwood.runtime.arrays import Array, Floats, Int32s, Int64s, Ints, Record
from quickwood.runtime.jit import inline, kernel, subroutine
from quickwood.runtime.random import draw_fraction
from quickwood.runtime.vectors import larger, smaller

# What a shelf counts.
_TREES, _LEAVES, _VALUES, _SETS, _CODES, _ENTRIES, N_COUNTS = range(7)


class Shelf(NamedTuple):
    """Trees with room to spare."""

    trees: Trees
    used: Int64s
    room: Int64s
    needed: Int64s  # By the tree that was last offered.
    leaf_node: Int32s  # Of that tree.
    shares: Floats  # Scratch for one leaf of sparse trees, all zero between uses; otherwise empty.


def make_shelf(work: Work, room: Ints, rules: TreeRules) -> Shelf:
    n_trees, n_leaves, n_values, n_sets, n_codes, n_entries = room.tolist()
    n_classes = int(work.settings.class_start[-1])
    width = n_classes or work.settings.n_targets
    sizes = dict.fromkeys(Trees._fields, n_trees) | dict.fromkeys(
        SPLIT_FIELDS + LEAF_FIELDS, n_leaves
    )
    sizes |= {"split_start": n_trees + 1, "children": 2 * n_leaves}
    sizes |= {"values": 0 if rules.is_sparse else n_values * width}
    sizes |= {"entry_count": n_values if rules.is_sparse else 0}
    sizes |= {"entry_output": n_entries, "entry_value": n_entries}
    sizes |= {
        "gain": n_leaves * work.settings.keeps_gain,
        "leaf_impurity": n_leaves * (n_classes == 0),
    }
    sizes |= {"set_start": n_sets + 1, "set_codes": n_codes}
    arrays: dict[str, Array] = {
        name: np.zeros(size, FIELD_TYPES[name]) for name, size in sizes.items()
    }
    arrays["children"], arrays["values"] = (
        arrays["children"].reshape(-1, 2),
        arrays["values"].reshape(-1, width),
    )
    used, needed = np.zeros((2, len(room)), np.int64)
    shares = np.zeros(width if rules.is_sparse else 0)
    return Shelf(Trees(**arrays), used, room, needed, np.empty(n_leaves, np.int32), shares)


def shelved_trees(shelf: Shelf) -> Trees:
    n_trees, n_leaves, n_values, n_sets, n_codes, n_entries = shelf.used.tolist()
    sizes = dict.fromkeys(Trees._fields, n_trees) | dict.fromkeys(LEAF_FIELDS, n_leaves)
    sizes |= dict.fromkeys(SPLIT_FIELDS, n_leaves - n_trees)
    sizes |= {
        "split_start": n_trees + 1,
        "values": n_values,
        "set_start": n_sets + 1,
        "set_codes": n_codes,
        "entry_count": n_values,
        "entry_output": n_entries,
        "entry_value": n_entries,
    }
    return Trees(**{name: getattr(shelf.trees, name)[:size] for name, size in sizes.items()})


@inline
def _shares_values(work: Work) -> bool:
    """Whether a tree's pure leaves of one class have one row of values between them."""
    settings = work.settings
    return len(settings.class_start) == 2 and len(settings.direction) == 0


@inline
def _most_entries(work: Work, width: int) -> int:
    """An upper bound on the non-zero class shares in the tree's leaves."""
    total = 0
    for number in range(work.state[0].n_nodes):
        node = work.nodes[number]
        if node.left == LEAF:
            source = work.nodes[node.cut if node.answers_for_parent else number]
            total += smaller((source.stop - source.start) * work.settings.n_targets, width)
    return total


@inline
def _fits(work: Work, shelf: Shelf) -> bool:
    """Whether the shelf has room for the tree. Pruned nodes count too, which is safe."""
    state, needed, n_shared, n_own = work.state[0], shelf.needed, 0, 0
    for number in range(state.n_nodes):
        node = work.nodes[number]
        is_leaf, is_shared = node.left == LEAF, node.is_pure & _shares_values(work)
        n_shared, n_own = n_shared + (is_leaf & is_shared), n_own + (is_leaf > is_shared)
    needed[_TREES], needed[_LEAVES] = 1, (state.n_nodes + 1) >> 1
    needed[_VALUES] = n_own + smaller(n_shared, len(work.class_slot))
    needed[_SETS], needed[_CODES] = state.n_sets, work.set_start[state.n_sets]
    needed[_ENTRIES] = _most_entries(work, len(shelf.shares)) if len(shelf.shares) > 0 else 0
    fits = True
    for kind in range(len(needed)):
        fits &= shelf.used[kind] + needed[kind] <= shelf.room[kind]
    return fits


@subroutine
def _write_values(work: Work, weights: Floats, number: int, values: Floats) -> None:
    node, settings = work.nodes[number], work.settings
    n_targets, n_classes = settings.n_targets, settings.class_start[len(settings.class_start) - 1]
    if len(settings.direction) > 0:
        value = smaller(
            larger(work.node_values[number], work.bounds[2 * number]), work.bounds[2 * number + 1]
        )
        values[0] = 1 - value if n_classes > 0 else value * settings.target_scale
        if n_classes > 1:
            values[1] = value
    elif n_classes == 0:
        for target in range(n_targets):
            values[target] = work.node_values[number * n_targets + target] * settings.target_scale
    else:
        total = 0.0
        for position in range(node.start, node.start + 1 if node.is_pure else node.stop):
            row = work.row_ids[position]
            total += weights[row]
            for target in range(n_targets):
                label = int(settings.targets[row * n_targets + target])
                values[settings.class_start[target] + label] += weights[row]
        for label in range(n_classes):
            values[label] /= total


@subroutine
def _shelve_entries(shelf: Shelf) -> None:
    """Move the non-zero `shelf.shares` to the next row of values."""
    trees, shares, entry = shelf.trees, shelf.shares, shelf.used[_ENTRIES]
    for output in range(len(shares)):
        if shares[output] != 0:
            trees.entry_output[entry], trees.entry_value[entry] = output, shares[output]
            shares[output], entry = 0.0, entry + 1
    trees.entry_count[shelf.used[_VALUES]] = entry - shelf.used[_ENTRIES]
    shelf.used[_ENTRIES] = entry


@inline
def _scaled(amount: float, scale: float) -> float:
    return smaller(amount * scale, 1.79e308) if amount > 0 else 0.0


@inline
def _write_leaf(work: Work, weights: Floats, number: int, shelf: Shelf, leaf: int) -> None:
    node, trees, value = work.nodes[number], shelf.trees, shelf.used[_VALUES]
    if node.is_pure and _shares_values(work):
        label = int(work.settings.targets[work.row_ids[node.start]])
        value = work.class_slot[label] = (
            value if work.class_slot[label] < 0 else work.class_slot[label]
        )
    if value == shelf.used[_VALUES]:
        values = trees.values[value * (len(trees.values) // shelf.room[_VALUES]) :]
        values = shelf.shares if len(shelf.shares) > 0 else values
        _write_values(work, weights, node.cut if node.answers_for_parent else number, values)
        if len(shelf.shares) > 0:
            _shelve_entries(shelf)
        shelf.used[_VALUES] += 1
    trees.leaf_value[leaf], trees.leaf_rows[leaf] = value, node.stop - node.start
    trees.leaf_weight[leaf] = node.weight * work.state[0].weight_scale
    if len(trees.leaf_impurity) > 0:
        trees.leaf_impurity[leaf] = _scaled(node.cost / node.weight, work.settings.impurity_scale)


@inline
def _write_split(work: Work, node: Record, shelf: Shelf, split: int, within_tree: int) -> None:
    trees, state, threshold = shelf.trees, work.state[0], np.inf
    if node.flags & CATEGORICAL:
        threshold = float(shelf.used[_SETS] + node.cut)
    elif node.focus >= 0:
        low = any_value(work.table.cells, node.cut, node.column)
        high = any_value(work.table.cells, node.focus, node.column)
        share = draw_fraction(~state.seed, within_tree) if work.settings.splitter == RANDOM else 0.5
        threshold = threshold_between(low, high, share)
    trees.column[split] = node.column
    trees.flags[split] = node.flags
    trees.threshold[split] = threshold
    if len(trees.gain) > 0:
        trees.gain[split] = _scaled(node.gain * state.weight_scale, work.settings.impurity_scale)


@kernel
def shelve_tree(work: Work, weights: Floats, shelf: Shelf) -> bool:
    """Append the grown tree to the shelf, and say whether there was room."""
    if not _fits(work, shelf):
        return False
    state, trees, used, stack = work.state[0], shelf.trees, shelf.used, work.pending
    first_split, n_splits, n_leaves = used[_LEAVES] - used[_TREES], 0, 0
    stack[0], stack[1], size = 0, -1, 2
    while size > 0:
        size -= 2
        number, link = stack[size], stack[size + 1]
        node = work.nodes[number]
        if link >= 0:
            trees.children[2 * first_split + link] = ~n_leaves if node.left == LEAF else n_splits
        if node.left == LEAF:
            _write_leaf(work, weights, number, shelf, used[_LEAVES] + n_leaves)
            shelf.leaf_node[n_leaves], n_leaves = number, n_leaves + 1
        else:
            _write_split(work, node, shelf, first_split + n_splits, n_splits)
            stack[size], stack[size + 1] = node.left + 1, 2 * n_splits + 1
            stack[size + 2], stack[size + 3] = node.left, 2 * n_splits
            size, n_splits = size + 4, n_splits + 1
    for label in range(len(work.class_slot)):
        work.class_slot[label] = -1
    for number in range(1, state.n_sets + 1):
        trees.set_start[used[_SETS] + number] = used[_CODES] + work.set_start[number]
    for i in range(shelf.needed[_CODES]):
        trees.set_codes[used[_CODES] + i] = work.set_codes[i]
    tree, shelf.needed[_LEAVES] = used[_TREES], n_leaves
    shelf.needed[_VALUES] = shelf.needed[_ENTRIES] = 0  # The leaves have counted these.
    trees.split_start[tree + 1] = first_split + n_splits
    trees.weight[tree] = 1.0
    trees.seed[tree] = state.seed
    for kind in range(len(used)):
        used[kind] += shelf.needed[kind]
    return True


@kernel
def label_rows(work: Work, shelf: Shelf, row_leaves: Int32s) -> None:
    """Write each row's leaf in the tree that was last shelved."""
    for leaf in range(shelf.needed[_LEAVES]):
        node = work.nodes[shelf.leaf_node[leaf]]
        for position in range(node.start, node.stop):
            row_leaves[work.row_ids[position]] = leaf
