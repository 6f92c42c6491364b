"""Validates a booster's settings: finds its rounds, and tries the changes that often pay."""

import dataclasses
import time
from typing import NamedTuple

import numpy as np

from quickwood.estimators.boosting_defaults import (
    TRIAL_ROWS,
    Settings,
    cautious_trial,
    column_trials,
)
from quickwood.estimators.boosting_setup import BoostingSetup, Fold, Model, wanted_columns
from quickwood.grow.boost.extension import KINDS
from quickwood.grow.boost.objective import row_losses
from quickwood.grow.boost.rounds import Stopping
from quickwood.runtime.arrays import Array, Floats

_CLEAR_LEAD = 2.0  # In standard errors.
_MOST_AVERAGED = 3


class Trial(NamedTuple):
    chosen: Settings
    n_rounds: int
    train_scores: Floats
    validation_scores: Floats
    losses: Floats  # Weighted, of each held-out row, if there are trials to compare.
    model: tuple[Fold, Model] | None  # Kept unless a last model follows.

    @property
    def score(self) -> float:
        return float(self.validation_scores[self.n_rounds])


def _validate(
    setup: BoostingSetup, chosen: Settings, folds: list[Fold], stopping: Stopping
) -> Trial:
    problem = setup.problem
    n_threads = 1 if folds[1:] else problem.n_threads
    models = [setup.start(chosen, fold, setup.seed, n_threads) for fold in folds]
    n_rounds, losses = setup.boost("Validating", models, stopping), [np.zeros(0)]
    for fold, model in zip(folds, models, strict=True) if chosen["has_trials"] else ():
        own = row_losses(
            problem.loss, problem.targets[fold.held_out], model.run.booster.scores(True)
        )
        losses.append(own * problem.weights[fold.held_out])
    return Trial(
        chosen,
        n_rounds,
        np.mean([model.run.train_scores for model in models], axis=0),
        np.mean([model.run.validation_scores for model in models], axis=0),
        np.concatenate(losses),
        None if chosen["refit"] else (folds[0], models[0]),
    )


def _is_close(trial: Trial, best: Trial) -> bool:
    excess = trial.losses - best.losses
    excess /= np.abs(excess).max() or 1.0
    return bool(excess.mean() * len(excess) ** 0.5 < _CLEAR_LEAD * excess.std())


def _columns_from_sample(setup: BoostingSetup, stopping: Stopping) -> Settings:
    small, share = setup.on_sample(TRIAL_ROWS), TRIAL_ROWS / (setup.n_rows + TRIAL_ROWS)
    deadline = time.monotonic() * (1 - share) + stopping.deadline * share
    stopping = dataclasses.replace(
        stopping, max_rounds=small.chosen["n_estimators"], deadline=deadline
    )
    try:
        best = run_trials(small, small.held_out_sets(), stopping)[0]
    except ValueError:
        # The sample lacks what is rare: a positive count, a group, or a class for the scorer.
        # Whatever is wrong with the whole table is raised by its own search.
        return {}
    return {kind: best.chosen[kind] for kind in KINDS[1:]}


def run_trials(setup: BoostingSetup, sets: list[Array], stopping: Stopping) -> list[Trial]:
    """The best, and then those that are not clearly worse. Each starts from the best so far."""
    chosen, has_trials = setup.chosen, setup.chosen["has_trials"]
    changes = column_trials(chosen, setup.n_rows) if has_trials and setup.is_dense else []
    if setup.n_rows > TRIAL_ROWS:
        chosen = chosen | (_columns_from_sample(setup, stopping) if changes else {})
        changes, has_trials = [], False
    wanted = [chosen, *(chosen | change for change in changes)]
    folds = [setup.fold(held_out, wanted, stopping.deadline) for held_out in sets]
    trials = [_validate(setup, chosen, folds, stopping)]

    def attempt(changed: Settings) -> None:
        if time.monotonic() < stopping.deadline:
            trials.append(_validate(setup, changed, folds, stopping))
            trials.sort(key=lambda trial: -trial.score)

    for change in changes:
        best = trials[0].chosen
        if any(wanted_columns(best | change, fold) != wanted_columns(best, fold) for fold in folds):
            attempt(best | change)
    best, cautious = trials[0].chosen, cautious_trial(trials[0].chosen, trials[0].n_rounds)
    if has_trials and (
        change := {k: v for k, v in cautious.items() if getattr(setup.model, k) == "auto"}
    ):
        attempt(best | change)
    close = [trial for trial in trials[1:] if _is_close(trial, trials[0])]
    return [trials[0], *close][:_MOST_AVERAGED]
