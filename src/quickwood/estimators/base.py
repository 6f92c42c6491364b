"""What all estimators share. Each holds a `FittedModel`, and its methods are thin over that."""

import dataclasses
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import estimator_html_repr
from sklearn.utils.metaestimators import available_if

from quickwood.data.pairing import refuse_reordered
from quickwood.data.schema import Schema
from quickwood.data.training import TrainingTable
from quickwood.estimators import saving
from quickwood.estimators.declarations import Recorded
from quickwood.explain.importance.splits import column_gains
from quickwood.explain.named_arrays import NamedArrays
from quickwood.explain.subject import subject_of
from quickwood.model.ensemble import Ensemble
from quickwood.model.fitted import Body, FittedModel, Recipe, classes_attribute, fitted_model
from quickwood.model.tasks import TASKS, Task
from quickwood.predict.answers import predictions, probabilities, record_input, record_probabilities
from quickwood.predict.leaves import apply_nodes
from quickwood.predict.quantiles import model_quantiles
from quickwood.runtime.arrays import Array, Floats, Ints
from quickwood.runtime.cached import cached_property
from quickwood.runtime.docstrings import described
from quickwood.runtime.files import FilePath
from quickwood.selection.metrics import Aim, aim_of

_RECORD = ("dict", "One row's values, by column name.")
_QUANTILES = ("float or list of float", "Levels from 0 to 1.")


def draw_seeds(random_state: Any, count: int) -> list[int]:
    """Seeds from a `random_state` parameter. A larger count only adds to the list."""
    if not isinstance(random_state, numbers.Integral):
        random_state = (random_state or np.random).randint(2**31 - 1)
    return np.random.SeedSequence(int(random_state)).generate_state(count).tolist()


