"""Boosts on a table in this process's memory, with threads or on a GPU."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Self, TypeVar

import numpy as np

from quickwood.backends.part import Part, Scoring
from quickwood.backends.recency import find_clocks, recent_weights, span_edges
from quickwood.data.binning import Binning
from quickwood.features.lookup_choice import FOLDS
from quickwood.grow.additive import Curves, CurveTable, curved_columns
from quickwood.grow.boost.booster import Booster, MakeBooster, Score, score_by_loss, tree_keys
from quickwood.grow.boost.derivation import derive
from quickwood.grow.boost.extension import KINDS, Extension
from quickwood.grow.boost.kinds import booster_kind
from quickwood.grow.boost.problem import Problem
from quickwood.grow.boost.record import model_trees
from quickwood.grow.boost.rounds import Run
from quickwood.grow.boost.state import Rules
from quickwood.grow.boost.threaded import ThreadBooster
from quickwood.model.ensemble import Ensemble
from quickwood.model.trees import Trees, join_trees
from quickwood.objectives.averages import weight_unit
from quickwood.objectives.joint import JointObjective, RowSet
from quickwood.objectives.objective import Objective
from quickwood.objectives.registry import row_losses
from quickwood.objectives.squared_error import SquaredError
from quickwood.predict.scores import predict_raw
from quickwood.runtime.arrays import Array, Floats, Ints
from quickwood.runtime.cached import cached_property
from quickwood.selection.backend import HeldOut, Learner, TrainingSet
from quickwood.selection.config import Config
from quickwood.selection.drift import Clock
from quickwood.selection.splits import Splitter

Result = TypeVar("Result")


def _joined(arrays: list[Floats]) -> Floats:
    return np.concatenate(arrays) if arrays[1:] else arrays[0]


@dataclasses.dataclass(frozen=True, eq=False)
class LocalBackend:
    """A `Backend`. `parts` are the training rows and, if the user gave them, validation rows."""

    parts: list[Part]
    n_levels: Ints
    given_objective: Objective
    given_rules: Rules  # Those that no trial changes.
    splitter: Splitter  # Of the training rows.
    max_bins: int
    seed: int
    n_cores: int
    scoring: Scoring | None = None  # None for the loss.
    earlier: Ensemble | None = None  # The model that a warm start goes on from.
    on_gpu: Callable[[bool], MakeBooster] | None = None  # Given `shared_trees`.

    @property
    def n_rows(self) -> int:
        return len(self.parts[0].targets)

    @property
    def is_ordered(self) -> bool:
        return self.splitter.kind == "latest"

    @property
    def n_threads(self) -> int:
        # Folds take turns on a GPU, as the choice of one belongs to the calling thread.
        return 1 if self.on_gpu else self.n_cores

    @cached_property
    def unit(self) -> float:
        return self.given_objective.unit_for(_joined([part.targets for part in self.parts]))

    @cached_property
    def objective(self) -> Objective:
        return self.given_objective.in_units(self.unit)

    @cached_property
    def offset(self) -> Floats | None:
        offsets = [part.offset for part in self.parts if part.offset is not None]
        return np.concatenate(offsets) / self.unit if offsets else None

    @cached_property
    def problem(self) -> Problem:
        targets = _joined([part.targets for part in self.parts])
        weights = _joined([part.weights for part in self.parts])
        if (mean := weight_unit(self.parts[0].weights, np.broadcast_to(1.0, self.n_rows))) < 1:
            weights = weights / mean
        contexts = [part.context for part in self.parts if part.context is not None]
        return Problem(
            [part.matrix for part in self.parts],
            self.n_levels,
            targets if self.unit == 1 else targets / self.unit,
            weights,
            self.objective,
            self.max_bins,
            self.n_cores,
            _joined(contexts) if contexts else None,
        )

    @property
    def clock(self) -> Clock | None:
        order, direction = self.splitter.order, self.given_rules.direction
        if order is None or order.column is None or (len(direction) and direction[order.column]):
            return None
        times = order.times[np.isfinite(order.times)]
        return Clock(order.column, times.min(), times.max()) if len(times) else None

    @cached_property
    def clocks(self) -> list[int]:
        if not self.is_ordered:
            return []
        return find_clocks(self.parts[0].matrix, self.n_levels, self.splitter.progress())

    @cached_property
    def curve_table(self) -> CurveTable | None:
        columns = np.setdiff1d(curved_columns(self.problem, self.given_rules), self.clocks)
        return CurveTable(self.problem, columns) if len(columns) else None

    def rules(self, config: Config) -> Rules:
        return config.rules(self.given_rules, self.n_rows, self.objective.gradient_unit(self.unit))

    def take(self, rows: Ints) -> Self:
        """The same back end for some of the training rows."""
        if len(rows) == self.n_rows:
            return self
        return self._with(self.parts[0].take(rows), self.splitter.take(rows))

    def _with(self, part: Part, splitter: Splitter) -> Self:
        changed = dataclasses.replace(self, parts=[part, *self.parts[1:]], splitter=splitter)
        return changed.in_units(self.unit)  # So that the folds' scores compare.

    def in_units(self, unit: float) -> Self:
        """Make a new back end, on some rows of a table, use that table's `unit`."""
        vars(self)["unit"] = unit
        return self

    def gather(self, function: Callable[[Part], Result], validation: bool = False) -> list[Result]:
        return list(map(function, self.parts if validation else self.parts[:1]))

    def with_parts(self, change: Callable[[Part], Part]) -> Self:
        return dataclasses.replace(self, parts=list(map(change, self.parts)))

    def tree_on(self, change: Callable[[Part], Part], rules: Rules) -> Trees:
        part = change(self.parts[0])
        problem = dataclasses.replace(
            self.problem, parts=[part.matrix], targets=part.targets, weights=part.weights,
            objective=SquaredError(),
        )  # fmt: skip
        features, scores = problem.features(Extension()), np.zeros((1, self.n_rows))
        booster = problem.booster(ThreadBooster, features, rules, 1.0, None, scores, 1)
        return model_trees(booster.add_round([self.seed]), features.binning, 1, 1.0)

    def holding_out(self, is_held_out: Array) -> Self:
        """The same back end, with no trace of these rows' targets in its table."""
        part = self.parts[0].learned_from(~is_held_out)
        return self if part is self.parts[0] else self._with(part, self.splitter)

    def sample(self, n_rows: int) -> Self:
        rows = self.problem.sample(np.arange(self.n_rows), n_rows)
        return dataclasses.replace(self.take(rows), on_gpu=None)

    def all_rows(self, configs: list[Config], deadline: float) -> TrainingSet:
        return LocalSet(self, None, 1.0, configs, deadline)

    def folds(self, configs: list[Config], deadline: float) -> list[TrainingSet]:
        if self.parts[1:]:
            is_given = np.arange(len(self.problem.targets)) >= self.n_rows
            return [LocalSet(self, is_given, 1.0, configs, deadline)]
        share, sets = configs[0].held_out_share(self.n_rows), list[TrainingSet]()
        folds = self.splitter.folds(configs[0].n_folds, self.seed, share)
        if self.scoring is not None and (kinds := self.splitter.essential) is not None:
            # A score such as AUC has no value on a span of time that holds one class.
            folds = [fold for fold in folds if np.ptp(kinds[fold.held_out])] or folds
        for train, held_out in folds:
            is_held_out = np.bincount(held_out, minlength=self.n_rows) > 0
            rows = np.flatnonzero(is_held_out | (np.bincount(train, minlength=self.n_rows) > 0))
            seen = len(train) / self.n_rows
            backend = self.take(rows).holding_out(is_held_out[rows])
            sets.append(LocalSet(backend, is_held_out[rows], seen, configs, deadline))
        if not sets:
            raise self.splitter.no_folds(self.n_rows)
        return sets

    def shortfall(self, ensemble: Ensemble) -> float:
        return float(self.shortfalls(ensemble)[0])

    def shortfalls(self, ensemble: Ensemble) -> Floats:
        """The `shortfall` of each output."""
        problem, rows = self.problem, slice(self.n_rows)
        raw = self.parts[0].raw_scores(ensemble, self.n_cores) / self.unit
        constant = self.objective.best_constant(problem.targets[rows], problem.weights[rows], raw)
        return constant * self.unit


