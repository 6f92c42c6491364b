"""What only a default booster has: trials, weighted sums and averaged models."""

import functools
import operator
import pickle

import numpy as np
import pandas as pd
import pytest
from handmade import brute_force_shap
from mixed_tables import onnx_outputs, scores
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from scipy import sparse
from sklearn.base import clone

import quickwood as qw
from quickwood.backends import local
from quickwood.data.binning import sample_rows
from quickwood.explain.provenance import origin_of
from quickwood.explain.subject import subject_of
from quickwood.features.weighted_sum import WeightedSum
from quickwood.model.files.container import read_document, write_document
from quickwood.predict.derived import with_derived
from quickwood.predict.scores import predict_raw
from quickwood.selection import defaults, procedure, splits, trials

RNG = np.random.default_rng(0)
X, NEW = RNG.normal(size=(2, 800, 3)) * [1, 10, 1]
NEW[::7, 0], NEW[::5, 1], NEW[::11, 0], NEW[::13, 1] = np.nan, np.inf, -np.inf, 1e308
SLANT = X[:, 0] - X[:, 1] / 10
TARGETS = {
    "number": np.sign(SLANT) + RNG.normal(size=800) / 2,
    "classes": np.digitize(SLANT + RNG.normal(size=800) / 5, [-0.7, 0.7]),
}
every_task = pytest.mark.parametrize("task", TARGETS)


def booster(task="number", **options):
    kind = qw.GradientBoostingRegressor if task == "number" else qw.GradientBoostingClassifier
    return kind(**{"learning_rate": 0.2, "random_state": 0} | options)


def sources(model):
    return {column.sources for column in model.ensemble_.derived}


@functools.cache
def _fitted(task):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trials, "pick_blend", lambda *_: [0, 1, 2])
        model = booster(task).fit(X, TARGETS[task])
    assert (0, 1) in sources(model) and len(model.params_["averaged_with"]) == 2
    return pickle.dumps(model)


def fitted(task):
    """An average of three models, with sums."""
    return pickle.loads(_fitted(task))


@every_task
def test_a_slanted_boundary_gets_a_sum_that_pays(task):
    y = TARGETS[task]
    model, plain = booster(task).fit(X, y), booster(task, derived_columns=False).fit(X, y)
    assert model.params_["number_pairs"] and not plain.ensemble_.derived
    assert model.params_["shared_trees"] == (task == "classes")
    assert model.validation_score_.max() > plain.validation_score_.max()
    assert set(model.ensemble_.trees.column) >= set(range(3, 3 + len(model.ensemble_.derived)))
    again = booster(task, n_jobs=5).fit(X, y)
    assert_equal(tuple(again.ensemble_.trees), tuple(model.ensemble_.trees))


