"""Predictions in one form for every model, and their scores."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from sklearn import metrics

from quickwood.cli.printing import listed
from quickwood.cli.tables.table import spelling
from quickwood.runtime.arrays import Array, Floats, Ints


def label_text(label: Any) -> str:
    """As it is written in the output."""
    return str(label).lower() if isinstance(label, bool) else str(label)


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


def classes_of(model: Any) -> list[Any]:
    """Plain values; none for a regressor."""
    classes = getattr(model, "classes_", np.empty(0))
    if isinstance(classes, list) or getattr(model, "n_outputs_", 1) > 1:
        raise ValueError("this model has several targets, which only the Python library handles")
    return classes.tolist()


def outputs(model: Any, features: pl.DataFrame) -> Floats:
    """A number for each row, or its share of each of the model's classes."""
    if hasattr(model, "predict_proba"):
        return model.predict_proba(features)
    predictions = model.predict(features)
    if hasattr(model, "classes_"):
        return (predictions[:, None] == model.classes_).astype(np.float64)
    return predictions


def _class_scores(y: Ints, shares: Floats, weights: Floats, decision: Decision) -> dict[str, float]:
    chosen, positive = decision.choose(shares), decision.positive
    present = np.flatnonzero(np.bincount(y, weights))
    judged = present if positive is None else [positive]
    aucs = [
        metrics.roc_auc_score(y == code, shares[:, code], sample_weight=weights)
        for code in judged
        if code in present and len(present) > 1
    ]
    labels = None if positive is None else judged
    f1 = metrics.f1_score(
        y, chosen, labels=labels, average="macro", sample_weight=weights, zero_division=0
    )
    truth = np.maximum(shares[np.arange(len(y)), y], np.finfo(np.float64).eps)
    return {
        "accuracy": np.average(chosen == y, weights=weights),
        "macro_f1" if positive is None else "f1": f1,
        "auc": sum(aucs) / len(aucs) if aucs else math.nan,
        "log_loss": np.average(-np.log(truth), weights=weights),
    }


def scores(y: Array, output: Floats, weights: Floats, decision: Decision) -> dict[str, float]:
    """For class numbers and their shares, or for numbers."""
    if output.ndim == 2:
        return _class_scores(y, output, weights, decision)
    return {
        "rmse": metrics.root_mean_squared_error(y, output, sample_weight=weights),
        "mae": metrics.mean_absolute_error(y, output, sample_weight=weights),
        "r2": metrics.r2_score(y, output, sample_weight=weights) if len(y) > 1 else math.nan,
    }


def baseline(y: Array, n_classes: int, weights: Floats, decision: Decision) -> dict[str, float]:
    """The scores of giving every row the mean of these rows, or their shares of the classes."""
    if not n_classes:
        return scores(y, np.full(len(y), np.average(y, weights=weights)), weights, decision)
    # One weighted row for each class scores the same as all rows.
    totals = np.bincount(y, weights, n_classes)
    present = np.flatnonzero(totals)
    shares = np.tile(totals / totals.sum(), (len(present), 1))
    return scores(present, shares, totals[present], decision)
