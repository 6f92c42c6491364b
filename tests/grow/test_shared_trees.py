"""Trees that all classes share, against plain NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from plain_booster import derivatives
from scipy import sparse
from scipy.special import log_softmax

import quickwood as qw
from quickwood.grow.boost import shared


def table(n_classes, n_rows=600):
    rng = np.random.default_rng(n_classes)
    X = rng.normal(size=(n_rows, 3))
    ranks = np.argsort(np.argsort(X[:, 0] + X[:, 1] ** 2 + rng.normal(size=n_rows) / 4))
    X[::9, 1] = np.nan
    return X, ranks * n_classes // n_rows, rng.uniform(1, 3, n_rows)


def booster(**options):
    quick = {"n_estimators": 6, "learning_rate": 0.3, "max_leaf_nodes": 7, "random_state": 0}
    return qw.GradientBoostingClassifier(**quick | {"shared_trees": True} | options)


@pytest.mark.parametrize("n_classes", [3, 8, 19])
@pytest.mark.parametrize(("l1", "l2", "subsample"), [(0, 0, 1), (2, 5, 0.6)])
def test_leaves_take_a_newton_step_for_each_class(n_classes, l1, l2, subsample, monkeypatch):
    monkeypatch.setattr(shared, "BLOCK_ROWS", 128)
    X, y, weights = table(n_classes)
    offset, is_trained = (
        np.random.default_rng(0).normal(size=(600, n_classes)),
        np.arange(600) < 450,
    )
    model = booster(l1_regularization=l1, l2_regularization=l2, subsample=subsample).fit(
        X[:450], y[:450], weights[:450], offset=offset[:450],
        X_val=X[450:], y_val=y[450:], sample_weight_val=weights[450:], offset_val=offset[450:],
    )  # fmt: skip
    assert model.n_trees_per_iteration_ == 1 < model.n_iter_
    raw, stages = model.ensemble_.base_score + offset, model.staged_decision_function(X, offset)
    for number, (leaves, stage) in enumerate(zip(model.apply(X).T, stages, strict=True), 1):
        gradients, hessians = derivatives("log_loss", y, raw)
        for leaf in np.unique(leaves):
            own = weights * is_trained * (leaves == leaf)
            pull = np.sign(own @ gradients) * np.maximum(np.abs(own @ gradients) - l1, 0)
            raw[leaves == leaf] -= 0.3 * np.clip(pull / (own @ hessians + l2), -10, 10)
        assert_allclose(stage, raw, atol=1e-4)
        scores = log_softmax(raw, axis=1)[np.arange(600), y]
        expected = [
            np.average(scores, weights=weights * side) for side in (is_trained, ~is_trained)
        ]
        assert_allclose(
            [model.train_score_[number], model.validation_score_[number]], expected, 1e-5
        )


def test_the_first_tree_is_that_of_a_booster_of_two_halves():
    X, y, weights = table(5)
    many, two = (booster(n_estimators=1).fit(X, labels, weights) for labels in (y, y % 2))
    assert_array_equal(many.apply(X), two.apply(X))


def test_a_warm_start_parts_other_classes_each_round():
    X, y, _ = table(6)
    model = booster(warm_start=True)
    for n_rounds in range(1, 7):
        model.set_params(n_estimators=n_rounds).fit(X, y)
    assert_allclose(model.predict_proba(X), booster().fit(X, y).predict_proba(X), atol=1e-4)
    with pytest.raises(ValueError, match="go on with the model's shared_trees=True"):
        model.set_params(n_estimators=7, shared_trees=False).fit(X, y)


def test_threads_and_sparse_rows_change_nothing(monkeypatch):
    monkeypatch.setattr(shared, "BLOCK_ROWS", 30_000)
    X, y, _ = table(4, 110_000)
    X = np.where(X > 1.6, X, 0).round(1)
    one = booster(n_jobs=1).fit(X, y)
    assert_equal(tuple(booster(n_jobs=3).fit(X, y).ensemble_.trees), tuple(one.ensemble_.trees))
    rows = sparse.csr_array(X)
    assert_array_equal(booster().fit(rows, y).predict_proba(rows), one.predict_proba(X))


def test_shared_trees_are_refused_under_a_loss_of_ones_own():
    with pytest.raises(ValueError, match="shared_trees=True needs"):
        booster(loss=lambda y, raw: (raw, raw)).fit(*table(3))
