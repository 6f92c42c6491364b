"""What the explanations need to know about a model."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from quickwood.data.outcomes import read_outcomes
from quickwood.data.pairing import refuse_reordered
from quickwood.data.queries import read_graded, whole_queries
from quickwood.data.schema import Column, Encoded, Schema
from quickwood.data.tables import open_table
from quickwood.data.training import TrainingTable, training_table
from quickwood.explain.wording import cell_text, exact
from quickwood.features.feature import Feature
from quickwood.features.text import Text
from quickwood.model.ensemble import Ensemble
from quickwood.model.fitted import Average, FittedModel, Foreign, Recipe, fitted_model
from quickwood.predict.answers import outputs
from quickwood.predict.offsets import exposures_in
from quickwood.runtime.arrays import Array, Floats, Ints, Matrix, by_rows
from quickwood.runtime.wording import counted
from quickwood.selection.expansion import as_in_training
from quickwood.selection.metrics import Decision

if TYPE_CHECKING:
    from quickwood.explain.wrappers import Wrapping

_ADVICE = "quickwood.permutation_importance works for every model"
# The description of the argument `model`, where it may be wrapped.
WRAPPED_MODEL = (
    "estimator",
    "A fitted Quickwood model, alone or in a pipeline, a search, or a calibrated or thresholded "
    "classifier.",
)


class UnexplainableError(ValueError, AttributeError):
    """The model is not of a kind that the explanation fits. `hasattr` takes this as a no."""


@dataclasses.dataclass(frozen=True, eq=False)
class Subject:
    """A fitted model, under the names that the explanation is to use."""

    model: FittedModel
    schema: Schema
    classes: tuple[Array, ...]  # Of each target. Empty for regression.
    estimator: Any = None  # That holds the model, if one does. It can be cloned and fitted again.
    decode: Callable[[Floats], Any] | None = None  # From codes to a table, if it needs one.
    decision: Decision = Decision()  # noqa: RUF009
    wrapping: "Wrapping | None" = None  # If the model is a wrapper that changes what its core does.

    @property
    def core(self) -> "Subject":
        """The Quickwood model inside any such wrapper."""
        return subject_of(self.wrapping.core) if self.wrapping else self

    @property
    def _advice(self) -> str:
        if self.wrapping:
            return f"Explain the {self.core.kind} inside it, on the table that it gets. {_ADVICE}"
        return _ADVICE

    @property
    def kind(self) -> str:
        return self.model.recipe.name

    @property
    def n_jobs(self) -> int | None:
        return self.model.n_jobs

    @property
    def has_trees(self) -> bool:
        return self.model.has_trees

    @property
    def ensemble(self) -> Ensemble:
        if not self.has_trees:
            raise UnexplainableError(f"This {self.kind} has no trees of its own. {self._advice}")
        return self.model.ensemble

    @property
    def is_additive(self) -> bool:
        return self.has_trees and self.ensemble.combiner in ("sum", "mean", "vote")

    def terms(self) -> list[tuple[float, Ensemble]]:
        """The sums of trees, with their weights, that add up to the model's raw score."""
        if self.is_additive:
            return [(1.0, self.ensemble)]
        body = self.model.body
        if isinstance(body, Average) and not body.is_vote and self.model.takes_encoded:
            given = [1.0] * len(body.members) if body.weights is None else body.weights
            parts = list(zip(given, map(subject_of, body.members), strict=True))
            if all(part.is_additive and part.ensemble.link == "identity" for _, part in parts):
                total = sum(weight for weight, _ in parts)
                width = self.schema.width
                return [(weight / total, part.ensemble.widened(width)) for weight, part in parts]
        raise UnexplainableError(
            f"SHAP values need a weighted sum of trees, which this {self.kind} is not. "
            + self._advice
        )

    @property
    def is_binary(self) -> bool:
        return list(map(len, self.classes)) == [2]

    def reading(self, X: Any) -> "Subject":
        """The subject, ready to encode X and predict from the codes."""
        if self.model.takes_encoded:
            return self
        from quickwood.explain.reversible_encoding import reversible_encoding

        schema = self.schema
        if self.wrapping:  # It gets X as it is, and need not know its own columns.
            table = open_table(X)
            schema = Schema.numeric(table.shape[1], table.names())
        schema, decode = reversible_encoding(schema, X)
        return dataclasses.replace(self, schema=schema, decode=decode)

    def encode(self, X: Any) -> Matrix:
        matrix = self.schema.encode(X, self.n_jobs)
        if not matrix.shape[0]:
            raise ValueError("X has no rows")
        return matrix

    @property
    def offset_columns(self) -> set[int]:
        """The columns that are an exposure or an offset. Steps may put a prefix on their names."""
        core = self.core
        own = (
            {source.column for source in core.ensemble.offset_columns} if core.has_trees else set()
        )
        if not self.wrapping:
            return own
        names = {core.column(n).name.rpartition("__")[2] for n in own if core.schema.has_names}
        return {number for number, name in enumerate(self.schema.names) if name in names}

    def exposures(self, matrix: Matrix) -> Floats | None:
        """What each row's rate is multiplied by, or None if the model has no such column."""
        core = self.core
        if not core.has_trees or not core.ensemble.offset_columns:
            return None
        return exposures_in(core.ensemble, self.core_matrix(matrix))

    def core_matrix(self, matrix: Matrix) -> Matrix:
        """Encoded rows of the user's table, as the core's trees get them."""
        if not (self.wrapping and self.decode):
            return matrix
        return self.core.encode(self.wrapping.prepared(self.decode(take_rows(matrix, slice(None)))))

    def column(self, number: int, factor_text: Callable[[float], str] = exact) -> Column:
        """A column of the table or, past those, a derived one."""
        if number < len(self.schema.columns):
            return self.schema.columns[number]
        feature, place = self.feature_of(number)
        names = [self.column(source).name for source in feature.sources]
        return Column(feature.names(names, factor_text)[place])

    def feature_of(self, number: int) -> tuple[Feature, int]:
        """The feature that makes a derived column, and that column's place among the feature's."""
        for feature, own in self.schema.placed_features:
            if number in own:
                return feature, own.index(number)
        return self.ensemble.derived[number - self.schema.width], 0

    def is_question(self, number: int) -> bool:
        """Whether a column's name is a statement, which a 1 affirms and a 0 denies."""
        if number < len(self.schema.columns):
            return False
        feature, place = self.feature_of(number)
        return feature.is_question(place)

    def length_column(self, number: int) -> int:
        """The encoded column that has the length of this column of free text."""
        return next(
            own[len(feature.labels)]
            for feature, own in self.schema.placed_features
            if isinstance(feature, Text) and feature.sources == (number,)
        )

    def cell_text(self, number: int, cells: Floats, width: int | None = None) -> str:
        """One of an encoded row's `cells` as the user's own value, as far as the model keeps it."""
        if number in self.schema.text_sources and np.isnan(cells[number]):
            length = cells[self.length_column(number)]
            return f"text of {counted(int(length), 'character')}" if length >= 0 else "missing"
        return cell_text(self.column(number), cells[number], width)

    def position(self, column: str | int) -> int:
        names = self.schema.names
        if column in names:
            return names.index(column)
        if isinstance(column, int | np.integer) and 0 <= column < len(names):
            return int(column)
        raise ValueError(f"The model has no column {column!r}")

    def read(self, X: Any, y: Any, sample_weight: Any = None) -> TrainingTable:
        classify, classes, task = bool(self.classes), self.classes, self.model.task.name
        if task == "survival":
            refuse_reordered(X=X, y=y, sample_weight=sample_weight)
            y = read_outcomes(y, sample_weight)
        elif task == "ranking":
            column = self.core.model.recipe.parameters.get("query_column")
            y = read_graded(X, y, sample_weight, None, column)
        data = training_table(
            X,
            y,
            sample_weight,
            classify=classify,
            multi_output=True,
            schema=self.schema,
            classes=classes,
            n_jobs=self.n_jobs,
        )
        n_targets = self.core.model.n_targets
        if task == "regression" and data.targets.shape[1] != n_targets:
            raise ValueError(
                f"y has {data.targets.shape[1]} targets, but the model has {n_targets}"
            )
        if self.model.has_bags:  # Out of bag, no score may have seen the row's target.
            return as_in_training(data, self.n_jobs)
        return data

    def predict(self, matrix: Matrix) -> Floats:
        """A column for each class's probability, or for each target."""
        X = self.decode(take_rows(matrix, slice(None))) if self.decode else Encoded(matrix)
        return outputs(self.model, X, self.n_jobs)

    def output_names(self, n_outputs: int) -> list[str]:
        """The class or target of each output. A lone output of two classes is the second."""
        if len(self.classes) == 1:
            return [str(label) for label in self.classes[0].tolist()[-n_outputs:]]
        if self.classes:
            skipped = int(n_outputs == len(self.classes))  # A booster explains second classes.
            numbered = enumerate(labels[skipped:] for labels in self.classes)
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
    """The subject of a fitted estimator or a `FittedModel`, perhaps under other names.

    The estimator may be inside any of scikit-learn's wrappers that `wrappers.py` knows.
    """
    try:
        fitted = fitted_model(model)
    except TypeError:
        return _wrapped_subject(model, feature_names, class_names)
    if fitted.own_schema is None:
        raise UnexplainableError(f"This {fitted.recipe.name} was not fitted on a table")
    schema, classes = fitted.schema, fitted.classes
    if feature_names is not None:
        names = _checked_names("feature_names", feature_names, len(schema.columns))
        renamed = [old._replace(name=name) for old, name in zip(schema.columns, names, strict=True)]
        schema = dataclasses.replace(schema, columns=tuple(renamed))
    if class_names is not None:
        if len(classes) != 1:
            raise ValueError("class_names needs a classifier with one target")
        classes = (np.array(_checked_names("class_names", class_names, len(classes[0]))),)
    return Subject(fitted, schema, classes, None if model is fitted else model)


