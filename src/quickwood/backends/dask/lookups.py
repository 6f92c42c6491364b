"""Derived columns on a cluster: a sample chooses them, and all training rows fill the lookups."""

import operator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from quickwood.backends.dask.rows import Piece, Rows, stacked
from quickwood.backends.dask.study import Study
from quickwood.data.binning import sample_rows
from quickwood.features.lookup_choice import (
    FOLDS,
    most_pairs,
    statistic_classes,
    statistic_targets,
)
from quickwood.features.lookup_tallies import Learned, Tallier, Tally, merged, own_values
from quickwood.grow.boost.extension import Extension
from quickwood.runtime.arrays import Floats, Ints
from quickwood.selection.split_rule import FoldRule, fold_edges


class Lookups(NamedTuple):
    """What the workers need to give their training rows out-of-fold values."""

    learned: Any = ()  # A future of a list of `Learned`, if there are lookups.
    fold_edges: Floats = np.zeros(0)


def _tally(
    piece: Piece, tallier: Tallier, fold: FoldRule | None, edges: Floats, sampled: Ints
) -> tuple[list[Tally], Piece]:
    """The piece's tallies, and its rows of the sample, which are too many to send to the client."""
    sample, piece = piece.among(sampled), piece.where(piece.sides(fold)[0])
    assert piece.places is not None
    folds = np.searchsorted(edges, piece.places)
    return tallier.tally(piece.matrix, piece.targets, piece.weights, folds), sample.in_fold(fold)


def _of_sample(
    fold: FoldRule | None, edges: Floats, learned: list[Learned], *pieces: Piece
) -> Extension:
    sample = stacked(pieces)
    assert sample.places is not None
    lookups = tuple(lookup for one in learned for lookup in one.lookups)
    wanted, folds = [one.sources for one in lookups], np.searchsorted(edges, sample.places)
    own = own_values(learned, wanted, sample.matrix, folds, sample.sides(fold)[0])
    return Extension(lookups, own)


def learn_lookups(
    chosen: Extension, rows: Rows, study: Study, sample: Piece, fold: FoldRule | None,
    n_outputs: int,
) -> tuple[Extension, Lookups]:  # fmt: skip
    """The extension that was `chosen` on the `sample`, with lookups from the whole fold."""
    trained = sample.where(sample.sides(fold)[0])
    classes = statistic_classes(trained.targets, n_outputs)
    aims = statistic_targets(trained.targets, classes)
    sources = list(dict.fromkeys(one.sources for one in chosen.columns if one.learns_target))
    n_singles = sum(len(own) == 1 for own in sources)  # They come first, and then the best pairs.
    sources = sources[: n_singles + most_pairs(rows.n_rows, len(aims))]
    others = tuple(one for one in chosen.columns if not one.learns_target)
    if not sources or trained.places is None:
        return chosen._replace(columns=others, own=()), Lookups()
    tallier = Tallier(
        sources,
        classes,
        np.average(aims, axis=1, weights=trained.weights),
        float(np.ptp(study.target_range) if classes is None else 1) or 1.0,
        float(study.weight_range[1]),
        rows.n_rows,
    )
    cluster, edges = rows.partitions.cluster, fold_edges(trained.places, FOLDS)
    numbers, client = sample_rows(rows.n_rows), cluster.client
    both = rows.submit(partial(_tally, tallier=tallier, fold=fold, edges=edges, sampled=numbers))
    tallies, pieces = (client.map(operator.itemgetter(i), both, pure=False) for i in range(2))
    learned = client.submit(tallier.learn, cluster.reduced(merged, tallies), pure=False)
    sampled = client.submit(partial(_of_sample, fold, edges), learned, *pieces, pure=False)
    del both, tallies, pieces  # So that Dask drops each once it has been used.
    found: Extension = cluster.result(sampled)
    return chosen._replace(columns=found.columns + others, own=found.own), Lookups(learned, edges)
