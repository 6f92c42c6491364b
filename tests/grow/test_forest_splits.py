"""Checks every node of a forest's trees against all the cuts of its rows, tried one by one."""

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import quickwood as qw

pytestmark = pytest.mark.kernels
EXACT_ROWS = 8  # A node of up to this many rows tries every cut.
CELLS = 8  # A larger one tries a cut in each such part of a column's range of ranks, at least.
TOLERANCE = 1e-5  # As a share of the node's cost.


def cost(outputs, weights):
    """Weight times impurity. Gini is the variance of classes as rows of zeros and a one."""
    centred = outputs - outputs[0]
    return weights @ ((centred - np.average(centred, 0, weights)) ** 2).sum(1)


def gain(left, outputs, weights, min_rows):
    if min(left.sum(), (~left).sum()) < min_rows:
        return -np.inf
    return cost(outputs, weights) - sum(cost(outputs[s], weights[s]) for s in (left, ~left))


def sure_gain(ranks, outputs, weights, min_rows):
    """A gain that the search of this column must reach. `ranks` is NaN where missing."""
    missing, distinct = np.isnan(ranks), np.unique(ranks[~np.isnan(ranks)])
    if len(distinct) == 0:
        return -np.inf
    span = int(distinct[-1] - distinct[0])
    width = 1 if len(ranks) <= EXACT_ROWS or span < 2 * CELLS else -(-(span + 1) // CELLS)
    cuts = np.searchsorted(distinct, distinct[0] + np.arange(span + 1), "right") - 1
    sides = (False, True) if missing.any() else (False,)
    gains = np.array([
        max(gain((ranks <= cut) | (missing & side), outputs, weights, min_rows) for side in sides)
        for cut in distinct
    ])  # fmt: skip
    # Whichever way the cells fall, one ends within each stretch of that width.
    return np.lib.stride_tricks.sliding_window_view(gains[cuts], width).min(1).max()


def goes_left(nodes, node, values):
    missing_left = bool(nodes.missing_go_to_left[node])
    if node in nodes.category_sets:
        return np.isin(values, nodes.category_sets[node]) != missing_left
    return np.where(np.isnan(values), missing_left, values <= nodes.threshold[node])


def check_tree(model, nodes, matrix, outputs, all_weights, searches_all):
    ranks = np.column_stack([np.unique(c, return_inverse=True)[1] for c in matrix.T])
    ranks = np.where(np.isnan(matrix), np.nan, ranks)
    pending, min_rows = [(0, 0, np.flatnonzero(all_weights))], model.min_samples_leaf
    while pending:
        node, depth, rows = pending.pop()
        y, weights = outputs[rows], all_weights[rows]
        whole, mean = cost(y, weights), y[0] + np.average(y - y[0], 0, weights)
        assert nodes.n_node_samples[node] == len(rows) >= min_rows
        assert nodes.weighted_n_node_samples[node] == pytest.approx(weights.sum())
        sure = [sure_gain(column, y, weights, min_rows) for column in ranks[rows].T]
        if nodes.children_left[node] < 0:
            np.testing.assert_allclose(nodes.value[node].ravel(), mean, rtol=1e-12)
            may_stop = depth == model.max_depth or len(rows) < model.min_samples_split or whole == 0
            is_random = isinstance(model, qw.ExtraTreesClassifier | qw.ExtraTreesRegressor)
            assert may_stop or max(sure) == -np.inf or (is_random and min_rows > 1)
            continue
        assert depth != model.max_depth and len(rows) >= model.min_samples_split and whole > 0
        values = matrix[rows, nodes.feature[node]]
        left = goes_left(nodes, node, values)
        if not np.isnan(values).any():
            with_missing = left == nodes.missing_go_to_left[node]
            assert weights[with_missing].sum() >= weights.sum() * (0.5 - TOLERANCE)
        if isinstance(model, qw.RandomForestClassifier | qw.RandomForestRegressor):
            bar = max(sure) if searches_all else sure[nodes.feature[node]]
            assert gain(left, y, weights, min_rows) >= bar - TOLERANCE * whole
            lower, upper = (values[side & ~np.isnan(values)] for side in (left, ~left))
            if node not in nodes.category_sets and len(lower) and len(upper):
                assert nodes.threshold[node] == (lower.max() + upper.min()) / 2
        pending.append((nodes.children_left[node], depth + 1, rows[left]))
        pending.append((nodes.children_right[node], depth + 1, rows[~left]))


def random_case(rng, n_rows, n_classes):
    """Columns of many values, of few, and a last one of two categories, and a target of them."""
    counts = rng.choice([2, 5, 16, 40, 400], rng.choice([1, 3, 10]))
    table = np.column_stack([rng.integers(count, size=n_rows) ** 2 for count in (*counts, 2)]) / 1
    y = np.sin(table / (1 + table.std(0))) @ rng.normal(size=len(counts) + 1)
    y += rng.normal(size=n_rows) * rng.choice([0.01, 1])
    table[:, :-1] /= rng.choice([1, 7])
    table[:, :-1][rng.random((n_rows, len(counts))) < rng.choice([0, 0.2])] = np.nan
    if n_classes:
        return table, np.searchsorted(np.quantile(y, np.arange(1, n_classes) / n_classes), y)
    offset, scale = [(0, 1), (1e9, 1), (0, 1e-100), (0, 1e100)][rng.integers(4)]
    return table, offset + scale * y


def check_forest(rng, family, n_rows, n_classes, **options):
    table, y = random_case(rng, n_rows, n_classes)
    weights = rng.lognormal(size=n_rows) if rng.random() < 0.3 else None
    model = getattr(qw, family + ("Classifier" if n_classes else "Regressor"))(
        n_estimators=1,
        bootstrap=weights is None,
        max_features=[None, None, 1, 0.5][rng.integers(4)],
        min_samples_leaf=rng.choice([1, 1, 3]),
        min_samples_split=rng.choice([2, 2, 7]),
        categorical_features=[table.shape[1] - 1],
        random_state=0,
        **options,
    ).fit(table, y, weights)
    if weights is None:
        weights = np.bincount(model.estimators_samples_[0], minlength=n_rows) / 1
    outputs = (y[:, None] == model.classes_) / 1 if n_classes else y[:, None]
    nodes, matrix = model.estimators_[0].tree_, model.schema_.encode(table).astype(float)
    check_tree(model, nodes, matrix, outputs, weights, model.max_features is None)


seeds = st.integers(0, 2**32 - 1)
families = pytest.mark.parametrize("family", ["RandomForest", "ExtraTrees"])


@families
@settings(max_examples=20)
@given(seed=seeds, n_classes=st.sampled_from([0, 2, 5]))
def test_small_trees_split_as_well_as_brute_force_demands(family, seed, n_classes):
    rng = np.random.default_rng(seed)
    check_forest(rng, family, rng.integers(12, 60), n_classes)


@families
@settings(max_examples=5)
@given(seed=seeds, n_classes=st.sampled_from([0, 2, 5]))
def test_large_nodes_split_as_well_as_brute_force_demands(family, seed, n_classes):
    check_forest(np.random.default_rng(seed), family, 2500, n_classes, max_depth=3)
