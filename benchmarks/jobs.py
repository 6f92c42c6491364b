"""What is measured for one library in one case. A job yields `(library, figures)`."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import joblib
import numpy as np
from sklearn.base import BaseEstimator
from sklearn.inspection import permutation_importance
from sklearn.model_selection import KFold

import quickwood as qw
from benchmarks.learners import LEARNERS, Learner
from benchmarks.measure import loss, measure, seconds
from benchmarks.tables import Table

Figures = Iterator[tuple[str, dict[str, float]]]
BATCH_ROWS = 100_000
SAVED_KINDS = ("forest", "boosting")


class Run(NamedTuple):
    library: str
    kind: str
    settings: dict[str, Any]
    table: Table
    threads: int
    scale: float
    scratch: Path

    def fit(self, **changes: Any) -> Learner:
        run = self._replace(**changes)
        return LEARNERS[run.library](run.kind, run.settings, run.table, run.threads)

    def loss(self, learner: Learner, log_loss: bool = False) -> float:
        table, log_loss = self.table, log_loss or self.kind == "boosting"
        return loss(table.y_test, learner.predict(table.X_test), table.classes, log_loss)


def resized(settings: dict[str, Any], factor: float) -> dict[str, Any]:
    """The settings with `factor` times as many trees, also in an ensemble's members."""
    sized = {name: resized(v, factor) if isinstance(v, dict) else v for name, v in settings.items()}
    if "n_estimators" in settings:
        sized["n_estimators"] = max(2, round(settings["n_estimators"] * factor))
    return sized


def warm_up(run: Run) -> None:
    """Fit a small sample, so that starting threads and paging in code are charged to nobody."""
    if run.settings:
        sample = run.table.head(max(300, 20 * run.table.classes))
        run.fit(table=sample, settings=resized(run.settings, 0)).predict(sample.X)


def fit_and_predict(run: Run) -> Figures:
    warm_up(run)
    learner, fit_seconds, peak = measure(run.fit)
    batch = run.table.X[:BATCH_ROWS]
    figures = {"fit": fit_seconds, "memory": peak, "loss": run.loss(learner, not run.settings)}
    yield run.library, {**figures, "classes": run.table.classes}
    took = seconds(lambda: learner.predict(batch))
    if run.library == "scikit-learn" and took < 0.1:  # Starting its workers can be most of that.
        learner.use_threads(1)
        took = min(took, seconds(lambda: learner.predict(batch)))
    yield run.library, {"predict": took}
    if run.library in ("quickwood", "scikit-learn", "CatBoost") and run.kind in SAVED_KINDS:
        learner.save(run.scratch / "model")
        yield run.library, {"size": (run.scratch / "model").stat().st_size}
    if run.library == "LightGBM" and (predict := _daal4py(learner, run.threads)):
        yield "daal4py", {"predict": seconds(lambda: predict(batch))}


def _daal4py(learner: Learner, threads: int) -> Callable[[Any], Any] | None:
    """Prediction by daal4py from a peer's model, unless it has categories or sparse input."""
    import treelite
    from daal4py import daalinit
    from daal4py.mb import convert_model

    if learner.encode.levels or hasattr(learner.table.X, "nnz"):
        return None
    daalinit(threads)
    source = learner.model
    if isinstance(source, BaseEstimator):
        source = treelite.sklearn.import_model(source)
    model = convert_model(source)
    method = model.predict_proba if learner.table.classes else model.predict
    return lambda X: method(learner.encode(X))


