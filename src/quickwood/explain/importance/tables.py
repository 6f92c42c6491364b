"""Permutation importance, and the table that sets it beside what the trees say."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from sklearn.utils import check_random_state

from quickwood.data.training import TrainingTable
from quickwood.explain.importance.rewalk import MOST_GROUPS
from quickwood.explain.importance.splits import impurity_importances, split_counts
from quickwood.explain.importance.swaps import (
    MOST_BLOCK_ROWS,
    Swapper,
    shared_features,
    swapper_type,
)
from quickwood.explain.named_arrays import NamedArrays
from quickwood.explain.provenance import bagged_rows, out_of_bag_problem, read_with_origin
from quickwood.explain.subject import (
    WRAPPED_MODEL,
    Subject,
    by_user_column,
    check_count,
    subject_of,
)
from quickwood.explain.unseen_rows import evidence_for
from quickwood.explain.usage import used_columns
from quickwood.runtime.arrays import Array, Floats, Ints, by_rows
from quickwood.runtime.docstrings import described
from quickwood.selection import metrics
from quickwood.selection.metrics import Metric, OrderMetric, RowLoss
from quickwood.selection.splits import Validation

Groups = Mapping[str, Sequence[str | int]] | None
_HELD_PREDICTIONS = 1 << 24  # Numbers in memory for one pass over the rows.


@described(model=WRAPPED_MODEL)
def importances(
    model: Any,
    X: Any = None,
    y: Any = None,
    *,
    groups: Groups = None,
    scoring: Any = None,
    n_repeats: int = 5,
    random_state: Any = 0,
    sample_weight: Any = None,
    validation: Validation = "auto",
) -> NamedArrays:
    """Every kind of importance that the model and the data allow, most important column first.

    Permutation is never judged on rows that the model is known to have seen. Given its training
    table, a forest is judged out of bag. Any other model, and a forest of rows in time order, is
    judged by a copy that is fitted on three quarters of the table.

    Returns
    -------
    table : dict of arrays
        "column", "impurity" and "splits"; with X and y, also "permutation" or "oob_permutation",
        and "standard_error". `to_frame()` makes a data frame of it.

    Examples
    --------
    >>> import quickwood as qw
    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> model = qw.GradientBoostingRegressor(n_estimators=20).fit(X[:300], y[:300])
    >>> sorted(qw.importances(model, X[300:], y[300:])["column"][:2].tolist())
    ['bmi', 's5']
    """
    subject = subject_of(model)
    if X is None:
        if y is not None or scoring is not None or sample_weight is not None:
            raise ValueError("y, scoring and sample_weight need X as well")
        if not subject.has_trees:
            raise ValueError(f"This {subject.kind} has no trees of its own; give X and y")
        return split_table(subject, named_groups(subject, groups)).sorted_by("impurity")
    subject = subject.reading(X)
    named = named_groups(subject, groups)
    table = split_table(subject, named)
    data, origin = read_with_origin(subject, X, y, sample_weight)
    subject, data, origin, *_ = evidence_for(subject, X, data, origin, validation)
    out_of_bag = origin == "out_of_bag"
    return permuted(subject, data, named, out_of_bag, scoring, n_repeats, random_state, table)


@described(
    model=WRAPPED_MODEL,
    out_of_bag=(
        "bool",
        "If so, X and y are a forest's training table, and each row is predicted only by "
        "the trees that did not see it.",
    ),
)
def permutation_importance(
    model: Any,
    X: Any,
    y: Any,
    *,
    groups: Groups = None,
    scoring: Any = None,
    n_repeats: int = 5,
    random_state: Any = 0,
    sample_weight: Any = None,
    out_of_bag: bool = False,
) -> NamedArrays:
    """Measure how far the score falls when each column, or group of columns, is shuffled.

    Returns
    -------
    table : dict of arrays
        "column", "permutation" or "oob_permutation", and "standard_error".

    Examples
    --------
    >>> import quickwood as qw
    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> model = qw.GradientBoostingRegressor(n_estimators=20).fit(X[:300], y[:300])
    >>> list(qw.permutation_importance(model, X[300:], y[300:]))
    ['column', 'permutation', 'standard_error']
    """
    subject = subject_of(model).reading(X)
    named, data = named_groups(subject, groups), subject.read(X, y, sample_weight)
    if out_of_bag and (problem := out_of_bag_problem(subject, data)):
        raise ValueError(f"There are no out-of-bag rows: {problem}")
    return permuted(
        subject, data, named, out_of_bag, scoring, n_repeats, random_state, _labelled(named)
    )


def _labelled(named: Mapping[str, Ints]) -> NamedArrays:
    return NamedArrays(column=np.array(list(named), object))


def split_table(subject: Subject, named: Mapping[str, Ints]) -> NamedArrays:
    """The groups, with what the trees say of them, if there are trees."""
    table = _labelled(named)
    if subject.has_trees:
        for name, measure in (("impurity", impurity_importances), ("splits", split_counts)):
            by_column = by_user_column(subject.schema, measure(subject.ensemble))
            table[name] = np.array([by_column[columns].sum() for columns in named.values()])
    return table


def named_groups(subject: Subject, groups: Groups) -> dict[str, Ints]:
    """The given groups, and each other feature as a group of its own. An offset is no feature."""
    named: dict[str, Ints] = {}
    no_features = subject.offset_columns
    taken = set(no_features)
    names = subject.schema.names
    for name, members in (groups or {}).items():
        columns = {
            subject.position(m) for m in ([members] if isinstance(members, str) else members)
        }
        if wrong := columns & no_features:
            raise ValueError(f"The column {names[min(wrong)]!r} is an offset, not a feature")
        if twice := columns & taken:
            raise ValueError(f"The column {names[min(twice)]!r} is in two groups")
        named[str(name)] = np.array(sorted(columns), np.int64)
        taken |= columns
    for column, name in enumerate(names):
        if column not in taken:
            if name in named:
                raise ValueError(f"The group {name!r} has the name of a column outside it")
            named[name] = np.array([column])
    return named


def default_metric(subject: Subject, data: TrainingTable) -> Metric:
    """The model's leading metric, or the squared error if that one cannot score these targets."""
    metric = metrics.leading_metric(subject.core.model, data.output_sizes)
    return metric if metric.accepts(data.targets) else metrics.SQUARED_ERROR


