"""Columns of cells as values of a given kind, or an error that names the cell."""

import dataclasses
from typing import NamedTuple, NoReturn

import polars as pl

from quickwood.cli.tables.table import ReadOptions, RowBlock, TableFile
from quickwood.cli.tables.zones import named_zone
from quickwood.data import spellings
from quickwood.data.dates import CLOCK, ORDERS, find_dates
from quickwood.runtime.cached import cached_property

_PROBED_CELLS = 1000
_FEW_MARKERS = 5


@dataclasses.dataclass
class Conventions:
    """How one file writes its values."""

    table: TableFile
    options: ReadOptions
    usual_dates: str | None = None  # For a file whose own dates do not show their order.

    def __post_init__(self) -> None:
        self.dates = self.options.dates  # Set by the first column that shows an order.
        self.spellings: dict[str, str] = {}  # Of the columns read so far, as in `Column`.

    @cached_property
    def shown_decimal(self) -> str | None:
        """The decimal mark, if the first rows have columns that are numbers with one alone."""
        marks = set()
        for cells in self.table.head.columns.values():
            if cells.dtype == pl.String and cells.str.contains(r"\d[.,]\d").any():
                text = spellings.trimmed(cells)
                fitting = [
                    mark
                    for mark in ".,"
                    if not len(spellings.unread(text, spellings.parse_numbers(text, mark)))
                ]
                marks.update(fitting if len(fitting) == 1 else [])
        return marks.pop() if len(marks) == 1 else None

    @cached_property
    def has_decimal_points(self) -> bool:
        """Whether 1.234 can be taken at its word."""
        if self.options.decimal:
            return self.options.decimal == "."
        head = self.table.head.columns.values()
        if self.table.separator != ";" and not any(
            cells.dtype == pl.String and cells.str.contains(r"\d,\d").any() for cells in head
        ):
            return True
        return self.shown_decimal == "." or not (self.shown_decimal or self.table.separator == ";")

    @cached_property
    def na_numbers(self) -> pl.Series:
        markers = pl.Series(self.options.na, dtype=pl.String)
        return spellings.parse_numbers(markers, self.options.decimal or ".").drop_nulls()


class Reading(NamedTuple):
    """A column read as one kind."""

    kind: str  # As in "is not a number".
    values: pl.Series
    unread: pl.Series  # Positions of the cells that are not of this kind.
    doubt: tuple[int, str] | None = None  # A cell that reads two ways, and how to settle it.
    spelling: str = ""  # The order of day and month, or the decimal mark, that it relies on.
    dates: str | None = None  # The order of day and month that it shows the file to have.

    @property
    def share(self) -> float:
        """The part of the column, gaps aside, that is of this kind."""
        count = self.values.count()
        return count / (count + len(self.unread)) if count else 0.0


