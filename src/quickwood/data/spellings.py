"""The ways in which numbers, truth values and gaps are written as text.

Each parser takes a Polars series of trimmed text and gives null for a cell that it cannot read.
"""

from __future__ import annotations

import re
import unicodedata
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import polars as pl

MOSTLY = 0.95  # With this share of one kind, a column's other cells are taken for mistakes.
TRUTHS = {"true": True, "false": False}
TRIMMED = "trimmed"  # The spelling of categories that the command line tidied.
SPACES = " \t\n\r\x00\x1a\xa0\u2009\u200b\u202f\u3000\ufeff"
# Words that mean "no value" and little else, and spreadsheets' errors in any language.
ABSENT = r"n/?a|n\.a\.?|nan|nat|null|<na>|\\n|\?|#n/a|#nv|#[\w/]+[!?]|#{3,}"
# In a column of numbers or dates these are gaps too.
GAP = rf"(?i)^(?:{ABSENT}|none|nil|missing|\.|[-\u2013\u2014]+)$"

_GROUP_MARKS = {".": "[, '\u2019]", ",": "[. '\u2019]"}
_QUOTED = r"^'([^\n]*)'$"


def tidy(text: str) -> str:
    """Text without surrounding space and single quotes, with one form of accents and spaces."""
    text = text.strip(SPACES)
    if text[:1] == "'" and (quoted := re.match(_QUOTED, text)):
        text = quoted[1].strip(SPACES)
    return text if text.isascii() else unicodedata.normalize("NFC", text).replace("\xa0", " ")


def trimmed(cells: pl.Series) -> pl.Series:
    """`tidy` for a whole column. Null if empty."""
    text = cells.cast(str).str.strip_chars(SPACES)
    if text.str.starts_with("'").any():
        text = text.str.replace(_QUOTED, "${1}").str.strip_chars(SPACES)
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
        plain = text.cast(float, strict=False)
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
    values = text.cast(float, strict=False)
    return values / 100 if sign == "%" else values


def parse_booleans(text: pl.Series) -> pl.Series:
    return text.str.to_lowercase().replace_strict(TRUTHS, default=None).cast(bool)
