"""Targets, labels and weights."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from quickwood.data.limits import MAX_CLASSES, check_limit
from quickwood.data.tables import as_array, is_instance
from quickwood.data.values import array_values, factorize, is_missing
from quickwood.runtime.arrays import Array, Floats, Ints

_TOO_MANY_CLASSES = "; y may be an id, or a continuous number, which needs a regressor"
# A table of fewer rows may well have a class for each.
_FEWEST_ID_ROWS, _ID_SHARE = 200, 0.9


def refuse_rows(bad: Array, problem: str) -> None:
    if bad.any():
        others = int(bad.sum()) - 1
        rest = f" and {others:,} more" if others else ""
        raise ValueError(f"{problem} in row {int(bad.argmax())}{rest} (counting from 0)")


def _check_length(name: str, length: int, n_rows: int) -> None:
    if length != n_rows:
        raise ValueError(
            f"Found inconsistent numbers of samples: X has {n_rows} rows but {name} has {length}"
        )


def _as_numbers(column: Any, name: str) -> Floats:
    array = as_array(column)
    if array.dtype.kind in "fiub":
        return array.astype(np.float64)
    values = array_values(array)
    if values.kind == "ordered":
        return np.where(values.data < 0, np.nan, values.data)
    if values.kind != "number" or array.dtype.kind == "m":
        example = next((level for level in values.levels if isinstance(level, str)), array[0])
        raise ValueError(f"{name} must hold numbers, but has values such as {example!r}")
    return values.data


def read_weights(sample_weight: Any, n_rows: int) -> Floats:
    """Finite weights that are not negative: a new array, or a read-only 1 broadcast."""
    if sample_weight is None:
        return np.broadcast_to(1.0, n_rows)
    given = as_array(sample_weight)
    if given.ndim > 1:
        raise ValueError(f"sample_weight must be 1D, but has the shape {given.shape}")
    weights = _as_numbers(given if given.ndim else np.full(n_rows, given), "sample_weight")
    _check_length("sample_weight", len(weights), n_rows)
    refuse_rows(np.isnan(weights), "sample_weight is missing (NaN)")
    refuse_rows(np.isinf(weights), "sample_weight is infinite")
    refuse_rows(weights < 0, "sample_weight is negative")
    return weights


def require_y(y: Any) -> None:
    if y is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None")


def target_columns(y: Any, n_rows: int, multi_output: bool) -> list[Any]:
    require_y(y)
    if is_instance(y, "scipy.sparse", "sparray", "spmatrix"):
        raise ValueError("A sparse y is not supported; pass y.toarray()")
    if not is_instance(y, "pandas", "Series"):
        y = as_array(y)
    if y.ndim not in (1, 2) or 0 in y.shape[1:]:
        raise ValueError(f"y should be a 1d array of one value a row, not of shape {y.shape}")
    _check_length("y", len(y), n_rows)
    if y.ndim == 2 and not multi_output:
        if y.shape[1] > 1:
            raise ValueError(f"y should be a 1d array: this model has one target, not {y.shape[1]}")
        from sklearn.exceptions import DataConversionWarning

        message = "A column-vector y was passed when a 1d array was expected; use y.ravel()"
        warnings.warn(message, DataConversionWarning, stacklevel=4)
    return [y] if y.ndim == 1 else list(y.T)


def read_target(column: Any, counted: Array, name: str = "The y of a regressor") -> Floats:
    """A regression target, which must be finite in the `counted` rows."""
    target = _as_numbers(column, name)
    if not np.isfinite(target).all():
        refuse_rows(np.isnan(target) & counted, "Input y contains NaN: the target is missing")
        refuse_rows(np.isinf(target) & counted, "Input y contains infinity")
    return target


def distinct_labels(column: Any) -> tuple[Ints, Array]:
    """Each row's position among the distinct labels, -1 if it has none, and those in any order."""
    is_plain = isinstance(column.dtype, np.dtype) and column.dtype.kind != "O"
    if not is_plain and is_instance(column, "pandas", "Series"):
        codes, distinct = column.factorize()
        return codes, np.asarray(distinct)
    array = np.asarray(column)
    if array.dtype.kind == "i" and array.min() >= 0 and array.max() < MAX_CLASSES:
        is_used = np.bincount(array) > 0
        codes = array if is_used.all() else (np.cumsum(is_used) - 1)[array]
        return codes, np.flatnonzero(is_used).astype(array.dtype)
    if array.dtype.kind in "OT":
        codes, labels = factorize(array.tolist())
        distinct = np.fromiter(labels, object)
        present = np.array([not is_missing(label) for label in labels])
    else:
        distinct = np.unique(array)
        codes, present = np.searchsorted(distinct, array), distinct == distinct
    if present.all():
        return codes, distinct
    return np.where(present, np.cumsum(present) - 1, -1)[codes], distinct[present]


