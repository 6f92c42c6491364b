"""Carries out a node's split."""

import numpy as np

from quickwood.grow.cart.keys import fetch_column
from quickwood.grow.cart.levels import order_lane, record_set
from quickwood.grow.cart.summary import items_of, rows_of
from quickwood.grow.cart.workspace import EXACT, LANES, LEAF, MISSING, Work
from quickwood.model.trees import MET_MISSING, MISSING_LEFT
from quickwood.runtime.arrays import Record
from quickwood.runtime.jit import inline, subroutine
from quickwood.runtime.sorting import LOW_HALF
from quickwood.runtime.vectors import larger, load, smaller, store


@inline
def add_child(work: Work, parent: Record, start: int, stop: int) -> Record:
    state = work.state[0]
    child = work.nodes[state.n_nodes]
    child.key = state.n_nodes
    state.n_nodes += 1
    child.start, child.stop, child.buffer = start, stop, 1 - parent.buffer
    child.depth, child.n_constant = parent.depth + 1, parent.n_constant
    child.left, child.answers_for_parent = LEAF, False
    return child


@inline
def push_pending(work: Work, number: int) -> None:
    work.pending[work.state[0].n_pending] = number
    work.state[0].n_pending += 1


@inline
def add_two_children(work: Work, node: Record, n_left: int) -> None:
    node.left = work.state[0].n_nodes
    add_child(work, node, node.start, node.start + n_left)
    add_child(work, node, node.start + n_left, node.stop)
    push_pending(work, node.left + 1)
    push_pending(work, node.left)


@inline
def nearest_rows(node: Record, largest: np.uint64, smallest: np.uint64, past_cut: int) -> None:
    """Give the node the rows between which its threshold lies.

    A row's distance is `key << 32 | row` less `past_cut`. As unsigned numbers, those on the left
    wrap round, so the nearest row on the left has the largest and that on the right the smallest.
    """
    has_above = np.int64(smallest) + past_cut < MISSING << 32
    node.cut = np.int64(largest) & LOW_HALF
    node.focus = np.int64(smallest) & LOW_HALF if has_above else -1


@inline
def note_positions(work: Work, node: Record) -> None:
    """For a sparse table, record where a node's rows lie now that they are in the other buffer."""
    if len(work.position) > 0:
        moved = work.row_ids[(1 - node.buffer) * work.table.n_rows :]
        for position in range(node.start, node.stop):
            work.position[moved[position]] = position


@inline
def lane_holding(work: Work, number: int) -> int:
    """A lane with the keys of the node's chosen column, fetched again only if they are gone."""
    node, state = work.nodes[number], work.state[0]
    is_category, settings = work.table.columns[node.column].n_levels > 0, work.settings
    is_reusable = not (is_category and (settings.splitter == EXACT or settings.is_multiway))
    if state.keyed_node == number and is_reusable:
        for lane in range(LANES):
            if work.lanes[lane].column == node.column:
                return lane
    fetch_column(work, number, node.column)
    work.lanes[0].handicap = 0.0
    if is_category and not settings.is_multiway:
        order_lane(work, node, 0)
    return 0


@subroutine
def split_in_two(work: Work, number: int) -> None:
    """Move the node's rows to the other buffer, left ones from the front and right ones from the
    back, and add its children."""
    node = work.nodes[number]
    keys = work.rows.keys[lane_holding(work, number) :]
    is_category = work.table.columns[node.column].n_levels > 0
    row_ids, items, cut = rows_of(work, node), items_of(work, node), node.cut
    first = (1 - node.buffer) * work.table.n_rows + node.start
    new_ids, new_items = work.row_ids[first:], work.items[2 * first :]
    left_too, past_cut = MISSING if node.flags & MISSING_LEFT else -1, cut + 1 << 32
    n_left, end = 0, len(row_ids) - 1
    below, above = np.uint64(0), np.uint64(2**63 - 1)
    for i in range(len(row_ids)):
        key, row = keys[i * LANES], row_ids[i]
        distance = (key << 32 | row) - past_cut
        goes_left = (distance >> 63 & 1) | (key == left_too)
        place = n_left + ((goes_left - 1) & (end - i))
        new_ids[place], n_left = row, n_left + goes_left
        store(new_items, 2 * place, load(items, 2 * i, 2))
        below, above = larger(below, np.uint64(distance)), smaller(above, np.uint64(distance))
    if node.flags & MET_MISSING == 0:
        few_are_left, weight = 2 * n_left <= end, 0.0
        for i in range(0 if few_are_left else n_left, n_left if few_are_left else end + 1):
            weight += new_items[2 * i]
        is_heavier = 2 * weight > node.weight if few_are_left else 2 * weight < node.weight
        node.flags = MISSING_LEFT * is_heavier
    node.flags &= MISSING_LEFT
    if is_category:
        record_set(work, node, keys)
    else:
        nearest_rows(node, below, above, past_cut)
    note_positions(work, node)
    add_two_children(work, node, n_left)
