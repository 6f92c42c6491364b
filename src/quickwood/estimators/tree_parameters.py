"""How a tree is grown: the parameters of trees and forests, and what they come to on a table."""

import math
from collections.abc import Mapping
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from quickwood.data.training import TrainingTable, training_table
from quickwood.estimators.base import Estimator
from quickwood.estimators.declarations import (
    ARRAY,
    BOOL,
    COUNT,
    DICT,
    NOT_NEGATIVE,
    SHARE,
    estimator,
    instance,
    number,
    parameter,
    whole,
)
from quickwood.grow.cart.grower import TreeRules
from quickwood.runtime.arrays import Ints
from quickwood.selection.expansion import Wanted, continued, expand, is_automatic

# Up to here, a leaf holds a share for every class, and vector instructions add them all at once.
_MOST_FULL_CLASSES = 32
_SAME_CRITERION = {"log_loss": "entropy", "friedman_mse": "squared_error"}
SEEDS = whole(0, 2**32 - 1), instance("RandomState", np.random.RandomState), None


def count_of(given: float, total: int) -> int:
    """A parameter that is a count, or a fraction of `total`."""
    return int(given) if isinstance(given, Integral) else max(1, int(given * total))


def row_count(given: float, n_rows: int) -> int:
    """A limit that is a count, or a share of the rows. More than all the rows is one more."""
    count = int(given) if isinstance(given, Integral) else math.ceil(given * n_rows)
    return min(count, n_rows + 1)


def columns_per_split(max_features: float | str | None, n_columns: int) -> int:
    if isinstance(max_features, str):
        return max(1, int((math.sqrt if max_features == "sqrt" else math.log2)(n_columns)))
    return n_columns if max_features is None else min(count_of(max_features, n_columns), n_columns)


@estimator
class TreeParameters(Estimator):
    """What a single tree and a forest share."""

    max_depth: int | None = parameter(
        "The most splits on the way from the root to a leaf.", COUNT, None, default=None
    )
    min_samples_split: float = parameter(
        "The fewest rows in a node that is split: a count, or a share of the table.",
        whole(2), SHARE, default=2,
    )  # fmt: skip
    min_samples_leaf: float = parameter(
        "The fewest rows in a leaf: a count, or a share of the table.",
        COUNT, number("(0, 1)"), default=1,
    )  # fmt: skip
    min_weight_fraction_leaf: float = parameter(
        "The smallest share of the total weight in a leaf.", number("[0, 0.5]"), default=0.0
    )
    max_features: float | str | None = parameter(
        "The columns that are tried at each split: a count, a share, a function of their number, "
        "or None for all.",
        COUNT, SHARE, "sqrt", "log2", None, default=None,
    )  # fmt: skip
    max_leaf_nodes: int | None = parameter(
        "The most leaves. With a limit, the best split is made first.", whole(2), None, default=None
    )
    min_impurity_decrease: float = parameter(
        "The least fall in impurity, times the node's share of the weight, that a split must give.",
        NOT_NEGATIVE, default=0.0,
    )  # fmt: skip
    ccp_alpha: float = parameter(
        "The cost of a leaf. Once a tree is grown, branches that gain less are pruned.",
        NOT_NEGATIVE, default=0.0,
    )  # fmt: skip
    monotonic_cst: Any = parameter(
        "1, -1 or 0 for each column, or a dict by name: whether the prediction may only rise with "
        "it, only fall, or is free. Of two classes it constrains the second's probability. Not "
        "with more classes, several targets or unordered categories.",
        ARRAY, DICT, None, default=None,
    )  # fmt: skip
    categorical_features: Any = parameter(
        "The names, positions or mask of number columns to treat as categories. Text and "
        "categorical columns always are.",
        ARRAY, "from_dtype", None, default=None,
    )  # fmt: skip
    date_features: Any = parameter(
        "The names, positions or mask of the date columns whose hour, weekday and other parts, and "
        "differences, are learned from. False turns this off.",
        ARRAY, BOOL, "auto", default="auto",
    )  # fmt: skip
    text_features: Any = parameter(
        "The names, positions or mask of the columns whose words are learned from. False turns "
        'this off. "auto" finds free text, except for a single tree or with `warm_start`.',
        ARRAY, BOOL, "auto", default="auto",
    )  # fmt: skip
    categorical_split: str = parameter(
        "Two sets of categories at a split, or one branch for each, as in ID3. The latter excludes "
        "`max_leaf_nodes`, pruning, `monotonic_cst`, and the absolute and Poisson criteria.",
        "binary", "multiway", default="binary",
    )  # fmt: skip
    min_category_rows: int = parameter(
        "A category with fewer training rows is treated as missing.", COUNT, default=2
    )
    random_state: Any = parameter(
        "Seeds every random choice. The same seed and data give the same model.",
        *SEEDS, default=None,
    )  # fmt: skip

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        if tags.classifier_tags:
            tags.classifier_tags.multi_label = True
        return tags

    def _read_table(
        self, X: Any, y: Any, sample_weight: Any, reads_text: bool = True, **options: Any
    ) -> TrainingTable:
        """Encode the rows, and add the features of their dates and text.

        `options` go to `training_table`. `reads_text` is what `text_features="auto"` means.
        """
        class_weight = self._parameter("class_weight")
        table = training_table(
            X,
            y,
            sample_weight,
            classify=self._task.has_classes,
            categorical_features=self.categorical_features,
            class_weight=None if class_weight == "balanced_subsample" else class_weight,
            min_category_rows=self.min_category_rows,
            **options,
        )
        if "schema" in options:
            return continued(table, options.get("n_jobs"))
        return expand(table, wanted_features(self, table, reads_text), None, options.get("n_jobs"))

    def _rules(self, table: TrainingTable, splitter: str, n_columns: int) -> TreeRules:
        """The rules for a tree that may use `n_columns` of the table's columns."""
        n_rows, criterion = len(table.weights), self._parameter("criterion")
        if criterion == "poisson" and (table.targets.min() < 0 or table.targets.max() == 0):
            raise ValueError("criterion='poisson' needs y to be nowhere negative and not all zero")

        rows = partial(row_count, n_rows=n_rows)
        return TreeRules(
            criterion=_SAME_CRITERION.get(criterion, criterion),
            splitter=splitter,
            max_depth=self.max_depth and rows(self.max_depth),
            min_samples_split=max(2, rows(self.min_samples_split)),
            min_samples_leaf=rows(self.min_samples_leaf),
            min_weight_fraction_leaf=float(self.min_weight_fraction_leaf),
            min_impurity_decrease=float(self.min_impurity_decrease),
            max_features=columns_per_split(self.max_features, n_columns),
            max_leaf_nodes=self.max_leaf_nodes and rows(self.max_leaf_nodes),
            multiway=self.categorical_split == "multiway",
            monotonic=monotonic_signs(self.monotonic_cst, table, table.targets.shape[1] > 1),
            ccp_alpha=float(self.ccp_alpha),
            is_sparse=max(table.output_sizes, default=0) > _MOST_FULL_CLASSES,
        )


