"""The kernels of prediction, in which a GPU thread takes a row at a time."""

from typing import NamedTuple

import numpy as np

from quickwood.backends.cuda.threads import Thread, grid_number, grid_size
from quickwood.data.cells import count_below
from quickwood.features.lookup import lookup_key
from quickwood.features.weighted_sum import weighted_sum
from quickwood.model.trees import Trees, goes_left, root_of
from quickwood.runtime.arrays import Array, Floats, Ints
from quickwood.runtime.jit import inline


class SortedLookups(NamedTuple):
    """Lookup `i` has the ascending keys from `start[i]` to `start[i + 1]`."""

    start: Ints
    keys: Array
    values: Floats
    defaults: Floats


class StridedRows(NamedTuple):
    """A table's cell is at `origin + row * row_step + column * column_step` in `values`."""

    values: Array
    origin: int
    row_step: int
    column_step: int
    decoded: Floats  # If not empty, `values` are places in it. That is how float16 is read.
    codes: SortedLookups  # For each column, with a default of 0 for numbers; or for none.


class DeviceModel(NamedTuple):
    trees: Trees
    width: int  # Of a leaf's values.
    stride: int  # From one row of `trees.values` to the next.
    n_columns: int
    # What follows describes the derived columns.
    sources: Ints  # As `source_pairs` gives them.
    is_sum: Array  # Otherwise a lookup.
    factors: Floats
    lookups: SortedLookups


@inline
def look_up(lookups: SortedLookups, index: int, key: float) -> float:
    start, stop = lookups.start[index], lookups.start[index + 1]
    place = start + count_below(lookups.keys[start:stop], key)
    if place < stop and lookups.keys[place] == key:
        return lookups.values[place]
    return lookups.defaults[index]


@inline
def read_rows(
    thread: Thread, table: StridedRows, n_rows: int, n_columns: int, cells: Floats
) -> None:
    """Fill `cells` by column, with each category as its code."""
    for row in range(grid_number(thread), n_rows, grid_size(thread)):
        for column in range(n_columns):
            place = table.origin + row * table.row_step + column * table.column_step
            value = float(np.float64(table.values[place]))
            if len(table.decoded) > 0:
                value = table.decoded[int(value)]
            if len(table.codes.defaults) > 0 and table.codes.defaults[column] != 0:
                value = look_up(table.codes, column, value)
            cells[column * n_rows + row] = value


@inline
def _derive(model: DeviceModel, cells: Floats, n_rows: int, row: int) -> None:
    for index in range(len(model.sources) // 2):
        cell = (model.n_columns + index) * n_rows + row
        first, second = model.sources[2 * index], model.sources[2 * index + 1]
        if model.is_sum[index]:
            cells[cell] = weighted_sum(
                cells[first * n_rows + row], model.factors[index], cells[second * n_rows + row]
            )
        else:
            key = lookup_key(cells, n_rows, row, first, second)
            cells[cell] = look_up(model.lookups, index, key)


@inline
def _value_row(trees: Trees, tree: int, cells: Floats, n_rows: int, row: int) -> int:
    first, node = trees.split_start[tree], root_of(trees, tree)
    while node >= 0:
        value = cells[trees.column[first + node] * n_rows + row]
        node = trees.children[2 * (first + node) + 1 - goes_left(trees, first + node, value)]
    return trees.leaf_value[first + tree + ~node]


@inline
def _walk_row(
    model: DeviceModel, cells: Floats, n_rows: int, row: int, sums: Floats, value_rows: Ints
) -> None:
    """Fill the row's `sums`, or if there are none its `value_rows`. All arrays are by column."""
    trees = model.trees
    _derive(model, cells, n_rows, row)
    for place in range(row, len(sums), n_rows):
        sums[place] = 0.0
    for tree in range(len(trees.weight)):
        found = _value_row(trees, tree, cells, n_rows, row)
        if len(sums) == 0:
            value_rows[tree * n_rows + row] = found
            continue
        for i in range(model.width):
            value = trees.values[found * model.stride + i]
            sums[(trees.output[tree] + i) * n_rows + row] += trees.weight[tree] * value


@inline
def walk_rows(
    thread: Thread, model: DeviceModel, cells: Floats, n_rows: int, sums: Floats, value_rows: Ints
) -> None:
    for row in range(grid_number(thread), n_rows, grid_size(thread)):
        _walk_row(model, cells, n_rows, row, sums, value_rows)
