"""Plots of importances, dependence and the learning curve. Each takes and returns axes."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.ticker import MaxNLocator

from quickwood.explain.curve import Curve, fitted_curves, measured_curve
from quickwood.explain.dependence import Dependence, partial_dependence
from quickwood.explain.importance.tables import importances
from quickwood.explain.named_arrays import NamedArrays
from quickwood.explain.plots.figures import (
    BLUE,
    GREY,
    ORANGE,
    axes_or_new,
    bar_height,
    finished,
    label_rows,
    literal,
    spare_ticks,
)
from quickwood.explain.provenance import origin_of
from quickwood.explain.subject import Subject, check_count, subject_of, thinned_rows
from quickwood.explain.unseen_rows import evidence_for
from quickwood.runtime.docstrings import described
from quickwood.selection.splits import Validation

_MEASURES = {
    "oob_permutation": "Fall in out-of-bag score when shuffled",
    "permutation": "Fall in score when shuffled",
    "impurity": "Share of the fall in impurity",
    "splits": "Splits",
}
ORIGIN_NAMES = {
    "training": "Training rows",
    "out_of_bag": "Out of bag",
    "new": "New rows",
    "unknown": "Given rows",
}
_MOST_OUTPUTS = 5
_MOST_CURVES = 40


@described(
    model=("estimator or table", "A fitted Quickwood model, or a table from `importances`."),
    measure=("str", "Which kind of importance; by default the most trustworthy that there is."),
)
def plot_importances(
    model: Any,
    X: Any = None,
    y: Any = None,
    *,
    measure: str | None = None,
    top: int = 15,
    ax: Axes | None = None,
) -> Axes:
    """Plot the columns' importances as bars, with whiskers of two standard errors.

    Returns
    -------
    ax : matplotlib.axes.Axes

    Examples
    --------
    >>> import quickwood as qw
    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> model = qw.GradientBoostingRegressor(n_estimators=20).fit(X[:300], y[:300])
    >>> ax = qw.plot_importances(model, X[300:], y[300:])
    """
    check_count("top", top, 1)
    table = model if isinstance(model, NamedArrays) else importances(model, X, y)
    offered = [name for name in _MEASURES if name in table]
    if (measure := measure or offered[0]) not in offered:
        raise ValueError(f"measure must be one of {offered}, not {measure!r}")
    table = table.sorted_by(measure)
    values = table[measure][:top]
    errors = 2 * table["standard_error"][:top] if "permutation" in measure else None
    ax = axes_or_new(ax, height=bar_height(len(values)))
    ax.barh(range(len(values)), values, 0.7, xerr=errors, color=BLUE, error_kw={"linewidth": 1})
    label_rows(ax, table["column"][:top])
    ax.set_xlabel(_MEASURES[measure])
    spare_ticks(ax)
    return finished(ax)


@described(individual=("bool", "Whether to draw some rows' own curves."))
def plot_dependence(
    model: Any,
    X: Any,
    column: str | int,
    *,
    output: Any = None,
    individual: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """Plot the average prediction against one column, over some rows' own curves.

    With many classes, it shows the five that move most, unless `output` names one.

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
    return draw_dependence(
        subject_of(model), partial_dependence(model, X, column), output, individual, ax
    )


def draw_dependence(
    subject: Subject, dependence: Dependence, output: Any, individual: bool, ax: Axes | None
) -> Axes:
    values, names = dependence.values, dependence.outputs
    curves = dependence.individual.reshape(-1, len(values), len(names))
    if subject.is_binary and output is not None:
        curves, names = np.concatenate([1 - curves, curves], axis=2), subject.output_names(2)
    average = curves.mean(axis=0)
    shown = np.sort(np.argsort(-np.ptp(average, axis=0), kind="stable")[:_MOST_OUTPUTS]).tolist()
    shown = shown if output is None else [subject.output_number(output, len(names))]
    own = curves[
        thinned_rows(len(curves), _MOST_CURVES * (individual and len(shown) == 1)), :, shown[0]
    ].T
    colours = [BLUE] if len(shown) == 1 else [f"C{index}" for index in range(len(shown))]
    what = "Probability" if subject.classes else "Prediction"
    if len(shown) == 1 and (subject.classes or len(names) > 1):
        what += f" of {literal(names[shown[0]], 24)}"
    legend = {}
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
            ax.xaxis.set_major_locator(locator := AutoDateLocator(minticks=2, maxticks=6))  # type: ignore[no-untyped-call]
            ax.xaxis.set_major_formatter(ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]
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


@described()
def plot_learning_curve(
    model: Any,
    X: Any = None,
    y: Any = None,
    *,
    validation: Validation = "auto",
    ax: Axes | None = None,
) -> Axes:
    """Plot the score that suits the model's loss against the number of trees.

    Without X and y, the scores that the fit recorded are shown.

    Returns
    -------
    ax : matplotlib.axes.Axes

    Examples
    --------
    >>> import quickwood as qw
    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> model = qw.GradientBoostingRegressor(n_estimators=20).fit(X[:300], y[:300])
    >>> ax = qw.plot_learning_curve(model, X[300:], y[300:])
    """
    subject = subject_of(model)
    if X is not None:
        data = subject.read(X, y)
        subject, data, origin, held_out = evidence_for(
            subject, X, data, origin_of(subject, data), validation
        )
        label = "Held-out rows, for a refitted copy" if held_out else ORIGIN_NAMES[origin]
        return draw_curves(
            subject, [measured_curve(subject, data, label, origin == "out_of_bag")], ax
        )
    if not (curves := fitted_curves(subject)):
        raise ValueError(
            f"This {subject.kind} recorded no scores while it was fitted; give X and y"
        )
    return draw_curves(subject, curves, ax)


def draw_curves(subject: Subject, curves: list[Curve], ax: Axes | None) -> Axes:
    ax = axes_or_new(ax)
    for curve, colour in zip(curves, (BLUE, ORANGE), strict=False):
        ax.plot(
            curve.rounds,
            curve.scores,
            color=colour,
            label=curve.label,
            marker="o" * (len(curve.rounds) < 3),
        )
    is_boosted = subject.has_trees and subject.ensemble.combiner == "sum"
    ax.set(xlabel="Rounds" if is_boosted else "Trees", ylabel=curves[0].measure)
    ax.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    ax.legend(frameon=False, loc="center right")
    return finished(ax)
