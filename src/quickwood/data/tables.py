"""One way to read the columns of arrays, sparse matrices and frames."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from quickwood.data.arrow import arrow_codes, arrow_values
from quickwood.data.codes import LEVELS_A_ROW, Codes
from quickwood.data.values import (
    Values,
    array_values,
    boolean_values,
    factorize,
    factorized_values,
    float_type,
    numbers_as_categories,
    object_values,
)
from quickwood.runtime.arrays import CELL_TYPES, Array, Ints, Matrix

_POLARS_QUERY_ROWS = 4000  # With fewer, a query's set-up costs more than hashing in a dict.
_ARRAYS = (np.ndarray, list, tuple)


class Table:
    """A caller's table, never changed. This base class reads a two-dimensional array."""

    def __init__(self, source: Any) -> None:
        self.source = source
        self.shape: tuple[int, int] = source.shape

    def names(self) -> list[str] | None:
        return None

    def take(self, rows: Ints) -> "Table":
        return type(self)(self.source[rows])

    def matrix(self) -> Matrix | None:
        """The whole table, if it is one block of numbers."""
        return as_cells(self.source) if self.source.dtype.kind in "fiub" else None

    def few_numbers(self) -> Matrix | None:
        """Like `matrix`, for so few rows that a copy costs nothing."""
        return self.matrix()

    def text_codes(self, position: int, codes: Codes) -> Array | None:
        """A text column as float32 codes, if the table's own library is quicker to find them."""
        return None

    def items(self, position: int) -> list[Any]:
        """A column as Python objects, which is the quickest way to read a few rows."""
        return _array_items(self._column(position))

    def values(self, position: int, as_category: bool = False) -> Values:
        """A column; with `as_category`, numbers and dates are read as categories too."""
        values = self._values(self._column(position))
        if values.is_coded or not as_category:
            return values
        rounded = values.data.dtype.kind == "f" and (np.abs(values.data) >= 2.0**53).any()
        if values.kind == "date" or rounded:
            return Values("category", *factorize(self.items(position)))
        return numbers_as_categories(values.data)

    def is_categorical(self, position: int) -> bool:
        """Whether a column's own type says that its text is categories."""
        return False

    def _column(self, position: int) -> Any:
        return self.source[:, position]

    def _values(self, column: Any) -> Values:
        return array_values(column)


class SparseTable(Table):
    def take(self, rows: Ints) -> Table:
        return SparseTable(self.matrix().tocsr()[rows])

    def matrix(self) -> Matrix:
        given = self.source if self.source.format in ("csr", "csc") else self.source.tocsr()
        if given.dtype.kind == "c":
            raise ValueError("Complex data not supported")
        matrix = type(given)((as_floats(given.data), given.indices, given.indptr), given.shape)
        matrix.check_format()  # Kernels trust the indices.
        if not matrix.has_canonical_format:
            matrix = matrix.copy()
            matrix.sum_duplicates()
        return matrix

    def _column(self, position: int) -> Any:
        raise ValueError("a sparse matrix can only hold numbers; pass categories in a dense table")


class DictTable(Table):
    def __init__(self, source: Mapping[Any, Any]) -> None:
        self.source = source
        self._columns = [as_array(column) for column in source.values()]
        shapes = {column.shape for column in self._columns}
        if len(shapes) != 1 or self._columns[0].ndim != 1:
            raise ValueError(
                "A dict must hold columns of one length; for a single record use predict_one"
            )
        self.shape = (len(self._columns[0]), len(source))

    def names(self) -> list[str]:
        return list(map(str, self.source))

    def take(self, rows: Ints) -> Table:
        named = zip(self.source, self._columns, strict=True)
        return DictTable({name: column[rows] for name, column in named})

    def matrix(self) -> None:
        return None

    def _column(self, position: int) -> Any:
        return self._columns[position]


