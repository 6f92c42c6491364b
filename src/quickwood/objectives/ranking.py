"""Losses over the rows of a query. Targets are grades, and the context is the query's number."""

import dataclasses
from typing import ClassVar, NamedTuple

import numpy as np

from quickwood.data.queries import Queries, discounts, gains_of, ideal_totals
from quickwood.objectives.joint import JointObjective, RowSet, block_starts
from quickwood.runtime.arrays import Float32s, Floats, Int32s, Int64s, Ints
from quickwood.runtime.elementary import exp, log
from quickwood.runtime.jit import inline, kernel, subroutine
from quickwood.runtime.sorting import LOW_HALF, sort_by_high_half
from quickwood.runtime.threads import run_tasks
from quickwood.runtime.vectors import (
    Vector,
    convert,
    lane_numbers,
    larger,
    load,
    smaller,
    splat,
    store,
    where,
)

_WIDTH = 16
_SCORE_STEPS = 2.0**21  # Scores that are nearer than a query's range over this count as tied.
_LOWEST = -40.0  # Below a query's top score; further down, the odds would vanish in float32.
_PAIRED = 3  # Times the places that NDCG counts: the rows from which pairs are made.
_LEAST_GAP = 0.01
# The planes of the scratch.
_SCORE, _ODDS, _GAIN, _GRADIENT, _HESSIAN, _N_PLANES = range(6)


class _Lists(NamedTuple):
    """The queries with unequal grades. Their rows are shuffled, so that ties fall by chance."""

    rows: Int32s
    gains: Floats  # Over the query's best possible DCG, or for softmax over their sum.
    start: Int64s  # Of each query.
    block_start: Int64s  # In queries.
    discounts: Float32s  # Of each place, and padded to the length of a plane.
    n_counted: int  # The places that NDCG counts.
    terms: Floats  # Each query's loss at the last scores.


@inline
def _total(values: Vector) -> float:
    total = 0.0
    for lane in range(_WIDTH):
        total += values[lane]
    return total


