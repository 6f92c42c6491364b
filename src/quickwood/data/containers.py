"""Tables for members that read the values themselves, which get them in the user's container."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from quickwood.data.schema import Encoded, Schema
from quickwood.data.tables import SparseTable, open_table
from quickwood.runtime.arrays import Ints


def native_table(X: Any) -> Any:
    """X in a form that can be indexed. A frame stays a frame."""
    table = open_table(X)
    if isinstance(table, SparseTable):
        return X if X.format == "csc" else X.tocsr()
    if isinstance(table.source, dict):
        raise TypeError("Other libraries' estimators need an array or a frame, not a dict")
    return table.source


def take_columns(X: Any, columns: Sequence[int] | Ints | None) -> Any:
    """Some columns of a `native_table` or a dict. None and a range mean all."""
    if columns is None or isinstance(columns, range):
        return X
    if isinstance(X, np.ndarray):
        return X[:, columns]
    if isinstance(X, Mapping):
        named = list(X.items())
        return dict(named[column] for column in columns)
    from sklearn.utils import _safe_indexing  # Public, despite its name.

    return _safe_indexing(X, np.asarray(columns).tolist(), axis=1)


def aligned(schema: Schema, X: Any, may_be_dict: bool = False) -> Any:
    """X in its own container, with the fitted columns in the fitted order."""
    if isinstance(X, Encoded):
        if not schema.is_numeric:
            raise ValueError("This model's members need the table itself: use predict on a frame")
        return X.matrix
    X = X if may_be_dict and isinstance(X, Mapping) else native_table(X)
    return take_columns(X, schema.positions(open_table(X)))


def names_only(X: Any) -> Schema:
    """The schema of a model that leaves the reading of values to its members."""
    table = open_table(X)
    return Schema.numeric(table.shape[1], table.names())