def _row_loss(scoring: Any, subject: Subject, data: TrainingTable) -> RowLoss | None:
    """Each row's loss, if the score is a constant less the mean of one."""
    if isinstance(metric := default_metric(subject, data), OrderMetric):
        if scoring is not None:
            raise ValueError(f"A {subject.kind} is scored by its {metric.label}; leave out scoring")
        return None
    if scoring is None:
        if metric is not metrics.SQUARED_ERROR:
            return metric.row_losses
        scoring = "r2"
    if sizes := data.output_sizes:
        known = (
            {} if subject.decision.threshold is not None else {"accuracy": metrics.mistakes(sizes)}
        )
        if len(sizes) == 1:
            known["neg_log_loss"] = metrics.LOG_LOSS.row_losses
            known["neg_brier_score"] = metrics.brier_score(sizes).row_losses
    else:
        known = {
            "r2": metrics.unexplained_variance(data.targets, data.weights),
            "neg_mean_squared_error": metrics.SQUARED_ERROR.row_losses,
            "neg_mean_absolute_error": metrics.ABSOLUTE_ERROR.row_losses,
        }
    return known.get(scoring) if isinstance(scoring, str) else None


def permuted(
    subject: Subject,
    data: TrainingTable,
    named: Mapping[str, Ints],
    out_of_bag: bool,
    scoring: Any,
    n_repeats: int,
    random_state: Any,
    table: NamedArrays,
) -> NamedArrays:
    """The table of these groups, with their permutation importances and sorted by them."""
    check_count("n_repeats", n_repeats, 1)
    seen = None
    if out_of_bag:
        data, seen = bagged_rows(subject, data)
    n_rows, groups = len(data.targets), list(named.values())
    generator = check_random_state(random_state)
    donors = np.array([generator.permutation(n_rows) for _ in range(n_repeats)])
    matrix = by_rows(data.matrix)
    loss = _row_loss(scoring, subject, data)
    held_rows = n_rows if loss is None else min(n_rows, MOST_BLOCK_ROWS)
    n_outputs = sum(data.output_sizes) or data.targets.shape[1]
    step = int(np.clip(_HELD_PREDICTIONS // (held_rows * n_repeats * n_outputs), 1, MOST_GROUPS))
    is_used = used_columns(subject)
    used = [number for number, columns in enumerate(groups) if is_used[columns].any()]
    figures = np.zeros((2, len(groups)))
    alone = [number for number in used if shared_features(subject.schema, groups[number])]
    together = [number for number in used if number not in alone]
    batches = [together[first : first + step] for first in range(0, len(together), step)]
    for numbers in batches + [[number] for number in alone]:
        swapper = swapper_type(subject)(subject, matrix, donors, [groups[i] for i in numbers], seen)
        figures[:, numbers] = (
            _by_row(swapper, data, loss) if loss else _by_scorer(swapper, data, scoring)
        )
    name = "oob_permutation" if out_of_bag else "permutation"
    return NamedArrays({**table, name: figures[0], "standard_error": figures[1]}).sorted_by(name)


def _by_row(swapper: Swapper, data: TrainingTable, loss: RowLoss) -> Array:
    """The error is that of a mean over rows, so it covers the luck of both rows and shuffles."""
    shares = data.weights / data.weights.sum()

    def moments(rows: slice, own: Floats, swapped: Floats) -> Floats:
        targets, share = data.targets[rows], shares[rows, None]
        rise = loss(swapped, targets[:, None, None]) - loss(own, targets)[:, None, None]
        part = share * rise.mean(axis=2)
        return np.sum([part, part * share, part * part], axis=1)

    mean, mixed, squares = np.sum(swapper.each_block(moments), axis=0)
    variance = squares - 2 * mean * mixed + mean**2 * (shares**2).sum()
    return np.array([mean, np.sqrt(variance.clip(0))])


def _by_scorer(swapper: Swapper, data: TrainingTable, scoring: Any) -> Array:
    """The error is how far chance moves a useless column, whose true order is one more shuffle."""
    from quickwood.explain.importance.scorers import (
        scorer_for,  # sklearn.metrics is slow to import.
    )

    score: Callable[[Floats], float]
    if scoring is None:
        metric = default_metric(swapper.subject, data)
        score = functools.partial(metric.mean, targets=data.targets, weights=data.weights)
    else:
        score = scorer_for(scoring, data, swapper.subject.decision)
    parts = swapper.each_block(lambda _, own, swapped: (own, swapped))
    own, swapped = map(np.concatenate, zip(*parts, strict=True))
    if swapper.subject.classes:  # Equal shares must tie, in whichever order they were added.
        own, swapped = own.round(12), swapped.round(12)
    falls = score(own) - np.array(
        [list(map(score, group)) for group in swapped.transpose(1, 2, 0, 3)]
    )
    n_repeats = falls.shape[1]
    spread = falls.std(axis=1, ddof=1) if n_repeats > 1 else np.full(len(falls), np.nan)
    return np.array([falls.mean(axis=1), spread * math.sqrt(1 + 1 / n_repeats)])
