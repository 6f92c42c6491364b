"""Reading a file with the columns and kinds that a model was trained on."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import polars as pl

from quickwood.cli.columns import finite, numeric_labels, read_amounts, read_context
from quickwood.cli.dataset import CONTEXT_OPTIONS
from quickwood.cli.printing import label_text, listed
from quickwood.cli.summaries import classes_of, offset_roles
from quickwood.cli.tables.cells import Cells, Conventions
from quickwood.cli.tables.formats import open_table
from quickwood.cli.tables.table import ReadOptions, RowBlock, TableFile, suggestion
from quickwood.data import spellings
from quickwood.data.schema import Column
from quickwood.explain.subject import subject_of
from quickwood.explain.usage import unseen_notes
from quickwood.model.convert.schema import holds_codes
from quickwood.model.fitted import FittedModel

BATCH_CELLS = 2**21  # Of output at a time.
FEW_LEVELS = 30  # Among more, values that the model lacks are only noted if they are common.


def _positions(values: pl.Series, keys: pl.Series) -> pl.Series:
    usable = (keys.is_first_distinct() & keys.is_not_null()).arg_true()
    return values.replace_strict(keys[usable], usable, default=None, return_dtype=pl.UInt32)


class Levels:
    """The values that a model knows in a column, to be matched with cells of any type."""

    def __init__(self, levels: Sequence[Any]) -> None:
        is_mixed = len({isinstance(level, str) for level in levels}) > 1
        self.values = pl.Series(levels, dtype=pl.Object if is_mixed else None, strict=False)
        self._texts = spellings.trimmed(pl.Series(list(map(label_text, levels)), dtype=pl.String))

    def codes(self, cells: Cells) -> pl.Series:
        """Each cell's position among the levels, or null."""
        if self.values.dtype == pl.Boolean:
            return _positions(cells.accept(cells.booleans()), self.values)
        codes = _positions(cells.text, self._texts)
        if codes.count() == cells.text.count():
            return codes
        if self.values.dtype.is_numeric():
            numbers = cells.accept(cells.numbers())
            exact = numbers.set(numbers.abs() > 2**53, None)  # Longer ones match only as text.
            return codes.fill_null(_positions(exact, self.values.cast(pl.Float64)))
        whole = (text.str.replace(r"^(-?\d+)\.0+$", "$1") for text in (cells.text, self._texts))
        return codes.fill_null(_positions(*whole))  # 1 is 1.0, but 7 is not 007.


