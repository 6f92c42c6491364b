"""The columns that a model was fitted on, and how a table becomes a matrix of numbers."""

import contextlib
import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, get_args, overload

import numpy as np

from quickwood.data.codes import Codes, wrong_kind
from quickwood.data.dates import ORDERS
from quickwood.data.encoders import KIND_WORDS, text_reader, value_encoder
from quickwood.data.limits import MAX_COLUMNS
from quickwood.data.spellings import TRIMMED
from quickwood.data.tables import Table, open_table
from quickwood.data.values import Kind, Level, Values, float_type
from quickwood.runtime.arrays import CELL_TYPES, Array, Floats, Ints, Matrix
from quickwood.runtime.cached import cached_property
from quickwood.runtime.threads import run_tasks, thread_count
from quickwood.runtime.wording import first_few

if TYPE_CHECKING:
    from quickwood.features.feature import ColumnFeature

FEW_ROWS = 32  # Up to here, reading value by value beats the frame libraries' set-up costs.
THREADED_ROWS = 10_000
_MOST_LISTED = 1000  # More unnamed columns of numbers are held, and saved, as their count.
SPELLINGS = {"number": (".", ","), "date": ORDERS, "category": (TRIMMED,), "ordered": (TRIMMED,)}


class Column(NamedTuple):
    """A level's code is its position. Dates are microseconds since 1970 UTC.

    A column with no levels accepts anything and reads it as missing.

    `spelling` says how the training data wrote the values as text, so that no later reading has to
    guess: one of `dates.ORDERS`, a number's decimal mark, or `TRIMMED` for categories. `zone` is a
    date column's time zone, as an IANA name or an offset such as "+05:30". Either may be empty.
    """

    name: str
    kind: Kind = "number"
    levels: tuple[Level, ...] = ()
    spelling: str = ""
    zone: str = ""

    @property
    def is_coded(self) -> bool:
        return self.kind in ("category", "ordered")


@dataclasses.dataclass(frozen=True)
class NumberedColumns(Sequence[Column]):
    """Columns of numbers with the default names, each made only when it is asked for."""

    n_columns: int

    def __len__(self) -> int:
        return self.n_columns

    @overload
    def __getitem__(self, index: int) -> Column: ...
    @overload
    def __getitem__(self, index: slice) -> tuple[Column, ...]: ...
    def __getitem__(self, index: int | slice) -> Column | tuple[Column, ...]:
        if isinstance(index, slice):
            return tuple(self[number] for number in range(self.n_columns)[index])
        return Column(_default_name(range(self.n_columns)[index]))

    def position_of(self, name: str) -> int | None:
        """The number of the column with this name, if there is one."""
        number = int(name[1:]) if name[1:].isdecimal() else -1
        return number if 0 <= number < self.n_columns and name == _default_name(number) else None


class Encoded(NamedTuple):
    """A matrix that is already in a schema's codes, which `Schema.encode` passes through."""

    matrix: Matrix


