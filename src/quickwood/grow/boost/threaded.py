"""Boosters on this machine's threads."""

import contextlib
import functools
import threading
import time
from collections.abc import Iterator

import numpy as np

from quickwood.data.bins import BinTable
from quickwood.grow.boost import engine as engines, shared
from quickwood.grow.boost.allocation import make_engine
from quickwood.grow.boost.booster import Booster, History, Score, score_by_loss
from quickwood.grow.boost.engine import work_on_trees
from quickwood.grow.boost.losses import side_losses, side_weights, update_totals
from quickwood.grow.boost.record import Notes
from quickwood.grow.boost.state import LossRows, Rules
from quickwood.grow.boost.steps import Engine
from quickwood.objectives.log_loss import Logistic
from quickwood.objectives.objective import Objective
from quickwood.runtime.arrays import Array, Floats, Int64s, Ints
from quickwood.runtime.board import close_board, resting
from quickwood.runtime.cached import cached_property
from quickwood.runtime.threads import assisted, run_tasks

CELLS_A_THREAD = 8_000
_NO_KEYS = np.zeros(0, np.int64)


class ThreadBooster(Booster):
    """With many outputs each thread grows whole trees; otherwise the threads share each tree."""

    _numbers_leaves, _classes = False, shared.NO_CLASSES  # See `Engine`.

    def __init__(
        self, table: BinTable, objective: Objective, loss_rows: LossRows, rules: Rules,
        n_threads: int,
    ) -> None:  # fmt: skip
        self._held_out, self._query_share = loss_rows.held_out, loss_rows.subsample
        self._queries = objective.queries if loss_rows.subsample < 1 else None
        if self._queries is not None:  # The kernels would sample single rows.
            loss_rows = loss_rows._replace(subsample=1.0, held_out=np.zeros(table.n_rows, np.uint8))
        self._table, self._objective, self._loss_rows = table, objective, loss_rows
        self._rules, self._n_threads = rules, self._useful_threads(n_threads)
        self._engines, self._helpers = self._make_engines(), contextlib.ExitStack()
        self._is_prepared = False
        self._losses: Floats | None = None  # Of each side, until the next round.
        self._deriving = threading.Lock()  # Idle helpers wait on it, and so free their cores.
        self._derivatives = None
        if objective.formula is None:
            marks = self._held_out.view(bool) if len(self._held_out) else None
            self._derivatives = objective.start(loss_rows.targets, loss_rows.row_weights(), marks)

    def _useful_threads(self, n_threads: int) -> int:
        n_cells = self._table.n_rows * len(self._table.columns) * self._objective.n_outputs
        return max(1, min(n_threads, n_cells // CELLS_A_THREAD))

    def _make_engines(self) -> list[Engine]:
        n_threads, objective = self._n_threads, self._objective
        # Whole trees go to threads only if few threads would be idle in a round's last turn.
        is_even = -objective.n_outputs % n_threads * 6 <= objective.n_outputs
        is_by_tree = is_even and objective.n_outputs > 1 and self._table.n_rows < 1e6
        n_engines = n_threads if is_by_tree else 1
        levels = [] if objective.leaf_quantile is None else [objective.leaf_quantile]
        return [
            make_engine(
                self._table, self._loss_rows, self._rules, n_threads // n_engines, levels,
                self._numbers_leaves, self._classes,
            )
            for _ in range(n_engines)
        ]  # fmt: skip

    def _start_helpers(self) -> None:
        engine, n_threads = self._engines[0], self._n_threads // len(self._engines)

        def assist(worker: int) -> None:
            while work_on_trees(engine, worker, _NO_KEYS, 0, 0) == engines.PAUSED:
                time.sleep(1e-4)
                with self._deriving:
                    pass

        self._helpers.enter_context(assisted(assist, n_threads, lambda: close_board(engine.board)))

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self._helpers:
            self._start_helpers()
            yield

    def use_threads(self, n_threads: int) -> None:
        if (n_threads := self._useful_threads(n_threads)) > self._n_threads:
            self._helpers.close()
            self._n_threads, self._engines = n_threads, []  # Their memory is freed first.
            self._engines = self._make_engines()
            self._start_helpers()

    def _task_threads(self) -> int:
        """How many threads to use between trees.

        Those that share a tree are spinning on its board, so more pay only for a long table.
        """
        return self._n_threads if self._engines[1:] or self._table.n_rows > 1e5 else 1

    def _prepare(self) -> None:
        """Bring up to date what the loss derives from the scores."""
        if self._is_prepared:
            return
        if self._derivatives is not None:
            loss_rows = self._loss_rows
            with self._deriving, resting(self._engines[0].board):
                self._derivatives.update(loss_rows.scores, loss_rows.given, self._task_threads())
        elif len(self._loss_rows.log_totals):
            update_totals(self._loss_rows, self._task_threads())
        self._is_prepared = True

    def _sample_queries(self, key: int) -> None:
        """Set aside the queries that this round leaves out, beside the held-out rows."""
        assert self._queries is not None
        is_out = np.random.default_rng(key).random(self._queries.max() + 1) >= self._query_share
        marks = is_out.view(np.uint8).take(self._queries, out=self._loss_rows.held_out)
        if len(self._held_out):
            marks |= self._held_out
        if marks.all():  # A tree needs some rows.
            marks[:] = self._held_out if len(self._held_out) else 0

    def _grow(self, worker: int, keys: Int64s, first_output: int, extent: int) -> None:
        """Grow the trees of those `keys` that the worker's journal does not hold yet."""
        while work_on_trees(self._engines[worker], 0, keys, first_output, extent) == engines.PAUSED:
            pass

    def _take_trees(self, worker: int) -> list[Notes]:
        return self._engines[worker].journal.take_trees(self._classes.n_classes)

    def add_round(self, keys: list[int]) -> list[Notes]:
        self._prepare()
        self._is_prepared, self._losses = False, None
        if self._queries is not None:
            self._sample_queries(keys[0])
        n_workers = len(self._engines)
        own_keys, counts = np.empty((n_workers, len(keys)), np.int64), [0] * n_workers

        def grow(output: int, worker: int) -> tuple[int, int]:
            """Returns the tree's journal, and its place there."""
            place = counts[worker]
            own_keys[worker, place], counts[worker] = keys[output], place + 1
            self._grow(worker, own_keys[worker, : place + 1], output - place, engines.TREES_ONLY)
            return worker, place

        places = run_tasks(grow, len(keys), n_workers)
        grown = [self._take_trees(worker) for worker in range(n_workers)]
        return [grown[worker][place] for worker, place in places]

    def add_rounds(self, keys: Int64s, history: History, score: Score | None, keeps: bool) -> None:
        """Where a round needs no Python, the engine grows as many as its journal holds."""
        is_given = len(self._loss_rows.given) > 0
        if is_given or self._engines[1:] or score not in (None, score_by_loss):
            return super().add_rounds(keys, history, score, keeps)
        self._prepare()
        journal, self._losses = self._engines[0].journal, None
        extent = engines.NOTE_LOSSES if score else engines.END_ROUNDS
        for first in range(0, len(keys), journal.most_rounds):
            own = keys[first : first + journal.most_rounds]
            self._grow(0, own, 0, engines.KEEP_SCORES if keeps else extent)
            history.notes.extend(self._take_trees(0))
            if score:
                trained, held_out = (-journal.losses[: len(own)] / self._side_weights).T.tolist()
                history.train_scores.extend(trained)
                history.validation_scores.extend(held_out)
            if keeps:
                kept = journal.kept[: len(own)].copy()
                history.kept.extend(functools.partial(self._read_kept, row) for row in kept)
        return None

    def _read_kept(self, kept: Floats) -> Floats:
        """The held-out rows' scores, from a round's row of `Journal.kept`."""
        return kept.reshape(self._objective.n_outputs, -1).T

    @cached_property
    def _side_weights(self) -> Floats:
        return side_weights(self._loss_rows)

    @cached_property
    def _sides(self) -> list[Ints]:
        """The training rows, and the held-out rows."""
        marks = self._held_out if len(self._held_out) else np.zeros(self._table.n_rows, np.uint8)
        return [np.flatnonzero(marks == side).astype(np.int32) for side in (0, 1)]

    def _side_losses(self) -> Floats:
        self._is_prepared = True
        return side_losses(self._loss_rows, self._task_threads(), self._classes.losses)

    def mean_loss(self, held_out: bool) -> float:
        if self._derivatives is not None:
            self._prepare()
            return self._derivatives.mean_loss(held_out, self._task_threads())
        if self._losses is None:
            self._losses = self._side_losses()
        return float(self._losses[int(held_out)] / self._side_weights[int(held_out)])

    def scores(self, held_out: bool) -> Floats:
        return self._loss_rows.scores.take(self._sides[held_out], axis=1).T


class SharedBooster(ThreadBooster):
    """The trees of `shared.py`, for log loss. `loss_rows.scores` is only read, at the start."""

    _numbers_leaves = True

    def __init__(
        self, table: BinTable, objective: Objective, loss_rows: LossRows, rules: Rules,
        n_threads: int,
    ) -> None:  # fmt: skip
        self._classes = shared.first_classes(loss_rows)
        halves = shared.halves_of(loss_rows, self._classes)
        super().__init__(table, Logistic(), halves, rules, n_threads)

    def skip_rounds(self, keys: list[int]) -> None:
        """Otherwise a model that is continued a round at a time would only ever part the odd
        classes from the even."""
        for key in keys:
            shared.next_factors(self._classes, np.zeros(0), key)
        shared.pose_halves(self._classes)

    def _logs(self, shares: Array) -> Floats:
        return np.log(shares[:, : self._classes.n_classes], dtype=np.float64)

    def _read_kept(self, kept: Floats) -> Floats:
        return self._logs(kept.view(np.float32).reshape(-1, self._classes.width))

    def scores(self, held_out: bool) -> Floats:
        """Up to a constant in each row."""
        return self._logs(self._classes.shares[self._sides[held_out]])
