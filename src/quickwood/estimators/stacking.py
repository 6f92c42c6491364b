"""Stacking: a final estimator fitted on the members' held-out predictions."""

from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn import ensemble, get_config
from sklearn.base import clone, is_classifier
from sklearn.model_selection import check_cv, cross_val_predict
from sklearn.utils import _safe_indexing
from sklearn.utils.metadata_routing import process_routing
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from quickwood.backends.large_targets import ordinary_range
from quickwood.data.pairing import refuse_reordered
from quickwood.data.training import training_table
from quickwood.estimators.bagged import Bagged
from quickwood.estimators.base import ScoredClassifier, ScoredRegressor, draw_seeds
from quickwood.estimators.committee import Committee, Members
from quickwood.runtime.arrays import Array, Floats, Ints
from quickwood.selection.splits import Fold, Splitter, plan_splits

# A member with so few trees that more rows than this are in every bag is cross-validated instead.
_MOST_UNSCORED = 0.01


def _out_of_bag_fit(member: Any, X: Any, y: Array, params: dict[str, Any]) -> Floats | None:
    """Fit a bagged member, and return its out-of-bag predictions if enough rows have one."""
    member.oob_score = member.oob_score or True
    member.fit(X, y, **params)
    held_out = member.oob_decision_function_ if is_classifier(member) else member.oob_prediction_
    is_missing = np.isnan(held_out)
    kept = getattr(member, "kept_rows_", slice(None))
    if is_missing[kept].mean() > _MOST_UNSCORED:
        return None
    return np.where(is_missing, np.nanmean(held_out, axis=0), held_out)


def _plain_average(
    members: list[Any], X: Any, y: Floats, weights: Any, held_out: list[Array]
) -> Floats:
    """Targets that make the final estimator an average of the members, which keeps the total.

    No member predicts a huge target once it is held out, so such rows would decide the members'
    weights by chance. Instead a member counts for less the further it is from the total.
    """
    shortfalls = np.array([np.average(y - one.predict(X), weights=weights) for one in members])
    shares = 1 / ((shortfalls / np.average(np.abs(y), weights=weights)) ** 2 + 0.01**2)
    return np.average(held_out, 0, shares) + np.average(shortfalls, weights=shares)


def _final_has(method: str) -> Any:
    def check(self: Any) -> bool:
        return self.final_estimator is None or hasattr(self.final_estimator, method)

    return available_if(check)


