"""Which sections a report has, and in what order, for each task."""

from collections.abc import Callable

from quickwood.explain.report import (
    amounts,
    classes,
    columns,
    dates,
    intervals,
    numbers,
    ranking,
    rows,
    survival,
    thresholds,
)
from quickwood.explain.report.parts import Section
from quickwood.explain.report.study import Study

# It gives None where its section does not apply.
SectionMaker = Callable[[Study], Section | None]

_SUPERVISED: list[SectionMaker] = [
    dates.over_time,
    dates.drift,
    columns.importance,
    columns.dependence,
    columns.pairs,
    rows.worst,
    rows.summary,
]
# These need no error for each row.
_ORDERED: list[SectionMaker] = [
    dates.drift,
    columns.importance,
    columns.dependence,
    columns.pairs,
    rows.summary,
]
# By the names in `model.tasks.TASKS`.
SECTIONS: dict[str, list[SectionMaker]] = {
    "classification": [classes.scores, thresholds.choice, *_SUPERVISED],
    "ranking": [ranking.scores, ranking.worst, *_ORDERED],
    "survival": [survival.scores, *_ORDERED],
    "regression": [
        numbers.scores,
        intervals.coverage,
        amounts.actual_against_expected,
        *_SUPERVISED,
    ],
}
