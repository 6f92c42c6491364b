"""Gradient boosting for the time to an event."""

from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from quickwood.backends.part import Part
from quickwood.data.outcomes import EVENT, TIME, survival_table
from quickwood.data.training import TrainingTable
from quickwood.estimators.boosting_base import GROUPS, VALIDATION_ARGUMENTS, GradientBoosting
from quickwood.estimators.boosting_offsets import trees_alone
from quickwood.estimators.declarations import POSITIVE, Recorded, estimator, parameter
from quickwood.estimators.survival import OUTCOMES, SurvivalModel
from quickwood.model.ensemble import Ensemble
from quickwood.model.outputs import squeezed
from quickwood.model.tasks import DISTRIBUTIONS
from quickwood.objectives.cox import Cox, baseline_hazard
from quickwood.objectives.failure_time import FailureTime
from quickwood.objectives.objective import Objective
from quickwood.predict.links import inverse_link
from quickwood.predict.offsets import refuse_numbered
from quickwood.runtime.arrays import Floats
from quickwood.runtime.docstrings import described
from quickwood.runtime.threads import thread_count

_MOST_TIMES = 10_000  # In a baseline, so that a model's size does not grow with its rows.


@estimator
class GradientBoostingSurvival(GradientBoosting, SurvivalModel):
    """Gradient-boosted trees for the time to an event, which some rows have not had yet.

    Examples
    --------
    >>> import numpy as np
    >>> import quickwood as qw
    >>> rng = np.random.default_rng(0)
    >>> X = rng.random((600, 3))
    >>> days = rng.exponential(100 * np.exp(-4 * X[:, 0]))
    >>> y = {"event": days < 60, "time": days.clip(max=60)}
    >>> model = qw.GradientBoostingSurvival(random_state=0).fit(X, y)
    >>> model.score(X, y) > 0.7
    True
    >>> model.predict_survival_function(X[:2], [7, 30, 60]).shape
    (2, 3)
    """

    loss: str = parameter(
        '"cox" is the partial likelihood of proportional hazards, with Efron\'s rule for ties. The '
        "others are accelerated failure time, and name the distribution of the time.",
        "cox", *DISTRIBUTIONS, default="cox",
    )  # fmt: skip
    scale: float | None = parameter(
        "Under accelerated failure time, the scale of the noise in the logarithm of the time; by "
        "default the likeliest.",
        POSITIVE, None, default=None,
    )  # fmt: skip
    scoring: str = parameter("Early stopping follows the loss.", "loss", default="loss")

    event_times_ = Recorded('Under "cox", the times of the training events, or 10,000 of them.')
    baseline_hazard_ = Recorded("The cumulative hazard at each of `event_times_`, for a risk of 0.")
    distribution_ = Recorded("Under accelerated failure time, the distribution of the time.")
    scale_ = Recorded("Under accelerated failure time, the scale that the survival curves have.")

    @described(y=OUTCOMES, groups=GROUPS, **VALIDATION_ARGUMENTS)
    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        offset: Any = None,
        groups: Any = None,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
        offset_val: Any = None,
    ) -> Self:
        """Grow the trees, and first choose the settings that are left at "auto".

        Returns
        -------
        self
        """
        return super().fit(
            X, y, sample_weight, offset=offset, groups=groups, X_val=X_val, y_val=y_val,
            sample_weight_val=sample_weight_val, offset_val=offset_val,
        )  # fmt: skip

    def _read(self, X: Any, y: Any, sample_weight: Any, **known: Any) -> TrainingTable:
        table = survival_table(
            X,
            y,
            sample_weight,
            categorical_features=self.categorical_features,
            min_category_rows=self.min_category_rows,
            n_jobs=self.n_jobs,
            **known,
        )
        if self.loss != "cox":
            refuse_numbered(
                (table.targets[:, TIME] == 0) & (table.targets[:, EVENT] > 0),
                f"Unlike loss='cox', loss={self.loss!r} has no events at time 0, but y has one",
                table.kept,
            )
        return table

    def _objective(self, table: TrainingTable) -> Objective:
        earlier = self._earlier_model()
        if earlier is not None and earlier.records.get("distribution_", "cox") != self.loss:
            raise ValueError("warm_start needs a model of the same loss")
        if self.loss == "cox":
            if self.scale is not None:
                raise ValueError("scale is not for loss='cox'")
            return Cox()
        events, times = table.targets.T
        loss = FailureTime(distribution=self.loss, context=times)
        return loss.most_likely(events, table.weights, np.zeros(len(times)), self.scale, True)

    def _records(self, part: Part, ensemble: Ensemble) -> dict[str, Any]:
        n_threads, times = thread_count(self.n_jobs), part.context
        scores = part.raw_scores(trees_alone(ensemble), n_threads)[:, 0]
        assert times is not None
        if self.loss != "cox":
            loss = FailureTime(distribution=self.loss, context=times)
            loss = loss.most_likely(part.targets, part.weights, scores, self.scale, False)
            return {"distribution_": self.loss, "scale_": float(loss.parameter)}
        times, hazard = baseline_hazard(part.targets, times, part.weights, scores, n_threads)
        kept = np.unique(np.linspace(0, len(times) - 1, _MOST_TIMES).round().astype(np.intp))
        return {"event_times_": times[kept], "baseline_hazard_": hazard[kept]}

    def _risks(self, raw: Floats) -> Floats:
        return squeezed(inverse_link(self.ensemble_.link, raw))

    @described()
    def predict(self, X: Any, offset: Any = None) -> Floats:
        """Predict each row's risk: the log of its hazard ratio, or minus that of its typical time.

        Returns
        -------
        risks : array of shape (rows,)
            Higher where the event comes sooner.
        """
        return self._risks(self._raw_scores(X, offset))

    @described()
    def staged_predict(self, X: Any, offset: Any = None) -> Iterator[Floats]:
        """Predict each row's risk after each round.

        Yields
        ------
        risks : array of shape (rows,)
        """
        return map(self._risks, self._staged_raw_scores(X, offset))
