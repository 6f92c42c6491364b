"""The command that compiles every kernel ahead of its first use: warmup."""

import itertools
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import quickwood
from quickwood.cli.families import estimator_class, set_known
from quickwood.cli.printing import Printer
from quickwood.runtime.progress import progress_bar

_LARGE_BATCH = 20_000  # Small ones take another kernel.
# Between them these reach every single-machine kernel. A model takes the parameters that it has.
_PRACTISED: list[tuple[str, dict[str, Any]]] = [
    ("tree", {"ccp_alpha": 1e-3, "max_leaf_nodes": 50}),
    ("forest", {"n_estimators": 4, "oob_score": True, "quantiles": True}),
    ("extra-trees", {"n_estimators": 4, "categorical_split": "multiway"}),
    ("adaboost", {"n_estimators": 4}),
    ("boosting", {}),
    ("boosting", {"n_estimators": 4, "max_bins": 1000, "subsample": 0.5}),
]


def _practice_table() -> tuple[Any, dict[str, Any]]:
    """Columns of every kind, and a target for each task."""
    import polars as pl

    n_rows, random = 600, np.random.default_rng(0)
    signal = random.normal(size=n_rows)
    columns = {
        "number": signal,
        "gaps": np.where(signal > 1, np.nan, random.normal(size=n_rows)),
        "few": random.integers(3, size=n_rows).astype(str),
        "many": random.integers(100, size=n_rows).astype(str),
    }
    y = signal + random.normal(size=n_rows)
    return pl.DataFrame(columns), {"number": y, "two": y > 0, "three": np.digitize(y, [-1, 1])}


def _practise(model: Any, X: Any, y: Any, path: Path) -> None:
    model.fit(X, y).save(path)
    model = quickwood.load(path)
    model.predict(X[np.arange(_LARGE_BATCH) % len(y)])
    for rows in (X, X[:1]):
        model.predict(rows)
        model.apply(rows)
        if model.ensemble_.combiner in ("sum", "mean"):
            model.shap_values(rows)
    if getattr(model, "quantiles", False):
        model.predict_quantiles(X, [0.5])
    quickwood.importances(model, X, y)
    quickwood.export_text(model)


def warm_up(printer: Printer) -> None:
    """Kernels compile at their first use, so use each kind of model on a small table."""
    from scipy import sparse

    frame, targets = _practice_table()
    numbers = frame.select("number", "gaps").to_numpy()
    tables = [frame, numbers.astype(np.float32), sparse.csr_array(numbers)]
    jobs = list(itertools.product(_PRACTISED, tables, targets))
    with (
        tempfile.TemporaryDirectory() as folder,
        progress_bar("Compiling", len(jobs), sys.stderr.isatty()) as advance,
    ):
        for (family, parameters), X, task in jobs:
            model = estimator_class(family, classify=task != "number")()
            _practise(set_known(model, parameters), X, targets[task], Path(folder, "model.qw"))
            advance()
    printer.add(["Compiled for this machine."], compiled=True)
