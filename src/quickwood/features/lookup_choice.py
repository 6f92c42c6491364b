"""Derived columns: the count and mean target of each category, and of each useful pair of them.

A training row never sees its own target: it gets the mean over the other folds. Held-out rows feed
nothing, and get what the saved lookup table gives.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from quickwood.features.lookup import Lookup
from quickwood.runtime.arrays import Array, Floats, Ints, binary_scale
from quickwood.runtime.threads import run_tasks

NATIVE_LEVELS = 32  # A column with more levels gets derived columns.
MAX_CLASSES = 4  # The commonest classes get a mean each.
_PAIRED_COLUMNS = 12
_MAX_PAIR_MEANS = 36
_MAX_PAIR_CELLS = 30_000_000
_MIN_PAIR_GROUPS = 96  # Trees find fewer combinations by themselves.
_STUDIED_CELLS = 50_000  # Of the targets, to choose pairs by.
FOLDS = 16
LEAST_WEIGHT = 2.0**-20  # Of the largest.
_SIGNIFICANCE = 3.0


class _Rows(NamedTuple):
    digits: dict[int, Array]  # As in `Lookup`.
    targets: list[Floats]  # Centred, and at most about 1.
    weights: Floats
    fold: Ints


class _Grouping(NamedTuple):
    keys: Ints
    group: Ints  # Of each row.
    sizes: Ints


def _group_by(rows: _Rows, sources: tuple[int, ...]) -> _Grouping:
    keys = rows.digits[sources[-1]]
    radix = int(keys.max()) + 1
    if sources[1:]:
        keys = rows.digits[sources[0]] * radix + keys
    if keys.max() > 8 * len(keys):
        found, group, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    else:
        sizes = np.bincount(keys)
        found, group = np.flatnonzero(sizes), (np.cumsum(sizes > 0) - 1)[keys]
        sizes = sizes[found]
    return _Grouping(found // radix << 32 | found % radix, group, sizes)


def _summable(numbers: Floats) -> Floats:
    """Rounded so that their sums are exact. Otherwise taking a row's fold out of a sum would leave
    a trace of its target in the last bits, which trees do find."""
    grid = binary_scale(np.abs(numbers).max()) * 2.0 ** (len(numbers).bit_length() - 52)
    return np.rint(numbers / grid) * grid


def shrunk_means(
    group: Ints, fold: Ints, weights: Floats, amounts: Floats, squares: float, n_rows: int
) -> tuple[Floats, Floats]:
    """Each group's mean, and each entry's group's mean over the other folds.

    They are shrunk towards 0, in proportion to the variance within groups over that between them.
    An entry is one or more of `n_rows`, with the sums of their weights and weighted targets.
    `squares` is the weighted sum of all the targets' squares.
    """
    sums, totals = np.bincount(group, amounts), np.bincount(group, weights)
    explained = float((sums * sums / totals).sum())
    within = (squares - explained) / max(n_rows - len(sums), 1)
    between = (explained - within * len(sums)) / n_rows
    mean_weight = weights.sum() / n_rows
    prior = 0.4 * np.clip(within / between if between > 0 else np.inf, 1, 200) * mean_weight
    cell = group * FOLDS + fold
    other_sums = sums[group] - np.bincount(cell, amounts)[cell]
    other_totals = totals[group] - np.bincount(cell, weights)[cell]
    return sums / (totals + prior), other_sums / (other_totals + prior)


def _means(rows: _Rows, grouping: _Grouping, target: Floats) -> tuple[Floats, Floats]:
    amounts = _summable(target * rows.weights)
    squares = float((amounts * target).sum())
    return shrunk_means(grouping.group, rows.fold, rows.weights, amounts, squares, len(target))


def _evidence(rows: _Rows, predicted: Floats, target: Floats) -> float:
    """How many standard errors the agreement of out-of-fold means with the target is above none."""
    products = predicted * target * rows.weights
    return float(products.sum() / (np.sqrt(2 * (products * products).sum()) or 1.0))


def _useful_pairs(
    rows: _Rows, may_pair: Callable[[int, int], bool], n_threads: int
) -> list[tuple[int, int]]:
    """Best first: pairs that explain what their columns do not, or about as much as they do."""
    groupings = {column: _group_by(rows, (column,)) for column in rows.digits}
    means = {c: [_means(rows, groupings[c], t)[1] for t in rows.targets] for c in groupings}
    strength = {
        c: max(map(_evidence, itertools.repeat(rows), means[c], rows.targets)) for c in means
    }
    strongest = sorted(sorted(strength, key=lambda column: -strength[column])[:_PAIRED_COLUMNS])
    pairs = [pair for pair in itertools.combinations(strongest, 2) if may_pair(*pair)]

    def judge(number: int, _: int) -> float:
        pair, best = pairs[number], 0.0
        grouping = _group_by(rows, pair)
        if len(grouping.keys) <= max(
            _MIN_PAIR_GROUPS, *(1.02 * len(groupings[c].keys) for c in pair)
        ):
            return best
        for i, target in enumerate(rows.targets):
            alone = _evidence(rows, _means(rows, grouping, target)[1], target)
            if alone > 0.95 * max(strength[column] for column in pair):
                best = max(best, alone)
                continue
            parts = np.array([means[column][i] for column in pair])
            gram, moments = np.einsum("in,jn", parts, parts), np.einsum("in,n", parts, target)
            rest = target - np.einsum("i,in", np.linalg.lstsq(gram, moments)[0], parts)
            best = max(best, _evidence(rows, _means(rows, grouping, rest)[1], rest))
        return best

    ranked = sorted(zip(run_tasks(judge, len(pairs), n_threads), pairs, strict=True), reverse=True)
    return [pair for evidence, pair in ranked if evidence > _SIGNIFICANCE]


def _centred(target: Floats, weights: Floats) -> Floats:
    target = target - np.average(target, weights=weights)
    return target / (np.abs(target).max() or 1.0)


def digits_of(codes: Floats) -> Ints:
    """Codes as the digits of a `Lookup`'s key: 0 if missing, and otherwise the code plus 1."""
    return np.fmax(codes + 1.0, 0).astype(np.int64)


