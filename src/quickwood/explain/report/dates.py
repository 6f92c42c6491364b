"""The sections for dated rows: the score over time, and the columns that have drifted."""

import dataclasses
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from quickwood.explain.plots.figures import (
    BLUE,
    bar_height,
    date_ticks,
    finished,
    label_rows,
    literal,
    spare_ticks,
)
from quickwood.explain.provenance import looked_up_columns, some_trees
from quickwood.explain.report.bands import band_means, draw_lines, equal_bands
from quickwood.explain.report.parts import Chart, Section, capitalised
from quickwood.explain.report.study import Study, sampled
from quickwood.explain.report.thresholds import sought_class
from quickwood.explain.shap.players import Players
from quickwood.explain.subject import Subject
from quickwood.explain.wording import one_line
from quickwood.model.nodes import split_weights
from quickwood.model.trees import slice_trees
from quickwood.predict.scores import apply
from quickwood.runtime.arrays import Floats, Matrix
from quickwood.selection.metrics import SQUARED_ERROR, Scorecard
from quickwood.selection.time_order import find_time_order

_MOST_PERIODS, _FEWEST_PERIOD_ROWS = 12, 25
_DRIFTED = 0.1
_MOST_SHOWN = 12
_STUDIED_TREES, _STUDIED_ROWS = 60, 20_000


def time_column(study: Study) -> int | None:
    """The column that the rows are in order of, or else the first column of dates."""
    schema, data = study.subject.schema, study.data
    order = find_time_order(schema, data.matrix, data.targets[:, 0], None)
    if order and order.column is not None:
        return order.column
    dates = (
        () if schema.is_numeric else (n for n, c in enumerate(schema.columns) if c.kind == "date")
    )
    return next(iter(dates), None)


