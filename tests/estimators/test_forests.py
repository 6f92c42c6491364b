import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.metrics import accuracy_score, f1_score, r2_score

import quickwood as qw

pytestmark = pytest.mark.kernels
RNG = np.random.default_rng(0)
X = RNG.normal(size=(200, 5))
VALUES = X[:, 0] + X[:, 1] ** 2 + 0.3 * RNG.normal(size=200)
LABELS = np.array(["low", "mid", "top"])[np.digitize(VALUES, [0, 1.5])]
FORESTS = [
    (qw.RandomForestClassifier, LABELS),
    (qw.RandomForestRegressor, VALUES),
    (qw.ExtraTreesClassifier, LABELS),
    (qw.ExtraTreesRegressor, VALUES),
    (qw.BaggingClassifier, LABELS),
    (qw.BaggingRegressor, VALUES),
]
forests = pytest.mark.parametrize(("forest", "y"), FORESTS, ids=[f.__name__ for f, _ in FORESTS])


def assert_same_trees(first, second):
    for ours, theirs in zip(first.ensemble_.trees, second.ensemble_.trees, strict=True):
        assert_array_equal(ours, theirs)


def tree_outputs(model):
    """Shape (trees, rows, outputs)."""
    if not hasattr(model, "classes_"):
        return np.array([tree.predict(X).reshape(len(X), -1) for tree in model.estimators_])
    shares = np.array([tree.predict_proba(X) for tree in model.estimators_])
    return np.eye(3)[shares.argmax(2)] if model.aggregation == "vote" else shares


@forests
def test_the_model_does_not_depend_on_threads_or_warm_starts(forest, y):
    alone = forest(n_estimators=9, random_state=3, n_jobs=1).fit(X, y)
    assert_same_trees(alone, forest(n_estimators=9, random_state=3, n_jobs=7).fit(X, y))
    warm = forest(n_estimators=4, random_state=3, warm_start=True).fit(X, y)
    assert_same_trees(alone, warm.set_params(n_estimators=9).fit(X, y))
    with pytest.raises(ValueError, match="n_estimators=2 must be larger"):
        warm.set_params(n_estimators=2).fit(X, y)


@forests
def test_zero_weights_are_dropped_rows(forest, y):
    kept = np.arange(200) % 3 > 0
    options = {"n_estimators": 8, "random_state": 0, "bootstrap": True, "oob_score": True}
    weighted = forest(**options).fit(X, y, kept * 1.0)
    dropped = forest(**options).fit(X[kept], y[kept])
    assert_same_trees(weighted, dropped)
    assert weighted.oob_score_ == dropped.oob_score_
    assert_array_equal(
        weighted.out_of_bag_rows(2), np.flatnonzero(kept)[dropped.out_of_bag_rows(2)]
    )
    name = "oob_decision_function_" if y is LABELS else "oob_prediction_"
    assert_array_equal(getattr(weighted, name)[kept], getattr(dropped, name))


@pytest.mark.filterwarnings("ignore:All-NaN|Mean of empty")
@pytest.mark.parametrize(
    ("forest", "y", "aggregation"),
    [
        (qw.RandomForestClassifier, LABELS, "mean"),
        (qw.RandomForestClassifier, LABELS, "vote"),
        (qw.RandomForestRegressor, VALUES, "mean"),
        (qw.RandomForestRegressor, VALUES + 1e9, "median"),
        (qw.RandomForestRegressor, np.column_stack([VALUES, X[:, 2]]), "mean"),
    ],
)
def test_predictions_and_out_of_bag_results_follow_from_the_trees(forest, y, aggregation):
    model = forest(7, aggregation=aggregation, min_samples_leaf=4, oob_score=True, random_state=1)
    outputs = tree_outputs(model.fit(X, y))
    assert len(model) == 7 and list(model) == list(model.estimators_)
    combine = np.nanmedian if aggregation == "median" else np.nanmean
    predicted = model.predict_proba(X) if y is LABELS else model.predict(X).reshape(200, -1)
    assert_allclose(predicted, combine(outputs, axis=0), rtol=1e-12, atol=1e-14)
    curve = []
    for tree, drawn in enumerate(model.estimators_samples_):
        assert len(drawn) == 200
        outputs[tree, drawn] = np.nan
        expected = combine(outputs[: tree + 1], axis=0)
        scored = ~np.isnan(expected[:, 0])
        if y is LABELS:
            curve.append(accuracy_score(y[scored], model.classes_[expected[scored].argmax(1)]))
        else:
            curve.append(r2_score(y[scored], expected[scored]))
    found = model.oob_decision_function_ if y is LABELS else model.oob_prediction_.reshape(200, -1)
    assert not scored.all()
    assert_allclose(found, expected, rtol=1e-12, atol=1e-14)
    assert_allclose(model.oob_curve(), curve, rtol=1e-6)
    assert model.oob_score_ == pytest.approx(curve[-1])


def test_out_of_bag_results_span_blocks_of_rows(monkeypatch):
    wide, y = np.tile(X, (25, 1)), np.tile(VALUES, 25) + RNG.normal(size=5000)
    model = qw.RandomForestRegressor(5, max_depth=3, oob_score=True, random_state=0)
    whole = model.fit(wide, y).oob_prediction_
    monkeypatch.setattr("quickwood.predict.leaves._BLOCK_ENTRIES", 1)
    assert_array_equal(model.fit(sparse.csc_array(wide), y).oob_prediction_, whole)
    scored = ~np.isnan(whole)
    assert model.oob_score_ == pytest.approx(r2_score(y[scored], whole[scored]))


