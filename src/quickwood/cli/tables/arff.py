"""Weka's ARFF: declarations of names and kinds, then rows that the CSV reader takes.

SciPy's reader refuses text attributes and sparse rows, and liac-arff's refuses dates.
"""

import itertools
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

import polars as pl

from quickwood.cli.tables.delimited import Parser
from quickwood.cli.tables.layout import HEAD_ROWS, Layout, distinct_names, without_filler
from quickwood.cli.tables.separators import double_quoted
from quickwood.cli.tables.table import ReadOptions, RowBlock, TableFile
from quickwood.data.spellings import trimmed

START = r"(?i)(?:[ \t]*(?:%.*)?\n)*+[ \t]*@relation\b"
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_ATTRIBUTE = rf"(?i)@attribute\s+({_QUOTED}|[^\s{{]+)\s*(\{{|\w+)\s*({_QUOTED}|[^%,}}]*)"
_KINDS = {"numeric": "number", "real": "number", "integer": "number", "{": "nominal"}
_JAVA_FIELDS = {
    "yyyy": "%Y", "yy": "%y", "MMMM": "%B", "MMM": "%b", "MM": "%m", "M": "%m", "dd": "%d",
    "d": "%d", "HH": "%H", "H": "%H", "hh": "%I", "h": "%I", "mm": "%M", "ss": "%S", "SSS": "%3f",
    "a": "%p", "EEE": "%a", "Z": "%#z", "X": "%#z", "XXX": "%#z",
}  # fmt: skip


class _Attribute(NamedTuple):
    name: str
    kind: str  # "number", "nominal", "string" or "date".
    detail: str  # A nominal's first value, or a date's pattern.


def _unquoted(text: str) -> str:
    return re.sub(r"\\(.)", r"\1", text[1:-1]) if re.fullmatch(_QUOTED, text) else text.strip()


def _attributes(header: str) -> list[_Attribute]:
    attributes = []
    for line, text in enumerate(header.split("\n"), 1):
        if text.lstrip().lower().startswith("@attribute"):
            found = re.match(_ATTRIBUTE, text.strip())
            kind = found and _KINDS.get(found[2].lower(), found[2].lower())
            if not found or kind not in ("number", "nominal", "string", "date"):
                raise ValueError(
                    f"line {line} does not declare a numeric, nominal, string or date attribute"
                )
            attributes.append(_Attribute(_unquoted(found[1]), kind, _unquoted(found[3])))
    if not attributes:
        raise ValueError("this ARFF file has no @attribute line before @data")
    return attributes


def _strptime_pattern(java: str) -> str:
    def field(found: re.Match[str]) -> str:
        return found[1] if found[1] is not None else _JAVA_FIELDS.get(found[0], found[0])

    return re.sub(r"'([^']*)'|([a-zA-Z])\2*", field, java)


def _as_csv(text: str, attributes: list[_Attribute]) -> str:
    """Rows without comments, with CSV's quotes, and with the cells that sparse rows leave out."""
    absent = [
        '"' + one.detail.replace('"', '""') + '"' if one.kind == "nominal" else "0"
        for one in attributes
    ]

    def filled(row: re.Match[str]) -> str:
        cells = absent.copy()
        for position, value in re.findall(rf"(\d+)\s+({_QUOTED}|[^,]+)", row[1]):
            if int(position) >= len(cells):
                raise ValueError(
                    f"a sparse row has a value for attribute {position}, of {len(cells)}"
                )
            cells[int(position)] = value
        return ",".join(cells)

    if "%" in text:
        text = re.sub(r"(?m)^[ \t]*%.*|[ \t]+%[^'\"\n,]*$", "", text)
    if "{" in text:
        text = re.sub(r"(?m)^[ \t]*\{(.*)\}[ \t]*$", filled, text)
    return double_quoted(text, ",")


def _declared(attribute: _Attribute, cells: pl.Series, lines: pl.Series) -> pl.Series:
    text = trimmed(cells)
    text = text.set(text == "?", None)
    if attribute.kind == "nominal":
        return text.cast(pl.Categorical)
    if attribute.kind == "string" or (attribute.kind == "date" and not attribute.detail):
        return text  # ARFF's own form of dates is ISO 8601, which any text column is read for.
    if attribute.kind == "number":
        values = text.cast(pl.Float64, strict=False)
    else:
        pattern = _strptime_pattern(attribute.detail)
        values = text.str.to_datetime(pattern, strict=False, time_unit="us")
    if len(unread := (values.is_null() & text.is_not_null()).arg_true()):
        line = lines[unread[0]]
        raise ValueError(
            f"column {attribute.name!r}: {text[unread[0]]!r} on line {line} is not the "
            f"{attribute.kind} that the file declares; correct it, or pass --skip-line {line}"
        )
    return values


def open_arff(texts: Iterator[str], options: ReadOptions) -> TableFile:
    start = ""
    for text in texts:
        start += text
        if marker := re.search(r"(?im)^[ \t]*@data\b.*\n", start):
            break
    else:
        raise ValueError("this ARFF file has no @data line")
    header, body = start[: marker.end()], start[marker.end() :]
    attributes = _attributes(header)
    written, notes = [one.name for one in attributes], list[str]()
    layout = Layout(written, distinct_names(written, notes), header.count("\n") + 1, notes)
    parser = Parser(layout, ",", len(written), options.skip_line)

    def parsed(pieces: Iterator[str]) -> Iterator[RowBlock]:
        rows = (_as_csv(text, attributes) for text in pieces if text)
        for block in without_filler(parser.blocks(rows, layout.first_line, ()), layout, options):
            columns = zip(attributes, block.columns.items(), strict=True)
            typed = {name: _declared(one, cells, block.lines) for one, (name, cells) in columns}
            yield RowBlock(typed, block.lines)

    def blocks(numbers: Collection[str]) -> Iterator[RowBlock]:
        return (block for block in parsed(itertools.chain([body], texts)) if len(block.lines))

    head = next(parsed(iter(["\n".join(body.split("\n", HEAD_ROWS)[:HEAD_ROWS]) + "\n"])))
    return TableFile(layout.names, head, blocks, notes, declares_text=True)