class Estimator(BaseEstimator):
    """A subclass names its task, declares its parameters, and ends `fit` with `_set_fitted`."""

    __dataclass_fields__: ClassVar[dict[str, Any]]
    _task: ClassVar[Task]
    _bodies: ClassVar[tuple[type, ...]] = (Ensemble,)  # Those that its models may have.
    _is_boosted: ClassVar[bool] = False

    n_jobs: int | None = None
    _members: Sequence[Any] = ()  # If the model is a combination, the estimators of its members.

    @cached_property
    def _model(self) -> FittedModel:
        """`_hold` sets this, so the getter runs only on an estimator that holds no model yet."""
        if "_make_model" not in vars(self):
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet: call fit first")
        return self._hold(vars(self)["_make_model"]())._model

    def _defer(self, make_model: Callable[[], FittedModel]) -> None:
        """Make this copy of an estimator in mid-fit hold a model that is built at its first use."""
        for name in ("_model", "_watcher"):
            self.__dict__.pop(name, None)
        self._make_model = make_model

    _deferred_model = property(fset=_defer)  # A callback's copy is made by setting attributes.

    def _hold(self, model: FittedModel, members: Sequence[Any] | None = None) -> Self:
        """Swap in a finished fit, so that one that fails leaves the estimator as it was."""
        self._members = (
            list(map(saving.estimator_of, model.members)) if members is None else members
        )
        self._model = model.replace(recipe=self._recipe())
        self.__dict__.pop("_make_model", None)
        if "metadata_" in vars(self):
            del self.metadata_
        return self

    def _set_fitted(
        self, table: TrainingTable, body: Body, members: Sequence[Any] = (), **records: Any
    ) -> Self:
        model = FittedModel(self._task, table.schema, body, table.classes, self._recipe(), records)
        return self._hold(model, members)

    def _check_fitted(self) -> None:
        _ = self._model

    def _earlier_model(self) -> FittedModel | None:
        """The model that a warm start adds to."""
        continues = self._parameter("warm_start") and self.__sklearn_is_fitted__()
        return self._model if continues else None

    def _parameter(self, name: str) -> Any:
        """The value of a parameter that only some of a family take, or None."""
        return getattr(self, name) if name in self.__dataclass_fields__ else None

    def _recipe(self) -> Recipe:
        parameters = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return Recipe(type(self).__name__, dict(sorted(parameters.items())))

    def _current_model(self) -> FittedModel:
        """The model, with the parameters and notes that the estimator has now."""
        notes = {"metadata_": self.metadata_} if "metadata_" in vars(self) else {}
        return self._model.replace(recipe=self._recipe(), records={**self._model.records, **notes})

    def _check_model(self) -> None:
        """Refuse a saved model that this family's own methods could not use."""

    def _spell_out_members(self) -> None:
        """Put any default members among the parameters, so that theirs can be set."""

    def _on_one_machine(self) -> Self:
        """The estimator to clone for a fit on a local table."""
        return self

    def _repr_html_(self) -> str | None:
        """What a notebook shows: once fitted, a summary in place of scikit-learn's diagram."""
        if get_config()["display"] != "diagram":
            return None
        if not self.__sklearn_is_fitted__():
            return estimator_html_repr(self)
        from quickwood.explain.notebook import summary_html

        return summary_html(self._model, repr(self))

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        """Jupyter asks for this first, and scikit-learn's would always hold the diagram."""
        html = self._repr_html_()
        return {"text/plain": repr(self)} | ({"text/html": html} if html else {})

    def __sklearn_is_fitted__(self) -> bool:
        return "_model" in vars(self) or "_make_model" in vars(self)

    def __getstate__(self) -> dict[str, Any]:
        if self.__sklearn_is_fitted__():
            self._check_fitted()  # Builds a deferred model, whose function cannot be pickled.
        return super().__getstate__()

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    metadata_ = Recorded(
        "Notes that you set after the fit, as a dict of plain values. It is saved."
    )

    @property
    def schema_(self) -> Schema:
        """How tables are read. `schema_.columns` has each column's `name`, `kind` and `levels`."""
        return self._model.schema

    @property
    def ensemble_(self) -> Ensemble:
        """The model's own trees as flat arrays. `quickwood.to_frame` is the readable form."""
        return self._model.ensemble

    @property
    def n_features_in_(self) -> int:
        """The number of columns in the training table."""
        if self._model.own_schema is None:
            return self._members[0].n_features_in_
        return len(self.schema_.columns)

    @property
    def feature_names_in_(self) -> Array:
        """The columns' names, if the training table had any."""
        if not self.schema_.has_names:
            raise AttributeError("The model was fitted on a table without column names")
        return np.array(self.schema_.names, dtype=object)

    @property
    def is_categorical_(self) -> Array | None:
        """A mask of the columns that are unordered categories, or None if none is."""
        mask = self.schema_.n_levels > 0
        return mask if mask.any() else None

    @property
    def n_outputs_(self) -> int:
        """The number of targets."""
        return self._model.n_targets

    @property
    def feature_importances_(self) -> Floats:
        """Each column's share of the fall in impurity or loss, if the model has its own trees."""
        return column_gains(subject_of(self))

    @property
    def expected_value_(self) -> Any:
        """What `shap_values` start from: a number, or one for each class or target."""
        from quickwood.explain.shap.tables import base_values

        return base_values(subject_of(self))

    @described()
    def predict(self, X: Any) -> Array:
        """Predict each row's likeliest class, or its number.

        Returns
        -------
        predictions : array of shape (rows,) or (rows, targets)
        """
        return predictions(self._model, X, self.n_jobs)

    @described(record=_RECORD)
    def predict_one(self, record: Mapping[Any, Any]) -> Any:
        """Predict one row, with no frame to build.

        Returns
        -------
        prediction : label, float or list
            A plain Python value; a list for several targets.
        """
        return self.predict(record_input(self._model, record)).tolist()[0]

    @described()
    def apply(self, X: Any) -> Ints:
        """Find the leaf that each row reaches in each of the model's own trees.

        Returns
        -------
        nodes : array of shape (rows, trees)
            Node numbers, as in `quickwood.to_frame`.
        """
        return apply_nodes(self.ensemble_, self.schema_.encode(X, self.n_jobs), self.n_jobs)

    @described(
        background=(
            "table",
            "Rows that stand in for unknown values. The values are then interventional, and start "
            "from the mean over these rows in place of `expected_value_`. About 100 rows serve.",
        )
    )
    def shap_values(self, X: Any, *, background: Any = None) -> Floats:
        """Compute exact TreeSHAP values, if the model is a weighted sum of trees.

        With `expected_value_`, a row's values add up to a forest's prediction or probability, and
        to a booster's raw score. Of two classes, the second is explained.

        Returns
        -------
        values : array of shape (rows, columns) or (rows, columns, classes or targets)
        """
        from quickwood.explain.shap.tables import table_shap

        return table_shap(subject_of(self), X, background)

    @described()
    def shap_interaction_values(self, X: Any) -> Floats:
        """Divide each SHAP value between the column alone and its pair with each other column.

        A pair's joint effect is shared equally by its two cells, so each row's matrix is symmetric,
        and its sums over one axis are `shap_values`.

        Returns
        -------
        values : array of shape (rows, columns, columns), with a last axis as in `shap_values`
        """
        from quickwood.explain.shap.interactions import table_interactions

        return table_interactions(subject_of(self), X)

    @described(options=("keywords", "Passed to `quickwood.permutation_importance`."))
    def oob_permutation_importance(self, X: Any, y: Any, **options: Any) -> NamedArrays:
        """Shuffle each column of the training table, and judge each row out of bag.

        Returns
        -------
        table : dict of arrays
            As from `quickwood.permutation_importance`.
        """
        from quickwood.explain.importance.tables import permutation_importance

        return permutation_importance(self, X, y, out_of_bag=True, **options)

    @described(path=("str or path", "The file to write, by convention ending in `.qw`."))
    def save(self, path: FilePath) -> None:
        """Write the fitted model to a file for `quickwood.load`. A failure leaves the old file."""
        saving.save(self, path)