@pytest.mark.parametrize("options", [{}, {"shared_trees": False}])
def test_averaged_models_take_turns(options, monkeypatch):
    monkeypatch.setattr(trials, "pick_blend", lambda *_: [0, 1, 2])
    frame, y = pd.DataFrame(X, columns=list("abc")), TARGETS["classes"]
    frame["town"] = (SLANT + X[:, 2]).astype(int).astype(str)
    # The limit on leaves rules out an additive model, which would be in each part.
    model = booster("classes", learning_rate=0.3, max_leaf_nodes=10, **options).fit(frame, y)
    stages = list(model.staged_decision_function(frame))
    assert len(stages) == model.n_iter_ == model.params_["n_estimators"]
    assert_allclose(stages[-1], model.decision_function(frame), atol=1e-12)
    assert model.apply(frame).size == 800 * model.n_iter_ * model.n_trees_per_iteration_
    expected = 0
    for number in range(3):
        monkeypatch.setattr(procedure, "_in_step", operator.itemgetter(number))
        alone = clone(model).fit(frame, y)
        own = list(alone.staged_decision_function(frame)) - alone.ensemble_.base_score
        expected += own[[len(own) // 2, -1]]
    found = np.array([stages[len(stages) // 2], stages[-1]]) - model.ensemble_.base_score
    assert_allclose(found[1], expected[1], atol=1e-12)
    assert_allclose(found[0], expected[0], atol=0.4)


@every_task
def test_every_way_to_predict_agrees(task, tmp_path):
    model = fitted(task)
    expected = scores(model, NEW)
    model.save(tmp_path / "model.qw")
    assert_array_equal(scores(loaded := qw.load(tmp_path / "model.qw"), NEW), expected)
    assert loaded.params_ == model.params_
    assert_array_equal(scores(model, NEW[:1]), expected[:1])
    for convert in (sparse.csr_array, sparse.csc_array):
        assert_array_equal(scores(model, convert(NEW)), expected)
    assert_allclose(onnx_outputs(qw.to_onnx(model), NEW)[-1], expected, rtol=1e-12, atol=1e-12)


@every_task
def test_explanations_credit_the_columns_of_a_sum(task):
    model, y = fitted(task), TARGETS[task]
    ensemble, subject = model.ensemble_, subject_of(model)
    values = model.shap_values(NEW).reshape(800, 3, -1)
    assert_allclose(values.sum(1) + model.expected_value_, predict_raw(ensemble, NEW), atol=1e-9)
    assert model.feature_importances_[2] < model.feature_importances_[:2].min() / 2
    factor = next(d.factor for d in ensemble.derived if d.sources == (0, 1) and d.factor < 0)
    assert f"(x0 - {-factor!r} * x1) <= " in qw.export_text(model, None)
    assert origin_of(subject, subject.read(X, y)) == "training"
    assert origin_of(subject, subject.read(NEW, y)) == "new"


def test_shap_values_of_shared_trees_are_the_shapley_values():
    model = booster("classes", learning_rate=1).fit(X[:, :2], TARGETS["classes"])
    ensemble, rows = model.ensemble_, NEW[:20, :2]
    cells, medians = with_derived(ensemble, rows), ensemble.derived[0].medians
    whole, _ = brute_force_shap(ensemble, cells)
    worth = []
    for is_known in np.eye(2, dtype=bool):
        alone = with_derived(ensemble, np.where(is_known, rows, medians))
        worth.append(brute_force_shap(ensemble, np.hstack([rows, alone[:, 2:]]))[0][:, 2:].sum(1))
    lead = np.stack([worth[0] - worth[1], worth[1] - worth[0]], axis=1)
    expected = whole[:, :2] + (whole[:, 2:].sum(1, keepdims=True) + lead) / 2
    assert_allclose(model.shap_values(rows), expected, atol=1e-9)
    assert_allclose(model.shap_values(rows[:2]), expected[:2], atol=1e-9)


def test_each_column_of_a_sum_gets_its_own_effect():
    effects = X[:, :2] * [2, -0.1]
    model = booster("number").fit(X[:, :2], effects.sum(1))
    assert sources(model)
    assert np.abs(model.shap_values(X[:, :2]) - (effects - effects.mean(0))).mean() < 0.12


def test_a_shared_tree_names_its_classes():
    model, names = fitted("classes"), ["low", "mid", "high"]
    leaf = qw.export_text(model, class_names=names).splitlines()[-1]
    assert all(f" {name} " in leaf for name in names)
    boxes = [text.get_text() for text in qw.plot_tree(model, class_names=names).texts]
    assert max(sum(name in box for name in names) for box in boxes) == 1


@pytest.mark.parametrize(
    "change",
    [
        {"factor": 0},
        {"factor": np.nan},
        {"sources": [0]},
        {"sources": [0, 3]},
        {"sources": [-1, 0]},
    ],
)
def test_a_damaged_sum_is_refused(change, tmp_path):
    fitted("number").save(path := tmp_path / "model.qw")
    with read_document(path) as document:
        document["state"]["ensemble_"]["derived"][0].update(change)
    write_document(path, document)
    with pytest.raises(qw.ModelFileError, match=r"not a sum of two number columns|does not exist"):
        qw.load(path)


def test_dates_and_ordered_categories_are_summed_too():
    when = pd.Timestamp("2024-01-01") + pd.to_timedelta(X[:, 0], "D").round("s")
    grade = pd.cut(X[:, 1], 20, labels=list("abcdefghijklmnopqrst"))
    frame = pd.DataFrame({"when": when, "grade": grade, "flag": X[:, 2] > 0})
    model = booster(date_features=False).fit(frame, TARGETS["number"])
    assert sources(model) == {(0, 1)}
    frame.loc[::9, "when"], frame.loc[::7, "grade"] = pd.NaT, np.nan
    assert_allclose(onnx_outputs(qw.to_onnx(model), frame)[0], model.predict(frame), atol=1e-12)


def test_the_units_of_a_column_change_nothing():
    y, moved = TARGETS["number"], X * [1e-7, 3e20, 1] + [0.01, 0, -50]
    assert_allclose(booster().fit(moved, y).predict(moved), booster().fit(X, y).predict(X))
    assert booster().fit(X * 1e300, y).score(X * 1e300, y) > 0.6


@pytest.mark.parametrize(
    ("constraint", "allowed"),
    [
        ({"monotonic_cst": [1, 0, 0]}, {(1, 2)}),
        ({"interaction_cst": [[0, 2], [1, 2]]}, {(0, 2), (1, 2)}),
        ({"interaction_cst": "pairwise"}, set()),
    ],
)
def test_no_sum_breaks_a_constraint(constraint, allowed):
    y = TARGETS["number"] + np.sign(X[:, 1] / 10 + X[:, 2])
    found = sources(booster(**constraint).fit(X, y))
    assert found <= allowed and bool(found) == bool(allowed)


def test_held_out_rows_choose_no_sum(monkeypatch):
    found, derive = [], local.derive
    monkeypatch.setattr(local, "derive", lambda *a: found.append(derive(*a)) or found[-1])
    is_held_out = np.arange(800) % 4 == 0
    fold = splits.Fold(np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out))
    monkeypatch.setattr(splits.Splitter, "folds", lambda *_: [fold])
    wide, y, chosen = np.hstack([X, X[::-1], X**2, X[::-1] ** 3]), TARGETS["number"], []
    for sign in (1, np.where(is_held_out, -9, 1)):
        found.clear()
        booster().fit((wide.T * sign).T, y * sign)
        chosen.append(found[0].columns)
    assert chosen[0] == chosen[1] and {type(column) for column in chosen[0]} == {WeightedSum}


@every_task
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_a_warm_start_continues_a_default_model(task, convert):
    model, y = fitted(task), TARGETS[task]
    n_rounds, before, accuracy = model.n_iter_, model.predict(NEW), model.score(X, y)
    model.set_params(warm_start=True, n_estimators=n_rounds + 5).fit(convert(X), y)
    assert_allclose(list(model.staged_predict(NEW))[-6], before)
    assert model.n_iter_ == n_rounds + 5 and model.score(X, y) > accuracy
    model.set_params(n_estimators=n_rounds + 8, interaction_cst="no_interactions").fit(X, y)
    trees = model.ensemble_.trees
    assert trees.column[trees.split_start[-4] :].max() < 3


@every_task
def test_validation_rows_or_a_time_limit_leave_one_model(task, monkeypatch):
    monkeypatch.setattr(trials, "pick_blend", lambda *_: [0, 1, 2])
    y, scoring = TARGETS[task], "r2" if task == "number" else "accuracy"
    model = booster(task, scoring=scoring).fit(X[:600], y[:600], X_val=X[600:], y_val=y[600:])
    # A regressor's total is made up after the validation.
    best = pytest.approx(model.validation_score_.max(), abs=1e-3 * (task == "number") + 1e-9)
    assert model.score(X[600:], y[600:]) == best
    assert not model.params_["averaged_with"]
    assert not booster(task, max_time=1e6).fit(X, y).params_["averaged_with"]


@pytest.fixture
def large_from_900_rows(monkeypatch):
    monkeypatch.setattr(trials, "TRIAL_ROWS", 900)
    monkeypatch.setattr(defaults, "REFIT_ROWS", 6000)


@every_task
@pytest.mark.parametrize("n_copies", [7, 8])
@pytest.mark.usefixtures("large_from_900_rows")
def test_a_large_table_has_its_trials_on_a_sample(task, n_copies):
    rows, y = np.tile(np.arange(800), n_copies), np.digitize(SLANT, [-0.7, 0.7])
    table = X[rows] + np.random.default_rng(0).normal(size=(len(rows), 3)) * 1e-6
    model = booster(task).fit(table, y[rows], 1 + rows % 2, groups=rows)
    assert (0, 1) in sources(model) and model.score(X, y) > 0.75
    assert model.params_["refit"] == (n_copies == 7) == bool(model.params_["averaged_with"])


@pytest.mark.usefixtures("large_from_900_rows")
def test_the_sample_may_lack_what_is_rare():
    y = np.ones(5600)
    y[sample_rows(5600, 600)] = 0
    table = np.column_stack([np.tile(X, (7, 1)), y])
    assert booster(loss="poisson", tol=1e-3).fit(table, y).score(table, y) > 0.9


@pytest.mark.parametrize("n_classes", [1, 100])
def test_any_number_of_classes_even_without_weight(n_classes):
    y = np.argsort(np.argsort(X[:, 0])) * n_classes // 800
    model = booster("classes").fit(X, y, y != 7)
    assert_allclose(model.predict_proba(NEW).sum(axis=1), 1)
    assert model.score(X, y) > 0.5 and 7 not in model.predict(X)


@every_task
@pytest.mark.parametrize("effort", ["normal", "best"])
def test_frozen_settings_refit_the_same_model_with_no_search(task, effort, monkeypatch, tmp_path):
    y = TARGETS[task]
    model = booster(task, effort=effort).fit(X, y)
    model.save(tmp_path / "model.qw")
    assert len(model.params_["averaged_with"]) == (7 if effort == "best" else 3)
    monkeypatch.setattr(trials.Search, "run", None)
    for frozen in (qw.load(tmp_path / "model.qw").frozen(), booster(task, settings=model.params_)):
        again = clone(frozen).set_params(n_jobs=3).fit(X, y)
        assert_equal(tuple(again.ensemble_.trees), tuple(model.ensemble_.trees))
        assert_equal(again.predict(NEW), model.predict(NEW))


def test_a_frozen_plain_booster_keeps_its_rounds():
    model = booster(n_estimators=500, early_stopping=True).fit(X, TARGETS["number"])
    assert model.frozen().fit(X, TARGETS["number"]).n_iter_ == model.n_iter_ < 500


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"effort": "best", "n_estimators": 5}, "effort='best' is a search"),
        ({"settings": {"learning_rate": 0.1}}, "must be the params_"),
        ({"settings": {}, "n_estimators": 5}, "has the rounds already"),
    ],
)
def test_settings_that_do_not_go_together_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        booster(**options).fit(X, TARGETS["number"])


def test_frozen_settings_are_checked_like_parameters():
    with pytest.raises(ValueError, match="max_leaf_nodes"):
        booster(settings=fitted("number").params_ | {"max_leaf_nodes": -1}).fit(
            X, TARGETS["number"]
        )


def test_the_best_effort_keeps_its_constraints_under_a_time_limit():
    y = TARGETS["number"]
    model = booster(effort="best", max_time=0.5, monotonic_cst=[1, 0, 0]).fit(X, y)
    assert (model.predict(NEW + np.array([0.5, 0, 0])) >= model.predict(NEW) - 1e-9).all()
