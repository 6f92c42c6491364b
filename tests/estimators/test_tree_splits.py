import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import tree as sklearn_tree
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split

import quickwood as qw

pytestmark = pytest.mark.kernels
RNG = np.random.default_rng(0)
X = RNG.normal(size=(400, 4)).astype(np.float32)
VALUES = np.exp(X[:, 0] / 2 + X[:, 1] * X[:, 2] / 3 + RNG.normal(size=400) / 3)
LABELS = np.digitize(VALUES, [0.8, 1.4])
WEIGHTS = RNG.uniform(0.5, 2, 400)
CATEGORY = 2  # The category column of the random tables.


def loss(criterion, y, weights):
    """Weight times impurity."""
    if criterion == "absolute_error":
        return min(weights @ np.abs(y - centre) for centre in y)
    mean = np.average(y, weights=weights)
    if criterion == "squared_error":
        return weights @ (y - mean) ** 2
    if criterion == "poisson":
        return weights @ (y * np.log(y / mean))
    shares = np.array([weights[y == label].sum() for label in set(y)]) / weights.sum()
    return weights.sum() * (
        1 - shares @ shares if criterion == "gini" else -shares @ np.log2(shares)
    )


def partitions(values, is_category):
    """Every mask of left rows that a split on one column can give."""
    missing, distinct = np.isnan(values), np.unique(values[~np.isnan(values)])
    if is_category:
        sizes = range(1, len(distinct) + 1)
        groups = [group for size in sizes for group in itertools.combinations(distinct, size)]
        return [np.isin(values, group) for group in groups]
    return [(values <= value) | (missing & side) for value in distinct for side in (False, True)]


def check_node(model, node, depth, matrix, y, weights, scan_is_exact):
    nodes, criterion = model.tree_, model.criterion

    def gain(left):
        if min(left.sum(), (~left).sum()) < model.min_samples_leaf:
            return -np.inf
        sides = sum(loss(criterion, y[side], weights[side]) for side in (left, ~left))
        return loss(criterion, y, weights) - sides

    assert nodes.n_node_samples[node] == len(y)
    assert nodes.weighted_n_node_samples[node] == pytest.approx(weights.sum())
    assert nodes.impurity[node] * weights.sum() == pytest.approx(
        loss(criterion, y, weights), abs=1e-9
    )
    columns = range(CATEGORY + scan_is_exact)
    gains = [gain(left) for c in columns for left in partitions(matrix[:, c], c == CATEGORY)]
    best = max(gains, default=-np.inf)
    if nodes.children_left[node] < 0:
        assert depth == model.max_depth or len(y) < model.min_samples_split or best < 1e-9
        return
    assert depth < model.max_depth and len(y) >= model.min_samples_split
    values, missing_left = matrix[:, nodes.feature[node]], bool(nodes.missing_go_to_left[node])
    if node in nodes.category_sets:
        left = np.isin(values, nodes.category_sets[node]) != missing_left
    else:
        left = np.where(np.isnan(values), missing_left, values <= nodes.threshold[node])
        lower, upper = (values[side & ~np.isnan(values)] for side in (left, ~left))
        if len(lower) and len(upper):
            assert nodes.threshold[node] == (lower.max() + upper.min()) / 2
    assert gain(left) >= max(best, 0) - 1e-9
    if not np.isnan(values).any():
        assert weights[left == missing_left].sum() >= weights.sum() / 2 - 1e-9
    for child, side in ((nodes.children_left[node], left), (nodes.children_right[node], ~left)):
        check_node(model, child, depth + 1, matrix[side], y[side], weights[side], scan_is_exact)


