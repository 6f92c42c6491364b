"""The sections that quote the table: its worst-predicted rows, and a summary of its columns."""

import numpy as np

from quickwood.data.schema import Column
from quickwood.data.training import TrainingTable
from quickwood.explain.report.parts import Listing, Section
from quickwood.explain.report.study import CHARTED_COLUMNS, Study
from quickwood.explain.subject import (
    Subject,
    take_rows,
)
from quickwood.explain.usage import unseen_notes, unseen_shares, unused_notes
from quickwood.explain.wording import cell_text, one_line, rounded
from quickwood.runtime.arrays import Floats
from quickwood.runtime.wording import counted
from quickwood.selection.metrics import true_shares

_LISTED_COLUMNS = 60
_WORST_ROWS = 10


def worst(study: Study) -> Section:
    """The rows with the largest errors, or the lowest probabilities of their own class."""
    subject, data, predictions = study.judged, study.scored, study.predictions
    columns = study.ranked[:CHARTED_COLUMNS]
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
            labels = subject.classes[0][
                [int(truth[row]), subject.decision.choose(predictions[[row]])[0]]
            ]
            outcome = [*(one_line(label, 30) for label in labels), f"{-errors[row]:.1%}"]
        else:
            outcome = [
                rounded(truth[row], 6),
                rounded(predictions[row, 0], 6),
                rounded(predictions[row, 0] - truth[row]),
            ]
        cells = take_rows(data.matrix, slice(row, row + 1))[0]
        values = [subject.cell_text(column, cells, 30) for column in columns]
        lines.append([f"{data.given_rows[row]:,}", *outcome, *values])
    words = "Rows are counted from 0, and shown with the most important columns."
    return Section("Worst-predicted rows", [words], listings=[Listing(lines[0], lines[1:])])


def summary(study: Study) -> Section:
    """Each column's kind, gaps and typical values, and notes on what the model cannot use."""
    subject, data, ranked = study.subject, study.described, study.ranked[:_LISTED_COLUMNS]
    cells = take_rows(data.matrix[:, ranked], slice(None))
    lines = [
        _text_summary(subject, number, data)
        if number in subject.schema.text_sources
        else _summary(subject.column(number), column)
        for number, column in zip(ranked, cells.T, strict=True)
    ]
    if subject.model.task.name == "regression":
        lines.insert(0, _summary(Column("Target"), data.targets[:, 0]))
    words = "The most important column is first."
    if len(ranked) < len(study.ranked):
        words = f"The {len(ranked)} most important of {counted(len(study.ranked), 'column')}."
    notes = unused_notes(subject) + unseen_notes(subject, unseen_shares(study.data))
    return Section(
        "Data",
        [
            f"{words} Rare and unknown categories count as missing.",
            *(f"Note: {note}." for note in notes),
        ],
        listings=[Listing(["Column", "Kind", "Missing", "Values"], lines)],
    )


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
