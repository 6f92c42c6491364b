"""What all the models of one fit share: the rows, their first scores, the folds and the scorer."""

import copy
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from quickwood.data.binning import sample_rows
from quickwood.data.schema import Encoded
from quickwood.data.training import TrainingTable
from quickwood.estimators.boosting_defaults import Settings
from quickwood.estimators.gpu import booster_for
from quickwood.grow.boost.booster import Booster, tree_keys
from quickwood.grow.boost.derivation import derive, may_pair
from quickwood.grow.boost.extension import KINDS, Extension, kind_of
from quickwood.grow.boost.objective import (
    Loss,
    first_scores,
    in_units,
    own_first_score,
    tame_range,
    target_unit,
    weight_unit,
)
from quickwood.grow.boost.problem import Problem
from quickwood.grow.boost.record import model_trees
from quickwood.grow.boost.rounds import Run, Stopping, assign_folds, boost
from quickwood.grow.boost.shared import SharedBooster
from quickwood.grow.boost.state import Rules
from quickwood.model.ensemble import Ensemble, WeightedSum
from quickwood.model.trees import Trees, join_trees
from quickwood.predict.scores import predict_raw
from quickwood.runtime.arrays import Array, Floats
from quickwood.runtime.progress import progress_bar
from quickwood.runtime.threads import thread_count

_CELLS_A_TURN = 2_000_000


class Part(NamedTuple):
    table: TrainingTable
    offset: Floats | None  # (rows, outputs).


class Fold(NamedTuple):
    held_out: Array | None
    base_score: Floats
    extension: Extension  # Every derived column that some model of these rows may use.


class Model(NamedTuple):
    run: Run
    trees: Callable[[int, float], Trees]  # So many rounds, as that share of an average.


def wanted_columns(chosen: Settings, fold: Fold) -> list[int]:
    return [i for i, column in enumerate(fold.extension.columns) if chosen[kind_of(column)]]


def _joined(arrays: list[Floats]) -> Floats:
    return np.concatenate(arrays) if arrays[1:] else arrays[0]


