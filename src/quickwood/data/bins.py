"""Replaces each value by the number of its bin."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, NamedTuple, TypeAlias

import numpy as np

from quickwood.data.binning import Binning
from quickwood.data.cells import Cells, cells_of, count_below, read_column
from quickwood.data.edges import MAX_EDGES, TILE, EdgeIndex, find_bins, index_edges
from quickwood.runtime.arrays import (
    Array,
    Floats,
    Int32s,
    Int64s,
    Ints,
    Matrix,
    UInt8s,
    UInt16s,
    record_type,
)
from quickwood.runtime.jit import inline, kernel
from quickwood.runtime.span import on_stack
from quickwood.runtime.threads import run_blocks, run_tasks
from quickwood.runtime.vectors import smaller

_SHARING_ROWS = 4000  # With fewer, taking shared bytes apart again costs more than it saves.
_LARGE_TASK_CELLS = 1 << 22
_SPARSE_BELOW = 1 / 12  # Of the cells stored.

# A column's part of a histogram is `n_slots` from `slot`: its bins, missing, and padding to four.
COLUMN = record_type(
    slot=np.int64, n_slots=np.int32, missing_bin=np.int32, zero_bin=np.int32,
    place=np.int32, bits=np.int32, is_category=np.bool_,
)  # fmt: skip

Bins: TypeAlias = UInt8s | UInt16s


class BinTable(NamedTuple):
    """Dense bins are held twice: by row for histograms, and by column for partitioning.

    By row, neighbouring columns with few bins share a byte, the first in its high bits, so that
    one add to a histogram serves them all.

    Sparse bins are held as in CSR and in CSC. Bins are uint8, or uint16 if a column needs it.
    """

    n_rows: int
    columns: Annotated[Array, COLUMN]
    by_row: Bins
    place_start: Int64s  # The first column in each place of a row.
    by_column: Bins
    row_start: Int64s
    row_slots: Int32s
    column_start: Int64s
    column_rows: Int32s


@inline
def _bin_of(binning: Binning, column: int, value: float) -> int:
    marks = binning.marks[binning.start[column] : binning.start[column + 1]]
    found = count_below(marks, value)
    if binning.is_category[column] and found < len(marks) and marks[found] != value:
        return len(marks)
    return found if value == value else len(marks)


@kernel
def _bin_entries(binning: Binning, columns: Int64s, values: Floats, bins: Int32s) -> None:
    for i in range(len(values)):
        bins[i] = _bin_of(binning, columns[i], values[i])


@kernel
def _bin_rows(
    binning: Binning, index: EdgeIndex, cells: Cells, start: int, stop: int, shift: int,
    table: BinTable,
) -> None:  # fmt: skip
    n_columns, tile = len(table.columns), on_stack(TILE, np.float64)
    for first in range(start, stop, TILE):
        values = tile[: smaller(TILE, stop - first)]
        for column in range(n_columns):
            read_column(cells, column, first, values)
            bins = table.by_column[column * table.n_rows + shift + first :]
            marks = binning.marks[binning.start[column] :]
            missing = table.columns[column].missing_bin
            if missing > MAX_EDGES:
                for i in range(len(values)):
                    bins[i] = _bin_of(binning, column, values[i])
            else:
                find_bins(index, column, tile, len(values), missing, bins)
                for i in range(len(values) if binning.is_category[column] else 0):
                    is_known = marks[smaller(bins[i], missing - 1)] == values[i]
                    bins[i] = bins[i] if is_known else missing


@kernel
def _pack_rows(table: BinTable, start: int, stop: int) -> None:
    n_places, tile = len(table.place_start) - 1, on_stack(TILE, np.uint16)
    for first in range(start, stop, TILE):
        codes = tile[: smaller(TILE, stop - first)]
        for place in range(n_places):
            for i in range(len(codes)):
                codes[i] = 0
            for column in range(table.place_start[place], table.place_start[place + 1]):
                bins = table.by_column[column * table.n_rows + first :]
                bits = table.columns[column].bits
                for i in range(len(codes)):
                    codes[i] = codes[i] << bits | bins[i]
            by_row = table.by_row[first * n_places + place :]
            for i in range(len(codes)):
                by_row[i * n_places] = codes[i]


def _with_rows(table: BinTable, n_threads: int) -> BinTable:
    n_rows, columns = table.n_rows, table.columns
    n_parts = min(n_threads, len(columns), 1 + len(table.by_column) // _LARGE_TASK_CELLS)
    parts = np.array_split(table.by_column.reshape(len(columns), n_rows), n_parts)
    largest = run_tasks(lambda i, _: parts[i].max(axis=1, initial=1), n_parts, n_threads)
    columns["bits"] = np.frexp(np.concatenate(largest))[1]
    starts, n_free = [], 0
    for column, bits in enumerate(columns["bits"].tolist()):
        if bits > n_free or n_rows < _SHARING_ROWS:
            starts.append(column)
            n_free = 8
        n_free -= bits
    place_start = np.array([*starts, len(columns)], np.int64)
    columns["place"] = np.repeat(np.arange(len(starts)), np.diff(place_start))
    by_row = np.empty(n_rows * len(starts), table.by_column.dtype)
    table = table._replace(by_row=by_row, place_start=place_start)
    step = max(TILE, 2**20 // len(columns))
    run_blocks(partial(_pack_rows, table), n_rows, step, n_threads)
    return table


def _bins_of(binning: Binning, columns: Ints, values: Array) -> Ints:
    bins = np.empty(len(values), np.int32)
    _bin_entries(binning, columns.astype(np.int64), values.astype(np.float64), bins)
    return bins


def describe_columns(binning: Binning) -> Array:
    counts = np.diff(binning.start)
    columns = np.zeros(len(counts), COLUMN)
    columns["missing_bin"], columns["is_category"] = counts, binning.is_category
    columns["n_slots"] = n_slots = counts + 4 & -4
    columns["slot"] = np.cumsum(n_slots) - n_slots
    columns["zero_bin"] = _bins_of(binning, np.arange(len(counts)), np.zeros(len(counts)))
    return columns


def _bin_sparse(binning: Binning, matrix: Matrix, table: BinTable) -> BinTable:
    columns, matrix = table.columns, matrix.tocsr()
    bins = _bins_of(binning, matrix.indices, matrix.data)
    by_column = type(matrix)((bins, matrix.indices, matrix.indptr), matrix.shape).tocsc()
    return table._replace(
        by_column=by_column.data.astype(table.by_row.dtype),
        row_start=matrix.indptr.astype(np.int64),
        row_slots=(columns["slot"][matrix.indices] + bins).astype(np.int32),
        column_start=by_column.indptr.astype(np.int64),
        column_rows=by_column.indices.astype(np.int32),
    )


def bin_table(binning: Binning, parts: Sequence[Matrix], n_threads: int) -> BinTable:
    """The rows of all the parts, one part after another. A part need only give slices of rows."""
    columns = describe_columns(binning)
    n_rows, counts = sum(part.shape[0] for part in parts), columns["missing_bin"]
    no_bins: Array = np.zeros(0, np.uint8 if counts.max() <= MAX_EDGES else np.uint16)
    no_starts, no_entries = np.zeros(0, np.int64), np.zeros(0, np.int32)
    table = BinTable(
        n_rows, columns, no_bins, no_starts, no_bins, no_starts, no_entries, no_starts, no_entries
    )
    if getattr(parts[0], "nnz", np.inf) < _SPARSE_BELOW * np.prod(parts[0].shape):
        import scipy.sparse

        stacked = scipy.sparse.vstack([scipy.sparse.csr_array(part) for part in parts])
        return _bin_sparse(binning, stacked, table)
    table = table._replace(by_column=np.empty(n_rows * len(columns), no_bins.dtype))
    owner = np.repeat(np.arange(len(counts)), counts)
    position = np.arange(len(owner)) - binning.start[owner]
    fits = position < MAX_EDGES
    index = index_edges(binning.marks[fits], owner[fits], position[fits], len(counts))
    step, shift, tasks = max(TILE, 2**17 // len(columns)), 0, []
    for part in parts:
        source = cells_of(part) if isinstance(part, np.ndarray) else part
        source = part.tocsr() if hasattr(part, "nnz") else source
        n_part = part.shape[0]
        tasks += [(source, row, min(row + step, n_part), shift) for row in range(0, n_part, step)]
        shift += n_part

    def bin_rows(task: int, _: int) -> None:
        source, start, stop, shift = tasks[task]
        if not isinstance(source, Cells):
            block = source[start:stop]
            source = cells_of(block.toarray() if hasattr(block, "nnz") else block)
            start, stop, shift = 0, stop - start, shift + start
        _bin_rows(binning, index, source, start, stop, shift, table)

    run_tasks(bin_rows, len(tasks), n_threads)
    return _with_rows(table, n_threads)
