"""Survival curves of fitted models."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from quickwood.model.fitted import FittedModel
from quickwood.predict.leaf_curves import forest_curves
from quickwood.predict.scores import predict_raw
from quickwood.runtime.arrays import Floats, Matrix

# From a model, an encoded table, times and `n_jobs`, to chances of shape (rows, times).
Curves = Callable[[FittedModel, Matrix, Floats, int | None], Floats]


def _proportional_hazards(
    model: FittedModel, matrix: Matrix, times: Floats, n_jobs: int | None
) -> Floats:
    passed = np.searchsorted(model.records["event_times_"], times, "right")
    hazard = np.insert(model.records["baseline_hazard_"], 0, 0.0)[passed]
    ratios = np.exp(predict_raw(model.ensemble, matrix, n_jobs).clip(max=300))
    return np.exp(-ratios * hazard)


def _failure_times(model: FittedModel, matrix: Matrix, times: Floats, n_jobs: int | None) -> Floats:
    risks, distribution = (
        predict_raw(model.ensemble, matrix, n_jobs),
        model.records["distribution_"],
    )
    with np.errstate(divide="ignore", over="ignore"):
        noise = (np.log(times) + risks) / model.records["scale_"]
        if distribution == "weibull":
            return np.exp(-np.exp(noise))
        if distribution == "loglogistic":
            return 1 / (1 + np.exp(noise))
    return np.vectorize(math.erfc, [np.float64])(noise / math.sqrt(2)) / 2  # NumPy has no erfc.


# By the record that a model keeps for them.
_CURVES: dict[str, Curves] = {
    "baseline_hazard_": _proportional_hazards,
    "distribution_": _failure_times,
    "leaf_curves_": forest_curves,
}


def has_curves(model: FittedModel) -> bool:
    return any(record in model.records for record in _CURVES)


def survival_curves(model: FittedModel, X: Any, times: Floats, n_jobs: int | None) -> Floats:
    """Each row's chance of having had no event by each of the times, as (rows, times)."""
    for record, curves in _CURVES.items():
        if record in model.records:
            return curves(model, model.schema.encode(X, n_jobs), times, n_jobs)
    raise ValueError("This model predicts only a risk: it has no baseline for survival curves")
