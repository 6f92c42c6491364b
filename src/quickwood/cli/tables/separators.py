"""Finds what parts a text file's cells, and rewrites the forms that CSV readers do not take."""

import collections
import csv
import io
import itertools
import re
from collections.abc import Iterator

import polars as pl

from quickwood.cli.tables.layout import HEAD_ROWS, Row

LONGEST_CELL = 2**24
WHITESPACE = " "  # As a separator it stands for any run of spaces and tabs.
_NUMBER = r"[-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][-+]?\d+)?"


def records(text: str, first_line: int, separator: str, strict: bool = False) -> Iterator[Row]:
    csv.field_size_limit(LONGEST_CELL)
    reader = csv.reader(
        io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict
    )
    line = first_line
    try:
        for cells in reader:
            yield Row(line, cells)
            line = first_line + reader.line_num
    except csv.Error as error:
        raise ValueError(
            f"line {line}: a quotation mark is not closed properly ({error})"
        ) from None


def head_rows(text: str, separator: str) -> list[Row]:
    """The first rows that are not blank."""
    rows = itertools.islice(records(text, 1, separator), HEAD_ROWS)
    return [row for row in rows if "".join(row.cells).strip()]


def usual_width(rows: list[Row]) -> tuple[int, float]:
    """The commonest number of cells, and the share of the rows that have it."""
    widths = collections.Counter(len(row.cells) for row in rows)
    width = max(widths, key=lambda width: (widths[width], width), default=0)
    return width, widths[width] / max(len(rows), 1)


def double_quoted(text: str, separators: str) -> str:
    """The text with CSV's quotes around the cells that have single ones, as Weka writes them."""

    def requoted(found: re.Match[str]) -> str:
        if found[1] is None:
            return found[0]
        return '"' + re.sub(r"\\(['\"\\%])|'(')", r"\1\2", found[1]).replace('"', '""') + '"'

    marks = re.escape(separators)
    cell = rf"""(?<![^{marks}\n]) *(?:"[^"\n]*"|'((?:[^'\\\n]|\\.|'')*)' *?(?=[{marks}\n]))"""
    return re.sub(cell, requoted, text) if "'" in text else text


def tabbed(text: str) -> str:
    """Aligned text with one tab between its cells, and without the # that NumPy puts on names."""
    lines = pl.Series(double_quoted(text, " \t").split("\n")).str.strip_prefix("# ")
    return lines.str.extract_all(r'(?:"[^"]*")+|[^ \t]+').list.join("\t").str.join("\n").item()


def _is_aligned(text: str, rival: str | None, rival_share: float) -> bool:
    """Whether runs of spaces part the cells, rather than the best other mark."""
    if rival not in (None, "\t") and rival_share == 1:
        return False
    rows = head_rows(tabbed(text), "\t")
    width, share = usual_width(rows)
    body = [row.cells for row in rows if len(row.cells) == width]
    if width < 2 or any(cell[-1:] in (",", ";", "|") for cell in body[-1]):
        return False
    has_numbers = any(
        sum(bool(re.fullmatch(_NUMBER, cell)) for cell in column) >= len(body) / 2
        for column in zip(*body, strict=True)
    )
    if rival == "\t":
        # Cells between tabs may hold spaces, but numbers that stand apart are not one cell.
        apart = rf"(?m)(?:^|\s)(?:{_NUMBER}  +|[-+]?\d*\.\d+ ){_NUMBER}(?!\S)"
        is_ragged = "\t\t" not in text and share > max(rival_share, 0.9) and rival_share < 0.75
        is_apart = len(re.findall(apart, text)) >= len(body) / 2
        return has_numbers and (is_ragged or (is_apart and share >= rival_share))
    if rival:
        return has_numbers and share > rival_share
    # A file of one column may have spaces in its values, but then its name stands alone on a line.
    is_one_column = len(rows[0].cells) == 1 and not re.search(r"\S  +\S", text)
    return (share == 1 and width > 2) or (has_numbers and share >= 0.5 and not is_one_column)


def find_separator(text: str) -> str:
    """The mark that cuts the most rows to one width. Commas yield, as they can be decimal marks."""
    unquoted = re.sub(r'"[^"\n]*"', "", text)
    cuts = {mark: usual_width(head_rows(text, mark)) for mark in "\t;,|" if mark in unquoted}
    shares = {mark: share for mark, (width, share) in cuts.items() if width > 1}
    best = max(shares, key=shares.__getitem__, default=None)
    start = "\n".join(text.split("\n", HEAD_ROWS)[:HEAD_ROWS]) + "\n"
    if " " in start and _is_aligned(start, best, shares[best] if best else 0):
        return WHITESPACE
    return best or ","


def has_single_quotes(text: str, separator: str) -> bool:
    """Whether single quotes hold separators, so that rows are of one width only with them."""
    if "'" not in text or (share := usual_width(head_rows(text, separator))[1]) == 1:
        return False
    return usual_width(head_rows(double_quoted(text, separator), separator))[1] > share
