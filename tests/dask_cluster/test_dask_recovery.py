"""Fits that lose workers, beside the same fits undisturbed."""

import itertools
import os
import signal
import time

import pytest
from cluster_tables import FEATURES, assert_identical, fit_both, make_frame, spread
from distributed import Client, LocalCluster

import quickwood.dask as qd
from quickwood.backends.dask import booster, cluster, forest, holder

BOOSTER = {"n_estimators": 6, "subsample": 0.8, "colsample_bytree": 0.7, "random_state": 0}


def end_worker(client, address):
    os.kill(client.run(os.getpid, workers=[address])[address], signal.SIGKILL)
    return address


def at_each_call(monkeypatch, act):
    """`act(holders, number)` comes before each request for a round."""
    lead, numbers = booster.Holders.lead, itertools.count()

    def act_and_lead(self, *arguments):
        act(self, next(numbers))
        return lead(self, *arguments)

    monkeypatch.setattr(booster.Holders, "lead", act_and_lead)


def test_a_forest_outlives_a_worker(client, monkeypatch):
    add, ended = forest.TreeCollector.add, []

    def add_and_end(self, trees):
        ended.extend([] if ended else [end_worker(client, max(client.nthreads()))])
        add(self, trees)

    monkeypatch.setattr(forest, "_TREES_SHARE", 0)  # One tree a task.
    monkeypatch.setattr(forest.TreeCollector, "add", add_and_end)
    settings = {"n_estimators": 24, "random_state": 0}
    assert_identical(*fit_both("RandomForestRegressor", make_frame(8000), "number", **settings))


@pytest.mark.parametrize(
    ("victim", "settings"),
    [(0, {}), (-1, {"shared_trees": True, "derived_columns": True, "early_stopping": True})],
    ids=["leader", "follower"],
)
def test_a_booster_outlives_a_worker(client, monkeypatch, victim, settings):
    frame, ended = make_frame(4000), []
    frame["town"] += frame.a.round().astype(str)  # Enough levels for lookups.
    table = spread(frame)

    def fit():
        model = qd.GradientBoostingClassifier(**BOOSTER, **settings)
        return model.fit(table[FEATURES], table.grade)

    def end_one(holders, number):
        if number == 3:
            ended.append(end_worker(client, list(holders.names)[victim]))

    expected = fit()
    at_each_call(monkeypatch, end_one)
    assert_identical(fit(), expected)
    assert ended and bool(expected.ensemble_.derived) == bool(settings)
    assert not any(client.run(lambda: len(holder._HOLDERS), on_error="ignore").values())


def test_a_fit_that_keeps_losing_workers_stops(client, monkeypatch):
    def lose(holders, number):
        raise cluster.WorkerLostError("Worker 1 was lost")

    at_each_call(monkeypatch, lose)
    monkeypatch.setattr(booster, "_MOST_ATTEMPTS", 2)
    table, model = spread(make_frame(500)), qd.GradientBoostingRegressor(**BOOSTER)
    with pytest.raises(qd.ClusterError, match="lost 2 times in one round"):
        model.fit(table[FEATURES], table.number)
    assert not hasattr(model, "ensemble_")


def test_an_adaptive_cluster_keeps_its_workers_for_the_fit(tmp_path, monkeypatch):
    teams = set()

    def idle(holders, number):
        teams.add(tuple(holders.names.values()))
        time.sleep(0.2)

    at_each_call(monkeypatch, idle)
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": str(tmp_path)}
    options |= {"protocol": "tcp", "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with (
        LocalCluster(n_workers=0, threads_per_worker=1, processes=False, **options) as local,
        Client(local) as client,
    ):
        local.adapt(minimum=0, maximum=2, interval="100ms", wait_count=4)
        frame = make_frame(1000)
        assert_identical(*fit_both("GradientBoostingRegressor", frame, "number", **BOOSTER))
        assert len(teams) == 1
        deadline = time.monotonic() + 60
        while client.nthreads():  # The fit has let its workers go.
            assert time.monotonic() < deadline
            time.sleep(0.1)
        settings = {"n_estimators": 3, "random_state": 0}
        assert_identical(*fit_both("RandomForestRegressor", frame, "number", **settings))
