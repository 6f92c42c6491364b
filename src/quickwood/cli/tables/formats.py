"""Opening a table file of any format, told by its first bytes."""

import bz2
import codecs
import contextlib
import dataclasses
import gzip
import hashlib
import io
import itertools
import lzma
import os
import re
import sys
import zlib
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import IO, Any

import polars as pl
import webencodings

from quickwood.cli.tables import arff, json_records, libsvm
from quickwood.cli.tables.delimited import open_delimited
from quickwood.cli.tables.layout import HEAD_ROWS
from quickwood.cli.tables.separators import LONGEST_CELL
from quickwood.cli.tables.table import (
    ReadOptions,
    RowBlock,
    TableFile,
    block_of,
    line_numbers,
)
from quickwood.cli.tables.workbook import open_workbook
from quickwood.cli.tables.zones import named_zone
from quickwood.data.row_labels import STORED_INDEX

BLOCK_BYTES = 2**22
PARQUET_BLOCK_CELLS = 2**22
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_COMPRESSED: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}
_FORMATS = "delimited or aligned text, JSON, ARFF, libsvm, Parquet or a workbook"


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


def parquet_files(folder: Path) -> list[Path]:
    """A folder's Parquet files, with part.2 before part.10, and without hidden drafts."""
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


def _open_parquet(source: list[Path] | Path | bytes) -> TableFile:
    # Polars panics at a zone such as +05:30 unless this is set, and cannot compute in one.
    os.environ["POLARS_IGNORE_TIMEZONE_PARSE_ERROR"] = "1"
    scan = pl.scan_parquet(source, glob=False, hive_partitioning=isinstance(source, list))
    scan = scan.select(pl.exclude(STORED_INDEX))
    scan = scan.with_columns(
        pl.nth(position)
        .cast(pl.Int64)
        .cast(pl.Datetime(kind.time_unit, named_zone(kind.time_zone)))
        for position, kind in enumerate(scan.collect_schema().dtypes())
        if isinstance(kind, pl.Datetime) and kind.time_zone
    )
    head = scan.head(HEAD_ROWS).collect()

    def blocks(numbers: Collection[str]) -> Iterator[RowBlock]:
        row = 1
        for frame in scan.collect_batches(chunk_size=max(PARQUET_BLOCK_CELLS // head.width, 1)):
            yield block_of(frame, head.columns, line_numbers(row, frame.height))
            row += frame.height

    first = block_of(head, head.columns, line_numbers(1, head.height))
    return TableFile(head.columns, first, blocks, [], "row", declares_text=True)


def _refuse_options(options: ReadOptions, form: str, *allowed: str) -> None:
    for name in ("header", "separator", "encoding", "sheet", "skip_line"):
        if name not in allowed and getattr(options, name) != getattr(ReadOptions, name):
            raise ValueError(f"--{name.replace('_', '-')} does not apply to {form}")


def _open_stream(
    stream: Any, path: list[Path] | Path | None, options: ReadOptions, headed: bool
) -> TableFile:
    start = stream.peek(512)[:512]
    magic = start[:4]
    for signature, unpacked in _COMPRESSED.items():
        if re.match(signature, start):
            return _open_stream(io.BufferedReader(unpacked(stream)), None, options, headed)
    for_cells = options if headed or options.header else dataclasses.replace(options, header=False)
    if magic == b"PAR1":
        _refuse_options(options, "Parquet")
        return _open_parquet(path or stream.read())
    if isinstance(path, list):
        raise ValueError(f"{path[0]} is not a Parquet file")
    if magic in _WORKBOOKS:
        _refuse_options(options, "a workbook", "header", "sheet", "skip_line")
        return open_workbook(stream.read(), for_cells)
    is_declared = options.separator or options.encoding != ReadOptions.encoding
    if not is_declared and re.search(
        rb"(?s)\A(?!\xff\xfe|\xfe\xff).*(?:\0{4}\0*[^\0]|[\x80-\xff][\1-\7])", start
    ):
        raise ValueError(f"this is a binary file of another kind; save the table as {_FORMATS}")
    texts = _texts(stream, options.encoding)
    first = next(texts, "")
    if first.count("\0", 0, 200) > min(len(first), 200) / 4:
        raise ValueError("this is not a text table; if it is UTF-16, pass --encoding utf-16-le")
    if re.match(json_records.START, first):
        _refuse_options(options, "JSON", "encoding")
        return json_records.open_json(first, texts)
    if re.match(arff.START, first):
        _refuse_options(options, "ARFF", "encoding", "skip_line")
        return arff.open_arff(itertools.chain([first], texts), options)
    if not options.separator and libsvm.is_libsvm(first):
        _refuse_options(options, "libsvm", "encoding", "skip_line")
        return libsvm.open_libsvm("".join([first, *texts]), options)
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
def open_table(source: str, options: ReadOptions, headed: bool = True) -> Iterator[TableFile]:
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
        except (
            EOFError,
            zlib.error,
            gzip.BadGzipFile,
            lzma.LZMAError,
            pl.exceptions.PolarsError,
        ) as error:
            raise ValueError(f"cannot process {source}: {str(error).splitlines()[0]}") from None