def scaling(run: Run) -> Figures:
    warm_up(run)
    tenth = run.table.head(len(run.table.y) // 10)
    small = measure(lambda: run.fit(table=tenth, threads=2), budget=1)
    one, two = (measure(functools.partial(run.fit, threads=n), budget=2) for n in (1, 2))
    models = [one.result, two.result, run.fit(threads=7)]
    distinct = {model.predict(run.table.X_test).tobytes() for model in models}
    yield run.library, {"slowdown at ten times the rows": two.seconds / small.seconds}
    yield run.library, {"speed-up from a second thread": one.seconds / two.seconds}
    yield run.library, {"distinct models at 1, 2 and 7 threads": len(distinct)}


def empty_columns(run: Run) -> Figures:
    """The same entries among a hundred times the columns."""
    warm_up(run)
    X, path = run.table.X, run.scratch / "model"
    wide = type(X)((X.data, 100 * X.indices, X.indptr), (X.shape[0], 100 * X.shape[1]))

    def times(table: Table) -> list[float]:
        learner, fit_seconds, _ = measure(lambda: run.fit(table=table))
        predict_seconds = seconds(lambda: learner.predict(table.X))
        save_seconds = seconds(lambda: learner.save(path))
        return [fit_seconds, predict_seconds, save_seconds, seconds(lambda: learner.load(path))]

    pairs = zip(times(run.table), times(run.table._replace(X=wide)), strict=True)
    yield run.library, {"slowdown from empty columns": max(b / a for a, b in pairs)}


def search(run: Run) -> Figures:
    """A grid search over three leaf sizes, by five-fold cross-validation."""
    X, y = run.table.X, run.table.y
    folds = [
        run.table._replace(X=X[train], y=y[train], X_test=X[test], y_test=y[test])
        for train, test in KFold(5).split(X)
    ]

    def best_loss() -> float:
        grid = [{**run.settings, "min_samples_leaf": leaf} for leaf in (2, 8, 32)]
        trials = [[run._replace(table=fold, settings=each) for fold in folds] for each in grid]
        return min(float(np.mean([trial.loss(trial.fit()) for trial in row])) for row in trials)

    warm_up(run)
    best, search_seconds, _ = measure(best_loss)
    yield run.library, {"fit": search_seconds, "loss": best}


def noise(run: Run) -> Figures:
    """On labels that nothing predicts: how far from a constant model?"""
    learner, y = run.fit(), run.table.y_test
    if run.kind == "forest":
        yield run.library, {"out-of-bag accuracy": learner.model.oob_score_}
    else:
        constant = loss(y, np.full(len(y), run.table.y.mean()), 2, log_loss=True)
        yield run.library, {"loss over a constant's": run.loss(learner) / constant}


def quantiles(run: Run) -> Figures:
    learner, X, y = run.fit(), run.table.X_test, run.table.y_test
    bounds, predict_seconds, _ = measure(lambda: learner.quantiles(X, [0.05, 0.95]))
    covered = float(np.mean((bounds[:, 0] <= y) & (y <= bounds[:, 1])))
    yield run.library, {"quantiles": predict_seconds, "coverage": covered}


def shap(run: Run) -> Figures:
    learner, X = run.fit(), run.table.X_test
    one, many = X[:1], X[:10_000]
    yield run.library, {"SHAP, 1 row": seconds(lambda: learner.shap(one))}
    yield run.library, {"SHAP, 10,000 rows": seconds(lambda: learner.shap(many))}


def shap_interactions(run: Run) -> Figures:
    learner, rows = run.fit(), run.table.X_test[:500]
    yield run.library, {"interactions": seconds(lambda: learner.interactions(rows))}


def shap_interventional(run: Run) -> Figures:
    learner, rows, background = run.fit(), run.table.X_test[:1000], run.table.X[:100]
    yield run.library, {"interventional": seconds(lambda: learner.interventional(rows, background))}


def permutation(run: Run) -> Figures:
    learner, X, y = run.fit(), run.table.X_test[:10_000], run.table.y_test[:10_000]
    rank = qw.permutation_importance if run.library == "quickwood" else permutation_importance
    if run.library != "quickwood" and run.kind == "forest":  # A column a thread is its fastest.
        learner.use_threads(1)
        rank = functools.partial(rank, n_jobs=run.threads)
    with joblib.parallel_config("threading"):
        took = seconds(lambda: rank(learner.model, X, y, n_repeats=3, random_state=0))
    yield run.library, {"permutation": took}


def report(run: Run) -> Figures:
    model, path = run.fit().model, run.scratch / "report.html"
    yield run.library, {"report": seconds(lambda: qw.report(model, run.table.X, run.table.y, path))}


def serve(run: Run) -> Figures:
    """Small batches. A peer gets the better of one thread and all; Quickwood its default."""
    learner, X = run.fit(), run.table.X_test
    batches = {"1-row frame": X[:1]}
    if not hasattr(X, "columns"):
        batches = {"1 row": X[:1], **{f"{n:,} rows": X[:n] for n in (10, 100, 1_000)}}

    def timings(predict: Callable[[Any], Any]) -> dict[str, float]:
        return {name: seconds(functools.partial(predict, rows)) for name, rows in batches.items()}

    figures = timings(learner.predict)
    if run.library != "quickwood":
        learner.use_threads(1)
        figures = {name: min(figures[name], t) for name, t in timings(learner.predict).items()}
    yield run.library, figures
    if run.library == "LightGBM" and (predict := _daal4py(learner, run.threads)):
        yield "daal4py", timings(predict)
    if run.library == "quickwood" and run.kind == "boosting" and "1 row" in batches:
        from onnxruntime import InferenceSession

        session = InferenceSession(qw.to_onnx(learner.model).SerializeToString())
        feed = {session.get_inputs()[0].name: X[:1].astype(np.float64)}
        yield "ONNX Runtime", {"1 row": seconds(lambda: session.run(None, feed))}


def convert(source: str, run: Run) -> Figures:
    """One model, fitted by `source`, through its own predictor, daal4py's and ours."""
    learner = run.fit(library=source, table=run.table.head(10_000))
    X = learner.encode(run.table.X)
    X = np.ascontiguousarray(X[np.arange(int(BATCH_ROWS * min(run.scale, 1))) % len(X)])
    if run.library == "quickwood":
        model = qw.convert(learner.model)
        predict = model.predict_proba if run.table.classes else model.predict
        yield run.library, {"converted": seconds(lambda: predict(X))}
        return
    daal4py = _daal4py(learner, run.threads)
    learner.encode = lambda X: X
    yield source, {"converted": seconds(lambda: learner.predict(X))}
    if daal4py:
        yield "daal4py", {"converted": seconds(lambda: daal4py(X))}


def save_and_load(run: Run) -> Figures:
    learner, path = run.fit(), run.scratch / "model"
    yield run.library, {"save": seconds(lambda: learner.save(path)), "size": path.stat().st_size}
    yield run.library, {"load": measure(lambda: learner.load(path), budget=1).seconds}
