"""Turns the values that a fitted column is given into its numbers, or says why they do not suit."""

import contextlib
import datetime
import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from quickwood.data.codes import Codes, wrong_kind
from quickwood.data.dates import is_gap, read_date, read_dates
from quickwood.data.spellings import TRUTHS, parse_numbers, tidy, trimmed
from quickwood.data.values import Kind, as_level, is_missing, read_value
from quickwood.runtime.arrays import Array, Floats

KIND_WORDS = {"number": "numbers", "date": "dates", "category": "text", "ordered": "booleans"}
_PLAIN_NUMBER = re.compile(r" *[-+]?(?!0\d)(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)? *")


def _encode_as(value: Any, *kinds: Kind) -> float:
    kind, number = read_value(value)
    if kind is not None and kind not in kinds:
        raise wrong_kind(f"{KIND_WORDS[kind]}, such as {value!r}", KIND_WORDS[kinds[0]])
    return number


def _encode_number(value: Any) -> float:
    return value if type(value) in (float, int) else _encode_as(value, "number", "ordered")


def _encode_date(order: str, value: Any) -> float:
    if isinstance(value, str):
        return read_date(value, order)
    return _encode_as(value, "number" if isinstance(value, datetime.time) else "date")


def _plain_number(value: Any) -> float | None:
    """Text such as -1.5 as a number, and a gap as NaN. None for the rest, such as 007."""
    if not isinstance(value, str):
        return math.nan if is_missing(value) else None
    if _PLAIN_NUMBER.fullmatch(value):
        return float(value)
    return math.nan if is_gap(value) else None


def numbers_among_gaps(levels: Sequence[Any] | Array) -> Floats | None:
    """The levels as numbers, if they are text only because gaps are written as "?" or the like."""
    numbers, has_marker = np.empty(len(levels)), False
    for position, level in enumerate(levels):
        if (number := _plain_number(level)) is None:
            return None
        numbers[position] = number
        has_marker = has_marker or (math.isnan(number) and isinstance(level, str))
    return numbers if has_marker and not np.isnan(numbers).all() else None


def _read_numbers(texts: list[str], decimal: str) -> Floats:
    """Numbers as the command line reads them, such as $1,200. Plain ones need no Polars."""
    if decimal == "." and None not in (plain := list(map(_plain_number, texts))):
        return np.array(plain, np.float64)
    import polars as pl

    numbers = parse_numbers(trimmed(pl.Series(texts, dtype=pl.String)), decimal).to_numpy()
    for position in np.flatnonzero(np.isnan(numbers)).tolist():
        if not is_gap(texts[position]):
            raise wrong_kind(f"text, such as {texts[position]!r}", "numbers")
    return numbers


def _encode_written_number(decimal: str, value: Any) -> float:
    if not isinstance(value, str):
        return _encode_number(value)
    return math.nan if is_gap(value) else float(_read_numbers([value], decimal)[0])


def _trimming_encoder(codes: Codes) -> Callable[[Any], float]:
    """Encode categories that the command line read: tidied text, or true and false.

    Another reader leaves the same cells untidy, or takes them for numbers or booleans.
    """
    if False in codes:
        return functools.partial(_encode_truth, codes)
    aliases: dict[Any, list[float]] = {}
    for level, code in codes.items():
        with contextlib.suppress(ValueError):
            aliases.setdefault(float(TRUTHS.get(str(level).lower(), level)), []).append(code)

    def encode(value: Any) -> float:
        if isinstance(value, str):
            return codes[tidy(value)]
        level = as_level(value)
        found = aliases.get(level, [math.nan])
        if not aliases or len(found) > 1:  # Such as 7, where 07 and 007 are categories.
            return codes[value]
        return codes[level] if isinstance(level, str) else found[0]

    return encode


def _encode_truth(codes: Codes, value: Any) -> float:
    if isinstance(value, str):
        value = None if is_gap(value) else TRUTHS.get(tidy(value).lower(), value)
    return codes.encoder()(value)


def value_encoder(kind: Kind, spelling: str, codes: Codes | None) -> Callable[[Any], float]:
    """A function from one of a column's values to its number."""
    if codes is not None:
        return _trimming_encoder(codes) if spelling else codes.encoder()
    if kind == "date":
        return functools.partial(_encode_date, spelling)
    if spelling:
        return functools.partial(_encode_written_number, spelling)
    return _encode_number


def text_reader(kind: Kind, spelling: str) -> Callable[[list[str]], Floats] | None:
    """The same for many texts at once, if the column reads text as numbers or dates."""
    if kind == "date":
        return functools.partial(read_dates, order=spelling)
    if kind == "number" and spelling:
        return functools.partial(_read_numbers, decimal=spelling)
    return None
