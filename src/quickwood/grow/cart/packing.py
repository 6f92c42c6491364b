"""Appends a grown tree to the arrays of a model."""

from typing import NamedTuple

import numpy as np

from quickwood.data.cells import any_value, prefetch_value
from quickwood.data.edges import threshold_between
from quickwood.grow.cart.rules import TreeRules
from quickwood.grow.cart.workspace import LEAF, RANDOM, Work
from quickwood.model.trees import CATEGORICAL, FIELD_TYPES, LEAF_FIELDS, SPLIT_FIELDS, Trees
from quickwood.runtime.arrays import Array, Floats, Int32s, Int64s, Ints
from quickwood.runtime.jit import inline, kernel, subroutine
from quickwood.runtime.random import draw_fraction
from quickwood.runtime.vectors import larger, smaller, where

_AHEAD = 12  # Splits between the one whose cells are prefetched and the one that is written.
# What a shelf counts.
_TREES, _LEAVES, _VALUES, _SETS, _CODES, _ENTRIES, N_COUNTS = range(7)


class Shelf(NamedTuple):
    """Trees with room to spare."""

    trees: Trees
    used: Int64s
    room: Int64s
    needed: Int64s  # By the tree that was last offered.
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
    return Shelf(Trees(**arrays), used, room, needed, shares)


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
def list_leaf(work: Work, number: int) -> None:
    """Make the node the tree's next leaf from the left."""
    state, node = work.state[0], work.nodes[number]
    node.key, work.leaves[state.n_leaves] = ~state.n_leaves, number
    state.n_leaves += 1
    state.n_pure_leaves += node.is_pure


@inline
def list_split(work: Work, number: int) -> None:
    """Make the node the tree's next split in preorder."""
    state = work.state[0]
    work.nodes[number].key, work.splits[state.n_splits] = state.n_splits, number
    state.n_splits += 1


@kernel
def list_nodes(work: Work) -> None:
    """List the splits and leaves of a tree that was grown in any order, and perhaps pruned."""
    state, stack, size = work.state[0], work.pending, 1
    state.n_splits = state.n_leaves = state.n_pure_leaves = stack[0] = 0
    while size > 0:
        size -= 1
        number = stack[size]
        node = work.nodes[number]
        if node.left == LEAF:
            if node.is_pure and _shares_values(work):
                node.focus = int(work.settings.targets[work.row_ids[node.start]])
            list_leaf(work, number)
        else:
            list_split(work, number)
            stack[size], stack[size + 1], size = node.left + 1, node.left, size + 2


@inline
def _shares_values(work: Work) -> bool:
    """Whether a tree's pure leaves of one class have one row of values between them."""
    settings = work.settings
    return len(settings.class_start) == 2 and len(settings.direction) == 0


@inline
def _most_entries(work: Work, width: int) -> int:
    """An upper bound on the non-zero class shares in the tree's leaves."""
    total = 0
    for leaf in range(work.state[0].n_leaves):
        node = work.nodes[work.leaves[leaf]]
        source = work.nodes[node.cut if node.answers_for_parent else work.leaves[leaf]]
        total += smaller((source.stop - source.start) * work.settings.n_targets, width)
    return total


@inline
def _fits(work: Work, shelf: Shelf) -> bool:
    """Whether the shelf has room for the tree."""
    state, needed = work.state[0], shelf.needed
    n_shared = state.n_pure_leaves if _shares_values(work) else 0
    needed[_TREES], needed[_LEAVES] = 1, state.n_leaves
    needed[_VALUES] = state.n_leaves - n_shared + smaller(n_shared, len(work.class_slot))
    needed[_SETS], needed[_CODES] = state.n_sets, work.set_start[state.n_sets]
    needed[_ENTRIES] = _most_entries(work, len(shelf.shares)) if len(shelf.shares) > 0 else 0
    fits = True
    for kind in range(len(needed)):
        fits &= shelf.used[kind] + needed[kind] <= shelf.room[kind]
    return fits


@inline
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
    elif node.is_pure and _shares_values(work):
        values[node.focus] = 1.0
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


