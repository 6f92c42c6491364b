"""CatBoost's JSON models, on number columns."""

import json
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from quickwood.data.schema import Schema
from quickwood.model.convert.common import ConversionError, Converted, as_risk, float32_thresholds
from quickwood.model.ensemble import Ensemble, Link
from quickwood.model.nodes import trees_from_nodes
from quickwood.model.trees import Trees, join_trees
from quickwood.runtime.arrays import Array, Floats, Ints

_RANKING = (
    "YetiRank YetiRankPairwise PairLogit PairLogitPairwise QueryRMSE QuerySoftMax LambdaMart "
    "StochasticFilter StochasticRank"
)
_TASKS = {"Cox": "survival", **dict.fromkeys(_RANKING.split(), "ranking")}
_LOSSES: dict[Link, str] = {
    "identity": "RMSE MAE MAPE Quantile MultiQuantile Expectile Huber Lq LogCosh LogLinQuantile "
    "MultiRMSE MultiRMSEWithMissingValues Cox SurvivalAft " + _RANKING,
    "logistic": "Logloss CrossEntropy Focal",
    "softmax": "MultiClass",
    "exp": "Poisson Tweedie",
}
_LINKS = {name: link for link, names in _LOSSES.items() for name in names.split()}
_OTHER_KINDS = {"categorical": "cat", "text": "text", "embedding": "embedding"}


def _refuse_columns(kind: str, names: list[Any]) -> None:
    if names:
        listed = ", ".join(map(repr, names[:5])) + ", ..." * (len(names) > 5)
        raise ConversionError(
            f"a CatBoost model with {kind} columns ({listed}): only number columns are read"
        )


def from_catboost(model: Any) -> Converted:
    """Any of CatBoost's model classes."""
    if not model.is_fitted():
        raise ConversionError("a CatBoost model that is not fitted")
    for kind, short in _OTHER_KINDS.items():  # Some of these cannot even be written as JSON.
        positions = getattr(model, f"get_{short}_feature_indices")()
        _refuse_columns(kind, [model.feature_names_[position] for position in positions])
    with tempfile.TemporaryDirectory() as folder:
        model.save_model(path := f"{folder}/model.json", format="json")
        return from_catboost_json(json.loads(Path(path).read_bytes()))


def from_catboost_binary(path: Path) -> Converted:
    """A `.cbm` file, which only CatBoost can read."""
    try:
        import catboost
    except ImportError:
        raise ConversionError(
            'a .cbm file without CatBoost: install it, or save with format="json"'
        ) from None
    try:
        return from_catboost(catboost.CatBoost().load_model(str(path)))
    except catboost.CatBoostError as error:
        raise ValueError(error) from error


def from_catboost_json(document: dict[str, Any]) -> Converted:
    """What `save_model(format="json")` writes."""
    features, about = document["features_info"], document["model_info"]
    for kind in _OTHER_KINDS:
        others = features.get(f"{kind}_features", [])
        _refuse_columns(
            kind, [one.get("feature_id") or one["flat_feature_index"] for one in others]
        )
    loss = about.get("params", {}).get("loss_function", {}).get("type", "that it does not record")
    if (link := _LINKS.get(loss)) is None:
        raise ConversionError(f"a CatBoost model with the loss {loss}")
    if float(threshold := about.get("binclass_probability_threshold", 0.5)) != 0.5:
        raise ConversionError(f"a CatBoost model with a probability threshold of {threshold}")
    scale, bias = document["scale_and_bias"]
    classes, mixing = None, np.eye(len(bias))
    if link in ("logistic", "softmax"):
        classes, mixing = _sorted_classes(about["class_params"], len(bias))
    columns = features["float_features"]
    missing_left = np.array([column["nan_value_treatment"] != "AsTrue" for column in columns])
    nodes = (
        map(_symmetric_nodes, document["oblivious_trees"])
        if "oblivious_trees" in document
        else map(_nested_nodes, document["trees"])
    )
    trees = join_trees(
        _tree(one, missing_left, scale * mixing, number) for number, one in enumerate(nodes)
    )
    names = [column.get("feature_id") for column in columns]
    converted = Converted(
        Ensemble(trees, len(columns), np.array(bias) @ mixing, link=link),
        Schema.numeric(len(columns), names if all(names) else None),
        classes,
        task=_TASKS.get(loss),
    )
    if loss == "SurvivalAft":
        noise = about["params"]["loss_function"].get("params", {})
        return as_risk(converted, noise.get("dist", "Normal"), float(noise.get("scale", 1)))
    return converted


