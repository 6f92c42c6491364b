"""What the values of a column mean, whichever container they came in."""

import datetime
import decimal
import itertools
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from quickwood.runtime.arrays import Array, Floats, Ints

Kind = Literal["number", "date", "category", "ordered"]
Level = str | int | float | bool
BOOLEAN_LEVELS = (False, True)

_EPOCH = datetime.datetime(1970, 1, 1)
_UTC_EPOCH = _EPOCH.replace(tzinfo=datetime.UTC)
_MICROSECOND = datetime.timedelta(microseconds=1)
_NULL_TYPES = frozenset(["NoneType", "NAType", "NaTType", "MaskedConstant"])
_PLAIN_NUMBER_TYPES = frozenset([int, float, np.int64, np.float32, np.float64, type(None)])


class Values(NamedTuple):
    """One column: numbers with NaN for missing, or positions in `levels` with -1 for missing."""

    kind: Kind
    data: Array
    levels: Sequence[Any] | Array = ()

    @property
    def is_coded(self) -> bool:
        return self.kind in ("category", "ordered")

    def all_missing(self) -> bool:
        if self.is_coded:
            return bool(self.data[0] < 0 and self.data.max() < 0)
        return math.isnan(self.data[0]) and bool(np.isnan(self.data).all())


def is_missing(value: Any) -> bool:
    return type(value).__name__ in _NULL_TYPES or bool(value != value)


def read_value(value: Any) -> tuple[Kind | None, Any]:
    """The kind of one value, None if it is missing, and the value as a plain number or string."""
    if isinstance(value, str):
        return "category", str.__str__(value)
    if type(value).__hash__ is None and value is not np.ma.masked:
        raise TypeError(
            f"each argument must be a string, a date or a number, not a {type(value).__name__}"
        )
    if is_missing(value):
        return None, math.nan
    if isinstance(value, bool | np.bool_):
        return "ordered", bool(value)
    if isinstance(value, np.datetime64 | np.timedelta64):
        values = array_values(np.array([value]))
        return values.kind, float(values.data[0])
    if isinstance(value, numbers.Integral):
        return "number", int(value)
    if isinstance(value, numbers.Real | decimal.Decimal):
        return "number", float(value)
    if isinstance(value, numbers.Complex):
        raise ValueError("Complex data not supported")
    if isinstance(value, bytes):
        return "category", value.decode(errors="backslashreplace")
    return _read_time(value)


def _read_time(value: Any) -> tuple[Kind, Any]:
    """Dates count microseconds since 1970 UTC; durations and times of day are plain numbers."""
    if hasattr(value, "to_timestamp"):  # A pandas period.
        value = value.to_timestamp()
    if isinstance(value, datetime.datetime):
        return "date", (value - (_UTC_EPOCH if value.tzinfo else _EPOCH)) // _MICROSECOND
    if isinstance(value, datetime.date):
        return "date", (value - _EPOCH.date()) // _MICROSECOND
    if isinstance(value, datetime.time):
        return "number", _read_time(datetime.datetime.combine(_EPOCH, value))[1]
    if isinstance(value, datetime.timedelta):
        return "number", value // _MICROSECOND
    return "category", str(value)


def as_level(value: Any) -> Level | None:
    """The one JSON value that stands for a category, so that `1` is `1.0`. None if missing."""
    kind, plain = read_value(value)
    if kind == "date":
        return str(np.datetime_as_string(np.datetime64(int(plain), "us"), unit="auto"))
    if isinstance(plain, float) and plain.is_integer():
        return int(plain)
    return plain if kind else None


def factorize(items: Sequence[Any]) -> tuple[Ints, list[Any]]:
    """Each item's position among the distinct items, and those."""
    try:
        distinct = list(dict.fromkeys(items))
    except TypeError:
        for item in items:
            read_value(item)  # Raises a clearer error.
        raise
    position = dict(zip(distinct, range(len(distinct)), strict=True))
    return np.fromiter(map(position.__getitem__, items), np.int32, len(items)), distinct


def codes_in(code_of: Mapping[Any, float], levels: Sequence[Any] | Array) -> Floats:
    """NaN for a level that has no code."""
    codes = map(code_of.get, levels, itertools.repeat(math.nan))
    return np.fromiter(codes, np.float64, len(levels))


def object_values(items: Sequence[Any]) -> Values:
    if _PLAIN_NUMBER_TYPES.issuperset(map(type, items)):
        return Values("number", np.array(items, np.float64))
    return factorized_values(*factorize(items))


def factorized_values(codes: Ints, distinct: Sequence[Any]) -> Values:
    """The column whose rows are `distinct[codes]`, which are objects of any type."""
    if set(map(type, distinct)) <= {str}:
        return Values("category", codes, distinct)
    kinds, plain = zip(*map(read_value, distinct), strict=True)
    found = set(kinds) - {None}
    if "category" in found:
        return Values("category", codes, distinct)
    if "date" in found and len(found) > 1:
        raise ValueError("it mixes dates and numbers")
    data = np.array([*plain, math.nan], np.float64)[codes]
    if found == {"ordered"}:
        return boolean_values(np.nan_to_num(data, nan=-1))
    return Values("date" if "date" in found else "number", data)


def boolean_values(codes: Array) -> Values:
    return Values("ordered", codes.astype(np.int8), BOOLEAN_LEVELS)


def _microseconds(array: Array) -> Floats:
    counts = array.astype(f"{array.dtype.kind}8[us]").view(np.int64)
    return np.where(np.isnat(array), np.nan, counts)


def array_values(array: Array) -> Values:
    kind = array.dtype.kind
    if kind in "fiu":
        return Values("number", array)
    if kind == "b":
        return boolean_values(array)
    if kind in "mM":
        return Values("date" if kind == "M" else "number", _microseconds(array))
    return object_values(array.tolist())


def numbers_as_categories(data: Array) -> Values:
    levels, codes = np.unique(data, return_inverse=True)
    return Values("category", codes, levels.tolist())


def float_type(array: Array) -> type[np.floating[Any]]:
    """float32 where that loses nothing."""
    if np.can_cast(array.dtype, np.float32):
        return np.float32
    worth_a_scan = array.dtype.kind in "iu" and array.size > 4096
    if worth_a_scan and array.min() >= -(2**24) and array.max() <= 2**24:
        return np.float32
    return np.float64
