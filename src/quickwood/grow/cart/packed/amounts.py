"""Reads a node's items: its weight, impurity and value, and the amount that each row adds."""

import numpy as np

from quickwood.grow.cart.packed.scratch import (
    CLASS_SHIFT,
    COUNT_SHIFT,
    MAX_COUNT,
    MAX_UNITS,
    WIDTH,
    Packed,
)
from quickwood.grow.cart.workspace import SQUARED_ERROR, Work
from quickwood.runtime.arrays import Floats, Ints, Record
from quickwood.runtime.jit import inline, subroutine
from quickwood.runtime.sorting import LOW_HALF
from quickwood.runtime.vectors import larger, load, reinterpret, splat, store, vector, where


@inline
def items_of(work: Work, packed: Packed, node: Record) -> Ints:
    first = node.buffer * work.table.n_rows
    return packed.items[first + node.start : first + node.stop]


@inline
def is_local(packed: Packed, node: Record) -> bool:
    return node.start < packed.state[0].local_stop  # type: ignore[no-any-return]


@inline
def _count(item: int) -> int:
    return item >> COUNT_SHIFT & MAX_COUNT


@inline
def _weight(item: int, has_counts: bool, weights: Floats, scale: float) -> float:
    return float(_count(item)) if has_counts else weights[item & LOW_HALF] / scale


@inline
def _units_per_weight(weight: float) -> float:
    """A power of two, so that whole weights stay exact."""
    return MAX_UNITS / 2 / reinterpret(reinterpret(weight, np.int64) >> 52 << 52, np.float64)


@inline
def _units(weight: float, per_weight: float) -> int:
    """At least 1, so that a side with a row is never taken for an empty one."""
    return larger(int(weight * per_weight), 1)


@inline
def _read_numbers(work: Work, packed: Packed, number: int, weights: Floats) -> None:
    node, state, scale = work.nodes[number], packed.state[0], work.state[0].weight_scale
    items, amounts, has_counts = items_of(work, packed, node), packed.amounts, state.has_counts
    targets = packed.local_targets if is_local(packed, node) else work.settings.targets
    # Sums of differences from one of the node's own targets keep their precision.
    pivot = targets[items[0] & LOW_HALF]
    weight = signal = squares = 0.0
    varies = False
    for i in range(len(items)):
        own = _weight(items[i], has_counts, weights, scale)
        difference = targets[items[i] & LOW_HALF] - pivot
        weight, signal = weight + own, signal + own * difference
        squares, varies = squares + own * difference * difference, varies | (difference != 0)
    mean = signal / weight
    node.weight, node.is_pure, work.node_values[number] = weight, not varies, pivot + mean
    node.cost = larger(squares - signal * mean, 0.0)
    if not varies or (len(items) == 2 and number > 0):  # Only the root needs two rows' amounts.
        return
    # The signals' magnitudes sum to at most the root of weight times cost. The margin covers the
    # cost's rounding, and squares that vanish.
    largest_sum = np.sqrt(weight * (node.cost + squares * 2.0**-24) + 1e-280)
    per_signal, per_weight, total = 2 * MAX_UNITS / largest_sum, _units_per_weight(weight), 0
    for i in range(len(items)):
        own = _weight(items[i], has_counts, weights, scale)
        centred = targets[items[i] & LOW_HALF] - pivot - mean
        amounts[i] = amount = int(own * centred * per_signal) << 32 | _units(own, per_weight)
        total += amount
    packed.totals[0], state.n_pairs, state.units = total, 1, total & LOW_HALF
    state.full_score = node.cost * weight * per_signal * per_signal


@inline
def _read_two_counted_classes(work: Work, packed: Packed, node: Record) -> None:
    state, amounts, n_rows = packed.state[0], packed.amounts, node.stop - node.start
    items = packed.items[node.buffer * work.table.n_rows + node.start :]
    sums, places = splat(0, 4), vector(0, 1, 2, 3)
    for i in range(0, n_rows, 4):
        item = where(places + i < n_rows, load(items, i, 4), 0)
        count = item >> COUNT_SHIFT & MAX_COUNT
        amount = where(item >= 1 << CLASS_SHIFT, count << 32 | count, count)
        store(amounts, i, amount)
        sums += amount
    packed.totals[0] = total = sums[0] + sums[1] + sums[2] + sums[3]
    weight, second = total & LOW_HALF, total >> 32
    node.weight, node.is_pure = weight, (second == 0) | (second == weight)
    node.cost = 2 * second * (weight - second) / weight
    state.n_pairs, state.units, state.full_score = 1, weight, second * (weight - second)


@subroutine
def _read_classes(work: Work, packed: Packed, node: Record, weights: Floats) -> None:
    """Only the classes that are present get pairs, so most nodes have few."""
    state, items, scale = packed.state[0], items_of(work, packed, node), work.state[0].weight_scale
    amounts, class_units, totals = packed.amounts, packed.class_units, packed.totals
    has_counts, weight, per_weight = state.has_counts, 0.0, 1.0
    if not has_counts:
        for i in range(len(items)):
            weight += weights[items[i] & LOW_HALF] / scale
        per_weight = _units_per_weight(weight)
    present, n_present, total = work.touched, 0, 0
    for i in range(len(items)):
        label, units = items[i] >> CLASS_SHIFT, _count(items[i])
        if not has_counts:
            units = _units(weights[items[i] & LOW_HALF] / scale, per_weight)
        before = class_units[label]
        class_units[label], amounts[i], present[n_present] = before + units, units, label
        n_present, total = n_present + (before == 0), total + units
    slots, squares = work.class_slot, 0
    for slot in range(n_present):
        label = present[slot]
        units, class_units[label], slots[label] = class_units[label], 0, slot
        totals[slot >> 1] = where(slot & 1 != 0, totals[slot >> 1] + (units << 32), 0) + units
        squares += units * units
    node.weight, node.is_pure = float(total) if has_counts else weight, n_present == 1
    node.cost = (total * total - squares) / (total * per_weight)
    if n_present == 1:
        return
    pair_offset = packed.pair_offset
    for i in range(len(items)):
        slot = slots[items[i] >> CLASS_SHIFT]
        amounts[i], pair_offset[i] = (
            amounts[i] | (amounts[i] & -(slot & 1)) << 32,
            (slot >> 1) * WIDTH,
        )
    state.n_pairs, state.units = (n_present + 1) >> 1, total
    # With one pair only the second class is scored, which is half of gini.
    state.full_score = (total * total - squares) >> (n_present == 2)


@inline
def read_node(work: Work, packed: Packed, number: int, table_weights: Floats) -> None:
    """Set the node's weight, cost and purity, a number target's mean, and the rows' amounts."""
    node, state = work.nodes[number], packed.state[0]
    weights = packed.local_weights if is_local(packed, node) else table_weights
    if work.settings.criterion == SQUARED_ERROR:
        _read_numbers(work, packed, number, weights)
    elif state.has_counts and not work.settings.has_class_pairs:
        _read_two_counted_classes(work, packed, node)
    else:
        _read_classes(work, packed, node, weights)
    if len(packed.ones) > 0:
        packed.totals[state.n_pairs] = node.stop - node.start


@inline
def heavier_of_two(packed: Packed, items: Ints) -> float:
    """Above 0 if the first of two local rows is the heavier, and below 0 if the second is."""
    has_counts, weights = packed.state[0].has_counts, packed.local_weights
    return _weight(items[0], has_counts, weights, 1.0) - _weight(items[1], has_counts, weights, 1.0)
