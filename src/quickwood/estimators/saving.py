"""Between estimators and the fitted models that files hold."""

import dataclasses
from collections.abc import Callable
from typing import Any

from quickwood.data.limits import MAX_ROWS
from quickwood.estimators.declarations import check_parameters
from quickwood.estimators.registry import class_named, is_registered
from quickwood.grow.bags import stored_bags
from quickwood.model.files import models
from quickwood.model.files.checks import require_numbers
from quickwood.model.files.container import read_document, require
from quickwood.model.files.ensemble import within
from quickwood.model.files.values import NotSaved
from quickwood.model.fitted import FittedModel, Foreign, Recipe, Stack, fitted_model
from quickwood.predict.quantiles import LeafTargets, checked_lookup
from quickwood.runtime.files import FilePath

# The parameters that are one estimator, and the other library from which each may come.
_LIBRARY_OF = {"estimator": models.TEMPLATES, "final_estimator": models.LINEAR}


def load(path: FilePath) -> Any:
    """Read a model that `save` wrote. No code in the file is run.

    Parameters
    ----------
    path : str or path
        A `.qw` file of this or any earlier release.

    Returns
    -------
    model : estimator
        Fitted, and of the class that was saved.

    Raises
    ------
    ModelFileError
        If the file is damaged, of another kind, or from a newer release.

    Examples
    --------
    >>> import quickwood as qw
    >>> qw.DecisionTreeRegressor().fit([[0], [1]], [10, 20]).save("model.qw")
    >>> qw.load("model.qw").predict([[1]])
    array([20.])
    """
    with read_document(path) as packed:
        model = models.checked_model(packed)
        _check_as_estimator(model)
        return estimator_of(model)


def save(estimator: Any, path: FilePath) -> None:
    """Write the estimator's model, after the checks that `load` will make."""
    model = fitted_model(estimator)
    if not is_registered(estimator):
        models.refuse("the model", estimator)
    model = _with_recipes(model)
    _check_as_estimator(model)
    models.write_model(path, model)


def estimator_of(model: FittedModel) -> Any:
    """An estimator that holds the model."""
    if isinstance(model.body, Foreign):
        return model.body.estimator
    return _built(model.recipe, "the model")._hold(model)


def _converted(parameters: dict[str, Any], convert: Callable[[Any, str], Any]) -> dict[str, Any]:
    """The parameters, with `convert(estimator, its role)` in place of each estimator."""
    changed = {n: convert(parameters[n], n) for n in _LIBRARY_OF if parameters.get(n) is not None}
    if isinstance(named := parameters.get("estimators"), list):
        changed["estimators"] = [
            (name, member if member == "drop" else convert(member, f"the member {name!r}"))
            for name, member in named
        ]
    return parameters | changed


def _built(recipe: Any, role: str) -> Any:
    if not isinstance(recipe, Recipe):
        return recipe
    is_ours = recipe.library == "quickwood"
    kind = (
        class_named(recipe.name) if is_ours else models.foreign_class(recipe.library, recipe.name)
    )
    if kind is None:
        raise models.unknown_class(recipe.name)
    return kind(**_converted(recipe.parameters, _built))


def _recipe_of(estimator: Any, role: str) -> Recipe:
    if isinstance(estimator, Recipe):
        return estimator
    if is_registered(estimator):
        recipe = estimator._recipe()
        return Recipe(recipe.name, _converted(recipe.parameters, _recipe_of))
    if role not in _LIBRARY_OF:
        models.refuse(role, estimator)
    return models.foreign_recipe(estimator, _LIBRARY_OF[role], role)


def _with_recipes(model: FittedModel) -> FittedModel:
    """The model with a `Recipe` for each estimator among its own and its members' parameters."""
    recipe = Recipe(model.recipe.name, _converted(model.recipe.parameters, _recipe_of))
    model = model.replace(recipe=recipe).with_members(_with_recipes)
    if isinstance(body := model.body, Stack):
        final = _with_recipes(body.final)
        return model.replace(body=dataclasses.replace(body, final=final))
    return model


def _check_bags(model: FittedModel) -> None:
    bags = stored_bags(model)
    require(
        all(isinstance(size, int) and 0 <= size <= MAX_ROWS for size in bags.sizes)
        and bags.n_drawn_columns <= bags.n_columns == model.schema.width,
        "the bags do not match the table",
    )
    if "kept_rows_" in model.records:
        require_numbers("kept_rows_", model.records["kept_rows_"], (bags.n_rows,), "iu")
    n_originals = bags.n_rows
    if bags.originals is not None:
        require_numbers("bag_originals_", bags.originals, (bags.n_rows,), "i")
        require(within(bags.originals, 0, bags.n_rows - 1), "a row's original does not exist")
        n_originals = int(bags.originals.max()) + 1
    if bags.chances is not None:
        require_numbers("bag_chances_", bags.chances, (n_originals,))
        require(n_originals and within(bags.chances, 0, n_originals), "a chance is out of range")


def _check_as_estimator(model: FittedModel) -> None:
    """Check what predictions do not read: the parameters, and the records of the fit."""
    if isinstance(model.body, Foreign):
        return
    estimator, name = estimator_of(model), model.recipe.name
    is_its_own = model.task == estimator._task and isinstance(model.body, estimator._bodies)
    require(is_its_own, f"the model is not that of a {name}")
    not_saved = [k for k, v in model.recipe.parameters.items() if isinstance(v, NotSaved)]
    check_parameters(estimator, not_saved)
    estimator._check_model()
    if model.has_bags:
        _check_bags(model)
    if "leaf_targets_" in model.records:
        checked_lookup(model.ensemble, LeafTargets(*model.records["leaf_targets_"]))
    for member in [*model.members, *([model.body.final] if isinstance(model.body, Stack) else [])]:
        _check_as_estimator(member)
