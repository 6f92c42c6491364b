"""Rows in time order, where they meet huge targets, rare classes and frozen settings."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import quickwood as qw

RNG, STEPS = np.random.default_rng(0), np.arange(200)
DAYS = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=300), "a": RNG.normal(size=300)})
PAST = DAYS[:200]
SALES = 10 + PAST["a"].to_numpy() + STEPS / 20 + RNG.normal(size=200) / 10


@pytest.mark.parametrize("row", [50, 199])
@pytest.mark.parametrize("X", [DAYS, np.c_[np.arange(300), DAYS["a"]]], ids=["date", "row id"])
def test_a_huge_target_is_not_carried_into_the_future(X, row):
    y = np.where(row == STEPS, 1e7, SALES)
    model = qw.GradientBoostingRegressor(random_state=0).fit(X[:200], y)
    assert np.mean(model.predict(X[200:]) < 30) > 0.9
    assert_allclose(model.predict(X[:200]).sum(), y.sum(), rtol=1e-6)


@pytest.mark.parametrize(
    "X",
    [DAYS, DAYS[["day"]], pd.DataFrame({"id": np.arange(300), "is_odd": np.arange(300) % 2})],
    ids=["date", "date alone", "row id and a coarse column"],
)
@pytest.mark.parametrize(
    "model",
    [
        qw.GradientBoostingRegressor(),
        qw.GradientBoostingRegressor(validation="random"),
        qw.StackingRegressor(),
    ],
    ids=["auto", "random", "stack"],
)
def test_a_huge_last_target_spoils_neither_the_past_nor_the_future(model, X, tmp_path):
    y = np.where(STEPS == 199, 1e7, SALES)
    model.set_params(random_state=0).fit(X[:200], y).save(tmp_path / "model.qw")
    predicted = qw.load(tmp_path / "model.qw").predict(X)
    assert np.mean(predicted[:200] < 30) > 0.95 and np.mean(predicted[200:] < 30) > 0.9
    assert_allclose(predicted[:200].sum(), y.sum(), rtol=1e-6)


def test_a_huge_latest_target_of_a_shuffled_table_is_not_carried_into_the_future():
    rows, y = np.random.default_rng(0).permutation(200), np.where(STEPS == 199, 1e7, SALES)
    model = qw.GradientBoostingRegressor(random_state=0).fit(PAST.iloc[rows], y[rows])
    assert np.mean(model.predict(DAYS[200:]) < 30) > 0.9


@pytest.mark.parametrize("shares_trees", ["auto", True, False])
@pytest.mark.parametrize("loss", ["squared_error", "poisson"])
def test_each_of_several_targets_may_have_a_huge_value(loss, shares_trees, tmp_path):
    typical = np.c_[SALES, 20 - 3 * PAST["a"], 5 + np.abs(PAST["a"])]
    y = typical.copy()
    y[199, 0], y[50, 2] = 1e7, 1e9
    model = qw.GradientBoostingRegressor(loss=loss, shared_trees=shares_trees, random_state=0)
    model.fit(PAST, y).save(tmp_path / "model.qw")
    predicted = qw.load(tmp_path / "model.qw").predict(DAYS)
    assert_allclose(predicted[:200].sum(axis=0), y.sum(axis=0), rtol=1e-6)
    assert (np.median(np.abs(predicted[:200] - typical), axis=0) < typical.std(axis=0) / 3).all()
    assert np.mean(predicted[200:] < 40) > 0.9
    assert_allclose(model.for_target(2).predict(DAYS), predicted[:, 2])
    added = model.shap_values(DAYS).sum(axis=1) + model.expected_value_
    if loss == "squared_error":
        assert_allclose(added, predicted, atol=1e-4)


@pytest.mark.parametrize("is_rare", [STEPS < 10, STEPS > 190], ids=["early", "late"])
@pytest.mark.parametrize("n_common", [1, 2])
def test_a_stack_has_a_class_that_no_fold_holds_out(is_rare, n_common):
    y = np.where(is_rare, 0, 1 + (PAST["a"] > 0) % n_common)
    members = [("tree", qw.DecisionTreeClassifier(max_depth=3))]
    stack = qw.StackingClassifier(members, random_state=0).fit(PAST, y)
    shares = stack.predict_proba(PAST)
    assert shares.shape == (200, 1 + n_common)
    assert np.mean(shares.argmax(axis=1) == y) > 0.9


@pytest.mark.parametrize("y", [STEPS // 10, STEPS[:10]], ids=["spans", "single rows"])
def test_a_default_booster_fits_classes_that_cannot_be_held_out(y):
    X = PAST[: len(y)]
    model = qw.GradientBoostingClassifier(random_state=0).fit(X, y)
    assert model.params_["validation"] is None
    assert model.score(X, y) > 0.9
    with pytest.raises(ValueError, match="cannot split"):
        qw.GradientBoostingClassifier(early_stopping=True).fit(X, y)


@pytest.mark.parametrize(("stops", "groups"), [(True, STEPS // 5), (False, None)])
def test_frozen_settings_repeat_a_fit_whose_early_stopping_was_given(stops, groups):
    y = np.where(STEPS == 50, 1e7, SALES)
    model = qw.GradientBoostingRegressor(early_stopping=stops, random_state=0)
    model.fit(PAST, y, groups=groups)
    again = model.frozen().fit(PAST, y, groups=groups)
    assert_array_equal(again.predict(DAYS), model.predict(DAYS))


def test_a_frozen_plain_booster_takes_the_groups_that_chose_its_rounds():
    model = qw.GradientBoostingRegressor(n_estimators=300, early_stopping=True, random_state=0)
    model.fit(PAST, SALES, groups=STEPS // 5)
    again = model.frozen().fit(PAST, SALES, groups=STEPS // 5)
    plain = qw.GradientBoostingRegressor(n_estimators=model.n_iter_, random_state=0)
    assert_array_equal(again.predict(DAYS), plain.fit(PAST, SALES).predict(DAYS))
