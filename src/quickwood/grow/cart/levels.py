"""Gives categories an order, by their mean target, so that they split as numbers do.

An exact tree orders the levels afresh in every node. Some order of many levels fits any target, so
in a single tree a column of many must beat chance, and is given up once they have too few rows.

An ensemble's tree orders them once, at its root: that is several times faster, and a handful of
rows cannot find a flattering order. Where there are many levels, half the trees keep them in the
order of their codes: otherwise all the trees agree too well, and are sure of themselves where they
are wrong.
"""

import numpy as np

from quickwood.grow.cart.keys import fetch_column
from quickwood.grow.cart.summary import items_of
from quickwood.grow.cart.workspace import EXACT, LANES, MISSING, Work
from quickwood.model.trees import CATEGORICAL, MISSING_LEFT
from quickwood.runtime.arrays import Ints, Record
from quickwood.runtime.jit import inline, subroutine
from quickwood.runtime.random import draw_below
from quickwood.runtime.sorting import LOW_HALF, sort_by_high_half
from quickwood.runtime.vectors import larger, load, smaller, splat, store, vector, where

_LEVEL_KEYS = 2.0**30
_LISTED_LEVELS = 32  # Up to this many, levels that a node lacks take their side from the order.
_TRUSTED_LEVELS = 64  # An exact tree takes the gain of a column with no more at face value.
_PRIOR_ROWS = 10.0
# Ordering k levels by their own targets finds gain in pure noise, about this many rows' worth of
# variance a level. Ensembles subtract it, or columns with many rare levels would win every node.
_OPTIMISM = 0.6


@inline
def level_keys(work: Work, column: int) -> Ints:
    """The key of each level, and last that of missing values."""
    return work.level_keys[work.level_start[column] : work.level_start[column + 1]]


@subroutine
def _key_by_mean(work: Work, node: Record, lane: int, focus: int, prior: float) -> int:
    """Set the keys of the levels in the lane's rows, list them in `touched` and count them.

    The mean is of the target or, if `focus` is a class, of being in it.
    """
    codes, items, sums = work.rows.keys[lane:], items_of(work, node), work.level_sums
    keys, levels = level_keys(work, work.lanes[lane].column), work.touched
    n_levels, missing, pivot, total = 0, len(keys) - 1, items[1], 0.0
    for i in range(node.stop - node.start):
        level, weight, value = smaller(codes[i * LANES], missing), items[2 * i], items[2 * i + 1]
        amount = weight * (value - pivot if focus < 0 else 1.0 * (value == focus))
        before = load(sums, 2 * level, 2)
        store(sums, 2 * level, before + vector(weight, amount))
        levels[n_levels], total = level, total + amount
        n_levels += (before[0] == 0) & (level != missing)
    low, high, shift = np.inf, -np.inf, prior * total / node.weight
    for i in range(n_levels):
        own = sums[2 * levels[i] :]
        own[1] = (own[1] + shift) / (own[0] + prior)
        low, high = smaller(low, own[1]), larger(high, own[1])
    scale = _LEVEL_KEYS / (high - low)
    for i in range(n_levels):
        level = levels[i]
        # Levels with one mean may still differ together with another column, as in XOR.
        keys[level] = int(where(scale < np.inf, (sums[2 * level + 1] - low) * scale + 0.5, level))
        store(sums, 2 * level, splat(0.0, 2))
    store(sums, 2 * missing, splat(0.0, 2))
    return n_levels


@subroutine
def order_levels_at_root(work: Work) -> None:
    root, order = work.nodes[0], work.sorting.order
    items, n_rows = items_of(work, root), root.stop - root.start
    for i in range(len(work.columns)):
        column = work.columns[i]
        keys, levels = level_keys(work, column), work.key_levels[work.level_start[column] :]
        if len(keys) == 0:
            continue
        fetch_column(work, 0, column)
        focus = root.focus
        if focus >= 0:
            focus = int(items[2 * draw_below(work.state[0].seed, -2 - column, n_rows) + 1])
        for level in range(len(keys)):
            keys[level] = MISSING
        n_levels = _key_by_mean(work, root, 0, focus, _PRIOR_ROWS * root.weight / n_rows)
        keeps_order = (
            n_levels > _LISTED_LEVELS and draw_below(~work.state[0].seed, -2 - column, 2) == 0
        )
        for j in range(n_levels):
            level = work.touched[j]
            order[j] = (level if keeps_order else keys[level]) << 32 | level
        sort_by_high_half(order[:n_levels], work.sorting.spare)
        for key in range(n_levels):
            keys[order[key] & LOW_HALF], levels[key] = key, order[key] & LOW_HALF
        work.optimism[column] = 0.0 if keeps_order else _OPTIMISM * larger(n_levels - 2, 0) / n_rows


