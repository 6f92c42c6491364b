"""Reads survival outcomes: whether each row's event was seen, and how long it was watched."""

from typing import Any

import numpy as np

from quickwood.data.labels import read_weights, refuse_rows, require_y
from quickwood.data.pairing import refuse_reordered
from quickwood.data.tables import as_array, open_table
from quickwood.data.training import TrainingTable, training_table
from quickwood.data.values import Values, array_values
from quickwood.runtime.arrays import Array, Floats

EVENT, TIME = 0, 1  # The columns of an array of outcomes.
_FORMS = "a structured array or a frame of two columns, the event and the time"


def two_columns(y: Any) -> list[Array] | None:
    """The columns of a structured array, a frame or a plain array, if it has just two."""
    require_y(y)
    if names := getattr(getattr(y, "dtype", None), "names", None):
        columns = [y[name] for name in names]
    elif hasattr(y, "columns") or isinstance(y, dict):
        table = open_table(y)
        labels = list(y) if isinstance(y, dict) else getattr(y, "column_names", y.columns)
        columns = [y[label] for label in labels] if table.shape[1] == 2 else []
    else:
        columns = list(as_array(y).T) if as_array(y).ndim == 2 else []
    return list(map(as_array, columns)) if len(columns) == 2 else None


def _numbers(column: Array) -> Floats:
    if column.dtype.kind in "fiub":
        return column.astype(np.float64)
    if column.dtype.kind in "mM":
        raise ValueError(
            "The times in y must be numbers. Divide the durations by their unit, "
            "as with (end - start) / pd.Timedelta(days=1)"
        )
    values: Values = array_values(column)
    if values.kind == "number" or values.all_missing():
        return np.where(values.all_missing(), np.nan, values.data)
    if not all(isinstance(level, bool | np.bool_) for level in values.levels):
        raise ValueError(
            f"y must hold numbers or booleans, but has values such as {values.levels[0]!r}; "
            "give the event as True where it was seen, and False where the row is censored"
        )
    return np.array([*values.levels, np.nan], np.float64)[values.data]


def read_outcomes(y: Any, sample_weight: Any = None) -> Floats:
    """The `EVENT` and `TIME` of each row, as (rows, 2). Rows with no weight may have any values.

    The time may come first, if that is plain from the columns' types or values.
    """
    if (columns := two_columns(y)) is None:
        raise ValueError(f"The y of a survival model must be {_FORMS}")
    outcomes = np.column_stack(list(map(_numbers, columns)))
    counted = read_weights(sample_weight, len(outcomes)) > 0
    is_other = ~np.isin(outcomes, (0, 1)) & ~np.isnan(outcomes) & counted[:, None]
    likeness = [(c.dtype.kind == "b", -is_other[:, i].sum()) for i, c in enumerate(columns)]
    if likeness[1] > likeness[0]:
        outcomes, is_other = np.ascontiguousarray(outcomes[:, ::-1]), is_other[:, ::-1]
    events, times = outcomes.T
    refuse_rows(np.isnan(events) & counted, "Input y contains NaN: the event is missing")
    refuse_rows(is_other[:, EVENT], "The event in y must be 1 (seen) or 0 (censored), but is not")
    refuse_rows(np.isnan(times) & counted, "Input y contains NaN: the time is missing")
    refuse_rows(np.isinf(times) & counted, "Input y contains infinity as the time")
    refuse_rows((times < 0) & counted, "y has a negative duration")
    return outcomes


def survival_table(X: Any, y: Any, sample_weight: Any = None, **options: Any) -> TrainingTable:
    """A `training_table` whose targets are outcomes, of which at least one is an event."""
    refuse_reordered(X=X, y=y, sample_weight=sample_weight)
    outcomes = read_outcomes(y, sample_weight)
    table = training_table(X, outcomes, sample_weight, classify=False, multi_output=True, **options)
    if not table.targets[:, EVENT].any():
        raise ValueError("y has no events: every row is censored, so there is no risk to learn")
    return table


def read_times(times: Any) -> Floats:
    """The times at which survival is asked for, in the order given."""
    found = _numbers(np.atleast_1d(as_array(times)))
    if found.ndim != 1 or np.isnan(found).any() or (found < 0).any():
        raise ValueError("times must be a list of numbers, none of them missing or negative")
    return found
