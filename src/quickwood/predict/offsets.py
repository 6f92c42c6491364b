"""Offsets: what is added to a row's raw score from outside the trees."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from quickwood.data.labels import refuse_rows
from quickwood.model.ensemble import Ensemble, Link, OffsetColumn
from quickwood.runtime.arrays import Array, Floats, Matrix

OFFSET_ADVICE = (
    "The model was fitted with an offset array, so it needs offset= to predict or score; offset=0 "
    "asks for the rate. A model fitted with exposure_column or offset_column finds its offset in "
    "the table, as searches, explanations and the command line need"
)


def read_offset(offset: Any, n_rows: int, n_outputs: int) -> Floats:
    """The `offset` argument as (rows, outputs). One number stands for every row."""
    values = np.asarray(offset, np.float64)
    if values.ndim == 0:
        return np.broadcast_to(values, (n_rows, n_outputs))
    shape = (n_rows,) if n_outputs == 1 else (n_rows, n_outputs)
    if values.shape not in (shape, (n_rows, n_outputs)):
        raise ValueError(f"offset must have shape {shape}, not {values.shape}")
    return values.reshape(n_rows, n_outputs)


def check_offset(values: Floats, link: Link, name: str, rows: Array | None = None) -> None:
    """Refuse what cannot be added to a score. Under the log link, -inf is an exposure of 0.

    `values` is (rows, any number), and `rows` has their numbers in the caller's table.
    """
    is_valid = values < np.inf if link == "exp" else np.isfinite(values)
    refuse_numbered(np.asarray(~is_valid.all(axis=1)), f"{name} is missing or infinite", rows)


def refuse_numbered(is_bad: Array, problem: str, rows: Array | None) -> None:
    """`refuse_rows` for some rows of a table, whose numbers in it are `rows`."""
    if is_bad.any():
        refuse_rows(is_bad if rows is None else np.bincount(rows, is_bad) > 0, problem)


def column_offset(
    source: OffsetColumn, matrix: Matrix, link: Link, rows: Array | None = None
) -> Floats:
    """What one column adds to each row's raw score: its value, or the log of an exposure."""
    if isinstance(matrix, np.ndarray):
        values = matrix[:, [source.column]].astype(np.float64)
    elif hasattr(matrix, "tocsr"):
        values = matrix.tocsr()[:, [source.column]].toarray().astype(np.float64)
    else:
        raise ValueError(
            "A model with exposure_column or offset_column takes its table from the host, "
            "not an array on the GPU"
        )
    if source.is_exposure:
        refuse_numbered(values[:, 0] < 0, "The exposure is negative", rows)
        with np.errstate(divide="ignore"):
            values = np.log(values)
    check_offset(values, link, "The exposure" if source.is_exposure else "The offset", rows)
    return values[:, 0]


def table_offsets(
    sources: Sequence[OffsetColumn], matrix: Matrix, link: Link, n_outputs: int
) -> Floats:
    """The sum of what the table's columns add to each raw score, as (rows, outputs)."""
    total = np.zeros((matrix.shape[0], n_outputs))
    for source in sources:
        total[:, source.output] += column_offset(source, matrix, link)
    return total


def exposures_in(ensemble: Ensemble, matrix: Matrix) -> Floats | None:
    """What each row's rate is multiplied by, or None if the model has no such column."""
    if ensemble.link != "exp" or not ensemble.offset_columns:
        return None
    return np.exp(table_offsets(ensemble.offset_columns, matrix, ensemble.link, 1)[:, 0])


def row_offsets(ensemble: Ensemble, matrix: Matrix, offset: Any = None) -> Floats:
    """All that is added to the trees' scores, from the table and from the `offset` argument."""
    if offset is None and ensemble.needs_offset:
        raise ValueError(OFFSET_ADVICE)
    total = table_offsets(ensemble.offset_columns, matrix, ensemble.link, ensemble.n_outputs)
    if offset is not None:
        given = read_offset(offset, *total.shape)
        check_offset(given, ensemble.link, "offset")
        total += given / ensemble.margin_unit
        if ensemble.offset_replaces_base:
            total -= ensemble.base_score
    return total
