"""Finds a node's best split among a fresh sample of columns, by the method for its size."""

import numpy as np

from quickwood.grow.cart.histogram import next_draw
from quickwood.grow.cart.packed.amounts import heavier_of_two, is_local, items_of
from quickwood.grow.cart.packed.large import refine_cut, search_large
from quickwood.grow.cart.packed.local import search_local
from quickwood.grow.cart.packed.scores import (
    Splits,
    ints,
    no_splits,
    random_lanes,
)
from quickwood.grow.cart.packed.scratch import WIDTH, Packed
from quickwood.grow.cart.workspace import CELLS, MISSING, Work
from quickwood.model.trees import MISSING_LEFT
from quickwood.runtime.arrays import Ints, Record
from quickwood.runtime.jit import inline
from quickwood.runtime.machine import trailing_zeros
from quickwood.runtime.sorting import LOW_HALF
from quickwood.runtime.span import on_stack
from quickwood.runtime.vectors import (
    gather,
    lane_bits,
    lane_numbers,
    largest_lane,
    load,
    smaller,
    store,
    where,
)

_PERFECT = 1 - 2.0**-18  # Of the full score, allowing for rounding.
# A split that removes this much of the impurity marks a real edge, which is worth placing finely.
_DECISIVE = 0.25


@inline
def draw_column(work: Work, n_drawn: int) -> int:
    """One of the columns that the node has not drawn yet."""
    columns = work.columns
    pick = n_drawn + next_draw(work, len(columns) - n_drawn)
    column = columns[pick]
    columns[pick], columns[n_drawn] = columns[n_drawn], column
    return column


@inline
def _draw_bundle(
    work: Work, packed: Packed, node: Record, bundle: Ints, n_drawn: int, last_draw: int
) -> tuple[int, int]:
    """Fill the bundle with columns that are not known to be constant. Returns how many it got, and
    how many the node has drawn now."""
    n_lanes = 0
    while n_lanes < len(bundle) and n_drawn < last_draw:
        bundle[n_lanes] = column = draw_column(work, n_drawn)
        n_lanes, n_drawn = n_lanes + (packed.constant_until[column] <= node.start), n_drawn + 1
    return n_lanes, n_drawn


@inline
def find_split(work: Work, packed: Packed, node: Record) -> bool:
    """Set the node's `column`, `cut` and `flags`, and say whether it has a split.

    As in scikit-learn, a constant column counts as one of `max_features`, but drawing goes on
    until there is a split. Ties go to a random column.
    """
    state, n_columns, is_large = packed.state[0], len(work.columns), not is_local(packed, node)
    n_wanted = smaller(work.settings.max_features, n_columns)
    in_runs = n_wanted == len(work.table.columns) and not is_large
    bundle, n_drawn, has_split = on_stack(WIDTH, np.int32), 0, False
    store(bundle, 0, ints(0))
    best, best_column, best_lot, met_missing = no_splits(), ints(0), ints(0), ints(0) > 0
    while n_drawn < n_columns and (n_drawn < n_wanted or not has_split):
        is_extra = n_drawn >= n_wanted
        if in_runs:
            store(bundle, 0, lane_numbers(WIDTH) + n_drawn)
            n_lanes = smaller(n_columns - n_drawn, WIDTH)
            optimism = load(packed.optimism, n_drawn, WIDTH)
            n_drawn += n_lanes
        else:
            room, last_draw = (1 if is_large else 4, n_columns) if is_extra else (WIDTH, n_wanted)
            n_lanes, n_drawn = _draw_bundle(work, packed, node, bundle[:room], n_drawn, last_draw)
            optimism = gather(packed.optimism, bundle, 0, WIDTH)
            if n_lanes == 0:
                continue
        if is_large:
            found, has_missing, varies = search_large(work, packed, node, bundle, n_lanes)
        else:
            found, has_missing, varies = search_local(work, packed, node, bundle, n_lanes, in_runs)
        if not in_runs:
            varying = lane_bits(varies)
            for lane in range(n_lanes):
                packed.constant_until[bundle[lane]] = where(varying >> lane & 1 != 0, 0, node.stop)
        is_found = (found.score >= 0) & (lane_numbers(WIDTH) < n_lanes)
        if is_extra:  # Only the first column with a split counts.
            is_found &= lane_numbers(WIDTH) == trailing_zeros(lane_bits(is_found))
        score, lot = found.score - optimism * state.full_score, random_lanes(packed)
        wins = is_found & ((score > best.score) | ((score == best.score) & (lot > best_lot)))
        best = Splits(
            where(wins, score, best.score),
            where(wins, found.cut, best.cut),
            where(wins, found.left_units, best.left_units),
        )
        best_column = where(wins, load(bundle, 0, WIDTH), best_column)
        best_lot, met_missing = where(wins, lot, best_lot), where(wins, has_missing, met_missing)
        has_split |= lane_bits(is_found) != 0
        if not in_runs and lane_bits(best.score >= state.full_score * _PERFECT):
            break
    if not has_split:
        return False
    lots = where(best.score == largest_lane(best.score), best_lot, -1)
    lane = trailing_zeros(lane_bits(lots == largest_lane(lots)))
    column, cut, left_units = best_column[lane], best.cut[lane], best.left_units[lane]
    is_decisive = is_large and best.score[lane] > _DECISIVE * state.full_score
    if (
        is_decisive
        and work.settings.splitter == CELLS
        and work.table.columns[column].byte_shift > 0
    ):
        finer = refine_cut(work, packed, node, column, cut)
        if finer.score[0] - packed.optimism[column] * state.full_score > best.score[lane]:
            cut, left_units = finer.cut[0], finer.left_units[0]
    # Where no value was missing, any that come later go with the heavier side.
    missing_left = where(
        lane_bits(met_missing) >> lane & 1 != 0, left_units < 0, 2 * left_units > state.units
    )
    node.column, node.cut, node.flags = column, cut, MISSING_LEFT * missing_left
    return True


@inline
def find_split_of_two(work: Work, packed: Packed, node: Record) -> bool:
    """As `find_split` for a local node of two rows, which any column where they differ parts."""
    items, stride = items_of(packed, node), len(packed.masks)
    first = packed.local_keys[(items[0] & LOW_HALF) * stride :]
    second = packed.local_keys[(items[1] & LOW_HALF) * stride :]
    best, least_optimism = -1, np.inf
    for n_drawn in range(len(work.columns)):
        column = draw_column(work, n_drawn)
        wins = (first[column] != second[column]) & (packed.optimism[column] < least_optimism)
        best = where(wins, column, best)
        least_optimism = where(wins, np.float64(packed.optimism[column]), least_optimism)
        if (least_optimism == 0) | ((best >= 0) & (n_drawn + 1 >= work.settings.max_features)):
            break
    if best < 0:
        return False
    heavier = heavier_of_two(packed, items)
    is_known = (first[best] < MISSING) & (second[best] < MISSING)
    missing_left = is_known & where(first[best] < second[best], heavier > 0, heavier < 0)
    node.column, node.cut = best, smaller(first[best], second[best])
    node.flags = MISSING_LEFT * missing_left
    return True