@dataclasses.dataclass(frozen=True)
class Schema:
    """The user's `columns`. An encoded table has those, and then the columns of the `features`."""

    columns: Sequence[Column]
    has_names: bool
    features: tuple["ColumnFeature", ...] = dataclasses.field(default=(), kw_only=True)

    @classmethod
    def numeric(cls, n_columns: int, names: Sequence[str] | None = None) -> "Schema":
        if names is None and n_columns > _MOST_LISTED:
            return cls(NumberedColumns(n_columns), False)
        return cls(tuple(map(Column, names or default_names(n_columns))), names is not None)

    @cached_property
    def names(self) -> tuple[str, ...]:
        if isinstance(self.columns, NumberedColumns):
            return tuple(default_names(len(self.columns)))
        return tuple(column.name for column in self.columns)

    @cached_property
    def position_of(self) -> Callable[[str], int | None]:
        """Gives the number of the column with a name, or None if there is none."""
        if isinstance(self.columns, NumberedColumns):
            return self.columns.position_of
        return {name: index for index, name in enumerate(self.names)}.get

    @property
    def n_levels(self) -> Ints:
        """For each encoded column: the levels of an unordered category, and 0 for any other."""
        if self.is_numeric:
            return np.zeros(self.width, np.int32)
        counts = [len(c.levels) if c.kind == "category" else 0 for c in self.columns]
        return np.array(counts + [0] * (self.width - len(counts)), np.int32)

    @cached_property
    def width(self) -> int:
        """The number of columns in an encoded table."""
        return len(self.columns) + sum(feature.width for feature in self.features)

    @cached_property
    def placed_features(self) -> list[tuple["ColumnFeature", range]]:
        """Each feature, and its columns in an encoded table."""
        placed, stop = [], len(self.columns)
        for feature in self.features:
            placed.append((feature, range(stop, stop := stop + feature.width)))
        return placed

    @cached_property
    def text_sources(self) -> set[int]:
        """The columns that are read as free text, and not only as categories."""
        return {source for one in self.features if one.reads_text for source in one.sources}

    def starts_with(self, other: "Schema | None") -> bool:
        """Whether it encodes a table as the other does, but for any further features at the end."""
        if other is None:
            return False
        return dataclasses.replace(self, features=self.features[: len(other.features)]) == other

    def with_features_of(self, columns: Sequence[int] | Ints) -> list[int]:
        """These columns, and the encoded columns that are made from them alone."""
        given = set(map(int, columns))
        made = [own for feature, own in self.placed_features if given.issuperset(feature.sources)]
        return [*sorted(given), *itertools.chain(*made)]

    @cached_property
    def is_numeric(self) -> bool:
        """Whether a table of numbers is already encoded."""
        if self.features:
            return False
        columns = self.columns
        return isinstance(columns, NumberedColumns) or all(c.kind == "number" for c in columns)

    @cached_property
    def _level_codes(self) -> dict[int, Codes]:
        return {index: Codes(c.levels) for index, c in enumerate(self.columns) if c.is_coded}

    @cached_property
    def _encoders(self) -> list[Callable[[Any], float]]:
        return [
            value_encoder(c.kind, c.spelling, self._level_codes.get(i))
            for i, c in enumerate(self.columns)
        ]

    def encode(self, X: Any, n_jobs: int | None = None) -> Matrix:
        """The table as numbers, in the fitted order of columns. Floats and bytes are not copied."""
        if (
            type(X) is np.ndarray
            and X.shape[1:] == (len(self.columns),)
            and X.dtype in CELL_TYPES
            and self.is_numeric
            and X.flags.aligned
        ):
            return X
        if type(X) is Encoded:  # Perhaps by a schema that `starts_with` this one.
            return X.matrix[:, : self.width] if X.matrix.shape[1] > self.width else X.matrix
        table = open_table(X)
        positions = self.positions(table)
        n_rows, n_columns = table.shape[0], len(positions)
        if n_rows == 0:
            return np.empty((0, self.width))
        if self.is_numeric:
            matrix = table.few_numbers() if n_rows <= FEW_ROWS else table.matrix()
            if matrix is not None:
                return matrix if isinstance(positions, range) else matrix[:, positions]
        if n_rows <= FEW_ROWS:
            return self._encode_items([table.items(position) for position in positions])

        def encode_column(index: int, _: int) -> Array:
            with blaming(self.names[index]):
                return self._encode_column(index, table, positions[index])

        n_threads = reading_threads(n_rows, n_jobs)
        encoded = run_tasks(encode_column, n_columns, n_threads)
        for feature in self.features:
            sources: list[Any] = [
                table.values(positions[source], True) if feature.reads_text else encoded[source]
                for source in feature.sources
            ]
            encoded.extend(feature.compute(sources, thread_count(n_jobs)))
        return stack_columns(encoded, n_threads)

    def encode_record(self, record: Mapping[Any, Any]) -> Floats:
        """One row, given as values by column name."""
        try:
            return self._encode_items([(record[name],) for name in self.names])
        except KeyError:
            values = list(record.values())
            positions = self._find([str(name) for name in record])
            return self._encode_items([(values[position],) for position in positions])

    def _encode_items(self, columns: Sequence[Sequence[Any]]) -> Floats:
        flat: list[float] = []
        try:
            for encode, items in zip(self._encoders, columns, strict=True):
                flat += map(encode, items)
        except (TypeError, ValueError):
            with blaming(self.names[len(flat) // len(columns[0])]):
                raise
        encoded = np.array(flat, np.float64).reshape(len(columns), -1)
        if not self.features:
            return encoded.T
        parts = [encoded]
        for feature in self.features:
            sources: list[Any] = [
                Values("category", np.arange(encoded.shape[1]), columns[source])
                if feature.reads_text
                else encoded[source]
                for source in feature.sources
            ]
            parts.append(feature.compute(sources, 1))
        return np.concatenate(parts).T

    def _encode_column(self, index: int, table: Table, position: int) -> Array:
        column, codes = self.columns[index], self._level_codes.get(index)
        is_exact = codes and codes.is_text and not column.spelling
        if codes and is_exact and (found := table.text_codes(position, codes)) is not None:
            return found
        ignored = column.is_coded and not column.levels
        if ignored or (values := table.values(position, column.is_coded)).all_missing():
            return np.full(table.shape[0], np.nan, np.float32)
        if values.is_coded:
            if codes and not column.spelling:
                return look_up(codes.of_levels(values.levels), values, np.float32)
            read_texts = text_reader(column.kind, column.spelling)
            if read_texts is None:
                found = np.array(list(map(self._encoders[index], values.levels)), np.float64)
            else:
                levels = np.asarray(values.levels, object)
                is_text = np.array([isinstance(level, str) for level in values.levels], bool)
                found = np.empty(len(levels))
                found[is_text] = read_texts(levels[is_text].tolist())
                found[~is_text] = list(map(self._encoders[index], levels[~is_text]))
            return look_up(found, values, np.float32 if codes else np.float64)
        if values.kind == "number" and column.kind == "date":  # Times of day, or else an error.
            return np.array(list(map(self._encoders[index], table.items(position))), np.float64)
        if values.kind != column.kind:
            raise wrong_kind(KIND_WORDS[values.kind], KIND_WORDS[column.kind])
        return values.data

    def positions(self, table: Table) -> Sequence[int]:
        """Where the columns are in the table: a range if it holds just those, in order."""
        n_columns = len(self.columns)
        names = table.names() if self.has_names else None
        if names is not None and tuple(names) != self.names:
            try:
                return self._find(names)
            except ValueError:
                if not (_are_positions(names) or _are_positions(self.names)):
                    raise
        if table.shape[1] != n_columns:
            raise ValueError(
                f"X has {table.shape[1]} features, but Quickwood is expecting "
                f"{n_columns} features as input"
            )
        return range(n_columns)

    def _find(self, names: list[str]) -> list[int]:
        position = {name: index for index, name in enumerate(names)}
        if absent := [name for name in self.names if name not in position]:
            raise ValueError(
                f"The data lacks columns that the model needs: {first_few(absent, 10)}"
            )
        if len(position) < len(names):
            needed = set(self.names)
            refuse_repeated([name for name in names if name in needed])
        return [position[name] for name in self.names]

    def to_json(self) -> dict[str, Any]:
        """All but the features, which hold arrays: `pack_schema` adds those."""
        if isinstance(self.columns, NumberedColumns):
            return {"columns": len(self.columns), "has_names": self.has_names}
        columns = [{**column._asdict(), "levels": list(column.levels)} for column in self.columns]
        return {"columns": columns, "has_names": self.has_names}

    @classmethod
    def from_json(cls, given: Mapping[str, Any]) -> "Schema":
        """The inverse of `to_json`. Raises ValueError, TypeError or KeyError for anything else."""
        if type(count := given["columns"]) is int:
            if given["has_names"] or not 0 < count <= MAX_COLUMNS:
                raise ValueError("The count of columns is not valid")
            return cls.numeric(count)
        columns = tuple(
            Column(
                c["name"], c["kind"], tuple(c["levels"]), c.get("spelling", ""), c.get("zone", "")
            )
            for c in given["columns"]
        )
        for name, kind, levels, spelling, zone in columns:
            is_plain = all(isinstance(level, Level) for level in levels) and isinstance(zone, str)
            is_valid = isinstance(name, str) and kind in get_args(Kind) and is_plain
            if not (is_valid and spelling in ("", *SPELLINGS[kind])):
                raise ValueError(f"The description of column {name!r} is not valid")
        return cls(columns, bool(given["has_names"]))

    def __reduce__(self) -> tuple[Any, ...]:
        # Without the cached lookups.
        return Schema, (self.columns, self.has_names), {"features": self.features}


def _default_name(index: int) -> str:
    return f"x{index}"


def default_names(n_columns: int) -> list[str]:
    return list(map(_default_name, range(n_columns)))


def _are_positions(names: Sequence[str]) -> bool:
    """Whether these are the labels that pandas gives to columns that have no names."""
    return all(name == str(index) for index, name in enumerate(names))


def refuse_repeated(names: list[str]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"Several columns have the same name: {first_few(repeated, 10)}")


@contextlib.contextmanager
def blaming(name: str) -> Iterator[None]:
    """Put the column's name on an error."""
    try:
        yield
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"Column {name!r}: {error}") from None


def look_up(codes: Sequence[float] | Array, values: Values, dtype: type) -> Array:
    """Each row's entry in `codes`, which has one for each level."""
    return np.append(codes, np.nan).astype(dtype).take(values.data)


def reading_threads(n_rows: int, n_jobs: int | None) -> int:
    return thread_count(n_jobs) if n_rows >= THREADED_ROWS else 1


def stack_columns(columns: list[Array], n_threads: int) -> Array:
    """A column-major matrix, of bytes or float32 if that loses nothing."""
    dtype: type = np.uint8
    if any(column.dtype != dtype for column in columns):
        is_narrow = all(column.dtype != np.float64 for column in columns)
        is_narrow = is_narrow and all(float_type(column) is np.float32 for column in columns)
        dtype = np.float32 if is_narrow else np.float64
    matrix: Array = np.empty((len(columns), len(columns[0])), dtype)
    run_tasks(lambda index, _: np.copyto(matrix[index], columns[index]), len(columns), n_threads)
    return matrix.T
