"""The scores that are printed for a model of several targets, or of intervals."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from quickwood.runtime.arrays import Array, Floats
from quickwood.selection.metrics import Scorecard, Scores, pinball_loss


def mean_scores(each: Iterable[Scores]) -> Scores:
    """Over the targets that have each score."""
    each = list(each)
    found = {name: [own[name] for own in each if not math.isnan(own[name])] for name in each[0]}
    return {name: sum(own) / len(own) if own else math.nan for name, own in found.items()}


@dataclasses.dataclass(frozen=True)
class MeanScorecard(Scorecard):
    """The mean of several targets' scores. Their predictions are side by side."""

    cards: Sequence[Scorecard] = ()

    def scores(self, y: Array, predictions: Floats, weights: Floats) -> Scores:
        parts = np.hsplit(predictions, len(self.cards)) if self.n_classes else predictions.T
        triples = zip(self.cards, y.T, parts, strict=True)
        return mean_scores(card.scores(own, part, weights) for card, own, part in triples)

    def constant(self, y: Array, weights: Floats, exposures: Floats | None = None) -> Any:
        return [card.constant(own, weights) for card, own in zip(self.cards, y.T, strict=True)]

    def baseline(
        self, y: Array, weights: Floats, constant: Any = None, exposures: Floats | None = None
    ) -> Scores:
        triples = zip(self.cards, y.T, constant or self.constant(y, weights), strict=True)
        return mean_scores(card.baseline(own, weights, best) for card, own, best in triples)


@dataclasses.dataclass(frozen=True)
class IntervalScorecard(Scorecard):
    """Predictions have a column for the number, and then one for each of the ascending `levels`."""

    levels: tuple[float, ...] = ()

    def scores(self, y: Array, predictions: Floats, weights: Floats) -> Scores:
        quantiles = predictions[:, 1:]
        pairs = zip(self.levels, quantiles.T, strict=True)
        losses = [pinball_loss(level).mean(own, y, weights) for level, own in pairs]
        found = super().scores(y, predictions[:, 0], weights)
        found["quantiles_loss"] = float(np.mean(losses))
        if self.levels[1:]:
            low, high = quantiles[:, 0], quantiles[:, -1]
            found["interval_coverage"] = float(
                np.average((low <= y) & (y <= high), weights=weights)
            )
            found["interval_width"] = float(np.average(high - low, weights=weights))
        return found

    def constant(self, y: Array, weights: Floats, exposures: Floats | None = None) -> Any:
        quantiles = np.quantile(y, self.levels, weights=weights, method="inverted_cdf")
        return super().constant(y, weights, exposures), quantiles

    def baseline(
        self, y: Array, weights: Floats, constant: Any = None, exposures: Floats | None = None
    ) -> Scores:
        number, quantiles = constant or self.constant(y, weights, exposures)
        numbers = number * (np.ones(len(y)) if exposures is None else exposures)
        return self.scores(y, np.column_stack([numbers, np.tile(quantiles, (len(y), 1))]), weights)
