"""How XGBoost and LightGBM read a table, where that differs from Quickwood's way."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from quickwood.data.schema import Column, Encoded, Schema
from quickwood.data.tables import is_instance, open_table
from quickwood.model.convert.common import ConversionError
from quickwood.runtime.arrays import Array, Floats, Matrix
from quickwood.runtime.cached import cached_property

OTHER_CODE = "(any other)"
MAX_CODE = 2**20
MAX_FILLED_CELLS = 2**28
LOST_OWNERS = (
    "it has not kept which columns its categories belong to. "
    "Pass the training frame too, as in convert(model, X)"
)


def code_column(name: str, highest_code: int) -> Column:
    """A category column that is given as codes. The model never says how many there are."""
    if highest_code > MAX_CODE:
        raise ConversionError(f"column {name!r}: it has category codes above {MAX_CODE:,}")
    return Column(name, "category", (*range(highest_code + 1), OTHER_CODE))


def holds_codes(column: Column) -> bool:
    return column.kind == "category" and column.levels[-1:] == (OTHER_CODE,)


def unlisted_codes(levels: Sequence[Any]) -> list[int]:
    """The codes of these categories that are not also among them, if they are numbers."""
    if any(isinstance(level, str) for level in levels):
        return []
    return sorted(set(range(len(levels))) - set(levels))


@dataclasses.dataclass(frozen=True)
class ForeignSchema(Schema):
    absent_is_missing: bool = False  # In sparse matrices, as in XGBoost.
    spaces_are_underscores: bool = False  # In names, as in LightGBM.
    has_guessed_categories: bool = False  # They may belong to other columns.

    @property
    def _is_lightgbm(self) -> bool:
        return self.spaces_are_underscores

    @cached_property
    def _code_columns(self) -> list[int]:
        return [index for index, column in enumerate(self.columns) if holds_codes(column)]

    @cached_property
    def _telling_codes(self) -> dict[int, list[int]]:
        """By column, values that would show it to hold plain integers, against the guess."""
        columns = enumerate(self.columns if self.has_guessed_categories else ())
        return {i: codes for i, column in columns if (codes := unlisted_codes(column.levels))}

    @cached_property
    def _codes_as_numbers(self) -> "ForeignSchema":
        """The schema that reads the input. It knows the telling codes as further levels."""
        columns = [Column(c.name) if holds_codes(c) else c for c in self.columns]
        for index, codes in self._telling_codes.items():
            column = columns[index]
            columns[index] = Column(column.name, column.kind, (*column.levels, *codes))
        return dataclasses.replace(self, columns=tuple(columns))

    def encode(self, X: Any, n_jobs: int | None = None) -> Matrix:
        if type(X) is Encoded:
            return X.matrix
        if is_instance(X, "pandas", "DataFrame"):
            self._refuse_categories_as_numbers(X)
        elif not self._codes_as_numbers.is_numeric:
            self._refuse_codes_as_values(X)
        if self._is_lightgbm and isinstance(X, np.ndarray) and X.dtype.kind in "iu":
            X = X.astype(np.float32)  # Its thresholds lie between integers that were so rounded.
        matrix = Schema.encode(self._codes_as_numbers, X, n_jobs)
        if not isinstance(matrix, np.ndarray) and (self.absent_is_missing or self._code_columns):
            matrix = _filled(matrix, np.nan if self.absent_is_missing else 0.0)
        return self._with_known_codes(matrix)

    def encode_record(self, record: Mapping[Any, Any]) -> Floats:
        return self._with_known_codes(Schema.encode_record(self._codes_as_numbers, record))

    def _refuse_categories_as_numbers(self, frame: Any) -> None:
        """The source reads a categorical column's codes, where a number column reads its values."""
        found = {index for index, dtype in enumerate(frame.dtypes) if dtype.name == "category"}
        if not found:
            return
        columns = self._codes_as_numbers.columns
        for column, position in zip(columns, self.positions(open_table(frame)), strict=True):
            if position in found and not column.is_coded:
                raise ValueError(
                    f"Column {column.name!r} is categorical, but the converted model reads it as "
                    "numbers. If it was categorical in training, pass the training frame too, as "
                    "in convert(model, X). Otherwise give it the numbers or codes of training"
                )

    def _refuse_codes_as_values(self, X: Any) -> None:
        """The source reads an array as codes, where a frame's categories are matched by value."""
        if not isinstance(X, np.ndarray) or X.dtype.kind not in "biuf":
            return
        for column, position in zip(self.columns, self.positions(open_table(X)), strict=True):
            if column.levels and not holds_codes(column):
                cells, codes = X[:, position], range(len(column.levels))
                if column.levels != tuple(codes) or not np.isin(cells[cells == cells], codes).all():
                    raise ValueError(
                        f"Column {column.name!r} was categorical in training, and an array does "
                        "not say whether it holds the categories or their codes. Pass a frame"
                    )

    def _with_known_codes(self, matrix: Matrix) -> Matrix:
        for index in self._telling_codes:
            if (matrix[:, [index]] >= len(self.columns[index].levels)).sum():
                raise ValueError(
                    f"Column {self.names[index]!r} may hold codes rather than the categories that "
                    f"it was given from the LightGBM model: {LOST_OWNERS}"
                )
        if not self._code_columns:
            return matrix
        matrix = matrix.astype(np.promote_types(matrix.dtype, np.float32))
        for index in self._code_columns:
            codes, other = matrix[:, index].copy(), len(self.columns[index].levels) - 1
            with np.errstate(over="ignore"):  # XGBoost rounds to float32, and LightGBM towards 0.
                rounds_up = np.floor(codes.astype(np.float32)) > codes
            if (is_unclear := (codes > -1) & (codes < other) & ((codes < 0) | rounds_up)).any():
                name, code = self.names[index], codes[is_unclear][0]
                raise ValueError(f"Column {name!r} holds category codes, which {code} is not")
            codes[codes < 0] = other
            matrix[:, index] = np.floor(np.minimum(codes, other))
        return matrix

    def _find(self, names: list[str]) -> list[int]:
        if self.spaces_are_underscores:
            exact = set(names)
            names = [n if n.replace(" ", "_") in exact else n.replace(" ", "_") for n in names]
        return super()._find(names)

    def _rules(self) -> dict[str, bool]:
        names = ("absent_is_missing", "spaces_are_underscores", "has_guessed_categories")
        return {name: getattr(self, name) for name in names}

    def to_json(self) -> dict[str, Any]:
        return {**super().to_json(), "foreign": self._rules()}

    def __reduce__(self) -> tuple[Any, ...]:
        return schema_from_json, (self.to_json(),)


def schema_from_json(given: Mapping[str, Any]) -> Schema:
    schema = Schema.from_json(given)
    if "foreign" not in given:
        return schema
    rules = {name: bool(value) for name, value in given["foreign"].items()}
    return ForeignSchema(schema.columns, schema.has_names, features=(), **rules)


def _filled(sparse: Matrix, absent: float) -> Array:
    n_rows, n_columns = sparse.shape
    if n_rows * n_columns > MAX_FILLED_CELLS:
        raise ValueError(
            "This converted model has to fill in a sparse matrix's absent entries; "
            f"pass at most {MAX_FILLED_CELLS // n_columns:,} rows at a time"
        )
    entries, dense = sparse.tocoo(), np.full(sparse.shape, absent, sparse.dtype)
    dense[entries.row, entries.col] = entries.data
    return dense
