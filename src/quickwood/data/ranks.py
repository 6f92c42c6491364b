"""Replaces each value by its rank in its column, which is all that a CART grower compares."""

from functools import partial
from typing import Annotated, Any, NamedTuple

import numpy as np

from quickwood.data.cells import Cells, cells_of, column_blocks, read_columns
from quickwood.runtime.arrays import (
    Array,
    Floats,
    Int32s,
    Int64s,
    Ints,
    Matrix,
    UInt8s,
    record_type,
    reserve,
)
from quickwood.runtime.jit import inline, kernel
from quickwood.runtime.machine import atomic_add, bit_length
from quickwood.runtime.span import view
from quickwood.runtime.threads import run_blocks, run_tasks
from quickwood.runtime.vectors import (
    Vector,
    convert,
    lane_bits,
    larger,
    load,
    reinterpret,
    smaller,
    splat,
    vector,
    where,
)

# A rank is the four bytes at `offset + row * stride`, under `mask`. Its key is `bias` less.
# Its byte key is its rank, if that fits, and otherwise its `byte_key`.
COLUMN = record_type(
    offset=np.int64, width=np.int64, mask=np.int32, row_offset=np.int32, n_levels=np.int32,
    zero_rank=np.int32, bias=np.int32, byte_offset=np.int64, byte_shift=np.int32,
    last_byte=np.int32, has_whole_keys=np.bool_,
)  # fmt: skip
_UNRANKED = 0
_PADDING = 4
_EDGE_BYTES = 256 * 2 * 4
_VECTOR_BYTES = 32  # That may be read from the last rank on.
_MAX_COUNTED = 1 << 17


class RankTable(NamedTuple):
    """Rank 0 is missing. A category's rank is its code plus 1; a number's counts distinct values.

    Whole numbers with none missing start from rank 0 instead, so that 256 values fit in a byte.
    Dense ranks are held twice: by column, in as few bytes as it needs, for nodes with a good share
    of the rows, and by row, all in one width, for the rest. Sparse ranks are held as in CSC.
    """

    cells: Cells  # For the values on either side of a split.
    n_rows: int
    columns: Annotated[Array, COLUMN]
    by_column: UInt8s
    by_row: UInt8s
    row_width: int
    rank_width: int  # In `by_row`.
    entry_start: Int64s
    entry_row: Int32s
    entry_rank: Int32s


class _Store(NamedTuple):
    """Columns are packed in the order that they are finished, and the rest is never touched."""

    by_column: UInt8s
    n_used: Int64s


@inline
def rank_at(ranks: UInt8s, offset: int) -> int:
    """The four bytes from `offset` on, which hold a rank under its column's mask."""
    return view(ranks[offset:], np.int32)[0]


@inline
def byte_key(key: int, shift: int) -> int:
    """Neighbouring keys share a byte. Byte 0 is for missing values, whose key here is -1."""
    return (key >> shift) + 1


@inline
def _set_width(column: Any, largest_rank: int) -> None:
    column.width = larger((bit_length(largest_rank) + 7) >> 3, 1)
    column.mask = (1 << 8 * column.width) - 1
    column.byte_shift, column.last_byte = 0, largest_rank
    while column.last_byte > 255:
        column.byte_shift += 1
        column.last_byte = byte_key(largest_rank - column.bias, column.byte_shift)


@inline
def edge_rows(by_column: UInt8s, column: Any) -> Int32s:
    """For each byte of a column with several keys to a byte, two rows that bound its keys.

    The row with the lowest key comes first. They are stored before the column's bytes.
    """
    return view(by_column[column.byte_offset - _EDGE_BYTES : column.byte_offset], np.int32)


