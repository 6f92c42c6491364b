"""CSV and its relatives.

Polars parses each block that is regular. It neither reports a short row nor says where a fault
is, so any other block goes through the `csv` module, which does both.
"""

import itertools
import re
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import polars as pl

from quickwood.cli.tables.layout import Layout, Row, data_rows, find_layout
from quickwood.cli.tables.separators import (
    WHITESPACE,
    double_quoted,
    find_separator,
    has_single_quotes,
    head_rows,
    records,
    tabbed,
    usual_width,
)
from quickwood.cli.tables.table import ReadOptions, RowBlock, TableFile, block_of, line_numbers
from quickwood.data.spellings import SPACES


def _count(data: bytes, mark: str) -> int:
    """Four times as quick as `str.count`."""
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord(mark)))


class Parser:
    def __init__(self, layout: Layout, separator: str, commonest_width: int, skip: Collection[int]):
        self.names, self.separator, self.skip = layout.names, separator, skip
        self.width = len(layout.names)
        # A separator may end every line but the header, or only the header.
        named = max((n for n, cell in enumerate(layout.header, 1) if cell), default=self.width)
        self.widths = {self.width, max(commonest_width, named)}

    def quickly(self, data: bytes, first_line: int, numbers: Collection[str]) -> RowBlock | None:
        """The block, if it is regular and the `numbers` columns hold nothing else."""
        has_quotes, spaced = b'"' in data, f'{self.separator} "'.encode()
        # A search for one byte is far quicker than one for three.
        odd_quotes = has_quotes and (_count(data, '"') % 2 or (b" " in data and spaced in data))
        if odd_quotes:
            return None
        types = [pl.Float64 if name in numbers else pl.String for name in self.names]
        schema = {str(column): kind for column, kind in enumerate(types)}
        try:
            frame = pl.read_csv(data, has_header=False, separator=self.separator, schema=schema)
        except pl.exceptions.PolarsError:
            return None

        def count_in_cells(mark: str) -> pl.Series:
            counts = pl.col(pl.String).str.count_matches(mark, literal=True)
            return frame.select(pl.sum_horizontal(counts, lines * 0)).to_series()

        lines = line_numbers(first_line, frame.height)
        if frame.to_series(-1).has_nulls():  # A short row is filled up with nulls.
            quoted = count_in_cells(self.separator).sum() if has_quotes else 0
            if _count(data, self.separator) - quoted != frame.height * (self.width - 1):
                return None
        if has_quotes and _count(data, "\n") != frame.height:
            lines += count_in_cells("\n").cum_sum().shift(1, fill_value=0)
        return block_of(frame, self.names, lines)

    def _advice(self, line: int, later: list[Sequence[str]]) -> str:
        """What to do about a row of the wrong width, which depends on how many more there are."""
        n_wrong = sum(len(cells) not in self.widths for cells in later if "".join(cells).strip())
        if n_wrong <= len(later) / 4:
            return f"; correct it, or pass --skip-line {line}"
        return (
            f", and {n_wrong} of the next {len(later)} are wrong too; every row needs a cell for "
            "each column, with quotes around any that holds the separator"
        )

    def carefully(self, rows: Iterator[Row]) -> RowBlock:
        lines, kept = [], []
        for line, cells in rows:
            if len(cells) not in self.widths or "".join(cells[self.width :]).strip():
                if line not in self.skip and "".join(cells).strip(SPACES):
                    raise ValueError(
                        f"line {line} should have {self.width} cells but has {len(cells)}"
                        + self._advice(line, [row.cells for row in itertools.islice(rows, 100)])
                    )
                cells = []
            lines.append(line)
            kept.append(cells if len(cells) == self.width else [*cells, *[""] * self.width])
        columns = zip(*kept, strict=False) if kept else [()] * self.width
        series = (pl.Series(cells, dtype=pl.String).replace("", None) for cells in columns)
        return RowBlock(
            dict(zip(self.names, series, strict=False)), pl.Series(lines, dtype=pl.Int64)
        )

    def blocks(
        self, texts: Iterator[str], line: int, numbers: Collection[str]
    ) -> Iterator[RowBlock]:
        unfinished = ""
        for text in texts:
            text, unfinished = unfinished + text, ""
            data = text.encode()
            block = self.quickly(data, line, numbers)
            if block is None and numbers:
                block = self.quickly(data, line, ())
            if block is None:
                # An extra line stays a record of its own unless the text ends inside quotes.
                *rows, last = records(text + "\n", line, self.separator)
                if last.cells:
                    *whole, unfinished = text.split("\n", last.line - line)
                    text = "\n".join([*whole, ""])
                    data = text.encode()
                block = self.carefully(self._checked(rows, text, line))
            # Unquoted, a line is a row, which saves a pass over the text.
            line += _count(data, "\n") if '"' in text else len(block.lines)
            yield block
        list(records(unfinished, line, self.separator, strict=True))

    def _checked(self, rows: list[Row], text: str, line: int) -> Iterator[Row]:
        """Stray quotation marks are harmless within a line, but could swallow the lines between."""
        if len(rows) != text.count("\n"):
            return records(text, line, self.separator, strict=True)
        return iter(rows)


def _lacks_first_name(text: str, rows: list[Row], separator: str) -> bool:
    """Whether rows start with labels that the header has no cell for, as R writes them."""
    if len(rows) < 3 or rows[0].line != 1 or any(c[:1].isdigit() for c in rows[0].cells):
        return False
    body = [row.cells for row in rows[1:]]
    if any(len(cells) != len(rows[0].cells) + 1 or not cells[-1].strip() for cells in body):
        return False
    # Between commas, one cell too many is more often a decimal comma, unless R's quotes show.
    is_marked = separator == "\t" or text.split("\n", 2)[1].startswith('"')
    return is_marked and len({cells[0] for cells in body}) == len(body)


def open_delimited(first: str, rest: Iterator[str], options: ReadOptions) -> TableFile:
    """Open text that comes in pieces of whole lines."""
    hint = re.match(r'"?sep=(.)"?\n', first)
    if hint:
        first = first[hint.end() - 1 :]
    # Enough whole lines to judge the file by, however wide it is.
    start = first[: first.find("\n", 2**18) + 1 or None]
    given = options.separator or (hint[1] if hint else find_separator(start))
    separator = "\t" if given == WHITESPACE else given
    if given == WHITESPACE or has_single_quotes(start, given):
        as_csv = tabbed if given == WHITESPACE else lambda text: double_quoted(text, given)
        first, start, rest = as_csv(first), as_csv(start), map(as_csv, rest)
    rows = head_rows(start, separator)
    if _lacks_first_name(start, rows, separator):
        first, start = f'""{separator}{first}', f'""{separator}{start}'
    layout = find_layout(records(start, 1, separator), options, "line")
    parser = Parser(layout, separator, usual_width(rows)[0], options.skip_line)

    def body(text: str) -> str:
        return "".join(text.split("\n", layout.first_line - 1)[layout.first_line - 1 :])

    def blocks(numbers: Collection[str]) -> Iterator[RowBlock]:
        texts = filter(None, itertools.chain([body(first)], rest))
        parsed = parser.blocks(texts, layout.first_line, numbers)
        return data_rows(parsed, layout, options, "line")

    head = next(parser.blocks(iter([body(start) or "\n"]), layout.first_line, ()))
    return TableFile(layout.names, head, blocks, layout.notes, "line", layout.unnamed, separator)
