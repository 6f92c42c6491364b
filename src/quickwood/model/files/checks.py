"""Checks that the parts of a fitted model agree, before it is saved and after it is read."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from quickwood.data.schema import refuse_repeated
from quickwood.model.ensemble import Ensemble
from quickwood.model.files.container import require
from quickwood.model.files.ensemble import check_ensemble, within
from quickwood.model.fitted import (
    Average,
    Combination,
    FittedModel,
    Foreign,
    SampleAverage,
    Stack,
    WeightedRounds,
)
from quickwood.model.leaf_curves import LeafCurves
from quickwood.model.tasks import DISTRIBUTIONS
from quickwood.runtime.threads import thread_count


def require_numbers(name: str, values: Any, shape: tuple[int, ...], kinds: str = "f") -> None:
    """Refuse all but finite numbers of this shape, and of one of these kinds of dtype."""
    array = np.asarray(values)
    is_valid = array.shape == shape and array.dtype.kind in kinds and within(array)
    require(is_valid, f"{name} does not match the rest of the model")


def _class_counts(model: FittedModel) -> tuple[int, ...]:
    require(model.task.has_classes == bool(model.classes), "only classifiers have classes")
    require(
        all(isinstance(one, np.ndarray) and one.ndim == 1 and len(one) for one in model.classes),
        "the classes are not a list of labels",
    )
    return tuple(map(len, model.classes))


def _check_quantiles(model: FittedModel) -> None:
    """The stored targets are checked by `checked_lookup`, before a kernel reads them."""
    records = model.records
    require(not model.ensemble.derived, "a forest has no derived columns")
    require(len(records["leaf_targets_"]) == 4, "leaf_targets_ is incomplete")
    if records.keys() & {"quantile_levels_", "quantile_shifts_", "target_range_"}:
        require_numbers("target_range_", records["target_range_"], (2,))
        for name in ("quantile_levels_", "quantile_shifts_"):
            require_numbers(name, records[name], (max(len(records["quantile_levels_"]), 2),))
            require(within(np.diff(records[name]), 0), f"{name} is out of order")
        require(within(records["quantile_levels_"], 0, 1), "a quantile's level is out of range")


def _check_baseline(model: FittedModel) -> None:
    """Check what a booster's survival curves are made from."""
    records = model.records
    if "baseline_hazard_" in records:
        for name in ("event_times_", "baseline_hazard_"):
            require_numbers(name, records[name], (len(records["event_times_"]),))
            require(within(np.diff(records[name], prepend=0), 0), f"{name} is out of order")
    if "distribution_" in records:
        require(records["distribution_"] in DISTRIBUTIONS, "the distribution is not known")
        require_numbers("scale_", records["scale_"], ())
        require(records["scale_"] > 0, "scale_ is not above 0")


def _check_quantile_trees(model: FittedModel) -> None:
    records = model.records
    trees, levels = records["quantile_trees_"], records["quantile_levels_"]
    check_ensemble(trees, np.pad(model.schema.n_levels, (0, 1)))
    require(
        (model.task.name, model.n_targets) == ("regression", 1)
        and (trees.combiner, trees.link) == ("sum", "identity")
        and not (trees.derived or trees.has_offsets or model.ensemble.needs_offset)
        and isinstance(records["has_any_level_"], bool),
        "quantile_trees_ does not match the rest of the model",
    )
    for name in ("quantile_levels_", "quantile_places_", "quantile_shifts_"):
        require_numbers(name, records[name], (max(len(levels), 1),))
    require_numbers("quantile_slopes_", records["quantile_slopes_"], (trees.n_outputs,))
    require_numbers("target_range_", records["target_range_"], (2,))
    require(
        within(levels, 0, 1)
        and (np.diff(levels) > 0).all()
        and within(records["quantile_places_"], 0, trees.n_outputs - 1),
        "a quantile's level is out of range or out of order",
    )


def _check_leaf_curves(model: FittedModel) -> None:
    """Check the curves in a survival forest's leaves, which its kernel trusts."""
    times, curves = model.records["event_times_"], LeafCurves(*model.records["leaf_curves_"])
    require_numbers("event_times_", times, (len(times),))
    require(within(np.diff(times, prepend=0), 0), "event_times_ is out of order")
    require_numbers("leaf_curves_", curves.n_steps, model.ensemble.trees.leaf_rows.shape, "i")
    require(within(curves.n_steps, 0, len(times)), "a leaf's number of steps is out of range")
    shape = (int(curves.n_steps.sum(dtype=np.int64)),)
    require_numbers("leaf_curves_", curves.step_time, shape, "i")
    require_numbers("leaf_curves_", curves.step_drop, shape)
    require(
        within(curves.step_time, 0, len(times) - 1) and within(curves.step_drop, 0, 1),
        "a step of a leaf's curve is out of range",
    )


