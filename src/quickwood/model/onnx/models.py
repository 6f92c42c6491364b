"""A fitted model as an ONNX graph: its trees, or its members and how they are combined."""

from collections.abc import Sequence

import numpy as np
import onnx

from quickwood.model.ensemble import Ensemble
from quickwood.model.fitted import Average, FittedModel, Foreign, Stack
from quickwood.model.onnx.graph import ExportError, Graph
from quickwood.model.onnx.intervals import quantile_scores
from quickwood.model.onnx.trees import linked, tree_scores
from quickwood.runtime.arrays import Array


def _both_classes(graph: Graph, second: str) -> str:
    """Both classes' probabilities side by side, from each label's of its second class."""
    second = graph.add("Unsqueeze", second, [2])
    return graph.add("Flatten", graph.add("Concat", graph.add("Sub", 1.0, second), second, axis=2))


def _average_scores(graph: Graph, model: FittedModel, body: Average) -> str:
    weights = np.ones(len(body.members)) if body.weights is None else np.array(body.weights)
    parts = []
    for member, weight in zip(body.members, weights, strict=True):
        part = _scores(graph, member)
        if body.is_vote:
            choice = graph.add("ArgMax", part, axis=1, keepdims=0)
            part = graph.add("Gather", np.eye(len(model.classes[0])), choice)
        parts.append(graph.add("Mul", part, float(weight)))
    return graph.add("Div", graph.add("Sum", *parts), float(weights.sum()))


def _stack_scores(graph: Graph, model: FittedModel, body: Stack) -> str:
    from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge, RidgeCV

    name, n_classes = body.final.recipe.name, sum(map(len, model.classes))
    final = body.final.body.estimator if isinstance(body.final.body, Foreign) else None
    if final is None or type(final) not in (LogisticRegression, LinearRegression, Ridge, RidgeCV):
        raise ExportError(f"stacking's final estimator is a {name}, not linear")
    if body.passthrough:
        raise ExportError("stacking has passthrough=True")
    parts = []
    for member, method in zip(body.members, body.methods, strict=True):
        if method != ("predict_proba" if member.classes else "predict"):
            raise ExportError(f"stacking calls {method} on a {member.recipe.name}")
        part = _scores(graph, member)
        is_binary = method == "predict_proba" and n_classes == 2
        parts.append(graph.add("Gather", part, [1], axis=1) if is_binary else part)
    total = graph.add("MatMul", graph.add("Concat", *parts, axis=1), np.atleast_2d(final.coef_).T)
    raw = graph.add("Add", total, final.intercept_)
    if n_classes == 2:
        return _both_classes(graph, linked(graph, "logistic", raw))
    return linked(graph, "softmax", raw) if n_classes else raw


def _scores(graph: Graph, model: FittedModel) -> str:
    """(rows, outputs): the targets, or the class shares of every target side by side."""
    match body := model.body:
        case Ensemble():
            scores = tree_scores(graph, model.schema, body)
            is_binary = body.link == "logistic" and model.task.has_classes
            return _both_classes(graph, scores) if is_binary else scores
        case Average():
            return _average_scores(graph, model, body)
        case Stack():
            return _stack_scores(graph, model, body)
        case Foreign():
            raise ExportError(f"the member {model.recipe.name} is not a Quickwood model")
    raise ExportError(f"this {model.recipe.name} combines estimators other than trees")


def _add_class_outputs(graph: Graph, scores: str, classes: Sequence[Array]) -> None:
    stop = 0
    for number, labels in enumerate(classes):
        start, stop = stop, stop + len(labels)
        shares = graph.add("Slice", scores, [start], [stop], [1])
        if labels.dtype.kind not in "biuf":
            labels = np.array([str(label) for label in labels], object)
        label = graph.add("Gather", labels, graph.add("ArgMax", shares, axis=1, keepdims=0))
        suffix = f"_{number}" if len(classes) > 1 else ""
        graph.output(f"label{suffix}", label, labels.dtype)
        graph.output(f"probabilities{suffix}", shares, np.float64, [len(labels)])


def onnx_model(model: FittedModel) -> onnx.ModelProto:
    """The whole graph, with an input for each column and the outputs of the model's task."""
    graph = Graph(() if model.own_schema is None else model.schema.names)
    scores = _scores(graph, model)
    if model.task.has_classes:
        _add_class_outputs(graph, scores, model.classes)
    elif model.n_targets > 1:
        graph.output("prediction", scores, np.float64, [model.n_targets])
    else:
        graph.output("prediction", graph.add("Squeeze", scores, [1]), np.float64)
    if "quantile_trees_" in model.records:
        n_levels = len(model.records["quantile_levels_"])
        graph.output("quantiles", quantile_scores(graph, model, scores), np.float64, [n_levels])
    return graph.finish()
