"""Boosted trees and their histograms against plain NumPy."""

import dataclasses
import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from plain_booster import PlainBooster
from scipy import sparse

import quickwood as qw
from quickwood.data.binning import choose_bins
from quickwood.data.bins import bin_table
from quickwood.grow.boost import allocation, engine, loss_rows, sums
from quickwood.grow.boost.state import Rules
from quickwood.objectives.squared_error import SquaredError
from quickwood.predict.scores import predict_raw

LOSS_PARAMETERS = {"huber": {"huber_delta": 1}, "quantile": {"quantile": 0.75}}


def few_values(n_rows, n_values=6):
    rng = np.random.default_rng(n_rows)
    X = rng.integers(n_values, size=(n_rows, 3)) * (6 / n_values)
    signal = np.sin(X[:, 0]) + X[:, 1] * X[:, 2] / 9 + rng.normal(size=n_rows) / 2
    X[rng.random(n_rows) < 0.15, 1] = np.nan
    return X, signal, rng.uniform(1, 3, n_rows)


def assert_matches(plain, X, y, weights, **options):
    kind = qw.GradientBoostingClassifier if y.dtype.kind == "i" else qw.GradientBoostingRegressor
    options |= dataclasses.asdict(plain) | LOSS_PARAMETERS.get(plain.loss, {})
    model, plain = kind(random_state=0, **options).fit(X, y, weights), plain.fit(X, y, weights)
    for nodes, expected in zip(model.apply(X).reshape(len(X), -1).T, plain.trees, strict=True):
        found = [np.flatnonzero(nodes == node) for node in np.unique(nodes)]
        assert sorted(map(tuple, found)) == sorted(map(tuple, expected))
    assert_allclose(predict_raw(model.ensemble_, X), plain.raw, atol=1e-3)
    trees = model.ensemble_.trees
    assert_allclose(np.sort(trees.gain), np.sort(plain.gains), rtol=0.01)
    assert trees.leaf_rows.sum() == len(X) * len(plain.trees)
    assert_allclose(trees.leaf_weight.sum(), weights.sum() * len(plain.trees))


@pytest.mark.parametrize(
    "loss", ["squared_error", "huber", "quantile", "poisson", "gamma", "tweedie"]
)
def test_regression_trees_match(loss):
    X, signal, weights = few_values(400)
    assert_matches(PlainBooster(loss), X, np.exp(signal / 2), weights)


@pytest.mark.parametrize("edges", [[0.5], [0, 1]])
def test_classification_trees_match(edges):
    X, signal, weights = few_values(400)
    assert_matches(PlainBooster("log_loss"), X, np.digitize(signal, edges), weights)


@pytest.mark.parametrize(
    "limits",
    [
        {"max_depth": 2},
        {"min_samples_leaf": 70},
        {"min_child_weight": 150},
        {"l1_regularization": 20, "l2_regularization": 5},
        {"l2_regularization": 100},
        {"max_leaf_nodes": 20, "min_samples_leaf": 5},
    ],
    ids=str,
)
def test_limits_and_penalties_match(limits):
    assert_matches(PlainBooster("squared_error", **limits), *few_values(400))


def test_nodes_too_large_to_pack_match():
    assert_matches(PlainBooster("squared_error", 2), *few_values(3 * sums.NARROW_ROWS))


def test_weights_of_many_magnitudes_match():
    X, y, weights = few_values(400)
    weights[:2] = 1e5
    assert_matches(PlainBooster("squared_error"), X, y, weights)


def test_more_than_255_bins_match():
    assert_matches(PlainBooster("squared_error", 1, 0.3, 3), *few_values(900, 400), max_bins=400)


def test_a_category_split_is_the_best_of_all_sets():
    rng = np.random.default_rng(0)
    level = np.arange(700) % 7
    y = rng.normal(size=7)[level] + rng.normal(size=700)
    model = qw.GradientBoostingRegressor(
        n_estimators=1, learning_rate=1, max_depth=1, categorical_features=[0]
    )
    model.fit(level[:, None], y)
    sides = [np.isin(level, s) for n in (1, 2, 3) for s in itertools.combinations(range(7), n)]
    fits = [np.where(left, y[left].mean(), y[~left].mean()) for left in sides]
    best = min(fits, key=lambda fit: np.var(y - fit))
    assert_allclose(model.predict(level[:, None]), best, atol=1e-3)


def test_a_threshold_is_in_the_middle_of_its_nodes_gap():
    X = np.array([[0, 0], [0, 9], *([1, value] for value in range(10))] * 30, float)
    y = np.where(X[:, 0], 100, X[:, 1])
    trees = qw.GradientBoostingRegressor(n_estimators=1).fit(X, y).ensemble_.trees
    assert trees.threshold.tolist() == [0.5, 4.5]


