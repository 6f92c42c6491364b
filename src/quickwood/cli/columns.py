"""Decides what kind each column of a file is, and checks those that have a role."""

import collections
from collections.abc import Callable, Collection

import polars as pl

from quickwood.cli.tables.cells import Cells, Reading
from quickwood.cli.tables.table import spelling
from quickwood.data import spellings

MOST_WHOLE_CLASSES = 20
SAMPLE_CELLS = 1000
_AS_TEXT = ", or --categorical {} if the column is text"


def _best_reading(cells: Cells) -> Reading | None:
    """The column as the kind that at least half of it is, if there is one."""
    sample = cells
    if len(cells.raw) > SAMPLE_CELLS:  # Spares a long column of text three full parses.
        filled = cells.text.is_not_null().arg_true()
        rows = filled.sample(min(len(filled), SAMPLE_CELLS), seed=0)
        sample = Cells(cells.name, cells.raw[rows], cells.lines[rows], cells.conventions)
    kinds: list[Callable[[Cells], Reading]] = [Cells.dates]
    if not cells.conventions.table.declares_text:
        kinds = [Cells.numbers, Cells.dates, Cells.booleans]
    elif cells.raw.dtype == pl.Categorical:
        return None
    for read in kinds:
        trial = read(sample)
        if trial.share >= 0.5 or not len(trial.unread):
            reading = trial if sample is cells else read(cells)
            if reading.share >= 0.5:
                return reading
    return None


def as_categories(cells: Cells, notes: list[str]) -> pl.Series:
    """The column as categories, with a word on any that look like slips."""
    distinct = cells.distinct
    if len(distinct) > 5 and distinct.str.contains(r"^[-+]?[\d.,]+ ?[\p{L}°/]+$").all():
        notes.append(f"{cells.name} is text, as its numbers have units, such as {distinct.min()!r}")
    alike = collections.defaultdict(list)
    for level in sorted(distinct) if len(distinct) <= SAMPLE_CELLS else []:
        if len(level) > 1 and not any(map(str.isdigit, level)):
            alike[spelling(level.rstrip("."))].append(level)
    if pair := next((levels for key, levels in alike.items() if key and len(levels) > 1), None):
        rarest = min(pair, key=lambda level: (cells.text == level).sum())
        pair.remove(rarest)
        where = cells.cite((cells.text == rarest).arg_true()[0])
        notes.append(f"in {cells.name}, {where} and {pair[0]!r} count as different values")
    return cells.text


def typed(cells: Cells, notes: list[str]) -> pl.Series:
    """The column as numbers, dates, booleans or text."""
    dtype = cells.raw.dtype
    if dtype.is_numeric():
        return cells.numbers().values
    if dtype.is_temporal() or dtype == pl.Boolean:
        return cells.raw
    if dtype == pl.Enum:
        return cells.raw.set(cells.text.is_null(), None)  # Keeps the order of its levels.
    reading = _best_reading(cells)
    if reading and reading.share >= spellings.MOSTLY:
        return cells.accept(reading, _AS_TEXT.format(repr(cells.name)))
    if reading:
        notes.append(
            f"{cells.name} is text: only {int(100 * reading.share)}% of its cells are "
            f"{reading.kind}, and {cells.cite(reading.unread[0])} is not"
        )
    # The library leaves a categorical column alone, where it would read text as dates.
    is_categorical = reading or dtype == pl.Categorical
    return as_categories(cells, notes).cast(pl.Categorical if is_categorical else pl.String)


def kind_of(values: pl.Series) -> str:
    if values.dtype == pl.Boolean:
        return "boolean"
    return (
        "number" if values.dtype.is_numeric() else "date" if values.dtype.is_temporal() else "text"
    )


