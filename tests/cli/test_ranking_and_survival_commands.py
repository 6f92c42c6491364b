from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from terminal import SMALL, noisy_table

import quickwood as qw

RNG = np.random.default_rng(0)
TABLE = noisy_table().drop("y")
TABLE = TABLE.with_columns(
    days=RNG.exponential(np.exp(-2 * TABLE["x"].to_numpy())),
    died=RNG.choice(["true", "true", "false"], 300),
    grade=(TABLE["x"] + 1).clip(0, 3).round(),
    search=RNG.integers(0, 30, 300),
)
RANK = f"t.csv -t grade --query search --ignore days,died {SMALL}"
SURVIVE = f"t.csv -t days --event died --ignore grade,search {SMALL}"


def test_ranking(run):
    TABLE.write_csv("t.csv")
    fitted = run.json(f"fit {RANK} -o m.qw")
    assert fitted["task"] == "ranking" and "whole queries" in fitted["validated_on"]
    assert fitted["scores"]["ndcg"] > 0.9 > fitted["baseline"]["ndcg"]
    assert next(iter(fitted["importances"])) == "x" and "search" not in fitted["columns"]
    expected = qw.load("m.qw").score(TABLE, TABLE["grade"], qid=TABLE["search"])
    assert run.json("evaluate m.qw t.csv")["scores"]["ndcg"] == pytest.approx(expected)
    assert "Best by NDCG: boosting" in run(f"compare {RANK}")
    assert "Task: ranking of grade" in run("show m.qw")
    run("report m.qw t.csv")
    assert "NDCG at 10" in Path("report.html").read_text()


@pytest.mark.parametrize("words", [("True", "False"), ("TRUE", "FALSE")])
def test_true_and_false_are_the_grades_1_and_0(run, words):
    is_good = TABLE["grade"].to_numpy() > 1
    scores = []
    for grades in (is_good * 1, np.where(is_good, *words)):
        TABLE.with_columns(grade=grades).write_csv("t.csv")
        scores.append(
            [run.json(c)["scores"] for c in (f"fit {RANK} -o m.qw", "evaluate m.qw t.csv")]
        )
    assert scores[0] == scores[1]


def test_a_libsvm_file_has_its_own_queries(run):
    lines = (f"{r['grade']:.0f} qid:{r['search']} 1:{r['x']}" for r in TABLE.iter_rows(named=True))
    Path("t.svm").write_text("\n".join(lines))
    assert run.json(f"cv t.svm -t label --task ranking {SMALL}")["scores"]["ndcg"] > 0.9


def test_survival(run):
    TABLE.write_csv("t.csv")
    fitted = run.json(f"fit {SURVIVE} -o m.qw")
    assert fitted["scores"]["concordance"] > 0.75 and fitted["baseline"] == {"concordance": 0.5}
    model, outcomes = qw.load("m.qw"), {"e": TABLE["died"] == "true", "t": TABLE["days"]}
    found = run.json("evaluate m.qw t.csv")["scores"]["concordance"]
    assert found == pytest.approx(model.score(TABLE, outcomes))
    rows = run.rows("predict m.qw t.csv --times 0.5,2")
    assert rows.columns == ["prediction", "survival_0.5", "survival_2"]
    assert_allclose(rows.to_numpy()[:, 1:], model.predict_survival_function(TABLE, [0.5, 2]))
    assert_allclose(run.rows("explain m.qw t.csv")["prediction"], rows["prediction"])
    assert "--query does not apply" in run.error("evaluate m.qw t.csv --query search")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-t days --task survival", "needs --event"),
        ("-t grade --task ranking", "needs --query"),
        ("-t days --set loss=cox", "needs --event"),
        ("-t days --event died --task regression", "--event is for survival"),
        ("-t days --event died --query search", "--event is for survival, not for ranking"),
        ("-t days --event search", "is not an event"),
        ("-t x --event died", "is a negative duration"),
        ("-t x --query search", "is a negative grade"),
        ("-t grade --query search --na 7", "each row needs its query"),
        ("-t grade --query search -m tree", "no tree model for ranking"),
    ],
)
def test_bad_input_is_named(run, options, message):
    TABLE.write_csv("t.csv")
    assert message in run.error(f"fit t.csv {options} {SMALL}")
