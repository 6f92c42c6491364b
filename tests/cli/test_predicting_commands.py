import io
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from sklearn import metrics
from terminal import PENGUINS, SMALL, noisy_table

import quickwood as qw
from quickwood.cli import model_input
from quickwood.cli.tables import formats


def test_predict_reads_columns_as_they_were_trained(run):
    Path("a.csv").write_text("code,size,y\n" + "007,1,a\n7,1,b\nX,1,c\nX,-9,d\n" * 4)
    run("fit a.csv -t y --na -9 -m tree -o m.qw")
    Path("b.csv").write_text("SIZE;id;Code\n1;01;007\n1,0;02;7.0\n")
    written = run.rows("predict m.qw b.csv --keep id", infer_schema=False)
    assert written.select("id", "prediction").rows() == [("01", "a"), ("02", "b")]
    assert run.rows("predict m.qw a.csv")["prediction"].to_list() == list("abcd" * 4)
    Path("b.csv").write_text("size,code\n1,X\nbig,X\n")
    assert "'big' on line 3" in run.error("predict m.qw b.csv")


def test_predict_with_a_model_from_python(run):
    X = pl.DataFrame({"zone": [1, 2, 3] * 3, "who": [" a", "b", "b"] * 3, "on": [True] * 9})
    model = qw.DecisionTreeRegressor(categorical_features=["zone"]).fit(X, [1.0, 2, 3] * 3)
    model.save("m.qw")
    Path("a.csv").write_text("on,who,zone\nTRUE,b,3.0\nfalse, a,1\n")
    assert run.rows("predict m.qw a.csv")["prediction"].to_list() == [3, 1]
    assert run.err == ""
    qw.DecisionTreeRegressor().fit(np.array([[0.0, 5], [1, 5]]), [1.0, 2]).save("m.qw")
    Path("a.csv").write_text("id,p,q\nk,1,5\n")
    assert run.rows("predict m.qw a.csv --keep id").rows() == [("k", 2)]


