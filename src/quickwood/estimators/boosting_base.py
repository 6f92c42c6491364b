"""What all boosters share: the steps of `fit`, and raw scores."""

import copy
import dataclasses
import itertools
import time
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from sklearn.base import clone
from sklearn.callback import CallbackSupportMixin

from quickwood.backends.part import Part
from quickwood.data.pairing import refuse_reordered
from quickwood.data.training import TrainingTable, training_table
from quickwood.estimators.boosting_fit import fit_locally
from quickwood.estimators.boosting_offsets import (
    check_same_offsets,
    find_offset_columns,
    split_off_offsets,
    trees_alone,
)
from quickwood.estimators.boosting_parameters import BoostingParameters
from quickwood.estimators.boosting_scorer import staged_scores
from quickwood.estimators.boosting_targets import (
    check_quantiles,
    check_soft_labels,
    with_two_classes_each,
)
from quickwood.estimators.callbacks import watched, watcher_of
from quickwood.estimators.declarations import (
    Recorded,
    check_parameters,
    estimator,
)
from quickwood.estimators.tree_parameters import wanted_features
from quickwood.model.ensemble import Ensemble
from quickwood.model.files.container import require
from quickwood.model.files.ensemble import within
from quickwood.model.fitted import FittedModel
from quickwood.model.targets import target_model
from quickwood.model.trees import slice_trees
from quickwood.objectives.joint import JointObjective
from quickwood.objectives.objective import Objective
from quickwood.objectives.several import Several
from quickwood.predict.derived import with_derived
from quickwood.predict.offsets import row_offsets
from quickwood.predict.scores import predict_raw
from quickwood.runtime.arrays import Array, Floats
from quickwood.runtime.docstrings import described
from quickwood.selection.config import Config
from quickwood.selection.expansion import continued, expand
from quickwood.selection.procedure import shifted

GROUPS = ("array of shape (rows,)", "Rows of one group are held out together or not at all.")
VALIDATION_ARGUMENTS = {
    "X_val": ("frame, array or sparse matrix", "Rows for early stopping, in place of some of X."),
    "y_val": ("array", "Their targets."),
    "sample_weight_val": ("array", "Their weights."),
    "offset_val": ("float or array", "Their offsets, which are needed if `offset` is given."),
}


def _part(table: TrainingTable, offset: Floats | None, objective: Objective) -> Part:
    is_several = isinstance(objective, Several)
    if (is_several and table.targets.shape[1] != objective.n_outputs) or (
        table.targets.shape[1] > 1 and not isinstance(objective, Several | JointObjective)
    ):
        raise ValueError("y and y_val must have the same number of targets")
    targets = table.targets if is_several else table.targets[:, 0]
    objective.check_targets(targets)
    numbers = None if table.relearn is None else table.given_rows
    part = Part(table.matrix, targets, table.weights, offset, table.relearn, numbers)
    if isinstance(objective, JointObjective):
        targets, context = np.ascontiguousarray(table.targets.T)
        return part._replace(targets=targets, context=context)
    return part


def check_validation_rows(
    X_val: Any, y_val: Any, sample_weight_val: Any, offset: Any, offset_val: Any
) -> None:
    """Refuse arguments of `fit` that do not go together."""
    if (X_val is None) != (y_val is None):
        raise ValueError("X_val and y_val must be given together")
    if (offset_val is None) == (X_val is not None and offset is not None):
        raise ValueError("offset_val must be given exactly when both offset and X_val are")
    if X_val is None and sample_weight_val is not None:
        raise ValueError("sample_weight_val needs X_val and y_val")


def _checked_groups(groups: Any, n_rows: int) -> Array:
    if np.shape(groups) != (n_rows,):
        raise ValueError(f"groups must have one value for each of {n_rows} rows")
    return np.asarray(groups)


def _groups_in(table: TrainingTable, groups: Array | None) -> Array | None:
    """The group of each row that the table has kept."""
    return None if groups is None else groups[table.given_rows]


