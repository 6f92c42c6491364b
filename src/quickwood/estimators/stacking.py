"""Stacking: a final estimator fitted on the members' held-out predictions."""

from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn import get_config
from sklearn.base import clone, is_classifier
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.model_selection import check_cv, cross_val_predict
from sklearn.utils import _safe_indexing
from sklearn.utils.metadata_routing import MethodMapping, process_routing
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from quickwood.backends.large_targets import ordinary_range
from quickwood.data.pairing import refuse_reordered
from quickwood.data.training import check_shape, training_table
from quickwood.estimators.bagging import Bagging
from quickwood.estimators.base import Classifier, Regressor, draw_seeds
from quickwood.estimators.boosting_base import GradientBoosting
from quickwood.estimators.committee import FIT_PARAMS, Committee
from quickwood.estimators.declarations import (
    BOOL,
    ITERABLE,
    estimator,
    having,
    parameter,
    whole,
)
from quickwood.estimators.forest import Forest
from quickwood.estimators.members import member_model
from quickwood.estimators.saving import estimator_of
from quickwood.model.files.container import require
from quickwood.model.fitted import Stack
from quickwood.predict import answers
from quickwood.runtime.arrays import Array, Floats, Ints
from quickwood.runtime.docstrings import described
from quickwood.selection.splits import VALIDATIONS, Fold, Splitter, plan_splits

# A member with so few trees that more rows than this are in every bag is cross-validated instead.
_MOST_UNSCORED = 0.01
_CLOSE_TOTAL = 0.01


def _out_of_bag_fit(member: Any, X: Any, y: Array, params: dict[str, Any]) -> Floats | None:
    """Fit a bagged member, and return its out-of-bag predictions if enough rows have one."""
    member.oob_score = member.oob_score or True
    member.fit(X, y, **params)
    held_out = member.oob_decision_function_ if is_classifier(member) else member.oob_prediction_
    is_missing = np.isnan(held_out)
    kept = member._model.records.get("kept_rows_", slice(None))
    if is_missing[kept].mean() > _MOST_UNSCORED:
        return None
    return np.where(is_missing, np.nanmean(held_out, axis=0), held_out)


def _plain_average(
    members: list[Any], X: Any, y: Floats, weights: Any, ordinary: tuple[float, float]
) -> tuple[Floats, float]:
    """The coefficients and intercept of an average of the members that keeps the total.

    No member predicts a huge target once it is held out, so such rows would decide the members'
    weights by chance. Instead a member counts for less the further it is from the total.
    """
    fitted = np.array([one.predict(X) for one in members])
    shortfalls = np.average(y - fitted, 1, weights) / np.average(np.abs(y), weights=weights)
    shares = 1 / (shortfalls**2 + _CLOSE_TOTAL**2)
    # A default booster keeps the excess apart, where other models spill it over similar rows.
    is_tuned = [isinstance(m, GradientBoosting) and m.n_estimators == "auto" for m in members]
    if (keeps_apart := is_tuned & (np.abs(shortfalls) < _CLOSE_TOTAL)).any():
        shares *= keeps_apart
    # What the total still lacks is made up by a stretch about the mean of the ordinary rows.
    typical = np.average(y.clip(*ordinary), weights=weights)
    found = np.average(np.average(fitted, 0, shares), weights=weights)
    stretch = (np.average(y, weights=weights) - typical) / ((found - typical) or np.inf)
    stretch = np.clip(stretch, 0.5, 2)
    return stretch * shares / shares.sum(), typical * (1 - stretch)


def _final_has(method: str) -> Any:
    def check(self: Any) -> bool:
        return self.final_estimator is None or hasattr(self.final_estimator, method)

    return available_if(check)


