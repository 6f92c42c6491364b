"""Estimators that are the ordinary ones, but fit on Dask collections and predict on them lazily."""

import time
from collections.abc import Callable
from typing import Any, Self

import dask

from quickwood.backends.dask.boosting import ClusterBackend
from quickwood.backends.dask.cluster import Cluster
from quickwood.backends.dask.expansion import with_features
from quickwood.backends.dask.forest import ClusterForest
from quickwood.backends.dask.partitions import Partitions
from quickwood.backends.dask.survey import agree
from quickwood.dask import lazy
from quickwood.estimators import boosting, forest
from quickwood.estimators.base import TreeModel, draw_seeds
from quickwood.estimators.boosting_fit import fitted_state
from quickwood.estimators.parameters import wanted_features
from quickwood.objectives.objective import Objective
from quickwood.objectives.registry import REGRESSION_LOSSES
from quickwood.runtime.files import FilePath

_LOCAL_LOSSES = [name for name, kind in REGRESSION_LOSSES.items() if "dask" not in kind.backends]


def _lazily(method: str) -> Callable[..., Any]:
    def answer(self: "_OnDask", X: Any, *others: Any, **options: Any) -> Any:
        if not dask.is_dask_collection(X):
            return getattr(self._ordinary(), method)(self, X, *others, **options)
        if any(given is not None for given in (*others, *options.values())):
            raise ValueError(f"{method} on Dask takes no offset")
        return lazy.predict(self.to_local(), X, method)

    answer.__name__ = method
    answer.__doc__ = "As on one machine, but lazy if X is a Dask frame or array."
    return answer


class _OnDask(TreeModel):
    apply = _lazily("apply")
    predict = _lazily("predict")
    shap_values = _lazily("shap_values")

    @classmethod
    def _ordinary(cls) -> Any:
        return next(kind for kind in cls.__mro__ if not issubclass(kind, _OnDask))

    def to_local(self) -> Any:
        """The same model as its class in `quickwood`, which needs no Dask."""
        model = self._ordinary()()
        vars(model).update(vars(self))
        return model

    def save(self, path: FilePath) -> None:
        """Write the model to a file, which loads as the ordinary model."""
        self.to_local().save(path)

    def _refuse(self, lacking: dict[str, Any]) -> None:
        self._validate_params()
        for name, is_asked in {"warm_start": self.warm_start, **lacking}.items():
            if is_asked:
                raise ValueError(f"{name} is not supported on Dask")


class _Classifier(_OnDask):
    predict_proba = _lazily("predict_proba")
    predict_log_proba = _lazily("predict_log_proba")


class _Forest(_OnDask):
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit on Dask frames or arrays, with the workers of the active client."""
        self._refuse({"oob_score": self.oob_score, "quantiles": getattr(self, "quantiles", False)})
        if self.max_samples is not None and not self.bootstrap:
            raise ValueError("max_samples cannot be set if bootstrap=False")
        partitions = Partitions(Cluster(self.n_jobs), X, y, sample_weight)
        reader = agree(partitions, self)
        reader = with_features(partitions, reader, wanted_features(self, reader.outline()))
        seeds = draw_seeds(self.random_state, self.n_estimators)
        state = ClusterForest(self, partitions, reader, seeds).run()
        return self._set_fitted(reader.outline(), **state)


class _Boosting(_OnDask):
    def _may_share_trees(self, objective: Objective) -> bool:
        return False

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        offset: Any = None,
        groups: Any = None,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
        offset_val: Any = None,
    ) -> Self:
        """Fit on Dask frames or arrays, with the workers of the active client.

        Early stopping uses `X_val` and `y_val` if they are given, and otherwise holds out rows.
        """
        started = time.monotonic()
        self._refuse({
            "A function as loss": callable(self.loss),
            f"loss={self.loss!r}": self.loss in _LOCAL_LOSSES,
            "validation='latest'": self.validation == "latest",
            f"scoring={self.scoring!r}": self.scoring != "loss",
            f"device={self.device!r}": self.device != "cpu",
            "derived_columns=True": self.derived_columns not in ("auto", False),
            "shared_trees=True": self.shared_trees not in ("auto", False),
            "offset": offset is not None or offset_val is not None,
            "exposure_column": self.exposure_column is not None,
            "offset_column": self.offset_column is not None,
            "groups": groups is not None,
        })  # fmt: skip
        cluster = Cluster(self.n_jobs)
        partitions = Partitions(cluster, X, y, sample_weight)
        tables = [(partitions, reader := agree(partitions, self))]
        if any(given is not None for given in (X_val, y_val, sample_weight_val)):
            if X_val is None or y_val is None:
                raise ValueError("X_val and y_val must be given together")
            validation = Partitions(cluster, X_val, y_val, sample_weight_val)
            tables.append((validation, agree(validation, self, reader)))
        wanted, (seed,) = wanted_features(self, reader.outline()), draw_seeds(self.random_state, 1)
        backend = ClusterBackend(self, tables, wanted, seed)
        validation = ("given", "X_val") if tables[1:] else ("random", "random rows")
        state = fitted_state(
            backend.fit(started), *(validation if backend.config.early_stopping else (None, None))
        )
        return self._set_fitted(backend.reader.outline(), **state)


class RandomForestClassifier(_Forest, _Classifier, forest.RandomForestClassifier):
    """`quickwood.RandomForestClassifier` on a cluster."""


class RandomForestRegressor(_Forest, forest.RandomForestRegressor):
    """`quickwood.RandomForestRegressor` on a cluster."""


class ExtraTreesClassifier(_Forest, _Classifier, forest.ExtraTreesClassifier):
    """`quickwood.ExtraTreesClassifier` on a cluster."""


class ExtraTreesRegressor(_Forest, forest.ExtraTreesRegressor):
    """`quickwood.ExtraTreesRegressor` on a cluster."""


class GradientBoostingClassifier(_Boosting, _Classifier, boosting.GradientBoostingClassifier):
    """`quickwood.GradientBoostingClassifier` on a cluster."""

    decision_function = _lazily("decision_function")


class GradientBoostingRegressor(_Boosting, boosting.GradientBoostingRegressor):
    """`quickwood.GradientBoostingRegressor` on a cluster."""
