"""Fits an additive model, a smooth curve for each column, and writes each curve as one tree.

Boosted trees are slow to learn many small, steady effects, and learn noise with them. A ridge
regression learns those from all the rows at once, so a booster gains by starting from one.
"""

import functools
from typing import NamedTuple

import numpy as np

from quickwood.data.binning import Binning, choose_bins, sample_rows
from quickwood.grow.boost.problem import Problem
from quickwood.grow.boost.record import LEAF, SPLIT, Notes, model_trees
from quickwood.grow.boost.state import Rules
from quickwood.model.ensemble import Link
from quickwood.model.trees import CATEGORICAL, Trees
from quickwood.predict.links import inverse_link
from quickwood.runtime.arrays import Array, Floats, Ints, UInt8s, binary_scale, dot
from quickwood.runtime.jit import kernel
from quickwood.runtime.threads import run_tasks

LEAVES = 64  # The most in a curve's tree. The last is for missing values.
_FITTED_ROWS = 20_000
_THREADED_ROWS = 5000  # Binning fewer is not worth waking a thread for.
_MOST_COLUMNS, _MOST_OUTPUTS = 500, 20  # With more, the curves are too large a part of a model.
_STEPS = 10
_TAIL = 0.005  # Of the rows. A line is flat within each tail, so that outliers cannot tilt it.
_WAVES = np.arange(1, 6)
_LEVEL_SPREAD = 1.4  # Of a category's effect, where that of a standardised slope is 1.
_LEAST_CLASS_PENALTY = 0.7  # Classes that a plane separates would otherwise get endless slopes.
_LEAST_GAIN = 1e-4  # Of all the curves' gain, for one to be kept.


