"""The hour, weekday and other parts of a date, on the clock of the column's own time zone."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from quickwood.data.cells import count_below
from quickwood.data.schema import Column
from quickwood.features.feature import ColumnFeature, ReadArray
from quickwood.features.zones import offset_table
from quickwood.runtime.arrays import Floats, Int64s
from quickwood.runtime.cached import cached_property
from quickwood.runtime.jit import inline, kernel

if TYPE_CHECKING:
    from quickwood.model.onnx.graph import Graph

HOUR, DAY = 3600, 86_400
# Each part, and the span of seconds above which it says more than the date itself does.
# `hour` has the minutes as its fraction, and Monday's `weekday` is 0. `day_of_year` counts as in a
# leap year, so that a holiday has the same number in every year.
PARTS = {
    "minute": 2 * HOUR, "hour": DAY, "weekday": 7 * DAY, "day": 45 * DAY,
    "day_of_year": 366 * DAY, "month": 366 * DAY,
}  # fmt: skip
_LATEST = 2.0**62  # In microseconds. A date beyond it, or an infinite one, has no parts.
_LONGEST_OFFSET = DAY
_CYCLE_DAYS = 146_097  # Of 400 years, after which the calendar repeats.
_DAYS_TO_1970 = 719_468  # From 1 March of the year 0.


@inline
def _calendar_parts(seconds: Any) -> tuple[Any, Any, Any, Any, Any, Any]:
    """The `PARTS` of a local time, with the hour in minutes.

    It uses only whole-number arithmetic, so that it serves a kernel and an ONNX graph alike. Years
    start in March here, which puts the leap day last and gives the months a regular pattern.
    """
    minutes, days = seconds % DAY // 60, seconds // DAY
    in_cycle = (days + _DAYS_TO_1970) % _CYCLE_DAYS
    year = (in_cycle - in_cycle // 1460 + in_cycle // 36_524 - in_cycle // 146_096) // 365
    since_march = in_cycle - (year * 365 + year // 4 - year // 100)
    months = (since_march * 5 + 2) // 153
    day = since_march - (months * 153 + 2) // 5 + 1
    weekday, day_of_year = (days + 3) % 7, (since_march + 60) % 366 + 1
    return minutes % 60, minutes, weekday, day, day_of_year, (months + 2) % 12 + 1


@kernel
def _fill_parts(
    dates: Floats, changes: Int64s, offsets: Int64s, parts: Int64s, out: Floats
) -> None:
    for row in range(len(dates)):
        is_known = abs(dates[row]) < _LATEST
        seconds: Any = np.int64(dates[row]) // 1_000_000 if is_known else 0
        found = _calendar_parts(seconds + offsets[count_below(changes, seconds + 1)])
        for index in range(len(parts)):
            value = found[parts[index]] / (60.0 if parts[index] == 1 else 1.0)
            out[index * len(dates) + row] = value if is_known else np.nan


@dataclasses.dataclass(frozen=True, eq=False)
class Calendar(ColumnFeature):
    """Some `PARTS` of one date column."""

    kind = "calendar"

    parts: tuple[str, ...]
    changes: Int64s  # These two are the zone's `offset_table`.
    offsets: Int64s

    @property
    def width(self) -> int:
        return len(self.parts)

    def names(self, sources: Sequence[str], number_text: Callable[[float], str]) -> list[str]:
        return [f"{part}({sources[0]})" for part in self.parts]

    def state(self) -> dict[str, Any]:
        return {"parts": list(self.parts), "changes": self.changes, "offsets": self.offsets}

    @classmethod
    def from_state(cls, sources: tuple[int, ...], state: dict[str, Any], read: ReadArray) -> Self:
        changes, offsets = read(state["changes"], np.int64), read(state["offsets"], np.int64)
        return cls(sources, tuple(state["parts"]), changes, offsets)

    def problem(self, sources: Sequence[Column]) -> str | None:
        if [source.kind for source in sources] != ["date"]:
            return "calendar parts are not made from one date column"
        if not self.parts or list(self.parts) != [part for part in PARTS if part in self.parts]:
            return "a calendar part is unknown"
        is_sound = (
            len(self.offsets) == len(self.changes) + 1
            and (self.changes[1:] > self.changes[:-1]).all()
            and -_LONGEST_OFFSET <= self.offsets.min() <= self.offsets.max() <= _LONGEST_OFFSET
        )
        return None if is_sound else "a time zone's offsets are not valid"

    @cached_property
    def _arguments(self) -> tuple[Int64s, Int64s, Int64s]:
        numbers = np.array([list(PARTS).index(part) for part in self.parts], np.int64)
        return np.array(self.changes), np.array(self.offsets), numbers

    def compute(self, sources: Sequence[Any], n_threads: int) -> Floats:
        out = np.empty((len(self.parts), len(sources[0])))
        _fill_parts(np.array(sources[0], np.float64), *self._arguments, out)
        return out

    def to_onnx(self, graph: "Graph", sources: Sequence[str]) -> list[str]:
        from quickwood.features.onnx_integers import Integers

        is_known = graph.add("Less", graph.add("Abs", sources[0]), _LATEST)
        known = graph.cast(graph.add("Where", is_known, sources[0], 0.0), np.int64)
        seconds = Integers(graph, known) // 1_000_000
        found = _calendar_parts(seconds + seconds.step_function(self.changes, self.offsets))
        columns = []
        for part, whole in zip(PARTS, found, strict=True):
            if part in self.parts:
                value = graph.cast(whole.name, np.float64)
                value = graph.add("Div", value, 60.0) if part == "hour" else value
                columns.append(graph.add("Where", is_known, value, np.nan))
        return columns


def date_extent(column: Column, dates: Floats) -> Floats:
    """Two rows: the lowest and the highest of the seconds since 1970, and then of each part.

    The extent of a whole table is the lowest and highest of its partitions' extents.
    """
    dates = dates[np.abs(dates) < _LATEST]
    parts = Calendar((0,), tuple(PARTS), *offset_table(column.zone)).compute([dates], 1)
    ends = [
        (values.min(initial=np.inf), values.max(initial=-np.inf))
        for values in (dates / 1e6, *parts)
    ]
    return np.array(ends).T


def choose_calendar(source: int, column: Column, extent: Floats) -> Calendar | None:
    """The parts that vary and that come round again within the span of the dates."""
    (start, *lowest), (end, *highest) = extent
    ranges = dict(zip(PARTS, zip(lowest, highest, strict=True), strict=True))
    parts = [p for p, (low, high) in ranges.items() if low < high and end - start > PARTS[p]]
    first_day, last_day = ranges["day"]
    # Dates that stand for months fall on any weekday, and that means nothing.
    if "hour" not in parts and (first_day == last_day or first_day >= 28):
        parts = [part for part in parts if part == "month"]
    return Calendar((source,), tuple(parts), *offset_table(column.zone)) if parts else None
