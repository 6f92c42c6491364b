"""A booster's parameters, and what they come to on a given table."""

import dataclasses
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn.utils._param_validation import Interval, StrOptions

from quickwood.data.schema import Schema
from quickwood.data.training import TrainingTable
from quickwood.estimators.parameters import CONSTRAINTS, monotonic_signs
from quickwood.grow.boost.state import Rules
from quickwood.objectives.objective import Objective
from quickwood.selection.config import Config, Request
from quickwood.selection.splits import VALIDATIONS

_AUTO = StrOptions({"auto"})
_COUNT = Interval(Integral, 1, None, closed="left")
_SHARE = Interval(Real, 0, 1, closed="right")
_POSITIVE = Interval(Real, 0, np.inf, closed="neither")
_NOT_NEGATIVE = Interval(Real, 0, np.inf, closed="left")
_SHARED = (
    "max_depth", "monotonic_cst", "categorical_features", "min_category_rows", "random_state",
    "n_jobs", "verbose", "warm_start", "date_features", "text_features",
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
    "validation": [StrOptions(set(VALIDATIONS))],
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
    date_features, text_features : "auto", False, or names, positions or a mask
        The dates whose hour, weekday and other parts are learned from; and likewise for the words
        of free text.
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
    validation : "auto", "random" or "latest"
        Which rows are held out. "auto" takes the latest if the rows are in time order.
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
    date_features: Any = "auto"
    text_features: Any = "auto"
    min_category_rows: int = 2
    exposure_column: str | int | None = None
    offset_column: Any = None
    derived_columns: bool | str = "auto"
    shared_trees: bool | str = "auto"
    monotonic_cst: Any = None
    interaction_cst: Any = None
    early_stopping: bool | str = "auto"
    validation: str = "auto"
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

    def _may_share_trees(self, objective: Objective) -> bool:
        is_built_in = objective.link == "softmax" and objective.formula is not None
        return is_built_in and objective.n_outputs > 1 and self.device == "cpu"

    def _request(self, objective: Objective, n_columns: int, has_validation_rows: bool) -> Request:
        """The settings that are not left at "auto", after the checks that they go together."""
        values = {one.name: getattr(self, one.name, "auto") for one in dataclasses.fields(Config)}
        given = {name: np.asarray(v).item() for name, v in values.items() if v != "auto"}
        if self.max_depth is not None:
            given.setdefault("max_leaf_nodes", None)
        may_share_trees = self._may_share_trees(objective)
        if given.get("shared_trees") and objective.n_outputs > 1 and not may_share_trees:
            raise ValueError("shared_trees=True needs loss='log_loss' and device='cpu'")
        if has_validation_rows and not given.get("early_stopping", True):
            raise ValueError("X_val and y_val are for early stopping, but early_stopping=False")
        if self.warm_start and given.get("derived_columns"):
            raise ValueError("derived_columns=True cannot be combined with warm_start")
        return Request(
            given,
            objective,
            n_columns,
            is_tuned=self.n_estimators == "auto" and not self.warm_start,
            has_validation_rows=has_validation_rows,
            may_share_trees=may_share_trees,
            tolerance=self.tol,
            max_time=self.max_time,
            verbose=self.verbose,
        )

    def _fixed_rules(self, table: TrainingTable, objective: Objective) -> Rules:
        """Those that have no "auto", and so are the same in every trial."""
        signs = monotonic_signs(self.monotonic_cst, table)
        return Rules(
            max_depth=min(int(self.max_depth or 2**30), 2**30),
            min_leaf_hessian=float(self.min_child_weight),
            l1=float(self.l1_regularization),
            max_step=objective.max_step,
            column_share_by_tree=float(self.colsample_bytree),
            direction=np.zeros(0, np.int8) if signs is None else signs,
            max_path_columns={"no_interactions": 1, "pairwise": 2}.get(
                str(self.interaction_cst), 0
            ),
        ).with_groups(self._groups(table.schema))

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
        groups.append(sorted(set(range(len(schema.columns))).difference(*groups)))
        return list(map(schema.with_features_of, groups))
