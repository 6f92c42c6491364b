"""A booster's settings, and the rules that choose them. docs/tuning.md has the reasons."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from quickwood.grow.boost.state import Rules
from quickwood.objectives.objective import Objective

FEWEST_VALIDATED_ROWS = 8
TRIAL_ROWS = 60_000  # A larger table runs its trials on so many rows.
REFIT_ROWS = 500_000  # Beyond, too small a share is held out to be worth a second fit.
MOST_HELD_OUT = 25_000
_ALL_BINS = 1 << 19
_SPLIT_BUDGET = 50_000  # Bounds the size of a default model, and so its prediction time.
_VALUE_BUDGET = 8_000_000
_SLOWDOWN = 6
_FEWEST_SAMPLED_ROWS = 30
_FEWEST_SUMMED_ROWS = 500
_NOISY_PATH = 10.0  # Rounds times rate. Labels that are learned sooner are mostly noise.
_FORWARD_FOLDS, _FORWARD_SHARE = 3, 0.15
_TIME_SPANS = 12  # The future gets the level of the last span, not of the last few rows.
_HALF_LIFE = 0.2


@dataclasses.dataclass(frozen=True)
class Config:
    """One model's settings, with every "auto" made definite.

    The defaults are a plain booster's, as in scikit-learn's HistGradientBoosting.
    """

    n_estimators: int = 100  # The most rounds.
    learning_rate: float = 0.1
    max_leaf_nodes: int | None = 31
    min_samples_leaf: int = 20
    l2_regularization: float = 0.0
    subsample: float = 1.0
    max_features: float = 1.0
    max_bins: int = 255
    random_cuts: bool = False
    shared_trees: bool = False

    derived_columns: bool = False  # Whether any of the next three may be on.
    category_means: bool = False
    category_pairs: bool = False
    number_pairs: bool = False

    # For rows in time order.
    time_spans: int | None = None  # That splits on the time can tell apart; None is no limit.
    half_life: float | None = None  # Of a row's weight, as a share of the table's rows.

    early_stopping: bool = False
    validation_fraction: float = 0.1  # Held out by each fold. From 1 up, a count of rows.
    n_folds: int = 1
    n_iter_no_change: int = 10
    has_trials: bool = False  # Validation may change some settings.
    refit: bool = False  # A last model on all rows follows the validation,
    slows_down: bool = False  # and may take more and smaller steps.

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def held_out_share(self, n_rows: int) -> float:
        """Of so many rows, by each fold."""
        fraction = self.validation_fraction
        return fraction / n_rows if fraction >= 1 else fraction

    def rules(self, fixed: Rules, n_rows: int, gradient_unit: float = 1.0) -> Rules:
        """These settings, beside the `fixed` rules that no trial changes."""
        return fixed._replace(
            learning_rate=float(self.learning_rate),
            max_leaves=min(self.max_leaf_nodes or 2**30, 2**30),
            min_leaf_rows=min(self.min_samples_leaf, 2**30),
            l1=fixed.l1 / gradient_unit,
            has_random_cuts=self.random_cuts,
            l2=float(self.l2_regularization),
            column_share_by_split=float(self.max_features),
            min_category_rows=min(max(self.min_samples_leaf, n_rows // 100), 10),
        )

    def for_refit(self, best_round: int, share_seen: float, n_averaged: int) -> Self:
        """For a model on all rows, from what validation on a share of them found.

        It goes as far, or a little further as more rows bear that, and if it may, in smaller steps.
        """
        n_rounds = n_steps = min(round(best_round / share_seen), self.n_estimators)
        if self.slows_down:
            n_steps = round(min(_SLOWDOWN * n_rounds, self.n_estimators) / n_averaged**0.5)
        rate = self.learning_rate * (n_rounds / n_steps)
        return self.replace(n_estimators=n_steps, learning_rate=rate)


Change = dict[str, Any]  # New values for some of a `Config`'s fields.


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
    tolerance: float = 0.0
    max_time: float | None = None
    verbose: int = 0

    def config(self, n_rows: int, is_ordered: bool = False) -> Config:
        """The settings to start from on so many rows, which may be in time order."""
        given, config = (
            self.given,
            Config(max_bins=int(np.clip(_ALL_BINS // self.n_columns, 15, 255))),
        )
        shares_trees = self.may_share_trees and given.get("shared_trees", self.is_tuned)
        if self.is_tuned:
            config = config.replace(**_tuned(n_rows, self.objective.n_outputs, shares_trees))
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

        is_searched = self.is_tuned and config.early_stopping
        has_trials = is_searched and self.objective.formula is not None and self.may_derive
        is_worth_refit = is_searched and (n_rows <= REFIT_ROWS or "validation_fraction" in given)
        # The newest rows say most about the future, so they are never left out of the model.
        refits = is_worth_refit or (is_ordered and config.early_stopping)
        refits = refits and not self.has_validation_rows
        derives = config.derived_columns and self.may_derive
        return config.replace(
            shared_trees=bool(shares_trees),
            derived_columns=derives,
            # A category's mean mixes its own effect with that of the time when it was common.
            category_means=derives and not (is_ordered and has_trials),
            category_pairs=derives and not has_trials,
            has_trials=has_trials,
            refit=refits,
            slows_down=refits
            and is_worth_refit
            and "learning_rate" not in given
            and self.may_derive,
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

    def time_changes(self, config: Config) -> list[Change]:
        """Ways to cope with trend and drift, to try in turn on rows in time order."""
        if config.time_spans is None or not config.has_trials:
            return []
        changes: list[Change] = [{"time_spans": 1}, {"time_spans": None}, {"half_life": _HALF_LIFE}]
        # Parts of a date stand in for each other in the past, but not in the future.
        return [{"max_features": 1.0}] * ("max_features" not in self.given) + changes

    def cautious_change(self, config: Config, best_round: int) -> Change:
        """Weaker and more varied trees, if the labels have proved noisy."""
        if best_round * config.learning_rate > _NOISY_PATH or not config.max_leaf_nodes:
            return {}
        change = {
            "max_leaf_nodes": max(4, config.max_leaf_nodes // 2),
            "max_features": 0.25,
            "subsample": 0.6,
            "l2_regularization": 3.0,
        }
        return {name: value for name, value in change.items() if name not in self.given}


def column_changes(config: Config, n_rows: int) -> list[Change]:
    """Changes to the kinds of derived column, to try in turn."""
    changes: list[Change] = [
        {"category_pairs": True},
        {"category_means": not config.category_means},
    ]
    if n_rows >= _FEWEST_SUMMED_ROWS:
        changes.append({"number_pairs": True})
    return changes if config.derived_columns and config.has_trials else []


def _tuned(n_rows: int, n_outputs: int, shares_trees: bool) -> Change:
    """For a model whose rounds are found by validation."""
    n_leaves = int(np.clip(n_rows**0.5 / 3.5, 10, 255))
    most_splits = _SPLIT_BUDGET * max(n_rows / 100_000, 1) ** 0.5
    if shares_trees:
        most_splits = min(1.5 * most_splits, _VALUE_BUDGET / n_outputs)
    else:
        most_splits /= n_outputs**0.5
    most_rounds = int(np.clip(most_splits / n_leaves, 100, 2000))
    is_small = n_rows < 5000
    return {
        "n_estimators": most_rounds,
        "learning_rate": float(np.clip(round(45 / most_rounds, 2), 0.1, 0.2)),
        "max_leaf_nodes": n_leaves,
        "min_samples_leaf": int(np.clip(n_rows // 20, 1, 3)),
        "l2_regularization": 0.5,
        "subsample": 0.9 if n_rows >= _FEWEST_SAMPLED_ROWS else 1.0,
        "max_features": 0.5,
        "derived_columns": True,
        "validation_fraction": 0.25 if is_small else min(0.15, MOST_HELD_OUT / n_rows),
        "n_folds": 4 if is_small else 1,
    }