def most_pairs(n_rows: int, n_targets: int) -> int:
    return min(_MAX_PAIR_MEANS, _MAX_PAIR_CELLS // n_rows) // n_targets


def derive_columns(
    codes: dict[int, Floats],
    singles: list[int],
    targets: list[Floats],
    weights: Floats,
    folds: Ints,
    may_pair: Callable[[int, int], bool] | None,
    seed: int,
    n_threads: int,
) -> tuple[tuple[Lookup, ...], list[Floats]]:
    """The lookup tables, and their values for the training rows, whose category `codes` are given.

    `targets` are the numbers to average: the target itself, or whether a row is of some class.
    `folds` are below `FOLDS`.
    """
    n_rows, rng = len(weights), np.random.default_rng(seed)
    n_threads = n_threads if n_rows > 5000 else 1
    digits = {column: digits_of(values) for column, values in codes.items()}
    targets = [_centred(target, weights) for target in targets]
    weights = _summable(np.maximum(weights / weights.max(), LEAST_WEIGHT))
    rows = _Rows(digits, targets, weights, folds)
    some = np.flatnonzero(rng.random(n_rows) * n_rows * len(targets) < _STUDIED_CELLS)
    studied = _Rows(
        {column: values[some] for column, values in digits.items()},
        [target[some] for target in targets], weights[some], rows.fold[some],
    )  # fmt: skip
    pairs = _useful_pairs(studied, may_pair, n_threads) if may_pair and len(codes) > 1 else []
    chosen = [*((column,) for column in singles), *pairs[: most_pairs(n_rows, len(targets))]]

    def columns_of(number: int, _: int) -> list[tuple[Lookup, Floats]]:
        grouping = _group_by(rows, chosen[number])
        # A new row is one more than those counted, so a training row leaves itself out.
        sizes = grouping.sizes.astype(np.float64)
        counts = sizes, sizes[grouping.group] - 1
        found = [*(_means(rows, grouping, target) for target in targets), counts]
        return [(Lookup(chosen[number], grouping.keys, table, 0.0), own) for table, own in found]

    columns = list(itertools.chain(*run_tasks(columns_of, len(chosen), n_threads)))
    return tuple(column for column, _ in columns), [values for _, values in columns]


def statistic_classes(targets: Array, n_outputs: int) -> Ints | None:
    """The classes that get a mean each, or None if the target itself is averaged."""
    if n_outputs == 1:
        return None
    return np.argsort(-np.bincount(targets.astype(np.intp)), kind="stable")[:MAX_CLASSES]


def statistic_targets(targets: Array, classes: Ints | None) -> list[Floats]:
    return [targets] if classes is None else [(targets == label) * 1.0 for label in classes]
