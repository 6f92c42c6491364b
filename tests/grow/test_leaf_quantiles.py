"""The quantiles that leaves take under the quantile and absolute losses."""

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import quickwood as qw
from quickwood.grow.boost.leaf_quantiles import find_quantiles
from quickwood.objectives.averages import weighted_quantile
from quickwood.predict.scores import apply
from quickwood.runtime.arrays import Floats, Int64s
from quickwood.runtime.jit import kernel


@kernel
def quantiles_of(values: Floats, weights: Int64s, levels: Floats, found: Floats) -> None:
    find_quantiles(values, weights, levels, found)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.integers(0, 2**32), st.integers(1, 300), st.sampled_from([1, 3, 1000]), st.integers(0, 4))
def test_several_levels_match_sorting(seed, size, n_distinct, heaviest):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=n_distinct)[rng.integers(n_distinct, size=size)]
    weights = rng.integers(1, heaviest + 1, size) if heaviest else None
    levels, found = np.array([0.5, 1e-9, 0.07, 0.25, 0.9, 1.0, rng.random()]), np.empty(7)
    expected = [weighted_quantile(values, weights, level) for level in levels]
    quantiles_of(values, weights << 40 if heaviest else np.zeros(0, np.int64), levels, found)
    assert_array_equal(found, expected)


@pytest.mark.parametrize("is_weighted", [False, True])
def test_each_leaf_takes_its_rows_quantile_on_any_threads(is_weighted):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(9000, 3))
    y = np.round(X[:, 0] + rng.exponential(size=9000), 2)
    weights = 1 + rng.random(9000) if is_weighted else np.ones(9000)
    options = {"loss": "quantile", "quantile": 0.8, "n_estimators": 1, "learning_rate": 1.0}
    for n_jobs in (1, 3):
        model = qw.GradientBoostingRegressor(**options, n_jobs=n_jobs).fit(X, y, weights)
        leaves, predicted = apply(model.ensemble_, X)[:, 0], model.predict(X)
        assert leaves.max() > 10
        for leaf in np.unique(leaves):
            own = leaves == leaf
            assert_allclose(predicted[own], weighted_quantile(y[own], weights[own], 0.8), 1e-12)
