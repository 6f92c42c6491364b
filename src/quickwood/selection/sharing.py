"""Decides whether several targets share their trees."""

import dataclasses

from quickwood.runtime.watcher import Watcher
from quickwood.selection.backend import Backend
from quickwood.selection.defaults import Request
from quickwood.selection.trials import Search

_SAMPLED_ROWS, _RATE = 10_000, 0.2
_WORTHWHILE = 0.02  # Of the loss. A tree for each target is slower to fit and to predict with.


def sharing_pays(backend: Backend, request: Request, seed: int, deadline: float) -> bool:
    """Whether a quick model of shared trees does about as well as one with a tree a target."""
    sample, losses = backend.sample(_SAMPLED_ROWS), []
    for shares_trees in (True, False):
        given = {"learning_rate": _RATE, **request.given, "shared_trees": shares_trees}
        quick = dataclasses.replace(
            request, given=given, may_derive=False, verbose=0, watcher=Watcher()
        )
        config = quick.config(sample.n_rows, sample.is_ordered)
        config = config.replace(n_folds=min(config.n_folds, 2), refit=True)
        if config.validation_fraction >= 1:
            config = config.replace(validation_fraction=config.validation_fraction / backend.n_rows)
        (trial,) = Search(sample, quick, seed, deadline).run(config)
        losses.append(-trial.score)
    # A loss is known only up to a constant, but each target's starts at about 1 above its least.
    left = 1 - (trial.score - trial.validation_scores[0])
    return bool(losses[0] - losses[1] <= _WORTHWHILE * max(left, 0.01))
