"""Parameters, labels and other small Python values as JSON, from a closed list of types.

Anything but null, a boolean, a number, a string or a list is an object whose "type" names it.
"""

import dataclasses
import datetime
import decimal
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from quickwood.data.tables import is_instance
from quickwood.model.files.arrays import pack_array, unpack_array
from quickwood.model.files.container import require
from quickwood.runtime.arrays import Array

_DTYPE = re.compile(r"O|[<|][fiubUSmM]\d+(\[\w+\])?")
_CONTAINERS: dict[str, type] = {"tuple": tuple, "set": set}
# Those that are rebuilt from their `str`. A datetime is also a date, so it comes first.
_WRITTEN: dict[str, tuple[type, Callable[[str], Any]]] = {
    "datetime": (datetime.datetime, datetime.datetime.fromisoformat),
    "date": (datetime.date, datetime.date.fromisoformat),
    "decimal": (decimal.Decimal, decimal.Decimal),
}


@dataclasses.dataclass(frozen=True)
class NotSaved:
    """Stands for a parameter that was code, such as a metric. Only fitting again needs it."""

    description: str


def _pack_ndarray(array: Array, pack: Callable[[Any], Any]) -> dict[str, Any]:
    if array.dtype.kind in "OT":
        return {"dtype": "O", "items": pack(array.ravel().tolist())}
    array = np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1)
    items = pack_array(array if array.dtype.kind in "fiu" else array.view(np.uint8))
    return {"dtype": array.dtype.str, "items": items}


def _unpack_ndarray(packed: dict[str, Any], unpack: Callable[[Any], Any]) -> Array:
    require(_DTYPE.fullmatch(packed["dtype"]), "an array has an unknown type")
    dtype, items = np.dtype(packed["dtype"]), packed["items"]
    if dtype.kind == "O":
        return np.fromiter(unpack(items), object)
    if dtype.kind in "fiu":
        return unpack_array(items, dtype.type)
    array = unpack_array(items, np.uint8).view(dtype)
    require(dtype.kind != "U" or (array.view("<u4") <= 0x10FFFF).all(), "a label is not text")
    return array


def pack_value(value: Any, pack_other: Callable[[Any], Any]) -> Any:
    """A value as JSON. `pack_other` is given each part, however deep, of an unknown type."""

    def pack(item: Any) -> Any:
        return pack_value(item, pack_other)

    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | range):
        return list(map(pack, value))
    for name, container in _CONTAINERS.items():
        if isinstance(value, container):
            return {"type": name, "items": pack(list(value))}  # type: ignore[call-overload]
    for name, (kind, _) in _WRITTEN.items():
        if isinstance(value, kind):
            return {"type": name, "text": str(value)}
    if isinstance(value, Mapping):
        return {"type": "dict", "items": [pack(list(pair)) for pair in value.items()]}
    if hasattr(type(value), "__array__") and not isinstance(value, np.generic):
        array = np.asarray(value)
        return {"type": "array", "shape": array.shape, **_pack_ndarray(array, pack)}
    if is_instance(value, "pandas", "Interval"):  # The labels that `pandas.cut` makes.
        return {"type": "interval", "items": pack([value.left, value.right, value.closed])}
    if isinstance(value, np.random.RandomState) and str(value) == "RandomState(MT19937)":
        return {"type": "random_state", "items": pack(list(value.get_state()))}
    if isinstance(value, NotSaved):
        return {"type": "not_saved", "text": value.description}
    return pack_other(value)


def unpack_value(packed: Any, unpack_other: Callable[[dict[str, Any]], Any]) -> Any:
    def unpack(item: Any) -> Any:
        return unpack_value(item, unpack_other)

    if isinstance(packed, list):
        return list(map(unpack, packed))
    if not isinstance(packed, dict):
        return packed
    name = packed["type"]
    if name in _CONTAINERS:
        return _CONTAINERS[name](unpack(packed["items"]))
    if name in _WRITTEN:
        return _WRITTEN[name][1](packed["text"])
    if name == "dict":
        return dict(unpack(packed["items"]))
    if name == "array":
        array = _unpack_ndarray(packed, unpack).reshape(packed["shape"])
        require(array.size or not any(array.shape[:1]), "an array has rows but no values")
        return array
    if name == "interval":
        import pandas

        return pandas.Interval(*unpack(packed["items"]))
    if name == "random_state":
        state, generator = tuple(unpack(packed["items"])), np.random.RandomState(0)
        require(0 <= state[2] <= len(state[1]) == 624, "a random state is out of range")
        generator.set_state(state)
        return generator
    return NotSaved(packed["text"]) if name == "not_saved" else unpack_other(packed)
