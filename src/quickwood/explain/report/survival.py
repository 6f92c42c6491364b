"""The scores of a survival model, and its curves beside those that were seen."""

import numpy as np
from matplotlib.axes import Axes

from quickwood.data.outcomes import EVENT, TIME
from quickwood.data.schema import Encoded
from quickwood.explain.plots.figures import BLUE, GREY, ORANGE, finished
from quickwood.explain.report.bands import equal_bands
from quickwood.explain.report.parts import Chart, Score, Section, percent
from quickwood.explain.report.scores import score_section
from quickwood.explain.report.study import Study
from quickwood.explain.subject import thinned_rows
from quickwood.predict.survival import has_curves, survival_curves
from quickwood.runtime.arrays import Floats

_BANDS = {"Low risk": BLUE, "Middle": GREY, "High risk": ORANGE}
_POINTS, _PREDICTED_ROWS = 100, 1000


def kaplan_meier(outcomes: Floats, weights: Floats, times: Floats) -> Floats:
    """The share with no event by each of the times; NaN once no row is watched any more."""
    distinct, moment = np.unique(outcomes[:, TIME], return_inverse=True)
    at_risk = np.bincount(moment, weights)[::-1].cumsum()[::-1]
    shares = np.cumprod(1 - np.bincount(moment, weights * outcomes[:, EVENT]) / at_risk)
    found = np.insert(shares, 0, 1.0)[np.searchsorted(distinct, times, "right")]
    return np.where(times > distinct[-1], np.nan, found)


def _curves(study: Study) -> Chart:
    outcomes, weights, model = study.scored.targets, study.weights, study.judged.model
    times = np.linspace(0, np.quantile(outcomes[:, TIME], 0.98), _POINTS)
    bands = equal_bands(study.predictions[:, 0], weights, len(_BANDS))
    names = [["All rows"], ["Low risk", "High risk"], list(_BANDS)][bands.max()]
    # A forest's curves for its own training rows would flatter it.
    shows_predicted = has_curves(model) and not study.is_out_of_bag

    def draw(ax: Axes) -> None:
        for band, name in enumerate(names):
            rows, colour = np.flatnonzero(bands == band), _BANDS.get(name, BLUE)
            seen = kaplan_meier(outcomes[rows], weights[rows], times)
            ax.plot(times, seen, color=colour, label=name, drawstyle="steps-post")
            if shows_predicted:
                rows = rows[thinned_rows(len(rows), _PREDICTED_ROWS)]
                chances = survival_curves(model, Encoded(study.scored.matrix[rows]), times, None)
                ax.plot(times, np.average(chances, 0, weights[rows]), "--", color=colour)
        ax.set(xlabel="Time", ylabel="Share with no event yet", ylim=(0, 1.02))
        ax.legend(frameon=False)
        finished(ax)

    caption = "Kaplan and Meier's estimate for the rows in each band of predicted risk."
    caption += " The dashed lines are the model's own curves." * shows_predicted
    return Chart("Survival by risk", caption, draw)


def scores(study: Study) -> Section:
    """The concordance, and what became of the rows of low and of high risk."""
    outcomes, weights = study.scored.targets, study.weights
    if np.isnan(concordance := study.metric.mean(study.predictions, outcomes, weights)):
        raise ValueError("A report on survival needs an event that another row outlasts")
    seen = float(np.average(outcomes[:, EVENT], weights=weights))
    figures = [
        Score("Concordance", f"{concordance:.3f}", "1 is perfect; chance gives 0.5"),
        Score("Events seen", percent(seen), "of the rows; the others are censored"),
    ]
    return score_section(study, figures, [_curves(study)])
