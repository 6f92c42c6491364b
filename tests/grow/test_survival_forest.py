"""The survival forest's splits and curves, against slow and obvious versions."""

import itertools

import numpy as np
import pandas as pd
import pytest
from mixed_tables import onnx_outputs
from scipy import sparse

import quickwood as qw
from quickwood.model.files.container import write_document
from quickwood.model.files.models import _pack_model
from quickwood.model.fitted import fitted_model


def patients(n_rows, seed=0):
    """With gaps, categories and tied times."""
    rng = np.random.default_rng(seed)
    size, ward = rng.random(n_rows), rng.integers(0, 5, n_rows)
    days = rng.exponential(30 * np.exp(-2 * size - ward % 2)).round()
    watched = rng.integers(0, 25, n_rows)
    X = pd.DataFrame(
        {
            "size": np.where(rng.random(n_rows) < 0.15, np.nan, size),
            "stage": rng.integers(0, 4, n_rows),
            "ward": pd.Categorical.from_codes(np.where(ward == 3, -1, ward), list("abcde")),
        }
    )
    return X, np.rec.fromarrays([days <= watched, np.minimum(days, watched)], names="event,time")


def log_rank(y, weights, is_left):
    observed, expected = np.zeros(2), np.zeros(2)
    for time in np.unique(y.time[y.event]):
        at_risk = np.bincount(is_left, weights * (y.time >= time), 2)
        events = np.bincount(is_left, weights * (y.time == time) * y.event, 2)
        observed, expected = observed + events, expected + events.sum() * at_risk / at_risk.sum()
    return ((observed - expected) ** 2 / expected).sum() if expected.all() else 0.0


def kaplan_meier(y, weights, times):
    curve = np.ones(len(times))
    for time in np.unique(y.time[y.event & (weights > 0)]):
        hazard = weights[y.event & (y.time == time)].sum() / weights[y.time >= time].sum()
        curve[times >= time] *= 1 - hazard
    return curve


def one_tree(**parameters):
    return qw.RandomSurvivalForest(1, bootstrap=False, max_features=None, **parameters)


@pytest.mark.parametrize("seed", range(6))
def test_every_split_of_numbers_is_the_best_by_log_rank(seed):
    X, y = patients(70, seed)
    X, weights = X[["size", "stage"]].to_numpy(), np.random.default_rng(seed).random(70) + 0.1
    forest = one_tree(min_samples_leaf=4).fit(X, y, weights)
    trees = forest.ensemble_.trees

    def check(node, rows):
        sides = [
            (column <= cut) | (np.isnan(column) & gaps_left)
            for column, gaps_left in itertools.product(X[rows].T, (False, True))
            for cut in np.unique(column)
        ]
        allowed = [side for side in sides if 4 <= side.sum() <= len(rows) - 4]
        best = max((log_rank(y[rows], weights[rows], side) for side in allowed), default=0)
        if node < 0:
            assert best < 1e-9 and trees.leaf_rows[~node] == len(rows)
            return
        values = X[rows, trees.column[node]]
        is_left = np.where(
            np.isnan(values), trees.flags[node] == 1, values <= trees.threshold[node]
        )
        assert trees.gain[node] == pytest.approx(best)
        assert log_rank(y[rows], weights[rows], is_left) == pytest.approx(best)
        check(trees.children[node, 0], rows[is_left])
        check(trees.children[node, 1], rows[~is_left])

    check(0, np.arange(70))


@pytest.mark.parametrize("seed", range(3))
def test_categories_and_their_gaps_are_parted_by_hazard(seed):
    X, y = patients(600, seed)
    forest = one_tree(max_depth=1).fit(X[["ward"]], y)
    is_left = forest.apply(X[["ward"]])[:, 0] == 1
    assert len(set(is_left == (X["ward"].isna() | (X["ward"] == "b")))) == 1
    assert forest.ensemble_.trees.gain[0] == pytest.approx(log_rank(y, np.ones(600), is_left))


def test_curves_and_risks_come_from_the_leaves_kaplan_meier_curves():
    X, y = patients(150)
    forest = qw.RandomSurvivalForest(4, min_samples_leaf=5, oob_score=True, random_state=0).fit(
        X, y
    )
    times = np.concatenate([[7.5, 0, np.inf, 3, 3], y.time[y.event]])
    counts = np.array([np.bincount(rows, minlength=150) for rows in forest.estimators_samples_])
    curves = np.empty((4, 150, len(times)))
    for tree, leaves in enumerate(forest.apply(X).T):
        for leaf in np.unique(leaves):
            curves[tree, leaves == leaf] = kaplan_meier(y, counts[tree] * (leaves == leaf), times)
    assert forest.predict_survival_function(X, times) == pytest.approx(curves.mean(0), abs=1e-6)
    risks, is_out = 1 - curves[:, :, 5:].mean(axis=2), counts == 0
    assert forest.predict(X) == pytest.approx(risks.mean(axis=0))
    unseen = np.ma.array(risks, mask=~is_out).mean(axis=0).filled(np.nan)
    assert forest.oob_prediction_ == pytest.approx(unseen, nan_ok=True)
    rows = is_out.any(axis=0)
    times, events, found = y.time[rows], y.event[rows], forest.oob_prediction_[rows]
    pairs = events[:, None] & ((times[:, None] < times) | ((times[:, None] == times) & ~events))
    assert forest.oob_score_ == pytest.approx(
        (np.sign(found[:, None] - found)[pairs].mean() + 1) / 2
    )