class BoostingSetup:
    """`parts` are the training rows and, if the user gave them, the validation rows."""

    def __init__(
        self, model: Any, parts: list[Part], groups: Array | None, loss: Loss, chosen: Settings,
        seed: int, earlier: Ensemble | None,
    ) -> None:  # fmt: skip
        self.model, self.parts, self.chosen = model, parts, chosen
        self.groups = groups
        self.n_done = 0 if earlier is None else int(earlier.trees.round[-1]) + 1
        self.loss, self.seed, self.earlier = loss, seed, earlier
        targets = _joined([part.table.targets[:, 0] for part in parts])
        weights = _joined([part.table.weights for part in parts])
        self.n_rows = len(parts[0].table.weights)
        if (mean := weight_unit(weights[: self.n_rows], np.broadcast_to(1.0, self.n_rows))) < 1:
            weights = weights / mean
        is_automatic = chosen["early_stopping"] and model.n_estimators == "auto"
        has_plain_targets = not model.warm_start and parts[0].offset is None
        if is_automatic and has_plain_targets and (bounds := tame_range(loss, targets)):
            targets, self.chosen = targets.clip(*bounds), {**chosen, "target_range": bounds}
        self.unit = target_unit(loss, targets)
        rules = self._rules(chosen)
        if self.unit != 1:
            targets, (loss, _) = targets / self.unit, in_units(loss, rules, self.unit)
        self.problem = Problem(
            [part.table.matrix for part in parts], parts[0].table.schema.n_levels, targets, weights,
            loss, chosen["max_bins"], thread_count(model.n_jobs),
            SharedBooster if chosen["shared_trees"] else booster_for(model.device, loss),
        )  # fmt: skip
        if earlier is not None and earlier.derived:
            # A lookup would leak the targets of the rows that it was made from.
            if not all(isinstance(column, WeightedSum) for column in earlier.derived):
                raise ValueError("warm_start cannot continue a model with derived category columns")
            are_allowed = all(may_pair(rules, *column.sources) for column in earlier.derived)
            self.chosen = self.chosen | {"number_pairs": are_allowed}

    def held_out_sets(self) -> list[Array]:
        groups = self.groups
        if len(self.parts) > 1:
            return [np.arange(len(self.problem.targets)) >= self.n_rows]
        share, n_folds = self.chosen["validation_fraction"], self.chosen["n_folds"]
        count = n_folds if n_folds > 1 else (self.n_rows / share if share >= 1 else 1 / share)
        folds = assign_folds(self.problem.targets, groups, count, self.seed)
        sets = [self._sparing_strata(folds == fold) for fold in range(n_folds)]
        if not (sets := [held_out for held_out in sets if 0 < held_out.sum() < self.n_rows]):
            kind = "sample(s)" if groups is None else "samples in too few groups"
            raise ValueError(f"Early stopping cannot split {self.n_rows} {kind} for validation")
        return sets

    def _sparing_strata(self, held_out: Array) -> Array:
        """A class, or the positive counts, must not be held out whole: nothing would learn them."""
        targets, link = self.problem.targets, self.loss.link
        if link == "identity" or held_out.all():
            return held_out
        strata = (targets > 0 if link == "exp" else targets).astype(np.intp)
        return held_out & (np.bincount(strata, ~held_out) > 0)[strata]

    def _offset(self) -> Floats | None:
        if self.parts[0].offset is None:
            return None
        return np.concatenate([part.offset for part in self.parts]) / self.unit

    def _base_score(self, held_out: Array | None) -> Floats:
        if self.earlier is not None:
            return self.earlier.base_score / self.unit
        offset = self._offset()
        loss, targets, weights = self.problem.loss, self.problem.targets, self.problem.weights
        if loss.function and loss.link == "identity":
            weights = weights if held_out is None else weights * ~held_out
            return own_first_score(loss, targets, weights, offset)
        rows: Any = slice(None) if held_out is None else ~held_out
        offset = None if offset is None else offset[rows]
        return first_scores(loss, targets[rows], weights[rows], offset)

    def _first_scores(self, base_score: Floats) -> Floats:
        """Each row's score before the first new tree, as (outputs, rows)."""
        problem = self.problem
        if self.earlier is None:
            scores = np.repeat(base_score[:, None], len(problem.targets), axis=1)
        else:
            raw = [predict_raw(self.earlier, part, problem.n_threads) for part in problem.parts]
            scores = np.ascontiguousarray(np.concatenate(raw).T / self.unit)
        if (offset := self._offset()) is not None:
            scores += offset.T
        return scores

    def _scorer(self, held_out: Array) -> Callable[[Booster, bool], float]:
        """A scorer is shown a copy of the model that answers with the booster's own scores."""
        if self.model.scoring == "loss":
            return lambda booster, is_held_out: -booster.mean_loss(is_held_out)
        from sklearn.metrics import check_scoring  # Slow to import.

        scorer, table = check_scoring(self.model, self.model.scoring), self.parts[0].table
        empty = Ensemble(join_trees([]), 0, np.zeros(self.loss.n_outputs), link=self.loss.link)
        stand_in = copy.copy(self.model)._set_fitted(table, ensemble_=empty)
        sides = []
        for is_held_out in (False, True):
            rows = np.flatnonzero(held_out == is_held_out)
            matrix = self.problem.parts[-is_held_out] if self.parts[1:] else table.matrix[rows]
            targets, weights = self.problem.targets[rows], self.problem.weights[rows]
            y = table.classes[0][targets.astype(np.intp)] if table.classes else targets * self.unit
            sides.append(
                (Encoded(matrix), y, {"sample_weight": weights} if np.ptp(weights) else {})
            )

        def score(booster: Booster, is_held_out: bool) -> float:
            stand_in._raw_scores = lambda *_: booster.scores(is_held_out) * self.unit
            stand_in._probabilities = lambda *_: stand_in._shares(booster.scores(is_held_out))
            X, y, options = sides[is_held_out]
            value = float(scorer(stand_in, X, y, **options))
            if is_held_out and math.isnan(value):
                raise ValueError(f"scoring={self.model.scoring!r} is NaN on the validation rows")
            return value

        return score

    def on_sample(self, n_rows: int) -> "BoostingSetup":
        (table, offset), *others = self.parts
        rows = sample_rows(self.n_rows, n_rows)
        table = table._replace(
            matrix=table.matrix[rows], targets=table.targets[rows], weights=table.weights[rows]
        )
        parts = [Part(table, None if offset is None else offset[rows]), *others]
        groups = None if self.groups is None else self.groups[rows]
        chosen = self.model._choose(n_rows, table.matrix.shape[1], self.loss, bool(others))
        if chosen["validation_fraction"] >= 1:
            chosen["validation_fraction"] /= self.n_rows
        return BoostingSetup(self.model, parts, groups, self.loss, chosen, self.seed, None)

    @property
    def is_dense(self) -> bool:
        return isinstance(self.problem.parts[0], np.ndarray)

    def _rules(self, chosen: Settings) -> Rules:
        rules = self.model._rules(chosen, self.parts[0].table, self.loss.max_step)
        return in_units(self.loss, rules, self.unit)[1]

    def fold(self, held_out: Array | None, wanted: list[Settings], deadline: float) -> Fold:
        """With the derived columns for models of all these settings."""
        base = self._base_score(held_out)
        kinds = [kind for kind in KINDS if any(chosen[kind] for chosen in wanted)]
        extension = Extension(self.earlier.derived if self.earlier else ())
        if kinds and self.is_dense and not self.earlier:
            rules, scores = self._rules(self.chosen), self._first_scores(base)
            extension = derive(self.problem, rules, kinds, held_out, scores, self.seed, deadline)
        return Fold(held_out, base, extension)

    def start(self, chosen: Settings, fold: Fold, seed: int, n_threads: int) -> Model:
        problem, held_out, numbers = self.problem, fold.held_out, wanted_columns(chosen, fold)
        features = problem.features(fold.extension.only(numbers))
        scores = self._first_scores(fold.base_score)
        booster = problem.booster(
            features, self._rules(chosen), chosen["subsample"], held_out, scores, n_threads
        )
        score = None if held_out is None else self._scorer(held_out)
        if isinstance(booster, SharedBooster) and self.n_done:
            booster.skip_rounds([tree_keys(seed, number, 1)[0] for number in range(self.n_done)])
        n_trees = 1 if chosen["shared_trees"] else self.loss.n_outputs
        run = Run(booster, n_trees, seed, score, self.n_done)
        notes, binning, n_columns = run.notes, features.binning, len(problem.n_levels)

        def trees(n_rounds: int, share: float) -> Trees:
            found = model_trees(notes[: n_rounds * n_trees], binning, n_trees, self.unit * share)
            columns = np.array([*range(n_columns), *(n_columns + i for i in numbers)], np.int32)
            return found._replace(column=columns[found.column])

        return Model(run, trees)

    def boost(self, label: str, models: list[Model], stopping: Stopping) -> int:
        # Folds take turns on a GPU, as the choice of one belongs to the calling thread.
        n_threads = self.problem.n_threads if self.model.device == "cpu" else 1
        n_cells = self.n_rows * len(self.problem.n_levels) * models[0].run.n_outputs
        turn = int(np.clip(_CELLS_A_TURN // n_cells, 1, 10)) if models[1:] else 1
        with progress_bar(label, stopping.max_rounds, self.model.verbose) as advance:
            return boost([model.run for model in models], stopping, n_threads, advance, turn)
