"""The estimators inside scikit-learn's pipelines, searches and inspection."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.feature_selection import RFE, SelectFromModel
from sklearn.inspection import PartialDependenceDisplay, partial_dependence, permutation_importance
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_validate
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

import quickwood as qw

Y = np.arange(100) % 2
X = np.column_stack([np.random.default_rng(0).normal(size=(100, 2)), Y])
FRAME = pd.DataFrame({"noise": X[:, 0], "signal": np.where(Y, "b", "a")})
FOREST = qw.RandomForestClassifier(10, random_state=0)
MODELS = [
    qw.DecisionTreeClassifier(),
    FOREST,
    qw.ExtraTreesClassifier(10, random_state=0),
    qw.BaggingClassifier(random_state=0),
    qw.AdaBoostClassifier(),
    qw.GradientBoostingClassifier(learning_rate=0.5, random_state=0),
    qw.VotingClassifier([("forest", FOREST)], voting="soft"),
    qw.StackingClassifier([("forest", FOREST)]),
]


def over(models):
    return pytest.mark.parametrize("model", models, ids=lambda model: type(model).__name__)


@over(MODELS)
def test_calibration_and_inspection_take_a_raw_frame(model):
    assert CalibratedClassifierCV(model, cv=2).fit(FRAME, Y).score(FRAME, Y) == 1
    model = clone(model).fit(FRAME, Y)
    assert permutation_importance(model, FRAME, Y, n_repeats=1).importances_mean.argmax() == 1
    dependence = partial_dependence(model, FRAME, ["signal"], categorical_features=["signal"])
    assert np.diff(dependence.average) > 0.5
    display = PartialDependenceDisplay.from_estimator(
        model, FRAME, ["noise"], grid_resolution=3, ax=Figure().subplots()
    )
    assert np.ptp(display.pd_results[0].average) < 0.3


@over(MODELS[:-2])
def test_selectors_find_the_column(model):
    for selector in (RFE(model, n_features_to_select=1), SelectFromModel(model)):
        assert_array_equal(selector.fit(X, Y).get_support(indices=True), [2])


def test_a_search_in_processes_scores_as_in_this_one():
    noisy = np.where(np.arange(100) % 7, Y, 1 - Y)
    serial, parallel = (
        GridSearchCV(
            Pipeline([("model", FOREST)]), {"model": MODELS}, scoring="neg_brier_score", cv=2,
            n_jobs=n_jobs, error_score="raise", refit=False,
        ).fit(FRAME, noisy).cv_results_["mean_test_score"]
        for n_jobs in (1, 2)
    )  # fmt: skip
    assert_array_equal(parallel, serial)


def test_offsets_groups_and_validation_rows_are_routed_to_a_booster():
    booster = qw.GradientBoostingRegressor(n_estimators=5, early_stopping=True, random_state=0)
    y, scaled = X[:, 0] + 10, StandardScaler().fit_transform(X)
    with sklearn.config_context(enable_metadata_routing=True):
        booster.set_fit_request(offset=True, groups=True, X_val=True, y_val=True)
        booster.set_predict_request(offset=True).set_score_request(offset=True)
        pipeline = make_pipeline(StandardScaler(), booster, transform_input=["X_val"])
        history = pipeline.fit(X, y, X_val=X, y_val=y)[-1].validation_score_
        assert_allclose(history, booster.train_score_, rtol=1e-12)
        assert_array_equal(pipeline.predict(X, offset=y), booster.predict(scaled) + y)
        given = {"offset": y, "groups": np.arange(100) // 5}
        folds = cross_validate(booster, X, y, cv=GroupKFold(2), params=given, return_estimator=True)
    assert not any(model.predict(X, offset=0).any() for model in folds["estimator"])
