"""How a booster on rows in time order may treat time: trees cannot see past their last row."""

import numpy as np

from quickwood.data.binning import sample_rows
from quickwood.runtime.arrays import Array, Floats, Ints, Matrix, dot

_STUDIED_ROWS = 2_000
_CLOCK_CORRELATION = 0.95


def find_clocks(matrix: Matrix, n_levels: Ints, progress: Floats) -> list[int]:
    """The number columns that rise or fall with time, such as a timestamp, a year or a row id."""
    if not isinstance(matrix, np.ndarray):
        return []
    rows, clocks = sample_rows(len(progress), _STUDIED_ROWS), []
    rows = rows[np.argsort(progress[rows], kind="stable")]
    for column in np.flatnonzero(n_levels == 0).tolist():
        values = matrix[rows, column]
        values = values[np.isfinite(values)].astype(np.float64)
        if len(values) > len(rows) / 2 and values.min() < values.max():
            ranks = np.searchsorted(np.sort(values), values)
            ranks = ranks - ranks.mean()
            if abs(dot(ranks, np.sort(ranks))) > _CLOCK_CORRELATION * dot(ranks, ranks):
                clocks.append(column)
    return clocks


def span_edges(values: Array, n_spans: int) -> Floats:
    """Bin edges that cut a clock's training values into so many equal spans."""
    values = values[np.isfinite(values)].astype(np.float64)
    if not len(values):
        return values
    edges = np.unique(np.quantile(values, np.arange(1, n_spans) / n_spans, method="lower"))
    return edges[edges < values.max()]


def recent_weights(progress: Floats, is_trained: Array, half_life: float) -> Floats:
    """Factors that halve with each `half_life`, a share of the table, back from the last row.

    They average 1 on the training rows, and are 1 on the others.
    """
    factors = np.exp2((progress - progress[is_trained].max()).clip(max=0) / half_life)
    return np.where(is_trained, factors / factors[is_trained].mean(), 1.0)
