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

from quickwood.backends.local import LocalBackend
from quickwood.backends.part import Part
from quickwood.backends.recency import find_clocks
from quickwood.data.copies import row_hashes
from quickwood.grow.boost.state import Rules
from quickwood.model.ensemble import Ensemble
from quickwood.model.trees import MISSING_LEFT, Trees, join_trees, make_trees
from quickwood.objectives.averages import weighted_quantile
from quickwood.objectives.objective import Objective
from quickwood.objectives.several import Several
from quickwood.objectives.summary import Summary, joined, summarise_targets
from quickwood.predict.scores import apply
from quickwood.runtime.arrays import Array, Floats, Ints
from quickwood.selection.backend import Backend
from quickwood.selection.config import Config
from quickwood.selection.defaults import Request
from quickwood.selection.procedure import BoosterFit, fit_booster

Result = TypeVar("Result")
Parted = TypeVar("Parted", bound="PartedBackend")

_MOST_LARGE_ROWS = 10
_GAP = 100  # Large rows lie so many times as far from the median as all the others.
_LEAVES_A_ROW = 30
_FEW_ROWS_SHARE = 0.01  # So many may share leaves with the large rows.
_STUDIED_ROWS, _DATED_ROWS = 100_000, 2_000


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

    def sample(self, n_rows: int) -> LocalBackend: ...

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
    """Tells one target's ordinary part from its excess."""

    output: int
    usual_offset: float | None  # Under a log link.
    bounds: tuple[float, float] = (-np.inf, np.inf)

    def own(self, part: Part) -> Part:
        """The rows with this target alone."""
        if part.targets.ndim == 1:
            return part
        offset = None if part.offset is None else part.offset[:, [self.output]]
        return part._replace(targets=part.targets[:, self.output], offset=offset)

    def _scale_and_level(self, part: Part) -> tuple[Floats | float, Floats | float]:
        """How much of each target its offset explains: a large fleet may well have many claims."""
        if part.offset is None:
            return 1.0, 0.0
        if self.usual_offset is None:
            return 1.0, part.offset[:, self.output]
        return np.exp(np.maximum(part.offset[:, self.output] - self.usual_offset, 0)), 0.0

    def _values(self, part: Part) -> Floats:
        scale, level = self._scale_and_level(part)
        return (self.own(part).targets - level) / scale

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

    def targets(self, part: Part) -> Floats:
        """Without their excess."""
        scale, level = self._scale_and_level(part)
        ordinary = self._values(part).clip(*self.bounds) * scale + level
        return np.where(self.is_large(part), ordinary, self.own(part).targets)


def _large_rows(ordinaries: list[_Ordinary], part: Part) -> Ints:
    return np.flatnonzero(np.any([one.is_large(part) for one in ordinaries], axis=0))


def _ordinary_part(ordinaries: list[_Ordinary], part: Part) -> Part:
    targets = part.targets.reshape(len(part.targets), -1).copy()
    for one in ordinaries:
        targets[:, one.output] = one.targets(part)
    return part._replace(targets=targets.reshape(part.targets.shape))


def _marked(ordinaries: list[_Ordinary], part: Part) -> Part:
    """The large rows' marks differ, so that each gets its own leaf. The others' are 0."""
    marks, large = np.zeros(len(part.targets)), _large_rows(ordinaries, part)
    if len(large):
        marks[large] = 1 + row_hashes(part.take(large).matrix) / 2.0**63
    return Part(part.matrix, marks, np.broadcast_to(1.0, len(marks)), None)


def _losses(objective: Objective) -> tuple[Objective, ...]:
    return objective.losses if isinstance(objective, Several) else (objective,)


