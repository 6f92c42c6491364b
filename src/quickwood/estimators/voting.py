"""Voting among estimators of any kind."""

from typing import Any, Self

import numpy as np
from sklearn.utils.metaestimators import available_if

from quickwood.data.pairing import refuse_reordered
from quickwood.estimators.base import Classifier, Regressor
from quickwood.estimators.committee import FIT_PARAMS, Committee
from quickwood.estimators.declarations import ARRAY, BOOL, estimator, parameter, same_as
from quickwood.estimators.members import member_model
from quickwood.model.files.checks import check_model
from quickwood.model.fitted import Average, FittedModel
from quickwood.predict.answers import member_answer, members_input, predictions, probabilities
from quickwood.runtime.arrays import Array, Floats
from quickwood.runtime.docstrings import described


@estimator
class Voting(Committee):
    """Members that are fitted apart, and averaged."""

    _bodies = (Average,)

    weights: Any = parameter(
        "How much each of `estimators` counts; by default all the same.", ARRAY, None, default=None
    )
    verbose: int = same_as(Committee, "verbose", default=False)

    @described(fit_params=FIT_PARAMS)
    def fit(self, X: Any, y: Any, sample_weight: Any = None, **fit_params: Any) -> Self:
        """Fit every member on the whole table.

        Returns
        -------
        self
        """
        from sklearn.ensemble import VotingClassifier, VotingRegressor  # Slow to import.

        refuse_reordered(X=X, y=y, sample_weight=sample_weight, **fit_params)
        if sample_weight is not None:
            fit_params["sample_weight"] = sample_weight
        named = [(n, self._seeded(one, at)) for at, (n, one) in enumerate(self._checked_members())]
        y, classes = self._read_target(y, sample_weight)
        fitter = (VotingClassifier if classes else VotingRegressor)(
            named, weights=self.weights, n_jobs=self._fits_at_once(), verbose=self.verbose
        )
        members = fitter.fit(X, y, **fit_params).estimators_
        return self._adopt(X, classes, self._average(list(map(member_model, members))), members)

    def _is_vote(self) -> bool:
        return False

    def _average(self, members: Any) -> Average:
        weights = self.weights
        if weights is not None:
            pairs = zip(weights, self._named_members(), strict=True)
            weights = [weight for weight, (_, member) in pairs if member != "drop"]
        return Average(members, weights, self._is_vote())

    def _current_model(self) -> FittedModel:
        """The model under the present `weights` and `voting`, which may change after the fit."""
        model = super()._current_model()
        return model.replace(body=self._average(model.members))

    def _check_model(self) -> None:
        super()._check_model()
        check_model(self._current_model())

    @described()
    def predict(self, X: Any) -> Array:
        """Predict the class with the most weight, or the weighted mean of the members' numbers.

        Returns
        -------
        predictions : array of shape (rows,)
        """
        return predictions(self._current_model(), X, self.n_jobs)

    @described()
    def transform(self, X: Any) -> Array:
        """Put the members' predictions side by side.

        Returns
        -------
        answers : array of shape (rows, members)
            Numbers or class numbers. Soft voting gives each member's probabilities instead.
        """
        X = members_input(self._model, X, self.n_jobs)
        is_soft = self._task.has_classes and not self._is_vote()
        method = "predict_proba" if is_soft else "predict"
        answers = np.array([member_answer(member, method, X) for member in self._model.members])
        if not is_soft:
            return answers.T
        return np.hstack(list(answers)) if self._parameter("flatten_transform") else answers

    def _widths(self) -> list[int | None]:
        if not self._task.has_classes or self._is_vote():
            return [None] * len(self._members)
        if not self._parameter("flatten_transform"):
            raise ValueError("get_feature_names_out needs flatten_transform=True for soft voting")
        return [len(self._model.classes[0])] * len(self._members)


@estimator
class VotingClassifier(Voting, Classifier):
    """A vote among classifiers, or the mean of their probabilities.

    Examples
    --------
    >>> import quickwood as qw
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.naive_bayes import GaussianNB
    >>> X, y = load_iris(return_X_y=True)
    >>> members = [("forest", qw.RandomForestClassifier(20)), ("bayes", GaussianNB())]
    >>> qw.VotingClassifier(members, voting="soft", random_state=0).fit(X, y).predict(X[[0, 140]])
    array([0, 2])
    """

    voting: str = parameter(
        '"hard" counts votes, and gives no probabilities; "soft" averages probabilities. "auto" is '
        "soft for the default members, and hard, as in scikit-learn, for those that are given.",
        "auto", "hard", "soft", default="auto",
    )  # fmt: skip
    flatten_transform: bool = parameter(
        "Whether, with soft voting, `transform` gives (rows, members x classes) rather than "
        "(members, rows, classes).",
        BOOL, default=True,
    )  # fmt: skip

    def _is_vote(self) -> bool:
        return self.estimators is not None if self.voting == "auto" else self.voting == "hard"

    def _spell_out_members(self) -> None:
        self.voting = "soft" if self.voting == "auto" and self.estimators is None else self.voting
        super()._spell_out_members()

    @available_if(lambda self: not self._is_vote())  # type: ignore[untyped-decorator]
    @described()
    def predict_proba(self, X: Any) -> Floats:
        """Average the members' probabilities. Hard voting lacks this method.

        Returns
        -------
        probabilities : array of shape (rows, classes)
        """
        return probabilities(self._current_model(), X, self.n_jobs)


@estimator
class VotingRegressor(Voting, Regressor):
    """The weighted mean of several regressors.

    Examples
    --------
    >>> import quickwood as qw
    >>> from sklearn.linear_model import LinearRegression
    >>> members = [("tree", qw.DecisionTreeRegressor()), ("line", LinearRegression())]
    >>> qw.VotingRegressor(members).fit([[0], [1], [2]], [0, 10, 20]).predict([[4]])
    array([30.])
    """
