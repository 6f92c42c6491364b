"""One HTML page that describes a model on a table."""

import base64
import io
import os
import warnings
from functools import partial
from typing import Any, Literal

import jinja2
import matplotlib
import numpy as np
from matplotlib.figure import Figure

from quickwood.data.schema import Column
from quickwood.data.training import TrainingTable
from quickwood.explain.curve import measured_curve, out_of_bag_predictions
from quickwood.explain.dependence import dependence_of
from quickwood.explain.importance.tables import default_metric, named_groups, permuted, split_table
from quickwood.explain.named_arrays import NamedArrays
from quickwood.explain.plots.charts import (
    ORIGIN_NAMES,
    draw_curves,
    draw_dependence,
    plot_importances,
)
from quickwood.explain.plots.figures import bar_height
from quickwood.explain.plots.shap import draw_summary
from quickwood.explain.provenance import origin_of
from quickwood.explain.report.scores import Chart, ScoreSection, class_scores, regression_scores
from quickwood.explain.shap.values import model_shap
from quickwood.explain.subject import (
    Subject,
    by_rows,
    keep_rows,
    subject_of,
    take_rows,
    thinned_rows,
)
from quickwood.explain.unseen_rows import Evidence, evidence_for
from quickwood.explain.usage import unseen_notes, unseen_shares, unused_notes
from quickwood.explain.wording import cell_text, counted, one_line, rounded
from quickwood.predict.offsets import exposures_in
from quickwood.runtime.arrays import Floats
from quickwood.runtime.docstrings import described
from quickwood.runtime.files import atomic_write
from quickwood.selection.metrics import SQUARED_ERROR, true_shares
from quickwood.selection.splits import Validation

_TOP_COLUMNS = 12
_DEPENDENCE_COLUMNS = 6
_LISTED_COLUMNS = 60
_WORST_ROWS = 10
_SHAP_STEPS = 300_000_000  # Splits times rows: about a second.


@described(
    model=("estimator", "A fitted Quickwood model with one target."),
    path=("str or path", "Where to write the page."),
    rows=('"auto", "training" or "new"', 'Whether the model was fitted on X, which "auto" infers.'),
)
def report(
    model: Any,
    X: Any,
    y: Any,
    path: str | os.PathLike[str] = "report.html",
    *,
    rows: Literal["auto", "training", "new"] = "auto",
    validation: Validation = "auto",
) -> None:
    """Write a self-contained page of scores, importances, dependence and the worst rows.

    Given its training table, a forest is scored out of bag. Any other model, and a forest of rows
    in time order, is scored by a copy that is fitted on three quarters of the table.

    Examples
    --------
    >>> import quickwood as qw
    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> model = qw.GradientBoostingRegressor(n_estimators=20).fit(X[:300], y[:300])
    >>> qw.report(model, X[300:], y[300:], "report.html")
    """
    if rows not in ("auto", "training", "new"):
        raise ValueError(f"rows must be 'auto', 'training' or 'new', not {rows!r}")
    subject = subject_of(model).reading(X)
    data = subject.read(X, y)
    if data.targets.shape[1] > 1 or len(data.targets) < 2:
        raise ValueError("A report needs one target and at least two rows")
    origin = origin_of(subject, data)
    if rows == "new" and origin == "out_of_bag":
        raise ValueError("rows is 'new', but X is the table that the model was fitted on")
    if rows != "auto" and origin != "out_of_bag":
        origin = rows
    evidence = evidence_for(subject, X, data, origin, validation)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("quickwood.explain.report", ""),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(picture=_picture, counted=counted)
    with atomic_write(path) as file:
        page = templates.get_template("page.html").render(
            _contents(subject, data, evidence), is_inferred=rows == "auto"
        )
        file.write(page.encode())


