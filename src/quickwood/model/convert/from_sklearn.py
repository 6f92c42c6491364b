"""scikit-learn's trees, forests and boosters."""

from typing import Any

import numpy as np
from sklearn import ensemble as ensembles
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.tree import BaseDecisionTree
from sklearn.utils.validation import check_is_fitted

from quickwood.data.schema import Column, Schema, default_names
from quickwood.model.convert.common import (
    ConversionError,
    Converted,
    bits_of,
    category_column,
    float32_thresholds,
)
from quickwood.model.ensemble import Ensemble, Link
from quickwood.model.isolation import isolation_ensemble, score_terms
from quickwood.model.nodes import trees_from_nodes
from quickwood.model.trees import Trees, join_trees
from quickwood.runtime.arrays import Array, Floats

MAX_SET_CELLS = 2**29
_CRITERIA = {"log_loss": "entropy", "friedman_mse": "squared_error"}
# Ours, and the factor on the raw score.
_LINKS: dict[str, tuple[Link, float]] = {
    "IdentityLink": ("identity", 1),
    "LogLink": ("exp", 1),
    "LogitLink": ("logistic", 1),
    "HalfLogitLink": ("logistic", 2),
    "MultinomialLogit": ("softmax", 1),
}
_BITSET_SPLIT, _HASH_SPLIT = 1, 2
_FAMILIES = {"DecisionTree": "tree", "RandomForest": "forest", "ExtraTrees": "extra-trees"}


def from_sklearn(model: Any) -> Converted:
    def is_a(family: str) -> bool:
        roles = ("Classifier", "Regressor")
        return isinstance(model, tuple(getattr(ensembles, family + role) for role in roles))

    if isinstance(model, ensembles.IsolationForest):
        return _isolation_forest(model)
    families = ("RandomForest", "ExtraTrees", "GradientBoosting", "HistGradientBoosting")
    family = (
        "DecisionTree" if isinstance(model, BaseDecisionTree) else next(filter(is_a, families), "")
    )
    if not family:
        raise ConversionError(
            f"a {type(model).__name__}: only models of XGBoost and LightGBM, and scikit-learn's "
            "trees, forests and gradient boosting can be converted"
        )
    check_is_fitted(model)
    schema = _schema(model)
    ensemble = _booster(model, schema) if "Boosting" in family else _forest(model, schema)
    return Converted(
        ensemble, schema, getattr(model, "classes_", None), _FAMILIES.get(family, "boosting")
    )


def _schema(model: Any) -> Schema:
    names = getattr(model, "feature_names_in_", default_names(model.n_features_in_))
    columns = [Column(str(name)) for name in names]
    if getattr(model, "is_categorical_", None) is not None:
        encoder = model._preprocessor.transformers_[0][1]
        listed = zip(np.flatnonzero(model.is_categorical_), encoder.categories_, strict=True)
        for index, levels in listed:
            columns[index] = category_column(columns[index].name, levels[levels == levels])
    return Schema(tuple(columns), hasattr(model, "feature_names_in_"))


def _forest(model: Any, schema: Schema) -> Ensemble:
    members = getattr(model, "estimators_", [model])
    criterion = _CRITERIA.get(model.criterion, model.criterion)
    if not isinstance(criterion, str):
        raise ConversionError(f"a model with the criterion {type(criterion).__name__}")
    sizes = tuple(np.atleast_1d(getattr(model, "n_classes_", [])).tolist())
    # Medians, and values that a constraint has clipped, do not determine the gains.
    keep_gain = criterion == "absolute_error" or model.monotonic_cst is not None
    n_levels = schema.n_levels
    cells = sum(n_levels[m.tree_.feature[m.tree_.feature >= 0]].sum() for m in members)
    if cells > MAX_SET_CELLS:
        raise ConversionError(
            f"a model whose category splits span more than {MAX_SET_CELLS:,} levels in all"
        )
    trees = join_trees(
        _tree(member.tree_, n_levels, keep_gain, keep_gain or not sizes, round=number)
        for number, member in enumerate(members)
    )
    base_score = np.zeros(trees.values.shape[1])
    return Ensemble(trees, len(n_levels), base_score, "mean", "identity", criterion, sizes)


def _isolation_forest(model: Any) -> Converted:
    check_is_fitted(model)
    schema, parts = _schema(model), []
    for number, (member, drawn) in enumerate(
        zip(model.estimators_, model.estimators_features_, strict=True)
    ):
        # A tree numbers only its own columns, unless it has them all.
        columns = drawn if len(drawn) < schema.width else np.arange(schema.width)
        tree, source = _tree(member.tree_, schema.n_levels, True, False, round=number), member.tree_
        is_leaf = (
            source.children_left < 0
        )  # Its nodes are in preorder, so leaves are left to right.
        depth, n_rows = source.compute_node_depths()[is_leaf] - 1, source.n_node_samples[is_leaf]
        parts.append(
            tree._replace(
                column=columns[tree.column].astype(np.int32),
                gain=np.ones(len(tree.column)),
                leaf_value=np.arange(len(depth), dtype=np.int32),
                values=score_terms(depth, n_rows, model.max_samples_)[:, None],
            )
        )
    threshold = 1e-12 - model.offset_
    ensemble = isolation_ensemble(join_trees(parts), schema.width, threshold)
    records = {"offset_": -float(threshold), "max_samples_": int(model.max_samples_)}
    return Converted(ensemble, schema, None, "isolation", "anomaly", records)


