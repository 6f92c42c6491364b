"""Reads dates and times that are written as text, with NumPy alone.

A text's shape is the text with a 0 for every digit. Patterns are matched against shapes, of which
a column has few. The same arithmetic then turns the digits of one text, or of all the texts of one
shape at once, into microseconds since 1970 UTC. A time of day alone falls on the first day of 1970.
"""

import functools
import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from quickwood.data.spellings import GAP, MOSTLY, tidy
from quickwood.data.values import as_level, factorize
from quickwood.runtime.arrays import Array, Floats

# The ways to read three small numbers, such as 01.02.03. Of two that read as much, the first wins.
DAY_FIRST, CLOCK, MONTH_FIRST = ORDERS = ("day-first", "clock", "month-first")
_LONGEST = 64
_SAMPLE = 200
_BLOCK = 1 << 16
_ZEROS = str.maketrans("123456789", "0" * 9)
_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {
    name[:length]: number
    for number, name in enumerate(_MONTHS.split(), 1)
    for length in (3, 4 if number == 9 else 3, None)
}

_YEAR, _ANY_YEAR = "(?P<year>0000)", "(?P<year>0000|00)"
_DAY, _NAMED_MONTH = "(?P<day>00?)(?:st|nd|rd|th)?", r"(?P<month_name>[a-z]{3,9})\.?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]{0,6}\.?,? )?"
_FRACTION = "(?:[.,](?P<fraction>0+))?"
_HALF = r"(?: ?(?P<half>[ap])\.?m\.?)?"
_ZONE = "(?: ?(?:z|utc|gmt))?(?: ?(?P<sign>[-+])(?P<zone_hour>00)(?::?(?P<zone_minute>00))?)?"
_CLOCK = "(?P<hour>00?)(?:[:.]?(?P<minute>00)(?:[:.]?(?P<second>00))?)?" + _FRACTION + _HALF + _ZONE
_AT = "(?:t|_|:|,? +(?:at |- )?)"
_WHOLE_DAYS = [
    _YEAR + "(?P<mark>[-/.])(?P<month>00?)(?P=mark)(?P<day>00?)",
    _YEAR + "(?P<month>00)(?P<day>00)(?=t| 00:)",  # Without a time, it is a number.
    _YEAR + "-?w(?P<week>00)(?:-?(?P<weekday>0))?",
    _YEAR + "(?:-|(?=000t))(?P<day_of_year>000)",
    _YEAR + "[年년] ?(?P<month>00?)[月월] ?(?P<day>00?)[日일]",
    r"(?P<first>00?)(?P<mark>[-/.]|\. )(?P<other>00?)(?P=mark)" + _ANY_YEAR,
    _WEEKDAY + _DAY + r"\.?[-/ ]?" + _NAMED_MONTH + ",?[-/ ]?" + _ANY_YEAR,
    _WEEKDAY + _NAMED_MONTH + "[-/ ]" + _DAY + ",?[-/ ]" + _ANY_YEAR,
    _YEAR + "[-/ ]" + _NAMED_MONTH + "[-/ ]" + _DAY,
]
_DATES = [
    *(f"{day}(?:{_AT}{_CLOCK}|z)?" for day in _WHOLE_DAYS),
    _YEAR + "(?:[-/]|m)(?P<month>00)",
    _YEAR + "年(?P<month>00?)月",
    "(?P<month>00)/" + _YEAR,
    _NAMED_MONTH + ",?[-/ ]" + _YEAR,
    _YEAR + "[- ]" + _NAMED_MONTH,
    _YEAR + "[- ]?q(?P<quarter>0)",
    "q(?P<quarter>0)[-/ ]" + _YEAR,
    _WEEKDAY + _NAMED_MONTH + " +" + _DAY + " (?=00:)" + _CLOCK + " " + _YEAR,  # As C writes it.
]
_TIMES = [r"(?:t(?=0000|00:)|(?=00?:00|00?\.00\.00|00?(?:\.00)? ?[ap]))" + _CLOCK]
_SHORT_DATE = _YEAR + "(?P<month>00)(?P<day>00)"


