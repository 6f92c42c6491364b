"""Single decision trees."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from sklearn.base import MultiOutputMixin
from sklearn.utils import Bunch

from quickwood.data.training import TrainingTable
from quickwood.estimators.base import TreeClassifier, TreeModel, TreeRegressor, draw_seeds
from quickwood.estimators.parameters import (
    CLASSIFIER_CONSTRAINTS,
    REGRESSOR_CONSTRAINTS,
    TreeParameters,
)
from quickwood.grow.cart.grower import TreeGrower, TreeRules
from quickwood.grow.forest import as_ensemble, make_growers
from quickwood.model.ensemble import Ensemble
from quickwood.model.nodes import Nodes, node_shapes, node_table
from quickwood.model.trees import CHAINED
from quickwood.predict.leaves import path_matrix
from quickwood.runtime.arrays import Ints
from quickwood.runtime.threads import thread_count


def _only_tree(ensemble: Ensemble) -> Nodes:
    return node_table(ensemble, 0)


def _only_shape(ensemble: Ensemble) -> Nodes:
    return node_shapes(ensemble, 0)


class SeveralTargets(MultiOutputMixin):
    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        if tags.classifier_tags:
            tags.classifier_tags.multi_label = True
        return tags


@dataclass(eq=False, repr=False, kw_only=True)
class DecisionTree(TreeParameters, SeveralTargets, TreeModel):
    splitter: str = "best"

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Grow the tree on an array, sparse matrix or frame, which may hold text and gaps."""
        table, rules, grower, seed = self._prepare(X, y, sample_weight)
        tree = grower.grow(table.weights, seed)
        return self._set_fitted(table, ensemble_=as_ensemble(tree, table, rules))

    def cost_complexity_pruning_path(self, X: Any, y: Any, sample_weight: Any = None) -> Bunch:
        """The `ccp_alphas` at which the unpruned tree loses leaves, and its `impurities` then."""
        table, _, grower, seed = self._prepare(X, y, sample_weight)
        alphas, impurities = grower.pruning_path(table.weights, seed)
        return Bunch(ccp_alphas=alphas, impurities=impurities)

    def _prepare(
        self, X: Any, y: Any, sample_weight: Any
    ) -> tuple[TrainingTable, TreeRules, TreeGrower, int]:
        self._validate_params()
        table = self._read_table(X, y, sample_weight, reads_text=False, multi_output=True)
        splitter = "exact" if self.splitter == "best" else "random"
        rules = self._rules(table, splitter, table.matrix.shape[1])
        rules = replace(rules, min_level_rows=self.min_category_rows)
        [grower] = make_growers(table, rules, 1, thread_count())
        return table, rules, grower, draw_seeds(self.random_state, 1)[0]

    @property
    def tree_(self) -> Nodes:
        """A read-only view of the nodes, under scikit-learn's array names."""
        self._check_fitted()
        return self.ensemble_.layout(_only_tree)

    @property
    def max_features_(self) -> int:
        return self._columns_per_split(self.schema_.width)

    def apply(self, X: Any) -> Ints:
        """The number in `tree_` of the leaf that each row reaches."""
        return super().apply(X)[:, 0]

    def decision_path(self, X: Any) -> Any:
        """A sparse matrix that marks the nodes that each row passes through."""
        reached = self.apply(X)
        return path_matrix(self.ensemble_.layout(_only_shape), reached)

    def get_depth(self) -> int:
        """The most questions on any path. A multiway node asks one."""
        self._check_fitted()
        nodes = self.ensemble_.layout(_only_shape)
        if not (nodes.flags & CHAINED).any():
            return nodes.max_depth
        depth = np.zeros(nodes.node_count, np.int64)
        for node in nodes.split_nodes:
            below = depth[node] + (nodes.flags[node] & CHAINED == 0)
            depth[nodes.children_left[node]] = depth[nodes.children_right[node]] = below
        return int(depth.max())

    def get_n_leaves(self) -> int:
        """The leaves that hold training rows."""
        self._check_fitted()
        return int(np.count_nonzero(self.ensemble_.trees.leaf_weight))


@dataclass(eq=False, repr=False, kw_only=True)
class DecisionTreeClassifier(DecisionTree, TreeClassifier):
    """An exact CART or ID3 tree for classes. `TreeParameters` describes the parameters."""

    _parameter_constraints = CLASSIFIER_CONSTRAINTS

    criterion: str = "gini"
    class_weight: Any = None


@dataclass(eq=False, repr=False, kw_only=True)
class DecisionTreeRegressor(DecisionTree, TreeRegressor):
    """An exact CART tree for numbers. `TreeParameters` describes the parameters."""

    _parameter_constraints = REGRESSOR_CONSTRAINTS

    criterion: str = "squared_error"
