"""Stacking: a final estimator fitted on the members' held-out predictions."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from sklearn import ensemble, get_config
from sklearn.base import ClassifierMixin, RegressorMixin, clone, is_classifier
from sklearn.model_selection import check_cv, cross_val_predict
from sklearn.utils.metadata_routing import process_routing
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from quickwood.estimators.bagged import Bagged
from quickwood.estimators.committee import Committee, Members
from quickwood.grow.boost.objective import regression_loss, tame_range
from quickwood.runtime.arrays import Array, Floats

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


def _without_wild_targets(y: Array, weighted: dict[str, Any]) -> dict[str, Any]:
    """No member predicts a lone wild target once it is held out, so a least-squares final
    estimator would spread it over every row through its intercept."""
    targets = np.asarray(y, np.float64)
    if (tame := tame_range(regression_loss("squared_error"), targets)) is None:
        return weighted
    is_tame = (tame[0] <= targets) & (targets <= tame[1])
    return {"sample_weight": is_tame * np.asarray(weighted.get("sample_weight", 1.0))}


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
    n_jobs: int | None = None
    passthrough: bool = False
    verbose: int = 0
    random_state: Any = None

    def fit(self, X: Any, y: Any, sample_weight: Any = None, **fit_params: Any) -> Self:
        """Fit the members on the whole table, and the final estimator on held-out predictions."""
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
        folds: list[Any] = []  # Drawn once, so that all members have the same.
        members, predictions = [], []
        for (name, given), method in zip(named, engine.stack_method_, strict=True):
            member, held_out = self._fit_member(given, method, X, y, params[name])
            if held_out is None:
                folds = folds or list(
                    check_cv(self.cv, y, classifier=is_classifier(self)).split(X, y)
                )
                options = {"n_jobs": engine.n_jobs, "verbose": self.verbose, "params": params[name]}
                held_out = cross_val_predict(given, X, y, cv=folds, method=method, **options)
            members.append(member)
            predictions.append(held_out)
        final = self._seeded(engine.final_estimator_, len(named))
        if self.final_estimator is None and not is_classifier(self):
            weighted = _without_wild_targets(y, weighted)
        final.fit(engine._concatenate_predictions(X, predictions), y, **weighted)
        return self._adopt(
            X,
            members,
            final_estimator_=final,
            stack_method_=engine.stack_method_,
            member_widths_=engine._n_feature_outs,
            **state,
        )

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
        self, given: Any, method: str, X: Any, y: Array, params: dict[str, Any]
    ) -> tuple[Any, Array | None]:
        """The fitted member, and its held-out predictions if they need no cross-validation."""
        if self.cv == "prefit":
            check_is_fitted(given)
            return given, getattr(given, method)(X)
        member = clone(given)
        # Folds that the user chose may keep groups or times apart, as bags do not.
        is_bagged = self.cv is None and isinstance(member, Bagged) and member.bootstrap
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
class StackingClassifier(ClassifierMixin, Stacking):
    """scikit-learn's stacking. With no `estimators`: a forest, extra trees and a booster.

    Unless `cv` is given, bagged members give their out-of-bag predictions in place of refits.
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


class StackingRegressor(RegressorMixin, Stacking):
    """Like `StackingClassifier`, for numbers."""

    _engine = ensemble.StackingRegressor
