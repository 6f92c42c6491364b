"""The section for counts and amounts: do the totals come out right, in every part of the table?"""

from functools import partial

import numpy as np
from matplotlib.axes import Axes

from quickwood.explain.plots.figures import bar_height
from quickwood.explain.report.bands import (
    band_means,
    column_bands,
    draw_lines,
    draw_rows,
    equal_bands,
)
from quickwood.explain.report.parts import Chart, Listing, Section
from quickwood.explain.report.study import Study
from quickwood.explain.wording import one_line, rounded


def predicts_amounts(study: Study) -> bool:
    return study.metric.name.endswith("_deviance")


def ratio_text(actual: float, expected: float) -> str:
    return f"{actual / expected:.3f}" if expected > 0 else "none"


def actual_against_expected(study: Study) -> Section | None:
    """Compare totals with predictions, by decile of the rate and by the most important columns."""
    if not predicts_amounts(study):
        return None
    has_exposure = study.exposures is not None
    exposures = np.ones(len(study.truth)) if study.exposures is None else study.exposures
    if not (kept := exposures > 0).any():
        return None
    actual, expected = study.truth[kept], study.predictions[kept, 0]
    weights, exposures = study.weights[kept], exposures[kept]
    sizes, axis_name = weights * exposures, "Rate per unit of exposure" if has_exposure else "Mean"
    # Rounding keeps equal rates equal, whatever exposures they were multiplied by.
    deciles = equal_bands((expected / exposures).astype(np.float32), sizes)
    rates = [band_means(deciles, values, weights, exposures) for values in (actual, expected)]

    def draw_deciles(ax: Axes) -> None:
        places = np.arange(len(rates[0])) + 1
        draw_lines(ax, places, {"Actual": rates[0], "Expected": rates[1]}, axis_name)
        ax.set(xlabel="Band of the prediction, lowest first", xticks=places, ylim=(0, None))

    caption = "The steeper the lines, the better the model tells rows apart. They should coincide."
    charts = [Chart("By decile", caption, draw_deciles, 3.6)]
    for number in study.charted:
        column = study.judged.column(number)
        bands, names = column_bands(column, study.scored_column(number)[kept], sizes)
        found, meant = (
            band_means(bands, values, weights, exposures) for values in (actual, expected)
        )
        draw = partial(draw_rows, names=names, actual=found, expected=meant, axis_name=axis_name)
        charts.append(
            Chart(f"By {one_line(column.name, 56)}", "", draw, max(2.5, bar_height(len(names))))
        )
    totals = np.array(
        [np.bincount(deciles, own) for own in (sizes, weights * actual, weights * expected)]
    )
    size_name = "Exposure" if has_exposure else "Weight" if study.is_weighted else "Rows"
    rows = [
        [str(band), *map(rounded, figures), ratio_text(*figures[1:])]
        for band, figures in enumerate(totals.T, 1)
    ]
    listing = Listing(["Band", size_name, "Actual", "Expected", "Ratio"], rows, "Totals by decile")
    words = (
        f"What happened and what the model expected, in bands of about equal {size_name.lower()}."
    )
    return Section("Actual against expected", [words], charts=charts, listings=[listing])
