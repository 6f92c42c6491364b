"""Models that predict, explain and save, but cannot fit, and so need no scikit-learn.

The command line opens files as these. They hold an estimator's fitted state and run its code.
"""

import functools
from typing import Any

from quickwood.estimators import saving
from quickwood.estimators.fitted import (
    FittedClassifier,
    FittedQuantiles,
    FittedRegressor,
    FittedTrees,
)
from quickwood.runtime.files import FilePath


class Plain(FittedTrees):
    """It reads no parameter but `n_jobs`, and passes the others on as they came."""

    _is_plain = True

    def __init__(self, /, **parameters: Any) -> None:
        self._parameters, self.n_jobs = parameters, parameters.get("n_jobs")

    def get_params(self, deep: bool = False) -> dict[str, Any]:
        return self._parameters


@functools.cache
def plain_class(name: str) -> type[Plain]:
    """It bears the estimator's name, which messages, files and their checks go by."""
    is_classifier = name.endswith("Classifier")
    abilities = (FittedClassifier,) if is_classifier else (FittedRegressor, FittedQuantiles)
    return type(name, (*abilities, Plain), {})


def load_plain(path: FilePath) -> Any:
    """Like `load`, but a model of one ensemble comes as a `Plain` one."""
    return saving.read_estimator(path, plain_class)
