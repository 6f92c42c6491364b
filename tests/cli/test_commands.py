import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import given, strategies as st
from sklearn import metrics

import quickwood as qw
from quickwood.cli import main, model_input, scoring, trials
from quickwood.cli.families import FAMILIES
from quickwood.cli.tables import formats

ROOT = Path(__file__).parents[2]
PENGUINS = pl.read_csv(ROOT / "examples/penguins.csv", null_values="NA")
SMALL = "--set n_estimators=10"


class Terminal:
    def __init__(self, capture):
        self._capture = capture

    def _run(self, line):
        status = main(shlex.split(line))
        self.out, self.err = self._capture.readouterr()
        return status

    def __call__(self, line):
        assert self._run(line) == 0, self.err
        return self.out

    def json(self, line):
        return json.loads(self(f"{line} --json"))

    def rows(self, line, **options):
        return pl.read_csv(self(line).encode(), **options)

    def error(self, line):
        assert self._run(line) != 0
        assert self.err.startswith("error: ") and self.err.count("\n") == 1
        return self.err


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "examples/penguins.csv", "p.csv")
    return Terminal(capsys)


def noisy_table(n_rows=300, seed=0):
    random = np.random.default_rng(seed)
    x, z = random.normal(size=(2, n_rows))
    label = np.where(x + random.normal(size=n_rows) > 0.5, "yes", "no")
    return pl.DataFrame({"x": x, "z": z, "y": label})


def in_a_new_process(*arguments):
    command, environment = [sys.executable, *arguments], {"PYTHONPATH": str(ROOT / "src")}
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert result.returncode == 0, result.stderr
    return result


def test_help_imports_nothing_heavy():
    result = in_a_new_process("-X", "importtime", "-m", "quickwood", "fit", "--help")
    assert "--target" in result.stdout
    assert not re.search(r"\b(numpy|numba|polars|sklearn|rich)$", result.stderr, re.MULTILINE)


def test_the_manual_runs(run):
    shutil.copytree(ROOT / "examples", "examples")
    manual = (ROOT / "docs/command-line.md").read_text(encoding="utf-8")
    for line in re.findall(r"^quickwood (?!warmup)(.*)", manual, re.MULTILINE):
        run(line + (f" {SMALL}" if line.startswith("compare") or "boosting" in line else ""))
    assert Path("tree.png").read_bytes().startswith(b"\x89PNG")
    assert "bill_length_mm" in Path("penguins.html").read_text(encoding="utf-8")
    assert Path("penguins.onnx").stat().st_size > 1000


def test_fit_says_what_it_read_and_matches_the_library(run):
    text = run("fit p.csv --target sex --na NA --ignore year,island -o m.qw")
    assert "Read 333 rows from p.csv, and skipped 11 with no label" in text
    assert "1 text column: species" in text and "classification of sex" in text
    known = PENGUINS.drop_nulls("sex")
    X, y = known.drop("sex", "year", "island"), known["sex"]
    model = qw.RandomForestClassifier(oob_score=True, random_state=0).fit(X, y)
    assert re.search(rf"accuracy +{model.oob_score_:.4f}", text)
    written = run.rows("predict m.qw p.csv").filter(PENGUINS["sex"].is_not_null())
    assert written["prediction"].to_list() == model.predict(X).tolist()
    np.testing.assert_array_equal(written["probability_male"], model.predict_proba(X)[:, 1])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("target", "metric"), [("species", "accuracy"), ("body_mass_g", "r2")])
def test_every_family_trains_saves_and_predicts(run, monkeypatch, family, target, metric):
    monkeypatch.setattr(trials, "CROSS_VALIDATED_BELOW", 0)
    size = "" if family in ("tree", "voting", "stacking") else "--set n_estimators=40"
    facts = run.json(f"fit p.csv -t {target} -m {family} {size} -o m.qw")
    assert facts["scores"][metric] > 0.6
    assert run.rows("predict m.qw p.csv").height == 344
    assert run.json("show m.qw")["target"] == target


@pytest.mark.parametrize(
    ("limits", "method", "n_trained"),
    [((1000, 2000), "5-fold", 500), ((0, 2000), "held-out", 500), ((0, 0), "held-out", 400)],
)
def test_score_is_never_on_training_rows(run, monkeypatch, limits, method, n_trained):
    monkeypatch.setattr(trials, "CROSS_VALIDATED_BELOW", limits[0])
    monkeypatch.setattr(trials, "REFITTED_BELOW", limits[1])
    noisy_table(500).write_csv("noise.csv")
    facts = run.json("fit noise.csv -t z -m tree -o m.qw")
    assert (facts["scored_by"], facts["trained_rows"]) == (method, n_trained)
    assert facts["scores"]["r2"] < 0
    assert qw.load("m.qw").get_n_leaves() == n_trained


