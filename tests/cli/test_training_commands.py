import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from terminal import PENGUINS, ROOT, SMALL, noisy_table

import quickwood as qw
from quickwood.cli import validation
from quickwood.cli.families import families_for
from quickwood.estimators.registry import FAMILIES


def test_fit_says_what_it_read_and_matches_the_library(run):
    text = run("fit p.csv --target sex --na NA --ignore year,island -m forest -o m.qw")
    assert "Read 333 rows from p.csv, and skipped 11 with no label" in text
    assert "1 text column: species" in text and "classification of sex" in text
    known = PENGUINS.drop_nulls("sex")
    X, y = known.drop("sex", "year", "island"), known["sex"]
    model = qw.RandomForestClassifier(oob_score=True, random_state=0).fit(X, y)
    assert re.search(rf"accuracy +{model.oob_score_:.4f}", text)
    written = run.rows("predict m.qw p.csv").filter(PENGUINS["sex"].is_not_null())
    assert written["prediction"].to_list() == model.predict(X).tolist()
    np.testing.assert_array_equal(written["probability_male"], model.predict_proba(X)[:, 1])


@pytest.mark.parametrize("family", families_for("regression", FAMILIES))
@pytest.mark.parametrize(("target", "metric"), [("species", "accuracy"), ("body_mass_g", "r2")])
def test_every_family_trains_saves_and_predicts(run, monkeypatch, family, target, metric):
    monkeypatch.setattr(validation, "CROSS_VALIDATED_BELOW", 0)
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
    monkeypatch.setattr(validation, "CROSS_VALIDATED_BELOW", limits[0])
    monkeypatch.setattr(validation, "REFITTED_BELOW", limits[1])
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


def test_groups_and_time_stop_leaks(run):
    customer = np.arange(300) // 10
    level = np.random.default_rng(0).normal(size=30)[customer]
    level += np.arange(300) % 7 / 1000  # Or a customer's rows would be copies.
    table = pl.DataFrame({"customer": customer, "copy": customer, "y": level})
    table.sample(fraction=1, shuffle=True, seed=0).write_csv("a.csv")
    assert run.json("cv a.csv -t y -m tree")["scores"]["r2"] > 0.99
    for split in ("--group", "--time"):
        assert run.json(f"cv a.csv -t y -m tree {split} customer")["scores"]["r2"] < 0.3


@pytest.mark.parametrize("family", ["boosting", "forest", "adaboost"])
def test_folds_side_by_side_score_as_in_turn(run, monkeypatch, family):
    monkeypatch.setattr(validation, "thread_count", lambda n_jobs: 3)
    together = run.json(f"cv p.csv -t species -m {family} {SMALL}")
    monkeypatch.setattr(validation, "SMALL_CELLS", 0)
    assert run.json(f"cv p.csv -t species -m {family} {SMALL}") == together


ENDLESS_FOLDS = """
import os, signal, sys, time, quickwood.cli
from quickwood.cli import validation

def fit(self, model, rows):
    if 0 not in rows:  # True of one fold.
        os.kill(os.getpid(), signal.SIGINT)
    while True:
        time.sleep(0.1)

signal.signal(signal.SIGINT, signal.default_int_handler)
validation.Validator.fit = fit
validation.thread_count = lambda n_jobs: 5
sys.exit(quickwood.cli.main())
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it sends a POSIX signal")
def test_ctrl_c_waits_for_no_fold(run):
    command = [sys.executable, "-c", ENDLESS_FOLDS, "cv", "p.csv", "-t", "species"]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "src")}
    assert subprocess.run(command, env=environment, timeout=120).returncode == 130


@pytest.mark.parametrize("odd", [" a", "a\xa0", "gap", ""])
def test_one_untidy_cell_in_a_long_column_is_tidied(run, odd):
    Path("a.csv").write_text("x,y\n" + "a,1\nb,2\n" * 6000 + f'"{odd}",1\n' * 2, encoding="utf-8")
    run("fit a.csv -t y --na gap -m tree --no-score -o m.qw")
    assert qw.load("m.qw").schema_.columns[0].levels == ("a", "b")


def test_compare_ranks_on_the_folds_of_cv(run):
    noisy_table().write_csv("a.csv")
    ranking = run.json(f"compare a.csv -t y -m tree -m forest {SMALL}")["models"]
    assert [entry["model"] for entry in ranking] == ["forest", "tree"]
    assert ranking[1]["scores"] == run.json("cv a.csv -t y -m tree")["scores"]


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
