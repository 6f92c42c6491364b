"""Chooses the features of a training table's dates and text, and appends their columns."""

import dataclasses
import functools
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from quickwood.data.schema import Schema, blaming, stack_columns
from quickwood.data.training import TrainingTable, declared_columns
from quickwood.features.calendar import choose_calendar, date_extent
from quickwood.features.elapsed import choose_elapsed
from quickwood.features.feature import ColumnFeature
from quickwood.features.text import Text
from quickwood.features.text_choice import (
    N_FOLDS,
    Texts,
    TextStudy,
    aims_of,
    is_telling,
)
from quickwood.runtime.arrays import Array, Floats, Ints
from quickwood.runtime.threads import thread_count
from quickwood.selection.splits import plan_splits


class Wanted(NamedTuple):
    """Which columns may get features. `dates` and `text` are the estimators' parameters."""

    dates: Any = "auto"
    text: Any = "auto"
    categories: Any = None  # `categorical_features`, which "auto" leaves as they are.
    constrained: Collection[int] = ()  # A part of one of these would break its constraint.
    may_pair: bool = True


def is_automatic(given: Any) -> bool:
    return given is True or given is np.True_ or (isinstance(given, str) and given == "auto")


def _is_list(given: Any) -> bool:
    return not isinstance(given, str | bool | np.bool_)


def _columns(parameter: str, given: Any, schema: Schema, kind: str, wanted: Wanted) -> list[int]:
    """The columns of this kind that the parameter asks for."""
    suitable = [index for index, column in enumerate(schema.columns) if column.kind == kind]
    if is_automatic(given):
        return [index for index in suitable if index not in wanted.constrained]
    if not _is_list(given):
        return []
    names = list(schema.names) if schema.has_names else None
    listed = sorted(declared_columns(given, names, len(schema.columns), parameter))
    for index in listed:
        if index not in suitable:
            holds = "dates" if kind == "date" else "text"
            raise ValueError(
                f"{parameter} has {schema.names[index]!r}, which does not hold {holds}"
            )
        if index in wanted.constrained:
            raise ValueError(
                f"{parameter} has {schema.names[index]!r}, which monotonic_cst has too"
            )
    return listed


def date_columns(schema: Schema, wanted: Wanted) -> list[int]:
    return _columns("date_features", wanted.dates, schema, "date", wanted)


def date_extents(table: TrainingTable, columns: list[int]) -> dict[int, Floats]:
    extents = {}
    for index in columns:
        with blaming(table.schema.names[index]):
            extents[index] = date_extent(table.schema.columns[index], table.matrix[:, index])
    return extents


def date_features(
    schema: Schema, extents: dict[int, Floats], wanted: Wanted
) -> list[ColumnFeature]:
    """Choose the dates' features, from the `date_extent` of each of the `date_columns`."""
    calendars = [choose_calendar(i, schema.columns[i], extent) for i, extent in extents.items()]
    varying = [index for index, extent in extents.items() if extent[0, 0] < extent[1, 0]]
    return [*filter(None, calendars), *choose_elapsed(varying if wanted.may_pair else [])]


def text_candidates(table: TrainingTable, wanted: Wanted) -> list[int]:
    """The columns that get text features if they are listed, or else if they look like text."""
    columns, source = (
        _columns("text_features", wanted.text, table.schema, "category", wanted),
        table.source,
    )
    if not (columns and is_automatic(wanted.text)) or source is None:
        return columns
    declared = declared_columns(wanted.categories, source.names(), source.shape[1])
    positions = table.schema.positions(source)
    return [index for index in columns if positions[index] not in declared]


def read_texts(table: TrainingTable, columns: list[int]) -> dict[int, Texts]:
    """The distinct texts of these columns."""
    found = {}
    if columns and table.source is not None:
        positions = table.schema.positions(table.source)
        for index in columns:
            found[index] = Texts.of(table.source.values(positions[index], True))
    return {index: texts for index, texts in found.items() if texts.distinct}


