"""The commands, for boosters of several targets and of quantiles."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import quickwood as qw

QUICK = "--set n_estimators=30"
SIZES = ["body_mass_g", "bill_length_mm"]


@pytest.fixture
def penguins(run):
    frame = pd.read_csv("p.csv").dropna().assign(is_heavy=lambda f: f["body_mass_g"] > 4000)
    frame.to_csv("full.csv", index=False)
    return frame


def test_several_targets(run, penguins):
    fit = run.json(f"fit p.csv -t {SIZES[0]} -t {SIZES[1]} {QUICK} -o m.qw")
    assert fit["scores"]["r2"] > 0.7 > 0.01 > fit["baseline"]["r2"]
    assert not set(SIZES) & set(fit["columns"])
    run("predict m.qw full.csv -o out.csv")
    found = pd.read_csv("out.csv")
    assert list(found) == [f"prediction_{name}" for name in SIZES]
    np.testing.assert_allclose(found, qw.load("m.qw").predict(penguins))
    each = metrics.r2_score(penguins[SIZES], found, multioutput="raw_values")
    assert run.json("evaluate m.qw full.csv")["scores"]["r2"] == pytest.approx(each.mean())
    assert run.json(f"evaluate m.qw full.csv -t {SIZES[1]}")["scores"]["r2"] == pytest.approx(
        each[1]
    )
    run(f"explain m.qw full.csv -t {SIZES[1]} -o why.csv")
    why = pd.read_csv("why.csv")
    np.testing.assert_allclose(why.drop(columns="prediction").sum(axis=1), found.iloc[:, 1])
    assert ", ".join(SIZES) in run("show m.qw")
    run(f"report m.qw full.csv -t {SIZES[1]} -o r.html")
    assert "Which columns matter" in Path("r.html").read_text(encoding="utf-8")


def test_several_labels(run, penguins):
    given = f"full.csv -t sex -t is_heavy --ignore body_mass_g {QUICK}"
    assert run.json(f"cv {given} --folds 2")["scores"]["auc"] > 0.85
    run(f"fit {given} --no-score -o m.qw")
    run("predict m.qw full.csv -o out.csv")
    found = pd.read_csv("out.csv")
    assert (found["prediction_sex"] == penguins["sex"].to_numpy()).mean() > 0.85
    losses = [
        metrics.log_loss(penguins[name], found.filter(like=f"probability_{name}_").iloc[:, 1])
        for name in ("sex", "is_heavy")
    ]
    assert run.json("evaluate m.qw full.csv")["scores"]["log_loss"] == pytest.approx(
        np.mean(losses)
    )


def test_intervals(run, penguins):
    fit = run.json(f"fit full.csv -t body_mass_g --set quantiles=[0.1,0.9] {QUICK} -o m.qw")
    assert 0.7 < fit["scores"]["interval_coverage"] < 0.9
    assert fit["scores"]["quantiles_loss"] < 0.6 * fit["baseline"]["quantiles_loss"]
    run("predict m.qw full.csv --quantiles 0.1,0.9 -o out.csv")
    found = pd.read_csv("out.csv")
    is_inside = penguins["body_mass_g"].to_numpy().clip(*found.iloc[:, 1:].T.to_numpy())
    scores = run.json("evaluate m.qw full.csv")["scores"]
    assert scores["interval_coverage"] == pytest.approx(
        (is_inside == penguins["body_mass_g"]).mean()
    )
    run("report m.qw full.csv -o r.html")
    assert "80% interval" in Path("r.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-t sex -t species --na NA", "two classes"),
        ("-t sex -t sex", "more than once"),
        ("-t body_mass_g -t year --model forest", "only --model boosting"),
        ("-t body_mass_g -t year --weight year", "no other role"),
        ("-t body_mass_g -t year --scheduler local", "several targets"),
    ],
)
def test_refusals(run, options, message):
    assert message in run.error(f"fit p.csv {options}")
