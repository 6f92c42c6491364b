"""Writes down finished trees in terms of bins, and turns them into a model's trees."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

import numpy as np

from quickwood.data.binning import Binning
from quickwood.grow.boost.state import WITH_MISSING, Tree
from quickwood.grow.boost.tree import leaf_step, left_bins_of
from quickwood.model.trees import CATEGORICAL, MISSING_LEFT, Trees, make_trees
from quickwood.runtime.arrays import Array, Floats, Ints, UInt8s, record_type
from quickwood.runtime.jit import subroutine

SPLIT = record_type(
    gain=np.float64, column=np.int32, bin=np.int32, left=np.int32, right=np.int32, flags=np.int64
)
LEAF = record_type(value=np.float64, weight=np.float64, rows=np.int64)


class Notes(NamedTuple):
    """One tree. As scratch, the arrays are as long as any tree needs."""

    splits: Annotated[Array, SPLIT]
    leaves: Annotated[Array, LEAF]
    in_set: UInt8s  # For each category split, which bins go the opposite way to missing values.
    vectors: Floats = np.zeros(0)  # (leaves, outputs), where a leaf has a value for each output.

    def copy(self, n_splits: int, n_set_bins: int, n_trees: int = 1) -> "Notes":
        # As bytes, since NumPy is slow to copy and join arrays of records.
        return Notes(
            self.splits.view(np.uint8)[: n_splits * SPLIT.itemsize].copy(),
            self.leaves.view(np.uint8)[: (n_splits + n_trees) * LEAF.itemsize].copy(),
            self.in_set[:n_set_bins].copy(),
        )


@subroutine
def write_notes(tree: Tree, stack: Ints, notes: Notes) -> tuple[int, int]:
    """Write the tree's splits and leaves in preorder. Returns the arguments for `Notes.copy`."""
    progress = tree.progress[0]
    gain_unit = progress.gradient_quantum / progress.hessian_quantum * progress.gradient_quantum / 2
    n_splits = n_leaves = n_bins = 0
    stack[0], stack[1], size = 0, -1, 2
    while size > 0:
        size -= 2
        number, link = stack[size], stack[size + 1]
        node = tree.nodes[number]
        if link >= 0:
            parent, child = notes.splits[link >> 1], n_splits if node.is_chosen else ~n_leaves
            parent.left, parent.right = parent.left if link & 1 else child, child
        if not node.is_chosen:
            leaf, n_leaves = notes.leaves[n_leaves], n_leaves + 1
            leaf.value, leaf.weight, leaf.rows = leaf_step(tree, node), node.weight, node.count
            continue
        split = notes.splits[n_splits]
        split.column, split.bin, split.gain = node.column, node.bin, node.gain * gain_unit
        split.flags = node.flags & (MISSING_LEFT | CATEGORICAL)
        left_bins = left_bins_of(tree, number)
        for bin_ in range(tree.columns[node.column].missing_bin if node.flags & CATEGORICAL else 0):
            side = left_bins[bin_]
            notes.in_set[n_bins] = side != WITH_MISSING and side != node.flags & MISSING_LEFT
            n_bins += 1
        for side in (1, 0):
            stack[size], stack[size + 1] = node.left + side, 2 * n_splits + side
            size += 2
        n_splits += 1
    return n_splits, n_bins


def trees_from_notes(notes: Sequence[Notes], binning: Binning, n_outputs: int) -> Trees:
    """Turn bins into thresholds and codes. Each round has a tree for each output, in order."""
    parts = [
        np.concatenate([np.zeros(0, np.uint8), *(tree[i] for tree in notes)]) for i in range(3)
    ]
    splits, leaves = parts[0].view(SPLIT), parts[1].view(LEAF)
    in_set = np.flatnonzero(parts[2].view(bool))  # Far quicker than on bytes.
    first_mark = binning.start[splits["column"]]
    threshold = binning.marks[first_mark + splits["bin"]]
    is_set = splits["flags"] & CATEGORICAL != 0
    threshold[is_set] = np.arange(is_set.sum())
    bin_start = np.cumsum(np.append(0, np.diff(binning.start)[splits["column"][is_set]]))
    set_start = np.searchsorted(in_set, bin_start)
    marks = in_set + np.repeat(first_mark[is_set] - bin_start[:-1], np.diff(set_start))
    number, values = np.arange(len(notes)), leaves["value"][:, None]
    if notes and len(notes[0].vectors):
        values = np.concatenate([tree.vectors for tree in notes])
    return make_trees(
        split_start=np.cumsum([0, *(len(tree.splits) // SPLIT.itemsize for tree in notes)]),
        weight=np.ones(len(notes)),
        output=number % n_outputs,
        round=number // n_outputs,
        seed=np.zeros(len(notes)),
        column=splits["column"],
        threshold=threshold,
        children=np.column_stack([splits["left"], splits["right"]]),
        flags=splits["flags"],
        gain=splits["gain"],
        leaf_value=np.arange(len(leaves)),
        leaf_weight=leaves["weight"],
        leaf_rows=leaves["rows"],
        leaf_impurity=[],
        values=values,
        set_start=set_start,
        set_codes=binning.marks[marks],
    )


def model_trees(notes: Sequence[Notes], binning: Binning, n_outputs: int, unit: float) -> Trees:
    """`trees_from_notes` with the values multiplied by `unit`. Raises if boosting diverged."""
    trees = trees_from_notes(notes, binning, n_outputs)
    if not np.isfinite(trees.values).all():
        raise ValueError("Boosting diverged: lower learning_rate or raise l2_regularization")
    values = trees.values * unit
    if values.shape[1] > 1:  # Rounded, which halves the file of a model that is mostly values.
        fractions, exponents = np.frexp(values)  # Targets may be beyond the range of float32.
        values = np.ldexp(fractions.astype(np.float32).astype(np.float64), exponents)
    return trees._replace(values=values, gain=np.nan_to_num(trees.gain))
