"""Fetches the keys that order a node's rows in each column of a bundle."""

from typing import NamedTuple

import numpy as np

from quickwood.data.cells import count_below
from quickwood.data.ranks import RankTable, rank_at
from quickwood.grow.cart.summary import rows_of
from quickwood.grow.cart.workspace import LANES, MISSING, PAIR, Work
from quickwood.runtime.arrays import Array, Ints, Record
from quickwood.runtime.jit import inline, subroutine
from quickwood.runtime.machine import bit_length
from quickwood.runtime.vectors import Vector, larger, load, shuffle, smaller, splat, store, vector


class Extent(NamedTuple):
    """Of each lane's keys. `low` is above `high` where all are missing."""

    low: Vector
    high: Vector
    has_missing: Vector


@inline
def _halves(lanes: Vector) -> tuple[Vector, Vector]:
    return shuffle(lanes, lanes, 0, 1, 2, 3), shuffle(lanes, lanes, 4, 5, 6, 7)


@inline
def extent_of(keys: Ints, n_rows: int) -> Extent:
    """Each lane's lowest and highest key, and whether any is missing."""
    # Rows are read two at a time, so the last is repeated. Adding 1 wraps MISSING to the bottom.
    low = splat(np.int32(MISSING), 8)
    high = top = splat(np.int32(0), 8)
    store(keys, n_rows * LANES, load(keys, (n_rows - 1) * LANES, LANES))
    for i in range(0, n_rows * LANES, 8):
        key = load(keys, i, 8)
        low, high, top = smaller(low, key), larger(high, key + 1), larger(top, key)
    return Extent(
        smaller(*_halves(low)), larger(*_halves(high)) - 1, larger(*_halves(top)) == MISSING
    )


@inline
def _place(table: RankTable, column: int, by_row: bool) -> tuple[Array, int]:
    own = table.columns[column]
    if by_row:
        return table.by_row[own.row_offset :], table.row_width
    return table.by_column[own.offset :], own.width


@subroutine
def fetch_dense(work: Work, node: Record, n_lanes: int) -> None:
    """Fill `rows.keys` from a dense table. Lanes that are not in use repeat the first."""
    table, lanes, row_ids, keys = work.table, work.lanes, rows_of(work, node), work.rows.keys
    by_row = len(row_ids) * 16 < table.n_rows
    a, b, c, d = lanes[0].column, lanes[1].column, lanes[2].column, lanes[3].column
    columns = table.columns
    masks = vector(columns[a].mask, columns[b].mask, columns[c].mask, columns[d].mask)
    biases = vector(columns[a].bias, columns[b].bias, columns[c].bias, columns[d].bias)
    ranks_a, step_a = _place(table, a, by_row)
    if n_lanes == 1:
        for i in range(len(row_ids)):
            ranks = splat(np.int32(rank_at(ranks_a, row_ids[i] * step_a)), LANES)
            store(keys, i * LANES, (ranks & masks[0]) - biases[0] & MISSING)
        return
    ranks_b, step_b = _place(table, b, by_row)
    ranks_c, step_c = _place(table, c, by_row)
    ranks_d, step_d = _place(table, d, by_row)
    for i in range(len(row_ids)):
        row = row_ids[i]
        ranks = vector(
            np.int32(rank_at(ranks_a, row * step_a)), rank_at(ranks_b, row * step_b),
            rank_at(ranks_c, row * step_c), rank_at(ranks_d, row * step_d),
        )  # fmt: skip
        store(keys, i * LANES, (ranks & masks) - biases & MISSING)


@inline
def _zero_keys(work: Work) -> Vector:
    lanes, columns = work.lanes, work.table.columns
    zeros = vector(
        columns[lanes[0].column].zero_rank, columns[lanes[1].column].zero_rank,
        columns[lanes[2].column].zero_rank, columns[lanes[3].column].zero_rank,
    )  # fmt: skip
    return zeros - 1 & MISSING


@subroutine
def _find_entries(work: Work, node: Record, lane: int) -> int:
    """List the node's stored entries as `key << 32 | position` in `sorting.spare`."""
    table, column, row_ids = work.table, work.lanes[lane].column, rows_of(work, node)
    first = table.entry_start[column]
    entry_rows = table.entry_row[first : table.entry_start[column + 1]]
    found, n_found, positions, start = work.sorting.spare, 0, work.position, node.start
    if len(entry_rows) < 4 * len(row_ids) * bit_length(len(entry_rows)):
        for entry in range(len(entry_rows)):
            found[n_found] = entry
            n_found += int(
                np.uint64(positions[entry_rows[entry]] - start) < np.uint64(len(row_ids))
            )
        for i in range(n_found):
            position = int(positions[entry_rows[found[i]]]) - start
            found[i] = (table.entry_rank[first + found[i]] - 1 & MISSING) << 32 | position
    else:
        for position in range(len(row_ids)):
            entry = count_below(entry_rows, row_ids[position])
            if entry < len(entry_rows) and entry_rows[entry] == row_ids[position]:
                found[n_found] = (table.entry_rank[first + entry] - 1 & MISSING) << 32 | position
                n_found += 1
    return n_found


@subroutine
def fetch(work: Work, node: Record, n_lanes: int) -> None:
    if len(work.position) == 0:
        fetch_dense(work, node, n_lanes)
        return
    keys, zeros = work.rows.keys, _zero_keys(work)
    for i in range(node.stop - node.start):
        store(keys, i * LANES, zeros)
    for lane in range(n_lanes):
        for i in range(_find_entries(work, node, lane)):
            entry = work.sorting.spare[i]
            keys[(entry & MISSING) * LANES + lane] = entry >> 32


@subroutine
def fetch_stored(work: Work, node: Record, n_lanes: int) -> int:
    """Fill `sparse_rows` with the rows that have an entry in some lane, and count them.

    All other rows are zero in every lane, and are summed into one stand-in row a pair. This is
    only for rows that add to a single pair.
    """
    rows, short, slot_of = work.rows, work.sparse_rows, work.sparse_slot
    zeros, n_pairs = _zero_keys(work), work.state[0].n_pairs
    for pair in range(n_pairs):
        store(short.keys, pair * LANES, zeros)
        totals = vector(work.totals[pair * PAIR], work.totals[pair * PAIR + LANES])
        store(short.amounts, 2 * pair, totals)
        short.pair_offset[pair] = pair * PAIR
    n_rows = n_pairs
    for lane in range(n_lanes):
        for i in range(_find_entries(work, node, lane)):
            entry = work.sorting.spare[i]
            position = entry & MISSING
            if slot_of[position] == 0:
                slot_of[position], work.touched[n_rows] = n_rows, position
                amounts, offset = load(rows.amounts, 2 * position, 2), rows.pair_offset[position]
                store(short.keys, n_rows * LANES, zeros)
                store(short.amounts, 2 * n_rows, amounts)
                rest = 2 * (offset // PAIR)
                store(short.amounts, rest, load(short.amounts, rest, 2) - amounts)
                short.pair_offset[n_rows] = offset
                n_rows += 1
            short.keys[slot_of[position] * LANES + lane] = entry >> 32
    for i in range(n_pairs, n_rows):
        slot_of[work.touched[i]] = 0
    return n_rows


@inline
def fetch_column(work: Work, number: int, column: int) -> None:
    """Fetch one column's keys into lane 0."""
    for lane in range(LANES):
        work.lanes[lane].column = column
    fetch(work, work.nodes[number], 1)
    work.state[0].keyed_node = number
