"""One fit of a booster, on any back end: validation, the last models, and their average."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from quickwood.grow.boost.rounds import Stopping, boost
from quickwood.model.ensemble import Ensemble
from quickwood.model.trees import Trees, join_trees, reorder_trees
from quickwood.runtime.arrays import Floats
from quickwood.runtime.progress import progress_bar
from quickwood.selection import portfolio
from quickwood.selection.backend import Backend, Learner
from quickwood.selection.config import Choices, Config
from quickwood.selection.defaults import Request
from quickwood.selection.drift import expected_drift, with_drift
from quickwood.selection.tasks import side_by_side
from quickwood.selection.trials import Search, Trial
from quickwood.selection.watching import boost_by_rounds, boost_by_steps

_SEARCH_SHARE = 0.45  # Of `max_time`, where a last model follows.


class BoosterFit(NamedTuple):
    ensemble: Ensemble
    choices: Choices
    train_scores: Floats
    validation_scores: Floats

    def params(self) -> dict[str, Any]:
        return self.choices.params(int(self.ensemble.trees.round[-1]) + 1)

    def with_last_round(self, ensemble: Ensemble) -> "BoosterFit":
        """For this model with one more round, if any. Validation never saw it, so scores repeat."""
        last = int(self.ensemble.trees.round[-1]) + 1
        n_added = int(ensemble.trees.round[-1]) + 1 - last
        history = (
            np.repeat(scores, 1 + n_added * (np.arange(len(scores)) == last))
            for scores in (self.train_scores, self.validation_scores)
        )
        return BoosterFit(ensemble, self.choices, *history)


def _in_step(parts: list[Trees]) -> Trees:
    """The parts' rounds take turns, so that every stage is an average of equally grown models."""
    if not parts[1:]:
        return parts[0]
    progress = np.concatenate([(part.round + 0.5) / (part.round[-1] + 1) for part in parts])
    trees = reorder_trees(join_trees(parts), np.argsort(progress, kind="stable"))
    return trees._replace(round=np.cumsum(trees.output == 0, dtype=np.int32) - 1)


def _on_all_rows(
    backend: Backend, request: Request, members: list[Config], seed: int, deadline: float,
    score: float | None,
) -> tuple[Ensemble, list[Config]]:  # fmt: skip
    """The average of a model for each of the `members`, and those with the rounds that they got.

    `score` is what validation found, for the progress bar.
    """
    rows, share = backend.all_rows(members, deadline), 1 / len(members)
    watcher, n_columns = request.watcher, request.n_columns
    # The most work first, so that the threads finish together.
    order = sorted(range(len(members)), key=lambda number: -members[number].work)
    stoppings = [Stopping(members[number].n_estimators, deadline=deadline) for number in order]

    def start(index: int, _: Stopping, n_threads: int) -> Learner:
        return rows.start(members[order[index]], seed + order[index], n_threads)

    def average(parts: list[Trees]) -> Ensemble:
        return rows.ensemble(_in_step([parts[index] for index in np.argsort(order)]), members)

    n_rounds = sum(config.n_estimators for config in members)
    with progress_bar("Boosting", n_rounds, request.verbose, score) as advance:

        def grow(index: int, stopping: Stopping, n_threads: int) -> Trees:
            learner = start(index, stopping, n_threads)
            return learner.trees(boost([learner.run], stopping, 1, advance), share)

        def so_far(*counts: int) -> Ensemble:
            return average([one.trees(n, share) for one, n in zip(learners, counts, strict=True)])

        if watcher:
            learners = side_by_side(start, stoppings, backend, n_columns, all_are_held=True)
            runs = [learner.run for learner in learners]
            if request.is_tuned:
                boost_by_steps(watcher, runs, stoppings, backend, n_columns, advance, so_far)
            else:
                boost_by_rounds(watcher, "boosting", runs, stoppings[0], 1, advance, so_far)
            parts = [learner.trees(learner.run.n_rounds, share) for learner in learners]
        else:
            parts = side_by_side(grow, stoppings, backend, n_columns)
    counts = [int(parts[index].round[-1]) + 1 for index in np.argsort(order)]
    grown = [one.replace(n_estimators=n) for one, n in zip(members, counts, strict=True)]
    return average(parts), grown


