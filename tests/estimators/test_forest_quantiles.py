"""Forests' intervals cover what they say, and constraints hold for every kind of prediction."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import quickwood as qw
from quickwood.grow.quantile_forest import correction

pytestmark = pytest.mark.kernels
seeds = pytest.mark.parametrize("seed", range(3))
forests = pytest.mark.parametrize("forest", [qw.RandomForestRegressor, qw.ExtraTreesRegressor])
SIGNS = [1, -1, 0]


def wavy_table(seed, n_rows):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 3))
    noise = rng.normal(size=n_rows) * np.exp(X[:, 2] / 2)
    return X, X[:, 0] + np.sin(3 * X[:, 0]) - X[:, 1] + noise


def assert_monotone(predict):
    rows = wavy_table(7, 8)[0]
    for column in (0, 1):
        probes = rows.repeat(60, axis=0)
        probes[:, column] = np.tile([-np.inf, *np.linspace(-3, 3, 58), np.inf], 8)
        steps = np.diff(np.reshape(predict(probes), (8, 60, -1)), axis=1) * SIGNS[column]
        assert steps.min() >= 0 < steps.max()


@forests
@pytest.mark.parametrize(("signs", "seed"), [(None, 0), (None, 1), (None, 2), (SIGNS, 0)])
def test_intervals_cover_what_they_say(forest, signs, seed):
    # Extra trees are corrected on a fifth of the rows, and 600 of them leave an error of 0.012.
    n_rows, n_trees = (9000, 30) if forest is qw.ExtraTreesRegressor else (3000, 60)
    (X, y), (new, truth) = wavy_table(seed, n_rows), wavy_table(9, 3000)
    model = forest(n_trees, quantiles=True, monotonic_cst=signs, random_state=seed, n_jobs=1)
    model.fit(X, y)
    low, high = model.predict_quantiles(new, [0.05, 0.95]).T
    assert np.mean((low <= truth) & (truth <= high)) == pytest.approx(0.9, abs=0.025)


@pytest.mark.parametrize("spread", [0.5, 2])
def test_a_wrong_spread_is_corrected(spread):
    truth = (np.arange(2000) + 0.5) / 1000 - 1

    def predicted(levels):
        return np.tile(spread * (2 * levels - 1), (2000, 1))

    levels, shifts = correction(predicted, truth, np.ones(2000))
    corrected = predicted(levels)[0] + shifts
    assert_allclose(corrected[1:-1], np.linspace(-1, 1, 201)[1:-1], atol=0.03)
    assert np.diff(corrected).min() >= 0


@pytest.mark.parametrize("n_zeros", [203, 297, 803, 948])
def test_no_quantile_changes_where_ties_account_for_the_coverage(n_zeros):
    def predicted(levels):
        return np.tile(1.0 * (levels > n_zeros / 1000), (1000, 1))

    found = correction(predicted, 1.0 * (np.arange(1000) >= n_zeros), np.ones(1000))
    assert_allclose(predicted(found.levels), predicted(np.linspace(0, 1, 201)))
    assert not found.shifts.any()


@seeds
@forests
def test_quantiles_obey_monotonic_constraints(forest, seed, tmp_path):
    X, y = wavy_table(seed, 300)
    model = forest(8, quantiles=True, monotonic_cst=SIGNS, random_state=seed).fit(X, y)
    levels = [0, 0.05, 0.5, 0.95, 1]
    assert_monotone(lambda rows: model.predict_quantiles(rows, levels))
    predicted = model.predict_quantiles(X, levels)
    assert np.diff(predicted).min() >= 0
    assert y.min() <= predicted.min() < predicted.max() <= y.max()
    model.save(tmp_path / "model.qw")
    assert_array_equal(qw.load(tmp_path / "model.qw").predict_quantiles(X, levels), predicted)


@seeds
def test_every_way_to_combine_trees_obeys_monotonic_constraints(seed):
    X, y = wavy_table(seed, 300)
    options = {"monotonic_cst": SIGNS, "random_state": seed}
    for model in (
        qw.DecisionTreeRegressor(criterion="absolute_error", ccp_alpha=1e-3, **options),
        qw.RandomForestRegressor(6, aggregation="median", **options),
        qw.ExtraTreesRegressor(6, max_leaf_nodes=40, **options),
        qw.BaggingRegressor(qw.DecisionTreeRegressor(**options), max_features=2),
        qw.AdaBoostRegressor(qw.DecisionTreeRegressor(max_depth=5, **options), n_estimators=9),
    ):
        assert_monotone(model.set_params(random_state=seed).fit(X, y).predict)
    for model in (
        qw.RandomForestClassifier(6, aggregation="vote", **options),
        qw.ExtraTreesClassifier(6, class_weight={0: 1, 1: 3}, **options),
        qw.AdaBoostClassifier(qw.DecisionTreeClassifier(max_depth=3, **options), n_estimators=9),
    ):
        model.set_params(random_state=seed).fit(X, (y > 0).astype(int))
        assert_monotone(model.predict)
        assert_monotone(lambda rows, model=model: model.predict_proba(rows) * [-1, 1])


@forests
def test_targets_at_the_ends_of_the_floats_are_corrected_and_saved(forest, tmp_path):
    X, y = wavy_table(0, 1200)
    forest(5, quantiles=True, random_state=0).fit(X, np.sign(y) * 1e308).save(tmp_path / "model.qw")
    assert np.abs(qw.load(tmp_path / "model.qw").predict_quantiles(X, [0.05, 0.95])).max() == 1e308


def test_a_warm_start_cannot_add_a_constraint():
    X, y = wavy_table(0, 50)
    model = qw.RandomForestRegressor(2, warm_start=True, monotonic_cst=[1, 0, 0]).fit(X, y)
    model.set_params(n_estimators=3).fit(X, y)
    with pytest.raises(ValueError, match="cannot add to monotonic_cst"):
        model.set_params(n_estimators=4, monotonic_cst=SIGNS).fit(X, y)


def test_an_interval_that_often_ends_on_a_cap_covers_what_it_says():
    centres, noise = np.meshgrid(np.linspace(0, 4, 40), (np.arange(400) + 0.5) / 400)
    centres, truth = centres.ravel(), np.minimum(centres + noise, 4.4).ravel()

    def predicted(levels):
        return np.minimum(centres[:, None] + levels, 4.4)

    found = correction(predicted, truth, np.ones(len(truth)))
    raw, corrected = predicted(np.linspace(0, 1, 201)), predicted(found.levels) + found.shifts
    assert np.mean(truth <= raw[:, 180]) > 0.912
    assert np.mean(truth <= corrected[:, 180]) == pytest.approx(0.9, abs=0.006)


def test_trees_that_left_a_row_out_stand_for_the_whole_forest():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(30_000, 4))
    y = X[:, 0] + rng.normal(size=30_000)
    model = qw.RandomForestRegressor(40, quantiles=True, random_state=0).fit(X[:10_000], y[:10_000])
    low, high = model.predict_quantiles(X[10_000:], [0.1, 0.9]).T
    assert np.mean((low <= y[10_000:]) & (y[10_000:] <= high)) == pytest.approx(0.8, abs=0.02)
