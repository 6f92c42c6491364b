"""Reads a node's items: its weight, impurity and value, and the amount that each row adds."""

from typing import Any

import numpy as np

from quickwood.grow.cart.packed.scratch import (
    CLASS_COPIES,
    CLASS_SHIFT,
    COUNT_SHIFT,
    MAX_COUNT,
    UNIT_BITS,
    WIDTH,
    Packed,
)
from quickwood.grow.cart.workspace import RANDOM, SQUARED_ERROR, Work
from quickwood.runtime.arrays import Floats, Ints, Record
from quickwood.runtime.jit import inline, subroutine
from quickwood.runtime.machine import count_ones, trailing_zeros
from quickwood.runtime.sorting import LOW_HALF
from quickwood.runtime.span import view
from quickwood.runtime.vectors import (
    Vector,
    convert,
    lane_bits,
    larger,
    load,
    reinterpret,
    shuffle,
    splat,
    store,
    vector,
    where,
)

_FEW_CLASSES = 8


@inline
def items_from(packed: Packed, node: Record) -> Ints:
    """Those of the node at hand, and after them enough others to fill a vector."""
    return packed.items[packed.tops[node.buffer] :]


@inline
def items_of(packed: Packed, node: Record) -> Ints:
    """Of the node at hand."""
    return items_from(packed, node)[: node.stop - node.start]


@inline
def is_local(packed: Packed, node: Record) -> bool:
    return node.start < packed.state[0].local_stop


@inline
def is_two_rows(work: Work, packed: Packed, node: Record) -> bool:
    """Whether the node takes the short cut for two rows. In an extra tree a whole weight counts as
    that many rows, so that weights and repeats make the same random draws."""
    if node.stop - node.start != 2:
        return False
    return node.weight == 2 or work.settings.splitter != RANDOM or not packed.state[0].has_counts


@inline
def _count(item: int) -> int:
    return item >> COUNT_SHIFT & MAX_COUNT


@inline
def _weight(item: int, has_counts: bool, weights: Floats, scale: float) -> float:
    return float(_count(item)) if has_counts else weights[item & LOW_HALF] / scale


@inline
def _exponent(number: float) -> int:
    """The number is below 2 to this power, and at least half of that."""
    return (reinterpret(number, np.int64) >> 52) - 1022


@inline
def _power_of_two(exponent: int) -> float:
    return reinterpret(exponent + 1023 << 52, np.float64)


@inline
def _units_per_weight(weight: float) -> float:
    """A power of two, so that whole weights stay exact."""
    return _power_of_two(UNIT_BITS - larger(_exponent(weight), -960))


@inline
def _units(weight: float, per_weight: float) -> int:
    """At least 1, so that a side with a row is never taken for an empty one."""
    return larger(int(weight * per_weight), 1)


@inline
def _four_values(values: Floats, rows: Vector) -> Vector:
    return vector(values[rows[0]], values[rows[1]], values[rows[2]], values[rows[3]])


@inline
def _four_items(items: Ints, first: int, n_rows: int) -> tuple[Vector, Vector]:
    """The items from `first` on, and which of them are the node's."""
    return load(items, first, 4), vector(0, 1, 2, 3) + first < n_rows


@inline
def _sum(lanes: Vector) -> Any:
    halves = lanes + shuffle(lanes, lanes, 2, 3, 0, 1)
    return halves[0] + halves[1]


