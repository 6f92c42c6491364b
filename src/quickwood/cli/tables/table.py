"""An open table file: its column names, and its cells a block of rows at a time."""

import dataclasses
import difflib
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import polars as pl


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """What cannot always be told from the file. None leaves it to the reader."""

    header: bool | None = None
    separator: str | None = None
    decimal: str | None = None
    dates: str | None = None  # "day-first" or "month-first".
    encoding: str = "utf-8"
    sheet: str | None = None
    na: tuple[str, ...] = ()
    skip_line: tuple[int, ...] = ()
    part: Path | None = None  # The one file to read of a folder.


class RowBlock(NamedTuple):
    """Some rows. Names are kept apart from the series, as Polars reads `^a$` as a pattern."""

    columns: dict[str, pl.Series]
    lines: pl.Series  # Each row's place in the file, from 1.

    def filter(self, keep: pl.Series) -> "RowBlock":
        if keep.all():
            return self
        columns = {name: cells.filter(keep) for name, cells in self.columns.items()}
        return RowBlock(columns, self.lines.filter(keep))

    def slice(self, start: int, length: int) -> "RowBlock":
        columns = {name: cells.slice(start, length) for name, cells in self.columns.items()}
        return RowBlock(columns, self.lines.slice(start, length))


def block_of(frame: pl.DataFrame, names: Sequence[str], lines: pl.Series) -> RowBlock:
    return RowBlock(
        {name: cells.alias("") for name, cells in zip(names, frame, strict=True)}, lines
    )


def line_numbers(first: int, count: int) -> pl.Series:
    return pl.int_range(first, first + count, eager=True)


def spelling(name: str) -> str:
    """What two spellings of one name have in common."""
    return re.sub(
        r"[\s_.'\u2019\u2013\u2014-]+", "", unicodedata.normalize("NFKC", name).casefold()
    )


def suggestion(wanted: str, names: Collection[str]) -> str:
    spellings = {spelling(name): name for name in names}
    if close := difflib.get_close_matches(spelling(wanted), spellings, n=1):
        return f"did you mean {spellings[close[0]]!r}?"
    return "there are " + ", ".join(list(names)[:30]) + (", ..." if len(names) > 30 else "")


@dataclasses.dataclass
class TableFile:
    names: list[str]
    head: RowBlock  # The first rows.
    # Call once. Its argument names columns that the reader may parse as Float64 where that is
    # quicker; in a block where that fails they come as text.
    blocks: Callable[[Collection[str]], Iterator[RowBlock]]
    notes: list[str]  # What was left out, and why. Grows as blocks are read.
    row_word: str = "line"
    unnamed: Collection[str] = ()  # The columns that the file gives no name.
    separator: str = ""
    declares_text: bool = False  # Whether a text column is known not to be numbers.
    not_features: Collection[str] = ()  # The columns that the format gives another meaning.

    @property
    def has_header(self) -> bool:
        return len(self.unnamed) < len(self.names)

    def find(self, wanted: str) -> str | None:
        """The column of that name, or else the only one spelled nearly so."""
        if wanted in self.head.columns:
            return wanted
        alike = [name for name in self.names if spelling(name) == spelling(wanted)]
        return alike[0] if len(alike) == 1 else None

    def column(self, wanted: str) -> str:
        """The column that a user means by a name or a position."""
        if wanted not in self.names and re.fullmatch(r"-?[0-9]+", wanted):
            position, width = int(wanted), len(self.names)
            if not 0 < abs(position) <= width:
                raise ValueError(
                    f"no column {wanted}: positions run from 1 to {width}, and -1 is the last"
                )
            return self.names[position - 1 if position > 0 else position]
        if (found := self.find(wanted)) is None:
            raise ValueError(f"no column {wanted!r}; {suggestion(wanted, self.names)}")
        return found

    def columns(self, wanted: Sequence[str]) -> list[str]:
        """The same for several, any of which may be a list with commas."""
        parts = [
            part for text in wanted for part in ([text] if self.find(text) else text.split(","))
        ]
        return list(dict.fromkeys(self.column(part.strip()) for part in parts))