@dataclass(eq=False, repr=False, kw_only=True)
class Stacking(Committee):
    _bootstraps_extra_trees = True

    estimators: Members | None = field(default=None, kw_only=False)
    final_estimator: Any = field(default=None, kw_only=False)
    cv: Any = None
    validation: str = "auto"
    n_jobs: int | None = None
    passthrough: bool = False
    verbose: int = 0
    random_state: Any = None

    def fit(self, X: Any, y: Any, sample_weight: Any = None, **fit_params: Any) -> Self:
        """Fit the members on the whole table, and the final estimator on held-out predictions."""
        refuse_reordered(X=X, y=y, sample_weight=sample_weight, **fit_params)
        engine = self._engine_to_fit()
        engine._validate_final_estimator()
        y, state = self._checked_target(y, sample_weight), {}
        if is_classifier(self):
            engine.classes_, y = np.unique(y, return_inverse=True)
            state["classes_"] = engine.classes_
        weighted = {} if sample_weight is None else {"sample_weight": sample_weight}
        named = [(name, member) for name, member in engine.estimators if member != "drop"]
        params = self._member_params(engine, [name for name, _ in named], weighted | fit_params)
        engine.stack_method_ = [engine._method_name(*pair, engine.stack_method) for pair in named]
        folds, judged = self._folds(X, y)
        members, predictions = [], []
        for (name, given), method in zip(named, engine.stack_method_, strict=True):
            member, held_out = self._fit_member(given, method, X, y, params[name], judged is None)
            if held_out is None:
                options = {"n_jobs": engine.n_jobs, "verbose": self.verbose, "params": params[name]}
                held_out = cross_val_predict(given, X, y, cv=folds, method=method, **options)
            members.append(member)
            predictions.append(held_out)
        final = self._seeded(engine.final_estimator_, len(named))
        stacked = engine._concatenate_predictions(X, predictions)
        if self.final_estimator is None and not is_classifier(self) and ordinary_range(y):
            y = _plain_average(members, X, y, sample_weight, predictions)
        if judged is not None:
            stacked, y = _safe_indexing(stacked, judged), y[judged]
            weighted = {name: np.asarray(values)[judged] for name, values in weighted.items()}
        final.fit(stacked, y, **weighted)
        return self._adopt(
            X,
            members,
            final_estimator_=final,
            stack_method_=engine.stack_method_,
            member_widths_=engine._n_feature_outs,
            **state,
        )

    def _splitter(self, X: Any, y: Array) -> Splitter:
        try:
            table = training_table(X, y, classify=is_classifier(self), n_jobs=self.n_jobs)
        except (TypeError, ValueError):
            # Members may read what is no table to us, such as documents. Then only y is studied.
            positions = np.arange(len(y), dtype=np.float64)[:, None]
            table = training_table(positions, y, classify=is_classifier(self))
        return plan_splits(table, self.validation)

    def _folds(self, X: Any, y: Array) -> tuple[list[Any], Ints | None]:
        """Folds that hold out each row once, and the rows that they judge fairly, if not all."""
        if self.cv == "prefit":
            return [], None
        if self.cv is None or isinstance(self.cv, Integral):
            splitter = self._splitter(X, y)
            # Given members on independent rows get scikit-learn's folds, and so its results.
            if self.estimators is None or splitter.kind == "latest" or splitter.copies is not None:
                folds = splitter.folds(int(self.cv or 5), draw_seeds(self.random_state or 0, 1)[0])
                if not folds:
                    raise ValueError(f"Stacking cannot split {len(y)} sample(s) into folds")
                judged = np.sort(np.concatenate([fold.held_out for fold in folds]))
                if len(judged) == len(y):
                    return folds, None
                rest = Fold(folds[0].train, np.setdiff1d(np.arange(len(y)), judged))
                return [*folds, rest], judged
        return list(check_cv(self.cv, y, classifier=is_classifier(self)).split(X, y)), None

    def _member_params(
        self, engine: Any, names: list[str], given: dict[str, Any]
    ) -> dict[str, Any]:
        if get_config()["enable_metadata_routing"]:
            routed = process_routing(engine, "fit", **given)
            return {name: routed[name]["fit"] for name in names}
        if others := set(given) - {"sample_weight"}:
            raise ValueError(f"Passing {sorted(others)} to fit needs enable_metadata_routing=True")
        return dict.fromkeys(names, given)

    def _fit_member(
        self, given: Any, method: str, X: Any, y: Array, params: dict[str, Any], may_bag: bool
    ) -> tuple[Any, Array | None]:
        """The fitted member, and its held-out predictions if they need no cross-validation."""
        if self.cv == "prefit":
            check_is_fitted(given)
            return given, getattr(given, method)(X)
        member = clone(given)
        # Folds that the user chose may keep groups or times apart, as bags do not.
        is_bagged = may_bag and self.cv is None and isinstance(member, Bagged) and member.bootstrap
        if is_bagged and method == ("predict_proba" if is_classifier(member) else "predict"):
            return member, _out_of_bag_fit(member, X, y, params)
        return member.fit(X, y, **params), None

    def _takes_encoded(self) -> bool:
        return not self.passthrough and super()._takes_encoded()

    def _fitted_engine(self) -> Any:
        engine = super()._fitted_engine()
        engine._n_feature_outs = self.member_widths_
        return engine


@dataclass(eq=False, repr=False, kw_only=True)
class StackingClassifier(ScoredClassifier, Stacking):
    """scikit-learn's stacking. With no `estimators`: a forest, extra trees and a booster.

    Unless `cv` is given, bagged members give their out-of-bag predictions in place of refits.
    `validation` is as for the boosters: rows in time order are predicted from earlier ones.
    `random_state` seeds the members that have no seed.
    """

    _engine = ensemble.StackingClassifier

    stack_method: str = "auto"

    @_final_has("predict_proba")  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Any) -> Floats:
        return self._fitted_engine().predict_proba(self._for_members(X))

    @_final_has("decision_function")  # type: ignore[untyped-decorator]
    def decision_function(self, X: Any) -> Floats:
        return self._fitted_engine().decision_function(self._for_members(X))


class StackingRegressor(ScoredRegressor, Stacking):
    """Like `StackingClassifier`, for numbers."""

    _engine = ensemble.StackingRegressor