def test_set_reaches_members(run):
    run(f"fit p.csv -t species -m adaboost {SMALL} --set estimator__max_depth=2 --no-score -o m.qw")
    assert {tree.get_depth() for tree in qw.load("m.qw").estimators_} == {2}


def test_weights_reach_the_model_and_are_no_feature(run):
    Path("w.csv").write_text("x,w,y\n1,3,0.5\n1,1,4.5\n1,0,100\n")
    assert run.json("fit w.csv -t y --weight w -m tree -o m.qw")["columns"] == {"x": "number"}
    assert run.rows("predict m.qw w.csv")["prediction"].to_list() == [1.5] * 3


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
        }
    )
    prior = np.full(300, np.average(truth, weights=test["w"]))
    assert facts["baseline"]["log_loss"] == pytest.approx(
        metrics.log_loss(truth, prior, **weighted)
    )
    assert facts["notes"] == []
    assert "trained on this file" in run("evaluate m.qw train.csv")


@given(st.integers(0, 1000))
def test_scores_of_many_classes_and_of_numbers_match_scikit_learn(seed):
    random = np.random.default_rng(seed)
    y, weights = random.permutation(20) % 3, random.uniform(size=20)
    shares = random.multinomial(5, [0.5, 0.3, 0.2], 20) / 5
    weighted = {"sample_weight": weights}
    assert scoring.scores(y, shares, weights, scoring.Decision()) == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(y, shares.argmax(1), **weighted),
            "macro_f1": metrics.f1_score(y, shares.argmax(1), average="macro", **weighted),
            "auc": metrics.roc_auc_score(y, shares, multi_class="ovr", **weighted),
            "log_loss": metrics.log_loss(y, shares, **weighted),
        }
    )
    assert scoring.scores(y, shares[:, 0], weights, scoring.Decision()) == pytest.approx(
        {
            "rmse": metrics.root_mean_squared_error(y, shares[:, 0], **weighted),
            "mae": metrics.mean_absolute_error(y, shares[:, 0], **weighted),
            "r2": metrics.r2_score(y, shares[:, 0], **weighted),
        }
    )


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


def test_groups_and_time_stop_leaks(run):
    customer = np.arange(300) // 10
    level = np.random.default_rng(0).normal(size=30)[customer]
    table = pl.DataFrame({"customer": customer, "copy": customer, "y": level})
    table.sample(fraction=1, shuffle=True, seed=0).write_csv("a.csv")
    assert run.json("cv a.csv -t y -m tree")["scores"]["r2"] > 0.99
    for split in ("--group", "--time"):
        assert run.json(f"cv a.csv -t y -m tree {split} customer")["scores"]["r2"] < 0.3


def test_compare_ranks_on_the_folds_of_cv(run):
    noisy_table().write_csv("a.csv")
    ranking = run.json(f"compare a.csv -t y -m tree -m forest {SMALL}")["models"]
    assert [entry["model"] for entry in ranking] == ["forest", "tree"]
    assert ranking[1]["scores"] == run.json("cv a.csv -t y -m tree")["scores"]


@pytest.mark.parametrize("family", ["forest", "boosting"])
@pytest.mark.parametrize(("target", "label"), [("species", ""), ("sex", ""), ("sex", "female")])
def test_contributions_add_up(run, family, target, label):
    run(f"fit p.csv -t {target} --na NA -m {family} {SMALL} --no-score -o m.qw")
    written = run.rows("explain m.qw p.csv" + (f" --label {label}" if label else ""))
    total = written.select(pl.sum_horizontal("base", "^contribution_.*$")).to_series().to_numpy()
    model = qw.load("m.qw")
    about = np.searchsorted(model.classes_, written["explained_class"].to_list())
    raw = model.predict_proba(PENGUINS) if family == "forest" else model.decision_function(PENGUINS)
    raw = raw if raw.ndim == 2 else np.column_stack([-raw, raw])
    np.testing.assert_allclose(total, raw[np.arange(344), about], atol=1e-6)


def test_the_first_class_of_a_vote_is_explained(run):
    run("fit p.csv -t sex --na NA -m voting --set boosting=drop --no-score -o m.qw")
    written = run.rows("explain m.qw p.csv --label female")
    total = written.select(pl.sum_horizontal("base", "^contribution_.*$")).to_series()
    np.testing.assert_allclose(total, qw.load("m.qw").predict_proba(PENGUINS)[:, 0], atol=1e-6)


