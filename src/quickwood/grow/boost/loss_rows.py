"""Lays out an objective and its rows for the kernels."""

import math

import numpy as np

from quickwood.grow.boost.gradients import WIDTH
from quickwood.grow.boost.state import LossRows
from quickwood.objectives.objective import Objective
from quickwood.objectives.registry import formula_number
from quickwood.runtime.arrays import Array, Floats, binary_scale, for_kernel


def weight_format(
    smallest: float, largest: float, mean_log: float, n_rows: int
) -> tuple[float, bool]:
    """`LossRows.weight_quantum` and `has_wide_weights`, from the weights' range and mean log2."""
    if smallest == largest == 1:
        return 0.0, False
    quantum = binary_scale(largest) * 2.0 ** -min(49, 61 - n_rows.bit_length())
    return quantum, bool(math.log2(largest) > mean_log + 7)


def make_loss_rows(
    objective: Objective,
    targets: Floats,
    weights: Floats,
    held_out: Array | None,
    scores: Floats,
    subsample: float,
) -> LossRows:
    """`scores` is (outputs, rows), and is updated in place as trees are added."""
    n_rows, smallest, largest = len(targets), weights.min(), weights.max()
    mean_log = np.log2(weights).mean() if smallest < largest else math.log2(largest)
    quantum, has_wide_weights = weight_format(smallest, largest, mean_log, n_rows)
    has_formula = objective.formula is not None
    return LossRows(
        loss=formula_number(objective),
        parameter=float(objective.parameter),
        has_bounded_gradients=objective.has_bounded_gradients,
        targets=for_kernel(targets, np.float64),
        weights=for_kernel(weights if weights.strides[0] else (), np.float64),
        held_out=for_kernel(() if held_out is None else held_out, np.uint8),
        scores=scores,
        log_totals=np.zeros((n_rows + WIDTH) * (objective.link == "softmax" and has_formula)),
        given=np.zeros((0 if has_formula else 2, *scores.shape)),
        subsample=float(subsample),
        first_row=0,
        total_rows=n_rows,
        weight_quantum=quantum,
        has_wide_weights=has_wide_weights,
    )
