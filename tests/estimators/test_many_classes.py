"""Sparse leaves must give what full ones do, in memory that follows their entries."""

import dataclasses
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import quickwood as qw
from quickwood.model.files.ensemble import check_ensemble

pytestmark = pytest.mark.kernels
RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(300, 3)), columns=list("abc"))
Y = (X["a"].rank() // 8 + RNG.integers(0, 3, 300)).to_numpy(int)
X = X.assign(b=X["b"].where(X["c"] < 1), kind=RNG.choice(list("uvwx"), 300))
BAGGED = {"n_estimators": 6, "oob_score": True, "random_state": 0}


@pytest.mark.parametrize(
    ("options", "y"),
    [
        ({}, Y),
        ({"min_samples_leaf": 4, "aggregation": "vote"}, Y),
        ({"categorical_split": "multiway", "criterion": "entropy", "max_depth": 4}, Y),
        ({"ccp_alpha": 0.005, "aggregation": "vote"}, np.column_stack([Y % 3, Y])),
        ({"min_samples_split": 1000}, Y),
    ],
)
def test_sparse_leaves_give_what_full_ones_do(options, y, monkeypatch, tmp_path):
    monkeypatch.setattr("quickwood.explain.shap.class_trees._BATCH_SPLITS", 100)
    monkeypatch.setattr("quickwood.predict.answers._BLOCK_SHARES", 1000)
    qw.RandomForestClassifier(**BAGGED, **options).fit(X, y).save(tmp_path / "model.qw")
    sparse = pickle.loads(pickle.dumps(qw.load(tmp_path / "model.qw")))
    monkeypatch.setattr("quickwood.estimators.tree_parameters._MOST_FULL_CLASSES", 1000)
    full = qw.RandomForestClassifier(**BAGGED, **options).fit(X, y)
    assert sparse.ensemble_.trees.is_sparse and not full.ensemble_.trees.is_sparse
    for same in (
        lambda model: np.hstack(model.predict_proba(X)),
        lambda model: model.predict(X),
        lambda model: model.oob_decision_function_,
        lambda model: model.oob_curve(),
        lambda model: model.decision_path(X)[0].indices,
        lambda model: model.estimators_[3].tree_.value,
        lambda model: model.estimators_[3].predict(X),
    ):
        assert_array_equal(same(sparse), same(full))
    for close in (
        lambda model: model.feature_importances_,
        lambda model: model.shap_values(X[:9]),
        lambda model: model.shap_values(X[:1]),
        lambda model: model.expected_value_,
    ):
        assert_allclose(close(sparse), close(full), atol=1e-12)


def test_a_warm_start_keeps_the_form_of_the_earlier_trees(monkeypatch):
    whole = qw.RandomForestClassifier(4, random_state=0).fit(X, Y)
    for most_full in (32, 1000):
        warm = qw.RandomForestClassifier(2, random_state=0, warm_start=True)
        with monkeypatch.context() as patch:
            patch.setattr("quickwood.estimators.tree_parameters._MOST_FULL_CLASSES", most_full)
            warm.fit(X, Y)
        warm.set_params(n_estimators=4).fit(X, Y)
        assert_array_equal(warm.predict_proba(X), whole.predict_proba(X))


def test_memory_follows_the_entries(tmp_path):
    table = np.random.default_rng(0).normal(size=(3000, 3))
    y = table[:, 0].argsort().argsort() // 3
    model = qw.RandomForestClassifier(20, random_state=0, n_jobs=1)

    def use(model, rows):
        model.fit(table[rows], y[rows]).save(tmp_path / "model.qw")
        loaded = qw.load(tmp_path / "model.qw")
        assert loaded.decision_path(table[:1])[0].nnz > 20 and loaded[0].get_depth() > 1
        return loaded.predict(table[:50]), loaded.shap_values(table[:1])

    use(model, y < 40)  # Compiles.
    tracemalloc.start()
    use(model, slice(None))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    trees = model.ensemble_.trees
    assert 8 * 1000 * trees.n_value_rows > 140e6 > 3 * peak
    assert sum(array.nbytes for array in trees) < 100 * len(trees.leaf_value)


@pytest.mark.parametrize(
    ("field", "value"),
    [("entry_count", 7), ("entry_output", 99), ("entry_output", -1), ("entry_value", np.nan)],
)
def test_damaged_entries_are_refused(field, value):
    model = qw.DecisionTreeClassifier().fit(X, Y)
    damaged = getattr(model.ensemble_.trees, field).copy()
    damaged[0] = value
    trees = model.ensemble_.trees._replace(**{field: damaged})
    with pytest.raises(ValueError, match="entr"):
        check_ensemble(dataclasses.replace(model.ensemble_, trees=trees), model.schema_.n_levels)


@pytest.mark.parametrize("n_rows", [300, 20_000])
@pytest.mark.parametrize(
    "model", [qw.RandomForestClassifier, qw.AdaBoostClassifier, qw.GradientBoostingClassifier]
)
def test_an_id_is_refused_as_the_target(model, n_rows):
    with pytest.raises(ValueError, match="an id"):
        model().fit(np.arange(n_rows)[:, None], [f"order {row}" for row in range(n_rows)])


def test_a_small_table_may_have_a_class_for_each_row():
    rows = np.arange(100)
    assert_array_equal(qw.DecisionTreeClassifier().fit(rows[:, None], rows).classes_, rows)
