"""Fits on worker processes, beside the same fits on one machine."""

import io
import itertools
import json
import os
import pickle
import signal
import time

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from distributed import Client, LocalCluster
from sklearn.base import clone

import quickwood as qw
import quickwood.dask as qd
from quickwood.backends.dask import booster, cluster, forest, holder, survey
from quickwood.cli import main

BOOSTER = {"n_estimators": 4, "random_state": 0}
pytestmark = pytest.mark.filterwarnings("ignore:Sending large graph")


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """Three workers, of which one has two threads."""
    folder = str(tmp_path_factory.mktemp("workers"))
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": folder}
    with LocalCluster(n_workers=0, threads_per_worker=1, memory_limit="4GB", **options) as local:
        spec = local.new_spec
        for name, n_threads in enumerate([1, 2, 1]):
            local.worker_spec[name] = {
                **spec,
                "options": {**spec["options"], "nthreads": n_threads},
            }
        local.scale(3)
        with Client(local) as client:
            client.wait_for_workers(3)
            yield client


def use_workers(monkeypatch, count):
    start = cluster.Cluster.__init__

    def limited(self, n_jobs):
        start(self, n_jobs)
        self.workers = self.workers[:count]

    monkeypatch.setattr(cluster.Cluster, "__init__", limited)


