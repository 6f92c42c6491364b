import dataclasses

import numpy as np
import onnx
import pandas as pd
import pytest
import xgboost
from mixed_tables import as_codes, members, mixed_table, on_thresholds, onnx_outputs
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone, is_classifier
from sklearn.linear_model import Ridge

import quickwood as qw
from quickwood.features.lookup import Lookup
from quickwood.model.onnx import trees as onnx_trees

X, TARGETS = mixed_table()
NEW = mixed_table(200, seed=1)[0].astype({"town": object, "size": float})
NEW.loc[::9, "town"], NEW.loc[::8, "size"], NEW.loc[::7, "time"] = "unseen", 6.0, np.nan
for frame in (X, NEW):
    frame['a[0], "b"<中'] = pd.Timestamp("2020-01-01") + pd.to_timedelta(frame.index % 50, "D")
    frame["grade"] = pd.Categorical.from_codes(frame.index % 4 - 1, ["low", "mid", "high"], True)
    frame["id"] = [f"row {row}" for row in frame.index]
TARGETS["words"] = np.array(["no", "maybe", "是"])[TARGETS["multiclass"]]
TARGETS["two"] = np.column_stack([TARGETS["binary"], TARGETS["multiclass"]])
TARGETS["constant"] = np.ones(len(X), bool)


def assert_agrees(model, table):
    graph = qw.to_onnx(model)
    onnx.checker.check_model(graph, full_check=True)
    outputs = onnx_outputs(graph, table)
    if not is_classifier(model):
        assert_allclose(outputs[0], model.predict(table), rtol=1e-12, atol=1e-12, strict=True)
        return
    shares = model.predict_proba(table)
    shares = np.hstack(shares) if isinstance(shares, list) else shares
    assert_allclose(np.hstack(outputs[1::2]), shares, rtol=1e-12, atol=1e-12)
    assert_array_equal(np.column_stack(outputs[::2]).squeeze(), model.predict(table))


