"""Plots of partial dependence. Each takes and returns axes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from quickwood.explain.dependence import ONE_OR_TWO, Dependence, PairDependence, partial_dependence
from quickwood.explain.plots.figures import (
    BLUE,
    GREY,
    ORANGE,
    axes_or_new,
    bar_height,
    date_ticks,
    finished,
    label_rows,
    literal,
    spare_ticks,
)
from quickwood.explain.subject import WRAPPED_MODEL, Subject, subject_of, thinned_rows
from quickwood.explain.wording import date_text, rounded
from quickwood.runtime.arrays import Array
from quickwood.runtime.docstrings import described

_MOST_OUTPUTS = 5
_MOST_CURVES = 40
_MOST_NUMBER_LABELS = 6


@described(
    model=WRAPPED_MODEL,
    column=ONE_OR_TWO,
    individual=("bool", "Whether to draw some rows' own curves."),
)
def plot_dependence(
    model: Any,
    X: Any,
    column: str | int | Sequence[str | int],
    *,
    output: Any = None,
    individual: bool = True,
    sample_weight: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the average prediction against one column, over some rows' own curves.

    With many classes, it shows the five that move most, unless `output` names one. Two
    columns give a grid of shades, for one class.

    Returns
    -------
    ax : matplotlib.axes.Axes

    Examples
    --------
    >>> import quickwood as qw
    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> model = qw.GradientBoostingRegressor(n_estimators=20).fit(X[:300], y[:300])
    >>> ax = qw.plot_dependence(model, X, "bmi")
    """
    dependence = partial_dependence(model, X, column, sample_weight=sample_weight)
    if isinstance(dependence, PairDependence):
        return draw_pair(subject_of(model), dependence, output, ax)
    return draw_dependence(subject_of(model), dependence, output, individual, ax)


def _axis_name(subject: Subject, names: list[str], shown: list[int]) -> str:
    what = "Probability" if subject.classes else "Prediction"
    is_named = len(shown) == 1 and (subject.classes or len(names) > 1)
    return f"{what} of {literal(names[shown[0]], 24)}" if is_named else what


def draw_dependence(
    subject: Subject,
    dependence: Dependence,
    output: Any,
    individual: bool,
    ax: Axes | None,
    axis_name: str = "",
) -> Axes:
    values, names = dependence.values, dependence.outputs
    curves = dependence.individual.reshape(-1, len(values), len(names))
    average = dependence.average.reshape(len(values), len(names))
    if subject.is_binary and output is not None:
        curves, average = (np.concatenate([1 - one, one], axis=-1) for one in (curves, average))
        names = subject.output_names(2)
    shown = np.sort(np.argsort(-np.ptp(average, axis=0), kind="stable")[:_MOST_OUTPUTS]).tolist()
    shown = shown if output is None else [subject.output_number(output, len(names))]
    own = curves[
        thinned_rows(len(curves), _MOST_CURVES * (individual and len(shown) == 1)), :, shown[0]
    ].T
    colours = [BLUE] if len(shown) == 1 else [f"C{index}" for index in range(len(shown))]
    what, legend = axis_name or _axis_name(subject, names, shown), {}
    if values.dtype == object:
        ax = axes_or_new(ax, height=max(2.5, bar_height(len(values))))
        order = np.arange(len(values))
        ax.plot(own, order, "|", color=GREY, alpha=0.4)
        for index, colour in zip(shown, colours, strict=True):
            legend[ax.plot(average[:, index], order, "o", color=colour)[0]] = names[index]
        label_rows(ax, ["missing or rare" if value is None else value for value in values], 22)
        ax.set(xlabel=what, ylabel=literal(dependence.column, 30))
        ax.grid(axis="y", color="#edf2f7")
    else:
        ax, present = axes_or_new(ax), ~np.isnan(values)
        ax.plot(values[present], own[present], color=GREY, alpha=0.4, linewidth=0.6)
        for index, colour in zip(shown, colours, strict=True):
            style: Any = {"color": colour, "linewidth": 2, "marker": "o", "markersize": 3}
            legend[ax.plot(values[present], average[present, index], **style)[0]] = names[index]
        if len(shown) == 1 and not present.all():
            ax.legend(
                [ax.axhline(average[~present, shown[0]][0], color=ORANGE, linestyle="--")],
                ["when missing"],
            )
        if values.dtype.kind == "M":
            date_ticks(ax)
        ax.set(xlabel=literal(dependence.column, 40), ylabel=what)
    if values.dtype.kind != "M":
        is_whole = values.dtype.kind == "f" and not np.nansum(values % 1)
        spare_ticks(ax, is_whole)
    if len(shown) > 1:
        labels = [literal(name, 14) for name in legend.values()]
        ax.legend(
            list(legend),
            labels,
            loc="upper left",
            bbox_to_anchor=(1, 1),
            frameon=False,
            handlelength=1,
        )
    return finished(ax)


def _tick_labels(values: Array) -> dict[int, str]:
    """Labels by place in the grid: every category and any gap, but only some numbers or dates."""
    if values.dtype == object:
        return {
            i: "missing or rare" if one is None else literal(one, 16)
            for i, one in enumerate(values)
        }
    present = values[~np.isnan(values)]
    step = max(1, -(-len(present) // _MOST_NUMBER_LABELS))
    is_date = values.dtype.kind == "M"
    labels = {
        i: date_text(one.astype(np.int64))[:16] if is_date else rounded(one, 3)
        for i, one in list(enumerate(present))[::step]
    }
    return labels | dict.fromkeys(np.flatnonzero(np.isnan(values)).tolist(), "missing")


def draw_pair(subject: Subject, dependence: PairDependence, output: Any, ax: Axes | None) -> Axes:
    """A cell for each pair of values. Of many classes, the one that moves most by default."""
    names = dependence.outputs
    average = dependence.average.reshape(*map(len, dependence.values), len(names))
    if subject.is_binary and output is not None:
        average, names = np.concatenate([1 - average, average], axis=2), subject.output_names(2)
    shown = int(np.ptp(average, axis=(0, 1)).argmax())
    shown = shown if output is None else subject.output_number(output, len(names))
    ax = axes_or_new(ax, height=4.8)
    cells = ax.imshow(average[..., shown].T, cmap="Blues", aspect="auto", origin="lower")
    ax.figure.colorbar(cells, ax=ax, label=_axis_name(subject, names, [shown]), aspect=30)
    across, up = map(_tick_labels, dependence.values)
    ax.set_xticks(list(across), list(across.values()), rotation=90, size="small")
    ax.set_yticks(list(up), list(up.values()), size="small")
    ax.set(xlabel=literal(dependence.columns[0], 30), ylabel=literal(dependence.columns[1], 24))
    return finished(ax)
