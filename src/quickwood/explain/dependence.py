"""Partial dependence and individual curves."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from quickwood.data.labels import read_weights
from quickwood.data.pairing import refuse_reordered
from quickwood.data.schema import Column, Schema
from quickwood.data.values import Values
from quickwood.explain.subject import (
    WRAPPED_MODEL,
    Subject,
    check_count,
    subject_of,
    take_rows,
    thinned_rows,
)
from quickwood.runtime.arrays import Array, Floats, Matrix, by_rows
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


class PairDependence(NamedTuple):
    """The same for two columns, set to each pair of their values."""

    columns: tuple[str, str]
    values: tuple[Array, Array]
    average: Floats  # (first's values, second's values)
    individual: Floats  # (rows, first's values, second's values)
    outputs: list[str]


Grid = int | Sequence[Any]
# The description of the argument `column`.
ONE_OR_TWO = ("str or int, or a pair of them", "The name or position of a column, or of two.")


@described(
    model=WRAPPED_MODEL,
    column=ONE_OR_TWO,
    grid=(
        "int or list",
        "The values to try, or how many: quantiles of a number, or the commonest categories. "
        "For two columns, one count or a pair of grids.",
    ),
)
def partial_dependence(
    model: Any,
    X: Any,
    column: str | int | Sequence[str | int],
    *,
    grid: Grid = 20,
    max_rows: int = 1000,
    sample_weight: Any = None,
) -> Any:
    """Find how the prediction moves with one column or two, for a sample of the rows.

    Returns
    -------
    dependence : named tuple
        The `column`, the `values` tried, the `average` prediction at each and every row's own,
        `individual`. With several classes or targets, `outputs` names their last axis. For two
        columns, `columns` and `values` are pairs, and the predictions have an axis for each.

    Examples
    --------
    >>> import quickwood as qw
    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> model = qw.GradientBoostingRegressor(n_estimators=20).fit(X[:300], y[:300])
    >>> qw.partial_dependence(model, X, "bmi", grid=5).individual.shape
    (442, 5)
    >>> qw.partial_dependence(model, X, ("bmi", "sex"), grid=5).average.shape
    (5, 2)
    """
    subject = subject_of(model).reading(X)
    check_count("max_rows", max_rows, 1)
    is_pair = isinstance(column, tuple | list)
    columns: Any = column if is_pair else [column]
    grids: Any = grid if is_pair and isinstance(grid, tuple | list) else [grid] * len(columns)
    positions = list(map(subject.position, columns))
    if is_pair and not len(set(positions)) == len(positions) == len(grids) == 2:
        raise ValueError("Give one column, or two different ones with one count or two grids")
    for position in positions:
        if not has_grid(subject, position):
            raise ValueError(
                f"Column {subject.schema.names[position]!r} is free text with no value to try; "
                "shap_values gives its effect on each row"
            )
    refuse_reordered(X=X, sample_weight=sample_weight)
    matrix = subject.encode(X)
    weights = read_weights(sample_weight, matrix.shape[0])
    if not weights.any():
        raise ValueError("Every row has a sample_weight of 0")
    if not weights.all():
        matrix, weights = by_rows(matrix)[weights > 0], weights[weights > 0]
    return dependence_of(
        subject, matrix, weights, dict(zip(positions, grids, strict=True)), max_rows
    )


def has_grid(subject: Subject, position: int) -> bool:
    """False for free text of which the model keeps no value."""
    return position not in subject.schema.text_sources or bool(subject.column(position).levels)


def _grid_codes(column: Column, cells: Floats, grid: Grid) -> Floats:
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


def _refresh_features(schema: Schema, cells: Floats, positions: Collection[int]) -> None:
    """Compute again the features of the columns whose cells were changed."""
    for feature, own in schema.placed_features:
        if set(feature.sources).intersection(positions):
            sources: list[Any] = [cells[:, source] for source in feature.sources]
            if feature.reads_text:
                codes = np.nan_to_num(sources[0], nan=-1).astype(np.int64)
                sources = [Values("category", codes, schema.columns[feature.sources[0]].levels)]
            cells[:, own] = feature.compute(sources, 1).T


def dependence_of(
    subject: Subject, matrix: Matrix, weights: Floats, grids: Mapping[int, Grid], max_rows: int
) -> Any:
    """A `Dependence` or a `PairDependence`, for the one or two columns that have a grid."""
    columns = [subject.column(position) for position in grids]
    axes = [
        _grid_codes(column, take_rows(matrix[:, [position]], slice(None))[:, 0], grid)
        for column, (position, grid) in zip(columns, grids.items(), strict=True)
    ]
    points = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, len(axes))
    rows, parts = thinned_rows(matrix.shape[0], max_rows), []
    n_blocks = min(len(rows), 1 + len(rows) * len(points) * matrix.shape[1] // _BLOCK_CELLS)
    for block in np.array_split(rows, n_blocks):
        cells = take_rows(matrix, block).repeat(len(points), axis=0)
        cells[:, list(grids)] = np.tile(points, (len(block), 1))
        _refresh_features(subject.schema, cells, grids)
        parts.append(subject.predict(cells).reshape(len(block), *map(len, axes), -1))
    curves = np.concatenate(parts)[..., int(subject.is_binary) :]
    outputs = subject.output_names(curves.shape[-1])
    curves = curves[..., 0] if len(outputs) == 1 else curves
    average = np.average(curves, axis=0, weights=weights[rows])
    values = list(map(_user_values, columns, axes))
    if len(columns) == 1:
        return Dependence(columns[0].name, values[0], average, curves, outputs)
    names = (columns[0].name, columns[1].name)
    return PairDependence(names, (values[0], values[1]), average, curves, outputs)