@pytest.mark.parametrize(
    ("model", "task"),
    [
        (qw.DecisionTreeClassifier(categorical_split="multiway"), "words"),
        (qw.DecisionTreeClassifier(), "constant"),
        (qw.RandomForestClassifier(6), "binary"),
        (qw.RandomForestClassifier(6, aggregation="vote", max_depth=4), "two"),
        (qw.RandomForestRegressor(6), "two"),
        (qw.ExtraTreesRegressor(6, aggregation="median"), "regression"),
        (qw.BaggingRegressor(max_samples=2), "binary"),
        (qw.AdaBoostClassifier(n_estimators=6), "binary"),
        (qw.AdaBoostClassifier(n_estimators=6), "words"),
        (qw.AdaBoostRegressor(n_estimators=6), "regression"),
        (qw.VotingClassifier(members("Classifier"), voting="soft", weights=[1, 5, 2]), "words"),
        (qw.GradientBoostingClassifier(learning_rate=0.5), "binary"),
        (qw.GradientBoostingClassifier(n_estimators=5, derived_columns=True), "words"),
        (qw.GradientBoostingRegressor(learning_rate=0.5, loss="gamma"), "regression"),
        (qw.VotingRegressor(members("Regressor")), "regression"),
        (qw.StackingClassifier(members("Classifier"), cv=2), "binary"),
        (qw.StackingClassifier(members("Classifier"), cv=2), "words"),
        (qw.StackingRegressor(members("Regressor"), cv=2), "regression"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_onnx_runtime_agrees_on_frames_and_on_thresholds(model, task):
    model = clone(model).set_params(random_state=0)
    assert_agrees(model.fit(X, TARGETS[task]), NEW)
    table = as_codes(X.iloc[:, :6])
    assert_agrees(model.fit(table, TARGETS[task]), on_thresholds(model, table))


def test_hard_voting():
    model = qw.VotingClassifier(members("Classifier"), random_state=0).fit(X, TARGETS["words"])
    assert_array_equal(onnx_outputs(qw.to_onnx(model), NEW)[0], model.predict(NEW))


def test_arrays_with_categories_have_one_input():
    table = as_codes(X.iloc[:, :6])
    ours = qw.RandomForestRegressor(4, categorical_features=[1, 3]).fit(table, TARGETS["binary"])
    source = xgboost.XGBRegressor(n_estimators=4, n_jobs=1, feature_types=list("qcqcqq"))
    converted = qw.convert(source.set_params(enable_categorical=True).fit(table, TARGETS["binary"]))
    table[:5, 1] = table[5:10, 3] = [-1, -0.0, 2.5, 99, np.inf]
    for model in (ours, converted):
        assert [given.name for given in qw.to_onnx(model).graph.input] == ["X"]
        assert_agrees(model, table)


def test_derived_columns():
    model = qw.RandomForestRegressor(5, random_state=0).fit(X, TARGETS["regression"])
    rng, ensemble = np.random.default_rng(0), model.ensemble_
    pairs = np.add.outer(np.arange(0, 13, 2) << 32, np.arange(4)).ravel()
    derived = (
        Lookup((1,), np.arange(10), rng.normal(size=10), 0.1),
        Lookup((1, 3), pairs, rng.normal(size=len(pairs)), np.nan),
    )
    column = ensemble.trees.column.copy()
    column[column == 0] = ensemble.n_columns + rng.integers(2, size=(column == 0).sum())
    trees = ensemble.trees._replace(column=column)
    model._hold(
        model._model.replace(body=dataclasses.replace(ensemble, trees=trees, derived=derived))
    )
    assert_agrees(model, NEW)


def test_what_cannot_be_exported_is_refused_by_name():
    y = TARGETS["regression"]
    for model, named in [
        (Ridge(), "Ridge"),
        (qw.VotingRegressor([("a", Ridge())]).fit(X[["count"]], y), "member Ridge"),
        (qw.BaggingRegressor(Ridge()).fit(X[["count"]], y), "other than trees"),
        (qw.DecisionTreeRegressor().fit(X.rename(columns={"town": ""}), y), "empty name"),
        (qw.DecisionTreeRegressor().fit(X.assign(town=[1, "1"] * 200), y), "'town'"),
    ]:
        with pytest.raises(ValueError, match=f"Cannot export to ONNX.*{named}"):
            qw.to_onnx(model)


def test_exposure_and_offsets_are_part_of_the_graph():
    table = X.iloc[:, :6].assign(years=np.arange(len(X)) % 4 / 2)
    options = {"n_estimators": 3, "loss": "poisson"}
    counts = TARGETS["multiclass"] * (table["years"] > 0)
    model = qw.GradientBoostingRegressor(exposure_column="years", offset_column="count", **options)
    assert_agrees(model.fit(table, counts), table)
    model = qw.GradientBoostingClassifier(n_estimators=3, offset_column=["years", "count", "z"])
    assert_agrees(model.fit(table.assign(z=0.5), TARGETS["words"]), table.assign(z=-1))
    offset = table.pop("years")
    model = qw.GradientBoostingRegressor(**options).fit(table, counts, offset=offset)
    [exported] = onnx_outputs(qw.to_onnx(model), table.assign(offset=offset))
    assert_allclose(exported, model.predict(table, offset))


@pytest.mark.parametrize("n_rows", [0, 1, 7, 8, 200])
def test_leaves_of_many_values_are_gathered_in_blocks_of_rows(n_rows, monkeypatch):
    monkeypatch.setattr(onnx_trees, "_BLOCK_VALUES", 7 * 4 * 3)
    table = as_codes(X.iloc[:, :6])
    model = qw.RandomForestClassifier(4, random_state=0).fit(table, TARGETS["multiclass"])
    graph = qw.to_onnx(model)
    assert "TreeEnsemble" not in {node.op_type for node in graph.graph.node}
    _, shares = onnx_outputs(graph, table[:n_rows])
    assert_allclose(shares, model.predict_proba(table[:n_rows]), strict=True)


def test_no_root_has_two_children_of_the_same_number():
    # ONNX Runtime 1.22 and 1.23 misread such a root.
    table, n_copied = np.arange(3.0)[:, None], 0
    for seed in range(8):
        model = qw.RandomForestRegressor(3, random_state=seed).fit(table, [0, 8, 9])
        assert_agrees(model, table)
        [node] = (node for node in qw.to_onnx(model).graph.node if node.op_type == "TreeEnsemble")
        given = {one.name: one.ints for one in node.attribute}
        for root in given["tree_roots"]:
            assert given["nodes_truenodeids"][root] != given["nodes_falsenodeids"][root]
        n_copied += len(given["leaf_targetids"]) - len(model.ensemble_.trees.leaf_value)
    assert n_copied