@estimator
class Stacking(Committee):
    """A final estimator, fitted on the members' held-out predictions."""

    _bodies = (Stack,)
    _bootstraps_extra_trees = True

    final_estimator: Any = parameter(
        "What combines the members; by default a `LogisticRegression` or a `RidgeCV`.",
        having("estimator", "fit"), None, default=None, kw_only=False,
    )  # fmt: skip
    cv: Any = parameter(
        "The folds that give held-out predictions, or their number. With None there are five, and "
        'bagged members give their out-of-bag predictions instead. With "prefit" the members are '
        "already fitted, and predict the table as they are.",
        whole(2), having("splitter", "split", "get_n_splits"), ITERABLE, "prefit", None,
        default=None,
    )  # fmt: skip
    validation: str = parameter(
        'Whether a fold is predicted from random rows or from earlier ones. "auto" takes earlier '
        "ones if the rows are in time order.",
        *VALIDATIONS, default="auto",
    )  # fmt: skip
    passthrough: bool = parameter(
        "Whether the final estimator also gets the table's own columns.", BOOL, default=False
    )

    @described(fit_params=FIT_PARAMS)
    def fit(self, X: Any, y: Any, sample_weight: Any = None, **fit_params: Any) -> Self:
        """Fit the members on the whole table, and the final estimator on held-out predictions.

        Returns
        -------
        self
        """
        refuse_reordered(X=X, y=y, sample_weight=sample_weight, **fit_params)
        named = self._members_to_fit()
        final = self._seeded(self._unfitted_final(), len(named))
        y, classes = self._read_target(y, sample_weight)
        weighted = {} if sample_weight is None else {"sample_weight": sample_weight}
        params = self._member_params([name for name, _ in named], weighted | fit_params)
        methods = [self._method_of(*pair) for pair in named]
        folds, judged = self._folds(X, y)
        options = {"cv": folds, "n_jobs": self._fits_at_once(), "verbose": self.verbose}
        members, predictions = [], []
        for (name, given), method in zip(named, methods, strict=True):
            member, held_out = self._fit_member(given, method, X, y, params[name], judged is None)
            if held_out is None:
                held_out = cross_val_predict(
                    given, X, y, method=method, params=params[name], **options
                )
            members.append(member)
            predictions.append(held_out)
        columns = answers.answer_columns(predictions, methods, sum(map(len, classes)))
        stacked = answers.side_by_side(columns, X, self.passthrough)
        if judged is not None:
            stacked = _safe_indexing(stacked, judged)
            weighted = {name: np.asarray(values)[judged] for name, values in weighted.items()}
        final.fit(stacked, y if judged is None else y[judged], **weighted)
        if self.final_estimator is None and not classes and (ordinary := ordinary_range(y)):
            # Set, not fitted: the least share for a member that spills a huge target would show.
            shares, final.intercept_ = _plain_average(members, X, y, sample_weight, ordinary)
            final.coef_ = np.pad(shares, (0, len(final.coef_) - len(shares)))
        models, widths = list(map(member_model, members)), [part.shape[1] for part in columns]
        body = Stack(models, member_model(final), methods, widths, bool(self.passthrough))
        return self._adopt(X, classes, body, members)

    def _members_to_fit(self) -> list[tuple[str, Any]]:
        """The members that are not dropped, with seeds unless they are fitted already."""
        named = [
            (name, member if self.cv == "prefit" else self._seeded(member, number))
            for number, (name, member) in enumerate(self._checked_members())
            if member != "drop"
        ]
        if not self._task.has_classes:  # A classifier may stack regressors, but not the reverse.
            for name, member in named:
                self._require_own_task(member, f"The estimator {name!r}")
        return named

    def _unfitted_final(self) -> Any:
        if self.final_estimator is None:
            return LogisticRegression() if self._task.has_classes else RidgeCV()
        self._require_own_task(self.final_estimator, "final_estimator")
        return clone(self.final_estimator)

    def _method_of(self, name: str, member: Any) -> str:
        wanted = self._parameter("stack_method") or "predict"
        choices = (
            ("predict_proba", "decision_function", "predict") if wanted == "auto" else [wanted]
        )
        for method in choices:
            if hasattr(member, method):
                return method
        raise ValueError(f"The estimator {name!r} does not implement the method {choices[-1]}")

    def _splitter(self, X: Any, y: Array) -> Splitter:
        if len(getattr(X, "shape", ())) == 2:
            check_shape(*X.shape)
        try:
            table = training_table(X, y, classify=self._task.has_classes, n_jobs=self.n_jobs)
        except (TypeError, ValueError):
            # Members may read what is no table to us, such as documents. Then only y is studied.
            positions = np.arange(len(y), dtype=np.float64)[:, None]
            table = training_table(positions, y, classify=self._task.has_classes)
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
                if splitter.essential is not None:
                    # The final estimator must meet every class, even one that no fold holds out.
                    is_unmet = ~np.isin(splitter.essential, splitter.essential[judged])
                    judged = np.union1d(judged, np.flatnonzero(is_unmet))
                return [*folds, rest], judged
        return list(check_cv(self.cv, y, classifier=self._task.has_classes).split(X, y)), None

    def _member_params(self, names: list[str], given: dict[str, Any]) -> dict[str, Any]:
        if get_config()["enable_metadata_routing"]:
            routed = process_routing(self, "fit", **given)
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
        is_bagged = may_bag and self.cv is None and isinstance(member, Forest | Bagging)
        is_bagged = is_bagged and member.bootstrap
        if is_bagged and method == ("predict_proba" if is_classifier(member) else "predict"):
            return member, _out_of_bag_fit(member, X, y, params)
        return member.fit(X, y, **params), None

    @property
    def _stack(self) -> Stack:
        assert isinstance(self._model.body, Stack)
        return self._model.body

    def _check_model(self) -> None:
        super()._check_model()
        for member, method in zip(self._stack.members, self._stack.methods, strict=True):
            require(answers.offers(member, method), "a member lacks the method that stacking calls")

    def _widths(self) -> list[int | None]:
        return [None if width == 1 else width for width in self._stack.widths]

    @property
    def final_estimator_(self) -> Any:
        """The fitted final estimator."""
        return estimator_of(self._stack.final)

    @property
    def stack_method_(self) -> list[str]:
        """The name of the method that is called on each member."""
        return list(self._stack.methods)

    @described()
    def transform(self, X: Any) -> Array:
        """Put the members' predictions side by side, as the final estimator gets them.

        Returns
        -------
        answers : array of shape (rows, columns)
            `get_feature_names_out` names the columns.
        """
        X = answers.members_input(self._model, X, self.n_jobs)
        return answers.stacked(self._model, self._stack, X)

    @described(predict_params=("keywords", "Passed to the final estimator's `predict`."))
    def predict(self, X: Any, **predict_params: Any) -> Array:
        """Predict by the final estimator, from the members' predictions.

        Returns
        -------
        predictions : array of shape (rows,)
        """
        if not predict_params:
            return super().predict(X)
        if get_config()["enable_metadata_routing"]:
            routed = process_routing(self, "predict", **predict_params)
            predict_params = routed["final_estimator_"]["predict"]
        inputs = answers.members_input(self._model, X, self.n_jobs)
        inputs = answers.stacked(self._model, self._stack, inputs)
        return answers.labelled(
            self._model, self.final_estimator_.predict(inputs, **predict_params)
        )

    def get_metadata_routing(self) -> Any:
        """Say where the arguments of `fit` and `predict` go, for scikit-learn's routing."""
        mapping = MethodMapping().add(caller="predict", callee="predict")
        router = super().get_metadata_routing()
        return router.add(final_estimator_=self.final_estimator, method_mapping=mapping)


