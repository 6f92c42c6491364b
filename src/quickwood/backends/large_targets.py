"""Fits a mean when a few targets dwarf all the others.

Such rows would decide every validation loss, and so leave the rest at a mean that they have dragged
away. As insurers do with large claims, each is split into an ordinary part, which the booster
learns, and an excess, which one more tree places. So the total is kept.
"""

import dataclasses

import numpy as np

from quickwood.backends.local import LocalBackend, Part
from quickwood.grow.boost.booster import ThreadBooster
from quickwood.grow.boost.extension import Extension
from quickwood.grow.boost.record import model_trees
from quickwood.grow.boost.state import Rules
from quickwood.model.ensemble import Ensemble
from quickwood.model.trees import join_trees
from quickwood.objectives.averages import weighted_quantile
from quickwood.objectives.squared_error import SquaredError
from quickwood.predict.scores import apply
from quickwood.runtime.arrays import Floats, Ints
from quickwood.selection.config import Config, Request
from quickwood.selection.procedure import BoosterFit, fit_booster

_MOST_LARGE_ROWS = 10
_GAP = 100  # Large rows lie so many times as far from the median as all the others.
_LEAVES_A_ROW = 30


def ordinary_range(values: Floats) -> tuple[float, float] | None:
    """The range of all but a few huge values, if there are such."""
    most = min(_MOST_LARGE_ROWS, len(values) // 10)
    distance = np.abs(values / 2 - weighted_quantile(values, None, 0.5) / 2)
    furthest = np.sort(np.partition(distance, -1 - most)[-1 - most :])
    gaps = np.flatnonzero((furthest[:-1] > 0) & (furthest[:-1] < furthest[1:] / _GAP))
    if not len(gaps):
        return None
    ordinary = values[distance <= furthest[gaps[0]]]
    return float(ordinary.min()), float(ordinary.max())


def _scale_and_level(part: Part, is_log: bool) -> tuple[Floats | float, Floats | float]:
    """How much of each target its offset explains: a large fleet may well have many claims."""
    if part.offset is None:
        return 1.0, 0.0
    offset = part.offset[:, 0]
    return (np.exp(np.maximum(offset - np.median(offset), 0)), 0.0) if is_log else (1.0, offset)


def _ordinary_parts(backend: LocalBackend) -> list[Part] | None:
    explained = [_scale_and_level(part, backend.objective.link == "exp") for part in backend.parts]
    pairs = list(zip(backend.parts, explained, strict=True))
    values = [(part.targets - level) / scale for part, (scale, level) in pairs]
    if (bounds := ordinary_range(np.concatenate(values))) is None:
        return None
    return [
        part._replace(
            targets=np.where(
                own == own.clip(*bounds), part.targets, own.clip(*bounds) * scale + level
            )
        )
        for own, (part, (scale, level)) in zip(values, pairs, strict=True)
    ]


def _without_monotone_columns(rules: Rules, n_columns: int) -> Rules:
    """A tree that splits on none of them keeps every constraint, whatever its leaves hold."""
    if not len(rules.direction):
        return rules
    groups = rules.groups() or [np.arange(n_columns)]
    return rules.with_groups([group[rules.direction[group] == 0].tolist() for group in groups])


def _with_excess(
    backend: LocalBackend, request: Request, ensemble: Ensemble, large: Ints
) -> Ensemble:
    """Add a tree that sets the `large` rows apart, and makes up the totals of their leaves."""
    part, n_columns = backend.parts[0], len(backend.n_levels)
    marks = np.zeros(backend.n_rows)
    marks[large] = np.linspace(1, 2, len(large))  # They differ, so that each gets its own leaf.
    problem = dataclasses.replace(
        backend.problem, parts=[part.matrix], targets=marks, objective=SquaredError(),
        weights=np.broadcast_to(1.0, len(marks)),
    )  # fmt: skip
    config = Config(
        max_leaf_nodes=request.given.get("max_leaf_nodes", _LEAVES_A_ROW * len(large)),
        min_samples_leaf=request.given.get("min_samples_leaf", 1),
    )
    rules = config.rules(backend.given_rules, 0)._replace(l1=0.0, column_share_by_tree=1.0)
    features = problem.features(Extension())
    booster = problem.booster(
        ThreadBooster, features, _without_monotone_columns(rules, n_columns), 1.0, None,
        np.zeros((1, len(marks))), 1,
    )  # fmt: skip
    tree = model_trees(booster.add_round([backend.seed]), features.binning, 1, 0.0)
    leaves = apply(Ensemble(tree, n_columns, np.zeros(1)), part.matrix, backend.n_cores)[:, 0]
    raw, values = backend.raw_scores(ensemble) / backend.unit, np.zeros_like(tree.values)
    for leaf in np.unique(leaves[large]):
        rows = np.flatnonzero(leaves == leaf)
        targets, weights = backend.problem.targets[rows], backend.problem.weights[rows]
        values[leaf] = backend.objective.best_constant(targets, weights, raw[rows]) * backend.unit
    tree = tree._replace(values=values, gain=0 * tree.gain, round=ensemble.trees.round[-1:] + 1)
    return dataclasses.replace(ensemble, trees=join_trees([ensemble.trees, tree]))


def fit_with_large_targets(
    backend: LocalBackend, request: Request, config: Config, started: float
) -> BoosterFit:
    """`fit_booster`, with the excess of any huge targets set aside until the last tree."""
    is_exposed = request.is_tuned and config.early_stopping and backend.objective.predicts_mean
    if not is_exposed or (parts := _ordinary_parts(backend)) is None:
        return fit_booster(backend, request, config, backend.seed, started)
    ordinary = dataclasses.replace(backend, parts=parts)
    fit = fit_booster(ordinary, request, config, backend.seed, started)
    large = np.flatnonzero(parts[0].targets != backend.parts[0].targets)
    return (
        fit._replace(ensemble=_with_excess(backend, request, fit.ensemble, large))
        if len(large)
        else fit
    )
