import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from mixed_tables import onnx_outputs
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats

import quickwood as qw
from quickwood import serve
from quickwood.explain.report.survival import kaplan_meier
from quickwood.selection import trials

RNG = np.random.default_rng(0)
N = 900
X = pd.DataFrame({"a": RNG.normal(size=N), "b": RNG.normal(size=N), "c": RNG.choice([*"xyz"], N)})
SIGNAL = X["a"].to_numpy() + (X["c"] == "x").to_numpy()
QUERIES = RNG.integers(0, 90, N)
GRADES = np.digitize(SIGNAL + RNG.normal(0, 0.5, N), [0, 1, 2])
DAYS, WATCHED = RNG.exponential(np.exp(-SIGNAL)), RNG.exponential(2, N)
OUTCOMES = pd.DataFrame({"event": DAYS < WATCHED, "time": np.minimum(DAYS, WATCHED)})
NUMBERS = X[["a", "b"]].to_numpy()


def ranker(**parameters):
    return qw.GradientBoostingRanker(**{"n_estimators": 20, "random_state": 0} | parameters)


def survival(**parameters):
    return qw.GradientBoostingSurvival(**{"n_estimators": 20, "random_state": 0} | parameters)


@pytest.mark.parametrize("loss", ["lambdamart", "softmax"])
def test_a_default_ranker_orders_new_queries(loss):
    old, new = QUERIES < 60, QUERIES >= 60
    model = ranker(n_estimators="auto", loss=loss).fit(X[old], GRADES[old], qid=QUERIES[old])
    assert model.score(X[new], GRADES[new], qid=QUERIES[new]) > 0.9
    assert "whole queries" in model.params_["validated_on"]


def test_queries_may_be_given_in_any_way():
    expected = ranker().fit(NUMBERS, GRADES, qid=QUERIES).predict(NUMBERS)
    frame = X[["a", "b"]].assign(search=[f"q{query}" for query in QUERIES])
    by_name = ranker(query_column="search").fit(frame, GRADES)
    assert list(by_name.feature_names_in_) == ["a", "b"]
    assert_array_equal(by_name.predict(frame), expected)
    assert by_name.score(frame, GRADES) == by_name.score(X, GRADES, qid=QUERIES)
    assert_array_equal(ranker().fit(NUMBERS, np.c_[GRADES, QUERIES]).predict(NUMBERS), expected)
    for table in (wide := np.c_[NUMBERS, QUERIES], sparse.csr_array(wide)):
        by_position = ranker(query_column=2).fit(table, GRADES)
        assert by_position.feature_importances_[2] == 0
        assert np.corrcoef(by_position.predict(table), expected)[0, 1] > 0.99


