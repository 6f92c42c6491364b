"""A booster's quantiles."""

import json

import numpy as np
import pandas as pd
import pytest
from saved_models import FOLDER, rows_to_predict
from scipy import sparse, stats

import quickwood as qw
from quickwood.backends import intervals

LEVELS = np.arange(1, 20) / 20


def table(n_rows, seed=0):
    """The rows, their targets, and the true mean and deviation of each."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(-1, 1, (n_rows, 3))
    mean, deviation = 3 * X[:, 0] + np.sin(3 * X[:, 2]), np.exp(X[:, 1] - X[:, 0] / 2)
    return X, rng.normal(mean, deviation), mean, deviation


def pinball(y, quantiles, levels):
    errors = y[:, None] - quantiles
    return np.maximum(levels * errors, (levels - 1) * errors).mean()


def fitted(X, y, quantiles=True, **options):
    options = {"n_estimators": 40, "max_leaf_nodes": 8, "random_state": 0} | options
    return qw.GradientBoostingRegressor(quantiles=quantiles, **options).fit(X, y)


@pytest.mark.parametrize("quantiles", [True, LEVELS], ids=["any", "listed"])
def test_levels_are_calibrated_near_the_truth_and_never_cross(quantiles):
    (X, y, *_), (new, truth, mean, deviation) = table(4000), table(20_000, 1)
    model = fitted(X, y, quantiles)
    found = model.predict_quantiles(new, LEVELS)
    assert (np.diff(found) >= 0).all()
    assert np.abs((truth[:, None] <= found).mean(axis=0) - LEVELS).max() < 0.025
    is_inside = (found[:, 0] <= truth) & (truth <= found[:, -1])
    for rows in (deviation < 0.6, deviation > 1.6):
        assert 0.85 < is_inside[rows].mean() < 0.96
    best = mean[:, None] + deviation[:, None] * stats.norm.ppf(LEVELS)
    assert pinball(truth, found, LEVELS) < 1.06 * pinball(truth, best, LEVELS)
    np.testing.assert_array_equal(model.predict(new), fitted(X, y, False).predict(new))


def test_slopes_are_those_of_a_search_of_every_line():
    rng = np.random.default_rng(0)
    predictions, weights = rng.uniform(1, 9, 60), rng.uniform(1, 3, 60)
    y, knots = predictions * rng.gamma(4, 0.25, 60), np.array([0.1, 0.5, 0.9])

    def least_loss(level, slope):
        residuals = y - slope * predictions
        errors = residuals[:, None] - residuals
        return (weights @ np.maximum(level * errors, (level - 1) * errors)).min()

    for level, slope in zip(
        knots, intervals._best_slopes(knots, y, weights, predictions), strict=True
    ):
        assert least_loss(level, slope) <= 1.001 * min(
            least_loss(level, s) for s in intervals._SLOPES
        )


@pytest.mark.parametrize("signs", [[1, 0, 0], [1, -1, 1]])
def test_quantiles_obey_monotonic_constraints(signs):
    X, y, *_ = table(1000)
    model = fitted(X, y, monotonic_cst=signs)
    rows = np.repeat(X[:20], 30, axis=0)
    rows[:, 0] = np.tile(np.linspace(-1, 1, 30), 20)
    found = model.predict_quantiles(rows, LEVELS).reshape(20, 30, -1)
    assert np.diff(found, axis=1).min() > -1e-12


def test_rows_in_time_order_are_calibrated_on_later_rows():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"time": pd.date_range("2020", periods=1500, freq="h")})
    y = rng.normal(size=1500).cumsum()
    widths = [
        np.ptp(fitted(frame, y, validation=kind).predict_quantiles(frame[-1:], [0.05, 0.95]))
        for kind in ("random", "auto")
    ]
    assert widths[1] > 1.5 * widths[0]


def test_intervals_allow_for_a_new_level_in_a_later_span_of_time():
    frame, covered = pd.DataFrame({"time": pd.date_range("2020", periods=900, freq="h")}), []
    for seed in range(30):
        rng = np.random.default_rng(seed)
        y = np.repeat(rng.normal(size=9), 100) + rng.normal(size=900) / 3
        low, high = fitted(frame[:800], y[:800]).predict_quantiles(frame[800:], [0.05, 0.95]).T
        covered.append((low <= y[800:]) & (y[800:] <= high))
    assert np.mean(covered) > 0.83


def test_quantiles_follow_the_exposure():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"age": rng.random(1500), "years": rng.uniform(1, 30, 1500)})
    y = rng.poisson(frame["years"] * (1 + frame["age"]))
    model = fitted(frame, y, [0.5], loss="poisson", exposure_column="years")
    found = model.predict_quantiles({"age": [0.5, 0.5], "years": [4, 28]}, 0.5)
    np.testing.assert_allclose(found, [6, 42], rtol=0.2)


def test_defaults_save_serve_and_export(tmp_path):
    X, y, *_ = table(300)
    frame = pd.DataFrame(X).add_prefix("x").assign(kind=np.where(y > 0, "a", "b"))
    model = qw.GradientBoostingRegressor(quantiles=LEVELS, random_state=0).fit(frame, y)
    found = model.predict_quantiles(frame, LEVELS)
    model.save(tmp_path / "m.qw")
    for loaded in (qw.load(tmp_path / "m.qw"), qw.serve.load(tmp_path / "m.qw")):
        np.testing.assert_array_equal(loaded.predict_quantiles(frame, LEVELS), found)
        assert loaded.predict_quantiles_one(frame.iloc[0].to_dict(), 0.05) == found[0, 0]
    runtime = pytest.importorskip("onnxruntime")
    session = runtime.InferenceSession(qw.to_onnx(model).SerializeToString())
    given = {name: frame[[name]].to_numpy(object if name == "kind" else float) for name in frame}
    np.testing.assert_allclose(session.run(["quantiles"], given)[0], found, atol=1e-9)


def test_sparse_tables_threads_and_units_change_nothing():
    X, y, *_ = table(500)
    found = fitted(X, y, n_jobs=1).predict_quantiles(X, LEVELS)
    table_ = sparse.csc_array(X)
    other = fitted(table_, y * 2.0**600, n_jobs=2).predict_quantiles(table_, LEVELS)
    np.testing.assert_allclose(other / 2.0**600, found, atol=1e-4)


def test_a_saved_model_gives_the_quantiles_that_it_did():
    path = FOLDER / "v3-quantile-booster.qw"
    found = qw.load(path).predict_quantiles(rows_to_predict(), [0.1, 0.5, 0.9])
    np.testing.assert_allclose(
        found, json.loads(path.with_suffix(".json").read_text())["quantiles"]
    )


def test_a_constant_target_is_every_quantile():
    X = table(40)[0]
    assert (fitted(X, np.full(40, 7.0)).predict_quantiles(X, [0, 0.3, 1]) == 7).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantiles": [5, 95]}, "between 0 and 1, such as 0.95 for 95%, but one is 5"),
        ({"quantiles": [0.5, np.nan]}, "one is nan"),
        ({"quantiles": [0.0]}, "one is 0"),
        ({"quantiles": []}, "a list of 1 to"),
        ({"quantiles": ["low"]}, "a list of 1 to"),
        ({"warm_start": True}, "cannot be combined with warm_start"),
        ({"device": "cuda"}, "cannot be combined with device='cuda'"),
    ],
)
def test_bad_levels_are_refused_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        fitted(*table(40)[:2], **options)


def test_what_a_model_lacks_is_refused_by_name():
    X, y, *_ = table(40)
    with pytest.raises(ValueError, match=r"has the quantiles \[0.1, 0.9\], but not 0.5"):
        fitted(X, y, [0.9, 0.1]).predict_quantiles(X, [0.1, 0.5])
    with pytest.raises(ValueError, match="at least 20 rows"):
        fitted(X[:5], y[:5])
    with pytest.raises(ValueError, match="several targets"):
        fitted(X, X)