fitted_model.register(Estimator, lambda estimator: estimator._current_model())
aim_of.register(Estimator, lambda own: Aim(own._task, own.get_params(deep=False), own._is_boosted))


class Classifier(ClassifierMixin, Estimator):
    """An estimator of classes."""

    _task = TASKS["classification"]

    @property
    def classes_(self) -> Any:
        """The sorted labels. A list of arrays for several targets."""
        return classes_attribute(self._model.classes)

    @property
    def n_classes_(self) -> Any:
        """The number of classes. An array for several targets."""
        counts = list(map(len, self._model.classes))
        return np.array(counts) if len(counts) > 1 else counts[0]

    @described()
    def predict_proba(self, X: Any) -> Any:
        """Predict each class's probability.

        Returns
        -------
        probabilities : array of shape (rows, classes)
            In the order of `classes_`. A list of arrays for several targets.
        """
        return probabilities(self._model, X, self.n_jobs)

    @available_if(lambda self: hasattr(self, "predict_proba"))  # type: ignore[untyped-decorator]
    @described(record=_RECORD)
    def predict_proba_one(self, record: Mapping[Any, Any]) -> Any:
        """Predict one row's probabilities, with no frame to build.

        Returns
        -------
        probabilities : dict of float, by class
            A list of them for several targets.
        """
        shares = self.predict_proba(record_input(self._model, record))
        return record_probabilities(self._model, shares)

    @available_if(lambda self: hasattr(self, "predict_proba"))  # type: ignore[untyped-decorator]
    @described()
    def predict_log_proba(self, X: Any) -> Any:
        """Predict the logarithm of each class's probability.

        Returns
        -------
        logarithms : array of shape (rows, classes)
            A list of arrays for several targets.
        """
        shares = self.predict_proba(X)
        with np.errstate(divide="ignore"):
            return list(map(np.log, shares)) if isinstance(shares, list) else np.log(shares)

    @described()
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Measure the accuracy of the predictions.

        Returns
        -------
        accuracy : float
        """
        refuse_reordered(X=X, y=y, sample_weight=sample_weight)
        return ClassifierMixin.score(self, X, y, sample_weight)


class Regressor(RegressorMixin, Estimator):
    """An estimator of numbers."""

    _task = TASKS["regression"]

    @described()
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Measure the R² of the predictions.

        Returns
        -------
        r2 : float
        """
        refuse_reordered(X=X, y=y, sample_weight=sample_weight)
        return RegressorMixin.score(self, X, y, sample_weight)


@described(quantiles=_QUANTILES)
def predict_quantiles(self: Any, X: Any, quantiles: Any) -> Floats:
    """Predict quantiles of each row's target. It needs a fit with the parameter `quantiles`.

    Returns
    -------
    values : array of shape (rows, quantiles)
        Of shape (rows,) for a single number. They never cross.
    """
    return model_quantiles(self._model, X, quantiles, self.n_jobs)


@described(record=_RECORD, quantiles=_QUANTILES)
def predict_quantiles_one(self: Any, record: Mapping[Any, Any], quantiles: Any) -> Any:
    """Predict one row's quantiles, with no frame to build.

    Returns
    -------
    values : list of float
        A float for a single number.
    """
    return self.predict_quantiles(record_input(self._model, record), quantiles).tolist()[0]
