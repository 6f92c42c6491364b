"""Dates and text through the commands, and the notes on columns that a model cannot use."""

import numpy as np
import pytest
from dated_tables import support_tickets

import quickwood as qw


def tickets(seed):
    X, y = support_tickets(400, seed)
    numbers = np.random.default_rng(seed).integers(40 * (1 + seed), size=400)
    X = X.assign(shop=[f"s{n}" for n in numbers], key=[f"k{seed}-{n}" for n in range(400)])
    return X, y["regression"] + numbers % 2


def test_the_commands_learn_from_text_and_say_what_they_cannot_use(run):
    (X, y), (new, _) = tickets(0), tickets(1)
    X.assign(y=y).to_csv("train.csv", index=False)
    new.to_csv("new.csv", index=False)
    printed = run("fit train.csv --target y --model forest --output m.qw")
    assert "learns from the words of note" in printed
    assert "does not use key: no value is common enough" in printed
    found = run.rows("predict m.qw new.csv")["prediction"].to_numpy()
    share = (~new["shop"].isin(X["shop"])).mean()
    assert f"in shop, {share:.0%} of the values were absent or rare" in run.err
    expected = qw.load("m.qw").predict(new)
    assert found == pytest.approx(expected)
    assert np.corrcoef(expected, tickets(1)[1])[0, 1] > 0.85


def test_the_report_has_the_same_notes(tmp_path):
    model = qw.RandomForestRegressor(5, random_state=0).fit(*tickets(0))
    qw.report(model, *tickets(1), tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    for words in ("does not use key", "in shop, ", "free text", "text of "):
        assert words in page
