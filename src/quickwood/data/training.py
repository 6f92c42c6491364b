"""Decides which rows and which kinds of column make the training table."""

import contextlib
import datetime
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from quickwood.data import labels
from quickwood.data.copies import find_copies
from quickwood.data.dates import DAY_FIRST, MONTH_FIRST, offset_name, plain_dates, two_ways
from quickwood.data.encoders import numbers_among_gaps
from quickwood.data.free_text import is_like_text
from quickwood.data.limits import MAX_CATEGORIES, MAX_COLUMNS, MAX_ROWS, check_limit
from quickwood.data.pairing import refuse_reordered
from quickwood.data.row_labels import row_label_columns
from quickwood.data.schema import (
    Column,
    Schema,
    blaming,
    default_names,
    look_up,
    reading_threads,
    refuse_repeated,
    stack_columns,
)
from quickwood.data.tables import Table, open_table
from quickwood.data.values import Kind, Values, as_level, codes_in
from quickwood.runtime.arrays import Array, Floats, Ints, Matrix
from quickwood.runtime.threads import run_tasks

_FEW_LEVELS, _MANY_LEVELS = 10, 64
_LONGEST_PREFIX = 40
UNSETTLED = "unsettled"  # The spelling of dates that read two ways; never in a finished schema.


class TrainingTable(NamedTuple):
    """The rows that have weight. `targets` is a new C-contiguous array."""

    schema: Schema
    matrix: Matrix
    targets: Floats  # Shape (rows, targets): numbers or class numbers.
    weights: Floats  # Positive, with the class weights applied. A broadcast 1 if none is given.
    classes: tuple[Array, ...]  # Of each target, dropped rows included. Empty for regression.
    kept: Ints | None  # Where the rows are in the caller's table; None if none was dropped.
    n_given_rows: int
    source: Table | None = None  # The rows that had weight, as the caller gave them.
    free_text: Collection[str] = ()  # The names of the columns that `is_like_text`.
    # Where features learn the target, `relearn(rows, learned)` gives their columns, by number, for
    # `rows` if only those marked `learned` are learned from. Rows are numbered as in `kept`.
    relearn: Callable[[Ints, Array], dict[int, Array]] | None = None

    @property
    def output_sizes(self) -> tuple[int, ...]:
        return tuple(map(len, self.classes))

    @property
    def given_rows(self) -> Ints:
        """Where each row is in the caller's table."""
        return np.arange(len(self.weights)) if self.kept is None else self.kept


def training_table(
    X: Any,
    y: Any,
    sample_weight: Any = None,
    *,
    classify: bool,
    categorical_features: Any = None,
    class_weight: Any = None,
    min_category_rows: int = 2,
    multi_output: bool = False,
    n_jobs: int | None = None,
    schema: Schema | None = None,
    classes: Sequence[Array] = (),
    left_out: Collection[int] = (),
) -> TrainingTable:
    """Check and encode the arguments of `fit`.

    Give `schema` and `classes` to read more data for a fitted model: a warm start or a
    validation set. `left_out` are positions of named columns that a new schema must not have.
    """
    refuse_reordered(X=X, y=y, sample_weight=sample_weight)
    table = open_table(X)
    n_rows = check_shape(*table.shape)
    weights = labels.read_weights(sample_weight, n_rows)
    columns = labels.target_columns(y, n_rows, multi_output)
    if classes and len(classes) != len(columns):
        raise ValueError(f"y has {len(columns)} targets, but the model has {len(classes)}")
    counted = _counted_rows(weights)
    targets, found = np.empty((n_rows, len(columns))), []
    for index, column in enumerate(columns):
        if classify:
            known = classes[index] if classes else None
            targets[:, index], column_classes = labels.read_labels(column, counted, known)
            if known is None:
                labels.refuse_ids(column_classes, n_rows)
            found.append(column_classes)
        else:
            targets[:, index] = labels.read_target(column, counted)
    if class_weight is not None:
        weights = labels.class_weighted(weights, class_weight, targets, found)
        counted = _counted_rows(weights)
    kept = None if counted.all() else np.flatnonzero(counted)
    if kept is not None:
        table, targets, weights = table.take(kept), targets[kept], weights[kept]
    free_text: Collection[str] = ()
    if schema is None:
        options = categorical_features, min_category_rows, n_jobs, left_out
        schema, matrix, free_text = fit_schema(table, *options)
        originals = _rows_that_decide_levels(schema, matrix, targets, min_category_rows)
        if originals is not None:
            schema = fit_schema(table.take(originals), *options)[0]
            matrix = schema.encode(table, n_jobs)
    else:
        matrix = schema.encode(table, n_jobs)
    return TrainingTable(
        schema, matrix, targets, weights, tuple(found), kept, n_rows, table, free_text
    )


