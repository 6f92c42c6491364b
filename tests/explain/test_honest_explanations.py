"""Importances, curves and the report use a proper score, on rows that the model did not see."""

import re

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import quickwood as qw
from quickwood.explain.report.classes import calibration_points


@pytest.fixture(autouse=True)
def closed_figures():
    yield
    plt.close("all")


def rare_class(n_rows, seed):
    """About 2% positives, and hardly a row that is likelier to be one than not."""
    random = np.random.default_rng(seed)
    X = pd.DataFrame(random.normal(size=(n_rows, 2)), columns=["x", "noise"])
    chance = 1 / (1 + np.exp(4.4 - X["x"].to_numpy()))
    return X, random.random(n_rows) < chance, chance


def figure_in(page, name):
    return float(re.search(rf"<dt>{name}</dt><dd><b>([-\d.]+)", page)[1])


@pytest.mark.parametrize(
    ("model", "oracle"),
    [
        (qw.GradientBoostingClassifier(n_estimators=20, max_depth=2), metrics.log_loss),
        (
            qw.RandomForestClassifier(20, min_samples_leaf=200, random_state=0),
            metrics.brier_score_loss,
        ),
    ],
)
def test_a_rare_class_moves_importances_and_the_curve(model, oracle):
    (X, y, _), (X_new, y_new, _) = rare_class(8000, 0), rare_class(8000, 1)
    table = qw.importances(model.fit(X, y), X_new, y_new)
    assert table["column"][0] == "x" and table["permutation"][0] > 2 * table["standard_error"][0]
    losses = qw.plot_learning_curve(model, X_new, y_new).lines[0].get_ydata()
    assert losses[-1] == pytest.approx(oracle(y_new, model.predict_proba(X_new)[:, 1]))
    assert losses[-1] < losses[0]


def test_the_recorded_curve_of_a_forest_is_the_brier_score():
    X, y, _ = rare_class(500, 0)
    model = qw.RandomForestClassifier(6, oob_score=True, random_state=0).fit(X, y)
    recorded, measured = (qw.plot_learning_curve(model, *rows).lines[0] for rows in ((), (X, y)))
    np.testing.assert_allclose(recorded.get_ydata(), measured.get_ydata())


def test_calibration_bins_spread_a_rare_class():
    _, y, chance = rare_class(20_000, 0)
    predicted, observed = calibration_points(y, chance, np.ones(len(y)))
    assert len(predicted) == 10 and predicted[-1] > 0.1
    np.testing.assert_allclose(observed, predicted, rtol=0.4, atol=0.002)


def test_a_quantile_is_judged_by_pinball_loss(tmp_path):
    random = np.random.default_rng(0)
    X = random.uniform(size=(1500, 2))
    y = X[:, 0] * random.normal(size=1500)  # The column moves the quantile, but not the mean.
    model = qw.GradientBoostingRegressor(
        loss="quantile", quantile=0.9, n_estimators=20, max_depth=2
    )
    new = model.fit(X[:1000], y[:1000]), X[1000:], y[1000:]
    table = qw.importances(*new)
    assert table["column"][0] == "x0" and table["permutation"][0] > 2 * table["standard_error"][0]
    qw.report(*new, tmp_path / "a.html")
    found = figure_in((tmp_path / "a.html").read_text(encoding="utf-8"), "Pinball loss")
    expected = metrics.mean_pinball_loss(y[1000:], model.predict(X[1000:]), alpha=0.9)
    assert found == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("n_copies", [1, 3])
@pytest.mark.parametrize(
    "model",
    [
        qw.GradientBoostingClassifier(n_estimators=50, min_samples_leaf=2),
        qw.RandomForestClassifier(30, random_state=0),
    ],
)
def test_what_is_memorised_gets_no_credit(model, n_copies):
    random = np.random.default_rng(0)
    rows = random.permutation(400 * n_copies) % 400
    X, y = random.normal(size=(400, 2))[rows], (random.random(400) < 0.5)[rows]
    model.fit(X, y)
    memorised = qw.permutation_importance(model, X, y)["permutation"].min()
    table = qw.importances(model, X, y)
    assert table.get("permutation", table.get("oob_permutation")).max() < memorised / 3


def test_a_forest_of_rows_in_time_order_is_judged_on_later_rows(tmp_path):
    random = np.random.default_rng(0)
    X = pd.DataFrame({"day": pd.date_range("2020-01-01", periods=400)})
    y = np.repeat(random.normal(size=20), 20) + 0.1 * random.normal(size=400)
    model = qw.RandomForestRegressor(10, random_state=0).fit(X, y)
    assert qw.importances(model, X, y)["permutation"][0] < 0.2
    assert qw.importances(model, X, y, validation="random")["oob_permutation"][0] > 1
    assert qw.plot_learning_curve(model, X, y).lines[0].get_ydata()[-1] < 0.3
    qw.report(model, X, y, tmp_path / "a.html")
    page = (tmp_path / "a.html").read_text(encoding="utf-8")
    assert "validated on later rows" in page and figure_in(page, "R²") < 0.3
    worst = re.findall(r"<tr><td>(\d+)</td>", page)
    assert len(worst) == 10 and min(map(int, worst)) >= 300
