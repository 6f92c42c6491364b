"""An ensemble's trees, combiner and link as ONNX operators, in double precision."""

from collections.abc import Callable
from functools import partial

import numpy as np

from quickwood.data.schema import Schema
from quickwood.model.ensemble import Ensemble, Link
from quickwood.model.onnx.graph import ExportError, Graph, encoded_table
from quickwood.model.trees import CATEGORICAL, MISSING_LEFT, Trees
from quickwood.runtime.arrays import Floats, Ints

_BYTES_PER_SPLIT = 48
_BLOCK_VALUES = 1 << 20  # Leaf values that are gathered at a time: 8 MB.
_BRANCH_LEQ, _BRANCH_MEMBER, _SUM = 0, 6, 1


def _tree_sums(
    graph: Graph, table: str, trees: Trees, amounts: Floats, targets: Ints, n_targets: int
) -> str:
    """(rows, n_targets): each tree adds its leaf's amount to the tree's target."""
    n_splits, first = np.diff(trees.split_start), trees.split_start[:-1]
    first_leaf = first + np.arange(len(first))
    is_leaf = trees.children < 0
    child = np.where(
        is_leaf,
        np.repeat(first_leaf, n_splits)[:, None] + ~trees.children,
        np.repeat(first, n_splits)[:, None] + trees.children,
    )
    is_set, missing_left = trees.flags & CATEGORICAL != 0, trees.flags & MISSING_LEFT != 0
    # A set's members take the true branch, which is never the way of missing values.
    swapped = (is_set & missing_left)[:, None]
    child, is_leaf = (np.where(swapped, pair[:, ::-1], pair) for pair in (child, is_leaf))
    sets = trees.threshold[is_set].astype(np.int64)
    # NaN ends a set, and no code is -1, which keeps an empty set from being read as the end.
    members = [
        np.append(trees.set_codes[low:high] if high > low else -1, np.nan)
        for low, high in zip(trees.set_start[sets], trees.set_start[sets + 1], strict=True)
    ]
    # A tree must have a split, so a lone leaf is both children of one.
    is_lone = n_splits == 0
    lone, roots = first_leaf[is_lone], first.copy()
    roots[is_lone] = len(trees.column) + np.arange(len(lone))
    zeros = np.zeros(len(lone), np.uint8)
    child = np.concatenate([child, np.column_stack([lone, lone])])
    is_leaf = np.concatenate([is_leaf, np.ones((len(lone), 2), bool)])
    # ONNX Runtime 1.22 and 1.23 misread a root whose children have the same number, even if one is
    # a leaf and the other a split. Such a root gets a copy of its leaf, with a new number.
    clashing = roots[child[roots, 0] == child[roots, 1]]
    side = is_leaf[clashing].argmax(axis=1)
    leaves = np.append(np.arange(len(amounts)), child[clashing, side])
    child[clashing, side] = len(amounts) + np.arange(len(clashing))
    modes = np.where(is_set, _BRANCH_MEMBER, _BRANCH_LEQ).astype(np.uint8)
    return graph.add(
        "TreeEnsemble",
        table,
        n_targets=n_targets,
        aggregate_function=_SUM,
        tree_roots=roots.tolist(),
        nodes_modes=np.append(modes, zeros),
        nodes_featureids=np.append(trees.column, zeros).tolist(),
        nodes_splits=np.append(np.where(is_set, 0, trees.threshold), zeros),
        nodes_missing_value_tracks_true=np.append(missing_left & ~is_set, zeros).tolist(),
        nodes_truenodeids=child[:, 0].tolist(),
        nodes_trueleafs=is_leaf[:, 0].astype(int).tolist(),
        nodes_falsenodeids=child[:, 1].tolist(),
        nodes_falseleafs=is_leaf[:, 1].astype(int).tolist(),
        leaf_targetids=np.repeat(targets, n_splits + 1)[leaves].tolist(),
        leaf_weights=amounts[leaves],
        membership_values=np.concatenate(members) if members else None,
    )


