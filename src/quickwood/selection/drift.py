"""Carries a trend a little way past the last training row, where trees alone stay flat."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from quickwood.model.ensemble import Ensemble
from quickwood.model.trees import MISSING_LEFT, join_trees, make_trees

_STEPS = 8


class Clock(NamedTuple):
    """The column that has the time, and its range on the training rows."""

    column: int
    first: float
    last: float


def expected_drift(biases: Sequence[float]) -> float:
    """The mean of what each forward fold's model lacked on later rows, shrunk if they disagree."""
    scale = float(np.abs(biases).max(initial=0))
    if len(biases) < 2 or not scale:
        return 0.0
    mean, variance = np.mean(biases) / scale, np.var(np.divide(biases, scale), ddof=1)
    return float(scale * mean**3 / (mean**2 + variance / len(biases)))


def with_drift(ensemble: Ensemble, clock: Clock, horizon: float, drift: float) -> Ensemble:
    """Add a tree that climbs by `drift` over the `horizon`, a share of the clock's range.

    It is 0 on every training row, and flat again beyond the horizon, as no fold looked further.
    """
    trees, steps = ensemble.trees, np.arange(_STEPS)
    first_tree = slice(trees.split_start[1] + 1)
    is_past = np.arange(_STEPS + 1) == 0
    # Each split sends the latest step right, so that every node has the training rows' weight.
    ramp = make_trees(
        split_start=[0, _STEPS],
        weight=[1.0],
        output=[0],
        round=trees.round[-1:] + 1,
        seed=[0],
        column=np.full(_STEPS, clock.column),
        threshold=clock.last + (clock.last - clock.first) * horizon * steps[::-1] / _STEPS,
        children=np.column_stack([[*steps[1:], ~0], ~(_STEPS - steps)]),
        flags=np.full(_STEPS, MISSING_LEFT),
        gain=np.zeros(_STEPS),
        leaf_value=np.arange(_STEPS + 1),
        leaf_weight=is_past * trees.leaf_weight[first_tree].sum(),
        leaf_rows=is_past * trees.leaf_rows[first_tree].sum(),
        leaf_impurity=[],
        values=np.append(0, (steps + 0.5) / _STEPS)[:, None] * drift,
        set_start=[0],
        set_codes=[],
    )
    return dataclasses.replace(ensemble, trees=join_trees([trees, ramp]))
