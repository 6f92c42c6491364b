"""The parameters of trees and their ensembles: each is declared and checked here, once."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.utils._param_validation import HasMethods, Interval, RealNotInt, StrOptions

from quickwood.data.limits import MAX_ROWS
from quickwood.data.training import TrainingTable, training_table
from quickwood.grow.cart.grower import TreeRules
from quickwood.runtime.arrays import Ints
from quickwood.selection.expansion import Wanted, continued, expand, is_automatic

_COUNT = Interval(Integral, 1, None, closed="left")
_FRACTION = Interval(RealNotInt, 0, 1, closed="right")
_NOT_NEGATIVE = Interval(Real, 0, None, closed="left")
# Up to here, a leaf holds a share for every class, and vector instructions add them all at once.
_MOST_FULL_CLASSES = 32
_SAME_CRITERION = {"log_loss": "entropy", "friedman_mse": "squared_error"}

CONSTRAINTS: dict[str, Any] = {
    "splitter": [StrOptions({"best", "random"})],
    "max_depth": [_COUNT, None],
    "min_samples_split": [Interval(Integral, 2, None, closed="left"), _FRACTION],
    "min_samples_leaf": [_COUNT, Interval(RealNotInt, 0, 1, closed="neither")],
    "min_weight_fraction_leaf": [Interval(Real, 0, 0.5, closed="both")],
    "max_features": [_COUNT, _FRACTION, StrOptions({"sqrt", "log2"}), None],
    "max_leaf_nodes": [Interval(Integral, 2, None, closed="left"), None],
    "min_impurity_decrease": [_NOT_NEGATIVE],
    "ccp_alpha": [_NOT_NEGATIVE],
    "monotonic_cst": ["array-like", dict, None],
    "categorical_features": ["array-like", StrOptions({"from_dtype"}), None],
    "date_features": ["array-like", "boolean", StrOptions({"auto"})],
    "text_features": ["array-like", "boolean", StrOptions({"auto"})],
    "categorical_split": [StrOptions({"binary", "multiway"})],
    "min_category_rows": [_COUNT],
    "random_state": ["random_state"],
    "estimator": [HasMethods(["fit", "predict"]), None],
    "n_estimators": [_COUNT],
    "max_samples": [
        Interval(Integral, 1, MAX_ROWS, closed="both"),
        Interval(RealNotInt, 0, None, closed="neither"),
        None,
    ],
    "oob_score": ["boolean", callable],
    "n_jobs": [Integral, None],
    "verbose": ["verbose"],
    "learning_rate": [Interval(Real, 0, None, closed="neither")],
    "loss": [StrOptions({"linear", "square", "exponential"})],
    "tol": [_NOT_NEGATIVE, None],
    **{
        name: ["boolean"]
        for name in ("bootstrap", "bootstrap_features", "warm_start", "quantiles", "resample")
    },
}
CLASSIFIER_CONSTRAINTS = {
    **CONSTRAINTS,
    "criterion": [StrOptions({"gini", "entropy", "log_loss"})],
    "class_weight": [dict, list, StrOptions({"balanced"}), None],
    "aggregation": [StrOptions({"mean", "vote"})],
}
REGRESSOR_CONSTRAINTS = {
    **CONSTRAINTS,
    "criterion": [StrOptions({"squared_error", "friedman_mse", "absolute_error", "poisson"})],
    "aggregation": [StrOptions({"mean", "median"})],
}


def count_of(given: float, total: int) -> int:
    """A parameter that is a count, or a fraction of `total`."""
    return int(given) if isinstance(given, Integral) else max(1, int(given * total))


@dataclass(eq=False, repr=False, kw_only=True)
class TreeParameters:
    """How one tree is grown. These mean what they do in scikit-learn, and add:

    categorical_features : names, positions or a mask
        Number columns to treat as categories. Text and categorical columns always are.
    date_features : "auto", False, or names, positions or a mask
        The date columns whose hour, weekday and other parts, and differences, are learned from.
    text_features : "auto", False, or names, positions or a mask
        The columns whose words are learned from. "auto" is off for a single tree.
    categorical_split : "binary" or "multiway"
        Two sets of categories at a split, or one branch for each, as in ID3.
    min_category_rows : int
        A category with fewer training rows is treated as missing.
    """

    criterion: str
    max_depth: int | None = None
    min_samples_split: float = 2
    min_samples_leaf: float = 1
    min_weight_fraction_leaf: float = 0.0
    max_features: float | str | None = None
    max_leaf_nodes: int | None = None
    min_impurity_decrease: float = 0.0
    ccp_alpha: float = 0.0
    monotonic_cst: Any = None
    categorical_features: Any = None
    date_features: Any = "auto"
    text_features: Any = "auto"
    categorical_split: str = "binary"
    min_category_rows: int = 2
    random_state: Any = None

    def _read_table(
        self, X: Any, y: Any, sample_weight: Any, reads_text: bool = True, **options: Any
    ) -> TrainingTable:
        """`options` go to `training_table`. `reads_text` is what `text_features="auto"` means."""
        class_weight = getattr(self, "class_weight", None)
        table = training_table(
            X,
            y,
            sample_weight,
            classify=is_classifier(self),
            categorical_features=self.categorical_features,
            class_weight=None if class_weight == "balanced_subsample" else class_weight,
            min_category_rows=self.min_category_rows,
            **options,
        )
        if "schema" in options:
            return continued(table, options.get("n_jobs"))
        return expand(table, wanted_features(self, table, reads_text), None, options.get("n_jobs"))

    def _columns_per_split(self, n_columns: int) -> int:
        given = self.max_features
        if isinstance(given, str):
            return max(1, int(math.sqrt(n_columns) if given == "sqrt" else math.log2(n_columns)))
        return n_columns if given is None else min(count_of(given, n_columns), n_columns)

    def _rules(self, table: TrainingTable, splitter: str, n_columns: int) -> TreeRules:
        """The rules for a tree that may use `n_columns` of the table's columns."""
        n_rows = len(table.weights)
        if self.criterion == "poisson" and (table.targets.min() < 0 or table.targets.max() == 0):
            raise ValueError("criterion='poisson' needs y to be nowhere negative and not all zero")

        def rows(given: float) -> int:
            count = int(given) if isinstance(given, Integral) else math.ceil(given * n_rows)
            return min(count, n_rows + 1)

        return TreeRules(
            criterion=_SAME_CRITERION.get(self.criterion, self.criterion),
            splitter=splitter,
            max_depth=self.max_depth and rows(self.max_depth),
            min_samples_split=max(2, rows(self.min_samples_split)),
            min_samples_leaf=rows(self.min_samples_leaf),
            min_weight_fraction_leaf=float(self.min_weight_fraction_leaf),
            min_impurity_decrease=float(self.min_impurity_decrease),
            max_features=self._columns_per_split(n_columns),
            max_leaf_nodes=self.max_leaf_nodes and rows(self.max_leaf_nodes),
            multiway=self.categorical_split == "multiway",
            monotonic=monotonic_signs(self.monotonic_cst, table),
            ccp_alpha=float(self.ccp_alpha),
            is_sparse=max(table.output_sizes, default=0) > _MOST_FULL_CLASSES,
        )


