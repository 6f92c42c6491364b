"""Says which columns make rows unusual to an isolation forest."""

from typing import Any

import numpy as np

from quickwood.explain.named_arrays import NamedArrays
from quickwood.explain.shap.tables import table_shap
from quickwood.explain.subject import Subject, check_count


def unusual_columns(subject: Subject, X: Any, count: int) -> NamedArrays:
    """For each row, up to `count` columns with a positive SHAP value, the largest first."""
    check_count("count", count, 1)
    effects = table_shap(subject, X)
    top = np.argsort(-effects, axis=1, kind="stable")[:, :count]
    rows, places = np.nonzero(np.take_along_axis(effects, top, 1) > 0)
    columns = top[rows, places]
    names = np.array([subject.column(column).name for column in columns.tolist()], object)
    return NamedArrays(row=rows, column=names, effect=effects[rows, columns])
