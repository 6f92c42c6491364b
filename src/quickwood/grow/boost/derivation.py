"""Decides which derived columns a table can have. Held-out rows feed none, nor the choice."""

import functools
from collections.abc import Callable, Collection

import numpy as np

from quickwood.features.lookup_choice import (
    MAX_CLASSES,
    NATIVE_LEVELS,
    derive_columns,
    statistic_classes,
    statistic_targets,
)
from quickwood.features.weighted_sum import choose_sums
from quickwood.grow.boost.extension import Extended, Extension
from quickwood.grow.boost.kinds import booster_kind
from quickwood.grow.boost.problem import Problem
from quickwood.grow.boost.record import SPLIT
from quickwood.grow.boost.rounds import Run, Stopping, boost
from quickwood.grow.boost.state import Rules
from quickwood.runtime.arrays import Array, Floats, Ints

THIN_ROWS = 100  # A level, on average.
# The small model that ranks columns.
_SCOUT_ROWS, _SCOUT_BINS, _SCOUT_ROUNDS = 10_000, 63, 20
_SCOUT_RULES = Rules(learning_rate=0.35, max_leaves=16, column_share_by_split=0.5, l2=0.5)


def may_pair(rules: Rules, *columns: int) -> bool:
    if rules.max_path_columns or (len(rules.direction) and rules.direction[list(columns)].any()):
        return False
    groups = rules.groups()
    return not groups or any(np.isin(columns, group).all() for group in groups)


def thin_columns(n_levels: Ints, n_rows: int, n_outputs: int) -> tuple[int, ...]:
    """Native splits on many thin levels overfit, and would crowd out the derived columns."""
    is_thin = (n_levels > NATIVE_LEVELS) & (n_rows < THIN_ROWS * n_levels)
    return tuple(np.flatnonzero(is_thin).tolist()) if n_outputs <= MAX_CLASSES else ()


def _category_columns(
    problem: Problem, rows: Ints, folds: Ints, allows: Callable[[int, int], bool] | None, seed: int
) -> Extension:
    matrix, n_levels = problem.parts[0], problem.n_levels
    targets, n_outputs = problem.targets[rows], problem.objective.n_outputs
    many_levels = np.flatnonzero(n_levels > NATIVE_LEVELS).tolist()
    columns, values = derive_columns(
        {column: matrix[:, column][rows] for column in np.flatnonzero(n_levels).tolist()},
        many_levels,
        list(np.ascontiguousarray(targets.T[:MAX_CLASSES]))
        if targets.ndim > 1
        else statistic_targets(targets, statistic_classes(targets, n_outputs)),
        problem.weights[rows],
        folds,
        allows,
        seed,
        problem.n_threads,
    )
    for i, own in enumerate(values if len(rows) < len(matrix) else ()):
        values[i] = np.full(len(matrix), np.nan)
        values[i][rows] = own
    return Extension(columns, tuple(values), thin_columns(n_levels, len(rows), n_outputs))


def _scout(
    problem: Problem, rows: Ints, scores: Floats, seed: int, deadline: float, matrix: Floats,
    n_levels: Ints,
) -> Floats:  # fmt: skip
    """Each column's gain in a small model of these rows, which `matrix` holds."""
    is_shared = problem.objective.n_outputs > 1
    small = Problem(
        [matrix], n_levels, problem.targets[rows], problem.weights[rows], problem.objective,
        _SCOUT_BINS, problem.n_threads, None if problem.context is None else problem.context[rows],
    )  # fmt: skip
    rules = _SCOUT_RULES._replace(max_step=problem.objective.max_step)
    features = small.features(Extension())
    kind, first = booster_kind(problem.objective, is_shared), scores.take(rows, 1)
    run = Run(small.booster(kind, features, rules, 1.0, None, first, small.n_threads), 1, seed)
    boost([run], Stopping(_SCOUT_ROUNDS * (1 + is_shared), deadline=deadline), 1)
    splits = np.concatenate([tree.splits for tree in run.history.notes]).view(SPLIT)
    gains: Array = np.bincount(splits["column"], splits["gain"], len(n_levels))
    return gains


def derive(
    problem: Problem, rules: Rules, kinds: list[str], rows: Ints, folds_of: Callable[[], Ints],
    scores: Floats, seed: int, deadline: float, clocks: Collection[int], most_sums: int,
) -> Extension:  # fmt: skip
    """Of these `KINDS`, from the training `rows` of a dense table.

    `folds_of` gives each of those rows a fold. `scores` are those before the first tree.
    No sum has one of the `clocks`, as it would follow the time without limit.
    """
    matrix, extension = problem.parts[0], Extension()
    allows = functools.partial(may_pair, rules)
    if problem.n_levels.any():
        extension = _category_columns(
            problem, rows, folds_of(), allows if "category_pairs" in kinds else None, seed
        )
    # A constrained column must not take the place of one that can be summed.
    numbers = [c for c in np.flatnonzero(problem.n_levels == 0).tolist() if allows(c)]
    numbers = [column for column in numbers if column not in clocks]
    if "number_pairs" not in kinds or len(numbers) < 2:
        return extension
    rows = problem.sample(rows, _SCOUT_ROWS)
    sums = choose_sums(
        (Extended(matrix, extension) if extension.columns else matrix)[rows],
        np.pad(problem.n_levels, (0, len(extension.columns))),
        numbers,
        allows,
        functools.partial(_scout, problem, rows, scores, seed, deadline),
        most_sums,
    )
    return extension._replace(columns=extension.columns + sums)
