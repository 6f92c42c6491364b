from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from terminal import noisy_table

import quickwood as qw


def test_a_survival_forest_is_scored_out_of_bag(run):
    rng, table = np.random.default_rng(0), noisy_table().drop("y")
    days = rng.exponential(np.exp(-2 * table["x"].to_numpy()))
    table.with_columns(days=days, died=rng.random(len(table)) < 0.7).write_csv("t.csv")
    fitted = run.json("fit t.csv -t days --event died --model forest --set n_estimators=30 -o m.qw")
    forest = qw.load("m.qw")
    assert fitted["scores"]["concordance"] == pytest.approx(forest.oob_score_)
    assert forest.oob_score_ > 0.7 and next(iter(fitted["importances"])) == "x"
    curves = run.rows("predict m.qw t.csv --times 0.5,2").to_numpy()[:, 1:]
    assert_allclose(curves, forest.predict_survival_function(table, [0.5, 2]))
    assert "RandomSurvivalForest" in run("show m.qw")
    run("report m.qw t.csv")
    assert "out of bag" in Path("report.html").read_text().lower()
