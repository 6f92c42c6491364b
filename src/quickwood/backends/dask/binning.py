"""The pass that bins a table for one model, and gives each row its score."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from quickwood.backends.dask import shared_trees
from quickwood.backends.dask.partitions import Partition
from quickwood.backends.dask.rows import Piece, Rows, Source
from quickwood.data.binning import Binning
from quickwood.data.bins import BinTable, bin_table
from quickwood.features.lookup_tallies import Learned, own_values
from quickwood.grow.boost import shared
from quickwood.grow.boost.extension import Extended, Extension
from quickwood.grow.boost.loss_rows import make_loss_rows
from quickwood.grow.boost.state import LossRows
from quickwood.model.ensemble import Ensemble
from quickwood.model.trees import Trees, slice_trees
from quickwood.objectives.objective import Objective
from quickwood.predict.scores import apply, predict_raw
from quickwood.runtime.arrays import Floats, Ints, Matrix
from quickwood.selection.split_rule import FoldRule

_BLOCK_ROWS = 1 << 19
_BLOCK_CELLS = 1 << 24
_REPLAYED_TREES = 32  # At a time, as each takes a number for every row.


def block_rows(n_rows: int, n_columns: int, n_threads: int, shares_trees: bool) -> int:
    """Large enough that a block's fixed costs vanish, yet a few for each thread."""
    # A shared tree's sums are rounded by block, so its blocks must not depend on the cluster.
    most = shared.BLOCK_ROWS if shares_trees else min(_BLOCK_ROWS, n_rows // (4 * n_threads))
    return max(1, min(most, _BLOCK_CELLS // n_columns))


def grouped(rows: Rows, most_rows: int) -> Iterator[list[int]]:
    """Runs of partitions, of which small ones are binned together."""
    group: list[int] = []
    for number in rows.filled:
        if group and rows.source.starts[number + 1] - rows.source.starts[group[0]] > most_rows // 2:
            yield group
            group = []
        group.append(number)
    yield group


class Recency(NamedTuple):
    """Factors for the training rows' weights, at some ascending places."""

    places: Floats
    factors: Floats


@dataclasses.dataclass(frozen=True)
class Recipe:
    binning: Binning
    objective: Objective
    base_score: Floats
    shares_trees: bool
    target_unit: float
    weight_unit: float
    weight_format: tuple[float, bool]
    total_rows: int
    block_rows: int
    recency: Recency | None
    subsample: float = 1.0
    fold: FoldRule | None = None
    # With no `own` values. Those go by a row's fold, and these places divide the folds.
    extension: Extension = dataclasses.field(default_factory=Extension)
    fold_edges: Floats = dataclasses.field(default_factory=lambda: np.zeros(0))
    curves: Trees | None = None  # Of the additive model that the booster starts from.
    # The rounds so far, if the rows are binned again, and the key of each tree.
    trees: Trees | None = None
    keys: Sequence[int] = ()


class Binned(NamedTuple):
    table: BinTable
    loss_rows: LossRows
    classes: shared.Classes | None  # For shared trees. They then have the scores.


def _extended(piece: Piece, recipe: Recipe, learned: list[Learned]) -> Matrix:
    extension = recipe.extension
    if not (extension.columns or extension.hidden):
        return piece.matrix
    if learned and piece.places is not None:
        folds, wanted = np.searchsorted(recipe.fold_edges, piece.places), extension.columns
        sources = [column.sources for column in wanted if column.learns_target]
        own = own_values(learned, sources, piece.matrix, folds, piece.sides(recipe.fold)[0])
        extension = extension._replace(own=own)
    return Extended(piece.matrix, extension)


def _weights(piece: Piece, recipe: Recipe) -> Floats:
    weights = piece.weights / recipe.weight_unit
    if recipe.recency is None or piece.places is None:
        return weights
    places, factors = recipe.recency
    own = factors.take(np.searchsorted(places, piece.places), mode="clip")
    return np.where(piece.sides(recipe.fold)[0], weights * own, weights)


def _leaves(trees: Trees, n_outputs: int, parts: list[Matrix]) -> Iterator[tuple[Floats, Ints]]:
    """For each tree, the values of its leaves and the leaf of each row."""
    matrices = [part[:] if isinstance(part, Extended) else part for part in parts]
    for start in range(0, len(trees.weight), _REPLAYED_TREES):
        some = slice_trees(trees, start, min(start + _REPLAYED_TREES, len(trees.weight)))
        ensemble = Ensemble(some, parts[0].shape[1], np.zeros(n_outputs))
        leaves = np.concatenate([apply(ensemble, matrix, 1) for matrix in matrices])
        starts = some.split_start + np.arange(len(some.split_start))
        yield from zip(np.split(some.values[some.leaf_value], starts[1:-1]), leaves.T, strict=True)


def _replay(binned: Binned, recipe: Recipe, trees: Trees, parts: list[Matrix]) -> None:
    """Add the trees one by one, as training did, so that the scores are the same to the bit."""
    found = _leaves(trees, recipe.objective.n_outputs, parts)
    for output, key, (values, leaves) in zip(trees.output, recipe.keys, found, strict=True):
        if binned.classes is None:
            binned.loss_rows.scores[output] += values[leaves, 0]
        else:
            binned.classes.half_scores[0] = leaves
            shared_trees.take_steps(binned.classes, values, key)


def _bin_block(
    pieces: list[Piece], first_row: int, recipe: Recipe, learned: list[Learned]
) -> Binned:
    targets = np.concatenate([piece.targets for piece in pieces]) / recipe.target_unit
    weights = np.concatenate([_weights(piece, recipe) for piece in pieces])
    is_held_out = np.concatenate([piece.sides(recipe.fold)[1] for piece in pieces])
    scores = np.repeat(recipe.base_score[:, None], len(targets), axis=1)
    if offsets := [piece.offset for piece in pieces if piece.offset is not None]:
        scores += np.concatenate(offsets).T / recipe.target_unit
    if recipe.curves is not None:
        curves = Ensemble(recipe.curves, pieces[0].matrix.shape[1], 0 * recipe.base_score)
        scores += np.concatenate([predict_raw(curves, piece.matrix, 1) for piece in pieces]).T
    held_out = is_held_out if is_held_out.any() else None
    loss_rows = make_loss_rows(
        recipe.objective, targets, weights, held_out, scores, recipe.subsample
    )._replace(
        first_row=first_row,
        total_rows=recipe.total_rows,
        weight_quantum=recipe.weight_format[0],
        has_wide_weights=recipe.weight_format[1],
    )
    parts = [_extended(piece, recipe, learned) for piece in pieces]
    classes = shared.first_classes(loss_rows) if recipe.shares_trees else None
    loss_rows = loss_rows if classes is None else shared.halves_of(loss_rows, classes)
    binned = Binned(bin_table(recipe.binning, parts, 1), loss_rows, classes)
    if recipe.trees is not None:
        _replay(binned, recipe, recipe.trees, parts)
    return binned


def bin_rows(context: tuple[Source, Recipe, list[Learned]], *partitions: Partition) -> list[Binned]:
    """The blocks of one large partition, or the one block of several; or none, if all are later."""
    source, recipe, learned = context
    pieces = [source.read(partition) for partition in partitions]
    first_row = pieces[0].first_row
    pieces = [piece.in_fold(recipe.fold) for piece in pieces]
    pieces = [piece for piece in pieces if len(piece.targets)]
    if len(pieces) != 1:
        return [_bin_block(pieces, first_row, recipe, learned)] if pieces else []
    n_rows = len(pieces[0].targets)
    n_blocks = math.ceil(n_rows / recipe.block_rows)
    bounds = [n_rows * index // n_blocks for index in range(n_blocks + 1)]
    return [
        _bin_block([pieces[0].take(slice(start, stop))], first_row + start, recipe, learned)
        for start, stop in itertools.pairwise(bounds)
    ]