def _lined_up(scores: Floats, best_round: int, n_rounds: int) -> Floats:
    """A trial's scores, stretched over a model that goes as far as its best round in `n_rounds`."""
    n_scores = max((len(scores) - 1) * n_rounds // best_round, n_rounds) + 1
    return np.interp(np.arange(n_scores) * best_round / n_rounds, np.arange(len(scores)), scores)


def shifted(ensemble: Ensemble, shift: float) -> Ensemble:
    return dataclasses.replace(ensemble, base_score=ensemble.base_score + shift)


def _search(
    backend: Backend, request: Request, config: Config, seed: int, deadline: float
) -> tuple[Choices, Trial]:
    """What validation chooses, and its best trial."""
    search, objective = Search(backend, request, seed, deadline), backend.objective
    best, *_ = trials = search.run(config)
    members, shift, drift = [best.config.replace(n_estimators=best.n_rounds)], 0.0, 0.0
    if config.refit:
        seen = float(np.mean([fold.share_seen for fold in search.folds]))
        # Under a time limit, a last fit of more rounds could be cut off halfway.
        changes = {"slows_down": False} if request.max_time else {}
        trials = [best] if request.max_time and request.effort == "normal" else trials
        further = portfolio.further(config, backend.n_rows, len(trials)) / seen
        members = [
            one.config.replace(**changes).for_refit(
                one.n_rounds * further, len(trials), request.effort
            )
            for one in trials
        ]
    if best.held_out_raw is not None:
        raw = np.mean([one.raw() for one in trials], axis=0)
        shift = objective.correction(*search.held_out, raw) * backend.unit
        if backend.clock and objective.predicts_mean and config.refit:
            drift = expected_drift(search.biases(raw)) * backend.unit
    return Choices(members, shift, drift), best


def fit_booster(
    backend: Backend, request: Request, config: Config, seed: int, started: float
) -> BoosterFit:
    """Grow up to `config.n_estimators` rounds. `started` is when the fit began, for `max_time`."""
    seconds, objective = request.max_time or math.inf, backend.objective
    choices, ensemble = request.frozen or Choices([config]), None
    history: tuple[Floats, ...] = (np.zeros(0),) * 2
    best = None
    if config.early_stopping:
        deadline = started + seconds * (_SEARCH_SHARE if config.refit else 1)
        choices, best = _search(backend, request, config, seed, deadline)
        ensemble, history = best.ensemble, (best.train_scores, best.validation_scores)
    if ensemble is None:
        deadline, score = started + seconds, best.score if best else None
        ensemble, grown = _on_all_rows(backend, request, choices.members, seed, deadline, score)
        if best:
            n_rounds = int(ensemble.trees.round[-1]) + 1
            n_rounds += sum(one.n_estimators for one in choices.members)
            n_rounds -= sum(one.n_estimators for one in grown)  # A time limit may leave some out.
            history = tuple(_lined_up(one, best.n_rounds, n_rounds) for one in history)
        choices = choices._replace(members=grown)
    # Least squares on all rows keeps the total by itself. A log link or sampled rows lose some.
    if objective.predicts_mean and (request.is_tuned or objective.link != "identity"):
        shift = backend.shortfall(ensemble)
        if objective.link != "identity":  # So that the order of a back end's sums does not show.
            shift = round(shift * 2**20) / 2**20
        choices = choices._replace(shift=shift)
    fit = BoosterFit(shifted(ensemble, choices.shift), choices, *history)
    if choices.drift and backend.clock:
        horizon = config.held_out_share(backend.n_rows)
        return fit.with_last_round(with_drift(fit.ensemble, backend.clock, horizon, choices.drift))
    return fit
