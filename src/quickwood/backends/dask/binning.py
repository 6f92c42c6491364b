"""The two passes that set up boosting: one for bin edges and first scores, and one to bin."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from quickwood.backends.dask.partitions import Partition
from quickwood.backends.dask.survey import Reader, take_rows
from quickwood.data.binning import Binning
from quickwood.data.bins import BinTable, bin_table
from quickwood.grow.boost.loss_rows import make_loss_rows
from quickwood.grow.boost.state import LossRows
from quickwood.objectives.objective import Objective
from quickwood.runtime.arrays import Array, Floats, Ints, Matrix

_BLOCK_ROWS = 1 << 19
_BLOCK_CELLS = 1 << 24
_GOLDEN_STEP = np.uint64(0x9E3779B97F4A7C15)


class Summary(NamedTuple):
    """A few weighted values with the range, total weight and mean of many."""

    values: Floats
    weights: Floats


def joined(summaries: list[Summary]) -> Summary:
    return Summary(*map(np.concatenate, zip(*summaries, strict=True)))


def _summarise(values: Floats, weights: Floats, n_classes: int) -> Summary:
    if n_classes:
        totals: Array = np.bincount(values.astype(np.intp), weights, n_classes)
        return Summary(np.arange(n_classes, dtype=np.float64), totals)
    if len(values) == 0:
        return Summary(values, weights)
    low, high = values.min(), values.max()
    # A mean would lose the digits that tell large, close values apart.
    upper = ((values - low) / (high - low) * weights).sum() if high > low else 0.0
    return Summary(np.array([low, high]), np.array([weights.sum() - upper, upper]))


class Study(NamedTuple):
    """Of one partition."""

    sample: Matrix
    sample_weights: Floats
    training: Summary  # Of the targets.
    held_out: Summary
    weights: Summary
    log_weights: float  # Their sum.
    n_held_out: int


@dataclasses.dataclass(frozen=True)
class Source:
    """A table, of which a share of the rows is held out: all, if it is the validation table."""

    reader: Reader
    held_share: float
    seed: int
    spared: tuple[int, ...] = ()  # Classes that would otherwise be held out whole.

    def held_out(self, first_row: int, targets: Floats) -> Array:
        """Spread evenly along the table, however it is sorted and partitioned."""
        steps = np.arange(len(targets), dtype=np.uint64) + np.uint64(first_row + self.seed)
        is_drawn = steps * _GOLDEN_STEP >> np.uint64(11) < self.held_share * 2.0**53
        return is_drawn & ~np.isin(targets, self.spared)


def study(context: tuple[Source, Ints], partition: Partition) -> Study:
    source, sampled = context
    table, start = source.reader.read(partition), int(source.reader.starts[partition.number])
    targets, weights = table.targets[:, 0], table.weights
    rows = sampled[slice(*np.searchsorted(sampled, [start, start + len(weights)]))] - start
    held, n_classes = source.held_out(start, targets), sum(table.output_sizes)
    return Study(
        take_rows(table.matrix, rows),
        weights[rows],
        _summarise(targets[~held], weights[~held], n_classes),
        _summarise(targets[held], weights[held], n_classes),
        _summarise(weights, np.ones(len(weights)), 0),
        float(np.log2(weights).sum()),
        int(held.sum()),
    )


def block_rows(n_rows: int, n_columns: int, n_threads: int) -> int:
    """Large enough that a block's fixed costs vanish, yet a few for each thread."""
    return max(1, min(_BLOCK_ROWS, _BLOCK_CELLS // n_columns, n_rows // (4 * n_threads)))


def grouped(reader: Reader, most_rows: int) -> Iterator[list[int]]:
    """Runs of partitions, of which small ones are binned together."""
    group: list[int] = []
    for number in reader.filled:
        if group and reader.starts[number + 1] - reader.starts[group[0]] > most_rows // 2:
            yield group
            group = []
        group.append(number)
    yield group


class Recipe(NamedTuple):
    binning: Binning
    objective: Objective
    subsample: float
    target_unit: float
    weight_unit: float
    weight_format: tuple[float, bool]
    total_rows: int
    block_rows: int


def bin_rows(
    context: tuple[Source, Recipe], *partitions: Partition
) -> list[tuple[BinTable, LossRows]]:
    """The blocks of one large partition, or the one block of several. They have no scores yet."""
    source, recipe = context
    tables = [source.reader.read(partition) for partition in partitions]
    targets = np.concatenate([table.targets[:, 0] for table in tables]) / recipe.target_unit
    weights = np.concatenate([table.weights for table in tables]) / recipe.weight_unit
    n_blocks, blocks = math.ceil(len(weights) / recipe.block_rows), []
    bounds = [len(weights) * index // n_blocks for index in range(n_blocks + 1)]
    for start, stop in itertools.pairwise(bounds):
        own, first_row = slice(start, stop), int(source.reader.starts[partitions[0].number]) + start
        parts = [take_rows(t.matrix, own) if n_blocks > 1 else t.matrix for t in tables]
        held_out = source.held_out(first_row, targets[own]) if source.held_share else None
        scores = np.zeros((recipe.objective.n_outputs, 0))
        loss_rows = make_loss_rows(
            recipe.objective, targets[own], weights[own], held_out, scores, recipe.subsample
        )._replace(
            first_row=first_row,
            total_rows=recipe.total_rows,
            weight_quantum=recipe.weight_format[0],
            has_wide_weights=recipe.weight_format[1],
        )
        blocks.append((bin_table(recipe.binning, parts, 1), loss_rows))
    return blocks