@inline
def _store_bytes(column: Any, ranks: Ints, store: _Store) -> None:
    column.byte_offset = atomic_add(store.n_used, 0, _EDGE_BYTES + len(ranks)) + _EDGE_BYTES
    target, edges = store.by_column[column.byte_offset :], edge_rows(store.by_column, column)
    bias, shift = column.bias, column.byte_shift
    for row in range(len(ranks)):
        key = ranks[row] - bias
        target[row] = byte = byte_key(key, shift)
        within = key & (1 << shift) - 1
        # Rows with neither key write to byte 0, whose edges are never read.
        place = where(within == 0, 2 * byte, where(within == (1 << shift) - 1, 2 * byte + 1, 0))
        edges[place] = row


@inline
def _store_ranks(column: Any, ranks: Ints, store: _Store) -> None:
    width = column.width
    column.offset = atomic_add(store.n_used, 0, len(ranks) * width + _PADDING)
    target = store.by_column[column.offset :]
    if width == 1:  # The same, in a loop that takes vector instructions.
        for row in range(len(ranks)):
            target[row] = ranks[row]
    else:
        for row in range(len(ranks)):
            view(target[row * width :], np.int32)[0] = ranks[row]
    column.byte_offset = column.offset
    if width > 1:
        _store_bytes(column, ranks, store)


@inline
def _last_three(values: Floats, first: int) -> Vector:
    last = len(values) - 1
    return vector(values[first], values[smaller(first + 1, last)], values[last], values[last])


@inline
def _has_fraction(values: Vector) -> Vector:
    """A float of 2**52 or more has no fraction, so adding that much rounds a smaller one."""
    size = larger(values, 0.0 - values)
    return (size < 2.0**52) & (
        (size + 2.0**52 - 2.0**52 < size) | (size + 2.0**52 - 2.0**52 > size)
    )


@inline
def _whole_range(values: Floats) -> tuple[bool, float, float]:
    """Whether all values that are present are whole numbers, and their lowest and highest."""
    lows, highs, n_grouped = splat(np.inf, 4), splat(-np.inf, 4), len(values) & ~3
    for row in range(0, len(values), 4):
        four = load(values, row, 4) if row < n_grouped else _last_three(values, n_grouped)
        lows, highs = smaller(four, lows), larger(four, highs)
        if lane_bits(_has_fraction(four)):
            return False, 0.0, 0.0
    low = smaller(smaller(lows[0], lows[1]), smaller(lows[2], lows[3]))
    return True, low, larger(larger(highs[0], highs[1]), larger(highs[2], highs[3]))


@inline
def _rank_whole_numbers(column: Any, values: Floats, ranks: Ints, seen: Ints) -> bool:
    """Rank by counting, if the values are whole numbers close together."""
    is_whole, low, high = _whole_range(values)
    if not is_whole:
        return False
    if column.n_levels > 0 or low > high:
        low, high = 0.0, float(column.n_levels)
    elif not high - low < len(seen) - 1:
        return False
    for row in range(len(values)):
        ranks[row] = convert(
            where(values[row] == values[row], values[row] - low + 1, 0.0), np.int32
        )
    largest = int(high - low) + 1
    if column.n_levels == 0:
        for number in range(largest + 1):
            seen[number] = 0
        for row in range(len(values)):
            seen[ranks[row]] = 1
        column.bias, seen[0] = seen[0], seen[0] - 1
        for number in range(largest):
            seen[number + 1] += seen[number]
        for row in range(len(values)):
            ranks[row] = seen[ranks[row]]
        largest = seen[largest]
    _set_width(column, largest)
    return True