class LocalSet:
    """A `TrainingSet`. `is_held_out` marks rows of all the back end's parts."""

    def __init__(
        self, backend: LocalBackend, is_held_out: Array | None, share_seen: float,
        configs: list[Config], deadline: float,
    ) -> None:  # fmt: skip
        self._backend, self._is_held_out, self.share_seen = backend, is_held_out, share_seen
        problem, earlier = backend.problem, backend.earlier
        self._is_trained = (
            np.ones(backend.n_rows, bool) if is_held_out is None else ~is_held_out[: backend.n_rows]
        )
        self._share_of_table = share_seen / self._is_trained.mean()
        self.held_out = None
        if is_held_out is not None:
            self.held_out = HeldOut(problem.targets[is_held_out], problem.weights[is_held_out])
        self._curves_by_bend: dict[float, Curves] = {}
        self._n_done = 0 if earlier is None else int(earlier.trees.round[-1]) + 1
        if earlier is not None:
            self._base_score = earlier.base_score / backend.unit
            self._extension = Extension(earlier.derived)
        else:
            self._base_score = self._best_constant()
            self._extension = self._derived_columns(configs, deadline)

    def _best_constant(self) -> Floats:
        problem, is_held_out = self._backend.problem, self._is_held_out
        weights = problem.weights if is_held_out is None else problem.weights * ~is_held_out
        return problem.objective.first_scores(problem.targets, weights, self._backend.offset)

    def _derived_columns(self, configs: list[Config], deadline: float) -> Extension:
        """Every one that a model of some of these configs may use."""
        backend = self._backend
        kinds = [kind for kind in KINDS if any(getattr(config, kind) for config in configs)]
        if not kinds or not isinstance(backend.parts[0].matrix, np.ndarray):
            return Extension()
        rows = np.flatnonzero(self._is_trained)

        def folds() -> Ints:
            return backend.splitter.take(rows).fold_numbers(FOLDS, backend.seed + 1)

        rules, scores = backend.rules(configs[0]), self._first_scores()
        return derive(
            backend.problem,
            rules,
            kinds,
            rows,
            folds,
            scores,
            backend.seed,
            deadline,
            backend.clocks,
            max(config.most_sums for config in configs),
        )

    def _first_scores(self) -> Floats:
        """Each row's score before the first new tree, as (outputs, rows)."""
        backend, problem = self._backend, self._backend.problem
        if backend.earlier is None:
            scores = np.repeat(self._base_score[:, None], len(problem.targets), axis=1)
        else:
            raw = [predict_raw(backend.earlier, part, backend.n_cores) for part in problem.parts]
            scores = np.ascontiguousarray(np.concatenate(raw).T / backend.unit)
        if backend.offset is not None:
            scores += backend.offset.T
        return scores

    def _curves(self, configs: Sequence[Config]) -> tuple[CurveTable, Curves] | None:
        """The mean of the additive models that boosters of these configs start from, if any."""
        curved, fitted = [one for one in configs if one.curve_share], self._curves_by_bend
        if not curved or (table := self._backend.curve_table) is None:
            return None
        for bend in {one.curve_bend for one in curved} - set(fitted):
            fitted[bend] = table.fit(np.flatnonzero(self._is_trained), self._first_scores(), bend)
        shares = [one.curve_share / len(configs) for one in curved]
        return table, Curves.mixed([fitted[one.curve_bend] for one in curved], shares)

    def _curve_trees(self, configs: Sequence[Config], unit: float) -> Trees | None:
        if (found := self._curves(configs)) is None or not found[1].gains.any():
            return None
        return found[0].trees(found[1], configs[0].shared_trees, unit)

    @cached_property
    def _score(self) -> Score | None:
        backend, is_held_out = self._backend, self._is_held_out
        if is_held_out is None:
            return None
        if backend.scoring is None:
            return score_by_loss
        sides = backend.parts
        if not sides[1:]:
            sides = [sides[0].take(np.flatnonzero(is_held_out == side)) for side in (False, True)]
        scorers = list(map(backend.scoring, sides))

        def score(booster: Booster, side: bool) -> float:
            value = scorers[side](booster.scores(side) * backend.unit)
            if side and np.isnan(value):
                raise ValueError("scoring is NaN on the validation rows")
            return value

        return score

    @cached_property
    def _held_out_set(self) -> RowSet | None:
        problem, is_held_out = self._backend.problem, self._is_held_out
        if not isinstance(problem.objective, JointObjective):
            return None
        assert problem.context is not None
        assert self.held_out is not None
        objective = problem.objective.with_context(problem.context[is_held_out])
        return objective.row_set(np.arange(len(objective.context)), *self.held_out)

    def held_out_losses(self, raw: Floats) -> Floats:
        assert self.held_out is not None
        if self._held_out_set is not None:
            return self._held_out_set.terms(np.ascontiguousarray(raw), 1)
        targets, weights = self.held_out
        return row_losses(self._backend.objective, targets, raw) * weights

    def makes_a_difference(self, config: Config, changed: Config) -> bool:
        idle = ["time_spans"] * (not self._backend.clocks)
        if self._columns_under(config) == self._columns_under(changed):
            idle += [*KINDS, "most_sums"]
        if not (config.curve_share or changed.curve_share) or self._backend.curve_table is None:
            idle += ["curve_share", "curve_bend"]
        return config != changed.replace(**{name: getattr(config, name) for name in idle})

    def _columns_under(self, config: Config) -> list[int]:
        settings = [column.setting for column in self._extension.columns]
        end = len(settings) - settings.count("number_pairs") + config.most_sums  # Sums come last.
        return [number for number, setting in enumerate(settings[:end]) if getattr(config, setting)]

    def _booster(
        self, config: Config, extension: Extension, weights: Floats | None, n_threads: int
    ) -> tuple[Booster, Binning]:
        """Bin the table and start a booster on it. `weights`, if given, replace the table's."""
        backend, features = self._backend, self._backend.problem.features(extension)
        kind = booster_kind(backend.objective, config.shared_trees)
        if backend.on_gpu:
            kind = backend.on_gpu(config.shared_trees)
        scores = self._first_scores()
        if curves := self._curves([config]):
            scores += curves[0].scores(curves[1])
        booster = backend.problem.booster(
            kind, features, backend.rules(config), config.subsample, self._is_held_out, scores,
            n_threads, weights,
        )  # fmt: skip
        return booster, features.binning

    def start(self, config: Config, seed: int, n_threads: int) -> Learner:
        backend, problem, numbers = (
            self._backend,
            self._backend.problem,
            self._columns_under(config),
        )
        extension, weights = self._extension.only(numbers), None
        if config.time_spans is not None:
            matrix, rows = backend.parts[0].matrix, self._is_trained
            coarse = [(c, span_edges(matrix[rows, c], config.time_spans)) for c in backend.clocks]
            extension = extension._replace(coarse=tuple(coarse))
        if config.half_life is not None and backend.is_ordered:
            progress = backend.splitter.progress() * self._share_of_table
            weights = problem.weights * recent_weights(progress, self._is_trained, config.half_life)
        booster, binning = self._booster(config, extension, weights, n_threads)
        if self._n_done and config.shared_trees:
            booster.skip_rounds(tree_keys(seed, 0, self._n_done, 1).ravel().tolist())
        n_trees = 1 if config.shared_trees else problem.objective.n_outputs
        keeps_scores = config.has_trials and self._score is not None
        run = Run(booster, n_trees, seed, self._score, self._n_done, keeps_scores)
        notes, n_columns = run.history.notes, len(problem.n_levels)

        def trees(n_rounds: int, share: float) -> Trees:
            found = model_trees(notes[: n_rounds * n_trees], binning, n_trees, backend.unit * share)
            columns = np.array([*range(n_columns), *(n_columns + i for i in numbers)], np.int32)
            return found._replace(column=columns[found.column])

        return Learner(run, trees)

    def ensemble(self, trees: Trees, configs: Sequence[Config]) -> Ensemble:
        """The model of any earlier trees and then these, with the derived columns that they use."""
        backend, columns = self._backend, self._extension.columns
        earlier = backend.earlier
        first = self._curve_trees(configs, backend.unit) if earlier is None else earlier.trees
        if first is not None:
            trees = join_trees([first, trees._replace(round=trees.round + first.round[-1] + 1)])
        n_columns = len(backend.n_levels)
        is_used = np.bincount(trees.column, minlength=n_columns + len(columns)) > 0
        is_used[:n_columns] = True
        return Ensemble(
            trees._replace(column=(np.cumsum(is_used) - 1).astype(np.int32)[trees.column]),
            n_columns,
            self._base_score * backend.unit,
            link=backend.objective.link,
            derived=tuple(columns[i] for i in np.flatnonzero(is_used[n_columns:])),
        )
