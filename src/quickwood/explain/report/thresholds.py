"""For two classes: what is found, and at what cost, as the threshold moves."""

from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from quickwood.explain.plots.figures import BLUE, ORANGE, finished
from quickwood.explain.report.parts import Chart, Listing, Score, Section, percent
from quickwood.explain.report.study import Study
from quickwood.explain.wording import one_line
from quickwood.runtime.arrays import Floats
from quickwood.selection.metrics import RARE_SHARE, positive_class

_FLAGGED_SHARES = (0.001, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7)
_MOST_POINTS = 400


class Ranking(NamedTuple):
    """For each distinct probability, highest first: the rows with at least that much."""

    thresholds: Floats
    flagged: Floats  # Their share of all the weight.
    recall: Floats
    rate: float  # The class's share of all the weight.

    @property
    def precision(self) -> Floats:
        return self.recall * self.rate / self.flagged

    @property
    def average_precision(self) -> float:
        return float(np.diff(self.recall, prepend=0) @ self.precision)

    def at(self, threshold: float) -> tuple[float, float, float]:
        """The share flagged, the precision and the recall."""
        last = np.count_nonzero(self.thresholds >= threshold) - 1
        if last < 0:
            return 0.0, np.nan, 0.0
        return self.flagged[last], self.precision[last], self.recall[last]

    def lift(self, flagged: float) -> float:
        """The class's rate in the top share of the rows, over its overall rate."""
        return float(np.interp(flagged, np.r_[0, self.flagged], np.r_[0, self.recall]) / flagged)


def sought_class(study: Study) -> int | None:
    """Of two classes, the one that the charts are about. None unless the rows have both."""
    if not study.judged.is_binary or not np.ptp(study.truth):
        return None
    chosen = study.judged.decision.positive
    return positive_class(study.truth, study.weights) if chosen is None else chosen


def ranking_of(study: Study, positive: int) -> Ranking:
    descending, level_of_row = np.unique(-study.predictions[:, positive], return_inverse=True)
    weights = np.bincount(level_of_row, study.weights).cumsum()
    found = np.bincount(level_of_row, study.weights * (study.truth == positive)).cumsum()
    return Ranking(-descending, weights / weights[-1], found / found[-1], found[-1] / weights[-1])


def _own_threshold(study: Study, positive: int) -> float:
    """The least probability at which the model predicts the class. A tie goes to the first."""
    given = study.judged.decision.threshold
    return float(np.nextafter(0.5, 0.5 + positive)) if given is None else given


def rare_class_scores(study: Study) -> list[Score]:
    """What leads the report where one of two classes is rare; otherwise nothing."""
    positive = sought_class(study)
    if positive is None or (ranking := ranking_of(study, positive)).rate >= RARE_SHARE:
        return []
    name = one_line(study.judged.output_names(2)[positive], 30)
    threshold = _own_threshold(study, positive)
    _, precision, recall = ranking.at(threshold)
    at = f"at a threshold of {threshold:.3g}"
    return [
        Score(
            "Average precision",
            f"{ranking.average_precision:.3f}",
            f"for {name}; guessing gives {ranking.rate:.3g}",
        ),
        Score("Precision", percent(precision), f"of the rows flagged {at} are {name}"),
        Score("Recall", percent(recall), f"of the rows that are {name} are flagged {at}"),
        Score(
            "Lift in the top tenth",
            f"{ranking.lift(0.1):.2f}",
            "times the overall rate; guessing gives 1",
        ),
    ]


def _listing(ranking: Ranking, own: float) -> Listing:
    """Each threshold is rounded first, so that its row is what a reader who uses it will get."""

    def short(threshold: float) -> float:
        return float(f"{threshold:.{3 if threshold < 0.99 else 6}g}")

    shares = [share for share in _FLAGGED_SHARES if ranking.rate / 25 <= share]
    places = np.searchsorted(ranking.flagged, shares).clip(max=len(ranking.flagged) - 1)
    f1 = 2 * ranking.recall * ranking.rate / (ranking.flagged + ranking.rate)
    notes = {short(threshold): "" for threshold in ranking.thresholds[places]}
    notes[short(ranking.thresholds[f1.argmax()])] = " (best F1)"
    notes[own] = " (in use)" + notes.pop(short(own), "")
    rows, seen = [], set()
    for threshold in sorted(notes, reverse=True):
        flagged, precision, recall = ranking.at(threshold)
        if notes[threshold] or (flagged and flagged not in seen):
            lift = f"{precision / ranking.rate:.2f}" if flagged else "none"
            figures = map(percent, (flagged, precision, recall))
            rows.append([f"{threshold:.6g}{notes[threshold]}", *figures, lift])
        seen.add(flagged)
    return Listing(["Threshold", "Flagged", "Precision", "Recall", "Lift"], rows, "Thresholds")


def choice(study: Study) -> Section | None:
    """Precision and recall, lift, and a table of thresholds."""
    if (positive := sought_class(study)) is None:
        return None
    ranking, own = ranking_of(study, positive), _own_threshold(study, positive)
    steps = np.linspace(0, 1, _MOST_POINTS)
    shown = np.unique(np.searchsorted(ranking.recall + ranking.flagged, 2 * steps))
    shown = shown.clip(max=len(ranking.recall) - 1)

    def draw_precision(ax: Axes) -> None:
        recall, precision = ranking.recall[shown], ranking.precision[shown]
        ax.step(np.r_[0, recall], np.r_[precision[0], precision], color=BLUE, label="Model")
        ax.axhline(ranking.rate, color="black", linestyle=":", label="Chance")
        _, own_precision, own_recall = ranking.at(own)
        ax.plot(own_recall, own_precision, "o", color=ORANGE, label="In use", clip_on=False)
        ax.set(xlabel="Recall", ylabel="Precision", xlim=(0, 1), ylim=(0, 1.02))
        ax.legend(frameon=False)
        finished(ax)

    def draw_lift(ax: Axes) -> None:
        shares = np.linspace(0.01, 1, 100)
        ax.plot(shares, list(map(ranking.lift, shares)), color=BLUE, label="Model")
        ax.axhline(1, color="black", linestyle=":", label="Chance")
        ax.set(xlabel="Rows flagged, likeliest first", ylabel="Lift", xlim=(0, 1), ylim=(0, None))
        ax.xaxis.set_major_formatter(PercentFormatter(1))
        ax.legend(frameon=False)
        finished(ax)

    name = one_line(study.judged.output_names(2)[positive], 40)
    words = (
        f"A row is flagged if its probability of {name} reaches the threshold. Precision is the "
        "share of the flagged rows that are of that class, and recall the share of the class that "
        f"is flagged. Lift is precision over the class's overall rate, {percent(ranking.rate)}."
    )
    charts = [
        Chart("Precision and recall", "Nearer the top right corner is better.", draw_precision),
        Chart("Lift", "How much richer in the class the likeliest rows are.", draw_lift),
    ]
    return Section(
        "Choosing a threshold", [words], charts=charts, listings=[_listing(ranking, own)]
    )
