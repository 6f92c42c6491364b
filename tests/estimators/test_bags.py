"""How weights and copies of rows reach the members of forests and bagging."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import ensemble
from sklearn.neighbors import KNeighborsClassifier

import quickwood as qw
from quickwood.grow.bags import Bags, capped_weights

pytestmark = pytest.mark.kernels
seeds = pytest.mark.parametrize("seed", range(3))


def noisy_table(seed, n_rows, shift=0.0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 4))
    return X, (X[:, 0] + 1.5 * rng.normal(size=n_rows) > shift).astype(int)


@seeds
@pytest.mark.parametrize("family", ["RandomForestClassifier", "BaggingClassifier"])
def test_weights_move_predictions_as_far_as_in_scikit_learn(family, seed):
    (X, y), (new, _) = noisy_table(seed, 800, shift=2), noisy_table(seed + 9, 800)
    weights = np.where(y, 100.0, 1.0)
    ours = getattr(qw, family)(n_estimators=40, random_state=seed)
    assert ours.fit(X, y).predict(new).mean() < 0.1
    # Rows repeated by weight, with bags as large as the table, are drawn by weight in any version.
    theirs = getattr(ensemble, family)(n_estimators=40, max_samples=800, random_state=seed)
    theirs.fit(X.repeat(weights.astype(int), axis=0), y.repeat(weights.astype(int)))
    share = ours.fit(X, y, weights).predict(new).mean()
    assert share == pytest.approx(theirs.predict(new).mean(), abs=0.08)
    assert share > 0.45


def test_class_weights_are_sample_weights():
    X, y = noisy_table(0, 300, shift=2)
    by_class = qw.RandomForestClassifier(5, class_weight={0: 1, 1: 9}, random_state=0).fit(X, y)
    by_row = qw.RandomForestClassifier(5, random_state=0).fit(X, y, 1 + 8 * y)
    assert_array_equal(by_class.predict_proba(X), by_row.predict_proba(X))


@seeds
@pytest.mark.parametrize("heavy", [1e6, 1e300])
def test_a_heavy_row_keeps_its_weight_and_crowds_no_others_out(heavy, seed):
    X, y = noisy_table(seed, 2500)
    weights = np.append(heavy, np.ones(2499))
    model = qw.RandomForestRegressor(20, max_depth=1, random_state=seed).fit(X, y + 0.5, weights)
    for tree, drawn in zip(model.estimators_, model.estimators_samples_, strict=True):
        assert len(set(drawn)) > 0.6 * 2500
        if 0 in drawn:
            assert tree.tree_.value[0, 0, 0] == pytest.approx(y[0] + 0.5, abs=0.01)


@seeds
def test_a_heavy_row_crowds_no_others_out_of_resampled_rows(seed):
    X, y = noisy_table(seed, 2500)
    weights = np.append(1e6, np.ones(2499))
    boosted = qw.AdaBoostRegressor(n_estimators=1, random_state=seed).fit(X, y, weights)
    assert boosted.estimators_[0].tree_.n_node_samples[0] > 0.6 * 2500
    for family in (qw.BaggingClassifier, qw.AdaBoostClassifier):
        model = family(KNeighborsClassifier(), n_estimators=1, random_state=seed)
        member = model.fit(X, y, weights).estimators_[0]
        assert np.mean(member.kneighbors(X, 1)[0] == 0) > 0.45


@seeds
def test_capped_weights_have_the_largest_cap_that_keeps_the_share(seed):
    weights = np.random.default_rng(seed).lognormal(0, 4, 10_000)
    capped = capped_weights(weights)
    assert capped.max() == pytest.approx(0.02 * capped.sum())
    assert_allclose(capped, np.minimum(weights, capped.max()))


def test_rows_are_drawn_in_proportion_to_their_weights():
    weights = np.tile([1e-9, 1.0, 2.0, 3.0], 100)
    bags = Bags(400, 400, True, 1, 1).with_weights(weights)
    counts = np.mean([bags.counts(seed) for seed in range(300)], axis=0)
    assert_allclose(counts.reshape(-1, 4).mean(axis=0), weights[:4] / 1.5, atol=0.03)


@seeds
def test_a_heavily_weighted_class_still_has_out_of_bag_predictions(seed):
    X, y = noisy_table(seed, 1000, shift=3.5)
    model = qw.RandomForestClassifier(class_weight="balanced", oob_score=True, random_state=seed)
    assert not np.isnan(model.fit(X, y).oob_decision_function_).any()


@seeds
@pytest.mark.parametrize(
    "model",
    [
        qw.RandomForestClassifier(30),
        qw.ExtraTreesClassifier(30, bootstrap=True),
        qw.BaggingClassifier(n_estimators=30),
        qw.BaggingClassifier(KNeighborsClassifier(1), n_estimators=12),
    ],
    ids=["forest", "extra trees", "bagged trees", "bagged neighbours"],
)
def test_a_copy_of_a_drawn_row_is_not_out_of_bag(model, seed):
    rng = np.random.default_rng(seed)
    rows = rng.permutation(np.repeat(np.arange(400), 3))
    X, y = pd.DataFrame(rng.normal(size=(400, 5))[rows]), rng.integers(0, 2, 400)[rows]
    model.set_params(oob_score=True, random_state=seed).fit(X, y)
    assert model.oob_score_ == pytest.approx(0.5, abs=0.09)
    assert not set(rows[model.out_of_bag_rows(0)]) & set(rows[model.estimators_samples_[0]])
    scored = ~np.isnan(model.oob_decision_function_[:, 0])
    errors = (model.oob_decision_function_ - np.eye(2)[y])[scored]
    assert model.oob_brier_scores_[-1] == pytest.approx((errors**2).sum(axis=1).mean())


@seeds
def test_doubled_rows_give_the_bags_of_single_rows(seed):
    X, y = noisy_table(seed, 100)
    single = qw.RandomForestClassifier(3, random_state=seed).fit(X, y)
    doubled = qw.RandomForestClassifier(3, random_state=seed).fit(X.repeat(2, axis=0), y.repeat(2))
    for once, twice in zip(single.estimators_samples_, doubled.estimators_samples_, strict=True):
        assert_array_equal(once.repeat(2), twice // 2)


@seeds
@pytest.mark.parametrize("copied_classes", [(0, 1), (1,)])
def test_copies_do_not_make_an_id_a_category(copied_classes, seed):
    X, y = noisy_table(seed, 300, shift=1)
    frame = pd.DataFrame({"x": X[:, 0], "id": [f"order {row}" for row in range(300)]})
    frame["shop"] = np.array(["north", "south"])[np.arange(300) % 2]
    rows = np.append(np.arange(300), np.flatnonzero(np.isin(y, copied_classes)))
    model = qw.RandomForestClassifier(3, random_state=seed)
    assert model.fit(frame.iloc[rows], y[rows]).schema_.n_levels.tolist() == [0, 0, 2]


def test_bags_of_weighted_copies_are_saved_and_continued(tmp_path):
    X, y = noisy_table(0, 100)
    X, y, weights = np.tile(X, (2, 1)), np.tile(y, 2), 1 + np.arange(200) % 7
    model = qw.RandomForestClassifier(3, oob_score=True, warm_start=True, random_state=0)
    model.fit(X, y, weights).save(tmp_path / "model.qw")
    loaded = qw.load(tmp_path / "model.qw").set_params(n_estimators=4)
    assert_array_equal(loaded.estimators_samples_[2], model.estimators_samples_[2])
    with pytest.raises(ValueError, match="same rows, weights"):
        loaded.fit(X, y, weights[::-1])
    assert len(loaded.fit(X, y, weights).oob_curve()) == 4