class _Form(NamedTuple):
    """Where a shape has its digits, and what its letters say."""

    spans: dict[str, tuple[int, int]]
    month: int  # From its name; 1 if it has none.
    half: str | None  # "a" or "p" on a 12-hour clock.
    sign: int  # Of the offset from UTC; 0 if there is none.


def _match(patterns: list[str], shape: str) -> _Form | None:
    for pattern in patterns:
        if found := re.fullmatch(pattern, shape.lower()):
            parts = {name: text for name, text in found.groupdict().items() if text}
            if month := _MONTH_NUMBERS.get(parts.get("month_name", "jan")):
                spans = {name: found.span(name) for name in parts if parts[name][0] == "0"}
                sign = {"+": 1, "-": -1}.get(parts.get("sign", ""), 0)
                return _Form(spans, month, parts.get("half"), sign)
    return None


@functools.lru_cache(1024)
def _form(shape: str, order: str, is_known: bool) -> _Form | None:
    """How to read a shape. In a column that `is_known` to hold dates, 20240131 is one too."""
    if "0" not in shape:
        return None
    patterns = _TIMES + _DATES if order == CLOCK else _DATES + _TIMES
    form = _match([*patterns, _SHORT_DATE] if is_known else patterns, shape)
    if form and "first" in form.spans:
        if order == CLOCK:
            return None
        names = ("day", "month") if order == DAY_FIRST else ("month", "day")
        form.spans.update(zip(names, map(form.spans.pop, ("first", "other")), strict=True))
    return form


def _first_day(year: Any, month: Any) -> Any:
    """Days from 1970 to the start of a month. Counting from March puts leap days last."""
    year, month = divmod(12 * year + month - 3, 12)
    return 365 * year + year // 4 - year // 100 + year // 400 + (153 * month + 2) // 5 - 719_468


def _first_monday(year: Any) -> Any:
    """The day on which a year's first ISO week starts: the week that holds January 4."""
    fourth = _first_day(year, 1) + 3
    return fourth - (fourth + 3) % 7


def _days(form: _Form, parts: dict[str, Any]) -> tuple[Any, Any]:
    """Days since 1970, and whether the calendar has such a day."""
    if "year" not in parts:
        return 0, True
    year, (start, stop) = parts["year"], form.spans["year"]
    if stop - start == 2:
        year = year + 1900 + 100 * (year < 69)  # The rule of POSIX and Python.
    # Without a month and a day, only a likely year tells a date from a code such as 4711-08.
    is_valid = year > 99 if "day" in parts else (year >= 1700) & (year < 2200)
    if "week" in parts:
        weekday = parts.get("weekday", 1)
        first, end = _first_monday(year), _first_monday(year + 1)
        passed = 7 * (parts["week"] - 1) + weekday - 1
        is_valid = is_valid & (weekday >= 1) & (weekday <= 7)
    elif "day_of_year" in parts:
        first, end = _first_day(year, 1), _first_day(year + 1, 1)
        passed = parts["day_of_year"] - 1
    else:
        month = 3 * parts["quarter"] - 2 if "quarter" in parts else parts.get("month", form.month)
        first, end = _first_day(year, month), _first_day(year, month + 1)
        passed = parts.get("day", 1) - 1
        is_valid = is_valid & (month >= 1) & (month <= 12)
    return first + passed, is_valid & (passed >= 0) & (first + passed < end)


def _moment(form: _Form, digits: Callable[[int, int], Any]) -> tuple[Any, Any, Any]:
    """Microseconds, whether they are valid, and minutes ahead of UTC: numbers or arrays."""
    # Six digits of a fraction are a microsecond.
    parts = {
        name: digits(start, min(stop, start + 6)) for name, (start, stop) in form.spans.items()
    }
    days, is_valid = _days(form, parts)
    hour, minute, second = parts.get("hour", 0), parts.get("minute", 0), parts.get("second", 0)
    if form.half:
        is_valid = is_valid & (hour <= 12)
        hour = hour % 12 + 12 * (form.half == "p")
    seconds = 3600 * hour + 60 * minute + second
    ahead = form.sign * (60 * parts.get("zone_hour", 0) + parts.get("zone_minute", 0))
    is_valid = is_valid & (seconds <= 86_400) & (minute < 60) & (second <= 60) & (abs(ahead) < 1440)
    moment = (86_400 * days + seconds - 60 * ahead) * 1_000_000
    if "fraction" in parts:
        start, stop = form.spans["fraction"]
        unit = 1 if "second" in parts else 60 if "minute" in parts else 3600
        moment = moment + parts["fraction"] * unit * 10 ** max(6 - (stop - start), 0)
    return moment, is_valid, ahead


