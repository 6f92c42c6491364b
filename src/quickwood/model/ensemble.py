"""The one type that every tree model is stored as."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from quickwood.features.feature import CellFeature
from quickwood.model.entries import Entries, entries_of, vote_entries
from quickwood.model.trees import Trees, make_trees
from quickwood.runtime.arrays import Floats
from quickwood.runtime.cached import cached_property

Link = Literal["identity", "logistic", "softmax", "exp"]
Combiner = Literal["sum", "mean", "vote", "median", "weighted_median"]
Layout = TypeVar("Layout")


class OffsetColumn(NamedTuple):
    """A column of the table that is added to one raw score, and that no tree reads."""

    column: int
    output: int
    is_exposure: bool  # Then its logarithm is added, which multiplies the prediction by it.
    mean: float = 0.0  # Of what it added in training. SHAP values are measured from there.


@dataclasses.dataclass(frozen=True, eq=False)
class Ensemble:
    """Trees and how their leaves become a prediction.

    The raw score is `base_score` plus any offsets plus the trees' values, combined as:

    - sum: times the trees' weights; mean: the same, over the total weight;
    - vote: each tree's share of the total weight goes to its leaf's first largest value, in each
      of the `output_sizes` groups;
    - median: the median of each output; weighted_median: the lowest value at which the running
      weight reaches half the total.

    Only a sum may have trees that are narrower than the model. The link maps the raw score to the
    prediction; "logistic" has an output for each label, the probability of its second class.
    """

    trees: Trees
    n_columns: int  # Derived column `i` has the number `n_columns + i`.
    base_score: Floats  # One for each output.
    combiner: Combiner = "sum"
    link: Link = "identity"
    # What `gain` and `leaf_impurity` measure: "gini", "entropy", "squared_error", "absolute_error",
    # "poisson", or "loss" for a booster. Impurities are means over the targets, as in scikit-learn.
    criterion: str = "loss"
    output_sizes: tuple[int, ...] = ()  # Classes of each target, where leaves hold class shares.
    derived: tuple[CellFeature, ...] = ()
    offset_columns: tuple[OffsetColumn, ...] = ()
    needs_offset: bool = False  # It was fitted on an `offset` array, so predictions need one too.
    # In a model from XGBoost, the offset takes the place of `base_score`.
    offset_replaces_base: bool = False
    margin_unit: float = 1.0  # What users see as the raw score, and give as offset, over ours.
    _layouts: dict[Any, Any] = dataclasses.field(default_factory=dict, init=False, repr=False)

    @property
    def n_trees(self) -> int:
        return len(self.trees.weight)

    @property
    def n_outputs(self) -> int:
        return len(self.base_score)

    @cached_property
    def has_offsets(self) -> bool:
        return self.needs_offset or bool(self.offset_columns)

    @cached_property
    def has_several_labels(self) -> bool:
        return self.link == "logistic" and len(self.base_score) > 1

    @property
    def added_entries(self) -> Entries:
        """The non-zero leaf values that a sum, mean or vote adds up."""
        if self.combiner == "vote":
            return vote_entries(self.trees, self.output_sizes)
        return entries_of(self.trees)

    @property
    def added_values(self) -> Floats:
        """`added_entries` as a full table, which for sparse trees may be very large."""
        trees = self.trees
        if self.combiner != "vote" and not trees.is_sparse:
            return trees.values
        return self.added_entries.table(np.arange(trees.n_value_rows), trees.values.shape[1])

    def widened(self, n_columns: int) -> "Ensemble":
        """The same model for a table with further columns at its end, which it does not read."""
        if n_columns == self.n_columns:
            return self
        columns = self.trees.column.copy()
        columns[columns >= self.n_columns] += n_columns - self.n_columns
        trees = self.trees._replace(column=columns)
        return dataclasses.replace(self, trees=trees, n_columns=n_columns)

    def layout(self, build: Callable[["Ensemble"], Layout]) -> Layout:
        """`build(self)`, kept for later calls but never saved or pickled."""
        if build not in self._layouts:
            self._layouts[build] = build(self)
        return self._layouts[build]

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_layouts": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Read-only memory maps would make every kernel compile a second time.
        trees = make_trees(**state["trees"]._asdict())
        self.__dict__.update(state, trees=trees, base_score=np.array(state["base_score"]))
