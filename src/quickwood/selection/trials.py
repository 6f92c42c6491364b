"""Validates a booster's settings: finds its rounds, and tries the changes that often pay."""

import dataclasses
import time
from typing import NamedTuple

import numpy as np

from quickwood.grow.boost.rounds import Stopping, boost
from quickwood.model.ensemble import Ensemble
from quickwood.runtime.arrays import Floats
from quickwood.runtime.cached import cached_property
from quickwood.runtime.progress import Advance, progress_bar
from quickwood.runtime.watcher import Watcher
from quickwood.selection import portfolio
from quickwood.selection.backend import Backend, HeldOut, TrainingSet
from quickwood.selection.blending import pick_blend
from quickwood.selection.config import Config
from quickwood.selection.defaults import QUICK_RATE, TRIAL_ROWS, Request
from quickwood.selection.portfolio import Variant
from quickwood.selection.tasks import side_by_side
from quickwood.selection.watching import boost_by_rounds

_LUCKY_ROWS, _HANDFUL = 300, 16
_LEAST_GAIN = 0.05
_WATCHED_AT_ONCE = 4  # A callback can end the search only between groups of trials.


class Trial(NamedTuple):
    """What validation found for one config. Scores are better when higher."""

    config: Config
    variants: tuple[Variant, ...]  # That made the config, in turn.
    n_rounds: int  # The best.
    train_scores: Floats  # Before the first round and after each, as the mean over the folds.
    validation_scores: Floats
    held_out_raw: Floats | None  # At the best round, fold after fold.
    first_raw: Floats | None  # Likewise, before the first round.
    ensemble: Ensemble | None  # Kept unless a last model follows.

    def raw(self) -> Floats:
        assert self.held_out_raw is not None
        return self.held_out_raw

    def model(self) -> Ensemble:
        assert self.ensemble is not None
        return self.ensemble

    @property
    def score(self) -> float:
        return float(self.validation_scores[self.n_rounds])


def _lead(gains: Floats) -> float:
    """How many standard errors the mean of the rows' gains is above 0."""
    if not len(gains):  # No held-out query has rows to put in order.
        return 0.0
    gains = gains / (np.abs(gains).max() or 1.0)
    spread = gains.std()
    return float(gains.mean() * len(gains) ** 0.5 / spread) if spread else np.inf


