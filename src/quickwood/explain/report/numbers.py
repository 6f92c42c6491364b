"""The scores of a model of numbers."""

from collections.abc import Callable

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from sklearn.metrics import (
    PredictionErrorDisplay,
)

from quickwood.explain.plots.figures import BLUE, finished
from quickwood.explain.report.amounts import predicts_amounts, ratio_text
from quickwood.explain.report.parts import Chart, Score, Section, percent
from quickwood.explain.report.scores import heading, score_section
from quickwood.explain.report.study import Study
from quickwood.explain.wording import rounded
from quickwood.selection.metrics import (
    ABSOLUTE_ERROR,
    SQUARED_ERROR,
    Scorecard,
)

_MOST_DOTS = 2000


def _scores(study: Study) -> list[Score]:
    leading, truth, predicted = study.metric, study.truth, study.predictions[:, 0]
    weights, exposures, figures = study.weights, study.exposures, []
    for name, value in Scorecard(leading).scores(truth, predicted, weights).items():
        if name == "r2":
            text = "none" if np.isnan(value) else f"{value:.3f}"
            figures.append(Score(heading(name), text, "1 is perfect; always the mean gives 0"))
        elif name == "coverage":
            aim = f"of the predictions; the aim is {leading.quantile:.1%}"
            figures.append(Score(heading(name), f"{value:.1%}", aim))
        else:  # Each loss stands beside the constant that suits it best.
            metric, constant = {
                "rmse": (SQUARED_ERROR, "mean"),
                "mae": (ABSOLUTE_ERROR, "median"),
                "pinball_loss": (leading, "overall quantile"),
            }.get(name, (leading, "mean"))
            constant = constant if exposures is None else "overall rate"
            baseline = rounded(Scorecard(metric).baseline(truth, weights, None, exposures)[name])
            figures.append(
                Score(heading(name), rounded(value), f"always the {constant} gives {baseline}")
            )
    if not predicts_amounts(study):
        return figures
    actual, expected = float(truth @ weights), float(predicted @ weights)
    plain = Scorecard(leading).baseline(truth, weights, None, exposures)[leading.name]
    explained = 1 - leading.mean(predicted, truth, weights) / plain if plain else np.nan
    totals = f"{rounded(actual)} in all, against {rounded(expected)}; the aim is 1"
    return [
        figures[0],
        Score("Deviance explained", percent(explained), "of that of a constant"),
        Score("Actual over expected", ratio_text(actual, expected), totals),
    ]


def scores(study: Study) -> Section:
    """The scores that suit the loss. Single counts and amounts are too noisy to plot."""
    if predicts_amounts(study):
        return score_section(study, _scores(study), [])
    truth, predicted = study.truth, study.predictions[:, 0]

    def errors(kind: str) -> Callable[[Axes], object]:
        def draw(ax: Axes) -> None:
            dots = {"s": 6, "alpha": 0.4, "color": BLUE, "linewidths": 0, "rasterized": True}
            PredictionErrorDisplay.from_predictions(
                truth,
                predicted,
                kind=kind,
                subsample=_MOST_DOTS,
                random_state=0,
                ax=ax,
                scatter_kwargs=dots,
            )
            ax.xaxis.set_major_locator(MaxNLocator(4))
            ax.yaxis.set_major_locator(MaxNLocator(5))
            ax.set_aspect("auto")
            finished(ax)

        return draw

    charts = [
        Chart(
            "Actual against predicted",
            "A perfect model stays on the line.",
            errors("actual_vs_predicted"),
        ),
        Chart(
            "Residuals",
            "A bend or a funnel is a pattern that the model misses.",
            errors("residual_vs_predicted"),
        ),
    ]
    return score_section(study, _scores(study), charts)
