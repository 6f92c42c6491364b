"""The variants of a booster that a default fit tries. Their worth lies in how they differ."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from quickwood.grow.boost.extension import KINDS
from quickwood.selection.config import Config
from quickwood.selection.defaults import FEW_ROWS, Request

_NOISY_PATH = 10.0  # Labels that are learned sooner are mostly noise.
_FEWEST_LEAVES = 4
_HALF_LIFE = 0.2
_MOST_DRAWN_WAVES, _DRAWN_AT_ONCE = 12, 4


class Variant(NamedTuple):
    """A change to a `Config` that means the same on a table of any size."""

    changes: Mapping[str, Any] = {}
    leaves: float = 1.0  # Multiplies the leaves of a tree.
    needs_noise: bool | None = None  # If not None, it is tried only on such labels.

    def using(self, *kinds: str) -> "Variant":
        """With just these `KINDS` of derived column."""
        return self._replace(changes={**self.changes, **{kind: kind in kinds for kind in KINDS}})

    def suits(self, path: float) -> bool:
        """`path` is the rounds times the rate of the best trial so far."""
        return self.needs_noise in (None, path <= _NOISY_PATH)

    def applied(self, config: Config, request: Request, n_rows: int) -> Config:
        """Whatever the user gave stays as it is."""
        changes = dict(self.changes)
        for kind in changes.keys() & KINDS:
            changes[kind] &= config.derived_columns
        if n_rows < FEW_ROWS:
            changes["number_pairs"] = False
        n_rounds: float = config.n_estimators
        if config.max_leaf_nodes and "max_leaf_nodes" not in request.given:
            changes["max_leaf_nodes"] = max(
                _FEWEST_LEAVES, int(config.max_leaf_nodes * self.leaves)
            )
            n_rounds /= max(self.leaves, 1) ** 0.5
        changes = {name: value for name, value in changes.items() if name not in request.given}
        return config.replace(**changes, n_estimators=max(1, int(n_rounds)))


_MEANS, _PAIRS, _SUMS = KINDS
_USUAL = Variant()
_DEEP = Variant({"max_features": 0.3, "subsample": 0.7}, leaves=3)
_CAUTIOUS = Variant({"max_features": 0.25, "subsample": 0.6, "l2_regularization": 3.0}, 0.5, True)
_SMOOTH = Variant({"random_cuts": True, "max_features": 1.0, "l2_regularization": 2.0})
_SHALLOW_SMOOTH = Variant({"random_cuts": True, "max_features": 0.7}, leaves=0.5)
_BROAD_LEAVES = Variant({"min_samples_leaf": 20, "l2_regularization": 5.0, "max_features": 0.3}, 2)
_DEEP_SMOOTH = Variant({"random_cuts": True, "min_samples_leaf": 2}, leaves=3)
_FOREST_LIKE = Variant(
    {"random_cuts": True, "max_features": 0.25, "min_samples_leaf": 4, "l2_regularization": 2.0}, 8
)
_NEARLY_ADDITIVE = Variant({"max_features": 1.0}, 0, True)

# In a wave the slowest come first, so that the threads finish together.
_COLUMNS = [
    _USUAL.using(*KINDS),
    _USUAL.using(_MEANS, _SUMS),
    _USUAL.using(_SUMS),
    _USUAL.using(_MEANS),
]
_SHAPES = [
    _DEEP_SMOOTH._replace(needs_noise=False),
    _DEEP._replace(needs_noise=False),
    _SHALLOW_SMOOTH._replace(needs_noise=True),
    _CAUTIOUS,
]
_MORE_SHAPES = [
    _FOREST_LIKE,
    _DEEP_SMOOTH,
    _SMOOTH,
    _BROAD_LEAVES,
    _DEEP.using(),
    _DEEP_SMOOTH.using(),
    _SHALLOW_SMOOTH,
    _SHALLOW_SMOOTH.using(),
    _CAUTIOUS,
    _NEARLY_ADDITIVE,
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
    return Variant(changes, 2 ** rng.uniform(-2, 3))


def waves(request: Request, config: Config, n_rows: int, seed: int) -> list[list[Variant]]:
    """The trials to run. Those of one wave run side by side, each on the best settings so far."""
    if not config.has_trials:
        return [[_USUAL]]
    is_thorough = request.effort == "best"
    if config.time_spans is not None:
        found = [
            *([variant] for variant in _FOR_TIME),
            _MORE_SHAPES if is_thorough else [_CAUTIOUS],
        ]
    else:
        shapes = [shape for shape in _SHAPES if n_rows >= FEW_ROWS or shape.leaves < 1]
        found = [_COLUMNS, _MORE_SHAPES if is_thorough else shapes]
    if is_thorough and request.max_time:
        rng = np.random.default_rng(seed)
        found += [[_drawn(rng) for _ in range(_DRAWN_AT_ONCE)] for _ in range(_MOST_DRAWN_WAVES)]
    return found


def member_count(request: Request, is_costly: bool) -> int:
    """How many models are averaged. A trial may be several of them, with different seeds."""
    return (2 if is_costly else 4) * (2 if request.effort == "best" else 1)
