"""Takes a booster's parameters and encoded tables to a fitted ensemble, on this machine."""

import dataclasses
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from quickwood.backends.intervals import fit_quantiles
from quickwood.backends.large_targets import without_excess
from quickwood.backends.local import LocalBackend
from quickwood.backends.part import Part
from quickwood.backends.sparse_columns import fit_on_splittable_columns
from quickwood.data.copies import are_worth_merging
from quickwood.data.training import TrainingTable
from quickwood.estimators.base import draw_seeds
from quickwood.estimators.boosting_scorer import scoring_of
from quickwood.estimators.boosting_targets import evenly_weighted, read_levels
from quickwood.estimators.gpu import gpu_booster
from quickwood.grow.boost.derivation import may_pair
from quickwood.grow.boost.state import Rules
from quickwood.model.ensemble import Ensemble
from quickwood.objectives.several import Several
from quickwood.runtime.arrays import Array
from quickwood.runtime.threads import thread_count
from quickwood.selection.config import Config
from quickwood.selection.defaults import TRIAL_ROWS, Request
from quickwood.selection.procedure import BoosterFit
from quickwood.selection.sharing import sharing_pays
from quickwood.selection.splits import NoFoldsError, Splitter, plan_task_splits

if TYPE_CHECKING:
    from quickwood.estimators.boosting_parameters import BoostingParameters

_SHARING_SHARE = 0.1  # Of `max_time`, for deciding whether targets share trees.


def fitted_state(
    fit: BoosterFit, request: Request, config: Config, splits: tuple[str | None, str | None]
) -> dict[str, Any]:
    """The estimator's fitted attributes. `splits` are a `Splitter`'s kind and description."""
    if request.has_validation_rows or not config.early_stopping:
        splits = ("given", "X_val") if request.has_validation_rows else (None, None)
    validation, reason = splits
    return {
        "ensemble_": fit.ensemble,
        "params_": fit.params() | {"validation": validation, "validated_on": reason},
        "train_score_": fit.train_scores,
        "validation_score_": fit.validation_scores,
    }


def needs_splits(
    model: "BoostingParameters", request: Request, n_rows: int, has_groups: bool
) -> bool:
    """Whether the fit splits its rows, and so must study them. It refuses groups of no use."""
    config = request.config(n_rows)
    holds_out = config.early_stopping and not request.has_validation_rows
    holds_out = holds_out or model._wants_quantiles
    # One that is told not to stop early, as `frozen` copies are, takes its original's arguments.
    is_settled = request.frozen is not None or not request.given.get("early_stopping", True)
    if has_groups and not holds_out and not is_settled:
        is_too_small = model.early_stopping == "auto" and model.n_estimators == "auto"
        if request.has_validation_rows or not is_too_small:
            raise ValueError("groups only guide the internal split for early stopping")
    return holds_out or config.derived_columns or request.is_tuned


def _splitter(
    model: "BoostingParameters",
    request: Request,
    table: TrainingTable,
    part: Part,
    groups: Array | None,
) -> Splitter:
    if not needs_splits(model, request, len(part.targets), groups is not None):
        return Splitter(part.targets)
    if part.offset is not None:  # Rows that differ only in their exposure are no copies.
        table = table._replace(targets=np.hstack([table.targets, part.offset]))
    splitter = plan_task_splits(model._task.name, table, model.validation, groups)
    return dataclasses.replace(splitter, essential=request.objective.essential_kinds(part.targets))


def _merged_copies(part: Part, splitter: Splitter) -> tuple[Part, Splitter]:
    """Each row once, with the weight of all its copies, as a copy is no further evidence."""
    if splitter.copies is None or not are_worth_merging(splitter.copies):
        return part, splitter
    rows = np.flatnonzero(splitter.copies == np.arange(len(part.targets)))
    weights = np.bincount(splitter.copies, part.weights)[rows] * len(rows) / len(part.targets)
    merged = dataclasses.replace(splitter.take(rows), copies=None)
    return part.take(rows)._replace(weights=weights), merged


