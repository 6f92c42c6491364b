"""A `FittedModel` as a file. Reading one needs only NumPy, unless it ends in a linear model."""

import importlib
from functools import partial
from typing import Any, NoReturn

from quickwood.model.ensemble import Ensemble
from quickwood.model.files.checks import check_model
from quickwood.model.files.container import read_document, require, write_document
from quickwood.model.files.ensemble import pack_ensemble, unpack_ensemble
from quickwood.model.files.features import pack_schema, unpack_schema
from quickwood.model.files.older import upgraded
from quickwood.model.files.values import NotSaved, pack_value, unpack_value
from quickwood.model.fitted import (
    Average,
    Body,
    FittedModel,
    Foreign,
    Recipe,
    SampleAverage,
    Stack,
    WeightedRounds,
    class_lists,
    classes_attribute,
    foreign_model,
)
from quickwood.model.tasks import TASKS
from quickwood.runtime.files import FilePath

# The only classes of another library that a file may name. scikit-learn's trees carry parameters
# for bagging and AdaBoost, and its linear models are stacking's final estimator.
TEMPLATES, LINEAR = "sklearn.tree", "sklearn.linear_model"
FOREIGN_CLASSES = {
    TEMPLATES: (
        "DecisionTreeClassifier",
        "DecisionTreeRegressor",
        "ExtraTreeClassifier",
        "ExtraTreeRegressor",
    ),
    LINEAR: ("LogisticRegression", "LinearRegression", "Ridge", "RidgeCV"),
}
_LINEAR_STATE = ("coef_", "intercept_", "classes_", "n_features_in_")
_MORE_TREES = "quantile_trees_"  # The one record that is an ensemble.
_COMBINATIONS = {
    "average": Average,
    "sample_average": SampleAverage,
    "weighted_rounds": WeightedRounds,
    "stack": Stack,
}


def read_model(path: FilePath) -> FittedModel:
    """The model in a file. No code in it is run; a bad one is a `ModelFileError`."""
    with read_document(path) as packed:
        return checked_model(packed)


def checked_model(packed: dict[str, Any]) -> FittedModel:
    """The model that a file's document describes, once its parts are known to agree."""
    model = _unpack_model(packed)
    check_model(model)
    return model


def write_model(path: FilePath, model: FittedModel) -> None:
    """Save a model whose parameters have a `Recipe` in place of any estimator."""
    packed = _pack_model(model)
    check_model(model)
    write_document(path, packed)


def refuse(role: str, value: Any) -> NoReturn:
    """Raise the error for a part of a model that no file can hold."""
    kind = type(value)
    raise ValueError(
        f"Cannot save {role}, which is a {kind.__module__}.{kind.__qualname__}: a model file holds "
        "no code, only Quickwood's own estimators and plain values. Use pickle or joblib instead"
    )


def unknown_class(name: str) -> ValueError:
    return ValueError(f"it holds a {name}, which this version of Quickwood does not know")


def foreign_class(library: str, name: str) -> Any:
    """One of `FOREIGN_CLASSES`."""
    if name not in FOREIGN_CLASSES.get(library, ()):
        raise unknown_class(name)
    return getattr(importlib.import_module(library), name)


def foreign_recipe(estimator: Any, library: str, role: str) -> Recipe:
    """The recipe of an estimator that must be one of this library's `FOREIGN_CLASSES`."""
    kind = type(estimator)
    name = kind.__name__
    if name not in FOREIGN_CLASSES[library] or foreign_class(library, name) is not kind:
        refuse(role, estimator)
    # Without the defaults, the file also loads under other versions of scikit-learn.
    given, defaults = estimator.get_params(deep=False), kind().get_params(deep=False)
    return Recipe(name, {k: v for k, v in given.items() if repr(v) != repr(defaults[k])}, library)


