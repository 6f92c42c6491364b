"""Formats 1 and 2, in which a model's task and its way of combining members are only implied."""

from typing import Any

from quickwood.model.files.values import pack_value, unpack_value
from quickwood.model.fitted import Recipe


def _voting(parameters: dict[str, Any], has_classes: bool) -> dict[str, Any]:
    named, weights = parameters["estimators"], parameters["weights"]
    if named is not None and weights is not None:
        weights = [w for (_, member), w in zip(named, weights, strict=True) if member != "drop"]
    voting = parameters["voting"] if has_classes else "soft"
    is_vote = voting == "hard" or (voting == "auto" and named is not None)
    return {"kind": "average", "weights": pack_value(weights, str), "is_vote": is_vote}


def upgraded(packed: dict[str, Any], recipe: Recipe) -> tuple[str, dict[str, Any]]:
    """The model's task, and its packed state as format 3 has it."""
    state = {**packed["state"]}
    if "final_estimator_" in state:
        state["combination_"] = {
            "kind": "stack",
            "members": state.pop("estimators_"),
            "final": state.pop("final_estimator_"),
            "methods": state.pop("stack_method_"),
            "widths": state.pop("member_widths_"),
            "passthrough": recipe.parameters["passthrough"],
        }
    elif "estimators_" in state:
        voting = _voting(recipe.parameters, "classes_" in state)
        state["combination_"] = voting | {"members": state.pop("estimators_")}
    elif "columns_" in state:
        members, columns = state.pop("members_"), state.pop("columns_")
        state["combination_"] = {"kind": "sample_average", "members": members, "columns": columns}
    elif "members_" in state:
        members, weights = state.pop("members_"), state["estimator_weights_"]
        weights = pack_value(unpack_value(weights, str)[: len(members)], str)
        state["combination_"] = {"kind": "weighted_rounds", "members": members, "weights": weights}
    elif "leaf_shares_" in state:  # AdaBoost's decision function is a multiple of its raw score.
        n_classes = state["classes_"]["shape"][0]
        state["ensemble_"] = state["ensemble_"] | {"margin_unit": float(max(n_classes - 1, 1))}
    return "classification" if "classes_" in state else "regression", state
