"""Derived columns: the count and mean target of each category, and of each useful pair of them.

A training row never sees its own target: it gets the mean over the other folds. Held-out rows feed
nothing, and get what the saved lookup table gives.
"""

import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from quickwood.model.ensemble import DerivedColumn
from quickwood.runtime.arrays import Array, Floats, Ints
from quickwood.runtime.threads import run_tasks

MIN_LEVELS = 12  # Native splits serve a column with fewer as well.
MAX_PAIRED_COLUMNS = 12
MAX_PAIRS = 16
MAX_CLASSES = 4
_FOLDS = 8
_SIGNIFICANCE = 3.0


KN: dict[str, int] = {"cnt": 1, "minrows": 2, "sig": 3, "pairs": 16, "lv": 12, "folds": 8}


class _Grouping(NamedTuple):
    sources: tuple[int, ...]
    keys: Ints
    group: Ints  # Of each training row.
    sizes: Ints


class _Means(NamedTuple):
    table: Floats
    out_of_fold: Floats


def _group_by(digits: dict[int, Array], sources: tuple[int, ...]) -> _Grouping:
    radix = int(digits[sources[-1]].max()) + 1
    keys = digits[sources[0]] * radix + digits[sources[1]] if sources[1:] else digits[sources[0]]
    if keys.max() > 8 * len(keys):
        found, group, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    else:
        sizes = np.bincount(keys)
        found, group = np.flatnonzero(sizes), (np.cumsum(sizes > 0) - 1)[keys]
        sizes = sizes[found]
    return _Grouping(sources, found // radix << 32 | found % radix, group, sizes)


def _means(grouping: _Grouping, centred: Floats, weights: Floats, fold: Ints) -> _Means:
    """Shrunk towards 0 by the ratio of the variance within groups to that between them."""
    group, amounts = grouping.group, centred * weights
    sums, totals = np.bincount(group, amounts), np.bincount(group, weights)
    explained, total = float((sums * sums / totals).sum()), float((amounts * centred).sum())
    within = (total - explained) / max(len(group) - len(sums), 1)
    between = (explained - within * len(sums)) / totals.sum()
    prior = np.clip(
        within / between if between > 0 else np.inf, weights.mean(), 200 * weights.mean()
    )
    cell = group * _FOLDS + fold
    other_sums = sums[group] - np.bincount(cell, amounts)[cell]
    other_totals = totals[group] - np.bincount(cell, weights)[cell]
    return _Means(sums / (totals + prior), other_sums / (other_totals + prior))


def _evidence(predicted: Floats, centred: Floats, weights: Floats) -> float:
    """How many standard errors the agreement of out-of-fold means with the target is above none."""
    products = predicted * centred * weights
    return (
        float(products.sum() / np.sqrt(2 * (products * products).sum())) if products.any() else 0.0
    )


def derive_columns(
    codes: dict[int, Floats],
    targets: list[Floats],
    weights: Floats,
    may_pair: Callable[[int, int], bool],
    seed: int,
    n_threads: int,
) -> tuple[tuple[DerivedColumn, ...], list[Floats]]:
    """The lookup tables, and their values for the training rows, whose category `codes` are given.

    `targets` are the numbers to average: the target itself, or whether a row is of some class.
    """
    digits = {column: np.fmax(values + 1.0, 0).astype(np.int64) for column, values in codes.items()}
    fold = np.random.default_rng(seed).integers(_FOLDS, size=len(weights))
    spreads = [float(np.abs(target - target[0]).max()) or 1.0 for target in targets]
    centres = [float(np.average(target, weights=weights)) for target in targets]
    centred = [
        (t - centre) / spread for t, centre, spread in zip(targets, centres, spreads, strict=True)
    ]

    def study(sources: tuple[int, ...]) -> tuple[_Grouping, list[_Means]]:
        grouping = _group_by(digits, sources)
        return grouping, [_means(grouping, target, weights, fold) for target in centred]

    def for_each(work: Callable[..., object], items: Iterable[object]) -> list:  # type: ignore[type-arg]
        listed = list(items)
        return run_tasks(
            lambda i, _: work(listed[i]), len(listed), n_threads if len(fold) > 5000 else 1
        )

    singles = dict(zip(digits, for_each(study, ((column,) for column in digits)), strict=True))
    strength = {
        column: max(
            _evidence(m.out_of_fold, t, weights) for m, t in zip(means, centred, strict=True)
        )
        for column, (_, means) in singles.items()
    }

    def pair_evidence(pair: tuple[int, int]) -> float:
        grouping = _group_by(digits, pair)
        if len(grouping.keys) <= max(
            KN["lv"] * 8, 1.02 * max(len(singles[c][0].keys) for c in pair)
        ):
            return 0.0
        evidence = []
        for number, target in enumerate(centred):
            parts = np.array([singles[column][1][number].out_of_fold for column in pair])
            gram, moments = (
                np.einsum("in,jn->ij", parts, parts),
                np.einsum("in,n->i", parts, target),
            )
            rest = target - np.einsum("i,in->n", np.linalg.lstsq(gram, moments)[0], parts)
            evidence.append(
                _evidence(_means(grouping, rest, weights, fold).out_of_fold, rest, weights)
            )
        return max(evidence)

    paired = sorted(sorted(singles, key=lambda c: -strength[c])[:MAX_PAIRED_COLUMNS])
    pairs = [pair for pair in itertools.combinations(paired, 2) if may_pair(*pair)]
    ranked = sorted(zip(for_each(pair_evidence, pairs), pairs, strict=True), reverse=True)
    chosen = [found for found in singles.values() if len(found[0].keys) > KN["lv"]]
    chosen += for_each(
        study, (pair for evidence, pair in ranked[: KN["pairs"]] if evidence > KN["sig"])
    )
    derived: list[DerivedColumn] = []
    values: list[Floats] = []
    for grouping, means in chosen:
        for found in means:
            derived.append(DerivedColumn(grouping.sources, grouping.keys, found.table, 0.0))
            values.append(found.out_of_fold)
        if KN["cnt"]:
            # A new row is one more than those counted, so a training row leaves itself out.
            derived.append(
                DerivedColumn(grouping.sources, grouping.keys, grouping.sizes * 1.0, 0.0)
            )
            values.append(grouping.sizes[grouping.group] - 1.0)
    return tuple(derived), values


def statistic_targets(targets: Array, n_classes: int) -> list[Floats]:
    if n_classes <= 2:
        return [targets]
    commonest = np.argsort(-np.bincount(targets.astype(np.intp)), kind="stable")[:MAX_CLASSES]
    return [(targets == label) * 1.0 for label in commonest]
