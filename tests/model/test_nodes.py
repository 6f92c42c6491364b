import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from quickwood.model.ensemble import Ensemble
from quickwood.model.nodes import node_table, split_gains, split_weights, trees_from_nodes
from quickwood.model.trees import join_trees


def reference_tree(criterion, **parameters):
    random = np.random.default_rng(0)
    X = random.normal(size=(300, 4))
    y = np.column_stack([np.digitize(X[:, 0] + X[:, 1], [-1, 1]), X[:, 2] > random.random(300)])
    kind = DecisionTreeClassifier if criterion in ("gini", "entropy") else DecisionTreeRegressor
    model = kind(criterion=criterion, min_samples_leaf=5, random_state=0, **parameters)
    return model.fit(X, y, random.random(300)).tree_


def rebuilt(tree, criterion):
    classes = criterion in ("gini", "entropy")
    values = tree.value[:, np.arange(tree.max_n_classes) < tree.n_classes[:, None]]
    trees = trees_from_nodes(
        tree.children_left,
        tree.children_right,
        tree.feature,
        tree.threshold,
        values,
        missing_go_to_left=tree.missing_go_to_left,
        weighted_n_node_samples=tree.weighted_n_node_samples,
        n_node_samples=tree.n_node_samples,
        impurity=None if classes else tree.impurity,
    )
    return Ensemble(
        join_trees([trees, trees]),
        4,
        np.zeros(values.shape[1]),
        criterion=criterion,
        output_sizes=tuple(tree.n_classes) if classes else (),
    )


@pytest.mark.parametrize("criterion", ["gini", "entropy", "squared_error", "poisson"])
def test_the_leaves_determine_every_array_of_a_scikit_learn_tree(criterion):
    tree = reference_tree(criterion)
    ensemble = rebuilt(tree, criterion)
    nodes = node_table(ensemble, 1)
    names = "children_left children_right feature threshold value impurity n_node_samples"
    names += " weighted_n_node_samples node_count max_depth n_leaves n_outputs n_classes"
    for name in names.split():
        assert_allclose(getattr(nodes, name), getattr(tree, name), atol=1e-12, err_msg=name)
    splits, total = nodes.split_nodes, tree.weighted_n_node_samples * tree.impurity
    gains = total[splits] - total[tree.children_left[splits]] - total[tree.children_right[splits]]
    assert_allclose(split_gains(ensemble), np.tile(gains, 2), atol=1e-11)
    assert_allclose(split_weights(ensemble.trees), np.tile(tree.weighted_n_node_samples[splits], 2))
    with pytest.raises(ValueError, match="read-only"):
        nodes.threshold[0] = 0


def test_nodes_in_best_first_order_are_renumbered():
    tree = reference_tree("gini", max_leaf_nodes=12)
    nodes = node_table(rebuilt(tree, "gini"), 0)
    assert_array_equal(nodes.children_left[nodes.split_nodes], nodes.split_nodes + 1)
    assert_allclose(np.sort(nodes.impurity), np.sort(tree.impurity), atol=1e-12)


def test_a_deep_chain_with_weightless_leaves():
    n = 5000
    left = np.concatenate([np.arange(n) + n, np.full(n + 1, -1)])
    right = np.concatenate([np.arange(1, n), [2 * n], np.full(n + 1, -1)])
    weight = np.arange(2 * n + 1) < 2 * n - 1
    trees = trees_from_nodes(
        left, right, 0, 0.0, np.arange(2 * n + 1.0), weighted_n_node_samples=weight,
        category_sets={1: [7, 3]},
    )  # fmt: skip
    nodes = node_table(Ensemble(trees, 1, np.zeros(1), criterion="squared_error"), 0)
    assert nodes.max_depth == n
    assert nodes.values[0, 0] == pytest.approx(np.arange(n, 2 * n - 1).mean())
    assert np.isfinite([nodes.impurity, nodes.gain, nodes.values[:, 0]]).all()
    assert {node: list(codes) for node, codes in nodes.category_sets.items()} == {2: [3, 7]}


def test_a_lone_leaf():
    nodes = node_table(Ensemble(trees_from_nodes([-1], [-1], 0, 0, [2.5]), 1, np.zeros(1)), 0)
    assert (nodes.node_count, nodes.max_depth, nodes.value.tolist()) == (1, 0, [[[2.5]]])


@pytest.mark.parametrize("right", [[1, -1, -1], [0, -1, -1], [3, -1, -1]])
def test_nodes_that_form_no_tree_are_refused(right):
    with pytest.raises(ValueError, match="do not form a tree"):
        trees_from_nodes([1, -1, -1], right, 0, 0.0, np.zeros(3))
