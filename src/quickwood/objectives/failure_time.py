"""Accelerated failure time: `log(time) = scale * noise - score`, so a higher score fails sooner.

Targets are 1 for an event and 0 for a censored row, and the context is the time.
"""

import dataclasses
import math
from typing import NamedTuple, Self

import numpy as np

from quickwood.model.tasks import DISTRIBUTIONS
from quickwood.objectives.joint import BLOCK_ROWS, JointObjective, RowSet
from quickwood.runtime.arrays import Array, Floats, Int32s, Ints
from quickwood.runtime.elementary import exp, log
from quickwood.runtime.jit import inline, kernel
from quickwood.runtime.span import on_stack
from quickwood.runtime.threads import run_blocks
from quickwood.runtime.vectors import Vector, larger, load, multiply_add, smaller, where

_NORMAL, _LOGISTIC, _EXTREME = range(3)  # The noise of each of the `DISTRIBUTIONS`.
_WIDTH = 8
_STUDIED_ROWS = 20_000
_SCALES = (0.02, 50.0)
_LOG_ROOT_TAU = math.log(math.tau) / 2


@inline
def _log_normal_tail(size: Vector) -> Vector:
    """The log of the chance of a standard normal above `size`, which is not negative, to 2e-8.

    The polynomial interpolates, at Chebyshev's points, what the other two terms leave.
    """
    t = 3 / (3 + size)
    high = multiply_add(multiply_add(t, -0.1573278584, 0.9608548194), t, -2.4051442332)
    high = multiply_add(multiply_add(high, t, 3.080141685), t, -2.0639761772)
    high = multiply_add(multiply_add(high, t, 0.7904462469), t, -0.3666254884)
    low = multiply_add(multiply_add(high, t, -0.0098350185), t, 0.1067550742)
    low = multiply_add(multiply_add(low, t, 0.3891193722), t, 0.9999952005)
    return multiply_add(low, t, -2.0175508052) + log(t) - size * size / 2


@inline
def _of_noise(noise: int, z: Vector, event: Vector) -> tuple[Vector, Vector, Vector]:
    """Minus the log of an event's density, or of a censored row's tail; and two derivatives."""
    if noise == _NORMAL:
        tail = _log_normal_tail(larger(z, 0 - z))
        tail = where(z > 0, tail, log(1 - exp(tail)))
        hazard = exp(0 - z * z / 2 - _LOG_ROOT_TAU - tail)
        curvature = smaller(larger(hazard * (hazard - z), 0.0), 1.0)
        is_event = event > 0
        value = where(is_event, z * z / 2, 0 - tail)
        return value, where(is_event, z, hazard), where(is_event, 1.0, curvature)
    if noise == _LOGISTIC:
        share, times = 1 / (1 + exp(0 - z)), 1 + event
        soft = larger(z, 0.0) + log(1 + exp(smaller(z, 0 - z)))
        # Far from 0 the curvature vanishes while the slope does not, so it has a floor.
        slope = times * share - event
        return (
            times * soft - event * z,
            slope,
            larger(times * share * (1 - share), slope * slope / 8),
        )
    hazard = exp(smaller(z, 50.0))
    return hazard - event * z, hazard - event, larger(hazard, event / 8)


class _Durations(NamedTuple):
    """A `RowSet`."""

    noise: int
    scale: float
    rows: Int32s
    events: Floats
    log_times: Floats
    weights: Floats
    weight: float

    def _run(self, scores: Floats, out: Floats, wants_terms: bool, n_threads: int) -> None:
        def fill(start: int, stop: int) -> None:
            _fill_block(self, start, stop, scores, wants_terms, out)

        run_blocks(fill, len(self.rows), BLOCK_ROWS, n_threads)

    def derive(self, scores: Floats, out: Floats, n_threads: int) -> None:
        self._run(scores, out, False, n_threads)

    def terms(self, scores: Floats, n_threads: int) -> Floats:
        terms = np.empty(len(self.rows))
        self._run(scores, terms, True, n_threads)
        return terms


@kernel
def _fill_block(
    data: _Durations, start: int, stop: int, scores: Floats, wants_terms: bool, out: Floats
) -> None:
    lanes = on_stack(16, np.float64)
    rate, log_scale = 1 / data.scale, log(data.scale)
    for first in range(start, stop, _WIDTH):
        for lane in range(_WIDTH):
            i = smaller(first + lane, stop - 1)
            lanes[lane] = (data.log_times[i] + scores[data.rows[i]]) * rate
            lanes[_WIDTH + lane] = data.events[i]
        events = load(lanes, _WIDTH, _WIDTH)
        value, slope, curvature = _of_noise(data.noise, load(lanes, 0, _WIDTH), events)
        for lane in range(smaller(_WIDTH, stop - first)):
            i, row = first + lane, data.rows[first + lane]
            if wants_terms:
                out[i] = data.weights[i] * (value[lane] + events[lane] * log_scale)
            else:
                out[row] = slope[lane] * rate
                out[len(scores) + row] = curvature[lane] * rate * rate


@dataclasses.dataclass(frozen=True)
class FailureTime(JointObjective):
    """Its `parameter` is the scale of the noise."""

    max_step = 5.0

    distribution: str = DISTRIBUTIONS[0]
    shift: float = 0.0  # The best constant score.

    def __str__(self) -> str:
        return f"loss={self.distribution!r}"

    def essential_kinds(self, targets: Floats) -> Array:
        return targets.astype(np.intp)

    def best_constant(self, targets: Floats, weights: Floats, offset: Floats | None) -> Floats:
        return np.array(
            [self.shift - (0 if offset is None else np.average(offset[:, 0], 0, weights))]
        )

    def row_set(self, rows: Ints, targets: Floats, weights: Floats) -> RowSet:
        log_times, weights = np.log(np.maximum(self.context[rows], 1e-300)), weights[rows]
        noise, total = DISTRIBUTIONS.index(self.distribution), float(weights.sum())
        return _Durations(
            noise, self.parameter, rows.astype(np.int32), targets[rows], log_times, weights, total
        )

    def most_likely(
        self, events: Floats, weights: Floats, scores: Floats, scale: float | None, shifts: bool
    ) -> Self:
        """The loss with the likeliest scale, unless one is given, and if it `shifts`, shift."""
        from scipy.optimize import minimize

        # Events may be rare, so the two kinds of row are thinned apart.
        kinds = [np.flatnonzero(events == kind) for kind in (0, 1)]
        steps = np.array([1 + len(rows) // _STUDIED_ROWS for rows in kinds])
        rows = np.concatenate([rows[::step] for rows, step in zip(kinds, steps, strict=True)])
        data = self.row_set(rows, events, weights * steps[events.astype(np.intp)])
        assert isinstance(data, _Durations)
        noise = (data.log_times + scores[rows])[data.events > 0]
        first = np.array([-noise.mean() * shifts, np.log(np.clip(noise.std(), *_SCALES))])

        def settings(point: Floats) -> tuple[float, float]:
            return float(point[0]) * shifts, scale or float(np.exp(point[1].clip(*np.log(_SCALES))))

        def loss(point: Floats) -> float:
            shift, own_scale = settings(point)
            return data._replace(scale=own_scale).terms(scores + shift, 1).sum() / data.weight

        options = {"initial_simplex": first + np.eye(3, 2) / 2, "xatol": 1e-3}
        shift, scale = settings(minimize(loss, first, method="Nelder-Mead", options=options).x)
        return dataclasses.replace(self, parameter=scale, shift=shift)
