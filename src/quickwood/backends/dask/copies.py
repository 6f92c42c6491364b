"""Finds the accidental copies of rows, whichever partitions they are in.

Only hashes travel. Rows with equal inputs meet in one bucket, where `data/copies.py` judges them.
"""

import dataclasses
import math
import operator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from quickwood.backends.dask.partitions import Partitions
from quickwood.backends.dask.rows import Piece, Rows, Source
from quickwood.backends.dask.survey import Reader, schema_of_originals
from quickwood.data.binning import sample_rows
from quickwood.data.copies import (
    are_worth_merging,
    copies_by_hash,
    first_equal_rows,
    room_of,
    row_hashes,
)
from quickwood.data.training import columns_of_many_levels
from quickwood.runtime.arrays import Array, Floats, Ints

BUCKET_ROWS = 1 << 22
_STUDIED_ROWS = 5_000


class _Hashed(NamedTuple):
    numbers: Ints  # Of the rows in the whole table, ascending.
    inputs: Ints
    labels: Ints
    weights: Floats


class _Found(NamedTuple):
    """The rows that are copies or have some."""

    numbers: Ints
    firsts: Ints
    totals: Floats  # The weight of an original and its copies, and 0 for a copy.


class _Verdict(NamedTuple):
    """The copies that one bucket of hashes holds."""

    found: list[_Found]  # In each partition.
    is_worth_merging: bool


class Copies(NamedTuple):
    rows: Rows  # If there are copies, its partitions know theirs.
    counts: Ints  # In each partition.
    are_worth_merging: bool

    def merged(self) -> Rows:
        """Each row once, with the weight of all its copies."""
        rows = self.rows
        left = (np.diff(rows.source.starts) - self.counts)[rows.filled]
        return rows.with_sizes(left).reading(merged_scale=left.sum() / rows.n_rows)


def _into_buckets(piece: Piece, n_buckets: int, common: Ints) -> list[_Hashed]:
    # Rows that differ only in their offset are no copies.
    labels = np.column_stack([piece.targets, *([] if piece.offset is None else [piece.offset])])
    hashed = _Hashed(piece.firsts, row_hashes(piece.matrix), row_hashes(labels), piece.weights)
    # The low bits are left to the hash table of a bucket.
    bucket = np.where(np.isin(hashed.inputs, common), -1, (hashed.inputs >> 32) % n_buckets)
    order = np.argsort(bucket, kind="stable")
    _, *parts = np.split(order, np.searchsorted(bucket[order], np.arange(n_buckets)))
    return [_Hashed._make(values[rows] for values in hashed) for rows in parts]


def _judge(bits: float, starts: Ints, *parts: _Hashed) -> _Verdict:
    """Find the copies in one bucket. `bits` is log2 of the rows that its inputs could be."""
    numbers, inputs, labels, weights = map(np.concatenate, zip(*parts, strict=True))
    own = np.arange(len(numbers))
    found = copies_by_hash(inputs, labels, lambda distinct: bits - math.log2(len(distinct)))
    firsts = own if found is None else found
    rows = np.flatnonzero(np.bincount(firsts, minlength=len(own))[firsts] > 1)
    totals: Array = np.bincount(firsts, weights, len(own))
    pieces = np.split(rows, np.searchsorted(numbers[rows], starts[1:-1]))
    return _Verdict(
        [_Found(numbers[some], numbers[firsts[some]], totals[some]) for some in pieces],
        found is not None and are_worth_merging(found),
    )


def _count(verdict: _Verdict) -> tuple[list[int], bool]:
    return [int((one.totals == 0).sum()) for one in verdict.found], verdict.is_worth_merging


def _found_in(number: int, verdict: _Verdict) -> _Found:
    return verdict.found[number]


def _weights(piece: Piece) -> Floats:
    return piece.weights


def _of_partition(start: int, weights: Floats, *found: _Found) -> tuple[Ints, Floats]:
    firsts, totals = start + np.arange(len(weights)), weights.copy()
    for one in found:
        firsts[one.numbers - start], totals[one.numbers - start] = one.firsts, one.totals
    return firsts, totals


def search_for_copies(rows: Rows) -> Copies:
    cluster, starts, n_rows = rows.partitions.cluster, rows.source.starts, rows.n_rows
    client, n_buckets = cluster.client, math.ceil(n_rows / BUCKET_ROWS)
    sample = rows.take(sample_rows(n_rows, _STUDIED_ROWS)).matrix
    hashes = row_hashes(sample)
    repeats = np.bincount(first_equal_rows(hashes), minlength=len(hashes))
    bits = room_of(sample, np.flatnonzero(repeats), n_rows) + math.log2(n_rows / n_buckets)
    # Inputs that would fill a bucket by themselves repeat by nature.
    common = hashes[(repeats > 1) & (repeats / len(hashes) * n_rows > BUCKET_ROWS)]

    def each(pick: Any, futures: list[Any]) -> list[Any]:
        return [client.submit(pick, future, pure=False) for future in futures]

    hashed = rows.submit(partial(_into_buckets, n_buckets=n_buckets, common=common))
    judge = partial(_judge, bits, starts)
    verdicts = [
        client.submit(judge, *each(operator.itemgetter(bucket), hashed), pure=False)
        for bucket in range(n_buckets)
    ]
    del hashed
    by_bucket, votes = zip(*cluster.results(each(_count, verdicts)), strict=True)
    if not (counts := np.sum(by_bucket, axis=0)).any():
        return Copies(rows, counts, False)
    futures = {}
    for number, weights in zip(rows.filled, rows.submit(_weights), strict=True):
        found, fill = (
            each(partial(_found_in, number), verdicts),
            partial(_of_partition, starts[number]),
        )
        futures[number] = client.submit(fill, weights, *found, pure=False)
    rows = dataclasses.replace(rows, partitions=rows.partitions.with_copies(futures))
    return Copies(rows, counts, 2 * sum(votes) > n_buckets)


def with_levels_of_originals(partitions: Partitions, reader: Reader, model: Any) -> Reader:
    """The reader with only the categories that are not rare once copies are left out."""
    if not len(columns_of_many_levels(reader.schema, reader.n_rows, model.min_category_rows)):
        return reader
    rows, counts, _ = search_for_copies(Rows(partitions, Source(reader, reader.starts)))
    if not counts.any():
        return reader
    return dataclasses.replace(reader, schema=schema_of_originals(rows.partitions, model))
