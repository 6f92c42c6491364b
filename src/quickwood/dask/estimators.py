"""Estimators that are the ordinary ones, but fit on Dask collections and predict on them lazily."""

import time
from collections.abc import Callable
from typing import Any, ClassVar, Self

import dask
from sklearn.utils import get_tags

from quickwood.backends.dask.cluster import Cluster
from quickwood.backends.dask.copies import with_levels_of_originals
from quickwood.backends.dask.expansion import with_features
from quickwood.backends.dask.forest import ClusterForest
from quickwood.backends.dask.partitions import Partitions
from quickwood.backends.dask.survey import Reader, agree
from quickwood.dask import lazy
from quickwood.dask.boosting_fit import fit_on_cluster
from quickwood.estimators import boosting, forest, members
from quickwood.estimators.base import Estimator, draw_seeds
from quickwood.estimators.boosting_base import GradientBoosting, check_validation_rows
from quickwood.estimators.declarations import Recorded, check_parameters
from quickwood.estimators.tree_parameters import wanted_features
from quickwood.runtime.docstrings import described
from quickwood.runtime.files import FilePath
from quickwood.selection.defaults import TRIAL_ROWS

_EXAMPLE = """Examples
--------
>>> import dask.dataframe as dd
>>> from distributed import Client
>>> from quickwood.dask import {0}
>>> with Client():  # doctest: +SKIP
...     rows = dd.read_parquet("rows/*.parquet")
...     model = {0}().fit(rows.drop(columns="target"), rows["target"])
"""


def _lazily(method: str) -> Callable[..., Any]:
    def answer(self: "_OnDask", X: Any, *others: Any, **options: Any) -> Any:
        if not dask.is_dask_collection(X):
            return getattr(self.to_local(), method)(X, *others, **options)
        return lazy.predict(self.to_local(), X, method, *others, **options)

    answer.__name__ = method
    answer.__doc__ = "As on one machine, but lazy if X is a Dask frame or array."
    return answer


class _OnDask(Estimator):
    """Has the parameters of an ordinary estimator, and leaves to that all but the cluster."""

    _ordinary: ClassVar[Any]

    apply = _lazily("apply")
    predict = _lazily("predict")
    shap_values = _lazily("shap_values")

    def __init_subclass__(cls, ordinary: Any = None) -> None:
        if ordinary is not None:
            cls._ordinary = ordinary
            for name in ("__init__", "__dataclass_fields__", "_task", "_is_boosted", "score"):
                setattr(cls, name, getattr(ordinary, name))
            cls.__doc__ = (ordinary.__doc__ or "").replace(
                "\n\nParameters\n", f"\n\n{cls.__doc__}\n\nParameters\n", 1
            ).partition("Examples\n")[0] + _EXAMPLE.format(cls.__name__)
        super().__init_subclass__()

    def __getattr__(self, name: str) -> Any:
        is_own = name in ("_model", "set_callbacks") or name.startswith("__")
        if is_own or not hasattr(self._ordinary, name):
            return object.__getattribute__(self, name)  # Raises the right error.
        return getattr(self.to_local(), name)

    def __sklearn_tags__(self) -> Any:
        return get_tags(self._ordinary())

    def to_local(self) -> Any:
        """Give the same model as its class in `quickwood`, which needs no Dask.

        Returns
        -------
        model : estimator
        """
        model = self._ordinary()
        vars(model).update(vars(self))
        return model

    _on_one_machine = to_local

    @described(path=("str or path", "The file to write."))
    def save(self, path: FilePath) -> None:
        """Write the model to a file, which loads as the ordinary model."""
        self.to_local().save(path)

    def _refuse(self, lacking: dict[str, Any]) -> None:
        check_parameters(self)
        for name, is_asked in {"warm_start": self.warm_start, **lacking}.items():
            if is_asked:
                raise ValueError(f"{name} is not supported on Dask")

    def _completed(self, partitions: Partitions, reader: Reader) -> Reader:
        """The agreed reader, without the ids that copies made common, and with its features."""
        reader = with_levels_of_originals(partitions, reader, self)
        return with_features(partitions, reader, wanted_features(self, reader.outline()))


