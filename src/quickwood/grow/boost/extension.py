"""Derived columns as a booster learns from them, which differs from what a new row gets."""

from typing import NamedTuple

import numpy as np

from quickwood.features.deriver import Deriver
from quickwood.features.feature import CellFeature
from quickwood.runtime.arrays import Floats, Ints, Matrix

KINDS = ("category_means", "category_pairs", "number_pairs")


class Extension(NamedTuple):
    columns: tuple[CellFeature, ...] = ()
    # The first columns' values for each training row; NaN where a row looks its value up.
    own: tuple[Floats, ...] = ()
    hidden: tuple[int, ...] = ()  # Columns of the table that no split may use.
    # Columns of the table with bin edges of their own. With no edges, no split can use one.
    coarse: tuple[tuple[int, Floats], ...] = ()

    def only(self, numbers: list[int]) -> "Extension":
        """Some of the derived columns. The hidden ones come back if no means stand in for them."""
        columns = tuple(self.columns[i] for i in numbers)
        own = tuple(self.own[i] for i in numbers if i < len(self.own))
        has_means = any(column.setting == "category_means" for column in columns)
        return Extension(columns, own, self.hidden if has_means else ())


class Extended:
    """A table and its extension, made a few rows at a time so that the table is never copied."""

    def __init__(self, matrix: Matrix, extension: Extension) -> None:
        self._matrix, self._extension = matrix, extension
        self._deriver = Deriver(extension.columns)
        self.shape = matrix.shape[0], matrix.shape[1] + len(extension.columns)

    def __getitem__(self, rows: slice | Ints) -> Floats:
        block = self._matrix[rows]
        block = self._deriver.appended(block.toarray() if hasattr(block, "nnz") else block)
        for column, values in enumerate(self._extension.own, self._matrix.shape[1]):
            own = values[rows]
            np.copyto(block[:, column], own, where=own == own)
        block[:, self._extension.hidden] = np.nan
        return block
