"""Checks that the parts of a fitted estimator agree, before it is saved and after it is loaded.

They import no family, so that a model's file costs only its own imports.
"""

from typing import Any

import numpy as np

from quickwood.data.limits import MAX_ROWS
from quickwood.data.schema import refuse_repeated
from quickwood.estimators.fitted import TableModel
from quickwood.grow.bags import stored_bags
from quickwood.model.files.container import require
from quickwood.model.files.ensemble import check_ensemble, within
from quickwood.model.files.values import NotSaved
from quickwood.predict.quantiles import LeafTargets, checked_lookup
from quickwood.runtime.threads import thread_count


def _is(model: Any, *families: str) -> bool:
    """A file holds no subclass, so a class's name tells its family and its task."""
    return type(model).__name__.startswith(families)


def _is_classifier(model: Any) -> bool:
    return type(model).__name__.endswith(("Classifier", "LogisticRegression"))


def _require_numbers(model: Any, name: str, shape: tuple[int, ...], kinds: str = "f") -> None:
    array = np.asarray(getattr(model, name))
    is_valid = array.shape == shape and array.dtype.kind in kinds and within(array)
    require(is_valid, f"{name} does not match the rest of the model")


def _class_counts(model: Any) -> tuple[int, ...]:
    require(_is_classifier(model) == ("classes_" in vars(model)), "only classifiers have classes")
    classes = vars(model).get("classes_", [])
    listed = classes if isinstance(classes, list) else [classes]
    require(
        all(isinstance(one, np.ndarray) and one.ndim == 1 and len(one) for one in listed),
        "the classes are not a list of labels",
    )
    return tuple(map(len, listed))


def _check_parameters(model: Any) -> None:
    if not model._is_plain:
        from sklearn.utils._param_validation import validate_parameter_constraints

        checked = model._unfitted_engine() if _is(model, "Voting", "Stacking") else model
        given = {k: v for k, v in checked.get_params(False).items() if not isinstance(v, NotSaved)}
        validate_parameter_constraints(checked._parameter_constraints, given, type(model).__name__)
    if getattr(model, "n_jobs", None) is not None:
        thread_count(model.n_jobs)


def _check_quantiles(model: Any) -> None:
    state = vars(model)
    checked_lookup(model.ensemble_, LeafTargets(*state["leaf_targets_"]))
    require(not model.ensemble_.derived, "a forest has no derived columns")
    if state.keys() & {"quantile_levels_", "quantile_shifts_", "target_range_"}:
        _require_numbers(model, "target_range_", (2,))
        for name in ("quantile_levels_", "quantile_shifts_"):
            _require_numbers(model, name, (max(len(model.quantile_levels_), 2),))
            require(within(np.diff(state[name]), 0), f"{name} is out of order")
        require(within(model.quantile_levels_, 0, 1), "a quantile's level is out of range")


def _check_trees(model: Any) -> None:
    ensemble, counts = model.ensemble_, _class_counts(model)
    check_ensemble(ensemble, model.schema_.n_levels)
    if _is_classifier(model):
        n_classes = 2 if ensemble.link == "logistic" else ensemble.n_outputs
        agree = sum(counts) == n_classes and ensemble.link != "exp"
    else:
        agree = ensemble.link != "softmax"
    require(agree and ensemble.output_sizes in ((), counts), "the classes do not match the trees")
    require(not _is(model, "DecisionTree") or ensemble.n_trees == 1, "it is not one tree")
    if _is(model, "GradientBoosting"):
        require(
            within(ensemble.trees.round, 0, ensemble.n_trees - 1), "it has more rounds than trees"
        )
    if "monotonic_signs_" in vars(model):
        _require_numbers(model, "monotonic_signs_", (ensemble.n_columns,), "i")
    if "leaf_targets_" in vars(model):
        _check_quantiles(model)
    if _is(model, "AdaBoost") and counts:
        _require_numbers(model, "leaf_shares_", (len(ensemble.trees.leaf_value), *counts))
        require(model.leaf_shares_.dtype == np.float64, "leaf_shares_ has the wrong type")