def test_the_model_is_the_same_on_any_threads_and_from_a_sparse_table():
    rng = np.random.default_rng(0)
    X = sparse.random(300, 40, density=0.04, format="csr", random_state=0)
    y = {"event": rng.random(300) < 0.7, "time": rng.random(300)}
    curves = [
        qw.RandomSurvivalForest(8, min_samples_leaf=2, n_jobs=n_jobs, random_state=0)
        .fit(table, y)
        .predict_survival_function(table, [0.2, 0.6])
        for table, n_jobs in [(X, 1), (X, 3), (X.toarray(), 2)]
    ]
    assert curves[0].std(axis=0).all()
    assert np.array_equal(curves[0], curves[1]) and np.array_equal(curves[0], curves[2])


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_only_the_ratios_of_weights_matter(scale):
    X, y = patients(200)
    weights = np.arange(200) % 3
    first, second = (
        qw.RandomSurvivalForest(5, oob_score=True, random_state=0).fit(X, y, weights * factor)
        for factor in (1, scale)
    )
    assert first.predict(X) == pytest.approx(second.predict(X))
    assert first.oob_score_ == pytest.approx(second.oob_score_)
    assert np.isnan(first.oob_prediction_[::3]).all()


def test_copies_and_many_levels_do_not_pass_for_signal():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"noise": rng.random(400), "id": rng.integers(0, 90, 400).astype(str)})
    y, rows = patients(400, seed=1)[1], np.tile(np.arange(400), 3)
    forest = qw.RandomSurvivalForest(30, min_samples_leaf=1, oob_score=True, random_state=0)
    assert forest.fit(X.iloc[rows], y[rows]).oob_score_ == pytest.approx(0.5, abs=0.08)
    assert len(forest.ensemble_.trees.set_codes) and forest.score(X, y) > 0.7
    assert len(fitted_model(forest).records["leaf_curves_"][1]) <= 30 * y.event.sum()


def test_a_weekday_is_learned_from_a_date():
    rng = np.random.default_rng(0)
    dates = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 2000, 600), "D")
    y = {
        "event": np.ones(600, bool),
        "time": rng.exponential(np.where(dates.day_of_week < 3, 1, 20)),
    }
    forest = qw.RandomSurvivalForest(20, oob_score=True, random_state=0)
    assert forest.fit(pd.DataFrame({"admitted": dates}), y).oob_score_ > 0.66


def test_it_saves_serves_explains_and_exports(tmp_path):
    X, y = patients(200)
    forest = qw.RandomSurvivalForest(5, oob_score=True, random_state=0).fit(X, y)
    forest.save(tmp_path / "forest.qw")
    risks, curves = forest.predict(X), forest.predict_survival_function(X, [2, 9])
    served = qw.serve.load(tmp_path / "forest.qw")
    assert np.array_equal(served.predict(X), risks)
    assert np.array_equal(served.predict_survival_function(X, [2, 9]), curves)
    opened = qw.load(tmp_path / "forest.qw")
    assert np.array_equal(opened.predict_survival_function(X, [2, 9]), curves)
    assert onnx_outputs(qw.to_onnx(opened), X)[0].ravel() == pytest.approx(risks)
    assert forest.shap_values(X).sum(axis=1) + forest.expected_value_ == pytest.approx(risks)
    assert forest.feature_importances_.argmin() == 1


@pytest.mark.parametrize(
    ("part", "value"), [(0, -1), (0, 1_000), (1, -1), (1, 1_000), (2, np.nan), (2, 1.5)]
)
def test_damaged_curves_are_refused(tmp_path, part, value):
    model = fitted_model(qw.RandomSurvivalForest(2).fit(*patients(100)))
    model.records["leaf_curves_"][part][0] = value
    write_document(tmp_path / "forest.qw", _pack_model(model))
    with pytest.raises(qw.ModelFileError, match=r"leaf.*(range|match)"):
        qw.serve.load(tmp_path / "forest.qw")


@pytest.mark.parametrize("n_rows", [1, 2, 9])
def test_a_few_rows_that_cannot_be_told_apart_give_one_curve(n_rows):
    X, y = np.full((n_rows, 2), np.nan), {"event": [True] * n_rows, "time": [5.0] * n_rows}
    forest = qw.RandomSurvivalForest(3, oob_score=True).fit(X, y)
    assert forest.predict_survival_function(X[:1], [4, 5]).tolist() == [[1, 0]]
    assert np.isnan(forest.oob_score_)
