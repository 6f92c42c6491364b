"""Boosts several outputs that each have a loss of their own, with a tree each or one for all.

A shared tree is grown on a random mix of the outputs' gradients, and its leaves then take a step
for every output. So a round costs little more than one tree, and related outputs learn together.
"""

from collections.abc import Callable

import numpy as np

from quickwood.data.bins import BinTable
from quickwood.grow.boost.booster import Booster
from quickwood.grow.boost.gains import best_value
from quickwood.grow.boost.gradients import BLOCK, derive_block
from quickwood.grow.boost.leaf_quantiles import find_quantiles
from quickwood.grow.boost.losses import side_losses
from quickwood.grow.boost.record import LEAF, Notes
from quickwood.grow.boost.state import LossRows, Rules
from quickwood.grow.boost.sums import nearest_integer
from quickwood.grow.boost.threaded import CELLS_A_THREAD, ThreadBooster
from quickwood.objectives.objective import Objective
from quickwood.objectives.several import Several
from quickwood.objectives.squared_error import SquaredError
from quickwood.runtime.arrays import Array, Floats, Int32s, Int64s, for_kernel
from quickwood.runtime.jit import kernel
from quickwood.runtime.span import on_stack
from quickwood.runtime.threads import run_tasks
from quickwood.runtime.vectors import gather, larger, load, smaller, store, vector

_TURNS = 4  # Rows add to a leaf's sums in turns, so that each need not wait for the one before.
_MIXED_ROWS = 20_000  # Their mix stays in the cache while every output is added to it.


def _rows_of_each(objective: Several, loss_rows: LossRows) -> list[LossRows]:
    """Each output's loss as one of its own. Their scores are views of the whole's."""
    return [
        loss_rows._replace(
            parameter=float(loss.parameter),
            targets=for_kernel(targets, np.float64),
            scores=loss_rows.scores[output : output + 1],
        )
        for output, (loss, targets) in enumerate(objective.with_targets(loss_rows.targets))
    ]


