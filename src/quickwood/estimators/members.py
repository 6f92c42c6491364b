"""The members of ensembles: our trees, seen one at a time, and other libraries' estimators."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone
from sklearn.utils import _safe_indexing, get_tags
from sklearn.utils.validation import has_fit_parameter

from quickwood.data.containers import names_only, native_table, take_columns
from quickwood.data.pairing import refuse_reordered
from quickwood.data.row_labels import row_label_columns
from quickwood.data.tables import open_table
from quickwood.data.training import TrainingTable, training_table
from quickwood.estimators.registry import estimator_class, is_registered
from quickwood.estimators.tree import DecisionTree
from quickwood.grow.adaboost import resampled
from quickwood.grow.bags import capped_weights
from quickwood.model.ensemble import Ensemble
from quickwood.model.fitted import (
    FittedModel,
    Recipe,
    fitted_model,
    foreign_model,
)
from quickwood.model.tasks import Task
from quickwood.model.trees import slice_trees
from quickwood.runtime.arrays import Array, Floats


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


def member_model(member: Any) -> FittedModel:
    """A fitted estimator from any library, as a member of a combination."""
    if is_registered(member):
        return fitted_model(member)
    return foreign_model(member, Recipe(type(member).__name__, {}, type(member).__module__))


def member_trees(model: FittedModel) -> Ensemble:
    """The model's trees as they were grown. Only AdaBoost's for classes are stored another way."""
    ensemble, shares = model.ensemble, model.records.get("leaf_shares_")
    if shares is None:
        return ensemble
    return dataclasses.replace(
        ensemble,
        trees=ensemble.trees._replace(
            leaf_value=np.arange(len(shares), dtype=np.int32), values=shares
        ),
        base_score=np.zeros(shares.shape[1]),
        link="identity",
        output_sizes=(shares.shape[1],),
        margin_unit=1.0,
    )


def _built_members(_: Ensemble) -> dict[int, DecisionTree]:
    return {}


def fitted_members(owner: Any) -> Sequence[Any]:
    """The fitted members, which `len(model)` and `model[i]` also reach. The list is read-only."""
    model = owner._model
    if not model.has_trees:
        return list(owner._members)
    built, template = model.ensemble.layout(_built_members), owner._tree()
    ensemble = member_trees(model)

    def member(index: int) -> DecisionTree:
        if index not in built:
            tree = slice_trees(ensemble.trees, index, index + 1)._replace(weight=np.ones(1))
            estimator = copy.copy(template)
            estimator.random_state = int(tree.seed[0])
            alone = dataclasses.replace(ensemble, trees=tree, combiner="mean")
            built[index] = estimator._hold(model.replace(body=alone, records={}))
        return built[index]

    return LazyList(ensemble.n_trees, member)


def count(owner: Any) -> int:
    """The number of fitted members."""
    return len(owner.estimators_)


def at(owner: Any, index: Any) -> Any:
    """One fitted member, or a slice of them."""
    return owner.estimators_[index]


def is_true(owner: Any) -> bool:
    """An estimator is true, also before it is fitted and has a length."""
    return True


def tree_like(source: Any, task: Task, **changes: Any) -> DecisionTree:
    """An unfitted tree with those parameters of `source`, which may be None, that a tree has."""
    kind = estimator_class("tree", task.name)
    given = {} if source is None else source.get_params(deep=False)
    return kind(**{k: v for k, v in given.items() if k in kind.__dataclass_fields__} | changes)


def inherit_input_tags(tags: Any, members: Sequence[Any]) -> Any:
    theirs = [get_tags(member).input_tags for member in members]
    tags.input_tags.allow_nan = all(member.allow_nan for member in theirs)
    tags.input_tags.sparse = all(member.sparse for member in theirs)
    return tags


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
        classify=owner._task.has_classes,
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
