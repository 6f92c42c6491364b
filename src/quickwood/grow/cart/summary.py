"""Reads a node's rows once: totals, impurity, value, and what each row adds to a cell."""

import numpy as np

from quickwood.grow.cart.criteria import pair_term, row_term, side_score
from quickwood.grow.cart.workspace import (
    ENTROPY,
    GINI,
    LANES,
    PAIR,
    SQUARED_ERROR,
    Work,
)
from quickwood.runtime.arrays import Floats, Ints, Record
from quickwood.runtime.jit import inline, subroutine
from quickwood.runtime.vectors import larger, splat, store, vector

_TIE = 2.0**-40
_COPIES = 4  # Of each class's total, so that neighbouring rows do not wait for each other.


@inline
def rows_of(work: Work, node: Record) -> Ints:
    first = node.buffer * work.table.n_rows
    return work.row_ids[first + node.start : first + node.stop]


@inline
def items_of(work: Work, node: Record) -> Floats:
    return work.items[2 * (node.buffer * work.table.n_rows + node.start) :]


@inline
def target_of(work: Work, row_ids: Ints, items: Floats, position: int, target: int) -> float:
    if target == 0:
        return items[2 * position + 1]
    return work.settings.targets[row_ids[position] * work.settings.n_targets + target]


@inline
def _set_total(work: Work, pair: int, weight: float, signal: float) -> None:
    store(work.totals, pair * PAIR, splat(weight, LANES))
    store(work.totals, pair * PAIR + LANES, splat(signal, LANES))


@inline
def _read_numbers(work: Work, number: int, target: int) -> float:
    """Sum a number target, or one of two classes, and return the sum of its `row_term`s."""
    node, settings = work.nodes[number], work.settings
    row_ids, items, amounts = rows_of(work, node), items_of(work, node), work.rows.amounts
    first = target_of(work, row_ids, items, 0, target)
    # Sums of differences from one of the node's own targets keep their precision.
    pivot = first if settings.criterion == SQUARED_ERROR else 0.0
    weight = signal = terms = 0.0
    varies = False
    for i in range(len(row_ids)):
        value, row_weight = target_of(work, row_ids, items, i, target), items[2 * i]
        amount = row_weight * (value - pivot)
        store(amounts, 2 * (i * settings.n_entries + target), vector(row_weight, amount))
        weight, signal, varies = weight + row_weight, signal + amount, varies | (value != first)
        terms += row_term(settings.criterion, row_weight, value - pivot)
    _set_total(work, target, weight, signal)
    node.weight, work.state[0].pivot = weight, pivot
    node.is_pure &= not varies
    work.node_values[number * settings.n_targets + target] = (
        pivot + signal / weight if varies else first
    )
    return terms


@subroutine
def _read_classes(work: Work, node: Record, target: int) -> None:
    """Sum a target of many classes. Only those present get pairs, so most nodes have few."""
    state, n_entries = work.state[0], work.settings.n_entries
    row_ids, items, rows = rows_of(work, node), items_of(work, node), work.rows
    slot_of, weights, present = work.class_slot, work.class_weights, work.touched
    n_present, first_pair = 0, state.n_pairs
    for i in range(len(row_ids)):
        label = int(target_of(work, row_ids, items, i, target))
        slot = slot_of[label]
        if slot < 0:
            slot_of[label], present[n_present] = n_present, label
            slot, n_present = n_present, n_present + 1
        entry, weight = i * n_entries + target, items[2 * i]
        weights[slot * _COPIES + (i & (_COPIES - 1))] += weight
        store(rows.amounts, 2 * entry, vector(weight, weight * (slot & 1)))
        rows.pair_offset[entry] = (first_pair + (slot >> 1)) * PAIR
    node.weight = heaviest = even = 0.0
    for slot in range(n_present):
        weight = 0.0
        for copy in range(slot * _COPIES, (slot + 1) * _COPIES):
            weight, weights[copy] = weight + weights[copy], 0.0
        if target == 0 and weight > heaviest:
            heaviest, node.focus = weight, present[slot]
        signal = weight * (slot & 1)
        even = even if slot & 1 else weight
        _set_total(work, first_pair + (slot >> 1), even + signal, signal)
        node.weight += weight
        slot_of[present[slot]] = -1
    node.is_pure &= n_present == 1
    state.n_pairs += (n_present + 1) >> 1


@inline
def summarise(work: Work, number: int) -> None:
    node, settings, state = work.nodes[number], work.settings, work.state[0]
    criterion, n_rows = settings.criterion, node.stop - node.start
    node.is_pure, node.focus, state.n_pairs = True, -1, 0
    fixed = 0.0
    for target in range(settings.n_targets):
        if settings.has_class_pairs:
            _read_classes(work, node, target)
        else:
            fixed += _read_numbers(work, number, target)
            state.n_pairs += 1
    node.cost = 0.0
    if node.is_pure:
        return
    if criterion in (GINI, ENTROPY):
        fixed = node.weight * settings.n_targets * (criterion == GINI)
    terms = 0.0
    for pair in range(state.n_pairs):
        terms += pair_term(criterion, work.totals[pair * PAIR], work.totals[pair * PAIR + LANES])
    state.parent_score = side_score(criterion, terms, node.weight, settings.n_targets)
    node.cost = larger(fixed - state.parent_score, 0.0)
    state.tolerance = _TIE * larger(node.cost, np.abs(fixed) * 2.0**-6)
    if settings.n_entries > settings.n_targets:
        _set_total(work, state.n_pairs, float(n_rows), 0.0)
        for i in range(n_rows):
            work.rows.pair_offset[(i + 1) * settings.n_entries - 1] = state.n_pairs * PAIR
