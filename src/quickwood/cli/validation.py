"""Training on some rows of a dataset and scoring on others."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import polars as pl
from sklearn import clone

from quickwood.cli.dataset import Dataset
from quickwood.cli.decisions import decision_for, outputs, positive_remark, scorecard_for
from quickwood.cli.families import set_known
from quickwood.cli.folds import Folds, in_time_order, shuffled, stratified
from quickwood.cli.summaries import classes_of
from quickwood.cli.top_columns import LossRises, loss_rises, shares_of_rise
from quickwood.runtime.arrays import Floats, Ints
from quickwood.runtime.progress import progress_bar
from quickwood.runtime.threads import run_tasks, thread_count
from quickwood.selection.metrics import Scores

# How `fit` scores a model that has no out-of-bag rows.
CROSS_VALIDATED_BELOW = 5_000
REFITTED_BELOW = 200_000
MOST_HELD_OUT = 10_000
# A fit of up to this many cells cannot keep several threads busy, and needs little memory.
SMALL_CELLS = 1_000_000


Result = TypeVar("Result")


class Unseen(NamedTuple):
    """What a model makes of rows whose labels it did not see."""

    method: str
    rows: Ints
    predictions: Floats
    baseline: Scores
    top_columns: dict[str, float]


class Validator:
    """Fits models on some rows of a dataset, and gives them all the scores that suit `model`."""

    def __init__(self, data: Dataset, model: Any, positive_label: str | None, seed: int) -> None:
        self._data, self._seed = data, seed
        self.n_trained = n_rows = len(data.labels)
        self.classes = data.labels.unique().sort().to_list() if data.classify else []
        self._y = (data.labels.rank("dense") - 1 if data.classify else data.labels).to_numpy()
        self._weights = np.ones(n_rows) if data.weights is None else data.weights.to_numpy()
        decision = decision_for(self.classes, positive_label, None)
        self.card = scorecard_for(model, self.classes, decision, self._y, self._weights)
        self.remark = positive_remark(self.classes, self.card)
        self._exposures = data.features[data.exposure].to_numpy() if data.exposure else None
        if data.offset and self.card.leading.name.endswith("deviance"):  # It is then a logarithm.
            factors = np.exp(data.features[data.offset].to_numpy())
            self._exposures = factors if self._exposures is None else factors * self._exposures

    def scores(self, rows: Ints, predictions: Floats) -> Scores:
        return self.card.scores(self._y[rows], predictions, self._weights[rows])

    def baseline(self, train: Ints | slice, test: Ints) -> Scores:
        known, new = (
            None if self._exposures is None else self._exposures[r] for r in (train, test)
        )
        constant = self.card.constant(self._y[train], self._weights[train], known)
        return self.card.baseline(self._y[test], self._weights[test], constant, new)

    def fit(self, model: Any, rows: Ints | None = None) -> Any:
        data = self._data
        wanted = np.zeros(len(data.labels), bool)
        wanted[slice(None) if rows is None else rows] = True
        weights = {} if data.weights is None else {"sample_weight": self._weights[wanted]}
        mask = pl.Series(wanted)
        return model.fit(data.features.filter(mask), data.labels.filter(mask), **weights)

    def predict(self, model: Any, rows: Ints) -> Floats:
        """The model's output, with a share of 0 for any class that it never met."""
        found = outputs(model, self._data.features[rows])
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

    def each_fold(
        self, model: Any, folds: Folds, label: str, use: Callable[[Any, Ints], Result]
    ) -> list[Result]:
        """Fit a copy of the model on each fold, and call `use` with it and the fold's test rows."""
        model = set_known(clone(model), {"verbose": 0})
        at_once = self._folds_at_once(model)

        def fit_fold(number: int, _: int) -> Result:
            (train, test), own = folds[number], clone(model)
            if at_once > 1:  # The last few folds share all the threads.
                running = min(at_once, len(folds) - number + number % at_once)
                set_known(own, {"n_jobs": at_once // running})
            found = use(self.fit(own, train), test)
            advance()
            return found

        with progress_bar(label, len(folds), sys.stderr.isatty()) as advance:
            return run_tasks(fit_fold, len(folds), at_once, abandons=True)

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

    def _examine(self, model: Any, rows: Ints) -> tuple[Floats, LossRises]:
        X, y = self._data.features[rows], self._data.labels[rows]
        return self.predict(model, rows), loss_rises(model, X, y, self._weights[rows])

    def _out_of_bag(self, model: Any) -> Unseen | None:
        data = self._data
        found = model.oob_decision_function_ if self.classes else model.oob_prediction_
        rows = np.flatnonzero(~np.isnan(found.reshape(len(found), -1)[:, 0]))
        if not len(rows):
            return None
        rises = loss_rises(model, data.features, data.labels, self._weights, out_of_bag=True)
        top = shares_of_rise(data.features.columns, [rises])
        return Unseen("out-of-bag", rows, found[rows], self.baseline(slice(None), rows), top)

    def fit_and_examine(self, model: Any) -> Unseen | None:
        """Fit the model, and judge it on unseen rows unless there are too few."""
        n_rows = len(self._y)
        if getattr(model, "oob_score", False):
            return self._out_of_bag(self.fit(model))
        few = n_rows < CROSS_VALIDATED_BELOW
        if n_rows < 5:
            self.fit(model)
            return None
        folds = self.folds(5)[1] if few else [self._held_out()]
        if n_rows >= REFITTED_BELOW:  # A second fit would double the wait for under 5% more rows.
            ((train, test),) = folds
            self.n_trained, examined = len(train), [self._examine(self.fit(model, train), test)]
        else:
            examined = self.each_fold(self.fit(model), folds, "Scoring", self._examine)
        predictions, rises = zip(*examined, strict=True)
        rows = np.concatenate([test for _, test in folds])
        return Unseen(
            "5-fold" if few else "held-out",
            rows,
            np.concatenate(predictions),
            self.baseline(slice(None), rows),
            shares_of_rise(self._data.features.columns, rises),
        )