def _check_bags(model: Any) -> None:
    bags = stored_bags(vars(model))
    require(
        all(isinstance(size, int) and 0 <= size <= MAX_ROWS for size in bags.sizes)
        and bags.n_drawn_columns <= bags.n_columns == model.schema_.width,
        "the bags do not match the table",
    )
    if "kept_rows_" in vars(model):
        _require_numbers(model, "kept_rows_", (bags.n_rows,), "iu")
    n_originals = bags.n_rows
    if bags.originals is not None:
        _require_numbers(model, "bag_originals_", (bags.n_rows,), "i")
        require(within(bags.originals, 0, bags.n_rows - 1), "a row's original does not exist")
        n_originals = int(bags.originals.max()) + 1
    if bags.chances is not None:
        _require_numbers(model, "bag_chances_", (n_originals,))
        require(n_originals and within(bags.chances, 0, n_originals), "a chance is out of range")


def _names(model: Any) -> list[str | None]:
    return list(getattr(model, "feature_names_in_", [None] * model.n_features_in_))


def _check_members(model: Any, members: list[Any], drawn: list[Any]) -> None:
    """`drawn` has each member's columns, or None for all."""
    require(isinstance(members, list) and members, "it has no members")
    for member, columns in zip(members, drawn, strict=True):
        check_model(member)
        names, given = _names(member), _names(model)
        given = given if columns is None else [given[column] for column in columns]
        by_name = None not in (*names[:1], *given[:1])
        agree = set(names) <= set(given) if by_name else len(names) == len(given)
        require(agree, "a member takes other columns than it is given")
        if _is_classifier(model) and not _is(model, "Stacking"):
            require(_is_classifier(member), "a classifier's member is not a classifier")


def _check_wrapped_members(model: Any) -> None:
    _class_counts(model)
    require(_is(model, "AdaBoost", "Bagging"), "only bagging and AdaBoost have members_")
    drawn = model.columns_ if _is(model, "Bagging") else [None] * len(model.members_)
    _check_members(model, model.members_, drawn)


def _check_committee(model: Any) -> None:
    members, counts = model.estimators_, _class_counts(model)
    require(len(counts) == _is_classifier(model), "a committee has one target")
    _check_members(model, members, [None] * len(members))
    named = model._members()
    require(sum(member != "drop" for _, member in named) == len(members), "a member has no name")
    if _is(model, "Stacking"):
        _check_stacking(model, counts)
        return
    require(all(_class_counts(member) == counts for member in members), "the members differ")
    if model.weights is not None:
        _require_numbers(model, "weights", (len(named),), "fiub")


def _check_stacking(model: Any, counts: tuple[int, ...]) -> None:
    widths = []
    for member, method in zip(model.estimators_, model.stack_method_, strict=True):
        require(
            method in ("predict", "predict_proba", "decision_function") and hasattr(member, method),
            "a member lacks the method that stacking calls",
        )
        n_classes = sum(_class_counts(member))
        widths.append(1 if method == "predict" or n_classes == 2 else n_classes)
    require(list(model.member_widths_) == widths, "member_widths_ does not match the members")
    final, n_inputs = model.final_estimator_, sum(widths) + model.passthrough * model.n_features_in_
    require(
        final.n_features_in_ == n_inputs and _class_counts(final) == counts,
        "the final estimator does not match the members",
    )
    if counts:
        require(np.array_equal(final.classes_, np.arange(*counts)), "its classes are not numbered")
    if isinstance(final, TableModel):
        check_model(final)
        return
    rows = tuple(1 if count == 2 else count for count in counts)
    _require_numbers(final, "coef_", (*rows, n_inputs))
    _require_numbers(final, "intercept_", rows)


def check_model(model: Any) -> None:
    """Raises one of the `MALFORMED` errors unless the model is fit to predict and explain."""
    require(isinstance(model, TableModel), "a member is not one of Quickwood's estimators")
    state = vars(model)
    _check_parameters(model)
    if "schema_" in state and model.schema_.has_names:
        refuse_repeated(list(model.schema_.names))
    if _is(model, "Voting", "Stacking"):
        require("ensemble_" not in state, "a committee has no trees of its own")
        _check_committee(model)
    elif "members_" in state:
        require("ensemble_" not in state, "it has both trees and members")
        _check_wrapped_members(model)
    else:
        _check_trees(model)
    if "bags_" in state:
        _check_bags(model)
    if _is(model, "AdaBoost"):
        n_rounds = len(model.estimator_weights_)
        n_members = len(model.members_) if "members_" in state else model.ensemble_.n_trees
        require(n_rounds >= n_members, "a round has no weight")
        _require_numbers(model, "estimator_weights_", (n_rounds,))
