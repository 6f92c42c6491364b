"""One fit of a booster: validation, the search for the number of rounds, and the last model."""

import copy
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from quickwood.data.schema import Encoded
from quickwood.data.training import TrainingTable
from quickwood.estimators.boosting_parameters import refit_schedule
from quickwood.estimators.gpu import booster_for
from quickwood.grow.boost.booster import Booster
from quickwood.grow.boost.objective import (
    Loss,
    first_scores,
    in_units,
    own_first_score,
    tame_range,
    target_unit,
    weight_unit,
)
from quickwood.grow.boost.problem import Features, Problem
from quickwood.grow.boost.record import model_trees
from quickwood.grow.boost.rounds import Run, Stopping, assign_folds, boost
from quickwood.grow.boost.state import Rules
from quickwood.model.ensemble import Ensemble
from quickwood.model.trees import join_trees
from quickwood.predict.scores import predict_raw
from quickwood.runtime.arrays import Array, Floats
from quickwood.runtime.progress import progress_bar
from quickwood.runtime.threads import thread_count

SEARCH_SHARE = 0.45  # Of `max_time`, where a last model follows.


class Part(NamedTuple):
    table: TrainingTable
    offset: Floats | None  # (rows, outputs).


def _joined(arrays: list[Floats]) -> Floats:
    return np.concatenate(arrays) if arrays[1:] else arrays[0]


