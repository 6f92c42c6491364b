"""Lets a scikit-learn scorer judge a booster that is still growing, from its raw scores."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

from quickwood.backends.local import Part, Scoring
from quickwood.data.schema import Encoded
from quickwood.model.ensemble import Link
from quickwood.model.outputs import squeezed
from quickwood.predict.links import class_shares, inverse_link
from quickwood.runtime.arrays import Array, Floats


class _Answers(BaseEstimator):
    """Answers for one set of rows, whatever `X` it is asked about."""

    def __init__(self, link: Link, raw: Floats, classes_: Array | None) -> None:
        self.link, self.raw, self.classes_ = link, raw, classes_


class _Numbers(RegressorMixin, _Answers):
    def predict(self, X: Any) -> Floats:
        return squeezed(inverse_link(self.link, self.raw))


class _Classes(ClassifierMixin, _Answers):
    def decision_function(self, X: Any) -> Floats:
        return squeezed(self.raw)

    def predict_proba(self, X: Any) -> Floats:
        return class_shares(self.link, self.raw)

    def predict_log_proba(self, X: Any) -> Floats:
        return np.log(self.predict_proba(X))

    def predict(self, X: Any) -> Array:
        return np.take(self.classes_, self.predict_proba(X).argmax(axis=1))  # type: ignore[arg-type]


def scoring_of(model: Any, link: Link, each_classes: Sequence[Array]) -> Scoring | None:
    """For the model's `scoring` parameter, or None if that is its loss."""
    if model.scoring == "loss":
        return None
    if link == "logistic" and len(each_classes) != 1:
        raise ValueError("With several labels or soft ones, scoring must be 'loss'")
    classes = each_classes[0] if each_classes else None
    from sklearn.metrics import check_scoring  # Slow to import.

    scorer, kind = check_scoring(model, model.scoring), _Numbers if classes is None else _Classes

    def for_rows(part: Part) -> Callable[[Floats], float]:
        y = part.targets if classes is None else classes[part.targets.astype(np.intp)]
        options = {"sample_weight": part.weights} if np.ptp(part.weights) else {}
        return lambda raw: float(
            scorer(kind(link, raw, classes), Encoded(part.matrix), y, **options)
        )

    return for_rows
