"""Finds the losses in this package, and joins their formulas for the kernels to choose from."""

import importlib
import pkgutil
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import numpy as np

from quickwood import objectives
from quickwood.objectives.objective import Formula, Objective
from quickwood.objectives.several import Several
from quickwood.runtime.arrays import Floats, for_kernel
from quickwood.runtime.jit import inline, kernel
from quickwood.runtime.vectors import Vector

_CLASSES: list[type[Objective]] = [
    value
    for module in pkgutil.iter_modules(objectives.__path__, f"{objectives.__name__}.")
    if module.name != __name__
    for value in vars(importlib.import_module(module.name)).values()
    if isinstance(value, type) and issubclass(value, Objective)
]
REGRESSION_LOSSES = {kind.name: kind for kind in _CLASSES if kind.name}
_FORMULAS: list[Formula] = list(dict.fromkeys(kind.formula for kind in _CLASSES if kind.formula))

# What each copy of `_choose` finds under these names: a formula's function, and the later choices.
_this: Any
_others: Any


def _choose(number: int, parameter: float, target: Vector, score: Vector) -> Any:
    if number == 0:
        return _this(parameter, target, score)  # noqa: F821
    return _others(number - 1, parameter, target, score)  # noqa: F821


def _last(number: int, parameter: float, target: Vector, score: Vector) -> Any:
    return _this(parameter, target, score)  # noqa: F821


def _by_number(functions: Sequence[Callable[..., Any]]) -> Callable[..., Any]:
    """One `@inline` function that calls `functions[number]`, as compiled code has no such lists."""
    scope = {"__name__": __name__, "_this": functions[0]}
    if functions[1:]:
        return inline(
            FunctionType(_choose.__code__, scope | {"_others": _by_number(functions[1:])})
        )
    return inline(FunctionType(_last.__code__, scope))


# Both take `(formula_number, parameter, target, score)`.
derivatives = _by_number([formula.derivatives for formula in _FORMULAS])
loss_value = _by_number([formula.value for formula in _FORMULAS])


def formula_number(objective: Objective) -> int:
    """The number by which the kernels know the objective's formula; -1 if it has none."""
    return -1 if objective.formula is None else _FORMULAS.index(objective.formula)


@kernel
def _fill_losses(number: int, parameter: float, targets: Floats, scores: Floats) -> None:
    for row in range(len(scores)):
        scores[row] = loss_value(number, parameter, targets[row], scores[row])


def row_losses(objective: Objective, targets: Floats, scores: Floats) -> Floats:
    """Each row's loss, for an objective with a formula."""
    if isinstance(objective, Several):
        parts = zip(objective.loss_weights, objective.with_targets(targets), scores.T, strict=True)
        return np.sum([weight * row_losses(*loss, own) for weight, loss, own in parts], axis=0)
    if objective.link == "softmax":
        own = scores[np.arange(len(scores)), targets.astype(np.intp)]
        values = own - np.logaddexp.reduce(scores, axis=1)
    else:
        values = scores.flatten()
    number, parameter = formula_number(objective), float(objective.parameter)
    _fill_losses(number, parameter, for_kernel(targets, np.float64), values)
    return values
