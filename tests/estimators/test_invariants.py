"""What must hold for any table and any parameters."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

import quickwood as qw

pytestmark = pytest.mark.kernels


def pick(rng, *options):
    return options[rng.integers(len(options))]


def random_frame(rng, n_rows):
    def column():
        values = pick(
            rng,
            rng.normal(size=n_rows) * 10.0 ** rng.integers(-200, 200),
            rng.integers(0, pick(rng, 1, 2, 5, 300), n_rows),
            rng.choice([-np.inf, -0.0, 0.0, 1.0, np.inf], n_rows),
            rng.integers(0, pick(rng, 2, 6, 400), n_rows).astype(str),
        )
        return pd.Series(values).mask(rng.random(n_rows) < pick(rng, 0, 0, 0.2, 0.95))

    return pd.DataFrame({f"c{index}": column() for index in range(rng.integers(1, 6))})


def random_model(rng, classify):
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
    frame, model = random_frame(rng, n_rows), random_model(rng, classify)
    y = rng.integers(0, pick(rng, 1, 2, 3, 20), n_rows) if classify else rng.lognormal(size=n_rows)
    weights = pick(rng, np.ones(n_rows), rng.integers(0, 3, n_rows), rng.lognormal(0, 5, n_rows))
    weights[0] = 1
    method = "predict_proba" if classify else "predict"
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
