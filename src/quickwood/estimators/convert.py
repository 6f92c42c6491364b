"""Models in from other libraries, and out to ONNX."""

from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.base import is_classifier

import quickwood
from quickwood.estimators.base import TableModel
from quickwood.model.convert.sources import read_model

if TYPE_CHECKING:
    import onnx


def convert(model: Any, X: Any = None) -> Any:
    """A fitted Quickwood estimator that predicts as `model` does.

    `model` is a fitted XGBoost, LightGBM or scikit-learn tree model, or the path of an XGBoost or
    LightGBM model file. `X`, the training frame or its head, is needed only when the model has not
    kept what its category codes stand for; the error then says so.
    """
    ensemble, schema, classes, family = read_model(model, X)
    estimator = getattr(quickwood, family + ("Regressor" if classes is None else "Classifier"))()
    if family == "GradientBoosting":
        estimator.n_estimators = len(np.unique(ensemble.trees.round))
    else:
        shared = model.get_params().keys() & estimator.get_params().keys()
        estimator.set_params(**{name: getattr(model, name) for name in shared - {"n_jobs"}})
    state = {} if classes is None else {"classes_": classes}
    return estimator._replace_state(ensemble_=ensemble, schema_=schema, **state)


def to_onnx(model: Any) -> "onnx.ModelProto":
    """The model as an ONNX graph in double precision.

    A model of an array has one input, "X"; a model of a frame has one of shape (rows, 1) for each
    column. The outputs are "label" and "probabilities", or else "prediction".
    """
    try:
        from quickwood.model.onnx_graph import ExportError, Graph
        from quickwood.model.onnx_trees import add_classes, add_prediction, predicted
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("to_onnx needs the onnx package: pip install onnx") from error
    if not isinstance(model, TableModel):
        raise ExportError(f"a {type(model).__name__} is not a Quickwood model; convert it first")
    model._check_fitted()
    if (ensemble := vars(model).get("ensemble_")) is None:
        raise ExportError(f"this {type(model).__name__} combines estimators rather than trees")
    graph = Graph(model.schema_.names)
    scores = predicted(graph, model.schema_, ensemble)
    if is_classifier(model):
        add_classes(graph, scores, ensemble.n_outputs, model.classes_)
    else:
        add_prediction(graph, scores, ensemble.n_outputs)
    return graph.finish()
