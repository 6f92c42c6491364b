"""The additive model that a default booster may start from."""

import numpy as np
import pandas as pd
import pytest
from handmade import brute_force_shap
from mixed_tables import onnx_outputs, scores
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LinearRegression, LogisticRegression

import quickwood as qw
from quickwood.explain.shap.values import shap_array
from quickwood.grow.additive import CurveTable, curved_columns
from quickwood.grow.boost.problem import Problem
from quickwood.grow.boost.state import Rules
from quickwood.model.ensemble import Ensemble
from quickwood.model.files.ensemble import check_ensemble
from quickwood.objectives.log_loss import log_loss
from quickwood.objectives.quantile import Quantile
from quickwood.objectives.squared_error import SquaredError
from quickwood.predict.links import inverse_link
from quickwood.predict.scores import predict_raw

RNG = np.random.default_rng(0)
X = RNG.integers(20, size=(3000, 4)) * 1.0
SIGNAL = (X[:, :3] - 10) @ [0.2, -0.1, 0.05]


def problem_of(matrix, targets, objective=None, n_levels=0, weights=1.0):
    n_levels = np.zeros(matrix.shape[1], np.int32) + n_levels
    weights = np.ones(len(matrix)) * weights
    return Problem([matrix], n_levels, targets * 1.0, weights, objective or SquaredError(), 255, 1)


def fitted(problem, bend=0.0, shares_trees=True):
    """The model as trees, and the scores that a booster would start from."""
    objective, n_columns = problem.objective, len(problem.n_levels)
    base = objective.first_scores(problem.targets, problem.weights, None)
    first = np.repeat(base[:, None], len(problem.targets), axis=1)
    table = CurveTable(problem, np.arange(n_columns))
    curves = table.fit(np.arange(len(problem.targets)), first, bend)
    trees = table.trees(curves, shares_trees, 1.0)
    return Ensemble(trees, n_columns, base, link=objective.link), (first + table.scores(curves)).T


def test_lines_are_those_of_weighted_least_squares():
    weights = RNG.uniform(0.2, 2, 3000) * (1 + X[:, 0])
    y = SIGNAL + 0.01 * X[:, 0] ** 2 + RNG.normal(size=3000) / 4
    _, raw = fitted(problem_of(X, y, weights=weights))
    assert_allclose(raw[:, 0], LinearRegression().fit(X, y, weights).predict(X), atol=0.02)


@pytest.mark.parametrize("cuts", [[0], [-1, 1]])
def test_lines_of_classes_are_those_of_logistic_regression(cuts):
    y = np.digitize(SIGNAL + RNG.logistic(size=3000), cuts)
    ensemble, raw = fitted(problem_of(X, y, log_loss(len(cuts) + 1)))
    expected = LogisticRegression(max_iter=500).fit(X, y).predict_proba(X)
    assert_allclose(inverse_link(ensemble.link, raw), expected[:, -raw.shape[1] :], atol=0.02)


def test_only_bent_curves_follow_a_wave():
    y = np.cos(X[:, 0] / 3)
    errors = [np.std(fitted(problem_of(X, y), bend)[1][:, 0] - y) for bend in (0.0, 1.0)]
    assert errors[0] > 0.6 and errors[1] < 0.1


def test_noise_gets_flat_curves():
    noise = np.random.default_rng(1).normal(size=(300, 41))
    assert fitted(problem_of(noise[:, 1:], noise[:, 0]), 1.0)[1].std() < 0.15


@pytest.mark.parametrize("shares_trees", [True, False])
def test_the_trees_give_the_scores_of_any_kind_of_column(shares_trees):
    table = np.column_stack([X[:, :2], RNG.integers(100, size=3000), np.full(3000, np.nan)])
    y = np.digitize(SIGNAL + table[:, 2] % 2, [0, 1])
    table[:, 0] += RNG.random(3000)
    table[::7, 0], table[::11, 1], table[::13, 2] = np.nan, np.nan, np.nan
    table[1:5, 0] = np.inf, -np.inf, 1e308, -1e308
    problem = problem_of(table, y, log_loss(3), [0, 20, 100, 0])
    ensemble, raw = fitted(problem, 1.0, shares_trees)
    check_ensemble(ensemble, problem.n_levels)
    assert_allclose(predict_raw(ensemble, table), raw, atol=1e-5)
    assert_array_equal(np.unique(ensemble.trees.column), [0, 1, 2])
    assert (raw.argmax(axis=1) == y).mean() > 0.7


def test_constrained_columns_and_other_losses_get_no_curve():
    problem, rules = problem_of(X, SIGNAL), Rules(direction=np.array([0, 1, 0, 0], np.int8))
    assert_array_equal(curved_columns(problem, rules.with_groups([[0, 1], [3]])), [0, 3])
    assert not len(curved_columns(problem_of(X, SIGNAL, Quantile(0.5)), Rules()))


def linear_table(n_rows):
    rng = np.random.default_rng(n_rows)
    frame = pd.DataFrame(rng.normal(size=(n_rows, 12))).add_prefix("x")
    signal = frame.sum(axis=1)
    frame["town"] = rng.choice(list("abcd"), n_rows)
    return frame, signal + (frame["town"] == "a") + rng.normal(size=n_rows)


def test_a_default_booster_gains_from_it_and_stays_one_model(tmp_path):
    (frame, y), (new, truth) = linear_table(600), linear_table(1000)
    model = qw.GradientBoostingRegressor(random_state=0).fit(frame, y)
    limited = qw.GradientBoostingRegressor(random_state=0, max_leaf_nodes=10).fit(frame, y)
    assert np.diff(limited.ensemble_.trees.split_start).max() < 10
    assert model.score(new, truth) > max(0.9, limited.score(new, truth) + 0.02)
    assert len(model.validation_score_) > model.n_iter_ == model.params_["n_estimators"]

    new.loc[::5, "x0"], new.loc[::7, "town"] = np.nan, "unknown"
    expected = scores(model, new)
    model.save(tmp_path / "model.qw")
    again = qw.load(tmp_path / "model.qw").frozen().set_params(n_jobs=3).fit(frame, y)
    assert_array_equal(scores(again, new), expected)
    assert_allclose(onnx_outputs(qw.to_onnx(model), new)[-1], expected, atol=1e-12)
    explained = model.shap_values(new).sum(axis=1) + model.expected_value_
    assert_allclose(explained, expected.ravel(), atol=1e-9)


def test_shap_values_of_curves_are_the_shapley_values():
    ensemble, _ = fitted(problem_of(X, SIGNAL), 1.0)
    rows = np.where(RNG.random((9, 4)) < 0.3, np.nan, X[:9])
    assert_allclose(shap_array(ensemble, rows), brute_force_shap(ensemble, rows)[0], atol=1e-9)
