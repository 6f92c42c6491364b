"""XGBoost's JSON models."""

import itertools
import json
from typing import Any

import numpy as np

from quickwood.data.schema import Column, default_names
from quickwood.model.convert.common import (
    ConversionError,
    Converted,
    as_risk,
    category_column,
    float32_thresholds,
    frame_categories,
)
from quickwood.model.convert.schema import ForeignSchema, code_column
from quickwood.model.ensemble import Ensemble, Link
from quickwood.model.nodes import trees_from_nodes
from quickwood.model.trees import Trees, join_trees
from quickwood.runtime.arrays import Floats

_OBJECTIVES: dict[Link, str] = {
    "identity": "reg:squarederror reg:linear reg:squaredlogerror reg:pseudohubererror "
    "reg:absoluteerror reg:quantileerror reg:expectileerror binary:logitraw "
    "rank:pairwise rank:ndcg rank:map",
    "logistic": "binary:logistic reg:logistic",
    "softmax": "multi:softprob multi:softmax",
    "exp": "count:poisson reg:gamma reg:tweedie survival:cox survival:aft",
}
_LINKS = {name: link for link, names in _OBJECTIVES.items() for name in names.split()}


def from_xgboost(model: Any, X: Any) -> Converted:
    """A `Booster`, or one of the scikit-learn wrappers."""
    role = None
    if hasattr(model, "get_booster"):
        if model.missing is not None and not np.isnan(model.missing):
            raise ConversionError(f"an XGBoost model with missing={model.missing} rather than NaN")
        role = "classifier" if hasattr(model, "predict_proba") else "regressor"
        model = model.get_booster()
    return from_xgboost_json(json.loads(model.save_raw("json")), X, role)


def from_xgboost_json(document: dict[str, Any], X: Any, role: str | None = None) -> Converted:
    """`role` is that of the wrapper, if there is one: only wrappers stop at the best iteration."""
    learner = document["learner"]
    attributes, objective = learner.get("attributes", {}), learner["objective"]["name"]
    if "scikit_learn" in attributes:
        role = role or json.loads(attributes["scikit_learn"]).get("_estimator_type", "")
    booster = learner["gradient_booster"]
    if booster["name"] == "gblinear":
        raise ConversionError("XGBoost's gblinear booster: it has no trees")
    link = _LINKS.get(objective)
    classify = role == "classifier" if role else objective.startswith(("multi", "binary:logistic"))
    if link is None or (classify and link not in ("logistic", "softmax")):
        raise ConversionError(f"an XGBoost {role or 'model'} with the objective {objective}")
    base_score = _base_score(learner["learner_model_param"], link)
    # Several quantiles or expectiles are put in order after the trees are added up.
    if len(base_score) > 1 and (link == "logistic" or objective.endswith("tileerror")):
        raise ConversionError(f"an XGBoost model with several outputs under {objective}")

    model = booster.get("gbtree", booster)["model"]
    rounds = _rounds(model, len(base_score))
    if role is not None and "best_iteration" in attributes:
        rounds = [number for number in rounds if number <= int(attributes["best_iteration"])]
    weights = booster.get("weight_drop") or model.get("weight_drop") or [1.0] * len(rounds)
    columns = _columns(learner, model, document["version"], X)
    parts = [
        _tree(tree, columns, weight=float(np.float32(weight)), output=output, round=number)
        for tree, weight, output, number in zip(
            model["trees"], weights, model["tree_info"], rounds, strict=False
        )
    ]
    converted = Converted(
        Ensemble(join_trees(parts), len(columns), base_score, link=link, offset_replaces_base=True),
        ForeignSchema(columns, bool(learner.get("feature_names")), absent_is_missing=True),
        np.arange(max(2, len(base_score))) if classify or link == "softmax" else None,
        task={"rank": "ranking", "survival": "survival"}.get(objective.partition(":")[0]),
    )
    if objective == "survival:aft":
        noise = learner["objective"]["aft_loss_param"]
        scale = float(noise["aft_loss_distribution_scale"])
        return as_risk(converted, noise["aft_loss_distribution"], scale)
    return converted


def _base_score(parameters: dict[str, str], link: Link) -> Floats:
    """XGBoost stores it as a prediction, after the link, except under softmax."""
    n_outputs = max(int(parameters["num_class"]), int(parameters.get("num_target", 1)))
    score = np.float32(json.loads(parameters["base_score"])) + np.zeros(n_outputs)
    if link == "logistic":
        return np.log(score / (1 - score))
    return np.log(score) if link == "exp" else score


