"""Training on some rows of a dataset and scoring on others."""

import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import polars as pl
from sklearn import clone

from quickwood.cli.dataset import Dataset, paired_targets
from quickwood.cli.decisions import (
    decision_for,
    positive_remark,
    scorecard_for,
    scored_outputs,
)
from quickwood.cli.families import set_known
from quickwood.cli.several import mean_scorecard
from quickwood.cli.summaries import classes_of
from quickwood.cli.top_columns import LossRises, loss_rises, shares_of_rise
from quickwood.data.training import training_table
from quickwood.estimators.committee import Committee
from quickwood.model.fitted import fitted_model
from quickwood.runtime.arrays import Floats, Ints
from quickwood.runtime.progress import progress_bar
from quickwood.runtime.threads import run_tasks, thread_count
from quickwood.selection.metrics import Scorecard, Scores
from quickwood.selection.splits import Fold, Splitter, plan_task_splits
from quickwood.selection.time_order import TimeOrder

# How `fit` scores a model that has no out-of-bag rows.
CROSS_VALIDATED_BELOW = 5_000
REFITTED_BELOW = 200_000
MOST_HELD_OUT = 10_000
LATER_SHARE = 0.1  # Of the rows, in each span of time that is scored.
_FEWEST_INNER_GROUPS = 10  # With fewer, a model cannot spare whole groups to validate itself.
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


def _in_time_order(data: Dataset) -> Dataset:
    """Sorted by --time, so that a model which holds out its own latest rows finds them last."""
    if data.times is None:
        return data
    order = np.argsort(data.times.to_numpy(), kind="stable")
    per_row = {n: v for n, v in vars(data).items() if isinstance(v, pl.Series | pl.DataFrame)}
    sorted_rows: dict[str, Any] = {name: values[order] for name, values in per_row.items()}
    return dataclasses.replace(data, **sorted_rows)


def _holds_out_rows(model: Any) -> bool:
    """Whether the model validates itself while it is fitted, and so must be told the groups."""
    parameters = model.get_params(deep=False)
    if parameters.get("early_stopping") == "auto":
        return parameters["n_estimators"] == "auto"
    return bool(parameters.get("early_stopping"))


def exposures_for(card: Scorecard, rows: Any, exposure: str | None, offset: str | None) -> Any:
    """What multiplies the baseline's rate in each of a frame's rows, or None if nothing does."""
    exposures = rows[exposure].to_numpy() if exposure else None
    if offset and card.leading.name.endswith("deviance"):  # It is then a logarithm.
        return np.exp(rows[offset].to_numpy()) * (1 if exposures is None else exposures)
    return exposures


