"""The explanations that are methods of an estimator."""

from typing import Any

from quickwood.explain.importance.splits import impurity_importances
from quickwood.explain.named_arrays import NamedArrays
from quickwood.explain.subject import by_user_column, subject_of
from quickwood.runtime.arrays import Floats


class Explaining:
    """For any estimator; those that are no sum of trees get an error that says what to use."""

    @property
    def feature_importances_(self) -> Floats:
        """Each column's share of the fall in impurity, or in a booster's loss."""
        subject = subject_of(self)
        return by_user_column(subject.schema, subject.ensemble.layout(impurity_importances).copy())

    @property
    def expected_value_(self) -> Any:
        """What `shap_values` start from: a number, or one for each class or target."""
        from quickwood.explain.shap.values import model_expectations

        expected = model_expectations(subject_of(self))
        return float(expected[0]) if len(expected) == 1 else expected

    def shap_values(self, X: Any) -> Floats:
        """Exact TreeSHAP as (rows, columns), with a last axis for several classes or targets.

        Of two classes, the second is explained. With `expected_value_`, a row's values add up to
        a forest's prediction or probability, and to a booster's margin.
        """
        from quickwood.explain.shap.values import model_shap

        subject = subject_of(self)
        subject.terms()  # Refuses the wrong kind of model before reading the table.
        values = model_shap(subject, subject.schema.encode(X, subject.n_jobs))
        return values[..., 0] if values.shape[2] == 1 else values

    def oob_permutation_importance(self, X: Any, y: Any, **options: Any) -> NamedArrays:
        """`permutation_importance` on a forest's training table, out of bag."""
        from quickwood.explain.importance.tables import permutation_importance

        return permutation_importance(self, X, y, out_of_bag=True, **options)
