"""An ONNX graph under construction, and the part of it that encodes a table."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from quickwood.data.schema import Column, Schema
from quickwood.features.feature import CellFeature
from quickwood.model.convert.schema import holds_codes
from quickwood.runtime.arrays import Array

MAX_BYTES = 2**31 - 1  # Of a protocol buffer.
_ML_OPERATORS = ("LabelEncoder", "TreeEnsemble")


class ExportError(ValueError):
    """The model has something that ONNX cannot reproduce."""

    def __str__(self) -> str:
        return f"Cannot export to ONNX: {self.args[0]}"


class Graph:
    def __init__(self, reserved_names: Sequence[str]) -> None:
        self._reserved = set(reserved_names)
        self._numbers = itertools.count()
        self._inputs: dict[str, Any] = {}
        self._n_bytes = 0
        self._model = helper.make_model(
            helper.make_graph([], "quickwood", [], []),
            producer_name="quickwood",
            ir_version=10,
            opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid("ai.onnx.ml", 5)],
        )

    def _unused(self, name: str) -> str:
        while name in self._reserved:
            name += "_"
        return name

    def input(self, name: str, dtype: type, width: int = 1) -> str:
        if not name:
            raise ExportError("a column has an empty name")
        info = _value_info(name, dtype, [width])
        if self._inputs.setdefault(name, info) != info:
            raise ExportError(f"the members read column {name!r} as different types")
        return name

    def reserve(self, n_bytes: int) -> None:
        """Refuse a model that is too large before its graph is built."""
        self._n_bytes += n_bytes
        if self._n_bytes > MAX_BYTES:
            raise ExportError("the graph would be larger than the format's limit of 2 GiB")

    def add(self, operator: str, *inputs: Any, n_results: int = 1, **attributes: Any) -> Any:
        """The name of the result, or the results. An input is a name, or a constant."""
        names = [
            x if isinstance(x, str) else self.add("Constant", value=np.array(x)) for x in inputs
        ]
        results = [self._unused(f"{operator}_{next(self._numbers)}") for _ in range(n_results)]
        attributes = {
            key: numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
            for key, value in attributes.items()
        }
        domain = "ai.onnx.ml" if operator in _ML_OPERATORS else ""
        node = helper.make_node(operator, names, results, domain=domain, **attributes)
        self._model.graph.node.append(node)
        return results if n_results > 1 else results[0]

    def cast(self, name: str, dtype: type) -> str:
        return self.add("Cast", name, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def look_up(self, name: str, keys: Array, values: Array, default: float) -> str:
        if not len(keys):  # The operator needs a key.
            keys, values = (
                np.array(["" if keys.dtype == object else 0], keys.dtype),
                np.array([default]),
            )
        return self.add(
            "LabelEncoder",
            name,
            keys_tensor=keys,
            values_tensor=values.astype(np.float64),
            default_tensor=np.array([default], np.float64),
        )

    def in_blocks(self, table: str, most_rows: int, compute: Callable[[str], str]) -> str:
        """`compute(table)`, run on at most so many rows at a time. Both are matrices of doubles."""
        n_rows, n_columns = self.add("Shape", table, end=1), self.add("Shape", table, start=1)
        # Blocks of one size, the last padded with a few rows. No rows still make one block.
        n_real = self.add("Max", n_rows, [1])
        n_blocks = self.add("Div", self.add("Add", n_real, [most_rows - 1]), [most_rows])
        size = self.add("Add", self.add("Div", self.add("Sub", n_real, [1]), n_blocks), [1])
        n_padded = self.add("Mul", n_blocks, size)
        pads = self.add("Concat", [0, 0], self.add("Sub", n_padded, n_rows), [0], axis=0)
        shape = self.add("Concat", n_blocks, size, n_columns, axis=0)
        blocks = self.add("Reshape", self.add("Pad", table, pads), shape)

        nodes, block = self._model.graph.node, self._unused(f"block_{next(self._numbers)}")
        n_outside = len(nodes)
        inputs, outputs = [
            [helper.make_tensor_value_info(name, onnx.TensorProto.DOUBLE, [None, None])]
            for name in (block, compute(block))
        ]
        body = helper.make_graph(nodes[n_outside:], block, inputs, outputs)
        del nodes[n_outside:]
        results = self.add("Scan", blocks, body=body, num_scan_inputs=1)
        return self.add("Slice", self.add("Flatten", results, axis=2), [0], n_rows, [0])

    def offset_input(self, width: int) -> str:
        """The input of a model that was fitted with an `offset` array."""
        return self.input(self._unused("offset"), np.float64, width)

    def output(self, name: str, source: str, dtype: Any, row_shape: Sequence[int] = ()) -> None:
        name = self._unused(name)
        self._model.graph.node.append(helper.make_node("Identity", [source], [name]))
        self._model.graph.output.append(_value_info(name, dtype, row_shape))

    def finish(self) -> onnx.ModelProto:
        self._model.graph.input.extend(self._inputs.values())
        return self._model


def _value_info(name: str, dtype: Any, row_shape: Sequence[int]) -> Any:
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, element, ["rows", *row_shape])


def _takes_text(column: Column) -> bool:
    if not column.is_coded or holds_codes(column):
        return False
    exact = [not isinstance(level, str) and float(level) == level for level in column.levels]
    return not (exact and all(exact))


def _codes(graph: Graph, column: Column, given: str) -> str:
    """Add the nodes that encode a category as `Schema.encode` does, with NaN if it is unknown."""
    if holds_codes(column):
        other = float(len(column.levels) - 1)
        outside = graph.add("Or", graph.add("Less", given, 0.0), graph.add("Greater", given, other))
        return graph.add("Where", outside, other, graph.add("Floor", given))
    if not column.levels:  # Every value is read as missing.
        return graph.add("ConstantOfShape", graph.add("Shape", given), value=np.array([np.nan]))
    keys: Array
    if _takes_text(column):
        keys = np.array(list(map(str, column.levels)), object)
        if len(set(keys)) < len(keys):
            raise ExportError(f"column {column.name!r} has levels that are the same as text")
    else:
        keys = np.array(column.levels, np.float64)
    return graph.look_up(given, keys, np.arange(len(keys)), np.nan)


def encoded_table(graph: Graph, schema: Schema, derived: Sequence[CellFeature]) -> str:
    """Adds the inputs, and gives the matrix that the trees read."""
    columns = schema.columns
    if schema.has_names or any(c.levels and _takes_text(c) for c in columns):
        given = [graph.input(c.name, object if _takes_text(c) else np.float64) for c in columns]
    else:
        matrix = graph.input("X", np.float64, len(columns))
        if not (derived or schema.features or any(column.is_coded for column in columns)):
            return matrix
        given = [graph.add("Gather", matrix, [index], axis=1) for index in range(len(columns))]
    encoded = [
        _codes(graph, column, name) if column.is_coded else name
        for column, name in zip(columns, given, strict=True)
    ]
    for feature in (*schema.features, *derived):
        try:
            encoded += feature.to_onnx(graph, [encoded[source] for source in feature.sources])
        except NotImplementedError as advice:
            name = schema.names[feature.sources[0]]
            raise ExportError(f"column {name!r} has {feature.kind} features; {advice}") from None
    return graph.add("Concat", *encoded, axis=1)