@inline
def _read_numbers(work: Work, packed: Packed, number: int, weights: Floats) -> None:
    """Sum a number target, and then centre and scale it to fill the node's units."""
    node, state, shrink = work.nodes[number], packed.state[0], 1 / work.state[0].weight_scale
    items = items_from(packed, node)
    n_rows = node.stop - node.start
    targets = packed.local_targets if is_local(packed, node) else work.settings.targets
    # The amounts' room holds the weights at first.
    amounts = packed.amounts
    own_weights = view(packed.amounts, np.float64)
    differences = packed.differences
    # Sums of differences from one of the node's own targets keep their precision.
    has_counts, first_item, pivot = state.has_counts, items[0], targets[items[0] & LOW_HALF]
    weight_sums = signal_sums = square_sums = splat(0.0, 4)
    varies = 0
    for i in range(0, n_rows, 4):
        item, is_own = _four_items(items, i, n_rows)
        rows = where(is_own, item, first_item) & LOW_HALF
        if has_counts:
            own = convert(convert(item >> COUNT_SHIFT, np.int32), np.float64)
        else:
            own = _four_values(weights, rows) * shrink
        own, difference = where(is_own, own, 0.0), _four_values(targets, rows) - pivot
        store(own_weights, i, own)
        store(differences, i, difference)
        weight_sums, signal_sums = weight_sums + own, signal_sums + own * difference
        square_sums += own * difference * difference
        varies |= lane_bits(difference == 0) ^ 15
    weight, signal, squares = _sum(weight_sums), _sum(signal_sums), _sum(square_sums)
    mean = signal / larger(weight, 5e-324)  # Beside huge weights, tiny ones can vanish.
    node.weight, node.is_pure, work.node_values[number] = weight, varies == 0, pivot + mean
    node.cost = larger(squares - signal * mean, 0.0)
    # Only the root needs two rows' amounts.
    if varies == 0 or (number > 0 and is_two_rows(work, packed, node)):
        return
    # The signals' magnitudes sum to at most the root of weight times cost. The margin covers the
    # cost's rounding, and squares that vanish.
    squared_sum = weight * (node.cost + squares * 2.0**-24) + 1e-280
    per_signal = _power_of_two(UNIT_BITS + 1 - (_exponent(squared_sum) + 1 >> 1))
    per_weight = _units_per_weight(weight)
    totals = splat(0, 4)
    for i in range(0, n_rows, 4):
        own = load(own_weights, i, 4)
        signals = convert(own * (load(differences, i, 4) - mean) * per_signal, np.int32)
        units = convert(larger(own * per_weight, 1.0), np.int32)
        amount = reinterpret(shuffle(units, signals, 0, 4, 1, 5, 2, 6, 3, 7), np.int64)
        amount = where(_four_items(items, i, n_rows)[1], amount, 0)
        store(amounts, i, amount)
        totals += amount
    packed.totals[0] = total = _sum(totals)
    state.n_pairs, state.units = 1, total & LOW_HALF
    state.full_score = node.cost * weight * per_signal * per_signal


@inline
def _read_two_counted_classes(work: Work, packed: Packed, node: Record) -> None:
    """Sum two classes in vectors. The cost is left out, as only stored gains would need it."""
    state, amounts, n_rows = packed.state[0], packed.amounts, node.stop - node.start
    items = items_from(packed, node)
    sums, to_come = splat(0, 4), vector(n_rows, n_rows - 1, n_rows - 2, n_rows - 3)
    for i in range(0, n_rows, 4):
        item = where(to_come > 0, load(items, i, 4), 0)
        count, to_come = item >> COUNT_SHIFT & MAX_COUNT, to_come - 4
        amount = where(item >= 1 << CLASS_SHIFT, count << 32 | count, count)
        store(amounts, i, amount)
        sums += amount
    packed.totals[0] = total = _sum(sums)
    weight, second = total & LOW_HALF, total >> 32
    node.weight, node.is_pure = weight, (second == 0) | (second == weight)
    state.n_pairs, state.units, state.full_score = 1, weight, second * (weight - second)


@inline
def _present_classes(items: Ints, n_rows: int) -> int:
    """A bit for each of up to 63 classes."""
    present = splat(0, 4)
    for i in range(0, n_rows, 4):
        item, is_own = _four_items(items, i, n_rows)
        present |= where(is_own, splat(1, 4) << (item >> CLASS_SHIFT & 63), 0)
    present |= shuffle(present, present, 2, 3, 0, 1)
    return present[0] | present[1]


@inline
def _read_few_counted_classes(work: Work, packed: Packed, node: Record, present: int) -> None:
    """As `_read_classes`, in one pass of vectors for each pair of the `present` classes."""
    state, items, n_rows = packed.state[0], items_from(packed, node), node.stop - node.start
    amounts, pair_offset, n_present = packed.amounts, packed.pair_offset, count_ones(present)
    n_pairs = total = squares = 0
    while present:
        first, present = trailing_zeros(present), present & present - 1
        second, present = trailing_zeros(present | 1 << 63), present & present - 1
        sums = splat(0, 4)
        for i in range(0, n_rows, 4):
            item, is_own = _four_items(items, i, n_rows)
            label, count = where(is_own, item >> CLASS_SHIFT, -1), item >> COUNT_SHIFT & MAX_COUNT
            amount = where(label == second, count << 32 | count, where(label == first, count, 0))
            sums += amount
            offsets = where(
                convert(label, np.int32) >= first, splat(np.int32(n_pairs * WIDTH), 4), 0
            )
            if n_pairs > 0:
                amount |= load(amounts, i, 4)
                offsets = larger(offsets, load(pair_offset, i, 4))
            store(amounts, i, amount)
            store(pair_offset, i, offsets)
        packed.totals[n_pairs] = pair = _sum(sums)
        units, of_second = pair & LOW_HALF, pair >> 32
        total, squares = total + units, squares + of_second**2 + (units - of_second) ** 2
        n_pairs += 1
    node.weight, node.is_pure, node.cost = total, n_present == 1, (total * total - squares) / total
    state.n_pairs, state.units = n_pairs, total
    state.full_score = (total * total - squares) >> (n_present == 2)