def _wrapped_subject(model: Any, *names: Sequence[str] | None) -> Subject:
    from quickwood.explain.wrappers import unwrapped  # It imports much of scikit-learn.

    wrapping = unwrapped(model)
    if (outer := wrapping.changer) is None:
        return dataclasses.replace(subject_of(wrapping.core, *names), decision=wrapping.decision)
    core = fitted_model(wrapping.core)
    classes = (np.asarray(outer.classes_),) if len(core.classes) == 1 else core.classes
    recipe = Recipe(type(outer).__name__, {}, "sklearn")
    whole = FittedModel(core.task, None, Foreign(outer), classes, recipe)
    return Subject(whole, Schema.numeric(0), classes, outer, None, wrapping.decision, wrapping)


def _checked_names(argument: str, names: Sequence[str], expected: int) -> list[str]:
    if len(names) != expected:
        raise ValueError(f"{argument} has {len(names)} names, but the model needs {expected}")
    return [str(name) for name in names]


def check_count(argument: str, value: object, least: int) -> None:
    if not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{argument} must be a whole number from {least} up, not {value!r}")


def thinned_rows(n_rows: int, most: int) -> Ints:
    """At most `most` row numbers, ascending, and the same each time."""
    if n_rows <= most:
        return np.arange(n_rows)
    return np.sort(np.random.default_rng(0).choice(n_rows, most, replace=False))