def _ordinaries(backend: PartedBackend, request: Request, config: Config) -> list[_Ordinary]:
    """One for each target with huge values, if the fit has a validation that they would spoil."""
    repeats_search = request.frozen and request.given.get("early_stopping", True)
    if not (request.is_tuned and (config.early_stopping or repeats_search)):
        return []
    found = []
    for output, loss in enumerate(_losses(backend.objective)):
        if loss.predicts_mean:
            offset = backend.offset if loss.link == "exp" else None
            one = _Ordinary(output, None if offset is None else float(np.median(offset[:, output])))
            telling = partial(one.telling_values, 1 + backend.n_rows // _STUDIED_ROWS)
            if bounds := ordinary_range(np.concatenate(backend.gather(telling, validation=True))):
                found.append(one._replace(bounds=bounds))
    return found


def without_excess(backend: Parted, request: Request, config: Config) -> Parted:
    """The back end that `fit_with_large_targets` boosts on: the same one if no target is huge."""
    ordinaries = _ordinaries(backend, request, config)
    return backend.with_parts(partial(_ordinary_part, ordinaries)) if ordinaries else backend


def _without_columns(rules: Rules, barred: list[int], n_columns: int) -> Rules:
    if not barred:
        return rules
    groups = rules.groups() or [np.arange(n_columns)]
    return rules.with_groups([group[~np.isin(group, barred)] for group in groups])


def _reached(ordinaries: list[_Ordinary], tree: Ensemble, clocks: list[int], part: Part) -> Ints:
    if not len(large := _large_rows(ordinaries, part)):
        return large
    matrix = part.take(large).matrix
    if clocks:
        matrix = matrix.astype(np.float64)
        matrix[:, clocks] = np.finfo(np.float64).max
    return apply(tree, matrix, 1)[:, 0]


def _large_leaves(
    backend: PartedBackend, ordinaries: list[_Ordinary], tree: Ensemble, clocks: list[int]
) -> Ints:
    """The leaves that the large rows reach, if any `clocks` are put past the last row."""
    return np.unique(np.concatenate(backend.gather(partial(_reached, ordinaries, tree, clocks))))


def _time_columns(backend: PartedBackend) -> list[int]:
    """Those that rise or fall with time, even if the rows are held out at random."""
    if backend.is_ordered:
        return backend.clocks + ([backend.clock.column] if backend.clock else [])
    sample = backend.sample(_DATED_ROWS)
    matrix, dates = sample.parts[0].matrix, sample.splitter.date_column
    has_dates = dates is not None and isinstance(matrix, np.ndarray)
    times = matrix[:, dates] if has_dates else np.arange(float(sample.n_rows))
    return find_clocks(matrix, backend.n_levels, times)


def _last_time(column: int, part: Part) -> float:
    return float(np.fmax.reduce(part.matrix[:, column].astype(np.float64), initial=-np.inf))


def _ended(tree: Trees, column: int, last: float) -> Trees:
    """The tree under a new root, which sends rows after the `last` time to a leaf of their own."""
    n_leaves, below = len(tree.leaf_value), tree.children + (tree.children >= 0)
    changed = tree._replace(
        split_start=tree.split_start + np.arange(2),
        column=np.append(column, tree.column),
        threshold=np.append(last, tree.threshold),
        children=np.vstack([[1, ~n_leaves], below]),
        flags=np.append(MISSING_LEFT, tree.flags),
        gain=np.append(0, tree.gain),
        leaf_value=np.arange(n_leaves + 1),
        leaf_weight=np.append(tree.leaf_weight, 0),
        leaf_rows=np.append(tree.leaf_rows, 0),
        values=np.zeros((n_leaves + 1, 1)),
    )
    return make_trees(**changed._asdict())


def _isolating_tree(
    backend: PartedBackend, request: Request, ordinaries: list[_Ordinary], n_large: int
) -> Ensemble:
    """A tree that gives the large rows leaves of their own, as far as the columns allow."""
    n_columns, clocks = len(backend.n_levels), _time_columns(backend)
    config = Config(
        max_leaf_nodes=request.given.get("max_leaf_nodes", _LEAVES_A_ROW * n_large),
        min_samples_leaf=request.given.get("min_samples_leaf", 1),
    )
    rules = config.rules(backend.given_rules, 0)._replace(l1=0.0, column_share_by_tree=1.0)
    # A tree that splits on no monotone column keeps every constraint, whatever its leaves hold.
    monotone = np.flatnonzero(rules.direction).tolist()

    def tree_without(barred: list[int]) -> tuple[Ensemble, Ints]:
        allowed = _without_columns(rules, monotone + barred, n_columns)
        trees = backend.tree_on(partial(_marked, ordinaries), allowed)
        tree = Ensemble(trees, n_columns, np.zeros(1))
        return tree, _large_leaves(backend, ordinaries, tree, [])

    tree, leaves = tree_without([])
    # A leaf that is narrow only in time, and has no end, would catch every future row.
    if not (clocks and np.isin(_large_leaves(backend, ordinaries, tree, clocks), leaves).any()):
        return tree
    timeless, wider = tree_without(clocks)
    few_rows = max(tree.trees.leaf_rows[leaves].sum(), _FEW_ROWS_SHARE * backend.n_rows)
    limits_interactions = bool(rules.groups() or rules.max_path_columns)
    if timeless.trees.leaf_rows[wider].sum() <= few_rows or limits_interactions:
        return timeless
    trees = tree.trees
    for column in sorted(set(clocks) - set(monotone)):
        trees = _ended(trees, column, max(backend.gather(partial(_last_time, column))))
    return dataclasses.replace(tree, trees=trees)


def _left_over(
    ordinary: _Ordinary, loss: Objective, ensemble: Ensemble, tree: Ensemble, leaves: Ints,
    part: Part,
) -> list[Summary]:  # fmt: skip
    """For each of these leaves of the `tree`, its rows, with their scores as offsets."""
    reached, summaries = apply(tree, part.matrix, 1)[:, 0], []
    for leaf in leaves:
        if len(rows := np.flatnonzero(reached == leaf)):
            some = part.take(rows)
            raw = some.raw_scores(ensemble, 1)[:, [ordinary.output]]
            summaries.append(summarise_targets(loss, ordinary.own(some).targets, some.weights, raw))
        else:
            summaries.append(Summary(np.zeros(0), np.zeros(0)))
    return summaries


def _with_excess(
    backend: PartedBackend, request: Request, ensemble: Ensemble, ordinaries: list[_Ordinary]
) -> Ensemble:
    """Add a round that sets the large rows apart, and makes up the totals of their leaves."""
    if not (n_large := sum(map(len, backend.gather(partial(_large_rows, ordinaries))))):
        return ensemble
    alone, unit = _isolating_tree(backend, request, ordinaries, n_large), backend.unit
    values = np.zeros((len(alone.trees.values), ensemble.n_outputs))
    for one in ordinaries:
        loss, leaves = (
            _losses(backend.objective)[one.output],
            _large_leaves(backend, [one], alone, []),
        )
        parts = backend.gather(partial(_left_over, one, loss, ensemble, alone, leaves))
        for leaf, *summaries in zip(leaves, *parts, strict=True):
            values[leaf, one.output] = joined(summaries).best_constant(loss, unit)[0] * unit
    tree = alone.trees._replace(gain=0 * alone.trees.gain, round=ensemble.trees.round[-1:] + 1)
    width = ensemble.trees.values.shape[1]  # Targets share one tree, or have one each.
    added = [
        tree._replace(output=tree.output + first, values=values[:, first : first + width])
        for first in range(0, ensemble.n_outputs, width)
    ]
    return dataclasses.replace(ensemble, trees=join_trees([ensemble.trees, *added]))


def fit_with_large_targets(
    backend: PartedBackend, request: Request, config: Config, started: float
) -> BoosterFit:
    """`fit_booster`, with the excess of any huge targets set aside until the last round."""
    if not (ordinaries := _ordinaries(backend, request, config)):
        return fit_booster(backend, request, config, backend.seed, started)
    ordinary = backend.with_parts(partial(_ordinary_part, ordinaries))
    fit = fit_booster(ordinary, request, config, backend.seed, started)
    return fit.with_last_round(_with_excess(backend, request, fit.ensemble, ordinaries))
