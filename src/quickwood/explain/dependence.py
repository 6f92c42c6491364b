"""Partial dependence and individual curves."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from quickwood.data.schema import Column, Schema
from quickwood.data.values import Values
from quickwood.explain.subject import Subject, check_count, subject_of, take_rows, thinned_rows
from quickwood.runtime.arrays import Array, Floats, Matrix
from quickwood.runtime.docstrings import described

_BLOCK_CELLS = 1 << 22


class Dependence(NamedTuple):
    """Predictions with one column set to each of some values.

    With several classes or targets, `average` and `individual` have a last axis for them. Of two
    classes, only the second's probability is given.
    """

    column: str
    values: Array  # Numbers, dates or categories. If X has gaps, the last is a missing value.
    average: Floats  # (values,)
    individual: Floats  # (rows, values)
    outputs: list[str]


@described(
    grid=(
        "int or list",
        "The values to try, or how many: quantiles of a number, or the commonest categories.",
    )
)
def partial_dependence(
    model: Any, X: Any, column: str | int, *, grid: int | Sequence[Any] = 20, max_rows: int = 1000
) -> Dependence:
    """Find how the prediction moves with one column, for a sample of the rows.

    Returns
    -------
    dependence : named tuple
        The `column`, the `values` tried, the `average` prediction at each and every row's own,
        `individual`. With several classes or targets, `outputs` names their last axis.

    Examples
    --------
    >>> import quickwood as qw
    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> model = qw.GradientBoostingRegressor(n_estimators=20).fit(X[:300], y[:300])
    >>> qw.partial_dependence(model, X, "bmi", grid=5).individual.shape
    (442, 5)
    """
    subject = subject_of(model).reading(X)
    check_count("max_rows", max_rows, 1)
    position = subject.position(column)
    if not has_grid(subject, position):
        raise ValueError(
            f"Column {subject.schema.names[position]!r} is free text with no value to try; "
            "shap_values gives its effect on each row"
        )
    return dependence_of(subject, subject.encode(X), position, grid, max_rows)


def has_grid(subject: Subject, position: int) -> bool:
    """False for free text of which the model keeps no value."""
    return position not in subject.schema.text_sources or bool(subject.column(position).levels)


def _grid_codes(column: Column, cells: Floats, grid: int | Sequence[Any]) -> Floats:
    if np.ndim(grid) == 1 and np.size(grid):
        return Schema((column,), False).encode({column.name: grid})[:, 0].astype(np.float64)
    check_count("grid", grid, 2)
    assert isinstance(grid, int | np.integer)
    present = cells[np.isfinite(cells)]
    codes, counts = np.unique(present, return_counts=True)
    if len(codes) > grid and column.kind == "category":
        codes = np.sort(codes[np.argsort(-counts, kind="stable")[:grid]])
    elif len(codes) > grid:
        codes = np.unique(
            np.quantile(present, np.linspace(0.02, 0.98, grid), method="inverted_cdf")
        )
    return np.append(codes, np.nan) if np.isnan(cells).any() else codes


def _user_values(column: Column, codes: Floats) -> Array:
    if column.is_coded:
        return np.array(
            [None if np.isnan(code) else column.levels[int(code)] for code in codes], object
        )
    return codes.astype("datetime64[us]") if column.kind == "date" else codes


def _refresh_features(schema: Schema, cells: Floats, position: int) -> None:
    """Compute again the features of a column whose cells were changed."""
    for feature, own in schema.placed_features:
        if position in feature.sources:
            sources: list[Any] = [cells[:, source] for source in feature.sources]
            if feature.reads_text:
                codes = np.nan_to_num(cells[:, position], nan=-1).astype(np.int64)
                sources = [Values("category", codes, schema.columns[position].levels)]
            cells[:, own] = feature.compute(sources, 1).T


def dependence_of(
    subject: Subject, matrix: Matrix, position: int, grid: int | Sequence[Any], max_rows: int
) -> Dependence:
    column, every_row = subject.column(position), slice(None)
    codes = _grid_codes(column, take_rows(matrix[:, [position]], every_row)[:, 0], grid)
    rows, parts = thinned_rows(matrix.shape[0], max_rows), []
    for block in np.array_split(
        rows, min(len(rows), 1 + len(rows) * len(codes) * matrix.shape[1] // _BLOCK_CELLS)
    ):
        cells = take_rows(matrix, block).repeat(len(codes), axis=0)
        cells[:, position] = np.tile(codes, len(block))
        _refresh_features(subject.schema, cells, position)
        parts.append(subject.predict(cells).reshape(len(block), len(codes), -1))
    curves = np.concatenate(parts)[..., int(subject.is_binary) :]
    outputs = subject.output_names(curves.shape[2])
    curves = curves[..., 0] if len(outputs) == 1 else curves
    return Dependence(
        column.name, _user_values(column, codes), curves.mean(axis=0), curves, outputs
    )