@kernel
def _rank_or_key(
    columns: Annotated[Array, COLUMN],
    values: Floats,
    keys: Int64s,
    ranks: Int32s,
    seen: Int32s,
    store: _Store,
) -> None:
    """Rank the easy columns. For the others make keys to sort: high bits of the value, then row."""
    n_rows = len(ranks)
    row_mask = (1 << bit_length(n_rows)) - 1
    for number in range(len(columns)):
        own = values[number * n_rows :][:n_rows]
        if _rank_whole_numbers(columns[number], own, ranks, seen):
            _store_ranks(columns[number], ranks, store)
            continue
        lost, own_keys = 0, keys[number * n_rows :]
        for row in range(n_rows):
            bits, is_present = reinterpret(own[row] + 0.0, np.int64), own[row] == own[row]
            key = where(is_present, bits ^ (bits >> 63 & 2**63 - 1), 2**63 - 1)
            own_keys[row], lost = (
                key & ~row_mask | row,
                lost | where(is_present, bits & row_mask, 0),
            )
        columns[number].has_whole_keys = lost == 0


@inline
def _rank_by_keys(keys: Ints, ranks: Ints, row_mask: int) -> int:
    """Rank sorted keys that hold all their values' bits, as a float32's do. Returns the last."""
    rank, previous, missing = 0, 0, 2**63 - 1
    for i in range(len(keys)):
        value = keys[i] | row_mask
        rank += (value != previous) & (value != missing)
        ranks[keys[i] & row_mask], previous = where(value != missing, rank, 0), value
    return rank


@inline
def _rank_by_values(values: Floats, keys: Ints, ranks: Ints, row_mask: int) -> int:
    """Finish sorting keys that lost some bits, and rank them. Returns the last rank, or -1 if the
    sort would be slow."""
    budget = 8 * len(ranks)
    for i in range(1, len(keys)):
        key, place = keys[i], i
        while place > 0 and (keys[place - 1] ^ key) & ~row_mask == 0:
            if not values[keys[place - 1] & row_mask] > values[key & row_mask]:
                break
            keys[place - 1], keys[place] = key, keys[place - 1]
            place, budget = place - 1, budget - 1
        if budget < 0:
            return -1
    rank, previous = 0, np.nan
    for i in range(len(keys)):
        value = values[keys[i] & row_mask]
        rank += (value != previous) & (value == value)
        ranks[keys[i] & row_mask], previous = where(value == value, rank, 0), value
    return rank


@kernel
def _rank_sorted(
    columns: Annotated[Array, COLUMN], values: Floats, keys: Int64s, ranks: Int32s, store: _Store
) -> bool:
    """Rank one column, unless its keys lost so many bits that finishing the sort would be slow."""
    row_mask = (1 << bit_length(len(ranks))) - 1
    if columns[0].has_whole_keys:
        rank = _rank_by_keys(keys, ranks, row_mask)
    else:
        rank = _rank_by_values(values, keys, ranks, row_mask)
    if rank < 0:
        return False
    _set_width(columns[0], rank)
    _store_ranks(columns[0], ranks, store)
    return True


@kernel
def _copy_to_rows(table: RankTable, start: int, stop: int) -> None:
    for tile in range(start, stop, 128):
        for number in range(len(table.columns)):
            column = table.columns[number]
            source, target = table.by_column[column.offset :], table.by_row[column.row_offset :]
            width = column.width
            for row in range(tile, smaller(tile + 128, stop)):
                rank = rank_at(source, row * width)
                view(target[row * table.row_width :], np.int32)[0] = rank


