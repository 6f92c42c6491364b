"""Training on some rows of a dataset and scoring on others."""

import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np
import polars as pl
from sklearn import clone

from quickwood.cli import scoring
from quickwood.cli.dataset import Dataset
from quickwood.cli.families import set_known
from quickwood.cli.folds import Folds, in_time_order, shuffled, stratified
from quickwood.cli.summaries import classes_of
from quickwood.runtime.arrays import Floats, Ints
from quickwood.runtime.progress import progress_bar
from quickwood.runtime.threads import thread_count

# How `fit` scores a model that has no out-of-bag rows.
CROSS_VALIDATED_BELOW = 5_000
REFITTED_BELOW = 200_000
MOST_HELD_OUT = 10_000
# A fit of up to this many cells cannot keep several threads busy, and needs little memory.
SMALL_CELLS = 1_000_000


def _side_by_side(task: Callable[[int], Floats], n_tasks: int, at_once: int) -> list[Floats]:
    """Unlike `run_tasks`, it waits for no task after Ctrl-C, since a task is a whole fit."""
    if at_once == 1:
        return list(map(task, range(n_tasks)))
    pool, results = ThreadPoolExecutor(at_once), []
    try:
        for future in [pool.submit(task, number) for number in range(n_tasks)]:
            while not future.done():  # Under Polars' signal handler, Ctrl-C ends no wait.
                wait([future], timeout=0.1)
            results.append(future.result())
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return results


class Trials:
    def __init__(self, data: Dataset, positive_label: str | None, seed: int) -> None:
        self._data, self._seed = data, seed
        self.n_trained = n_rows = len(data.labels)
        self.classes = data.labels.unique().sort().to_list() if data.classify else []
        self._y = (data.labels.rank("dense") - 1 if data.classify else data.labels).to_numpy()
        self._weights = np.ones(n_rows) if data.weights is None else data.weights.to_numpy()
        self._decision = scoring.Decision.of(self.classes, positive_label, None)
        self.remark = scoring.positive_remark(self.classes, self._decision)

    def scores(self, rows: Ints, output: Floats) -> dict[str, float]:
        return scoring.scores(self._y[rows], output, self._weights[rows], self._decision)

    def baseline(self, train: Ints | slice, test: Ints) -> dict[str, float]:
        guess = scoring.constant(self._y[train], self._weights[train], len(self.classes))
        return scoring.baseline(self._y[test], guess, self._weights[test], self._decision)

    def fit(self, model: Any, rows: Ints | None = None) -> Any:
        data = self._data
        wanted = np.zeros(len(data.labels), bool)
        wanted[slice(None) if rows is None else rows] = True
        weights = {} if data.weights is None else {"sample_weight": self._weights[wanted]}
        mask = pl.Series(wanted)
        return model.fit(data.features.filter(mask), data.labels.filter(mask), **weights)

    def _predict(self, model: Any, rows: Ints) -> Floats:
        """The model's output, with a share of 0 for any class that it never met."""
        found = scoring.outputs(model, self._data.features[rows])
        if found.ndim == 1 or found.shape[1] == len(self.classes):
            return found
        shares = np.zeros((len(rows), len(self.classes)))
        shares[:, [self.classes.index(label) for label in classes_of(model)]] = found
        return shares

    def _folds_at_once(self, model: Any) -> int:
        features, parameters = self._data.features, model.get_params(deep=False)
        is_alone = (
            features.height * features.width > SMALL_CELLS
            or parameters.get("max_time")  # Its result depends on its share of the machine.
            or parameters.get("device") == "cuda"
            or "estimators" in parameters  # A committee's n_jobs may count processes.
        )
        return 1 if is_alone else thread_count(parameters.get("n_jobs"))

    def cross_predict(self, model: Any, folds: Folds, label: str) -> list[Floats]:
        model = set_known(clone(model), {"verbose": 0})
        at_once = self._folds_at_once(model)

        def predict_fold(number: int) -> Floats:
            (train, test), own = folds[number], clone(model)
            if at_once > 1:  # The last few folds share all the threads.
                running = min(at_once, len(folds) - number + number % at_once)
                set_known(own, {"n_jobs": at_once // running})
            found = self._predict(self.fit(own, train), test)
            advance()
            return found

        with progress_bar(label, len(folds), sys.stderr.isatty()) as advance:
            return _side_by_side(predict_fold, len(folds), at_once)

    def folds(self, count: int) -> tuple[str, Folds]:
        """How the rows are split, in words, and the splits."""
        data, y = self._data, self._y
        if data.groups is not None and data.times is not None:
            raise ValueError("pass either --group or --time, not both")
        keys = data.times if data.groups is None else data.groups
        ranks = np.arange(len(y)) if keys is None else (keys.rank("dense") - 1).to_numpy()
        if (n_units := int(ranks.max()) + 1) < count + (data.times is not None):
            units = "rows" if keys is None else "groups" if data.times is None else "distinct times"
            raise ValueError(f"{n_units} {units} are too few for {count} folds; lower --folds")
        if data.times is not None:  # Rows of one moment stay together.
            return "in time order", in_time_order(ranks, count)
        if data.groups is not None:
            return "by group", shuffled(ranks, count, self._seed)
        if not data.classify or np.bincount(y).max() < count:
            return "shuffled", shuffled(ranks, count, self._seed)
        return "stratified", stratified(y, count, self._seed)

    def _held_out(self) -> tuple[Ints, Ints]:
        n_rows = len(self._y)
        is_held = np.zeros(n_rows, bool)
        size = min(n_rows // 5, MOST_HELD_OUT)
        is_held[np.random.default_rng(self._seed).choice(n_rows, size, replace=False)] = True
        if self._data.classify:  # Every class keeps a row to train on.
            is_held[self._data.labels.arg_unique().to_numpy()] = False
        return np.flatnonzero(~is_held), np.flatnonzero(is_held)

    def fit_and_predict(self, model: Any) -> tuple[str, Ints, Floats] | None:
        """Fit the model. Gives a method's name, some rows, and output made without their labels."""
        n_rows = len(self._y)
        if getattr(model, "oob_score", False):
            self.fit(model)
            found = model.oob_decision_function_ if self.classes else model.oob_prediction_
            rows = np.flatnonzero(~np.isnan(found.reshape(n_rows, -1)[:, 0]))
            return ("out-of-bag", rows, found[rows]) if len(rows) else None
        if n_rows >= REFITTED_BELOW:  # A second fit would double the wait for under 5% more rows.
            train, test = self._held_out()
            self.n_trained = len(train)
            return "held-out", test, self._predict(self.fit(model, train), test)
        self.fit(model)
        if n_rows < 5:
            return None
        few = n_rows < CROSS_VALIDATED_BELOW
        folds = self.folds(5)[1] if few else [self._held_out()]
        rows = np.concatenate([test for _, test in folds])
        found = np.concatenate(self.cross_predict(model, folds, "Scoring"))
        return "5-fold" if few else "held-out", rows, found
