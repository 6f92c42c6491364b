"""A number for each category, or for each pair of categories. `lookup_choice.py` learns them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from quickwood.features.feature import CellFeature, Filler, ReadArray
from quickwood.runtime.arrays import Floats, Int64s, Ints
from quickwood.runtime.jit import inline, kernel
from quickwood.runtime.machine import prefetch
from quickwood.runtime.span import on_stack
from quickwood.runtime.vectors import smaller

if TYPE_CHECKING:
    from quickwood.model.onnx.graph import Graph

_EMPTY = -1
_TILE = 256


@dataclasses.dataclass(frozen=True, eq=False)
class Lookup(CellFeature):
    """A lookup table from one or two category columns to a number.

    A row's key is `digit(first)`, or `digit(first) * 2**32 + digit(second)`, where a digit is the
    category's code plus 1, and 0 for a missing value.
    """

    kind = "lookup"
    learns_target = True

    keys: Int64s  # Ascending.
    values: Floats
    default: float  # For every other key.

    @property
    def setting(self) -> str:
        return "category_pairs" if self.sources[1:] else "category_means"

    def names(self, sources: Sequence[str], number_text: Callable[[float], str]) -> list[str]:
        return [f"encoded({', '.join(sources)})"]

    def state(self) -> dict[str, Any]:
        return {"keys": self.keys, "values": self.values, "default": float(self.default)}

    @classmethod
    def from_state(cls, sources: tuple[int, ...], state: dict[str, Any], read: ReadArray) -> Self:
        keys, values = read(state["keys"], np.int64), read(state["values"], np.float64)
        return cls(sources, keys, values, float(state["default"]))

    def problem(self, n_levels: Ints) -> str | None:
        keys, limits = self.keys, n_levels[list(self.sources)]
        if len(limits) not in (1, 2) or not limits.all():
            return "a derived column is not made from categories"
        if len(keys) != len(self.values) or (keys[1:] <= keys[:-1]).any():
            return "a derived column's keys are out of order"
        digits = np.column_stack([keys >> 32, keys & 0xFFFFFFFF] if limits[1:].size else [keys])
        if ((digits < 0) | (digits > limits)).any():
            return "a derived column's key is out of range"
        return None

    @classmethod
    def filler(cls, features: Sequence[Self]) -> Filler:
        # An open-addressed hash table each, a power of two long, with the default in empty cells.
        sizes = [4 << len(lookup.keys).bit_length() for lookup in features]
        start = np.cumsum([0, *sizes], dtype=np.int64)
        keys = np.full(start[-1], _EMPTY, np.int64)
        values = np.repeat([float(lookup.default) for lookup in features], sizes)
        for lookup, low, high in zip(features, start, start[1:], strict=False):
            new = np.array(lookup.keys, np.int64), np.array(lookup.values, np.float64)
            _insert(keys[low:high], values[low:high], *new)
        return functools.partial(_look_up, start, keys, values)

    def to_onnx(self, graph: "Graph", sources: Sequence[str]) -> list[str]:
        def digit(code: str) -> str:
            shifted = graph.add("Add", code, 1.0)
            known = graph.add("Where", graph.add("IsNaN", shifted), 0.0, shifted)
            return graph.cast(known, np.int64)

        key = digit(sources[0])
        if sources[1:]:
            key = graph.add("Add", graph.add("Mul", key, 2**32), digit(sources[1]))
        return [graph.look_up(key, self.keys.astype(np.int64), self.values, self.default)]


@inline
def _digit(table: Floats, n_rows: int, row: int, column: int) -> int:
    code = table[column * n_rows + row] if column >= 0 else -1.0
    return int(code) + 1 if 0 <= code < 2**30 else 0


@inline
def lookup_key(table: Floats, n_rows: int, row: int, first: int, second: int) -> int:
    """A row's key, from a table that is laid out by column. `first` is -1 for one source."""
    return _digit(table, n_rows, row, first) << 32 | _digit(table, n_rows, row, second)


@inline
def _first_cell(keys: Int64s, key: int) -> int:
    mixed = (key ^ key >> 29) * 0x2545F4914F6CDD1D
    return mixed >> 32 & len(keys) - 1


@inline
def _find(keys: Int64s, key: int, cell: int) -> int:
    """The cell that holds the key, or else the first empty one from `cell` on."""
    while (keys[cell] != key) & (keys[cell] != _EMPTY):
        cell = (cell + 1) & (len(keys) - 1)
    return cell


@kernel
def _insert(keys: Int64s, values: Floats, new_keys: Int64s, new_values: Floats) -> None:
    for i in range(len(new_keys)):
        cell = _find(keys, new_keys[i], _first_cell(keys, new_keys[i]))
        keys[cell], values[cell] = new_keys[i], new_values[i]


@kernel
def _look_up(
    start: Int64s, keys: Int64s, values: Floats, table: Floats, sources: Int64s, out: Floats
) -> None:
    n_rows = len(out) // (len(start) - 1)
    wanted, cells = on_stack(_TILE, np.int64), on_stack(_TILE, np.int64)
    for index in range(len(start) - 1):
        own_keys, own_values = keys[start[index] : start[index + 1]], values[start[index] :]
        first, second = sources[2 * index], sources[2 * index + 1]
        for low in range(0, n_rows, _TILE):
            found = out[index * n_rows + low :][: smaller(_TILE, n_rows - low)]
            # The cells are fetched in a loop of their own, so that their cache misses overlap.
            for i in range(len(found)):
                wanted[i] = lookup_key(table, n_rows, low + i, first, second)
                cells[i] = _first_cell(own_keys, wanted[i])
                prefetch(own_keys, cells[i])
                prefetch(own_values, cells[i])
            for i in range(len(found)):
                found[i] = own_values[_find(own_keys, wanted[i], cells[i])]
