"""What a booster's targets may be beyond one number or class: several, soft, or with quantiles."""

from collections.abc import Callable
from typing import Any

import numpy as np

from quickwood.data.labels import refuse_rows
from quickwood.data.training import TrainingTable
from quickwood.objectives.objective import Objective
from quickwood.objectives.registry import row_losses
from quickwood.objectives.several import Several
from quickwood.runtime.arrays import Array, Floats

_MOST_LEVELS = 1000


def _dispersion(loss: Objective, targets: Floats, weights: Floats) -> float:
    """How large this target's loss is before any tree, so that no target's unit drowns the rest."""
    if loss.link == "logistic":
        return 1.0
    if loss.link == "exp":
        mean = np.average(targets, weights=weights) or 1.0
        variance = np.average((targets / mean - 1) ** 2, weights=weights)
        return float(variance * mean ** (2 - (loss.parameter or 1)))
    scores = np.full((len(targets), 1), loss.best_constant(targets, weights, None)[0])
    return float(np.average(row_losses(loss, targets, scores), weights=weights))


def loss_of_each(table: TrainingTable, make_loss: Callable[[Floats], Objective]) -> Objective:
    """The objective for all the table's targets, given how to make one for a single target."""
    losses = tuple(map(make_loss, np.ascontiguousarray(table.targets.T)))
    if len(losses) == 1:
        return losses[0]
    if losses[0].formula is None:
        raise ValueError("A function as the loss takes one target; fit a model for each")
    return evenly_weighted(losses, table.targets, table.weights)


def evenly_weighted(losses: tuple[Objective, ...], targets: Floats, weights: Floats) -> Several:
    """The sum of a loss for each column of `targets`, in which all start out equally large."""
    unit, sizes = losses[0].unit_for(targets), []
    for loss, own in zip(losses, np.ascontiguousarray(targets.T), strict=True):
        loss.check_targets(own)
        sizes.append(_dispersion(loss.in_units(unit), own / unit, weights))
    shares = tuple(1 / (len(sizes) * size) if size > 1e-300 else 0.0 for size in sizes)
    return Several(losses=losses, loss_weights=shares)


def with_two_classes_each(table: TrainingTable) -> TrainingTable:
    """A table of several labels, in which one that never varies has the others' two classes."""
    classes, targets = list(table.classes), table.targets
    for number, own in enumerate(table.classes):
        pair = next((one for one in table.classes if len(one) == 2 and own[0] in one), None)
        if len(own) == 1 and pair is not None:
            classes[number], targets[:, number] = pair, pair[1] == own[0]
        elif len(own) != 2:
            raise ValueError(
                f"Each of several labels must have two classes, but column {number} of y has "
                f"{len(own)}. Fit a booster for each target, or a forest for all"
            )
    return table._replace(classes=tuple(classes))


def check_soft_labels(table: TrainingTable) -> None:
    is_outside = ((table.targets < 0) | (table.targets > 1)).any(axis=1)
    marks: Array = np.zeros(table.n_given_rows, bool)
    marks[table.given_rows] = is_outside
    refuse_rows(marks, "loss='cross_entropy' takes probabilities, but y is outside 0 to 1")


def read_levels(quantiles: Any) -> Floats | None:
    """The ascending levels that the parameter `quantiles` lists, or None if it is True."""
    if isinstance(quantiles, bool | np.bool_):
        return None
    levels = np.asarray(quantiles)
    if levels.dtype.kind not in "fiu" or levels.ndim != 1 or not 0 < len(levels) <= _MOST_LEVELS:
        raise ValueError(
            f"quantiles must be True or a list of 1 to {_MOST_LEVELS:,} levels, such as "
            f"[0.05, 0.95], not {quantiles!r}"
        )
    if len(outside := levels[~((levels > 0) & (levels < 1))]):
        raise ValueError(
            f"quantiles must lie between 0 and 1, such as 0.95 for 95%, but one is {outside[0]}"
        )
    return np.unique(levels.astype(np.float64))


def check_quantiles(model: Any, objective: Objective, has_offset: bool) -> None:
    """Refuse, before any fitting, bad levels and what they cannot be combined with."""
    read_levels(model.quantiles)
    obstacles = {
        "several targets": objective.n_outputs > 1,
        "warm_start": model.warm_start,
        "a function as the loss": objective.formula is None,
        "device='cuda'": model.device != "cpu",
        "an offset array; use offset_column or exposure_column": has_offset,
    }
    for name, is_asked in obstacles.items():
        if is_asked:
            raise ValueError(f"quantiles cannot be combined with {name}")