def make_frame(n_rows, seed=0):
    """Sorted by label, with a class and a category that only the last rows have."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(n_rows, 3)), columns=["a", "b", "c"])
    town = rng.integers(30, size=n_rows)
    frame["town"] = [f"town {number}" for number in town]
    frame["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(900, size=n_rows), "D")
    frame["flag"] = rng.random(n_rows) < 0.3
    signal = frame.a * frame.b + frame.c + np.sin(town) + frame.flag
    frame["number"] = 1e6 + signal + rng.normal(size=n_rows) / 2
    frame["weight"] = rng.choice([0, 0.1, 0.7], n_rows)
    frame = frame.sort_values("number", ignore_index=True)
    frame["label"] = np.where(frame.number > 1e6, "high", "low")
    frame["grade"] = frame.label.mask(frame.index >= n_rows - 40, "top")
    frame.loc[n_rows - 30 :, "town"] = "far away"
    frame.loc[: n_rows // 10, "town"] = None
    frame.loc[rng.random(n_rows) < 0.1, "b"] = np.nan
    return frame


FEATURES = ["a", "b", "c", "town", "day", "flag"]


def spread(frame):
    """In uneven partitions, some empty."""
    bounds = (np.array([0, 0, 0.001, 0.05, 0.5, 0.5, 0.6, 0.7, 0.8, 0.9, 1]) * len(frame)).round()
    parts = [frame.iloc[int(start) : int(stop)] for start, stop in itertools.pairwise(bounds)]
    return dd.from_map(pd.DataFrame, parts, meta=frame[:0])


def fit_both(name, frame, target, weighted=False, validation=None, **settings):
    def fit(module, convert):
        table, extra = convert(frame), {}
        if validation is not None:
            held_out = convert(validation)
            extra = {"X_val": held_out[FEATURES], "y_val": held_out[target]}
        weights = table["weight"] if weighted else None
        model = getattr(module, name)(**settings)
        return model.fit(table[FEATURES], table[target], weights, **extra)

    return fit(qd, spread), fit(qw, pd.DataFrame)


def assert_identical(found, expected):
    assert found.schema_ == expected.schema_
    np.testing.assert_equal(tuple(found.ensemble_.trees), tuple(expected.ensemble_.trees))
    np.testing.assert_equal(found.ensemble_.base_score, expected.ensemble_.base_score)


@pytest.mark.parametrize("n_workers", [1, 2, 3])
def test_the_booster_is_that_of_one_machine(client, monkeypatch, n_workers):
    use_workers(monkeypatch, n_workers)
    frame = make_frame(110_000)  # More than the rows that bins are chosen from.
    assert_identical(*fit_both("GradientBoostingClassifier", frame, "label", **BOOSTER))


@pytest.mark.parametrize(
    ("name", "target", "settings"),
    [
        ("Classifier", "grade", {"class_weight": "balanced", "subsample": 0.7}),
        ("Classifier", "grade", {"class_weight": {"top": 0, "low": 2}, "max_depth": 4}),
        ("Regressor", "number", {"weighted": True, "max_features": 0.5}),
        ("Regressor", "weight", {"loss": "poisson", "monotonic_cst": {"a": 1}}),
    ],
)
def test_boosting_settings_change_nothing_either(client, monkeypatch, name, target, settings):
    monkeypatch.setattr(booster, "FAN_OUT", 1)  # Sums pass through the middle worker.
    name = f"GradientBoosting{name}"
    assert_identical(*fit_both(name, make_frame(6000), target, **BOOSTER, **settings))


def test_early_stopping_on_a_validation_table(client):
    settings = {"n_estimators": 60, "learning_rate": 0.9, "n_iter_no_change": 2, "random_state": 0}
    frame, validation = make_frame(3000), make_frame(1000, seed=1)
    found, expected = fit_both(
        "GradientBoostingRegressor", frame, "number", validation=validation, **settings
    )
    assert_identical(found, expected)
    assert found.n_iter_ < 20
    np.testing.assert_allclose(found.validation_score_, expected.validation_score_, rtol=1e-12)


def test_defaults_hold_out_rows_and_then_use_all(client):
    settings = {"learning_rate": 0.8, "random_state": 0}
    found, expected = fit_both(
        "GradientBoostingClassifier", frame := make_frame(6000), "label", **settings
    )
    assert found.params_["early_stopping"] and not found.params_["derived_columns"]
    assert found.params_.keys() == expected.params_.keys() and not found.params_["has_trials"]
    assert len(found.validation_score_) > found.params_["n_iter_no_change"]
    assert found.ensemble_.base_score == expected.ensemble_.base_score
    test = make_frame(3000, seed=1)
    expected.set_params(derived_columns=False).fit(frame[found.feature_names_in_], frame.label)
    assert found.score(test, test.label) > expected.score(test, test.label) - 0.02


def test_a_large_table_is_not_fitted_again(client, monkeypatch):
    monkeypatch.setattr("quickwood.estimators.boosting_parameters.REFIT_ROWS", 1000)
    X = np.random.default_rng(0).normal(size=(2000, 2))
    model = qd.GradientBoostingClassifier(learning_rate=0.8, tol=0.02, random_state=0)
    model.fit(da.from_array(X, chunks=1000), da.from_array(np.digitize(X.sum(1), [-1, 1])))
    assert not model.params_["refit"] and model.n_trees_per_iteration_ == 3
    assert len(model.validation_score_) == 1 + model.n_iter_ + model.params_["n_iter_no_change"]


def test_no_class_is_held_out_whole(client):
    y = np.repeat([0, 1, 2, 3, 4, 5], [200, 1, 1, 1, 1, 1])
    settings = {"n_estimators": 1, "early_stopping": True, "validation_fraction": 0.9}
    model = qd.GradientBoostingClassifier(**settings, random_state=0)
    model.fit(da.zeros((len(y), 1), chunks=50), da.from_array(y))
    assert model.predict_proba([[0]]).min() > 0.01


@pytest.mark.parametrize("is_sparse", [False, True])
def test_arrays_and_rows_kept_on_disk(client, is_sparse):
    X = np.random.default_rng(0).normal(size=(20_000, 6))
    X[np.abs(X) < 2 * is_sparse] = 0
    y, convert = X[:, 0] - X[:, 1] ** 2, scipy.sparse.csr_matrix if is_sparse else np.array
    rows = da.from_array(X, chunks=(7000, 6 if is_sparse else 4)).map_blocks(convert)

    def set_share(share):
        holder._RESIDENT_SHARE = share

    client.run(set_share, 0)
    try:
        found = qd.GradientBoostingRegressor(**BOOSTER).fit(rows, da.from_array(y, chunks=3000))
    finally:
        client.run(set_share, holder._RESIDENT_SHARE)
    assert_identical(found, qw.GradientBoostingRegressor(**BOOSTER).fit(convert(X), y))
    np.testing.assert_array_equal(found.predict(rows).compute(), found.predict(X))


@pytest.mark.parametrize(
    ("name", "target"), [("RandomForestClassifier", "grade"), ("ExtraTreesRegressor", "number")]
)
def test_a_table_that_fits_gives_the_forest_of_one_machine(client, name, target):
    settings = {"weighted": True, "n_estimators": 7, "random_state": 0}
    assert_identical(*fit_both(name, make_frame(3000), target, **settings))


@pytest.mark.parametrize("seed", range(3))
def test_sampled_trees_draw_rows_by_weight(client, monkeypatch, seed):
    monkeypatch.setattr(forest, "_TABLE_SHARE", 1e-3)
    settings = {"n_estimators": 2, "max_samples": 3000, "random_state": seed}
    frame = make_frame(30_000)
    found, expected = fit_both(
        "RandomForestClassifier", frame, "label", class_weight={"low": 30, "high": 1}, **settings
    )
    assert found.params_["sampled_across_partitions"]
    for ours, theirs in zip(found.estimators_, expected.estimators_, strict=True):
        assert ours.tree_.weighted_n_node_samples[0] == pytest.approx(3000)
        np.testing.assert_allclose(ours.tree_.value[0], theirs.tree_.value[0], atol=0.015)


def test_copies_share_a_bag_as_on_one_machine(client):
    frame = pd.concat([make_frame(1000)] * 2, ignore_index=True)
    settings = {"n_estimators": 3, "min_category_rows": 1, "random_state": 0}
    assert_identical(*fit_both("RandomForestClassifier", frame, "label", **settings))


def test_sampled_trees_see_all_of_a_sorted_table(client, monkeypatch):
    monkeypatch.setattr(forest, "_TABLE_SHARE", 1e-3)
    settings = {"n_estimators": 24, "max_samples": 3000, "random_state": 0}
    frame, test = make_frame(30_000), make_frame(5000, seed=1)
    found, expected = fit_both("RandomForestClassifier", frame, "grade", **settings)
    assert found.params_ == {"max_samples": 3000, "sampled_across_partitions": True}
    assert [tree.tree_.weighted_n_node_samples[0] for tree in found.estimators_] == [3000] * 24
    truth = test.grade.to_numpy()[:, None] == found.classes_
    ours, theirs = (((m.predict_proba(test) - truth) ** 2).sum(1).mean() for m in (found, expected))
    assert ours == pytest.approx(theirs, rel=0.03)
    table = spread(frame)
    with pytest.raises(ValueError, match="max_samples asks for 20,000 rows"):
        qd.RandomForestRegressor(max_samples=20_000).fit(table[FEATURES], table.number)
    extra = qd.ExtraTreesRegressor(2).fit(table[FEATURES], table.number)
    assert extra[1].tree_.n_node_samples[0] == extra.params_["max_samples"] < 10_000


@pytest.mark.parametrize("target", ["label", "grade"])
def test_predictions_are_lazy_and_the_model_is_ordinary(client, tmp_path, target):
    frame = make_frame(2000)
    model, _ = fit_both("GradientBoostingClassifier", frame, target, **BOOSTER)
    model.save(tmp_path / "model.qw")
    loaded, table = qw.load(tmp_path / "model.qw"), spread(frame)
    assert type(loaded) is type(model.to_local()) is qw.GradientBoostingClassifier
    assert clone(pickle.loads(pickle.dumps(model))).get_params() == loaded.get_params()
    for method in ("predict", "predict_proba", "decision_function", "apply", "shap_values"):
        result = getattr(model, method)(table)
        assert result.npartitions == table.npartitions
        same = np.testing.assert_array_equal if method == "predict" else np.testing.assert_allclose
        same(np.asarray(result.compute()), getattr(loaded, method)(frame))
    shares = qd.predict(loaded, table, "predict_proba").compute()
    assert list(shares) == list(model.classes_) and shares.index.equals(frame.index)
    with pytest.raises(ValueError, match="lacks columns"):
        model.predict(table[["a"]])


def test_a_column_of_ids_is_not_gathered(monkeypatch):
    monkeypatch.setattr(survey, "MOST_LEVELS", 3)
    parts = [survey._Seen("category", {f"{i}a": 1, "usual": 2, f"{i}b": 1}) for i in range(9)]
    counts = survey._merge_column("id", parts).counts
    assert len(counts) == 3 and counts["usual"] == 18


def test_rows_are_shared_by_threads_and_move_only_if_they_must():
    assert booster.share_out([10] * 4, [1, 1], [1, 0, 0, 1]) == [1, 0, 0, 1]
    assert np.bincount(booster.share_out([10] * 8, [1, 3], [0] * 8)).tolist() == [2, 6]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (qd.GradientBoostingRegressor(loss="huber"), "loss='huber' is not supported on Dask"),
        (qd.GradientBoostingRegressor(scoring="r2"), "scoring='r2'"),
        (qd.GradientBoostingRegressor(derived_columns=True), "derived_columns"),
        (qd.GradientBoostingClassifier(shared_trees=True), "shared_trees"),
        (qd.RandomForestRegressor(oob_score=True), "oob_score"),
        (qd.RandomForestRegressor(warm_start=True), "warm_start"),
        (qd.RandomForestClassifier(), r"Partition \d+: Unknown label type: continuous"),
    ],
)
def test_what_is_lacking_is_refused_by_name(client, model, message):
    table = spread(make_frame(2000))
    with pytest.raises(ValueError, match=message):
        model.fit(table[FEATURES], table.number)


def test_bad_tables_are_refused(client):
    frame, model = make_frame(2000), qd.GradientBoostingRegressor(**BOOSTER)
    table = spread(frame)
    with pytest.raises(TypeError, match="must be a Dask frame or array"):
        model.fit(frame[FEATURES], frame.number)
    with pytest.raises(ValueError, match="X has 10 partitions, but y has 2"):
        model.fit(table[FEATURES], dd.from_pandas(frame.number, 2))
    with pytest.raises(ValueError, match="weight of zero"):
        model.fit(table[FEATURES], table.number, table.weight * 0)
    parts = [{"x": [1.5, 2.5], "y": [1, 2]}, {"x": ["u", "v"], "y": [3, 4]}]
    mixed = dd.from_map(pd.DataFrame, parts, meta={"x": float, "y": int}, enforce_metadata=False)
    with pytest.raises(ValueError, match="'x' holds numbers in one partition and text in another"):
        model.fit(mixed[["x"]], mixed.y)


def run(capsys, *arguments):
    status = main(list(map(str, arguments)))
    printed = capsys.readouterr()
    return printed.err if status else printed.out


def test_the_command_line_on_a_folder(client, tmp_path, capsys):
    frame = make_frame(3000).drop(columns=["number", "grade"])
    frame.loc[:9, "label"], frame["id"] = None, frame.index
    folder, model = tmp_path / "table", tmp_path / "model.qw"
    dd.from_pandas(frame, 11).to_parquet(folder)
    remote = ["--scheduler", client.scheduler.address]
    fit = ["fit", folder, "-t", "Label", "--weight=weight", "--ignore=id", "--set=n_estimators=5"]
    facts = json.loads(run(capsys, *fit, "-m", "boosting", "-o", model, "--json", *remote))
    assert (facts["rows"], facts["skipped_rows"], facts["classes"]) == (2990, 10, ["high", "low"])
    assert facts["scores"]["auc"] > 0.8 and facts["trained_rows"] + facts["scored_rows"] == 2990
    assert (
        list(facts["columns"])
        == FEATURES
        == list(json.loads(run(capsys, *fit, "--json"))["columns"])
    )
    predict = ["predict", model, folder, "--keep=id"]
    written = run(capsys, *predict, *remote)
    assert written == run(capsys, *predict)
    found = pd.read_csv(io.StringIO(written))
    assert found.id.tolist() == list(range(3000))
    np.testing.assert_allclose(found.probability_low, qw.load(model).predict_proba(frame)[:, 1])
    assert "but not tree" in run(capsys, *fit, "-m", "tree", *remote)
    assert "takes a Parquet file" in run(capsys, "predict", model, model, *remote)


def test_the_command_line_reads_columns_from_folder_names(client, tmp_path, capsys):
    frame, folder, model = make_frame(1000), tmp_path / "table", tmp_path / "model.qw"
    frame[["a", "number", "label"]].to_parquet(folder, partition_cols=["label"])
    remote = ["--scheduler", client.scheduler.address]
    fit = ["fit", folder, "-t", "number", "--set=n_estimators=5", "--no-score", "-o", model]
    facts = json.loads(run(capsys, *fit, "--json", *remote))
    assert facts["task"] == "regression" and facts["columns"] == {"a": "number", "label": "text"}
    assert run(capsys, "predict", model, folder, *remote) == run(capsys, "predict", model, folder)


def test_the_command_line_holds_out_copies_together_and_later_rows(client, tmp_path, capsys):
    def fit(name, frame, *options):
        dd.from_pandas(frame.reset_index(drop=True), 3).to_parquet(tmp_path / name)
        command = ["fit", tmp_path / name, "-t", "y", "-m", "forest", "--set=n_estimators=5"]
        remote = ["--json", "--scheduler", client.scheduler.address]
        return json.loads(run(capsys, *command, *options, *remote))

    random = np.random.default_rng(0)
    noise = pd.DataFrame(random.normal(size=(400, 3)), columns=["a", "b", "y"])
    assert fit("copies", pd.concat([noise] * 3))["scores"]["r2"] < 0.1
    days = pd.DataFrame({"day": pd.date_range("2020-01-01", periods=400)})
    days["y"] = np.repeat(random.normal(size=20), 20) + 0.1 * random.normal(size=400)
    facts = fit("days", days)
    assert (facts["validation"], facts["scored_rows"], facts["trained_rows"]) == ("latest", 80, 400)
    assert facts["scores"]["r2"] < 0.3
    assert fit("again", days, "--validation=random")["scores"]["r2"] > 0.7


def test_a_stalled_cluster_is_not_waited_for(client, monkeypatch):
    monkeypatch.setattr(cluster, "_STALL_SECONDS", 0.1)
    waiting, paused = cluster.Cluster(None), {"worker": {"status": "paused"}}
    monkeypatch.setattr(waiting, "_facts", lambda: paused)
    with pytest.raises(qd.ClusterError, match="paused for lack of memory"):
        waiting.result(client.submit(int, resources={"absent": 1}))


def end_worker(client, address):
    os.kill(client.run(os.getpid, workers=[address])[address], signal.SIGKILL)
    return address


def await_absence(client, address):
    while address in client.nthreads():
        time.sleep(0.05)


def test_a_forest_outlives_a_worker(client, monkeypatch):
    add, ended = forest.TreeCollector.add, []

    def add_and_end(self, trees):
        ended.extend([] if ended else [end_worker(client, max(client.nthreads()))])
        add(self, trees)

    monkeypatch.setattr(forest, "_TREES_SHARE", 0)  # One tree a task.
    monkeypatch.setattr(forest.TreeCollector, "add", add_and_end)
    settings = {"n_estimators": 24, "random_state": 0}
    assert_identical(*fit_both("RandomForestRegressor", make_frame(8000), "number", **settings))
    await_absence(client, ended[0])


@pytest.mark.parametrize("number", [1, 0], ids=["follower", "leader"])
def test_boosting_stops_when_a_worker_dies(client, monkeypatch, number):
    client.wait_for_workers(2)
    add_round, rounds, ended = booster.ClusterBooster.add_round, iter(range(100)), []

    def add_and_end(self, keys):
        if next(rounds) == 3:
            ended.append(end_worker(client, list(self._names)[number]))
        return add_round(self, keys)

    monkeypatch.setattr(booster.ClusterBooster, "add_round", add_and_end)
    table, model = spread(make_frame(4000)), qd.GradientBoostingRegressor(n_estimators=8)
    with pytest.raises(qd.ClusterError, match="the fit has stopped"):
        model.fit(table[FEATURES], table.number)
    assert ended and not hasattr(model, "ensemble_")
    await_absence(client, ended[0])
    assert not any(client.run(lambda: len(holder._HOLDERS)).values())
    assert model.fit(table[FEATURES], table.number).n_iter_ == 8
