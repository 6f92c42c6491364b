"""Finds the Quickwood model inside scikit-learn's pipelines, searches and classifiers' wrappers."""

import copy
import dataclasses
from typing import Any

import numpy as np
from sklearn.calibration import CalibratedClassifierCV
from sklearn.dummy import DummyClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import FixedThresholdClassifier, TunedThresholdClassifierCV
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import TargetEncoder
from sklearn.utils.validation import check_is_fitted

from quickwood.model.fitted import fitted_model
from quickwood.selection.metrics import Decision


@dataclasses.dataclass
class Wrapping:
    """What lies around a model."""

    core: Any  # The Quickwood estimator; the first, if calibration has fitted several.
    # The outermost wrapper that changes the table or the probabilities. None if none does, so that
    # all that is true of the core is true of the whole.
    changer: Any = None
    steps: list[Any] = dataclasses.field(default_factory=list)  # The core's table goes through.
    decision: Decision = Decision()  # noqa: RUF009
    is_frozen: bool = False  # A copy of the changer would keep the core as it is.

    def prepared(self, X: Any) -> Any:
        """The table as the core gets it."""
        for step in self.steps:
            X = step.transform(X)
        return X

    @property
    def encodes_target(self) -> bool:
        """Whether training rows had other values in the fit than they get now."""
        parts = (part for step in self.steps for part in (step, *step.get_params().values()))
        return any(isinstance(part, TargetEncoder) for part in parts)


def _positive_class(model: Any) -> int:
    """A threshold classifier does not name it, but predicts it whenever the threshold is met."""
    probe = copy.copy(model)
    probe.estimator_ = DummyClassifier().fit([[0], [0]], model.classes_)
    probe.threshold = probe.best_threshold_ = -np.inf
    return int(np.flatnonzero(model.classes_ == probe.predict([[0]])[0])[0])


def _decision(model: Any) -> Decision:
    """A threshold classifier's rule, as a threshold of a probability."""
    is_tuned = isinstance(model, TunedThresholdClassifierCV)
    threshold = model.best_threshold_ if is_tuned else model.threshold
    if threshold == "auto":
        return Decision()
    if model.response_method == "decision_function":
        raise ValueError(
            f"This {type(model).__name__} has a threshold of the decision function. "
            'To explain it, fit it with response_method="predict_proba"'
        )
    return Decision(_positive_class(model), float(threshold))


def unwrapped(model: Any) -> Wrapping:
    """Take off each wrapper in turn. Raises TypeError if what is left is not Quickwood's."""
    found, is_calibrated = Wrapping(model), False
    while True:
        layer, changes = found.core, False
        if isinstance(layer, FrozenEstimator):  # First, as it has its estimator's attributes.
            found.core, found.is_frozen = layer.estimator, found.changer is not None
        elif isinstance(layer, Pipeline):
            steps = [step for _, step in layer.steps[:-1] if step not in (None, "passthrough")]
            # A step that resamples the rows has nothing to do after the fit.
            found.steps += [step for step in steps if hasattr(step, "transform")]
            found.core, changes = layer[-1], bool(steps)
        elif isinstance(layer, CalibratedClassifierCV):
            check_is_fitted(layer)
            found.core = layer.calibrated_classifiers_[0].estimator
            changes = is_calibrated = True
        elif isinstance(layer, TunedThresholdClassifierCV | FixedThresholdClassifier):
            check_is_fitted(layer)
            if not is_calibrated and found.decision.threshold is None:
                found.decision = _decision(layer)
            found.core = getattr(layer, "estimator_", layer.estimator)
        elif hasattr(layer, "refit") and hasattr(layer, "estimator"):
            if not hasattr(layer, "best_estimator_"):
                raise ValueError(f"This {type(layer).__name__} must be fitted, with refit=True")
            found.core = layer.best_estimator_
        else:
            fitted_model(layer)
            return found
        if changes and found.changer is None:
            found.changer = layer


def weight_argument(model: Any) -> str:
    """The keyword that takes the rows' weights in the `fit` of a wrapper."""
    if isinstance(model, Pipeline):
        return f"{model.steps[-1][0]}__{weight_argument(model[-1])}"
    return "sample_weight"
