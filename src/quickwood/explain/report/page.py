"""One HTML page that describes a model on a table."""

import base64
import io
import os
import warnings
from typing import Any, Literal

import jinja2
import matplotlib
from matplotlib.figure import Figure

from quickwood.data.training import TrainingTable
from quickwood.explain.provenance import Origin, read_with_origin
from quickwood.explain.report import anomalies
from quickwood.explain.report.parts import Chart
from quickwood.explain.report.study import Study
from quickwood.explain.report.tasks import SECTIONS
from quickwood.explain.subject import (
    WRAPPED_MODEL,
    Subject,
    subject_of,
)
from quickwood.explain.unseen_rows import Evidence, evidence_for
from quickwood.explain.wording import one_line
from quickwood.runtime.docstrings import described
from quickwood.runtime.files import atomic_write
from quickwood.runtime.wording import counted
from quickwood.selection.splits import Validation


@described(
    model=("estimator", f"{WRAPPED_MODEL[1]} It must have one target."),
    path=("str or path", "Where to write the page."),
    rows=('"auto", "training" or "new"', 'Whether the model was fitted on X, which "auto" infers.'),
)
def report(
    model: Any,
    X: Any,
    y: Any = None,
    path: str | os.PathLike[str] = "report.html",
    *,
    rows: Literal["auto", "training", "new"] = "auto",
    validation: Validation = "auto",
    sample_weight: Any = None,
) -> None:
    """Write a self-contained page of the scores that suit the task, and of what drives them.

    Given its training table, a forest is scored out of bag. Any other model, and a forest of rows
    in time order, is scored by a copy that is fitted on three quarters of the table. An isolation
    forest needs no `y`, but is scored by it if it has labels of known anomalies.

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
    task = subject.model.task.name
    if task == "anomaly":
        data = anomalies.read_rows(subject, X, y, sample_weight)
        evidence, sections = None, anomalies.sections(subject, data)
    else:
        data, origin = read_with_origin(subject, X, y, sample_weight)
        evidence = _evidence(subject, X, data, origin, rows, validation)
        study = Study(subject, data, evidence, X, validation)
        sections = [section for make in SECTIONS[task] if (section := make(study))]
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("quickwood.explain.report", ""),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(picture=_picture)
    described_model = subject.estimator or subject.model.recipe
    is_wrapped = subject.core.estimator not in (model, None)
    with atomic_write(path) as file:
        page = templates.get_template("page.html").render(
            title=subject.core.kind + f" in a {type(model).__name__}" * is_wrapped,
            facts=_facts(subject, data),
            parameters=one_line(" ".join(repr(described_model).split())),
            origin=evidence and evidence.origin,
            held_out=evidence and evidence.held_out,
            is_inferred=rows == "auto",
            sections=sections,
        )
        file.write(page.encode())


def _evidence(
    subject: Subject,
    X: Any,
    data: TrainingTable,
    origin: Origin,
    rows: Literal["auto", "training", "new"],
    validation: str,
) -> Evidence:
    if subject.core.model.n_targets > 1 or len(data.targets) < 2:
        raise ValueError(
            "A report needs one target and at least two rows. A booster's for_target gives one"
        )
    if rows == "new" and origin == "out_of_bag":
        raise ValueError("rows is 'new', but X is the table that the model was fitted on")
    if rows != "auto" and origin != "out_of_bag":
        origin = rows
    return evidence_for(subject, X, data, origin, validation)


def _picture(chart: Chart) -> str:
    """The chart as the address of an SVG image.

    As an image it runs nothing, and the browser draws its text, in any alphabet.
    """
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


def _facts(subject: Subject, data: TrainingTable) -> list[str]:
    facts = [counted(len(data.targets), "row"), counted(len(subject.schema.columns), "column")]
    if subject.classes:
        facts.append(f"{len(subject.classes[0]):,} class" + "es" * (len(subject.classes[0]) > 1))
    if subject.core.has_trees:
        facts.append(counted(subject.core.ensemble.n_trees, "tree"))
    return facts