def _picture(chart: Chart) -> str:
    """As an image, an SVG runs nothing; the browser draws its text, in any alphabet."""
    figure, svg = Figure((4.8, chart.height), layout="constrained"), io.BytesIO()
    settings = {
        "svg.fonttype": "none",
        "svg.hashsalt": "quickwood",
        "font.sans-serif": ["DejaVu Sans", "Verdana"],
    }
    with matplotlib.rc_context(settings), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        chart.draw(figure.subplots())
        figure.savefig(svg, format="svg", dpi=160, metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def _sampled(subject: Subject, data: TrainingTable, most: int, walks: float) -> TrainingTable:
    """At most `most` rows, and fewer if they would make more than `walks` walks down a tree."""
    n_trees = subject.ensemble.n_trees if subject.has_trees else 1000
    return keep_rows(
        data, thinned_rows(len(data.targets), int(np.clip(walks / max(1, n_trees), 300, most)))
    )


def _judged_rows(evidence: Evidence) -> tuple[TrainingTable, Floats, ScoreSection]:
    """The rows that are scored, their predictions, and the scores with their charts."""
    subject, data, origin, _ = evidence
    data, out_of_bag = data._replace(matrix=by_rows(data.matrix)), origin == "out_of_bag"
    if out_of_bag:
        scored, predictions = out_of_bag_predictions(subject, _sampled(subject, data, 100_000, 5e6))
    else:
        scored = _sampled(subject, data, 100_000, 2e7)
        predictions = subject.predict(scored.matrix)
    metric = default_metric(subject, scored)
    if subject.classes:
        names = subject.output_names(predictions.shape[1])
        scores = class_scores(metric, scored.targets[:, 0].astype(np.intp), predictions, names)
    else:
        exposures = exposures_in(subject.ensemble, scored.matrix) if subject.has_trees else None
        scores = regression_scores(metric, scored.targets[:, 0], predictions[:, 0], exposures)
    if subject.has_trees and subject.ensemble.n_trees > 1:
        curve = measured_curve(subject, scored, ORIGIN_NAMES[origin], out_of_bag)
        caption = "A curve that still improves asks for more trees."
        scores.charts.append(
            Chart("Learning curve", caption, partial(draw_curves, subject, [curve]))
        )
    return scored, predictions, scores


def _contents(subject: Subject, data: TrainingTable, evidence: Evidence) -> dict[str, Any]:
    """Scores, permutations and the worst rows come from the evidence; the rest is the model's."""
    scored, predictions, scores = _judged_rows(evidence)
    groups, out_of_bag = named_groups(subject, None), evidence.origin == "out_of_bag"
    walks = 2e6 / max(1, len(groups) / 50)
    shuffled = _sampled(subject, scored, 5000, walks)
    table = split_table(subject, groups)
    table = permuted(evidence.subject, shuffled, groups, out_of_bag, None, 3, 0, table)
    ranked = [int(groups[name][0]) for name in table["column"][:_LISTED_COLUMNS]]
    described, explained = scored, shuffled
    if evidence.held_out:  # A copy has category codes of its own.
        described = _sampled(subject, data, 100_000, 2e7)
        explained = _sampled(subject, described, 5000, walks)
    cells = take_rows(described.matrix[:, ranked], slice(None))
    return {
        "title": subject.kind,
        "facts": _facts(subject, data),
        "parameters": one_line(" ".join(repr(subject.estimator or subject.model.recipe).split())),
        "origin": evidence.origin,
        "held_out": evidence.held_out,
        "n_rows": len(data.targets),
        "n_scored": len(scored.targets),
        "n_shuffled": len(shuffled.targets),
        "n_columns": len(groups),
        "scores": scores,
        "importance": _importance_charts(subject, explained, table),
        "dependence": [
            _dependence_chart(subject, explained, column)
            for column in ranked[:_DEPENDENCE_COLUMNS]
            if column not in subject.schema.text_sources
        ],
        "worst": _worst_rows(evidence.subject, scored, predictions, ranked[:_DEPENDENCE_COLUMNS]),
        "columns": [
            _text_summary(subject, number, described)
            if number in subject.schema.text_sources
            else _summary(subject.column(number), column)
            for number, column in zip(ranked, cells.T, strict=True)
        ],
        "notes": unused_notes(subject) + unseen_notes(subject, unseen_shares(data)),
        "target": None if subject.classes else _summary(Column("Target"), described.targets[:, 0]),
    }


def _facts(subject: Subject, data: TrainingTable) -> list[str]:
    facts = [counted(len(data.targets), "row"), counted(len(subject.schema.columns), "column")]
    if subject.classes:
        facts.append(f"{len(subject.classes[0]):,} class" + "es" * (len(subject.classes[0]) > 1))
    if subject.has_trees:
        facts.append(counted(subject.ensemble.n_trees, "tree"))
    return facts


def _importance_charts(subject: Subject, data: TrainingTable, table: NamedArrays) -> list[Chart]:
    height = max(2.5, bar_height(min(_TOP_COLUMNS, len(table["column"]))))

    metric = default_metric(subject, data)

    def draw_permutation(ax: Any) -> None:
        plot_importances(table, top=_TOP_COLUMNS, ax=ax)
        ax.set_xlabel("Fall in R²" if metric is SQUARED_ERROR else f"Rise in {metric.label}")

    caption = (
        "How much worse the model does with a column shuffled. Whiskers are two standard errors."
    )
    charts = [Chart("Permutation importance", caption, draw_permutation, height)]
    if subject.has_trees:
        caption = "What the trees gained from each column in training. "
        caption += "It flatters columns with many values."
        draw = partial(plot_importances, table, measure="impurity", top=_TOP_COLUMNS)
        charts.append(Chart("Impurity importance", caption, lambda ax: draw(ax=ax), height))
    if subject.is_additive:
        trees = subject.ensemble.trees
        steps = 1 + len(trees.column) * (1 if subject.is_binary else min(4, trees.values.shape[1]))
        room = (1 << 24) // (data.matrix.shape[1] * subject.ensemble.n_outputs)
        if (n_rows := min(500, room, _SHAP_STEPS // steps)) >= 100:
            cells = take_rows(data.matrix, thinned_rows(len(data.targets), n_rows))
            values = model_shap(subject, cells)
            caption = f"How far each column moves the predictions of {counted(len(cells), 'row')}."
            charts.append(
                Chart(
                    "SHAP values",
                    caption,
                    partial(draw_summary, subject, cells, values, None, _TOP_COLUMNS),
                    height,
                )
            )
    return charts


def _dependence_chart(subject: Subject, data: TrainingTable, column: int) -> Chart:
    n_values = 12 if subject.column(column).is_coded else 20
    dependence = dependence_of(subject, data.matrix, column, n_values, 300)
    return Chart(
        one_line(dependence.column, 60),
        "",
        partial(draw_dependence, subject, dependence, None, True),
        3.2,
    )


def _worst_rows(
    subject: Subject, data: TrainingTable, predictions: Floats, columns: list[int]
) -> list[list[str]]:
    """A header, and then the rows."""
    truth = data.targets[:, 0]
    errors = (
        -true_shares(predictions, data.targets)
        if subject.classes
        else np.abs(predictions[:, 0] - truth)
    )
    header = ["Row", "Actual", "Predicted", "Probability of actual" if subject.classes else "Error"]
    lines = [[*header, *(one_line(subject.column(column).name, 30) for column in columns)]]
    for row in np.argsort(-errors, kind="stable")[:_WORST_ROWS]:
        if subject.classes:
            labels = subject.classes[0][[int(truth[row]), predictions[row].argmax()]]
            outcome = [*(one_line(label, 30) for label in labels), f"{-errors[row]:.1%}"]
        else:
            outcome = [
                rounded(truth[row], 6),
                rounded(predictions[row, 0], 6),
                rounded(predictions[row, 0] - truth[row]),
            ]
        cells = take_rows(data.matrix, slice(row, row + 1))[0]
        values = [subject.cell_text(column, cells, 30) for column in columns]
        lines.append([f"{row if data.kept is None else data.kept[row]:,}", *outcome, *values])
    return lines


def _text_summary(subject: Subject, number: int, data: TrainingTable) -> list[str]:
    lengths = data.matrix[:, subject.length_column(number)]
    name, _, missing, typical = _summary(Column(subject.schema.names[number]), lengths)
    return [name, "free text", missing, typical and f"{typical} characters"]


def _summary(column: Column, cells: Floats) -> list[str]:
    """Name, kind, share missing and typical values."""
    if column.is_coded and not column.levels:
        return [one_line(column.name, 60), "unused", "", "no value was common enough to learn from"]
    present, typical = cells[~np.isnan(cells)], ""
    if column.is_coded:
        codes, counts = np.unique(present, return_counts=True)
        common = np.argsort(-counts, kind="stable")[:3]
        parts = [
            f"{cell_text(column, codes[i], 24)} ({counts[i] / len(cells):.0%})" for i in common
        ]
        typical = ", ".join(parts) + f" and {len(codes) - 3:,} more" * (len(codes) > 3)
    elif len(present):
        low, middle, high = (
            cell_text(column, value) for value in np.quantile(present, [0, 0.5, 1], method="lower")
        )
        typical = f"{low} to {high}, median {middle}"
    missing = f"{1 - len(present) / len(cells):.1%}" if len(present) < len(cells) else "none"
    return [one_line(column.name, 60), column.kind, missing, typical]