@subroutine
def _write_leaves(work: Work, weights: Floats, shelf: Shelf) -> None:
    trees, used, class_rows, nodes = shelf.trees, shelf.used, work.class_slot, work.nodes
    first, width = used[_LEAVES], len(trees.values) // shelf.room[_VALUES]
    leaves, scale = work.leaves[: work.state[0].n_leaves], work.state[0].weight_scale
    rows, leaf_weights, impurities = trees.leaf_rows, trees.leaf_weight, trees.leaf_impurity
    leaf_values, shares_values = trees.leaf_value, _shares_values(work)
    for i in range(len(leaves)):
        node, value = nodes[leaves[i]], used[_VALUES]
        if node.is_pure & shares_values:
            value = where(class_rows[node.focus] < 0, value, class_rows[node.focus])
            class_rows[node.focus] = value
        if value == used[_VALUES]:
            values = shelf.shares if len(shelf.shares) > 0 else trees.values[value * width :]
            _write_values(work, weights, node.cut if node.answers_for_parent else leaves[i], values)
            if len(shelf.shares) > 0:
                _shelve_entries(shelf)
            used[_VALUES] += 1
        leaf_values[first + i], rows[first + i] = value, node.stop - node.start
        leaf_weights[first + i] = node.weight * scale
        if len(impurities) > 0:
            impurities[first + i] = _scaled(node.cost / node.weight, work.settings.impurity_scale)
    for label in range(len(class_rows)):
        class_rows[label] = -1


@subroutine
def _write_splits(work: Work, shelf: Shelf, first: int) -> None:
    trees, state, nodes, cells = shelf.trees, work.state[0], work.nodes, work.table.cells
    splits, is_random = work.splits[: state.n_splits], work.settings.splitter == RANDOM
    for i in range(len(splits)):
        # A threshold needs two cells of the table, which are seldom in the cache.
        coming = nodes[splits[smaller(i + _AHEAD, len(splits) - 1)]]
        prefetch_value(cells, coming.cut, coming.column)
        prefetch_value(cells, coming.focus, coming.column)
        node, split, threshold = nodes[splits[i]], first + i, np.inf
        if node.flags & CATEGORICAL:
            threshold = float(shelf.used[_SETS] + node.cut)
        elif node.focus >= 0:
            low = any_value(cells, node.cut, node.column)
            high = any_value(cells, node.focus, node.column)
            share = draw_fraction(~state.seed, i) if is_random else 0.5
            threshold = threshold_between(low, high, share)
        trees.column[split], trees.flags[split] = node.column, node.flags
        trees.threshold[split] = threshold
        trees.children[2 * split] = nodes[node.left].key
        trees.children[2 * split + 1] = nodes[node.left + 1].key
        if len(trees.gain) > 0:
            gain = node.gain * state.weight_scale
            trees.gain[split] = _scaled(gain, work.settings.impurity_scale)


@kernel
def shelve_tree(work: Work, weights: Floats, shelf: Shelf) -> bool:
    """Append the listed tree to the shelf, and say whether there was room."""
    if not _fits(work, shelf):
        return False
    state, trees, used = work.state[0], shelf.trees, shelf.used
    tree, first_split = used[_TREES], used[_LEAVES] - used[_TREES]
    _write_leaves(work, weights, shelf)
    _write_splits(work, shelf, first_split)
    for number in range(1, state.n_sets + 1):
        trees.set_start[used[_SETS] + number] = used[_CODES] + work.set_start[number]
    codes, shelved_codes = work.set_codes, trees.set_codes[used[_CODES] :]
    for i in range(shelf.needed[_CODES]):
        shelved_codes[i] = codes[i]
    shelf.needed[_VALUES] = shelf.needed[_ENTRIES] = 0  # The leaves have counted these.
    trees.split_start[tree + 1] = first_split + state.n_splits
    trees.weight[tree] = 1.0
    trees.seed[tree] = state.seed
    for kind in range(len(used)):
        used[kind] += shelf.needed[kind]
    return True


@kernel
def label_rows(work: Work, row_leaves: Int32s) -> None:
    """Write each row's leaf in the listed tree."""
    for leaf in range(work.state[0].n_leaves):
        node = work.nodes[work.leaves[leaf]]
        for position in range(node.start, node.stop):
            row_leaves[work.row_ids[position]] = leaf
