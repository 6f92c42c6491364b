"""Explanations of a model inside scikit-learn's wrappers, for two columns, and with weights."""

import matplotlib.pyplot as plt
import numpy as np
import polars as pl
import pytest
from handmade import shop_table
from sklearn import clone, metrics
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.model_selection import (
    FixedThresholdClassifier,
    GridSearchCV,
    TunedThresholdClassifierCV,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler, TargetEncoder

import quickwood as qw
from quickwood.explain.provenance import read_with_origin
from quickwood.explain.subject import subject_of

TABLE, AMOUNT = shop_table(900, 0)
TABLE = TABLE[["size", "shop", "id"]]
LABELS = np.where(AMOUNT > 2.5, "big", "small")
X, NEW, Y, NEW_Y = TABLE[:600], TABLE[600:], LABELS[:600], LABELS[600:]
FOREST = qw.RandomForestClassifier(10, random_state=0)
STEP = make_column_transformer((OneHotEncoder(), ["shop"]), remainder=StandardScaler())
F1 = metrics.make_scorer(metrics.f1_score, pos_label="big")


def origin(model, table, y):
    subject = subject_of(model).reading(table)
    return read_with_origin(subject, table, y, None)[1]


@pytest.mark.parametrize(
    "wrapped",
    [
        make_pipeline(STEP, FOREST),
        GridSearchCV(FOREST, {"max_depth": [3, 30]}, cv=2),
        GridSearchCV(make_pipeline(STEP, FOREST), {"randomforestclassifier__max_depth": [9]}, cv=2),
        CalibratedClassifierCV(FOREST),
        TunedThresholdClassifierCV(make_pipeline(STEP, FOREST), scoring=F1, cv=2),
        FixedThresholdClassifier(FOREST, threshold=0.15, pos_label="big"),
    ],
)
def test_a_wrapper_is_explained_as_it_predicts(wrapped):
    model = clone(wrapped).fit(X, Y)
    subject = subject_of(model).reading(NEW)
    chosen = subject.decision.choose(subject.predict(subject.encode(NEW)))
    np.testing.assert_array_equal(model.classes_[chosen], model.predict(NEW))
    assert origin(model, NEW, NEW_Y) == "new" and origin(model, X, Y) in ("training", "out_of_bag")

    weights = 1.0 + np.arange(300) % 3
    found = qw.partial_dependence(model, NEW, "size", grid=[0.123], sample_weight=weights)
    shares = model.predict_proba(NEW.assign(size=0.123))[:, 1]
    assert found.average[0] == pytest.approx(np.average(shares, weights=weights))

    table = qw.importances(model, X, Y, sample_weight=1.0 + np.arange(600) % 2)
    rises = table.get("permutation", table.get("oob_permutation"))
    assert table["column"].tolist() == ["size", "shop", "id"]
    assert rises[2] < 3 * table["standard_error"][2]


def test_a_scorer_gets_the_classes_that_a_threshold_gives():
    model = FixedThresholdClassifier(FOREST, threshold=0.0).fit(X, Y)
    assert not qw.importances(model, NEW, NEW_Y, scoring="accuracy")["permutation"].any()


def test_what_a_copy_could_not_judge_is_said(tmp_path):
    frozen = CalibratedClassifierCV(FrozenEstimator(clone(FOREST).fit(X, Y))).fit(NEW, NEW_Y)
    qw.report(frozen, X, Y, tmp_path / "a.html")
    page = (tmp_path / "a.html").read_text(encoding="utf-8")
    assert "scores look better here" in page and "Classifier in a CalibratedClassifierCV" in page
    encoder = make_column_transformer((TargetEncoder(), ["shop", "id"]), remainder="passthrough")
    assert origin(make_pipeline(encoder, clone(FOREST)).fit(X, Y), X, Y) == "unknown"


def test_what_cannot_be_explained_is_refused_by_name():
    with pytest.raises(TypeError, match="not a Ridge"):
        qw.importances(make_pipeline(StandardScaler(), Ridge()), X, Y)
    with pytest.raises(ValueError, match="must be fitted, with refit=True"):
        qw.importances(GridSearchCV(FOREST, {}), X, Y)
    with pytest.raises(ValueError, match="Explain the RandomForestClassifier inside it"):
        qw.interactions(clone(make_pipeline(STEP, FOREST)).fit(X, Y), X)


def test_an_exposure_in_a_pipeline_is_not_shuffled():
    step = make_column_transformer((StandardScaler(), ["size"]), remainder="passthrough")
    booster = qw.GradientBoostingRegressor(
        loss="poisson", exposure_column="remainder__id", n_estimators=5
    )
    model = make_pipeline(step.set_output(transform="pandas"), booster)
    table = TABLE.assign(id=TABLE["id"] + 1)
    model.fit(table, np.abs(AMOUNT) * table["id"])
    assert qw.importances(model, table, np.abs(AMOUNT) * table["id"])["column"].tolist() == [
        "size",
        "shop",
    ]
    subject = subject_of(model).reading(table)
    np.testing.assert_allclose(subject.exposures(subject.encode(table)), table["id"])


@pytest.mark.parametrize("convert", [lambda frame: frame, pl.from_pandas])
def test_dependence_on_two_columns(convert):
    model = clone(make_pipeline(STEP, qw.DecisionTreeRegressor())).fit(convert(TABLE), AMOUNT)
    for one in (model, qw.DecisionTreeRegressor().fit(TABLE, AMOUNT)):
        found = qw.partial_dependence(one, convert(TABLE), ("size", "shop"), grid=([0.2, 0.7], 5))
        assert found.columns == ("size", "shop") and found.individual.shape == (900, 2, 3)
        expected = one.predict(convert(TABLE.assign(size=0.7, shop=found.values[1][2])))
        assert found.average[1, 2] == pytest.approx(expected.mean())
    ax = qw.plot_dependence(one, TABLE, ["size", "shop"])
    assert ax.get_xticklabels()[-1].get_text() == "missing"
    assert [label.get_text() for label in ax.get_yticklabels()] == ["east", "north", "west"]
    plt.close("all")
    with pytest.raises(ValueError, match="two different ones"):
        qw.partial_dependence(one, TABLE, ("size", "size"))


def test_weights_of_zero_do_not_make_training_rows_new():
    subject = subject_of(qw.DecisionTreeClassifier().fit(X, Y))
    assert read_with_origin(subject, X, Y, np.arange(600) % 3)[1] == "training"
