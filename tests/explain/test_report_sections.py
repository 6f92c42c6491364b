"""The figures in each kind of report, against scikit-learn's or their definitions."""

import base64
import html
import re
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.model_selection import FixedThresholdClassifier

import quickwood as qw

RANDOM, N_ROWS = np.random.default_rng(0), 4000
MARKUP = "<i>$a^$&"
SIZE, SHOP, PRICE, DAY = (f"{name}{MARKUP}" for name in ("size", "shop", "price", "day"))
X = pd.DataFrame(
    {
        DAY: pd.date_range("2020-01-01", periods=N_ROWS, freq="h"),
        SIZE: RANDOM.normal(size=N_ROWS),
        SHOP: RANDOM.choice(["east", MARKUP], N_ROWS),
        PRICE: RANDOM.normal(size=N_ROWS) + (np.arange(N_ROWS) >= 3000),
    }
)
SCORE = (X[SIZE] + (X[SHOP] == "east") + 0.5 * X[PRICE]).to_numpy()
OLD, NEW = slice(3000), slice(3000, None)
WEIGHTS = RANDOM.integers(1, 4, N_ROWS)[NEW] * 1.0
SMALL = {"n_estimators": 20, "max_depth": 3}


class Page:
    def __init__(self, folder, model, table, y, **options):
        qw.report(model, table, y, folder / "report.html", **options)
        self.source = (folder / "report.html").read_text(encoding="utf-8")
        self.sections = re.findall("<h2>(.*)</h2>", self.source)
        self.scores = dict(re.findall("<dt>(.*)</dt><dd><b>(.*)</b>", self.source))
        pictures = re.findall('base64,([^"]+)', self.source)
        pictures = [ElementTree.fromstring(base64.b64decode(svg)) for svg in pictures]
        self.drawn = {text.text for one in pictures for text in one.iterfind(".//{*}text")}
        assert "<i>" not in self.source and MARKUP in html.unescape(self.source)
        assert all(one.find(".//{*}i") is None for one in pictures)

    def listing(self, title):
        body = self.source.split(f"<h3>{title}</h3>")[1].split("</table>")[0]
        return [re.findall("<td>(.*?)</td>", row) for row in body.split("<tr>")[2:]]


def test_a_rare_class_over_time(tmp_path):
    y = np.where(SCORE + RANDOM.normal(size=N_ROWS) > 3.2, MARKUP, "other")
    booster = qw.GradientBoostingClassifier(**SMALL)
    model = FixedThresholdClassifier(booster, threshold=0.2, pos_label=MARKUP).fit(X[OLD], y[OLD])
    page = Page(tmp_path, model, X[NEW], y[NEW], sample_weight=WEIGHTS)
    is_true, chance = y[NEW] == MARKUP, model.predict_proba(X[NEW])[:, 0]

    def figures(is_flagged):
        scores = (metrics.precision_score, metrics.recall_score)
        return [f"{score(is_true, is_flagged, sample_weight=WEIGHTS):.1%}" for score in scores]

    average = metrics.average_precision_score(is_true, chance, sample_weight=WEIGHTS)
    assert next(iter(page.scores.items())) == ("Average precision", f"{average:.3f}")
    assert [page.scores["Precision"], page.scores["Recall"]] == figures(chance >= 0.2)
    rows = page.listing("Thresholds")
    assert "Accuracy" not in page.scores and len(rows) >= 8
    for threshold, _, precision, recall, _ in rows:
        assert [precision, recall] == figures(chance >= float(threshold.split()[0]))
    assert f"These columns have drifted: {PRICE}." in html.unescape(page.source)
    assert "Over time" in page.sections and {DAY, PRICE, f"Share of {MARKUP}"} <= page.drawn


def test_counts_with_an_exposure(tmp_path):
    table = X[[SIZE, SHOP]].assign(years=RANDOM.integers(4, size=N_ROWS))
    y = RANDOM.poisson(table["years"] * np.exp(SCORE / 2))
    model = qw.GradientBoostingRegressor(loss="poisson", exposure_column="years", **SMALL)
    expected = model.fit(table[OLD], y[OLD]).predict(table[NEW])
    page = Page(tmp_path, model, table[NEW], y[NEW], sample_weight=WEIGHTS)
    assert list(page.scores) == ["Poisson deviance", "Deviance explained", "Actual over expected"]
    assert page.scores["Actual over expected"] == f"{y[NEW] @ WEIGHTS / (expected @ WEIGHTS):.3f}"
    bands = np.char.replace(page.listing("Totals by decile"), ",", "").astype(float)
    totals = [table["years"][NEW] @ WEIGHTS, y[NEW] @ WEIGHTS, expected @ WEIGHTS]
    np.testing.assert_allclose(bands[:, 1:4].sum(axis=0), totals, rtol=1e-3)
    assert (np.diff(bands[:, 3] / bands[:, 1]) > 0).all()
    assert {"Multiplier", MARKUP} <= page.drawn and "Over time" not in page.sections


def test_intervals_are_judged_on_unseen_rows(tmp_path):
    table, y = X[[SIZE, SHOP]], SCORE + RANDOM.normal(size=N_ROWS)
    model = qw.RandomForestRegressor(20, quantiles=True, random_state=0).fit(table[OLD], y[OLD])
    low, high = model.predict_quantiles(table[NEW], [0.05, 0.95]).T
    covered = np.mean((low <= y[NEW]) & (y[NEW] <= high))
    assert Page(tmp_path, model, table[NEW], y[NEW]).scores["90% interval"] == f"{covered:.1%}"
    own = Page(tmp_path, model, table[OLD], y[OLD]).scores["90% interval"]
    assert float(own[:-1]) == pytest.approx(90, abs=5)
