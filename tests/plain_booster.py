"""Gradient boosting in plain NumPy, which tries every split of every leaf."""

import dataclasses

import numpy as np
from scipy.special import expit, softmax


def derivatives(loss, y, raw):
    """Gradients and curvatures, each of shape (rows, outputs)."""
    y = y[:, None]
    if loss == "log_loss":
        p = expit(raw) if raw.shape[1] == 1 else softmax(raw, axis=1)
        return p - (y if raw.shape[1] == 1 else y == np.arange(raw.shape[1])), p * (1 - p)
    if loss == "squared_error":
        return raw - y, np.ones_like(raw)
    if loss == "huber":
        return np.clip(raw - y, -1, 1), 1 / np.maximum(np.abs(raw - y), 1)
    if loss == "quantile":
        return np.where(raw > y, 0.25, -0.75) * (raw != y), np.ones_like(raw)
    power = {"poisson": 1, "tweedie": 1.5, "gamma": 2}[loss]
    low, high = y * np.exp((1 - power) * raw), np.exp((2 - power) * raw)
    return high - low, (2 - power) * high - (1 - power) * low


def quantile(values, weights, share):
    return np.quantile(values, share, weights=weights, method="inverted_cdf")


def first_scores(loss, y, weights):
    if loss == "log_loss":
        logs = np.log(np.bincount(y, weights))
        return np.diff(logs) if len(logs) == 2 else logs - logs.mean()
    if loss in ("huber", "quantile"):
        return quantile(y, weights, [0.5 if loss == "huber" else 0.75])
    mean = np.average(y, weights=weights, keepdims=True)
    return mean if loss == "squared_error" else np.log(mean)


@dataclasses.dataclass
class PlainBooster:
    """Huber's delta is 1, the quantile 0.75 and Tweedie's power 1.5."""

    loss: str
    n_estimators: int = 3
    learning_rate: float = 0.3
    max_leaf_nodes: int = 6
    max_depth: int = 99
    min_samples_leaf: int = 20
    min_child_weight: float = 1e-3
    l1_regularization: float = 0.0
    l2_regularization: float = 0.0

    def value_and_drop(self, g, h):
        pull = np.sign(g.sum()) * max(abs(g.sum()) - self.l1_regularization, 0)
        curvature = h.sum() + self.l2_regularization
        return -pull / curvature, pull**2 / curvature / 2

    def best_split(self, X, g, h, rows, depth):
        best = (0.0, None, None)
        for column in X[rows].T if depth < self.max_depth else ():
            gaps = np.isnan(column)
            for value in np.unique(column[~gaps]):
                for left in [column <= value, (column <= value) | gaps][: 1 + gaps.any()]:
                    sides = rows[left], rows[~left]
                    if min(map(len, sides)) < self.min_samples_leaf:
                        continue
                    if min(h[side].sum() for side in sides) < self.min_child_weight:
                        continue
                    drops = [self.value_and_drop(g[part], h[part])[1] for part in (*sides, rows)]
                    if (gain := drops[0] + drops[1] - drops[2]) > best[0] + 1e-9:
                        best = (gain, sides, depth + 1)
        return (*best, rows)

    def leaves(self, X, g, h):
        leaves = [self.best_split(X, g, h, np.arange(len(X)), 0)]
        while len(leaves) < self.max_leaf_nodes:
            leaves.sort(key=lambda leaf: leaf[0])
            if leaves[-1][1] is None:
                break
            gain, sides, depth, _ = leaves.pop()
            self.gains.append(gain)
            leaves += [self.best_split(X, g, h, side, depth) for side in sides]
        return [leaf[-1] for leaf in leaves]

    def fit(self, X, y, weights):
        """Sets the raw scores of the rows, each tree's rows by leaf, and every split's gain."""
        self.raw = np.tile(first_scores(self.loss, y, weights), (len(y), 1))
        self.trees, self.gains = [], []
        for _ in range(self.n_estimators):
            gradients, hessians = derivatives(self.loss, y, self.raw)
            for output, (g, h) in enumerate(zip(gradients.T, hessians.T, strict=True)):
                g, h = g * weights, h * weights
                self.trees.append(self.leaves(X, g, h))
                for rows in self.trees[-1]:
                    step = self.value_and_drop(g[rows], h[rows])[0]
                    if self.loss == "quantile":
                        step = quantile(y[rows] - self.raw[rows, 0], weights[rows], 0.75)
                    self.raw[rows, output] += self.learning_rate * step
        if self.loss in ("poisson", "gamma", "tweedie"):
            self.raw += np.log(weights @ y / (weights @ np.exp(self.raw[:, 0])))
        return self
