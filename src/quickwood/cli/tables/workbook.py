"""Spreadsheets, such as xlsx."""

import datetime
from collections.abc import Collection, Iterator
from typing import Any

import polars as pl

from quickwood.cli.tables.layout import HEAD_ROWS, Row, data_rows, find_layout
from quickwood.cli.tables.table import (
    ReadOptions,
    RowBlock,
    TableFile,
    block_of,
    line_numbers,
    suggestion,
)

_DAY = datetime.timedelta(days=1)


def _with_times(text: pl.Series, elapsed: pl.Series) -> pl.Series:
    """Times of day and durations counted from 1970, as in every other kind of file.

    A workbook keeps them as dates in the first year of its calendar, which is 1900 or 1904.
    """
    moments = elapsed.dt.total_microseconds().cast(pl.Datetime("us"))
    if (elapsed < 366 * _DAY).all():
        text = moments.dt.to_string("%F %T%.f").fill_null(text)
    is_clock = (elapsed < _DAY) & (elapsed >= 0 * _DAY)
    return moments.dt.to_string("%T%.f").zip_with(is_clock.fill_null(False), text)


def _sheet_cells(book: Any, sheet: str) -> pl.DataFrame:
    """Every cell as text, from the sheet's first row."""

    def load(kind: str) -> pl.DataFrame:
        return book.load_sheet(sheet, header_row=None, skip_rows=0, dtypes=kind).to_polars()

    # The library's text has only nine decimals.
    columns = [
        number.cast(pl.String).zip_with(
            (text.cast(pl.Float64, strict=False) != number).fill_null(False), text
        )
        for text, number in zip(load("string"), load("float"), strict=True)
    ]
    if any(text.str.contains(r"^(?:1899|190[034])-.* ").any() for text in columns):
        pairs = zip(columns, load("duration"), strict=True)
        columns = [_with_times(text, elapsed).alias(text.name) for text, elapsed in pairs]
    return pl.DataFrame(columns)


def open_workbook(data: bytes, options: ReadOptions) -> TableFile:
    import fastexcel

    try:
        book = fastexcel.read_excel(data)
        if options.sheet is not None and options.sheet not in book.sheet_names:
            raise ValueError(
                f"no sheet {options.sheet!r}; {suggestion(options.sheet, book.sheet_names)}"
            )
        # As text, since the library fails to guess the type of a column with an odd cell.
        sheets = [
            book.load_sheet(name, header_row=None, n_rows=3, dtypes="string")
            for name in book.sheet_names
        ]
        # A cover sheet or a page of notes has no table.
        best = max(sheets, key=lambda s: (s.visible == "visible", s.width > 1, s.height > 2))
        sheet = options.sheet or best.name
        frame = _sheet_cells(book, sheet)
    except fastexcel.FastExcelError as error:
        raise ValueError(f"not a readable workbook: {str(error).splitlines()[0]}") from None
    records = (
        Row(row, [cell or "" for cell in cells]) for row, cells in enumerate(frame.iter_rows(), 1)
    )
    layout = find_layout(records, options, "row")
    if len(sheets) > 1 and options.sheet is None:
        layout.notes.append(f"read the sheet {sheet!r}; --sheet picks another")
    body = frame.slice(layout.first_line - 1)
    whole = block_of(body, layout.names, line_numbers(layout.first_line, body.height))

    def blocks(numbers: Collection[str]) -> Iterator[RowBlock]:
        return data_rows(iter([whole]), layout, options, "row")

    return TableFile(
        layout.names, whole.slice(0, HEAD_ROWS), blocks, layout.notes, "row", layout.unnamed
    )
