"""A few rows that stand for many, so that parts of a table can agree on a best constant."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from quickwood.objectives.objective import Objective
from quickwood.runtime.arrays import Array, Floats


class Summary(NamedTuple):
    """Weighted values with the range, total weight and mean of many."""

    values: Floats
    weights: Floats
    offset: Floats | None = None  # (values, outputs).

    def best_constant(self, objective: Objective, unit: float) -> Floats:
        """The objective's best constant, in its own units: those of the targets over `unit`."""
        return objective.best_constant(self.values / unit, self.weights, self.offset)


def joined(summaries: Iterable[Summary]) -> Summary:
    values, weights, offsets = zip(*summaries, strict=True)
    given = [offset for offset in offsets if offset is not None]
    offset = np.concatenate(given) if given else None
    return Summary(np.concatenate(values), np.concatenate(weights), offset)


def summarise(values: Floats, weights: Floats) -> Summary:
    if len(values) == 0:
        return Summary(values, weights)
    low, high = values.min(), values.max()
    # A mean would lose the digits that tell large, close values apart.
    upper = ((values - low) / (high - low) * weights).sum() if high > low else 0.0
    return Summary(np.array([low, high]), np.array([weights.sum() - upper, upper]))


def is_summarised(objective: Objective) -> bool:
    """Whether a `Summary` has the best constant of its rows, as it has not for a quantile."""
    return objective.predicts_mean or objective.link in ("logistic", "softmax")


def summarise_targets(
    objective: Objective, targets: Floats, weights: Floats, offset: Floats | None
) -> Summary:
    if objective.link == "identity" or not len(targets):
        return summarise(targets if offset is None else targets - offset[:, 0], weights)
    if objective.link == "exp":
        summary = summarise(targets, weights)
        mean = None if offset is None else np.log(np.average(np.exp(offset), 0, weights))
    else:
        totals: Array = np.bincount(targets.astype(np.intp), weights)
        summary = Summary(np.arange(len(totals), dtype=np.float64), totals)
        mean = None if offset is None else np.average(offset, 0, weights)
    if mean is None:
        return summary
    return summary._replace(offset=np.tile(mean, (len(summary.values), 1)))
