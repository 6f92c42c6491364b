"""Histogram gradient boosting."""

import dataclasses
import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import is_classifier
from sklearn.utils._param_validation import Interval, StrOptions

from quickwood.backends.local import Part
from quickwood.data.pairing import refuse_reordered
from quickwood.data.training import TrainingTable, training_table
from quickwood.estimators.base import TreeClassifier, TreeModel, TreeRegressor
from quickwood.estimators.boosting_fit import fit_locally
from quickwood.estimators.boosting_offsets import (
    check_same_offsets,
    find_offset_columns,
    split_off_offsets,
    trees_alone,
)
from quickwood.estimators.boosting_parameters import BOOSTING_CONSTRAINTS, BoostingParameters
from quickwood.estimators.parameters import wanted_features
from quickwood.model.ensemble import Ensemble
from quickwood.model.outputs import squeezed
from quickwood.model.trees import slice_trees
from quickwood.objectives.log_loss import log_loss
from quickwood.objectives.objective import Objective
from quickwood.objectives.own_loss import OwnRegression, own_class_loss
from quickwood.objectives.registry import REGRESSION_LOSSES
from quickwood.predict.derived import with_derived
from quickwood.predict.links import class_shares, inverse_link
from quickwood.predict.offsets import row_offsets
from quickwood.predict.scores import predict_raw, predict_shares
from quickwood.runtime.arrays import Array, Floats
from quickwood.selection.config import Config
from quickwood.selection.expansion import continued, expand, given_rows
from quickwood.selection.procedure import shifted


def _kept(values: Array, table: TrainingTable) -> Array:
    return values if table.kept is None else values[table.kept]


def _part(table: TrainingTable, offset: Floats | None, objective: Objective) -> Part:
    objective.check_targets(table.targets[:, 0])
    numbers = None if table.relearn is None else given_rows(table)
    return Part(table.matrix, table.targets[:, 0], table.weights, offset, table.relearn, numbers)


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


def _read_groups(groups: Any, table: TrainingTable) -> Array:
    if np.shape(groups) != (table.n_given_rows,):
        raise ValueError(f"groups must have one value for each of {table.n_given_rows} rows")
    return _kept(np.asarray(groups), table)


