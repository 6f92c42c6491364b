"""One target of a booster that has several, as a model of its own."""

import dataclasses

import numpy as np

from quickwood.model.ensemble import Ensemble
from quickwood.model.fitted import FittedModel
from quickwood.model.trees import reorder_trees

_LISTED_BY_TARGET = ("offset_column", "class_weight")


def _one_output(ensemble: Ensemble, output: int) -> Ensemble:
    trees = ensemble.trees
    if trees.values.shape[1] > 1:
        trees = trees._replace(values=np.ascontiguousarray(trees.values[:, [output]]))
    else:
        trees = reorder_trees(trees, np.flatnonzero(trees.output == output))
    offsets = [one._replace(output=0) for one in ensemble.offset_columns if one.output == output]
    return dataclasses.replace(
        ensemble,
        trees=trees._replace(output=np.zeros_like(trees.output)),
        base_score=ensemble.base_score[[output]],
        offset_columns=tuple(offsets),
    )


def is_booster(model: FittedModel) -> bool:
    return model.has_trees and model.ensemble.combiner == "sum"


def target_model(model: FittedModel, number: int) -> FittedModel:
    """The booster that predicts just this one of the model's targets, and exactly as it does."""
    if not isinstance(number, int | np.integer) or not 0 <= number < model.n_targets:
        raise ValueError(f"target must be from 0 to {model.n_targets - 1}, not {number!r}")
    if model.n_targets == 1:
        return model
    parameters, records = dict(model.recipe.parameters), dict(model.records)
    for name in _LISTED_BY_TARGET:
        if isinstance(parameters.get(name), list | tuple):
            parameters[name] = parameters[name][number]
    if isinstance(names := model.metadata.get("target"), list):
        records["metadata_"] = {**model.metadata, "target": names[number]}
    return model.replace(
        body=_one_output(model.ensemble, number),
        classes=model.classes[number : number + 1],
        recipe=dataclasses.replace(model.recipe, parameters=parameters),
        records=records,
    )
