"""Voting among estimators of any kind."""

from dataclasses import dataclass, field
from typing import Any, Self

from sklearn import ensemble
from sklearn.utils.metaestimators import available_if

from quickwood.data.pairing import refuse_reordered
from quickwood.estimators.base import ScoredClassifier, ScoredRegressor
from quickwood.estimators.committee import Committee, Members
from quickwood.runtime.arrays import Floats


@dataclass(eq=False, repr=False, kw_only=True)
class Voting(Committee):
    estimators: Members | None = field(default=None, kw_only=False)
    weights: Any = None
    n_jobs: int | None = None
    verbose: int = False
    random_state: Any = None

    def fit(self, X: Any, y: Any, sample_weight: Any = None, **fit_params: Any) -> Self:
        """Fit every member on the whole table."""
        refuse_reordered(X=X, y=y, sample_weight=sample_weight, **fit_params)
        if sample_weight is not None:
            fit_params["sample_weight"] = sample_weight
        engine = self._engine_to_fit().fit(X, self._checked_target(y, sample_weight), **fit_params)
        state = {"classes_": engine.classes_} if hasattr(engine, "classes_") else {}
        return self._adopt(X, engine.estimators_, **state)


@dataclass(eq=False, repr=False, kw_only=True)
class VotingClassifier(ScoredClassifier, Voting):
    """scikit-learn's voting. With no `estimators`: a forest, extra trees and a booster.

    `voting="auto"` is "soft" for those, and "hard", as in scikit-learn, for `estimators` that are
    given. `random_state` seeds the members that have no seed.
    """

    _engine = ensemble.VotingClassifier

    voting: str = "auto"
    flatten_transform: bool = True

    def _vote_kind(self) -> str:
        if self.voting != "auto":
            return self.voting
        return "soft" if self.estimators is None else "hard"

    def _unfitted_engine(self) -> Any:
        engine = super()._unfitted_engine()
        engine.voting = self._vote_kind()
        return engine

    def _spell_out_members(self) -> None:
        self.voting = self._vote_kind()
        super()._spell_out_members()

    @available_if(lambda self: self._vote_kind() != "hard")  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Any) -> Floats:
        """The weighted mean of the members' probabilities."""
        return self._fitted_engine().predict_proba(self._for_members(X))


class VotingRegressor(ScoredRegressor, Voting):
    """The weighted mean of the members. With no `estimators`: a forest, extra trees and a booster.

    `random_state` seeds the members that have no seed.
    """

    _engine = ensemble.VotingRegressor
