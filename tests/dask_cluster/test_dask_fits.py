"""Fits on worker processes, beside the same fits on one machine."""

import io
import json
import pickle

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from cluster_tables import FEATURES, assert_identical, fit_both, make_frame, spread
from sklearn.base import clone

import quickwood as qw
import quickwood.dask as qd
from quickwood.backends.dask import booster, cluster, forest, holder, survey
from quickwood.cli import main

BOOSTER = {"n_estimators": 4, "random_state": 0}
pytestmark = pytest.mark.filterwarnings("ignore:Sending large graph")


@pytest.mark.parametrize("n_workers", [1, 2, 3])
def test_the_booster_is_that_of_one_machine(client, use_workers, n_workers):
    use_workers(n_workers)
    frame = make_frame(110_000)  # More than the rows that bins are chosen from.
    assert_identical(*fit_both("GradientBoostingClassifier", frame, "label", **BOOSTER))


@pytest.mark.parametrize(
    ("name", "target", "settings"),
    [
        ("Classifier", "grade", {"class_weight": "balanced", "subsample": 0.7}),
        ("Classifier", "grade", {"class_weight": {"top": 0, "low": 2}, "max_depth": 4}),
        ("Regressor", "number", {"weighted": True, "max_features": 0.5}),
        ("Regressor", "weight", {"loss": "poisson", "monotonic_cst": {"a": 1}}),
        ("Regressor", "number", {"loss": "huber"}),
        ("Regressor", "number", {"loss": "quantile", "quantile": 0.1, "subsample": 0.5}),
        ("Regressor", "number", {"loss": "absolute_error", "weighted": True}),
        ("Regressor", "number", {"loss": "absolute_error", "monotonic_cst": {"c": 1}}),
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


@pytest.mark.parametrize(
    ("name", "target", "settings"),
    [
        ("Classifier", "grade", {"shared_trees": True, "weighted": True, "subsample": 0.8}),
        ("Classifier", "label", {"arguments": ["offset"]}),
        ("Regressor", "number", {"offset_column": "c"}),
        ("Regressor", "claims", {"loss": "poisson", "exposure_column": "a", "subsample": 0.8}),
    ],
)
def test_shared_trees_and_offsets_differ_only_by_rounding(client, name, target, settings):
    frame = make_frame(3000)
    frame["offset"], frame["a"] = frame.c / 2, frame.a.clip(0)
    frame["claims"] = np.random.default_rng(0).poisson(frame.a * np.exp(frame.c))
    found, expected = fit_both(f"GradientBoosting{name}", frame, target, **BOOSTER, **settings)
    np.testing.assert_equal(found.ensemble_.trees.threshold, expected.ensemble_.trees.threshold)
    means = ([one.mean for one in m.ensemble_.offset_columns] for m in (found, expected))
    np.testing.assert_allclose(*means)
    method, table = "predict_proba" if name == "Classifier" else "predict", spread(frame)
    offsets = [(own.offset,) if "arguments" in settings else () for own in (table, frame)]
    lazy = getattr(found, method)(table, *offsets[0]).compute()
    np.testing.assert_allclose(lazy, getattr(expected, method)(frame, *offsets[1]), rtol=1e-5)
    assert lazy.index.equals(frame.index)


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
    frame = make_frame(1000)
    frame.loc[:99, "town"] = [f"hamlet {number}" for number in range(100)]  # Rare but for copies.
    frame = pd.concat([frame] * 2, ignore_index=True)
    settings = {"n_estimators": 3, "random_state": 0}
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
        (qd.GradientBoostingRegressor(loss=max), "A function as loss is not supported on Dask"),
        (qd.GradientBoostingRegressor(scoring="r2"), "scoring='r2'"),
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


def test_the_command_line_takes_an_exposure(client, tmp_path, capsys):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"a": random.normal(size=900), "years": random.random(900) * 9})
    frame.assign(y=random.poisson(frame.years)).to_parquet(tmp_path / "t.parquet")
    fit = ["fit", tmp_path / "t.parquet", "-t", "y", "--exposure=years", "--set=n_estimators=2"]
    facts = json.loads(run(capsys, *fit, "--json", "--scheduler", client.scheduler.address))
    assert facts["columns"] == {"a": "number", "years": "exposure"}
    # The rate is constant, so the baseline is as good as any model.
    assert facts["scores"] == pytest.approx(facts["baseline"], rel=0.05)


def test_a_stalled_cluster_is_not_waited_for(client, monkeypatch):
    monkeypatch.setattr(cluster, "_STALL_SECONDS", 0.1)
    waiting, paused = cluster.Cluster(None), {"worker": {"status": "paused"}}
    monkeypatch.setattr(waiting, "_facts", lambda: paused)
    with pytest.raises(qd.ClusterError, match="paused for lack of memory"):
        waiting.result(client.submit(int, resources={"absent": 1}))
