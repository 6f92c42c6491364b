"""AdaBoost of trees, or of any estimator."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import is_classifier

from quickwood.data.training import TrainingTable
from quickwood.estimators.base import TreeClassifier, TreeRegressor, draw_seeds
from quickwood.estimators.members import aligned, fit_member, foreign_data
from quickwood.estimators.parameters import CONSTRAINTS
from quickwood.estimators.wrapping import Wrapping
from quickwood.grow import adaboost
from quickwood.model.ensemble import Ensemble
from quickwood.predict.leaves import first_leaves
from quickwood.predict.links import inverse_link
from quickwood.predict.scores import apply, predict_raw, weighted_median
from quickwood.runtime.arrays import Array, Floats

# Up to here every threshold is tried. Above, the forests' search costs no accuracy and is quicker.
EXACT_ROWS = 20_000


def _answers(member: Any, X: Any, classes: Array | None) -> Array:
    predicted = np.ravel(member.predict(X))
    return predicted if classes is None else np.searchsorted(classes, predicted)


@dataclass(eq=False, repr=False, kw_only=True)
class AdaBoost(Wrapping):
    """Beyond scikit-learn's parameters:

    resample : bool
        Fit each round on rows drawn by their weights, rather than on the weighted rows.
    tol : float or None
        Stop once the training error (the share misclassified, or 1 - R²) is at most this.
    """

    _parameter_constraints = CONSTRAINTS

    n_estimators: int = 50
    learning_rate: float = 1.0
    resample: bool = False
    tol: float | None = None
    random_state: Any = None

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit members in turn, each weighting the rows that the last one got wrong."""
        self._check_parameters()
        if self._is_foreign():
            return self._fit_foreign(X, y, sample_weight)
        tree = self._tree()
        table = tree._read_table(X, y, sample_weight)
        best = "exact" if len(table.weights) <= EXACT_ROWS else "cells"
        splitter = best if tree.splitter == "best" else "random"
        learner = adaboost.TreeLearner(table, tree._rules(table, splitter, table.matrix.shape[1]))
        n_rounds, state = self._boost(learner, table)
        ensemble = learner.ensemble(state["estimator_weights_"][:n_rounds].copy())
        if table.classes:
            state["leaf_shares_"] = ensemble.trees.values[ensemble.trees.leaf_value]
            ensemble = adaboost.as_sum_of_votes(ensemble)
        return self._set_fitted(table, ensemble_=ensemble, **state)

    def _fit_foreign(self, X: Any, y: Any, sample_weight: Any) -> Self:
        X, y, table = foreign_data(self, X, y, sample_weight)
        members = []

        def learner(weights: Floats, seed: int) -> Array:
            members.append(fit_member(self.estimator, X, y, weights, seed))
            return _answers(members[-1], X, table.classes[0] if table.classes else None)

        n_rounds, state = self._boost(learner, table)
        return self._set_fitted(table, members_=members[:n_rounds], **state)

    def _boost(self, learner: adaboost.Learner, table: TrainingTable) -> tuple[int, dict[str, Any]]:
        target = table.targets[:, 0]
        rounds = adaboost.boost(
            learner,
            target,
            table.weights,
            draw_seeds(self.random_state, self.n_estimators),
            loss=getattr(self, "loss", None),
            learning_rate=self.learning_rate,
            resample=self.resample,
        )
        training_error = adaboost.TrainingError(target, table.weights, sum(table.output_sizes))
        weights, errors, n_rounds = np.zeros(self.n_estimators), np.ones(self.n_estimators), 0
        for weight, error, predicted in rounds:
            weights[n_rounds], errors[n_rounds] = weight, error
            n_rounds += 1
            if self.tol is not None and training_error.after(weight, predicted) <= self.tol:
                break
        return n_rounds, {"estimator_weights_": weights, "estimator_errors_": errors}

    @property
    def feature_importances_(self) -> Floats:
        """As for any ensemble of trees; for other members, the weighted mean of theirs."""
        if "members_" not in vars(self):
            return super().feature_importances_
        theirs = [member.feature_importances_ for member in self.members_]
        return np.average(theirs, 0, self.estimator_weights_[: len(theirs)])

    def _member_answers(self, X: Any) -> Array:
        classes = getattr(self, "classes_", None)
        return np.column_stack([_answers(member, X, classes) for member in self.members_])

    def _round_answers(self, X: Any) -> Array:
        """Each round's class number or value, of shape (rows, rounds)."""
        if "members_" in vars(self):
            return self._member_answers(aligned(self.schema_, X))
        matrix, rounds = self._encode(X), self._member_trees()
        leaves = apply(self.ensemble_, matrix) + first_leaves(rounds)[:-1]
        return adaboost.leaf_answers(rounds.trees, is_classifier(self))[leaves]

    def staged_predict(self, X: Any) -> Iterator[Array]:
        raise NotImplementedError

    def staged_score(self, X: Any, y: Any, sample_weight: Any = None) -> Iterator[float]:
        """The accuracy or R² after each round."""
        from sklearn.metrics import accuracy_score, r2_score  # Slow to import.

        metric = accuracy_score if is_classifier(self) else r2_score
        for predicted in self.staged_predict(X):
            yield metric(y, predicted, sample_weight=sample_weight)


