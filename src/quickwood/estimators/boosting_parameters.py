"""A booster's parameters, and what they come to on a given table."""

import itertools
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn.utils._param_validation import Interval, StrOptions

from quickwood.data.schema import Schema
from quickwood.data.training import TrainingTable
from quickwood.estimators.boosting_defaults import (
    MIN_VALIDATED_ROWS,
    PLAIN,
    REFIT_ROWS,
    Settings,
    tuned,
)
from quickwood.estimators.parameters import CONSTRAINTS, monotonic_signs
from quickwood.grow.boost.losses import SOFTMAX
from quickwood.grow.boost.objective import Loss
from quickwood.grow.boost.state import Rules

_ALL_BINS = 1 << 19
_AUTO = StrOptions({"auto"})
_COUNT = Interval(Integral, 1, None, closed="left")
_SHARE = Interval(Real, 0, 1, closed="right")
_POSITIVE = Interval(Real, 0, np.inf, closed="neither")
_NOT_NEGATIVE = Interval(Real, 0, np.inf, closed="left")
_SHARED = (
    "max_depth", "monotonic_cst", "categorical_features", "min_category_rows", "random_state",
    "n_jobs", "verbose", "warm_start",
)  # fmt: skip

BOOSTING_CONSTRAINTS: dict[str, Any] = {
    **{name: CONSTRAINTS[name] for name in _SHARED},
    "n_estimators": [_COUNT, _AUTO],
    "learning_rate": [_POSITIVE, _AUTO],
    "max_leaf_nodes": [*CONSTRAINTS["max_leaf_nodes"], _AUTO],
    "min_samples_leaf": [_COUNT, _AUTO],
    "min_child_weight": [_NOT_NEGATIVE],
    "l1_regularization": [_NOT_NEGATIVE],
    "l2_regularization": [_NOT_NEGATIVE, _AUTO],
    "subsample": [_SHARE, _AUTO],
    "max_features": [_SHARE, _AUTO],
    "colsample_bytree": [_SHARE],
    "max_bins": [Interval(Integral, 2, 65535, closed="both"), _AUTO],
    "derived_columns": ["boolean", _AUTO],
    "shared_trees": ["boolean", _AUTO],
    "exposure_column": [str, Integral, None],
    "offset_column": [str, Integral, list, tuple, None],
    "interaction_cst": [list, tuple, StrOptions({"pairwise", "no_interactions"}), None],
    "early_stopping": ["boolean", _AUTO],
    "scoring": [str, callable, None],
    "validation_fraction": [Interval(Real, 0, 1, closed="neither"), _COUNT, _AUTO],
    "n_iter_no_change": [_COUNT, _AUTO],
    "tol": [_NOT_NEGATIVE],
    "max_time": [_POSITIVE, None],
    "device": [StrOptions({"cpu", "cuda"})],
}


