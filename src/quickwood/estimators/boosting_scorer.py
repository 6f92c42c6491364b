"""Lets a scikit-learn scorer judge a booster after any round, from its raw scores."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

from quickwood.backends.part import Part, Scoring
from quickwood.data.pairing import refuse_reordered
from quickwood.data.schema import Encoded
from quickwood.model.ensemble import Link
from quickwood.model.outputs import squeezed
from quickwood.predict.links import class_shares, inverse_link
from quickwood.runtime.arrays import Array, Floats
from quickwood.runtime.docstrings import described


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
    """What scores raw scores by the model's `scoring` parameter, or None if that is its loss."""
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


def _answering(model: Any, raw: Floats) -> Any:
    """Stands in for the booster, with these raw scores whatever `X` it is asked about."""
    if model._task.has_classes:
        return _Classes(model.ensemble_.link, raw, model.classes_)
    stand_in = copy.copy(model)
    stand_in._raw_scores = lambda X, offset: raw
    return stand_in


def _scorers(model: Any, scoring: Any) -> dict[str, Any]:
    from sklearn.metrics import check_scoring  # Slow to import.

    if not isinstance(scoring, Mapping):
        listed = scoring if isinstance(scoring, list | tuple) else [scoring]
        scoring = {one if isinstance(one, str) else "score": one for one in listed}
        if len(scoring) < len(listed):
            raise ValueError("Each scorer needs a name of its own: give scoring as a dict")
    return {name: check_scoring(model, one) for name, one in scoring.items()}


def _score_arguments(name: str, given: Any) -> dict[str, Any]:
    if isinstance(given, tuple | list) and len(given) in (2, 3):
        given = dict(zip(("X", "y", "sample_weight"), given, strict=False))
    if not isinstance(given, Mapping) or not given.keys() >= {"X", "y"}:
        raise ValueError(
            f"The set {name!r} must be (X, y), (X, y, sample_weight) or a dict of them"
        )
    refuse_reordered(**given)
    return dict(given)


@described(
    sets=(
        "dict",
        "By name, `(X, y)`, `(X, y, sample_weight)`, or a dict of the arguments of `score`.",
    ),
    scoring=(
        "str, scorer, list or dict",
        "scikit-learn's scorers, or their names. By default, the model's `score`.",
    ),
)
def staged_scores(
    self: Any, sets: Mapping[str, Any], scoring: Any = None
) -> dict[str, dict[str, Floats]]:
    """Score several sets of rows in several ways, before the first round and after each.

    Returns
    -------
    scores : dict of dicts of arrays
        `scores[set][scorer][k]` is the score after `k` of the `n_iter_` rounds.
    """
    if not isinstance(sets, Mapping):
        raise TypeError('sets must be a dict, such as {"test": (X, y)}')
    if len(self._model.classes) > 1:
        raise ValueError("staged_scores takes one label; for several, use staged_predict_proba")
    scorers, found = _scorers(self, scoring), {}
    for name, rest in {name: _score_arguments(name, one) for name, one in sets.items()}.items():
        X, y, offset = rest.pop("X"), rest.pop("y"), rest.pop("offset", None)
        stages = (_answering(self, raw) for raw in self._staged_raw_scores(X, offset, True))
        scores = [[one(stage, X, y, **rest) for one in scorers.values()] for stage in stages]
        found[name] = dict(zip(scorers, np.array(scores, np.float64).T.copy(), strict=True))
    return found
