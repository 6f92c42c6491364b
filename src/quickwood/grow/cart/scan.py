"""Scores the split after each cell of a histogram, in four columns at once."""

from typing import NamedTuple

import numpy as np

from quickwood.grow.cart.criteria import pair_term, side_score
from quickwood.grow.cart.workspace import (
    EXACT,
    GINI,
    LANES,
    PAIR,
    POISSON,
    SQUARED_ERROR,
    Work,
)
from quickwood.model.trees import MET_MISSING
from quickwood.runtime.arrays import Floats, Record
from quickwood.runtime.jit import inline, subroutine
from quickwood.runtime.vectors import (
    Vector,
    convert,
    lane_bits,
    larger,
    load,
    shuffle,
    splat,
    store,
    vector,
    where,
)

NO_CHOICE = -1.0


class Choices(NamedTuple):
    """Each lane's best split, if it beats the best so far."""

    bar: Vector  # Its gain plus the tolerance.
    choice: Vector  # Twice its last cell on the left, plus 1 if missing values go left.


@inline
def lane_offset(lane: int) -> int:
    """Where a lane's pair lies. Lanes 1 and 2 swap, so that one instruction splits the halves."""
    return (lane & 1) << 2 | lane & 2


@inline
def cell_size(work: Work) -> int:
    return (work.state[0].n_pairs + work.settings.n_entries - work.settings.n_targets) * PAIR


@inline
def read_pair(cells: Floats, offset: int) -> tuple[Vector, Vector]:
    low, high = load(cells, offset, LANES), load(cells, offset + LANES, LANES)
    return shuffle(low, high, 0, 4, 2, 6), shuffle(low, high, 1, 5, 3, 7)


@inline
def _improve(best: Choices, gain: Vector, is_valid: Vector, choice: Vector, tie: float) -> Choices:
    gain = where(is_valid, gain, -np.inf)
    return Choices(larger(gain + tie, best.bar), where(gain > best.bar, choice, best.choice))


@inline
def _pair_gain(weight: Vector, signal: Vector, total: float, mean: float, scale: float) -> Vector:
    excess, product = signal - weight * mean, weight * (total - weight)
    return where(product > 0, excess * excess * scale / product, 0.0)


@inline
def _scan_one_pair(
    work: Work, n_cells: int, last: Vector, missing: Vector, best: Choices
) -> Choices:
    """Scan for squared error, or gini with two classes, with no constraint, all in registers."""
    cells, tie, total = work.cells, work.state[0].tolerance, work.totals[0]
    mean = work.totals[LANES] / total
    scale = total * (2 if work.settings.criterion == GINI else 1)
    weight, signal = load(work.left, 0, LANES), load(work.left, LANES, LANES)
    missing_weight, missing_signal = read_pair(cells, 0)
    any_missing, limit, choice = lane_bits(missing > 0) != 0, last + missing, splat(0.0, LANES)
    for cell in range(1, n_cells + 1):
        added_weight, added_signal = read_pair(cells, cell * PAIR)
        store(cells, cell * PAIR, splat(0.0, PAIR))
        weight, signal, choice = weight + added_weight, signal + added_signal, choice + 2
        gain = _pair_gain(weight, signal, total, mean, scale)
        best = _improve(best, gain, choice < limit, choice, tie)
        if any_missing:
            gain = _pair_gain(weight + missing_weight, signal + missing_signal, total, mean, scale)
            best = _improve(best, gain, choice < last, choice + 1, tie)
    store(work.left, 0, weight)
    store(work.left, LANES, signal)
    return best


@inline
def _left_pair(work: Work, offset: int, with_missing: bool) -> tuple[Vector, Vector]:
    weight, signal = load(work.left, offset, LANES), load(work.left, offset + LANES, LANES)
    if with_missing:
        missing_weight, missing_signal = read_pair(work.cells, offset)
        return weight + missing_weight, signal + missing_signal
    return weight, signal


@inline
def respects_order(state: Record, direction: Vector, left: Vector, right: Vector) -> Vector:
    """Whether the sides' values are within the node's bounds, and in the constrained order."""
    inside = (left >= state.lower) & (left <= state.upper)
    inside &= (right >= state.lower) & (right <= state.upper)
    return inside & ((right - left) * direction >= 0)


