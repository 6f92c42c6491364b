"""Validates a booster's settings: finds its rounds, and tries the changes that often pay."""

import dataclasses
import time
from typing import NamedTuple

import numpy as np

from quickwood.grow.boost.rounds import Stopping, boost
from quickwood.model.ensemble import Ensemble
from quickwood.objectives.registry import row_losses
from quickwood.runtime.arrays import Floats
from quickwood.runtime.cached import cached_property
from quickwood.runtime.progress import progress_bar
from quickwood.selection.backend import Backend, HeldOut, TrainingSet
from quickwood.selection.blending import blend_shares
from quickwood.selection.config import TRIAL_ROWS, Change, Config, Request, column_changes

_CLEAR_LEAD = 2.0  # In standard errors.
_MOST_AVERAGED = 3
_PICKS = 4
_LUCKY_ROWS, _HANDFUL = 300, 16
_CELLS_A_TURN = 2_000_000


class Trial(NamedTuple):
    """What validation found for one config. Scores are better when higher."""

    config: Config
    n_rounds: int  # The best.
    train_scores: Floats  # Before the first round and after each, as the mean over the folds.
    validation_scores: Floats
    held_out_raw: Floats | None  # At the best round, fold after fold.
    first_raw: Floats | None  # Likewise, before the first round.
    ensemble: Ensemble | None  # Kept unless a last model follows.
    share: float = 1.0  # Of the average that becomes the model.

    def raw(self) -> Floats:
        assert self.held_out_raw is not None
        return self.held_out_raw

    @property
    def score(self) -> float:
        return float(self.validation_scores[self.n_rounds])


def _lead(gains: Floats) -> float:
    """How many standard errors the mean of the rows' gains is above 0."""
    gains = gains / (np.abs(gains).max() or 1.0)
    spread = gains.std()
    return float(gains.mean() * len(gains) ** 0.5 / spread) if spread else np.inf


class Search:
    """The trials of one fit. They share their folds, so that their losses compare row by row."""

    def __init__(self, backend: Backend, request: Request, stopping: Stopping, seed: int) -> None:
        self._backend, self._request, self._stopping, self._seed = backend, request, stopping, seed
        self.folds: list[TrainingSet] = []
        self._trials: list[Trial] = []  # The best first.

    def run(self, config: Config) -> list[Trial]:
        """The best trial, and then those that are worth averaging with it."""
        changes = self._request.time_changes(config) + column_changes(config, self._backend.n_rows)
        has_trials = config.has_trials
        if self._backend.n_rows > TRIAL_ROWS:
            config = config.replace(**self._change_from_sample()) if changes else config
            changes, has_trials = [], False
        wanted = [config, *(config.replace(**change) for change in changes)]
        self.folds = self._backend.folds(wanted, self._stopping.deadline)
        self._trials = [self._validate(config)]
        for change in changes:
            best = self._trials[0].config
            changed = best.replace(**change)
            if any(fold.makes_a_difference(best, changed) for fold in self.folds):
                self._attempt(change)
        if has_trials:
            self._attempt(self._request.cautious_change(*self._trials[0][:2]))
        return [self._trusted(trial) for trial in self._worth_averaging()]

    def _worth_averaging(self) -> list[Trial]:
        leader, *others = self._trials
        if not (others and self._backend.is_ordered):
            close = [leader, *(one for one in others if self._is_close(one, leader))][
                :_MOST_AVERAGED
            ]
            return [one._replace(share=1 / len(close)) for one in close]
        # Neighbouring rows err together, so standard errors would make every lead look clear.
        shares = blend_shares(
            [one.raw() for one in self._trials], lambda raw: self._losses(raw).sum(), _PICKS
        )
        return [
            one._replace(share=s) for one, s in zip(self._trials, shares.tolist(), strict=True) if s
        ]

    def _trusted(self, trial: Trial) -> Trial:
        """With fewer rounds, as far as its lead over a constant on few rows could be luck."""
        if trial.first_raw is None or not trial.config.refit or len(trial.first_raw) > _LUCKY_ROWS:
            return trial
        lead = _lead(self._losses(trial.first_raw) - self._losses(trial.raw()))
        trust = 1 - 2 / lead**2 if lead > 0 else 0
        # A handful of rows can be told apart by chance, however clear the lead.
        most = (len(trial.first_raw) / _HANDFUL) ** 2 / trial.config.learning_rate
        return trial._replace(n_rounds=max(1, round(min(trial.n_rounds * trust, most))))

    @cached_property
    def held_out(self) -> HeldOut:
        """The rows of every trial's `held_out_raw`, where it has those."""
        parts = [fold.held_out for fold in self.folds if fold.held_out is not None]
        return HeldOut(*map(np.concatenate, zip(*parts, strict=True)))

    def biases(self, raw: Floats) -> list[float]:
        """For each fold, what these raw scores of the held-out rows lack to keep their total."""
        sizes = [len(fold.held_out.targets) for fold in self.folds if fold.held_out is not None]
        parts = (np.split(values, np.cumsum(sizes)[:-1]) for values in (*self.held_out, raw))
        constant = self._backend.objective.best_constant
        # A span of time with only zeros has no total to keep under a log link.
        return [float(constant(*fold)[0]) for fold in zip(*parts, strict=True) if fold[0].any()]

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

        def raw_after(number: int) -> Floats | None:
            parts = [run.kept_scores[number]() for run in runs if run.kept_scores]
            return np.concatenate(parts) if parts else None

        return Trial(
            config,
            n_rounds,
            np.mean([run.train_scores for run in runs], axis=0),
            np.mean([run.validation_scores for run in runs], axis=0),
            raw_after(n_rounds),
            raw_after(0),
            None if config.refit else folds[0].ensemble(learners[0].trees(n_rounds, 1.0)),
        )

    def _losses(self, raw: Floats) -> Floats:
        targets, weights = self.held_out
        return row_losses(self._backend.objective, targets, raw) * weights

    def _is_close(self, trial: Trial, best: Trial) -> bool:
        return _lead(self._losses(trial.raw()) - self._losses(best.raw())) < _CLEAR_LEAD

    def _change_from_sample(self) -> Change:
        """What trials on a sample choose, among the settings that do not depend on its size."""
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
        names = ["category_pairs", "number_pairs"]
        if sample.is_ordered:
            names += ["category_means", "time_spans", "half_life", "max_features"]
        return {name: getattr(best, name) for name in names}
