"""Where estimators meet the GPU. numba-cuda is imported only when one is asked for."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

from quickwood.backends.cuda import require_gpu
from quickwood.grow.boost.booster import MakeBooster
from quickwood.model.convert.schema import ForeignSchema
from quickwood.model.ensemble import Ensemble
from quickwood.model.fitted import Average, FittedModel, Stack, fitted_model

Model = TypeVar("Model")


def gpu_booster() -> Callable[[bool], MakeBooster]:
    """What chooses the GPU's kind of booster, by whether the classes share trees."""
    require_gpu()
    from quickwood.backends.cuda.booster import GPUBooster
    from quickwood.backends.cuda.shared import GPUSharedBooster

    return lambda shares_trees: GPUSharedBooster if shares_trees else GPUBooster


def _moved(model: FittedModel) -> FittedModel:
    from quickwood.backends.cuda.prediction import DeviceEnsemble, DeviceSchema

    if isinstance(model.body, Ensemble):
        model = model.replace(body=DeviceEnsemble.of(model.body))
    elif isinstance(model.body, Average | Stack):
        model = model.with_members(_moved)
    else:
        foreign = (model.members or [model])[0].recipe.name
        raise ValueError(f"Only Quickwood's trees can predict on the GPU, not a {foreign}")
    # XGBoost's and LightGBM's ways of reading a table exist only on the host.
    if (schema := model.own_schema) is None or isinstance(schema, ForeignSchema):
        return model
    schema = DeviceSchema(schema.columns, schema.has_names, features=schema.features)
    return model.replace(own_schema=schema)


def on_gpu(model: Model) -> Model:
    """Copy a model so that it predicts on a CUDA GPU.

    Parameters
    ----------
    model : estimator
        A fitted Quickwood model. It goes on predicting on the CPU.

    Returns
    -------
    copy : estimator
        It takes the tables that the model takes, and arrays with a `__cuda_array_interface__`, and
        returns NumPy arrays. A model from XGBoost or LightGBM takes its table from the host.

    Examples
    --------
    >>> import quickwood as qw
    >>> model = qw.DecisionTreeRegressor().fit([[0], [1]], [10, 20])
    >>> qw.on_gpu(model).predict([[1]])  # doctest: +SKIP
    array([20.])
    """
    fitted = fitted_model(model)
    require_gpu()
    moved: Any = _moved(fitted)
    estimator: Any = copy.copy(model)
    return moved if isinstance(model, FittedModel) else estimator._hold(moved)
