"""Runs the kernel that explains blocks of rows, on several threads."""

import threading
from collections.abc import Callable

import numpy as np

from quickwood.explain.shap.kernels import ROW_LANES, BlockScratch, PairScratch, explain_blocks
from quickwood.explain.shap.layout import ShapLayout
from quickwood.runtime.arrays import Floats, Int64s, reserve
from quickwood.runtime.threads import run_tasks

_TASK_STEPS = 1 << 22  # Splits times rows: some milliseconds.
_TASK_CELLS = 1 << 20
_NO_PLAYERS = np.zeros(0, np.int64)


class BlockExplainer:
    """Explains the rows of one table. Each worker has its own scratch."""

    def __init__(
        self, layout: ShapLayout, n_rows: int, n_threads: int, most_vectors: int = 4
    ) -> None:
        self._layout, self._n_rows, self._n_threads = layout, n_rows, n_threads
        # A block's reaches and means for the lowest few levels should stay in the first cache.
        vectors = min(most_vectors, 4 if layout.most_points <= 4 else 2)
        self._block_rows = ROW_LANES * max(1, min(vectors, -(-n_rows // (n_threads * ROW_LANES))))
        self._scratch: dict[int, BlockScratch] = {}
        self._interrupted = threading.Event()

    def share_rows(self, task: Callable[[slice, int], None], cells_per_row: int) -> None:
        """Call `task(rows, worker)` for slices that cover the table, each of whole blocks."""
        n_rows, block = self._n_rows, self._block_rows
        most = min(_TASK_STEPS // (self._layout.n_splits + 1), _TASK_CELLS // cells_per_row)
        step = max(1, min(most, n_rows // (4 * self._n_threads)) // block) * block
        run_tasks(
            lambda index, worker: task(slice(index * step, (index + 1) * step), worker),
            -(-n_rows // step),
            self._n_threads,
        )

    def values(self, worker: int, cells: Floats) -> Floats:
        """SHAP values of shape (rows, outputs, columns)."""
        return self.with_pairs(worker, cells, _NO_PLAYERS, 0)[0]

    def with_pairs(
        self, worker: int, cells: Floats, player: Int64s, n_players: int
    ) -> tuple[Floats, Floats]:
        """The SHAP values, and the pairs' terms as (rows, outputs, players, players).

        A pair's two cells add up to its interaction. `player` has a number for each column.
        """
        layout, rows, (n_rows, n_columns) = self._layout, self._block_rows, cells.shape
        if worker not in self._scratch:
            self._scratch[worker] = self._new_scratch()
        n_blocks, n_outputs, depths = -(-n_rows // rows), len(layout.expected), layout.n_slots // 2
        padded = np.zeros((n_blocks, rows, n_columns))
        padded.reshape(-1, n_columns)[:n_rows] = cells
        blocks = padded.transpose(0, 2, 1).copy()
        values = np.zeros((n_blocks, n_outputs, n_columns, rows))
        shape = (n_blocks, n_outputs, n_players, n_players, rows)
        pairs = PairScratch(
            player,
            n_players,
            inverse=np.zeros(depths * layout.most_points),
            terms=reserve(layout.most_points * ROW_LANES, np.float64),
            is_hidden=np.zeros(depths, np.int64),
            out=reserve(int(np.prod(shape)), np.float64).reshape(shape),
        )
        try:
            for part in layout.parts:
                if not self._interrupted.is_set():
                    explain_blocks(
                        part, blocks, n_columns, rows, self._scratch[worker], pairs, values
                    )
        except KeyboardInterrupt:
            self._interrupted.set()  # A huge forest takes seconds for one block.
            raise

        def rows_first(array: Floats) -> Floats:
            return np.moveaxis(array, -1, 1).reshape(n_blocks * rows, *array.shape[1:-1])[:n_rows]

        return rows_first(values), rows_first(pairs.out)

    def _new_scratch(self) -> BlockScratch:
        layout, rows = self._layout, self._block_rows
        slots, depths, points = layout.n_slots, layout.n_slots // 2, layout.most_points
        agreed = reserve(slots * rows, np.float64)
        agreed[:rows] = 1
        return BlockScratch(
            agreed=agreed,
            reach=reserve(slots * points * rows, np.float64),
            mean=reserve(slots * points * rows, np.float64),
            pull=reserve(depths * rows, np.float64),
            known=np.zeros((depths + 1) * points),
            slope=np.zeros((depths + 1) * points),
            path=np.zeros(depths, np.int64),
        )
