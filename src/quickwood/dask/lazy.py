"""Prediction and SHAP values, partition by partition."""

import copy
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np

from quickwood.backends.dask.partitions import in_whole_rows, partitioned_like
from quickwood.data.schema import Encoded
from quickwood.data.tables import open_table
from quickwood.runtime.arrays import Array
from quickwood.runtime.docstrings import described


def _answer(X: Any, model: Any, *offset: Any, method: str, empty: Array) -> Array:
    return getattr(model, method)(X, *offset) if X.shape[0] else empty


def _labelled(X: Any, model: Any, *offset: Any, method: str, empty: Array, columns: Any) -> Any:
    import pandas as pd

    values = _answer(X, model, *offset, method=method, empty=empty)
    if values.ndim == 1:
        return pd.Series(values, X.index, values.dtype, method)
    return pd.DataFrame(values, X.index, columns)


def _parts(collection: Any) -> Any:
    return np.ravel(collection.to_delayed(optimize_graph=False))


def _itself(value: Any) -> Any:
    return value


def single_threaded(model: Any) -> Any:
    """Dask runs a task on each thread already."""
    model._check_fitted()
    model = copy.copy(model)
    model.n_jobs = 1
    return model


@described(
    X=("Dask frame or array", "The rows."),
    method=("str", "The name of the model's method to call on each partition."),
    offset=("float or Dask collection", "For a booster: one number, or partitioned like X."),
)
def predict(model: Any, X: Any, method: str = "predict", offset: Any = None) -> Any:
    """Apply any fitted model to a Dask frame or array, when the result is computed.

    Returns
    -------
    answers : Dask array, series or frame
        An array gives an array. A frame gives a series or a frame with its index, or an array where
        the result has three axes.

    Examples
    --------
    >>> import dask.array as da
    >>> import quickwood as qw
    >>> import quickwood.dask
    >>> tree = qw.DecisionTreeRegressor().fit([[0], [1]], [10, 20])
    >>> qw.dask.predict(tree, da.ones((2, 1))).compute(scheduler="sync")
    array([20., 20.])
    """
    X, model = in_whole_rows(X, "X"), single_threaded(model)
    is_array = isinstance(X, da.Array)
    model.schema_.positions(open_table(np.zeros((0, X.shape[-1])) if is_array else X._meta))
    # Numbers are 1, as an exposure cannot be missing.
    row = Encoded(np.where(model.schema_.n_levels > 0, np.nan, 1.0)[None])
    example = getattr(model, method)(row, *([] if offset is None else [0.0]))
    is_spread = offset is not None and not np.isscalar(offset)
    offset = partitioned_like(offset, X, "offset") if is_spread else offset
    if isinstance(example, list):
        raise ValueError(f"{method} on Dask takes a model of one target")
    # As a task of its own, the model goes to each worker once.
    empty, shared = example[:0], dask.delayed(partial(_itself, model), pure=False)()
    offsets = [() if offset is None else (offset,)] * X.npartitions
    if is_spread:
        offsets = [(own,) for own in _parts(offset)]
    if is_array or empty.ndim > 2:
        parts = _parts(X)
        lengths = X.chunks[0] if is_array else [np.nan] * len(parts)
        answer = dask.delayed(partial(_answer, method=method, empty=empty), pure=False)
        return da.concatenate([
            da.from_delayed(answer(part, shared, *own), (length, *empty.shape[1:]), meta=empty)
            for part, own, length in zip(parts, offsets, lengths, strict=True)
        ])  # fmt: skip
    columns = getattr(model, "classes_", None) if method != "apply" else None
    columns = list(model.schema_.names) if method == "shap_values" else columns
    label = partial(_labelled, method=method, empty=empty, columns=columns)
    meta = label(X._meta, model)
    if not is_spread:
        return X.map_partitions(label, shared, *offsets[0], meta=meta, enforce_metadata=False)
    import dask.dataframe as dd

    # Not by map_partitions, which would pair the two by their indexes.
    answer = dask.delayed(label, pure=False)
    answers = [answer(part, shared, *own) for part, own in zip(_parts(X), offsets, strict=True)]
    return dd.from_delayed(answers, meta, X.divisions, verify_meta=False)
