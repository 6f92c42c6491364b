"""A booster's parameters, and what they come to on a given table."""

import copy
import dataclasses
from typing import Any

import numpy as np

from quickwood.data.schema import Schema
from quickwood.data.training import TrainingTable
from quickwood.estimators.base import Estimator
from quickwood.estimators.declarations import (
    BOOL,
    COUNT,
    DICT,
    FUNCTION,
    INT,
    LIST,
    NOT_NEGATIVE,
    POSITIVE,
    STR,
    check_parameters,
    estimator,
    number,
    parameter,
    same_as,
    whole,
)
from quickwood.estimators.forest import Forest
from quickwood.estimators.tree_parameters import monotonic_signs
from quickwood.grow.boost.state import Rules
from quickwood.objectives.objective import Objective
from quickwood.objectives.several import Several
from quickwood.runtime.arrays import Ints
from quickwood.selection.config import Choices, Config
from quickwood.selection.defaults import Request
from quickwood.selection.splits import VALIDATIONS

_SHARE = number("(0, 1]")


@estimator
class BoostingParameters(Estimator):
    """The parameters of every booster. Each "auto" is chosen from the data; see `params_`."""

    n_estimators: int | str = parameter(
        'The number of rounds. With "auto" the rounds, and every other "auto", are chosen on '
        'held-out rows. A number asks for a plain booster, in which "auto" is the plain value that '
        "is given below.",
        COUNT, "auto", default="auto",
    )  # fmt: skip
    effort: str = parameter(
        'With "best", a fit tries more kinds of model on more folds and averages more of them, in '
        "several times as long. It needs `n_estimators=\"auto\"`.",
        "normal", "best", default="normal",
    )  # fmt: skip
    settings: Any = parameter(
        "The `params_` of a fitted booster, whose choices are then used with no search.",
        DICT, None, default=None,
    )  # fmt: skip
    learning_rate: float | str = parameter(
        "Multiplies each leaf. Plain: 0.1.", POSITIVE, "auto", default="auto"
    )
    max_leaf_nodes: int | str | None = parameter(
        "The most leaves in a tree, which grows best split first. Plain: 31, or no limit if "
        "`max_depth` is given.",
        whole(2), None, "auto", default="auto",
    )  # fmt: skip
    max_depth: int | None = same_as(Forest, "max_depth", default=None)
    min_samples_leaf: int | str = parameter(
        "The fewest rows in a leaf. Plain: 20.", COUNT, "auto", default="auto"
    )
    min_child_weight: float = parameter(
        "The smallest sum of hessians in a leaf.", NOT_NEGATIVE, default=1e-3
    )
    l1_regularization: float = parameter(
        "The penalty on the size of a leaf's value.", NOT_NEGATIVE, default=0.0
    )
    l2_regularization: float | str = parameter(
        "The penalty on the square of a leaf's value. Plain: 0.",
        NOT_NEGATIVE, "auto", default="auto",
    )  # fmt: skip
    subsample: float | str = parameter(
        "Each row's chance of being in a tree. Plain: 1.", _SHARE, "auto", default="auto"
    )
    max_features: float | str = parameter(
        "The share of a tree's columns that each split may use. Plain: 1.",
        _SHARE, "auto", default="auto",
    )  # fmt: skip
    colsample_bytree: float = parameter(
        "The share of the columns that each tree may use.", _SHARE, default=1.0
    )
    max_bins: int | str = parameter(
        "The most bins for a column; splits lie between bins. Plain: 255, or fewer above 2,056 "
        "columns.",
        whole(2, 65535), "auto", default="auto",
    )  # fmt: skip
    categorical_features: Any = same_as(Forest, "categorical_features", default=None)
    date_features: Any = same_as(Forest, "date_features", default="auto")
    text_features: Any = same_as(Forest, "text_features", default="auto")
    min_category_rows: int = same_as(Forest, "min_category_rows", default=2)
    exposure_column: str | int | None = parameter(
        "The name or position of a column of X, such as years insured, that multiplies the "
        'prediction and is not a feature. It needs the loss "poisson", "gamma" or "tweedie".',
        STR, INT, None, default=None,
    )  # fmt: skip
    offset_column: Any = parameter(
        "The name or position of a column of X that is added to the raw score and is not a "
        "feature. With several targets or three or more classes, a list of one column for each.",
        STR, INT, LIST, None, default=None,
    )  # fmt: skip
    derived_columns: bool | str = parameter(
        "Whether to add counts and mean targets of categories, and combine pairs of columns. "
        "Plain: False.",
        BOOL, "auto", default="auto",
    )  # fmt: skip
    shared_trees: bool | str = parameter(
        "Whether several targets, several labels, or three or more classes share one tree a round, "
        "rather than have one each. Plain: False.",
        BOOL, "auto", default="auto",
    )  # fmt: skip
    monotonic_cst: Any = same_as(Forest, "monotonic_cst", default=None)
    interaction_cst: Any = parameter(
        "Groups of columns, by name or position; each path through a tree keeps within one. The "
        'columns that no group names form one more. "pairwise" allows any two columns on a path, '
        'and "no_interactions" one.',
        LIST, "pairwise", "no_interactions", None, default=None,
    )  # fmt: skip
    early_stopping: bool | str = parameter(
        "Whether to end at the round with the best held-out score. Plain: only with `X_val`.",
        BOOL, "auto", default="auto",
    )  # fmt: skip
    validation: str = parameter(
        'Which rows are held out. "auto" takes the latest if the rows are in time order.',
        *VALIDATIONS, default="auto",
    )  # fmt: skip
    scoring: Any = parameter(
        'What early stopping follows: "loss", a scikit-learn scorer or its name, or None for the '
        "estimator's `score`.",
        STR, FUNCTION, None, default="loss",
    )  # fmt: skip
    validation_fraction: float | str = parameter(
        "The share of the rows that is held out, or their count. Plain: 0.1.",
        number("(0, 1)"), COUNT, "auto", default="auto",
    )  # fmt: skip
    n_iter_no_change: int | str = parameter(
        "How many rounds without a better held-out score end the fit. Plain: 10.",
        COUNT, "auto", default="auto",
    )  # fmt: skip
    tol: float = parameter(
        "How much the held-out score must rise to count as better.", NOT_NEGATIVE, default=0.0
    )
    warm_start: bool = same_as(Forest, "warm_start", default=False)
    max_time: float | None = parameter(
        "Seconds after which no round is started. There is always one round.",
        POSITIVE, None, default=None,
    )  # fmt: skip
    n_jobs: int | None = same_as(Forest, "n_jobs", default=None)
    device: str = parameter(
        "Where to fit. The model predicts on the CPU either way; see `quickwood.on_gpu`.",
        "cpu", "cuda", default="cpu",
    )  # fmt: skip
    verbose: int = same_as(Forest, "verbose", default=0)
    random_state: Any = same_as(Forest, "random_state", default=None)

    @property
    def _wants_quantiles(self) -> bool:
        given = self._parameter("quantiles")
        return bool(given) if np.ndim(given) == 0 else True

    def _may_share_trees(self, objective: Objective) -> bool:
        is_built_in = objective.link == "softmax" and objective.formula is not None
        return (is_built_in and objective.n_outputs > 1) or isinstance(objective, Several)

    def _request(self, objective: Objective, n_columns: int, has_validation_rows: bool) -> Request:
        """The settings that are not left at "auto", after the checks that they go together."""
        values = {one.name: getattr(self, one.name, "auto") for one in dataclasses.fields(Config)}
        given = {name: np.asarray(v).item() for name, v in values.items() if v != "auto"}
        if self.max_depth is not None:
            given.setdefault("max_leaf_nodes", None)
        # An additive model's trees have a leaf for each bin, whatever the limits on a tree.
        limits_trees = given.keys() & {"max_leaf_nodes", "min_samples_leaf", "max_bins"}
        limits_leaves = self.l1_regularization or self.min_child_weight > Rules().min_leaf_hessian
        if limits_trees or limits_leaves or has_validation_rows:
            given["curve_share"] = 0.0
        may_share_trees = self._may_share_trees(objective)
        if given.get("shared_trees") and objective.n_outputs > 1 and not may_share_trees:
            raise ValueError("shared_trees=True needs loss='log_loss'")
        if has_validation_rows and not given.get("early_stopping", True):
            raise ValueError("X_val and y_val are for early stopping, but early_stopping=False")
        if self.warm_start and given.get("derived_columns"):
            raise ValueError("derived_columns=True cannot be combined with warm_start")
        is_tuned = self.n_estimators == "auto" and not self.warm_start
        if self.effort == "best" and not (is_tuned and given.get("early_stopping", True)):
            raise ValueError(
                "effort='best' is a search, so it cannot be combined with a number of "
                "n_estimators, warm_start or early_stopping=False"
            )
        if self.settings is not None and (has_validation_rows or not is_tuned):
            raise ValueError(
                "settings has the rounds already, so it cannot be combined with a number of "
                "n_estimators, warm_start or X_val"
            )
        return Request(
            given,
            objective,
            n_columns,
            is_tuned=is_tuned,
            has_validation_rows=has_validation_rows,
            may_share_trees=may_share_trees,
            effort=self.effort,
            frozen=None if self.settings is None else self._frozen_choices(given, may_share_trees),
            tolerance=self.tol,
            max_time=self.max_time,
            verbose=self.verbose,
        )

    def _frozen_choices(self, given: dict[str, Any], may_share_trees: bool) -> Choices:
        choices = Choices.from_params(self.settings)
        for member in choices.members:
            alike = copy.copy(self)
            alike.set_params(**{k: v for k, v in vars(member).items() if k in vars(self)})
            check_parameters(alike)
        return choices.for_fit(given if may_share_trees else given | {"shared_trees": False})

    def _fixed_rules(self, table: TrainingTable, objective: Objective) -> Rules:
        """The rules of growth that have no "auto", and so are the same in every trial."""
        signs = monotonic_signs(self.monotonic_cst, table, objective.n_outputs > 1)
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

    def _groups(self, schema: Schema) -> list[Ints]:
        """The columns in each group of `interaction_cst`. Those that none names form one more."""
        if self.interaction_cst is None or isinstance(self.interaction_cst, str):
            return []
        is_left_over = np.ones(len(schema.columns), bool)

        def position(member: Any) -> int:
            found = schema.position_of(member) if isinstance(member, str) else member
            if found is None or found % 1 or not 0 <= found < len(is_left_over):
                raise KeyError(member)
            is_left_over[int(found)] = False
            return int(found)

        try:
            groups = [
                np.array(sorted(set(map(position, one))), int) for one in self.interaction_cst
            ]
        except (KeyError, TypeError) as error:
            raise ValueError(f"interaction_cst must be groups of columns of X: {error}") from None
        groups.append(np.flatnonzero(is_left_over))
        return [np.array(schema.with_features_of(g), int) if schema.features else g for g in groups]
