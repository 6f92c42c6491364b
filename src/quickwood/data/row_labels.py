"""Tells the row labels that pandas, Dask and R write into files from a table's own columns.

In a table that was once sorted by its target, they give the target away.
"""

import re

import numpy as np

from quickwood.data.tables import Table
from quickwood.runtime.arrays import Array

STORED_INDEX = r"^__(null_dask_index|index_level_\d+)__$"
_FROM_R = ("rownames", "row.names")


def may_number_rows(name: str, is_first: bool) -> bool:
    """Whether this is what R, Polars or pandas calls a file's column of row labels."""
    return name.lower() in _FROM_R or (is_first and name in ("", "Unnamed: 0"))


def are_row_numbers(numbers: Array) -> bool:
    """Whether the numbers are whole and all different."""
    return bool((numbers == np.floor(numbers)).all()) and len(np.unique(numbers)) == len(numbers)


def row_label_columns(table: Table, names: list[str] | None) -> set[int]:
    """The positions of the columns that only label the rows, unless the table has no others."""
    if not names:
        return set()
    found = {i for i, name in enumerate(names) if name[:2] == "__" and re.match(STORED_INDEX, name)}
    for position, name in enumerate(names):
        if may_number_rows(name, position == 0):
            values = table.values(position)
            if values.kind == "number" and are_row_numbers(values.data):
                found.add(position)
    return found if len(found) < len(names) else set()
