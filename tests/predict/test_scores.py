import dataclasses

import numpy as np
import pytest
import scipy.sparse
from random_ensembles import random_ensemble, random_table, random_tree, slow_leaves
from scipy.special import softmax

from quickwood import RandomForestRegressor
from quickwood.data.cells import cells_of
from quickwood.features.lookup import Lookup
from quickwood.model.ensemble import Ensemble
from quickwood.model.trees import CATEGORICAL, MISSING_LEFT
from quickwood.predict import blend, crowns, walk
from quickwood.predict.derived import with_derived
from quickwood.predict.keyed_nodes import split_shares
from quickwood.predict.links import inverse_link
from quickwood.predict.scores import Predictor, apply, predict, predict_raw, predict_shares
from quickwood.predict.small_crowns import SmallCrownScorer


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


def blended(ensemble, table):
    predictor, out = Predictor(ensemble), np.empty((table.shape[0], ensemble.n_outputs))
    blender = blend.Blender(ensemble.trees, table.shape[1], predictor.values, predictor.totals)
    blender.score(cells_of(table), 0, 0, out)
    return out


def scored(predictor, scorer, table):
    out = np.empty((table.shape[0], len(predictor.totals.base_score)))
    scorer.score(cells_of(table), 0, 0, out)
    return out


