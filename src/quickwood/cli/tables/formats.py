"""Opening a table file of any format, told by its first bytes."""

import codecs
import contextlib
import dataclasses
import gzip
import hashlib
import io
import itertools
import json
import re
import sys
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, Any

import polars as pl
import webencodings

from quickwood.cli.tables.delimited import LONGEST_CELL, open_delimited
from quickwood.cli.tables.layout import HEAD_ROWS, Row, data_rows, find_layout
from quickwood.cli.tables.table import (
    Block,
    ReadOptions,
    Table,
    block_of,
    line_numbers,
    suggestion,
)
from quickwood.data.row_labels import STORED_INDEX

BLOCK_BYTES = 2**22
PARQUET_BLOCK_CELLS = 2**22
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def _texts(stream: IO[bytes], encoding: str) -> Iterator[str]:
    """The stream's text in pieces of whole lines, each line ending in a line feed."""
    declared = webencodings.Encoding(encoding, codecs.lookup(encoding))
    decoder = webencodings.IncrementalDecoder(declared, errors="strict")
    lines = io.IncrementalNewlineDecoder(decoder, translate=True)
    partial, size = "", BLOCK_BYTES
    while True:
        data = stream.read(size)
        try:
            text = lines.decode(data, final=not data)
        except UnicodeError as error:
            near = getattr(error, "object", b"")[: getattr(error, "end", 0)][-30:]
            raise ValueError(
                f"the text is not {encoding} at {near.splitlines()[-1:]}; pass --encoding, "
                "such as cp1252 for a file from Excel on Windows"
            ) from None
        if not data:
            break
        # The last line is held back, so that blank lines at the end of the file can be dropped.
        end = text.rfind("\n", 0, len(text.rstrip("\n"))) + 1
        if end and len(data) == size:
            # Each column of a block has a fixed cost, so long lines get larger blocks.
            size = BLOCK_BYTES * min(1 + (end - text.rfind("\n", 0, end - 1)) // 1024, 8)
            yield partial + text[:end]
            partial = text[end:]
        else:
            partial += text
            if len(partial) > 4 * LONGEST_CELL:
                raise ValueError(f"a line is longer than {4 * LONGEST_CELL:,} characters")
    if last := (partial + text).rstrip("\n"):
        yield last + "\n"


def _json_frame(text: str, first_line: int) -> tuple[pl.DataFrame, pl.Series]:
    with contextlib.suppress(pl.exceptions.PolarsError):
        frame = pl.read_ndjson(text.encode(), infer_schema_length=None)
        if frame.height == text.count("\n"):
            return frame, line_numbers(first_line, frame.height)
    # Python names the line of a fault, and takes the NaN and Infinity that it writes itself.
    records = {}
    for line, record in enumerate(text.split("\n"), first_line):
        if record.strip():
            value = None
            with contextlib.suppress(ValueError, RecursionError):
                value = json.loads(
                    record, parse_constant=lambda word: None if word == "NaN" else word
                )
            if not isinstance(value, dict):
                raise ValueError(
                    f"line {line} is not a JSON object; JSON Lines has one on each line"
                )
            records[line] = json.dumps(value)
    frame = pl.read_ndjson("\n".join(records.values()).encode(), infer_schema_length=None)
    return frame, pl.Series(list(records), dtype=pl.Int64)


def _open_json_lines(texts: Iterator[str], options: ReadOptions) -> Table:
    def parsed() -> Iterator[Block]:
        line = 1
        for text in texts:
            if not text.isspace():
                frame, lines = _json_frame(text, line)
                yield block_of(frame, frame.columns, lines)
            line += text.count("\n")

    rest = parsed()
    first = next(rest)
    names = list(first.columns)

    def blocks(numbers: Collection[str]) -> Iterator[Block]:
        for block in itertools.chain([first], rest):
            names.extend([name for name in block.columns if name not in names])
            absent = pl.repeat(None, len(block.lines), eager=True)
            yield Block({name: block.columns.get(name, absent) for name in names}, block.lines)

    return Table(names, first.slice(0, HEAD_ROWS), blocks, [])


def parquet_files(folder: Path) -> list[Path]:
    """With part.2 before part.10, and without the hidden files of writers at work."""
    found = [
        path.absolute()
        for path in folder.rglob("*")
        if path.suffix in (".parquet", ".parq", ".pq")
        and path.is_file()
        and not any(part[0] in "._" for part in path.relative_to(folder).parts)
    ]
    if not found:
        raise ValueError(f"the folder {folder} has no .parquet files")
    return sorted(found, key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(20), str(path)))