def mostly_zero(n_rows, n_columns):
    rng = np.random.default_rng(1)
    X = rng.normal(size=(n_rows, n_columns)).round(1) * (rng.random((n_rows, n_columns)) < 0.06)
    y = X[:, :9].sum(axis=1) + rng.normal(size=n_rows) / 5
    X[rng.random(X.shape) < 0.005] = np.nan
    return X, y


@pytest.mark.parametrize(("n_rows", "heaviest"), [(300, 1), (20_000, 1), (300, 1e6)])
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("n_threads", [1, 3])
def test_the_root_histogram_holds_exact_running_sums(n_rows, heaviest, container, n_threads):
    X, y = mostly_zero(n_rows, 43)
    weights = np.append(heaviest, np.ones(n_rows - 1))
    binning = choose_bins(X, weights, np.zeros(43), np.full(43, 255), 1)
    table, loss = bin_table(binning, [container(X)], 1), SquaredError()
    problem = loss_rows.make_loss_rows(loss, y, weights, None, np.zeros((1, n_rows)), 1.0)
    work = allocation.make_engine(table, problem, Rules(min_leaf_rows=n_rows), n_threads)
    engine.work_on_trees(work, 0, np.ones(1, np.int64), 0, engine.TREES_ONLY)

    progress, planes = work.tree.progress[0], work.rows.packed.reshape(3, -1)[:, :n_rows]
    assert progress["is_precise"] == (heaviest > 1)
    amounts = planes if progress["is_precise"] else sums.unpack(planes[0])
    assert np.abs(amounts[0] + y * weights / progress["gradient_quantum"]).max() < 1
    assert np.abs(amounts[1] - weights / progress["hessian_quantum"]).max() < 1
    found = work.histograms.reshape(-1, 3, work.histogram_size // 3)[
        work.tree.nodes["histogram"][0]
    ]
    if n_rows <= sums.NARROW_ROWS and heaviest == 1:
        found = sums.unpack(found[0])
    for index, column in enumerate(table.columns):
        marks = binning.marks[binning.start[index] : binning.start[index + 1]]
        bins = np.searchsorted(marks, X[:, index])
        for plane, amount in zip(found, amounts, strict=True):
            expected = [amount[bins <= last].sum() for last in range(len(marks) + 1)]
            assert_array_equal(plane[column["slot"] :][: len(expected)], expected)


@pytest.mark.parametrize(
    ("n_classes", "options"),
    [
        (0, {"subsample": 0.7, "max_features": 0.5, "colsample_bytree": 0.9}),
        (0, {"loss": "absolute_error", "monotonic_cst": [1] + [0] * 39}),
        (2, {"early_stopping": True, "max_bins": 9}),
        (7, {"max_leaf_nodes": 5}),
    ],
)
def test_threads_storage_and_spare_memory_change_no_bit(n_classes, options, monkeypatch):
    X, y = mostly_zero(10_000, 40)
    kind = qw.GradientBoostingClassifier if n_classes else qw.GradientBoostingRegressor
    y = y.argsort().argsort() * n_classes // len(y) if n_classes else y

    def trees(table, n_jobs):
        model = kind(n_estimators=2, n_jobs=n_jobs, random_state=0, **options)
        return tuple(model.fit(table, y, 1 + np.arange(len(y)) % 3).ensemble_.trees)

    expected = trees(X, 1)
    for table, n_jobs in [(X, 2), (X, 7), (sparse.csr_array(X), 1), (sparse.csc_matrix(X), 7)]:
        assert_equal(trees(table, n_jobs), expected)
    monkeypatch.setattr(allocation, "_HISTOGRAM_BYTES", 0)
    assert_equal(trees(X, 2), expected)


@pytest.mark.parametrize(
    "options",
    [
        {"max_leaf_nodes": 200, "min_samples_leaf": 1},
        {"max_leaf_nodes": None, "max_depth": 7},
        {"max_features": 0.5, "colsample_bytree": 0.8, "subsample": 0.7},
        {"interaction_cst": [[0, 1, 4], [2, 3]]},
        {"loss": "absolute_error", "monotonic_cst": [1, -1, 0, 0, 0]},
    ],
    ids=str,
)
def test_small_nodes_that_threads_expand_ahead_of_their_turn_change_no_bit(options):
    rng = np.random.default_rng(0)
    X = np.c_[rng.normal(size=(12_000, 4)), rng.integers(90, size=12_000)]
    y = X[:, 0] * X[:, 2] - X[:, 1] + np.sin(X[:, 4]) + rng.normal(size=len(X))
    X[rng.random(X.shape) < 0.05] = np.nan
    options = {"max_leaf_nodes": 63, "n_estimators": 4, "categorical_features": [4], **options}

    def trees(n_jobs):
        model = qw.GradientBoostingRegressor(n_jobs=n_jobs, random_state=0, **options)
        return tuple(model.fit(X, y, 1 + np.arange(len(y)) % 3).ensemble_.trees)

    expected = trees(1)
    for n_jobs in (2, 3, 7):
        assert_equal(trees(n_jobs), expected)