@pytest.mark.parametrize("seed", range(16))
def test_the_sieve_zero_paths_and_crowns_of_any_size_give_the_slow_walk_bit_for_bit(seed):
    rng = np.random.default_rng(seed)
    table, width = random_table(rng, [1, 70, 600, 2100][seed % 4]), [1, 1, 2, 9][seed // 4]
    ensemble = random_ensemble(rng, table, 4, int(rng.choice([1, 30, 900])), width, max(width, 2))
    ensemble.trees.values[rng.random(ensemble.trees.values.shape) < 0.9 * (seed % 2)] = 0
    if seed % 3 == 0:  # Many distinct thresholds in one column, some of which rows equal.
        is_number = ensemble.trees.flags & CATEGORICAL == 0
        ensemble.trees.column[is_number] = 2
        choices = np.append(table[:, 2][table[:, 2] < np.inf], rng.normal(size=2000))
        ensemble.trees.threshold[is_number] = rng.choice(choices, is_number.sum())
    expected, predictor = slow_sums(ensemble, table) + ensemble.base_score, Predictor(ensemble)
    for name in ("crowns", "sieve"):
        np.testing.assert_array_equal(scored(predictor, predictor.scorer(name), table), expected)
    table[rng.random(table.shape) < 0.7 * (seed % 2)] = 0
    found = scored(predictor, predictor.scorer("zero_paths"), scipy.sparse.csr_array(table))
    expected = slow_sums(ensemble, table) + ensemble.base_score
    np.testing.assert_array_equal(found, expected)
    labels, shares = np.empty((len(table), 4), np.int32), split_shares(ensemble.trees)
    leaves = slow_leaves(ensemble, table)
    for least in (0.02, 0.3, 2):
        tops = [crowns.make_crowns(ensemble.trees, shares > least, kind) for kind in (False, True)]
        walker = predictor.scorer("walk").below(tops[True])
        np.testing.assert_array_equal(scored(predictor, walker, table), expected)
        predictor.scorer("walk", False).below(tops[False]).label(cells_of(table), 0, labels)
        np.testing.assert_array_equal(labels, leaves)


@pytest.mark.parametrize("in_registers", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_small_crowns_give_the_slow_walk_bit_for_bit(seed, in_registers):
    rng = np.random.default_rng(seed)
    table = random_table(rng, [1, 255, 257, 2100][seed % 4])
    ensemble = random_ensemble(rng, table, 9, [1, 70, 255][seed % 3], 1, 1 + seed // 6 * 2)
    predictor = Predictor(ensemble)
    scorer = SmallCrownScorer(ensemble.trees, predictor._leaves, predictor.totals, in_registers)
    expected = slow_sums(ensemble, table) + ensemble.base_score
    np.testing.assert_array_equal(scored(predictor, scorer, table), expected)


@pytest.mark.parametrize("n_thresholds", [17, 31, 32, 64, 255, 256, 700, 1023, 1500])
def test_crowns_tell_apart_close_thresholds_in_blocks_with_and_without_gaps(n_thresholds):
    rng = np.random.default_rng(n_thresholds)
    # Many of these are equal as float32.
    thresholds = 1 + rng.choice(8 * n_thresholds, n_thresholds, replace=False) * 2.0**-28
    table = np.zeros((2500, 6))
    table[:, 2] = rng.choice(thresholds, len(table)) + rng.integers(-1, 2, len(table)) * 2.0**-40
    table[1500:1510, 2], table[:2, 2] = np.nan, [-np.inf, np.inf]
    tree = random_tree(rng, table, n_thresholds, [2], 1, 0)
    tree.flags[:] &= ~np.uint8(CATEGORICAL)
    tree.threshold[:] = thresholds
    ensemble = Ensemble(tree, 6, np.zeros(1))
    predictor = Predictor(ensemble)
    found = scored(predictor, predictor.scorer("crowns"), table)
    np.testing.assert_array_equal(found, slow_sums(ensemble, table))


def test_the_deepest_crown():
    size = crowns.MAX_SPLITS
    children = np.column_stack([~np.arange(size), np.append(np.arange(1, size), ~size)])
    chain = random_tree(np.random.default_rng(0), np.zeros((1, 6)), size, [2], 1, 0)
    chain.children[:], chain.threshold[:] = children, np.arange(size)
    table = np.zeros((size + 1, 6))
    table[:, 2] = np.arange(size + 1)
    predictor = Predictor(Ensemble(chain, 6, np.zeros(1)))
    found = scored(predictor, predictor.scorer("crowns"), table)
    np.testing.assert_array_equal(found, chain.weight * chain.values[chain.leaf_value])


def test_a_forest_answers_alike_as_its_layouts_are_paid_for():
    rng = np.random.default_rng(0)
    table = rng.normal(size=(30_000, 4)).astype(np.float32)
    target = table[:, 0] * table[:, 1] + rng.normal(size=len(table))
    ensemble = RandomForestRegressor(n_estimators=12, random_state=0).fit(table, target).ensemble_
    sparse = scipy.sparse.csr_array(table)  # Which is always walked from the roots.
    expected, leaves = predict_raw(ensemble, sparse), apply(ensemble, sparse)
    for n_jobs in (1, 3, 2):
        np.testing.assert_array_equal(predict_raw(ensemble, table, n_jobs), expected)
        np.testing.assert_array_equal(apply(ensemble, table, n_jobs), leaves)
    assert (
        ensemble.layout(Predictor).methods.choose(len(table), 1, True, False).name
        == "crowns_and_walk"
    )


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
    np.testing.assert_array_equal(blended(ensemble, table), sums + ensemble.base_score)


@pytest.mark.parametrize("seed", range(12))
def test_vector_leaves_and_sparse_tables_blend_to_the_slow_walk(seed):
    rng = np.random.default_rng(seed)
    table, width = random_table(rng, int(rng.choice([1, 70, 300]))), [1, 2, 5, 9][seed % 4]
    ensemble = random_ensemble(rng, table, int(rng.integers(1, 10)), 40, width)
    expected = slow_sums(ensemble, table) + ensemble.base_score
    np.testing.assert_array_equal(blended(ensemble, table), expected)
    ensemble.trees.flags[:] &= MISSING_LEFT
    ensemble = dataclasses.replace(ensemble)
    expected = slow_sums(ensemble, table) + ensemble.base_score
    np.testing.assert_array_equal(blended(ensemble, scipy.sparse.csr_array(table)), expected)


@pytest.mark.parametrize("seed", range(12))
def test_keys_that_are_read_as_needed_give_the_slow_walk(seed, monkeypatch):
    monkeypatch.setattr(walk, "_SLOTS_A_STEP", 0)
    rng = np.random.default_rng(seed)
    table = random_table(rng, int(rng.choice([1, 70, 300])))
    ensemble = random_ensemble(rng, table, 5, 30)
    for form in [table, np.asfortranarray(table), scipy.sparse.csr_array(table)]:
        np.testing.assert_array_equal(apply(ensemble, form), slow_leaves(ensemble, table))


@pytest.mark.parametrize("n_listed", [0, 1, 8, 9, 100, 3000, 40_000])
@pytest.mark.parametrize("flags", [CATEGORICAL, CATEGORICAL | MISSING_LEFT])
def test_a_set_of_any_size_among_many_codes(n_listed, flags):
    rng, codes = np.random.default_rng(n_listed), np.arange(200_000)
    listed = np.sort(rng.choice(codes, n_listed, replace=False))
    stump = random_tree(rng, random_table(rng, 5), 1, [0], 1, 0)
    stump.flags[:] = flags
    stump = stump._replace(set_start=np.array([0, n_listed]), set_codes=listed.astype(np.int32))
    values = np.append(codes, np.nan)
    leaves = apply(Ensemble(stump, 1, np.zeros(1)), values[:, None])[:, 0]
    np.testing.assert_array_equal(leaves, np.isin(values, listed) == bool(flags & MISSING_LEFT))


@pytest.mark.parametrize(("link", "n_outputs"), [("logistic", 1), ("softmax", 3), ("softmax", 6)])
@pytest.mark.parametrize("n_rows", [1, 3000])
def test_shares_follow_from_the_raw_scores(link, n_outputs, n_rows):
    rng = np.random.default_rng(0)
    table = random_table(rng, n_rows)
    for width in {1, n_outputs}:
        ensemble = random_ensemble(rng, table, 30, 20, width, n_outputs, link=link)
        raw = predict_raw(ensemble, table)
        expected = softmax(np.hstack([0 * raw, raw]) if link == "logistic" else raw, axis=1)
        np.testing.assert_allclose(predict_shares(ensemble, table), expected, rtol=1e-12)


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
        Lookup((0,), np.array([0, 2]), np.array([10.0, 11.0]), -1.0),
        Lookup((0, 1), np.array([1, 2**32 + 2, 5 * 2**32]), np.array([1.0, 2.0, 3.0]), 9.0),
    )
    ensemble = dataclasses.replace(random_ensemble(rng, table, 1, 1), derived=derived)
    expected = np.hstack([table, [[-1, 2], [11, 9], [10, 1], [-1, 3]]])
    np.testing.assert_array_equal(with_derived(ensemble, table), expected)
    sparse = with_derived(ensemble, scipy.sparse.csr_array(table))
    np.testing.assert_array_equal(sparse.toarray(), expected)
    with pytest.raises(ValueError, match="takes 6 columns"):
        predict_raw(ensemble, table[:, :5])
