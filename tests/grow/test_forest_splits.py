"""Checks every node of a forest's trees against all the cuts of its rows, tried one by one."""

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import quickwood as qw

pytestmark = pytest.mark.kernels
PACKED_EXACT, GENERAL_EXACT = 16, 8  # A node of up to this many rows tries every cut.
CELLS = 8  # A larger one tries a cut in each such part of a column's range of ranks, at least.
TOLERANCE = 1e-5  # As a share of the node's cost.


def cost(outputs, weights):
    """Weight times impurity. Gini is the variance of classes as rows of zeros and a one."""
    centred = outputs - outputs[0]
    return weights @ ((centred - np.average(centred, 0, weights)) ** 2).sum(1)


def gains(lefts, outputs, weights, min_rows):
    """The fall in cost for each mask of left rows: how far the sides' means lie from the node's."""
    centred = outputs - outputs[0]
    centred = weights[:, None] * (centred - np.average(centred, 0, weights))
    sides = [((side @ centred) ** 2).sum(1) / (side @ weights + 1e-300) for side in (lefts, ~lefts)]
    return np.where(np.minimum(lefts.sum(1), (~lefts).sum(1)) < min_rows, -np.inf, sum(sides))


def sure_gain(ranks, outputs, weights, min_rows, exact_rows):
    """A gain that the search of this column must reach. `ranks` is NaN where missing."""
    missing, distinct = np.isnan(ranks), np.unique(ranks[~np.isnan(ranks)])
    if len(distinct) == 0:
        return -np.inf
    span = int(distinct[-1] - distinct[0])
    width = 1 if len(ranks) <= exact_rows or span < 2 * CELLS else -(-(span + 1) // CELLS)
    cuts = np.searchsorted(distinct, distinct[0] + np.arange(span + 1), "right") - 1
    sides = (False, True) if missing.any() else (False,)
    lefts = [(ranks <= distinct[:, None]) | (missing & side) for side in sides]
    best = np.max([gains(left, outputs, weights, min_rows) for left in lefts], axis=0)
    # Whichever way the cells fall, one ends within each stretch of that width.
    return np.lib.stride_tricks.sliding_window_view(best[cuts], width).min(1).max()


def goes_left(nodes, node, values):
    missing_left = bool(nodes.missing_go_to_left[node])
    if node in nodes.category_sets:
        return np.isin(values, nodes.category_sets[node]) != missing_left
    return np.where(np.isnan(values), missing_left, values <= nodes.threshold[node])


def check_tree(model, nodes, matrix, outputs, all_weights, searches_all):
    ranks = np.column_stack([np.unique(c, return_inverse=True)[1] for c in matrix.T])
    ranks = np.where(np.isnan(matrix), np.nan, ranks)
    pending, min_rows = [(0, 0, np.flatnonzero(all_weights))], model.min_samples_leaf
    exact_rows = GENERAL_EXACT if model.min_weight_fraction_leaf else PACKED_EXACT
    while pending:
        node, depth, rows = pending.pop()
        y, weights = outputs[rows], all_weights[rows]
        whole, mean = cost(y, weights), y[0] + np.average(y - y[0], 0, weights)
        assert nodes.n_node_samples[node] == len(rows) >= min_rows
        assert nodes.weighted_n_node_samples[node] == pytest.approx(weights.sum())
        sure = [sure_gain(column, y, weights, min_rows, exact_rows) for column in ranks[rows].T]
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
            assert gains(left[None], y, weights, min_rows)[0] >= bar - TOLERANCE * whole
            lower, upper = (values[side & ~np.isnan(values)] for side in (left, ~left))
            if node not in nodes.category_sets and len(lower) and len(upper):
                assert nodes.threshold[node] == (lower.max() + upper.min()) / 2 or len(rows) > 256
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


def check_forest(rng, family, n_rows, n_classes, is_general, **options):
    table, y = random_case(rng, n_rows, n_classes)
    weights = rng.lognormal(size=n_rows) if rng.random() < 0.3 else None
    model = getattr(qw, family + ("Classifier" if n_classes else "Regressor"))(
        n_estimators=1,
        bootstrap=weights is None,
        max_features=[None, None, 1, 0.5][rng.integers(4)],
        min_samples_leaf=rng.choice([1, 1, 3]),
        min_samples_split=rng.choice([2, 2, 7]),
        categorical_features=[table.shape[1] - 1],
        # Any such rule takes the general search.
        min_weight_fraction_leaf=1e-12 * is_general,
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
growers = pytest.mark.parametrize("is_general", [False, True], ids=["packed", "general"])


@families
@growers
@settings(max_examples=settings().max_examples // 3)
@given(seed=seeds, n_classes=st.sampled_from([0, 2, 5]))
def test_small_trees_split_as_well_as_brute_force_demands(family, is_general, seed, n_classes):
    rng = np.random.default_rng(seed)
    check_forest(rng, family, rng.integers(12, 60), n_classes, is_general)


@families
@growers
@settings(max_examples=settings().max_examples // 10)
@given(seed=seeds, n_classes=st.sampled_from([0, 2, 5]))
def test_large_nodes_split_as_well_as_brute_force_demands(family, is_general, seed, n_classes):
    check_forest(np.random.default_rng(seed), family, 1500, n_classes, is_general, max_depth=4)


@pytest.mark.parametrize("n_values", [256, 257, 5000, 70_000])
@pytest.mark.parametrize("gaps", [0, 0.1])
def test_a_sharp_edge_is_found_at_once_among_more_values_than_a_byte_holds(n_values, gaps):
    rng = np.random.default_rng(0)
    x = rng.permutation(max(n_values, 2000)) % n_values / 1
    y = x > n_values // 3
    x[~y & (rng.random(len(x)) < gaps)] = np.nan
    model = qw.RandomForestClassifier(1, bootstrap=False).fit(x[:, None], y)
    assert (model.estimators_[0].get_depth(), model.score(x[:, None], y)) == (1, 1)


@families
@pytest.mark.parametrize("n_classes", [0, 2, 70])
def test_full_trees_part_all_rows_and_route_them_as_they_were_grown(family, n_classes):
    rng = np.random.default_rng(n_classes)
    levels = [rng.integers(count, size=6000) for count in (6, 40, 255, 900)]
    table = np.column_stack([*levels, rng.integers(256, size=6000), rng.normal(size=6000)])
    y = table[:, 5] + np.sin(table[:, :4]).sum(1) + 1e6 * (rng.random(6000) < 0.001)
    y = (y.argsort().argsort() * n_classes // 6000) if n_classes else y
    table[:, :4][rng.random((6000, 4)) < 0.1] = np.nan
    model = getattr(qw, family + ("Classifier" if n_classes else "Regressor"))(
        3, bootstrap=False, categorical_features=[0, 1, 2, 3], min_category_rows=1, random_state=0
    ).fit(table, y, rng.lognormal(0, 8, 6000) if n_classes == 2 else None)
    for tree, leaves in zip(model.estimators_, model.apply(table).T, strict=True):
        is_leaf, n_nodes = tree.tree_.children_left < 0, tree.tree_.node_count
        counts = np.bincount(leaves, minlength=n_nodes)
        np.testing.assert_array_equal(counts[is_leaf], tree.tree_.n_node_samples[is_leaf])
    np.testing.assert_allclose(model.predict(table), y, rtol=1e-12)


@settings(max_examples=settings().max_examples // 8)
@given(seed=seeds, n_rows=st.sampled_from([10, 200, 3000]), n_classes=st.sampled_from([0, 2]))
def test_a_root_parts_categories_by_their_smoothed_means(seed, n_rows, n_classes):
    rng = np.random.default_rng(seed)
    levels = rng.integers(min(n_rows // 3, 12), size=n_rows)
    y = rng.normal(size=12)[levels] + rng.normal(size=n_rows)
    y = (y > np.median(y)) / 1 if n_classes else y
    forest = qw.RandomForestClassifier if n_classes else qw.RandomForestRegressor
    model = forest(1, bootstrap=False, max_depth=1, categorical_features=[0], min_category_rows=1)
    nodes = model.fit(levels[:, None], y).estimators_[0].tree_
    means = ((np.bincount(levels, y) + 10 * y.mean()) / (np.bincount(levels) + 10))[levels]
    left = goes_left(nodes, 0, model.schema_.encode(levels[:, None])[:, 0].astype(float))
    found = gains(np.array([left, *(means <= np.unique(means)[:, None])]), y[:, None], y * 0 + 1, 1)
    assert found[0] >= found[1:].max() * (1 - TOLERANCE)


@families
def test_a_tree_does_not_depend_on_the_trees_that_its_thread_grew_before(family):
    table, y = random_case(np.random.default_rng(3), 3000, 0)
    table = np.column_stack([table, np.arange(3000) % 300])
    for kind, target in ("Regressor", y), ("Classifier", y.argsort().argsort() // 600):
        forest = getattr(qw, family + kind)(categorical_features=[table.shape[1] - 1])
        alone, shared = (
            forest.set_params(n_estimators=5, n_jobs=n_jobs, random_state=0)
            .fit(table, target)
            .ensemble_
            for n_jobs in (1, 5)
        )
        np.testing.assert_equal(alone.trees._asdict(), shared.trees._asdict())


def test_rows_whose_weights_vanish_beside_huge_ones_leave_predictions_finite():
    table, y = np.arange(40.0)[:, None] // 2, np.arange(40.0) // 2
    model = qw.ExtraTreesRegressor(2, random_state=0).fit(table, y, np.where(y < 5, 1e300, 1e-300))
    np.testing.assert_allclose(model.predict(table[:10]), y[:10])
    assert np.isfinite(model.predict(table)).all()
