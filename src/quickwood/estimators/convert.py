"""Models in from other libraries, and out to ONNX."""

import importlib.util
from typing import TYPE_CHECKING, Any

import numpy as np

from quickwood.estimators.registry import ESTIMATORS, class_named
from quickwood.model.convert.sources import read_source
from quickwood.model.fitted import FittedModel, Recipe, class_lists, fitted_model
from quickwood.model.tasks import TASKS, supervised_task

if TYPE_CHECKING:
    import onnx


def convert(model: Any, X: Any = None) -> Any:
    """Turn another library's model into a Quickwood one that predicts the same.

    Parameters
    ----------
    model : estimator, booster or path
        A fitted XGBoost, LightGBM, CatBoost or scikit-learn tree model, or a file of the first
        three. A CatBoost model must have only number columns.
    X : frame, optional
        The training frame or its head. It is needed only when the model has not kept what its
        category codes stand for; the error then says so.

    Returns
    -------
    model : estimator
        Fitted, and of the matching family and task. XGBoost's "survival:aft" predicts a time,
        whose model here predicts the risk `-log(time)`.

    Examples
    --------
    >>> import quickwood as qw
    >>> from sklearn.tree import DecisionTreeRegressor
    >>> qw.convert(DecisionTreeRegressor().fit([[0], [1]], [10, 20])).predict([[1]])
    array([20.])
    """
    converted = converted_model(model, X)
    estimator = class_named(converted.recipe.name)(**converted.recipe.parameters)
    if not converted.recipe.parameters:  # A tree or a forest keeps the parameters that we share.
        shared = model.get_params().keys() & estimator.get_params().keys()
        estimator.set_params(**{name: getattr(model, name) for name in shared - {"n_jobs"}})
    return estimator._hold(converted)


def converted_model(model: Any, X: Any = None) -> FittedModel:
    """What `convert` puts in an estimator. For a file, this needs no scikit-learn."""
    ensemble, schema, classes, family, task_name, records = read_source(model, X)
    task = TASKS[task_name] if task_name else supervised_task(classes is not None)
    rounds = {"n_estimators": len(np.unique(ensemble.trees.round))} if family == "boosting" else {}
    recipe = Recipe(ESTIMATORS[family, task.name], rounds)
    return FittedModel(task, schema, ensemble, class_lists(classes), recipe, dict(records))


def to_onnx(model: Any) -> "onnx.ModelProto":
    """Export a model as an ONNX graph in double precision.

    Parameters
    ----------
    model : estimator
        A fitted Quickwood model.

    Returns
    -------
    graph : onnx.ModelProto
        A model of an array has one input, "X"; a model of a frame has one of shape (rows, 1) for
        each column. The outputs are "label" and "probabilities", or else "prediction".

    Examples
    --------
    >>> import quickwood as qw
    >>> graph = qw.to_onnx(qw.DecisionTreeRegressor().fit([[0], [1]], [10, 20]))
    >>> [output.name for output in graph.graph.output]
    ['prediction']
    """
    if importlib.util.find_spec("onnx") is None:
        raise ModuleNotFoundError("Exporting to ONNX needs the onnx package: pip install onnx")
    from quickwood.model.onnx.graph import ExportError
    from quickwood.model.onnx.models import onnx_model

    try:
        fitted = fitted_model(model)
    except TypeError:
        name = type(model).__name__
        raise ExportError(f"a {name} is not a Quickwood model; convert it first") from None
    return onnx_model(fitted)
