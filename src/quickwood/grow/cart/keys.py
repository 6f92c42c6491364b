"""Fetches the keys that order a node's rows in each column of a bundle."""

from typing import NamedTuple

import numpy as np

from quickwood.data.cells import count_below
from quickwood.data.ranks import RankTable
from quickwood.grow.cart.summary import items_of, rows_of
from quickwood.grow.cart.workspace import LANES, MISSING, PAIR, Work
from quickwood.runtime.arrays import Array, Ints, Record
from quickwood.runtime.jit import inline, subroutine
from quickwood.runtime.machine import bit_length
from quickwood.runtime.span import view
from quickwood.runtime.vectors import Vector, larger, load, smaller, splat, store, vector, where

_LEVEL_KEYS = 2.0**30


class Extent(NamedTuple):
    """Of each lane's keys. `low` is above `high` where all are missing."""

    low: Vector
    high: Vector
    has_missing: Vector


@inline
def extent_of(keys: Ints, n_rows: int) -> Extent:
    low = splat(np.int32(MISSING), LANES)
    high = top = splat(np.int32(0), LANES)
    for i in range(n_rows):
        key = load(keys, i * LANES, LANES)
        low, high, top = smaller(low, key), larger(high, key + 1), larger(top, key)
    return Extent(low, high - 1, top == MISSING)


@inline
def _rank_at(ranks: Array, offset: int) -> Vector:
    return np.int32(view(ranks[offset:], np.int32)[0])


@inline
def _place(table: RankTable, column: int, by_row: bool) -> tuple[Array, int]:
    own = table.columns[column]
    if by_row:
        return table.by_row[own.row_offset :], table.row_width
    return table.by_column[own.offset :], own.width


@subroutine
def fetch_dense(work: Work, node: Record, n_lanes: int) -> None:
    """Lanes that are not in use repeat the first."""
    table, lanes, row_ids, keys = work.table, work.lanes, rows_of(work, node), work.rows.keys
    by_row = len(row_ids) * 16 < table.n_rows
    a, b, c, d = lanes[0].column, lanes[1].column, lanes[2].column, lanes[3].column
    columns = table.columns
    masks = vector(columns[a].mask, columns[b].mask, columns[c].mask, columns[d].mask)
    ranks_a, step_a = _place(table, a, by_row)
    if n_lanes == 1:
        for i in range(len(row_ids)):
            ranks = splat(_rank_at(ranks_a, row_ids[i] * step_a), LANES)
            store(keys, i * LANES, (ranks & masks[0]) - 1 & MISSING)
        return
    ranks_b, step_b = _place(table, b, by_row)
    ranks_c, step_c = _place(table, c, by_row)
    ranks_d, step_d = _place(table, d, by_row)
    for i in range(len(row_ids)):
        row = row_ids[i]
        ranks = vector(
            _rank_at(ranks_a, row * step_a), _rank_at(ranks_b, row * step_b),
            _rank_at(ranks_c, row * step_c), _rank_at(ranks_d, row * step_d),
        )  # fmt: skip
        store(keys, i * LANES, (ranks & masks) - 1 & MISSING)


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
    found, n_found = work.sorting.spare, 0
    if len(entry_rows) < 2 * len(row_ids) * bit_length(len(entry_rows)):
        for entry in range(len(entry_rows)):
            position = work.position[entry_rows[entry]] - node.start
            found[n_found] = (table.entry_rank[first + entry] - 1 & MISSING) << 32 | position
            n_found += (position >= 0) & (position < len(row_ids))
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


@subroutine
def order_levels(work: Work, node: Record, lane: int) -> int:
    """Replace a lane's category codes by keys in the order of their mean target.

    Returns the number of levels. They are listed in `touched`, with their keys in `level_keys`.
    """
    keys, items, sums, levels = (
        work.rows.keys[lane:],
        items_of(work, node),
        work.level_sums,
        work.touched,
    )
    n_rows, n_levels, focus, pivot = node.stop - node.start, 0, node.focus, items[1]
    unused = len(work.level_keys) - 1  # Takes the missing rows.
    for i in range(n_rows):
        level, weight, value = smaller(keys[i * LANES], unused), items[2 * i], items[2 * i + 1]
        amount = value - pivot if focus < 0 else 1.0 * (value == focus)
        before = load(sums, 2 * level, 2)
        store(sums, 2 * level, before + vector(weight, weight * amount))
        levels[n_levels] = level
        n_levels += (before[0] == 0) & (level != unused)
    low, high = np.inf, -np.inf
    for i in range(n_levels):
        mean = sums[2 * levels[i] + 1] = sums[2 * levels[i] + 1] / sums[2 * levels[i]]
        low, high = smaller(low, mean), larger(high, mean)
    scale = _LEVEL_KEYS / (high - low)
    for i in range(n_levels):
        level = levels[i]
        # Levels with one mean may still differ together with another column, as in XOR.
        key = where(scale < np.inf, (sums[2 * level + 1] - low) * scale + 0.5, float(level))
        work.level_keys[level] = int(key)
        store(sums, 2 * level, splat(0.0, 2))
    for i in range(n_rows):
        keys[i * LANES] = work.level_keys[smaller(keys[i * LANES], unused)]
    return n_levels
