"""The section for models of quantiles: how often do the targets fall where they were said to?"""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from quickwood.data.schema import Encoded
from quickwood.explain.report.bands import band_means, draw_lines, equal_bands
from quickwood.explain.report.parts import Chart, Score, Section, percent
from quickwood.explain.report.study import Study, sampled
from quickwood.explain.subject import Subject
from quickwood.explain.unseen_rows import evidence_for
from quickwood.explain.wording import rounded
from quickwood.predict.quantiles import model_quantiles
from quickwood.runtime.arrays import Array, Floats, Matrix
from quickwood.runtime.wording import counted

_LEVELS = (0.025, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.975)


def _quantiles(subject: Subject, matrix: Matrix) -> tuple[Sequence[float], Floats]:
    """Ascending levels, and the rows' quantiles at them."""
    table = Encoded(subject.core_matrix(matrix))
    own = subject.core.model.only_levels
    levels = _LEVELS if own is None else own.tolist()
    return levels, model_quantiles(subject.core.model, table, levels, subject.n_jobs)


def _by_decile(what: str, aim: float, is_hit: Array, predicted: Floats, weights: Floats) -> Chart:
    shares = band_means(equal_bands(predicted, weights), is_hit, weights)

    def draw(ax: Axes) -> None:
        places = np.arange(len(shares)) + 1
        draw_lines(ax, places, {"Found": shares, "Aim": np.full(len(shares), aim)}, what)
        ax.set(xlabel="Band of the prediction, lowest first", xticks=places)
        ax.set_ylim(max(0, min(aim, shares.min()) - 0.1), min(1.01, max(aim, shares.max()) + 0.1))
        ax.yaxis.set_major_formatter(PercentFormatter(1, 0))

    caption = "The aim should be met for low and high predictions alike."
    return Chart("Coverage by decile", caption, draw)


def _interval_section(
    levels: Sequence[float], quantiles: Floats, truth: Floats, weights: Floats
) -> Section:
    is_below, is_above = truth[:, None] < quantiles, truth[:, None] > quantiles
    scores, charts = [], []
    for low in range(len(levels) // 2):
        high = len(levels) - 1 - low
        aim, is_inside = levels[high] - levels[low], ~(is_below[:, low] | is_above[:, high])
        width = rounded(np.average(quantiles[:, high] - quantiles[:, low], weights=weights), 3)
        note = f"of the targets are inside; its mean width is {width}"
        name = f"{100 * aim:.4g}% interval"
        scores.append(Score(name, percent(np.average(is_inside, weights=weights)), note))
        if low == 0 or aim > 0.899:
            middle = quantiles[:, [low, high]].mean(axis=1)
            charts = [_by_decile(f"Share inside the {name}", aim, is_inside, middle, weights)]

    def draw_levels(ax: Axes) -> None:
        # Where targets tie with a quantile, any level between the two shares is met.
        shares = [np.average(is_under, 0, weights) for is_under in (is_below, ~is_above)]
        lines = {"Found": np.clip(levels, *shares), "Aim": np.array(levels)}
        draw_lines(ax, np.array(levels), lines, "Share of the targets below it")
        ax.set_xlabel("Level of the quantile")

    charts.append(
        Chart("Coverage by level", "Right quantiles stay on the dashed line.", draw_levels)
    )
    return Section("Intervals", scores=scores, charts=charts)


def coverage(study: Study) -> Section | None:
    """Show how often quantiles hold, if the model predicts them or was fitted to one."""
    if not study.judged.core.model.has_quantiles:
        if study.metric.name != "pinball_loss" or study.metric.quantile is None:
            return None
        predicted, aim = study.predictions[:, 0], study.metric.quantile
        chart = _by_decile(
            "Share at or below", aim, study.truth <= predicted, predicted, study.weights
        )
        return Section("Coverage", charts=[chart])
    subject, rows, words = study.judged, study.scored, []
    if study.is_out_of_bag:  # A row's own target is among those of its leaves.
        evidence = evidence_for(subject, study.X, study.data, "training", study.validation)
        subject, rows = evidence.subject, evidence.data
        if not evidence.held_out:
            return Section("Intervals", ["Their coverage can only be measured on new rows."])
        words = [f"From a copy of the model, on {counted(len(rows.targets), 'held-out row')}."]
    rows = sampled(subject, rows, 20_000, 2e6)
    section = _interval_section(*_quantiles(subject, rows.matrix), rows.targets[:, 0], rows.weights)
    return section._replace(paragraphs=words or study.sample_note(rows))
