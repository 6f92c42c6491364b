"""Runs a fit under scikit-learn's callbacks, for an estimator with its `CallbackSupportMixin`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from sklearn import get_config
from sklearn.callback import with_callbacks

from quickwood.runtime.watcher import Watcher

Fit = TypeVar("Fit", bound=Callable[..., Any])
_SCORED_WITH = ("sample_weight", "offset", "qid")  # Arguments of `fit` that `score` needs too.


def _metadata(callbacks: Any, given: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `fit` that callbacks get at the end of a task."""
    names = _SCORED_WITH
    # From scikit-learn 1.10, routed callbacks refuse what they did not ask for.
    if get_config()["enable_metadata_routing"] and hasattr(callbacks, "get_metadata_routing"):
        names = callbacks.get_metadata_routing().consumes("on_fit_task_end", list(given))
    return {name: given[name] for name in names if given.get(name) is not None}


def watcher_of(estimator: Any) -> Watcher:
    """The root task of the fit that is under way."""
    return vars(estimator).get("_watcher") or Watcher()


def watched(fit: Fit) -> Fit:
    """Makes `fit` the root task of the estimator's callbacks, unless it runs within such a fit."""

    @functools.wraps(fit)
    def with_root_task(self: Any, X: Any, y: Any, sample_weight: Any = None, **options: Any) -> Any:
        if not vars(self).get("_skl_callbacks") or watcher_of(self):
            return fit(self, X, y, sample_weight, **options)
        metadata = _metadata(self._skl_callbacks, {"sample_weight": sample_weight, **options})
        arguments = {"estimator": self, "X": X, "y": y}

        def run(_: Any) -> None:
            context = self._init_callback_context(max_subtasks=None)
            context.call_on_fit_task_begin(**arguments)
            self._watcher = Watcher(context, arguments, metadata)
            try:
                fit(self, X, y, sample_weight, **options)
            finally:
                del self._watcher
            context.call_on_fit_task_end(
                **arguments, metadata=metadata, reconstruction_attributes={}
            )

        with_callbacks(run)(self)
        return self

    return cast(Fit, with_root_task)
