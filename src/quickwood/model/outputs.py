"""A model's outputs as one array: a column for each target, or for each class of each target."""

from collections.abc import Sequence

import numpy as np

from quickwood.runtime.arrays import Array, Floats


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
