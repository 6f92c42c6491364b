"""Cox's partial likelihood, with Efron's rule for ties. The score is the log of a hazard ratio.

Targets are 1 for an event and 0 for a censored row, and the context is the time. With the rows in
order of time, a risk set is a row and all after it, so a round is three running sums.
"""

from typing import NamedTuple

import numpy as np

from quickwood.objectives.joint import JointObjective, RowSet, block_starts
from quickwood.runtime.arrays import Array, Floats, Int32s, Int64s, Ints, UInt8s
from quickwood.runtime.elementary import exp, log
from quickwood.runtime.jit import inline, kernel
from quickwood.runtime.threads import run_tasks
from quickwood.runtime.vectors import larger, load, smaller, store

_WIDTH = 8
_LARGEST_SCORE = 300.0  # So that no sum or ratio of risks overflows.
# The steps, each of which needs the last to have finished on every block.
_RISKS, _AT_RISK, _EXPECTED, _DERIVATIVES, _TERMS = range(5)


class _Timeline(NamedTuple):
    """Rows in order of time. The events of one time are a tie, and come before its other rows."""

    rows: Int32s
    # The rows in the table's order, their places in time, and 1 for an event.
    table_rows: Int32s
    places: Int32s
    events: UInt8s
    weights: Floats
    mean_weights: Floats  # Of the events in a row's tie; 0 for a censored row.
    tie_shares: Floats  # For the `l`th of `d` events in a tie, `l / d`.
    block_start: Int64s  # No tie spans two blocks.
    # What the steps fill.
    risks: Floats  # And last, each row's expected events.
    at_risk: Floats  # The weighted risk that an event competes with.
    jumps: Floats  # What an event adds to the cumulative hazard.
    block_risks: Floats
    block_hazards: Floats


@inline
def _fill_risks(line: _Timeline, scores: Floats, start: int, stop: int) -> float:
    risks, vectors_stop = line.risks, stop - (stop - start) % _WIDTH
    for i in range(start, stop):
        risks[i] = smaller(larger(scores[line.rows[i]], -_LARGEST_SCORE), _LARGEST_SCORE)
    for i in range(start, vectors_stop, _WIDTH):
        store(risks, i, exp(load(risks, i, _WIDTH)))
    for i in range(vectors_stop, stop):
        risks[i] = exp(risks[i])
    total = 0.0
    for i in range(start, stop):
        total += risks[i] * line.weights[i]
    return total


@inline
def _tie_stop(line: _Timeline, first: int, stop: int) -> int:
    after = first + 1
    while after < stop and line.tie_shares[after] > 0:
        after += 1
    return after


@inline
def _fill_at_risk(line: _Timeline, start: int, stop: int, later: float) -> float:
    """`later` is the weighted risk of the rows after the block. Returns the block's hazard."""
    risks, weights, shares, at_risk = line.risks, line.weights, line.tie_shares, line.at_risk
    tied, tie_stop = 0.0, stop
    for i in range(stop - 1, start - 1, -1):
        tied += risks[i] * weights[i]
        if shares[i] == 0:
            at_risk[i] = later + tied
            while tie_stop > i + 1:
                tie_stop -= 1
                at_risk[tie_stop] = later + (1 - shares[tie_stop]) * tied
            later, tied, tie_stop = later + tied, 0.0, i
    jumps, mean_weights, hazard = line.jumps, line.mean_weights, 0.0
    for i in range(start, stop):
        jumps[i] = mean_weights[i] / at_risk[i]
        hazard += jumps[i]
    return hazard


@inline
def _fill_expected(line: _Timeline, start: int, stop: int, hazard: float) -> None:
    """`hazard` is that of the rows before the block."""
    first, risks, jumps = start, line.risks, line.jumps
    while first < stop:
        after, own = _tie_stop(line, first, stop), hazard + jumps[first]
        hazard = own
        if after > first + 1:
            for i in range(first + 1, after):
                own += (1 - line.tie_shares[i]) * jumps[i]
                hazard += jumps[i]
            for i in range(first + 1, after):
                risks[i] *= own
        risks[first] *= own
        first = after


