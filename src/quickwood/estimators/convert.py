"""Models in from other libraries, and out to ONNX."""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

import quickwood
from quickwood.model.convert.sources import read_model

if TYPE_CHECKING:
    import onnx


def convert(model: Any, X: Any = None) -> Any:
    """A fitted Quickwood estimator that predicts as `model` does.

    `model` is a fitted XGBoost, LightGBM or scikit-learn tree model, or the path of an XGBoost or
    LightGBM model file. `X`, the training frame or its head, is needed only when the model has not
    kept what its category codes stand for; the error then says so.
    """
    return convert_to(partial(getattr, quickwood), model, X)


def convert_to(class_named: Callable[[str], Any], model: Any, X: Any = None) -> Any:
    ensemble, schema, classes, family = read_model(model, X)
    kind = class_named(family + ("Regressor" if classes is None else "Classifier"))
    if family == "GradientBoosting":
        estimator = kind(n_estimators=len(np.unique(ensemble.trees.round)))
    else:
        estimator = kind()
        shared = model.get_params().keys() & estimator.get_params().keys()
        estimator.set_params(**{name: getattr(model, name) for name in shared - {"n_jobs"}})
    state = {} if classes is None else {"classes_": classes}
    return estimator._replace_state(ensemble_=ensemble, schema_=schema, **state)


def to_onnx(model: Any) -> "onnx.ModelProto":
    """The model as an ONNX graph in double precision.

    A model of an array has one input, "X"; a model of a frame has one of shape (rows, 1) for each
    column. The outputs are "label" and "probabilities", or else "prediction".
    """
    if importlib.util.find_spec("onnx") is None:
        raise ModuleNotFoundError("Exporting to ONNX needs the onnx package: pip install onnx")
    from quickwood.estimators.exporting import onnx_model

    return onnx_model(model)
