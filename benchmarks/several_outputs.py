"""Compare one booster of many quantiles, or of many targets, with a LightGBM model for each."""

import argparse
import json
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
import pandas as pd

import quickwood as qw
from benchmarks.cases import UNSEEN
from benchmarks.tables import Table, load
from benchmarks.tasks import LEVELS, interval_figures, lightgbm_each, target_loss

# The spread's settings were chosen on the first three alone.
TABLES = [
    "communities_crime",
    "california_housing",
    "diamonds",
    "kc_house",
    "bike_sharing",
    "nyc_flights",
]
# A plain booster is the like of LightGBM's default. The default one searches, and is more accurate.
QUANTILE_SETTINGS = {"plain": {"n_estimators": 100}, "default": {}}
TARGET_SETTINGS = {
    "plain": {
        "n_estimators": 150,
        "learning_rate": 0.15,
        "shared_trees": True,
        "early_stopping": True,
    },
    "default": {},
}
Results = Iterator[dict[str, Any]]


def timed(fit: Callable[[], Any], clock: Callable[[], float]) -> tuple[Any, float]:
    started = clock()
    return fit(), clock() - started


def interval_results(options: argparse.Namespace, clock: Callable[[], float]) -> Results:
    for source in [*TABLES, *(one for one in UNSEEN if one.task == "regression")]:
        if options.only not in str(source):
            continue
        for table in load(source, options.data, 1.0, True):
            jobs = [({"objective": "quantile", "alpha": level}, table.y) for level in LEVELS]
            fit = partial(lightgbm_each, table._replace(y=table.y[:, None]), jobs, options.threads)
            peer, seconds = timed(fit, clock)
            figures = interval_figures(table.y_test, peer(table.X_test))
            yield {"table": str(source), "model": "LightGBM", "fit": seconds, **figures}
            for name in options.models:
                model = qw.GradientBoostingRegressor(quantiles=LEVELS, **QUANTILE_SETTINGS[name])
                model.set_params(n_jobs=options.threads, random_state=0)
                _, seconds = timed(partial(model.fit, table.X, table.y), clock)
                found = model.predict_quantiles(table.X_test, LEVELS)
                figures = interval_figures(table.y_test, found)
                yield {"table": str(source), "model": name, "fit": seconds, **figures}


def made_targets(n_rows: int, n_causes: int) -> tuple[np.ndarray, np.ndarray]:
    """Ten noisy targets of twenty columns: mixes of a few causes, or with ten, one cause each."""
    rng = np.random.default_rng(1)
    X = rng.standard_normal((n_rows, 20))
    picks = [X[:, rng.choice(20, 4, replace=False)].T for _ in range(n_causes)]
    causes = np.column_stack([np.sin(2 * a) + 0.7 * b * c + np.abs(d) for a, b, c, d in picks])
    mix = np.eye(10) if n_causes == 10 else rng.standard_normal((n_causes, 10)) / n_causes**0.5
    return X, causes @ mix + 0.7 * rng.standard_normal((n_rows, 10))


def target_tables(folder: Path) -> Iterator[tuple[str, Any, np.ndarray, bool]]:
    for entry in json.loads((folder / "tasks" / "catalog.json").read_text(encoding="utf-8")):
        if names := entry.get("targets"):
            frame = pd.read_parquet(folder / "tasks" / entry["file"]).sample(frac=1, random_state=1)
            has_labels = entry["task"] == "multilabel"
            yield entry["name"], frame.drop(columns=names), frame[names].to_numpy(float), has_labels
    pixels = pd.read_parquet(folder / "fashion_mnist.parquet").drop(columns="target")[:10_000]
    image = pixels.to_numpy(float)
    yield "ten pixels from the upper half", image[:, :392:4], image[:, 430:700:27], False
    for n_rows in (20_000, 200_000):
        yield f"related, {n_rows:,} rows", *made_targets(n_rows, 3), False
        yield f"unrelated, {n_rows:,} rows", *made_targets(n_rows, 10), False


def target_results(options: argparse.Namespace, clock: Callable[[], float]) -> Results:
    for source, X, Y, has_labels in target_tables(options.data):
        if options.only not in source:
            continue
        is_test = np.arange(len(Y)) % 5 == 0
        table = Table(X[~is_test], Y[~is_test], X[is_test], Y[is_test], 2 * has_labels, False)
        jobs = [({"objective": "binary" if has_labels else "l2"}, y.copy()) for y in table.y.T]
        peer, seconds = timed(partial(lightgbm_each, table, jobs, options.threads), clock)
        loss = target_loss(table.y_test, peer(table.X_test), has_labels)
        yield {"table": source, "model": "LightGBM", "fit": seconds, "loss": loss}
        kind = qw.GradientBoostingClassifier if has_labels else qw.GradientBoostingRegressor
        for name in options.models:
            model = kind(n_jobs=options.threads, random_state=0, **TARGET_SETTINGS[name])
            _, seconds = timed(partial(model.fit, table.X, table.y), clock)
            if has_labels:
                found = np.array(model.predict_proba(table.X_test))[..., 1].T
            else:
                found = model.predict(table.X_test)
            loss = target_loss(table.y_test, found, has_labels)
            yield {"table": source, "model": name, "fit": seconds, "loss": loss}


def show(results: Results, models: list[str]) -> None:
    """Each table's mean over its folds, beside LightGBM's."""
    means = pd.DataFrame(results).groupby(["model", "table"], sort=False).mean()
    for name in models:
        own, peer = means.loc[name], means.loc["LightGBM"]
        ratios = own.assign(speed=peer["fit"] / own["fit"], loss=own["loss"] / peer["loss"])
        speed, loss = (geometric_mean(ratios[column]) for column in ("speed", "loss"))
        print(f"\n{name}: {speed:.1f}x LightGBM's speed, at {loss:.3f} of its loss")
        print(ratios.round(3).to_string())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=["quantiles", "targets"])
    parser.add_argument("--data", type=Path, required=True, help="The folder of real tables.")
    parser.add_argument("--only", default="", help="Part of a table's name.")
    parser.add_argument("--models", nargs="+", default=["plain", "default"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--cpu-time", action="store_true", help="In place of the wall clock.")
    options = parser.parse_args()
    X, Y = made_targets(300, 3)  # So that loading kernels is charged to nobody.
    qw.GradientBoostingRegressor(n_estimators=2, shared_trees=True).fit(X, Y)
    qw.GradientBoostingRegressor(n_estimators=2, quantiles=True).fit(X, Y[:, 0])
    results = interval_results if options.suite == "quantiles" else target_results
    clock = time.process_time if options.cpu_time else time.perf_counter
    show(results(options, clock), options.models)


if __name__ == "__main__":
    main()
