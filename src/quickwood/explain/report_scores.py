"""The report's metrics and their charts."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from sklearn import metrics
from sklearn.calibration import CalibrationDisplay

from quickwood.explain.figures import BLUE, finished, literal
from quickwood.explain.wording import one_line, rounded
from quickwood.runtime.arrays import Array, Floats

_MOST_CLASSES = 30
_MOST_DOTS = 2000


class Chart(NamedTuple):
    title: str
    caption: str
    draw: Callable[[Axes], object]
    height: float = 3.8  # Inches.


class Scores(NamedTuple):
    figures: list[tuple[str, str, str]]  # Name, value and what to compare it with.
    charts: list[Chart]
    by_class: list[list[str]]


def regression_scores(truth: Floats, predicted: Floats) -> Scores:
    def errors(kind: str) -> Callable[[Axes], object]:
        def draw(ax: Axes) -> None:
            dots = {"s": 6, "alpha": 0.4, "color": BLUE, "linewidths": 0, "rasterized": True}
            metrics.PredictionErrorDisplay.from_predictions(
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

    spread, typical = truth.std(), np.abs(truth - np.median(truth)).mean()
    figures = [
        (
            "R²",
            f"{metrics.r2_score(truth, predicted):.3f}",
            "1 is perfect; always the mean gives 0",
        ),
        (
            "Root mean squared error",
            rounded(metrics.root_mean_squared_error(truth, predicted)),
            f"always the mean gives {rounded(spread)}",
        ),
        (
            "Mean absolute error",
            rounded(metrics.mean_absolute_error(truth, predicted)),
            f"always the median gives {rounded(typical)}",
        ),
    ]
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
    return Scores(figures, charts, [])


def _confusion(truth: Array, chosen: Array, names: list[str], shown: Array) -> Chart:
    is_small = len(shown) <= 8

    def draw(ax: Axes) -> None:
        counts = metrics.confusion_matrix(truth, chosen, labels=shown)
        if not is_small:  # The diagonal would drown the mistakes, and there is no room for numbers.
            np.fill_diagonal(counts, 0)
        labels = [literal(names[index], 14) for index in shown]
        is_crowded = len(labels) * max(map(len, labels)) > 36
        metrics.ConfusionMatrixDisplay(counts, display_labels=labels).plot(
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


def _ranking_charts(is_true: Array, claimed: Floats, about: str) -> list[Chart]:
    def draw_roc(ax: Axes) -> None:
        metrics.RocCurveDisplay.from_predictions(
            is_true, claimed, ax=ax, plot_chance_level=True, curve_kwargs={"color": BLUE}
        )
        ax.set(xlabel="False positive rate", ylabel="True positive rate", aspect="auto")
        ax.legend(["Model", "Chance"], loc="lower right", frameon=False)
        finished(ax)

    def draw_calibration(ax: Axes) -> None:
        n_bins = int(np.clip(len(claimed) // 30, 2, 10))
        CalibrationDisplay.from_predictions(
            is_true, claimed, n_bins=n_bins, strategy="uniform", ax=ax, name="Model"
        ).line_.set(color=BLUE, marker="o")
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


def class_scores(truth: Array, shares: Floats, names: list[str]) -> Scores:
    chosen, counts = shares.argmax(axis=1), np.bincount(truth, minlength=len(names))
    labels = np.arange(len(names))
    precision, recall, _, _ = metrics.precision_recall_fscore_support(
        truth, chosen, labels=labels, average=None, zero_division=np.nan
    )
    figures = [
        (
            "Accuracy",
            f"{(chosen == truth).mean():.1%}",
            f"always the commonest class gives {counts.max() / len(truth):.1%}",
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
        if len(names) == 2:
            is_true, claimed, about = (
                truth == 1,
                shares[:, 1],
                f"the class {one_line(names[1], 40)}",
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
                f"{metrics.roc_auc_score(is_true, claimed):.3f}",
                "guessing gives 0.5",
            )
        )
        charts += _ranking_charts(is_true, claimed.clip(0, 1), about)

    def percent(share: float) -> str:
        return "" if np.isnan(share) else f"{share:.1%}"

    shown = shown[np.argsort(recall[shown], kind="stable")]
    by_class = [
        [one_line(names[i], 60), f"{counts[i]:,}", percent(precision[i]), percent(recall[i])]
        for i in shown
    ]
    return Scores(figures, charts, by_class)
