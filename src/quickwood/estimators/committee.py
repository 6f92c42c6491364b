"""What voting and stacking add to scikit-learn's: default members, raw tables and saving."""

from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import TransformerMixin, is_classifier
from sklearn.preprocessing import LabelEncoder
from sklearn.utils import Bunch
from sklearn.utils.metaestimators import _BaseComposition

from quickwood.data import labels
from quickwood.data.limits import MAX_ROWS, check_limit
from quickwood.data.schema import Encoded
from quickwood.data.tables import as_array
from quickwood.estimators import forest
from quickwood.estimators.base import draw_seeds
from quickwood.estimators.fitted import TableModel
from quickwood.estimators.members import aligned, inherit_input_tags, names_only, seeded
from quickwood.model.outputs import outputs_of
from quickwood.runtime.arrays import Array, Floats, Matrix

Members = list[tuple[str, Any]]


def label_encoder(classes: Array) -> LabelEncoder:
    encoder = LabelEncoder()
    encoder.classes_ = classes
    return encoder


class Committee(TableModel, TransformerMixin, _BaseComposition):
    """Named members of any kind, combined by the scikit-learn class `_engine`.

    The fitted state is `estimators_`, `schema_` (if X was a table), `classes_`, and what a
    subclass adds. scikit-learn's model is put together from it when needed.
    """

    _engine: ClassVar[Any]
    _bootstraps_extra_trees: ClassVar[bool] = False

    estimators: Members | None
    estimators_: list[Any]
    n_jobs: int | None
    random_state: Any

    def _members(self) -> Members:
        if self.estimators is not None:
            return self.estimators
        from quickwood.estimators import boosting

        suffix = "Classifier" if is_classifier(self) else "Regressor"
        bootstrap, n_jobs = self._bootstraps_extra_trees, self.n_jobs
        return [
            ("forest", getattr(forest, f"RandomForest{suffix}")(n_jobs=n_jobs)),
            (
                "extra_trees",
                getattr(forest, f"ExtraTrees{suffix}")(bootstrap=bootstrap, n_jobs=n_jobs),
            ),
            ("boosting", getattr(boosting, f"GradientBoosting{suffix}")(n_jobs=n_jobs)),
        ]

    def _unfitted_engine(self) -> Any:
        engine = self._engine(self._members())
        shared = set(vars(engine)) & set(vars(self)) - {"estimators"}
        vars(engine).update({name: getattr(self, name) for name in shared})
        if self.estimators is None:
            engine.n_jobs = None  # The default members take turns, each on all the threads.
        return engine

    def _seeded(self, member: Any, number: int) -> Any:
        if self.random_state is None or member == "drop":
            return member
        return seeded(member, draw_seeds(self.random_state, number + 1)[-1], keep_given=True)

    def _engine_to_fit(self) -> Any:
        """scikit-learn's model, whose members have seeds unless they had their own."""
        engine = self._unfitted_engine()
        engine._validate_params()
        engine._validate_estimators()
        if getattr(self, "cv", None) != "prefit":
            named = enumerate(engine.estimators)
            engine.estimators = [(name, self._seeded(member, at)) for at, (name, member) in named]
        return engine

    def _fitted_engine(self) -> Any:
        self._check_fitted()
        engine = self._unfitted_engine()
        vars(engine).update({name: value for name, value in vars(self).items() if name[-1] == "_"})
        if hasattr(self, "classes_"):
            engine.le_ = engine._label_encoder = label_encoder(self.classes_)
        if hasattr(self, "feature_names_in_"):
            engine.feature_names_in_ = self.feature_names_in_
        return engine

    def _checked_target(self, y: Any, sample_weight: Any) -> Array:
        """`y` as a plain array, after the checks that every model makes."""
        n_rows = 0 if y is None else len(np.atleast_1d(as_array(y)))
        [column] = labels.target_columns(y, n_rows, multi_output=False)
        if n_rows == 0:
            raise ValueError("y is empty")
        check_limit(n_rows, MAX_ROWS, "rows")
        counted = labels.read_weights(sample_weight, n_rows) > 0
        if not is_classifier(self):
            return labels.read_target(column, counted)
        codes, classes = labels.read_labels(column, counted)
        return classes[codes]

    def _adopt(self, X: Any, members: list[Any], **state: Any) -> Self:
        """Take on the state of a finished fit."""
        schemas = {getattr(member, "schema_", None) for member in members}
        if len(schemas) == 1 and None not in schemas:
            state["schema_"] = schemas.pop()
        elif len(getattr(X, "shape", ())) == 2:
            state["schema_"] = names_only(X)
        return self._replace_state(estimators_=members, **state)

    def _takes_encoded(self) -> bool:
        """Whether one encoding of a table serves all members."""
        schema = getattr(self, "schema_", None)
        return all(
            (
                member._takes_encoded()
                if isinstance(member, Committee)
                else hasattr(member, "ensemble_")
            )
            and getattr(member, "schema_", None) == schema
            for member in self.estimators_
        )

    def _for_members(self, X: Any) -> Any:
        self._check_fitted()
        if self._takes_encoded():
            return Encoded(self.schema_.encode(X, self.n_jobs))
        return aligned(self.schema_, X) if hasattr(self, "schema_") else X

    def _predict_matrix(self, matrix: Matrix) -> Floats:
        """Targets, class shares or one vote, for a table that `schema_` has encoded."""
        return outputs_of(self, Encoded(matrix))

    def predict(self, X: Any, **predict_params: Any) -> Array:
        return self._fitted_engine().predict(self._for_members(X), **predict_params)

    def transform(self, X: Any) -> Array:
        """The members' predictions, side by side."""
        return self._fitted_engine().transform(self._for_members(X))

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        return self._fitted_engine().get_feature_names_out(input_features)

    @property
    def n_features_in_(self) -> int:
        self._check_fitted()
        has_schema = hasattr(self, "schema_")
        return len(self.schema_.columns) if has_schema else self.estimators_[0].n_features_in_

    @property
    def named_estimators(self) -> Bunch:
        return Bunch(**dict(self._members()))

    @property
    def named_estimators_(self) -> Bunch:
        self._check_fitted()
        fitted = iter(self.estimators_)
        return Bunch(**{name: m if m == "drop" else next(fitted) for name, m in self._members()})

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return self._get_params("estimators", deep=deep)

    def set_params(self, **params: Any) -> Self:
        if self.estimators is None and any(name not in vars(self) for name in params):
            self._spell_out_members()  # Lets "forest__max_depth" reach a default member.
        return self._set_params("estimators", **params)

    def _spell_out_members(self) -> None:
        self.estimators = self._members()

    def get_metadata_routing(self) -> Any:
        return self._unfitted_engine().get_metadata_routing()

    def __sklearn_is_fitted__(self) -> bool:
        return "estimators_" in vars(self)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = []
        members = [pair[1] for pair in self.estimators or [] if pair[1] != "drop"]
        return inherit_input_tags(tags, members)
