"""Writing rows of results as they come."""

import contextlib
import gzip
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import polars as pl

from quickwood.runtime.files import atomic_write

_FORMULA = r"^\s*[-+=@]|^[\t\r]"
_HARMLESS = r"^ *[-+](?:[.,]?\d[\d.,]*(?:[eE][-+]?\d+)?%?)? *$"


def _as_inert_text(text: pl.Series) -> pl.Series:
    """Put an apostrophe before whatever a spreadsheet would run."""
    risky = text.str.contains(_FORMULA) & ~text.str.contains(_HARMLESS)
    return ("'" + text).zip_with(risky, text) if risky.any() else text


def _write_delimited(frames: Iterable[pl.DataFrame], stream: Any, separator: str) -> None:
    for index, frame in enumerate(frames):
        if index == 0:
            names = _as_inert_text(pl.Series(frame.columns)).to_list()
            header = pl.DataFrame([[name] for name in names])
            stream.write(header.write_csv(include_header=False, separator=separator).encode())
        columns = (cells.alias(str(position)) for position, cells in enumerate(frame))
        inert = pl.DataFrame(
            _as_inert_text(cells.cast(pl.String)).alias(cells.name)
            if cells.dtype in (pl.String, pl.Categorical, pl.Enum)
            else cells
            for cells in columns
        )
        stream.write(inert.write_csv(include_header=False, separator=separator).encode())


def _write_parquet(frames: Iterable[pl.DataFrame], stream: Any) -> None:
    # Polars cannot append to a Parquet file, but can stream several files into one.
    with tempfile.TemporaryDirectory() as folder:
        parts = []
        for index, frame in enumerate(frames):
            frame.write_ipc(path := Path(folder, str(index)))
            parts.append(pl.scan_ipc(path, glob=False))
        pl.concat(parts, how="vertical_relaxed").sink_parquet(stream)


def write_rows(frames: Iterable[pl.DataFrame], path: Path | None, as_json: bool) -> None:
    """Write CSV, or the format that the path ends in, to the path or to standard output."""
    name = path.name.lower() if path else ""
    suffix = Path(name.removesuffix(".gz")).suffix
    if suffix in (".xlsx", ".xls", ".ods"):
        raise ValueError(f"cannot write {suffix}; name a .csv file, which spreadsheets open")
    if as_json and suffix in (".csv", ".tsv", ".parquet"):
        raise ValueError(f"--json does not write a {suffix} file; name a .jsonl file")
    with contextlib.ExitStack() as stack:
        stream: Any = stack.enter_context(atomic_write(path)) if path else sys.stdout.buffer
        if name.endswith(".gz"):
            stream = stack.enter_context(gzip.GzipFile("", "wb", compresslevel=3, fileobj=stream))
        if suffix == ".parquet":
            _write_parquet(frames, stream)
        elif as_json or suffix in (".jsonl", ".ndjson", ".json"):
            for frame in frames:
                stream.write(frame.write_ndjson().encode())
        else:
            _write_delimited(frames, stream, "\t" if suffix == ".tsv" else ",")
        stream.flush()