class Search:
    """The trials of one fit. They share their folds, so that their losses compare row by row."""

    def __init__(self, backend: Backend, request: Request, seed: int, deadline: float) -> None:
        self._backend, self._request, self._seed, self._deadline = backend, request, seed, deadline
        self.folds: list[TrainingSet] = []
        self._trials: list[Trial] = []  # The best first.

    def run(self, config: Config) -> list[Trial]:
        """The trials to average, with equal shares. The best is first, and one may come again."""
        request, n_rows = self._request, self._backend.n_rows
        is_large = config.has_trials and n_rows > TRIAL_ROWS
        if is_large:
            # Trees learn from so many rows all that an additive model would.
            request = dataclasses.replace(request, given={**request.given, "curve_share": 0.0})
            self._request = request
            count = portfolio.member_count(request, True) if config.refit else 1
            waves = [self._chosen_on_sample(count)]
        else:
            planned = portfolio.waves(request, config, n_rows, self._seed)
            waves = [[(one,) for one in wave] for wave in planned]
        wanted = [self._applied(config, variants) for wave in waves for variants in wave]
        self.folds = self._backend.folds(wanted, self._deadline)
        # A plain booster has one trial, whose rounds are the tasks.
        watcher = request.watcher if request.is_tuned else Watcher()
        with watcher.stage("validating", None) as stage:
            for wave in waves:
                so_far = self._trials[0].variants if self._trials else ()
                size = _WATCHED_AT_ONCE if stage else len(wave)
                for first in range(0, len(wave), size):
                    if not stage.is_stopped:
                        self._try(config, [so_far + one for one in wave[first:][:size]], stage)
        # A model that needs many rounds gains more from small steps than from company.
        best = self._trials[0]
        path = best.n_rounds * best.config.learning_rate
        is_costly = is_large or 40 * path > best.config.n_estimators
        count = (
            portfolio.member_count(request, is_costly) if config.refit and config.has_trials else 1
        )
        return [self._trusted(trial) for trial in self._members(count)]

    def _applied(self, config: Config, variants: tuple[Variant, ...]) -> Config:
        for variant in variants if config.has_trials else ():
            config = variant.applied(config, self._request)
        return config

    def _try(self, first: Config, wave: list[tuple[Variant, ...]], stage: Watcher) -> None:
        """Validate those of these changes to the `first` config that make a new model."""
        known, new = [trial.config for trial in self._trials], []
        for variants in wave:
            config = self._applied(first, variants)
            if all(
                any(fold.makes_a_difference(one, config) for fold in self.folds) for one in known
            ):
                known.append(config)
                new.append((config, variants))
        request = self._request
        stoppings = [
            Stopping(
                config.n_estimators,
                config.n_iter_no_change,
                self._tolerance(config),
                self._deadline,
            )
            for config, _ in new
        ]
        n_rounds = sum(stopping.max_rounds for stopping in stoppings)
        tasks, score = (
            [stage.begin("trial") for _ in new],
            self._trials[0].score if self._trials else None,
        )
        with progress_bar("Validating", n_rounds, request.verbose and new, score) as advance:

            def validate(index: int, stopping: Stopping, n_threads: int) -> Trial | None:
                if (index or self._trials) and stopping.is_over():
                    return None
                return self._validate(*new[index], stopping, n_threads, advance)

            found = side_by_side(validate, stoppings, self._backend, request.n_columns)
        for task, trial in zip(tasks, found, strict=True):
            stage.end(task, trial.model if trial and trial.ensemble else None)
        self._trials = sorted([*self._trials, *filter(None, found)], key=lambda trial: -trial.score)

    def _tolerance(self, config: Config) -> float:
        """Once all held-out rows are right, the loss still falls as the model grows surer.

        That says nothing of the rare hard row, so a small part of one row's loss is no gain.
        """
        is_endless = config.has_trials and self._backend.objective.has_bounded_gradients
        if not is_endless or self.folds[0].held_out is None:
            return self._request.tolerance
        return max(self._request.tolerance, _LEAST_GAIN / len(self.held_out.weights))

    def _members(self, count: int) -> list[Trial]:
        if not self._trials[1:] or count == 1:
            return self._trials[:1] * count
        raws = [trial.raw() for trial in self._trials]
        picks = pick_blend(raws, lambda raw: self._losses(raw).sum(), count)
        return [self._trials[pick] for pick in picks]

    def _trusted(self, trial: Trial) -> Trial:
        """With fewer rounds and flatter curves, as far as their lead on few rows could be luck."""
        if trial.first_raw is None or not trial.config.refit or len(trial.first_raw) > _LUCKY_ROWS:
            return trial

        def trust(start: Floats | None) -> float:
            assert start is not None
            lead = _lead(self._losses(start) - self._losses(trial.raw()))
            return 1 - 2 / lead**2 if lead > 2**0.5 else 0.0

        flattest = min(self._trials, key=lambda one: one.config.curve_share)
        share = trial.config.curve_share * trust(flattest.first_raw)
        # A handful of rows can be told apart by chance, however clear the lead.
        most = (len(trial.first_raw) / _HANDFUL) ** 2 / trial.config.learning_rate
        n_rounds = max(1, round(min(trial.n_rounds * trust(trial.first_raw), most)))
        return trial._replace(config=trial.config.replace(curve_share=share), n_rounds=n_rounds)

    @cached_property
    def held_out(self) -> HeldOut:
        """The rows of every trial's `held_out_raw`, where it has those."""
        parts = [fold.held_out for fold in self.folds if fold.held_out is not None]
        return HeldOut(*map(np.concatenate, zip(*parts, strict=True)))

    def _by_fold(self, values: Floats) -> list[Floats]:
        sizes = [len(fold.held_out.targets) for fold in self.folds if fold.held_out is not None]
        return np.split(values, np.cumsum(sizes)[:-1])

    def biases(self, raw: Floats) -> list[float]:
        """For each fold, what these raw scores of the held-out rows lack to keep their total."""
        parts = map(self._by_fold, (*self.held_out, raw))
        constant = self._backend.objective.best_constant
        # A span of time with only zeros has no total to keep under a log link.
        return [float(constant(*fold)[0]) for fold in zip(*parts, strict=True) if fold[0].any()]

    def _validate(
        self, config: Config, variants: tuple[Variant, ...], stopping: Stopping, n_threads: int,
        advance: Advance,
    ) -> Trial:  # fmt: skip
        folds = self.folds
        learners = [
            fold.start(config, self._seed, max(1, n_threads // len(folds))) for fold in folds
        ]
        runs = [learner.run for learner in learners]

        def model_after(number: int) -> Ensemble:
            return folds[0].ensemble(learners[0].trees(number, 1.0), [config])

        if (watcher := self._request.watcher) and not self._request.is_tuned:
            n_rounds = boost_by_rounds(
                watcher, "validating", runs, stopping, n_threads, advance, model_after
            )
        else:
            n_rounds = boost(runs, stopping, n_threads, advance)

        def raw_after(number: int) -> Floats | None:
            parts = [raw for run in runs if (raw := run.held_out_scores(number)) is not None]
            return np.concatenate(parts) if parts else None

        return Trial(
            config,
            variants,
            n_rounds,
            np.mean([run.history.train_scores for run in runs], axis=0),
            np.mean([run.history.validation_scores for run in runs], axis=0),
            raw_after(n_rounds),
            raw_after(0),
            None if config.refit else model_after(n_rounds),
        )

    def _losses(self, raw: Floats) -> Floats:
        parts = zip(self.folds, self._by_fold(raw), strict=True)
        return np.concatenate([fold.held_out_losses(own) for fold, own in parts])

    def _chosen_on_sample(self, count: int) -> list[tuple[Variant, ...]]:
        """The changes that trials on a sample of a large table find worth averaging."""
        n_sampled = TRIAL_ROWS * 2 // 3
        n_rows, sample = self._backend.n_rows, self._backend.sample(n_sampled)
        # These trials are only compared, so they may take large steps.
        given = {"learning_rate": QUICK_RATE, **self._request.given}
        unwatched = dataclasses.replace(self._request, given=given, watcher=Watcher())
        config = unwatched.config(sample.n_rows, sample.is_ordered)
        if config.validation_fraction >= 1:
            config = config.replace(validation_fraction=config.validation_fraction / n_rows)
        share = n_sampled / (n_rows + n_sampled)
        deadline = time.monotonic() * (1 - share) + self._deadline * share
        try:
            trials = Search(sample, unwatched, self._seed, deadline).run(config.replace(refit=True))
        except ValueError:
            # The sample lacks what is rare: a positive count, a group, or a class for the scorer.
            # Whatever is wrong with the whole table is raised by its own search.
            return [()]
        return [trial.variants for trial in trials[:count]]
