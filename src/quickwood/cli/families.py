"""The kinds of model, and their parameters as text."""

import ast
import contextlib
import json
from collections.abc import Sequence
from typing import Any

from quickwood.estimators.registry import ESTIMATORS, FAMILIES, estimator_class

COMMITTEES = ("voting", "stacking")
COMPARED = [family for family in FAMILIES if family not in COMMITTEES]
_DEFAULT_MEMBERS = ("forest", "extra_trees", "boosting")  # Of voting and stacking.
_LOSS_PARAMETERS = ("loss", "criterion")
_TASK_OF_LOSS = {
    **dict.fromkeys(("log_loss", "gini", "entropy"), "classification"),
    **dict.fromkeys(("lambdamart", "softmax"), "ranking"),
    **dict.fromkeys(("cox", "lognormal", "loglogistic", "weibull"), "survival"),
}
_TASK_OF_PARAMETER = {"class_weight": "classification", "quantiles": "regression"}


def _parameter_value(text: str) -> Any:
    """A JSON or Python literal, or else the text itself."""
    words = {"true": True, "false": False, "none": None, "null": None}
    if text.lower() in words:
        return words[text.lower()]
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError):
            return parse(text)
    return text


def parse_settings(settings: Sequence[str]) -> dict[str, Any]:
    parameters = {}
    for setting in settings:
        name, equals, text = setting.partition("=")
        if not equals:
            raise ValueError(f"--set takes NAME=VALUE, such as max_depth=5, not {setting!r}")
        parameters[name.strip().replace("-", "_")] = _parameter_value(text.strip())
    return parameters


def implied_task(parameters: dict[str, Any]) -> str | None:
    """The task that a loss or another parameter belongs to, in a model or in its members."""
    for path, value in parameters.items():
        name = path.rpartition("__")[2]
        if name in _LOSS_PARAMETERS:
            return _TASK_OF_LOSS.get(str(value), "regression")
        if name in _TASK_OF_PARAMETER and value:
            return _TASK_OF_PARAMETER[name]
    return None


def families_for(task: str, families: Sequence[str]) -> list[str]:
    """Those of the families that have a model for the task."""
    return [family for family in families if (family, task) in ESTIMATORS]


def default_family(task: str, parameters: dict[str, Any]) -> str:
    """The booster, unless a forest has these parameters and it does not."""
    for family in families_for(task, ("boosting", "forest")):
        if parameters.keys() <= estimator_class(family, task)().get_params().keys():
            return family
    return "boosting"


def set_known(model: Any, wanted: dict[str, Any]) -> Any:
    """Set those of the parameters that the model has."""
    return model.set_params(**{name: wanted[name] for name in model.get_params() if name in wanted})


def make_models(
    families: Sequence[str], task: str, parameters: dict[str, Any], seed: int
) -> dict[str, Any]:
    """Each family's estimator, with those of the parameters that it has."""
    from quickwood.cli.tables.table import suggestion

    models = {family: estimator_class(family, task)() for family in families}
    for model in models.values():  # Default members have no parameters until they exist.
        if any("__" in name or name in _DEFAULT_MEMBERS for name in parameters):
            model._spell_out_members()
    known = dict.fromkeys(name for model in models.values() for name in model.get_params())
    for name in parameters:
        if name not in known:
            whose = f"{families[0]} has no" if len(families) == 1 else "no model has a"
            raise ValueError(f"{whose} parameter {name!r}; {suggestion(name, known)}")
    wanted = {"random_state": seed, **parameters}
    return {family: set_known(model, wanted) for family, model in models.items()}
