"""Chooses the kind of booster for a loss, on this machine's threads."""

from quickwood.grow.boost.booster import MakeBooster
from quickwood.grow.boost.several import MixBooster, SeparateBooster
from quickwood.grow.boost.threaded import SharedBooster, ThreadBooster
from quickwood.objectives.objective import Objective
from quickwood.objectives.several import Several


def booster_kind(objective: Objective, shares_trees: bool) -> MakeBooster:
    if isinstance(objective, Several):
        return MixBooster if shares_trees else SeparateBooster
    return SharedBooster if shares_trees else ThreadBooster
