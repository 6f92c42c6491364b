"""LightGBM's text models."""

import json
import re
from typing import Any

import numpy as np

from quickwood.data.schema import Column, default_names
from quickwood.model.convert.common import (
    ConversionError,
    Converted,
    bits_of,
    category_column,
    frame_categories,
)
from quickwood.model.convert.schema import LOST_OWNERS, ForeignSchema, code_column, unlisted_codes
from quickwood.model.ensemble import Ensemble, Link
from quickwood.model.nodes import trees_from_nodes
from quickwood.model.trees import Trees, join_trees
from quickwood.runtime.arrays import Array

_OBJECTIVES: dict[Link, str] = {
    "identity": "regression regression_l1 huber fair quantile mape lambdarank rank_xendcg custom",
    "logistic": "binary cross_entropy",
    "softmax": "multiclass",
    "exp": "poisson gamma tweedie",
}
_LINKS = {name: link for link, names in _OBJECTIVES.items() for name in names.split()}
# A split's `decision_type` is these two bits, then what it counts as missing.
_CATEGORICAL, _DEFAULT_LEFT = 1, 2
_NOTHING_MISSING, _ZERO_MISSING = 0, 1
_NEAR_ZERO = float(np.float32(1e-35))  # LightGBM reads values no larger than this as zero.


def from_lightgbm(model: Any, X: Any) -> Converted:
    """A `Booster`, or one of the scikit-learn wrappers."""
    if not hasattr(model, "fit"):
        return from_lightgbm_text(model.model_to_string(), X)  # Up to the best iteration.
    converted = from_lightgbm(model.booster_, X)
    classes, link = getattr(model, "classes_", None), converted.ensemble.link
    if link != "softmax" if classes is None else link in ("logistic", "softmax"):
        # With one class in the labels, LightGBM still gives two probabilities.
        if classes is not None and len(classes) < 2:
            raise ConversionError("an LGBMClassifier that was fitted on one class")
        return converted._replace(classes=classes)
    raise ConversionError(f"an {type(model).__name__} with the objective {model.objective_}")


def _fields(block: str) -> dict[str, str]:
    return dict(re.findall(r"^(\w+)=(.*)", block, re.MULTILINE))


def _numbers(tree: dict[str, str], name: str, dtype: type = np.int64) -> Array:
    return np.array(tree.get(name, "").split(), dtype)