def _pack_recipe(recipe: Recipe) -> dict[str, Any]:
    def pack_other(value: Any) -> Any:
        if isinstance(value, Recipe):
            return _pack_recipe(value)
        return pack_value(NotSaved(getattr(value, "__name__", type(value).__name__)), str)

    return {
        "type": "estimator",
        "library": recipe.library,
        "class": recipe.name,
        "parameters": {k: pack_value(v, pack_other) for k, v in recipe.parameters.items()},
        "state": {},
    }


def _unpack_recipe(packed: dict[str, Any]) -> Recipe:
    if not packed["class"].isidentifier():
        raise unknown_class(repr(packed["class"]))
    parameters = {k: unpack_value(v, _unpack_recipe) for k, v in packed["parameters"].items()}
    return Recipe(packed["class"], parameters, packed["library"])


def _pack_state(state: dict[str, Any]) -> dict[str, Any]:
    def pack_other(name: str, value: Any) -> Any:
        if not isinstance(value, FittedModel):
            refuse(f"a value in {name}", value)
        return _pack_model(value)

    return {name: pack_value(value, partial(pack_other, name)) for name, value in state.items()}


def _pack_model(model: FittedModel) -> dict[str, Any]:
    body = model.body
    if isinstance(body, Foreign):
        recipe = foreign_recipe(body.estimator, LINEAR, "a member")
        state = {k: v for k, v in vars(body.estimator).items() if k in _LINEAR_STATE}
        return _pack_recipe(recipe) | {"state": _pack_state(state)}
    classes = {"classes_": classes_attribute(model.classes)} if model.classes else {}
    records = {**classes, **model.records}
    more_trees = records.pop(_MORE_TREES, None)
    state = _pack_state(records)
    if more_trees is not None:
        state[_MORE_TREES] = pack_ensemble(more_trees)
    if model.own_schema is not None:
        state["schema_"] = pack_schema(model.own_schema)
    if isinstance(body, Ensemble):
        state["ensemble_"] = pack_ensemble(body)
    else:
        [kind] = [name for name, kind in _COMBINATIONS.items() if type(body) is kind]
        state["combination_"] = _pack_state({"kind": kind, **vars(body)})
    return _pack_recipe(model.recipe) | {"task": model.task.name, "state": state}


def _unpack_linear(recipe: Recipe, state: dict[str, Any]) -> FittedModel:
    if recipe.library != LINEAR:
        raise unknown_class(recipe.name)
    estimator = foreign_class(LINEAR, recipe.name)(**recipe.parameters)
    for name, value in state.items():
        require(name in _LINEAR_STATE, f"{name} is not a fitted attribute")
        setattr(estimator, name, unpack_value(value, _unpack_recipe))
    return foreign_model(estimator, recipe)


def _unpack_body(state: dict[str, Any]) -> Body:
    """Takes the body out of `state`."""
    if "combination_" not in state:
        return unpack_ensemble(state.pop("ensemble_"))
    require("ensemble_" not in state, "it has both trees and members")
    fields = {k: unpack_value(v, _unpack_model) for k, v in state.pop("combination_").items()}
    return _COMBINATIONS[fields.pop("kind")](**fields)


def _unpack_model(packed: dict[str, Any]) -> FittedModel:
    recipe = _unpack_recipe(packed)
    if recipe.library != "quickwood":
        return _unpack_linear(recipe, packed["state"])
    for name in packed["state"]:
        require(
            name.endswith("_") and not name.startswith("_"), f"{name} is not a fitted attribute"
        )
    is_older = "task" not in packed
    task, state = upgraded(packed, recipe) if is_older else (packed["task"], {**packed["state"]})
    require(task in TASKS, f"it has the task {task!r}, which this version of Quickwood lacks")
    schema = unpack_schema(state.pop("schema_")) if "schema_" in state else None
    body = _unpack_body(state)
    records = {
        name: unpack_ensemble(value) if name == _MORE_TREES else unpack_value(value, _unpack_recipe)
        for name, value in state.items()
    }
    classes = class_lists(records.pop("classes_", None))
    return FittedModel(TASKS[task], schema, body, classes, recipe, records)