class TextLearner:
    """Learns the features of a table's text columns, on all its rows or on some."""

    def __init__(
        self, table: TrainingTable, texts: dict[int, Texts], groups: Array | None, n_threads: int
    ) -> None:
        # A text that is too rare for a category has no code, but it does tell rows apart.
        cells = list(table.matrix.T[: len(table.schema.columns)])
        for index, own in texts.items():
            numbers = np.random.default_rng(0).permutation(len(own.distinct) + 1)
            # In order of first use, they would look like time. As whole numbers, they would look
            # like a few codes that repeat by nature, and copies of a row would be parted.
            cells[index] = numbers[own.of_row] + 0.5
        whole = table._replace(matrix=stack_columns(cells, n_threads))
        self._folds = plan_splits(whole, groups=groups).fold_numbers(N_FOLDS, 0)
        self._weights, self._rows = table.weights, table.given_rows
        self._aims = aims_of(table.targets, table.classes, table.weights)
        self._texts, self._targets, self._n_threads = texts, table.targets, n_threads
        self._studies: dict[int, TextStudy] = {}

    def learn(self, must_tell: bool) -> list[tuple[Text, Array]]:
        """Each column's feature and training values. With `must_tell`, only if it is of use."""
        learned = []
        for index, texts in self._texts.items():
            study = TextStudy(index, texts, len(self._aims.labels), self._n_threads)
            feature, values = study.learn(self._aims, self._weights, self._folds, slice(None))
            if not must_tell or is_telling(values, self._aims, self._weights):
                self._studies[index] = study
                checksum = texts.checksum(self._targets)
                learned.append((dataclasses.replace(feature, checksum=checksum), values))
        return learned

    def relearn(self, schema: Schema, rows: Ints, learned: Array) -> dict[int, Array]:
        """As `TrainingTable.relearn`."""
        rows, weights = np.searchsorted(self._rows, rows), np.zeros(len(self._weights))
        weights[rows[learned]] = self._weights[rows[learned]]
        columns: dict[int, Array] = {}
        for feature, numbers in schema.placed_features:
            if isinstance(feature, Text):
                study = self._studies[feature.sources[0]]
                _, values = study.learn(self._aims, weights, self._folds, rows, len(feature.words))
                # These rows may support fewer telling words than all the rows do.
                columns |= dict.fromkeys(numbers, np.zeros(len(rows), np.float32))
                columns |= zip(numbers, values, strict=False)
        return columns


def expand(
    table: TrainingTable, wanted: Wanted, groups: Array | None = None, n_jobs: int | None = None
) -> TrainingTable:
    """The table with features of its dates and text. `groups` has a value for each of its rows."""
    schema = table.schema
    if schema.is_numeric and not (_is_list(wanted.dates) or _is_list(wanted.text)):
        return table
    n_threads = thread_count(n_jobs)
    features = date_features(schema, date_extents(table, date_columns(schema, wanted)), wanted)
    added: list[Array] = []
    for feature in features:
        added.extend(feature.compute([table.matrix[:, i] for i in feature.sources], n_threads))
    learner, is_auto = None, is_automatic(wanted.text)
    columns = text_candidates(table, wanted)
    if is_auto:
        columns = [index for index in columns if schema.names[index] in table.free_text]
    if texts := read_texts(table, columns):
        learner = TextLearner(table, texts, groups, n_threads)
        for text, values in learner.learn(must_tell=is_auto):
            features.append(text)
            added.extend(values)
    if not features:
        return table
    schema = dataclasses.replace(schema, features=tuple(features))
    table = table._replace(
        schema=schema, matrix=stack_columns([*table.matrix.T, *added], n_threads)
    )
    if learner and learned_columns(schema):
        return table._replace(relearn=functools.partial(learner.relearn, schema))
    return table


def learned_columns(schema: Schema) -> list[int]:
    """The encoded columns in which training rows had other values than they get from `encode`."""
    return [n for feature, own in schema.placed_features if feature.learns_target for n in own]


def _training_texts(table: TrainingTable) -> dict[int, Texts] | None:
    """The texts, if this is the table that the schema's text features were learned from."""
    checksums = {f.sources[0]: f.checksum for f in table.schema.features if isinstance(f, Text)}
    texts = read_texts(table, list(checksums))
    found = {index: own.checksum(table.targets) for index, own in texts.items()}
    return texts if found == checksums else None


def is_training_table(table: TrainingTable) -> bool:
    """Whether the schema's text features were learned from these rows, in this order."""
    return _training_texts(table) is not None


def as_in_training(table: TrainingTable, n_jobs: int | None) -> TrainingTable:
    """The table, with out-of-fold scores again if it is the schema's own training table.

    Encoding gives those rows scores that have seen their targets.
    """
    if not (texts := _training_texts(table)):
        return table
    learner, matrix = TextLearner(table, texts, None, thread_count(n_jobs)), table.matrix.copy("K")
    placed = [(f, own) for f, own in table.schema.placed_features if isinstance(f, Text)]
    for (feature, own), (_, values) in zip(placed, learner.learn(must_tell=False), strict=True):
        n_scores = len(feature.labels)
        matrix[:, own[:n_scores]] = values[:n_scores].T
    return table._replace(matrix=matrix)


def continued(table: TrainingTable, n_jobs: int | None) -> TrainingTable:
    """The table for a warm start, which a fitted schema has encoded."""
    if learned_columns(table.schema) and not is_training_table(table):
        # Any rows that the scores were learned from would be trained on their own targets.
        raise ValueError(
            "warm_start can continue a model with text features only on the same rows; "
            "fit the first model with text_features=False"
        )
    return as_in_training(table, n_jobs)
