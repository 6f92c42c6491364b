"""Inputs that tree libraries get wrong, for every kind of estimator."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from mixed_tables import on_thresholds, onnx_outputs
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import quickwood as qw
from quickwood.grow.cart.grower import TreeGrower
from quickwood.model.nodes import node_table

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
    "DefaultBoosting",
    "Voting",
    "Stacking",
]


def build(family, kind):
    if family in ("Voting", "Stacking"):
        members = [(name, build(name, kind)) for name in ("RandomForest", "Bagging")]
        return getattr(qw, family + kind)(members)
    if family == "GradientBoosting":
        return getattr(qw, family + kind)(n_estimators=20, learning_rate=0.5, random_state=0)
    if family == "DefaultBoosting":  # At a higher rate, to save rounds.
        return getattr(qw, "GradientBoosting" + kind)(learning_rate=0.5, random_state=0)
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
    assert_allclose(regressor.fit(X, Y + 1e9).predict(X) - 1e9, plain, atol=5e-3)


@pytest.mark.parametrize("family", FAMILIES[:4])
def test_one_huge_target_does_not_hide_the_rest(family):
    X, y = np.append(Y, 5)[:, None], np.append(Y, 1e6)
    assert_allclose(build(family, "Regressor").fit(X, y).predict(X[:100]), Y, atol=1e-6)


@pytest.mark.parametrize("family", ["AdaBoost", "Voting", "Stacking"])
def test_one_huge_target_does_not_hide_the_rest_from_other_ensembles(family):
    X, y = np.append(Y, 5)[:, None], np.append(Y, 1e6)
    predicted = build(family, "Regressor").fit(X, y).predict(X)
    if family == "Stacking":  # It stretches its few trees' predictions to keep the total.
        assert predicted.sum() == pytest.approx(y.sum(), rel=0.01)
    assert_allclose(predicted[:100], Y, atol=0.15 if family == "Stacking" else 0.1)


def test_one_huge_target_does_not_hide_the_rest_from_the_default_stack():
    X, y = np.append(Y, 5)[:, None], np.append(Y, 1e6)
    assert_allclose(qw.StackingRegressor(random_state=0).fit(X, y).predict(X), y, atol=0.1)


@pytest.mark.parametrize("huge", [1e6, 1e12])
@pytest.mark.parametrize(
    "options",
    [{"n_estimators": 60, "learning_rate": 0.5}, {}, {"loss": "poisson"}],
    ids=str,
)
def test_one_huge_target_does_not_hide_the_rest_from_a_booster(options, huge):
    """A leaf has several rows, so those next to the outlier share its prediction."""
    X, y = np.column_stack([np.arange(1000), np.arange(1000) % 2]), np.arange(1000) % 2.0
    y[-1] = huge
    predicted = qw.GradientBoostingRegressor(random_state=0, **options).fit(X, y).predict(X)
    assert_allclose(predicted[:500], y[:500], atol=0.1)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_rare_tail_is_found(family):
    X = RNG.normal(size=(200_000, 1))
    y = X[:, 0] > np.quantile(X, 0.9995)
    model = build(family, "Classifier")
    if isinstance(getattr(model, "n_estimators", None), int):
        model.set_params(n_estimators=5)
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


@pytest.mark.parametrize("y", [[0, 0, 1, 1, 1], [0, 1, 1, 0, 0], [0, 0, 0, 1, 1]])
@pytest.mark.parametrize("family", [f for f in FAMILIES[:-2] if f != "ExtraTrees"])
def test_one_split_finds_the_side_of_the_gaps(family, y):
    X, y = np.repeat([1, 2, 3, np.nan, np.nan], 25)[:, None], np.repeat(y, 25)
    model, stump = build(family, "Classifier"), qw.DecisionTreeClassifier(max_depth=1)
    model.set_params(**{"estimator": stump} if hasattr(model, "estimator") else {"max_depth": 1})
    assert_array_equal(model.fit(X, y).predict(X), y)


def test_values_at_a_threshold_go_the_same_way_everywhere(regressor):
    regressor.fit(NOISE, Y + NOISE[:, 0])
    X = on_thresholds(regressor, NOISE)
    predicted = regressor.predict(X)
    assert_allclose([regressor.predict(row[None])[0] for row in X], predicted, atol=1e-12)
    if hasattr(regressor, "expected_value_"):
        assert_allclose(regressor.shap_values(X).sum(1) + regressor.expected_value_, predicted)
    if hasattr(regressor, "ensemble_"):
        leaves = regressor.apply(X).reshape(100, -1)[:, 0]
        nodes, at = node_table(regressor.ensemble_, 0), np.zeros(100, int)
        for _ in range(nodes.max_depth):
            is_left = X[np.arange(100), nodes.feature[at]] <= nodes.threshold[at]
            child = np.where(is_left, nodes.children_left[at], nodes.children_right[at])
            at = np.where(child < 0, at, child)
        assert_array_equal(leaves, at)
    assert_allclose(onnx_outputs(qw.to_onnx(regressor), X)[0].ravel(), predicted, atol=1e-5)


def test_any_column_name_survives_files_and_text(classifier, tmp_path):
    frame = pd.DataFrame({'a[0], "b"<': Y * 1.0, "名前": np.where(Y, "镇", "<i>")})
    classifier.fit(frame, Y).save(tmp_path / "model.qw")
    model = qw.load(tmp_path / "model.qw")
    assert model.feature_names_in_.tolist() == list(frame)
    assert_array_equal(model.predict(frame), Y)
    assert_array_equal(onnx_outputs(qw.to_onnx(model), frame)[0].ravel(), Y)
    qw.report(model, frame, Y, tmp_path / "report.html")  # Draws the plots too.
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "名前" in page and "<i>" not in page and '"b"<' not in page
    if hasattr(model, "ensemble_"):
        assert any(name in qw.export_text(model) for name in frame)


@pytest.mark.parametrize("family", FAMILIES[:-1])
def test_two_rows_with_weight_are_the_whole_table(family):
    model, rows = build(family, "Regressor"), [3, 70]
    sampling = {"subsample": 0.3} if hasattr(model, "subsample") else {}
    expected = model.set_params(**sampling).fit(NOISE[rows], Y[rows]).predict(NOISE)
    model.fit(NOISE, Y, sample_weight=np.isin(np.arange(100), rows))
    assert_array_equal(model.predict(NOISE), expected)
    assert 0 <= expected.min() <= expected.max() <= 1


@pytest.mark.parametrize("family", FAMILIES[1:4])
def test_one_tree_scores_only_the_rows_that_it_left_out(family):
    model = build(family, "Classifier").set_params(n_estimators=1, bootstrap=True, oob_score=True)
    is_scored = ~np.isnan(model.fit(NOISE, Y).oob_decision_function_[:, 0])
    assert_array_equal(np.flatnonzero(is_scored), model.out_of_bag_rows(0))
    assert model.oob_score_ == model.score(NOISE[is_scored], Y[is_scored])


def test_every_container_gives_the_same_model(regressor):
    X = np.where(RNG.random((100, 3)) < 0.5, 0, NOISE)
    y = X.sum(axis=1)
    if "derived_columns" in regressor.get_params():  # A sparse table gets none.
        regressor.set_params(derived_columns=False)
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


def test_a_continuous_target_is_refused(classifier):
    with pytest.raises(ValueError, match="continuous"):
        classifier.fit(NOISE, NOISE[:, 0])


def test_eight_threads_predict_and_explain_the_same(regressor):
    regressor.fit(NOISE, Y)
    for name in ["predict", "shap_values"][: 1 + hasattr(regressor, "expected_value_")]:
        with ThreadPoolExecutor(8) as pool:
            results = list(pool.map(getattr(regressor, name), [NOISE] * 8))
        assert_array_equal(results, [getattr(regressor, name)(NOISE)] * 8)


@pytest.mark.parametrize(
    "model",
    [
        qw.RandomForestRegressor(1, bootstrap=False),
        qw.GradientBoostingRegressor(
            n_estimators=1, learning_rate=1, max_leaf_nodes=None, min_samples_leaf=1, max_bins=6
        ),
    ],
    ids=["forest", "booster"],
)
def test_a_tree_can_have_over_65_536_nodes(model, tmp_path):
    X = np.indices([6] * 6).reshape(6, -1).T
    y = RNG.normal(size=len(X))
    model.fit(X, y).save(tmp_path / "model.qw")
    loaded = qw.load(tmp_path / "model.qw")
    assert loaded.apply(X).max() > 65_536
    assert_allclose(loaded.predict(X), y, atol=0.05)
    assert qw.export_text(loaded, max_depth=2).count("\n") > 3


@pytest.mark.parametrize("family", ["RandomForest", "ExtraTrees", "AdaBoost", "GradientBoosting"])
def test_bytes_are_read_as_they_are_and_give_the_model_of_floats(family):
    X = np.random.default_rng(0).integers(0, 256, (3000, 4), np.uint8)
    y, floats = X[:, 0] / 2 + X[:, 1], X.astype(np.float32)
    model = build(family, "Regressor").set_params(n_estimators=3)
    expected = model.fit(floats, y).predict(floats)
    for table in (X, pd.DataFrame(X), pl.DataFrame(X)):
        assert_array_equal(model.fit(table, y).predict(table), expected)
        assert model.schema_.encode(table).dtype == np.uint8


def test_a_tree_can_be_thousands_of_levels_deep(tmp_path):
    X, y = np.arange(5001.0)[:, None], np.arange(5001) % 2
    model = qw.DecisionTreeClassifier().fit(X, y)
    assert model.get_depth() == 5000
    assert_array_equal(model.predict(X), y)
    assert model.decision_path(X[-1:]).nnz == 5001
    model.save(tmp_path / "deep.qw")
    assert_array_equal(qw.load(tmp_path / "deep.qw").predict(X), y)
    assert qw.export_text(model, max_depth=5000).count("\n") >= 10_000


@pytest.mark.parametrize(
    "model",
    [
        qw.RandomForestClassifier(2, bootstrap=False, max_features=1),
        qw.ExtraTreesRegressor(2, max_features=1),
        qw.GradientBoostingRegressor(
            n_estimators=1, learning_rate=1, max_leaf_nodes=None, max_depth=None,
            min_samples_leaf=1, l2_regularization=0, subsample=1, max_features=1.0,
            colsample_bytree=1.0, early_stopping=False,
        ),
    ],
    ids=lambda model: type(model).__name__,
)  # fmt: skip
def test_an_ensemble_s_trees_can_be_thousands_of_levels_deep(model, tmp_path):
    # Each column marks one row, so a split can only take off that row.
    X, y = sparse.eye_array(10_000, 5000, format="csr"), np.repeat([1, 0], 5000)
    model.set_params(random_state=0).fit(X, y).save(tmp_path / "deep.qw")
    assert node_table(model.ensemble_, 0).max_depth == 5000
    some = slice(None, None, 20)
    for fitted in (model, qw.load(tmp_path / "deep.qw")):
        for rows in (X[some], X[some].toarray()):
            assert_allclose(fitted.predict(rows), y[some], atol=0.01)
    assert qw.export_text(model, tree=0, max_depth=5000).count("\n") >= 10_000


def test_noise_with_ids_and_rare_levels_scores_at_chance_out_of_bag():
    frame = pd.DataFrame({"id": np.arange(10_000), "level": RNG.integers(0, 5000, 10_000)})
    model = qw.RandomForestClassifier(10, oob_score=True, random_state=0)
    assert abs(model.fit(frame.astype(str), RNG.integers(0, 2, 10_000)).oob_score_ - 0.5) < 0.02


def test_ctrl_c_cancels_the_other_threads_and_keeps_the_model(monkeypatch):
    monkeypatch.setattr("quickwood.grow.forest._TINY_TREE", 0)
    model = qw.RandomForestClassifier(4, n_jobs=2).fit(NOISE, Y)
    before, helper_started, cancelled = model.ensemble_, threading.Event(), threading.Event()

    def grow(*_):
        if threading.current_thread() is threading.main_thread():
            helper_started.wait(30)
            raise KeyboardInterrupt
        helper_started.set()
        assert cancelled.wait(30)
        raise InterruptedError

    monkeypatch.setattr(TreeGrower, "grow_many", grow)
    monkeypatch.setattr(TreeGrower, "cancel", lambda _: cancelled.set())
    with pytest.raises(KeyboardInterrupt):
        model.fit(NOISE, Y)
    assert model.ensemble_ is before
