"""Boosts a wide sparse table on just the columns that can be split."""

import dataclasses

import numpy as np

from quickwood.backends.large_targets import fit_with_large_targets
from quickwood.backends.local import LocalBackend
from quickwood.data.splittable import places_among, splittable_columns
from quickwood.model.ensemble import Ensemble
from quickwood.runtime.arrays import Ints
from quickwood.selection.config import Config
from quickwood.selection.defaults import Request
from quickwood.selection.procedure import BoosterFit


def _renumbered(ensemble: Ensemble, split_columns: Ints, n_columns: int) -> Ensemble:
    trees = ensemble.trees._replace(column=split_columns)
    return dataclasses.replace(ensemble, trees=trees, n_columns=n_columns)


def _narrowed(backend: LocalBackend, kept: Ints) -> LocalBackend:
    """The same back end for a table of the `kept` columns alone."""
    rules, earlier = backend.given_rules, backend.earlier
    if len(rules.direction):
        rules = rules._replace(direction=rules.direction[kept])
    if earlier is not None:
        earlier = _renumbered(earlier, places_among(kept, earlier.trees.column), len(kept))
    return dataclasses.replace(
        backend,
        parts=[part._replace(matrix=part.matrix[:, kept]) for part in backend.parts],
        n_levels=backend.n_levels[kept],
        given_rules=rules.with_groups([places_among(kept, own) for own in rules.groups()]),
        earlier=earlier,
    )


def fit_on_splittable_columns(
    backend: LocalBackend, request: Request, config: Config, started: float
) -> BoosterFit:
    """`fit_with_large_targets`, at a cost that follows a sparse table's entries."""
    matrix, earlier = backend.parts[0].matrix, backend.earlier
    kept = splittable_columns(matrix, config.min_samples_leaf)
    if kept is None or (earlier is not None and earlier.derived):
        return fit_with_large_targets(backend, request, config, started)
    if earlier is not None:
        kept = np.union1d(kept, earlier.trees.column)

    def widened(ensemble: Ensemble) -> Ensemble:
        return _renumbered(ensemble, kept[ensemble.trees.column], matrix.shape[1])

    watcher = request.watcher.finishing(widened)
    request = dataclasses.replace(request, n_columns=len(kept), watcher=watcher)
    config = config.replace(max_bins=request.config(backend.n_rows).max_bins)
    narrow = dataclasses.replace(_narrowed(backend, kept), max_bins=config.max_bins)
    fit = fit_with_large_targets(narrow, request, config, started)
    return fit._replace(ensemble=widened(fit.ensemble))