def read_labels(column: Any, counted: Array, known: Array | None = None) -> tuple[Ints, Array]:
    """Each row's class number, and the sorted classes, which are `known` when a fit continues."""
    codes, labels = distinct_labels(column)
    refuse_rows((codes < 0) & counted, "Input y contains NaN: the label is missing")
    if labels.dtype == object and all(isinstance(a, int | float | np.number) for a in labels):
        labels = np.array(labels.tolist())
    if labels.dtype.kind == "c":
        raise ValueError("Complex data not supported")
    if labels.dtype.kind == "f":
        is_class = np.isfinite(labels) & (labels == np.floor(labels))
        if not is_class.all():
            raise ValueError(
                f"Unknown label type: continuous. y has values such as {labels[~is_class][0]}, "
                "but a classifier needs classes; use a regressor to predict a number"
            )
    check_limit(len(labels), MAX_CLASSES, "classes", _TOO_MANY_CLASSES)
    try:
        classes = np.sort(labels) if known is None else known
        numbers = np.searchsorted(classes, labels)
    except TypeError:
        kinds = " and ".join(sorted({type(label).__name__ for label in labels}))
        raise ValueError(f"Unknown label type: labels of {kinds} cannot be sorted") from None
    if (is_new := classes.take(numbers, mode="clip") != labels).any():
        raise ValueError(f"y has the class {labels[is_new].tolist()[0]!r}, which the model lacks")
    return (codes if np.array_equal(classes, labels) else numbers[codes]), classes


def refuse_ids(classes: Array, n_rows: int) -> None:
    """Raise an error if nearly every row is a class of its own, from which nothing is learned."""
    if n_rows >= _FEWEST_ID_ROWS and len(classes) > _ID_SHARE * n_rows:
        raise ValueError(
            f"y looks like an id: it has {len(classes):,} different values in {n_rows:,} rows. "
            "Choose another target, or use a regressor if y is a number to predict"
        )


def balancing_weights(codes: Array, weights: Floats) -> Floats:
    """For each row, the factor that gives every class that is present the same total weight."""
    codes = codes.astype(np.intp).clip(0)
    totals = np.bincount(codes, weights)
    share = totals.sum() / np.count_nonzero(totals)
    return np.divide(share, totals, out=np.zeros_like(totals), where=totals > 0)[codes]


def _listed_weights(given: Mapping[Any, float], codes: Array, classes: Array) -> Floats:
    labels = classes.tolist()
    strangers = set(given) - set(labels)
    # A fold may lack a class, so a stranger is only a mistake if a class goes without a weight.
    if strangers and not set(labels) <= set(given):
        raise ValueError(f"class_weight names {strangers.pop()!r}, but the classes are {labels}")
    factors = np.array([given.get(label, 1.0) for label in labels], np.float64)
    if not (np.isfinite(factors) & (factors >= 0)).all():
        raise ValueError(f"class_weight must be finite and not negative, but is {given}")
    return factors[codes.astype(np.intp)]


def class_weighted(
    weights: Floats, class_weight: Any, targets: Floats, classes: Sequence[Array]
) -> Floats:
    """The weights times those of each row's classes."""
    if class_weight == "balanced":
        factors = [balancing_weights(codes, weights) for codes in targets.T]
    else:
        listed = class_weight if isinstance(class_weight, list) else [class_weight]
        if len(listed) != len(classes) or not all(isinstance(one, Mapping) for one in listed):
            raise ValueError(
                f"class_weight must be 'balanced' or a dict for each of the {len(classes)} "
                f"targets, not {class_weight!r}"
            )
        factors = list(map(_listed_weights, listed, targets.T, classes))
    return weights * np.prod(factors, axis=0)
