"""What all models of the time to an event share."""

import math
from typing import Any

from quickwood.data.labels import read_weights
from quickwood.data.outcomes import read_outcomes, read_times
from quickwood.data.pairing import refuse_reordered
from quickwood.estimators.base import Estimator
from quickwood.model.tasks import TASKS
from quickwood.predict.survival import survival_curves
from quickwood.runtime.arrays import Floats
from quickwood.runtime.docstrings import described
from quickwood.selection.concordance import concordance_index

OUTCOMES = (
    "structured array, or frame of two columns",
    "Each row's event (True if it was seen, False if the row is censored) and its time.",
)


class SurvivalModel(Estimator):
    """An estimator whose `predict` gives a risk, which is higher where the event comes sooner."""

    _task = TASKS["survival"]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags

    @described(times=("array of shape (times,)", "In the unit of the training times."))
    def predict_survival_function(self, X: Any, times: Any) -> Floats:
        """Predict each row's chance of having had no event by each of the times.

        Returns
        -------
        chances : array of shape (rows, times)
        """
        return survival_curves(self._model, X, read_times(times), self.n_jobs)

    @described(y=OUTCOMES)
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Measure Harrell's concordance index: how often the earlier event has the higher risk.

        Returns
        -------
        concordance : float
            0.5 by chance, and 1 at best.
        """
        refuse_reordered(X=X, y=y, sample_weight=sample_weight)
        outcomes, risks = read_outcomes(y, sample_weight), self.predict(X)
        if len(outcomes) != len(risks):
            raise ValueError(f"X has {len(risks)} rows but y has {len(outcomes)}")
        index = concordance_index(outcomes, risks, read_weights(sample_weight, len(risks)))
        if math.isnan(index):
            raise ValueError("y has no event that another row outlasts, so no pair can be compared")
        return index
