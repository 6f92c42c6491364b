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
from quickwood.runtime.machine import trailing_zeros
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
def _sum_levels(work: Work, node: Record, lane: int, focus: int) -> tuple[int, float]:
    """Fill `level_sums` from the lane's rows, and list their levels in `touched`. Returns the
    number of levels, and the total signal: the target or, if `focus` is a class, being in it."""
    codes, items, sums = work.rows.keys[lane:], items_of(work, node), work.level_sums
    levels, missing = work.touched, len(level_keys(work, work.lanes[lane].column)) - 1
    n_levels, pivot, total = 0, items[1], 0.0
    for i in range(node.stop - node.start):
        level, weight, value = smaller(codes[i * LANES], missing), items[2 * i], items[2 * i + 1]
        amount = weight * (value - pivot if focus < 0 else 1.0 * (value == focus))
        before = load(sums, 2 * level, 2)
        store(sums, 2 * level, before + vector(weight, amount))
        levels[n_levels], total = level, total + amount
        n_levels += (before[0] == 0) & (level != missing)
    store(sums, 2 * missing, splat(0.0, 2))
    return n_levels, total


@subroutine
def _key_by_mean(work: Work, column: int, n_levels: int, prior: float, prior_signal: float) -> None:
    """Key the levels in `touched` by their means, with the prior added to each, and empty their
    sums."""
    keys, levels, sums = level_keys(work, column), work.touched, work.level_sums
    low, high = np.inf, -np.inf
    for i in range(n_levels):
        own = sums[2 * levels[i] :]
        own[1] = (own[1] + prior_signal) / (own[0] + prior)
        low, high = smaller(low, own[1]), larger(high, own[1])
    scale = _LEVEL_KEYS / (high - low)
    for i in range(n_levels):
        level = levels[i]
        # Levels with one mean may still differ together with another column, as in XOR.
        keys[level] = int(where(scale < np.inf, (sums[2 * level + 1] - low) * scale + 0.5, level))
        store(sums, 2 * level, splat(0.0, 2))


@inline
def draw_focus_row(work: Work, column: int, n_rows: int) -> int:
    """The position of the row whose class, of many, orders the column in this tree."""
    return draw_below(work.state[0].seed, -2 - column, n_rows)


@inline
def keeps_code_order(work: Work, column: int) -> bool:
    """Whether this tree takes the category's codes as its keys."""
    n_levels: int = work.table.columns[column].n_levels
    return n_levels > _LISTED_LEVELS and draw_below(~work.state[0].seed, -2 - column, 2) == 0


@inline
def order_by_code(work: Work, column: int) -> None:
    keys, levels = level_keys(work, column), work.key_levels[work.level_start[column] :]
    for level in range(len(keys) - 1):
        keys[level] = levels[level] = level
    work.optimism[column] = 0.0


@subroutine
def order_root_levels(work: Work, column: int, n_levels: int, weight: float, total: float) -> None:
    """Key a column for the whole tree, from the root's `level_sums`, weight and total signal."""
    keys, levels = level_keys(work, column), work.key_levels[work.level_start[column] :]
    order, n_rows = work.sorting.order, work.nodes[0].stop
    for level in range(len(keys)):
        keys[level] = MISSING
    prior = _PRIOR_ROWS * weight / n_rows
    _key_by_mean(work, column, n_levels, prior, prior * total / weight)
    for j in range(n_levels):
        order[j] = keys[work.touched[j]] << 32 | work.touched[j]
    sort_by_high_half(order[:n_levels], work.sorting.spare)
    for key in range(n_levels):
        keys[order[key] & LOW_HALF], levels[key] = key, order[key] & LOW_HALF
    work.optimism[column] = _OPTIMISM * larger(n_levels - 2, 0) / n_rows


@subroutine
def order_levels_at_root(work: Work) -> None:
    root = work.nodes[0]
    for i in range(len(work.columns)):
        column, focus = work.columns[i], root.focus
        if keeps_code_order(work, column):
            order_by_code(work, column)
        elif work.table.columns[column].n_levels > 0:
            fetch_column(work, 0, column)
            if focus >= 0:
                focus = int(items_of(work, root)[2 * draw_focus_row(work, column, root.stop) + 1])
            n_levels, total = _sum_levels(work, root, 0, focus)
            order_root_levels(work, column, n_levels, root.weight, total)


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
        work.state[0].n_levels = n_levels = _sum_levels(work, node, lane, node.focus)[0]
        _key_by_mean(work, column, n_levels, 0.0, 0.0)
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
def lists_all_levels(work: Work, column: int) -> bool:
    """Whether the column's sets come from its order, rather than from the levels in a node."""
    return work.settings.splitter != EXACT and len(level_keys(work, column)) <= _LISTED_LEVELS + 1


@inline
def mark_level(work: Work, level: int) -> None:
    """Put a level in the set that `close_set` will record."""
    work.level_marks[level >> 6] |= 1 << (level & 63)
    work.marked_words[level >> 12] |= 1 << (level >> 6 & 63)


@subroutine
def close_set(work: Work, node: Record) -> None:
    """Turn the node's cut into the set of levels that go the opposite way to missing values. They
    must have been marked, unless the column `lists_all_levels`."""
    keys, cut, lists_right = level_keys(work, node.column), node.cut, node.flags & MISSING_LEFT != 0
    node.cut = start_set(work)
    node.flags |= CATEGORICAL
    codes, n_listed = work.set_codes[work.set_start[node.cut] :], 0
    if lists_all_levels(work, node.column):
        for level in range(len(keys) - 1):
            codes[n_listed] = level
            n_listed += ((keys[level] > cut) == lists_right) & (keys[level] != MISSING)
    else:
        for group in range((len(keys) - 1 >> 12) + 1):
            words, work.marked_words[group] = work.marked_words[group], 0
            while words:
                word, words = group << 6 | trailing_zeros(words), words & words - 1
                marks, work.level_marks[word] = work.level_marks[word], 0
                while marks:
                    codes[n_listed], marks = word << 6 | trailing_zeros(marks), marks & marks - 1
                    n_listed += 1
    work.set_start[node.cut + 1] += n_listed


@subroutine
def record_set(work: Work, node: Record, lane_keys: Ints) -> None:
    """Record the node's split on a category, whose keys are in `lane_keys`."""
    keys, lists_right = level_keys(work, node.column), node.flags & MISSING_LEFT != 0
    if work.settings.splitter == EXACT:
        for i in range(work.state[0].n_levels):
            if (keys[work.touched[i]] > node.cut) == lists_right:
                mark_level(work, work.touched[i])
    elif not lists_all_levels(work, node.column):
        levels = work.key_levels[work.level_start[node.column] :]
        for i in range(0, (node.stop - node.start) * LANES, LANES):
            if ((lane_keys[i] > node.cut) == lists_right) & (lane_keys[i] != MISSING):
                mark_level(work, levels[lane_keys[i]])
    close_set(work, node)
