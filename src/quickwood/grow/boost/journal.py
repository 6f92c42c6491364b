"""What the engine leaves for Python after several rounds: their trees, losses and scores."""

import itertools
from typing import NamedTuple

import numpy as np

from quickwood.grow.boost.record import LEAF, SPLIT, Notes, write_notes
from quickwood.grow.boost.shared import Classes
from quickwood.grow.boost.state import LossRows, Tree
from quickwood.runtime.arrays import Floats, Int32s, Int64s
from quickwood.runtime.jit import inline
from quickwood.runtime.span import view
from quickwood.runtime.vectors import load, store


class Journal(NamedTuple):
    n_trees: Int64s  # One number: how many are written.
    starts: Int64s  # (trees + 1, 2): the splits and the set bins that come before each tree.
    notes: Notes  # One tree after another.
    stack: Int64s  # Scratch for `write_notes`.
    block_losses: Floats  # (blocks, 2): scratch for `review_share`.
    losses: Floats  # (rounds, 2): of the training rows, and of the held-out rows.
    held_out: Int32s  # The rows whose scores are kept.
    # (rounds, outputs, those rows); or for shared trees, (rounds, rows, width) float32 shares.
    kept: Floats

    @property
    def most_rounds(self) -> int:
        return len(self.losses)

    def take_trees(self, n_classes: int) -> list[Notes]:
        """Copies of the trees, which empties it. `n_classes` is 0 unless they share the trees."""
        n_trees, self.n_trees[0] = int(self.n_trees[0]), 0
        starts = self.starts[: n_trees + 1].tolist()
        n_splits, n_bins = starts[-1]
        n_leaves = n_splits + n_trees
        splits, leaves, in_set, vectors = self.notes.copy(n_splits, n_bins, n_trees)
        if n_classes:
            vectors = self.notes.vectors[: n_leaves * n_classes].reshape(-1, n_classes).copy()
        split_size, leaf_size = SPLIT.itemsize, LEAF.itemsize
        return [
            Notes(
                splits[first * split_size : stop * split_size],
                leaves[(first + tree) * leaf_size : (stop + tree + 1) * leaf_size],
                in_set[first_bin:stop_bin],
                vectors[first + tree : stop + tree + 1],
            )
            for tree, ((first, first_bin), (stop, stop_bin)) in enumerate(
                itertools.pairwise(starts)
            )
        ]


@inline
def write_tree(journal: Journal, tree: Tree) -> None:
    number, notes = journal.n_trees[0], journal.notes
    starts = journal.starts[2 * number :]
    rest = Notes(
        notes.splits[starts[0] :],
        notes.leaves[starts[0] + number :],
        notes.in_set[starts[1] :],
        notes.vectors,
    )
    n_splits, n_bins = write_notes(tree, journal.stack, rest)
    starts[2], starts[3] = starts[0] + n_splits, starts[1] + n_bins
    journal.n_trees[0] += 1


@inline
def write_vectors(journal: Journal, steps: Floats, n_classes: int, width: int) -> None:
    """Give the last tree's leaves, whose values are their numbers, their rows of `steps`."""
    number, notes = journal.n_trees[0] - 1, journal.notes
    starts = journal.starts[2 * number :]
    for leaf in range(starts[0] + number, starts[2] + number + 1):
        own, vector = (
            steps[int(notes.leaves[leaf].value) * width :],
            notes.vectors[leaf * n_classes :],
        )
        for label in range(n_classes):
            vector[label] = own[label]


@inline
def total_losses(journal: Journal, number: int) -> None:
    """Add up the blocks' losses, as those of round `number`."""
    for side in range(2):
        total = 0.0
        for place in range(side, len(journal.block_losses), 2):
            total += journal.block_losses[place]
        journal.losses[2 * number + side] = total


@inline
def keep_rows(journal: Journal, number: int, loss_rows: LossRows, classes: Classes) -> None:
    """Copy the held-out rows' scores, as those of round `number`."""
    rows, size = journal.held_out, len(journal.kept) // (len(journal.losses) // 2)
    kept, n_rows = journal.kept[number * size :], len(loss_rows.targets)
    if classes.n_classes > 0:
        shares, width = view(classes.shares, np.float64), classes.width // 2  # Two to a word.
        for i in range(len(rows)):
            for word in range(0, width, 4):
                store(kept, i * width + word, load(shares, rows[i] * width + word, 4))
        return
    for output in range(len(loss_rows.scores) // n_rows):
        scores, own = loss_rows.scores[output * n_rows :], kept[output * len(rows) :]
        for i in range(len(rows)):
            own[i] = scores[rows[i]]