def _hashed_left(seed: int, n_levels: int) -> Array:
    """Extra trees send a category left by the lowest bit of its lowbias32 hash."""
    bits = np.arange(n_levels, dtype=np.uint32) ^ np.uint32(seed)
    for shift, factor in [(16, 0x7FEB352D), (15, 0x846CA68B), (16, 1)]:
        bits = (bits ^ (bits >> np.uint32(shift))) * np.uint32(factor)
    return bits % 2 == 1


def _category_set(node: Any, n_levels: int) -> Array:
    if node["split_kind"] == _BITSET_SPLIT:
        goes_left = bits_of(node["left_cat_bitset"])[:n_levels]
    elif node["split_kind"] == _HASH_SPLIT:
        goes_left = _hashed_left(node["left_cat_bitset"][0], n_levels)
    else:
        goes_left = np.arange(n_levels) <= node["threshold"]
    return np.flatnonzero(goes_left != node["missing_go_to_left"])


def _tree(
    tree: Any, n_levels: Array, keep_gain: bool, keep_impurity: bool, **placement: Any
) -> Trees:
    left, right, feature = tree.children_left, tree.children_right, tree.feature
    total = tree.impurity * tree.weighted_n_node_samples
    nodes = tree.__getstate__()["nodes"]
    on_categories = np.flatnonzero((left >= 0) & (n_levels[feature.clip(0)] > 0)).tolist()
    return trees_from_nodes(
        left,
        right,
        feature,
        float32_thresholds(tree.threshold),
        tree.value[:, np.arange(tree.max_n_classes) < tree.n_classes[:, None]],
        missing_go_to_left=tree.missing_go_to_left,
        weighted_n_node_samples=tree.weighted_n_node_samples,
        n_node_samples=tree.n_node_samples,
        impurity=tree.impurity if keep_impurity else None,
        gain=total - total[left] - total[right] if keep_gain else None,
        category_sets={n: _category_set(nodes[n], n_levels[feature[n]]) for n in on_categories},
        **placement,
    )


def _histogram_tree(predictor: Any, n_levels: Array, order: Array, **placement: Any) -> Trees:
    nodes = predictor.nodes
    feature, is_split = order[nodes["feature_idx"]], nodes["is_leaf"] == 0
    category_sets = {}
    for number in np.flatnonzero(is_split & (nodes["is_categorical"] != 0)).tolist():
        goes_left = bits_of(predictor.raw_left_cat_bitsets[nodes["bitset_idx"][number]])
        opposite = goes_left[: n_levels[feature[number]]] != nodes["missing_go_to_left"][number]
        category_sets[number] = np.flatnonzero(opposite)
    return trees_from_nodes(
        np.where(is_split, nodes["left"].astype(np.int64), -1),
        nodes["right"],
        feature,
        nodes["num_threshold"],
        nodes["value"],
        missing_go_to_left=nodes["missing_go_to_left"],
        weighted_n_node_samples=nodes["count"],
        n_node_samples=nodes["count"],
        gain=nodes["gain"],
        category_sets=category_sets,
        **placement,
    )


def _initial_score(model: Any) -> Floats:
    start = model.init_
    is_dummy = isinstance(start, DummyRegressor | DummyClassifier)
    if start != "zero" and not (is_dummy and start.strategy != "stratified"):
        raise ConversionError(f"a model with init={start!r}: its first guess is not a constant")
    return model._raw_predict_init(np.zeros((1, model.n_features_in_)))


def _booster(model: Any, schema: Schema) -> Ensemble:
    link_name, n_levels = type(model._loss.link).__name__, schema.n_levels
    if link_name not in _LINKS:
        raise ConversionError(f"a model with the link {link_name}")
    link, factor = _LINKS[link_name]
    if len(getattr(model, "classes_", [0, 1])) < 2:
        raise ConversionError("a booster that was fitted on one class")
    if hasattr(model, "_predictors"):
        base_score = model._baseline_prediction
        # These trees number the category columns first.
        order = np.argsort([not column.is_coded for column in schema.columns], kind="stable")
        parts = (
            _histogram_tree(tree, n_levels, order, weight=factor, output=output, round=number)
            for number, trees in enumerate(model._predictors)
            for output, tree in enumerate(trees)
        )
    else:
        base_score, weight = _initial_score(model), factor * model.learning_rate
        parts = (
            _tree(member.tree_, n_levels, True, False, weight=weight, output=output, round=number)
            for (number, output), member in np.ndenumerate(model.estimators_)
        )
    base_score = factor * base_score.ravel()
    return Ensemble(join_trees(parts), len(n_levels), base_score, link=link, margin_unit=1 / factor)