def _from_leaf_rows(
    graph: Graph, table: str, trees: Trees, values: Floats, combine: Callable[[str], str]
) -> str:
    """(rows, width), which `combine` makes of each row's leaves: (rows, trees, width).

    An ONNX leaf holds one number, so here it is a row of `values`. Those rows are gathered for
    a block of the table at a time, as all at once could take gigabytes.
    """
    n_trees, rows = len(trees.weight), trees.leaf_value.astype(np.float64)

    def of_block(block: str) -> str:
        found = _tree_sums(graph, block, trees, rows, np.arange(n_trees), n_trees)
        return combine(graph.add("Gather", values, graph.cast(found, np.int64), axis=0))

    return graph.in_blocks(table, max(1, _BLOCK_VALUES // (n_trees * values.shape[1])), of_block)


def weighted_sum(graph: Graph, table: str, ensemble: Ensemble) -> str:
    trees, n_outputs = ensemble.trees, ensemble.n_outputs
    values = ensemble.added_values
    if values.shape[1] == 1:
        weights = np.repeat(trees.weight, np.diff(trees.split_start) + 1)
        amounts = values[trees.leaf_value, 0] * weights
        return _tree_sums(graph, table, trees, amounts, trees.output, n_outputs)
    if values.shape[1] != n_outputs:
        raise ExportError("its trees have several outputs, but not all of the model's")

    def add_up(leaves: str) -> str:
        # (1, trees) times each row's (trees, width).
        return graph.add("Squeeze", graph.add("MatMul", trees.weight[None], leaves), [1])

    return _from_leaf_rows(graph, table, trees, values, add_up)


def _median(graph: Graph, ensemble: Ensemble, values: str) -> str:
    trees, n_trees = ensemble.trees, ensemble.n_trees
    ascending, order = graph.add("TopK", values, [n_trees], n_results=2, axis=1, largest=0)
    if ensemble.combiner == "median":
        middle = graph.add("Gather", ascending, [(n_trees - 1) // 2, n_trees // 2], axis=1)
        return graph.add("ReduceMean", middle, [1], keepdims=0)
    running = graph.add("CumSum", graph.add("Gather", trees.weight, order), 1)
    half = graph.add("Mul", graph.add("Gather", running, [n_trees - 1], axis=1), 0.5)
    n_short = graph.add("ReduceSum", graph.cast(graph.add("Less", running, half), np.int64), [1])
    return graph.add("Squeeze", graph.add("GatherElements", ascending, n_short, axis=1), [1])


def tree_scores(graph: Graph, schema: Schema, ensemble: Ensemble) -> str:
    """Adds the inputs and the trees, and gives the (rows, outputs) scores after the link."""
    trees = ensemble.trees
    n_values = trees.n_value_rows * trees.values.shape[1]
    graph.reserve(_BYTES_PER_SPLIT * len(trees.column) + 8 * len(trees.set_codes) + 8 * n_values)
    if not ensemble.n_trees:
        raise ExportError("the model has no trees")
    table = encoded_table(graph, schema, ensemble.derived)
    if ensemble.combiner in ("median", "weighted_median"):
        median = partial(_median, graph, ensemble)
        combined = _from_leaf_rows(graph, table, trees, ensemble.added_values, median)
    else:
        combined = weighted_sum(graph, table, ensemble)
        if ensemble.combiner != "sum":
            combined = graph.add("Div", combined, trees.weight.sum())
    raw = graph.add("Add", combined, ensemble.base_score)
    return linked(graph, ensemble.link, _with_offsets(graph, table, ensemble, raw))


def _with_offsets(graph: Graph, table: str, ensemble: Ensemble, raw: str) -> str:
    for source in ensemble.offset_columns:
        added = graph.add("Gather", table, [source.column], axis=1)
        added = graph.add("Log", added) if source.is_exposure else added
        is_own_output = np.arange(ensemble.n_outputs) == source.output
        raw = graph.add("Add", raw, graph.add("Mul", added, is_own_output.astype(np.float64)))
    if ensemble.needs_offset:
        raw = graph.add("Add", raw, graph.offset_input(ensemble.n_outputs))
    return raw


def linked(graph: Graph, link: Link, raw: str) -> str:
    if link == "softmax":
        return graph.add("Softmax", raw, axis=1)
    return graph.add({"logistic": "Sigmoid", "exp": "Exp", "identity": "Identity"}[link], raw)