def _read_one(text: str, order: str, is_known: bool) -> float:
    form = _form(text.translate(_ZEROS), order, is_known) if len(text) <= _LONGEST else None
    if form is None:
        return math.nan
    moment, is_valid, _ = _moment(form, lambda start, stop: int(text[start:stop]))
    return float(moment) if is_valid else math.nan


def is_gap(text: str) -> bool:
    """Whether a text stands for no value, in a column of numbers or dates."""
    return not (text := tidy(text)) or re.match(GAP, text) is not None


def two_ways(text: str) -> str:
    return f"{text!r} reads two ways, with the day or the month first"


def read_date(text: str, order: str) -> float:
    """One value of a date column, whose `order` is one of `ORDERS`, or empty if none is known."""
    text = tidy(text)
    moment = _read_one(text, order or DAY_FIRST, True)
    if not order and not text[:4].isdigit():
        other = _read_one(text, MONTH_FIRST, True)
        if abs(moment - other) > 0:
            raise ValueError(
                f"{two_ways(text)}, and the training data did not show which. "
                "Pass dates, or text such as '2024-12-31'"
            )
        moment = other if math.isnan(moment) else moment
    if math.isnan(moment) and not is_gap(text):
        how = f" ({order}, as in training)" if order in (DAY_FIRST, MONTH_FIRST) else ""
        raise ValueError(f"it holds text, such as {text!r}, but the model was fitted on dates{how}")
    return moment


class Dates(NamedTuple):
    """Some texts read as dates."""

    moments: Floats  # NaN for a text that is not a date.
    order: str  # The one of `ORDERS` that the reading relies on; empty if any would do.
    zone: str  # The commonest offset from UTC, such as "+05:30"; empty if none is written.
    doubt: int | None = None  # The first text that reads two ways, if nothing shows the order.


def _shapes(texts: Sequence[str]) -> list[tuple[str, Array]]:
    """Each shape, and the positions of the texts that have it."""
    joined = "\n".join(texts).translate(_ZEROS)
    first = texts[0].translate(_ZEROS)
    if "\n" not in first and joined + "\n" == (first + "\n") * len(texts):
        return [(first, np.arange(len(texts)))]
    shapes = joined.split("\n")
    if len(shapes) != len(texts):  # A text has a line break of its own.
        shapes = [text.translate(_ZEROS) for text in texts]
    codes, distinct = factorize(shapes)
    positions = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    return list(zip(distinct, positions, strict=True))


def _digits_in(characters: Array, start: int, stop: int) -> Array:
    return (characters[:, start:stop] - ord("0")) @ 10 ** np.arange(stop - start)[::-1]


def _read_in_order(texts: Sequence[str], order: str, is_known: bool) -> Dates:
    moments, relies = np.full(len(texts), np.nan), False
    offsets: Counter[int] = Counter()
    for start in range(0, len(texts), _BLOCK):
        block = np.array(texts[start : start + _BLOCK], object)
        for given, rows in _shapes(block.tolist()):
            shape = tidy(given)
            if len(shape) > _LONGEST:
                continue
            forms = [_form(shape, one, is_known) for one in ORDERS]
            relies = relies or forms.count(forms[0]) < len(forms)
            if (form := forms[ORDERS.index(order)]) is None:
                continue
            alike = block[rows] if shape == given else map(tidy, block[rows])
            characters = np.frombuffer("".join(alike).encode("utf-32-le"), "<u4")
            digits = functools.partial(_digits_in, characters.reshape(len(rows), -1))
            moment, is_valid, ahead = _moment(form, digits)
            moments[start + rows] = np.where(is_valid, moment, np.nan)
            if form.sign:
                found, counts = np.unique(ahead[is_valid], return_counts=True)
                offsets.update(dict(zip(found.tolist(), counts.tolist(), strict=True)))
    zone = offset_name(max(sorted(offsets), key=offsets.__getitem__)) if offsets else ""
    return Dates(moments, order if relies else "", zone)