def test_a_folder_is_not_taken_for_the_training_file_or_written_over(run):
    for seed, folder in enumerate([Path("old"), Path("new")]):
        folder.mkdir()
        noisy_table(seed=seed).write_parquet(folder / "part.parquet")
    run(f"fit old -t y {SMALL} -o m.qw")
    assert "trained on this file" not in run("evaluate m.qw new")
    assert "also an input" in run.error("predict m.qw new -o new/part.parquet")
    assert pl.read_parquet("new/part.parquet").equals(noisy_table(seed=1))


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


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit absent.csv -t a", "absent.csv: No such file"),
        ("fit p.csv", "--target"),
        ("fit p.csv -t specis", "did you mean 'species'"),
        ("fit p.csv -t 0", "positions run from 1 to 8"),
        ("fit p.csv -t 1 --set max_dept=2", "did you mean 'max_depth'"),
        ("fit p.csv -t 1 --set max_depth=-2 -o old.csv", "max_depth"),
        ("fit p.csv -t 1 --task regression", "'Adelie' on line 2 is not a number"),
        ("fit p.csv -t 1 --weight body_mass_g", "line 5 is missing"),
        ("fit p.csv -t 1 --sheet x", "--sheet does not apply"),
        ("fit p.csv -t 1 -o ./p.csv", "also an input"),
        ("fit p.csv -t 1 -o nowhere/m.qw", "no folder nowhere"),
        ("cv p.csv -t 1 --group island", "3 groups are too few for 5 folds"),
        ("predict m.qw p.csv -o m.qw", "also an input"),
        ("predict m.qw old.csv -o p.csv", "lacks 'island'"),
        ("predict m.qw p.csv --threshold 0.5", "needs --positive-label"),
        ("predict m.qw p.csv --quantiles 0.5 -o old.csv", "--set quantiles=true"),
        ("predict p.csv m.qw", "p.csv"),
        ("show m.qw --tree 2", "the model has 1"),
    ],
)
def test_an_error_is_one_line_and_changes_no_file(run, line, message):
    run("fit p.csv -t species -m tree --no-score -o m.qw")
    Path("old.csv").write_text("a,b\n1,2\n")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in run.error(line)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_late_fault_leaves_the_old_output(run, monkeypatch):
    run("fit p.csv -t species -m tree --no-score -o m.qw")
    monkeypatch.setattr(formats, "BLOCK_BYTES", 2000)
    Path("late.csv").write_text(Path("p.csv").read_text() + "Gentoo,Dream,long,1,1,1,male,2009\n")
    Path("o.csv").write_text("old")
    assert "'long' on line 346" in run.error("predict m.qw late.csv -o o.csv")
    assert Path("o.csv").read_text() == "old"


@pytest.mark.parametrize(
    ("arguments", "n_rows", "accuracy"),
    [
        ("titanic.csv --target Survived", 891, 0.80),
        ("agaricus-lepiota.csv --no-header --target 1", 8124, 0.999),
        ("sonar.csv --no-header --target -1", 208, 0.78),
        ("banknote_authentication.csv --no-header --target 5", 1372, 0.98),
    ],
)
def test_raw_files_train_as_they_are(run, shared_data, arguments, n_rows, accuracy):
    for command in ("fit", "cv"):
        facts = run.json(f"{command} {shlex.quote(str(shared_data))}/raw/{arguments}")
        assert facts["rows"] == n_rows and facts["scores"]["accuracy"] >= accuracy


WARM_UP = """
import importlib, inspect, pkgutil, re, quickwood, quickwood.cli
assert quickwood.cli.main(["warmup"]) == 0
for found in pkgutil.walk_packages(quickwood.__path__, "quickwood."):
    if found.name.endswith((".boost.batched", ".boost.blocks")):
        continue  # Only for training on workers or a GPU.
    if found.name.split(".")[1] in ("data", "model", "predict", "grow", "explain"):
        module = importlib.import_module(found.name)
        for name in re.findall(r"^@kernel\\ndef (\\w+)", inspect.getsource(module), re.MULTILINE):
            print(name, bool(getattr(module, name).signatures))
"""


def test_warmup_reaches_every_kernel():
    lines = in_a_new_process("-c", WARM_UP).stdout.splitlines()
    assert len(lines) > 20 and [line for line in lines if line.endswith("False")] == []