def monotonic_signs(given: Any, table: TrainingTable) -> Ints | None:
    """`monotonic_cst`, a sign for each column or a dict of signs by name, by encoded column."""
    if given is None:
        return None
    names = table.schema.names
    if isinstance(given, Mapping):
        if unknown := set(given) - set(names):
            raise ValueError(f"monotonic_cst has {unknown.pop()!r}, which is not a column of X")
        given = [given.get(name, 0) for name in names]
    signs = np.asarray(given)
    if signs.shape != (len(names),) or not np.isin(signs, (-1, 0, 1)).all():
        raise ValueError(f"monotonic_cst must be -1, 0 or 1 for each of the {len(names)} columns")
    if not signs.any():
        return None
    if table.targets.shape[1] > 1 or sum(table.output_sizes) > 2:
        raise ValueError("monotonic_cst is not supported with multiclass or multiple outputs")
    if len(unordered := np.flatnonzero(signs * table.schema.n_levels[: len(names)])):
        raise ValueError(f"monotonic_cst constrains {names[unordered[0]]!r}, which has no order")
    for feature in table.schema.features:
        if len(constrained := [source for source in feature.sources if signs[source]]):
            raise ValueError(
                f"monotonic_cst cannot hold for {names[constrained[0]]!r}, as the model already "
                f"has {feature.kind} features of it"
            )
    return np.pad(signs.astype(np.int8), (0, table.schema.width - len(names)))


def wanted_features(model: Any, table: TrainingTable, reads_text: bool = True) -> Wanted:
    """The features of dates and text that an estimator's parameters ask for."""
    signs = monotonic_signs(model.monotonic_cst, table)
    return Wanted(
        model.date_features,
        model.text_features if reads_text or not is_automatic(model.text_features) else False,
        model.categorical_features,
        () if signs is None else np.flatnonzero(signs).tolist(),
        may_pair=getattr(model, "interaction_cst", None) is None,
    )
