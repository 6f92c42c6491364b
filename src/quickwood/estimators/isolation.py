"""The isolation forest, which finds unusual rows with no target."""

from typing import Any, Self

import numpy as np
from sklearn.base import OutlierMixin

from quickwood.data.tables import open_table
from quickwood.data.training import TrainingTable, training_table
from quickwood.estimators.base import Estimator, draw_seeds
from quickwood.estimators.declarations import (
    BOOL,
    COUNT,
    SHARE,
    Recorded,
    check_parameters,
    estimator,
    number,
    parameter,
    same_as,
    whole,
)
from quickwood.estimators.forest import Forest
from quickwood.explain.named_arrays import NamedArrays
from quickwood.explain.subject import subject_of
from quickwood.grow.isolation import Sampling, grow_isolation_trees
from quickwood.model.isolation import isolation_ensemble
from quickwood.model.tasks import TASKS
from quickwood.model.trees import join_trees
from quickwood.objectives.averages import weighted_quantile
from quickwood.predict.anomalies import anomaly_scores
from quickwood.predict.scores import predict
from quickwood.runtime.arrays import Floats
from quickwood.runtime.docstrings import described
from quickwood.runtime.threads import thread_count
from quickwood.selection.expansion import Wanted, expand

_USUAL_SAMPLE = 256


@estimator
class IsolationForest(OutlierMixin, Estimator):
    """Random trees that find unusual rows, as few splits set those apart from the rest.

    Categories, dates and gaps are taken as they are. A rare or unknown category, or a gap where
    training had none, makes a row more unusual.

    Examples
    --------
    >>> import quickwood as qw
    >>> orders = {"items": [1, 2, 3] * 30 + [90], "country": ["FR", "DE"] * 45 + ["FR"]}
    >>> model = qw.IsolationForest(contamination=0.02, random_state=0).fit(orders)
    >>> model.predict({"items": [2, 80], "country": ["DE", "FR"]})
    array([ 1, -1])
    """

    _task = TASKS["anomaly"]

    n_estimators: int = parameter("The number of trees.", COUNT, default=100)
    max_samples: float | str = parameter(
        'The rows for each tree: a count, a share, or "auto" for up to 256.',
        COUNT, SHARE, "auto", default="auto",
    )  # fmt: skip
    contamination: float | str = parameter(
        'The share of the training rows that `predict` calls unusual. With "auto", those whose '
        "`score_samples` is below -0.5.",
        number("(0, 0.5]"), "auto", default="auto",
    )  # fmt: skip
    max_features: float = parameter(
        "The columns for each tree: a count or a share.", COUNT, SHARE, default=1.0
    )
    bootstrap: bool = parameter(
        "Whether rows are drawn with replacement, as rows of uneven weight always are.",
        BOOL, default=False,
    )  # fmt: skip
    categorical_features: Any = same_as(Forest, "categorical_features", default=None)
    min_category_rows: int = same_as(Forest, "min_category_rows", default=2)
    date_features: Any = same_as(Forest, "date_features", default="auto")
    n_jobs: int | None = same_as(Forest, "n_jobs", default=None)
    random_state: Any = same_as(Forest, "random_state", default=None)
    verbose: int = parameter("It has no effect, as a fit takes moments.", whole(0), default=0)
    warm_start: bool = same_as(Forest, "warm_start", default=False)

    offset_ = Recorded("The value of `score_samples` below which a row is unusual.")
    max_samples_ = Recorded("The number of rows that each tree was grown on.")

    @described(y=("None", "Ignored."))
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Grow the trees, and choose the threshold.

        Returns
        -------
        self
        """
        check_parameters(self)
        earlier = self._earlier_model()
        table = self._read(X, sample_weight, earlier.schema if earlier else None)
        parts = [earlier.ensemble.trees] if earlier else []
        n_done, sampling = earlier.ensemble.n_trees if earlier else 0, self._sampling(table)
        if self.n_estimators < n_done:
            raise ValueError(f"warm_start needs n_estimators of at least the {n_done} fitted")
        if seeds := draw_seeds(self.random_state, self.n_estimators)[n_done:]:
            arguments = table.matrix, table.schema.n_levels, table.weights, sampling
            parts.append(grow_isolation_trees(*arguments, seeds, n_done, thread_count(self.n_jobs)))
        trees, width, threshold = join_trees(parts), table.schema.width, 0.5
        if not isinstance(self.contamination, str):
            scores = predict(isolation_ensemble(trees, width, 1.0), table.matrix, self.n_jobs)[:, 0]
            # Just above that score, so that rounding cannot tip the rows that have it.
            threshold = weighted_quantile(scores, table.weights, 1 - self.contamination) + 1e-12
        ensemble = isolation_ensemble(trees, width, threshold)
        return self._set_fitted(table, ensemble, offset_=-threshold, max_samples_=sampling.n_rows)

    def _read(self, X: Any, sample_weight: Any, schema: Any) -> TrainingTable:
        table = training_table(
            X,
            np.zeros(open_table(X).shape[0]),
            sample_weight,
            classify=False,
            categorical_features=self.categorical_features,
            min_category_rows=self.min_category_rows,
            n_jobs=self.n_jobs,
            schema=schema,
        )
        return (
            table if schema else expand(table, Wanted(self.date_features, False), None, self.n_jobs)
        )

    def _sampling(self, table: TrainingTable) -> Sampling:
        def count(given: Any, total: int) -> int:
            is_share = isinstance(given, float | np.floating)
            return max(1, int(given * total)) if is_share else min(int(given), total)

        n_rows, n_columns = table.matrix.shape
        wanted = _USUAL_SAMPLE if self.max_samples == "auto" else self.max_samples
        return Sampling(count(wanted, n_rows), count(self.max_features, n_columns), self.bootstrap)

    @described()
    def predict(self, X: Any) -> Any:
        """Tell the unusual rows from the others.

        Returns
        -------
        labels : array of shape (rows,)
            -1 for an unusual row, and 1 for any other.
        """
        return super().predict(X)

    @described()
    def score_samples(self, X: Any) -> Floats:
        """Score how usual each row is.

        Returns
        -------
        scores : array of shape (rows,)
            From -1 for the most unusual to 0.
        """
        return -anomaly_scores(self._model, X, self.n_jobs)

    @described()
    def decision_function(self, X: Any) -> Floats:
        """Give `score_samples` less `offset_`, which is below 0 for an unusual row.

        Returns
        -------
        scores : array of shape (rows,)
        """
        return self.score_samples(X) - self.offset_

    @described(count=("int", "The most columns to name for each row."))
    def unusual_columns(self, X: Any, count: int = 3) -> NamedArrays:
        """Name the columns that do most to make each row unusual, by their SHAP values.

        Returns
        -------
        table : dict of arrays
            `row`, `column` and `effect`, with each row's largest effect first. An effect is what
            the column adds to the logarithm of the anomaly score; only positive ones are listed.
        """
        from quickwood.explain.anomalies import unusual_columns

        return unusual_columns(subject_of(self), X, count)
