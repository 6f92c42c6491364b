"""Grows boosted trees from rows that are held elsewhere, a batch of nodes to each exchange.

The trees are those of `engine.py`, bit for bit. `planner.py` chooses the batches.
"""

from typing import Annotated, NamedTuple, Protocol

import numpy as np

from quickwood.grow.boost import allocation, state
from quickwood.grow.boost.booster import Booster
from quickwood.grow.boost.columns import allow_columns
from quickwood.grow.boost.limits import is_wide
from quickwood.grow.boost.planner import (
    Planner,
    acquire_histogram,
    make_planner,
    plan_batch,
    plant_tree,
    pooled,
    release_histogram,
    useful_lookahead,
    weigh_nodes,
)
from quickwood.grow.boost.record import Notes, write_notes
from quickwood.grow.boost.search import clear_candidate, search_group
from quickwood.grow.boost.state import NODE, NONE, SCALE, LossRows, Rules
from quickwood.grow.boost.sums import load_sums, plane_size, store_sums
from quickwood.grow.boost.tree import (
    may_split,
    settle_root,
    settle_split,
)
from quickwood.runtime.arrays import Array, Floats, Int64s, Ints, UInt8s, for_kernel
from quickwood.runtime.jit import kernel, subroutine


class Batch(NamedTuple):
    """Nodes to split, none below another, and then some of their children to sum."""

    numbers: Int64s
    nodes: Annotated[Array, NODE]  # Their NODE records.
    left_bins: UInt8s  # (nodes, category slots).
    built: Int64s
    buffers: UInt8s  # The `buffer` of each built node.


class Grown(NamedTuple):
    """A tree's part of `Tree`, as the rows have followed it.

    Nodes that were expanded in vain count as chosen, and hand their value down to their children.
    """

    progress: Array
    nodes: Array
    left_bins: Array


class HeldRows(Protocol):
    """The rows of a table. A method with no result may be put off until the next call.

    Histograms are (nodes, `histogram_size`), cumulative and always wide (see `sums.py`). The
    caller may overwrite them, and is done with them by its next call.
    """

    def start_tree(self, output: int, key: int, scale: Array) -> tuple[Ints, Ints]:
        """Round the gradients at `scale[0]` and sample the root's rows. Returns one or more
        spreads, and the root's histogram. A round's trees come in the order of their outputs."""

    def expand(self, batch: Batch) -> Ints:
        """The histograms of `batch.built`."""

    def weigh_leaves(self, grown: Grown) -> Ints:
        """For each node, `scores.weigh_leaves` if it has no children, and otherwise 0."""

    def add_tree(self, grown: Grown) -> None:
        """To the scores of every row, for the output of `start_tree`."""

    def losses(self) -> Floats:
        """Weighted loss and weight: a pair for the training rows, and one for those held out."""

    def scores(self, held_out: bool) -> Floats: ...


@subroutine
def _examine(planner: Planner, number: int, histogram: Ints) -> None:
    tree, search = planner.tree, planner.search
    clear_candidate(search, 0, 0)
    if may_split(tree, tree.nodes[number]):
        allow_columns(tree, search, 0, number)
        search_group(tree, search, 0, 0, number, histogram, 0, len(tree.columns))
    if number == 0:
        settle_root(tree, search, histogram)
    else:
        settle_split(tree, search, 0, number)


@subroutine
def _receive(planner: Planner, index: int, own: Ints) -> None:
    tree, number, derived = planner.tree, planner.built[index], planner.derived[index]
    node = tree.nodes[number]
    if derived != NONE:
        sibling = tree.nodes[derived]
        other = pooled(planner, sibling.histogram)
        was_wide = is_wide(tree, tree.nodes[node.parent])
        wide = is_wide(tree, sibling)
        for slot in range(0, plane_size(own), 4):
            gradient, hessian, count = load_sums(other, was_wide, slot)
            its_gradient, its_hessian, its_count = load_sums(own, True, slot)
            store_sums(
                other, wide, slot, gradient - its_gradient, hessian - its_hessian, count - its_count
            )
        _examine(planner, derived, other)
        if sibling.column == NONE:
            release_histogram(planner, derived)
    for slot in range(0, 0 if is_wide(tree, node) else plane_size(own), 4):
        gradient, hessian, count = load_sums(own, True, slot)
        store_sums(own, False, slot, gradient, hessian, count)
    _examine(planner, number, own)
    if node.column != NONE and acquire_histogram(planner, number) != NONE:
        kept = pooled(planner, node.histogram)
        for slot in range(len(own) if is_wide(tree, node) else plane_size(own)):
            kept[slot] = own[slot]


