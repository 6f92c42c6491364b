"""A survival forest's curves: the mean of those in the leaves that a row reaches."""

from functools import partial

import numpy as np

from quickwood.model.fitted import FittedModel
from quickwood.model.leaf_curves import LeafCurves
from quickwood.predict.leaves import CHUNK_ROWS, first_leaves, leaf_blocks
from quickwood.runtime.arrays import Floats, Int32s, Int64s, Ints, Matrix, for_kernel
from quickwood.runtime.jit import kernel
from quickwood.runtime.threads import run_tasks, thread_count


@kernel
def _mean_curves(
    curves: LeafCurves,
    step_end: Int64s,
    first_leaf: Int64s,
    slots: Int64s,
    leaves: Int32s,
    n_times: int,
    out: Floats,
) -> None:
    """Fill `out`, which is zeros. `slots` has the first time asked for that each step reaches."""
    n_trees = len(first_leaf) - 1
    for row in range(len(leaves) // n_trees):
        curve = out[row * n_times : (row + 1) * n_times]
        for tree in range(n_trees):
            leaf = first_leaf[tree] + leaves[row * n_trees + tree]
            for step in range(step_end[leaf] - curves.n_steps[leaf], step_end[leaf]):
                if slots[curves.step_time[step]] < n_times:
                    curve[slots[curves.step_time[step]]] += curves.step_drop[step]
        dropped = 0.0
        for slot in range(n_times):
            dropped += curve[slot]
            curve[slot] = max(1 - dropped / n_trees, 0.0)


def _step_ends(_: object) -> list[Ints]:
    return []


def forest_curves(model: FittedModel, matrix: Matrix, times: Floats, n_jobs: int | None) -> Floats:
    """Each row's chance of having had no event by each of the times, as (rows, times)."""
    stored = model.records["leaf_curves_"]
    curves = LeafCurves(*map(for_kernel, stored, (np.int32, np.int32, np.float32)))
    if not (ends := model.ensemble.layout(_step_ends)):
        ends.append(np.cumsum(curves.n_steps, dtype=np.int64))
    ascending, places = np.unique(times, return_inverse=True)
    slots = for_kernel(np.searchsorted(ascending, model.records["event_times_"]), np.int64)
    first_leaf, out = first_leaves(model.ensemble), np.empty((matrix.shape[0], len(times)))

    def predict_chunk(start: int, leaves: Ints, chunk: int, _: int) -> None:
        leaves = leaves[chunk * CHUNK_ROWS : (chunk + 1) * CHUNK_ROWS]
        found = np.zeros((len(leaves), len(ascending)))
        _mean_curves(curves, ends[0], first_leaf, slots, leaves, len(ascending), found)
        out[start + chunk * CHUNK_ROWS :][: len(leaves)] = found[:, places]

    for start, leaves in leaf_blocks(model.ensemble, matrix, n_jobs):
        n_chunks = -(-len(leaves) // CHUNK_ROWS)
        run_tasks(partial(predict_chunk, start, leaves), n_chunks, thread_count(n_jobs))
    return out
