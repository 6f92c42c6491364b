"""The scores and top columns that the commands print tell how a model does on new rows."""

import numpy as np
import polars as pl
import pytest
from sklearn import metrics
from terminal import SMALL

import quickwood as qw


def rare_class_table(n_rows=3000):
    random = np.random.default_rng(0)
    x = random.normal(size=n_rows)
    is_fraud = random.random(n_rows) < 1 / (1 + np.exp(5 - 1.5 * x))
    columns = {"customer_id": random.permutation(n_rows), "x": x.round(1)}
    return pl.DataFrame(columns | {"y": np.where(is_fraud, "fraud", "ok")})


def random_walk(n_rows=400):
    """Neighbours give a row's target away, but the past tells little of the future."""
    random = np.random.default_rng(0)
    day = np.datetime64("2020-01-01") + np.arange(n_rows)
    level = np.repeat(random.normal(size=n_rows // 20), 20)
    return pl.DataFrame({"day": day, "y": level + 0.1 * random.normal(size=n_rows)})


def test_the_default_beats_the_baseline_on_a_rare_class_and_an_id_is_no_top_column(run):
    rare_class_table().write_csv("a.csv")
    facts = run.json("fit a.csv -t y -o m.qw")
    assert facts["model"] == "boosting" and next(iter(facts["scores"])) == "log_loss"
    assert facts["scores"]["log_loss"] < facts["baseline"]["log_loss"]
    assert facts["importances"] == {"x": 1, "customer_id": 0}
    assert run.json("show m.qw")["importances"] == facts["importances"]
    assert "positive class: fraud" in run("evaluate m.qw a.csv")
    assert "positive class: ok" in run("evaluate m.qw a.csv --threshold 0.5")
    forest = run.json("fit a.csv -t y -m forest --set n_estimators=30")
    assert forest["scored_by"] == "out-of-bag" and forest["importances"]["customer_id"] == 0


def test_a_parameter_that_only_forests_have_picks_the_forest(run):
    assert run.json(f"fit p.csv -t species {SMALL} --set bootstrap=true")["model"] == "forest"


@pytest.mark.parametrize(
    ("settings", "name", "oracle", "options"),
    [
        ("loss=poisson", "poisson_deviance", metrics.mean_poisson_deviance, {}),
        ("criterion=poisson", "poisson_deviance", metrics.mean_poisson_deviance, {}),
        (
            "loss=quantile --set quantile=0.9",
            "pinball_loss",
            metrics.mean_pinball_loss,
            {"alpha": 0.9},
        ),
    ],
)
def test_the_loss_decides_the_task_and_the_score(run, settings, name, oracle, options):
    random = np.random.default_rng(0)
    x = random.uniform(size=500)
    (table := pl.DataFrame({"x": x, "y": random.poisson(0.5 + 5 * x)})).write_csv("a.csv")
    options_text = f"a.csv -t y {SMALL} --set min_samples_leaf=20 --set {settings}"
    facts = run.json(f"fit {options_text} -o m.qw")
    assert facts["task"] == "regression" and next(iter(facts["scores"])) == name
    assert facts["scores"][name] < facts["baseline"][name]
    expected = oracle(table["y"], qw.load("m.qw").predict(table), **options)
    assert run.json("evaluate m.qw a.csv")["scores"][name] == pytest.approx(expected)
    ranking = run.json(f"compare {options_text} -m forest -m boosting --folds 2")
    assert ranking["ranked_by"] == name


@pytest.mark.parametrize("command", ["fit -m tree", "fit -m forest", "cv -m tree"])
def test_no_score_counts_a_copy_as_unseen(run, command):
    random = np.random.default_rng(0)
    table = pl.DataFrame(random.normal(size=(400, 3))).with_columns(y=random.random(400) < 0.5)
    pl.concat([table] * 3).sample(fraction=1, shuffle=True, seed=0).write_csv("a.csv")
    facts = run.json(f"{command} a.csv -t y")
    assert facts["scores"]["accuracy"] < 0.6 and "800 repeated rows" in facts["validated_on"]


@pytest.mark.parametrize("command", ["fit -m tree", f"fit -m forest {SMALL}", "cv -m tree"])
def test_rows_in_time_order_are_scored_on_later_rows(run, command):
    random_walk().write_csv("a.csv")
    facts = run.json(f"{command} a.csv -t y")
    assert facts["validation"] == "latest" and "'day'" in facts["validated_on"]
    assert facts["scores"]["r2"] < 0.3 and facts.get("trained_rows", 400) == 400
    assert run.json(f"{command} a.csv -t y --validation random")["scores"]["r2"] > 0.7
    random_walk().sample(fraction=1, shuffle=True, seed=0).write_csv("a.csv")
    assert run.json(f"{command} a.csv -t y")["validation"] == "random"
    for option in ("--validation latest", "--time day"):
        assert run.json(f"{command} a.csv -t y {option}")["scores"]["r2"] < 0.3
    assert "contradict" in run.error(f"{command} a.csv -t y --time day --validation random")


def test_a_booster_is_cross_validated_on_two_groups(run):
    random_walk().with_columns(store=np.arange(400) % 2).write_csv("a.csv")
    assert len(run.json("cv a.csv -t y --group store --folds 2")["folds"]) == 2


def test_fit_holds_out_whole_groups(run):
    table = random_walk().with_columns(customer=np.arange(400) // 20)
    table.sample(fraction=1, shuffle=True, seed=0).write_csv("a.csv")
    for model in ("", f"-m forest {SMALL}"):
        assert run.json(f"fit a.csv -t y --group customer {model}")["scores"]["r2"] < 0.3