@subroutine
def _read_classes(work: Work, packed: Packed, node: Record, weights: Floats) -> None:
    """Sum any classes and weights. Only the classes present get pairs, so most nodes have few."""
    state, items, scale = packed.state[0], items_of(packed, node), work.state[0].weight_scale
    amounts, class_units, totals = packed.amounts, packed.class_units, packed.totals
    has_counts, weight, per_weight = state.has_counts, 0.0, 1.0
    own_weights = view(amounts, np.float64)  # The amounts' room holds the weights at first.
    if not has_counts:
        shrink = 1 / scale
        for i in range(len(items)):
            own_weights[i] = own = weights[items[i] & LOW_HALF] * shrink
            weight += own
        per_weight = _units_per_weight(weight)
    present = 0  # Bit b says that class b, or b plus a multiple of 64, has rows.
    for i in range(len(items)):
        label, units = items[i] >> CLASS_SHIFT, _count(items[i])
        if not has_counts:
            amounts[i] = units = _units(own_weights[i], per_weight)
        class_units[CLASS_COPIES * label + (i & CLASS_COPIES - 1)] += units
        present |= 1 << (label & 63)
    offsets, factors = work.class_slot, packed.class_factors
    n_present = total = squares = pair = 0
    while present:
        for label in range(trailing_zeros(present), len(factors), 64):
            units = 0
            for copy in range(CLASS_COPIES):
                place = CLASS_COPIES * label + copy
                units, class_units[place] = units + class_units[place], 0
            if units > 0:
                offsets[label], factors[label] = (n_present >> 1) * WIDTH, (n_present & 1) << 32 | 1
                pair = (pair & -(n_present & 1)) + units * factors[label]
                totals[n_present >> 1], n_present = pair, n_present + 1
                total, squares = total + units, squares + units * units
        present &= present - 1
    node.weight, node.is_pure = float(total) if has_counts else weight, n_present == 1
    node.cost = (total * total - squares) / (total * per_weight)
    if n_present == 1:
        return
    pair_offset = packed.pair_offset
    for i in range(len(items)):
        label, units = items[i] >> CLASS_SHIFT, _count(items[i]) if has_counts else amounts[i]
        amounts[i], pair_offset[i] = units * factors[label], offsets[label]
    state.n_pairs, state.units = (n_present + 1) >> 1, total
    # With one pair only the second class is scored, which is half of gini.
    state.full_score = (total * total - squares) >> (n_present == 2)


@inline
def _read_one_row(work: Work, packed: Packed, number: int, weights: Floats) -> None:
    node = work.nodes[number]
    item = items_of(packed, node)[0]
    node.weight = _weight(item, packed.state[0].has_counts, weights, work.state[0].weight_scale)
    node.cost, node.is_pure = 0.0, True
    if work.settings.criterion == SQUARED_ERROR:
        targets = packed.local_targets if is_local(packed, node) else work.settings.targets
        work.node_values[number] = targets[item & LOW_HALF]


@inline
def read_node(work: Work, packed: Packed, number: int, table_weights: Floats) -> None:
    """Set the node's weight, cost and purity, a number target's mean, and the rows' amounts."""
    node, state = work.nodes[number], packed.state[0]
    weights = packed.local_weights if is_local(packed, node) else table_weights
    if node.stop - node.start == 1:
        _read_one_row(work, packed, number, weights)
    elif work.settings.criterion == SQUARED_ERROR:
        _read_numbers(work, packed, number, weights)
    elif state.has_counts and not (work.settings.has_class_pairs or work.settings.keeps_gain):
        _read_two_counted_classes(work, packed, node)
    else:
        present = -1
        # The root's classes also order the categories, which needs the tables of the general way.
        if state.has_counts and number > 0 and len(work.class_slot) < 64:
            present = _present_classes(items_from(packed, node), node.stop - node.start)
        if count_ones(present) <= _FEW_CLASSES:
            _read_few_counted_classes(work, packed, node, present)
        else:
            _read_classes(work, packed, node, weights)
    if len(packed.ones) > 0:
        packed.totals[state.n_pairs] = node.stop - node.start


@inline
def heavier_of_two(packed: Packed, items: Ints) -> float:
    """Above 0 if the first of two local rows is the heavier, and below 0 if the second is."""
    has_counts, weights = packed.state[0].has_counts, packed.local_weights
    return _weight(items[0], has_counts, weights, 1.0) - _weight(items[1], has_counts, weights, 1.0)
