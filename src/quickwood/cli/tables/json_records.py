"""JSON Lines, and JSON documents that hold an array of records."""

import contextlib
import itertools
import json
import re
from collections.abc import Collection, Iterator
from typing import Any

import polars as pl

from quickwood.cli.tables.layout import HEAD_ROWS
from quickwood.cli.tables.table import RowBlock, TableFile, block_of, line_numbers

START = r"""(?:\s*(?://|```).*\n)*[\s\[]*\{\s*["'}]|\s*\[\s*[\[\]]"""


def _parsed(text: str) -> Any:
    """Python names the place of a fault, and takes the NaN and Infinity that it writes itself."""
    return json.loads(text, parse_constant=lambda word: None if word == "NaN" else word)


def _json_frame(text: str, first_line: int) -> tuple[pl.DataFrame, pl.Series]:
    with contextlib.suppress(pl.exceptions.PolarsError):
        frame = pl.read_ndjson(text.encode(), infer_schema_length=None)
        if frame.height == text.count("\n"):
            return frame, line_numbers(first_line, frame.height)
    records = {}
    for line, record in enumerate(text.split("\n"), first_line):
        if record.strip():
            value = None
            with contextlib.suppress(ValueError, RecursionError):
                value = _parsed(record)
            if not isinstance(value, dict):
                raise ValueError(
                    f"line {line} is not a JSON object; JSON Lines has one on each line"
                )
            records[line] = json.dumps(value)
    frame = pl.read_ndjson("\n".join(records.values()).encode(), infer_schema_length=None)
    return frame, pl.Series(list(records), dtype=pl.Int64)


def _open_lines(texts: Iterator[str], row_word: str) -> TableFile:
    def parsed() -> Iterator[RowBlock]:
        line = 1
        for text in texts:
            if not text.isspace():
                frame, lines = _json_frame(text, line)
                yield block_of(frame, frame.columns, lines)
            line += text.count("\n")

    rest = parsed()
    first = next(rest)
    names = list(first.columns)

    def blocks(numbers: Collection[str]) -> Iterator[RowBlock]:
        for block in itertools.chain([first], rest):
            names.extend([name for name in block.columns if name not in names])
            absent = pl.repeat(None, len(block.lines), eager=True)
            yield RowBlock({name: block.columns.get(name, absent) for name in names}, block.lines)

    return TableFile(names, first.slice(0, HEAD_ROWS), blocks, [], row_word)


def _wrapped_records(document: Any) -> list[Any] | None:
    """The one array of records in an object such as {"count": 2, "data": [...]}."""
    arrays = [
        value
        for value in document.values()
        if isinstance(value, list) and value and isinstance(value[0], dict)
    ]
    return arrays[0] if len(arrays) == 1 else None


def _records(text: str) -> list[Any]:
    try:
        document = _parsed(text)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"line {error.lineno}, character {error.colno} is not valid JSON: {error.msg}"
        ) from None
    except RecursionError:
        raise ValueError("this JSON is nested too deeply to be a table") from None
    records = document
    if isinstance(document, dict):
        is_record = not all(isinstance(value, list | dict) for value in document.values())
        records = _wrapped_records(document) or ([document] if is_record else [])
    if not records or not isinstance(records[0], dict):
        raise ValueError(
            'this JSON holds no records such as [{"a": 1}, {"a": 2}]; '
            'pandas writes them with to_json(orient="records")'
        )
    if strays := [n for n, record in enumerate(records, 1) if not isinstance(record, dict)]:
        raise ValueError(f"item {strays[0]} of the JSON array is not an object")
    return records


def open_json(first: str, rest: Iterator[str]) -> TableFile:
    """Open text that comes in pieces of whole lines."""
    pieces = [first, *itertools.islice(rest, 1)]
    texts = itertools.chain(pieces, rest)
    # JSON Lines has a whole object on its first line, and more lines after it.
    if re.match(r"\s*\{.*\}[ \t]*\n\s*\S", "".join(pieces)):
        return _open_lines(texts, "line")
    lines = "".join(json.dumps(record) + "\n" for record in _records("".join(texts)))
    return _open_lines(iter([lines]), "record")
