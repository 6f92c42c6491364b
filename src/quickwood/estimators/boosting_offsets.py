"""Turns a booster's exposure and offset, from the table or from `fit`, into a score a row."""

import dataclasses
from typing import Any

import numpy as np

from quickwood.data.schema import Schema
from quickwood.data.training import TrainingTable
from quickwood.explain.subject import keep_rows
from quickwood.model.ensemble import Ensemble, OffsetColumn
from quickwood.objectives.objective import Objective
from quickwood.predict.offsets import check_offset, column_offset, read_offset, refuse_numbered
from quickwood.runtime.arrays import Floats, Matrix

OffsetColumns = tuple[OffsetColumn, ...]


def _position(parameter: str, given: Any, schema: Schema) -> int:
    if isinstance(given, str) and schema.has_names and given in schema.names:
        position = schema.names.index(given)
    elif isinstance(given, int | np.integer) and 0 <= given < len(schema.columns):
        position = int(given)
    else:
        advice = "" if schema.has_names else "; X has no column names, so give a position from 0"
        raise ValueError(f"{parameter}={given!r} is not a column of X{advice}")
    column = schema.columns[position]
    if column.kind != "number":
        raise ValueError(
            f"{parameter} must hold numbers, but {column.name!r} is "
            + ("empty" if column.is_coded and not column.levels else "read as categories or dates")
        )
    return position


def find_offset_columns(
    exposure: Any, offset: Any, schema: Schema, objective: Objective
) -> OffsetColumns:
    """The columns that the parameters `exposure_column` and `offset_column` name."""
    found = []
    if exposure is not None:
        if objective.link != "exp":
            raise ValueError(
                "exposure_column multiplies a rate, so it needs a regressor with loss='poisson', "
                "'gamma' or 'tweedie'. Under other losses, offset_column adds to the raw score"
            )
        found.append(OffsetColumn(_position("exposure_column", exposure, schema), 0, True))
    if offset is not None:
        listed = offset if isinstance(offset, list | tuple) else [offset]
        if len(listed) != objective.n_outputs:
            raise ValueError(
                f"offset_column must name a column for each of the {objective.n_outputs} raw "
                f"scores (one for each of three or more classes), but names {len(listed)}"
            )
        for output, name in enumerate(listed):
            found.append(OffsetColumn(_position("offset_column", name, schema), output, False))
    if len({source.column for source in found}) < len(found):
        raise ValueError("exposure_column and offset_column name the same column twice")
    return tuple(found)


def exposed_rows(
    table: TrainingTable, offset: Any, sources: OffsetColumns, objective: Objective
) -> tuple[TrainingTable, Floats, Floats]:
    """The table as the trees may see it, each row's total offset, and each source's weighted sum.

    Rows with no exposure are left out: any model predicts 0 for them, so they tell nothing.
    """
    total = np.zeros((len(table.weights), objective.n_outputs))
    if offset is not None:
        given = read_offset(offset, table.n_given_rows, objective.n_outputs)
        total += given if table.kept is None else given[table.kept]
        check_offset(total, objective.link, "offset", table.kept)
    added = [column_offset(source, table.matrix, objective.link, table.kept) for source in sources]
    for source, values in zip(sources, added, strict=True):
        total[:, source.output] += values
    is_exposed = total[:, 0] > -np.inf
    refuse_numbered(
        ~is_exposed & (table.targets[:, 0] > 0),
        "No rate gives a target above 0 from an exposure of 0. Correct the exposure, or give a "
        "sample_weight of 0,",
        table.kept,
    )
    rows = np.flatnonzero(is_exposed)
    table = keep_rows(table, rows)
    if sources:
        table = table._replace(matrix=blanked(table.matrix, [one.column for one in sources]))
    return table, total[rows], np.array([(values[rows] * table.weights).sum() for values in added])


def with_means(sources: OffsetColumns, sums: Floats, weight: float) -> OffsetColumns:
    """The sources with their means, from the sums of `exposed_rows` and those rows' weight."""
    if not weight:
        raise ValueError("Every row has an exposure of 0, so there is nothing to fit")
    means = (sums / weight).tolist()
    return tuple(source._replace(mean=mean) for source, mean in zip(sources, means, strict=True))


def split_off_offsets(
    table: TrainingTable, sources: OffsetColumns, offset: Any, objective: Objective
) -> tuple[TrainingTable, Floats | None, OffsetColumns]:
    """The `exposed_rows`, any total offsets of theirs, and the sources with their means."""
    if offset is None and not sources:
        return table, None, sources
    table, total, sums = exposed_rows(table, offset, sources, objective)
    return table, total, with_means(sources, sums, table.weights.sum())


def blanked(matrix: Matrix, columns: list[int]) -> Matrix:
    """A copy with 0 in these columns. No tree can split on a constant."""
    if isinstance(matrix, np.ndarray):
        dense = matrix.copy(order="K")
        dense[:, columns] = 0
        return dense
    sparse = matrix.tocsr(copy=True)
    sparse.data[np.isin(sparse.indices, columns)] = 0
    sparse.eliminate_zeros()
    return sparse.asformat(matrix.format)


def trees_alone(ensemble: Ensemble) -> Ensemble:
    """The model without its offsets."""
    return dataclasses.replace(ensemble, offset_columns=(), needs_offset=False)


def check_same_offsets(earlier: Ensemble, sources: OffsetColumns, has_offset: bool) -> None:
    """The trees so far were fitted on top of the model's offsets, so a warm start keeps those."""
    if [one._replace(mean=0.0) for one in earlier.offset_columns] != list(sources):
        raise ValueError("warm_start must go on with the model's exposure_column and offset_column")
    if has_offset and (earlier.offset_replaces_base or earlier.margin_unit != 1):
        raise ValueError("warm_start takes no offset here: the model's source reads it another way")
    if earlier.needs_offset and not has_offset:
        raise ValueError("warm_start needs offset=, as the model was fitted with one")
