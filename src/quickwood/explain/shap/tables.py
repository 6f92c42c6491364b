"""SHAP values in the shapes that users get."""

from typing import Any

import numpy as np

from quickwood.data.schema import Encoded
from quickwood.data.tables import open_table
from quickwood.data.values import is_missing
from quickwood.explain.shap.background import background_expectations, interventional_shap
from quickwood.explain.shap.values import model_expectations, model_shap
from quickwood.explain.subject import Subject, subject_of, take_rows
from quickwood.explain.wording import cell_text
from quickwood.runtime.arrays import Array, Floats, Matrix


def base_values(subject: Subject) -> Any:
    """What `table_shap` starts from: a number, or one for each class or target."""
    expected = model_expectations(subject)
    return float(expected[0]) if len(expected) == 1 else expected


def _background_matrix(subject: Subject, background: Any) -> Matrix:
    matrix = subject.schema.encode(background, subject.n_jobs)
    if not matrix.shape[0]:
        raise ValueError("The background has no rows")
    return matrix


def table_shap(subject: Subject, X: Any, background: Any = None) -> Floats:
    """The SHAP values of a user's table, with a last axis only for several classes or targets."""
    subject.terms()  # Refuses the wrong kind of model before reading the table.
    matrix = subject.schema.encode(X, subject.n_jobs)
    if background is None:
        values = model_shap(subject, matrix)
    else:
        values = interventional_shap(subject, matrix, _background_matrix(subject, background))
    return values[..., 0] if values.shape[2] == 1 else values


def _own_values(subject: Subject, X: Any, cells: Floats) -> Array:
    """The table as the user would read it. Rare categories and free text are not in `cells`."""
    table, shown = open_table(X), cells.astype(object)
    for number, position in enumerate(subject.schema.positions(table)):
        column = subject.column(number)
        if column.kind == "date":
            shown[:, number] = [cell_text(column, cell) for cell in cells[:, number]]
        elif column.is_coded:
            shown[:, number] = ["missing" if is_missing(x) else x for x in table.items(position)]
    return shown


def shap_explanation(model: Any, X: Any, *, background: Any = None) -> Any:
    """Give SHAP values in the form that the plots of the shap package take.

    Parameters
    ----------
    model : estimator
        A fitted Quickwood model that has SHAP values.
    X : table
        The rows to explain.
    background : table, optional
        Rows to compare them with, as in the model's `shap_values`.

    Returns
    -------
    explanation : shap.Explanation
        It has the names of the columns and classes. Its `data` is numbers, with categories as
        codes, and its `display_data` is your own values.

    Examples
    --------
    >>> import quickwood as qw
    >>> model = qw.DecisionTreeRegressor().fit([[0], [1]], [10, 20])
    >>> qw.shap_explanation(model, [[1]]).base_values  # doctest: +SKIP
    array([15.])
    """
    try:
        import shap
    except ImportError as error:
        raise ModuleNotFoundError("shap_explanation needs shap: pip install shap") from error
    subject = subject_of(model)
    subject.terms()
    matrix, base = subject.encode(X), model_expectations(subject)
    if background is not None:
        background = Encoded(_background_matrix(subject, background))
        base = background_expectations(subject, background.matrix)
    cells = take_rows(matrix, slice(None))[:, : len(subject.schema.columns)]
    is_plain = all(column.kind == "number" for column in subject.schema.columns)
    return shap.Explanation(
        table_shap(subject, Encoded(matrix), background),
        np.tile(base, (len(cells), 1) if len(base) > 1 else len(cells)),
        cells,
        display_data=None if is_plain else _own_values(subject, X, cells),
        feature_names=list(subject.schema.names),
        output_names=subject.output_names(len(base)) if len(base) > 1 else None,
    )
