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
from quickwood.selection.backend import Backend
from quickwood.selection.config import Config, Request
from quickwood.selection.drift import expected_drift, with_drift
from quickwood.selection.trials import Search

_SEARCH_SHARE = 0.45  # Of `max_time`, where a last model follows.


class BoosterFit(NamedTuple):
    ensemble: Ensemble
    shift: float  # Added to the first score at the end, to keep a total or to cover a quantile.
    members: list[Config]  # Of the models that are averaged, the best first.
    train_scores: Floats
    validation_scores: Floats

    def params(self) -> dict[str, Any]:
        """The best member's settings, the rounds of the whole, and how the other members differ."""
        best, *others = map(dataclasses.asdict, self.members)
        best["n_estimators"] = int(self.ensemble.trees.round[-1]) + 1
        differences = [{k: v for k, v in one.items() if v != best[k]} for one in others]
        return best | {"averaged_with": differences, "score_shift": self.shift}


def _in_step(parts: list[Trees]) -> Trees:
    """The parts' rounds take turns, so that every stage is an average of equally grown models."""
    if not parts[1:]:
        return parts[0]
    progress = np.concatenate([(part.round + 0.5) / (part.round[-1] + 1) for part in parts])
    trees = reorder_trees(join_trees(parts), np.argsort(progress, kind="stable"))
    return trees._replace(round=np.cumsum(trees.output == 0, dtype=np.int32) - 1)


def _on_all_rows(
    backend: Backend,
    members: list[Config],
    shares: list[float],
    seed: int,
    deadline: float,
    verbose: int,
) -> Ensemble:
    rows, parts = backend.all_rows(members, deadline), []
    for number, config in enumerate(members):
        learner = rows.start(config, seed + number, backend.n_threads)
        with progress_bar("Boosting", config.n_estimators, verbose) as advance:
            n_rounds = boost(
                [learner.run], Stopping(config.n_estimators, deadline=deadline), 1, advance
            )
        parts.append(learner.trees(n_rounds, shares[number]))
        del learner  # Before the next one takes its memory.
    return rows.ensemble(_in_step(parts))


def shifted(ensemble: Ensemble, shift: float) -> Ensemble:
    return dataclasses.replace(ensemble, base_score=ensemble.base_score + shift)


def fit_booster(
    backend: Backend, request: Request, config: Config, seed: int, started: float
) -> BoosterFit:
    """Grow up to `config.n_estimators` rounds. `started` is when the fit began, for `max_time`."""
    seconds, objective = request.max_time or math.inf, backend.objective
    members, history, ensemble, shift = [config], (np.zeros(0), np.zeros(0)), None, 0.0
    shares, drift = [1.0], 0.0
    if config.early_stopping:
        deadline = started + seconds * (_SEARCH_SHARE if config.refit else 1)
        stopping = Stopping(
            config.n_estimators, config.n_iter_no_change, request.tolerance, deadline
        )
        search = Search(backend, request, stopping, seed)
        best, *_ = trials = search.run(config)
        members, ensemble = [best.config], best.ensemble
        history = best.train_scores, best.validation_scores
        if ensemble is not None:
            trials = [best._replace(share=1.0)]
        else:
            if request.max_time:  # A longer last fit could be cut off halfway.
                trials = [best._replace(config=best.config.replace(slows_down=False), share=1.0)]
            seen = float(np.mean([fold.share_seen for fold in search.folds]))
            members = [one.config.for_refit(one.n_rounds, seen, len(trials)) for one in trials]
        shares = [one.share for one in trials]
        if best.held_out_raw is not None:
            raw = np.average([one.raw() for one in trials], axis=0, weights=shares)
            shift = objective.correction(*search.held_out, raw) * backend.unit
            if backend.clock and objective.predicts_mean and config.refit:
                drift = expected_drift(search.biases(raw)) * backend.unit
        del search  # Its folds hold binned copies of the table.
    ensemble = ensemble or _on_all_rows(
        backend, members, shares, seed, started + seconds, request.verbose
    )
    # Least squares on all rows keeps the total by itself. A log link or sampled rows lose some.
    if objective.predicts_mean and (request.is_tuned or objective.link != "identity"):
        shift = backend.shortfall(ensemble)
        if objective.link != "identity":  # So that the order of a back end's sums does not show.
            shift = round(shift * 2**20) / 2**20
    if drift and backend.clock:
        horizon = config.held_out_share(backend.n_rows)
        ensemble = with_drift(ensemble, backend.clock, horizon, drift)
    return BoosterFit(shifted(ensemble, shift), shift, members, *history)
