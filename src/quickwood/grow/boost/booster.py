"""Adds rounds of trees to one table's scores."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np

from quickwood.data.bins import BinTable
from quickwood.grow.boost import engine as engines
from quickwood.grow.boost.allocation import make_engine
from quickwood.grow.boost.engine import work_on_tree
from quickwood.grow.boost.gradients import LOSS_BLOCK, sum_losses, total_exponents
from quickwood.grow.boost.record import Notes
from quickwood.grow.boost.state import LossRows, Rules
from quickwood.objectives.objective import Objective
from quickwood.runtime.arrays import Array, Floats, Ints
from quickwood.runtime.board import close_board
from quickwood.runtime.jit import kernel
from quickwood.runtime.random import draw
from quickwood.runtime.threads import assisted, run_tasks

CELLS_A_THREAD = 8_000
_ROWS_A_TASK = 1 << 16


class Booster(Protocol):
    """What the boosting loop needs, wherever the rows are."""

    def running(self) -> contextlib.AbstractContextManager[None]: ...

    def add_round(self, keys: list[int]) -> list[Notes]:
        """One tree for each output, whose random draws are keyed by `keys`."""

    def mean_loss(self, held_out: bool) -> float: ...

    def scores(self, held_out: bool) -> Floats:
        """Shape (rows, outputs)."""


MakeBooster = Callable[[BinTable, Objective, LossRows, Rules, int], Booster]


@kernel
def _draw(seed: int, number: int) -> int:
    return draw(seed, number)


def tree_keys(seed: int, round_number: int, n_outputs: int) -> list[int]:
    return [_draw(seed, round_number * n_outputs + output) for output in range(n_outputs)]


class ThreadBooster:
    """A `Booster` on this machine's threads.

    With many outputs each thread grows whole trees; otherwise the threads share each tree.
    """

    def __init__(
        self,
        table: BinTable,
        objective: Objective,
        loss_rows: LossRows,
        rules: Rules,
        n_threads: int,
    ) -> None:
        self._held_out, self._query_share = loss_rows.held_out, loss_rows.subsample
        self._queries = objective.queries if loss_rows.subsample < 1 else None
        if self._queries is not None:  # The kernels would sample single rows.
            loss_rows = loss_rows._replace(subsample=1.0, held_out=np.zeros(table.n_rows, np.uint8))
        self._objective, self._loss_rows = objective, loss_rows
        n_cells = table.n_rows * len(table.columns) * objective.n_outputs
        self._n_threads = n_threads = max(1, min(n_threads, n_cells // CELLS_A_THREAD))
        # Whole trees go to threads only if few threads would be idle in a round's last turn.
        is_even = -objective.n_outputs % n_threads * 6 <= objective.n_outputs
        n_engines = n_threads if is_even and objective.n_outputs > 1 and table.n_rows < 1e6 else 1
        levels = [] if objective.leaf_quantile is None else [objective.leaf_quantile]
        self._engines = [
            make_engine(table, loss_rows, rules, n_threads // n_engines, levels)
            for _ in range(n_engines)
        ]
        self._rows: dict[bool, tuple[Ints, float]] = {}
        self._is_prepared = False
        self._deriving = threading.Lock()  # Idle helpers wait on it, and so free their cores.
        self._derivatives = None
        if objective.formula is None:
            marks = self._held_out.view(bool) if len(self._held_out) else None
            self._derivatives = objective.start(loss_rows.targets, loss_rows.row_weights(), marks)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        engine = self._engines[0]

        def assist(worker: int) -> None:
            while work_on_tree(engine, engines.ASSIST, worker, 0, False)[0] != engines.CLOSED:
                time.sleep(1e-4)
                with self._deriving:
                    pass

        with assisted(
            assist, self._n_threads // len(self._engines), lambda: close_board(engine.board)
        ):
            yield

    def _task_threads(self) -> int:
        """How many threads to use between trees.

        Those that share a tree are spinning on its board, so more pay only for a long table.
        """
        return (
            self._n_threads if len(self._engines) > 1 or len(self._loss_rows.targets) > 1e5 else 1
        )

    def _prepare(self) -> None:
        """Bring up to date what the loss derives from the scores."""
        if self._is_prepared:
            return
        if self._derivatives is not None:
            loss_rows = self._loss_rows
            with self._deriving:
                self._derivatives.update(loss_rows.scores, loss_rows.given, self._task_threads())
        elif len(self._loss_rows.log_totals):
            self._total_exponents()
        self._is_prepared = True

    def _total_exponents(self) -> None:
        n_rows = len(self._loss_rows.targets)
        step = max(_ROWS_A_TASK // self._objective.n_outputs & -64, 64)
        run_tasks(
            lambda i, _: total_exponents(self._loss_rows, i * step, min(n_rows, (i + 1) * step)),
            -(-n_rows // step),
            self._task_threads(),
        )

    def _sample_queries(self, key: int) -> None:
        """Set aside the queries that this round leaves out, beside the held-out rows."""
        assert self._queries is not None
        is_out = np.random.default_rng(key).random(self._queries.max() + 1) >= self._query_share
        marks = is_out.view(np.uint8).take(self._queries, out=self._loss_rows.held_out)
        if len(self._held_out):
            marks |= self._held_out
        if marks.all():  # A tree needs some rows.
            marks[:] = self._held_out if len(self._held_out) else 0

    def _add_tree(
        self, worker: int, output: int, key: int, values_of: Callable[[Array], Floats] | None = None
    ) -> Notes:
        """Grow a tree and add it to the scores. `values_of(nodes)` may replace its Newton steps."""
        engine, finishes = self._engines[worker], values_of is None
        result = work_on_tree(engine, engines.START, output, key, finishes)
        while result[0] == engines.PAUSED:
            result = work_on_tree(engine, engines.CONTINUE, output, key, finishes)
        if values_of is not None:
            progress = engine.tree.progress[0]
            nodes = engine.tree.nodes[: progress["n_nodes"]]
            quanta = progress["hessian_quantum"] / progress["gradient_quantum"]
            nodes["value"] = values_of(nodes) * quanta
            result = work_on_tree(engine, engines.FINISH, output, key, True)
        return engine.notes.copy(*result)

    def add_round(self, keys: list[int]) -> list[Notes]:
        self._prepare()
        self._is_prepared = False
        if self._queries is not None:
            self._sample_queries(keys[0])
        return run_tasks(
            lambda i, worker: self._add_tree(worker, i, keys[i]), len(keys), len(self._engines)
        )

    def _rows_and_weight(self, held_out: bool) -> tuple[Ints, float]:
        if held_out not in self._rows:
            marks, weights = self._held_out, self._loss_rows.row_weights()
            rows = np.flatnonzero(marks == held_out) if len(marks) else np.arange(len(weights))
            self._rows[held_out] = rows.astype(np.int32), float(weights[rows].sum())
        return self._rows[held_out]

    def mean_loss(self, held_out: bool) -> float:
        self._prepare()
        if self._derivatives is not None:
            return self._derivatives.mean_loss(held_out, self._task_threads())
        rows, weight = self._rows_and_weight(held_out)
        sums = np.empty(-(-len(rows) // LOSS_BLOCK))
        sum_losses(self._loss_rows, rows, 0, len(sums), sums)
        return float(sums.sum()) / weight

    def scores(self, held_out: bool) -> Floats:
        return self._loss_rows.scores.T[self._rows_and_weight(held_out)[0]]

    def keep_held_out_scores(self) -> Callable[[], Floats]:
        """A function that gives `scores(True)` as they are now. Few are ever called."""
        kept = self._loss_rows.scores.take(self._rows_and_weight(True)[0], axis=1)
        return lambda: kept.T
