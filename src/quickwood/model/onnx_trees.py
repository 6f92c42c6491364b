"""An ensemble's trees, combiner and link as ONNX operators, in double precision."""

import numpy as np

from quickwood.data.schema import Schema
from quickwood.model.ensemble import Ensemble, Link
from quickwood.model.onnx_graph import ExportError, Graph, encoded_table
from quickwood.model.trees import CATEGORICAL, MISSING_LEFT, Trees
from quickwood.runtime.arrays import Floats, Ints

_BYTES_PER_SPLIT = 48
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
        nodes_truenodeids=np.append(child[:, 0], lone).tolist(),
        nodes_trueleafs=np.append(is_leaf[:, 0], zeros + 1).tolist(),
        nodes_falsenodeids=np.append(child[:, 1], lone).tolist(),
        nodes_falseleafs=np.append(is_leaf[:, 1], zeros + 1).tolist(),
        leaf_targetids=np.repeat(targets, n_splits + 1).tolist(),
        leaf_weights=amounts,
        membership_values=np.concatenate(members) if members else None,
    )


def _tree_values(graph: Graph, table: str, trees: Trees, values: Floats) -> str:
    """(rows, trees, width). An ONNX leaf holds one number, so here it is a row of `values`."""
    n_trees, rows = len(trees.weight), trees.leaf_value.astype(np.float64)
    found = _tree_sums(graph, table, trees, rows, np.arange(n_trees), n_trees)
    return graph.add("Gather", values, graph.cast(found, np.int64), axis=0)


def _weighted_sum(graph: Graph, table: str, ensemble: Ensemble) -> str:
    trees, n_outputs = ensemble.trees, ensemble.n_outputs
    values = ensemble.added_values
    if values.shape[1] == 1:
        weights = np.repeat(trees.weight, np.diff(trees.split_start) + 1)
        amounts = values[trees.leaf_value, 0] * weights
        return _tree_sums(graph, table, trees, amounts, trees.output, n_outputs)
    if values.shape[1] != n_outputs:
        raise ExportError("its trees have several outputs, but not all of the model's")
    # (1, trees) times each row's (trees, width).
    total = graph.add("MatMul", trees.weight[None], _tree_values(graph, table, trees, values))
    return graph.add("Squeeze", total, [1])


def _median(graph: Graph, table: str, ensemble: Ensemble) -> str:
    trees, n_trees = ensemble.trees, ensemble.n_trees
    values = _tree_values(graph, table, trees, trees.values)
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
    graph.reserve(
        _BYTES_PER_SPLIT * len(trees.column) + 8 * len(trees.set_codes) + trees.values.nbytes
    )
    if not ensemble.n_trees:
        raise ExportError("the model has no trees")
    table = encoded_table(graph, schema, ensemble.derived)
    if ensemble.combiner in ("median", "weighted_median"):
        combined = _median(graph, table, ensemble)
    else:
        combined = _weighted_sum(graph, table, ensemble)
        if ensemble.combiner != "sum":
            combined = graph.add("Div", combined, trees.weight.sum())
    return linked(graph, ensemble.link, graph.add("Add", combined, ensemble.base_score))


def linked(graph: Graph, link: Link, raw: str) -> str:
    if link == "softmax":
        return graph.add("Softmax", raw, axis=1)
    return graph.add({"logistic": "Sigmoid", "exp": "Exp", "identity": "Identity"}[link], raw)
