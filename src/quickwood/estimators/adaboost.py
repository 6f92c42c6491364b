"""AdaBoost of trees, or of any estimator."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
from sklearn.callback import CallbackSupportMixin

from quickwood.data.training import TrainingTable
from quickwood.estimators.any_estimator import OfAnyEstimator
from quickwood.estimators.base import Classifier, Regressor, draw_seeds
from quickwood.estimators.callbacks import watched, watcher_of
from quickwood.estimators.declarations import (
    BOOL,
    COUNT,
    NOT_NEGATIVE,
    POSITIVE,
    Recorded,
    estimator,
    parameter,
    same_as,
)
from quickwood.estimators.members import fit_member, foreign_data, member_model, member_trees
from quickwood.grow import adaboost
from quickwood.model.ensemble import Ensemble
from quickwood.model.files.checks import require_numbers
from quickwood.model.files.container import require
from quickwood.model.fitted import Body, FittedModel, WeightedRounds
from quickwood.predict import answers
from quickwood.predict.leaves import first_leaves
from quickwood.predict.links import vote_scores
from quickwood.predict.scores import apply, weighted_median
from quickwood.runtime.arrays import Array, Floats
from quickwood.runtime.docstrings import described

# Up to here every threshold is tried. Above, the forests' search costs no accuracy and is quicker.
EXACT_ROWS = 20_000


@estimator
class AdaBoost(CallbackSupportMixin, OfAnyEstimator):
    """Members that are fitted in turn, each weighting the rows that the last one got wrong."""

    _bodies = (Ensemble, WeightedRounds)

    n_estimators: int = parameter(
        "The most rounds. Boosting stops sooner at one that is perfect, or no better than chance.",
        COUNT, default=50,
    )  # fmt: skip
    learning_rate: float = parameter("Multiplies each round's weight.", POSITIVE, default=1.0)
    resample: bool = parameter(
        "Whether each round is fitted on rows drawn by their weights, not on the weighted rows.",
        BOOL, default=False,
    )  # fmt: skip
    tol: float | None = parameter(
        "Stop once the training error, the share misclassified or 1 - R², is at most this.",
        NOT_NEGATIVE, None, default=None,
    )  # fmt: skip

    estimator_weights_ = Recorded("The weight of each of `n_estimators` rounds; 0 if not reached.")
    estimator_errors_ = Recorded("The weighted error of each round; 1 if it was not reached.")

    @watched
    @described()
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit members in turn, each weighting the rows that the last one got wrong.

        Returns
        -------
        self
        """
        self._check_parameters()
        if self._is_foreign():
            return self._fit_foreign(X, y, sample_weight)
        tree = self._tree()
        table = tree._read_table(X, y, sample_weight)
        best = "exact" if len(table.weights) <= EXACT_ROWS else "cells"
        splitter = best if tree.splitter == "best" else "random"
        learner = adaboost.TreeLearner(table, tree._rules(table, splitter, table.matrix.shape[1]))

        def body_of(weights: Floats) -> tuple[Body, dict[str, Any]]:
            ensemble = learner.ensemble(weights)
            if not table.classes:
                return ensemble, {}
            shares = ensemble.trees.values[ensemble.trees.leaf_value]
            return adaboost.as_sum_of_votes(ensemble), {"leaf_shares_": shares}

        return self._hold(self._boost(learner, table, body_of))

    def _fit_foreign(self, X: Any, y: Any, sample_weight: Any) -> Self:
        X, y, table = foreign_data(self, X, y, sample_weight)
        members = []

        def learner(weights: Floats, seed: int) -> Array:
            members.append(fit_member(self.estimator, X, y, weights, seed))
            return answers.round_answer(member_model(members[-1]), X, table.classes)

        def body_of(weights: Floats) -> tuple[Body, dict[str, Any]]:
            return WeightedRounds(list(map(member_model, members[: len(weights)])), weights), {}

        model = self._boost(learner, table, body_of)
        return self._hold(model, members[: len(model.members)])

    def _boost(
        self, learner: adaboost.Learner, table: TrainingTable,
        body_of: Callable[[Floats], tuple[Body, dict[str, Any]]],
    ) -> FittedModel:  # fmt: skip
        """Run the rounds. `body_of` makes the model's body and records from their weights."""
        target = table.targets[:, 0]
        rounds = adaboost.boost(
            learner,
            target,
            table.weights,
            draw_seeds(self.random_state, self.n_estimators),
            loss=self._parameter("loss"),
            learning_rate=self.learning_rate,
            resample=self.resample,
        )
        training_error = adaboost.TrainingError(target, table.weights, sum(table.output_sizes))
        weights, errors, n_rounds = np.zeros(self.n_estimators), np.ones(self.n_estimators), 0

        def model_after(count: int) -> FittedModel:
            body, records = body_of(weights[:count].copy())
            is_reached = np.arange(self.n_estimators) < count
            records["estimator_weights_"] = np.where(is_reached, weights, 0.0)
            records["estimator_errors_"] = np.where(is_reached, errors, 1.0)
            return FittedModel(
                self._task, table.schema, body, table.classes, self._recipe(), records
            )

        with watcher_of(self).stage("boosting", self.n_estimators) as stage:
            for weight, error, predicted in rounds:
                task = stage.begin("round")  # Only now is it known that the round is kept.
                weights[n_rounds], errors[n_rounds] = weight, error
                n_rounds += 1
                stage.end(task, functools.partial(model_after, n_rounds))
                if stage.is_stopped or (
                    self.tol is not None and training_error.after(weight, predicted) <= self.tol
                ):
                    break
        return model_after(n_rounds)

    def _check_model(self) -> None:
        n_rounds = len(self.estimator_weights_)
        require(
            n_rounds >= len(self._members or self.ensemble_.trees.weight), "a round has no weight"
        )
        require_numbers("estimator_weights_", self.estimator_weights_, (n_rounds,))
        if self._model.has_trees and self._task.has_classes:
            shares, n_leaves = (
                self._model.records["leaf_shares_"],
                len(self.ensemble_.trees.leaf_value),
            )
            require_numbers("leaf_shares_", shares, (n_leaves, *map(len, self._model.classes)))
            require(shares.dtype == np.float64, "leaf_shares_ has the wrong type")
        else:
            require("leaf_shares_" not in self._model.records, "leaf_shares_ is out of place")

    @property
    def feature_importances_(self) -> Floats:
        """Each column's share of the fall in impurity, or the weighted mean of other members'."""
        if self._model.has_trees:
            return super().feature_importances_
        theirs = [member.feature_importances_ for member in self._members]
        return np.average(theirs, 0, self.estimator_weights_[: len(theirs)])

    def _round_answers(self, X: Any) -> Array:
        """Each round's class number or value, of shape (rows, rounds)."""
        model = self._model
        if not model.has_trees:
            return answers.round_answers(model, answers.members_input(model, X, None))
        rounds = member_trees(model)
        leaves = apply(model.ensemble, model.schema.encode(X)) + first_leaves(rounds)[:-1]
        return adaboost.leaf_answers(rounds.trees, self._task.has_classes)[leaves]

    def _staged_outputs(self, X: Any) -> Iterator[Floats]:
        raise NotImplementedError

    @described()
    def staged_predict(self, X: Any) -> Iterator[Array]:
        """Predict after each round.

        Yields
        ------
        predictions : array of shape (rows,)
        """
        return (self._task.decide(found, self._model.classes) for found in self._staged_outputs(X))

    @described()
    def staged_score(self, X: Any, y: Any, sample_weight: Any = None) -> Iterator[float]:
        """Measure the accuracy or R² after each round.

        Yields
        ------
        score : float
        """
        from sklearn.metrics import accuracy_score, r2_score  # Slow to import.

        metric = accuracy_score if self._task.has_classes else r2_score
        for predicted in self.staged_predict(X):
            yield metric(y, predicted, sample_weight=sample_weight)


