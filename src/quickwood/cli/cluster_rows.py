"""Which rows of a Dask frame `fit` holds out, decided from a sample that one machine can study."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import dask
import numpy as np
import pandas as pd

from quickwood.data.schema import Schema
from quickwood.data.training import training_table
from quickwood.runtime.arrays import Array
from quickwood.selection.split_rule import SplitRule
from quickwood.selection.splits import plan_splits

_STUDIED_ROWS, _SHORTEST_STRETCH = 20_000, 200
_NATURAL_REPEATS = 0.01  # Of the studied rows. Fewer can be kept together at no cost.


@dataclasses.dataclass(frozen=True)
class HoldOut:
    """A rule that each worker applies to its own partitions."""

    kind: str  # "random" or "latest".
    description: str
    features: list[str]
    target: str
    classify: bool
    share: float
    seed: int
    starts: list[int]  # The number of each partition's first labelled row.
    keeps_repeats_together: bool
    schema: Schema
    split_rule: SplitRule
    first_time: float = np.inf  # That is held out.

    def times(self, part: Any, number: int) -> Array:
        reads_column = self.split_rule.time_column is not None and len(part)
        no_cells = np.zeros((0, self.schema.width))
        matrix = self.schema.encode(part[self.features]) if reads_column else no_cells
        return self.split_rule.places(matrix, self.starts[number] + np.arange(len(part)), None)

    def is_held(self, part: Any, number: int) -> Array:
        if self.kind == "latest":  # The saved model is refitted, so it lacks no class.
            return self.times(part, number) >= self.first_time
        rows = np.arange(len(part)) + self.starts[number]
        keys = (
            part[[*self.features, self.target]] if self.keeps_repeats_together else pd.Series(rows)
        )
        hashes = pd.util.hash_pandas_object(keys, index=False).to_numpy()
        held = pd.util.hash_array(hashes + np.uint64(self.seed)) < self.share * 2.0**64
        if self.classify:  # Every class keeps a row to train on.
            held &= part[self.target].isin(part[self.target][~held]).to_numpy()
        return held

    def side(self, part: Any, held: bool, partition_info: Any) -> Any:
        """The partition's rows that are held out, or the others."""
        return part[self.is_held(part, partition_info["number"]) == held]


def plan_hold_out(
    frame: Any, sizes: Sequence[int], features: list[str], target: str, classify: bool,
    categorical: list[str] | None, validation: str, share: float, seed: int,
) -> HoldOut:  # fmt: skip
    """Choose the rows to score on, in a frame of labelled rows with partitions of these `sizes`."""
    parts, length = frame.to_delayed(), max(_STUDIED_ROWS // len(sizes), _SHORTEST_STRETCH)
    studied = parts[:: 1 + len(parts) * length // (2 * _STUDIED_ROWS)]
    sample = pd.concat(dask.compute(*(part.head(length) for part in studied)), ignore_index=True)
    table = training_table(
        sample[features], sample[target], classify=classify, categorical_features=categorical
    )
    splitter = plan_splits(table, validation)
    # The sample may miss a copy, so equal rows are parted only where they repeat by nature.
    repeated = sample.duplicated([*features, target]).mean()
    together = splitter.copies is not None or bool(repeated < _NATURAL_REPEATS)
    description = dataclasses.replace(splitter, copies=None).describe()
    if splitter.copies is not None:
        description += "; repeated rows stay together"
    rule = HoldOut(
        splitter.kind, description, features, target, classify, share, seed,
        [0, *itertools.accumulate(sizes)], together, table.schema,
        SplitRule.like(splitter, seed),
    )  # fmt: skip
    if rule.kind == "random":
        return rule
    step = 1 + sum(sizes) // _STUDIED_ROWS
    times = dask.compute(
        *(dask.delayed(rule.times)(part, n)[::step] for n, part in enumerate(parts))
    )
    folds = rule.split_rule.folds(np.concatenate(times), 1, share)
    return dataclasses.replace(rule, first_time=folds[0].start) if folds else rule
