"""The leaves that rows reach, and the paths to them."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from quickwood.model.ensemble import Ensemble
from quickwood.model.nodes import Nodes
from quickwood.predict.scores import apply
from quickwood.runtime.arrays import Ints, Matrix

CHUNK_ROWS = 1024  # A thread's share of a block. Fixed, so that sums do not depend on the threads.
_BLOCK_ENTRIES = 1 << 22


def leaf_blocks(
    ensemble: Ensemble, matrix: Matrix, n_jobs: int | None
) -> Iterator[tuple[int, Ints]]:
    """`apply` in bounded memory: each block's first row, and its leaves."""
    matrix = matrix if isinstance(matrix, np.ndarray) else matrix.tocsr()
    step = max(2, _BLOCK_ENTRIES // ensemble.n_trees // CHUNK_ROWS) * CHUNK_ROWS
    for start in range(0, matrix.shape[0], step):
        yield start, np.ascontiguousarray(apply(ensemble, matrix[start : start + step], n_jobs))


def first_leaves(ensemble: Ensemble) -> Ints:
    """Where each tree's leaves start, and where the last one's end."""
    return ensemble.trees.split_start + np.arange(ensemble.n_trees + 1)


def _leaf_nodes(ensemble: Ensemble) -> Ints:
    """Each leaf's number in preorder: the leaves before it plus the splits before it."""
    trees, first_leaf = ensemble.trees, first_leaves(ensemble)
    tree_of = np.repeat(np.arange(ensemble.n_trees), np.diff(trees.split_start))
    splits_before = np.zeros(first_leaf[-1], np.int64)
    splits_before[first_leaf[:-1]] = trees.split_start[:-1]
    # A left leaf follows its own split, and a right leaf follows another leaf.
    parents = np.flatnonzero(trees.children[:, 0] < 0)
    splits_before[first_leaf[tree_of[parents]] + ~trees.children[parents, 0]] = parents + 1
    nodes = np.maximum.accumulate(splits_before) + np.arange(first_leaf[-1])
    return nodes - np.repeat((trees.split_start + first_leaf)[:-1], np.diff(first_leaf))


def apply_nodes(ensemble: Ensemble, matrix: Matrix, n_jobs: int | None) -> Ints:
    """Like `apply`, with the node numbers of `Nodes`."""
    leaves = apply(ensemble, matrix, n_jobs) + first_leaves(ensemble)[:-1]
    return ensemble.layout(_leaf_nodes)[leaves]


def path_matrix(nodes: Nodes, reached: Ints) -> Any:
    """A sparse matrix that marks each row's nodes, from the root to the node that it reached."""
    from scipy.sparse import csr_matrix

    parent = np.full(nodes.node_count, -1)
    for children in (nodes.children_left, nodes.children_right):
        parent[children[nodes.split_nodes]] = nodes.split_nodes
    row_start = np.concatenate([[0], np.cumsum(nodes.depth[reached] + 1)])
    indices = np.empty(row_start[-1], np.int64)
    node, position = reached, row_start[1:] - 1
    while len(node):
        indices[position] = node
        node, position = parent[node[node > 0]], position[node > 0] - 1
    shape = (len(reached), nodes.node_count)
    return csr_matrix((np.ones(len(indices), np.int64), indices, row_start), shape)
