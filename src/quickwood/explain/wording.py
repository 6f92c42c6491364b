"""Numbers, cells and names as short text."""

import math
from collections.abc import Iterable

import numpy as np

from quickwood.data.schema import Column


def exact(number: float) -> str:
    """The shortest text that reads back as the same number."""
    return repr(float(number)).removesuffix(".0")


def rounded(number: float, digits: int = 4) -> str:
    """At least `digits` significant digits, and all of those before the point."""
    if 10 ** (digits - 1) <= abs(number) < 1e15:
        return f"{number:,.0f}"
    return f"{number:z{',' * int(abs(number) >= 10_000)}.{digits}g}"


def running_sum(start: float, steps: Iterable[float]) -> list[str]:
    """The start, the signed steps and their total, all to the same decimal place."""
    steps = list(steps)
    largest = max(map(abs, steps)) or abs(start) or 1
    decimals = max(0, 3 - math.floor(math.log10(largest)))
    style = f"z,.{decimals}f" if decimals <= 10 else ".4g"
    return [
        f"{start:{style}}",
        *(f"{step:+{style}}" for step in steps),
        f"{start + sum(steps):{style}}",
    ]


def one_line(text: object, width: int | None = None) -> str:
    """Control characters are spelled out, so that they cannot move the cursor or break markup."""
    line = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text)) or '""'
    return line if width is None or len(line) <= width else line[: width - 1] + "…"


def date_text(microseconds: float) -> str:
    moment = np.datetime64(math.floor(microseconds), "us")
    return str(np.datetime_as_string(moment, unit="auto")).replace("T", " ")


def cell_text(column: Column, value: float, width: int | None = None) -> str:
    """An encoded cell as the user's own value."""
    if math.isnan(value):
        return "missing or rare" if column.kind == "category" else "missing"
    if column.is_coded:
        return one_line(column.levels[int(value)], width)
    return date_text(value) if column.kind == "date" and abs(value) < 2**63 else rounded(value, 6)
