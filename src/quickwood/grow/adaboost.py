"""AdaBoost: SAMME for classes (Zhu, Zou, Rosset and Hastie, 2009) and R2 (Drucker, 1997)."""

import dataclasses
import math
from collections.abc import Callable, Iterator

import numpy as np

from quickwood.data.training import TrainingTable
from quickwood.grow.bags import capped_weights
from quickwood.grow.cart.grower import TreeRules
from quickwood.grow.forest import as_ensemble, make_growers
from quickwood.model.ensemble import Combiner, Ensemble
from quickwood.model.nodes import node_table
from quickwood.model.trees import Trees, join_trees
from quickwood.predict.links import vote_scores
from quickwood.predict.scores import apply, weighted_median
from quickwood.runtime.arrays import Array, Floats
from quickwood.runtime.threads import thread_count

# Fits one more member on (weights, seed) and returns its class numbers or values for every row.
Learner = Callable[[Floats, int], Array]
_LOSSES: dict[str, Callable[[Floats], Floats]] = {
    "linear": np.asarray,
    "square": np.square,
    "exponential": lambda errors: -np.expm1(-errors),
}


def resampled(weights: Floats, seed: int) -> Floats:
    """How often each row comes up in as many draws as there are rows."""
    draws = np.random.default_rng(seed).multinomial(len(weights), weights / weights.sum())
    return draws.astype(np.float64)


def boost(
    learner: Learner,
    target: Floats,
    row_weights: Floats,
    seeds: list[int],
    *,
    loss: str | None,
    learning_rate: float,
    resample: bool,
) -> Iterator[tuple[float, float, Array]]:
    """Each kept round's weight, error and predictions. `loss` is None for classes."""
    weights, total = row_weights, 0.0
    odds_of_guessing = 1 if loss else np.count_nonzero(np.bincount(target.astype(np.intp))) - 1
    # A very heavy row is drawn as if it were lighter, and each of its draws weighs the more.
    excess = np.maximum(row_weights / capped_weights(row_weights), 1)
    for seed in seeds:
        weights = np.maximum(weights / weights.sum(), np.finfo(np.float64).eps)
        predicted = learner(
            resampled(weights / excess, seed) * excess if resample else weights, seed
        )
        if loss:
            errors = np.abs(predicted - target)
            errors = _LOSSES[loss](errors / (errors.max() or 1.0))
        else:
            errors = predicted != target
        error = float((weights * errors).sum() / weights.sum())
        if error <= 0:
            yield total + 1.0, 0.0, predicted  # A perfect round outvotes all the others.
            return
        if error >= (1 - 1e-12) * odds_of_guessing / (odds_of_guessing + 1):
            if total == 0:  # No better than chance, but a model needs one member.
                yield 1.0, error, predicted
            return
        weight = learning_rate * math.log((1 - error) / error * odds_of_guessing)
        total += weight
        yield weight, error, predicted
        # Shrinking the rows that are right cannot overflow, as growing the others could.
        weights = weights * np.exp(weight * (errors - float(errors.max())))


class TrainingError:
    """The ensemble's error so far: the share misclassified, or 1 - R²."""

    def __init__(self, target: Floats, row_weights: Floats, n_classes: int) -> None:
        self._target, self._row_weights = target, row_weights
        self._votes = np.zeros((len(target), n_classes))
        self._rounds: list[tuple[float, Array]] = []

    def after(self, weight: float, predicted: Array) -> float:
        def mean(values: Array) -> float:
            return float(np.average(values, weights=self._row_weights))

        if self._votes.size:
            self._votes[np.arange(len(predicted)), predicted] += weight
            return mean(self._votes.argmax(1) != self._target)
        self._rounds.append((weight, predicted))
        weights, columns = zip(*self._rounds, strict=True)
        combined = weighted_median(np.column_stack(columns), np.array(weights))
        spread = mean((self._target - mean(self._target)) ** 2)
        return mean((combined - self._target) ** 2) / (spread or 1.0)


def leaf_answers(trees: Trees, classify: bool) -> Array:
    """Each leaf's class number or value."""
    return (trees.values.argmax(1) if classify else trees.values[:, 0])[trees.leaf_value]


class TreeLearner:
    """Grows every round's tree from one ranked table."""

    def __init__(self, table: TrainingTable, rules: TreeRules) -> None:
        rules = dataclasses.replace(rules, is_sparse=False)  # A vote is a score for every class.
        self._table, self._rules = table, rules
        [self._grower] = make_growers(table, rules, 1, thread_count())
        self._trees: list[Trees] = []

    def __call__(self, weights: Floats, seed: int) -> Array:
        table, grower = self._table, self._grower
        tree = grower.grow(weights, seed)
        self._trees.append(tree._replace(round=np.array([len(self._trees)], np.int32)))
        leaves = grower.row_leaves()
        if leaves.min() < 0:
            leaves = apply(as_ensemble(tree, table, self._rules), table.matrix)[:, 0]
        return leaf_answers(tree, bool(table.classes))[leaves]

    def ensemble(self, round_weights: Floats) -> Ensemble:
        trees = join_trees(self._trees[: len(round_weights)])._replace(weight=round_weights)
        combiner: Combiner = "vote" if self._table.classes else "weighted_median"
        return as_ensemble(trees, self._table, self._rules, combiner)


def as_sum_of_votes(voting: Ensemble) -> Ensemble:
    """SAMME as a weighted sum and a link, which predicts, explains and exports like any booster."""
    trees, scores = voting.trees, vote_scores(voting.n_outputs)
    tables = [node_table(voting, tree) for tree in range(voting.n_trees)]
    trees = trees._replace(
        weight=trees.weight / trees.weight.sum(),
        gain=np.concatenate([nodes.gain[nodes.split_nodes] for nodes in tables]),
        leaf_impurity=np.concatenate([nodes.impurity[nodes.leaf_nodes] for nodes in tables]),
        leaf_value=leaf_answers(trees, True).astype(np.int32),
        values=scores,
    )
    return dataclasses.replace(
        voting,
        trees=trees,
        base_score=np.zeros(scores.shape[1]),
        combiner="sum",
        link="logistic" if voting.n_outputs == 2 else "softmax",
        output_sizes=(),
        margin_unit=float(max(voting.n_outputs - 1, 1)),
    )
