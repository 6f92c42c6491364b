"""What the explanations need to know about an estimator."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from quickwood.data.schema import Column, Schema
from quickwood.data.training import TrainingTable, training_table
from quickwood.model.ensemble import Ensemble
from quickwood.runtime.arrays import Array, Floats, Ints, Matrix


@dataclasses.dataclass(frozen=True, eq=False)
class Subject:
    """A fitted estimator. It has `schema_`, and `ensemble_` unless it is built of other models."""

    model: Any
    schema: Schema
    classes: tuple[Array, ...]  # Of each target. Empty for regression.

    @property
    def kind(self) -> str:
        return type(self.model).__name__

    @property
    def n_jobs(self) -> int | None:
        return getattr(self.model, "n_jobs", None)

    @property
    def has_trees(self) -> bool:
        return hasattr(self.model, "ensemble_")

    @property
    def ensemble(self) -> Ensemble:
        if not self.has_trees:
            raise TypeError(
                f"A {self.kind} has no trees of its own. Ask one of its `estimators_`, "
                "or use permutation_importance, which works for every model"
            )
        return self.model.ensemble_

    def column(self, number: int) -> Column:
        """A column of the table or, past those, a derived one."""
        columns = self.schema.columns
        if number < len(columns):
            return columns[number]
        sources = self.ensemble.derived[number - len(columns)].sources
        return Column(f"encoded({', '.join(columns[source].name for source in sources)})")

    def position(self, column: str | int) -> int:
        names = self.schema.names
        if column in names:
            return names.index(column)
        if isinstance(column, int | np.integer) and 0 <= column < len(names):
            return int(column)
        raise ValueError(f"The model has no column {column!r}")

    def read(self, X: Any, y: Any, sample_weight: Any = None) -> TrainingTable:
        classify, classes = bool(self.classes), self.classes
        return training_table(
            X,
            y,
            sample_weight,
            classify=classify,
            multi_output=True,
            schema=self.schema,
            classes=classes,
            n_jobs=self.n_jobs,
        )

    def predict(self, matrix: Matrix) -> Floats:
        """A column for each class's probability, or for each target."""
        return self.with_both_classes(self.model._predict_matrix(matrix))

    def with_both_classes(self, predictions: Floats) -> Floats:
        if predictions.shape[1] == 1 and self.classes and len(self.classes[0]) == 2:
            return np.hstack([1 - predictions, predictions])
        return predictions

    def output_names(self, n_outputs: int) -> list[str]:
        """The class or target of each output. A lone output of two classes is the second."""
        if len(self.classes) == 1:
            return [str(label) for label in self.classes[0].tolist()[-n_outputs:]]
        if self.classes:
            numbered = enumerate(self.classes)
            return [f"{label} (target {i})" for i, labels in numbered for label in labels.tolist()]
        return [f"target {index}" for index in range(n_outputs)]

    def output_number(self, output: Any, n_outputs: int) -> int:
        """The position of a class, or of a target, which is given by its number."""
        known = (
            self.classes[0].tolist()[-n_outputs:] if len(self.classes) == 1 else range(n_outputs)
        )
        if output not in known:
            raise ValueError(f"output must be one of {list(known)}, not {output!r}")
        return known.index(output)


def subject_of(
    model: Any, feature_names: Sequence[str] | None = None, class_names: Sequence[str] | None = None
) -> Subject:
    if not hasattr(model, "schema_"):
        if not any(base.__module__.startswith("quickwood.") for base in type(model).__mro__):
            raise TypeError(
                f"Expected a Quickwood model, not a {type(model).__name__}. "
                "quickwood.convert reads the models of other libraries"
            )
        from sklearn.exceptions import NotFittedError

        raise NotFittedError(f"This {type(model).__name__} is not fitted yet; call fit first")
    schema, classes = model.schema_, getattr(model, "classes_", [])
    classes = tuple(classes) if isinstance(classes, list | tuple) else (classes,)
    if feature_names is not None:
        names = _checked_names("feature_names", feature_names, len(schema.columns))
        renamed = [old._replace(name=name) for old, name in zip(schema.columns, names, strict=True)]
        schema = Schema(tuple(renamed), schema.has_names)
    if class_names is not None:
        if len(classes) != 1:
            raise ValueError("class_names needs a classifier with one target")
        classes = (np.array(_checked_names("class_names", class_names, len(classes[0]))),)
    return Subject(model, schema, classes)


def _checked_names(argument: str, names: Sequence[str], expected: int) -> list[str]:
    if len(names) != expected:
        raise ValueError(f"{argument} has {len(names)} names, but the model needs {expected}")
    return [str(name) for name in names]


def check_count(argument: str, value: object, least: int) -> None:
    if not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{argument} must be a whole number from {least} up, not {value!r}")


def sample_rows(n_rows: int, most: int) -> Ints:
    """At most `most` row numbers, ascending, and the same each time."""
    if n_rows <= most:
        return np.arange(n_rows)
    return np.sort(np.random.default_rng(0).choice(n_rows, most, replace=False))


def take_rows(matrix: Matrix, rows: Ints | slice) -> Floats:
    """A dense float64 copy of some rows."""
    taken = matrix[rows] if isinstance(matrix, np.ndarray) else matrix.tocsr()[rows].toarray()
    return np.array(taken, np.float64, order="C")


def by_source(ensemble: Ensemble, values: Array) -> Array:
    """Share each derived column's value, on the last axis, equally among its sources. In place."""
    for column, derived in enumerate(ensemble.derived, ensemble.n_columns):
        for source in derived.sources:
            values[..., source] += values[..., column] / len(derived.sources)
    return values[..., : ensemble.n_columns]
