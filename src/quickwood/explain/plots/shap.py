"""Plots of SHAP values. Each takes and returns axes."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap

from quickwood.explain.plots.figures import (
    BLUE,
    GREY,
    INK,
    ORANGE,
    axes_or_new,
    bar_height,
    finished,
    label_rows,
    literal,
    spare_ticks,
)
from quickwood.explain.shap.account import contributions, encode_row, scale_name
from quickwood.explain.shap.values import model_shap
from quickwood.explain.subject import Subject, check_count, subject_of, take_rows, thinned_rows
from quickwood.explain.wording import running_sum
from quickwood.runtime.arrays import Floats
from quickwood.runtime.docstrings import described

_LOW_TO_HIGH = LinearSegmentedColormap.from_list(
    "low to high", [BLUE, "#b794c4", ORANGE]
).with_extremes(bad=GREY)
_MOST_OUTPUTS = 40


@described()
def plot_shap_summary(
    model: Any,
    X: Any,
    *,
    output: Any = None,
    top: int = 15,
    max_rows: int = 1000,
    ax: Axes | None = None,
) -> Axes:
    """Plot a SHAP value for each sampled row and column.

    For many classes it draws a grid, unless `output` names one.

    Returns
    -------
    ax : matplotlib.axes.Axes

    Examples
    --------
    >>> import quickwood as qw
    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> model = qw.GradientBoostingRegressor(n_estimators=20).fit(X[:300], y[:300])
    >>> ax = qw.plot_shap_summary(model, X)
    """
    check_count("top", top, 1)
    check_count("max_rows", max_rows, 1)
    subject = subject_of(model)
    subject.terms()
    matrix = subject.encode(X)
    cells = take_rows(matrix, thinned_rows(matrix.shape[0], max_rows))
    return draw_summary(subject, cells, model_shap(subject, cells), output, top, ax)


def _swarm(values: Floats, span: float) -> Floats:
    """Offsets that spread the dots where they crowd."""
    _, bins, counts = np.unique(
        np.round(values / span * 80), return_inverse=True, return_counts=True
    )
    spread = np.sqrt((counts[bins] - 1) / counts.max())
    return spread * np.random.default_rng(0).uniform(-0.38, 0.38, len(values))


def _ranks(cells: Floats) -> Floats:
    """Each cell's rank, from 0 for the lowest to 1 for the highest, or NaN if it is missing."""
    ordered = np.sort(cells[~np.isnan(cells)])
    places = np.searchsorted(ordered, cells) + np.searchsorted(ordered, cells, "right")
    known = places[~np.isnan(cells)] if len(ordered) else places
    return np.where(np.isnan(cells), np.nan, (places - known.min()) / (np.ptp(known) or 1))


def draw_summary(
    subject: Subject, cells: Floats, values: Floats, output: Any, top: int, ax: Axes | None
) -> Axes:
    is_exposed = np.isfinite(values).all(axis=(1, 2))  # An exposure of 0 has the value -inf.
    cells, values = cells[is_exposed], values[is_exposed]
    if subject.is_binary and values.shape[2] == 1:
        values = np.concatenate([-values, values], axis=2)
        output = subject.classes[0][1] if output is None else output
    n_outputs = values.shape[2]
    chosen = 0 if n_outputs == 1 else None
    if output is not None:
        chosen = subject.output_number(output, n_outputs)
    sizes = np.abs(values).mean(axis=0)
    columns = np.argsort(
        -(sizes.sum(axis=1) if chosen is None else sizes[:, chosen]), kind="stable"
    )[:top]
    ax = axes_or_new(ax, height=max(2.5, bar_height(len(columns)) + 0.3))
    if chosen is None:
        shown = np.sort(np.argsort(-sizes.sum(axis=0), kind="stable")[:_MOST_OUTPUTS])
        grid = ax.imshow(sizes[np.ix_(columns, shown)], cmap="Blues", aspect="auto", vmin=0)
        names = [literal(name, 16) for name in np.array(subject.output_names(n_outputs))[shown]]
        is_crowded = len(names) * max(map(len, names)) > 40
        ax.set_xticks(range(len(names)), names, rotation=90 * is_crowded, size="small")
        ax.figure.colorbar(grid, ax=ax, label="Mean size of the SHAP value", aspect=30)
    else:
        dots = values[:, columns, chosen].T
        heights = [row + _swarm(part, np.ptp(dots) or 1) for row, part in enumerate(dots)]
        is_ordered = [subject.column(column).kind != "category" for column in columns]
        shades = np.where(
            np.c_[is_ordered], [_ranks(cells[:, column]) for column in columns], np.nan
        )
        ax.axvline(0, color=GREY, linewidth=0.8, zorder=0)
        swarm = ax.scatter(
            dots,
            np.array(heights),
            7,
            shades.ravel(),
            cmap=_LOW_TO_HIGH,
            vmin=0,
            vmax=1,
            linewidths=0,
            plotnonfinite=True,
            rasterized=True,
        )
        bar = ax.figure.colorbar(swarm, ax=ax, aspect=40)
        bar.set_ticks([0, 1], labels=["low", "high"])
        bar.set_label(
            "Value" + " (grey: category or gap)" * bool(np.isnan(shades).any()),
            labelpad=-12,
            size="small",
        )
        ax.set_xlabel(literal(f"Effect on the {scale_name(subject, chosen, n_outputs)}"))
        spare_ticks(ax)
    label_rows(ax, [subject.schema.names[column] for column in columns])
    return finished(ax)


@described()
def plot_waterfall(
    model: Any, row: Any, *, output: Any = None, top: int = 10, ax: Axes | None = None
) -> Axes:
    """Plot the steps from the average prediction to one row's, by default for its own class.

    Returns
    -------
    ax : matplotlib.axes.Axes

    Examples
    --------
    >>> import quickwood as qw
    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> model = qw.GradientBoostingRegressor(n_estimators=20).fit(X[:300], y[:300])
    >>> ax = qw.plot_waterfall(model, X[:1])
    """
    subject = subject_of(model)
    scale, expected, labels, amounts = contributions(subject, encode_row(subject, row), output, top)
    marks = expected + np.append(0, np.cumsum(amounts))
    steps = np.arange(1, len(amounts) + 1)
    ax = axes_or_new(ax, 7, bar_height(len(steps) + 2))
    ax.barh(steps, amounts, 0.65, marks[:-1], color=np.where(amounts > 0, ORANGE, BLUE).tolist())
    ax.vlines(
        marks, np.arange(len(marks)), np.arange(len(marks)) + 1, GREY, linewidth=0.8, zorder=0
    )
    ax.plot(marks[[0, -1]], [0, len(marks)], "o", color=INK)
    figures = running_sum(expected, amounts)
    ends = [marks[0], *np.maximum(marks[:-1], marks[1:]), marks[-1]]
    for height, (figure, end) in enumerate(zip(figures, ends, strict=True)):
        ax.annotate(
            figure, (end, height), (6, 0), textcoords="offset points", va="center", size="small"
        )
    span = np.ptp(marks) or 1
    ax.set_xlim(marks.min() - 0.05 * span, marks.max() + 0.22 * span)
    label_rows(ax, ["Average", *labels, "This row"], 48)
    ax.set_xlabel(literal(scale[0].upper() + scale[1:]))
    spare_ticks(ax)
    return finished(ax)
