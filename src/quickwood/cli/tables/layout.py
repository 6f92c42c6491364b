"""Where the table is in a sheet or text file: below titles and units, and above totals."""

import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import polars as pl

from quickwood.cli.tables.table import ReadOptions, RowBlock
from quickwood.data.spellings import GAP, SPACES, trimmed

HEAD_ROWS = 200
_FIGURE = re.compile(r"[-+\u2212(]?[$€£¥]?[.,]?\d[\d.,:/\s'T-]*(?:[eE][-+]?\d+)?[)%€Z]?")
_UNIT = re.compile(r"-*|\(.*\)|\[.*\]")
_TOTAL = r"(?i)^(?:(?:grand )?totals?|sum|summe|gesamt|totale?|totaal|合计|合計|总计|итого):?$"


class Row(NamedTuple):
    line: int
    cells: Sequence[str]

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


class Layout(NamedTuple):
    header: Sequence[str]  # As written; all empty if the file has none.
    names: list[str]
    first_line: int  # Of the data.
    notes: list[str]

    @property
    def unnamed(self) -> set[str]:
        return {name for name, cell in zip(self.names, self.header, strict=True) if not cell}


def _is_word(cell: str) -> bool:
    return bool(cell) and not _FIGURE.fullmatch(cell) and not re.match(GAP, cell)


def _figure_columns(rows: Sequence[Row], width: int) -> list[int]:
    """The columns that hold numbers or dates."""
    columns = ([row.cell(column) for row in rows[:30]] for column in range(width))
    return [
        column
        for column, cells in enumerate(columns)
        if sum(bool(_FIGURE.fullmatch(cell)) for cell in cells) > 9 * sum(map(_is_word, cells))
    ]


def _header_index(rows: Sequence[Row]) -> int:
    most = max(len(row.filled) for row in rows)
    index = next(index for index, row in enumerate(rows) if len(row.filled) > most / 2)
    # Details of an export and names of column groups stand above a fuller row of words.
    for below in rows[index + 1 : index + 10]:
        above = rows[index]
        if len(set(above.filled)) == most or len(set(above.cells[1:]) - {""}) == most - 1 > 1:
            break
        is_names = len(set(below.filled)) == most and all(map(_is_word, below.filled))
        if is_names and _figure_columns(rows[rows.index(below) + 1 :], len(below.cells)):
            index = rows.index(below)
    return index


def _looks_like_data(header: Row, body: Sequence[Row]) -> bool:
    width = len(header.cells)
    figures = [cell for cell in map(header.cell, _figure_columns(body, width)) if cell]
    if any(map(_is_word, figures)):
        return False
    if any(map(_FIGURE.fullmatch, figures)):
        # Years, and the 0, 1, 2 that pandas writes, are names.
        start = figures[0]
        counts = re.fullmatch(r"0|(19|20)\d\d", start) and len(figures) > 1 + (start == "0")
        return not (counts and figures == [str(int(start) + n) for n in range(len(figures))])
    body = [row for row in body if row.cells != header.cells]
    recurring = sum(
        any(row.cell(column) == cell for row in body)
        for column, cell in enumerate(header.cells)
        if cell
    )
    return recurring >= len(header.filled) / 2


def _is_units_row(row: Row, body: Sequence[Row], row_word: str) -> bool:
    figures = _figure_columns(body, len(row.cells))
    words = sum(_is_word(row.cell(column)) for column in figures)
    if not words or any(_FIGURE.fullmatch(row.cell(column)) for column in figures):
        return False
    others = set(range(len(row.cells))).difference(figures)
    if all(_UNIT.fullmatch(row.cell(column)) for column in others):
        return True
    raise ValueError(
        f"{row_word} {row.line} has words where the rows below have numbers; pass --skip-line "
        f"{row.line} if they are units, --skip-line {row.line - 1} if they are the column names, "
        "or --na if they mark gaps"
    )


def distinct_names(header: Sequence[str], notes: list[str]) -> list[str]:
    names: dict[str, None] = {}
    written = set(header)
    for position, cell in enumerate(header, 1):
        name = cell if cell and cell not in names else f"{cell or 'column'}_{position}"
        while name != cell and (name in written or name in names):
            name += "_"
        if cell and name != cell:
            notes.append(f"column {position} repeats the name {cell!r}, so it is called {name!r}")
        names[name] = None
    return list(names)