class AdaBoostClassifier(AdaBoost, TreeClassifier):
    """SAMME, by default on stumps. `AdaBoost` describes the parameters."""

    _default_depth = 1

    def _member_trees(self) -> Ensemble:
        shares = self.leaf_shares_
        trees = self.ensemble_.trees._replace(
            leaf_value=np.arange(len(shares), dtype=np.int32), values=shares
        )
        return dataclasses.replace(
            self.ensemble_,
            trees=trees,
            base_score=np.zeros(self.n_classes_),
            link="identity",
            output_sizes=(self.n_classes_,),
        )

    def _raw_stages(self, answers: Array) -> Iterator[Floats]:
        scores = adaboost.vote_scores(self.n_classes_)
        total, raw = 0.0, np.zeros((len(answers), scores.shape[1]))
        for weight, votes in zip(self.estimator_weights_, answers.T, strict=False):
            raw += weight * scores[votes]
            total += weight
            yield raw / total

    def _last_raw(self, X: Any) -> Floats:
        answers = self._member_answers(X)
        weights = self.estimator_weights_[: answers.shape[1]]
        return np.average(adaboost.vote_scores(self.n_classes_)[answers], 1, weights)

    def _shares(self, raw: Floats) -> Floats:
        return inverse_link("softmax", raw * [0, 1] if self.n_classes_ == 2 else raw)

    def _decision(self, raw: Floats) -> Floats:
        return raw[:, 0] if self.n_classes_ == 2 else raw * (self.n_classes_ - 1)

    def _predict_members(self, X: Any) -> Floats:
        return self._shares(self._last_raw(X))

    def decision_function(self, X: Any) -> Floats:
        """The weighted votes, as in scikit-learn: one column a class, or one in all for two."""
        if "members_" in vars(self):
            return self._decision(self._last_raw(aligned(self.schema_, X)))
        matrix = self._encode(X)
        return self._decision(predict_raw(self.ensemble_, matrix))

    def staged_decision_function(self, X: Any) -> Iterator[Floats]:
        return map(self._decision, self._raw_stages(self._round_answers(X)))

    def staged_predict_proba(self, X: Any) -> Iterator[Floats]:
        return map(self._shares, self._raw_stages(self._round_answers(X)))

    def staged_predict(self, X: Any) -> Iterator[Array]:
        """The predictions after each round."""
        return map(self._labels, self.staged_predict_proba(X))


@dataclass(eq=False, repr=False, kw_only=True)
class AdaBoostRegressor(AdaBoost, TreeRegressor):
    """AdaBoost.R2, by default on trees of depth 3. `AdaBoost` describes the parameters."""

    _default_depth = 3

    loss: str = "linear"
    resample: bool = True

    def _predict_members(self, X: Any) -> Floats:
        return weighted_median(self._member_answers(X), self.estimator_weights_)[:, None]

    def staged_predict(self, X: Any) -> Iterator[Floats]:
        """The predictions after each round."""
        answers = self._round_answers(X)
        for n_rounds in range(1, answers.shape[1] + 1):
            yield weighted_median(answers[:, :n_rounds], self.estimator_weights_)
