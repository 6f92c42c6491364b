"""Boosting on two one-thread Dask workers, from a table that is already in their memory."""

import os
import time
from typing import Any

import numpy as np

from benchmarks.jobs import Figures, Run
from benchmarks.learners import PLAIN_BOOSTER
from benchmarks.measure import loss

PARTITIONS = 8
SAMPLE_ROWS = 20_000


def _fit(run: Run, client: Any, params: dict[str, Any], X: Any, y: Any, rounds: int) -> Any:
    """A function from rows to the probability of the second class."""
    if run.library == "quickwood":
        import quickwood.dask

        settings = {**PLAIN_BOOSTER, **run.settings, "n_estimators": rounds, "random_state": 0}
        return quickwood.dask.GradientBoostingClassifier(**settings).fit(X, y).predict_proba
    if run.library == "XGBoost":
        from xgboost import collective, dask

        data = dask.DaskQuantileDMatrix(client, X, y, max_bin=params["max_bin"])
        tracker = collective.Config(tracker_host_ip="127.0.0.1")
        return dask.train(client, params, data, rounds, coll_cfg=tracker)["booster"].inplace_predict
    from lightgbm.dask import DaskLGBMClassifier

    model = DaskLGBMClassifier(client=client, n_estimators=rounds, tree_learner="data", **params)
    return model.fit(X, y).booster_.predict


def boost(run: Run) -> Figures:
    import dask.array as da
    from distributed import Client, wait

    os.dup2(2, 1)  # The peers print, but standard output is for the results.
    table, rounds = run.table, run.settings["n_estimators"]
    params = getattr(run.fit(table=table.head(SAMPLE_ROWS), threads=1), "params", {})
    local = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": str(run.scratch)}
    with Client(n_workers=2, threads_per_worker=1, memory_limit=0, **local) as client:
        workers = list(client.nthreads())

        def spread(values: np.ndarray) -> Any:
            chunks = []
            for number, part in enumerate(np.array_split(values, PARTITIONS)):
                held = client.scatter(part, workers=[workers[number % 2]], direct=True, hash=False)
                chunks.append(da.from_delayed(held, part.shape, part.dtype))
            whole = da.concatenate(chunks).persist()
            wait(whole)
            return whole

        _fit(run, client, params, spread(table.X[:SAMPLE_ROWS]), spread(table.y[:SAMPLE_ROWS]), 2)
        X, y = spread(table.X), spread(table.y)
        start = time.perf_counter()
        predict = _fit(run, client, params, X, y, rounds)
        seconds = time.perf_counter() - start
    yield run.library, {"fit": seconds, "loss": loss(table.y_test, predict(table.X_test), 2, True)}