def test_out_of_bag_score_takes_a_metric_and_several_targets():
    def macro_f1(truth, predicted):
        return f1_score(truth, predicted, average="macro")

    model = qw.RandomForestClassifier(40, oob_score=macro_f1, random_state=0).fit(X, LABELS)
    predicted = model.classes_[model.oob_decision_function_.argmax(1)]
    assert model.oob_score_ == macro_f1(LABELS, predicted)
    both = np.column_stack([VALUES > 1, X[:, 2] > 0])
    model = qw.RandomForestClassifier(40, oob_score=True, random_state=0).fit(X, both)
    assert model.oob_decision_function_.shape == (200, 2, 2)
    assert model.oob_score_ == pytest.approx(
        accuracy_score(both, model.oob_decision_function_.argmax(1))
    )


def test_trees_see_their_bags():
    weights = RNG.integers(1, 5, 200)
    model = qw.RandomForestRegressor(3, max_samples=0.25, random_state=0).fit(X, VALUES, weights)
    for tree, drawn in zip(model.estimators_, model.estimators_samples_, strict=True):
        assert len(drawn) == tree.tree_.weighted_n_node_samples[0] == 50
        assert tree.tree_.n_node_samples[0] == len(set(drawn))
        assert tree.tree_.value[0, 0, 0] == pytest.approx(VALUES[drawn].mean())


def test_balanced_subsample_evens_every_bag():
    model = qw.RandomForestClassifier(4, class_weight="balanced_subsample").fit(X, LABELS)
    for tree in model.estimators_:
        assert_allclose(tree.tree_.value[0, 0], 1 / 3)


def test_paths_and_leaves_use_the_node_numbers_of_each_tree():
    model = qw.RandomForestClassifier(3, random_state=0).fit(X, LABELS)
    paths, starts = model.decision_path(X)
    for index, tree in enumerate(model.estimators_):
        nodes = tree.tree_
        for row in range(0, 200, 9):
            path = [0]
            while nodes.children_left[node := path[-1]] >= 0:
                left = X[row, nodes.feature[node]] <= nodes.threshold[node]
                path.append((nodes.children_left if left else nodes.children_right)[node])
            assert_array_equal(paths[row, starts[index] : starts[index + 1]].indices, path)
            assert model.apply(X[[row]])[0, index] == tree.apply(X[[row]])[0] == path[-1]


@pytest.mark.parametrize("min_samples_leaf", [1, 10])
def test_quantiles_match_weighted_quantiles_of_the_leaves(min_samples_leaf):
    weights, new = RNG.uniform(0.5, 2, 200), RNG.normal(size=(30, 5))
    model = qw.RandomForestRegressor(7, min_samples_leaf=min_samples_leaf, quantiles=True)
    model = pickle.loads(pickle.dumps(model.set_params(random_state=0).fit(X, VALUES, weights)))
    shares = [0.9, 0, 0.33, 0.5, 1]
    together = (model.apply(new)[:, None] == model.apply(X)[None]) * weights[:, None]
    masses = (together / together.sum(1, keepdims=True)).sum(2)
    levels = np.interp(shares, np.linspace(0, 1, 201), model._model.records["quantile_levels_"])
    expected = [np.quantile(VALUES, levels, weights=mass, method="inverted_cdf") for mass in masses]
    shifts = np.interp(shares, np.linspace(0, 1, 201), model._model.records["quantile_shifts_"])
    expected = np.clip(expected + shifts, VALUES.min(), VALUES.max())
    assert_array_equal(model.predict_quantiles(new, shares), expected)
    assert_array_equal(model.predict_quantiles(new, 0.5), np.array(expected)[:, 3])


def test_quantiles_of_an_unseen_category_come_from_its_multiway_node():
    frame, y = pd.DataFrame({"c": list("aabbcc")}), [1, 2, 3, 4, 5, 6]
    model = qw.RandomForestRegressor(
        2, bootstrap=False, categorical_split="multiway", quantiles=True
    )
    new = pd.DataFrame({"c": ["b", "z"]})
    assert_array_equal(model.fit(frame, y).predict_quantiles(new, [0, 1]), [[3, 4], [1, 6]])


def test_progress_goes_to_standard_error(capsys):
    qw.RandomForestRegressor(3, verbose=1).fit(X, VALUES)
    printed = capsys.readouterr()
    assert "3/3" in printed.err
    assert not printed.out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"oob_score": True, "bootstrap": False}, "bootstrap=True"),
        ({"max_samples": 0.5, "bootstrap": False}, "max_samples"),
        ({"aggregation": "vote"}, "aggregation"),
        ({"criterion": "poisson"}, "negative"),
        ({"monotonic_cst": [1, 0]}, "each of the 5 columns"),
        ({"n_estimators": 0}, "n_estimators"),
        ({"n_jobs": 0}, "n_jobs"),
    ],
)
def test_a_refused_fit_names_the_cause_and_keeps_the_model(options, message):
    model = qw.RandomForestRegressor(2).fit(X, VALUES)
    ensemble = model.ensemble_
    with pytest.raises(ValueError, match=message):
        model.set_params(**options).fit(X, VALUES)
    assert model.ensemble_ is ensemble


def test_results_that_were_not_asked_for_are_refused():
    model = qw.RandomForestRegressor(2, oob_score=True, quantiles=True).fit(X, VALUES)
    with pytest.raises(ValueError, match="same rows"):
        model.set_params(warm_start=True, n_estimators=3).fit(X[::-1], VALUES[::-1])
    model.set_params(warm_start=False, oob_score=False, quantiles=False).fit(X, VALUES)
    assert not hasattr(model, "oob_score_")
    with pytest.raises(ValueError, match="oob_score=True"):
        model.oob_curve()
    with pytest.raises(ValueError, match="quantiles=True"):
        model.predict_quantiles(X, [0.5])