def _continuing(config: Config, earlier: Ensemble, rules: Rules) -> Config:
    """The settings of the rounds that a warm start adds to the `earlier` model."""
    if any(column.learns_target for column in earlier.derived):
        # A lookup would leak the targets of the rows that it was made from.
        raise ValueError("warm_start cannot continue a model with derived category columns")
    are_allowed = all(may_pair(rules, *column.sources) for column in earlier.derived)
    return config.replace(
        n_estimators=config.n_estimators - int(earlier.trees.round[-1]) - 1,
        shared_trees=earlier.trees.values.shape[1] > 1,
        number_pairs=bool(earlier.derived) and are_allowed,
    )


def _settled_for_several(
    objective: Several, backend: LocalBackend, request: Request, config: Config, started: float
) -> tuple[LocalBackend, Request]:
    """With the targets' weights and the sharing of trees chosen by what the booster will see."""
    seen = without_excess(backend, request, config)
    if seen is not backend:
        objective = evenly_weighted(objective.losses, seen.parts[0].targets, seen.parts[0].weights)
        request = dataclasses.replace(request, objective=objective)
        backend, seen = (dataclasses.replace(b, given_objective=objective) for b in (backend, seen))
    if request.is_tuned and config.early_stopping and "shared_trees" not in request.given:
        deadline = started + (request.max_time or math.inf) * _SHARING_SHARE
        choice = {"shared_trees": sharing_pays(seen, request, backend.seed, deadline)}
        request = dataclasses.replace(request, given={**request.given, **choice})
    return backend, request


def fit_locally(
    model: "BoostingParameters", request: Request, table: TrainingTable, parts: list[Part],
    groups: Array | None, earlier: Ensemble | None, started: float,
) -> dict[str, Any]:  # fmt: skip
    """The fitted attributes. `parts` are the rows of `table`, and any validation rows."""
    objective = request.objective
    objective.require_device(model.device)
    splitter = _splitter(model, request, table, parts[0], groups)
    splits = splitter.kind, splitter.describe()
    # A function as loss may know the rows by their positions.
    if request.is_tuned and objective.formula is not None:
        first, splitter = _merged_copies(parts[0], splitter)
        parts = [first, *parts[1:]]
    config = request.config(len(parts[0].targets), splitter.kind == "latest")
    rules, (seed,) = model._fixed_rules(table, objective), draw_seeds(model.random_state, 1)
    if earlier is not None:
        config = _continuing(config, earlier, rules)
    on_gpu = gpu_booster() if model.device == "cuda" else None
    if config.has_trials and len(parts[0].targets) <= TRIAL_ROWS:
        on_gpu = None  # The CPU grows the same trees, and many small models sooner.
    backend = LocalBackend(
        parts,
        table.schema.n_levels,
        objective,
        rules,
        splitter,
        config.max_bins,
        seed,
        thread_count(model.n_jobs),
        scoring_of(model, objective.link, table.classes),
        earlier,
        on_gpu,
    )
    if isinstance(objective, Several):
        backend, request = _settled_for_several(objective, backend, request, config, started)
        config = request.config(backend.n_rows, backend.is_ordered)
    try:
        fit = fit_on_splittable_columns(backend, request, config, started)
    except NoFoldsError:
        # Each class has one row, or one span of time. Only a split that was asked for must exist.
        asks = request.given.keys() & {"early_stopping", "validation_fraction"}
        if asks or groups is not None or model.validation != "auto":
            raise
        request = dataclasses.replace(request, given={**request.given, "early_stopping": False})
        config = request.config(backend.n_rows, backend.is_ordered)
        fit = fit_on_splittable_columns(backend, request, config, started)
    if isinstance(objective, Several) and request.is_tuned and objective.losses[0].predicts_mean:
        base_score = fit.ensemble.base_score + backend.shortfalls(fit.ensemble)
        fit = fit._replace(ensemble=dataclasses.replace(fit.ensemble, base_score=base_score))
    state = fitted_state(fit, request, config, splits)
    if model._wants_quantiles:
        levels = read_levels(model._parameter("quantiles"))
        state |= fit_quantiles(backend, request, fit.choices, levels)
    return state
