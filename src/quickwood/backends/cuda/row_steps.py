"""What a GPU thread does for one training row, as ordinary helpers.

Where the CPU takes eight rows in a vector, these take one, through the same formulas.
"""

from typing import NamedTuple

import numpy as np

from quickwood.grow.boost.gradients import power_of_two, rounded, row_noise
from quickwood.grow.boost.losses import SOFTMAX, derivatives, loss_value
from quickwood.grow.boost.state import NONE, WITH_MISSING, Objective, Tree
from quickwood.grow.boost.sums import nearest_integer, pack
from quickwood.grow.boost.tree import leaf_step, left_bins_of
from quickwood.model.trees import CATEGORICAL, MISSING_LEFT
from quickwood.runtime.arrays import Array, Ints
from quickwood.runtime.elementary import exp, log
from quickwood.runtime.jit import inline
from quickwood.runtime.random import draw
from quickwood.runtime.vectors import convert, larger, reinterpret, smaller, vector


class DeviceTable(NamedTuple):
    n_rows: int
    n_columns: int
    bins: Array  # By row.
    slots: Ints  # Where each column starts in a histogram.
    order: Ints  # Two buffers of row numbers, as in `Rows`.
    packed: Ints  # (planes, rows): what each row adds to a histogram.


@inline
def _is_held_out(objective: Objective, row: int) -> bool:
    return len(objective.held_out) > 0 and objective.held_out[row] != 0


@inline
def _noise(objective: Objective, key: int, row: int) -> int:
    """A vector of one lane, since only those wrap around at 32 bits."""
    return convert(row_noise(key, vector(np.uint32(objective.first_row + row)))[0], np.int64)


@inline
def total_exponents(objective: Objective, row: int) -> None:
    scores, n_rows, top, total = objective.scores, len(objective.targets), -np.inf, 0.0
    for place in range(row, len(scores), n_rows):
        top = larger(top, scores[place])
    for place in range(row, len(scores), n_rows):
        total += exp(scores[place] - top)
    objective.log_totals[row] = top + log(total)


@inline
def round_row(
    objective: Objective, packed: Ints, scales: Array, output: int, key: int, row: int
) -> tuple[int, int, bool]:
    """Returns the binary exponents of the gradient and hessian, and whether the row is sampled."""
    n_rows, scale = len(objective.targets), scales[0]
    if _is_held_out(objective, row):
        return 0, 0, False
    target, score = objective.targets[row], objective.scores[output * n_rows + row]
    if objective.loss == SOFTMAX:
        target = 1.0 if target == output else 0.0
        score = smaller(score - objective.log_totals[row], 0.0)
    gradient, hessian = derivatives(objective.loss, objective.parameter, target, score)
    gradient, hessian = gradient * objective.weights[row], hessian * objective.weights[row]
    noise = _noise(objective, key, row)
    first = rounded(gradient, power_of_two(scale.bits - scale.gradient_exponent), noise)
    second = rounded(hessian, power_of_two(scale.bits - scale.hessian_exponent), noise >> 16)
    if scale.is_precise:
        packed[row], packed[n_rows + row], packed[2 * n_rows + row] = first, second, 1
    else:
        packed[row] = pack(first, second, 1)
    return (
        reinterpret(gradient, np.int64) >> 52 & 2047,
        reinterpret(hessian, np.int64) >> 52 & 2047,
        _noise(objective, draw(key, 0), row) >> 8 < int(objective.subsample * 2**24),
    )


@inline
def side_of(table: DeviceTable, tree: Tree, number: int, row: int) -> int:
    """0 if the node's split sends the row left, and 1 if right."""
    node = tree.nodes[number]
    bin_, missing_left = table.bins[row * table.n_columns + node.column], node.flags & MISSING_LEFT
    if bin_ == tree.columns[node.column].missing_bin:
        return 1 - missing_left
    if node.flags & CATEGORICAL == 0:
        return 0 if bin_ <= node.bin else 1
    is_left = left_bins_of(tree, number)[bin_]
    return 1 - (missing_left if is_left == WITH_MISSING else is_left)


@inline
def step_of(table: DeviceTable, tree: Tree, row: int) -> float:
    """What a grown tree adds to the row's score."""
    number = 0
    while tree.nodes[number].left != NONE:
        number = tree.nodes[number].left + side_of(table, tree, number, row)
    return leaf_step(tree, tree.nodes[number])


@inline
def whole_weight(objective: Objective, row: int) -> int:
    return nearest_integer(objective.weights[row] * (1 / objective.weight_quantum))


@inline
def row_loss(objective: Objective, row: int) -> tuple[float, int]:
    """The weighted loss, and 1 if the row is held out."""
    target, score = objective.targets[row], objective.scores[row]
    if objective.loss == SOFTMAX:
        own = objective.scores[int(target) * len(objective.targets) + row]
        score = own - objective.log_totals[row]
    loss = loss_value(objective.loss, objective.parameter, target, score)
    return objective.weights[row] * loss, int(_is_held_out(objective, row))
