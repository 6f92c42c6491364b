import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from handmade import shop_table
from sklearn import metrics

import quickwood as qw
from quickwood.explain.wording import rounded

X, AMOUNT = shop_table(400, 0)
X = X.rename(columns={"shop": "<b>shop&"})


def shown(model):
    """The summary's text. It must be well-formed, with no element of the user's."""
    root = ElementTree.fromstring(model._repr_mimebundle_()["text/html"])
    assert {element.tag for element in root.iter()} == {"div", "code", "table", "tr", "th", "td"}
    return " ".join(root.itertext())


def test_a_summary_says_what_was_read_chosen_and_scored():
    y = np.where(AMOUNT > 2, "<script>", "no")
    model = qw.GradientBoostingClassifier().fit(X, y)
    text = shown(model)
    assert "1 date column: day" in text and "<b>shop&" in text and "<script>, no" in text
    assert f"max_leaf_nodes={model.params_['max_leaf_nodes']}" in text and "random rows" in text
    forest = qw.RandomForestClassifier(20, oob_score=True).fit(X, y)
    assert f"accuracy {forest.oob_score_:.3g}" in shown(forest)
    assert "sk-" in qw.RandomForestClassifier()._repr_html_()


@pytest.mark.parametrize(
    ("settings", "metric"),
    [
        ({}, metrics.root_mean_squared_error),
        ({"loss": "absolute_error"}, metrics.mean_absolute_error),
        ({"loss": "quantile", "quantile": 0.5}, metrics.mean_pinball_loss),
        ({"scoring": "r2"}, metrics.r2_score),
    ],
)
def test_a_boosters_score_is_the_usual_metric(settings, metric):
    model = qw.GradientBoostingRegressor(n_estimators=10, early_stopping=True, **settings)
    model.fit(X[:300], AMOUNT[:300], X_val=X[300:], y_val=AMOUNT[300:])
    assert f" {rounded(metric(AMOUNT[300:], model.predict(X[300:])))}, from" in shown(model)


def test_every_saved_model_has_a_summary():
    for path in (Path(__file__).parents[1] / "fixtures").glob("*.qw"):
        assert re.search("Read .* (Held out|Out of bag)", shown(qw.load(path))), path