@estimator
class GradientBoosting(CallbackSupportMixin, BoostingParameters):
    """Trees that are grown in turn, each on the gradients that the earlier ones leave."""

    _is_boosted = True

    params_ = Recorded('What each "auto" became, which rows were held out, and what is averaged.')
    train_score_ = Recorded(
        "The training rows' score before the first round and after each one tried, higher being "
        "better. A refitted model has its best trial's, stretched to its own rounds. Empty without "
        "early stopping."
    )
    validation_score_ = Recorded("The held-out rows' score, laid out as `train_score_`.")

    staged_scores = staged_scores

    @watched
    @described(groups=GROUPS, **VALIDATION_ARGUMENTS)
    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        offset: Any = None,
        groups: Any = None,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
        offset_val: Any = None,
    ) -> Self:
        """Grow the trees, and first choose the settings that are left at "auto".

        Returns
        -------
        self
        """
        started = time.monotonic()
        check_parameters(self)
        check_validation_rows(X_val, y_val, sample_weight_val, offset, offset_val)
        refuse_reordered(X=X, y=y, offset=offset, groups=groups)
        refuse_reordered(X_val=X_val, y_val=y_val, offset_val=offset_val)
        earlier = self.ensemble_ if self._earlier_model() else None
        known = {"schema": self.schema_, "classes": self._model.classes} if earlier else {}
        table = self._read(X, y, sample_weight, **known)
        groups = None if groups is None else _checked_groups(groups, table.n_given_rows)
        if earlier is None:
            table = self._expand(table, _groups_in(table, groups))
        else:
            table = continued(table, self.n_jobs)
        objective = self._objective(table)
        if self._wants_quantiles:
            check_quantiles(self, objective, offset is not None)
        sources = find_offset_columns(
            self.exposure_column, self.offset_column, table.schema, objective
        )
        if earlier is not None:
            check_same_offsets(earlier, sources, offset is not None)
            earlier = trees_alone(earlier)
            if earlier.link == "exp":  # The total is made up afresh once the rounds are added.
                shift = self._model.records.get("params_", {}).get("score_shift", 0.0)
                earlier = shifted(earlier, -shift)
        table, total, sources = split_off_offsets(table, sources, offset, objective)
        parts = [_part(table, total, objective)]
        if X_val is not None:
            known = {"schema": table.schema, "classes": table.classes}
            validation = self._read(X_val, y_val, sample_weight_val, **known)
            validation, total, _ = split_off_offsets(validation, sources, offset_val, objective)
            parts.append(_part(validation, total, objective))
        request = self._request(objective, table.matrix.shape[1], X_val is not None)
        if earlier is not None and not self._has_rounds_to_add(earlier, objective):
            return self
        classes = (np.arange(2),) * objective.n_outputs if self._has_soft_labels else table.classes

        def model_of(ensemble_: Ensemble, **records: Any) -> FittedModel:
            body = dataclasses.replace(
                ensemble_, offset_columns=sources, needs_offset=offset is not None
            )
            records |= self._records(parts[0], body)
            return FittedModel(self._task, table.schema, body, classes, self._recipe(), records)

        request = dataclasses.replace(request, watcher=watcher_of(self).finishing(model_of))
        state = fit_locally(
            self, request, table, parts, _groups_in(table, groups), earlier, started
        )
        return self._hold(model_of(**state))

    def frozen(self) -> Self:
        """Make an unfitted copy that has this model's chosen settings, and so fits with no search.

        With the same rows and `random_state`, a model that was refitted on all rows comes out the
        same again.

        Returns
        -------
        estimator : of this class, with `settings` as this model's `params_`
        """
        if self.n_estimators != "auto" or self.warm_start:  # A plain booster chose only its rounds.
            plain = {"n_estimators": self.n_iter_, "warm_start": False, "early_stopping": False}
            return clone(self).set_params(**plain)
        return clone(self).set_params(settings=copy.deepcopy(self.params_), effort="normal")

    @described(target=("int", "The position of a column of y, from 0."))
    def for_target(self, target: int) -> Self:
        """Take one of several targets or labels as a fitted model of its own, as for a report.

        Returns
        -------
        estimator : of this class, which predicts that target exactly as this one does
        """
        model = target_model(self._current_model(), target)
        return type(self)(**model.recipe.parameters)._hold(model)

    @property
    def n_iter_(self) -> int:
        """The number of rounds in the model."""
        return int(self.ensemble_.trees.round.max(initial=-1)) + 1

    n_estimators_ = n_iter_

    @property
    def n_trees_per_iteration_(self) -> int:
        """The trees in a round: 1, or one for each class or target if they share none."""
        return self.ensemble_.n_trees // self.n_iter_

    @property
    def _has_soft_labels(self) -> bool:
        return self._task.has_classes and self._parameter("loss") == "cross_entropy"

    def _has_rounds_to_add(self, earlier: Ensemble, objective: Objective) -> bool:
        """Whether a warm start has work to do. It refuses one that cannot go on from `earlier`."""
        is_shared = earlier.trees.values.shape[1] > 1
        if self.shared_trees not in ("auto", is_shared) and objective.n_outputs > 1:
            raise ValueError(f"warm_start must go on with the model's shared_trees={is_shared}")
        if is_shared and not self._may_share_trees(objective):
            raise ValueError("warm_start of shared trees needs loss='log_loss'")
        if (earlier.link, earlier.n_outputs) != (objective.link, objective.n_outputs):
            raise ValueError("warm_start needs a model of the same loss")
        n_rounds = Config.n_estimators if self.n_estimators == "auto" else int(self.n_estimators)
        if n_rounds < self.n_iter_:
            raise ValueError(f"warm_start needs n_estimators of at least the {self.n_iter_} fitted")
        return n_rounds > self.n_iter_

    def _expand(self, table: TrainingTable, groups: Array | None) -> TrainingTable:
        # Text features would tie the later fits of a warm start to these very rows.
        wanted = wanted_features(self, table, reads_text=not self.warm_start)
        return expand(table, wanted, groups, self.n_jobs)

    def _check_model(self) -> None:
        rounds = self.ensemble_.trees.round
        require(within(rounds, 0, len(rounds) - 1), "it has more rounds than trees")

    def _objective(self, table: TrainingTable) -> Objective:
        raise NotImplementedError

    def _records(self, part: Part, ensemble: Ensemble) -> dict[str, Any]:
        """What else a model of this task keeps of its training rows."""
        return {}

    def _read(self, X: Any, y: Any, sample_weight: Any, **known: Any) -> TrainingTable:
        if self._has_soft_labels and self._parameter("class_weight") is not None:
            raise ValueError("class_weight needs classes; weigh soft labels with sample_weight")
        table = training_table(
            X,
            y,
            sample_weight,
            classify=self._task.has_classes and not self._has_soft_labels,
            multi_output=True,
            categorical_features=self.categorical_features,
            class_weight=self._parameter("class_weight"),
            min_category_rows=self.min_category_rows,
            n_jobs=self.n_jobs,
            **known,
        )
        if self._has_soft_labels:
            check_soft_labels(table)
        return with_two_classes_each(table) if table.classes[1:] else table

    def _raw_scores(self, X: Any, offset: Any) -> Floats:
        if offset is not None:
            refuse_reordered(X=X, offset=offset)
        model = self._model
        return predict_raw(model.ensemble, model.schema.encode(X, self.n_jobs), self.n_jobs, offset)

    def _staged_raw_scores(self, X: Any, offset: Any, from_zero: bool = False) -> Iterator[Floats]:
        refuse_reordered(X=X, offset=offset)
        matrix, model = self._model.schema.encode(X, self.n_jobs), trees_alone(self.ensemble_)
        added = row_offsets(self.ensemble_, matrix, offset)
        matrix, zeros = with_derived(model, matrix), np.zeros(model.n_outputs)
        total = zeros
        if from_zero:
            yield np.zeros((matrix.shape[0], 1)) + model.base_score + added
        bounds = np.searchsorted(model.trees.round, np.arange(self.n_iter_ + 1)).tolist()
        for start, stop in itertools.pairwise(bounds):
            one_round = dataclasses.replace(
                model, trees=slice_trees(model.trees, start, stop), n_columns=matrix.shape[1],
                base_score=zeros, derived=(),
            )  # fmt: skip
            total = total + predict_raw(one_round, matrix, self.n_jobs)
            yield total + model.base_score + added