class Validator:
    """Fits models on some rows of a dataset, and gives them all the scores that suit `model`."""

    def __init__(
        self, data: Dataset, model: Any, positive_label: str | None, validation: str, seed: int
    ) -> None:
        data = _in_time_order(data)
        self._data, self._validation, self._seed = data, validation, seed
        self._groups = None if data.groups is None else data.groups.rank("dense").to_numpy()
        self._splitter: Splitter | None = None
        self.n_trained = n_rows = len(data.labels)
        has_classes = data.classify and data.all_labels is None
        self.classes = data.labels.unique().sort().to_list() if has_classes else []
        self._y = (data.labels.rank("dense") - 1 if data.classify else data.labels).to_numpy()
        if data.context is not None:
            self._y = paired_targets(data.task, data.labels, data.context)
        self._weights = np.ones(n_rows) if data.weights is None else data.weights.to_numpy()
        if data.all_labels is not None and positive_label is not None:
            raise ValueError("--positive-label is for one target")
        decision = decision_for(self.classes, positive_label, None)
        self.card = scorecard_for(model, self.classes, decision, self._y, self._weights)
        self.remark = positive_remark(self.classes, self.card)
        if (several := data.all_labels) is not None:
            self._y = several.select(
                pl.all().rank("dense") - 1 if data.classify else pl.all()
            ).to_numpy()
            self.card = mean_scorecard(model, data.classify, self._y, self._weights)
            self.remark = f" (mean of {several.width} targets)"
        self._exposures = exposures_for(self.card, data.features, data.exposure, data.offset)

    @property
    def splitter(self) -> Splitter:
        """Made at its first use, as it encodes the table, which --no-score has no need of."""
        if self._splitter is None:
            self._splitter = self._plan_splits()
        return self._splitter

    def _plan_splits(self) -> Splitter:
        data = self._data
        table = training_table(data.features, self._y, classify=data.classify, multi_output=True)
        if data.times is None:
            splitter = plan_task_splits(data.task, table, self._validation, self._groups)
        else:
            order = TimeOrder(data.times.rank("dense").to_numpy(), None, "--time orders the rows")
            splitter = plan_task_splits(data.task, table, "random", self._groups)
            splitter = dataclasses.replace(splitter, order=order, reason=order.reason)
        return splitter

    @property
    def has_independent_rows(self) -> bool:
        """Whether any row may stand for new ones, as a score out of bag supposes."""
        return self.splitter.kind == "random" and self._groups is None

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
        extra = {} if data.weights is None else {"sample_weight": self._weights[wanted]}
        if self._groups is not None and _holds_out_rows(model):
            groups = self._groups[wanted]
            if len(np.unique(groups)) >= _FEWEST_INNER_GROUPS:
                extra["groups"] = groups
        y = self._given_targets(np.flatnonzero(wanted))
        return model.fit(data.features.filter(pl.Series(wanted)), y, **extra)

    def _given_targets(self, rows: Ints | slice) -> Any:
        """These rows' targets, as an estimator's `fit` takes them."""
        if self._data.all_labels is not None:
            return self._data.all_labels[rows]
        return self._data.labels[rows] if self._data.context is None else self._y[rows]

    def predict(self, model: Any, rows: Ints) -> Floats:
        """The model's output, with a share of 0 for any class that it never met."""
        model = fitted_model(model)
        found = scored_outputs(self.card, model, self._data.features[rows])
        if not self.classes or found.shape[1] == len(self.classes):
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
            or isinstance(model, Committee)  # Its n_jobs may count processes.
        )
        return 1 if is_alone else thread_count(parameters.get("n_jobs"))

    def each_fold(
        self, model: Any, folds: Sequence[Fold], label: str, use: Callable[[Any, Ints], Result]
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

    def _folds(self, count: int, share: float | None = None) -> list[Fold]:
        splitter = self.splitter
        if not self.has_independent_rows:  # A new group or a later time may well bring a new class.
            splitter = dataclasses.replace(splitter, essential=None)
        return splitter.folds(count, self._seed, share)

    def folds(self, count: int) -> list[Fold]:
        """The folds of `cv` and `compare`."""
        splitter = self.splitter
        if splitter.order is not None:
            units, needed, keys = "distinct times", count + 1, splitter.order.times
        elif splitter.groups is not None:
            units = "queries" if self._data.task == "ranking" else "groups"
            needed, keys = count, splitter.groups
        else:
            units, needed, keys = "rows", count, np.arange(len(self._y))
        if (n_units := len(np.unique(keys))) < needed:
            raise ValueError(f"{n_units} {units} are too few for {count} folds; lower --folds")
        if not (folds := self._folds(count)):
            raise ValueError("no row can be held out, as each is the only one of its class")
        return folds

    def _scoring_folds(self) -> list[Fold]:
        """The folds of `fit`: fewer for a larger table, where each fit costs more."""
        n_rows = len(self._y)
        if self.splitter.kind == "latest":  # One span of time would be only one season.
            count = 5 if n_rows < CROSS_VALIDATED_BELOW else 3 if n_rows < REFITTED_BELOW else 2
            return self._folds(count, LATER_SHARE)
        if n_rows < CROSS_VALIDATED_BELOW:
            return self._folds(5) if n_rows >= 5 else []
        return self._folds(1, min(0.2, MOST_HELD_OUT / n_rows))

    def _examine(self, model: Any, rows: Ints) -> tuple[Floats, LossRises]:
        X, y = self._data.features[rows], self._given_targets(rows)
        return self.predict(model, rows), loss_rises(model, X, y, self._weights[rows])

    def _out_of_bag(self, model: Any) -> Unseen | None:
        data = self._data
        found = model.oob_decision_function_ if self.classes else model.oob_prediction_
        rows = np.flatnonzero(~np.isnan(found.reshape(len(found), -1)[:, 0]))
        if not len(rows):
            return None
        y = self._given_targets(slice(None))
        rises = loss_rises(model, data.features, y, self._weights, out_of_bag=True)
        top = shares_of_rise(data.features.columns, [rises])
        return Unseen("out-of-bag", rows, found[rows], self.baseline(slice(None), rows), top)

    def fit_and_examine(self, model: Any) -> Unseen | None:
        """Fit the model, and judge it on unseen rows unless there are too few."""
        if model.get_params(deep=False).get("oob_score") and self.has_independent_rows:
            return self._out_of_bag(self.fit(model))
        if not (folds := self._scoring_folds()):
            self.fit(model)
            return None
        if len(self._y) >= REFITTED_BELOW and self.has_independent_rows:
            ((train, test),) = folds  # A second fit would double the wait for under 5% more rows.
            self.n_trained, examined = len(train), [self._examine(self.fit(model, train), test)]
        else:
            examined = self.each_fold(self.fit(model), folds, "Scoring", self._examine)
        predictions, rises = zip(*examined, strict=True)
        rows = np.concatenate([test for _, test in folds])
        return Unseen(
            f"{len(folds)}-fold" if folds[1:] else "held-out",
            rows,
            np.concatenate(predictions),
            self.baseline(folds[0].train if self.splitter.order else slice(None), rows),
            shares_of_rise(self._data.features.columns, rises),
        )
