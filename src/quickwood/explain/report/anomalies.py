"""The report on an isolation forest: how unusual the rows are, which are most so, and why."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from quickwood.data.schema import Encoded
from quickwood.data.training import TrainingTable, training_table
from quickwood.explain.anomalies import unusual_columns
from quickwood.explain.plots.figures import BLUE, finished
from quickwood.explain.report.parts import Chart, Listing, Score, Section, percent
from quickwood.explain.subject import Subject, take_rows
from quickwood.explain.wording import one_line
from quickwood.predict.anomalies import anomaly_scores
from quickwood.runtime.arrays import Floats
from quickwood.selection.anomaly_metrics import anomaly_auc

_LISTED_ROWS = 20


def read_rows(subject: Subject, X: Any, y: Any, sample_weight: Any) -> TrainingTable:
    """Encode the rows. `y`, if given, marks the known anomalies as one of two classes."""
    labels = np.zeros(subject.encode(X).shape[0]) if y is None else y
    return training_table(X, labels, sample_weight, classify=True, schema=subject.schema)


def _scores(subject: Subject, data: TrainingTable, scores: Floats) -> Section:
    threshold = -subject.model.records["offset_"]
    share = float(np.average(scores > threshold, weights=data.weights))
    figures = [Score("Unusual rows", percent(share), f"with a score above {threshold:.3f}")]
    if len(data.classes[0]) > 1:
        auc = anomaly_auc(data.targets[:, 0], scores, data.weights)
        figures.append(Score("AUC", f"{auc:.3f}", "for the rarer label; chance gives 0.5"))

    def draw(ax: Axes) -> None:
        ax.hist(scores, 40, weights=data.weights, color=BLUE, log=True)
        ax.axvline(threshold, color="black", linestyle="--")
        ax.set(xlabel="Anomaly score", ylabel="Rows")
        finished(ax)

    chart = Chart("Anomaly scores", "Rows right of the line are unusual.", draw)
    return Section("Scores", scores=figures, charts=[chart])


def _most_unusual(subject: Subject, data: TrainingTable, scores: Floats) -> Section:
    rows = np.argsort(-scores, kind="stable")[:_LISTED_ROWS]
    cells = take_rows(data.matrix, rows)
    reasons, lines = unusual_columns(subject, Encoded(cells), 3), []
    for place, row in enumerate(rows):
        why = [
            f"{one_line(name, 30)} = {subject.cell_text(subject.position(name), cells[place], 30)}"
            for name in reasons["column"][reasons["row"] == place]
        ]
        number = data.given_rows[row]
        lines.append([f"{number:,}", f"{scores[row]:.3f}", "; ".join(why)])
    words = "Rows are counted from 0, and shown with the columns that do most to make them unusual."
    return Section("Most unusual rows", [words], listings=[Listing(["Row", "Score", "Why"], lines)])


def sections(subject: Subject, data: TrainingTable) -> list[Section]:
    scores = anomaly_scores(subject.model, Encoded(data.matrix), subject.n_jobs)
    return [_scores(subject, data, scores), _most_unusual(subject, data, scores)]
