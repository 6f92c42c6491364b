"""Finds the columns of a sparse table that a tree could split on.

A column's absent entries all go the same way, so one side of any split holds stored entries only.
A column with fewer entries than a leaf needs rows can therefore be left out of a fit.
"""

import numpy as np

from quickwood.runtime.arrays import Ints, Matrix

# Fewer cost little, and while they stay a sparse table gives the same random draws as a dense one.
_FEWEST_LEFT_OUT = 500


def splittable_columns(matrix: Matrix, min_leaf_rows: int) -> Ints | None:
    """The columns to fit on, ascending and at least one; or None if all may as well stay."""
    n_columns = matrix.shape[1]
    if isinstance(matrix, np.ndarray) or n_columns <= _FEWEST_LEFT_OUT:
        return None
    if matrix.format == "csc":
        counts = np.diff(matrix.indptr)
    else:
        counts = np.bincount(matrix.indices, minlength=1)
    kept = np.flatnonzero(counts >= min_leaf_rows).astype(np.int32)
    if n_columns - len(kept) < _FEWEST_LEFT_OUT:
        return None
    return kept if len(kept) else np.zeros(1, np.int32)


def places_among(kept: Ints, columns: Ints) -> Ints:
    """The place in `kept` of each of the columns that it has."""
    places = np.searchsorted(kept, columns).clip(max=len(kept) - 1)
    return places[kept[places] == columns].astype(np.int32)