@inline
def _number_keys(work: Work, keys: Ints, n_levels: int) -> None:
    """Small keys in the same order, which the rows need no sorting for."""
    order, number = work.sorting.order, 0
    for i in range(n_levels):
        order[i] = keys[work.touched[i]] << 32 | work.touched[i]
    sort_by_high_half(order[:n_levels], work.sorting.spare)
    for i in range(n_levels):
        number += order[i] >> 32 != order[larger(i - 1, 0)] >> 32
        keys[order[i] & LOW_HALF] = number


@subroutine
def order_lane(work: Work, node: Record, lane: int) -> None:
    """Replace a lane's category codes by their keys."""
    column, n_rows = work.lanes[lane].column, node.stop - node.start
    keys, codes, optimism = level_keys(work, column), work.rows.keys, work.optimism[column]
    if work.settings.splitter == EXACT:
        work.state[0].n_levels = n_levels = _key_by_mean(work, node, lane, node.focus, 0.0)
        min_rows = work.settings.min_level_rows
        if min_rows > 0 and work.table.columns[column].n_levels > _TRUSTED_LEVELS:
            if n_levels * min_rows > n_rows:
                for i in range(lane, n_rows * LANES, LANES):
                    codes[i] = 0  # As if constant.
                return
            # The share of pure noise that the levels' means explain.
            optimism = larger(n_levels - 1, 0) / (n_rows - 1)
        if n_levels < n_rows >> 2:
            _number_keys(work, keys, n_levels)
    work.lanes[lane].handicap = optimism * node.cost
    for i in range(lane, n_rows * LANES, LANES):
        codes[i] = keys[smaller(codes[i], len(keys) - 1)]


@inline
def start_set(work: Work) -> int:
    state = work.state[0]
    state.n_sets += 1
    work.set_start[state.n_sets] = work.set_start[state.n_sets - 1]
    return state.n_sets - 1


@inline
def add_to_set(work: Work, code: int) -> None:
    number = work.state[0].n_sets
    work.set_codes[work.set_start[number]] = code
    work.set_start[number] += 1


@inline
def _list_levels(work: Work, node: Record, lane_keys: Ints) -> int:
    """Put the node's levels in `touched`, where an exact tree has them already."""
    if work.settings.splitter == EXACT:
        return work.state[0].n_levels
    levels, seen, n_levels = work.key_levels[work.level_start[node.column] :], work.level_seen, 0
    found, missing = work.touched, len(level_keys(work, node.column)) - 1
    seen[missing] = 1
    for i in range(0, (node.stop - node.start) * LANES, LANES):
        key = found[n_levels] = smaller(lane_keys[i], missing)
        n_levels, seen[key] = n_levels + 1 - seen[key], 1
    seen[missing] = 0
    for i in range(n_levels):
        seen[found[i]], found[i] = 0, levels[found[i]]
    return n_levels


@subroutine
def record_set(work: Work, node: Record, lane_keys: Ints) -> None:
    """Turn the node's cut into the set of levels that go the opposite way to missing values."""
    keys, cut, lists_right = level_keys(work, node.column), node.cut, node.flags & MISSING_LEFT != 0
    node.cut = start_set(work)
    node.flags |= CATEGORICAL
    codes, n_listed = work.set_codes[work.set_start[node.cut] :], 0
    if work.settings.splitter != EXACT and len(keys) <= _LISTED_LEVELS + 1:
        for level in range(len(keys) - 1):
            codes[n_listed] = level
            n_listed += ((keys[level] > cut) == lists_right) & (keys[level] != MISSING)
    else:
        order = work.sorting.order
        for i in range(_list_levels(work, node, lane_keys)):
            order[n_listed] = work.touched[i] << 32
            n_listed += (keys[work.touched[i]] > cut) == lists_right
        sort_by_high_half(order[:n_listed], work.sorting.spare)
        for i in range(n_listed):
            codes[i] = order[i] >> 32
    work.set_start[node.cut + 1] += n_listed
