"""An estimator as an ONNX graph: its trees, or its members and how they are combined."""

from typing import Any

import numpy as np
import onnx

from quickwood.estimators.fitted import TableModel
from quickwood.model.onnx.graph import ExportError, Graph
from quickwood.model.onnx.trees import linked, tree_scores


def _has_classes(model: Any) -> bool:
    return hasattr(model, "classes_")


def _both_classes(graph: Graph, second: str) -> str:
    return graph.add("Concat", graph.add("Sub", 1.0, second), second, axis=1)


def _voting_scores(graph: Graph, model: Any) -> str:
    weights = np.array(model._fitted_engine()._weights_not_none or [1] * len(model.estimators_))
    parts = []
    for member, weight in zip(model.estimators_, weights, strict=True):
        part = _scores(graph, member)
        if _has_classes(model) and not hasattr(model, "predict_proba"):
            choice = graph.add("ArgMax", part, axis=1, keepdims=0)
            part = graph.add("Gather", np.eye(len(model.classes_)), choice)
        parts.append(graph.add("Mul", part, float(weight)))
    return graph.add("Div", graph.add("Sum", *parts), float(weights.sum()))


def _stacking_scores(graph: Graph, model: Any) -> str:
    from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge, RidgeCV

    final, n_classes = model.final_estimator_, len(getattr(model, "classes_", []))
    if type(final) not in (LogisticRegression, LinearRegression, Ridge, RidgeCV):
        raise ExportError(f"stacking's final estimator is a {type(final).__name__}, not linear")
    if n_classes and not _has_classes(final):
        raise ExportError(
            f"stacking's final estimator is a {type(final).__name__}, not a classifier"
        )
    if model.passthrough:
        raise ExportError("stacking has passthrough=True")
    parts = []
    for member, method in zip(model.estimators_, model.stack_method_, strict=True):
        if method != ("predict_proba" if _has_classes(member) else "predict"):
            raise ExportError(f"stacking calls {method} on a {type(member).__name__}")
        part = _scores(graph, member)
        is_binary = method == "predict_proba" and n_classes == 2
        parts.append(graph.add("Gather", part, [1], axis=1) if is_binary else part)
    total = graph.add("MatMul", graph.add("Concat", *parts, axis=1), np.atleast_2d(final.coef_).T)
    raw = graph.add("Add", total, final.intercept_)
    if n_classes == 2:
        return _both_classes(graph, linked(graph, "logistic", raw))
    return linked(graph, "softmax", raw) if n_classes else raw


def _scores(graph: Graph, model: Any) -> str:
    """(rows, outputs): the targets, or the class shares of every target side by side."""
    if not isinstance(model, TableModel):
        raise ExportError(f"the member {type(model).__name__} is not a Quickwood model")
    if "final_estimator_" in vars(model):
        return _stacking_scores(graph, model)
    if "estimators_" in vars(model):
        return _voting_scores(graph, model)
    if (ensemble := vars(model).get("ensemble_")) is None:
        raise ExportError(f"this {type(model).__name__} combines estimators other than trees")
    scores = tree_scores(graph, model.schema_, ensemble)
    is_binary = ensemble.link == "logistic" and _has_classes(model)
    return _both_classes(graph, scores) if is_binary else scores


def _add_class_outputs(graph: Graph, scores: str, classes: Any) -> None:
    targets, stop = classes if isinstance(classes, list) else [classes], 0
    for number, labels in enumerate(targets):
        start, stop = stop, stop + len(labels)
        shares = graph.add("Slice", scores, [start], [stop], [1])
        if labels.dtype.kind not in "biuf":
            labels = np.array([str(label) for label in labels], object)
        label = graph.add("Gather", labels, graph.add("ArgMax", shares, axis=1, keepdims=0))
        suffix = f"_{number}" if len(targets) > 1 else ""
        graph.output(f"label{suffix}", label, labels.dtype)
        graph.output(f"probabilities{suffix}", shares, np.float64, [len(labels)])


def onnx_model(model: Any) -> onnx.ModelProto:
    if not isinstance(model, TableModel):
        raise ExportError(f"a {type(model).__name__} is not a Quickwood model; convert it first")
    model._check_fitted()
    graph = Graph(model.schema_.names if hasattr(model, "schema_") else ())
    scores = _scores(graph, model)
    if _has_classes(model):
        _add_class_outputs(graph, scores, model.classes_)
    elif (n_outputs := getattr(model, "n_outputs_", 1)) > 1:
        graph.output("prediction", scores, np.float64, [n_outputs])
    else:
        graph.output("prediction", graph.add("Squeeze", scores, [1]), np.float64)
    return graph.finish()
