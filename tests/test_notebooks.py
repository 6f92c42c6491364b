"""Runs the notebooks' code cells, each notebook in a namespace and a folder of its own."""

import json
from pathlib import Path

import pytest
from matplotlib import pyplot
from sklearn.metrics import roc_auc_score

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run_notebook(name):
        namespace = {"__name__": "__main__"}
        for cell in json.loads((EXAMPLES / f"{name}.ipynb").read_bytes())["cells"]:
            if cell["cell_type"] == "code":
                assert not cell["outputs"], "notebooks are committed without outputs"
                exec(compile("".join(cell["source"]), f"{name}:{cell['id']}", "exec"), namespace)
        assert {path.suffix for path in tmp_path.iterdir()} == {".html", ".qw"}
        return namespace

    monkeypatch.chdir(tmp_path)
    yield run_notebook
    pyplot.close("all")


def test_prices_add_up_and_sort_the_risks(run):
    priced = run("claim_pricing")["priced"].sort_values("price")
    assert priced["price"].sum() == pytest.approx(priced["meddol"].sum(), rel=0.15)
    assert priced["meddol"][-1000:].mean() > 2 * priced["meddol"][:1000].mean()


def test_the_forecast_beats_the_last_known_count(run):
    found = run("demand_forecasting")
    assert found["errors"]["forecast"] < found["errors"]["Clark_Lake"]
    assert 0.65 < found["year"]["ridership"].between(found["low"], found["high"]).mean() < 0.95


def test_the_churn_search_prunes_and_finds_a_good_model(run):
    found = run("churn_with_tuning")
    assert {trial.state.name for trial in found["study"].trials} == {"COMPLETE", "PRUNED"}
    shares = found["tuned"].predict_proba(found["X_test"])[:, 1]
    assert roc_auc_score(found["y_test"], shares) > 0.82