@dataclass(eq=False, repr=False, kw_only=True)
class GradientBoosting(BoostingParameters, TreeModel):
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
        """Fit on an array, sparse matrix or frame, which may hold text and gaps.

        `offset` is added to each row's raw score, and predictions then need one too. Early stopping
        uses `X_val` and `y_val` if they are given, and otherwise holds out rows of `X`: whole
        `groups`, the latest rows if they are in time order, or a stratified sample.
        """
        started = time.monotonic()
        self._validate_params()
        check_validation_rows(X_val, y_val, sample_weight_val, offset, offset_val)
        refuse_reordered(X=X, y=y, offset=offset, groups=groups)
        refuse_reordered(X_val=X_val, y_val=y_val, offset_val=offset_val)
        earlier = self.ensemble_ if self.warm_start and self.__sklearn_is_fitted__() else None
        known = {"schema": self.schema_, "classes": self._known_classes()} if earlier else {}
        table = self._read(X, y, sample_weight, **known)
        table = continued(table, self.n_jobs) if earlier else self._expand(table, groups)
        objective = self._objective(table)
        sources = find_offset_columns(
            self.exposure_column, self.offset_column, table.schema, objective
        )
        if earlier is not None:
            check_same_offsets(earlier, sources, offset is not None)
            earlier = trees_alone(earlier)
            if earlier.link == "exp":  # The total is made up afresh once the rounds are added.
                earlier = shifted(earlier, -getattr(self, "params_", {}).get("score_shift", 0.0))
        table, total, sources = split_off_offsets(table, sources, offset, objective)
        parts = [_part(table, total, objective)]
        if X_val is not None:
            known = {"schema": table.schema, "classes": table.classes}
            validation = self._read(X_val, y_val, sample_weight_val, **known)
            validation, total, _ = split_off_offsets(validation, sources, offset_val, objective)
            parts.append(_part(validation, total, objective))
        request = self._request(objective, table.matrix.shape[1], X_val is not None)
        groups = None if groups is None else _read_groups(groups, table)
        if earlier is not None and not self._has_rounds_to_add(earlier, objective):
            return self
        state = fit_locally(self, request, table, parts, groups, earlier, started)
        state["ensemble_"] = dataclasses.replace(
            state["ensemble_"], offset_columns=sources, needs_offset=offset is not None
        )
        return self._set_fitted(table, **state)

    @property
    def n_iter_(self) -> int:
        """The number of rounds in the model."""
        return int(self.ensemble_.trees.round.max(initial=-1)) + 1

    n_estimators_ = n_iter_

    @property
    def n_trees_per_iteration_(self) -> int:
        return self.ensemble_.n_trees // self.n_iter_

    def _has_rounds_to_add(self, earlier: Ensemble, objective: Objective) -> bool:
        """For a warm start, after the checks that it can go on from the `earlier` model."""
        is_shared = earlier.trees.values.shape[1] > 1
        if self.shared_trees not in ("auto", is_shared) and objective.n_outputs > 1:
            raise ValueError(f"warm_start must go on with the model's shared_trees={is_shared}")
        if is_shared and not self._may_share_trees(objective):
            raise ValueError("warm_start of shared trees needs loss='log_loss' and device='cpu'")
        if (earlier.link, earlier.n_outputs) != (objective.link, objective.n_outputs):
            raise ValueError("warm_start needs a model of the same loss")
        n_rounds = Config.n_estimators if self.n_estimators == "auto" else int(self.n_estimators)
        if n_rounds < self.n_iter_:
            raise ValueError(f"warm_start needs n_estimators of at least the {self.n_iter_} fitted")
        return n_rounds > self.n_iter_

    def _expand(self, table: TrainingTable, groups: Any) -> TrainingTable:
        # Text features would tie the later fits of a warm start to these very rows.
        wanted = wanted_features(self, table, reads_text=not self.warm_start)
        groups = None if groups is None else _read_groups(groups, table)
        return expand(table, wanted, groups, self.n_jobs)

    def _known_classes(self) -> tuple[Array, ...]:
        return (self.classes_,) if is_classifier(self) else ()

    def _objective(self, table: TrainingTable) -> Objective:
        raise NotImplementedError

    def _read(self, X: Any, y: Any, sample_weight: Any, **known: Any) -> TrainingTable:
        return training_table(
            X,
            y,
            sample_weight,
            classify=is_classifier(self),
            categorical_features=self.categorical_features,
            class_weight=getattr(self, "class_weight", None),
            min_category_rows=self.min_category_rows,
            n_jobs=self.n_jobs,
            **known,
        )

    def _raw_scores(self, X: Any, offset: Any) -> Floats:
        if offset is not None:
            refuse_reordered(X=X, offset=offset)
        matrix = self._encode(X)
        return predict_raw(self.ensemble_, matrix, self.n_jobs, offset)

    def _staged_raw_scores(self, X: Any, offset: Any) -> Iterator[Floats]:
        refuse_reordered(X=X, offset=offset)
        matrix, model = self._encode(X), trees_alone(self.ensemble_)
        added = row_offsets(self.ensemble_, matrix, offset)
        matrix, zeros = with_derived(model, matrix), np.zeros(model.n_outputs)
        total = zeros
        bounds = np.searchsorted(model.trees.round, np.arange(self.n_iter_ + 1)).tolist()
        for start, stop in itertools.pairwise(bounds):
            one_round = dataclasses.replace(
                model, trees=slice_trees(model.trees, start, stop), n_columns=matrix.shape[1],
                base_score=zeros, derived=(),
            )  # fmt: skip
            total = total + predict_raw(one_round, matrix, self.n_jobs)
            yield total + model.base_score + added


