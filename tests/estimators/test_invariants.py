"""What must hold for any table and any parameters."""

import pickle

import numpy as np
import polars as pl
import pytest
from hypothesis import given, strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from random_tables import booster_options, pick, random_frame, rising_column
from scipy import sparse
from sklearn.base import clone

import quickwood as qw
from quickwood.predict.scores import predict_raw

pytestmark = pytest.mark.kernels


def random_model(rng, classify, rising):
    kind = "Classifier" if classify else "Regressor"
    options = {
        "max_depth": pick(rng, None, None, 1, 4),
        "min_samples_leaf": pick(rng, 1, 1, 3, 0.2),
        "min_weight_fraction_leaf": pick(rng, 0, 0, 0.1),
        "max_features": pick(rng, None, 1, "sqrt"),
        "min_category_rows": pick(rng, 1, 2),
        "criterion": pick(rng, "gini", "entropy") if classify else "squared_error",
    }
    rare_criteria = [] if classify else [{"criterion": "absolute_error"}, {"criterion": "poisson"}]
    options |= pick(
        rng,
        {},
        {"categorical_split": "multiway"},
        {"max_leaf_nodes": 5},
        {"ccp_alpha": 0.01},
        *rare_criteria,
    )
    family = pick(rng, "DecisionTree", "RandomForest", "ExtraTrees", "Bagging", "AdaBoost")
    if family != "Bagging" and "categorical_split" not in options:
        options["monotonic_cst"] = pick(rng, None, rising)
    if family in ("Bagging", "AdaBoost"):
        options = {"estimator": getattr(qw, f"DecisionTree{kind}")(**options)}
    if family == "Bagging":
        options |= {"max_features": 0.7, "bootstrap_features": pick(rng, False, True)}
    if family in ("RandomForest", "Bagging"):
        options |= {"oob_score": True, "max_samples": pick(rng, None, 0.3), "n_jobs": 1}
    if family != "DecisionTree":
        options["n_estimators"] = 4
    return getattr(qw, family + kind)(random_state=0, **options)


@given(seed=st.integers(0, 2**32 - 1), classify=st.booleans())
def test_every_way_to_fit_and_predict_agrees(seed, classify):
    rng = np.random.default_rng(seed)
    n_rows = pick(rng, 1, 2, 9, 70, 700)
    frame = random_frame(rng, n_rows)
    y = rng.integers(0, pick(rng, 1, 2, 3, 20), n_rows) if classify else rng.lognormal(size=n_rows)
    weights = pick(rng, np.ones(n_rows), rng.integers(0, 3, n_rows), rng.lognormal(0, 5, n_rows))
    weights[0] = 1
    rising = None if classify and y.max() > 1 else rising_column(frame[weights > 0])
    model, method = random_model(rng, classify, rising), "predict_proba" if classify else "predict"
    expected = getattr(model.fit(frame, y, weights), method)(frame)
    if classify:
        assert expected.min() >= 0
        assert_allclose(expected.sum(axis=1), 1)
    else:
        assert y.min() * (1 - 1e-6) <= expected.min() <= expected.max() <= y.max() * (1 + 1e-6)
    assert_allclose(getattr(model, method)(frame[-1:]), expected[-1:], rtol=1e-12)
    assert_array_equal(getattr(pickle.loads(pickle.dumps(model)), method)(frame), expected)

    other = clone(model).set_params(**{"n_jobs": 3} if model.n_jobs else {})
    scaled = pl.DataFrame(frame).with_columns(pl.selectors.numeric() * 4)
    assert_array_equal(getattr(other.fit(scaled, y, weights), method)(scaled), expected)


def random_booster(rng, frame, n_classes):
    loss = pick(
        rng,
        *({"loss": name} for name in ("squared_error", "absolute_error", "huber")),
        *({"loss": name} for name in ("poisson", "gamma", "tweedie")),
        {"loss": "quantile", "quantile": pick(rng, 0.01, 0.7)},
    )
    options = booster_options(rng, frame, n_classes)
    if n_classes:
        options["class_weight"] = pick(rng, None, "balanced")
        return qw.GradientBoostingClassifier(n_jobs=1, random_state=0, **options)
    return qw.GradientBoostingRegressor(n_jobs=1, random_state=0, **options, **loss)


@given(seed=st.integers(0, 2**32 - 1))
def test_every_way_to_boost_and_predict_agrees(seed, tmp_path_factory):
    rng = np.random.default_rng(seed)
    n_rows = pick(rng, 1, 2, 9, 70, 70, 700) if seed % 25 != 24 else 9000
    n_classes = pick(rng, 0, 0, 0, 0, 1, 2, 2, 3, 7)
    frame = random_frame(rng, n_rows)
    y = rng.integers(0, n_classes, n_rows) if n_classes else rng.lognormal(0, 2, n_rows)
    weights = pick(rng, np.ones(n_rows), rng.integers(0, 3, n_rows), rng.lognormal(0, 5, n_rows))
    weights[0] = 1
    model = random_booster(rng, frame[weights > 0], n_classes)
    method = "predict_proba" if n_classes else "predict"
    expected = getattr(model.fit(frame, y, weights), method)(frame)
    assert np.isfinite(expected).all()
    if n_classes:
        assert expected.min() >= 0
        assert_allclose(expected.sum(axis=1), 1)
    assert_allclose(getattr(model, method)(frame[-1:]), expected[-1:], rtol=1e-12)
    staged = [*getattr(model, f"staged_{method}")(frame[:9])][-1]
    assert_allclose(staged, expected[:9], rtol=1e-9, atol=1e-9)
    path = tmp_path_factory.getbasetemp() / "booster.qw"
    model.save(path)
    assert_array_equal(getattr(qw.load(path), method)(frame), expected)

    matrix = model.schema_.encode(frame)
    raw = predict_raw(model.ensemble_, matrix)
    assert_allclose(predict_raw(model.ensemble_, sparse.csr_array(matrix)), raw, atol=1e-9)
    explained = model.shap_values(frame[:9]).sum(axis=1) + model.expected_value_
    assert_allclose(explained.reshape(raw[:9].shape), raw[:9], atol=1e-8 * (1 + abs(raw).max()))
    for name in model.monotonic_cst or ():
        probe = frame.iloc[[0] * n_rows].assign(**{name: np.sort(frame[name])})
        steps = np.diff(getattr(model, "decision_function", model.predict)(probe))
        assert (steps[probe[name].notna()[1:]] >= 0).all()

    scaled = pl.DataFrame(frame).with_columns(pl.selectors.numeric() * 4)
    other, unit = clone(model).set_params(n_jobs=3), 1
    if model.ensemble_.link == "identity" and not model.l1_regularization:
        unit = 2.0 ** pick(rng, -600, -40, 40, 600)
    assert_array_equal(
        getattr(other.fit(scaled, y * unit, weights), method)(scaled), expected * unit
    )
