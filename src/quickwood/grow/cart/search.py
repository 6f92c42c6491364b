"""Finds a node's best split among a fresh sample of columns."""

import numpy as np

from quickwood.grow.cart.absolute import search_medians
from quickwood.grow.cart.histogram import BLOCK, next_draw, refine_cut, search_bundle
from quickwood.grow.cart.keys import extent_of, fetch, fetch_stored
from quickwood.grow.cart.levels import order_lane
from quickwood.grow.cart.multiway import search_multiway
from quickwood.grow.cart.partition import lane_holding
from quickwood.grow.cart.workspace import ABSOLUTE_ERROR, CELLS, EXACT, LANES, Work
from quickwood.runtime.arrays import Record
from quickwood.runtime.jit import inline, subroutine
from quickwood.runtime.vectors import lane_bits, lane_numbers, larger

_REFINED_ROWS = 8192


@inline
def _fetch_bundle(work: Work, number: int, n_lanes: int) -> tuple[bool, int]:
    """Returns whether the keys are in `sparse_rows` rather than `rows`, and how many there are."""
    node, settings, state = work.nodes[number], work.settings, work.state[0]
    n_rows, n_levels = node.stop - node.start, 0
    for lane in range(LANES):
        work.lanes[lane].column = work.lanes[lane if lane < n_lanes else 0].column
        work.lanes[lane].handicap = 0.0
        n_levels += work.table.columns[work.lanes[lane].column].n_levels
    state.keyed_node = -1
    if len(work.sparse_slot) > 0 and n_levels == 0 and n_rows > BLOCK:
        n_stored = fetch_stored(work, node, n_lanes)
        if n_stored - state.n_pairs < n_rows:
            return True, n_stored
    fetch(work, node, n_lanes)
    state.keyed_node = number
    for lane in range(n_lanes):
        if work.table.columns[work.lanes[lane].column].n_levels == 0:
            continue
        if settings.is_multiway:
            search_multiway(work, node, lane)
            for i in range(n_rows):
                work.rows.keys[i * LANES + lane] = 0
        else:
            order_lane(work, node, lane)
    return False, n_rows


@inline
def _search_columns(work: Work, number: int, n_lanes: int) -> None:
    node = work.nodes[number]
    is_short, n_rows = _fetch_bundle(work, number, n_lanes)
    rows = work.sparse_rows if is_short else work.rows
    extent = extent_of(rows.keys, n_rows)
    live = (extent.low < extent.high) | (extent.has_missing & (extent.low == extent.high))
    live &= lane_numbers(4) < n_lanes
    for lane in range(n_lanes):
        column = work.lanes[lane].column
        is_searched = work.settings.is_multiway and work.table.columns[column].n_levels > 0
        work.is_constant[column] = not (live[lane] or is_searched)
    if lane_bits(live) == 0:
        return
    if work.settings.criterion == ABSOLUTE_ERROR:
        search_medians(work.medians, work, node, live, extent)
    else:
        search_bundle(work, node, rows, n_rows, n_lanes, live, extent)


@inline
def _set_aside_constants(work: Work, node: Record, first_drawn: int) -> None:
    """Move the drawn columns that proved constant to the front, for the node's descendants."""
    columns, n_constant = work.columns, node.n_constant
    for i in range(first_drawn, len(columns)):
        if work.is_constant[columns[i]]:
            columns[i], columns[n_constant] = columns[n_constant], columns[i]
            n_constant += 1
    node.n_constant = n_constant


@subroutine
def find_split(work: Work, number: int) -> None:
    """Sets the node's `column` to -1 if it has no split.

    As in scikit-learn, a constant column counts as one of `max_features`, but drawing goes on
    until there is a split. Columns known to be constant are drawn without being read.
    """
    node, settings, state, columns = work.nodes[number], work.settings, work.state[0], work.columns
    node.column, state.best_score = -1, -np.inf
    n_wanted, n_known, undrawn = settings.max_features, node.n_constant, len(columns)
    while undrawn > node.n_constant and (n_wanted > 0 or node.column < 0):
        n_lanes, n_wanted = 0, larger(n_wanted, 1)
        if n_wanted == 1 and undrawn < len(columns) and node.column < 0:
            n_known = 0  # Drawing goes on until a column varies, so constant ones change nothing.
        while n_lanes < LANES and n_wanted > 0 and undrawn > node.n_constant:
            pick = next_draw(work, n_known + undrawn - node.n_constant) - n_known
            n_wanted -= 1
            if pick < 0:
                n_known -= 1
                continue
            undrawn, pick = undrawn - 1, pick + node.n_constant
            columns[pick], columns[undrawn] = columns[undrawn], columns[pick]
            work.lanes[n_lanes].column = columns[undrawn]
            n_lanes += 1
        if n_lanes > 0:
            _search_columns(work, number, n_lanes)
        if settings.splitter != EXACT and state.best_score >= node.cost - state.tolerance:
            break  # Nothing beats a perfect split.
    if settings.max_leaves == 0:  # Only depth-first growth keeps the front of `columns` in place.
        _set_aside_constants(work, node, undrawn)
    is_coarse = settings.splitter == CELLS and settings.criterion != ABSOLUTE_ERROR
    is_large = node.stop - node.start >= _REFINED_ROWS
    if (
        is_coarse
        and is_large
        and node.column >= 0
        and work.table.columns[node.column].n_levels == 0
    ):
        live = lane_numbers(4) == lane_holding(work, number)
        refine_cut(work, node, live, extent_of(work.rows.keys, node.stop - node.start))