@dataclasses.dataclass
class Cells:
    """One column of a block."""

    name: str
    raw: pl.Series
    lines: pl.Series
    conventions: Conventions

    @classmethod
    def of(cls, block: RowBlock, name: str, conventions: Conventions) -> "Cells":
        return cls(name, block.columns[name], block.lines, conventions)

    def cite(self, position: int) -> str:
        value = str(self.raw[position] if self.raw[position] is not None else "").strip()
        shown = value if len(value) <= 40 else value[:40] + "..."
        return f"{shown!r} on {self.conventions.table.row_word} {self.lines[position]}"

    def refuse(self, position: int, reason: str) -> NoReturn:
        raise ValueError(f"column {self.name!r}: {self.cite(position)} {reason}")

    @cached_property
    def text(self) -> pl.Series:
        if self.raw.dtype.is_nested() or self.raw.dtype == pl.Binary:
            raise ValueError(
                f"column {self.name!r} holds lists, records or bytes, not one value a row"
            )
        if self._tidy_levels is not None:
            return self.raw
        return self._tidied(self.raw.fill_nan(None) if self.raw.dtype.is_float() else self.raw)

    @cached_property
    def distinct(self) -> pl.Series:
        """The different texts, in no order."""
        return (self.text.unique() if self._tidy_levels is None else self._tidy_levels).drop_nulls()

    @cached_property
    def _tidy_levels(self) -> pl.Series | None:
        """The values of a long column of repeated text, if none of them needs tidying."""
        if self.raw.dtype != pl.String or len(self.raw) < 10 * _PROBED_CELLS:
            return None
        if self.raw.head(_PROBED_CELLS).n_unique() > _PROBED_CELLS / 2:
            return None
        levels = self.raw.unique()
        return levels if self._tidied(levels).equals(levels) else None

    def _tidied(self, cells: pl.Series) -> pl.Series:
        text = spellings.trimmed(cells)
        na = [marker.strip() for marker in self.conventions.options.na]
        return text.set(text.is_in(na), None) if na else text

    def _read(self, kind: str, values: pl.Series) -> Reading:
        return Reading(kind, values, spellings.unread(self.text, values))

    def _numbers_in_text(self) -> Reading:
        def read(mark: str) -> Reading:
            values = spellings.parse_numbers(self.text, mark)
            return self._read("a number", values)._replace(spelling=mark)

        if mark := self.conventions.options.decimal:
            return read(mark)
        points = read(".")
        if not self.text.str.contains(",", literal=True).any() and (
            self.conventions.has_decimal_points
        ):
            return points
        commas = read(",")
        if len(points.unread) != len(commas.unread):
            return min(points, commas, key=lambda reading: len(reading.unread))
        if mark := self.conventions.shown_decimal:
            return points if mark == "." else commas
        differing = points.values.ne_missing(commas.values).arg_true()
        advice = "depends on the decimal mark; pass --decimal . or --decimal ,"
        return points._replace(doubt=(differing[0], advice)) if len(differing) else points

    def numbers(self) -> Reading:
        if self.raw.dtype.is_numeric() or self.raw.dtype == pl.Boolean:
            reading = Reading("a number", self.raw.cast(pl.Float64), self.lines.clear())
        else:
            reading = self._numbers_in_text()
        values = reading.values
        if values.is_nan().any():
            values = values.fill_nan(None)
        if self.conventions.options.na:
            values = values.set(values.is_in(self.conventions.na_numbers.to_list()), None)
        return reading._replace(values=values)

    def booleans(self) -> Reading:
        return self._read("true or false", spellings.parse_booleans(self.text))

    def dates(self, usual: str = "", is_known: bool = False) -> Reading:
        """Read the cells as dates. `usual` is their spelling in training, if that `is_known`."""
        if self.raw.dtype.is_temporal():
            return Reading("a date", self.raw, self.lines.clear())
        conventions = self.conventions
        levels = self.text.drop_nulls().unique(maintain_order=True)
        earlier = conventions.spellings.get(self.name)
        order = earlier if earlier in ORDERS else conventions.dates or ""
        preferred = usual or conventions.usual_dates or ""
        found = find_dates(levels.to_list(), order, preferred, is_known)
        values = pl.Series(found.moments).fill_nan(None).cast(pl.Int64)
        if len(levels) < len(self.text):
            values = self.text.replace_strict(levels, values, default=None)
        values = values.cast(pl.Datetime("us", named_zone(found.zone) if found.zone else None))
        doubt = None
        if found.doubt is not None:
            advice = "reads two ways; pass --dates day-first or --dates month-first"
            doubt = ((self.text == levels[found.doubt]).arg_true()[0], advice)
        shown = None if found.order in (CLOCK, usual) else found.order
        return self._read("a date", values)._replace(doubt=doubt, spelling=found.order, dates=shown)

    def accept(self, reading: Reading, advice: str = "") -> pl.Series:
        """The values, if every cell was read beyond doubt."""
        if count := len(reading.unread):
            others = f" (nor are {count - 1:,} more)" if count > 1 else ""
            # --na names one text at a time, so it is no help against many.
            is_few = self.text.gather(reading.unread).n_unique() <= _FEW_MARKERS
            as_gap = "correct it, or pass --na with that text if it marks a gap"
            fix = (as_gap if is_few else "correct them") + advice
            self.refuse(reading.unread[0], f"is not {reading.kind}{others}; {fix}")
        if reading.doubt:
            self.refuse(*reading.doubt)
        self.conventions.dates = reading.dates or self.conventions.dates
        is_plain = (
            reading.spelling == "."
            and self.raw.cast(float, strict=False).count() == self.raw.count()
        )
        if reading.spelling and not is_plain:
            self.conventions.spellings[self.name] = reading.spelling
        return reading.values