def _rank_dense(matrix: Matrix, table: RankTable, n_threads: int) -> RankTable:
    n_rows, n_columns = matrix.shape
    columns = table.columns
    widest = (max(n_rows, int(columns["n_levels"].max()) + 1).bit_length() + 7) // 8
    n_bytes = n_rows * widest + _PADDING + (n_rows + _EDGE_BYTES) * (widest > 1)
    by_column = np.empty(n_columns * n_bytes, np.uint8)
    store = _Store(by_column, np.zeros(1, np.int64))
    blocks = column_blocks(n_rows, n_columns, n_threads)
    by_columns = None if isinstance(matrix, np.ndarray) else matrix.tocsc()
    n_workers, n_seen = min(n_threads, len(blocks)), min(_MAX_COUNTED, 8 * n_rows)
    wide = reserve(n_workers * 2 * len(blocks[0]) * n_rows, np.float64)
    wide = wide.reshape(n_workers, 2, -1, n_rows)
    narrow = np.empty((n_workers, n_rows + n_seen), np.int32)

    def rank_block(number: int, worker: int) -> None:
        block = slice(blocks[number].start, blocks[number].stop)
        own = columns[block]
        values, keys = wide[worker, 0, : len(own)], wide[worker, 1, : len(own)].view(np.int64)
        ranks, seen = narrow[worker, :n_rows], narrow[worker, n_rows:]
        if by_columns is None:
            read_columns(table.cells, block.start, n_rows, values)
        else:
            values[:] = by_columns[:, block].toarray().T
        _rank_or_key(own, values, keys, ranks, seen, store)
        for i in np.flatnonzero(own["width"] == _UNRANKED).tolist():
            keys[i].sort()
            if not _rank_sorted(own[i:], values[i], keys[i], ranks, store):
                _rank_sorted(own[i:], values[i], np.argsort(values[i]), ranks, store)

    run_tasks(rank_block, len(blocks), n_threads)
    return table._replace(by_column=by_column)


def _with_rows(table: RankTable, n_threads: int) -> RankTable:
    columns, n_rows = table.columns, table.n_rows
    rank_width = 1 << (int(columns["width"].max()) - 1).bit_length()
    columns["row_offset"] = np.arange(len(columns)) * rank_width
    # Each rank is written as four bytes, which must not spill into the next row.
    row_width = int(columns["row_offset"][-1]) + _PADDING
    by_row = np.empty(n_rows * row_width + _VECTOR_BYTES, np.uint8)
    table = table._replace(by_row=by_row, row_width=row_width, rank_width=rank_width)
    step = max(128, 2**19 // len(columns))
    run_blocks(partial(_copy_to_rows, table), n_rows, step, n_threads)
    return table


def _rank_sparse(matrix: Matrix, table: RankTable) -> RankTable:
    matrix, columns = matrix.tocsc(), table.columns
    counts = np.diff(matrix.indptr)
    has_zeros = np.flatnonzero(counts < table.n_rows)
    owner = np.concatenate([np.repeat(np.arange(len(counts)), counts), has_zeros])
    values = np.concatenate([matrix.data, np.zeros(len(has_zeros))])
    keys, number = np.unique(
        owner << 32 | np.unique(values, return_inverse=True)[1], return_inverse=True
    )
    first = np.searchsorted(keys >> 32, np.arange(len(counts)))
    ranks = np.where(columns["n_levels"][owner] > 0, values, number - first[owner]) + 1
    ranks = np.where(np.isnan(values), 0, ranks).astype(np.int32)
    columns["zero_rank"][has_zeros] = ranks[matrix.nnz :]
    return table._replace(
        entry_start=matrix.indptr.astype(np.int64),
        entry_row=matrix.indices.astype(np.int32),
        entry_rank=ranks[: matrix.nnz],
    )


def rank_table(matrix: Matrix, n_levels: Ints, n_threads: int) -> RankTable:
    n_rows, n_columns = matrix.shape
    columns = np.zeros(n_columns, COLUMN)
    columns["n_levels"], columns["bias"] = n_levels, 1
    no_bytes, no_entries = np.zeros(0, np.uint8), np.zeros(0, np.int32)
    table = RankTable(
        cells_of(matrix), n_rows, columns, no_bytes, no_bytes, 0, 0,
        np.zeros(0, np.int64), no_entries, no_entries,
    )  # fmt: skip
    if not isinstance(matrix, np.ndarray) and n_rows * n_columns > 16 * matrix.nnz:
        return _rank_sparse(matrix, table)
    n_threads = n_threads if n_rows * n_columns > 20_000 else 1
    return _with_rows(_rank_dense(matrix, table, n_threads), n_threads)
