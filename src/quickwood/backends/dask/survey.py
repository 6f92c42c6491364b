"""Agrees on the schema and the classes, from one pass over the partitions."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from sklearn.base import is_classifier

from quickwood.backends.dask.partitions import Partition, Partitions
from quickwood.data import labels, training
from quickwood.data.row_labels import row_label_columns
from quickwood.data.schema import Column, Schema, blaming, default_names, refuse_repeated
from quickwood.data.tables import Table, open_table
from quickwood.data.training import TrainingTable, training_table
from quickwood.data.values import Kind, as_level
from quickwood.runtime.arrays import Array, Floats, Ints, Matrix

MOST_LEVELS = 1 << 18  # Counted in one column, so that a column of ids is never gathered.
_KIND_WORDS = {"number": "numbers", "date": "dates", "category": "text"}


class _Seen(NamedTuple):
    kind: Kind | None  # None while every value is missing.
    counts: dict[Any, int]
    is_categorical: bool = False  # By its type, so that its text is never read as dates.
    zone: str = ""
    labels_rows: bool = False


class _Survey(NamedTuple):
    """What some consecutive partitions hold. With no rows, only the counts have any meaning."""

    sizes: list[int]  # The rows with weight in each.
    n_given_rows: int = 0
    names: list[str] | None = None
    columns: Sequence[_Seen] = ()
    targets: Array = np.zeros(0)  # The classes, or the lowest and highest target.
    totals: Floats = np.zeros(0)  # The weight of each class.


class _Settings(NamedTuple):
    classify: bool
    categorical_features: Any
    class_weight: Any


def _see_column(table: Table, index: int, is_declared: bool) -> _Seen:
    values = table.values(index, is_declared)
    if values.all_missing():
        return _Seen(None, {})
    counts: dict[Any, int] = {}
    if values.is_coded:
        for level, count in zip(values.levels, training.level_counts(values).tolist(), strict=True):
            level = level if type(level) is str else as_level(level)
            counts[level] = counts.get(level, 0) + count
    return _Seen(
        values.kind, counts, table.is_categorical(index), training.zone_of(table, index, values)
    )


def _see_columns(table: Table, categorical_features: Any) -> list[_Seen]:
    n_columns, names = table.shape[1], table.names()
    declared = training.declared_columns(categorical_features, names, n_columns)
    row_labels = row_label_columns(table, names)
    if not (declared or row_labels) and table.matrix() is not None:
        return [_Seen("number", {})] * n_columns
    columns = []
    for index, name in enumerate(names or default_names(n_columns)):
        with blaming(name):
            seen = _see_column(table, index, index in declared)
        columns.append(seen._replace(labels_rows=index in row_labels))
    return columns


def _survey(settings: _Settings, partition: Partition) -> _Survey:
    with partition.blamed():
        table = open_table(partition.X)
        n_rows = table.shape[0]
        weights = labels.read_weights(partition.weights, n_rows)
        (column,), counted = labels.target_columns(partition.y, n_rows, False), weights > 0
        if n_rows == 0:
            return _Survey([0])
        if settings.classify:
            codes, targets = labels.read_labels(column, counted)
            totals: Array = np.bincount(codes[counted], weights[counted], len(targets))
            if isinstance(given := settings.class_weight, dict):
                unwanted = [label for label, one in enumerate(targets) if given.get(one) == 0]
                counted &= ~np.isin(codes, unwanted)
        else:
            targets, totals = labels.read_target(column, counted)[counted], np.zeros(0)
            targets = np.array([targets.min(), targets.max()]) if len(targets) else targets
        if partition.copies is not None:
            counted[counted] = partition.copies[1] > 0
        if not counted.any():
            return _Survey([0], n_rows, targets=targets, totals=totals)
        table = table if counted.all() else table.take(np.flatnonzero(counted))
        columns = _see_columns(table, settings.categorical_features)
    return _Survey([table.shape[0]], n_rows, table.names(), columns, targets, totals)


def _merge_column(name: str, parts: Sequence[_Seen]) -> _Seen:
    parts = [part for part in parts if part.kind] or parts[:1]
    kinds = sorted({_KIND_WORDS.get(str(part.kind), "ordered values") for part in parts})
    if kinds[1:]:
        raise ValueError(
            f"Column {name!r} holds {kinds[0]} in one partition and {kinds[1]} in another; "
            "give it one type with astype"
        )
    if parts[0].kind == "ordered" and len({tuple(part.counts) for part in parts}) > 1:
        raise ValueError(
            f"Column {name!r} is ordered, but its partitions have different categories; "
            "give it one CategoricalDtype with astype"
        )
    counts: Counter[Any] = Counter()
    for part in parts:
        counts.update(part.counts)
    is_long = len(counts) > MOST_LEVELS and parts[0].kind == "category"
    return parts[0]._replace(
        counts=dict(counts.most_common(MOST_LEVELS)) if is_long else counts,
        labels_rows=all(part.labels_rows for part in parts),
    )


def _merge(classify: bool, *parts: _Survey) -> _Survey:
    found = [part.targets for part in parts if len(part.targets)] or [np.zeros(0)]
    is_mixed = len({own.dtype.kind for own in found}) > 1  # NumPy would turn numbers into text.
    targets = np.concatenate(found, dtype=object if is_mixed and classify else None)
    totals = np.concatenate([part.totals for part in parts])
    if classify and len(targets):
        codes, targets = labels.read_labels(targets, np.ones(len(targets), bool))
        totals = np.bincount(codes, totals)
    elif len(targets):
        targets = np.array([targets.min(), targets.max()])
    sizes = [size for part in parts for size in part.sizes]
    n_given_rows = sum(part.n_given_rows for part in parts)
    if not (filled := [part for part in parts if part.columns]):
        return _Survey(sizes, n_given_rows, targets=targets, totals=totals)
    names, n_columns = filled[0].names, len(filled[0].columns)
    if any((part.names, len(part.columns)) != (names, n_columns) for part in filled):
        raise ValueError("The partitions of X do not all have the same columns")
    columns = [
        _merge_column(name, [part.columns[index] for part in filled])
        for index, name in enumerate(names or default_names(n_columns))
    ]
    return _Survey(sizes, n_given_rows, names, columns, targets, totals)


def _survey_all(partitions: Partitions, settings: _Settings) -> _Survey:
    cluster = partitions.cluster
    futures = partitions.submit(_survey, settings, [[i] for i in range(partitions.count)])
    merged = cluster.reduced(partial(_merge, settings.classify), futures)
    survey: _Survey = cluster.result(merged)
    if not any(survey.sizes):
        raise ValueError("The table is empty, or every row has a weight of zero")
    training.check_shape(sum(survey.sizes), len(survey.columns))
    return survey


@dataclasses.dataclass(frozen=True)
class Reader:
    """How any worker reads a partition into the agreed codes."""

    schema: Schema
    classes: tuple[Array, ...]
    class_weight: Any
    starts: Ints  # The number in the whole table of each partition's first row, then the end.
    target_range: Floats
    n_given_rows: int  # With those that have no weight.
    # The rows that text scores were learned from, ascending, and their out-of-fold values in the
    # last columns.
    learned_rows: Ints | None = None
    learned_cells: Array | None = None

    @property
    def n_rows(self) -> int:
        return int(self.starts[-1] - self.starts[0])

    @property
    def filled(self) -> list[int]:
        """The partitions that have rows."""
        return np.flatnonzero(np.diff(self.starts)).tolist()

    def outline(self) -> TrainingTable:
        """Stands for the whole table where parameters are checked. It holds no rows."""
        matrix = np.zeros((0, self.schema.width))
        targets, weights = self.target_range[:, None], np.broadcast_to(1.0, self.n_rows)
        return TrainingTable(self.schema, matrix, targets, weights, self.classes, None, self.n_rows)

    def read(self, partition: Partition) -> TrainingTable:
        with partition.blamed():
            table = training_table(
                partition.X, partition.y, partition.weights,
                classify=bool(self.classes), class_weight=self.class_weight,
                n_jobs=1, schema=self.schema, classes=self.classes,
            )  # fmt: skip
            start, stop = self.starts[partition.number :][:2]
            if len(table.weights) != stop - start:
                raise ValueError("its rows change each time that it is computed; persist the table")
        if self.learned_rows is not None and self.learned_cells is not None:
            own = slice(*np.searchsorted(self.learned_rows, [start, stop]))
            first_column = self.schema.width - self.learned_cells.shape[1]
            table.matrix[self.learned_rows[own] - start, first_column:] = self.learned_cells[own]
        return table


def _agreed_schema(survey: _Survey, model: Any) -> Schema:
    refuse_repeated(survey.names or [])
    n_columns = len(survey.columns)
    declared = training.declared_columns(model.categorical_features, survey.names, n_columns)
    names = survey.names or default_names(n_columns)

    def agreed_column(index: int, usual_order: str = "") -> Column:
        name, seen = names[index], survey.columns[index]
        kind = seen.kind or "category"
        if not seen.counts:
            return Column(name, kind, zone=seen.zone)
        levels, counts = list(seen.counts), np.array(list(seen.counts.values()))
        is_text = kind == "category" and not (seen.is_categorical or index in declared)
        with blaming(name):
            if is_text and (parsed := training.parsed_column(name, levels, counts, usual_order)):
                return parsed[0]
            return training.coded_column(
                name, kind, levels, counts, model.min_category_rows, index in declared
            )[0]

    positions = [index for index, seen in enumerate(survey.columns) if not seen.labels_rows]
    columns = list(map(agreed_column, positions))
    for index, column in enumerate(columns):
        if column.spelling == training.UNSETTLED:
            columns[index] = agreed_column(positions[index], training.shown_order(columns))
    return Schema(tuple(columns), survey.names is not None)


def _settings(model: Any, categorical_features: Any) -> _Settings:
    class_weight = model._parameter("class_weight")
    if isinstance(class_weight, list) and len(class_weight) == 1:
        (class_weight,) = class_weight
    return _Settings(is_classifier(model), categorical_features, class_weight)


def schema_of_originals(partitions: Partitions, model: Any) -> Schema:
    """The schema of the rows that are not copies, once the partitions know which those are."""
    survey = _survey_all(partitions, _settings(model, model.categorical_features))
    return _agreed_schema(survey, model)


def agree(partitions: Partitions, model: Any, earlier: Reader | None = None) -> Reader:
    """Survey the partitions, and give the reader that encodes them all alike.

    With an `earlier` reader, these are validation rows, which are numbered after its own.
    """
    classify, _, class_weight = settings = _settings(
        model, None if earlier else model.categorical_features
    )
    survey = _survey_all(partitions, settings)
    if class_weight == "balanced":
        factors = labels.balancing_weights(np.arange(len(survey.totals)), survey.totals)
        known = earlier.classes[0].tolist() if earlier else []
        class_weight = dict.fromkeys(known, 1.0)
        class_weight |= zip(survey.targets.tolist(), factors.tolist(), strict=True)
    return Reader(
        earlier.schema if earlier else _agreed_schema(survey, model),
        earlier.classes if earlier else (survey.targets,) * classify,
        None if class_weight == "balanced_subsample" else class_weight,
        np.cumsum([earlier.n_rows if earlier else 0, *survey.sizes]),
        np.zeros(1) if classify else survey.targets,
        survey.n_given_rows,
    )


def stack_rows(matrices: Sequence[Matrix]) -> Matrix:
    if all(isinstance(matrix, np.ndarray) for matrix in matrices):
        return np.concatenate(matrices)
    return scipy.sparse.vstack([scipy.sparse.csr_array(matrix) for matrix in matrices], "csr")