@dataclass(eq=False, repr=False, kw_only=True)
class BoostingParameters:
    """These mean what they do in scikit-learn's HistGradientBoosting, with `n_estimators` for
    `max_iter`. "auto" is chosen from the data, and shown in `params_`. The additions are:

    subsample, colsample_bytree : float
        The share of the rows and of the columns that each tree may use.
    min_child_weight : float
        The smallest sum of hessians in a leaf.
    l1_regularization : float
        The penalty on the size of a leaf's value.
    derived_columns : bool
        Whether to add counts and mean targets of categories, and combine pairs of columns.
    shared_trees : bool
        Whether three or more classes share one tree a round, rather than have one each.
    min_category_rows : int
        A category with fewer training rows is treated as missing.
    exposure_column : str or int
        The name or position of a column of X, such as years insured, that multiplies the
        prediction and is not a feature. It needs the loss "poisson", "gamma" or "tweedie".
    offset_column : str, int or list
        The name or position of a column of X that is added to the raw score and is not a feature.
        With three or more classes, a list of one column for each.
    max_time : float
        Seconds after which no more rounds are added.
    device : "cpu" or "cuda"
        Where to fit. The model predicts on the CPU either way; see `on_gpu`.
    """

    n_estimators: int | str = "auto"
    learning_rate: float | str = "auto"
    max_leaf_nodes: int | str | None = "auto"
    max_depth: int | None = None
    min_samples_leaf: int | str = "auto"
    min_child_weight: float = 1e-3
    l1_regularization: float = 0.0
    l2_regularization: float | str = "auto"
    subsample: float | str = "auto"
    max_features: float | str = "auto"
    colsample_bytree: float = 1.0
    max_bins: int | str = "auto"
    categorical_features: Any = None
    min_category_rows: int = 2
    exposure_column: str | int | None = None
    offset_column: Any = None
    derived_columns: bool | str = "auto"
    shared_trees: bool | str = "auto"
    monotonic_cst: Any = None
    interaction_cst: Any = None
    early_stopping: bool | str = "auto"
    scoring: Any = "loss"
    validation_fraction: float | str = "auto"
    n_iter_no_change: int | str = "auto"
    tol: float = 0.0
    warm_start: bool = False
    max_time: float | None = None
    n_jobs: int | None = None
    device: str = "cpu"
    verbose: int = 0
    random_state: Any = None

    def _may_share_trees(self, loss: Loss) -> bool:
        return loss.code == SOFTMAX and loss.n_outputs > 1 and self.device == "cpu"

    def _choose(self, n_rows: int, n_columns: int, loss: Loss, has_validation: bool) -> Settings:
        """Every "auto" made definite. `n_estimators` is the most rounds; `has_trials` says whether
        validation may change some, and `refit` whether a last model on all rows follows it."""
        is_tuned = self.n_estimators == "auto" and not self.warm_start
        shares_trees = bool(self.shared_trees) and self._may_share_trees(loss)
        if self.shared_trees not in ("auto", False) and loss.n_outputs > 1 and not shares_trees:
            raise ValueError("shared_trees=True needs loss='log_loss' and device='cpu'")
        chosen = PLAIN | (tuned(n_rows, loss.n_outputs, shares_trees) if is_tuned else {})
        chosen["max_bins"] = int(np.clip(_ALL_BINS // n_columns, 15, 255))
        chosen["early_stopping"] = has_validation or (is_tuned and n_rows >= MIN_VALIDATED_ROWS)
        if self.max_depth is not None:
            chosen["max_leaf_nodes"] = None
        given = {name: value for name in chosen if (value := getattr(self, name, "auto")) != "auto"}
        chosen |= {name: np.asarray(value).item() for name, value in given.items()}
        if is_tuned and "learning_rate" in given:
            chosen["n_estimators"] = max(
                chosen["n_estimators"], min(int(50 / chosen["learning_rate"]), 10_000)
            )
        if is_tuned and "n_iter_no_change" not in given:
            chosen["n_iter_no_change"] = int(np.clip(2 / chosen["learning_rate"], 10, 200))
        if is_tuned and not chosen["early_stopping"]:
            chosen["n_estimators"] = int(
                np.clip(8 / chosen["learning_rate"], 10, chosen["n_estimators"])
            )
        if has_validation or "validation_fraction" in given:
            chosen["n_folds"] = 1
        chosen["shared_trees"] &= shares_trees
        is_validated = is_tuned and chosen["early_stopping"]
        chosen["has_trials"] = is_validated and not loss.function
        chosen["category_means"] = chosen["derived_columns"]
        chosen["category_pairs"] = chosen["derived_columns"] and not chosen["has_trials"]
        chosen["number_pairs"] = False
        is_small = n_rows <= REFIT_ROWS or "validation_fraction" in given
        chosen["refit"] = is_validated and is_small and not has_validation
        chosen["slows_down"] = chosen["refit"] and "learning_rate" not in given
        if has_validation and not chosen["early_stopping"]:
            raise ValueError("X_val and y_val are for early stopping, but early_stopping=False")
        if self.warm_start and chosen["derived_columns"]:
            raise ValueError("derived_columns=True cannot be combined with warm_start")
        return chosen

    def _rules(self, chosen: Settings, table: TrainingTable, max_step: float) -> Rules:
        signs, groups = monotonic_signs(self.monotonic_cst, table), self._groups(table.schema)
        limits = {"no_interactions": 1, "pairwise": 2}
        return Rules(
            learning_rate=float(chosen["learning_rate"]),
            max_leaves=min(chosen["max_leaf_nodes"] or 2**30, 2**30),
            max_depth=min(int(self.max_depth or 2**30), 2**30),
            min_leaf_rows=min(chosen["min_samples_leaf"], 2**30),
            min_leaf_hessian=float(self.min_child_weight),
            l1=float(self.l1_regularization),
            l2=float(chosen["l2_regularization"]),
            max_step=max_step,
            column_share_by_tree=float(self.colsample_bytree),
            column_share_by_split=float(chosen["max_features"]),
            min_category_rows=min(max(chosen["min_samples_leaf"], len(table.weights) // 100), 10),
            direction=np.zeros(0, np.int8) if signs is None else signs,
            group_start=np.cumsum([0] * bool(groups) + [len(g) for g in groups], dtype=np.int64),
            group_columns=np.array(list(itertools.chain(*groups)), np.int64),
            max_path_columns=limits.get(str(self.interaction_cst), 0),
        )

    def _groups(self, schema: Schema) -> list[list[int]]:
        """As in scikit-learn, the columns that no group names form one more."""
        if self.interaction_cst is None or isinstance(self.interaction_cst, str):
            return []
        position: dict[Any, int] = {name: i for i, name in enumerate(schema.names)}
        position |= {i: i for i in range(len(schema.columns))}
        try:
            groups = [
                sorted({position[member] for member in group}) for group in self.interaction_cst
            ]
        except (KeyError, TypeError) as error:
            raise ValueError(f"interaction_cst must be groups of columns of X: {error}") from None
        return [*groups, sorted(set(range(len(schema.columns))).difference(*groups))]
