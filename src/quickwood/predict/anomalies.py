"""Anomaly scores of a fitted isolation forest."""

from typing import Any

from quickwood.model.fitted import FittedModel
from quickwood.predict.scores import predict
from quickwood.runtime.arrays import Floats


def anomaly_scores(model: FittedModel, X: Any, n_jobs: int | None) -> Floats:
    """From 0 to 1, and higher for a more unusual row. The trees give it over the threshold."""
    ratios = predict(model.ensemble, model.schema.encode(X, n_jobs), n_jobs)[:, 0]
    return ratios * -model.records["offset_"]
