"""Inputs that tree libraries get wrong, for every kind of estimator."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.calibration import CalibratedClassifierCV
from sklearn.feature_selection import RFE, SelectFromModel
from sklearn.inspection import partial_dependence, permutation_importance
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

import quickwood as qw
from quickwood.grow.cart.grower import TreeGrower

RNG = np.random.default_rng(0)
Y = np.repeat([0, 1], 50)
NOISE = RNG.normal(size=(100, 3))
FAMILIES = [
    "DecisionTree",
    "RandomForest",
    "ExtraTrees",
    "Bagging",
    "AdaBoost",
    "GradientBoosting",
    "Voting",
    "Stacking",
]


def build(family, kind):
    if family in ("Voting", "Stacking"):
        members = [(name, build(name, kind)) for name in ("RandomForest", "Bagging")]
        return getattr(qw, family + kind)(members)
    if family == "GradientBoosting":
        return getattr(qw, family + kind)(n_estimators=20, learning_rate=0.5, random_state=0)
    size = {} if family == "DecisionTree" else {"n_estimators": 20}
    return getattr(qw, family + kind)(random_state=0, **size)


@pytest.fixture(params=FAMILIES)
def classifier(request):
    return build(request.param, "Classifier")


@pytest.fixture(params=FAMILIES)
def regressor(request):
    return build(request.param, "Regressor")


@pytest.mark.parametrize(
    "column",
    [
        1_700_000_000 + Y,
        1_700_000_000.0 + Y,
        Y * 1e-8,
        Y * 5e-324,
        np.where(Y, np.nextafter(1, 2), 1),
        np.where(Y, np.inf, -np.inf),
        np.where(Y, 1.7e308, 1.6e308),
        np.where(Y, np.nan, 0),
        np.where(Y, "NA", "None"),
        np.datetime64("2024-01-01", "us") + Y,
    ],
)
def test_any_two_values_separate(classifier, column):
    assert_array_equal(classifier.fit(column[:, None], Y).predict(column[:, None]), Y)


def test_a_shifted_target_shifts_the_model(regressor):
    X = Y[:, None] + NOISE / 10
    plain = regressor.fit(X, Y).predict(X)
    assert_allclose(regressor.fit(X, Y + 1e9).predict(X) - 1e9, plain, atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES[:4])
def test_one_huge_target_does_not_hide_the_rest(family):
    X, y = np.append(Y, 5)[:, None], np.append(Y, 1e6)
    assert_allclose(build(family, "Regressor").fit(X, y).predict(X[:100]), Y, atol=1e-6)


@pytest.mark.parametrize("family", FAMILIES[:-2])
def test_a_rare_tail_is_found(family):
    X = RNG.normal(size=(200_000, 1))
    y = X[:, 0] > np.quantile(X, 0.9995)
    model = build(family, "Classifier")
    model.set_params(**{} if family == "DecisionTree" else {"n_estimators": 5})
    found = model.fit(X, y).predict(X)
    assert found[y].sum() >= 80
    assert found[~y].sum() <= 20


def test_categories_are_matched_by_value_and_columns_by_name(classifier):
    text = np.where(Y, "b", "a").astype(object)
    text[80:90], text[90:] = None, pd.NA
    frame = pd.DataFrame({'a[0], "b"<': text, "名前": [f"row {n}" for n in range(100)]})
    classifier.fit(frame, Y)
    assert classifier.schema_.columns[1].levels == ()
    new = pd.DataFrame({"extra": 1, "名前": "row 3", 'a[0], "b"<': ["b", "new", None, "a"]})
    assert_array_equal(classifier.predict(new), [1, 1, 1, 0])
    assert classifier.predict_one(new.iloc[3].to_dict()) == 0


def test_a_gap_first_seen_at_predict_takes_the_heavier_side(classifier):
    y = np.repeat([0, 1], [20, 80])
    assert classifier.fit(y[:, None], y).predict([[np.nan]]) == [1]


def test_every_container_gives_the_same_model(regressor):
    X = np.where(RNG.random((100, 3)) < 0.5, 0, NOISE)
    y = X.sum(axis=1)
    expected = regressor.fit(X, y).predict(X)
    frozen = np.asfortranarray(X)
    frozen.flags.writeable = False
    frame = pd.DataFrame(X, columns=list("abc"))
    tables = [frozen, X.repeat(2, axis=1)[:, ::2], sparse.csr_array(X), sparse.csc_matrix(X)]
    for table in [*tables, X.tolist(), frame, pl.DataFrame(frame), pa.table(frame)]:
        assert_allclose(regressor.fit(table, y).predict(table), expected, rtol=1e-12)


@pytest.mark.parametrize("family", FAMILIES[:-1])
def test_degenerate_tables_give_constant_models(family):
    regressor, classifier = build(family, "Regressor"), build(family, "Classifier")
    assert np.ptp(regressor.fit(np.ones((100, 3)), Y).predict(NOISE)) == 0
    assert_allclose(regressor.fit(NOISE, np.full(100, 0.1)).predict(NOISE), 0.1)
    assert_allclose(regressor.fit(NOISE[:1], [7]).predict(NOISE), 7)
    assert_array_equal(classifier.fit(NOISE, ["only"] * 100).predict(NOISE[:1]), ["only"])
    if hasattr(classifier, "predict_proba"):
        assert_allclose(classifier.predict_proba(NOISE), np.ones((100, 1)))


@pytest.mark.parametrize("labels", [(2, 0), (True, False), ("b", "a")])
def test_labels_come_back_as_given(classifier, labels):
    y = np.take(labels, Y)
    predicted = classifier.fit(Y[:, None], y.tolist()).predict(Y[:, None])
    assert predicted.tolist() == y.tolist()
    assert classifier.classes_.tolist() == sorted(labels)


def test_bad_labels_and_weights_name_the_row(classifier):
    gap = np.where(np.arange(100) == 7, np.nan, 1)
    for y, weights in ((gap, None), (Y, gap), (Y, np.nan_to_num(gap, nan=-1))):
        with pytest.raises(ValueError, match="row 7"):
            classifier.fit(NOISE, y, sample_weight=weights)


def test_eight_threads_predict_the_same(regressor):
    regressor.fit(NOISE, Y)
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(regressor.predict, [NOISE] * 8))
    assert_array_equal(results, [regressor.predict(NOISE)] * 8)


def test_a_tree_can_be_thousands_of_levels_deep():
    X, y = np.arange(5001.0)[:, None], np.arange(5001) % 2
    model = qw.DecisionTreeClassifier().fit(X, y)
    assert model.get_depth() == 5000
    assert_array_equal(model.predict(X), y)
    assert model.decision_path(X[-1:]).nnz == 5001


def test_noise_with_ids_and_rare_levels_scores_at_chance_out_of_bag():
    frame = pd.DataFrame({"id": np.arange(10_000), "level": RNG.integers(0, 5000, 10_000)})
    model = qw.RandomForestClassifier(10, oob_score=True, random_state=0)
    assert abs(model.fit(frame.astype(str), RNG.integers(0, 2, 10_000)).oob_score_ - 0.5) < 0.02


def test_ctrl_c_cancels_the_other_threads_and_keeps_the_model(monkeypatch):
    model = qw.RandomForestClassifier(4, n_jobs=2).fit(NOISE, Y)
    before, helper_started, cancelled = model.ensemble_, threading.Event(), threading.Event()

    def grow(*_):
        if threading.current_thread() is threading.main_thread():
            helper_started.wait(30)
            raise KeyboardInterrupt
        helper_started.set()
        assert cancelled.wait(30)
        raise InterruptedError

    monkeypatch.setattr(TreeGrower, "grow", grow)
    monkeypatch.setattr(TreeGrower, "cancel", lambda _: cancelled.set())
    with pytest.raises(KeyboardInterrupt):
        model.fit(NOISE, Y)
    assert model.ensemble_ is before


def test_forests_work_inside_scikit_learn():
    forest = build("RandomForest", "Classifier")
    frame = pd.DataFrame({"noise": NOISE[:, 0], "signal": np.where(Y, "b", "a")})
    grid = {"randomforestclassifier__max_depth": [1, 3]}
    assert GridSearchCV(make_pipeline(forest), grid, cv=2).fit(frame, Y).best_score_ == 1
    assert CalibratedClassifierCV(forest, cv=2).fit(frame, Y).score(frame, Y) == 1
    forest.fit(frame, Y)
    assert permutation_importance(forest, frame, Y, n_repeats=1).importances_mean.argmax() == 1
    dependence = partial_dependence(forest, frame, ["signal"], categorical_features=["signal"])
    assert np.diff(dependence.average) > 0.8
    X = np.column_stack([NOISE, Y])
    for selector in (RFE(forest, n_features_to_select=1), SelectFromModel(forest)):
        assert_array_equal(selector.fit(X, Y).get_support(indices=True), [3])