def _open_parquet(source: list[Path] | Path | bytes) -> Table:
    scan = pl.scan_parquet(source, glob=False, hive_partitioning=isinstance(source, list))
    scan = scan.select(pl.exclude(STORED_INDEX))
    head = scan.head(HEAD_ROWS).collect()

    def blocks(numbers: Collection[str]) -> Iterator[Block]:
        row = 1
        for frame in scan.collect_batches(chunk_size=max(PARQUET_BLOCK_CELLS // head.width, 1)):
            yield block_of(frame, head.columns, line_numbers(row, frame.height))
            row += frame.height

    first = block_of(head, head.columns, line_numbers(1, head.height))
    return Table(head.columns, first, blocks, [], "row", declares_text=True)


def _sheet_cells(book: Any, sheet: str) -> pl.DataFrame:
    """Every cell as text, from the sheet's first row."""
    texts, numbers = (
        book.load_sheet(sheet, header_row=None, skip_rows=0, dtypes=kind).to_polars()
        for kind in ("string", "float")
    )
    # The library's text has nine decimals, and puts a time of day on the last day of 1899.
    return pl.DataFrame(
        number.cast(pl.String)
        .zip_with((text.cast(pl.Float64, strict=False) != number).fill_null(False), text)
        .str.strip_prefix("1899-12-31 ")
        for text, number in zip(texts, numbers, strict=True)
    )


def _open_workbook(data: bytes, options: ReadOptions) -> Table:
    import fastexcel

    try:
        book = fastexcel.read_excel(data)
        if options.sheet is not None and options.sheet not in book.sheet_names:
            raise ValueError(
                f"no sheet {options.sheet!r}; {suggestion(options.sheet, book.sheet_names)}"
            )
        sheets = [book.load_sheet(name, header_row=None, n_rows=3) for name in book.sheet_names]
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

    def blocks(numbers: Collection[str]) -> Iterator[Block]:
        return data_rows(iter([whole]), layout, options, "row")

    return Table(
        layout.names, whole.slice(0, HEAD_ROWS), blocks, layout.notes, "row", layout.unnamed
    )


def _refuse_options(options: ReadOptions, form: str, *allowed: str) -> None:
    for name in ("header", "separator", "encoding", "sheet", "skip_line"):
        if name not in allowed and getattr(options, name) != getattr(ReadOptions, name):
            raise ValueError(f"--{name.replace('_', '-')} does not apply to {form}")


def _open_stream(
    stream: Any, path: list[Path] | Path | None, options: ReadOptions, headed: bool
) -> Table:
    magic = stream.peek(4)[:4]
    if magic.startswith(b"\x1f\x8b"):
        return _open_stream(io.BufferedReader(gzip.GzipFile(fileobj=stream)), None, options, headed)
    for_cells = options if headed or options.header else dataclasses.replace(options, header=False)
    if magic == b"PAR1":
        _refuse_options(options, "Parquet")
        return _open_parquet(path or stream.read())
    if isinstance(path, list):
        raise ValueError(f"{path[0]} is not a Parquet file")
    if magic in _WORKBOOKS:
        _refuse_options(options, "a workbook", "header", "sheet", "skip_line")
        return _open_workbook(stream.read(), for_cells)
    texts = _texts(stream, options.encoding)
    first = next(texts, "")
    if first.count("\0", 0, 200) > min(len(first), 200) / 4:
        raise ValueError("this is not a text table; if it is UTF-16, pass --encoding utf-16-le")
    if re.match(r'(?:\s*(?://|```).*\n)*[\s\[]*\{\s*["}]', first):
        _refuse_options(options, "JSON Lines", "encoding")
        return _open_json_lines(itertools.chain([first], texts), options)
    _refuse_options(options, "a text file", "header", "separator", "encoding", "skip_line")
    return open_delimited(first, texts, for_cells)


def is_file(source: str) -> bool:
    """Whether the source can be read twice, unlike a pipe."""
    return source != "-" and Path(source).is_file()


def fingerprint(source: str) -> str | None:
    """Enough to recognise a file again without reading it all."""
    if not is_file(source):
        return None
    with open(source, "rb") as file:
        return f"{Path(source).stat().st_size}-{hashlib.sha256(file.read(2**20)).hexdigest()[:16]}"


@contextlib.contextmanager
def open_table(source: str, options: ReadOptions, headed: bool = True) -> Iterator[Table]:
    """Open a file, or standard input for "-". `headed` is what to assume if no option says."""
    with contextlib.ExitStack() as stack:
        files = None
        if source != "-" and Path(source).is_dir():
            files = [options.part] if options.part else parquet_files(Path(source))
        first = files[0] if files else source
        stream = sys.stdin.buffer if source == "-" else stack.enter_context(open(first, "rb"))
        if not hasattr(stream, "peek"):
            stream = io.BufferedReader(stream)
        try:
            path = Path(source).absolute() if is_file(source) else files
            yield _open_stream(stream, path, options, headed)
        except (EOFError, zlib.error, gzip.BadGzipFile, pl.exceptions.PolarsError) as error:
            raise ValueError(f"cannot process {source}: {str(error).splitlines()[0]}") from None