def _as_name(cell: str) -> str:
    cell = cell.strip(SPACES)
    return cell[1:-1] if len(cell) > 1 and cell[0] == cell[-1] == "'" else cell


def find_layout(records: Iterable[Row], options: ReadOptions, row_word: str) -> Layout:
    """Tell the column names and the start of the data from a file's first rows."""
    tidy = (Row(line, [_as_name(cell) for cell in cells]) for line, cells in records)
    wanted = (row for row in tidy if row.filled and row.line not in options.skip_line)
    rows = list(itertools.islice(wanted, HEAD_ROWS))
    if not rows:
        raise ValueError("the file is empty")
    notes: list[str] = []
    if options.header is False:
        header = [""] * len(rows[0].cells)
        return Layout(header, distinct_names(header, notes), rows[0].line, notes)
    index = _header_index(rows)
    names, body = rows[index], rows[index + 1 :]
    if options.header is None and body and _looks_like_data(names, body):
        raise ValueError(
            f"{row_word} {names.line} looks like data, not column names; pass --no-header, "
            "or --header if they are names"
        )
    if index:
        notes.append(f"skipped what stands above the column names on {row_word} {names.line}")
    first_line = body[0].line if body else names.line + 1
    if len(body) > 1:
        second = Row(first_line, ["" if cell in options.na else cell for cell in body[0].cells])
        if _is_units_row(second, body[1:], row_word):
            notes.append(f"skipped the units on {row_word} {first_line}")
            first_line = body[1].line
    return Layout(names.cells, distinct_names(names.cells, notes), first_line, notes)


def _rows_where(block: RowBlock, test: Callable[[int, pl.Series], pl.Series]) -> pl.Series:
    """The lines on which every cell passes. Most blocks are settled by their first column."""
    rows = pl.int_range(len(block.lines), eager=True)
    for column, cells in enumerate(block.columns.values()):
        rows = rows.filter(test(column, cells.gather(rows)))
        if not len(rows):
            break
    return block.lines.gather(rows)


def _without_filler(block: RowBlock, header: Sequence[str], skip: Sequence[int]) -> RowBlock:
    """Drop empty rows, and the column names that are repeated where files were joined."""

    def is_filler(column: int, cells: pl.Series) -> pl.Series:
        if cells.dtype != pl.String:
            return cells.is_null()
        text = trimmed(cells)
        return text.is_null() | (text == header[column])

    # With one column, an empty line is a missing value.
    filler = _rows_where(block, is_filler).to_list() if len(header) > 1 else []
    return block.filter(~block.lines.is_in([*filler, *skip])) if filler or skip else block


def without_filler(
    blocks: Iterator[RowBlock], layout: Layout, options: ReadOptions
) -> Iterator[RowBlock]:
    return (_without_filler(block, layout.header, options.skip_line) for block in blocks)


def _is_total(block: RowBlock, row: int) -> bool:
    """Whether a row is called a total and has no other words, or is the sum of those above."""
    cells = [(column, str(column[row] or "").strip()) for column in block.columns.values()]
    words = [(column, cell) for column, cell in cells if _is_word(cell)]
    if len(words) > 1:
        return False
    if words and re.match(_TOTAL, words[0][1]):
        return (trimmed(words[0][0]) == words[0][1]).sum() == 1
    matches = 0
    for column, cell in cells:
        if _FIGURE.fullmatch(cell):
            values = column.cast(pl.Float64, strict=False)
            above = values.head(row)
            if not math.isclose(values[row] or 0, above.sum(), rel_tol=1e-6):
                return False
            matches += (above != 0).sum() > 4
    return matches > 1


def data_rows(
    blocks: Iterator[RowBlock], layout: Layout, options: ReadOptions, row_word: str
) -> Iterator[RowBlock]:
    """The blocks without empty rows, repeated headers, totals and the lines asked to be skipped."""
    last = None
    for block in without_filler(blocks, layout, options):
        if len(block.lines):
            if last is not None:
                yield last
            last = block
    if last is None:
        return
    # A remark or two may follow the totals.
    for row in reversed(range(len(last.lines))[-3:]):
        has_parts = len(layout.names) > 1 and last.lines[row] > layout.first_line + 1
        if has_parts and _is_total(last, row):
            layout.notes.append(f"skipped the totals on {row_word} {last.lines[row]}")
            last = last.filter(last.lines != last.lines[row])
    yield last
