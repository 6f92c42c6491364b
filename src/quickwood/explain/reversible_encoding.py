"""Encodes tables for models whose members read the values themselves, such as voting."""

from collections.abc import Callable
from typing import Any

import narwhals as nw
import numpy as np

from quickwood.data.schema import Schema
from quickwood.data.tables import open_table
from quickwood.data.training import fit_schema
from quickwood.runtime.arrays import Floats


def reversible_encoding(fitted: Schema, X: Any) -> tuple[Schema, Callable[[Floats], Any]]:
    """A schema for X, and a function from its codes back to a table of X's own type.

    Each cell is copied from a row of X that has the same code, so its type is the caller's too.
    Only a number may be one that X lacks.
    """
    table = open_table(X)
    positions = list(fitted.positions(table))
    frame = nw.from_native(table.source, pass_through=True)
    is_frame = isinstance(frame, nw.DataFrame)
    if not is_frame and table.matrix() is not None:
        return fitted, lambda codes: codes
    if isinstance(table.source, dict):
        raise TypeError(
            "A model that is built of other models needs an array or a frame, not a dict"
        )
    source = frame[:, positions] if is_frame else table.source[:, positions]
    schema, matrix, _ = fit_schema(
        open_table(nw.to_native(source, pass_through=True)), None, 1, None, as_given=True
    )
    known = [np.unique(column, return_index=True) for column in matrix.T]

    def taken(position: int, codes: Floats) -> Any:
        """A table of one column."""
        values, rows = known[position]
        places = np.searchsorted(values, codes).clip(max=len(values) - 1)
        if np.array_equal(values[places], codes, equal_nan=True):
            column = source[:, [position]][rows[places]]
            return nw.maybe_reset_index(column) if is_frame else column
        if schema.columns[position].kind != "number":
            raise ValueError(
                "A model that is built of other models can only be tried on the categories and "
                "dates that X has"
            )
        if not is_frame:
            return codes[:, None].astype(object)
        return nw.from_dict({source.columns[position]: codes}, backend=source.implementation)

    def decode(codes: Floats) -> Any:
        columns = [taken(position, column) for position, column in enumerate(codes.T)]
        return nw.concat(columns, how="horizontal").to_native() if is_frame else np.hstack(columns)

    return schema, decode
