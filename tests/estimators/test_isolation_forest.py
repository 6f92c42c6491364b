import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, strategies as st
from numpy.testing import assert_allclose, assert_equal
from scipy import sparse
from sklearn import ensemble
from sklearn.metrics import roc_auc_score
from terminal import Terminal

import quickwood as qw
from quickwood.model.isolation import usual_depth

RNG = np.random.default_rng(0)
X = RNG.normal(size=(1000, 4))
X[:20] += RNG.choice([-4, 4], (20, 4))
IS_ANOMALY = np.arange(1000) < 20
FRAME = pd.DataFrame(X[20:, :2], columns=["a", "<b>"]).assign(town=RNG.choice(list("xyz"), 980))


def slow_depths(model, rows):
    """Walks each tree's table of nodes, in which a leaf's depth is counted on the way."""
    leaves, nodes = model.apply(rows), qw.to_frame(model)
    depths = np.zeros(leaves.shape)
    for tree, own in nodes.groupby("tree"):
        own = own.set_index("node").loc[leaves[:, tree]]
        depths[:, tree] = own["depth"] + usual_depth(own["rows"].to_numpy())
    return depths


@pytest.mark.kernels
@given(st.integers(0, 2**32 - 1), st.integers(2, 60), st.booleans())
def test_each_sampled_row_reaches_the_leaf_that_counted_it(seed, n_rows, is_sparse):
    rng = np.random.default_rng(seed)
    table = rng.choice([0, 0, 1, 2.5, -1e308, 1e308, np.inf, -np.inf, np.nan], (n_rows, 3))
    table[:, 2] = rng.choice([0, 1, 2, 7, np.nan], n_rows)
    options = {"n_estimators": 4, "random_state": seed, "min_category_rows": 1}
    table = sparse.csr_array(table) if is_sparse else table
    model = qw.IsolationForest(**options, categorical_features=None if is_sparse else [2]).fit(
        table
    )
    leaves, nodes = model.apply(table), qw.to_frame(model)
    for tree, own in nodes.groupby("tree"):
        reached, counts = np.unique_counts(leaves[:, tree])
        assert_equal(own.set_index("node")["rows"][reached].to_numpy(), counts)
        assert own["depth"].max() <= np.ceil(np.log2(n_rows))
    expected = 2 ** -(slow_depths(model, table).mean(axis=1) / usual_depth(n_rows))
    assert_allclose(model.score_samples(table), -expected)


def test_it_finds_what_scikit_learn_finds():
    ours, theirs = (
        kind(random_state=0).fit(X) for kind in (qw.IsolationForest, ensemble.IsolationForest)
    )
    assert roc_auc_score(IS_ANOMALY, -ours.score_samples(X)) > 0.99
    assert_allclose(ours.score_samples(X), theirs.score_samples(X), atol=0.08)
    assert_equal(ours.predict(X), np.where(ours.decision_function(X) < 0, -1, 1))


@pytest.mark.parametrize(
    "options", [{}, {"bootstrap": True, "max_samples": 0.5, "max_features": 2}]
)
def test_contamination_is_the_share_called_unusual(options):
    model = qw.IsolationForest(contamination=0.02, random_state=0, **options)
    assert (model.fit_predict(X) == -1).sum() == 20


def test_a_warm_start_and_threads_give_the_same_trees():
    table = np.tile(X, (5, 1))
    whole = qw.IsolationForest(n_estimators=6, max_samples=1.0, random_state=0, n_jobs=3).fit(table)
    grown = qw.IsolationForest(n_estimators=2, max_samples=1.0, random_state=0, warm_start=True)
    grown.set_params(n_jobs=1).fit(table).set_params(n_estimators=6).fit(table)
    assert_equal(grown.score_samples(X), whole.score_samples(X))


def test_gaps_and_unknown_categories_are_unusual_and_named():
    model = qw.IsolationForest(random_state=0).fit(FRAME)
    new = pd.DataFrame({"a": [0, np.nan, 0, 0], "<b>": [0, 0, 9, 0], "town": list("xxx?")})
    scores, reasons = model.score_samples(new), model.unusual_columns(new[1:], 1)
    assert (scores[1:] < scores[0]).all()
    assert reasons["column"].tolist() == ["a", "<b>", "town"]
    added = model.shap_values(new).sum(axis=1) + model.expected_value_
    assert_allclose(np.exp(added), scores / model.offset_)


def test_it_is_saved_served_exported_and_reported(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    model = qw.IsolationForest(n_estimators=20, contamination=0.05, random_state=0).fit(FRAME)
    model.save(tmp_path / "model.qw")
    for opened in (qw.load(tmp_path / "model.qw"), qw.serve.load(tmp_path / "model.qw")):
        assert_equal(opened.score_samples(FRAME), model.score_samples(FRAME))
        assert_equal(opened.predict(FRAME), model.predict(FRAME))
    session = runtime.InferenceSession(qw.to_onnx(model).SerializeToString())
    (ratios,) = session.run(None, {name: FRAME[[name]].to_numpy() for name in FRAME})
    assert_allclose(ratios * model.offset_, model.score_samples(FRAME))
    qw.report(model, FRAME, FRAME["a"].abs() > 2.5, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "Most unusual rows" in page and "AUC" in page and "&lt;b&gt; = " in page


@pytest.mark.parametrize("options", [{}, {"max_features": 2, "contamination": 0.1}])
def test_a_converted_forest_scores_the_same(options):
    source = ensemble.IsolationForest(n_estimators=10, random_state=0, **options).fit(X)
    converted = qw.convert(source)
    assert_allclose(converted.decision_function(X), source.decision_function(X), atol=1e-9)
    assert_equal(converted.predict(X), source.predict(X))


def test_the_commands_need_no_target(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run = Terminal(capsys)
    pd.DataFrame(X).add_prefix("x").assign(fraud=IS_ANOMALY).to_csv("rows.csv", index=False)
    run("fit rows.csv --task anomaly --ignore fraud --set contamination=0.02 -o model.qw")
    assert "Unusual: 20 of 1,000 rows" in run.out
    run("predict model.qw rows.csv -o scores.csv")
    scores, model = pd.read_csv("scores.csv"), qw.load("model.qw")
    assert_allclose(scores["anomaly_score"], -model.score_samples(X))
    assert_equal(scores["prediction"].to_numpy(), model.predict(X))
    for line in ("evaluate model.qw rows.csv -t fraud", "fit rows.csv --task anomaly -t fraud"):
        run(f"{line} --json")
        assert json.loads(run.out)["scores"]["auc"] > 0.99
    for line in ("report model.qw rows.csv", "explain model.qw rows.csv", "show model.qw"):
        run(line)
    assert "Most unusual rows" in (tmp_path / "report.html").read_text()
    assert "--target" in run.error("fit rows.csv")
    assert "only for fit" in run.error("cv rows.csv --task anomaly -t fraud")
