"""Survival curves of fitted models."""

from collections.abc import Callable
from typing import Any

from quickwood.model.fitted import FittedModel
from quickwood.runtime.arrays import Floats, Matrix

# From a model, an encoded table, times and `n_jobs`, to chances of shape (rows, times).
Curves = Callable[[FittedModel, Matrix, Floats, int | None], Floats]
# By the record that a model keeps for them.
_CURVES: dict[str, Curves] = {}


def survival_curves(model: FittedModel, X: Any, times: Floats, n_jobs: int | None) -> Floats:
    """Each row's chance of having had no event by each of the times, as (rows, times)."""
    for record, curves in _CURVES.items():
        if record in model.records:
            return curves(model, model.schema.encode(X, n_jobs), times, n_jobs)
    raise ValueError("This model predicts only a risk: it has no baseline for survival curves")