@estimator
class StackingClassifier(Stacking, Classifier):
    """A classifier of the held-out predictions of other estimators.

    Examples
    --------
    >>> import quickwood as qw
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> members = [("forest", qw.RandomForestClassifier()), ("tree", qw.DecisionTreeClassifier())]
    >>> stack = qw.StackingClassifier(members, random_state=0).fit(X, y)
    >>> stack.transform(X).shape, stack.stack_method_
    ((150, 6), ['predict_proba', 'predict_proba'])
    """

    stack_method: str = parameter(
        'The method that is called on each member. "auto" takes the first of these that it has.',
        "predict_proba", "decision_function", "predict", "auto", default="auto",
    )  # fmt: skip

    predict_proba = _final_has("predict_proba")(Classifier.predict_proba)

    @_final_has("decision_function")  # type: ignore[untyped-decorator]
    @described()
    def decision_function(self, X: Any) -> Floats:
        """Give the final estimator's decision function, if it has one.

        Returns
        -------
        scores : array of shape (rows,) or (rows, classes)
        """
        return answers.margins(self._model, X, self.n_jobs)


@estimator
class StackingRegressor(Stacking, Regressor):
    """A regressor of the held-out predictions of other regressors.

    Examples
    --------
    >>> import quickwood as qw
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import LinearRegression
    >>> X, y = load_diabetes(return_X_y=True)
    >>> members = [("forest", qw.RandomForestRegressor(30)), ("line", LinearRegression())]
    >>> stack = qw.StackingRegressor(members, random_state=0).fit(X[:300], y[:300])
    >>> stack.score(X[300:], y[300:]) > 0.4
    True
    """