def test_sampling_and_validation_keep_queries_whole(monkeypatch):
    queries = RNG.permutation(np.arange(N) // 9)
    model = ranker(subsample=0.5, early_stopping=True, validation_fraction=0.3, n_iter_no_change=20)
    trees = qw.to_frame(model.fit(X, GRADES, qid=queries))
    sizes = [model.ensemble_.trees.leaf_rows.sum(), *trees.query("node == 0")["rows"]]
    assert len(set(sizes)) > 3 and not np.mod(sizes, 9).any()

    samples, sample = [], qw.backends.local.LocalBackend.sample
    monkeypatch.setattr(trials, "TRIAL_ROWS", 600)
    monkeypatch.setattr(
        qw.backends.local.LocalBackend,
        "sample",
        lambda *a: samples.append(sample(*a)) or samples[0],
    )
    ranker(n_estimators="auto").fit(X, GRADES, qid=queries)
    assert set(np.unique(samples[0].parts[0].context, return_counts=True)[1]) == {9}


def test_queries_with_nothing_to_order_change_nothing():
    grades = np.where(QUERIES < 20, 2, GRADES)
    queries, rest = np.where(QUERIES < 10, -1 - np.arange(N), QUERIES), QUERIES >= 20
    model = ranker().fit(X, grades, qid=queries)
    expected = model.score(X[rest], grades[rest], qid=queries[rest])
    assert model.score(X, grades, qid=queries) == pytest.approx(expected) and expected > 0.9


def test_given_validation_rows_are_scored_by_the_fields_own_measure():
    old, new = QUERIES < 60, QUERIES >= 60
    model = ranker(query_column="q").fit(
        X[old].assign(q=QUERIES[old]), GRADES[old], X_val=X[new].assign(q=QUERIES[new] - 60),
        y_val=GRADES[new],
    )  # fmt: skip
    found = model.score(X[new], GRADES[new], qid=QUERIES[new])
    assert model.validation_score_[model.n_iter_] == pytest.approx(found, abs=0.02)  # Ties differ.


@pytest.mark.parametrize(
    ("parameters", "y", "qid", "message"),
    [
        ({}, GRADES, None, "needs each row's query"),
        ({"query_column": "c"}, GRADES, QUERIES, "just one of"),
        ({"query_column": "d"}, GRADES, None, "'d' is not a column"),
        ({}, GRADES, np.where(np.arange(N) == 7, np.nan, QUERIES), "query id is missing in row 7"),
        ({}, GRADES, [None, *map(str, QUERIES[1:])], "query id is missing in row 0"),
        ({}, GRADES, np.bincount(QUERIES), "not the sizes of the queries"),
        ({}, GRADES - 1, QUERIES, "grade must be 0 or more"),
        ({}, GRADES, np.arange(N), "one row or equal grades"),
        ({}, QUERIES % 3, QUERIES, "one row or equal grades"),
        ({"device": "cuda"}, GRADES, QUERIES, "does not support a ranking loss"),
    ],
)
def test_a_ranker_names_what_is_wrong(parameters, y, qid, message):
    with pytest.raises(ValueError, match=message):
        ranker(**parameters).fit(X, y, qid=qid)


@pytest.mark.parametrize("loss", ["cox", "weibull", "lognormal", "loglogistic"])
def test_default_survival_curves_are_near_the_truth(loss):
    model = survival(n_estimators="auto", loss=loss).fit(X[:700], OUTCOMES[:700])
    times = np.array([1, 0, 0.1, 0.5, np.inf])
    curves = model.predict_survival_function(X[700:], times)
    truth = np.exp(-np.outer(np.exp(SIGNAL[700:]), times))
    assert np.abs(curves - truth)[:, :4].mean() < 0.05
    assert (curves[:, 1] == 1).all() and (np.diff(curves[:, np.argsort(times)]) <= 0).all()
    assert model.score(X[700:], OUTCOMES[700:]) > 0.68


def test_curves_with_nothing_to_learn_are_kaplan_and_meiers():
    outcomes, times = np.c_[OUTCOMES["event"], np.ceil(OUTCOMES["time"] * 4)], np.arange(6.0)
    censored = stats.CensoredData.right_censored(outcomes[:, 1], outcomes[:, 0] == 0)
    expected = stats.ecdf(censored).sf.evaluate(times)
    assert_allclose(kaplan_meier(outcomes, np.ones(N), times), expected)
    model = survival().fit(np.ones((N, 1)), outcomes)
    assert_allclose(model.predict_survival_function([[1]], times)[0], expected, atol=2e-3)


def test_rows_sorted_by_duration_are_not_taken_for_a_time_series():
    rows = np.argsort(OUTCOMES["time"])
    model = survival(early_stopping=True).fit(X.iloc[rows], OUTCOMES.iloc[rows])
    assert model.params_["validation"] == "random"


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"loss": "weibull"}, "no events at time 0"),
        ({"scale": 1}, "scale is not for loss='cox'"),
        ({"device": "cuda"}, "does not support loss='cox'"),
    ],
)
def test_survival_names_what_is_wrong(parameters, message):
    with pytest.raises(ValueError, match=message):
        survival(**parameters).fit(X, OUTCOMES.assign(time=OUTCOMES["time"].round()))