class SeparateBooster(Booster):
    """A `Booster` that grows a tree for each output, each on one thread."""

    def __init__(
        self, table: BinTable, objective: Objective, loss_rows: LossRows, rules: Rules,
        n_threads: int,
    ) -> None:  # fmt: skip
        assert isinstance(objective, Several)
        n_cells = table.n_rows * len(table.columns) * objective.n_outputs
        self._n_threads = max(1, min(n_threads, n_cells // CELLS_A_THREAD))
        self._loss_weights = objective.loss_weights
        pairs = zip(objective.losses, _rows_of_each(objective, loss_rows), strict=True)
        self._boosters = [ThreadBooster(table, loss, rows, rules, 1) for loss, rows in pairs]

    def add_round(self, keys: list[int]) -> list[Notes]:
        return run_tasks(
            lambda i, _: self._boosters[i].add_round([keys[i]])[0], len(keys), self._n_threads
        )

    def mean_loss(self, held_out: bool) -> float:
        pairs = zip(self._loss_weights, self._boosters, strict=True)
        return sum(weight * booster.mean_loss(held_out) for weight, booster in pairs)

    def scores(self, held_out: bool) -> Floats:
        return np.hstack([booster.scores(held_out) for booster in self._boosters])


@kernel
def add_to_mix(
    loss_rows: LossRows, start: int, stop: int, of_gradient: float, of_hessian: float, mix: Floats
) -> None:
    """Add multiples of these rows' derivatives to `mix`, which is (2, rows)."""
    block, n_rows = on_stack(512, np.float64), len(loss_rows.targets)
    for first in range(start, stop, BLOCK):
        count = smaller(BLOCK, stop - first)
        derive_block(loss_rows, 0, first, first + count, block)
        gradients, hessians = mix[first:], mix[n_rows + first :]
        for i in range(count):
            gradients[i] += of_gradient * block[i]
        for i in range(count):
            hessians[i] += of_hessian * block[BLOCK + i]


@kernel
def newton_steps(
    loss_rows: LossRows, rules: Rules, leaves: Int32s, sums: Floats, steps: Floats
) -> None:
    """Fill each leaf's step. `sums` is (leaves, `_TURNS`, 2) zeros, for the derivatives."""
    block, limit = on_stack(512, np.float64), rules.max_step
    for first in range(0, len(leaves), BLOCK):
        count = smaller(BLOCK, len(leaves) - first)
        derive_block(loss_rows, 0, first, first + count, block)
        for i in range(count):
            cell = 2 * (_TURNS * leaves[first + i] + (i & _TURNS - 1))
            store(sums, cell, load(sums, cell, 2) + vector(block[i], block[BLOCK + i]))
    for leaf in range(len(steps)):
        both = vector(0.0, 0.0)
        for turn in range(_TURNS):
            both += load(sums, 2 * (_TURNS * leaf + turn), 2)
        hessian = larger(both[1] + rules.l2, rules.min_leaf_hessian + 1e-30)
        steps[leaf] = best_value(both[0], hessian, rules.l1, -limit, limit)


@kernel
def quantile_steps(
    loss_rows: LossRows, rows: Int32s, bounds: Int64s, residuals: Floats, weights: Int64s,
    steps: Floats,
) -> None:  # fmt: skip
    """Fill each leaf's step with its residuals' quantile. It has the `rows` between its `bounds`.

    `residuals` and `weights` are scratch for the largest leaf.
    """
    level = on_stack(1, np.float64)
    level[0] = loss_rows.parameter
    for leaf in range(len(steps)):
        own = rows[bounds[leaf] : bounds[leaf + 1]]
        n_weights = len(own) if loss_rows.weight_quantum > 0 else 0
        for i in range(len(own)):
            residuals[i] = loss_rows.targets[own[i]] - loss_rows.scores[own[i]]
        for i in range(n_weights):
            weights[i] = nearest_integer(loss_rows.weights[own[i]] / loss_rows.weight_quantum)
        steps[leaf] = 0.0
        if len(own) > 0:
            find_quantiles(residuals[: len(own)], weights[:n_weights], level, steps[leaf:])


@kernel
def _add_steps(leaves: Int32s, steps: Floats, scores: Floats) -> None:
    n_vectored = len(leaves) & -8
    for row in range(0, n_vectored, 8):
        store(scores, row, load(scores, row, 8) + gather(steps, leaves, row, 8))
    for row in range(n_vectored, len(leaves)):
        scores[row] += steps[leaves[row]]


def _unweighted(loss_rows: LossRows) -> LossRows:
    return loss_rows._replace(weights=np.zeros(0), held_out=np.zeros(0, np.uint8))


def _typical_derivatives(loss_rows: LossRows, trained: Array) -> tuple[float, float]:
    """The root mean square of the gradients, and the mean of the hessians; 1 in place of 0."""
    both = np.zeros((2, len(loss_rows.targets)))
    add_to_mix(_unweighted(loss_rows), 0, both.shape[1], 1.0, 1.0, both)
    (gradients, hessians), weights = both[:, trained], loss_rows.row_weights()[trained]
    top = np.abs(gradients).max() or 1.0  # Squares of large ones would overflow.
    size = top * np.average((gradients / top) ** 2, weights=weights) ** 0.5
    return size or 1.0, np.average(hessians, weights=weights) or 1.0


class MixBooster(ThreadBooster):
    """A `Booster` that grows one tree a round for all outputs."""

    _numbers_leaves = True

    def __init__(
        self, table: BinTable, objective: Objective, loss_rows: LossRows, rules: Rules,
        n_threads: int,
    ) -> None:  # fmt: skip
        assert isinstance(objective, Several)
        self._several, self._step_rules, self._scores = objective, rules, loss_rows.scores
        self._outputs = _rows_of_each(objective, loss_rows)
        # The engine weighs the mix. Once its tree is grown, a score is the number of a leaf.
        self._mix_inputs = list(map(_unweighted, self._outputs))
        mixed = self._outputs[0]._replace(
            scores=np.zeros((1, table.n_rows)), given=np.zeros((2, 1, table.n_rows))
        )
        super().__init__(table, SquaredError(), mixed, rules._replace(l1=0.0), n_threads)
        self._trained = self._sides[False]
        typical = [_typical_derivatives(rows, self._trained) for rows in self._outputs]
        self._gradient_sizes, self._hessian_sizes = np.array(typical).T

    def _mix_gradients(self, key: int) -> None:
        rng = np.random.default_rng(key % 2**64)
        mix, shares = self._loss_rows.given, self._several.random_mix(rng)
        shares = shares / np.sqrt((shares**2).sum())
        of_gradients, of_hessians = shares / self._gradient_sizes, shares**2 / self._hessian_sizes
        n_rows, n_threads = mix.shape[-1], self._task_threads()
        n_blocks = -(-n_rows // (_MIXED_ROWS * n_threads)) * n_threads

        def mix_block(block: int, _: int) -> None:
            start, stop = n_rows * block // n_blocks, n_rows * (block + 1) // n_blocks
            mix[..., start:stop] = 0
            for output, rows in enumerate(self._mix_inputs):
                add_to_mix(rows, start, stop, of_gradients[output], of_hessians[output], mix)

        run_tasks(mix_block, n_blocks, n_threads)

    def _step_finder(self, leaves: Int32s, n_leaves: int) -> Callable[[LossRows, Floats], None]:
        """What fills one output's steps, before the learning rate, given each row's leaf."""
        if self._several.losses[0].leaf_quantile is None:
            return lambda rows, steps: newton_steps(
                rows, self._step_rules, leaves, np.zeros((n_leaves, _TURNS, 2)), steps
            )
        own = leaves[self._trained].astype(np.min_scalar_type(n_leaves))  # Which sorts faster.
        by_leaf, sizes = (
            self._trained[np.argsort(own, kind="stable")],
            np.bincount(own, None, n_leaves),
        )
        bounds, most = np.concatenate([[0], np.cumsum(sizes)]), sizes.max()
        return lambda rows, steps: quantile_steps(
            rows, by_leaf, bounds, np.empty(most), np.empty(most, np.int64), steps
        )

    def add_round(self, keys: list[int]) -> list[Notes]:
        self._mix_gradients(*keys)
        (notes,) = super().add_round(keys)
        numbers = notes.leaves.view(LEAF)["value"].astype(np.intp)
        leaves = self._loss_rows.scores[0].astype(np.int32)
        find_steps = self._step_finder(leaves, len(numbers))
        steps = np.empty((len(self._outputs), len(numbers)))

        def move(output: int, _: int) -> None:
            find_steps(self._outputs[output], steps[output])
            steps[output] *= self._step_rules.learning_rate
            _add_steps(leaves, steps[output], self._scores[output])

        run_tasks(move, len(self._outputs), self._task_threads())
        return [notes._replace(vectors=steps.T[numbers])]

    def _side_losses(self) -> Floats:
        outputs = self._outputs
        sums = run_tasks(lambda i, _: side_losses(outputs[i]), len(outputs), self._task_threads())
        return np.dot(self._several.loss_weights, sums)

    def scores(self, held_out: bool) -> Floats:
        return self._scores.take(self._sides[held_out], axis=1).T
