"""What the commands do differently for a booster of several targets."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from quickwood.cli.printing import listed
from quickwood.model.fitted import FittedModel
from quickwood.model.targets import is_booster, target_model
from quickwood.runtime.arrays import Array, Floats
from quickwood.selection.metrics import Decision, Scorecard, leading_metric, positive_class
from quickwood.selection.scorecards import MeanScorecard


def has_several_targets(model: FittedModel) -> bool:
    return model.n_targets > 1 and is_booster(model)


def target_names(model: FittedModel) -> list[str]:
    """The targets' names in the training file, or numbered ones for a model fitted in Python."""
    names = model.metadata.get("target")
    if isinstance(names, list) and len(names) == model.n_targets:
        return list(map(str, names))
    return [f"target_{number}" for number in range(model.n_targets)]


def target_number(model: FittedModel, name: str | None) -> int:
    """Which of several targets `--target` names."""
    if name not in (names := target_names(model)):
        raise ValueError(
            f"this model has several targets; pass --target with one of {listed(names)}"
        )
    return names.index(name)


def one_target(model: FittedModel, name: str | None) -> FittedModel:
    """The model itself, or if it has several targets, that of the one which is named."""
    return target_model(model, target_number(model, name)) if has_several_targets(model) else model


def mean_scorecard(model: Any, has_classes: bool, y: Array, weights: Floats) -> MeanScorecard:
    """A card of the mean scores of several targets. `y` has a column of each, as numbers."""
    leading = leading_metric(model, [2] * has_classes)
    cards: Sequence[Scorecard] = [
        Scorecard(leading, 2, Decision(positive_class(own, weights)))
        if has_classes
        else Scorecard(leading)
        for own in np.transpose(y)
    ]
    return MeanScorecard(leading, 2 * has_classes, cards=cards)
