"""Validates a booster's settings: finds its rounds, and tries the changes that often pay."""

import dataclasses
import time
from typing import NamedTuple

import numpy as np

from quickwood.grow.boost.rounds import Stopping, boost
from quickwood.model.ensemble import Ensemble
from quickwood.objectives.registry import row_losses
from quickwood.runtime.arrays import Floats
from quickwood.runtime.progress import progress_bar
from quickwood.selection.backend import Backend, HeldOut, TrainingSet
from quickwood.selection.config import TRIAL_ROWS, Change, Config, Request, column_changes

_CLEAR_LEAD = 2.0  # In standard errors.
_MOST_AVERAGED = 3
_CELLS_A_TURN = 2_000_000


class Trial(NamedTuple):
    """What validation found for one config. Scores are better when higher."""

    config: Config
    n_rounds: int  # The best.
    train_scores: Floats  # Before the first round and after each, as the mean over the folds.
    validation_scores: Floats
    held_out_raw: Floats | None  # At the best round, fold after fold.
    ensemble: Ensemble | None  # Kept unless a last model follows.

    @property
    def score(self) -> float:
        return float(self.validation_scores[self.n_rounds])


class Search:
    """The trials of one fit. They share their folds, so that their losses compare row by row."""

    def __init__(self, backend: Backend, request: Request, stopping: Stopping, seed: int) -> None:
        self._backend, self._request, self._stopping, self._seed = backend, request, stopping, seed
        self.folds: list[TrainingSet] = []
        self._trials: list[Trial] = []  # The best first.

    def run(self, config: Config) -> list[Trial]:
        """The best trial, and then those that are not clearly worse."""
        changes, has_trials = column_changes(config, self._backend.n_rows), config.has_trials
        if self._backend.n_rows > TRIAL_ROWS:
            config = config.replace(**self._columns_from_sample()) if changes else config
            changes, has_trials = [], False
        wanted = [config, *(config.replace(**change) for change in changes)]
        self.folds = self._backend.folds(wanted, self._stopping.deadline)
        self._trials = [self._validate(config)]
        for change in changes:
            best = self._trials[0].config
            changed = best.replace(**change)
            if any(fold.columns_under(changed) != fold.columns_under(best) for fold in self.folds):
                self._attempt(change)
        if has_trials:
            self._attempt(self._request.cautious_change(*self._trials[0][:2]))
        leader, *others = self._trials
        return [leader, *(one for one in others if self._is_close(one, leader))][:_MOST_AVERAGED]

    def held_out(self) -> HeldOut:
        """The rows of every trial's `held_out_raw`, where it has those."""
        parts = [fold.held_out for fold in self.folds if fold.held_out is not None]
        return HeldOut(*map(np.concatenate, zip(*parts, strict=True)))

    def _attempt(self, change: Change) -> None:
        """Try a change to the best settings so far."""
        if change and time.monotonic() < self._stopping.deadline:
            self._trials.append(self._validate(self._trials[0].config.replace(**change)))
            self._trials.sort(key=lambda trial: -trial.score)

    def _validate(self, config: Config) -> Trial:
        backend, folds = self._backend, self.folds
        threads_each = max(1, backend.n_threads // len(folds))
        learners = [fold.start(config, self._seed, threads_each) for fold in folds]
        runs = [learner.run for learner in learners]
        n_cells = backend.n_rows * self._request.n_columns * runs[0].n_outputs
        turn = int(np.clip(_CELLS_A_TURN // n_cells, 1, 10)) if runs[1:] else 1
        with progress_bar(
            "Validating", self._stopping.max_rounds, self._request.verbose
        ) as advance:
            n_rounds = boost(runs, self._stopping, backend.n_threads, advance, turn)
        raw = [run.kept_scores[n_rounds]() for run in runs if run.kept_scores]
        return Trial(
            config,
            n_rounds,
            np.mean([run.train_scores for run in runs], axis=0),
            np.mean([run.validation_scores for run in runs], axis=0),
            np.concatenate(raw) if raw else None,
            None if config.refit else folds[0].ensemble(learners[0].trees(n_rounds, 1.0)),
        )

    def _losses(self, trial: Trial) -> Floats:
        assert trial.held_out_raw is not None
        targets, weights = self.held_out()
        return row_losses(self._backend.objective, targets, trial.held_out_raw) * weights

    def _is_close(self, trial: Trial, best: Trial) -> bool:
        excess = self._losses(trial) - self._losses(best)
        excess /= np.abs(excess).max() or 1.0
        return bool(excess.mean() * len(excess) ** 0.5 < _CLEAR_LEAD * excess.std())

    def _columns_from_sample(self) -> Change:
        """The kinds of derived column that trials on a sample choose."""
        n_rows, sample = self._backend.n_rows, self._backend.sample(TRIAL_ROWS)
        config = self._request.config(sample.n_rows, sample.is_ordered)
        if config.validation_fraction >= 1:
            config = config.replace(validation_fraction=config.validation_fraction / n_rows)
        share = TRIAL_ROWS / (n_rows + TRIAL_ROWS)
        deadline = time.monotonic() * (1 - share) + self._stopping.deadline * share
        stopping = dataclasses.replace(
            self._stopping, max_rounds=config.n_estimators, deadline=deadline
        )
        try:
            best = Search(sample, self._request, stopping, self._seed).run(config)[0].config
        except ValueError:
            # The sample lacks what is rare: a positive count, a group, or a class for the scorer.
            # Whatever is wrong with the whole table is raised by its own search.
            return {}
        return {"category_pairs": best.category_pairs, "number_pairs": best.number_pairs}