@pytest.mark.parametrize(
    "criterion", ["gini", "entropy", "squared_error", "absolute_error", "poisson"]
)
@settings(max_examples=25)
@given(seed=st.integers(0, 2**32 - 1), leaf=st.integers(1, 3), n_classes=st.integers(2, 3))
def test_every_split_is_the_best_that_brute_force_finds(criterion, seed, leaf, n_classes):
    rng = np.random.default_rng(seed)
    n_rows = rng.integers(4, 30)
    table = np.column_stack([rng.normal(size=n_rows), *rng.integers(0, 4, (2, n_rows))])
    table[rng.random(table.shape) < rng.choice([0, 0.25])] = np.nan
    weights = rng.uniform(0.1, 3, n_rows) if seed % 3 else np.ones(n_rows)
    classify = criterion in ("gini", "entropy")
    y = rng.integers(0, n_classes, n_rows) if classify else rng.uniform(0.1, 5, n_rows)
    model = (qw.DecisionTreeClassifier if classify else qw.DecisionTreeRegressor)(
        criterion=criterion,
        max_depth=4,
        min_samples_leaf=leaf,
        min_samples_split=rng.integers(2, 6),
        categorical_features=[CATEGORY],
    ).fit(table, y, weights)
    # Sorting the levels by mean target finds the best subset only in these cases.
    scan_is_exact = leaf == 1 and (n_classes == 2 if classify else criterion != "absolute_error")
    check_node(model, 0, 0, model.schema_.encode(table), y, weights, scan_is_exact)


@pytest.mark.parametrize("n_values", [255, 256, 257])
@pytest.mark.parametrize("gaps", [[], [np.nan]])
def test_ranks_at_the_edge_of_a_byte_keep_every_value_apart(n_values, gaps):
    column = np.array([*range(n_values), *gaps])[:, None]
    y = np.arange(len(column))
    assert_array_equal(qw.DecisionTreeRegressor().fit(column, y).predict(column), y)


def test_ties_go_to_the_first_column_and_the_lowest_threshold():
    column = np.arange(4.0)
    table = np.column_stack([column, column, -column])
    for kind in (qw.DecisionTreeClassifier, qw.DecisionTreeRegressor):
        nodes = kind(max_depth=1).fit(table, [1, 0, 0, 1]).tree_
        assert (nodes.feature[0], nodes.threshold[0]) == (0, 0.5)


def test_the_textbook_tree_on_breast_cancer():
    table, y = load_breast_cancer(return_X_y=True)
    parts = train_test_split(table, y, test_size=0.2, random_state=42, stratify=y)
    model = qw.DecisionTreeClassifier(criterion="entropy", max_depth=3, min_samples_split=20)
    nodes = model.fit(parts[0], parts[2]).tree_
    top = [0, nodes.children_left[0], nodes.children_right[0]]
    assert_array_equal(nodes.feature[top], [20, 27, 11])
    assert_allclose(nodes.threshold[top], [16.795, 0.13595, 0.47315])
    assert (model.predict(parts[1]) == parts[3]).sum() == 108


@pytest.mark.parametrize(
    ("name", "y", "options"),
    [
        ("Classifier", LABELS, {"min_impurity_decrease": 1e-4}),
        ("Classifier", LABELS, {"criterion": "log_loss", "max_leaf_nodes": 7}),
        ("Classifier", LABELS, {"class_weight": {0: 3}, "ccp_alpha": 0.01}),
        ("Classifier", np.column_stack([LABELS, X[:, 3] > 0]), {"max_depth": 3}),
        ("Regressor", VALUES, {"min_weight_fraction_leaf": 0.1}),
        ("Regressor", VALUES, {"min_samples_split": 0.3, "min_impurity_decrease": 0.004}),
        ("Regressor", VALUES, {"criterion": "absolute_error"}),
        ("Regressor", VALUES, {"criterion": "absolute_error", "max_leaf_nodes": 6}),
        ("Regressor", VALUES, {"criterion": "poisson", "ccp_alpha": 0.002}),
        ("Regressor", np.column_stack([VALUES, X[:, 3]]), {"max_leaf_nodes": 9}),
    ],
)
def test_trees_and_pruning_paths_match_scikit_learn(name, y, options):
    ours, theirs = (
        getattr(library, f"DecisionTree{name}")(min_samples_leaf=20, **options).fit(X, y, WEIGHTS)
        for library in (qw, sklearn_tree)
    )
    method = "predict_proba" if name == "Classifier" else "predict"
    for found, expected in zip(getattr(ours, method)(X), getattr(theirs, method)(X), strict=True):
        assert_allclose(found, expected, atol=1e-9)
    assert (ours.get_depth(), ours.get_n_leaves()) == (theirs.get_depth(), theirs.get_n_leaves())
    path = ours.cost_complexity_pruning_path(X, y, WEIGHTS)
    expected = theirs.set_params(ccp_alpha=0).cost_complexity_pruning_path(X, y, WEIGHTS)
    assert_allclose(path.ccp_alphas, expected.ccp_alphas, atol=1e-9)
    assert_allclose(path.impurities, expected.impurities, atol=1e-9)


