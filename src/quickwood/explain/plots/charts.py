"""Plots of importances and the learning curve. Each takes and returns axes."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from quickwood.explain.curve import Curve, fitted_curves, measured_curve
from quickwood.explain.importance.tables import importances
from quickwood.explain.named_arrays import NamedArrays
from quickwood.explain.plots.figures import (
    BLUE,
    ORANGE,
    axes_or_new,
    bar_height,
    finished,
    label_rows,
    spare_ticks,
)
from quickwood.explain.provenance import origin_of
from quickwood.explain.subject import Subject, check_count, subject_of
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
    sample_weight: Any = None,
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
    table = (
        model
        if isinstance(model, NamedArrays)
        else importances(model, X, y, sample_weight=sample_weight)
    )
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
        _ = subject.ensemble  # Refuses a model with no trees to count, before reading the table.
        data = subject.read(X, y)
        subject, data, origin, held_out, _ = evidence_for(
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