@inline
def _fill_derivatives(line: _Timeline, start: int, stop: int, out: Floats) -> None:
    """A row's expected events less its observed one, and as the hessian the expected events.

    That is above the exact diagonal, and nearer to the curvature when a whole leaf moves. Rows are
    written in the table's order, so that threads share no cache line.
    """
    hessians = out[len(out) // 2 :]
    for i in range(start, stop):
        expected, row = line.risks[line.places[i]], line.table_rows[i]
        out[row], hessians[row] = expected - line.events[i], expected


@inline
def _fill_terms(line: _Timeline, scores: Floats, start: int, stop: int, out: Floats) -> None:
    vectors_stop = stop - (stop - start) % _WIDTH
    for i in range(start, vectors_stop, _WIDTH):
        store(out, i, log(load(line.at_risk, i, _WIDTH)))
    for i in range(vectors_stop, stop):
        out[i] = log(line.at_risk[i])
    for i in range(start, stop):
        own = line.weights[i] * scores[line.rows[i]]
        out[i] = (line.mean_weights[i] * out[i] - own) * (line.mean_weights[i] > 0)


@kernel
def _take_step(line: _Timeline, step: int, block: int, scores: Floats, out: Floats) -> None:
    start, stop, carried = line.block_start[block], line.block_start[block + 1], 0.0
    if step == _RISKS:
        line.block_risks[block] = _fill_risks(line, scores, start, stop)
    elif step == _AT_RISK:
        for other in range(block + 1, len(line.block_risks)):
            carried += line.block_risks[other]
        line.block_hazards[block] = _fill_at_risk(line, start, stop, carried)
    elif step == _EXPECTED:
        for other in range(block):
            carried += line.block_hazards[other]
        _fill_expected(line, start, stop, carried)
    elif step == _DERIVATIVES:
        _fill_derivatives(line, start, stop, out)
    else:
        _fill_terms(line, scores, start, stop, out)


def _stable_order(keys: Array) -> Ints:
    """As a stable `argsort`, from two of NumPy's vectorised sorts, which take half as long."""
    order = np.argsort(keys)
    ties = np.cumsum(np.diff(keys[order], prepend=keys[order[:1]]) != 0)
    return np.sort(ties << 32 | order) & 0xFFFFFFFF


class _RiskSets:
    """A `RowSet`."""

    def __init__(self, rows: Ints, events: Floats, times: Floats, weights: Floats) -> None:
        # The bits of a time sort as it does, and leave room to put its events first.
        keys = np.abs(times[rows]).view(np.uint64) << np.uint64(1) | (events[rows] == 0)
        order = _stable_order(keys)
        given, rows, keys, n_rows = rows, rows[order], keys[order], len(rows)
        places = np.empty(n_rows, np.int32)
        places[order] = np.arange(n_rows)
        is_event, weights = events[rows] > 0, weights[rows]
        firsts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]) | ~is_event)
        bounds = np.append(firsts, n_rows)
        sizes = np.diff(bounds)
        starts = bounds[block_starts(bounds, n_rows)]
        self.weight, self.times = float(weights.sum()), times[rows]
        self.line = _Timeline(
            rows.astype(np.int32),
            given.astype(np.int32),
            places,
            (events[given] > 0).view(np.uint8),
            weights,
            np.repeat(np.add.reduceat(weights, firsts) / sizes, sizes) * is_event,
            (np.arange(n_rows) - np.repeat(firsts, sizes)) / np.repeat(sizes, sizes),
            starts.astype(np.int64),
            *np.zeros((3, n_rows)),
            *np.zeros((2, len(starts) - 1)),
        )
        self._null_terms: Floats | None = None

    def _run(
        self, last_steps: tuple[int, ...], scores: Floats, out: Floats, n_threads: int
    ) -> None:
        for step in (_RISKS, _AT_RISK, *last_steps):
            run_tasks(
                lambda block, _, step=step: _take_step(self.line, step, block, scores, out),  # type: ignore[misc]
                len(self.line.block_risks),
                n_threads,
            )

    def derive(self, scores: Floats, out: Floats, n_threads: int) -> None:
        self._run((_EXPECTED, _DERIVATIVES), scores, out, n_threads)

    def terms(self, scores: Floats, n_threads: int) -> Floats:
        """Less those of equal scores, so that sets of different sizes compare."""
        if self._null_terms is None:
            self._null_terms = np.empty(len(self.times))
            self._run((_TERMS,), np.zeros_like(scores), self._null_terms, n_threads)
        terms = np.empty(len(self.times))
        self._run((_TERMS,), scores, terms, n_threads)
        return terms - self._null_terms


class Cox(JointObjective):
    max_step = 5.0

    def __str__(self) -> str:
        return "loss='cox'"

    def essential_kinds(self, targets: Floats) -> Array:
        return targets.astype(np.intp)

    def row_set(self, rows: Ints, targets: Floats, weights: Floats) -> RowSet:
        return _RiskSets(rows, targets, self.context, weights)


def baseline_hazard(
    events: Floats, times: Floats, weights: Floats, scores: Floats, n_threads: int
) -> tuple[Floats, Floats]:
    """The distinct times of events, and the cumulative hazard at each for a score of 0."""
    sets = _RiskSets(np.arange(len(times)), events, times, weights)
    sets.derive(scores, np.empty((2, len(times))), n_threads)
    is_event = sets.line.mean_weights > 0
    times, hazard = sets.times[is_event], np.cumsum(sets.line.jumps[is_event])
    is_last = np.append(times[1:] != times[:-1], True)
    return times[is_last], hazard[is_last]