def columns_of_many_levels(schema: Schema, n_rows: int, min_rows: int) -> Ints:
    """The columns in which copies of rows could keep an id from being rare."""
    # A few levels are not ids: a small table may repeat by nature, and must keep them.
    fewest = min(_MANY_LEVELS, max(_FEW_LEVELS, n_rows // 100))
    return np.flatnonzero((schema.n_levels > fewest) & (min_rows > 1))


def _rows_that_decide_levels(
    schema: Schema, matrix: Matrix, targets: Floats, min_rows: int
) -> Ints | None:
    """The rows that are not copies, if only copies keep some category from being rare.

    Otherwise a doubled table would make a category of every id, and trees would memorise them.
    """
    columns = columns_of_many_levels(schema, len(targets), min_rows)
    if not len(columns) or (firsts := find_copies(matrix, targets)) is None:
        return None
    originals = np.flatnonzero(firsts == np.arange(len(firsts)))
    for column in columns:
        codes = matrix[originals, column]
        if (np.bincount(codes[codes >= 0].astype(np.intp)) < min_rows).any():
            return originals
    return None


def check_shape(n_rows: int, n_columns: int) -> int:
    for count, what in ((n_rows, "sample(s)"), (n_columns, "feature(s)")):
        if count == 0:
            raise ValueError(
                f"The table is empty: found 0 {what} (shape=({n_rows}, {n_columns})) "
                "while a minimum of 1 is required."
            )
    check_limit(n_rows, MAX_ROWS, "rows")
    check_limit(n_columns, MAX_COLUMNS, "columns")
    return n_rows


def _counted_rows(weights: Floats) -> Array:
    counted = weights > 0
    if not counted.any():
        raise ValueError("Every row has a weight of zero, so there is nothing to fit")
    return counted


def fit_schema(
    table: Table,
    categorical_features: Any,
    min_category_rows: int,
    n_jobs: int | None,
    left_out: Collection[int] = (),
    *,
    as_given: bool = False,
) -> tuple[Schema, Matrix, set[str]]:
    """The table's columns, their values, and the names of those that are like free text.

    `as_given` keeps row labels, and dates as text.
    """
    n_rows, n_columns = table.shape
    given_names = table.names()
    refuse_repeated(given_names or [])
    declared = declared_columns(categorical_features, given_names, n_columns)
    left_out = {*left_out, *(() if as_given else row_label_columns(table, given_names))}
    if not (declared or left_out) and (matrix := table.matrix()) is not None:
        return Schema.numeric(n_columns, given_names), matrix, set()
    names = given_names or default_names(n_columns)
    positions = [position for position in range(n_columns) if position not in left_out]
    free_text: set[str] = set()

    def fit_column(position: int, usual_order: str = "") -> tuple[Column, Array]:
        name, is_declared = names[position], position in declared
        with blaming(name):
            values = table.values(position, is_declared)
            if values.all_missing():
                return Column(name, "category"), np.full(n_rows, np.nan, np.float32)
            if not values.is_coded:
                return Column(name, values.kind, zone=zone_of(table, position, values)), values.data
            counts, levels = level_counts(values), values.levels
            stays_text = as_given or is_declared or table.is_categorical(position)
            is_text = values.kind == "category" and not stays_text
            if is_text and (parsed := parsed_column(name, levels, counts, usual_order)):
                return parsed[0], look_up(parsed[1], values, np.float64)
            if values.kind == "category" and is_like_text(levels, counts):
                free_text.add(name)
            column, codes = coded_column(
                name, values.kind, levels, counts, min_category_rows, is_declared
            )
            return column, look_up(codes, values, np.float32)

    n_threads = reading_threads(n_rows, n_jobs)
    fitted = run_tasks(lambda index, _: fit_column(positions[index]), len(positions), n_threads)
    for index, (column, _) in enumerate(fitted):
        if column.spelling == UNSETTLED:
            fitted[index] = fit_column(positions[index], shown_order(c for c, _ in fitted))
    columns, data = zip(*fitted, strict=True)
    matrix = stack_columns(list(data), n_threads)
    return Schema(columns, given_names is not None), matrix, free_text


def zone_of(table: Table, position: int, values: Values) -> str:
    """The time zone of a column of dates, if it has one."""
    if values.kind != "date":
        return ""
    # The date nearest to 1970 is the likeliest to be within the range of Python's dates.
    (value,) = table.take(np.array([np.nanargmin(np.abs(values.data))])).items(position)
    if (zone := getattr(value, "tzinfo", None)) is None:
        return ""
    name = getattr(zone, "key", None) or getattr(zone, "zone", None)  # In zoneinfo and in pytz.
    return name or offset_name(value.utcoffset() // datetime.timedelta(minutes=1))


def parsed_column(
    name: str, levels: Sequence[Any] | Array, counts: Ints, usual_order: str = ""
) -> tuple[Column, Floats] | None:
    """The column and each level's value, if the levels are text that is plainly dates or numbers.

    If dates do not show whether the day or the month is first, the spelling is `UNSETTLED`. Call
    again then, with the table's `shown_order`.
    """
    with contextlib.suppress(TypeError):  # Raised by a level that is not text.
        if all(map(str.isdecimal, levels)):
            return None  # Ids, which can be very many.
    if (numbers := numbers_among_gaps(levels)) is not None:
        return Column(name, "number", (), "."), numbers
    dates = plain_dates(levels, counts, usual_order)
    if dates is None:
        return None
    if dates.doubt is not None and usual_order:
        raise ValueError(
            f"{two_ways(levels[dates.doubt])}, and no date in the table shows which. Convert the "
            "column, as with pd.to_datetime(column, dayfirst=True), or list it in "
            "categorical_features"
        )
    spelling = dates.order if dates.doubt is None else UNSETTLED
    return Column(name, "date", (), spelling, dates.zone), dates.moments


def shown_order(columns: Iterable[Column]) -> str:
    """The order of day and month on which a table's dates agree, or else `UNSETTLED`."""
    orders = {column.spelling for column in columns} & {DAY_FIRST, MONTH_FIRST}
    return orders.pop() if len(orders) == 1 else UNSETTLED


def declared_columns(
    given: Any, names: list[str] | None, n_columns: int, parameter: str = "categorical_features"
) -> set[int]:
    """The positions that the parameter marks, by name, position or mask."""
    if given is None or (isinstance(given, str) and given == "from_dtype"):
        return set()
    marks = np.atleast_1d(np.asarray(given, dtype=object)).tolist()
    if marks and all(isinstance(mark, bool | np.bool_) for mark in marks):
        if len(marks) != n_columns:
            raise ValueError(
                f"{parameter} is a mask of {len(marks)}, but X has {n_columns} columns"
            )
        return set(np.flatnonzero(marks).tolist())
    position: dict[Any, int] = {name: index for index, name in enumerate(names or [])}
    position.update({index: index for index in range(n_columns)})
    if unknown := [mark for mark in marks if mark not in position]:
        raise ValueError(f"{parameter} has {unknown[0]!r}, which is not a column of X")
    return {position[mark] for mark in marks}


def level_counts(values: Values) -> Ints:
    return np.bincount(np.add(values.data, 1, dtype=np.intp), minlength=len(values.levels) + 1)[1:]


def coded_column(
    name: str, kind: Kind, given: Sequence[Any] | Array, counts: Ints, min_rows: int, declared: bool
) -> tuple[Column, Floats]:
    """The column whose `given` levels have these counts of rows, and the code of each level."""
    # Levels with too few rows to estimate are pooled as missing.
    is_kept, types = (counts >= min_rows) | (kind == "ordered"), set(map(type, given))
    if kind == "category" and str in types and len(types) > 1:
        is_kept[_one_level_of_each_sort(given, declared)] = True
    found = list(itertools.compress(given, is_kept.tolist()))
    check_limit(len(found), MAX_CATEGORIES, "categories")
    codes = np.full(len(given), np.nan)
    if kind == "category" and types == {str}:
        levels, codes[is_kept] = _sorted_text(found)
    else:
        found = list(map(as_level, found))
        levels = [level for level in dict.fromkeys(found) if level is not None]
        if kind == "category":
            levels.sort(key=lambda level: (isinstance(level, str), level))
        codes[is_kept] = codes_in(dict(zip(levels, itertools.count())), found)
    return Column(name, kind, tuple(levels)), codes


def _rough_order(text: list[str]) -> Ints:
    """By the first eight characters that differ. Python then sorts the rest in about one pass."""
    sample = text[:: 1 + len(text) // 100]
    pairs = zip(min(sample)[:_LONGEST_PREFIX], max(sample), strict=False)
    start = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
    characters = np.array(text, f"U{start + 8}").view(np.uint32).reshape(-1, start + 8)
    return np.argsort(characters[:, start:].clip(max=255).astype(np.uint8).view(">u8").ravel())


def _sorted_text(text: list[str]) -> tuple[list[Any], Ints]:
    """The distinct strings in order, and each string's place among them, without hashing any."""
    rough = _rough_order(text).tolist() if len(text) > 1000 else range(len(text))
    order = np.fromiter(sorted(rough, key=text.__getitem__), np.intp, len(text))
    ordered, places = np.fromiter(text, object, len(text))[order], np.empty_like(order)
    is_new = np.ones(len(text), bool)
    is_new[1:] = ordered[1:] != ordered[:-1]  # An Arrow dictionary may repeat a value.
    places[order] = np.cumsum(is_new) - 1
    return ordered[is_new].tolist(), places


def _one_level_of_each_sort(levels: Sequence[Any] | Array, declared: bool) -> list[int]:
    """Pick a text and a number from a column of both, so that neither sort is refused later."""
    plain = [(as_level(level), index) for index, level in enumerate(levels)]
    text = [pair for pair in plain if isinstance(pair[0], str)]
    numbers = [pair for pair in plain if isinstance(pair[0], int | float)]
    fractions = [level for level, _ in numbers if isinstance(level, float)]
    if fractions and not declared:
        raise ValueError(
            f"it mixes numbers, such as {fractions[0]}, with text, such as {text[0][0]!r}. "
            "Make the text missing, or list the column in categorical_features"
        )
    return [min(text)[1], min(numbers)[1]] if numbers else []