@kernel
def _sum_by_bin(codes: UInt8s, n_rows: int, amounts: Floats, sums: Floats) -> None:
    """`codes` is (columns, rows), `amounts` (outputs, rows) and `sums` (outputs, columns, bins)."""
    n_columns = len(codes) // n_rows
    for curve in range(len(sums) // LEAVES):
        own, bins = amounts[curve // n_columns * n_rows :], codes[curve % n_columns * n_rows :]
        totals = sums[curve * LEAVES :]
        for row in range(n_rows):
            totals[bins[row]] += own[row]


@kernel
def _sum_by_row(codes: UInt8s, n_rows: int, values: Floats, sums: Floats) -> None:
    """`codes` is (columns, rows), `values` (outputs, columns, bins) and `sums` (outputs, rows)."""
    n_columns = len(codes) // n_rows
    for curve in range(len(values) // LEAVES):
        totals, bins = sums[curve // n_columns * n_rows :], codes[curve % n_columns * n_rows :]
        own = values[curve * LEAVES :]
        for row in range(n_rows):
            totals[row] += own[bins[row]]


def _by_bin(codes: UInt8s, amounts: Floats) -> Floats:
    sums = np.zeros((len(amounts), len(codes), LEAVES))
    _sum_by_bin(codes, codes.shape[1], np.ascontiguousarray(amounts), sums)
    return sums


def _by_row(codes: UInt8s, values: Floats) -> Floats:
    sums = np.zeros((len(values), codes.shape[1]))
    _sum_by_row(codes, codes.shape[1], np.ascontiguousarray(values), sums)
    return sums


def _bins_of(values: Array, marks: Floats, is_category: bool) -> Ints:
    bins = np.searchsorted(marks, values)
    is_known = marks.take(bins, mode="clip") == values if is_category else values == values
    return np.where(is_known, bins, len(marks))


def _shapes(values: Array, bins: Ints, n_bins: int) -> Floats:
    """What a number column's curve is made of, as (shapes, bins): a line, and waves in its rank."""
    counts = np.bincount(bins, minlength=n_bins + 1)[:n_bins]
    shares = counts / counts.sum()
    ends = np.cumsum(shares)
    # Divided first, so that no sum overflows.
    totals = np.bincount(bins, np.nan_to_num(values.astype(np.float64)) / (2 * len(values)))
    line = totals[:n_bins] / np.maximum(counts, 1)
    line = line.clip(*line[np.searchsorted(ends, [_TAIL, 1 - _TAIL])])
    line = line / binary_scale(np.abs(line).max())
    line = line - dot(line, shares)
    waves = np.cos(np.pi * _WAVES[:, None] * (ends - shares / 2)) / _WAVES[:, None]
    waves -= (waves * shares).sum(axis=1, keepdims=True)
    return np.vstack([line / (dot(line**2, shares) ** 0.5 or 1.0), waves * (n_bins > 2)])


class Curves(NamedTuple):
    """An additive model of a `CurveTable`."""

    values: Floats  # (outputs, columns, bins). All 0 for a column that is left out.
    gains: Floats  # Of each column: about how much it takes off the loss.

    @classmethod
    def mixed(cls, parts: list["Curves"], shares: list[float]) -> "Curves":
        """Their weighted sum."""
        return cls(*(np.einsum("p,p...", shares, field) for field in zip(*parts, strict=True)))


def curved_columns(problem: Problem, rules: Rules) -> Ints:
    """The columns that may have a curve. There are none unless the model predicts a mean."""
    objective, columns = problem.objective, np.arange(len(problem.n_levels))
    is_mean = objective.predicts_mean if objective.link == "identity" else objective.link != "exp"
    if (
        not (is_mean and objective.formula)
        or problem.targets.ndim > 1
        or len(columns) > _MOST_COLUMNS
        or objective.n_outputs > _MOST_OUTPUTS
    ):
        return columns[:0]
    if groups := rules.groups():
        columns = np.unique(np.concatenate(groups))
    return columns[rules.direction[columns] == 0] if len(rules.direction) else columns


class CurveTable:
    """Some columns of a table, binned for additive models. Missing values have a bin too."""

    def __init__(self, problem: Problem, columns: Ints) -> None:
        matrix, weights, n_levels = problem.parts[0], problem.weights, problem.n_levels
        limits = np.full(len(n_levels), LEAVES - 1)
        n_threads = problem.n_threads if len(weights) > _THREADED_ROWS else 1
        self._binning: Binning = choose_bins(matrix, weights, n_levels, limits, n_threads)
        matrix = matrix if isinstance(matrix, np.ndarray) else matrix.tocsc()
        self._problem, self._columns, self._weights = problem, columns, weights
        self._sizes = np.diff(self._binning.start)[columns]
        self._codes = np.empty((len(columns), len(weights)), np.uint8)
        self._shapes = np.zeros((len(columns), 1 + len(_WAVES), LEAVES))
        self._is_level = np.zeros((len(columns), LEAVES), bool)  # It has an effect of its own.

        def bin_column(place: int, _: int) -> None:
            column, size = columns[place], self._sizes[place]
            marks = self._binning.marks[self._binning.start[column] :][:size]
            values = matrix[:, [column]]
            values = np.ravel(values if isinstance(values, np.ndarray) else values.toarray())
            self._codes[place] = bins = _bins_of(values, marks, n_levels[column] > 0)
            self._is_level[place, 0 if n_levels[column] else size : size + 1] = True
            if size > 1 and not n_levels[column]:
                self._shapes[place, :, :size] = _shapes(values, bins, size)

        run_tasks(bin_column, len(columns), n_threads)

    def scores(self, curves: Curves) -> Floats:
        """Of every row, as (outputs, rows)."""
        return _by_row(self._codes, curves.values)

    def fit(self, rows: Ints, scores: Floats, bend: float) -> Curves:
        """What to add to the `scores` (outputs, rows) of these `rows`, to predict their mean.

        With a `bend` of 0 the curves are lines; with 1, waves count about as much as the line.
        """
        rows, link = rows[sample_rows(len(rows), _FITTED_ROWS)], self._problem.objective.link
        weights, targets, scores = self._weights[rows], self._problem.targets[rows], scores[:, rows]
        weights = weights / weights.max()
        weights *= weights.sum() / dot(weights, weights)  # They add up to the rows' worth.
        truth = targets == np.arange(len(scores))[:, None] if link == "softmax" else targets[None]
        shapes = self._shapes * np.append(1, np.full(len(_WAVES), bend))[:, None]
        ridge = _Ridge(self._codes.take(rows, 1), weights, shapes, self._is_level * _LEVEL_SPREAD)
        values, gains = ridge.fit(truth, scores, link)
        return Curves(values, gains * (self._weights.sum() / weights.sum()))

    def trees(self, curves: Curves, shares_trees: bool, unit: float) -> Trees:
        """A round for each column that has a curve, with the greatest gain first."""
        counts, weights = _by_bin(self._codes, np.stack([self._weights**0, self._weights]))
        notes = []
        for place in np.argsort(-curves.gains, kind="stable")[: np.count_nonzero(curves.gains)]:
            column, own = self._columns[place], np.s_[place, : self._sizes[place] + 1]
            values = curves.values[:, *own]
            for some in [values] if shares_trees else values[:, None]:
                gain = curves.gains[place] * len(some) / len(values)
                is_category = self._binning.is_category[column]
                notes.append(_notes(column, is_category, some, weights[own], counts[own], gain))
        return model_trees(notes, self._binning, 1 if shares_trees else len(curves.values), unit)


class _Ridge:
    """A curve is a weighted sum of its column's `shapes`, plus an effect for each of its levels.

    The coefficients are (outputs, columns, shapes + bins), and all have one penalty.
    """

    def __init__(self, codes: UInt8s, weights: Floats, shapes: Floats, levels: Floats) -> None:
        self._codes, self._weights, self._shapes, self._levels = codes, weights, shapes, levels
        self._mass = mass = _by_bin(codes, weights[None])[0]
        self._shares = mass / weights.sum()
        self._squares = np.hstack(
            [np.einsum("csb,cb->cs", shapes**2, mass), levels**2 * mass * (1 - self._shares)]
        )

    def _values(self, coefficients: Floats) -> Floats:
        """The curves, each with a mean of 0."""
        values = np.einsum("ocs,csb->ocb", coefficients[..., :-LEAVES], self._shapes)
        values += coefficients[..., -LEAVES:] * self._levels
        return values - (values * self._shares).sum(axis=2, keepdims=True)

    def _pulls(self, amounts: Floats) -> Floats:
        """The transpose of `_values` and `_by_row`: from rows to coefficients."""
        sums = _by_bin(self._codes, amounts)
        sums -= sums.sum(axis=2, keepdims=True) * self._shares
        return np.concatenate(
            [np.einsum("ocb,csb->ocs", sums, self._shapes), sums * self._levels], 2
        )

    def fit(self, truth: Floats, scores: Floats, link: Link) -> tuple[Floats, Floats]:
        """The fields of `Curves`, by conjugate gradients.

        After each step the penalty is set to the noise over the spread of the coefficients, as
        in MacKay's rule, so it grows without limit if the columns say nothing.
        """
        weights, total, n_outputs = self._weights, self._weights.sum(), len(scores)
        unit = 1.0
        if link == "identity":
            unit = binary_scale(np.abs(truth - scores).max())
            truth, scores = (truth - scores) / unit, 0 * scores
        coefficients = direction = last = np.zeros((n_outputs, *self._squares.shape))
        level, penalty, last_size = np.zeros((n_outputs, 1)), 0.0, np.inf
        for _ in range(_STEPS):
            means = inverse_link(link, scores.T).T
            errors = truth - means
            curvatures = weights * (means**0 if link == "identity" else means * (1 - means))
            curvature = curvatures.sum() / total / n_outputs + 1e-9
            penalty = self._penalty(penalty, coefficients, curvatures, errors, link)
            pulls = self._pulls(errors * weights) - penalty * coefficients
            wanted = pulls / (curvature * self._squares + penalty)
            if not (size := dot(pulls, wanted)) > 1e-12 * curvature:
                break
            direction = wanted + max(size - dot(pulls, last), 0) / last_size * direction
            last, last_size = wanted, size
            change = _by_row(self._codes, self._values(direction))
            step = dot(pulls, direction) / (
                dot(curvatures, change**2) + penalty * dot(direction, direction)
            )
            # The level moves with the curves, and then half of the way to its own best value.
            lacking = (errors * weights - step * curvatures * change).sum(axis=1, keepdims=True)
            rise = lacking / (curvatures.sum(axis=1, keepdims=True) + 1) / (1 + (n_outputs > 1))
            coefficients, level = coefficients + step * direction, level + rise
            scores = scores + step * change + rise
        values = self._values(coefficients)
        gains = curvature * (values**2 * self._mass).sum(axis=(0, 2)) / 2
        gains[gains <= _LEAST_GAIN * gains.sum()] = 0
        values[:, gains.argmax()] += level
        return values * (gains > 0)[:, None] * unit, gains * unit**2

    def _penalty(
        self, last: float, coefficients: Floats, curvatures: Floats, errors: Floats, link: Link
    ) -> float:
        total, n_outputs = self._weights.sum(), len(errors)
        squares = self._squares * (curvatures.sum() / total / n_outputs)
        if not last:  # As if the columns explained half of the variance.
            return float(squares.sum() / total) + _LEAST_CLASS_PENALTY
        freedom = float((squares / (squares + last)).sum())
        spread = dot(coefficients, coefficients) / max(freedom * max(n_outputs - 1, 1), 1e-9)
        if link != "identity":
            return max(1 / (spread + 1e-12), _LEAST_CLASS_PENALTY)
        noise = dot(errors**2, self._weights) / max(total - freedom, total / 4)
        return max(noise / (spread + 1e-24), 1e-3)


@functools.cache
def _balanced_tree(n_leaves: int) -> Ints:
    """For each split in preorder: its first leaf, its first on the right, the end of its leaves,
    and its children as in `Trees`."""
    splits: list[list[int]] = []

    def add(low: int, high: int) -> int:
        if high - low == 1:
            return ~low
        number, middle = len(splits), (low + high) // 2
        splits.append([low, middle, high])
        splits[number] += [add(low, middle), add(middle, high)]
        return number

    add(0, n_leaves)
    return np.array(splits).T


def _notes(
    column: int, is_category: bool, values: Floats, weights: Floats, counts: Floats, gain: float
) -> Notes:
    """A tree with a leaf for each bin. `values` is (outputs, bins), and the last bin is missing."""
    low, middle, high, left, right = _balanced_tree(len(weights))
    running, sums = np.cumsum([0, *weights]), np.cumsum(np.pad(values * weights, [(0,), (1,)]), 1)

    def explained(first: Ints, stop: Ints) -> Floats:
        amounts = (sums[:, stop] - sums[:, first]) / binary_scale(np.abs(sums).max())
        return (amounts**2).sum(axis=0) / (running[stop] - running[first]).clip(1e-300)

    splits, leaves = np.zeros(len(low), SPLIT), np.zeros(len(weights), LEAF)
    gains = (explained(low, middle) + explained(middle, high) - explained(low, high)).clip(0)
    splits["gain"] = gain * gains / (gains.sum() or 1.0)
    splits["column"], splits["bin"], splits["flags"] = column, middle - 1, CATEGORICAL * is_category
    splits["left"], splits["right"] = left, right
    leaves["value"], leaves["weight"], leaves["rows"] = values[0], weights, counts
    bins = np.arange((len(weights) - 1) * is_category)
    in_set = (low[:, None] <= bins) & (bins < middle[:, None])
    vectors = values.T if len(values) > 1 else np.zeros(0)
    return Notes(
        splits.view(np.uint8), leaves.view(np.uint8), in_set.view(np.uint8).ravel(), vectors
    )