class ArrowTable(Table):
    def names(self) -> list[str]:
        return self.source.column_names

    def take(self, rows: Ints) -> Table:
        return ArrowTable(self.source.take(rows))

    def matrix(self) -> None:
        return None

    def items(self, position: int) -> list[Any]:
        return self._column(position).to_pylist()

    def is_categorical(self, position: int) -> bool:
        return hasattr(self._column(position).type, "index_type")

    def _column(self, position: int) -> Any:
        return self.source.column(position)

    def _values(self, column: Any) -> Values:
        return arrow_values(column)

    def text_codes(self, position: int, codes: Codes) -> Array | None:
        return arrow_codes(self._column(position), codes)


class PolarsTable(Table):
    def names(self) -> list[str]:
        return self.source.columns

    def matrix(self) -> None:
        return None

    def items(self, position: int) -> list[Any]:
        return self._column(position).to_list()

    def is_categorical(self, position: int) -> bool:
        return is_instance(self._column(position).dtype, "polars", "Categorical")

    def _column(self, position: int) -> Any:
        return self.source.to_series(position)

    def text_codes(self, position: int, codes: Codes) -> Array | None:
        import polars as pl

        column = self._column(position)
        is_short = len(column) < max(_POLARS_QUERY_ROWS, len(codes) // LEVELS_A_ROW)
        if is_short or column.dtype not in (pl.String, pl.Categorical):
            return None
        column = column if column.dtype == pl.String else column.cast(pl.String)
        return column.cast(codes.for_polars, strict=False).to_physical().cast(pl.Float32).to_numpy()

    def _values(self, column: Any) -> Values:
        import polars as pl

        dtype = column.dtype
        is_text = dtype in (pl.String, pl.Categorical)
        if is_text and len(column) < _POLARS_QUERY_ROWS:
            return object_values(column.to_list())
        if is_text:
            column = column if dtype == pl.String else column.cast(pl.String)
            column = column.cast(pl.Enum(column.unique().drop_nulls()))
        if is_text or dtype == pl.Enum:
            codes = np.nan_to_num(column.to_physical().to_numpy(), nan=-1).astype(np.int32)
            levels = column.dtype.categories.to_list()
            return Values("category" if is_text else "ordered", codes, levels)
        if dtype == pl.Boolean:
            return boolean_values(np.nan_to_num(column.cast(pl.Int8).to_numpy(), nan=-1))
        is_integer = dtype.is_integer() and "128" not in str(dtype)
        if is_integer or dtype.is_float() or dtype in (pl.Date, pl.Datetime, pl.Duration):
            return array_values(column.to_numpy())
        return object_values(column.to_list())


class PandasTable(Table):
    """Reaches past the public API, since one Series costs more than a one-row prediction."""

    def names(self) -> list[str]:
        labels = self.source.columns
        text = _arrow_text(getattr(labels, "_data", None))  # A MultiIndex has none.
        if text is not None and not text.null_count:
            return text.to_pylist()
        return list(map(str, np.asarray(labels).tolist()))

    def take(self, rows: Ints) -> Table:
        return PandasTable(self.source.take(rows))

    def matrix(self) -> Matrix | None:
        blocks = self.source._mgr.blocks
        if len(blocks) != 1 or not _is_numeric(blocks[0].values):
            return None
        return as_cells(self.source.to_numpy())

    def few_numbers(self) -> Matrix | None:
        by_column = np.empty(self.shape[::-1])
        for block in self.source._mgr.blocks:
            if not _is_numeric(block.values):
                return None
            by_column[block.mgr_locs.indexer] = block.values
        return by_column.T

    def text_codes(self, position: int, codes: Codes) -> Array | None:
        text = _arrow_text(self._column(position))
        return None if text is None else arrow_codes(text, codes)

    def items(self, position: int) -> list[Any]:
        column = self._column(position)
        if not hasattr(column, "categories"):
            return column.tolist()
        codes, categories = column.codes.tolist(), column.categories
        levels = {code: categories[code] for code in set(codes) if code >= 0}
        return list(map(levels.get, codes))

    def is_categorical(self, position: int) -> bool:
        dtype = self._column(position).dtype
        return dtype.name == "category" or dtype.name.startswith("dictionary<")

    def _column(self, position: int) -> Any:
        return self.source._get_column_array(position)

    def _values(self, column: Any) -> Values:
        dtype = column.dtype
        if isinstance(dtype, np.dtype) and dtype.kind != "O":
            return array_values(np.asarray(column))
        import pandas as pd

        if isinstance(column, pd.arrays.ArrowExtensionArray):
            return arrow_values(column.__arrow_array__())
        if isinstance(column, pd.Categorical):
            if len(column.categories) > len(column) and not column.ordered:
                column = column.remove_unused_categories()
            levels = np.asarray(column.categories, dtype=object)
            return Values("ordered" if column.ordered else "category", column.codes, levels)
        if isinstance(column, pd.arrays.SparseArray):
            return array_values(np.asarray(column))
        if dtype.kind == "M":
            return array_values(np.asarray(column.tz_convert(None)))
        if dtype.kind == "b":
            return boolean_values(column.to_numpy(np.int8, na_value=-1))
        if dtype.kind in "fiu":
            return Values("number", column.to_numpy(np.float64, na_value=np.nan))
        objects = np.asarray(column, dtype=object)
        if isinstance(objects[0], str):
            codes, distinct = pd.factorize(objects)
            return factorized_values(codes, distinct.tolist())
        return object_values(objects.tolist())


def _is_numeric(array: Any) -> bool:
    return type(array) is np.ndarray and array.dtype.kind in "fiu"


def _arrow_text(array: Any) -> Any:
    """The Arrow array behind pandas's default type for text, and None for any other."""
    return array._pa_array if type(array).__name__ == "ArrowStringArray" else None


def _array_items(array: Array) -> list[Any]:
    return list(array) if array.dtype.kind in "mM" else array.tolist()


def as_floats(array: Array) -> Array:
    if array.dtype in (np.float64, np.float32) and array.flags.aligned:
        return array
    return array.astype(float_type(array))


def as_cells(array: Array) -> Array:
    """An array of numbers as a `Matrix`; a copy only if the kernels cannot read its type."""
    return array if array.dtype in CELL_TYPES and array.flags.aligned else as_floats(array)


def as_array(given: Any) -> Array:
    """An array in which a list's numbers have not turned into text, and a mask means missing."""
    if isinstance(given, np.ma.MaskedArray):
        filled = given.data.astype(np.float64 if given.dtype.kind == "f" else object)
        filled[np.ma.getmaskarray(given)] = np.nan
        return filled
    try:
        array = np.asarray(given)
    except ValueError as error:
        raise ValueError("The rows of a table must all have the same length") from error
    if array.dtype.kind in "US" and not hasattr(given, "__array__"):
        return np.array(given, dtype=object)
    return array


def is_instance(value: Any, module: str, *class_names: str) -> bool:
    """`isinstance` for a library that need not be imported, or even installed."""
    library = sys.modules.get(module)
    return isinstance(value, tuple([getattr(library, name, ()) for name in class_names]))


def open_table(X: Any) -> Table:
    if not isinstance(X, _ARRAYS):
        if isinstance(X, Table):
            return X
        if is_instance(X, "pandas", "DataFrame"):
            return PandasTable(X)
        if is_instance(X, "polars", "DataFrame"):
            return PolarsTable(X)
        if is_instance(X, "pyarrow", "Table", "RecordBatch"):
            return ArrowTable(X)
        if is_instance(X, "scipy.sparse", "sparray", "spmatrix"):
            return SparseTable(_two_dimensional(X))
        if isinstance(X, Mapping):
            return DictTable(X)
        import narwhals as nw

        frame = nw.from_native(X, pass_through=True)
        if isinstance(frame, nw.DataFrame):
            return ArrowTable(frame.to_arrow())
        if isinstance(frame, nw.LazyFrame):
            return open_table(frame.collect().to_native())
    array = as_array(X)
    if array.dtype.names:
        return DictTable({name: array[name] for name in array.dtype.names})
    return Table(_two_dimensional(array))


def _two_dimensional(array: Any) -> Any:
    if array.ndim != 2:
        raise ValueError(
            f"Expected a table of rows and columns, got {array.ndim}D data. Reshape your data "
            "with X.reshape(-1, 1) for a single column or X.reshape(1, -1) for a single row."
        )
    return array