def offset_name(minutes: int) -> str:
    """An offset from UTC as ISO 8601 writes it."""
    return f"{'-' if minutes < 0 else '+'}{abs(minutes) // 60:02}:{abs(minutes) % 60:02}"


def read_dates(texts: Sequence[str], order: str) -> Floats:
    """`read_date` for many texts."""
    dates = _read_in_order(texts, order or DAY_FIRST, True)
    is_unsettled = np.isnan(dates.moments) | bool(dates.order and not order)
    for position in np.flatnonzero(is_unsettled).tolist():
        dates.moments[position] = read_date(texts[position], order)
    return dates.moments


def find_dates(
    texts: Sequence[str], order: str = "", usual: str = "", is_known: bool = False
) -> Dates:
    """The texts in the order that reads the most of them.

    A given `order` settles whether the day or the month is first. The `usual` one does so where
    the texts do not show it.
    """
    first = _read_in_order(texts, order or DAY_FIRST, is_known)
    if not first.order:
        return first
    others = [CLOCK] * (usual == CLOCK or not is_known) + [MONTH_FIRST] * (not order)
    readings = [first, *(_read_in_order(texts, other, is_known) for other in others)]
    counts = [np.count_nonzero(~np.isnan(reading.moments)) for reading in readings]
    best = {r.order: r for r, count in zip(readings, counts, strict=True) if count == max(counts)}
    if usual in best or order in best:
        return best[usual if usual in best else order]
    if DAY_FIRST in best and MONTH_FIRST in best:
        differs = ~np.isclose(first.moments, best[MONTH_FIRST].moments, 0, 0, equal_nan=True)
        return first._replace(order="", doubt=int(differs.argmax()) if differs.any() else None)
    return next(best[one] for one in ORDERS if one in best)


def _as_text(level: Any) -> str:
    """Among dates that were typed as text, there may be gaps and real dates."""
    plain = level if type(level) is str else as_level(level)
    return "" if plain is None else str(plain)


def plain_dates(levels: Sequence[Any] | Array, counts: Array, usual: str = "") -> Dates | None:
    """The levels as dates, if nearly all of the rows that have a value are dates.

    `counts` has the rows of each level. The few levels that are not dates raise ValueError.
    """
    # Evenly spaced rows spare a long column of other text a full reading.
    ends = np.cumsum(counts)
    sampled = np.searchsorted(ends, np.linspace(1, ends[-1], min(_SAMPLE, ends[-1])))
    positions, repeats = np.unique(sampled, return_counts=True)
    lead = 0
    for position, repeat in zip(positions.tolist(), repeats.tolist(), strict=True):
        text = tidy(_as_text(levels[position]))
        is_likely = len(text) <= _LONGEST and _form(text.translate(_ZEROS), DAY_FIRST, False)
        lead += repeat if is_likely else 0 if is_gap(text) else -repeat
        if lead < -_SAMPLE // 4:
            return None
    if lead < 0:
        return None
    texts = list(map(_as_text, levels))
    dates = find_dates(texts, usual=usual)
    is_date = ~np.isnan(dates.moments)
    if not is_date.any():
        return None
    strays = [at for at in np.flatnonzero(~is_date).tolist() if not is_gap(texts[at])]
    n_dates, n_strays = counts[is_date].sum(), counts[strays].sum()
    if n_dates < MOSTLY * (n_dates + n_strays):
        return None
    if n_strays:
        raise ValueError(
            f"it holds dates, but {texts[strays[0]]!r} is not one. Correct it or make it missing, "
            "or list the column in categorical_features"
        )
    return dates
