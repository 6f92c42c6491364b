"""A booster's quantiles, which a second small ensemble adds to its prediction.

That ensemble reads the table and, as one more column, the prediction. It has an output for each of
a few levels, the knots, and the other levels lie between those. Every step keeps the order of its
inputs, so quantiles are monotone wherever the knots are.
"""

import numpy as np

from quickwood.model.ensemble import Ensemble
from quickwood.model.fitted import FittedModel
from quickwood.predict.scores import predict, predict_raw
from quickwood.runtime.arrays import Floats, Matrix

_BLOCK_ROWS = 1 << 14


def with_column(matrix: Matrix, values: Floats) -> Matrix:
    """The table with these values as a last column."""
    if isinstance(matrix, np.ndarray):
        return np.column_stack([matrix, values])
    from scipy import sparse

    return sparse.hstack([matrix, sparse.csr_array(values[:, None])], format="csr")


def knot_quantiles(
    trees: Ensemble, slopes: Floats, matrix: Matrix, predictions: Floats, n_jobs: int | None
) -> Floats:
    """The quantiles at the knots, ascending in each row and not yet calibrated."""
    raw = predict_raw(trees, with_column(matrix, predictions), n_jobs)
    return np.sort(raw + predictions[:, None] * slopes, axis=1)


def between(values: Floats, places: Floats) -> Floats:
    """The columns of `values` at fractional places. Rounding cannot make them cross."""
    low = np.floor(places).astype(np.intp)
    below, above = values[:, low], values[:, np.ceil(places).astype(np.intp)]
    return np.minimum(below + (above - below) * (places - low), above)


def _places(model: FittedModel, wanted: Floats) -> Floats:
    """Where the wanted levels are among the calibrated ones."""
    levels = model.records["quantile_levels_"]
    if model.only_levels is None:
        return np.interp(wanted, levels, np.arange(len(levels)))
    places = np.abs(wanted[:, None] - levels).argmin(axis=1)
    if len(lacking := wanted[np.abs(wanted - levels[places]) > 1e-9]):
        raise ValueError(
            f"This booster has the quantiles {levels.round(9).tolist()}, but not {lacking[0]}. "
            "Fit it with that level, or with quantiles=True for any level"
        )
    return places.astype(np.float64)


def boosted_quantiles(
    model: FittedModel, matrix: Matrix, wanted: Floats, n_jobs: int | None
) -> Floats:
    """The quantiles at the wanted levels, of shape (rows, levels)."""
    records, places = model.records, _places(model, wanted)
    predictions = predict(model.ensemble, matrix, n_jobs)[:, 0]
    matrix = matrix if isinstance(matrix, np.ndarray) else matrix.tocsr()
    trees, slopes = records["quantile_trees_"], records["quantile_slopes_"]
    found = np.empty((len(predictions), len(places)))
    for start in range(0, len(found), _BLOCK_ROWS):
        rows = slice(start, start + _BLOCK_ROWS)
        knots = knot_quantiles(trees, slopes, matrix[rows], predictions[rows], n_jobs)
        calibrated = between(knots, records["quantile_places_"]) + records["quantile_shifts_"]
        found[rows] = between(np.sort(calibrated, axis=1), places)
    return found.clip(*records["target_range_"])