class _Classifier(_OnDask):
    predict_proba = _lazily("predict_proba")
    predict_log_proba = _lazily("predict_log_proba")


class _Forest(_OnDask):
    __len__, __getitem__, __bool__ = members.count, members.at, members.is_true

    params_ = Recorded("The rows of each tree, and whether they were drawn across partitions.")

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit on Dask frames or arrays, with the workers of the active client."""
        self._refuse({"oob_score": self.oob_score, "quantiles": self._parameter("quantiles")})
        self.to_local()._check_parameters()
        partitions = Partitions(Cluster(self.n_jobs), X, y, sample_weight)
        reader = self._completed(partitions, agree(partitions, self))
        seeds = draw_seeds(self.random_state, self.n_estimators)
        state = ClusterForest(self, partitions, reader, seeds).run()
        return self._set_fitted(reader.outline(), state.pop("ensemble_"), **state)


class _Boosting(_OnDask):
    frozen = GradientBoosting.frozen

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
            "loss='cross_entropy'": self.loss == "cross_entropy",
            "quantiles": self.to_local()._wants_quantiles,
            "A booster of several targets or labels": getattr(y, "ndim", 1) > 1 and y.shape[1] > 1,
            f"scoring={self.scoring!r}": self.scoring != "loss",
            f"device={self.device!r}": self.device != "cpu",
            "validation='latest' with groups": self.validation == "latest" and groups is not None,
        })  # fmt: skip
        check_validation_rows(X_val, y_val, sample_weight_val, offset, offset_val)
        cluster = Cluster(self.n_jobs)
        partitions = Partitions(cluster, X, y, sample_weight, offset, groups)
        tables = [(partitions, reader := agree(partitions, self))]
        if X_val is not None:
            validation = Partitions(cluster, X_val, y_val, sample_weight_val, offset_val)
            tables.append((validation, agree(validation, self, reader)))
        if self.n_estimators == "auto" and all(own.n_given_rows <= TRIAL_ROWS for _, own in tables):
            # The sample that trials run on would be the whole table.
            (given,) = dask.compute({
                "X": X, "y": y, "sample_weight": sample_weight, "offset": offset, "groups": groups,
                "X_val": X_val, "y_val": y_val, "sample_weight_val": sample_weight_val,
                "offset_val": offset_val,
            })  # fmt: skip
            return self._hold(self.to_local().fit(**given)._model)
        tables[0] = partitions, (reader := self._completed(partitions, reader))
        state = fit_on_cluster(self, tables, offset is not None, started)
        return self._set_fitted(reader.outline(), state.pop("ensemble_"), **state)


class RandomForestClassifier(_Forest, _Classifier, ordinary=forest.RandomForestClassifier):
    """It fits on a Dask cluster, and predicts lazily on Dask frames and arrays."""


class RandomForestRegressor(_Forest, ordinary=forest.RandomForestRegressor):
    """It fits on a Dask cluster, and predicts lazily on Dask frames and arrays."""


class ExtraTreesClassifier(_Forest, _Classifier, ordinary=forest.ExtraTreesClassifier):
    """It fits on a Dask cluster, and predicts lazily on Dask frames and arrays."""


class ExtraTreesRegressor(_Forest, ordinary=forest.ExtraTreesRegressor):
    """It fits on a Dask cluster, and predicts lazily on Dask frames and arrays."""


class GradientBoostingClassifier(
    _Boosting, _Classifier, ordinary=boosting.GradientBoostingClassifier
):
    """It fits on a Dask cluster, and predicts lazily on Dask frames and arrays."""

    decision_function = _lazily("decision_function")


class GradientBoostingRegressor(_Boosting, ordinary=boosting.GradientBoostingRegressor):
    """It fits on a Dask cluster, and predicts lazily on Dask frames and arrays."""