@kernel
def _plan(planner: Planner, histograms: Int64s, lookahead: float) -> tuple[int, int]:
    """Take in the last batch's histograms, and `plan_batch`."""
    size = planner.histogram_size
    for index in range(len(histograms) // size):
        _receive(planner, index, histograms[index * size :][:size])
    return plan_batch(planner, lookahead)


@kernel
def _plant(
    planner: Planner,
    loss_rows: LossRows,
    key: int,
    spreads: Int64s,
    scale: Annotated[Array, SCALE],
) -> bool:
    return plant_tree(planner, loss_rows, key, spreads, scale[0])


@kernel
def _hand_down(nodes: Annotated[Array, NODE]) -> None:
    for number in range(1, len(nodes)):
        parent = nodes[nodes[number].parent]
        if not parent.is_chosen:
            nodes[number].value = parent.value
    for number in range(len(nodes)):
        nodes[number].is_chosen = nodes[number].left != NONE


@kernel
def _finish(planner: Planner, weights: Int64s, quantum: float, notes: Notes) -> tuple[int, int]:
    weigh_nodes(planner.tree, weights, quantum)
    return write_notes(planner.tree, planner.heap, notes)


def copy_records(records: Array, chosen: Ints | slice) -> Array:
    """As bytes, since NumPy is slow to copy records."""
    return records.view(np.uint8).reshape(len(records), -1)[chosen].flatten().view(records.dtype)


class BatchedBooster(Booster):
    """A `Booster`. Of `loss_rows` it needs only the scalars. `plan_batch` explains `lookahead`."""

    def __init__(
        self, rows: HeldRows, columns: Array, loss_rows: LossRows, rules: Rules,
        lookahead: float = 0.5,
    ) -> None:  # fmt: skip
        self._rows, self._loss_rows = rows, loss_rows
        self._planner = make_planner(columns, rules, loss_rows.total_rows)
        self._lookahead = useful_lookahead(lookahead, rules, loss_rows.total_rows)
        self._notes = allocation.make_notes(columns, len(self._planner.tree.nodes) // 4)
        self._scales = np.zeros(len(loss_rows.scores), state.SCALE)
        self._losses: Floats | None = None

    def _left_bins(self, chosen: Ints | slice) -> Array:
        tree = self._planner.tree
        return tree.left_bins.reshape(len(tree.nodes), -1)[chosen].copy()

    def _grown(self) -> Grown:
        tree = self._planner.tree
        used = slice(tree.progress[0]["n_nodes"])
        nodes = copy_records(tree.nodes, used)
        _hand_down(nodes)
        return Grown(tree.progress.copy(), nodes, self._left_bins(used).ravel())

    def _leaves(self) -> Ints:
        """The numbers of the grown tree's leaves, without the nodes that were made in vain."""
        tree = self._planner.tree
        nodes = tree.nodes[: tree.progress[0]["n_nodes"]]
        is_reached = np.append(True, nodes["is_chosen"][nodes["parent"][1:]])
        return np.flatnonzero(is_reached & ~nodes["is_chosen"])

    def _refit_leaves(self) -> None:
        """A subclass may replace the grown tree's Newton steps here."""

    def _add_tree(self, output: int, key: int) -> Notes:
        planner, rows, scale = self._planner, self._rows, self._scales[output : output + 1]
        is_planted = False
        while not is_planted:
            spreads, histograms = rows.start_tree(output, key, scale)
            spreads = for_kernel(spreads, np.int64).ravel()
            is_planted = _plant(planner, self._loss_rows, key, spreads, scale)
        while True:
            histograms = for_kernel(histograms, np.int64).ravel()
            n_split, n_built = _plan(planner, histograms, self._lookahead)
            if n_split == 0:
                break
            split, built = planner.split[:n_split].copy(), planner.built[:n_built].copy()
            nodes, buffers = planner.tree.nodes, planner.tree.nodes["buffer"][built]
            histograms = rows.expand(
                Batch(split, copy_records(nodes, split), self._left_bins(split), built, buffers)
            )
        self._refit_leaves()
        quantum = self._loss_rows.weight_quantum
        weights = for_kernel(rows.weigh_leaves(self._grown()) if quantum else (), np.int64)
        lengths = _finish(planner, weights, quantum, self._notes)
        rows.add_tree(self._grown())
        return self._notes.copy(*lengths)

    def add_round(self, keys: list[int]) -> list[Notes]:
        self._losses = None
        return [self._add_tree(output, key) for output, key in enumerate(keys)]

    def mean_loss(self, held_out: bool) -> float:
        if self._losses is None:
            self._losses = self._rows.losses()
        loss, weight = self._losses[int(held_out)]
        return float(loss / weight)

    def scores(self, held_out: bool) -> Floats:
        return self._rows.scores(held_out)
