"""The members of ensembles: our trees, seen one at a time, and other libraries' estimators."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone, is_classifier
from sklearn.utils import _safe_indexing, get_tags
from sklearn.utils.validation import has_fit_parameter

from quickwood.data.pairing import refuse_reordered
from quickwood.data.row_labels import row_label_columns
from quickwood.data.schema import Encoded, Schema
from quickwood.data.tables import SparseTable, open_table
from quickwood.data.training import TrainingTable, training_table
from quickwood.estimators.base import TreeModel
from quickwood.estimators.tree import DecisionTree, DecisionTreeClassifier, DecisionTreeRegressor
from quickwood.grow.adaboost import resampled
from quickwood.grow.bags import capped_weights
from quickwood.model.ensemble import Ensemble
from quickwood.model.trees import slice_trees
from quickwood.runtime.arrays import Array, Floats, Ints


class LazyList(Sequence[Any]):
    """A read-only list whose items are built when asked for."""

    def __init__(self, length: int, build: Callable[[int], Any]) -> None:
        self._positions, self._build = range(length), build

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, index: Any) -> Any:
        found = self._positions[index]
        return list(map(self._build, found)) if isinstance(found, range) else self._build(found)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self[:],)


class TreeCollection(TreeModel):
    """An ensemble whose members can be seen as decision trees."""

    def _tree(self) -> DecisionTree:
        """An unfitted tree with the members' parameters."""
        raise NotImplementedError

    @property
    def estimator_(self) -> Any:
        self._check_fitted()
        return self._tree()

    @property
    def estimators_(self) -> Any:
        """The fitted members. A tree takes the whole table; others, their own columns."""
        self._check_fitted()
        return vars(self).get("members_") or _tree_members(self)

    def _member_trees(self) -> Ensemble:
        return self.ensemble_

    def __len__(self) -> int:
        return len(self.estimators_)

    def __getitem__(self, index: Any) -> Any:
        return self.estimators_[index]

    def __bool__(self) -> bool:
        return True  # Also before it is fitted, when it has no length.


def _built_members(_: Ensemble) -> dict[int, DecisionTree]:
    return {}


def _tree_members(model: TreeCollection) -> LazyList:
    built, template = model.ensemble_.layout(_built_members), model._tree()
    ensemble = model._member_trees()
    shared = {name: vars(model)[name] for name in ("schema_", "classes_") if name in vars(model)}

    def member(index: int) -> DecisionTree:
        if index not in built:
            tree = slice_trees(ensemble.trees, index, index + 1)._replace(weight=np.ones(1))
            estimator = copy.copy(template)
            estimator.random_state = int(tree.seed[0])
            alone = dataclasses.replace(ensemble, trees=tree, combiner="mean")
            built[index] = estimator._replace_state(ensemble_=alone, **shared)
        return built[index]

    return LazyList(ensemble.n_trees, member)


def tree_like(source: Any, classify: bool, **changes: Any) -> DecisionTree:
    """An unfitted tree with those parameters of `source` that a tree has."""
    kind = DecisionTreeClassifier if classify else DecisionTreeRegressor
    names = {field.name for field in dataclasses.fields(kind)}
    given = {
        name: value for name, value in getattr(source, "__dict__", {}).items() if name in names
    }
    return kind(**given | changes)


def inherit_input_tags(tags: Any, members: Sequence[Any]) -> Any:
    theirs = [get_tags(member).input_tags for member in members]
    tags.input_tags.allow_nan = all(member.allow_nan for member in theirs)
    tags.input_tags.sparse = all(member.sparse for member in theirs)
    return tags


def native_table(X: Any) -> Any:
    """X in a form that can be indexed. A frame stays a frame."""
    table = open_table(X)
    if isinstance(table, SparseTable):
        return X if X.format == "csc" else X.tocsr()
    if isinstance(table.source, dict):
        raise TypeError("Other libraries' estimators need an array or a frame, not a dict")
    return table.source


def take_columns(X: Any, columns: Sequence[int] | Ints | None) -> Any:
    if columns is None or isinstance(columns, range):
        return X
    return _safe_indexing(X, np.asarray(columns).tolist(), axis=1)


def aligned(schema: Schema, X: Any) -> Any:
    """X in its own container, with the fitted columns in the fitted order."""
    if isinstance(X, Encoded):
        if not schema.is_numeric:
            raise ValueError("This model's members need the table itself: use predict on a frame")
        return X.matrix
    X = native_table(X)
    return take_columns(X, schema.positions(open_table(X)))


def names_only(X: Any) -> Schema:
    """The schema of a model that leaves the reading of values to its members."""
    table = open_table(X)
    return Schema.numeric(table.shape[1], table.names())


class ForeignData(NamedTuple):
    """The training rows as another library's estimator gets them."""

    X: Any
    y: Array
    table: TrainingTable  # With a matrix of one unused column.


def foreign_data(
    owner: Any, X: Any, y: Any, sample_weight: Any, classes: Sequence[Array] = ()
) -> ForeignData:
    refuse_reordered(X=X, y=y, sample_weight=sample_weight)
    X = native_table(X)
    given = open_table(X)
    if left_out := row_label_columns(given, given.names()):
        X = take_columns(X, [column for column in range(X.shape[1]) if column not in left_out])
    blank = np.zeros((X.shape[0], min(X.shape[1], 1)), np.float32)
    table = training_table(
        blank,
        y,
        sample_weight,
        classify=is_classifier(owner),
        multi_output=get_tags(owner).target_tags.multi_output,
        classes=classes,
    )
    if not has_fit_parameter(owner.estimator, "sample_weight"):
        # Weights become repeats of rows, of which a very heavy row would take nearly all.
        table = table._replace(weights=capped_weights(table.weights))
    target = table.targets[:, 0] if table.targets.shape[1] == 1 else table.targets
    return ForeignData(
        X if table.kept is None else _safe_indexing(X, table.kept),
        table.classes[0][target.astype(np.intp)] if table.classes else target,
        table._replace(schema=names_only(X)),
    )


def seeded(estimator: Any, seed: int, keep_given: bool = False) -> Any:
    """A clone with `seed` as every `random_state`, however deep, or as those that are None."""
    member = clone(estimator)
    names = [
        name
        for name, value in member.get_params().items()
        if name.split("__")[-1] == "random_state" and (value is None or not keep_given)
    ]
    return member.set_params(**dict.fromkeys(names, seed % 2**31))


def fit_member(estimator: Any, X: Any, y: Array, weights: Floats, seed: int) -> Any:
    """Fit a clone on weighted rows, by repeating or drawing them if it takes no weights."""
    member = seeded(estimator, seed)
    if has_fit_parameter(member, "sample_weight"):
        member.fit(X, y, sample_weight=weights)
        return member
    are_repeats = (weights % 1 == 0).all() and weights.mean() <= 10
    counts = weights if are_repeats else resampled(weights, seed)
    rows = np.repeat(np.arange(len(y)), counts.astype(np.intp))
    member.fit(_safe_indexing(X, rows), y[rows])
    return member
