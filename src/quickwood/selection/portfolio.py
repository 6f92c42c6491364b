"""The variants of a booster that a default fit tries. Their worth lies in how they differ."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from quickwood.features.weighted_sum import MANY_SUMS
from quickwood.grow.boost.extension import KINDS
from quickwood.selection.config import Config
from quickwood.selection.defaults import FEW_ROWS, Request

_FEWEST_LEAVES = 4
_SHALLOW_ROWS = 10_000  # On more, the smallest trees take too many rounds to be worth a trial.
_HALF_LIFE = 0.2
_MOST_DRAWN_WAVES, _DRAWN_AT_ONCE = 12, 4


class Variant(NamedTuple):
    """A change to a `Config` that means the same on a table of any size."""

    changes: Mapping[str, Any] = {}
    leaves: float = 1.0  # Multiplies the leaves of a tree.

    def using(self, *kinds: str) -> "Variant":
        """With just these `KINDS` of derived column."""
        return self._replace(changes={**self.changes, **{kind: kind in kinds for kind in KINDS}})

    def curved(self, share: float, bend: float = 0.0) -> "Variant":
        """Starting from this share of an additive model."""
        return self._replace(changes={**self.changes, "curve_share": share, "curve_bend": bend})

    def applied(self, config: Config, request: Request) -> Config:
        """Whatever the user gave stays as it is."""
        changes = dict(self.changes)
        for kind in changes.keys() & KINDS:
            changes[kind] &= config.derived_columns
        n_rounds: float = config.n_estimators
        if config.max_leaf_nodes and "max_leaf_nodes" not in request.given:
            changes["max_leaf_nodes"] = max(
                _FEWEST_LEAVES, int(config.max_leaf_nodes * self.leaves)
            )
            n_rounds /= max(self.leaves, 1) ** 0.5
        changes = {name: value for name, value in changes.items() if name not in request.given}
        return config.replace(**changes, n_estimators=max(1, int(n_rounds)))


def _greedy(leaves: float = 1.0, **changes: Any) -> Variant:
    return Variant(changes, leaves)


def _smooth(leaves: float = 1.0, **changes: Any) -> Variant:
    """Random cuts vary the trees enough, so each gets all the rows."""
    return Variant({"random_cuts": True, "subsample": 1.0, **changes}, leaves)


_MEANS, _PAIRS, _SUMS = KINDS
_USUAL = _greedy()
_CAUTIOUS = _greedy(0.5, max_features=0.25, subsample=0.6, l2_regularization=3.0)
_PAIRED = _greedy(max_features=0.35).using(*KINDS)
_UNDERIVED = _greedy(max_features=0.3).using().curved(0.3)
_SMOOTH = _smooth().using(_MEANS, _SUMS).curved(0.6)
_DEEP_SMOOTH = _smooth(2.5, min_samples_leaf=2).using(*KINDS)
_FROM_LINES = _smooth(1.5, min_samples_leaf=8).using(_SUMS).curved(1.0)
_NEARLY_ADDITIVE = _smooth(0).using(*KINDS).curved(1.0, 1.0)

# In a wave the slowest come first, so that the threads finish together.
_FOR_FEW_ROWS = [_NEARLY_ADDITIVE, _PAIRED, _FROM_LINES, _UNDERIVED]
_FOR_MORE_ROWS = [_SMOOTH, _FROM_LINES, _PAIRED, _UNDERIVED]
_WITHOUT_CURVES = [_DEEP_SMOOTH, _SMOOTH, _PAIRED, _UNDERIVED]
_THOROUGH = [
    _smooth(3, max_features=0.2, min_samples_leaf=1, most_sums=MANY_SUMS).using(_MEANS, _SUMS),
    _smooth(max_features=0.3, most_sums=MANY_SUMS).using(_MEANS, _SUMS).curved(0.4),
    _DEEP_SMOOTH,
    _SMOOTH,
    *_FOR_FEW_ROWS,
    _smooth(2, max_features=1.0).using().curved(0.3, 1.0),
    _CAUTIOUS.using(_MEANS, _SUMS).curved(0.6),
    _greedy(3, max_features=0.25, subsample=0.7).using(_MEANS),
    _smooth(max_features=0.8).using(_MEANS).curved(0.9, 1.0),
]
# Where the best trial is the model, each must be good alone. The second wave builds on the first.
_ALONE = [
    [_USUAL.using(*kinds) for kinds in (KINDS, (_MEANS, _SUMS), (_SUMS,), (_MEANS,))],
    [_smooth(), _smooth(3, min_samples_leaf=2)],
]
# On rows in time order each choice depends on the others, so they are made one at a time.
_FOR_TIME = [
    _USUAL,
    Variant({"max_features": 1.0}),  # Parts of a date stand in for each other only in the past.
    Variant({"time_spans": 1}),
    Variant({"time_spans": None}),
    Variant({"half_life": _HALF_LIFE}),
    Variant({_PAIRS: True}),
    Variant({_MEANS: True}),
    Variant({_SUMS: True}),
]


def _drawn(rng: np.random.Generator) -> Variant:
    changes = {
        "random_cuts": bool(rng.random() < 0.6),
        "max_features": float(rng.choice([0.15, 0.3, 0.5, 0.8])),
        "subsample": float(rng.choice([0.5, 0.7, 0.9])),
        "min_samples_leaf": int(rng.choice([1, 3, 10, 30])),
        "l2_regularization": float(rng.choice([0.1, 1.0, 10.0])),
    }
    return Variant(changes, 2 ** rng.uniform(-2, 3)).curved(rng.random(), float(rng.integers(2)))


def waves(request: Request, config: Config, n_rows: int, seed: int) -> list[list[Variant]]:
    """The trials to run. Those of one wave run side by side, each on the best settings so far."""
    if not config.has_trials:
        return [[_USUAL]]
    is_thorough = request.effort == "best"
    if config.time_spans is not None:
        found = [*([one] for one in _FOR_TIME), _THOROUGH if is_thorough else [_CAUTIOUS]]
    elif is_thorough:
        found = [_THOROUGH]
    elif request.max_time or not config.refit:
        found = _ALONE
    elif "curve_share" in request.given:
        found = [_WITHOUT_CURVES]
    else:
        found = [_FOR_FEW_ROWS if n_rows < _SHALLOW_ROWS else _FOR_MORE_ROWS]
    if is_thorough and request.max_time:
        rng = np.random.default_rng(seed)
        drawn = [[_drawn(rng) for _ in range(_DRAWN_AT_ONCE)] for _ in range(_MOST_DRAWN_WAVES)]
        return found + drawn
    return found


def further(config: Config, n_rows: int, n_averaged: int) -> float:
    """How many times as far as their trials the averaged models go, as they overfit later."""
    if n_averaged == 1 or n_rows < FEW_ROWS or config.time_spans is not None:
        return 1.0
    return 1.2 if config.learning_rate <= 0.1 else 1.3


def member_count(request: Request, is_costly: bool) -> int:
    """How many models are averaged. A trial may be several of them, with different seeds."""
    return (2 if is_costly else 4) * (2 if request.effort == "best" else 1)
