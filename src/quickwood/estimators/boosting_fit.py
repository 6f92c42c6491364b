"""One fit of a booster: validation, the last models on all rows, and their average."""

import math
from typing import Any

import numpy as np

from quickwood.estimators.boosting_defaults import Settings, refit_settings
from quickwood.estimators.boosting_setup import BoostingSetup, Fold
from quickwood.estimators.boosting_trials import run_trials
from quickwood.grow.boost.rounds import Stopping
from quickwood.model.ensemble import Ensemble
from quickwood.model.trees import Trees, join_trees

SEARCH_SHARE = 0.45  # Of `max_time`, where a last model follows.


def _ensemble(setup: BoostingSetup, fold: Fold, parts: list[Trees]) -> Ensemble:
    """The parts' rounds one after another, with the derived columns that some split uses."""
    parts = parts if setup.earlier is None else [setup.earlier.trees, *parts]
    firsts = np.cumsum([0, *(part.round[-1] + 1 for part in parts)]).tolist()
    parts = [
        part._replace(round=part.round + first) for part, first in zip(parts, firsts, strict=False)
    ]
    trees, n_columns = join_trees(parts) if parts[1:] else parts[0], len(setup.problem.n_levels)
    is_used = np.bincount(trees.column, minlength=n_columns + len(fold.extension.columns)) > 0
    is_used[:n_columns] = True
    trees = trees._replace(column=(np.cumsum(is_used) - 1).astype(np.int32)[trees.column])
    derived = tuple(fold.extension.columns[i] for i in np.flatnonzero(is_used[n_columns:]))
    return Ensemble(
        trees, n_columns, fold.base_score * setup.unit, link=setup.loss.link, derived=derived
    )


def _on_all_rows(setup: BoostingSetup, members: list[Settings], deadline: float) -> Ensemble:
    fold, parts = setup.fold(None, members), []
    for number, chosen in enumerate(members):
        model = setup.start(chosen, fold, setup.seed + number, setup.problem.n_threads)
        n_rounds = setup.boost(
            "Boosting", [model], Stopping(chosen["n_estimators"], deadline=deadline)
        )
        parts.append(model.trees(n_rounds, 1 / len(members)))
        del model
    return _ensemble(setup, fold, parts)


def fit_booster(setup: BoostingSetup, max_rounds: int, started: float) -> dict[str, Any]:
    """The model's fitted attributes."""
    chosen, seconds, ensemble = setup.chosen, setup.model.max_time or math.inf, None
    state: dict[str, Any] = {"train_score_": np.zeros(0), "validation_score_": np.zeros(0)}
    members = [chosen | {"n_estimators": max_rounds}]
    if chosen["early_stopping"]:
        sets, deadline = (
            setup.held_out_sets(),
            started + seconds * (SEARCH_SHARE if chosen["refit"] else 1),
        )
        stopping = Stopping(max_rounds, chosen["n_iter_no_change"], setup.model.tol, deadline)
        best, *_ = trials = run_trials(setup, sets, stopping)
        state = {"train_score_": best.train_scores, "validation_score_": best.validation_scores}
        members = [best.chosen]
        if best.model is not None:
            ensemble = _ensemble(setup, best.model[0], [best.model[1].trees(best.n_rounds, 1.0)])
        else:
            if setup.model.max_time:  # A longer last fit could be cut off halfway.
                trials = [best._replace(chosen=best.chosen | {"slows_down": False})]
            share_seen = 1 - sets[0].mean()
            members = [
                refit_settings(t.chosen, t.n_rounds, share_seen, len(trials)) for t in trials
            ]
    ensemble = ensemble or _on_all_rows(setup, members, started + seconds)
    first = members[0]
    averaged = [
        {name: value for name, value in one.items() if value != first[name]} for one in members[1:]
    ]
    params = first | {"n_estimators": int(ensemble.trees.round[-1]) + 1, "averaged_with": averaged}
    return {"ensemble_": ensemble, "params_": params, **state}
