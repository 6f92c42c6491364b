"""Takes a forest of many classes apart into one small tree for each tree and class.

A class's tree keeps only the paths to the leaves that hold the class. Every subtree beside those
paths becomes one leaf of value 0. The paths repeat from class to class, so together they are far
larger than the forest, and are made a batch at a time.
"""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from quickwood.model.ensemble import Ensemble
from quickwood.model.entries import Entries
from quickwood.model.nodes import split_weights
from quickwood.model.trees import ENTRY_FIELDS, Trees, make_trees, runs, slice_trees
from quickwood.runtime.arrays import Floats, Int32s, Int64s, Ints
from quickwood.runtime.jit import kernel

_BATCH_SPLITS = 1 << 17


class _Source(NamedTuple):
    """One tree, whose nodes are its splits and then its leaves, and its entries by class."""

    children: Int64s  # (splits, 2).
    parent: Int64s  # Of each node; -1 for the root.
    class_start: Int64s  # Where the entries of each class that is present start.
    entry_node: Int64s
    entry_value: Floats
    # Scratch, by node.
    holds_class: Int64s  # The last class found below the node.
    value: Floats
    stack: Int64s


class _Batch(NamedTuple):
    """Trees laid out like `Trees`, with the node of the source that each split and leaf is."""

    split_start: Int64s
    split_node: Int64s
    children: Int32s
    leaf_node: Int64s
    leaf_value: Floats


@kernel
def _trace_classes(source: _Source, first_class: int, batch: _Batch) -> int:
    """Write a tree for each class from `first_class` on while there is room, and count them."""
    n_splits, stack = len(source.children) // 2, source.stack
    split = leaf = n_trees = 0
    for number in range(first_class, len(source.class_start) - 1):
        if split + n_splits > len(batch.split_node):
            break
        for entry in range(source.class_start[number], source.class_start[number + 1]):
            node = source.entry_node[entry]
            source.value[node] = source.entry_value[entry]
            while node >= 0 and source.holds_class[node] != number:
                source.holds_class[node] = number
                node = source.parent[node]
        first_split, first_leaf = split, leaf
        stack[0], stack[1], size = 0, -1, 2
        while size > 0:
            size -= 2
            node, link = stack[size], stack[size + 1]
            is_held = source.holds_class[node] == number
            if is_held and node < n_splits:
                child, batch.split_node[split] = split - first_split, node
                stack[size], stack[size + 1] = source.children[2 * node + 1], 2 * split + 1
                stack[size + 2], stack[size + 3] = source.children[2 * node], 2 * split
                size, split = size + 4, split + 1
            else:
                child, batch.leaf_node[leaf] = ~(leaf - first_leaf), node
                batch.leaf_value[leaf] = source.value[node] if is_held else 0.0
                leaf += 1
            if link >= 0:
                batch.children[link] = child
        n_trees += 1
        batch.split_start[n_trees] = split
    return n_trees


def _source(tree: Trees, entries: Entries, rows: Ints) -> tuple[_Source, Ints]:
    """The source for a tree whose leaves have these rows of `entries`, and its classes."""
    n_splits, n_nodes = len(tree.column), 2 * len(tree.column) + 1
    children = np.where(tree.children < 0, n_splits + ~tree.children, tree.children)
    parent = np.full(n_nodes, -1, np.int64)
    parent[children] = np.arange(n_splits)[:, None]
    counts = entries.start[rows + 1] - entries.start[rows]
    own = runs(entries.start[rows], counts)
    order = np.argsort(entries.output[own], kind="stable")
    classes, starts = np.unique(entries.output[own[order]], return_index=True)
    source = _Source(
        children.astype(np.int64),
        parent,
        class_start=np.append(starts, len(own)),
        entry_node=np.repeat(np.arange(n_splits, n_nodes), counts)[order],
        entry_value=entries.value[own[order]],
        holds_class=np.full(n_nodes, -1, np.int64),
        value=np.zeros(n_nodes),
        stack=np.empty(2 * n_splits + 4, np.int64),
    )
    return source, classes


def _as_trees(tree: Trees, batch: _Batch, n_trees: int, weight: float) -> Trees:
    """The first trees of a batch. Tree `t` has output `t`."""
    n_splits = batch.split_start[n_trees]
    splits, leaves = batch.split_node[:n_splits], batch.leaf_node[: n_splits + n_trees]
    traced = tree._replace(
        split_start=batch.split_start[: n_trees + 1],
        weight=np.full(n_trees, weight),
        output=np.arange(n_trees),
        round=np.zeros(n_trees, np.int32),
        seed=np.zeros(n_trees, np.int64),
        **{name: getattr(tree, name)[splits] for name in ("column", "threshold", "flags")},
        **{name: getattr(tree, name)[:0] for name in ("gain", *ENTRY_FIELDS)},
        children=batch.children[:n_splits],
        leaf_value=np.arange(len(leaves)),
        leaf_weight=np.append(split_weights(tree), tree.leaf_weight)[leaves],
        leaf_rows=np.zeros(len(leaves), np.int32),
        values=batch.leaf_value[: len(leaves), None],
    )
    return make_trees(**traced._asdict())


def class_trees(ensemble: Ensemble, number: int) -> Iterator[tuple[Ints, Ensemble]]:
    """Batches of some classes, and a sum of trees that gives what one tree adds to those classes.

    A batch is only valid until the next is asked for.
    """
    alone = dataclasses.replace(ensemble, trees=slice_trees(ensemble.trees, number, number + 1))
    tree, weight = alone.trees, alone.trees.weight[0] / ensemble.trees.weight.sum()
    source, classes = _source(tree, alone.added_entries, tree.leaf_value)
    room = len(tree.column) + _BATCH_SPLITS
    batch = _Batch(
        np.zeros(len(classes) + 1, np.int64),
        np.empty(room, np.int64),
        np.empty((room, 2), np.int32),
        np.empty(room + len(classes), np.int64),
        np.empty(room + len(classes)),
    )
    n_done = 0
    while n_trees := _trace_classes(source, n_done, batch):
        trees = _as_trees(tree, batch, n_trees, weight)
        summed = Ensemble(trees, ensemble.n_columns, np.zeros(n_trees), derived=ensemble.derived)
        yield classes[n_done : n_done + n_trees], summed
        n_done += n_trees


def dense_parts(ensemble: Ensemble) -> Iterator[tuple[Ints | slice, Ensemble]]:
    """Ensembles that are not sparse and add up to this one, each with the outputs that it gives."""
    if not ensemble.trees.is_sparse:
        yield slice(None), ensemble
        return
    for number in range(ensemble.n_trees):
        yield from class_trees(ensemble, number)


def mean_shares(ensemble: Ensemble) -> Floats:
    """Each class's share in the predictions for the training rows, as the leaves record them."""
    trees, entries = ensemble.trees, ensemble.added_entries
    tree_of = np.repeat(np.arange(ensemble.n_trees), np.diff(trees.split_start) + 1)
    totals = np.bincount(tree_of, trees.leaf_weight)
    scales = trees.weight / trees.weight.sum() / np.where(totals > 0, totals, 1)
    reach = np.bincount(
        trees.leaf_value, trees.leaf_weight * scales[tree_of], len(entries.start) - 1
    )
    shares = np.bincount(entries.output, entries.value * reach[entries.row], ensemble.n_outputs)
    return ensemble.base_score + shares