@dataclass(eq=False, repr=False, kw_only=True)
class GradientBoostingClassifier(GradientBoosting, TreeClassifier):
    """Gradient-boosted trees for classes. Takes `BoostingParameters`, `class_weight`, and:

    loss : "log_loss" or a function
        `loss(y, raw)` gets class numbers and raw scores, and returns gradients and hessians.
    """

    _parameter_constraints: ClassVar = {
        **BOOSTING_CONSTRAINTS,
        "loss": [StrOptions({"log_loss"}), callable],
        "class_weight": [dict, StrOptions({"balanced"}), None],
    }

    loss: Any = "log_loss"
    class_weight: Any = None

    def _objective(self, table: TrainingTable) -> Objective:
        n_classes = len(table.classes[0])
        return own_class_loss(self.loss, n_classes) if callable(self.loss) else log_loss(n_classes)

    def _shares(self, raw: Floats) -> Floats:
        return class_shares(self.ensemble_.link, raw)

    def _margins(self, raw: Floats) -> Floats:
        return squeezed(raw * self.ensemble_.margin_unit)

    def _probabilities(self, X: Any, offset: Any) -> Floats:
        if offset is not None:
            return self._shares(self._raw_scores(X, offset))
        matrix = self._encode(X)
        return predict_shares(self.ensemble_, matrix, self.n_jobs)

    def decision_function(self, X: Any, offset: Any = None) -> Floats:
        """Raw scores: the log odds of the second class, or a column for each of many classes."""
        return self._margins(self._raw_scores(X, offset))

    def predict_proba(self, X: Any, offset: Any = None) -> Floats:
        """Probabilities in the order of `classes_`."""
        return self._probabilities(X, offset)

    def predict(self, X: Any, offset: Any = None) -> Array:
        """The likeliest class of each row."""
        return self._labels(self.predict_proba(X, offset))

    def predict_log_proba(self, X: Any, offset: Any = None) -> Floats:
        """The logarithms of `predict_proba`."""
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X, offset))

    def score(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> float:
        """The accuracy of `predict(X, offset)`."""
        from sklearn.metrics import accuracy_score  # Slow to import.

        refuse_reordered(X=X, y=y, sample_weight=sample_weight)
        return float(accuracy_score(y, self.predict(X, offset), sample_weight=sample_weight))

    def staged_decision_function(self, X: Any, offset: Any = None) -> Iterator[Floats]:
        return map(self._margins, self._staged_raw_scores(X, offset))

    def staged_predict_proba(self, X: Any, offset: Any = None) -> Iterator[Floats]:
        return map(self._shares, self._staged_raw_scores(X, offset))

    def staged_predict(self, X: Any, offset: Any = None) -> Iterator[Array]:
        """The predictions after each round."""
        return map(self._labels, self.staged_predict_proba(X, offset))


@dataclass(eq=False, repr=False, kw_only=True)
class GradientBoostingRegressor(GradientBoosting, TreeRegressor):
    """Gradient-boosted trees for numbers. Takes `BoostingParameters`, and:

    loss : a name or a function
        "squared_error", "absolute_error", "huber", "quantile", "poisson", "gamma" or "tweedie"; or
        `loss(y, raw)`, which returns gradients and hessians.
    quantile, huber_delta, tweedie_power : float
        For the loss of that name. `huber_delta` is by default 1.345 robust deviations of y.
    """

    _parameter_constraints: ClassVar = {
        **BOOSTING_CONSTRAINTS,
        "loss": [StrOptions(set(REGRESSION_LOSSES)), callable],
        "quantile": [Interval(Real, 0, 1, closed="neither"), None],
        "huber_delta": [Interval(Real, 0, np.inf, closed="neither"), None],
        "tweedie_power": [Interval(Real, 1, 2, closed="neither"), None],
    }

    loss: Any = "squared_error"
    quantile: float | None = None
    huber_delta: float | None = None
    tweedie_power: float | None = None

    def _objective(self, table: TrainingTable) -> Objective:
        for kind in REGRESSION_LOSSES.values():
            name = kind.parameter_name
            if name and getattr(self, name) is not None and self.loss != kind.name:
                raise ValueError(f"{name} is only for loss={kind.name!r}")
        if callable(self.loss):
            return OwnRegression(function=self.loss)
        kind = REGRESSION_LOSSES[self.loss]
        given = getattr(self, kind.parameter_name) if kind.parameter_name else None
        return kind.for_targets(given, table.targets[:, 0], table.weights)

    def _predictions(self, raw: Floats) -> Floats:
        return squeezed(inverse_link(self.ensemble_.link, raw))

    def predict(self, X: Any, offset: Any = None) -> Floats:
        """One number for each row. `offset` is added to the raw score, as it was at fit."""
        return self._predictions(self._raw_scores(X, offset))

    def score(self, X: Any, y: Any, sample_weight: Any = None, offset: Any = None) -> float:
        """The R² of `predict(X, offset)`."""
        from sklearn.metrics import r2_score  # Slow to import.

        refuse_reordered(X=X, y=y, sample_weight=sample_weight)
        return float(r2_score(y, self.predict(X, offset), sample_weight=sample_weight))

    def staged_predict(self, X: Any, offset: Any = None) -> Iterator[Floats]:
        """The predictions after each round."""
        return map(self._predictions, self._staged_raw_scores(X, offset))
