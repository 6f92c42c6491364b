"""Jobs for the tasks beside one target's mean or class, each on a regression table."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from sklearn import ensemble

import quickwood as qw
from benchmarks.jobs import BATCH_ROWS, Figures, Run, resized
from benchmarks.learners import Codes
from benchmarks.measure import loss, measure, seconds
from benchmarks.tables import Table

LEVELS = np.arange(1, 20) / 20
Predict = Callable[[Any], np.ndarray]


def lightgbm_each(table: Table, jobs: list[tuple[dict, np.ndarray]], threads: int) -> Callable:
    """Fit a default LightGBM model for each `(settings, y)`, on a table that is binned once."""
    import lightgbm

    encode = Codes()
    X = encode(table.X)
    data = lightgbm.Dataset(X, table.y[:, 0], categorical_feature=list(encode.levels))
    shared = {"verbose": -1, "num_threads": threads}
    models = [lightgbm.train(settings | shared, data.set_label(y)) for settings, y in jobs]
    return lambda new: np.column_stack([model.predict(encode(new)) for model in models])


def interval_figures(y: np.ndarray, quantiles: np.ndarray) -> dict[str, float]:
    errors = y[:, None] - quantiles
    is_inside = (errors[:, 0] >= 0) & (errors[:, -1] <= 0)
    loss = np.maximum(LEVELS * errors, (LEVELS - 1) * errors).mean()
    return {"loss": loss, "coverage": is_inside.mean()}


def target_loss(Y: np.ndarray, found: np.ndarray, has_labels: bool) -> float:
    if has_labels:
        return -np.log(np.where(Y > 0, found, 1 - found)).mean()
    return (((found - Y) ** 2).mean(axis=0) / Y.var(axis=0)).mean()


def _timed(run: Run, fit: Callable[[Table, dict], Predict], judge: Callable | None) -> Figures:
    """`judge` gives the loss of the test rows' predictions."""
    table = run.table
    fit(table.head(300), resized(run.settings, 0))(table.X[:300])
    predict, took, peak = measure(lambda: fit(table, run.settings))
    yield run.library, {"fit": took, "memory": peak}
    yield run.library, {"predict": seconds(lambda: predict(table.X[:BATCH_ROWS]))}
    if judge:
        yield run.library, {"loss": judge(predict(table.X_test))}


def _each_for(run: Run, table: Table, rounds: int, jobs: list) -> Predict:
    jobs = [(own | {"num_iterations": rounds}, y) for own, y in jobs]
    return lightgbm_each(table._replace(y=jobs[0][1][:, None]), jobs, run.threads)


def anomalies(run: Run) -> Figures:
    def fit(table: Table, settings: dict) -> Predict:
        options = {"n_jobs": run.threads, "random_state": 0, **settings}
        if run.library == "quickwood":
            return qw.IsolationForest(**options).fit(table.X).score_samples
        encode = Codes()
        model = ensemble.IsolationForest(**options).fit(encode(table.X))
        return lambda X: model.score_samples(encode(X))

    return _timed(run, fit, None)


def intervals(run: Run) -> Figures:
    """Nineteen levels, against a model for each."""

    def fit(table: Table, settings: dict) -> Predict:
        rounds = settings["n_estimators"]
        if run.library != "quickwood":
            jobs = [({"objective": "quantile", "alpha": level}, table.y) for level in LEVELS]
            return _each_for(run, table, rounds, jobs)
        model = qw.GradientBoostingRegressor(n_estimators=rounds, quantiles=LEVELS)
        model.set_params(n_jobs=run.threads, random_state=0).fit(table.X, table.y)
        return lambda X: model.predict_quantiles(X, LEVELS)

    return _timed(run, fit, lambda found: interval_figures(run.table.y_test, found)["loss"])


def _five_targets(y: np.ndarray) -> np.ndarray:
    bends = np.column_stack([y, np.tanh(y), np.abs(y), np.sin(y), np.maximum(y, 0)])
    return bends + 0.3 * np.random.default_rng(len(y)).standard_normal(bends.shape)


def several_targets(run: Run) -> Figures:
    """Five related targets, against a model for each."""

    def fit(table: Table, settings: dict) -> Predict:
        rounds, targets = settings["n_estimators"], _five_targets(table.y)
        if run.library != "quickwood":
            jobs = [({"objective": "l2"}, y.copy()) for y in targets.T]
            return _each_for(run, table, rounds, jobs)
        model = qw.GradientBoostingRegressor(n_estimators=rounds, shared_trees=True)
        return model.set_params(n_jobs=run.threads, random_state=0).fit(table.X, targets).predict

    return _timed(run, fit, lambda Y: target_loss(_five_targets(run.table.y_test), Y, False))


def _dated(X: Any, y: np.ndarray) -> tuple[pd.DataFrame, np.ndarray]:
    """With a random time of two years, on whose hour and weekday the target depends."""
    hours = np.random.default_rng(len(y)).integers(2 * 365 * 24, size=len(y))
    when = pd.Timestamp("2020-01-01") + pd.to_timedelta(hours, "h")
    frame = pd.DataFrame(X).rename(columns=str).assign(when=when)
    return frame, y + np.sin(when.hour.to_numpy() / 4) + (when.weekday.to_numpy() > 4)


def dates(run: Run) -> Figures:
    """A peer's user writes the calendar columns by hand, within its time."""
    (X, y), (X_test, y_test) = _dated(*run.table[:2]), _dated(*run.table[2:4])
    run = run._replace(table=run.table._replace(X=X, y=y, X_test=X_test, y_test=y_test))

    def columns(frame: pd.DataFrame) -> pd.DataFrame:
        if run.library == "quickwood":
            return frame
        when = frame["when"].dt
        parts = {name: getattr(when, name) for name in ("hour", "weekday", "day", "dayofyear")}
        return frame.assign(**parts, when=frame["when"].astype(np.int64))

    def fit(table: Table, settings: dict) -> Predict:
        learner = run.fit(table=table._replace(X=columns(table.X)), settings=settings)
        return lambda frame: learner.predict(columns(frame))

    return _timed(run, fit, lambda found: loss(y_test, found, 0, False))
