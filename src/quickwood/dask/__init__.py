"""Forests and boosting on tables that are spread over a Dask cluster."""

from typing import NoReturn

try:
    import distributed  # noqa: F401
except ImportError as error:
    raise ImportError("Working on a cluster needs Dask: install Quickwood's dask extra") from error

from quickwood.backends.dask.cluster import ClusterError
from quickwood.dask.estimators import (
    ExtraTreesClassifier,
    ExtraTreesRegressor,
    GradientBoostingClassifier,
    GradientBoostingRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from quickwood.dask.lazy import predict
from quickwood.estimators.registry import ESTIMATORS

__all__ = [
    "ClusterError",
    "ExtraTreesClassifier",
    "ExtraTreesRegressor",
    "GradientBoostingClassifier",
    "GradientBoostingRegressor",
    "RandomForestClassifier",
    "RandomForestRegressor",
    "predict",
]


def __getattr__(name: str) -> NoReturn:
    if name in ESTIMATORS.values():
        raise AttributeError(f"{name} cannot be fitted on a cluster; use quickwood.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