def _rounds(model: dict[str, Any], n_outputs: int) -> list[int]:
    trees = np.arange(len(model["trees"]))
    if "iteration_indptr" in model:
        return (np.searchsorted(model["iteration_indptr"], trees, "right") - 1).tolist()
    in_parallel = int(model["gbtree_model_param"].get("num_parallel_tree", 1))
    return (trees // (n_outputs * in_parallel)).tolist()


def _sets_going_right(tree: dict[str, Any]) -> dict[int, list[int]]:
    names = ("categories_nodes", "categories_segments", "categories_sizes")
    bounds = zip(*(tree.get(name, []) for name in names), strict=True)
    return {node: tree["categories"][start : start + size] for node, start, size in bounds}


def _stored_categories(model: dict[str, Any], version: list[int]) -> dict[int, list[Any]]:
    """By column. Empty if there are none, or if they cannot be trusted."""
    categories = {}
    for index, encoding in enumerate(model.get("cats", {}).get("enc", [])):
        categories[index] = encoding["values"]
        if "offsets" in encoding:
            text = bytes(byte & 255 for byte in encoding["values"])
            bounds = itertools.pairwise(encoding["offsets"])
            names = categories[index] = [text[a:b].decode(errors="replace") for a, b in bounds]
            # Before 3.4 the offsets counted characters rather than bytes, which garbled the names.
            if not text.isascii() and (version < [3, 4] or "\ufffd" in "".join(names)):
                return {}
    return categories


def _columns(
    learner: dict[str, Any], model: dict[str, Any], version: list[int], X: Any
) -> tuple[Column, ...]:
    n_columns = int(learner["learner_model_param"]["num_feature"])
    names = learner.get("feature_names") or default_names(n_columns)
    highest = {i: 0 for i, kind in enumerate(learner.get("feature_types", [])) if kind == "c"}
    for tree in model["trees"]:
        for node, codes in _sets_going_right(tree).items():
            column = tree["split_indices"][node]
            highest[column] = max([highest.get(column, 0), *codes])
    categories = _stored_categories(model, version)
    if not categories and X is not None:
        categories = frame_categories(X, n_columns)
    elif not categories and highest and learner.get("feature_names"):
        raise ConversionError(
            "this XGBoost model alone: it has not kept what its category codes stand for. "
            "Pass the training table too, as in convert(model, X)"
        )
    columns = list(map(Column, names))
    for index, code in highest.items():
        name, levels = names[index], categories.get(index)
        columns[index] = category_column(name, levels) if levels else code_column(name, code)
    return tuple(columns)


def _tree(tree: dict[str, Any], columns: tuple[Column, ...], **placement: Any) -> Trees:
    left, right = np.array(tree["left_children"]), np.array(tree["right_children"])
    conditions = values = np.array(tree["split_conditions"], np.float32)
    if (width := int(tree["tree_param"].get("size_leaf_vector", 1))) > 1:
        values = np.array(tree["base_weights"], np.float32).reshape(-1, width)
        if "leaf_weights" in tree:  # A leaf's "right child" is then its row of these.
            leaf_weights = np.array(tree["leaf_weights"], np.float32).reshape(-1, width)
            values = leaf_weights[np.where(left < 0, right, 0)]
    if len(tree.get("sum_hessian", [])) != len(left):
        raise ConversionError("this XGBoost model: its trees have not kept their covers")
    category_sets: dict[int, Any] = _sets_going_right(tree)
    for node, codes in category_sets.items():
        if not tree["default_left"][node]:
            n_levels = len(columns[tree["split_indices"][node]].levels)
            category_sets[node] = np.setdiff1d(np.arange(n_levels), codes)
    return trees_from_nodes(
        left,
        right,
        tree["split_indices"],
        float32_thresholds(np.nextafter(conditions, np.float32(-np.inf))),  # XGBoost tests x < t.
        values,
        missing_go_to_left=tree["default_left"],
        weighted_n_node_samples=np.array(tree["sum_hessian"], np.float32),
        n_node_samples=0,
        gain=np.array(tree["loss_changes"], np.float32),
        category_sets=category_sets,
        **placement,
    )
