"""The folds of `sklearn.model_selection`, which takes longer to import than small folds to fit."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from quickwood.runtime.arrays import Ints

Folds: TypeAlias = Sequence[tuple[Ints, Ints]]  # Training rows and test rows.


def _each_against_rest(fold_of_row: Ints, count: int) -> Folds:
    return [
        (np.flatnonzero(fold_of_row != fold), np.flatnonzero(fold_of_row == fold))
        for fold in range(count)
    ]


def shuffled(groups: Ints, count: int, seed: int) -> Folds:
    """Whole groups, which are numbered from 0, dealt out at random."""
    order = np.random.RandomState(seed).permutation(int(groups.max()) + 1)
    fold_of_group = np.empty_like(order)
    for fold, members in enumerate(np.array_split(order, count)):
        fold_of_group[members] = fold
    return _each_against_rest(fold_of_group[groups], count)


def stratified(y: Ints, count: int, seed: int) -> Folds:
    """Each class, in the order that they appear, is dealt round the folds and then shuffled."""
    random, fold_of_row, dealt = np.random.RandomState(seed), np.empty(len(y), np.intp), 0
    rows_by_class = np.split(y.argsort(kind="stable"), np.bincount(y).cumsum()[:-1])
    for rows in sorted(rows_by_class, key=lambda rows: rows[0]):
        fold_of_row[rows] = random.permutation(np.sort((dealt + np.arange(len(rows))) % count))
        dealt += len(rows)
    return _each_against_rest(fold_of_row, count)


def in_time_order(moments: Ints, count: int) -> Folds:
    """Equal spans of the moments, which are numbered from 0, each tested after all before it."""
    n_moments = int(moments.max()) + 1
    span = n_moments // (count + 1)
    return [
        (
            np.flatnonzero(moments < start),
            np.flatnonzero((start <= moments) & (moments < start + span)),
        )
        for start in range(n_moments - count * span, n_moments, span)
    ]