@inline
def _any_gain(work: Work, node: Record, with_missing: bool) -> Vector:
    """The gain of a split whose left side is `left`, or minus infinity if a rule forbids it."""
    settings, state, totals = work.settings, work.state[0], work.totals
    criterion, end = settings.criterion, state.n_pairs * PAIR
    left_terms = right_terms = left_weight = splat(0.0, LANES)
    is_valid = left_weight == 0
    for offset in range(0, end, PAIR):
        weight, signal = _left_pair(work, offset, with_missing)
        other_weight = load(totals, offset, LANES) - weight
        other_signal = load(totals, offset + LANES, LANES) - signal
        left_weight += weight
        left_terms += pair_term(criterion, weight, signal)
        right_terms += pair_term(criterion, other_weight, other_signal)
        if criterion == POISSON:  # A side must predict more than 0.
            is_valid &= (signal > 0) & (other_signal > signal * 2.0**-46)
    if settings.n_targets > 1:
        left_weight /= settings.n_targets
    right_weight = node.weight - left_weight
    is_valid &= (left_weight >= state.min_leaf_weight) & (right_weight >= state.min_leaf_weight)
    if settings.n_entries > settings.n_targets:
        count, _ = _left_pair(work, end, with_missing)
        is_valid &= (count >= settings.min_leaf_rows) & (
            totals[end] - count >= settings.min_leaf_rows
        )
    if len(settings.direction) > 0:
        _, signal = _left_pair(work, 0, with_missing)
        lanes, direction = work.lanes, settings.direction
        directions = vector(
            float(direction[lanes[0].column]), direction[lanes[1].column],
            direction[lanes[2].column], direction[lanes[3].column],
        )  # fmt: skip
        left, right = signal / left_weight, (totals[LANES] - signal) / right_weight
        is_valid &= respects_order(state, directions, left, right)
    gain = side_score(criterion, left_terms, left_weight, settings.n_targets) - state.parent_score
    gain += side_score(criterion, right_terms, right_weight, settings.n_targets)
    return where(is_valid, gain, -np.inf)


@subroutine
def _scan_any(
    work: Work, node: Record, n_cells: int, last: Vector, missing: Vector, best: Choices
) -> Choices:
    cells, left, size, tie = work.cells, work.left, cell_size(work), work.state[0].tolerance
    n_sides = 2 if lane_bits(missing > 0) else 1
    for cell in range(1, n_cells + 1):
        for offset in range(0, size, PAIR):
            weight, signal = read_pair(cells, cell * size + offset)
            store(cells, cell * size + offset, splat(0.0, PAIR))
            store(left, offset, load(left, offset, LANES) + weight)
            store(left, offset + LANES, load(left, offset + LANES, LANES) + signal)
        for side in range(n_sides):
            is_valid = 2.0 * cell < last + missing * (1 - side)
            if lane_bits(is_valid):
                gain = _any_gain(work, node, side == 1)
                best = _improve(best, gain, is_valid, splat(2.0 * cell + side, LANES), tie)
    return best


@inline
def scan_cells(work: Work, node: Record, n_cells: int, last: Vector, missing: Vector) -> Choices:
    """Move cells 1 to `n_cells` into `left`, one at a time. `last` is a lane's last cell of all,
    or 0 if it has no split, and `missing` says whether it has missing values."""
    settings, state = work.settings, work.state[0]
    # An exact tree must see ties too, since an earlier column wins them.
    bar = state.best_score + state.tolerance * (-1 if settings.splitter == EXACT else 1)
    best = Choices(splat(bar, LANES), splat(NO_CHOICE, LANES))
    twice_last, has_missing = convert(2 * last, np.float64), where(missing, 1.0, 0.0)
    is_quadratic = settings.criterion == GINI or settings.criterion == SQUARED_ERROR
    is_free = len(settings.direction) == 0 and state.min_leaf_weight <= 5e-324
    if cell_size(work) == PAIR and is_quadratic and is_free:
        return _scan_one_pair(work, n_cells, twice_last, has_missing, best)
    return _scan_any(work, node, n_cells, twice_last, has_missing, best)


@inline
def end_scan(work: Work) -> None:
    for offset in range(0, cell_size(work), PAIR):
        store(work.cells, offset, splat(0.0, PAIR))
        store(work.left, offset, splat(0.0, PAIR))


@inline
def offer_split(
    work: Work, node: Record, lane: int, gain: float, cut: int, flags: int, met_missing: bool
) -> None:
    """Make it the node's split, if it is the best so far."""
    state, column = work.state[0], work.lanes[lane].column
    score = gain - work.lanes[lane].handicap
    wins_tie = work.settings.splitter == EXACT and column < node.column
    if score > state.best_score + (-state.tolerance if wins_tie else state.tolerance):
        state.best_score, node.gain = score, gain
        node.column, node.cut, node.flags = column, cut, flags | MET_MISSING * met_missing