def test_every_parquet_type_is_read_again_as_in_training(run):
    n = pl.int_range(8)
    kinds = [pl.Date, pl.Time, pl.Duration, pl.Datetime("ms", "Asia/Tokyo"), pl.Decimal(9, 2)]
    columns = [(n * 1000).cast(kind) for kind in kinds] + [(n > 3), (n // 4).cast(pl.String)]
    columns += [columns[-1].cast(kind) for kind in (pl.Categorical, pl.Enum(["1", "0"]))]
    for column in columns:
        pl.select(x=column, y=n // 4).write_parquet("a.parquet")
        run("fit a.parquet -t y -m tree --no-score -o m.qw")
        assert run.rows("predict m.qw a.parquet")["prediction"].to_list() == [0] * 4 + [1] * 4


def test_headerless_files_match_with_or_without_the_label(run):
    Path("a.csv").write_text("p,x,s\ne,b,s\n" * 5)
    run("fit a.csv --no-header -t 1 -m tree -o m.qw")
    assert run.json("evaluate m.qw a.csv")["scores"]["accuracy"] == 1
    Path("b.csv").write_text("b,s\nx,s\n")
    assert run.rows("predict m.qw b.csv")["prediction"].to_list() == ["e", "p"]


def test_every_input_and_output_form_agrees_across_batches(run, monkeypatch):
    run(f"fit p.csv -t species --na NA {SMALL} -o m.qw")
    expected = run.rows("predict m.qw p.csv")
    monkeypatch.setattr(formats, "BLOCK_BYTES", 5000)
    monkeypatch.setattr(model_input, "BATCH_CELLS", 1000)
    PENGUINS.write_parquet("p.parquet")
    PENGUINS.write_ndjson("p.jsonl")
    for source, output, read in [
        ("p.csv", "o.parquet", pl.read_parquet),
        ("p.parquet", "o.jsonl", pl.read_ndjson),
        ("p.jsonl", "o.csv.gz", pl.read_csv),
    ]:
        run(f"predict m.qw {source} -o {output}")
        assert read(output).equals(expected)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(Path("p.csv").read_bytes())))
    assert run.rows("predict m.qw -").equals(expected)
    PENGUINS.clear().write_csv("none.csv")
    assert run("predict m.qw none.csv") == ",".join(expected.columns) + "\n"


def test_formulas_stay_text(run):
    cells = ["=1+1", "@SUM(A1)", "-2+3", "+cmd", "-2.5", "+", "-", "1e-3", "a=b"]
    pl.DataFrame({"=id": cells, "x": 1, "y": "=HYPERLINK()"}).write_csv("a.csv")
    run("fit a.csv -t y --ignore =id -m tree -o m.qw")
    written = run.rows("predict m.qw a.csv --keep =id", infer_schema=False)
    assert written["'=id"].to_list() == ["'" + cell for cell in cells[:4]] + cells[4:]
    assert set(written["prediction"]) == {"'=HYPERLINK()"}


def test_threshold_and_scores_match_scikit_learn(run):
    noisy_table().write_csv("train.csv")
    (test := noisy_table(seed=1).with_columns(w=pl.col("z").abs())).write_csv("test.csv")
    run(f"fit train.csv -t y {SMALL} --set min_samples_leaf=20 -o m.qw")
    decision = "--threshold 0.7 --positive-label no"
    written = run.rows(f"predict m.qw test.csv {decision}")
    share, chosen, truth = written["probability_no"], written["prediction"], test["y"] == "no"
    assert ((share >= 0.7) == (chosen == "no")).all()
    facts = run.json(f"evaluate m.qw test.csv --weight w {decision}")
    weighted = {"sample_weight": test["w"].to_numpy()}
    assert facts["scores"] == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(test["y"], chosen, **weighted),
            "f1": metrics.f1_score(truth, chosen == "no", **weighted),
            "auc": metrics.roc_auc_score(truth, share, **weighted),
            "log_loss": metrics.log_loss(truth, share, **weighted),
            "brier": metrics.brier_score_loss(truth, share, **weighted),
        }
    )
    prior = np.full(300, np.average(truth, weights=test["w"]))
    assert facts["baseline"]["log_loss"] == pytest.approx(
        metrics.log_loss(truth, prior, **weighted)
    )
    assert facts["notes"] == []
    assert "trained on this file" in run("evaluate m.qw train.csv")


def test_a_new_class_counts_as_a_mistake(run):
    Path("a.csv").write_text("x,y\n1,a\n2,b\n")
    run("fit a.csv -t y -m tree -o m.qw")
    Path("b.csv").write_text("x,y\n1,a\n2,c\n2,\n")
    facts = run.json("evaluate m.qw b.csv")
    assert (facts["rows"], facts["scores"]["accuracy"]) == (2, 0.5)


def test_quantiles_bracket_the_prediction(run):
    run(f"fit p.csv -t body_mass_g {SMALL} --set quantiles=true --set min_samples_leaf=9 -o m.qw")
    written = run.rows("predict m.qw p.csv --quantiles 0.95,0.05")
    assert written.columns == ["prediction", "quantile_0.05", "quantile_0.95"]
    assert written["prediction"].is_between(written[:, 1], written[:, 2]).all()


def test_convert_predicts_as_the_source(run):
    lightgbm = pytest.importorskip("lightgbm")
    table = noisy_table().drop("y").with_columns(t=pl.col("x") * 2)
    rows = lightgbm.Dataset(
        table.drop("t").to_numpy(), table["t"].to_numpy(), feature_name=["x", "z"]
    )
    source = lightgbm.train({"verbose": -1, "num_threads": 1}, rows, 5)
    source.save_model("source.txt")
    table.select("z", "x").write_csv("a.csv")
    run("convert source.txt -o m.qw")
    expected = source.predict(table.drop("t").to_numpy())
    np.testing.assert_allclose(run.rows("predict m.qw a.csv")["prediction"], expected)
