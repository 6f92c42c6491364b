"""Random ensembles and tables, and a slow walk to check predictions against."""

import numpy as np

from quickwood.model.ensemble import Ensemble
from quickwood.model.trees import CATEGORICAL, MISSING_LEFT, join_trees, make_trees

N_LEVELS = {0: 5, 1: 3000}  # The category columns.
N_COLUMNS = 6


def random_table(rng, n_rows):
    """Columns: two categories, normal, one ulp apart, extreme, and small whole numbers."""
    extremes = [-np.inf, -1e300, -1e-300, -0.0, 0.0, 1e-50, 3e38, 4e38, np.inf]
    table = np.column_stack([
        rng.integers(0, 5, n_rows),
        rng.integers(0, 40, n_rows) * 75,
        rng.normal(size=n_rows),
        1 + rng.integers(0, 6, n_rows) * 2.0**-52,
        rng.choice(extremes, n_rows),
        rng.integers(-3, 3, n_rows),
    ])  # fmt: skip
    table[rng.random(table.shape) < rng.choice([0, 0.2])] = np.nan
    return table


def random_tree(rng, table, n_splits, columns, width, output):
    splits, sets = [], []
    leaves = iter(range(n_splits + 1))

    def grow(size):
        if size == 0:
            return ~next(leaves)
        column, flags = int(rng.choice(columns)), int(rng.integers(2))
        seen = table[~np.isnan(table[:, column]), column]
        seen = seen if len(seen) else np.zeros(1)
        threshold = rng.choice(seen)
        if column in N_LEVELS:
            threshold, flags = len(sets), flags | CATEGORICAL
            sets.append(np.unique(rng.choice(seen, rng.integers(0, 20))))
        number, n_left = len(splits), int(rng.integers(size))
        splits.append([column, threshold, flags, None])
        splits[number][3] = (grow(n_left), grow(size - 1 - n_left))
        return number

    grow(n_splits)
    column, threshold, flags, children = zip(*splits, strict=True) if splits else [()] * 4
    return make_trees(
        split_start=[0, n_splits], weight=[rng.uniform(0.5, 2)], output=[output], round=[0],
        seed=[0], column=column, threshold=threshold, flags=flags, gain=np.ones(n_splits),
        children=np.reshape(children, (-1, 2)), leaf_value=rng.permutation(n_splits + 1),
        leaf_weight=np.ones(n_splits + 1), leaf_rows=np.ones(n_splits + 1), leaf_impurity=[],
        values=rng.normal(size=(n_splits + 1, width)),
        set_start=np.cumsum([0, *map(len, sets)]), set_codes=np.concatenate([[], *sets]),
    )  # fmt: skip


def random_ensemble(rng, table, n_trees, max_splits, width=1, n_outputs=None, **options):
    n_outputs = n_outputs or width
    columns = rng.choice(N_COLUMNS, rng.integers(1, 9))
    trees = [
        random_tree(
            rng, table, int(rng.integers(max_splits + 1)), columns, width,
            rng.integers(n_outputs - width + 1),
        )
        for _ in range(n_trees)
    ]  # fmt: skip
    return Ensemble(join_trees(trees), N_COLUMNS, rng.normal(size=n_outputs), **options)


def slow_leaf(trees, tree, row):
    first = trees.split_start[tree]
    node = 0 if trees.split_start[tree + 1] > first else -1
    while node >= 0:
        split = first + node
        value, threshold = float(row[trees.column[split]]), trees.threshold[split]
        left = bool(trees.flags[split] & MISSING_LEFT)
        if trees.flags[split] & CATEGORICAL:
            start, stop = trees.set_start[int(threshold) : int(threshold) + 2]
            left ^= value in trees.set_codes[start:stop]
        elif not np.isnan(value):
            left = value <= threshold
        node = trees.children[split, 0 if left else 1]
    return ~node


def slow_leaves(ensemble, table):
    trees = range(ensemble.n_trees)
    return np.array([[slow_leaf(ensemble.trees, tree, row) for tree in trees] for row in table])
