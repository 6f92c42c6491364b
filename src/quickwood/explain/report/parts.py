"""What a report is made of. All text is plain: the page escapes it."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from matplotlib.axes import Axes


class Score(NamedTuple):
    """One figure in large print."""

    name: str
    value: str
    note: str  # What to compare it with.


class Chart(NamedTuple):
    """Users' text must go through `plots.figures.literal` before it is drawn."""

    title: str
    caption: str
    draw: Callable[[Axes], object]
    height: float = 3.8  # Inches.


class Listing(NamedTuple):
    """A table of text. One with a title sits among the charts; any other has the page's width."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    title: str = ""
    caption: str = ""


class Section(NamedTuple):
    """A heading and its contents, which are shown in this order."""

    title: str
    paragraphs: Sequence[str] = ()
    scores: Sequence[Score] = ()
    charts: Sequence[Chart] = ()
    listings: Sequence[Listing] = ()


def percent(share: float) -> str:
    return "none" if math.isnan(share) else f"{share:.1%}"


def capitalised(text: str) -> str:
    return text[0].upper() + text[1:]
