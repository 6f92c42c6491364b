"""Prediction and SHAP values, partition by partition."""

import copy
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np

from quickwood.backends.dask.partitions import by_rows
from quickwood.data.schema import Encoded
from quickwood.data.tables import open_table
from quickwood.runtime.arrays import Array


def _answer(X: Any, model: Any, method: str, empty: Array) -> Array:
    return getattr(model, method)(X) if X.shape[0] else empty


def _labelled(X: Any, model: Any, method: str, empty: Array, columns: Any) -> Any:
    import pandas as pd

    values = _answer(X, model, method, empty)
    if values.ndim == 1:
        return pd.Series(values, X.index, values.dtype, method)
    return pd.DataFrame(values, X.index, columns)


def _itself(value: Any) -> Any:
    return value


def single_threaded(model: Any) -> Any:
    """Dask runs a task on each thread already."""
    model._check_fitted()
    model = copy.copy(model)
    model.n_jobs = 1
    return model


def predict(model: Any, X: Any, method: str = "predict") -> Any:
    """`model.method(X)` for any fitted model and a Dask frame or array, computed when asked for.

    An array gives an array. A frame gives a series or a frame with its index, or an array where
    the result has three axes.
    """
    X, model = by_rows(X, "X"), single_threaded(model)
    is_array = isinstance(X, da.Array)
    model.schema_.positions(open_table(np.zeros((0, X.shape[-1])) if is_array else X._meta))
    example = getattr(model, method)(Encoded(np.full((1, model.schema_.width), np.nan)))
    if isinstance(example, list):
        raise ValueError(f"{method} on Dask takes a model of one target")
    # As a task of its own, the model goes to each worker once.
    empty, shared = example[:0], dask.delayed(partial(_itself, model), pure=False)()
    if is_array or empty.ndim > 2:
        parts = np.ravel(X.to_delayed(optimize_graph=False))
        lengths = X.chunks[0] if is_array else [np.nan] * len(parts)
        answer = dask.delayed(partial(_answer, method=method, empty=empty), pure=False)
        return da.concatenate([
            da.from_delayed(answer(part, shared), (length, *empty.shape[1:]), meta=empty)
            for part, length in zip(parts, lengths, strict=True)
        ])  # fmt: skip
    columns = getattr(model, "classes_", None) if method != "apply" else None
    columns = list(model.schema_.names) if method == "shap_values" else columns
    label = partial(_labelled, method=method, empty=empty, columns=columns)
    return X.map_partitions(label, shared, meta=label(X._meta, model), enforce_metadata=False)
