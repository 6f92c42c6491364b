"""Grows boosted trees from rows that are held elsewhere, a batch of nodes to each exchange.

The trees are those of `engine.py`, bit for bit. Nodes that are likely to be chosen are expanded
ahead of their turn, so a tree takes about as many exchanges as it has levels.
"""

import contextlib
from typing import Annotated, NamedTuple, Protocol

import numpy as np

from quickwood.grow.boost import allocation, state
from quickwood.grow.boost.columns import allow_columns
from quickwood.grow.boost.gradients import fit_scale
from quickwood.grow.boost.record import Notes, write_notes
from quickwood.grow.boost.search import clear_candidate, is_wide, search_group
from quickwood.grow.boost.state import NODE, NONE, SCALE, LossRows, Rules, Search, Tree
from quickwood.grow.boost.sums import load_sums, plane_size, store_sums
from quickwood.grow.boost.tree import (
    add_children,
    is_leaf,
    may_split,
    next_to_expand,
    plant_root,
    send_missing_to_heavier,
    settle_root,
    settle_split,
)
from quickwood.runtime.arrays import Array, Floats, Int64s, Ints, UInt8s, for_kernel
from quickwood.runtime.heap import pop_node, push_node
from quickwood.runtime.jit import inline, kernel, subroutine

_POOL_BYTES = 256 << 20  # Beyond this, some histograms are rebuilt rather than kept.
_BATCH_BYTES = 32 << 20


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
    """Half of these are for expansions in vain."""
    return 4 * allocation.most_leaves(rules, total_rows)


@inline
def _pooled(planner: Planner, place: int) -> Ints:
    return planner.pool[place * planner.histogram_size :][: planner.histogram_size]


@inline
def release_histogram(planner: Planner, number: int) -> None:
    node = planner.tree.nodes[number]
    if node.histogram != NONE:
        planner.free[0] += 1
        planner.free[planner.free[0]], node.histogram = node.histogram, NONE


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
        other = _pooled(planner, sibling.histogram)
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
    if node.column != NONE and planner.free[0] > 0:
        node.histogram = planner.free[planner.free[0]]
        planner.free[0] -= 1
        kept = _pooled(planner, node.histogram)
        for slot in range(len(own) if is_wide(tree, node) else plane_size(own)):
            kept[slot] = own[slot]


@inline
def _expand(planner: Planner, number: int, n_built: int) -> int:
    tree, node = planner.tree, planner.tree.nodes[number]
    add_children(tree, number)
    small = node.left + (2 * node.left_count > node.count)
    large = 2 * node.left + 1 - small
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


@kernel
def _plan(planner: Planner, histograms: Int64s, lookahead: float) -> tuple[int, int]:
    """Take in the last batch's histograms, and count the next one's `split` and `built` nodes.

    These are the nodes that would be chosen next if nothing better were found below them.
    """
    tree, heap, size = planner.tree, planner.heap, planner.histogram_size
    for index in range(len(histograms) // size):
        _receive(planner, index, histograms[index * size :][:size])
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


@kernel
def _plant(
    planner: Planner,
    loss_rows: LossRows,
    key: int,
    spreads: Int64s,
    scale: Annotated[Array, SCALE],
) -> bool:
    """Unless the scale was wrong, which it then corrects."""
    if not fit_scale(loss_rows, spreads, scale[0]):
        return False
    count = 0
    for place in range(state.SAMPLED, len(spreads), state.SPREAD_SIZE):
        count += spreads[place]
    plant_root(planner.tree, key, count, scale[0])
    planner.built[0], planner.derived[0], planner.free[0] = 0, NONE, len(planner.free) - 1
    for place in range(1, len(planner.free)):
        planner.free[place] = len(planner.free) - 1 - place
    return True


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
    tree = planner.tree
    for number in range(len(weights) - 1, -1, -1):
        if is_leaf(tree, number):
            tree.nodes[number].weight = weights[number] * quantum
        if number > 0:
            weights[tree.nodes[number].parent] += weights[number]
    send_missing_to_heavier(tree)
    return write_notes(tree, planner.heap, notes)


def copy_records(records: Array, chosen: Ints | slice) -> Array:
    """As bytes, since NumPy is slow to copy records."""
    return records.view(np.uint8).reshape(len(records), -1)[chosen].flatten().view(records.dtype)


class BatchedBooster:
    """A `Booster`. Of `loss_rows` it needs only the scalars.

    A batch looks ahead over `lookahead` of the splits that the tree may still make. At 1 it takes
    the fewest exchanges, and near 0 it expands nothing in vain.
    """

    def __init__(
        self, rows: HeldRows, columns: Array, loss_rows: LossRows, rules: Rules,
        lookahead: float = 0.5,
    ) -> None:  # fmt: skip
        n_nodes = node_capacity(rules, loss_rows.total_rows)
        size = allocation.histogram_size(columns)
        n_kept = min(n_nodes // 2, _POOL_BYTES // (8 * size))
        n_built = max(2, min(n_nodes, _BATCH_BYTES // (8 * size)))
        self._rows, self._loss_rows = rows, loss_rows
        self._planner = Planner(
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
        self._notes = allocation.make_notes(columns, n_nodes // 4)
        self._scales = np.zeros(len(loss_rows.scores), state.SCALE)
        # Where the leaf limit cannot bind, every split will be chosen.
        unlimited = allocation.most_leaves(rules._replace(max_leaves=2**62), loss_rows.total_rows)
        self._lookahead = float(lookahead) if rules.max_leaves < unlimited else 1.0
        self._losses: Floats | None = None

    def running(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def _left_bins(self, chosen: Ints | slice) -> Array:
        tree = self._planner.tree
        return tree.left_bins.reshape(len(tree.nodes), -1)[chosen].copy()

    def _grown(self) -> Grown:
        tree = self._planner.tree
        used = slice(tree.progress[0]["n_nodes"])
        nodes = copy_records(tree.nodes, used)
        _hand_down(nodes)
        return Grown(tree.progress.copy(), nodes, self._left_bins(used).ravel())

    def _next_batch(self, histograms: Ints, n_built: int) -> tuple[int, int]:
        """Search the `n_built` nodes of the last batch, and plan the next. A GPU overrides it."""
        return _plan(self._planner, for_kernel(histograms, np.int64).ravel(), self._lookahead)

    def _add_tree(self, output: int, key: int) -> Notes:
        planner, rows, scale = self._planner, self._rows, self._scales[output : output + 1]
        is_planted = False
        while not is_planted:
            spreads, histograms = rows.start_tree(output, key, scale)
            spreads = for_kernel(spreads, np.int64).ravel()
            is_planted = _plant(planner, self._loss_rows, key, spreads, scale)
        n_built = 1
        while True:
            n_split, n_built = self._next_batch(histograms, n_built)
            if n_split == 0:
                break
            split, built = planner.split[:n_split].copy(), planner.built[:n_built].copy()
            nodes, buffers = planner.tree.nodes, planner.tree.nodes["buffer"][built]
            histograms = rows.expand(
                Batch(split, copy_records(nodes, split), self._left_bins(split), built, buffers)
            )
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
