"""The format of libsvm and SVMlight: a label, perhaps a query, and the values that are not 0."""

import io
import re
from collections.abc import Collection, Iterator

import numpy as np
import polars as pl

from quickwood.cli.tables.layout import HEAD_ROWS
from quickwood.cli.tables.table import ReadOptions, RowBlock, TableFile

MOST_CELLS = 2**28
_BLOCK_CELLS = 2**22
_ROW = r"[-+.\d][-+.\deE]*(?:[ \t]+qid:\d+)?(?:[ \t]+\d+:(?:[-+.\deE]+|(?i:nan|-?inf)))*+"


def _rows(text: str) -> Iterator[tuple[int, str]]:
    """The lines that have a row, without their comments."""
    for line, written in enumerate(text.split("\n"), 1):
        if row := written.partition("#")[0].strip():
            yield line, row


def is_libsvm(text: str) -> bool:
    rows = [row for _, row in _rows(text[: text.find("\n", 2**16) + 1 or None])][:HEAD_ROWS]
    fitting = [row for row in rows if re.fullmatch(_ROW, row)]
    # A header would not fit, so numbers beside times of day are not taken for this.
    return bool(fitting) and fitting[0] == rows[0] and any(":" in row for row in fitting)


class _SparseFile(TableFile):
    def find(self, wanted: str) -> str | None:
        """A column that the file never mentions is there too: all of it is 0."""
        if wanted not in self.head.columns and re.fullmatch(r"f\d+", wanted):
            self.names.append(wanted)
            self.head.columns[wanted] = pl.zeros(len(self.head.lines), eager=True)
        return super().find(wanted)


def open_libsvm(text: str, options: ReadOptions) -> TableFile:
    """The columns are `label`, any `qid`, and `f1`, `f2`... as the file numbers them."""
    from sklearn.datasets import load_svmlight_file

    rows = {line: row for line, row in _rows(text) if line not in options.skip_line}
    try:
        data = io.BytesIO("\n".join(rows.values()).encode())
        matrix, labels, queries = load_svmlight_file(data, zero_based=True, query_id=True)
    except (ValueError, OverflowError) as error:
        line = next((line for line, row in rows.items() if not re.fullmatch(_ROW, row)), None)
        if line is None:
            raise ValueError(f"not a readable libsvm file: {error}") from None
        raise ValueError(
            f"line {line} is not a label and index:value pairs; "
            f"correct it, or pass --skip-line {line}"
        ) from None
    if 0 < len(queries) < len(labels):
        line = next(line for line, row in rows.items() if "qid:" not in row)
        raise ValueError(f"line {line} has no qid, though other lines have one")
    used, positions = np.unique(matrix.indices, return_inverse=True)
    if len(labels) * len(used) > MOST_CELLS:
        raise ValueError(
            f"{len(labels):,} rows of {len(used):,} columns are over the {MOST_CELLS:,} cells that "
            "the command line fills in; the Python library takes the sparse matrix that "
            "sklearn.datasets.load_svmlight_file gives"
        )
    matrix = type(matrix)((matrix.data, positions, matrix.indptr), (len(labels), len(used)))
    leading = {"label": labels, "qid": queries} if len(queries) else {"label": labels}
    written, lines = [*leading, *(f"f{index}" for index in used)], pl.Series(list(rows))
    names = written.copy()

    def block(start: int, size: int) -> RowBlock:
        span = slice(start, start + size)
        values = [*(column[span] for column in leading.values()), *matrix[span].T.toarray()]
        found = dict(zip(written, map(pl.Series, values), strict=True))
        zeros = pl.zeros(len(values[0]), eager=True)
        return RowBlock({name: found.get(name, zeros) for name in names}, lines[span])

    def blocks(numbers: Collection[str]) -> Iterator[RowBlock]:
        size = max(_BLOCK_CELLS // len(names), 10_000)  # Each column of a block has a fixed cost.
        return (block(start, size) for start in range(0, len(labels), size))

    return _SparseFile(names, block(0, HEAD_ROWS), blocks, [], not_features=("qid",))
