"""The scores of a model of classes."""

import numpy as np
from matplotlib.axes import Axes
from sklearn.metrics import (
    ConfusionMatrixDisplay,
    RocCurveDisplay,
    confusion_matrix,
)

from quickwood.explain.plots.figures import BLUE, finished, literal
from quickwood.explain.report.bands import band_means, equal_bands
from quickwood.explain.report.parts import Chart, Listing, Score, Section, percent
from quickwood.explain.report.scores import heading, score_section
from quickwood.explain.report.study import Study
from quickwood.explain.report.thresholds import rare_class_scores, sought_class
from quickwood.explain.wording import one_line, rounded
from quickwood.runtime.arrays import Array, Floats
from quickwood.selection.metrics import (
    RARE_SHARE,
    Decision,
    Scorecard,
    class_totals,
)

_MOST_CLASSES = 30
_MOST_BINS = 10


def _confusion(study: Study, chosen: Array, names: list[str], shown: Array) -> Chart:
    is_small = len(shown) <= 8

    def draw(ax: Axes) -> None:
        truth = study.truth.astype(np.intp)
        counts = confusion_matrix(truth, chosen, labels=shown, sample_weight=study.weights)
        style = ",.0f" if counts.max() >= 100 else ".3g"
        if not is_small:  # The diagonal would drown the mistakes, and there is no room for numbers.
            np.fill_diagonal(counts, 0)
        labels = [literal(names[index], 14) for index in shown]
        is_crowded = len(labels) * max(map(len, labels)) > 36
        ConfusionMatrixDisplay(counts, display_labels=labels).plot(
            ax=ax, cmap="Blues", include_values=is_small, values_format=style,
            colorbar=not is_small, xticks_rotation=90 * is_crowded,
            text_kw={"size": 10 if len(shown) < 5 else 7},
        )  # fmt: skip
        ax.set_aspect("auto")
        ax.tick_params(labelsize=10 if is_small else 7, length=0)
        finished(ax)

    caption = f"{'Weight' if study.is_weighted else 'Rows'} by true and predicted class."
    caption += "" if is_small else " Only mistakes are shaded."
    caption += f" These are the {len(shown)} commonest classes." * (len(shown) < len(names))
    return Chart("Confusion", caption, draw)


def calibration_points(is_true: Array, claimed: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """The mean predicted probability and the observed share, in bins of the probability.

    Half of a bin's size is its rows, and half the positives that it expects. Bins of equal width,
    or of equal rows, would put nearly all of a rare class in one point.
    """
    n_bins = int(np.clip(min(len(claimed) // 30, is_true.sum() // 3), 2, _MOST_BINS))
    mean = np.average(claimed, weights=weights)
    bins = equal_bands(claimed, weights * (1 + claimed / (mean or 1)), n_bins)
    return band_means(bins, claimed, weights), band_means(bins, is_true, weights)


def _ranking_charts(is_true: Array, claimed: Floats, weights: Floats, about: str) -> list[Chart]:
    def draw_roc(ax: Axes) -> None:
        RocCurveDisplay.from_predictions(
            is_true,
            claimed,
            sample_weight=weights,
            ax=ax,
            plot_chance_level=True,
            curve_kwargs={"color": BLUE},
        )
        ax.set(xlabel="False positive rate", ylabel="True positive rate", aspect="auto")
        ax.legend(["Model", "Chance"], loc="lower right", frameon=False)
        finished(ax)

    def draw_calibration(ax: Axes) -> None:
        predicted, observed = calibration_points(is_true, claimed, weights)
        top = min(1.0, 1.1 * max(predicted.max(), observed.max()))
        ax.plot([0, top], [0, top], "k:", label="Perfectly calibrated")
        ax.plot(predicted, observed, "o-", color=BLUE, label="Model", clip_on=False)
        if (
            np.average(is_true, weights=weights) < RARE_SHARE
        ):  # Most points are near 0, so that end is stretched.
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


def scores(study: Study) -> Section:
    """The scores that suit the model. Where a class is rare, accuracy gives way to precision."""
    truth, shares, weights = study.truth.astype(np.intp), study.predictions, study.weights
    leading, names = study.metric, study.judged.output_names(shares.shape[1])
    positive, threshold = sought_class(study), study.judged.decision.threshold
    decision = Decision(positive) if threshold is None else study.judged.decision
    chosen, card = decision.choose(shares), Scorecard(leading, len(names), decision)
    totals, n_chosen, n_right = class_totals(truth, chosen, weights, len(names))
    with np.errstate(invalid="ignore"):
        precision, recall = n_right / n_chosen, n_right / totals
    found, baseline = card.scores(truth, shares, weights), card.baseline(truth, weights)
    constant = (
        f"lower is better; the classes' overall shares give {rounded(baseline[leading.name])}"
    )
    figures = [Score(heading(leading.name), rounded(found[leading.name]), constant)]
    if rare := rare_class_scores(study):
        figures = rare + figures
    else:
        commonest = f"always the commonest class gives {totals.max() / totals.sum():.1%}"
        guessing = f"guessing gives {1 / np.count_nonzero(totals):.1%}"
        figures.append(Score("Accuracy", percent(found["accuracy"]), commonest))
        figures.append(Score("Balanced accuracy", percent(np.nanmean(recall)), guessing))
    shown = np.sort(np.argsort(-totals, kind="stable")[:_MOST_CLASSES])
    charts = [_confusion(study, chosen, names, shown)] if len(names) > 1 else []
    if np.count_nonzero(totals) > 1:
        figures.append(
            Score("Area under the ROC curve", f"{found['auc']:.3f}", "guessing gives 0.5")
        )
        if positive is not None:
            about = f"the class {one_line(names[positive], 40)}"
            charts += _ranking_charts(
                truth == positive, shares[:, positive].clip(0, 1), weights, about
            )
        else:
            step = 1 + shares.size // 500_000
            is_true = (truth[::step, None] == np.arange(len(names))).ravel()
            claimed, pooled = shares[::step].ravel().clip(0, 1), weights[::step].repeat(len(names))
            charts += _ranking_charts(
                is_true, claimed, pooled, "each class against the rest, pooled"
            )
    counts = np.bincount(truth, minlength=len(names))
    by_class = [
        [one_line(names[i], 60), f"{counts[i]:,}", percent(precision[i]), percent(recall[i])]
        for i in shown[np.argsort(recall[shown], kind="stable")]
    ]
    caption = "Lowest recall first. Scroll for more." * (len(by_class) > 12)
    listing = Listing(["Class", "Rows", "Precision", "Recall"], by_class, "By class", caption)
    return score_section(study, figures, charts, [listing])
