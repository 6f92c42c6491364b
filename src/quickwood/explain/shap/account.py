"""A readable account of one prediction."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from quickwood.data.tables import as_array
from quickwood.explain.outline import Outline
from quickwood.explain.shap.values import model_expectations, model_shap
from quickwood.explain.subject import Subject, check_count, subject_of, take_rows
from quickwood.explain.wording import one_line, rounded, running_sum
from quickwood.model.outputs import by_target
from quickwood.predict.leaves import apply_nodes
from quickwood.runtime.arrays import Floats
from quickwood.runtime.docstrings import described
from quickwood.runtime.wording import counted


class Contributions(NamedTuple):
    """How one row's prediction differs from the average, largest amount first."""

    scale: str  # Such as "probability of yes".
    expected: float
    labels: list[str]
    amounts: Floats


def encode_row(subject: Subject, row: Any) -> Floats:
    """A dict of values, a pandas Series, a list or a table of one row, as shape (1, columns)."""
    subject.terms()  # Refuses a model with no account to give, whatever the row.
    if hasattr(row, "items") and getattr(row, "ndim", 0) == 1:
        row = dict(row.items()) if subject.schema.has_names else list(row)
    if isinstance(row, Mapping) and not any(np.ndim(value) for value in row.values()):
        return subject.schema.encode_record(row)
    if isinstance(row, list | tuple | np.ndarray) and np.ndim(row) == 1:
        row = as_array(row)[None]
    matrix = subject.encode(row)
    if matrix.shape[0] != 1:
        raise ValueError(f"Expected one row, but got {matrix.shape[0]:,}")
    return take_rows(matrix, slice(None))


def scale_name(subject: Subject, output: int, n_outputs: int) -> str:
    """What a model's SHAP values add up to."""
    ensemble, name = subject.terms()[0][1], one_line(subject.output_names(n_outputs)[output], 30)
    if subject.classes:
        scale = {"identity": "probability", "logistic": "log-odds"}.get(ensemble.link, "score")
        return f"{scale} of {name}"
    linked = {"exp": "log of the prediction", "logistic": "log-odds of the prediction"}
    scale = linked.get(ensemble.link, "prediction")
    return scale if n_outputs == 1 else f"{scale} of {name}"


def contributions(subject: Subject, cells: Floats, output: Any, top: int) -> Contributions:
    """What each column adds to one row's prediction. A class `output` is by default its own."""
    check_count("top", top, 1)
    ensemble = subject.terms()[0][1]
    values, expected = model_shap(subject, cells)[0], model_expectations(subject)
    if np.isinf(values).any():
        raise ValueError("This row has an exposure of 0, so it is predicted 0 whatever it holds")
    if subject.is_binary and len(expected) == 1:  # The first class is the mirror image.
        values = np.hstack([-values, values])
        expected = np.array([(ensemble.link == "identity") - expected[0], expected[0]])
    if output is not None:
        chosen = subject.output_number(output, len(expected))
    elif ensemble.has_several_labels:
        chosen = int(subject.predict(cells)[0, 1::2].argmax())
    else:
        chosen = int(subject.predict(cells)[0].argmax()) if subject.classes else 0
    order = np.argsort(-np.abs(values[:, chosen]), kind="stable")
    shown = order if len(order) <= top + 1 else order[:top]
    columns = subject.schema.columns
    labels = [
        f"{one_line(columns[i].name, 40)} = {subject.cell_text(i, cells[0], 30)}" for i in shown
    ]
    amounts = values[shown, chosen]
    if len(shown) < len(order):
        labels.append(counted(len(order) - top, "other column"))
        amounts = np.append(amounts, values[order[top:], chosen].sum())
    return Contributions(
        scale_name(subject, chosen, len(expected)), expected[chosen], labels, amounts
    )


def _path_lines(subject: Subject, cells: Floats) -> list[str]:
    outline = Outline(subject, 0, most_levels=10)
    leaf = apply_nodes(subject.ensemble, cells, 1)[0, 0]
    branch = next(outline.walk(0))
    lines = [f"Start: {outline.outcome(0)}; {outline.rows(0)}"]
    while branches := outline.below(branch, keep_empty=True):
        number = outline.nodes.feature[branch.node]
        # In preorder, a subtree holds the nodes from its root to the next subtree's.
        branch = [branch for branch in branches if branch.node <= leaf][-1]
        is_shown = number < subject.schema.width and not subject.is_question(number)
        cell = f" (is {subject.cell_text(number, cells[0])})" if is_shown else ""
        lines.append(
            f"{branch.condition}{cell}: {outline.outcome(branch.node)}; {outline.rows(branch.node)}"
        )
    return lines


@described()
def explain_prediction(model: Any, row: Any, *, output: Any = None, top: int = 8) -> str:
    """Tell one prediction in words: its path in a tree, or its largest SHAP values in an ensemble.

    Returns
    -------
    text : str

    Examples
    --------
    >>> import quickwood as qw
    >>> tree = qw.DecisionTreeRegressor().fit({"age": [20, 60]}, [300, 100])
    >>> qw.explain_prediction(tree, {"age": 30}).splitlines()[0]
    'Prediction: 300'
    """
    subject = subject_of(model)
    cells = encode_row(subject, row)
    predicted = subject.predict(cells)[0]
    if subject.classes:
        shares = by_target(predicted, list(map(len, subject.classes)))
        pairs = zip(subject.classes, shares, strict=True)
        outcomes = [f"{one_line(labels[p.argmax()])} ({p.max():.1%})" for labels, p in pairs]
    else:
        outcomes = [rounded(value, 6) for value in predicted]
    is_one_tree = subject.has_trees and subject.ensemble.n_trees == 1
    if is_one_tree and subject.ensemble.combiner != "sum" and output is None:
        lines = _path_lines(subject, cells)
    else:
        scale, expected, labels, amounts = contributions(subject, cells, output, top)
        figures = running_sum(expected, amounts)
        words = [f"average {scale}", *labels, f"this row's {scale}"]
        width = max(map(len, figures))
        lines = [f"{figure:>{width}}  {word}" for figure, word in zip(figures, words, strict=True)]
    return f"Prediction: {', '.join(outcomes)}\n" + "".join(f"  {line}\n" for line in lines)
