"""Predictions in one form for every model, and their scores.

The scores are those of `sklearn.metrics`, which takes longer to import than a small table to fit.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from quickwood.cli.printing import label_text, listed
from quickwood.cli.tables.table import spelling
from quickwood.model.outputs import outputs_of
from quickwood.runtime.arrays import Array, Floats, Ints


def find_label(wanted: str, classes: Sequence[Any]) -> int:
    texts = list(map(label_text, classes))
    alike = [index for index, text in enumerate(texts) if text == wanted] or [
        index for index, text in enumerate(texts) if spelling(text) == spelling(wanted)
    ]
    if len(alike) != 1:
        raise ValueError(f"no class {wanted!r}; there are {listed(texts)}")
    return alike[0]


class Decision(NamedTuple):
    """How probabilities become a class."""

    positive: int | None = None  # The class that F1, AUC and the threshold are about.
    threshold: float | None = None

    @classmethod
    def of(cls, classes: Sequence[Any], label: str | None, threshold: float | None) -> "Decision":
        if not classes and (label is not None or threshold is not None):
            raise ValueError("--positive-label and --threshold are for classes, not for regression")
        if label is not None:
            return cls(find_label(label, classes), threshold)
        if threshold is not None and len(classes) != 2:
            raise ValueError(f"with {len(classes)} classes, --threshold needs --positive-label")
        return cls(1 if len(classes) == 2 else None, threshold)

    def choose(self, shares: Floats) -> Ints:
        if self.threshold is None:
            return shares.argmax(1)
        others = shares.copy()
        others[:, self.positive] = -1
        is_positive = shares[:, self.positive] >= self.threshold
        return np.where(is_positive, self.positive or 0, others.argmax(1))


def positive_remark(classes: Sequence[Any], decision: Decision) -> str:
    if decision.positive is None:
        return ""
    return f" (positive class: {label_text(classes[decision.positive])})"


def outputs(model: Any, features: pl.DataFrame) -> Floats:
    """A number for each row, or its share of each of the model's classes."""
    found = outputs_of(model, features)
    return found if hasattr(model, "classes_") else found[:, 0]


def _auc(is_positive: Array, share: Floats, weights: Floats) -> float:
    """The chance that a positive row has a higher share than a negative one; a tie counts half."""
    _, rank = np.unique(share, return_inverse=True)
    positives, negatives = (
        np.bincount(rank, weights * side) for side in (is_positive, ~is_positive)
    )
    wins = positives @ (negatives.cumsum() - negatives / 2)
    return float(wins / (positives.sum() * negatives.sum()))


def _class_scores(y: Ints, shares: Floats, weights: Floats, decision: Decision) -> dict[str, float]:
    chosen, positive = decision.choose(shares), decision.positive
    true, predicted, right = (
        np.bincount(codes, counts, shares.shape[1])
        for codes, counts in [(y, weights), (chosen, weights), (y, weights * (chosen == y))]
    )
    judged = np.flatnonzero(true + predicted) if positive is None else np.array([positive])
    aucs = [_auc(y == c, shares[:, c], weights) for c in judged if 0 < true[c] < true.sum()]
    truth = np.maximum(shares[np.arange(len(y)), y], np.finfo(np.float64).eps)
    f1 = [2 * right[c] / (true[c] + predicted[c]) if right[c] else 0.0 for c in judged]
    return {
        "accuracy": right.sum() / true.sum(),
        "macro_f1" if positive is None else "f1": sum(f1) / len(f1),
        "auc": sum(aucs) / len(aucs) if aucs else math.nan,
        "log_loss": np.average(-np.log(truth), weights=weights),
    }


def scores(y: Array, output: Floats, weights: Floats, decision: Decision) -> dict[str, float]:
    """For class numbers and their shares, or for numbers."""
    if output.ndim == 2:
        return _class_scores(y, output, weights, decision)
    mean = functools.partial(np.average, weights=weights)
    squared_error = mean((y - output) ** 2)
    return {
        "rmse": math.sqrt(squared_error),
        "mae": mean(abs(y - output)),
        "r2": 1 - squared_error / mean((y - mean(y)) ** 2) if np.ptp(y[weights > 0]) else math.nan,
    }


def constant(y: Array, weights: Floats, n_classes: int) -> Any:
    """The mean, or the shares of the classes."""
    if n_classes:
        return np.bincount(y, weights, n_classes) / weights.sum()
    return np.average(y, weights=weights)


def baseline(y: Array, guess: Any, weights: Floats, decision: Decision) -> dict[str, float]:
    """The scores of giving every row the same `constant`."""
    if not np.ndim(guess):
        return scores(y, np.full(len(y), guess), weights, decision)
    # One weighted row for each class scores the same as all rows.
    totals: Array = np.bincount(y, weights)
    present = np.flatnonzero(totals)
    return scores(present, np.tile(guess, (len(present), 1)), totals[present], decision)


def scores_and_baseline(
    y: Array, output: Floats, weights: Floats, decision: Decision
) -> tuple[dict[str, float], dict[str, float]]:
    """Beside these rows' own constant. A class that the model lacks is numbered after its own."""
    if output.ndim == 2:
        output = np.pad(output, [(0, 0), (0, 1)])
    guess = constant(y, weights, output.shape[1] if output.ndim == 2 else 0)
    return scores(y, output, weights, decision), baseline(y, guess, weights, decision)
