"""Fits a mean when a few targets dwarf all the others.

Such rows would decide every validation loss, and so leave the rest at a mean that they have dragged
away. As insurers do with large claims, each is split into an ordinary part, which the booster
learns, and an excess, which one more tree places. So the total is kept.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol, Self, TypeVar

import numpy as np

from quickwood.backends.local import Part
from quickwood.data.copies import row_hashes
from quickwood.grow.boost.state import Rules
from quickwood.model.ensemble import Ensemble
from quickwood.model.trees import Trees, join_trees
from quickwood.objectives.averages import weighted_quantile
from quickwood.objectives.objective import Objective
from quickwood.objectives.summary import Summary, joined, summarise_targets
from quickwood.predict.scores import apply
from quickwood.runtime.arrays import Array, Floats, Ints
from quickwood.selection.backend import Backend
from quickwood.selection.config import Config
from quickwood.selection.defaults import Request
from quickwood.selection.procedure import BoosterFit, fit_booster

Result = TypeVar("Result")

_MOST_LARGE_ROWS = 10
_GAP = 100  # Large rows lie so many times as far from the median as all the others.
_LEAVES_A_ROW = 30
_STUDIED_ROWS = 100_000


class PartedBackend(Backend, Protocol):
    """A back end whose rows can be read and changed a `Part` at a time, wherever they are."""

    @property
    def seed(self) -> int: ...

    @property
    def n_levels(self) -> Ints: ...

    @property
    def given_rules(self) -> Rules: ...

    @property
    def clocks(self) -> list[int]:
        """The columns that rise or fall with time."""

    @property
    def offset(self) -> Floats | None:
        """Of its rows, or of a sample of them."""

    def gather(self, function: Callable[[Part], Result], validation: bool = False) -> list[Result]:
        """Its result for each part of the training rows, and if asked of the validation rows."""

    def with_parts(self, change: Callable[[Part], Part]) -> Self:
        """The same back end with other targets, weights or offsets."""

    def tree_on(self, change: Callable[[Part], Part], rules: Rules) -> Trees:
        """One least-squares tree on the changed training rows, from scores of 0."""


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


class _Ordinary(NamedTuple):
    """Tells a target's ordinary part from its excess."""

    usual_offset: float | None  # Under a log link.
    bounds: tuple[float, float] = (-np.inf, np.inf)

    def _scale_and_level(self, part: Part) -> tuple[Floats | float, Floats | float]:
        """How much of each target its offset explains: a large fleet may well have many claims."""
        if part.offset is None:
            return 1.0, 0.0
        if self.usual_offset is None:
            return 1.0, part.offset[:, 0]
        return np.exp(np.maximum(part.offset[:, 0] - self.usual_offset, 0)), 0.0

    def _values(self, part: Part) -> Floats:
        scale, level = self._scale_and_level(part)
        return (part.targets - level) / scale

    def telling_values(self, step: int, part: Part) -> Floats:
        """All that `ordinary_range` needs: the values at both ends, and some of the others."""
        values, n_ends = self._values(part), _MOST_LARGE_ROWS + 1
        if len(values) <= 2 * n_ends:
            return values
        ends = np.argpartition(values, [n_ends, -n_ends])
        rows = np.concatenate([ends[:n_ends], ends[-n_ends:], np.arange(0, len(values), step)])
        return values[np.unique(rows)]

    def is_large(self, part: Part) -> Array:
        values = self._values(part)
        return values != values.clip(*self.bounds)

    def count_large(self, part: Part) -> int:
        return int(self.is_large(part).sum())

    def without_excess(self, part: Part) -> Part:
        scale, level = self._scale_and_level(part)
        ordinary = self._values(part).clip(*self.bounds) * scale + level
        return part._replace(targets=np.where(self.is_large(part), ordinary, part.targets))

    def marked(self, part: Part) -> Part:
        """The large rows' marks differ, so that each gets its own leaf. The others' are 0."""
        marks, large = np.zeros(len(part.targets)), np.flatnonzero(self.is_large(part))
        if len(large):
            marks[large] = 1 + row_hashes(part.take(large).matrix) / 2.0**63
        return Part(part.matrix, marks, np.broadcast_to(1.0, len(marks)), None)


