import numpy as np
import pytest
from handmade import brute_force_shap, leaf, random_ensemble, random_rows, split, tree
from hypothesis import given, strategies as st
from scipy import sparse

from quickwood.explain.shap import layout as shap_layout
from quickwood.explain.shap.values import expected_values, shap_array
from quickwood.features.lookup import Lookup
from quickwood.model.ensemble import Ensemble
from quickwood.predict.derived import with_derived
from quickwood.predict.scores import predict_raw

pytestmark = pytest.mark.kernels

KINDS = [
    {},
    {"n_outputs": 3},
    {"combiner": "mean", "width": 3},
    {"combiner": "mean", "width": 2, "output_sizes": (2,)},
    {"combiner": "vote", "width": 3, "output_sizes": (3,)},
]


def assert_both_kernels_give(ensemble, rows, expected, tolerance=1e-12):
    np.testing.assert_allclose(shap_array(ensemble, rows), expected, rtol=0, atol=tolerance)
    np.testing.assert_allclose(shap_array(ensemble, rows[:3]), expected[:3], rtol=0, atol=tolerance)


@given(st.integers(0, 2**32), st.integers(1, 5), st.sampled_from(KINDS))
def test_values_are_the_shapley_values(seed, n_columns, kind):
    rng = np.random.default_rng(seed)
    ensemble, rows = random_ensemble(rng, n_columns, **kind), random_rows(rng, 37, n_columns)
    shap, expected = brute_force_shap(ensemble, rows)
    first = int(kind.get("output_sizes") == (2,))
    assert_both_kernels_give(ensemble, rows, shap[..., first:])
    np.testing.assert_allclose(expected_values(ensemble), expected[first:], atol=1e-12)


def test_a_derived_columns_value_is_shared_equally():
    rng = np.random.default_rng(0)
    rows = random_rows(rng, 20, 3)
    rows[:, 2] = rng.integers(2, size=20)
    keys = (np.arange(101)[:, None] * 2**32 + np.arange(3)).ravel()
    derived = (Lookup((0, 2), keys, rng.normal(size=len(keys)), 0.0),)
    ensemble = random_ensemble(rng, 3, derived=derived)
    shap, _ = brute_force_shap(ensemble, with_derived(ensemble, rows))
    assert shap[:, 3].any()
    shap[:, [0, 2]] += shap[:, [3]] / 2
    assert_both_kernels_give(ensemble, rows, shap[:, :3])


@pytest.mark.parametrize(("depth", "n_columns"), [(70, 5), (70, 70), (400, 300), (5000, 30)])
def test_deep_trees_add_up(depth, n_columns):
    rng = np.random.default_rng(depth)
    root = leaf(1.0)
    for level in range(depth):
        root = split(level % n_columns, 0, leaf(rng.normal(), rng.choice([1e-3, 1, 50])), root)
    ensemble = Ensemble(tree(root), n_columns, np.zeros(1))
    rows = rng.random((20, n_columns)) - np.geomspace(1e-4, 0.5, 20)[:, None]
    gap = predict_raw(ensemble, rows) - expected_values(ensemble)
    for count in (3, 20):
        np.testing.assert_allclose(
            shap_array(ensemble, rows[:count]).sum(axis=1), gap[:count], atol=1e-11
        )


@pytest.mark.parametrize("depth", [15, 25, 64, 200])
def test_columns_of_a_long_conjunction_share_equally(depth):
    root = leaf(1.0)
    for column in range(depth):
        root = split(column, 0, leaf(0.0, 2.0**column), root)
    ensemble, rows = Ensemble(tree(root), depth, np.zeros(1)), np.ones((8, depth))
    assert_both_kernels_give(ensemble, rows, np.full((8, depth, 1), (1 - 0.5**depth) / depth))


def test_threads_parts_and_formats_change_nothing(monkeypatch):
    monkeypatch.setattr(shap_layout, "_PART_SPLITS", 20)
    rng = np.random.default_rng(1)
    ensemble, rows = random_ensemble(rng, 4, "mean", 3, depth=6), random_rows(rng, 300, 4)
    values = shap_array(ensemble, rows, 1)
    assert len(ensemble.layout(shap_layout.shap_layout).parts) > 1
    np.testing.assert_allclose(values, brute_force_shap(ensemble, rows)[0], atol=1e-12)
    frozen = np.asfortranarray(rows)
    frozen.flags.writeable = False
    for matrix in (frozen, sparse.csc_array(rows)):
        np.testing.assert_array_equal(shap_array(ensemble, matrix, 7), values)
        np.testing.assert_array_equal(
            shap_array(ensemble, matrix[:2], 3), shap_array(ensemble, rows[:2], 1)
        )
    assert shap_array(ensemble, rows[:0]).shape == (0, 4, 3)
