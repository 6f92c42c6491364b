"""The rules that choose a booster's first settings. docs/tuning.md has the reasons."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from quickwood.objectives.objective import Objective
from quickwood.runtime.watcher import Watcher
from quickwood.selection.config import Choices, Config

FEWEST_VALIDATED_ROWS = 8
FEW_ROWS = 500
_FOLDED_ROWS = 5000  # A smaller table is validated on several folds.
QUICK_RATE = 0.2
TRIAL_ROWS = 60_000  # A larger table runs its trials on so many rows.
REFIT_ROWS = 500_000  # Beyond, too small a share is held out to be worth a second fit.
MOST_HELD_OUT = 25_000
_ALL_BINS = 1 << 19
_SPLIT_BUDGET = 50_000  # Bounds the size of a default model, and so its prediction time.
_VALUE_BUDGET = 8_000_000
_FEWEST_SAMPLED_ROWS = 30
_FORWARD_FOLDS, _FORWARD_SHARE = 3, 0.15
_TIME_SPANS = 12  # The future gets the level of the last span, not of the last few rows.


@dataclasses.dataclass(frozen=True)
class Request:
    """What the user and the back end have settled, which the rules must keep to."""

    given: Mapping[str, Any]  # The fields of `Config` that are not "auto".
    objective: Objective
    n_columns: int
    is_tuned: bool  # Rather than plain.
    has_validation_rows: bool  # The user gave them.
    may_share_trees: bool
    may_derive: bool = True
    effort: str = "normal"
    frozen: Choices | None = None  # An earlier fit's, which take the place of a search.
    tolerance: float = 0.0
    max_time: float | None = None
    verbose: int = 0
    watcher: Watcher = dataclasses.field(default_factory=Watcher)

    def config(self, n_rows: int, is_ordered: bool = False) -> Config:
        """The settings to start from on so many rows, which may be in time order."""
        if self.frozen is not None:
            return self.frozen.members[0]
        given = self.given
        config = Config(max_bins=int(np.clip(_ALL_BINS // self.n_columns, 15, 255)))
        shares_trees = self.may_share_trees and given.get("shared_trees", self.is_tuned)
        if self.is_tuned:
            config = config.replace(**_tuned(n_rows, self.objective, shares_trees))
        validates = self.has_validation_rows or (self.is_tuned and n_rows >= FEWEST_VALIDATED_ROWS)
        config = config.replace(early_stopping=validates).replace(**given)
        if self.is_tuned:
            config = self._with_rounds(config)
        if self.has_validation_rows:
            config = config.replace(n_folds=1)
        elif is_ordered:
            share = given.get("validation_fraction", _FORWARD_SHARE)
            most_folds = int(0.7 / (share / n_rows if share >= 1 else share))
            n_folds = int(np.clip(most_folds, 1, _FORWARD_FOLDS))
            config = config.replace(n_folds=n_folds, validation_fraction=share)
            if self.is_tuned and config.early_stopping:
                config = config.replace(time_spans=_TIME_SPANS)
        elif "validation_fraction" in given:
            config = config.replace(n_folds=1)
        elif self.is_tuned and self.effort == "best" and n_rows <= TRIAL_ROWS:
            config = config.replace(
                n_folds=4 if n_rows < 30_000 else 2,
                validation_fraction=0.25 if n_rows < _FOLDED_ROWS else 0.15,
            )

        is_searched = self.is_tuned and config.early_stopping
        has_trials = is_searched and self.objective.has_values and self.may_derive
        is_worth_refit = is_searched and (n_rows <= REFIT_ROWS or "validation_fraction" in given)
        # The newest rows say most about the future, so they are never left out of the model.
        refits = is_worth_refit or (is_ordered and config.early_stopping)
        refits = refits and not self.has_validation_rows
        slows_down = refits and is_worth_refit and "learning_rate" not in given and self.may_derive
        if slows_down and n_rows < _FOLDED_ROWS and self.effort == "normal" and not is_ordered:
            # The last models take smaller steps anyway, so the trials may take larger ones.
            config = self._with_rounds(config.replace(learning_rate=QUICK_RATE))
        derives = config.derived_columns and self.may_derive
        return config.replace(
            shared_trees=bool(shares_trees),
            derived_columns=derives,
            # A category's mean mixes its own effect with that of the time when it was common.
            category_means=derives and not (is_ordered and has_trials),
            category_pairs=derives and not has_trials,
            has_trials=has_trials,
            refit=refits,
            slows_down=slows_down,
        )

    def _with_rounds(self, config: Config) -> Config:
        """The most rounds and the patience that suit the learning rate."""
        rate, n_rounds = config.learning_rate, config.n_estimators
        if "learning_rate" in self.given:
            n_rounds = max(n_rounds, min(int(50 / rate), 10_000))
        if not config.early_stopping:
            # With too few rows to validate, only a short step from the constant is safe.
            path = 8 if "early_stopping" in self.given else 0.3
            n_rounds = int(np.clip(path / rate, min(10, 1 + path), n_rounds))
        patience = self.given.get("n_iter_no_change", int(np.clip(2 / rate, 10, 200)))
        return config.replace(n_estimators=n_rounds, n_iter_no_change=patience)


def _tuned(n_rows: int, objective: Objective, shares_trees: bool) -> dict[str, Any]:
    """For a model whose rounds are found by validation."""
    n_leaves, n_outputs = int(np.clip(n_rows**0.5 / 3.5, 10, 255)), objective.n_outputs
    most_splits = _SPLIT_BUDGET * max(n_rows / 100_000, 1) ** 0.5
    if shares_trees:
        most_splits = min(1.5 * most_splits, _VALUE_BUDGET / n_outputs)
    else:
        most_splits /= n_outputs**0.5
    most_rounds = int(np.clip(most_splits / n_leaves, 100, 2000))
    is_small = n_rows < _FOLDED_ROWS
    return {
        "n_estimators": most_rounds,
        "learning_rate": float(np.clip(round(45 / most_rounds, 2), 0.1, 0.2)),
        "max_leaf_nodes": n_leaves,
        "min_samples_leaf": int(np.clip(n_rows // 20, 1, 3)),
        "l2_regularization": objective.default_l2,
        "subsample": 0.9 if n_rows >= _FEWEST_SAMPLED_ROWS else 1.0,
        "max_features": 0.5,
        "derived_columns": True,
        "validation_fraction": 0.25 if is_small else min(0.15, MOST_HELD_OUT / n_rows),
        "n_folds": 4 if is_small else 1,
    }
