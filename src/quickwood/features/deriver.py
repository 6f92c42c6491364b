"""Computes an ensemble's features from an encoded table."""

import itertools
from collections.abc import Sequence

import numpy as np

from quickwood.features.feature import CellFeature, Filler
from quickwood.runtime.arrays import Ints, Matrix


def source_pairs(features: Sequence[CellFeature]) -> Ints:
    """Two sources for each feature, of which the first is -1 if it has only one."""
    return np.array([(-1, *one.sources)[-2:] for one in features], np.int64).reshape(-1, 2)


class Deriver:
    """Appends features to tables, with one kernel call for each run of features of one kind."""

    def __init__(self, features: Sequence[CellFeature]) -> None:
        self._sources = source_pairs(features)
        self._runs: list[tuple[Filler, int, int]] = []
        stop = 0
        for _, group in itertools.groupby(features, type):
            run = list(group)
            start, stop = stop, stop + len(run)
            self._runs.append((run[0].filler(run), start, stop))

    def appended(self, matrix: Matrix) -> Matrix:
        """The table with the features' columns after its own."""
        if not isinstance(matrix, np.ndarray):
            return self._appended_to_sparse(matrix)
        n_rows, n_columns = matrix.shape
        by_column = np.empty((n_columns + len(self._sources), n_rows))
        by_column[:n_columns] = matrix.T
        for fill, start, stop in self._runs:
            out = by_column[n_columns + start : n_columns + stop]
            fill(by_column, self._sources[start:stop], out)
        return by_column.T

    def _appended_to_sparse(self, matrix: Matrix) -> Matrix:
        import scipy.sparse

        read = np.unique(self._sources[self._sources >= 0])
        table = np.ascontiguousarray(matrix[:, read].toarray().T, np.float64)
        sources = np.where(self._sources >= 0, np.searchsorted(read, self._sources), -1)
        derived = np.empty((len(sources), matrix.shape[0]))
        for fill, start, stop in self._runs:
            fill(table, sources[start:stop], derived[start:stop])
        return scipy.sparse.hstack([matrix, scipy.sparse.csr_array(derived.T)], format="csr")
