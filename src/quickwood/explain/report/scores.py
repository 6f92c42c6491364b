"""The report's metrics and their charts."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from sklearn.metrics import (
    ConfusionMatrixDisplay,
    PredictionErrorDisplay,
    RocCurveDisplay,
    confusion_matrix,
)

from quickwood.explain.plots.figures import BLUE, finished, literal
from quickwood.explain.wording import one_line, rounded
from quickwood.runtime.arrays import Array, Floats
from quickwood.selection.metrics import (
    ABSOLUTE_ERROR,
    LABELS,
    RARE_SHARE,
    SQUARED_ERROR,
    Decision,
    Metric,
    Scorecard,
    class_totals,
    positive_class,
)

_MOST_CLASSES = 30
_MOST_DOTS = 2000
_MOST_BINS = 10


class Chart(NamedTuple):
    title: str
    caption: str
    draw: Callable[[Axes], object]
    height: float = 3.8  # Inches.


class ScoreSection(NamedTuple):
    figures: list[tuple[str, str, str]]  # Name, value and what to compare it with.
    charts: list[Chart]
    by_class: list[list[str]]


def _heading(name: str) -> str:
    label = {"rmse": "root mean squared error", "mae": "mean absolute error"}.get(
        name, LABELS[name]
    )
    return label[0].upper() + label[1:]


def _regression_figures(
    leading: Metric, truth: Floats, predicted: Floats, exposures: Floats | None
) -> list[tuple[str, str, str]]:
    weights, figures = np.ones(len(truth)), []
    for name, value in Scorecard(leading).scores(truth, predicted, weights).items():
        if name == "r2":
            text = "none" if np.isnan(value) else f"{value:.3f}"
            figures.append((_heading(name), text, "1 is perfect; always the mean gives 0"))
        elif name == "coverage":
            aim = f"of the predictions; the aim is {leading.quantile:.1%}"
            figures.append((_heading(name), f"{value:.1%}", aim))
        else:  # Each loss stands beside the constant that suits it best.
            metric, constant = {
                "rmse": (SQUARED_ERROR, "mean"),
                "mae": (ABSOLUTE_ERROR, "median"),
                "pinball_loss": (leading, "overall quantile"),
            }.get(name, (leading, "mean"))
            constant = constant if exposures is None else "overall rate"
            baseline = rounded(Scorecard(metric).baseline(truth, weights, None, exposures)[name])
            figures.append(
                (_heading(name), rounded(value), f"always the {constant} gives {baseline}")
            )
    return figures


def regression_scores(
    leading: Metric, truth: Floats, predicted: Floats, exposures: Floats | None = None
) -> ScoreSection:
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
    return ScoreSection(_regression_figures(leading, truth, predicted, exposures), charts, [])


def _confusion(truth: Array, chosen: Array, names: list[str], shown: Array) -> Chart:
    is_small = len(shown) <= 8

    def draw(ax: Axes) -> None:
        counts = confusion_matrix(truth, chosen, labels=shown)
        if not is_small:  # The diagonal would drown the mistakes, and there is no room for numbers.
            np.fill_diagonal(counts, 0)
        labels = [literal(names[index], 14) for index in shown]
        is_crowded = len(labels) * max(map(len, labels)) > 36
        ConfusionMatrixDisplay(counts, display_labels=labels).plot(
            ax=ax, cmap="Blues", include_values=is_small, values_format=",d", colorbar=not is_small,
            xticks_rotation=90 * is_crowded, text_kw={"size": 10 if len(shown) < 5 else 7},
        )  # fmt: skip
        ax.set_aspect("auto")
        ax.tick_params(labelsize=10 if is_small else 7, length=0)
        finished(ax)

    caption = "Rows by true and predicted class."
    caption += "" if is_small else " Only mistakes are shaded."
    caption += f" These are the {len(shown)} commonest classes." * (len(shown) < len(names))
    return Chart("Confusion", caption, draw)


def calibration_points(is_true: Array, claimed: Floats) -> tuple[Floats, Floats]:
    """The mean predicted probability and the observed share, in bins of the probability.

    Half of a bin's size is its rows, and half the positives that it expects. Bins of equal width,
    or of equal rows, would put nearly all of a rare class in one point.
    """
    n_bins = int(np.clip(min(len(claimed) // 30, is_true.sum() // 3), 2, _MOST_BINS))
    values, value_of_row, counts = np.unique(claimed, return_inverse=True, return_counts=True)
    sizes = counts * (1 + values / (claimed.mean() or 1))
    bin_of_value = (n_bins * (sizes.cumsum() - sizes / 2) / sizes.sum()).astype(np.intp)
    bins = np.unique(bin_of_value, return_inverse=True)[1][value_of_row]
    rows = np.bincount(bins)
    return np.bincount(bins, claimed) / rows, np.bincount(bins, is_true) / rows


def _ranking_charts(is_true: Array, claimed: Floats, about: str) -> list[Chart]:
    def draw_roc(ax: Axes) -> None:
        RocCurveDisplay.from_predictions(
            is_true, claimed, ax=ax, plot_chance_level=True, curve_kwargs={"color": BLUE}
        )
        ax.set(xlabel="False positive rate", ylabel="True positive rate", aspect="auto")
        ax.legend(["Model", "Chance"], loc="lower right", frameon=False)
        finished(ax)

    def draw_calibration(ax: Axes) -> None:
        predicted, observed = calibration_points(is_true, claimed)
        top = min(1.0, 1.1 * max(predicted.max(), observed.max()))
        ax.plot([0, top], [0, top], "k:", label="Perfectly calibrated")
        ax.plot(predicted, observed, "o-", color=BLUE, label="Model", clip_on=False)
        if is_true.mean() < RARE_SHARE:  # Most points are near 0, so that end is stretched.
            stretch = (lambda shares: np.sqrt(np.abs(shares)), np.square)
            ticks = [float(f"{top * (step / 5) ** 2:.1g}") for step in range(5)]
            ax.set_xscale("function", functions=stretch)
            ax.set_yscale("function", functions=stretch)
            ax.set(xticks=ticks, yticks=ticks)
        ax.set(xlim=(0, top), ylim=(0, top))
        ax.set(xlabel="Predicted probability", ylabel="Observed share")
        ax.legend(frameon=False)
        finished(ax)

    return [
        Chart("ROC curve", f"For {about}. Nearer the top left corner is better.", draw_roc),
        Chart(
            "Calibration",
            f"For {about}. On the dotted line, probabilities mean what they say.",
            draw_calibration,
        ),
    ]


def class_scores(leading: Metric, truth: Array, shares: Floats, names: list[str]) -> ScoreSection:
    chosen, labels, weights = shares.argmax(axis=1), np.arange(len(names)), np.ones(len(truth))
    counts, n_chosen, n_right = class_totals(truth, chosen, weights, len(names))
    with np.errstate(invalid="ignore"):
        precision, recall = n_right / n_chosen, n_right / counts
    positive = positive_class(truth) if len(names) == 2 else None
    card = Scorecard(leading, len(names), Decision(positive))
    scores, baseline = card.scores(truth, shares, weights), card.baseline(truth, weights)
    figures = [
        (
            _heading(leading.name),
            rounded(scores[leading.name]),
            f"lower is better; the classes' overall shares give {rounded(baseline[leading.name])}",
        ),
        (
            "Accuracy",
            f"{scores['accuracy']:.1%}",
            f"always the commonest class gives {baseline['accuracy']:.1%}",
        ),
        (
            "Balanced accuracy",
            f"{np.nanmean(recall):.1%}",
            f"guessing gives {1 / np.count_nonzero(counts):.1%}",
        ),
    ]
    shown = np.sort(np.argsort(-counts, kind="stable")[:_MOST_CLASSES])
    charts = [_confusion(truth, chosen, names, shown)] if len(names) > 1 else []
    if np.count_nonzero(counts) > 1:
        if positive is not None:
            is_true, claimed, about = (
                truth == positive,
                shares[:, positive],
                f"the class {one_line(names[positive], 40)}",
            )
        else:
            step = 1 + shares.size // 500_000
            is_true, claimed, about = (
                (truth[::step, None] == labels).ravel(),
                shares[::step].ravel(),
                "each class against the rest, pooled",
            )
        figures.append(
            (
                "Area under the ROC curve",
                f"{scores['auc']:.3f}",
                "guessing gives 0.5",
            )
        )
        charts += _ranking_charts(is_true, claimed.clip(0, 1), about)

    def percent(share: float) -> str:
        return "" if np.isnan(share) else f"{share:.1%}"

    shown = shown[np.argsort(recall[shown], kind="stable")]
    by_class = [
        [one_line(names[i], 60), f"{counts[i]:,.0f}", percent(precision[i]), percent(recall[i])]
        for i in shown
    ]
    return ScoreSection(figures, charts, by_class)
