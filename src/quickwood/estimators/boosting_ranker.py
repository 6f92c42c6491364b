"""Gradient boosting that orders the rows of each query."""

import math
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from quickwood.data.labels import read_weights
from quickwood.data.pairing import refuse_reordered
from quickwood.data.queries import Queries, query_position, read_graded
from quickwood.data.tables import open_table
from quickwood.data.training import TrainingTable, training_table
from quickwood.estimators.boosting_base import VALIDATION_ARGUMENTS, GradientBoosting
from quickwood.estimators.boosting_offsets import blanked
from quickwood.estimators.callbacks import watched
from quickwood.estimators.declarations import (
    COUNT,
    INT,
    STR,
    check_parameters,
    estimator,
    parameter,
)
from quickwood.model.outputs import squeezed
from quickwood.model.tasks import TASKS
from quickwood.objectives.objective import Objective
from quickwood.objectives.ranking import LambdaMart, ListSoftmax
from quickwood.runtime.arrays import Array, Floats
from quickwood.runtime.docstrings import described
from quickwood.selection.ranking_metrics import Ranking

_ARGUMENTS = {
    "y": (
        "array of shape (rows,) or (rows, 2)",
        "Each row's grade, from 0 up; higher is better. A second column gives its query.",
    ),
    "qid": ("array of shape (rows,)", "Each row's query, unless `query_column` or `y` gives it."),
    "sample_weight": (
        "array of shape (rows,)",
        "A query counts by the mean weight of its rows; 0 leaves a row out.",
    ),
}
_NOTHING_TO_ORDER = "every query has one row or equal grades, so there is no order"


@estimator
class GradientBoostingRanker(GradientBoosting):
    """Gradient-boosted trees that put the best rows of each query first.

    Rows may come in any order. Validation and `subsample` keep each query whole.

    Examples
    --------
    >>> import numpy as np
    >>> import quickwood as qw
    >>> X = np.random.default_rng(0).random((600, 3))
    >>> grades, queries = (4 * X[:, 0] * X[:, 1]).round(), np.arange(600) // 10
    >>> model = qw.GradientBoostingRanker(random_state=0)
    >>> model = model.fit(X[:400], grades[:400], qid=queries[:400])
    >>> model.score(X[400:], grades[400:], qid=queries[400:]) > 0.9
    True
    """

    _task = TASKS["ranking"]

    loss: str = parameter(
        '"lambdamart" raises the NDCG. "softmax" fits each row\'s share of its query\'s gain, '
        "which for one chosen row in a query is the chance that it is chosen.",
        "lambdamart", "softmax", default="lambdamart",
    )  # fmt: skip
    query_column: str | int | None = parameter(
        "The name or position of a column of X that gives each row's query and is not a feature.",
        STR, INT, None, default=None,
    )  # fmt: skip
    ndcg_at: int = parameter("How many places of each query the NDCG counts.", COUNT, default=10)
    gain: str = parameter(
        'What a row is worth: `2 ** grade - 1`, or with "linear" its grade.',
        "exponential", "linear", default="exponential",
    )  # fmt: skip
    scoring: str = parameter(
        'Early stopping follows the loss, which for "lambdamart" is the NDCG.',
        "loss",
        default="loss",
    )

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = tags.target_tags.positive_only = True
        return tags

    @watched
    @described(**_ARGUMENTS, **VALIDATION_ARGUMENTS, qid_val=("array", "Their queries."))
    def fit(  # type: ignore[override]
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        qid: Any = None,
        offset: Any = None,
        X_val: Any = None,
        y_val: Any = None,
        qid_val: Any = None,
        sample_weight_val: Any = None,
        offset_val: Any = None,
    ) -> Self:
        """Grow the trees, and first choose the settings that are left at "auto".

        Returns
        -------
        self
        """
        check_parameters(self)
        if (qid_val is None) == (X_val is not None and qid is not None):
            raise ValueError("qid_val must be given exactly when both qid and X_val are")
        y = read_graded(X, y, sample_weight, qid, self.query_column)
        if X_val is not None and y_val is not None:
            y_val = read_graded(X_val, y_val, sample_weight_val, qid_val, self.query_column)
        return super().fit(
            X, y, sample_weight, offset=offset, X_val=X_val, y_val=y_val,
            sample_weight_val=sample_weight_val, offset_val=offset_val,
        )  # fmt: skip

    def _read(self, X: Any, y: Any, sample_weight: Any, **known: Any) -> TrainingTable:
        """Encode the rows, with a `y` from `read_graded`.

        The query column is no feature. If columns have names, later tables need not have it.
        """
        column, has_names = self.query_column, open_table(X).names() is not None
        positions = [] if column is None else [query_position(X, column)]
        table = training_table(
            X,
            y,
            sample_weight,
            classify=False,
            categorical_features=self.categorical_features,
            min_category_rows=self.min_category_rows,
            multi_output=True,
            n_jobs=self.n_jobs,
            left_out=positions if has_names else (),
            **known,
        )
        grades, numbers = table.targets.T
        queries = Queries.of(numbers, np.arange(len(numbers)))
        if not len(queries.with_unequal(grades).rows):
            raise ValueError(f"In {len(grades)} sample(s), {_NOTHING_TO_ORDER} to learn")
        if sample_weight is not None:
            means = queries.sums(table.weights[queries.rows]) / queries.sizes
            table.weights[queries.rows] = np.repeat(means, queries.sizes)
        if positions and not has_names:
            table = table._replace(matrix=blanked(table.matrix, positions), source=None)
        return table

    def _expand(self, table: TrainingTable, groups: Array | None) -> TrainingTable:
        """Text features learn the grades alone, and from other queries than a row's own."""
        graded = table._replace(targets=table.targets[:, :1].copy())
        return super()._expand(graded, table.targets[:, 1])._replace(targets=table.targets)

    def _objective(self, table: TrainingTable) -> Objective:
        kind = ListSoftmax if self.loss == "softmax" else LambdaMart
        return kind(self.ndcg_at, has_linear_gain=self.gain == "linear")

    @described()
    def predict(self, X: Any, offset: Any = None) -> Floats:
        """Score each row. Within a query, a higher score goes first.

        Returns
        -------
        scores : array of shape (rows,)
        """
        return squeezed(self._raw_scores(X, offset))

    @described()
    def staged_predict(self, X: Any, offset: Any = None) -> Iterator[Floats]:
        """Score each row after each round.

        Yields
        ------
        scores : array of shape (rows,)
        """
        return map(squeezed, self._staged_raw_scores(X, offset))

    @described(**_ARGUMENTS)
    def score(
        self, X: Any, y: Any, sample_weight: Any = None, *, qid: Any = None, offset: Any = None
    ) -> float:
        """Measure the mean NDCG of the first `ndcg_at` places of each query.

        Queries of one row or of equal grades are left out, as no order of theirs is wrong.

        Returns
        -------
        ndcg : float
        """
        refuse_reordered(X=X, offset=offset)
        column = self.query_column if qid is None else None
        grades, numbers = read_graded(X, y, sample_weight, qid, column).T
        weights = read_weights(sample_weight, len(grades))
        ranking = Ranking.of(grades, numbers, self.predict(X, offset), weights)
        if math.isnan(ndcg := ranking.ndcg(self.ndcg_at, self.gain == "linear")):
            raise ValueError(f"In y, {_NOTHING_TO_ORDER} to score")
        return ndcg
