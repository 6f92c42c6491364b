"""Reads a file into what a command trains on: its labelled rows, and each column in its role."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import polars as pl

from quickwood.cli.columns import (
    as_categories,
    complete,
    finite,
    kind_of,
    read_amounts,
    read_context,
    read_exposures,
    read_labels,
    read_several_labels,
    read_times,
    read_weights,
    typed,
)
from quickwood.cli.tables.cells import Cells, Conventions
from quickwood.cli.tables.formats import is_file, open_table
from quickwood.cli.tables.table import ReadOptions, RowBlock, TableFile
from quickwood.data import spellings
from quickwood.data.row_labels import are_row_numbers, may_number_rows
from quickwood.model.tasks import supervised_task
from quickwood.runtime.arrays import Floats

CONTEXT_OPTIONS = {"ranking": "query", "survival": "event"}  # By task.


@dataclasses.dataclass(frozen=True)
class Roles:
    """What the user said about the columns."""

    target: str
    task: str | None = None
    ignore: Sequence[str] = ()
    categorical: Sequence[str] = ()
    weight: str | None = None
    group: str | None = None
    time: str | None = None
    exposure: str | None = None
    offset: str | None = None
    query: str | None = None
    event: str | None = None
    more_targets: Sequence[str] = ()


@dataclasses.dataclass(frozen=True)
class Dataset:
    features: pl.DataFrame
    labels: pl.Series  # Named as the target.
    task: str
    context: pl.Series | None  # Each row's query or event, for the tasks that have those.
    weights: pl.Series | None
    groups: pl.Series | None
    times: pl.Series | None
    exposure: str | None  # The names of these two, which travel among the `features`.
    offset: str | None
    kinds: dict[str, str]  # Of each feature: number, date, boolean, text, exposure or offset.
    n_unlabelled: int
    notes: list[str]
    reading: dict[str, Any]  # What a model must remember to read later files in the same way.
    all_labels: pl.DataFrame | None = None  # For several targets, of which `labels` is the first.

    @property
    def classify(self) -> bool:
        return self.task == "classification"


def _joined(parts: list[pl.Series]) -> pl.Series:
    """One column from its blocks, which in JSON may each have another type."""
    if len({part.dtype for part in parts}) == 1:
        return pl.concat(parts)
    return pl.concat([part.to_frame() for part in parts], how="vertical_relaxed").to_series()


def _plain_number_columns(conventions: Conventions, wanted_as_text: Collection[str]) -> set[str]:
    """The columns that start as numbers which need no tidying."""
    if not conventions.has_decimal_points:
        return set()
    return {
        name
        for name, cells in conventions.table.head.columns.items()
        if name not in wanted_as_text
        and cells.dtype == pl.String
        and cells.cast(pl.Float64, strict=False).count() == cells.count() > 0
    }


def _whole_table(table: TableFile, numbers: set[str]) -> RowBlock | None:
    """All rows, or None if some of `numbers` turned out to need their text."""
    blocks: list[RowBlock] = []
    for block in table.blocks(numbers):
        if blocks and any(block.columns[n].dtype != blocks[0].columns[n].dtype for n in numbers):
            return None
        blocks.append(block)
    if not blocks:
        raise ValueError("the file has column names but no rows")
    # A key of JSON Lines may first appear in a later block.
    gaps = [pl.repeat(None, len(block.lines), eager=True).alias("") for block in blocks]
    columns = {
        name: _joined([b.columns.get(name, gap) for b, gap in zip(blocks, gaps, strict=True)])
        for name in table.names
    }
    return RowBlock(columns, pl.concat([block.lines for block in blocks]))


def _read_whole(source: str, options: ReadOptions, roles: Roles) -> tuple[RowBlock, Conventions]:
    # Parsing numbers at once is quicker, but losing their text may call for a second reading.
    quick = is_file(source)
    while True:
        with open_table(source, options) as table:
            conventions = Conventions(table, options)
            texts = table.columns(
                [
                    *roles.categorical,
                    *roles.more_targets,
                    *filter(None, [roles.target, roles.group, roles.query, roles.event]),
                ]
            )
            numbers = _plain_number_columns(conventions, texts) if quick else set()
            if whole := _whole_table(table, numbers):
                return whole, conventions
        quick = False


def paired_targets(task: str, labels: pl.Series, context: pl.Series) -> Floats:
    """The two columns of `y` that a ranker or a survival model takes."""
    if task == "survival":
        return np.column_stack([context.to_numpy(), labels.to_numpy()])
    return np.column_stack([labels.to_numpy(), context.rank("dense").to_numpy()])


def _context_column(roles: Roles, table: TableFile) -> str | None:
    if roles.task not in CONTEXT_OPTIONS:
        return None
    if roles.exposure or (roles.group and roles.task == "ranking"):
        option = "--exposure" if roles.exposure else "--group"
        raise ValueError(f"{option} does not apply to {roles.task}")
    option = CONTEXT_OPTIONS[roles.task]
    own = table.not_features if roles.task == "ranking" else ()  # A LIBSVM file's qid.
    if not (name := getattr(roles, option) or next((n for n in own if n in table.names), None)):
        raise ValueError(f"{roles.task} needs --{option}, the column of each row's {option}")
    return table.column(name)


def _is_row_numbers(values: pl.Series) -> bool:
    return values.dtype == pl.Float64 and are_row_numbers(values.to_numpy())


def _is_rewritten(cells: Cells, values: pl.Series, is_declared: bool) -> bool:
    """Whether a column of text or booleans may differ from what another reader makes of it."""
    if kind_of(values) not in ("text", "boolean") or cells.raw.dtype == pl.Boolean:
        return False
    is_tidied = cells.text is not cells.raw and not cells.text.equals(cells.raw.cast(pl.String))
    return is_declared or is_tidied or values.dtype in (pl.Boolean, pl.Categorical)


def _features(
    rows: RowBlock, names: list[str], as_text: Collection[str], conventions: Conventions
) -> dict[str, pl.Series]:
    features, notes = {}, conventions.table.notes
    for name in names:
        cells = Cells.of(rows, name, conventions)
        if name in conventions.table.not_features and name not in as_text:
            notes.append(f"left out {name}, which only says which rows belong together")
            continue
        if cells.raw.dtype.is_nested() or cells.raw.dtype == pl.Binary:
            raise ValueError(
                f"column {name!r} holds lists, records or bytes; leave it out with --ignore"
            )
        values = (
            as_categories(cells, notes).cast(pl.Categorical)
            if name in as_text
            else typed(cells, notes)
        )
        is_unnamed = conventions.table.has_header and name in conventions.table.unnamed
        is_first = name == conventions.table.names[0]
        is_label = may_number_rows("" if is_unnamed else name, is_first)
        if not values.count():
            notes += [] if is_unnamed else [f"left out {name}, which is empty"]
        elif is_label and _is_row_numbers(values):
            which = "the first column, which has no name and" if is_unnamed else f"{name}, which"
            notes.append(f"left out {which} numbers the rows")
        else:
            features[name] = values
            if _is_rewritten(cells, values, name in as_text):
                conventions.spellings[name] = spellings.TRIMMED
    if not features:
        is_uncut = conventions.table.separator and len(conventions.table.names) == 1
        advice = "; the file was read as one column, so check --separator" if is_uncut else ""
        raise ValueError(f"no column is left to learn from{advice}")
    return features


def read_dataset(source: str, options: ReadOptions, roles: Roles) -> Dataset:
    rows, conventions = _read_whole(source, options, roles)
    table = conventions.table
    target = table.column(roles.target)
    weight, group, time = (n and table.column(n) for n in (roles.weight, roles.group, roles.time))
    ignored, as_text = table.columns(roles.ignore), table.columns(roles.categorical)
    exposure, offset = (name and table.column(name) for name in (roles.exposure, roles.offset))
    context = _context_column(roles, table)
    targets = [target, *map(table.column, roles.more_targets)]
    for name in targets:
        if name in (weight, group, exposure, offset, context, *ignored):
            raise ValueError(f"{name!r} is the target, so it can have no other role")
        if targets.count(name) > 1:
            raise ValueError(f"--target names {name!r} more than once")
    if targets[1:] and (exposure or offset or context):
        raise ValueError("several targets take no --exposure, --offset, --query or --event")
    if exposure and roles.task == "classification":
        raise ValueError("--exposure multiplies a predicted number; for classes, use --offset")
    task = "regression" if exposure or roles.task == "survival" else roles.task

    def cells(name: str) -> Cells:
        return Cells.of(rows, name, conventions)

    if targets[1:]:
        all_labels = read_several_labels(list(map(cells, targets)), task, as_text, table.notes)
    else:
        labels = read_labels(cells(target), task, target in as_text, table.notes)
        all_labels = finite(cells(target), labels).alias(target).to_frame()
    is_labelled = all_labels.select(pl.all_horizontal(pl.all().is_not_null())).to_series()
    n_unlabelled = int((~is_labelled).sum())
    rows, all_labels = rows.filter(is_labelled), all_labels.filter(is_labelled)
    weights = read_weights(cells(weight)) if weight else None
    if weights is not None and (n_weightless := (weights == 0).sum()):
        table.notes.append(f"rows skipped for a weight of 0: {n_weightless:,}")
        counts = weights > 0
        rows, weights = rows.filter(counts), weights.filter(counts)
        all_labels = all_labels.filter(counts)
    labels = all_labels.to_series()
    if not len(labels):
        raise ValueError(f"no row has a value in {target!r}" + (" and a weight" if weight else ""))
    no_features = (*targets, weight, group, exposure, offset, context, *ignored)
    names = [name for name in table.names if name not in no_features]
    features = _features(rows, names, as_text, conventions)
    kinds = {name: kind_of(values) for name, values in features.items()}
    if exposure:
        features[exposure], kinds[exposure] = read_exposures(cells(exposure), labels), "exposure"
    if offset:
        features[offset], kinds[offset] = read_amounts(cells(offset), "offset"), "offset"
    task = roles.task or supervised_task(labels.dtype != pl.Float64).name
    return Dataset(
        features=pl.DataFrame({name: features[name] for name in table.names if name in features}),
        labels=labels.alias(target),
        task=task,
        context=read_context(task, cells(context), cells(target), labels) if context else None,
        weights=weights,
        groups=complete(cells(group), cells(group).text, "group") if group else None,
        times=read_times(cells(time)) if time else None,
        exposure=exposure,
        offset=offset,
        kinds=kinds,
        n_unlabelled=n_unlabelled,
        notes=table.notes,
        reading={
            **({CONTEXT_OPTIONS[task]: context} if context else {}),
            **_reading(conventions, options, targets if targets[1:] else target, features),
        },
        all_labels=all_labels if targets[1:] else None,
    )


def _reading(
    conventions: Conventions,
    options: ReadOptions,
    target: str | list[str] | None,
    features: Collection[str],
) -> dict[str, Any]:
    return {
        "target": target,
        "na": list(options.na),
        "dates": conventions.dates,
        "spellings": {n: how for n, how in conventions.spellings.items() if n in features},
        "columns": conventions.table.names,
        "header": conventions.table.has_header,
    }


def read_unlabelled(source: str, options: ReadOptions, roles: Roles) -> Dataset:
    """Every row, for a model that has no target. Any `labels` are text, and only score it."""
    rows, conventions = _read_whole(source, options, roles)
    table = conventions.table
    target, weight = (name and table.column(name) for name in (roles.target, roles.weight))
    no_features = (target, weight, *table.columns(roles.ignore))
    names = [name for name in table.names if name not in no_features]
    features = _features(rows, names, table.columns(roles.categorical), conventions)
    return Dataset(
        features=pl.DataFrame(features),
        labels=Cells.of(rows, target, conventions).text.alias(target) if target else pl.Series(),
        task="anomaly",
        context=None,
        weights=read_weights(Cells.of(rows, weight, conventions)) if weight else None,
        groups=None,
        times=None,
        exposure=None,
        offset=None,
        kinds={name: kind_of(values) for name, values in features.items()},
        n_unlabelled=0,
        notes=table.notes,
        reading=_reading(conventions, options, target, features),
    )