def take_rows(matrix: Matrix, rows: Ints | slice) -> Floats:
    """A dense float64 copy of some rows."""
    taken = matrix[rows] if isinstance(matrix, np.ndarray) else matrix.tocsr()[rows].toarray()
    return np.array(taken, np.float64, order="C")


def keep_rows(data: TrainingTable, rows: Ints) -> TrainingTable:
    """Some of the rows, ascending. `kept` still says where they are in the caller's table."""
    if len(rows) == len(data.targets):
        return data
    return data._replace(
        matrix=by_rows(data.matrix)[rows],
        targets=data.targets[rows],
        weights=data.weights[rows],
        kept=data.given_rows[rows],
    )


def thinned(subject: Subject, data: TrainingTable, most: int) -> TrainingTable:
    """About `most` rows at most, the same each time, and for a ranker in whole queries."""
    if subject.model.task.name == "ranking":
        return keep_rows(data, whole_queries(data.targets[:, 1].astype(np.intp), most))
    return keep_rows(data, thinned_rows(len(data.targets), most))


def _credit_sources(values: Array, feature: Feature, column: int) -> None:
    for source in feature.sources:
        values[..., source] += values[..., column] / len(feature.sources)


def by_source(ensemble: Ensemble, values: Array) -> Array:
    """Share each derived column's value, on the last axis, equally among its sources. In place."""
    for column, feature in enumerate(ensemble.derived, ensemble.n_columns):
        _credit_sources(values, feature, column)
    return values[..., : ensemble.n_columns]


def by_user_column(schema: Schema, values: Array) -> Array:
    """The same for the features of dates and text, from a value for each encoded column."""
    for feature, own in schema.placed_features:
        for column in own:
            _credit_sources(values, feature, column)
    return values[..., : len(schema.columns)]