@pytest.mark.parametrize("kind", [qw.DecisionTreeRegressor, qw.DecisionTreeClassifier])
def test_whole_weights_are_repeated_rows(kind):
    counts = RNG.integers(0, 4, 400)
    weighted = kind(max_depth=3).fit(X, LABELS, counts)
    repeated = kind(max_depth=3).fit(X.repeat(counts, axis=0), LABELS.repeat(counts))
    assert_array_equal(weighted.tree_.threshold, repeated.tree_.threshold)
    assert_allclose(weighted.tree_.value, repeated.tree_.value)


@pytest.mark.parametrize(
    "kind",
    [
        qw.DecisionTreeRegressor,
        qw.DecisionTreeClassifier,
        qw.RandomForestRegressor,
        qw.ExtraTreesClassifier,
    ],
)
def test_monotonic_constraints_hold(kind):
    frame = pd.DataFrame(np.where(RNG.random(X.shape) < 0.05, np.nan, X), columns=list("abcd"))
    model = kind(monotonic_cst={"a": 1, "b": -1}, random_state=0).fit(frame, VALUES > 1)
    predict = (
        (lambda rows: model.predict_proba(rows)[:, 1])
        if hasattr(model, "classes_")
        else model.predict
    )
    for change in ({"a": frame.a + 0.3}, {"b": frame.b - 0.3}):
        assert (predict(frame.assign(**change)) >= predict(frame) - 1e-12).all()


@pytest.mark.parametrize("options", [{}, {"min_samples_leaf": 20}, {"max_leaf_nodes": 30}])
def test_a_column_of_many_thin_levels_does_not_crowd_out_real_ones(options):
    rng = np.random.default_rng(0)
    table = np.column_stack([rng.normal(size=(8000, 2)), rng.integers(1000, size=8000)])
    y = table[:, 0] * table[:, 1] + table[:, 0] + rng.normal(size=8000) / 2

    def error(**declared):
        model = qw.DecisionTreeRegressor(**options, **declared).fit(table[:4000], y[:4000])
        return np.std(model.predict(table[4000:]) - y[4000:])

    assert error(categorical_features=[2]) < 1.03 * error()


@pytest.mark.parametrize("rows_a_level", [1, 2, 10])
def test_many_levels_that_decide_the_target_are_split_at_once(rows_a_level):
    rng = np.random.default_rng(0)
    level = np.arange(500).repeat(rows_a_level)
    y = rng.integers(2, size=500)[level]
    table = np.column_stack([level, rng.normal(size=len(y)) if rows_a_level > 1 else 0 * y])
    model = qw.DecisionTreeClassifier(
        categorical_features=[0], min_category_rows=min(rows_a_level, 2)
    ).fit(table, y)
    assert (model.get_depth(), model.score(table, y)) == (1, 1)


def test_a_multiway_node_answers_for_values_with_no_branch():
    frame = pd.DataFrame({"c": list("aaabbbcc"), "x": [0, 0, 1, 0, 0, 0, 0, 0]})
    model = qw.DecisionTreeClassifier(categorical_split="multiway", criterion="entropy")
    model.fit(frame, list("ppqqqqrr"))
    assert (model.get_depth(), model.get_n_leaves()) == (2, 4)
    new = pd.DataFrame({"c": ["c", "unseen", None], "x": 0})
    assert_allclose(model.predict_proba(new), [[0, 0, 1], [0.25, 0.5, 0.25], [0.25, 0.5, 0.25]])
    assert model.set_params(max_depth=1).fit(frame, list("ppqqqqrr")).get_n_leaves() == 3


@pytest.mark.kernels
def test_the_leaves_of_a_pruned_tree_hold_the_shares_of_their_rows():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 3))
    y = np.digitize(X[:, 0] + rng.normal(size=300), [-0.5, 0.5])
    alphas = qw.DecisionTreeClassifier().cost_complexity_pruning_path(X, y).ccp_alphas
    for alpha in alphas[-8:]:
        tree = qw.DecisionTreeClassifier(ccp_alpha=alpha).fit(X, y)
        leaves = tree.apply(X)
        shares = [np.eye(3)[y[leaves == leaf]].mean(axis=0) for leaf in leaves]
        np.testing.assert_allclose(tree.predict_proba(X), shares)
