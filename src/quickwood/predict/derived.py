"""Computes the columns that a model derives from those of the table."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from quickwood.data.cells import Cells, any_value, cells_of
from quickwood.model.ensemble import AnyDerived, DerivedColumn, Ensemble, WeightedSum
from quickwood.runtime.arrays import Floats, Ints, Matrix
from quickwood.runtime.jit import inline, kernel
from quickwood.runtime.random import draw

_EMPTY = -1
_NO_TABLE = DerivedColumn((), np.zeros(0, np.int64), np.zeros(0), 0.0)


class Lookups(NamedTuple):
    """An open-addressed hash table a column, a power of two long, with defaults in empty cells."""

    sources: Ints  # Two a column; the first is -1 if it has one source.
    factors: Floats  # Of a weighted sum, and 0 for a lookup.
    start: Ints
    keys: Ints
    values: Floats


@inline
def _find(keys: Ints, key: int) -> int:
    cell = draw(key, 0) & (len(keys) - 1)
    while keys[cell] != key and keys[cell] != _EMPTY:
        cell = (cell + 1) & (len(keys) - 1)
    return cell


@kernel
def _insert(keys: Ints, values: Floats, new_keys: Ints, new_values: Floats) -> None:
    for i in range(len(new_keys)):
        cell = _find(keys, new_keys[i])
        keys[cell], values[cell] = new_keys[i], new_values[i]


def in_parts(derived: Sequence[AnyDerived]) -> tuple[Ints, Floats, list[DerivedColumn]]:
    """`sources` and `factors` as in `Lookups`, and each column's table, which may be empty."""
    sources = np.array([(-1, *column.sources)[-2:] for column in derived], np.int64)
    factors = np.array([d.factor if isinstance(d, WeightedSum) else 0 for d in derived], np.float64)
    return (
        sources.reshape(-1, 2),
        factors,
        [_NO_TABLE if isinstance(d, WeightedSum) else d for d in derived],
    )


def make_lookups(derived: Sequence[AnyDerived]) -> Lookups:
    sources, factors, tables = in_parts(derived)
    sizes = [4 << len(column.keys).bit_length() for column in tables]
    start = np.cumsum([0, *sizes], dtype=np.int64)
    keys = np.full(start[-1], _EMPTY, np.int64)
    values = np.repeat([float(column.default) for column in tables], sizes)
    for column, low, high in zip(tables, start, start[1:], strict=False):
        new = np.array(column.keys, np.int64), np.array(column.values, np.float64)
        _insert(keys[low:high], values[low:high], *new)
    return Lookups(sources, factors, start, keys, values)


@inline
def _digit(cells: Cells, row: int, column: int) -> int:
    code = any_value(cells, row, column) if column >= 0 else -1.0
    return int(code) + 1 if 0 <= code < 2**30 else 0


@kernel
def _look_up(lookups: Lookups, cells: Cells, n_rows: int, derived: Floats) -> None:
    for column in range(len(lookups.start) - 1):
        start = lookups.start[column]
        keys = lookups.keys[start : lookups.start[column + 1]]
        first, second = lookups.sources[2 * column], lookups.sources[2 * column + 1]
        factor = lookups.factors[column]
        for row in range(n_rows if factor != 0 else 0):
            total = any_value(cells, row, first) + factor * any_value(cells, row, second)
            derived[column * n_rows + row] = total
        for row in range(n_rows if factor == 0 else 0):
            key = _digit(cells, row, first) << 32 | _digit(cells, row, second)
            derived[column * n_rows + row] = lookups.values[start + _find(keys, key)]


def append_derived(lookups: Lookups, matrix: Matrix) -> Matrix:
    n_rows, n_columns = matrix.shape
    n_derived = len(lookups.sources)
    if not isinstance(matrix, np.ndarray):
        import scipy.sparse

        derived = np.empty((n_derived, n_rows))
        _look_up(lookups, cells_of(matrix), n_rows, derived)
        return scipy.sparse.hstack([matrix, scipy.sparse.csr_array(derived.T)], format="csr")
    by_column = np.empty((n_columns + n_derived, n_rows))
    by_column[:n_columns] = matrix.T
    _look_up(lookups, cells_of(by_column[:n_columns].T), n_rows, by_column[n_columns:])
    return by_column.T


def _lookups_of(ensemble: Ensemble) -> Lookups:
    return make_lookups(ensemble.derived)


def check_columns(ensemble: Ensemble, matrix: Matrix) -> None:
    if matrix.shape[1] != ensemble.n_columns:
        raise ValueError(f"The model takes {ensemble.n_columns} columns, not {matrix.shape[1]}")


def with_derived(ensemble: Ensemble, matrix: Matrix) -> Matrix:
    """The table with the model's derived columns after its own."""
    check_columns(ensemble, matrix)
    return append_derived(ensemble.layout(_lookups_of), matrix) if ensemble.derived else matrix