def from_lightgbm_text(text: str, X: Any) -> Converted:
    body, ending, footer = text.replace("\r\n", "\n").partition("\nend of trees\n")
    if not ending:
        raise ConversionError("this LightGBM model: its text is cut short")
    head, *blocks = body.split("\nTree=")
    header, trees = _fields(head), list(map(_fields, blocks))
    objective, *options = header.get("objective", "custom").split()
    if objective not in _LINKS or "sqrt" in options:
        raise ConversionError(f"a LightGBM model with the objective {header['objective']}")
    n_outputs = int(header["num_tree_per_iteration"])
    weight = float(dict(option.split(":") for option in options).get("sigmoid", 1))
    if "\naverage_output\n" in head:
        weight /= len(trees) // n_outputs
    schema = _schema(header, footer, X)
    parts = [
        _tree(tree, weight=weight, output=number % n_outputs, round=number // n_outputs)
        for number, tree in enumerate(trees)
    ]
    return Converted(
        Ensemble(
            join_trees(parts),
            len(schema.columns),
            np.zeros(n_outputs),
            link=_LINKS[objective],
            margin_unit=1 / weight,
        ),
        schema,
        np.arange(max(2, n_outputs)) if objective in ("binary", "multiclass") else None,
        task="ranking" if objective in ("lambdarank", "rank_xendcg") else None,
    )


def _sets_going_left(tree: dict[str, str]) -> dict[int, Array]:
    bounds, words = _numbers(tree, "cat_boundaries"), _numbers(tree, "cat_threshold")
    nodes = np.flatnonzero(_numbers(tree, "decision_type") & _CATEGORICAL)
    sets = _numbers(tree, "threshold", np.float64)[nodes].astype(np.int64)
    return {
        int(node): np.flatnonzero(bits_of(words[bounds[number] : bounds[number + 1]]))
        for node, number in zip(nodes, sets, strict=True)
    }


def _has_rival(
    categories: dict[int, list[Any]], highest: dict[int, int], infos: list[str], is_strict: bool
) -> bool:
    """Whether a list could belong to another column than in `categories`, and change predictions.

    The declared columns need not be the frame's categorical ones: one may hold plain integers,
    while an ordered categorical counts as a number column of its codes. A misplaced list of text
    needs no care here, as its true column is refused at the first prediction.

    Any column of 0 and 1 could be a categorical that used only its first levels. Unless
    `is_strict`, such a rival does not count where the values to predict can expose it.
    """

    def could_own(index: int, owner: int) -> bool:
        levels, info = categories[owner], infos[index]
        if any(isinstance(level, str) for level in levels):
            return index == owner
        if index in highest:
            return highest[index] < len(levels)
        low, high = (0.0, 0.0) if info == "none" else map(float, info.strip("[]").split(":"))
        if not (low.is_integer() and high.is_integer() and 0 <= low <= high < len(levels)):
            return False
        if is_strict or index in categories or not unlisted_codes(levels):
            return True
        return info != "none" and (high == len(levels) - 1 or highest.get(owner) != len(levels) - 1)

    # Lists and columns are in the same order, so the earliest and latest matches bound all others.
    for step in (1, -1):
        columns = iter(range(len(infos))[::step])
        for owner in list(categories)[::step]:
            found = next(index for index in columns if could_own(index, owner))
            if found != owner and categories[owner] != list(range(len(categories[owner]))):
                return True
    return False


def _schema(header: dict[str, str], footer: str, X: Any) -> ForeignSchema:
    names = header["feature_names"].split(" ")
    has_names = names != [f"Column_{index}" for index in range(len(names))]
    names = names if has_names else default_names(len(names))
    # A column's info is "[lowest:highest]", its category codes, or "none" if it is never used.
    infos = header["feature_infos"].split()
    highest = {
        index: max(map(int, info.split(":")))
        for index, info in enumerate(infos)
        if info != "none" and not info.startswith("[")
    }
    found = re.search(r"^pandas_categorical:(.*)", footer, re.MULTILINE)
    lists = (found and json.loads(found[1])) or []
    # The model lists a frame's categories, but not which columns they belong to.
    declared = re.search(r"^\[categorical_feature: ([\d,]+)\]", footer, re.MULTILINE)
    owners = sorted(set(map(int, declared[1].split(","))) if declared else highest)
    if X is not None:
        owners = list(frame_categories(X, len(names)))
    categories = dict(zip(owners, lists, strict=False))
    fits = all(highest.get(index, -1) < len(levels) for index, levels in categories.items())
    is_known = len(owners) == len(lists) and fits
    if lists and (not is_known or (X is None and _has_rival(categories, highest, infos, False))):
        raise ConversionError(f"this LightGBM model: {LOST_OWNERS}")
    columns = list(map(Column, names))
    for index, code in highest.items():
        if index not in categories:
            columns[index] = code_column(names[index], code)
    for index, levels in categories.items():
        is_ordered = infos[index].startswith("[")
        kept = [] if infos[index] == "none" else levels
        columns[index] = category_column(
            names[index], kept, "ordered" if is_ordered else "category"
        )
    is_guess = X is None and _has_rival(categories, highest, infos, True)
    return ForeignSchema(
        tuple(columns), has_names, spaces_are_underscores=True, has_guessed_categories=is_guess
    )


def _tree(tree: dict[str, str], **placement: Any) -> Trees:
    if tree.get("is_linear") == "1":
        raise ConversionError("a LightGBM model with linear_tree")
    leaf_values, decision = (
        _numbers(tree, "leaf_value", np.float64),
        _numbers(tree, "decision_type"),
    )
    n_splits = len(decision)

    def of_splits(array: Array, at_leaves: int = 0) -> Array:
        return np.append(array, np.full(n_splits + 1, at_leaves))

    def of_leaves(array: Array) -> Array:
        return np.append(np.zeros(n_splits), array)

    def children(name: str) -> Array:
        child = _numbers(tree, name)
        return of_splits(np.where(child < 0, n_splits + ~child, child), -1)

    threshold = _numbers(tree, "threshold", np.float64)
    is_numeric, default_left = decision & _CATEGORICAL == 0, decision & _DEFAULT_LEFT != 0
    zero_left = threshold >= 0
    if (is_numeric & (decision >> 2 == _ZERO_MISSING) & (default_left != zero_left)).any():
        raise ConversionError("a LightGBM model with zero_as_missing")
    around_zero = np.where(zero_left, _NEAR_ZERO, np.nextafter(-_NEAR_ZERO, -1))
    missing_left = np.where(decision >> 2 == _NOTHING_MISSING, zero_left, default_left)
    # LightGBM's own SHAP values take row counts as covers.
    counts = of_leaves(_numbers(tree, "leaf_count") if n_splits else np.ones(1))
    return trees_from_nodes(
        children("left_child"),
        children("right_child"),
        of_splits(_numbers(tree, "split_feature")),
        of_splits(np.where(np.abs(threshold) <= _NEAR_ZERO, around_zero, threshold)),
        of_leaves(leaf_values),
        missing_go_to_left=of_splits(missing_left & is_numeric),
        weighted_n_node_samples=counts,
        n_node_samples=counts,
        gain=of_splits(_numbers(tree, "split_gain", np.float64)),
        category_sets=_sets_going_left(tree),
        **placement,
    )