@pytest.mark.parametrize("n_rows", [2, 9, 30])
def test_tiny_tables_fit(n_rows):
    steps = np.arange(n_rows)
    for model, y in [
        (ranker(n_estimators="auto"), np.c_[steps % 2, steps // 5]),
        (survival(n_estimators="auto"), np.c_[steps == 0, steps + 1]),
        (survival(n_estimators="auto", loss="weibull"), np.c_[steps == 0, steps + 1]),
    ]:
        assert np.isfinite(model.fit(X[:n_rows], y).predict(X)).all()


@pytest.mark.parametrize(
    ("model", "y", "heading"),
    [
        (ranker(), np.c_[GRADES, QUERIES], "Worst-ordered queries"),
        (survival(), OUTCOMES, "Survival by risk"),
    ],
)
def test_models_save_explain_export_and_report(model, y, heading, tmp_path):
    expected = model.fit(X, y).predict(X)
    model.save(tmp_path / "model.qw")
    loaded = qw.load(tmp_path / "model.qw")
    assert_array_equal(loaded.predict(X), expected)
    assert_array_equal(list(loaded.staged_predict(X))[-1].round(9), expected.round(9))
    assert_allclose(loaded.shap_values(X).sum(1) + loaded.expected_value_, expected, atol=1e-9)
    assert_allclose(onnx_outputs(qw.to_onnx(loaded), X)[0], expected, atol=1e-12)
    assert qw.importances(loaded, X, y)["column"].tolist() == ["a", "c", "b"]
    qw.report(loaded, X, y, tmp_path / "report.html")
    assert heading in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    "change", [{"baseline_hazard_": np.array([0.1])}, {"event_times_": np.array([np.nan])}]
)
def test_a_damaged_baseline_is_refused(change, tmp_path):
    model = survival().fit(X, OUTCOMES)
    model._hold(model._model.replace(records={**model._model.records, **change}))
    with pytest.raises(ValueError, match="does not match"):
        model.save(tmp_path / "model.qw")


def test_the_peers_rankers_convert_to_rankers():
    rows = np.argsort(QUERIES)
    table, small = (NUMBERS[rows], GRADES[rows]), {"n_estimators": 5, "n_jobs": 1}
    for source in (
        xgboost.XGBRanker(**small).fit(*table, qid=QUERIES[rows]),
        lightgbm.LGBMRanker(**small, verbose=-1).fit(*table, group=np.bincount(QUERIES)),
    ):
        converted = qw.convert(source)
        assert type(converted) is qw.GradientBoostingRanker
        assert_allclose(converted.predict(NUMBERS), source.predict(NUMBERS), atol=1e-5)


@pytest.mark.parametrize("noise", ["normal", "logistic", "extreme"])
def test_xgboosts_failure_times_convert_with_their_likelihood(noise, tmp_path):
    events, times = OUTCOMES["event"], OUTCOMES["time"].to_numpy().clip(0.05, 3)
    rows = xgboost.DMatrix(NUMBERS)
    rows.set_info(label_lower_bound=times, label_upper_bound=np.where(events, times + 0.1, np.inf))
    settings = {"aft_loss_distribution": noise, "aft_loss_distribution_scale": 1.5, "nthread": 1}
    watch = {"evals": [(rows, "rows")], "evals_result": (history := {}), "verbose_eval": False}
    settings["eval_metric"] = "aft-nloglik"  # Or the metric would ignore the scale.
    source = xgboost.train({"objective": "survival:aft", **settings}, rows, 5, **watch)
    qw.convert(source).save(tmp_path / "model.qw")
    model = qw.load(tmp_path / "model.qw")
    assert_allclose(np.exp(-model.predict(NUMBERS)), source.predict(rows), 1e-5)
    before, after = (
        model.predict_survival_function(NUMBERS, t).diagonal() for t in (times, times + 0.1)
    )
    loss = -np.log(before - events * after).mean()
    assert loss == pytest.approx(history["rows"]["aft-nloglik"][-1], 1e-4)
    served = serve.load(tmp_path / "model.qw").predict_survival_function(NUMBERS, times)
    assert_array_equal(served.diagonal(), before)
    rows = xgboost.DMatrix(NUMBERS, base_margin=times)
    assert_allclose(np.exp(-model.predict(NUMBERS, times)), source.predict(rows), 1e-5)


def test_a_converted_cox_model_has_risks_but_no_curves():
    signed = np.where(OUTCOMES["event"], 1, -1) * OUTCOMES["time"]
    source = xgboost.XGBRegressor(objective="survival:cox", n_estimators=5, n_jobs=1)
    model = qw.convert(source.fit(NUMBERS, signed))
    assert model.score(NUMBERS, OUTCOMES) > 0.7
    with pytest.raises(ValueError, match="no baseline"):
        model.predict_survival_function(NUMBERS, [1])


def test_catboosts_rankers_and_survival_models_convert():
    catboost = pytest.importorskip("catboost")
    small = {"iterations": 20, "verbose": 0, "thread_count": 1, "allow_writing_files": False}
    rows, events, times = np.argsort(QUERIES), OUTCOMES["event"], OUTCOMES["time"]
    source = catboost.CatBoostRanker(**small).fit(NUMBERS[rows], GRADES[rows], QUERIES[rows])
    assert qw.convert(source).score(NUMBERS, GRADES, qid=QUERIES) > 0.8
    for loss, y, sign in [
        ("Cox", np.where(events, times, -times), 1),
        ("SurvivalAft:dist=Extreme;scale=1.5", np.c_[times, np.where(events, times, -1)], -1),
    ]:
        source = catboost.CatBoostRegressor(loss_function=loss, **small).fit(NUMBERS, y)
        model = qw.convert(source)
        assert_allclose(model.predict(NUMBERS), sign * source.predict(NUMBERS), atol=1e-12)
        assert model.score(NUMBERS, OUTCOMES) > 0.65
    assert (model.distribution_, model.scale_) == ("weibull", 1.5)


def test_dask_refuses_them_by_name():
    dask = pytest.importorskip("quickwood.dask")
    with pytest.raises(
        AttributeError, match="GradientBoostingRanker cannot be fitted on a cluster"
    ):
        dask.GradientBoostingRanker()


@pytest.mark.parametrize("loss", ["cox", "weibull"])
def test_a_monotonic_constraint_holds_for_the_risk(loss):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 2))
    y = np.c_[rng.random(400) < 0.7, rng.exponential(np.exp(-X[:, 0]))]
    model = qw.GradientBoostingSurvival(loss=loss, n_estimators=30, monotonic_cst=[1, 0])
    risk = model.fit(X, y).predict(np.c_[np.linspace(-2, 2, 50), np.zeros(50)])
    assert (np.diff(risk) >= 0).all() and risk[-1] > risk[0] + 1