@inline
def _plane(scratch: Float32s, number: int) -> Float32s:
    return scratch[number * (len(scratch) // _N_PLANES) :]


@inline
def _score_range(scores: Floats, rows: Int32s) -> tuple[float, float]:
    low = high = scores[rows[0]]
    for i in range(len(rows)):
        low, high = smaller(low, scores[rows[i]]), larger(high, scores[rows[i]])
    return low, high


@subroutine
def _weigh_pairs(lists: _Lists, n_rows: int, least_gap: float, scratch: Float32s) -> float:
    """Add each pair's pull to its two rows, which are in order of score, and return the total.

    A pair has a logistic loss, times the change in NDCG if its rows swapped places, over the gap
    between their scores.
    """
    scores, odds, gains = _plane(scratch, _SCORE), _plane(scratch, _ODDS), _plane(scratch, _GAIN)
    gradients, hessians = _plane(scratch, _GRADIENT), _plane(scratch, _HESSIAN)
    lanes = lane_numbers(_WIDTH)
    pulls = splat(np.float32(0), _WIDTH)
    for i in range(smaller(n_rows - 1, _PAIRED * lists.n_counted)):
        own_gradient = own_hessian = splat(np.float32(0), _WIDTH)
        for j in range(i + 1 & -_WIDTH, n_rows, _WIDTH):
            lead, other_odds = gains[i] - load(gains, j, _WIDTH), load(odds, j, _WIDTH)
            swap = lead * (lists.discounts[i] - load(lists.discounts, j, _WIDTH))
            swap = where((lanes > i - j) & (lanes < n_rows - j), swap, 0.0)
            gap = larger(scores[i] - load(scores, j, _WIDTH), 0.0) + least_gap
            both = odds[i] + other_odds
            inverse = 1 / (both * gap)
            wrong = where(lead > 0, other_odds, odds[i]) * inverse
            pull = swap * wrong
            size = larger(pull, 0 - pull)
            curvature = size * where(lead > 0, odds[i], other_odds) * inverse * gap
            store(gradients, j, load(gradients, j, _WIDTH) + pull)
            store(hessians, j, load(hessians, j, _WIDTH) + curvature)
            own_gradient, own_hessian = own_gradient - pull, own_hessian + curvature
            pulls += size
        gradients[i] += _total(own_gradient)
        hessians[i] += _total(own_hessian)
    return 2 * _total(pulls)


@inline
def _rank_query(
    lists: _Lists, query: int, scores: Floats, items: Int64s, scratch: Float32s, out: Floats
) -> float:
    """The query's NDCG. Unless `out` is empty, it gets LambdaMART's derivatives."""
    rows = lists.rows[lists.start[query] : lists.start[query + 1]]
    gains, n_rows = lists.gains[lists.start[query] :], len(rows)
    low, high = _score_range(scores, rows)
    scale = _SCORE_STEPS / larger(high - low, 1e-200)
    for i in range(n_rows):
        items[i] = int(smaller((high - scores[rows[i]]) * scale, _SCORE_STEPS - 1)) << 32 | i
    sort_by_high_half(items[:n_rows], items[n_rows:])
    ndcg = 0.0
    for place in range(smaller(n_rows, lists.n_counted)):
        ndcg += gains[items[place] & LOW_HALF] * lists.discounts[place]
    if len(out) == 0:
        return ndcg
    for place in range(n_rows):
        i = items[place] & LOW_HALF
        _plane(scratch, _SCORE)[place] = larger(scores[rows[i]] - high, _LOWEST)
        _plane(scratch, _GAIN)[place] = gains[i]
    for place in range(0, n_rows, _WIDTH):
        below_top = convert(load(_plane(scratch, _SCORE), place, _WIDTH), np.float64)
        store(_plane(scratch, _ODDS), place, convert(exp(below_top), np.float32))
        store(_plane(scratch, _GRADIENT), place, splat(np.float32(0), _WIDTH))
        store(_plane(scratch, _HESSIAN), place, splat(np.float32(0), _WIDTH))
    total = _weigh_pairs(lists, n_rows, _LEAST_GAP if high > low else 1.0, scratch)
    # A query with many wrong pairs must not drown the others.
    damping = log(1 + total) / (total * log(2.0)) if total > 1e-9 else 1 / log(2.0)
    for place in range(n_rows):
        row = rows[items[place] & LOW_HALF]
        out[row] = _plane(scratch, _GRADIENT)[place] * damping
        out[len(scores) + row] = _plane(scratch, _HESSIAN)[place] * damping
    return ndcg


@inline
def _softmax_query(
    lists: _Lists, query: int, scores: Floats, scratch: Float32s, out: Floats
) -> float:
    """The cross entropy of the shares of gain and of odds. Unless `out` is empty, it is filled."""
    rows = lists.rows[lists.start[query] : lists.start[query + 1]]
    gains, (_, high) = lists.gains[lists.start[query] :], _score_range(scores, rows)
    odds, total, loss = _plane(scratch, _ODDS), 0.0, 0.0
    for i in range(len(rows)):
        odds[i] = scores[rows[i]] - high
        loss += gains[i] * (high - scores[rows[i]])
    for i in range(0, len(rows), _WIDTH):
        below_top = smaller(convert(load(odds, i, _WIDTH), np.float64), 0.0)
        store(odds, i, convert(exp(below_top), np.float32))
    for i in range(len(rows)):
        total += odds[i]
    if len(out) > 0:
        for i in range(len(rows)):
            share = odds[i] / total
            out[rows[i]], out[len(scores) + rows[i]] = share - gains[i], share * (1 - share)
    return loss + log(total)


@kernel
def _work_on_block(
    lists: _Lists, is_softmax: bool, block: int, scores: Floats, items: Int64s, scratch: Float32s,
    out: Floats,
) -> None:  # fmt: skip
    for query in range(lists.block_start[block], lists.block_start[block + 1]):
        if is_softmax:
            lists.terms[query] = _softmax_query(lists, query, scores, scratch, out)
        else:
            lists.terms[query] = -_rank_query(lists, query, scores, items, scratch, out)


class _QuerySet:
    """A `RowSet`. A query has the mean weight of its rows."""

    def __init__(self, loss: "LambdaMart", rows: Ints, grades: Floats, weights: Floats) -> None:
        rows = np.random.default_rng(0).permutation(rows)
        queries = Queries.of(loss.context, rows).with_unequal(grades)
        gains = gains_of(queries, grades, loss.has_linear_gain)
        n_counted = min(int(loss.parameter), int(queries.sizes.max(initial=1)))
        totals = queries.sums(gains) if loss.is_softmax else ideal_totals(queries, gains, n_counted)
        self._plane = int(queries.sizes.max(initial=0)) + _WIDTH
        self._is_softmax, self._is_derived = loss.is_softmax, False
        self._weights = queries.sums(weights[queries.rows]) / queries.sizes
        self.weight = float(self._weights.sum())
        self._lists = _Lists(
            queries.rows.astype(np.int32),
            gains / np.repeat(totals, queries.sizes),
            queries.start,
            block_starts(queries.start, len(gains)).astype(np.int64),
            discounts(self._plane).astype(np.float32),
            n_counted,
            np.zeros(len(totals)),
        )
        self._scratch: dict[int, tuple[Int64s, Float32s]] = {}

    def _run(self, scores: Floats, out: Floats, n_threads: int) -> None:
        def work(block: int, worker: int) -> None:
            if worker not in self._scratch:
                items = np.zeros(2 * self._plane, np.int64)
                self._scratch[worker] = items, np.zeros(_N_PLANES * self._plane, np.float32)
            _work_on_block(
                self._lists, self._is_softmax, block, scores, *self._scratch[worker], out
            )

        run_tasks(work, len(self._lists.block_start) - 1, n_threads)

    def derive(self, scores: Floats, out: Floats, n_threads: int) -> None:
        self._run(scores, out, n_threads)
        self._is_derived = True

    def terms(self, scores: Floats, n_threads: int) -> Floats:
        if not self._is_derived:
            self._run(scores, np.zeros(0), n_threads)
        return self._lists.terms * self._weights


@dataclasses.dataclass(frozen=True)
class LambdaMart(JointObjective):
    """Its value is minus the NDCG of the first `parameter` places."""

    is_softmax: ClassVar[bool] = False
    max_step = 10.0
    default_l2 = 0.05  # A whole query has about the hessian that one row has under other losses.
    has_bounded_gradients = True

    has_linear_gain: bool = False

    def __str__(self) -> str:
        return "a ranking loss"

    @property
    def queries(self) -> Ints:
        return self.context.astype(np.intp)

    def row_set(self, rows: Ints, targets: Floats, weights: Floats) -> RowSet:
        return _QuerySet(self, rows, targets, weights)


class ListSoftmax(LambdaMart):
    """Its value is the cross entropy from the rows' shares of the gain to those of the odds."""

    is_softmax = True
