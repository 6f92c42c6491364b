"""Predictions in one form for every model, and the options that make classes of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from quickwood.cli.printing import label_text, listed
from quickwood.cli.tables.table import spelling
from quickwood.model.fitted import FittedModel
from quickwood.predict import answers
from quickwood.predict.quantiles import model_quantiles
from quickwood.runtime.arrays import Array, Floats
from quickwood.selection.metrics import Decision, Scorecard, leading_metric, positive_class
from quickwood.selection.scorecards import IntervalScorecard, MeanScorecard


def find_label(wanted: str, classes: Sequence[Any]) -> int:
    texts = list(map(label_text, classes))
    alike = [index for index, text in enumerate(texts) if text == wanted] or [
        index for index, text in enumerate(texts) if spelling(text) == spelling(wanted)
    ]
    if len(alike) != 1:
        raise ValueError(f"no class {wanted!r}; there are {listed(texts)}")
    return alike[0]


def decision_for(classes: Sequence[Any], label: str | None, threshold: float | None) -> Decision:
    """The rule of --positive-label and --threshold. Without a label, it is the second of two."""
    if not classes and (label is not None or threshold is not None):
        raise ValueError("--positive-label and --threshold are for classes, not for regression")
    if label is not None:
        return Decision(find_label(label, classes), threshold)
    if threshold is None:
        return Decision()
    if len(classes) != 2:
        raise ValueError(f"with {len(classes)} classes, --threshold needs --positive-label")
    return Decision(1, threshold)


def scorecard_for(
    model: Any, classes: Sequence[Any], decision: Decision, y: Array, weights: Floats
) -> Scorecard:
    """The scores that suit the model, on rows with these targets."""
    if decision.positive is None and len(classes) == 2:
        decision = Decision(positive_class(y, weights))
    return Scorecard(
        leading_metric(model, [len(classes)] if classes else []), len(classes), decision
    )


def positive_remark(classes: Sequence[Any], card: Scorecard) -> str:
    if card.decision.positive is None:
        return ""
    return f" (positive class: {label_text(classes[card.decision.positive])})"


def outputs(model: FittedModel, features: pl.DataFrame) -> Floats:
    """A number for each row, or its share of each of the model's classes."""
    found = answers.outputs(model, features, model.n_jobs)
    return found if model.task.has_classes else found[:, 0]


def with_intervals(card: Scorecard, booster: Any) -> Scorecard:
    """The card, with the scores of quantiles too if the booster, or its recipe, has those."""
    given = booster.get_params(deep=False).get("quantiles")
    if not np.any(given) or type(card) is not Scorecard:
        return card
    levels = np.unique(given).tolist() if np.ndim(given) else [0.05, 0.95]
    return IntervalScorecard(card.leading, levels=tuple(levels))


def scored_outputs(card: Scorecard, model: FittedModel, features: pl.DataFrame) -> Floats:
    """The predictions in the form that the card scores."""
    if isinstance(card, MeanScorecard):
        return answers.outputs(model, features, model.n_jobs)
    found = outputs(model, features)
    if isinstance(card, IntervalScorecard):
        return np.column_stack([found, model_quantiles(model, features, card.levels, model.n_jobs)])
    return found