def monotonic_signs(
    given: Any, table: TrainingTable, has_several_outputs: bool = False
) -> Ints | None:
    """`monotonic_cst`, a sign for each column or a dict of signs by name, by encoded column."""
    if given is None:
        return None
    columns = table.schema.columns
    if isinstance(given, Mapping):
        named, given = given, np.zeros(len(columns), np.asarray([0, *given.values()]).dtype)
        for name, sign in named.items():
            if not isinstance(name, str) or (position := table.schema.position_of(name)) is None:
                raise ValueError(f"monotonic_cst has {name!r}, which is not a column of X")
            given[position] = sign
    signs = np.asarray(given)
    if signs.shape != (len(columns),) or not np.isin(signs, (-1, 0, 1)).all():
        raise ValueError(f"monotonic_cst must be -1, 0 or 1 for each of the {len(columns)} columns")
    if not signs.any():
        return None
    if has_several_outputs or sum(table.output_sizes) > 2:
        raise ValueError("monotonic_cst is not supported with multiclass or multiple outputs")
    if len(unordered := np.flatnonzero(signs * table.schema.n_levels[: len(columns)])):
        name = columns[unordered[0]].name
        raise ValueError(f"monotonic_cst constrains {name!r}, which has no order")
    for feature in table.schema.features:
        if len(constrained := [source for source in feature.sources if signs[source]]):
            raise ValueError(
                f"monotonic_cst cannot hold for {columns[constrained[0]].name!r}, as the model "
                f"already has {feature.kind} features of it"
            )
    return np.pad(signs.astype(np.int8), (0, table.schema.width - len(columns)))


def wanted_features(model: Any, table: TrainingTable, reads_text: bool = True) -> Wanted:
    """The features of dates and text that an estimator's parameters ask for."""
    signs = monotonic_signs(model.monotonic_cst, table)
    return Wanted(
        model.date_features,
        model.text_features if reads_text or not is_automatic(model.text_features) else False,
        model.categorical_features,
        () if signs is None else np.flatnonzero(signs).tolist(),
        may_pair=model._parameter("interaction_cst") is None,
    )
