"""Applies a finished tree to a shard's rows."""

from quickwood.grow.boost.partition import range_of, rows_in, split_rows
from quickwood.grow.boost.state import LossRows, Rows, Tree
from quickwood.grow.boost.sums import nearest_integer
from quickwood.grow.boost.tree import is_leaf, leaf_step, left_bins_of
from quickwood.runtime.arrays import Floats, Ints
from quickwood.runtime.jit import subroutine
from quickwood.runtime.vectors import larger

_PART_ROWS = 1 << 15  # The scores of so many stay in the second-level cache.
_ROWS_A_NODE = 128  # In a part, at least, or visiting the nodes would cost more than it saves.


@subroutine
def weigh_leaves(tree: Tree, loss_rows: LossRows, rows: Rows, shard: int, totals: Ints) -> None:
    """Set `totals` to each leaf's weight in the shard, as a whole number of `weight_quantum`."""
    weights, scale = loss_rows.weights, 1 / loss_rows.weight_quantum
    for number in range(tree.progress[0].n_nodes):
        if is_leaf(tree, number):
            row_ids, total = rows_in(rows, shard, number, tree.nodes[number].buffer), 0
            for i in range(len(row_ids)):
                total += nearest_integer(weights[row_ids[i]] * scale)
            totals[number] = total


@subroutine
def _add_steps(tree: Tree, rows: Rows, shard: int, scores: Floats) -> None:
    """A leaf's rows are in table order, up or down. So the same part of every leaf's rows lies
    in about one part of the scores, which is then fetched once and not for each leaf."""
    n_rows, n_nodes = (
        rows.shard_start[shard + 1] - rows.shard_start[shard],
        tree.progress[0].n_nodes,
    )
    n_parts = 1 + n_rows // larger(_PART_ROWS, _ROWS_A_NODE * n_nodes)
    for part in range(n_parts):
        for number in range(n_nodes):
            if not is_leaf(tree, number):
                continue
            node = tree.nodes[number]
            row_ids, step = rows_in(rows, shard, number, node.buffer), leaf_step(tree, node)
            count, own = len(row_ids), part
            if count > 0 and row_ids[0] > row_ids[count - 1]:
                own = n_parts - 1 - part
            for i in range(count * own // n_parts, count * (own + 1) // n_parts):
                scores[row_ids[i]] += step


@subroutine
def add_tree(tree: Tree, rows: Rows, worker: int, shard: int, scores: Floats) -> None:
    """Add each leaf's step to the scores of the shard's rows.

    The sampled rows are in their leaves already. The others are first sent down the tree.
    """
    _add_steps(tree, rows, shard, scores)
    root = range_of(rows, shard, 0)
    root[0], root[1] = root[1], rows.shard_start[shard + 1]
    if root[0] == root[1]:
        return
    for number in range(tree.progress[0].n_nodes):
        if tree.nodes[number].is_chosen:
            split_rows(rows, worker, shard, number, tree.nodes[number], left_bins_of(tree, number))
    _add_steps(tree, rows, shard, scores)