def _check_trees(model: FittedModel, ensemble: Ensemble) -> None:
    counts = _class_counts(model)
    check_ensemble(ensemble, model.schema.n_levels)
    n_classes = ensemble.n_outputs
    if ensemble.link == "logistic":
        require(
            counts == (2,) * n_classes or n_classes == 1, "a logistic link has one output a label"
        )
        n_classes *= 2
    require(
        ensemble.link in model.task.links
        and ensemble.output_sizes in ((), counts)
        and (not counts or sum(counts) == n_classes),
        "the classes do not match the trees",
    )
    if (signs := model.records.get("monotonic_signs_")) is not None:
        require_numbers("monotonic_signs_", signs, (ensemble.n_columns,), "i")
    if "quantile_trees_" in model.records:
        _check_quantile_trees(model)
    elif model.has_quantiles:
        _check_quantiles(model)
    if model.task.name == "anomaly":
        require_numbers("offset_", model.records["offset_"], ())
    if model.task.name in ("ranking", "survival", "anomaly"):
        require(ensemble.n_outputs == 1, "it has more than one score for a row")
        _check_baseline(model)
    if "leaf_curves_" in model.records:
        _check_leaf_curves(model)


def _width(model: FittedModel) -> int:
    """The number of columns that it takes."""
    if isinstance(model.body, Foreign):
        return model.body.estimator.n_features_in_
    return _width(model.members[0]) if model.own_schema is None else len(model.schema.columns)


def _names(model: FittedModel) -> Sequence[str] | None:
    schema = model.own_schema
    return schema.names if schema is not None and schema.has_names else None


def _check_members(model: FittedModel, body: Combination) -> None:
    require(isinstance(body.members, list) and body.members, "it has no members")
    require(len(_class_counts(model)) <= 1, "a combination of classifiers has one target")
    drawn = body.columns if isinstance(body, SampleAverage) else [None] * len(body.members)
    for member, columns in zip(body.members, drawn, strict=True):
        check_model(member)
        wanted, given, width = _names(member), _names(model), _width(model)
        if columns is not None:
            require_numbers("a member's columns", columns, (len(columns),), "iu")
            require(within(np.asarray(columns), 0, width - 1), "a member's column does not exist")
            given, width = given and [given[column] for column in columns], len(columns)
        agree = set(wanted) <= set(given) if wanted and given else _width(member) == width
        require(agree, "a member takes other columns than it is given")
        if not isinstance(body, Stack):
            require(member.task == model.task, "a member has another task than the model")


def _check_stack(model: FittedModel, body: Stack) -> None:
    widths, counts = [], _class_counts(model)
    for member, method in zip(body.members, body.methods, strict=True):
        n_classes = sum(_class_counts(member))
        require(
            method == "predict" or (n_classes and method in ("predict_proba", "decision_function")),
            "a member lacks the method that stacking calls",
        )
        widths.append(1 if method == "predict" or n_classes == 2 else n_classes)
    require(list(body.widths) == widths, "the widths do not match the members")
    require(isinstance(body.passthrough, bool | np.bool_), "passthrough is not true or false")
    final, n_inputs = body.final, sum(widths) + body.passthrough * _width(model)
    require(
        _width(final) == n_inputs and _class_counts(final) == counts,
        "the final estimator does not match the members",
    )
    if counts:
        is_numbered = np.array_equal(final.classes[0], np.arange(*counts))
        require(is_numbered and final.classes[0].dtype.kind in "iu", "its classes are not numbered")
    if not isinstance(final.body, Foreign):
        check_model(final)
        return
    linear, rows = final.body.estimator, tuple(1 if count == 2 else count for count in counts)
    require(hasattr(linear, "predict_proba") == bool(counts), "only classifiers have classes")
    require_numbers("coef_", linear.coef_, (*rows, n_inputs))
    require_numbers("intercept_", linear.intercept_, rows)


def check_model(model: FittedModel) -> None:
    """Raise one of the `MALFORMED` errors unless the model is fit to predict."""
    body = model.body
    require(not isinstance(body, Foreign), "a member is not one of Quickwood's estimators")
    if model.n_jobs is not None:
        require(isinstance(model.n_jobs, int | np.integer), "the parameter n_jobs is not a count")
        thread_count(model.n_jobs)
    if names := _names(model):
        refuse_repeated(list(names))
    if isinstance(body, Ensemble):
        _check_trees(model, body)
    elif isinstance(body, Combination):
        _check_members(model, body)
    if isinstance(body, Stack):
        _check_stack(model, body)
    if isinstance(body, Average):
        counts = _class_counts(model)
        require(all(_class_counts(one) == counts for one in body.members), "the members differ")
        require(body.is_vote in (False, bool(counts)), "only classifiers vote")
    if isinstance(body, Average | WeightedRounds) and body.weights is not None:
        require_numbers("weights", body.weights, (len(body.members),), "fiub")
        require(np.sum(body.weights) != 0, "the weights add up to 0")