def _ordinary(backend: PartedBackend) -> _Ordinary | None:
    """None if no target is huge."""
    offset = backend.offset if backend.objective.link == "exp" else None
    ordinary = _Ordinary(None if offset is None else float(np.median(offset)))
    telling = partial(ordinary.telling_values, 1 + backend.n_rows // _STUDIED_ROWS)
    bounds = ordinary_range(np.concatenate(backend.gather(telling, validation=True)))
    return None if bounds is None else ordinary._replace(bounds=bounds)


def _without_columns(rules: Rules, barred: list[int], n_columns: int) -> Rules:
    if not barred:
        return rules
    groups = rules.groups() or [np.arange(n_columns)]
    return rules.with_groups([group[~np.isin(group, barred)] for group in groups])


def _leaves_of_large(ordinary: _Ordinary, tree: Ensemble, part: Part) -> Ints:
    large = np.flatnonzero(ordinary.is_large(part))
    return apply(tree, part.take(large).matrix, 1)[:, 0] if len(large) else large


def _leaves_in_future(ordinary: _Ordinary, tree: Ensemble, clocks: list[int], part: Part) -> Ints:
    """The leaves that the large rows would reach if they came again after the last row."""
    if not len(large := np.flatnonzero(ordinary.is_large(part))):
        return large
    matrix = part.take(large).matrix.astype(np.float64)
    matrix[:, clocks] = np.finfo(np.float64).max
    return apply(tree, matrix, 1)[:, 0]


def _left_over(
    objective: Objective, ensemble: Ensemble, tree: Ensemble, leaves: Ints, part: Part
) -> list[Summary]:
    """For each of these leaves of the `tree`, its rows, with their scores as offsets."""
    reached, summaries = apply(tree, part.matrix, 1)[:, 0], []
    for leaf in leaves:
        if len(rows := np.flatnonzero(reached == leaf)):
            own = part.take(rows)
            raw = own.raw_scores(ensemble, 1)
            summaries.append(summarise_targets(objective, own.targets, own.weights, raw))
        else:
            summaries.append(Summary(np.zeros(0), np.zeros(0)))
    return summaries


def _with_excess(
    backend: PartedBackend, request: Request, ensemble: Ensemble, ordinary: _Ordinary
) -> Ensemble:
    """Add a tree that sets the large rows apart, and makes up the totals of their leaves."""
    if not (n_large := sum(backend.gather(ordinary.count_large))):
        return ensemble
    n_columns, objective = len(backend.n_levels), backend.objective
    config = Config(
        max_leaf_nodes=request.given.get("max_leaf_nodes", _LEAVES_A_ROW * n_large),
        min_samples_leaf=request.given.get("min_samples_leaf", 1),
    )
    rules = config.rules(backend.given_rules, 0)._replace(l1=0.0, column_share_by_tree=1.0)

    def tree_without(barred: list[int]) -> tuple[Ensemble, Ints]:
        trees = backend.tree_on(ordinary.marked, _without_columns(rules, barred, n_columns))
        alone = Ensemble(trees, n_columns, np.zeros(1))
        leaves = backend.gather(partial(_leaves_of_large, ordinary, alone))
        return alone, np.unique(np.concatenate(leaves))

    # A tree that splits on no monotone column keeps every constraint, whatever its leaves hold.
    monotone = np.flatnonzero(rules.direction).tolist()
    alone, leaves = tree_without(monotone)
    if clocks := backend.clocks + ([backend.clock.column] if backend.clock else []):
        # A leaf that is narrow only in time, and has no end, would catch every future row.
        later = backend.gather(partial(_leaves_in_future, ordinary, alone, clocks))
        if np.isin(np.concatenate(later), leaves).any():
            alone, leaves = tree_without(monotone + clocks)
    tree, values = alone.trees, np.zeros_like(alone.trees.values)
    parts = backend.gather(partial(_left_over, objective, ensemble, alone, leaves))
    for leaf, *summaries in zip(leaves, *parts, strict=True):
        values[leaf] = joined(summaries).best_constant(objective, backend.unit) * backend.unit
    tree = tree._replace(values=values, gain=0 * tree.gain, round=ensemble.trees.round[-1:] + 1)
    return dataclasses.replace(ensemble, trees=join_trees([ensemble.trees, tree]))


def fit_with_large_targets(
    backend: PartedBackend, request: Request, config: Config, started: float
) -> BoosterFit:
    """`fit_booster`, with the excess of any huge targets set aside until the last tree."""
    repeats_search = request.frozen and request.given.get("early_stopping", True)
    is_exposed = request.is_tuned and bool(config.early_stopping or repeats_search)
    is_exposed &= backend.objective.predicts_mean
    if not is_exposed or (ordinary := _ordinary(backend)) is None:
        return fit_booster(backend, request, config, backend.seed, started)
    without_excess = backend.with_parts(ordinary.without_excess)
    fit = fit_booster(without_excess, request, config, backend.seed, started)
    return fit.with_last_round(_with_excess(backend, request, fit.ensemble, ordinary))
