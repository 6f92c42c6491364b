"""The rules that choose a booster's settings. docs/tuning.md has the reasons."""

from typing import Any

import numpy as np

Settings = dict[str, Any]

# What "auto" means once the user has fixed the rounds: as in scikit-learn's HistGradientBoosting.
PLAIN: Settings = {
    "n_estimators": 100, "learning_rate": 0.1, "max_leaf_nodes": 31, "min_samples_leaf": 20,
    "l2_regularization": 0.0, "subsample": 1.0, "max_features": 1.0, "derived_columns": False,
    "shared_trees": False, "validation_fraction": 0.1, "n_iter_no_change": 10, "n_folds": 1,
}  # fmt: skip
MIN_VALIDATED_ROWS = 30
TRIAL_ROWS = 60_000  # A larger table runs its trials on so many rows.
REFIT_ROWS = 500_000  # Beyond, too small a share is held out to be worth a second fit.
_MOST_HELD_OUT = 25_000
_SPLIT_BUDGET = 50_000  # Bounds the size of a default model, and so its prediction time.
_VALUE_BUDGET = 8_000_000
_SLOWDOWN = 6
_MIN_SUMMED_ROWS = 500
_NOISY_PATH = 10.0  # Rounds times rate. Labels that are learned sooner are mostly noise.


def tuned(n_rows: int, n_outputs: int, shares_trees: bool) -> Settings:
    """For a model whose rounds are found by validation."""
    n_leaves = int(np.clip(n_rows**0.5 / 3.5, 10, 255))
    most_splits = _SPLIT_BUDGET * max(n_rows / 100_000, 1) ** 0.5
    if shares_trees:
        most_splits = min(1.5 * most_splits, _VALUE_BUDGET / n_outputs)
    else:
        most_splits /= n_outputs**0.5
    most_rounds = int(np.clip(most_splits / n_leaves, 100, 2000))
    return {
        "n_estimators": most_rounds,
        "learning_rate": float(np.clip(round(45 / most_rounds, 2), 0.1, 0.2)),
        "max_leaf_nodes": n_leaves,
        "min_samples_leaf": int(np.clip(n_rows // 20, 1, 3)),
        "l2_regularization": 0.5,
        "subsample": 0.9 if n_rows >= MIN_VALIDATED_ROWS else 1.0,
        "max_features": 0.5,
        "derived_columns": True,
        "shared_trees": shares_trees,
        "validation_fraction": min(0.15, _MOST_HELD_OUT / n_rows),
        "n_folds": 4 if n_rows < 5000 else 1,
    }


def column_trials(chosen: Settings, n_rows: int) -> list[Settings]:
    """Changes to the kinds of derived column, to try in turn."""
    changes = [{"category_pairs": True}, {"category_means": False}, {"number_pairs": True}]
    return (
        changes[: None if n_rows >= _MIN_SUMMED_ROWS else -1] if chosen["derived_columns"] else []
    )


def cautious_trial(chosen: Settings, best_round: int) -> Settings:
    """Weaker and more varied trees, if the labels have proved noisy."""
    if best_round * chosen["learning_rate"] > _NOISY_PATH or not chosen["max_leaf_nodes"]:
        return {}
    n_leaves = max(4, chosen["max_leaf_nodes"] // 2)
    return {
        "max_leaf_nodes": n_leaves,
        "max_features": 0.25,
        "subsample": 0.6,
        "l2_regularization": 3.0,
    }


def refit_settings(
    chosen: Settings, best_round: int, share_seen: float, n_averaged: int
) -> Settings:
    """For a model on all rows, from what validation on a share of them found.

    It goes as far, or a little further as more rows bear that, and if it may, in smaller steps.
    """
    n_rounds = n_steps = min(round(best_round / share_seen), chosen["n_estimators"])
    if chosen["slows_down"]:
        n_steps = round(min(_SLOWDOWN * n_rounds, chosen["n_estimators"]) / n_averaged**0.5)
    rate = chosen["learning_rate"] * (n_rounds / n_steps)
    return chosen | {"n_estimators": n_steps, "learning_rate": rate}