class BoostingFit:
    """`parts` are the training rows and, if the user gave them, the validation rows."""

    def __init__(
        self, model: Any, parts: list[Part], loss: Loss, rules: Rules, chosen: dict[str, Any],
        seed: int, earlier: Ensemble | None,
    ) -> None:  # fmt: skip
        self._model, self._parts, self._chosen = model, parts, chosen
        self._loss, self._seed, self._earlier = loss, seed, earlier
        targets = _joined([part.table.targets[:, 0] for part in parts])
        weights = _joined([part.table.weights for part in parts])
        self._n_rows = len(parts[0].table.weights)
        if (mean := weight_unit(weights[: self._n_rows], np.broadcast_to(1.0, self._n_rows))) < 1:
            weights = weights / mean
        is_automatic = chosen["early_stopping"] and model.n_estimators == "auto"
        has_plain_targets = not model.warm_start and parts[0].offset is None
        if is_automatic and has_plain_targets and (bounds := tame_range(loss, targets)):
            targets, self._chosen = targets.clip(*bounds), {**chosen, "target_range": bounds}
        self._unit = target_unit(loss, targets)
        if self._unit != 1:
            targets, (loss, rules) = targets / self._unit, in_units(loss, rules, self._unit)
        self._problem = Problem(
            [part.table.matrix for part in parts], parts[0].table.schema.n_levels, targets, weights,
            loss, rules, chosen["subsample"], chosen["max_bins"], chosen["derived_columns"],
            thread_count(model.n_jobs), booster_for(model.device, loss),
        )  # fmt: skip

    def _held_out_sets(self, groups: Array | None) -> list[Array]:
        if len(self._parts) > 1:
            return [np.arange(len(self._problem.targets)) >= self._n_rows]
        share, n_folds = self._chosen["validation_fraction"], self._chosen["n_folds"]
        count = n_folds if n_folds > 1 else (self._n_rows / share if share >= 1 else 1 / share)
        folds = assign_folds(self._problem.targets, groups, count, self._seed)
        sets = [self._sparing_strata(folds == fold) for fold in range(n_folds)]
        if not (sets := [held_out for held_out in sets if 0 < held_out.sum() < self._n_rows]):
            kind = "sample(s)" if groups is None else "samples in too few groups"
            raise ValueError(f"Early stopping cannot split {self._n_rows} {kind} for validation")
        return sets

    def _sparing_strata(self, held_out: Array) -> Array:
        """A class, or the positive counts, must not be held out whole: nothing would learn them."""
        targets, link = self._problem.targets, self._loss.link
        if link == "identity" or held_out.all():
            return held_out
        strata = (targets > 0 if link == "exp" else targets).astype(np.intp)
        return held_out & (np.bincount(strata, ~held_out) > 0)[strata]

    def _base_score(self, held_out: Array | None, offset: Floats | None) -> Floats:
        loss, targets, weights = self._problem.loss, self._problem.targets, self._problem.weights
        if loss.function and loss.link == "identity":
            weights = weights if held_out is None else weights * ~held_out
            return own_first_score(loss, targets, weights, offset)
        rows: Any = slice(None) if held_out is None else ~held_out
        offset = None if offset is None else offset[rows]
        return first_scores(loss, targets[rows], weights[rows], offset)

    def _first_scores(self, held_out: Array | None) -> tuple[Floats, Floats]:
        """The base score, and each row's score before the first new tree, as (outputs, rows)."""
        problem, offset = self._problem, None
        if self._parts[0].offset is not None:
            offset = np.concatenate([part.offset for part in self._parts]) / self._unit
        if self._earlier is None:
            base = self._base_score(held_out, offset)
            scores = np.repeat(base[:, None], len(problem.targets), axis=1)
        else:
            base = self._earlier.base_score / self._unit
            raw = [predict_raw(self._earlier, part, problem.n_threads) for part in problem.parts]
            scores = np.ascontiguousarray(np.concatenate(raw).T / self._unit)
        if offset is not None:
            scores += offset.T
        return base, scores

    def _scorer(self, held_out: Array) -> Callable[[Booster, bool], float]:
        """A scorer is shown a copy of the model that answers with the booster's own scores."""
        if self._model.scoring == "loss":
            return lambda booster, is_held_out: -booster.mean_loss(is_held_out)
        from sklearn.metrics import check_scoring  # Slow to import.

        scorer, table = check_scoring(self._model, self._model.scoring), self._parts[0].table
        empty = Ensemble(join_trees([]), 0, np.zeros(self._loss.n_outputs), link=self._loss.link)
        stand_in = copy.copy(self._model)._set_fitted(table, ensemble_=empty)
        sides = []
        for is_held_out in (False, True):
            rows = np.flatnonzero(held_out == is_held_out)
            matrix = self._problem.parts[-is_held_out] if self._parts[1:] else table.matrix[rows]
            targets, weights = self._problem.targets[rows], self._problem.weights[rows]
            y = table.classes[0][targets.astype(np.intp)] if table.classes else targets * self._unit
            sides.append(
                (Encoded(matrix), y, {"sample_weight": weights} if np.ptp(weights) else {})
            )

        def score(booster: Booster, is_held_out: bool) -> float:
            stand_in._raw_scores = lambda *_: booster.scores(is_held_out) * self._unit
            X, y, options = sides[is_held_out]
            value = float(scorer(stand_in, X, y, **options))
            if is_held_out and math.isnan(value):
                raise ValueError(f"scoring={self._model.scoring!r} is NaN on the validation rows")
            return value

        return score

    def _start(self, held_out: Array | None, n_threads: int) -> tuple[Run, Features, Floats]:
        features = self._problem.features(held_out, self._seed)
        base, scores = self._first_scores(held_out)
        booster = self._problem.booster(features, held_out, scores, n_threads)
        score = None if held_out is None else self._scorer(held_out)
        first_round = 0 if self._earlier is None else int(self._earlier.trees.round[-1]) + 1
        return Run(booster, self._loss.n_outputs, self._seed, score, first_round), features, base

    def _boost(self, label: str, runs: list[Run], stopping: Stopping) -> int:
        # Folds take turns on a GPU, as the choice of one belongs to the calling thread.
        n_threads = self._problem.n_threads if self._model.device == "cpu" else 1
        with progress_bar(label, stopping.max_rounds, self._model.verbose) as advance:
            return boost(runs, stopping, n_threads, advance)

    def _ensemble(self, run: Run, features: Features, base: Floats, n_rounds: int) -> Ensemble:
        n_outputs = self._loss.n_outputs
        notes = run.notes[: n_rounds * n_outputs]
        trees = model_trees(notes, features.binning, n_outputs, self._unit)
        trees = trees._replace(round=trees.round + run.first_round)
        if self._earlier is not None:
            trees = join_trees([self._earlier.trees, trees])
        n_columns = len(self._problem.n_levels)
        return Ensemble(
            trees, n_columns, base * self._unit, link=self._loss.link, derived=features.derived
        )

    def run(self, max_rounds: int, groups: Array | None, started: float) -> dict[str, Any]:
        """The model's fitted attributes."""
        chosen, n_threads = self._chosen, self._problem.n_threads
        if self._model.max_time:  # A slower last model could be cut off halfway.
            chosen = {**chosen, "slows_down": False}
        seconds, runs = self._model.max_time or math.inf, []
        if chosen["early_stopping"]:
            sets = self._held_out_sets(groups)
            starts = [self._start(held_out, 1 if sets[1:] else n_threads) for held_out in sets]
            runs, last = [start[0] for start in starts], starts[0]
            deadline = started + seconds * (SEARCH_SHARE if chosen["refit"] else 1)
            stopping = Stopping(max_rounds, chosen["n_iter_no_change"], self._model.tol, deadline)
            n_rounds = self._boost("Validating", runs, stopping)
        history = {
            "train_score_": np.mean([run.train_scores for run in runs] or [[]], axis=0),
            "validation_score_": np.mean([run.validation_scores for run in runs] or [[]], axis=0),
        }
        if chosen["refit"]:
            max_rounds, rate = refit_schedule(chosen, n_rounds, 1 - sets[0].mean())
            self._problem.rules = self._problem.rules._replace(learning_rate=rate)
            del runs, starts, last
        if chosen["refit"] or not chosen["early_stopping"]:
            last = self._start(None, n_threads)
            n_rounds = self._boost(
                "Boosting", [last[0]], Stopping(max_rounds, deadline=started + seconds)
            )
        ensemble = self._ensemble(*last, n_rounds)
        params = {**chosen, "n_estimators": last[0].first_round + n_rounds}
        params["learning_rate"] = self._problem.rules.learning_rate
        return {"ensemble_": ensemble, "params_": params, **history}
