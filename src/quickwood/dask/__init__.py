"""Forests and boosting on tables that are spread over a Dask cluster."""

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