def over_time(study: Study) -> Section | None:
    """The leading score, and the mean of what happened and was predicted, period by period."""
    if (number := time_column(study)) is None:
        return None
    column, times = study.judged.column(number), study.scored_column(number)
    kept = np.flatnonzero(np.isfinite(times))
    n_periods = min(_MOST_PERIODS, len(kept) // _FEWEST_PERIOD_ROWS)
    if n_periods < 2 or not np.ptp(times[kept]):
        return None
    periods, weights = equal_bands(times[kept], np.ones(len(kept)), n_periods), study.weights[kept]
    places = band_means(periods, times[kept], np.ones(len(kept)))
    metric, targets, predictions = study.metric, study.scored.targets[kept], study.predictions[kept]
    n_classes = predictions.shape[1] if study.judged.classes else 0
    truth = targets[:, 0].astype(np.intp) if n_classes else targets[:, 0]
    exposures = None if study.exposures is None else study.exposures[kept]
    constant = np.tile(
        Scorecard(metric, n_classes).constant(truth, weights, exposures), (len(kept), 1)
    )
    constant = constant if exposures is None else constant * exposures[:, None]

    def by_period(predicted: Floats) -> Floats:
        means = band_means(periods, metric.row_losses(predicted, targets), weights)
        return np.sqrt(means) if metric is SQUARED_ERROR else means

    def draw(ax: Axes, lines: dict[str, Floats], axis_name: str) -> None:
        is_date = column.kind == "date"
        draw_lines(ax, places.astype("datetime64[us]") if is_date else places, lines, axis_name)
        ax.set_xlabel(literal(column.name, 40))
        date_ticks(ax) if is_date else spare_ticks(ax, whole=True)
        finished(ax)

    losses = {"Model": by_period(predictions), "One constant": by_period(constant)}
    caption = "Lower is better. A model that nears the constant has gone stale."
    charts = [
        Chart(
            "Score over time",
            caption,
            partial(draw, lines=losses, axis_name=capitalised(metric.label)),
        )
    ]
    if (positive := sought_class(study)) is not None or not n_classes:
        actual, name = truth, "Mean" if exposures is None else "Rate per unit of exposure"
        if positive is not None:
            actual, name = (
                truth == positive,
                f"Share of {literal(study.judged.output_names(2)[positive], 24)}",
            )
        pair = {"Actual": actual, "Predicted": predictions[:, positive or 0]}
        means = {
            key: band_means(periods, values, weights, exposures) for key, values in pair.items()
        }
        caption = "A gap that widens is a trend that the model does not follow."
        caption = (
            caption if metric.quantile is None else "The model predicts a quantile, not the mean."
        )
        charts.append(
            Chart("Actual and predicted", caption, partial(draw, lines=means, axis_name=name))
        )
    words = f"The scored rows by {one_line(column.name, 60)}, in periods of about equal rows."
    return Section("Over time", [words], charts=charts)


def drifts(subject: Subject, matrix: Matrix) -> Floats:
    """For each of the user's columns, how far these rows lie from the training rows, or NaN.

    A model keeps no rows, but it knows what share of them went left at each split. This is the root
    mean square of the change in that share, over the column's splits, less three standard errors.
    """
    ensemble, n_columns = subject.ensemble, len(subject.schema.columns)
    owner = Players(subject.schema, ensemble).owner
    owner[list(looked_up_columns(subject))] = n_columns  # Training rows had other values there.
    squares, totals = np.zeros((2, n_columns + 1))
    for number in some_trees(subject, _STUDIED_TREES):
        tree = slice_trees(ensemble.trees, number, number + 1)
        leaves = apply(dataclasses.replace(ensemble, trees=tree), matrix, subject.n_jobs)[:, 0]
        sizes, shares = [], []
        for counts in (tree.leaf_rows, np.bincount(leaves, minlength=len(tree.leaf_rows))):
            sizes.append(split_weights(tree._replace(leaf_weight=counts.astype(np.float64))))
            left = tree.children[:, 0]
            went_left = np.append(sizes[-1], counts[::-1])[left]  # Leaf i is child -1 - i.
            shares.append(went_left / np.maximum(sizes[-1], 1))
        # The trees chose their cuts to suit the training rows, which distorts small nodes' shares.
        rows = np.where(sizes[0] >= max(30, tree.leaf_rows.sum() / 50), sizes[1], 0)
        chance = shares[0] * (1 - shares[0]) * (1 + rows / np.maximum(sizes[0], 1)) * (rows > 0)
        columns = owner[tree.column].clip(max=n_columns)
        squares += np.bincount(
            columns, rows * (shares[1] - shares[0]) ** 2 - 9 * chance, len(totals)
        )
        totals += np.bincount(columns, rows, len(totals))
    return np.sqrt(squares.clip(0) / np.where(totals >= 100, totals, np.nan))[:n_columns]


def drift(study: Study) -> Section | None:
    """Show which columns have changed, in dated rows that are new or later than those fitted."""
    if study.evidence.origin != "new" or (clock := time_column(study)) is None:
        return None
    if study.evidence.held_out and not study.evidence.is_later:
        return None
    rows = sampled(study.judged, study.scored, _STUDIED_ROWS, np.inf)
    subject, matrix = study.judged.core, study.judged.core_matrix(rows.matrix)
    if not subject.has_trees or not subject.ensemble.n_trees:
        return None
    found, names = drifts(subject, matrix), subject.schema.names
    clock_name = study.subject.column(clock).name
    order = [
        number
        for number in np.argsort(-found, kind="stable")[: np.isfinite(found).sum()]
        if subject.column(number).kind != "date" and names[number] != clock_name
    ][:_MOST_SHOWN]
    if not order:
        return None

    def draw(ax: Axes) -> None:
        ax.barh(range(len(order)), found[order], 0.7, color=BLUE)
        ax.axvline(_DRIFTED, color="black", linestyle=":")
        label_rows(ax, [names[number] for number in order])
        ax.set(xlabel="Rows that changed sides", xlim=(0, 1.1 * max(2 * _DRIFTED, found[order[0]])))
        spare_ticks(ax)
        ax.xaxis.set_major_formatter(PercentFormatter(1, 0))
        finished(ax)

    moved = ", ".join(one_line(names[number], 40) for number in order if found[number] >= _DRIFTED)
    verdict = (
        f"These columns have drifted: {moved}."
        if moved
        else "No column that was measured has clearly drifted."
    )
    caption = (
        "How far the share of the rows on each side of the trees' splits differs from training. "
        "Dates are left out, as are columns that the trees do not split on directly."
    )
    chart = Chart("Change from training", caption, draw, max(2.5, bar_height(len(order))))
    return Section("Drift", [verdict], charts=[chart])
