"""Single decision trees."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.utils import Bunch

from quickwood.data.training import TrainingTable
from quickwood.estimators.base import Classifier, Regressor, draw_seeds
from quickwood.estimators.declarations import (
    DICT,
    LIST,
    check_parameters,
    estimator,
    parameter,
)
from quickwood.estimators.tree_parameters import TreeParameters, columns_per_split
from quickwood.grow.cart.grower import TreeGrower, TreeRules
from quickwood.grow.forest import as_ensemble, make_growers
from quickwood.model.ensemble import Ensemble
from quickwood.model.files.container import require
from quickwood.model.nodes import Nodes, node_shapes, node_table
from quickwood.model.trees import CHAINED
from quickwood.predict.leaves import path_matrix
from quickwood.runtime.arrays import Ints
from quickwood.runtime.docstrings import described
from quickwood.runtime.threads import thread_count


def _only_tree(ensemble: Ensemble) -> Nodes:
    return node_table(ensemble, 0)


def _only_shape(ensemble: Ensemble) -> Nodes:
    return node_shapes(ensemble, 0)


@estimator
class DecisionTree(TreeParameters):
    """One tree, whose splits are searched exactly."""

    splitter: str = parameter(
        "Whether each column offers its best threshold, or one random one.",
        "best", "random", default="best",
    )  # fmt: skip

    @described()
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Grow the tree.

        Returns
        -------
        self
        """
        table, rules, grower, seed = self._prepare(X, y, sample_weight)
        return self._set_fitted(table, as_ensemble(grower.grow(table.weights, seed), table, rules))

    @described()
    def cost_complexity_pruning_path(self, X: Any, y: Any, sample_weight: Any = None) -> Bunch:
        """Find the values of `ccp_alpha` at which the unpruned tree loses leaves.

        Returns
        -------
        path : Bunch
            `ccp_alphas`, and the `impurities` of the trees that they leave.
        """
        table, _, grower, seed = self._prepare(X, y, sample_weight)
        alphas, impurities = grower.pruning_path(table.weights, seed)
        return Bunch(ccp_alphas=alphas, impurities=impurities)

    def _prepare(
        self, X: Any, y: Any, sample_weight: Any
    ) -> tuple[TrainingTable, TreeRules, TreeGrower, int]:
        check_parameters(self)
        table = self._read_table(X, y, sample_weight, reads_text=False, multi_output=True)
        splitter = "exact" if self.splitter == "best" else "random"
        rules = self._rules(table, splitter, table.matrix.shape[1])
        rules = replace(rules, min_level_rows=self.min_category_rows)
        [grower] = make_growers(table, rules, 1, thread_count())
        return table, rules, grower, draw_seeds(self.random_state, 1)[0]

    def _check_model(self) -> None:
        require(self.ensemble_.n_trees == 1, "it is not one tree")

    @property
    def tree_(self) -> Nodes:
        """A read-only view of the nodes, under scikit-learn's array names."""
        return self.ensemble_.layout(_only_tree)

    @property
    def max_features_(self) -> int:
        """The number of columns that are tried at a split."""
        return columns_per_split(self.max_features, self.schema_.width)

    @described()
    def apply(self, X: Any) -> Ints:
        """Find the leaf that each row reaches.

        Returns
        -------
        nodes : array of shape (rows,)
            The leaves' numbers in `tree_`.
        """
        return super().apply(X)[:, 0]

    @described()
    def decision_path(self, X: Any) -> Any:
        """Mark the nodes that each row passes through.

        Returns
        -------
        paths : sparse matrix of shape (rows, nodes)
        """
        return path_matrix(self.ensemble_.layout(_only_shape), self.apply(X))

    def get_depth(self) -> int:
        """Count the most questions on any path. A multiway node asks one.

        Returns
        -------
        depth : int
        """
        nodes = self.ensemble_.layout(_only_shape)
        if not (nodes.flags & CHAINED).any():
            return nodes.max_depth
        depth = np.zeros(nodes.node_count, np.int64)
        for node in nodes.split_nodes:
            below = depth[node] + (nodes.flags[node] & CHAINED == 0)
            depth[nodes.children_left[node]] = depth[nodes.children_right[node]] = below
        return int(depth.max())

    def get_n_leaves(self) -> int:
        """Count the leaves that hold training rows.

        Returns
        -------
        n_leaves : int
        """
        return int(np.count_nonzero(self.ensemble_.trees.leaf_weight))


@estimator
class DecisionTreeClassifier(DecisionTree, Classifier):
    """An exact CART or ID3 tree for classes.

    Examples
    --------
    >>> import quickwood as qw
    >>> days = {"sky": ["sun", "sun", "rain", "rain"], "wind": [2, 9, 1, 8]}
    >>> tree = qw.DecisionTreeClassifier().fit(days, ["walk", "sail", "read", "read"])
    >>> tree.predict_one({"sky": "sun", "wind": 7})
    'sail'
    """

    criterion: str = parameter(
        'The impurity that splits reduce. "log_loss" is "entropy".',
        "gini", "entropy", "log_loss", default="gini",
    )  # fmt: skip
    class_weight: Any = parameter(
        "Multiplies each row's weight, by its label. Several targets take a list of dicts. "
        '"balanced" gives every class the same total.',
        DICT, LIST, "balanced", None, default=None,
    )  # fmt: skip


@estimator
class DecisionTreeRegressor(DecisionTree, Regressor):
    """An exact CART tree for numbers.

    Examples
    --------
    >>> import quickwood as qw
    >>> tree = qw.DecisionTreeRegressor(max_depth=1).fit([[1], [2], [8], [9]], [10, 12, 30, 34])
    >>> tree.predict([[0], [7]])
    array([11., 32.])
    """

    criterion: str = parameter(
        'The error that splits reduce. Under "absolute_error" a leaf holds a median, and otherwise '
        'a mean. "friedman_mse" is "squared_error".',
        "squared_error", "friedman_mse", "absolute_error", "poisson", default="squared_error",
    )  # fmt: skip
