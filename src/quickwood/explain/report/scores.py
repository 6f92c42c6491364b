"""What the sections of scores share."""

from collections.abc import Sequence
from functools import partial

from quickwood.explain.curve import measured_curve
from quickwood.explain.plots.charts import ORIGIN_NAMES, draw_curves
from quickwood.explain.report.parts import Chart, Listing, Score, Section, capitalised
from quickwood.explain.report.study import Study
from quickwood.selection.metrics import LABELS


def heading(name: str) -> str:
    """A metric's name in full."""
    spelled_out = {"rmse": "root mean squared error", "mae": "mean absolute error"}
    return capitalised(spelled_out.get(name, LABELS[name]))


def score_section(
    study: Study, scores: Sequence[Score], charts: Sequence[Chart], listings: Sequence[Listing] = ()
) -> Section:
    """The first section of a report. It adds the learning curve, if the model has one."""
    subject, charts = study.judged, list(charts)
    if subject.has_trees and subject.ensemble.n_trees > 1:
        label = ORIGIN_NAMES[study.evidence.origin]
        curve = measured_curve(subject, study.scored, label, study.is_out_of_bag)
        caption = "A curve that still improves asks for more trees."
        charts.append(Chart("Learning curve", caption, partial(draw_curves, subject, [curve])))
    words = study.sample_note(study.scored) + ["Rows count by their weights."] * study.is_weighted
    return Section("Scores", [" ".join(words)] if words else [], scores, charts, listings)
