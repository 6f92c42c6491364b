"""Finds rows on which to judge a model that is given its own training table.

A forest has out-of-bag rows, which serve unless the rows are in time order. Otherwise a copy of the
model is fitted on most of the table, and judged on the rest.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from quickwood.data.tables import Table, open_table
from quickwood.data.training import TrainingTable
from quickwood.explain.provenance import Origin, given_targets
from quickwood.explain.subject import Subject, subject_of
from quickwood.runtime.arrays import Ints
from quickwood.selection.splits import VALIDATIONS, plan_task_splits

_FEWEST_ROWS = 40
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.25, 20_000


class Evidence(NamedTuple):
    """A model and the rows that it is judged on."""

    subject: Subject
    data: TrainingTable
    origin: Origin
    held_out: str | None = None  # For a copy of the model: which rows these are, and why.
    is_later: bool = False  # Whether those rows come after the ones that the copy was fitted on.


def _can_be_refitted(subject: Subject) -> bool:
    """Whether the parameters and the table are all that went into the model."""
    if subject.wrapping:
        return not subject.wrapping.is_frozen and _can_be_refitted(subject.core)
    if subject.estimator is None or not subject.has_trees or subject.ensemble.needs_offset:
        return False
    # A converted booster has not kept its source's settings.
    return subject.ensemble.combiner != "sum" or "params_" in subject.model.records


def _refitted(subject: Subject, validation: str, X: Table, y: Any, weights: Any) -> Subject:
    """A quiet copy of the model, fitted on these rows."""
    from sklearn import clone, config_context

    from quickwood.explain.wrappers import weight_argument

    copy = clone(subject.estimator if subject.wrapping else subject.estimator._on_one_machine())
    wanted = {"verbose": 0, "oob_score": False, "device": "cpu", "validation": validation}
    own, changes = subject.core.model.recipe.parameters, {}
    for name, value in copy.get_params(deep=bool(subject.wrapping)).items():
        if (last := name.rpartition("__")[2]) in wanted.keys() & own.keys():
            changes[name] = type(value)(0) if last == "verbose" else wanted[last]
        elif last == "random_state" and value is None:
            changes[name] = 0
    copy.set_params(**changes)
    if not subject.wrapping:
        return dataclasses.replace(subject_of(copy.fit(X, y, weights)), decision=subject.decision)
    with config_context(enable_metadata_routing=False):
        copy.fit(X.source, y, **({} if weights is None else {weight_argument(copy): weights}))
    fitted = subject_of(copy)
    if list(map(len, fitted.classes)) != list(map(len, subject.classes)):
        raise ValueError("The rows lack a class")
    return dataclasses.replace(
        subject, model=fitted.model, estimator=copy, wrapping=fitted.wrapping
    )


def evidence_for(
    subject: Subject, X: Any, data: TrainingTable, origin: Origin, validation: str
) -> Evidence:
    """Rows that are new to the model or to a copy of it; failing that, `data`, which is X."""
    if validation not in VALIDATIONS:
        raise ValueError(f"validation must be 'auto', 'random' or 'latest', not {validation!r}")
    as_given, n_rows = Evidence(subject, data, origin), len(data.targets)
    if origin in ("new", "unknown") or n_rows < _FEWEST_ROWS or not _can_be_refitted(subject):
        return as_given
    if validation == "auto":
        validation = subject.core.model.recipe.parameters.get("validation", "auto")
    splitter = plan_task_splits(subject.model.task.name, data, validation)
    if origin == "out_of_bag" and splitter.kind == "random":
        return as_given
    folds = splitter.folds(1, 0, min(_HELD_OUT_SHARE, _MOST_HELD_OUT / n_rows))
    if not folds or len(folds[0].held_out) < 2:
        return as_given
    table, positions = open_table(X), data.given_rows
    y = given_targets(data)

    def part(rows: Ints) -> tuple[Any, Any, Any]:
        weights = data.weights[rows] if np.ptp(data.weights) else None
        return table.take(positions[rows]), y[rows], weights

    train, held_out = folds[0]
    try:
        copy = _refitted(subject, validation, *part(train))
        unseen = copy.read(*part(held_out))
    except ValueError:  # A file does not keep a custom loss, and a part may lack a class.
        return as_given
    unseen = unseen._replace(kept=positions[held_out], n_given_rows=data.n_given_rows)
    return Evidence(copy, unseen, "new", splitter.describe(), splitter.kind == "latest")