class ModelInput:
    """An open file, matched with a model. `extra` names columns that are wanted as written."""

    def __init__(self, model: FittedModel, conventions: Conventions, extra: Sequence[str]) -> None:
        self._model, self._conventions, self._extra = model, conventions, extra
        self._columns: Sequence[Column] = model.schema.columns
        self._sources = self._match_columns(conventions.table)
        self._levels = {c.name: Levels(c.levels) for c in self._columns if c.levels}
        self._roles = offset_roles(model)
        self._free_text = {self._columns[index].name for index in model.schema.text_sources}
        self._notes: dict[str, str] = {}
        self._n_given: Counter[str] = Counter()  # Values so far, of each column of many levels.
        self._n_known: Counter[str] = Counter()

    @property
    def notes(self) -> list[str]:
        shares = {
            index: 1 - self._n_known[column.name] / self._n_given[column.name]
            for index, column in enumerate(self._columns)
            if self._n_given[column.name] > self._n_known[column.name]
        }
        unseen = unseen_notes(subject_of(self._model), shares) if shares else []
        return [*self._conventions.table.notes, *self._notes.values(), *unseen]

    def _match_columns(self, table: TableFile) -> list[str]:
        """The file's column for each of the model's."""
        schema = self._model.schema
        if aliases := positional_names(self._model, self._conventions):
            return [aliases[name] for name in schema.names]
        if table.has_header:
            found = {name: source for name in schema.names if (source := table.find(name))}
            absent = [name for name in schema.names if name not in found]
            if not absent:
                return list(found.values())
            if schema.has_names and self._model.metadata.get("header", True):
                unused = [name for name in table.names if name not in found.values()]
                raise ValueError(
                    f"the file lacks {listed(map(repr, absent))}, which the model needs; "
                    f"{suggestion(absent[0], unused or table.names)}"
                )
        rest = [name for name in table.names if name not in self._extra]
        for names in (rest, table.names):
            if len(names) == len(schema.names):
                return names
        raise ValueError(
            f"without names, columns are matched in order, but the model has {len(schema.names)} "
            f"and the file has {len(rest)}, besides any in --keep or --target"
        )

    def cells(self, block: RowBlock, name: str) -> Cells:
        return Cells.of(block, name, self._conventions)

    def _values(self, cells: Cells, column: Column) -> pl.Series:
        if not column.is_coded and cells.raw.dtype in (pl.Time, pl.Duration):
            return cells.raw  # The library has its own numbers for these.
        if column.name in self._roles:
            return read_amounts(cells, self._roles[column.name])
        if not column.is_coded or holds_codes(column):
            return cells.accept(
                cells.dates(column.spelling, is_known=True)
                if column.kind == "date"
                else cells.numbers()
            )
        if column.name in self._free_text:
            return cells.text
        if not column.levels:
            return pl.repeat(None, len(cells.raw), eager=True)
        levels = self._levels[column.name]
        codes = levels.codes(cells)
        if len(column.levels) > FEW_LEVELS:
            self._n_given[column.name] += cells.text.count()
            self._n_known[column.name] += codes.count()
        elif len(unknown := spellings.unread(cells.text, codes)):
            self._notes.setdefault(
                cells.name,
                f"in {cells.name}, values that were absent or rare in training, such as "
                f"{cells.cite(unknown[0])}, count as missing",
            )
        return levels.values.gather(codes)

    def features(self, block: RowBlock) -> pl.DataFrame:
        pairs = zip(self._columns, self._sources, strict=True)
        return pl.DataFrame({c.name: self._values(self.cells(block, name), c) for c, name in pairs})

    def row_of_gaps(self, features: pl.DataFrame) -> pl.DataFrame:
        """One row that says nothing, with the columns of `features`. An exposure has no gaps."""
        return features.clear(1).with_columns(pl.lit(1.0).alias(name) for name in self._roles)

    def batches(self, outputs_per_row: int) -> Iterator[RowBlock]:
        """The rows, in pieces of bounded size. At least one piece, for the sake of its header."""
        table, pairs = self._conventions.table, zip(self._columns, self._sources, strict=True)
        numbers = {name for c, name in pairs if c.kind == "number" and name not in self._extra}
        size, block = max(BATCH_CELLS // (outputs_per_row + 8), 1), None
        for block in table.blocks(numbers if self._conventions.has_decimal_points else ()):
            for start in range(0, len(block.lines), size):
                yield block.slice(start, size)
        if block is None:
            yield table.head.slice(0, 0)

    def _class_numbers(self, cells: Cells, classes: list[Any]) -> pl.Series:
        codes = Levels(classes).codes(cells)
        if len(unknown := spellings.unread(cells.text, codes)):
            reason = f"is not one of the model's classes ({listed(classes)})"
            if not codes.count():
                cells.refuse(unknown[0], reason)
            self._notes.setdefault(cells.name, f"the label {cells.cite(unknown[0])} {reason}")
            codes = codes.scatter(unknown, len(classes))
        return codes

    def context(self, block: RowBlock, name: str, target: str, labels: pl.Series) -> pl.Series:
        """The queries or events of one of the `labelled_batches`."""
        task = self._model.task.name
        return read_context(task, self.cells(block, name), self.cells(block, target), labels)

    def labels(self, block: RowBlock, target: str, classes: list[Any]) -> pl.Series:
        """Numbers, or positions among any `classes`. A row with no label has a null."""
        cells = self.cells(block, target)
        if classes:
            return self._class_numbers(cells, classes)
        return finite(cells, numeric_labels(cells, self._model.task.name))

    def labelled_batches(self, target: str) -> Iterator[tuple[RowBlock, pl.Series]]:
        """Rows that have a label, and the labels: numbers, or positions among the classes.

        A class that the model lacks comes after all of its own.
        """
        classes, n_labelled, n_skipped = classes_of(self._model), 0, 0
        for block in self.batches(len(classes)):
            labels = self.labels(block, target, classes)
            n_labelled, n_skipped = n_labelled + labels.count(), n_skipped + labels.null_count()
            if labels.count():
                yield block.filter(labels.is_not_null()), labels.drop_nulls()
        if not n_labelled:
            raise ValueError(f"no row has a value in {target!r}")
        if n_skipped:
            self._notes[""] = f"rows skipped for having no label: {n_skipped:,}"


def positional_names(model: FittedModel, conventions: Conventions) -> dict[str, str]:
    """This file's name for each column of the training file, if they can only match in order."""
    trained, names = model.metadata.get("columns", ()), conventions.table.names
    both_named = model.metadata.get("header", True) and conventions.table.has_header
    return (
        {} if both_named or len(trained) != len(names) else dict(zip(trained, names, strict=True))
    )


def find_target(model: FittedModel, conventions: Conventions, given: str | None) -> str:
    if given is not None:
        return conventions.table.column(given)
    trained = model.metadata.get("target")
    found = positional_names(model, conventions).get(trained or "")
    if trained and not found and conventions.table.has_header:
        found = conventions.table.find(trained)
    if not found:
        raise ValueError(
            "pass --target to say which column has the labels"
            + (f"; in training it was {trained!r}" if trained else "")
        )
    return found


def find_context(
    model: FittedModel, conventions: Conventions, query: str | None, event: str | None
) -> str | None:
    """The file's column of queries or events, if the model's task has one."""
    given, option = {"query": query, "event": event}, CONTEXT_OPTIONS.get(model.task.name)
    if wrong := next((name for name in given if given[name] and name != option), None):
        raise ValueError(f"--{wrong} does not apply to a model for {model.task.name}")
    if option is None:
        return None
    trained = model.metadata.get(option) or model.recipe.parameters.get("query_column")
    if not isinstance(name := given[option] or trained, str):
        raise ValueError(f"pass --{option} to say which column has each row's {option}")
    aliases = {} if given[option] else positional_names(model, conventions)
    return conventions.table.column(aliases.get(name, name))


@contextlib.contextmanager
def open_for(model: FittedModel, file: str, options: ReadOptions) -> Iterator[Conventions]:
    """Open a file as the model's training file was opened, unless the options say otherwise."""
    remembered = model.metadata
    options = dataclasses.replace(options, na=(*remembered.get("na", ()), *options.na))
    with open_table(file, options, remembered.get("header", True)) as table:
        yield Conventions(table, options, remembered.get("dates"))
