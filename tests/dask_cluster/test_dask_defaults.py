"""The default booster on a cluster, on tables as people have them."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from cluster_tables import assert_identical, fit_both, make_frame
from sklearn.metrics import log_loss

import quickwood as qw
import quickwood.dask as qd
from quickwood.backends.dask import copies
from quickwood.backends.dask.cluster import Cluster
from quickwood.backends.dask.partitions import Partitions
from quickwood.backends.dask.rows import Rows, Source
from quickwood.backends.dask.survey import agree
from quickwood.data.copies import find_copies
from quickwood.grow.boost.extension import KINDS

QUICK = {"learning_rate": 0.7, "max_leaf_nodes": 6, "n_iter_no_change": 2, "random_state": 0}


def fit(kind, frame, **settings):
    table = dd.from_pandas(frame.reset_index(drop=True), 3)
    extra = {"groups": table.pop("groups")} if "groups" in frame else {}
    model = getattr(qd, f"GradientBoosting{kind}")(**QUICK | settings)
    return model.fit(table.drop(columns="y"), table.y, **extra).to_local()


def numbers(n_rows, seed=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(rng.normal(size=(n_rows, 3)), columns=["a", "b", "c"]), rng


def test_a_small_table_gets_the_default_of_one_machine(client):
    assert_identical(*fit_both("GradientBoostingClassifier", make_frame(600), "label", **QUICK))


def test_frozen_settings_give_the_same_model_again(client, large):
    frame, rng = numbers(900)
    table = dd.from_pandas(frame.assign(c=frame.a * frame.b + rng.normal(size=900)), 3)
    model = qd.GradientBoostingRegressor(**QUICK).fit(table[["a", "b"]], table.c)
    frozen = model.frozen()
    assert type(frozen) is type(model)
    assert_identical(frozen.fit(table[["a", "b"]], table.c), model)


def test_copies_are_found_across_partitions_and_buckets(client, monkeypatch):
    monkeypatch.setattr(copies, "BUCKET_ROWS", 700)
    frame, rng = numbers(600)
    frame = frame.iloc[rng.permutation([*range(600), *range(200), *range(100)])]
    table = dd.from_pandas(frame.reset_index(drop=True), 4)
    partitions = Partitions(Cluster(None), table[["a", "b"]], table.c, None)
    reader = agree(partitions, qd.GradientBoostingRegressor())
    found = copies.search_for_copies(Rows(partitions, Source(reader, reader.starts)))
    firsts = find_copies(frame[["a", "b"]].to_numpy(), frame.c.to_numpy())
    np.testing.assert_array_equal(found.rows.take(np.arange(900)).firsts, firsts)
    merged = found.merged().take(np.arange(600))
    np.testing.assert_allclose(merged.weights, np.bincount(firsts)[np.unique(firsts)] * 600 / 900)


def test_a_doubled_table_is_fitted_like_its_single_rows(client, large):
    frame, rng = numbers(1200)
    frame["y"] = frame.a + rng.normal(size=1200) > 0
    once, twice = fit("Classifier", frame[:800]), fit("Classifier", pd.concat([frame[:800]] * 2))
    assert "800 repeated rows stay" in twice.params_["validated_on"]
    assert_identical(twice, once)


@pytest.mark.parametrize("kind", ["copies", "groups"])
def test_rows_that_belong_together_are_held_out_together(client, kind):
    frame, rng = numbers(150)
    frame = pd.concat([frame.assign(y=rng.random(150) < 0.5)] * 6).sample(frac=1, random_state=0)
    if kind == "groups":
        frame = frame.assign(groups=[f"g{i}" for i in frame.index], c=rng.normal(size=900))
    settings = {"n_estimators": 5, "max_leaf_nodes": 60, "min_samples_leaf": 1}
    model = fit("Classifier", frame, early_stopping=True, validation_fraction=0.3, **settings)
    assert -model.validation_score_.max() > 0.65 and -model.train_score_[-1] < 0.3


@pytest.mark.parametrize("has_date", [True, False])
def test_rows_in_time_order_are_validated_on_later_rows(client, large, has_date):
    frame, rng = numbers(1500)
    frame["y"] = frame.a + np.repeat(rng.normal(size=15), 100) + 5 * (frame.index >= 1400)
    if has_date:
        frame["day"] = pd.date_range("2020-01-01", periods=1500, freq="h")
    else:
        frame["b"] += frame.index / 20
    model = fit("Regressor", frame, date_features=False, subsample=1.0)
    assert (model.params_["validation"], model.params_["n_folds"]) == ("latest", 3)
    assert ("'day'" if has_date else "neighbouring") in model.params_["validated_on"]
    assert -model.validation_score_.max() > 0.5  # The last jump is unseen there.
    trees = model.ensemble_.trees
    assert trees.leaf_rows[: trees.split_start[1] + 1].sum() == 1500
    forced = fit("Regressor", frame, n_estimators=2, early_stopping=True, validation="random")
    assert forced.params_["validation"] == "random"


@pytest.mark.parametrize("loss", ["squared_error", "gamma"])
def test_huge_targets_keep_their_total_and_spare_the_typical_row(client, large, loss):
    frame, rng = numbers(1500)
    frame["y"], frame["is_fleet"] = 1000 + 100 * frame.a + 20 * rng.normal(size=1500), 0
    frame.loc[[5, 700, 1400], ["y", "is_fleet"]] = 2e6, 1
    found = fit("Regressor", frame, loss=loss, tol=1e-4 if loss == "gamma" else 20).predict(frame)
    assert found.sum() == pytest.approx(frame.y.sum(), rel=0.01)
    np.testing.assert_allclose(found[frame.is_fleet == 1], 2e6, rtol=0.1)
    assert np.median(np.abs(found - frame.y)) < 40


def test_a_huge_last_target_is_not_carried_into_the_future(client):
    frame = pd.DataFrame(
        {"day": pd.date_range("2020-01-01", periods=400), "y": np.arange(400) % 3.0}
    )
    frame.loc[299, "y"] = 1e7
    found = fit("Regressor", frame[:300], validation="random", date_features=False).predict(frame)
    assert found[:300].sum() == pytest.approx(frame.y[:300].sum())
    assert found[:295].max() < 3 and found[300:].max() < 3


def test_a_quantile_is_corrected_by_held_out_rows(client, large):
    frame, rng = numbers(6000)
    frame["y"] = frame.a + rng.normal(size=6000)
    settings = {"loss": "quantile", "quantile": 0.9, "validation_fraction": 0.4, "tol": 0.002}
    model = fit("Regressor", frame[:3000], **settings)
    assert model.params_["score_shift"] != 0
    assert np.mean(frame.y[3000:] <= model.predict(frame[3000:])) == pytest.approx(0.9, abs=0.025)


def test_lookups_and_shared_trees_do_as_well_as_on_one_machine(client, large):
    frame, rng = numbers(6000)
    shop, effects = rng.integers(150, size=6000), 1.5 * rng.normal(size=(150, 3))
    frame["shop"], frame["id"] = shop.astype(str), rng.integers(900, size=6000).astype(str)
    frame["y"] = (effects[shop] + rng.gumbel(size=(6000, 3))).argmax(axis=1)
    train, test = frame[:3000], frame[3000:]
    found = fit("Classifier", train, tol=0.003)
    expected = qw.GradientBoostingClassifier(**QUICK, tol=0.003)
    expected.fit(train.drop(columns="y"), train.y)
    assert found.n_trees_per_iteration_ == 1 and found.ensemble_.derived
    ours, theirs = (log_loss(test.y, m.predict_proba(test)) for m in (found, expected))
    assert ours < 1.03 * theirs < 0.9
    assert all(found.params_[kind] == expected.params_[kind] for kind in KINDS)
