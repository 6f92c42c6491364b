from pathlib import Path

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import mean_poisson_deviance
from terminal import SMALL

import quickwood as qw

RANDOM = np.random.default_rng(0)
AGE, YEARS = RANDOM.uniform(18, 80, 400), RANDOM.uniform(0.02, 2, 400)
CLAIMS = RANDOM.poisson(np.exp(1.5 - AGE / 30) * YEARS)
POLICIES = pl.DataFrame({"years": YEARS, "age": AGE, "claims": CLAIMS})
FIT = f"fit c.csv -t claims {SMALL} -o m.qw"


@pytest.mark.parametrize("option", ["--exposure years", "--set exposure_column=years"])
def test_an_exposure_reaches_every_command(run, option):
    POLICIES.write_csv("c.csv")
    facts = run.json(f"{FIT} {option}")
    assert facts["columns"] == run.json("show m.qw")["columns"]
    assert facts["columns"] == {"years": "exposure", "age": "number"}
    model = qw.GradientBoostingRegressor(
        loss="poisson", exposure_column="years", n_estimators=10, random_state=0
    )
    expected = model.fit(POLICIES.drop("claims"), CLAIMS).predict(POLICIES)
    assert_allclose(run.rows("predict m.qw c.csv")["prediction"], expected)
    parts = run.rows("explain m.qw c.csv").drop("prediction")
    assert_allclose(np.exp(parts.sum_horizontal()), expected)
    overall = mean_poisson_deviance(CLAIMS, YEARS * CLAIMS.sum() / YEARS.sum())
    for printed in (facts, run.json("evaluate m.qw c.csv")):
        assert printed["baseline"]["poisson_deviance"] == pytest.approx(overall, rel=0.01)
    POLICIES.head(0).write_csv("empty.csv")
    assert run("predict m.qw empty.csv") == "prediction\n"


def test_an_offset_is_added_to_the_prediction(run):
    POLICIES.write_csv("c.csv")
    run(f"{FIT} --offset years --task regression --no-score")
    POLICIES.with_columns(pl.col("years") - 5).write_csv("lower.csv")
    given, lower = (run.rows(f"predict m.qw {name}.csv")["prediction"] for name in ("c", "lower"))
    assert_allclose(given - lower, 5)


@pytest.mark.parametrize(
    ("cell", "cause"), [("-1", "negative exposure"), ("", "missing"), ("0", "no exposure")]
)
def test_a_bad_exposure_is_cited_by_its_line(run, cell, cause):
    Path("c.csv").write_text(f"{POLICIES.write_csv()}{cell},30,1\n")
    error = run.error(f"{FIT} --exposure years")
    assert cause in error and "402" in error


def test_only_a_booster_of_numbers_has_an_exposure(run):
    POLICIES.write_csv("c.csv")
    assert "--model boosting" in run.error(f"{FIT} --exposure years -m forest")
    assert "for classes" in run.error(f"{FIT} --exposure years --task classification")
