"""Where estimators meet the GPU. numba-cuda is imported only when one is asked for."""

import copy
from typing import Any, TypeVar

from quickwood.backends.cuda import require_gpu
from quickwood.grow.boost.booster import MakeBooster
from quickwood.model.convert.schema import ForeignSchema

Model = TypeVar("Model")


def gpu_booster() -> MakeBooster:
    require_gpu()
    from quickwood.backends.cuda.booster import GPUBooster

    return GPUBooster


def _moved(model: Any) -> Any:
    from quickwood.backends.cuda.prediction import DeviceEnsemble, DeviceSchema

    moved, state = copy.copy(model), vars(model)
    if "ensemble_" in state:
        moved.ensemble_ = DeviceEnsemble.of(model.ensemble_)
    elif hasattr(model, "_takes_encoded"):
        moved.estimators_ = list(map(_moved, model.estimators_))
    else:
        foreign = type(model.estimator if "members_" in state else model).__name__
        raise ValueError(f"Only Quickwood's trees can predict on the GPU, not a {foreign}")
    # XGBoost's and LightGBM's ways of reading a table exist only on the host.
    if "schema_" in state and not isinstance(model.schema_, ForeignSchema):
        schema = model.schema_
        moved.schema_ = DeviceSchema(schema.columns, schema.has_names, features=schema.features)
    return moved


def on_gpu(model: Model) -> Model:
    """A copy of a fitted model that predicts on a CUDA GPU.

    It takes the tables that the model takes, and arrays with a `__cuda_array_interface__`, and
    returns NumPy arrays. The model itself goes on predicting on the CPU.
    """
    from sklearn.utils.validation import check_is_fitted

    check_is_fitted(model)
    require_gpu()
    return _moved(model)
