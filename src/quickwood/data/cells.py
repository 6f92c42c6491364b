"""One kernel argument type for every encoded table, so that each kernel compiles once."""

from typing import NamedTuple

import numpy as np

from quickwood.runtime.arrays import CELL_TYPES, Array, Floats, Int64s, Ints, Matrix, UInt8s
from quickwood.runtime.jit import inline, kernel, subroutine
from quickwood.runtime.machine import prefetch
from quickwood.runtime.span import view
from quickwood.runtime.vectors import Vector, convert, load, smaller, store, vector, where

_TILE = 128
_BLOCK_CELLS = 1 << 19
_DENSE = np.zeros(0, np.int64)
_BYTE = np.dtype(np.uint8)


class Cells(NamedTuple):
    data: UInt8s  # The values' bytes.
    is_single: bool
    is_byte: bool  # With neither, the values are float64.
    row_stride: int
    column_stride: int
    row_start: Int64s  # As in CSR, and empty for a dense table.
    columns: Int64s


def cells_of(matrix: Matrix) -> Cells:
    """A view of the table; only strided arrays and sparse indices are copied."""
    row_start = columns = _DENSE
    if not isinstance(matrix, np.ndarray):
        matrix, row_stride, column_stride = matrix.tocsr(), 0, 0
        row_start, columns = matrix.indptr.astype(np.int64), matrix.indices.astype(np.int64)
        values = matrix.data.ravel()
    elif matrix.flags.f_contiguous:
        values, row_stride, column_stride = matrix.ravel("F"), 1, len(matrix)
    else:
        values, row_stride, column_stride = matrix.ravel(), matrix.shape[1], 1
    if values.dtype not in CELL_TYPES:
        values = values.astype(np.float64)
    data, size = values.view(_BYTE), values.itemsize
    return Cells(data, size == 4, size == 1, row_stride, column_stride, row_start, columns)


@inline
def is_sparse(cells: Cells) -> bool:
    return len(cells.row_start) > 0


@inline
def stored_value(cells: Cells, position: int) -> float:
    if cells.is_single:
        return np.float64(view(cells.data, np.float32)[position])
    if cells.is_byte:
        return np.float64(cells.data[position])
    return view(cells.data, np.float64)[position]


@inline
def dense_value(cells: Cells, row: int, column: int) -> float:
    return stored_value(cells, row * cells.row_stride + column * cells.column_stride)


@inline
def prefetch_value(cells: Cells, row: int, column: int) -> None:
    """Start to bring a dense table's cell into the cache. Any row and column are safe."""
    size = 4 if cells.is_single else 1 if cells.is_byte else 8
    prefetch(cells.data, (row * cells.row_stride + column * cells.column_stride) * size)


@inline
def _eight_of(values: Array, stride: int, columns: Ints) -> Vector:
    return convert(
        vector(
            values[columns[0] * stride], values[columns[1] * stride], values[columns[2] * stride],
            values[columns[3] * stride], values[columns[4] * stride], values[columns[5] * stride],
            values[columns[6] * stride], values[columns[7] * stride],
        ),
        np.float64,
    )  # fmt: skip


@inline
def eight_values(cells: Cells, row: int, columns: Ints) -> Vector:
    """A dense table's values in one row and eight columns."""
    return eight_stored(cells, row * cells.row_stride, cells.column_stride, columns)


@inline
def eight_stored(cells: Cells, first: int, stride: int, columns: Ints) -> Vector:
    """`stored_value` at `first + stride * column`, for the first eight of the `columns`."""
    if cells.is_single:
        return _eight_of(view(cells.data, np.float32)[first:], stride, columns)
    if cells.is_byte:
        return _eight_of(cells.data[first:], stride, columns)
    return _eight_of(view(cells.data, np.float64)[first:], stride, columns)


@inline
def count_below(ascending: Array, value: float) -> int:
    """How many elements are less than the value, found without unpredictable branches."""
    low, size = 0, len(ascending)
    while size > 0:
        half = size >> 1
        low = where(ascending[low + half] < value, low + size - half, low)
        size = half
    return low


@inline
def any_value(cells: Cells, row: int, column: int) -> float:
    if not is_sparse(cells):
        return dense_value(cells, row, column)
    start, stop = cells.row_start[row], cells.row_start[row + 1]
    position = start + count_below(cells.columns[start:stop], column)
    if position < stop and cells.columns[position] == column:
        return stored_value(cells, position)
    return 0.0


@inline
def _read_every(stored: Array, stride: int, values: Floats) -> None:
    n_whole = len(values) & -4
    if stride == 1:
        for i in range(0, n_whole, 4):
            store(values, i, convert(load(stored, i, 4), np.float64))
    else:
        for i in range(0, n_whole, 4):
            own = stored[i * stride :]
            four = vector(own[0], own[stride], own[2 * stride], own[3 * stride])
            store(values, i, convert(four, np.float64))
    for i in range(n_whole, len(values)):
        values[i] = stored[i * stride]


@subroutine
def read_column(cells: Cells, column: int, first_row: int, values: Floats) -> None:
    """Fill `values` from a dense table's column."""
    first, stride = first_row * cells.row_stride + column * cells.column_stride, cells.row_stride
    if cells.is_single:
        _read_every(view(cells.data, np.float32)[first:], stride, values)
    elif cells.is_byte:
        _read_every(cells.data[first:], stride, values)
    else:
        _read_every(view(cells.data, np.float64)[first:], stride, values)


@kernel
def read_columns(cells: Cells, first_column: int, n_rows: int, values: Floats) -> None:
    """Fill `values` with whole columns, a tile at a time so that no cache line is fetched twice."""
    for start in range(0, n_rows, _TILE):
        for column in range(len(values) // n_rows):
            tile = values[column * n_rows + start :][: smaller(_TILE, n_rows - start)]
            read_column(cells, first_column + column, start, tile)


def column_blocks(n_rows: int, n_columns: int, n_threads: int) -> list[range]:
    """Groups of columns to read together: few enough to be small, and enough for each thread."""
    n_cells = min(max(n_rows * n_columns // (8 * n_threads), 1 << 16), _BLOCK_CELLS)
    size = max(1, min(n_cells // n_rows, -(-n_columns // (2 * n_threads))))
    return [range(first, min(first + size, n_columns)) for first in range(0, n_columns, size)]
