"""The columns that a model relies on, judged by shuffling them in rows that it did not see."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from quickwood.cli.summaries import classes_of
from quickwood.explain.importance.tables import default_metric, named_groups, permuted, split_table
from quickwood.explain.subject import subject_of, thinned
from quickwood.model.fitted import fitted_model
from quickwood.runtime.arrays import Floats
from quickwood.selection.metrics import SQUARED_ERROR, OrderMetric

_MOST_COLUMNS = 30  # Of a wider table, only those that the trees gained most from are shuffled.
_MOST_PREDICTIONS = 300_000
_MOST_ROWS = 10_000


class LossRises(NamedTuple):
    """How far a model's leading loss rises, by column, when that column is shuffled."""

    n_rows: int
    rises: dict[str, tuple[float, float]]  # The mean and its standard error.


def loss_rises(model: Any, X: Any, y: Any, weights: Floats, out_of_bag: bool = False) -> LossRises:
    """Shuffle each column of rows that the model did not see, and measure the rise in loss.

    With `out_of_bag`, the rows are a forest's training table.
    """
    fitted = fitted_model(model)
    # A class that only these rows have tells nothing of columns.
    if fitted.n_targets == 1 and (classes := classes_of(fitted)):
        weights = weights * np.isin(np.asarray(y), classes)
    if not weights.any():
        return LossRises(0, {})
    subject = subject_of(model).reading(X)
    data, named = subject.read(X, y, weights), named_groups(subject, None)
    if subject.has_trees:
        best = split_table(subject, named).sorted_by("impurity")["column"][:_MOST_COLUMNS]
        named = {name: named[name] for name in best}
    most_rows = int(np.clip(_MOST_PREDICTIONS // len(named), 200, _MOST_ROWS))
    data = thinned(subject, data, most_rows)
    metric = default_metric(subject, data)
    # A score of the order takes its standard error from the repeats.
    n_repeats = int(
        np.clip(1000 // len(data.targets), 3 if isinstance(metric, OrderMetric) else 1, 5)
    )
    # R² would measure each fold in a unit of its own.
    is_in_units = metric is SQUARED_ERROR and fitted.n_targets == 1
    scoring = "neg_mean_squared_error" if is_in_units else None
    table = split_table(subject, named)
    table = permuted(subject, data, named, out_of_bag, scoring, n_repeats, 0, table)
    figures = table["oob_permutation" if out_of_bag else "permutation"], table["standard_error"]
    pairs = zip(*figures, strict=True)
    return LossRises(len(data.targets), dict(zip(table["column"], pairs, strict=True)))


def shares_of_rise(names: Sequence[str], folds: Sequence[LossRises]) -> dict[str, float]:
    """Each column's share of the rise over all folds; 0 if chance could explain its rise."""
    rise, variance = np.zeros((2, len(names)))
    for fold in folds:
        mean, error = fold.n_rows * np.array([fold.rises.get(name, (0, 0)) for name in names]).T
        rise, variance = rise + mean, variance + error**2
    rise[~(rise > 2 * np.sqrt(variance))] = 0
    return dict(zip(names, (rise / (rise.sum() or 1)).tolist(), strict=True))
