"""Predict from a saved model, with nothing but NumPy installed."""

from collections.abc import Mapping
from typing import Any

from quickwood.model.files.models import read_model
from quickwood.model.fitted import FittedModel, classes_attribute
from quickwood.predict import answers
from quickwood.predict.anomalies import anomaly_scores
from quickwood.runtime.arrays import Array, Floats
from quickwood.runtime.files import FilePath

__all__ = ["ServedModel", "load"]


class ServedModel:
    """A model from `load`. It predicts the same numbers as the estimator that was saved.

    Each method's `X` is an array, a list of rows, a dict of columns or a frame, with the columns
    of the training table. Any number of threads may call them at once.

    Attributes
    ----------
    n_jobs : int or None
        The threads for a large batch; at first as saved. None is every usable core.
    """

    def __init__(self, model: FittedModel) -> None:
        self._model, self.n_jobs = model, model.n_jobs

    @property
    def classes_(self) -> Any:
        """A classifier's sorted labels. A list of arrays for several targets."""
        if not self._model.classes:
            raise AttributeError(f"A {self._model.recipe.name} has no classes")
        return classes_attribute(self._model.classes)

    @property
    def metadata_(self) -> Any:
        """The notes that were saved with the model."""
        return self._model.metadata

    def predict(self, X: Any) -> Array:
        """Predict each row's likeliest class, or its number.

        Returns
        -------
        predictions : array of shape (rows,) or (rows, targets)
        """
        return answers.predictions(self._model, X, self.n_jobs)

    def predict_one(self, record: Mapping[Any, Any]) -> Any:
        """Predict one row, which is given as a dict of values by column name.

        Returns
        -------
        prediction : label, float or list
            A plain Python value; a list for several targets.
        """
        return self.predict(answers.record_input(self._model, record)).tolist()[0]

    def predict_proba(self, X: Any) -> Any:
        """Predict each class's probability, in the order of `classes_`.

        Returns
        -------
        probabilities : array of shape (rows, classes)
            A list of them for several targets.
        """
        if not answers.offers(self._model, "predict_proba"):
            raise ValueError(f"This {self._model.recipe.name} gives no probabilities")
        return answers.probabilities(self._model, X, self.n_jobs)

    def predict_proba_one(self, record: Mapping[Any, Any]) -> Any:
        """Predict one row's probabilities, with no frame to build.

        Returns
        -------
        probabilities : dict of float, by class
            A list of them for several targets.
        """
        shares = self.predict_proba(answers.record_input(self._model, record))
        return answers.record_probabilities(self._model, shares)

    def predict_quantiles_one(self, record: Mapping[Any, Any], quantiles: Any) -> Any:
        """Predict one row's quantiles, with no frame to build.

        Returns
        -------
        values : list of float
            A float for a single number.
        """
        row = answers.record_input(self._model, record)
        return self.predict_quantiles(row, quantiles).tolist()[0]

    def predict_quantiles(self, X: Any, quantiles: Any) -> Floats:
        """Predict quantiles of each row's target, for a model that was fitted with `quantiles`.

        Returns
        -------
        values : array of shape (rows, quantiles)
            Of shape (rows,) for a single number.
        """
        from quickwood.predict.quantiles import model_quantiles

        return model_quantiles(self._model, X, quantiles, self.n_jobs)

    def score_samples(self, X: Any) -> Floats:
        """Score how usual each row is to an isolation forest.

        Returns
        -------
        scores : array of shape (rows,)
            From -1 for the most unusual to 0.
        """
        if self._model.task.name != "anomaly":
            raise ValueError(f"This {self._model.recipe.name} gives no anomaly scores")
        return -anomaly_scores(self._model, X, self.n_jobs)

    def predict_survival_function(self, X: Any, times: Any) -> Floats:
        """Predict each row's chance of having had no event by each time, for a survival model.

        Returns
        -------
        chances : array of shape (rows, times)
        """
        from quickwood.data.outcomes import read_times
        from quickwood.predict.survival import survival_curves

        if self._model.task.name != "survival":
            raise ValueError(f"A {self._model.recipe.name} has no survival curves")
        return survival_curves(self._model, X, read_times(times), self.n_jobs)


def load(path: FilePath) -> ServedModel:
    """Open a saved model for prediction, without importing scikit-learn.

    Parameters
    ----------
    path : str or path
        A file from an estimator's `save`, or from `quickwood fit`. No code in it is run.

    Returns
    -------
    model : ServedModel

    Raises
    ------
    ModelFileError
        If the file is truncated, altered or from a newer release.
    ImportError
        If part of the model is from a library that is not installed.
    ValueError
        If the model was fitted with an `offset` array, which only its estimator takes.

    Examples
    --------
    >>> import quickwood as qw
    >>> qw.DecisionTreeClassifier().fit({"size": [1, 9]}, ["small", "large"]).save("model.qw")
    >>> qw.serve.load("model.qw").predict_one({"size": 8})
    'large'
    """
    try:
        model = read_model(path)
    except ModuleNotFoundError as error:  # Such as for stacking's final linear model.
        raise ImportError(
            f"Part of this model is from {error.name}, so install that too"
        ) from error
    if model.has_trees and model.ensemble.needs_offset:
        raise ValueError(
            "The model was fitted with an offset array, so open it with quickwood.load. To serve "
            "it, fit it with exposure_column or offset_column"
        )
    return ServedModel(model)