def read_labels(cells: Cells, task: str | None, as_text: bool, notes: list[str]) -> pl.Series:
    """The target, which is Float64 just when the task is regression or ranking."""
    if task in ("regression", "ranking"):
        if as_text:
            raise ValueError(f"the target {cells.name!r} cannot be --categorical in a {task}")
        return numeric_labels(cells, task)
    values = cells.text if as_text else typed(cells, notes)
    if values.dtype.is_temporal() and task is None:
        raise ValueError(
            f"the target {cells.name!r} holds dates; pass --task classification if they are classes"
        )
    if values.dtype == pl.Float64:
        distinct = values.drop_nulls().unique()
        is_whole = ((distinct == distinct.round()) & (distinct.abs() < 2**53)).all()
        if task is None and not (is_whole and len(distinct) <= MOST_WHOLE_CLASSES):
            return values
        if is_whole and not cells.distinct.str.contains(r"^0\d").any():
            return values.cast(pl.Int64)
        return cells.text.set(values.is_null(), None)
    if values.dtype == pl.Boolean:
        return values
    distinct = cells.distinct
    absent = distinct.filter(distinct.str.contains(rf"(?i)^(?:{spellings.ABSENT})$"))
    if len(absent) and not as_text and not cells.conventions.table.declares_text:
        cells.refuse(
            cells.text.is_in(absent.to_list()).arg_true()[0],
            "may be a class or a gap; pass --na with that text to skip such rows, "
            f"or --categorical {cells.name!r} to keep them",
        )
    if task is None and len(distinct) > max(MOST_WHOLE_CLASSES, cells.text.count() / 2):
        raise ValueError(
            f"the target {cells.name!r} is text with {len(distinct):,} different values; "
            "pass --task regression to see which are not numbers, or --task classification"
        )
    return cells.text


def complete(cells: Cells, values: pl.Series, role: str) -> pl.Series:
    if values.has_nulls():
        cells.refuse(values.is_null().arg_true()[0], f"is missing, but each row needs its {role}")
    return values


def finite(cells: Cells, values: pl.Series) -> pl.Series:
    if values.dtype.is_float() and values.is_infinite().any():
        cells.refuse(values.is_infinite().arg_true()[0], "is not a finite number")
    return values


def read_amounts(cells: Cells, role: str) -> pl.Series:
    """A number for every row, as its "weight", "exposure" or "offset"."""
    amounts = finite(cells, complete(cells, cells.accept(cells.numbers()), role))
    if role != "offset" and (amounts < 0).any():
        cells.refuse((amounts < 0).arg_true()[0], f"is a negative {role}")
    return amounts


def read_weights(cells: Cells) -> pl.Series:
    return read_amounts(cells, "weight")


def _numbers_or_truths(cells: Cells) -> pl.Series:
    """Grades or events, of which a column of true and false gives 1 and 0."""
    is_true_or_false = cells.raw.dtype == pl.Boolean or (
        cells.numbers().share < 0.5 and cells.booleans().share >= 0.5
    )
    return cells.accept(cells.booleans() if is_true_or_false else cells.numbers()).cast(pl.Float64)


def numeric_labels(cells: Cells, task: str) -> pl.Series:
    """The target of a task that has no classes."""
    return _numbers_or_truths(cells) if task == "ranking" else cells.accept(cells.numbers())


def read_context(task: str, cells: Cells, target: Cells, labels: pl.Series) -> pl.Series:
    """Each row's query as text, or its event as 0 or 1. The `labels` are grades or durations."""
    if (labels < 0).any():
        what = "grade" if task == "ranking" else "duration"
        target.refuse((labels < 0).arg_true()[0], f"is a negative {what}")
    if task == "ranking":
        return complete(cells, cells.text, "query")
    events = complete(cells, _numbers_or_truths(cells), "event")
    if len(others := (~events.is_in([0.0, 1.0])).arg_true()):
        cells.refuse(others[0], "is not an event: give 1 where it was seen, and 0 where censored")
    return events


def read_exposures(cells: Cells, labels: pl.Series) -> pl.Series:
    exposures = read_amounts(cells, "exposure")
    if len(impossible := ((exposures == 0) & (labels > 0)).arg_true()):
        cells.refuse(impossible[0], "is no exposure, yet the row's target is above 0")
    return exposures


def read_times(cells: Cells) -> pl.Series:
    values = typed(cells, [])
    if kind_of(values) == "text":
        values = cells.accept(cells.dates())
    return complete(cells, values, "time").to_physical()


def read_several_labels(
    columns: list[Cells], task: str | None, as_text: Collection[str], notes: list[str]
) -> pl.DataFrame:
    """Several targets: labels if each has two classes, and otherwise numbers."""
    found = [read_labels(cells, task, cells.name in as_text, notes) for cells in columns]
    counts = [values.drop_nulls().n_unique() for values in found]
    if all(values.dtype != pl.Float64 for values in found) and set(counts) == {2}:
        return pl.DataFrame({cells.name: own for cells, own in zip(columns, found, strict=True)})
    if task == "classification" or not all(values.dtype.is_numeric() for values in found):
        sizes = ", ".join(f"{c.name!r} has {n:,}" for c, n in zip(columns, counts, strict=True))
        raise ValueError(
            f"several targets must all be numbers, or labels of two classes each; {sizes} values"
        )
    return pl.DataFrame({c.name: finite(c, c.accept(c.numbers())) for c in columns})
