"""A model's outputs as one array: a column for each target, or for each class of each target."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from quickwood.runtime.arrays import Array, Floats


def outputs_of(estimator: Any, X: Any, classes: Array | None = None) -> Floats:
    """Any estimator's outputs, over its own classes or over `classes`, of which it may know some.

    A classifier that has no probabilities gives its predicted class a share of 1.
    """
    own = getattr(estimator, "classes_", None)
    classes = own if classes is None else classes
    if classes is None or not hasattr(estimator, "predict_proba"):
        predicted = np.asarray(estimator.predict(X))
        predicted = predicted[:, None] if predicted.ndim == 1 else predicted
        return predicted if classes is None else (predicted == classes).astype(np.float64)
    known = estimator.predict_proba(X)
    if classes is own:
        return known
    shares = np.zeros((len(known), len(classes)))
    shares[:, np.searchsorted(classes, estimator.classes_)] = known
    return shares


def by_target(shares: Floats, sizes: Sequence[int]) -> list[Floats]:
    """Each target's own class shares, given how many classes each has."""
    return np.split(shares, np.cumsum(sizes)[:-1], axis=-1) if len(sizes) else []


def class_numbers(shares: Floats, sizes: Sequence[int]) -> Array:
    """The likeliest class of each target."""
    return np.stack([part.argmax(axis=-1) for part in by_target(shares, sizes)], axis=-1)


def class_labels(numbers: Array, classes: Sequence[Array]) -> Array:
    """The labels for class numbers of shape (rows, targets), as `predict` gives them."""
    pairs = zip(classes, numbers.T.astype(np.intp), strict=True)
    return squeezed(np.column_stack([labels[column] for labels, column in pairs]))


def squeezed(columns: Array) -> Array:
    """A lone column as a flat array."""
    return columns[:, 0] if columns.shape[1] == 1 else columns
