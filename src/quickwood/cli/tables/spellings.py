"""The ways in which numbers, dates, truth values and gaps are written as text.

Each parser takes trimmed text and gives null for a cell that it cannot read.
"""

import itertools
import re

import polars as pl

SPACES = " \t\n\r\x00\x1a\xa0\u2009\u200b\u202f\u3000\ufeff"
# Words that mean "no value" and little else, and spreadsheets' errors in any language.
ABSENT = r"n/?a|n\.a\.?|nan|nat|null|<na>|\\n|\?|#n/a|#nv|#[\w/]+[!?]|#{3,}"
# In a column of numbers or dates these are gaps too.
GAP = rf"(?i)^(?:{ABSENT}|none|nil|missing|\.|[-\u2013\u2014]+)$"
NUMERIC_DAY = r"^(\d{1,2})[./-](\d{1,2})[./-]\d\d"

_GROUP_MARKS = {".": "[, '\u2019]", ",": "[. '\u2019]"}
_OTHER_DAYS = ["%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y年%m月%d日", "%B %d, %Y", "%B %d %Y"]
_OTHER_DAYS += [f"%d{mark}%B{mark}{year}" for mark in " -" for year in ("%y", "%Y")]
_CLOCKS = ["%H:%M:%S%.f", "%H:%M", "%I:%M:%S %p", "%I:%M %p"]
_TIMES = ["", *(f" {clock}" for clock in _CLOCKS), " %H:%M:%S%.f%#z", " %H:%M%#z"]


def trimmed(cells: pl.Series) -> pl.Series:
    """Text without surrounding space, with one form of accents and spaces. Null if empty."""
    text = cells.cast(pl.String).str.strip_chars(SPACES)
    size = text.str.len_bytes()
    if (size != text.str.len_chars()).any():
        text = text.str.normalize("NFC").str.replace_all("\xa0", " ", literal=True)
    return text.set(size == 0, None) if size.min() == 0 else text


def unread(text: pl.Series, values: pl.Series) -> pl.Series:
    """The positions of cells that are neither a value nor a gap."""
    failed = (values.is_null() & text.is_not_null()).arg_true()
    return failed.filter(~text.gather(failed).str.contains(GAP)) if len(failed) else failed


def parse_numbers(text: pl.Series, decimal: str) -> pl.Series:
    if decimal == ".":
        plain = text.cast(pl.Float64, strict=False)
        if not len(unread(text, plain)):
            return plain
    text = text.str.normalize("NFKC").str.replace(r"[\u2212\u2013]", "-")
    # A currency or percent sign belongs to the number only if the whole column has the same one.
    signs = text.filter(~text.str.contains(GAP)).str.extract(r"([\p{Sc}%])").unique()
    sign = signs[0] if len(signs) == 1 else None
    if sign:
        text = text.str.replace(rf" *{re.escape(sign)} *", "")
    text = text.str.replace(r"^\(([\d.,' ]+)\)$|^([\d.,' ]+)-$", "-${1}${2}")
    mark = _GROUP_MARKS[decimal]
    # Groups of two before the last are the Indian way.
    groups = rf"[1-9]\d{{0,2}}(?:{mark}\d{{3}})+|[1-9]\d?(?:,\d\d)+{mark}\d{{3}}"
    grouped = text.str.contains(rf"^[-+]?(?:{groups})(?:[{decimal}]\d*)?$")
    text = text.str.replace_all(mark, "").zip_with(grouped, text)
    if decimal == ",":
        text = text.str.replace_many([",", "."], [".", ","])
    values = text.cast(pl.Float64, strict=False)
    return values / 100 if sign == "%" else values


def parse_booleans(text: pl.Series) -> pl.Series:
    truths = {"true": True, "false": False}
    return text.str.to_lowercase().replace_strict(truths, default=None, return_dtype=pl.Boolean)


def _timestamps(cells: pl.Expr, pattern: str) -> pl.Expr:
    moment = cells.str.to_datetime(pattern, strict=False, time_unit="us").dt.replace_time_zone(None)
    # %Y would take the 03 of 03/01/24 for a year.
    return pl.when(moment.dt.year() > 99).then(moment).alias(pattern)


def parse_dates(text: pl.Series, day_first: bool) -> pl.Series:
    """Moments in UTC. A time of day alone falls on the first day of 1970."""
    values = pl.repeat(None, len(text), dtype=pl.Datetime("us"), eager=True)
    shapes = r"\d[./-]\d+[./-]\d|\d:\d\d|\d年|\d[ -]\p{L}{3,}[ -]\d\d|\p{L}{3} \d\d?,? \d{4}"
    if not text.str.contains(shapes).any():
        return values
    text = text.str.replace(r"(\d)(?:T|, )(\d\d?:)", "$1 $2").str.replace(" UTC$", "")
    text = text.str.replace(r"^(\d\d?:)", "1970-01-01 $1")
    order = "%d{0}%m{0}{1}" if day_first else "%m{0}%d{0}{1}"
    days = _OTHER_DAYS + [order.format(*parts) for parts in itertools.product("/.-", ("%y", "%Y"))]
    cell = pl.col("cell")
    readings = [_timestamps(cell, day + time) for day, time in itertools.product(days, _TIMES)]
    while len(left := unread(text, values)):
        # Only the patterns that suit a few unread cells are run on the whole column.
        trial = (
            text.gather(left.sample(min(len(left), 50), seed=0)).to_frame("cell").select(readings)
        )
        suited = [_timestamps(cell, found.name) for found in trial if found.count()]
        if not suited:
            break
        values = values.fill_null(text.to_frame("cell").select(pl.coalesce(suited)).to_series())
    return values
