"""SHAP values in the shapes that users get."""

from typing import Any

from quickwood.explain.shap.values import model_expectations, model_shap
from quickwood.explain.subject import Subject
from quickwood.runtime.arrays import Floats


def base_values(subject: Subject) -> Any:
    """What `table_shap` starts from: a number, or one for each class or target."""
    expected = model_expectations(subject)
    return float(expected[0]) if len(expected) == 1 else expected


def table_shap(subject: Subject, X: Any) -> Floats:
    """The SHAP values of a user's table, with a last axis only for several classes or targets."""
    subject.terms()  # Refuses the wrong kind of model before reading the table.
    values = model_shap(subject, subject.schema.encode(X, subject.n_jobs))
    return values[..., 0] if values.shape[2] == 1 else values
