"""The sections on which columns matter, and how."""

from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from quickwood.explain.dependence import dependence_of
from quickwood.explain.plots.charts import (
    plot_importances,
)
from quickwood.explain.plots.dependence import draw_dependence, draw_pair
from quickwood.explain.plots.figures import bar_height
from quickwood.explain.plots.shap import draw_summary
from quickwood.explain.report.amounts import predicts_amounts
from quickwood.explain.report.parts import Chart, Listing, Section
from quickwood.explain.report.study import Study
from quickwood.explain.report.thresholds import sought_class
from quickwood.explain.shap.interactions import ranked_pairs
from quickwood.explain.shap.layout import explained_outputs
from quickwood.explain.shap.values import model_shap
from quickwood.explain.subject import (
    keep_rows,
    take_rows,
    thinned_rows,
)
from quickwood.explain.wording import one_line, rounded
from quickwood.runtime.arrays import Floats
from quickwood.runtime.wording import counted
from quickwood.selection.metrics import SQUARED_ERROR, OrderMetric

_TOP_COLUMNS = 12
_SHAP_STEPS = 300_000_000  # Splits times rows: about a second.
_PAIR_COST = 5  # Of interaction values, over plain ones.
_DEPENDENCE_ROWS = 300


def _affordable_cells(study: Study, most: int, cost: int = 1) -> Floats | None:
    """The rows whose SHAP values take about a second, or None if that is too few to show."""
    subject, data = study.subject, study.explained
    if not subject.is_additive:
        return None
    trees = subject.ensemble.trees
    steps = 1 + len(trees.column) * (1 if subject.is_binary else min(4, trees.values.shape[1]))
    room = (1 << 24) // (data.matrix.shape[1] * subject.ensemble.n_outputs)
    n_rows = min(most, room // cost, _SHAP_STEPS // (steps * cost))
    return (
        take_rows(data.matrix, thinned_rows(len(data.targets), n_rows)) if n_rows >= 100 else None
    )


def _shown_class(study: Study) -> Any:
    """Of two classes, the label of the one that the other sections are about; otherwise None."""
    return None if (sought := sought_class(study)) is None else study.subject.classes[0][sought]


def importance(study: Study) -> Section:
    """Permutation importance and, where the model has them, impurity and SHAP values."""
    subject, table, metric = study.subject, study.importances, study.metric
    height = max(2.5, bar_height(min(_TOP_COLUMNS, len(table["column"]))))

    def draw_permutation(ax: Axes) -> None:
        plot_importances(table, top=_TOP_COLUMNS, ax=ax)
        change = "Fall" if isinstance(metric, OrderMetric) else "Rise"
        ax.set_xlabel("Fall in R²" if metric is SQUARED_ERROR else f"{change} in {metric.label}")

    caption = (
        "How much worse the model does with a column shuffled. Whiskers are two standard errors."
    )
    charts = [Chart("Permutation importance", caption, draw_permutation, height)]
    if subject.has_trees:
        caption = "What the trees gained from each column in training. "
        caption += "It flatters columns with many values."
        draw = partial(plot_importances, table, measure="impurity", top=_TOP_COLUMNS)
        charts.append(Chart("Impurity importance", caption, lambda ax: draw(ax=ax), height))
    if (cells := _affordable_cells(study, 500)) is not None:
        caption = f"How far each column moves the predictions of {counted(len(cells), 'row')}."
        values, output = model_shap(subject, cells), _shown_class(study)
        swarm = partial(draw_summary, subject, cells, values, output, _TOP_COLUMNS)
        charts.append(Chart("SHAP values", caption, swarm, height))
    return Section("Which columns matter", study.sample_note(study.shuffled), charts=charts)


def dependence(study: Study) -> Section:
    """A chart for each of the most important columns. For amounts, effects are multipliers."""
    subject = study.subject
    rows = keep_rows(study.explained, thinned_rows(len(study.explained.targets), _DEPENDENCE_ROWS))
    words = "The average prediction when one column is set to each value and the others stay fixed"
    usual: Any = 0.0
    if predicts_amounts(study):
        usual = np.average(subject.predict(rows.matrix)[:, 0], weights=rows.weights)

    def chart(column: int) -> Chart:
        grids = {column: 12 if subject.column(column).is_coded else 20}
        found = dependence_of(
            subject, study.explained.matrix, study.explained.weights, grids, _DEPENDENCE_ROWS
        )

        def draw(ax: Axes) -> None:
            if not usual:
                draw_dependence(subject, found, _shown_class(study), True, ax)
                return
            draw_dependence(
                subject,
                found._replace(average=found.average / usual),
                None,
                False,
                ax,
                "Multiplier",
            )
            (ax.axvline if found.values.dtype == object else ax.axhline)(
                1, color="black", linestyle=":"
            )

        return Chart(one_line(found.column, 60), "", draw, 3.2)

    if usual:
        words += (
            ", as a multiple of the average now. At 1.2, the expected total would be 20% higher."
        )
    elif subject.classes and len(subject.classes[0]) > 2:
        words += ". Each chart shows at most the five classes that move most."
    else:
        words += ". Grey marks follow single rows."
    return Section("How they matter", [words], charts=list(map(chart, study.charted)))


def pairs(study: Study) -> Section | None:
    """The pairs that interact most, and the dependence on the first two of them."""
    subject, rows = study.subject, study.explained
    if (cells := _affordable_cells(study, 200, _PAIR_COST)) is None:
        return None
    if explained_outputs(subject.ensemble) > 10 or not len(
        (table := ranked_pairs(subject, cells, 8))["first"]
    ):
        return None
    charts: list[Chart] = []
    lines = []
    for first, second, strength in zip(*table.values(), strict=True):
        names = one_line(first, 24), one_line(second, 24)
        lines.append([*names, rounded(strength, 3)])
        grids = dict.fromkeys(map(subject.position, (first, second)), 10)
        if len(charts) < 2 and subject.schema.text_sources.isdisjoint(grids):
            found = dependence_of(subject, rows.matrix, rows.weights, grids, 100)
            draw = partial(draw_pair, subject, found, _shown_class(study))
            charts.append(
                Chart(" and ".join(names), "The average prediction for each pair of values.", draw)
            )
    caption = f"The mean size of the joint SHAP effect in {counted(len(cells), 'row')}."
    listing = Listing(["Column", "With", "Strength"], lines, "Strongest interactions", caption)
    return Section("Which act together", charts=charts, listings=[listing])
