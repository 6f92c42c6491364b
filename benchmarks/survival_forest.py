"""Compare the survival forest with scikit-survival's, in time, memory and concordance."""

import argparse
import json
import multiprocessing
import re
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.impute import SimpleImputer
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sksurv import datasets, ensemble, linear_model

import quickwood as qw
from quickwood.data.outcomes import read_outcomes
from quickwood.selection.concordance import concordance_index

Table = tuple[pd.DataFrame, Any]
# At their defaults. Without a little ridge, the linear model fails on one-hot columns.
MODELS: dict[str, Callable[[], Any]] = {
    "quickwood": partial(qw.RandomSurvivalForest, random_state=0),
    "sksurv_forest": partial(
        ensemble.RandomSurvivalForest, low_memory=True, n_jobs=-1, random_state=0
    ),
    "sksurv_boosting": partial(ensemble.GradientBoostingSurvivalAnalysis, random_state=0),
    "sksurv_cox": lambda: make_pipeline(
        StandardScaler(), linear_model.CoxPHSurvivalAnalysis(alpha=0.01)
    ),
}
MATCHED = {"min_samples_leaf": 3, "min_samples_split": 6, "max_samples": None, "random_state": 0}


def survival_tables(folder: Path) -> dict[str, Table]:
    tables = {}
    for entry in json.loads((folder / "tasks" / "catalog.json").read_text(encoding="utf-8")):
        if entry["kind"] == "survival":
            frame = pd.read_parquet(folder / "tasks" / entry["file"])
            outcome = [frame.pop(entry["event"]).astype(bool), frame.pop("target").astype(float)]
            tables[entry["name"]] = frame, np.rec.fromarrays(outcome, names="event,time")
    return tables


def unseen_tables() -> dict[str, Table]:
    """Tables that come with scikit-survival, and took no part in choosing any default."""
    names = ("whas500", "veterans_lung_cancer", "aids", "breast_cancer")
    return {name: getattr(datasets, f"load_{name}")() for name in names}


def as_numbers(frame: pd.DataFrame) -> Any:
    """One-hot categories and filled gaps, which scikit-survival's models need."""
    return SimpleImputer(strategy="median", add_indicator=True).fit_transform(pd.get_dummies(frame))


def concordance(name: str, table: Table, n_folds: int) -> float:
    """The mean over the first folds of five."""
    (frame, y), scores = table, []
    X = frame if name == "quickwood" else pd.DataFrame(as_numbers(frame))
    for train, test in list(KFold(5, shuffle=True, random_state=0).split(X))[:n_folds]:
        risks = MODELS[name]().fit(X.iloc[train], y[train]).predict(X.iloc[test])
        scores.append(concordance_index(read_outcomes(y[test]), risks))
    return float(np.mean(scores))


def _megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def _fit_costs(kind: Any, X: Any, y: Any, n_trees: int) -> tuple[float, float, float]:
    """Seconds, seconds of CPU time, and the megabytes that the fit adds at its peak."""
    kind(2, n_jobs=-1, **MATCHED).fit(X[:200], y[:200])
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    before, started, cpu_started = _megabytes("VmRSS"), time.perf_counter(), time.process_time()
    kind(n_trees, n_jobs=-1, **MATCHED).fit(X, y)
    seconds, cpu_seconds = time.perf_counter() - started, time.process_time() - cpu_started
    return seconds, cpu_seconds, _megabytes("VmHWM") - before


def print_costs(name: str, table: Table, n_trees: int) -> None:
    """Both forests, with their curves, on the same numbers and settings."""
    costs, X = [], as_numbers(table[0])
    for kind in (qw.RandomSurvivalForest, ensemble.RandomSurvivalForest):
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            costs.append(process.submit(_fit_costs, kind, X, table[1], n_trees).result())
    for unit, ours, theirs in zip(("s", "s of CPU", "MB"), *costs, strict=True):
        print(f"{name}: {ours:.3f} against {theirs:.3f} {unit}, {theirs / max(ours, 1e-3):.0f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["costs", "concordance"])
    parser.add_argument("--data", type=Path, help="by default, scikit-survival's own tables")
    parser.add_argument("--tables", nargs="+", help="by default, all")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--trees", type=int, default=20, help="for the costs")
    parser.add_argument("--folds", type=int, default=5, help="for the concordance; up to 5")
    options = parser.parse_args()
    tables, scores = survival_tables(options.data) if options.data else unseen_tables(), {}
    for name in options.tables or tables:
        if options.measure == "costs":
            print_costs(name, tables[name], options.trees)
        else:
            scores[name] = {m: concordance(m, tables[name], options.folds) for m in options.models}
            print(name, *(f"{m} {score:.4f}" for m, score in scores[name].items()), flush=True)
    if scores:
        print(pd.DataFrame(scores).mean(axis=1).round(4).to_string())


if __name__ == "__main__":
    main()
