"""Ensembles built by hand, and slow ways to explain them."""

import itertools
import math

import numpy as np

from quickwood.data.schema import Schema
from quickwood.model.ensemble import Ensemble
from quickwood.model.fitted import FittedModel, Recipe
from quickwood.model.nodes import node_table, trees_from_nodes
from quickwood.model.tasks import supervised_task
from quickwood.model.trees import join_trees


def leaf(value, weight=1):
    return {"value": np.atleast_1d(value), "weight": weight}


def split(column, test, left, right, missing_left=False, flags=0):
    """`test` is a threshold, or a set of codes."""
    return {
        "column": column,
        "test": test,
        "children": (left, right),
        "missing_left": missing_left,
        "flags": flags,
    }


def tree(root, **per_tree):
    nodes, left = [root], []
    for node in nodes:
        left.append(len(nodes) if "children" in node else -1)
        nodes += node.get("children", ())
    blank = np.zeros_like(nodes[-1]["value"])
    sets = {i: sorted(n["test"]) for i, n in enumerate(nodes) if isinstance(n.get("test"), set)}
    weights = [node.get("weight", 0) for node in nodes]
    return trees_from_nodes(
        left,
        [child + (child >= 0) for child in left],
        [node.get("column", 0) for node in nodes],
        [0 if i in sets else node.get("test", 0) for i, node in enumerate(nodes)],
        [node.get("value", blank) for node in nodes],
        missing_go_to_left=[node.get("missing_left", False) for node in nodes],
        flags=[node.get("flags", 0) for node in nodes],
        weighted_n_node_samples=weights,
        n_node_samples=np.minimum(weights, 1000),
        category_sets=sets,
        **per_tree,
    )


def model_of(ensemble, schema=None, classes=None):
    schema = schema or Schema.numeric(ensemble.n_columns)
    classes = () if classes is None else (np.array(classes),)
    return FittedModel(
        supervised_task(bool(classes)), schema, ensemble, classes, Recipe("Model", {})
    )


def random_node(rng, n_columns, depth, width):
    """Column 0 is a category of 100 levels. Some leaves have no weight, and many are equal."""
    if depth == 0 or rng.random() < 0.15:
        return leaf(rng.choice([0, 0, 1, rng.random()], width), rng.choice([0, 1, 2, 30]))
    column = rng.integers(n_columns)
    pool, size = [(100, 1), (63, 40), (100, 70)][rng.integers(3)]
    codes = set(rng.choice(pool, size, replace=False).tolist())
    left, right = (random_node(rng, n_columns, depth - 1, width) for _ in range(2))
    return split(column, rng.integers(-2, 3) if column else codes, left, right, rng.random() < 0.5)


def random_ensemble(rng, n_columns, combiner="sum", width=1, n_outputs=None, depth=5, **more):
    n_outputs, n_split_columns = n_outputs or width, n_columns + len(more.get("derived", ()))
    trees = [
        tree(
            random_node(rng, n_split_columns, depth, width),
            weight=rng.uniform(0.5, 2),
            output=rng.integers(n_outputs - width + 1),
        )
        for _ in range(3)
    ]
    base_score = rng.normal(size=n_outputs) * (combiner == "sum")
    return Ensemble(join_trees(trees), n_columns, base_score, combiner, **more)


def random_rows(rng, n_rows, n_columns):
    """Many cells lie on a threshold, or one ulp from it."""
    rows = rng.integers(-3, 4, (n_rows, n_columns)).astype(float)
    rows = np.nextafter(rows, rows + rng.integers(-1, 2, rows.shape))
    rows[:, 0] = rng.integers(100, size=n_rows)
    rows[rng.random(rows.shape) < 0.15] = np.nan
    return rows


def _expectation(nodes, values, rows, known, node=0):
    left, right = nodes.children_left[node], nodes.children_right[node]
    if left < 0:
        return np.tile(values[node], (len(rows), 1))
    cells, missing_left = rows[:, nodes.feature[node]], bool(nodes.missing_go_to_left[node])
    if nodes.feature[node] not in known:
        weight = nodes.weighted_n_node_samples
        share = np.array([weight[left] / weight[node] if weight[node] else 0.5])
    elif node in nodes.category_sets:
        share = np.isin(cells, nodes.category_sets[node]) != missing_left
    else:
        share = np.where(np.isnan(cells), missing_left, cells <= nodes.threshold[node])
    low, high = (_expectation(nodes, values, rows, known, child) for child in (left, right))
    return share[:, None] * low + (1 - share[:, None]) * high


def coalition_worths(ensemble, rows):
    """For each set of known columns, the expected raw scores of shape (rows, outputs)."""
    trees, n_columns = ensemble.trees, rows.shape[1]
    scales = trees.weight / (1 if ensemble.combiner == "sum" else trees.weight.sum())
    tables = [node_table(ensemble, number) for number in range(ensemble.n_trees)]
    worth = {}
    for size in range(n_columns + 1):
        for known in map(frozenset, itertools.combinations(range(n_columns), size)):
            worth[known] = np.tile(ensemble.base_score, (len(rows), 1))
            for nodes, scale, first in zip(tables, scales, trees.output, strict=True):
                values, width = nodes.values, nodes.values.shape[1]
                if ensemble.combiner == "vote":
                    values = np.eye(width)[values.argmax(axis=1)]
                worth[known][:, first : first + width] += scale * _expectation(
                    nodes, values, rows, known
                )
    return worth


def shapley_values(worth, n_columns):
    """From the worth of each set of columns, to values of shape (rows, columns, outputs)."""
    values = np.zeros((n_columns, *worth[frozenset()].shape))
    for known in worth:
        for column in set(range(n_columns)) - known:
            gain = worth[known | {column}] - worth[known]
            values[column] += gain / (n_columns * math.comb(n_columns - 1, len(known)))
    return values.swapaxes(0, 1)


def brute_force_shap(ensemble, rows):
    """Shapley values by their definition, for every column of `rows`, and the expected value."""
    worth = coalition_worths(ensemble, rows)
    return shapley_values(worth, rows.shape[1]), worth[frozenset()][0]


def shop_table(n_rows, seed):
    """A frame with every kind of column, and an amount that depends on "size" and "shop" most."""
    import pandas as pd

    rng = np.random.default_rng(seed)
    size, shop, member = rng.random(n_rows), rng.integers(3, size=n_rows), rng.random(n_rows) < 0.5
    table = {
        "size": np.where(rng.random(n_rows) < 0.05, np.nan, size),
        "shop": np.array(["east", "north", "west"])[shop],
        "member": member,
        "day": np.datetime64("2024-01-01") + rng.integers(365, size=n_rows),
        "id": rng.permutation(n_rows),
    }
    return pd.DataFrame(table), 3 * size + (shop == 1) + 0.2 * member + rng.normal(0, 0.3, n_rows)