@estimator
class AdaBoostClassifier(AdaBoost, Classifier):
    """AdaBoost for classes (SAMME), by default on trees of one split.

    Examples
    --------
    >>> import quickwood as qw
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> scores = list(qw.AdaBoostClassifier(n_estimators=5).fit(X, y).staged_score(X, y))
    >>> round(scores[0], 2), scores[-1] > 0.9
    (0.67, True)
    """

    _default_depth = 1

    def _raw_stages(self, chosen: Array) -> Iterator[Floats]:
        scores = vote_scores(self.n_classes_)
        total, raw = 0.0, np.zeros((len(chosen), scores.shape[1]))
        for weight, votes in zip(self.estimator_weights_, chosen.T, strict=False):
            raw += weight * scores[votes]
            total += weight
            yield raw / total

    def _staged_outputs(self, X: Any) -> Iterator[Floats]:
        stages = self._raw_stages(self._round_answers(X))
        return (answers.vote_shares(raw, self.n_classes_) for raw in stages)

    @described()
    def decision_function(self, X: Any) -> Floats:
        """Add up the weighted votes, as scikit-learn does.

        Returns
        -------
        scores : array of shape (rows, classes)
            Of shape (rows,) for two classes, and then positive for the second.
        """
        return answers.margins(self._model, X, None)

    @described()
    def staged_decision_function(self, X: Any) -> Iterator[Floats]:
        """Give `decision_function` after each round.

        Yields
        ------
        scores : array of shape (rows,) or (rows, classes)
        """
        return map(answers.vote_margins, self._raw_stages(self._round_answers(X)))

    @described()
    def staged_predict_proba(self, X: Any) -> Iterator[Floats]:
        """Predict each class's probability after each round.

        Yields
        ------
        probabilities : array of shape (rows, classes)
        """
        return self._staged_outputs(X)


@estimator
class AdaBoostRegressor(AdaBoost, Regressor):
    """AdaBoost for numbers (AdaBoost.R2), by default on trees of depth 3.

    Examples
    --------
    >>> import quickwood as qw
    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True)
    >>> qw.AdaBoostRegressor(n_estimators=20, random_state=0).fit(X, y).score(X, y) > 0.5
    True
    """

    _default_depth = 3

    loss: str = parameter(
        "How a row's error, as a share of the largest, raises its weight for the next round.",
        "linear", "square", "exponential", default="linear",
    )  # fmt: skip
    resample: bool = same_as(AdaBoost, "resample", default=True)

    def _staged_outputs(self, X: Any) -> Iterator[Floats]:
        values = self._round_answers(X)
        for n_rounds in range(1, values.shape[1] + 1):
            yield weighted_median(values[:, :n_rounds], self.estimator_weights_)[:, None]
