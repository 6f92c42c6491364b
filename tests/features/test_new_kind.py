"""A kind of feature is one class and its registration."""

import dataclasses

import numpy as np
from mixed_tables import onnx_outputs

import quickwood as qw
from quickwood.features.feature import ColumnFeature
from quickwood.features.kinds import KINDS
from quickwood.model.fitted import fitted_model


@dataclasses.dataclass(frozen=True, eq=False)
class Size(ColumnFeature):
    kind, width = "size", 1

    def names(self, sources, number_text):
        return [f"abs({sources[0]})"]

    def state(self):
        return {}

    @classmethod
    def from_state(cls, sources, state, read):
        return cls(sources)

    def problem(self, sources):
        return None

    def compute(self, sources, n_threads):
        return np.abs(sources[0])[None]

    def to_onnx(self, graph, sources):
        return [graph.add("Abs", sources[0])]


def test_a_registered_kind_works_everywhere(monkeypatch, tmp_path):
    monkeypatch.setitem(KINDS, Size.kind, Size)
    X = np.random.default_rng(0).normal(size=(100, 2))
    wide = np.column_stack([X, np.abs(X[:, 1])])
    model = qw.DecisionTreeRegressor(max_depth=3).fit(wide, wide[:, 2])
    expected, schema = model.predict(wide), model.schema_
    schema = dataclasses.replace(schema, columns=tuple(schema.columns)[:2], features=(Size((1,)),))
    model._hold(fitted_model(model).replace(own_schema=schema)).save(tmp_path / "model.qw")
    model = qw.load(tmp_path / "model.qw")
    np.testing.assert_array_equal(model.predict(X), expected)
    np.testing.assert_array_equal(onnx_outputs(qw.to_onnx(model), X)[0], expected)
    assert model.feature_importances_.tolist() == [0, 1] and "abs(x1) <=" in qw.export_text(model)