def _sorted_classes(labels: dict[str, Any], n_outputs: int) -> tuple[Array, Floats]:
    """The classes in order, and the matrix that turns CatBoost's raw scores into ours."""
    numbers = labels["class_to_label"]
    if labels.get("classes_count", 0) > len(numbers):
        raise ConversionError("a CatBoost model whose classes_count has classes that it never saw")
    if len(labels["class_names"]) > len(numbers):
        raise ConversionError("a CatBoost model whose class_names has classes that it never saw")
    classes = np.array(labels["class_names"] or numbers)
    order = np.argsort(classes)
    if n_outputs == 1:
        return classes[order], np.array([[1.0 if order[0] == 0 else -1.0]])
    return classes[order], np.eye(n_outputs)[:, order]


class _Nodes(NamedTuple):
    """A tree's nodes, parents first. A right child comes just after its sibling."""

    left: Ints  # -1 at a leaf.
    column: Ints
    border: Floats
    values: Floats  # Of the leaves, in the nodes' order.
    weights: Floats


def _symmetric_nodes(tree: dict[str, Any]) -> _Nodes:
    """A leaf's number has a bit for each split, so the last split is the root."""
    splits = (tree["splits"] or [])[::-1]
    if len(tree["leaf_weights"]) != (n_leaves := 2 ** len(splits)):
        raise ConversionError("this CatBoost model: its trees have not kept their leaves' weights")
    level_sizes = 2 ** np.arange(len(splits) + 1)
    return _Nodes(
        np.append(np.arange(1, 2 * n_leaves - 1, 2), np.full(n_leaves, -1)),
        np.repeat([*(split["float_feature_index"] for split in splits), 0], level_sizes),
        np.repeat([*(split["border"] for split in splits), 0.0], level_sizes),
        np.reshape(tree["leaf_values"], (n_leaves, -1)),
        np.array(tree["leaf_weights"]),
    )


def _nested_nodes(root: dict[str, Any]) -> _Nodes:
    nodes, left = [root], []
    for node in nodes:
        left.append(len(nodes) if "split" in node else -1)
        nodes += [node["left"], node["right"]] if "split" in node else []
    splits = [node.get("split", {"float_feature_index": 0, "border": 0.0}) for node in nodes]
    leaves = [node for node in nodes if "split" not in node]
    return _Nodes(
        np.array(left),
        np.array([split["float_feature_index"] for split in splits]),
        np.array([split["border"] for split in splits]),
        np.reshape([leaf["value"] for leaf in leaves], (len(leaves), -1)),
        np.array([leaf["weight"] for leaf in leaves]),
    )


def _tree(nodes: _Nodes, missing_left: Array, mixing: Floats, number: int) -> Trees:
    is_leaf = nodes.left < 0
    values, weights = np.zeros((len(is_leaf), len(mixing))), np.zeros(len(is_leaf))
    values[is_leaf], weights[is_leaf] = nodes.values @ mixing, nodes.weights
    return trees_from_nodes(
        nodes.left,
        np.where(is_leaf, -1, nodes.left + 1),
        nodes.column,
        float32_thresholds(nodes.border.astype(np.float32)),
        values,
        missing_go_to_left=missing_left[nodes.column],
        weighted_n_node_samples=weights,
        n_node_samples=0,
        round=number,
    )
