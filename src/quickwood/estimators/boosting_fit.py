"""One fit of a booster: validation, the last models on all rows, and their average."""

import math
from typing import Any

import numpy as np

from quickwood.estimators.boosting_defaults import Settings, refit_settings
from quickwood.estimators.boosting_setup import BoostingSetup, Fold
from quickwood.estimators.boosting_trials import run_trials
from quickwood.grow.boost.rounds import Stopping
from quickwood.model.ensemble import Ensemble
from quickwood.model.trees import Trees, join_trees, reorder_trees

SEARCH_SHARE = 0.45  # Of `max_time`, where a last model follows.


def _in_step(parts: list[Trees]) -> Trees:
    """The parts' rounds take turns, so that every stage is an average of equally grown models."""
    if not parts[1:]:
        return parts[0]
    progress = np.concatenate([(part.round + 0.5) / (part.round[-1] + 1) for part in parts])
    trees = reorder_trees(join_trees(parts), np.argsort(progress, kind="stable"))
    return trees._replace(round=np.cumsum(trees.output == 0, dtype=np.int32) - 1)


def _ensemble(setup: BoostingSetup, fold: Fold, trees: Trees) -> Ensemble:
    """After any earlier trees, and with the derived columns that some split uses."""
    if setup.earlier is not None:
        trees = join_trees([setup.earlier.trees, trees._replace(round=trees.round + setup.n_done)])
    n_columns = len(setup.problem.n_levels)
    is_used = np.bincount(trees.column, minlength=n_columns + len(fold.extension.columns)) > 0
    is_used[:n_columns] = True
    trees = trees._replace(column=(np.cumsum(is_used) - 1).astype(np.int32)[trees.column])
    derived = tuple(fold.extension.columns[i] for i in np.flatnonzero(is_used[n_columns:]))
    return Ensemble(
        trees, n_columns, fold.base_score * setup.unit, link=setup.loss.link, derived=derived
    )


def _on_all_rows(setup: BoostingSetup, members: list[Settings], deadline: float) -> Ensemble:
    fold, parts = setup.fold(None, members, deadline), []
    for number, chosen in enumerate(members):
        model = setup.start(chosen, fold, setup.seed + number, setup.problem.n_threads)
        n_rounds = setup.boost(
            "Boosting", [model], Stopping(chosen["n_estimators"], deadline=deadline)
        )
        parts.append(model.trees(n_rounds, 1 / len(members)))
        del model
    return _ensemble(setup, fold, _in_step(parts))


def fit_booster(setup: BoostingSetup, max_rounds: int, started: float) -> dict[str, Any]:
    """The model's fitted attributes."""
    chosen, seconds, ensemble = setup.chosen, setup.model.max_time or math.inf, None
    state: dict[str, Any] = {"train_score_": np.zeros(0), "validation_score_": np.zeros(0)}
    members = [chosen | {"n_estimators": max_rounds}]
    if chosen["early_stopping"]:
        sets = setup.held_out_sets()
        deadline = started + seconds * (SEARCH_SHARE if chosen["refit"] else 1)
        stopping = Stopping(max_rounds, chosen["n_iter_no_change"], setup.model.tol, deadline)
        best, *_ = trials = run_trials(setup, sets, stopping)
        state = {"train_score_": best.train_scores, "validation_score_": best.validation_scores}
        members = [best.chosen]
        if best.model is not None:
            ensemble = _ensemble(setup, best.model[0], best.model[1].trees(best.n_rounds, 1.0))
        else:
            if setup.model.max_time:  # A longer last fit could be cut off halfway.
                trials = [best._replace(chosen=best.chosen | {"slows_down": False})]
            share_seen = 1 - sets[0].mean()
            members = [
                refit_settings(t.chosen, t.n_rounds, share_seen, len(trials)) for t in trials
            ]
    ensemble = ensemble or _on_all_rows(setup, members, started + seconds)
    params = members[0] | {"n_estimators": int(ensemble.trees.round[-1]) + 1}
    params["averaged_with"] = [
        {name: value for name, value in one.items() if value != params[name]} for one in members[1:]
    ]
    return {"ensemble_": ensemble, "params_": params, **state}
