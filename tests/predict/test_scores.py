import dataclasses

import numpy as np
import pytest
import scipy.sparse
from random_ensembles import random_ensemble, random_table, slow_leaves

from quickwood.data.cells import cells_of
from quickwood.model.ensemble import CategoryLookup
from quickwood.predict import blend
from quickwood.predict.derived import with_derived
from quickwood.predict.links import inverse_link
from quickwood.predict.scores import apply, predict, predict_raw


def leaf_values(ensemble, table):
    """Shape (rows, trees, width)."""
    trees = ensemble.trees
    first_leaf = trees.split_start[:-1] + np.arange(ensemble.n_trees)
    return trees.values[trees.leaf_value[first_leaf + slow_leaves(ensemble, table)]]


def slow_sums(ensemble, table):
    values, trees = leaf_values(ensemble, table), ensemble.trees
    sums = np.zeros((len(table), ensemble.n_outputs))
    for tree, output in enumerate(trees.output):
        sums[:, output : output + values.shape[2]] += trees.weight[tree] * values[:, tree]
    return sums


@pytest.mark.parametrize("seed", range(25))
def test_every_path_gives_the_slow_walk_bit_for_bit(seed):
    rng = np.random.default_rng(seed)
    table = random_table(rng, int(rng.choice([1, 3, 70, 300])))
    ensemble = random_ensemble(rng, table, 6, int(rng.choice([1, 20, 255])), 1, seed % 3 + 1)
    sums = slow_sums(ensemble, table)
    np.testing.assert_array_equal(apply(ensemble, table), slow_leaves(ensemble, table))
    strided = np.repeat(table, 2, axis=0)[::2]
    for form in [table, np.asfortranarray(table), strided, scipy.sparse.csr_array(table)]:
        np.testing.assert_array_equal(predict_raw(ensemble, form), sums + ensemble.base_score)
    np.testing.assert_array_equal(predict_raw(ensemble, table[:1]), sums[:1] + ensemble.base_score)
    blended, blender = (
        np.zeros_like(sums),
        blend.Blender(ensemble.trees, ensemble.trees.values, table.shape[1]),
    )
    blender.run(0, len(table), cells_of(table), blended)
    np.testing.assert_array_equal(blended, sums)


def test_a_column_with_many_thresholds_on_many_threads():
    rng = np.random.default_rng(0)
    table = random_table(rng, 40_000)
    ensemble = random_ensemble(np.random.default_rng(3), table, 40, 255)
    trees = ensemble.trees
    trees.column[:], trees.threshold[:] = 2, rng.normal(size=len(trees.column))
    trees.flags[:] &= 1
    with np.errstate(over="ignore"):
        table = table.astype(np.float32)
    scores = predict_raw(ensemble, table, 7)
    np.testing.assert_array_equal(scores, predict_raw(ensemble, scipy.sparse.csr_array(table), 3))
    np.testing.assert_array_equal(
        scores[:50], slow_sums(ensemble, table[:50]) + ensemble.base_score
    )


@pytest.mark.parametrize("width", [1, 2, 5])
def test_combiners(width):
    rng = np.random.default_rng(width)
    table = random_table(rng, 60)
    ensemble = random_ensemble(rng, table, 8, 300, width, output_sizes=(width,))
    values, weight = leaf_values(ensemble, table), ensemble.trees.weight
    votes = values == values.max(axis=2, keepdims=True)
    expected = {
        "mean": np.average(values, axis=1, weights=weight),
        "vote": np.average(votes, axis=1, weights=weight),
        "median": np.median(values, axis=1),
        "weighted_median": np.quantile(values, 0.5, axis=1, weights=weight, method="inverted_cdf"),
    }
    for combiner, wanted in expected.items():
        model = dataclasses.replace(ensemble, combiner=combiner)
        np.testing.assert_allclose(predict_raw(model, table), wanted + ensemble.base_score)


def test_links_stay_finite():
    raw = np.array([[-1e4, 0.0, 1e4]])
    np.testing.assert_allclose(inverse_link("logistic", raw), [[0, 0.5, 1]], atol=1e-290)
    np.testing.assert_allclose(inverse_link("softmax", raw), [[0, 0, 1]], atol=1e-290)
    rng = np.random.default_rng(0)
    table = random_table(rng, 5)
    ensemble = random_ensemble(rng, table, 2, 3, link="exp")
    np.testing.assert_allclose(predict(ensemble, table), np.exp(predict_raw(ensemble, table)))


def test_derived_columns_are_looked_up():
    rng = np.random.default_rng(0)
    table = np.zeros((4, 6))
    table[:, :2] = [[0, 1], [1, 1], [np.nan, 0], [4, np.nan]]
    derived = (
        CategoryLookup((0,), np.array([0, 2]), np.array([10.0, 11.0]), -1.0),
        CategoryLookup((0, 1), np.array([1, 2**32 + 2, 5 * 2**32]), np.array([1.0, 2.0, 3.0]), 9.0),
    )
    ensemble = dataclasses.replace(random_ensemble(rng, table, 1, 1), derived=derived)
    expected = np.hstack([table, [[-1, 2], [11, 9], [10, 1], [-1, 3]]])
    np.testing.assert_array_equal(with_derived(ensemble, table), expected)
    sparse = with_derived(ensemble, scipy.sparse.csr_array(table))
    np.testing.assert_array_equal(sparse.toarray(), expected)
    with pytest.raises(ValueError, match="takes 6 columns"):
        predict_raw(ensemble, table[:, :5])
