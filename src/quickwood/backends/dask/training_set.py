"""One fold of a table on a cluster, or all its rows."""

import dataclasses
import math
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from quickwood.backends.dask.binning import Recency
from quickwood.backends.dask.lookups import Lookups, learn_lookups
from quickwood.backends.dask.rows import Piece, stacked
from quickwood.backends.local import LocalSet
from quickwood.data.binning import Binning
from quickwood.grow.boost.booster import Booster
from quickwood.grow.boost.derivation import thin_columns
from quickwood.grow.boost.extension import Extension
from quickwood.objectives.objective import Objective
from quickwood.objectives.summary import Summary, is_summarised, joined, summarise_targets
from quickwood.predict.scores import predict_raw
from quickwood.runtime.arrays import Floats
from quickwood.selection.backend import HeldOut, Learner
from quickwood.selection.config import Config
from quickwood.selection.defaults import MOST_HELD_OUT
from quickwood.selection.split_rule import FoldRule

if TYPE_CHECKING:
    from quickwood.backends.dask.boosting import ClusterBackend


class Sides(NamedTuple):
    """The training and held-out sides of a fold, in one partition or in all."""

    fold: FoldRule | None  # None if only the user's validation rows are held out.
    targets: Summary  # Of the training rows.
    n_trained: int
    held_out: Piece  # Some of those rows, spread evenly.
    # The `essential_kinds` of the training rows, and of all the rows.
    trained_kinds: frozenset[int]
    kinds: frozenset[int]


def _sides(piece: Piece, fold: FoldRule | None, objective: Objective, step: int) -> Sides:
    is_trained, is_held_out = piece.sides(fold)
    offset = None if piece.offset is None else piece.offset[is_trained]
    kinds = objective.essential_kinds(piece.targets)
    kinds = np.zeros(len(is_trained), np.intp) if kinds is None else kinds
    return Sides(
        fold,
        summarise_targets(objective, piece.targets[is_trained], piece.weights[is_trained], offset),
        int(is_trained.sum()),
        piece.take(np.flatnonzero(is_held_out)[::step]),
        frozenset(np.flatnonzero(np.bincount(kinds, is_trained)).tolist()),
        frozenset(np.flatnonzero(np.bincount(kinds)).tolist()),
    )


def study_sides(backend: "ClusterBackend", fold: FoldRule | None, n_held_out: float) -> Sides:
    """Gather a fold's sides. It holds out no kind of row that training would then lack.

    `n_held_out` is about how many rows it holds out.
    """
    objective, step = backend.objective, math.ceil(n_held_out / MOST_HELD_OUT)
    work = partial(_sides, fold=fold, objective=objective, step=step)
    parts = [part for rows in backend.tables for part in rows.gather(work)]
    trained_kinds = frozenset[int]().union(*(one.trained_kinds for one in parts))
    kinds = frozenset[int]().union(*(one.kinds for one in parts))
    if fold is not None and (lacking := tuple(kinds - trained_kinds)):
        fold = fold._replace(spared=lacking, kinds_of=objective.essential_kinds)
        return study_sides(backend, fold, n_held_out)
    targets, held_out = joined(one.targets for one in parts), [one.held_out for one in parts]
    n_trained = sum(one.n_trained for one in parts)
    held_out = [piece for piece in held_out if len(piece.targets)] or held_out[:1]
    return Sides(fold, targets, n_trained, stacked(held_out), trained_kinds, kinds)


class ClusterSet(LocalSet):
    """A `TrainingSet`. It chooses as the set of a sample does, but trains on every row."""

    def __init__(
        self, backend: "ClusterBackend", sides: Sides | None, configs: list[Config], deadline: float
    ) -> None:
        self._whole, self._sides, self._lookups = backend, sides, Lookups()
        self._fold = None if sides is None else sides.fold
        self._n_trained = backend.n_rows if sides is None else sides.n_trained
        is_trained, is_held_out = backend.study.sample.sides(self._fold)
        rows = np.flatnonzero(is_trained | is_held_out)
        self._sample = backend.study.sample.take(rows)
        marks, seen = None if sides is None else is_held_out[rows], self._n_trained / backend.n_rows
        super().__init__(backend.local.take(rows), marks, seen, configs, deadline)
        if sides is not None:
            self.held_out = HeldOut(sides.held_out.targets / backend.unit, sides.held_out.weights)

    def _best_constant(self) -> Floats:
        whole = self._whole
        if not is_summarised(whole.objective):
            return super()._best_constant()
        return (self._sides or whole.study).targets.best_constant(whole.objective, whole.unit)

    def _derived_columns(self, configs: list[Config], deadline: float) -> Extension:
        whole, chosen = self._whole, super()._derived_columns(configs, deadline)
        if not chosen.own:
            return chosen
        n_outputs = whole.objective.n_outputs
        extension, self._lookups = learn_lookups(
            chosen, whole.tables[0], whole.study, self._sample, self._fold, n_outputs
        )
        return extension._replace(hidden=thin_columns(whole.n_levels, self._n_trained, n_outputs))

    def _booster(
        self, config: Config, extension: Extension, weights: Floats | None, n_threads: int
    ) -> tuple[Booster, Binning]:
        whole, problem, places = self._whole, self._backend.problem, self._sample.places
        recency = None
        if weights is not None and places is not None:
            rows = np.flatnonzero(self._is_trained)
            rows = rows[np.argsort(places[rows], kind="stable")]
            recency = Recency(places[rows], (weights / problem.weights)[rows])
        weights = self._sample.weights / whole.study.weight_unit
        binning = dataclasses.replace(problem, weights=weights).binning(extension)
        recipe = dataclasses.replace(
            whole.recipe(binning, self._base_score, config.shared_trees, recency),
            subsample=config.subsample,
            fold=self._fold,
            extension=extension._replace(own=()),
            fold_edges=self._lookups.fold_edges,
            curves=self._curve_trees([config], 1.0),
        )
        rules, measures = self._backend.rules(config), self._sides is not None
        return whole.booster(recipe, rules, self._lookups.learned, measures), binning

    def start(self, config: Config, seed: int, n_threads: int) -> Learner:
        learner, whole = super().start(config, seed, n_threads), self._whole
        if self._sides is None or not config.has_trials:
            return learner
        held_out, run = self._sides.held_out, learner.run

        def scores_after(n_rounds: int) -> Floats:
            raw = np.tile(self._base_score * whole.unit, (len(held_out.targets), 1))
            if n_rounds:
                ensemble = self.ensemble(learner.trees(n_rounds, 1.0), [config])
                raw = predict_raw(ensemble, held_out.matrix)
            return (raw if held_out.offset is None else raw + held_out.offset) / whole.unit

        run.keeps_scores, run.replay = False, scores_after
        return learner
