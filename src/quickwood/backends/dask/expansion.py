"""Agrees on the features of dates and text: dates from every row, and text from a sample."""

import dataclasses
import zlib
from typing import NamedTuple

import numpy as np

from quickwood.backends.dask.partitions import Partition, Partitions, group_numbers
from quickwood.backends.dask.survey import Reader
from quickwood.data.copies import row_hashes
from quickwood.data.free_text import is_like_text, is_wordy
from quickwood.data.tables import DictTable
from quickwood.data.training import TrainingTable, level_counts
from quickwood.features.text_choice import STUDIED_CHARACTERS
from quickwood.runtime.arrays import Array, Floats, Ints
from quickwood.selection import expansion
from quickwood.selection.expansion import Wanted

_SAMPLE_CELLS = 1 << 23


class _Glance(NamedTuple):
    """What one partition shows of its date and text columns, by column."""

    extents: dict[int, Floats]
    characters: dict[int, int]  # Of the columns that may be text.


class _Sample(NamedTuple):
    rows: Ints  # Their numbers in the whole table.
    matrix: Array
    targets: Floats
    weights: Floats
    texts: Array  # Objects, as (rows, text columns).
    groups: Ints  # Empty if there are none.


def _glance(context: tuple[Reader, Wanted], partition: Partition) -> _Glance:
    reader, wanted = context
    table, characters = reader.read(partition), {}
    candidates = expansion.text_candidates(table, wanted)
    for index, texts in expansion.read_texts(table, candidates).items():
        if is_wordy(texts.distinct) or not expansion.is_automatic(wanted.text):
            characters[index] = int(np.array([*map(len, texts.distinct), 0])[texts.of_row].sum())
    dates = expansion.date_columns(reader.schema, wanted)
    return _Glance(expansion.date_extents(table, dates), characters)


def _sample(context: tuple[Reader, list[int], float], partition: Partition) -> _Sample:
    """A share of the rows, drawn by what they hold so that copies of a row are drawn together."""
    reader, columns, share = context
    table, start = reader.read(partition), int(reader.starts[partition.number])
    cells = np.full((len(table.weights), len(columns)), None)
    hashed = [*table.matrix.T, *table.targets.T]
    for index, texts in expansion.read_texts(table, columns).items():
        cells[:, columns.index(index)] = np.array([*texts.distinct, None], object)[texts.of_row]
        sums = [zlib.crc32(text.encode(errors="replace")) for text in texts.distinct]
        hashed.append(np.array([*sums, 0])[texts.of_row])
    is_drawn = row_hashes(np.array(hashed, np.float64).T) / 2.0**63 <= share
    rows = np.flatnonzero(is_drawn)
    groups = group_numbers(partition, table)
    return _Sample(
        start + rows, table.matrix[rows], table.targets[rows], table.weights[rows], cells[rows],
        rows[:0] if groups is None else groups[rows],
    )  # fmt: skip


def _as_table(reader: Reader, columns: list[int], sample: _Sample) -> TrainingTable:
    blank, names = np.broadcast_to(np.nan, len(sample.rows)), reader.schema.names
    source = dict.fromkeys(names, blank) | {
        names[index]: texts for index, texts in zip(columns, sample.texts.T, strict=True)
    }
    table = DictTable(source)
    values = {names[index]: table.values(index, True) for index in columns}
    return reader.outline()._replace(
        matrix=sample.matrix,
        targets=sample.targets,
        weights=sample.weights,
        source=table,
        free_text=[n for n, own in values.items() if is_like_text(own.levels, level_counts(own))],
    )


def with_features(partitions: Partitions, reader: Reader, wanted: Wanted) -> Reader:
    """A reader that appends the features."""
    schema, cluster, groups = reader.schema, partitions.cluster, [[i] for i in reader.filled]
    dates = expansion.date_columns(schema, wanted)
    if not (dates or expansion.text_candidates(reader.outline(), wanted)):
        return reader
    glances = cluster.results(partitions.submit(_glance, (reader, wanted), groups))
    extents = {}
    for index in dates:
        lowest, highest = np.stack([glance.extents[index] for glance in glances], axis=1)
        extents[index] = np.array([lowest.min(axis=0), highest.max(axis=0)])
    features = tuple(expansion.date_features(schema, extents, wanted))
    dated = dataclasses.replace(reader, schema=dataclasses.replace(schema, features=features))
    if not (columns := sorted({index for glance in glances for index in glance.characters})):
        return dated
    size = max(sum(glance.characters.get(index, 0) for glance in glances) for index in columns)
    share = min(STUDIED_CHARACTERS / (size + 1), _SAMPLE_CELLS / (reader.n_rows * schema.width))
    futures = partitions.submit(_sample, (reader, columns, share), groups)
    sample = _Sample(*map(np.concatenate, zip(*cluster.results(futures), strict=True)))
    if not len(sample.rows):
        return dated
    only_text = wanted._replace(dates=False, categories=None)
    learned = expansion.expand(
        _as_table(reader, columns, sample),
        only_text,
        sample.groups if partitions.has_groups else None,
    )
    return dataclasses.replace(
        reader,
        schema=dataclasses.replace(schema, features=features + learned.schema.features),
        learned_rows=sample.rows,
        learned_cells=learned.matrix[:, schema.width :].astype(np.float32),
    )
