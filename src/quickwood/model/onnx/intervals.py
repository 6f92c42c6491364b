"""A booster's quantiles as ONNX operators. They follow `predict/intervals.py` step by step."""

import numpy as np

from quickwood.model.fitted import FittedModel
from quickwood.model.onnx.graph import Graph, encoded_table
from quickwood.model.onnx.trees import weighted_sum


def _sorted(graph: Graph, values: str, width: int) -> str:
    return graph.add("TopK", values, [width], n_results=2, axis=1, largest=0)[0]


def quantile_scores(graph: Graph, model: FittedModel, predictions: str) -> str:
    """(rows, levels) for the calibrated levels, from the model's (rows, 1) predictions."""
    records = model.records
    trees, places = records["quantile_trees_"], records["quantile_places_"]
    table = graph.add("Concat", encoded_table(graph, model.schema, ()), predictions, axis=1)
    lines = graph.add(
        "Add", graph.add("Mul", predictions, records["quantile_slopes_"]), trees.base_score
    )
    knots = _sorted(
        graph, graph.add("Add", weighted_sum(graph, table, trees), lines), trees.n_outputs
    )
    shares = np.maximum(1 - np.abs(np.arange(trees.n_outputs)[:, None] - places), 0)
    calibrated = graph.add("Add", graph.add("MatMul", knots, shares), records["quantile_shifts_"])
    low, high = map(float, records["target_range_"])
    return graph.add("Min", graph.add("Max", _sorted(graph, calibrated, len(places)), low), high)
