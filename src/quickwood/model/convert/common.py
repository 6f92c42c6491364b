"""What the readers share."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from quickwood.data.schema import Column, Schema
from quickwood.data.values import Kind, Level, as_level
from quickwood.model.ensemble import Ensemble
from quickwood.runtime.arrays import Array, Floats

# From that of the noise in the logarithm of a time.
_DISTRIBUTIONS = {"normal": "lognormal", "logistic": "loglogistic", "extreme": "weibull"}


class Converted(NamedTuple):
    ensemble: Ensemble
    schema: Schema
    classes: Array | list[Array] | None  # None for a regressor.
    family: str = "boosting"  # As the registry of estimators names it.
    task: str | None = None  # Needed where the classes do not tell it.
    records: Mapping[str, Any] = {}


class ConversionError(ValueError):
    """The model has something that Quickwood cannot reproduce."""

    def __str__(self) -> str:
        return f"Cannot convert {self.args[0]}"


def as_risk(converted: Converted, noise: str, scale: float) -> Converted:
    """For accelerated failure time: from the log of a time to minus that."""
    source = converted.ensemble
    ensemble = dataclasses.replace(
        source, trees=source.trees._replace(values=-source.trees.values),
        base_score=-source.base_score, link="identity", margin_unit=-1.0,
    )  # fmt: skip
    records = {"distribution_": _DISTRIBUTIONS[noise.lower()], "scale_": scale}
    return converted._replace(ensemble=ensemble, task="survival", records=records)


def float32_thresholds(thresholds: ArrayLike) -> Floats:
    """For each `t`, the float64 `u` for which `x <= u` exactly when `float32(x) <= t`."""
    thresholds, infinity = np.asarray(thresholds, np.float64), np.float32(np.inf)
    with np.errstate(over="ignore"):
        low = thresholds.astype(np.float32)
        low = np.where(low > thresholds, np.nextafter(low, -infinity), low)
        # In rounding, infinity acts as the next power of two.
        neighbours = np.array([low, np.nextafter(low, infinity)], np.float64)
        middle = neighbours.clip(-(2.0**128), 2.0**128).mean(axis=0)
        middle = np.where(middle.astype(np.float32) > low, np.nextafter(middle, -np.inf), middle)
    return np.where(low == infinity, np.inf, middle)


def bits_of(words: ArrayLike) -> Array:
    """A bitset of 32-bit words as booleans."""
    return np.unpackbits(np.array(words, "<u4").view(np.uint8), bitorder="little").view(bool)


def category_column(name: str, categories: Any, kind: Kind = "category") -> Column:
    levels: list[Level] = [level for level in map(as_level, categories) if level is not None]
    if len(set(levels)) < len(categories):
        raise ConversionError(
            f"column {name!r}: its categories hold None or a repeat, which Quickwood "
            "cannot tell from a missing value or from each other"
        )
    return Column(name, kind, tuple(levels))


def frame_categories(X: Any, n_columns: int) -> dict[int, list[Any]]:
    """The categories of each categorical column of a pandas frame, by position."""
    if X.shape[1] != n_columns:
        raise ConversionError(f"a model of {n_columns} columns with an X of {X.shape[1]}")
    dtypes = enumerate(getattr(X, "dtypes", []))
    return {index: list(kind.categories) for index, kind in dtypes if hasattr(kind, "categories")}
