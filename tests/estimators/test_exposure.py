"""Exposure and offsets reach every user of a booster."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LinearRegression
from sklearn.metrics import mean_poisson_deviance, r2_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

import quickwood as qw
from quickwood.explain.wording import rounded
from quickwood.model.files.models import read_model
from quickwood.predict.answers import predictions


def policies(n_rows=800, seed=0):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "age": rng.uniform(18, 80, n_rows),
            "years": rng.uniform(0.02, 3, n_rows),
            "power": rng.normal(size=n_rows),
            "town": rng.choice(list("abc"), n_rows),
        }
    )
    rate = np.exp(1.5 - X["age"] / 30 + X["power"] / 2 + (X["town"] == "a"))
    return X, rng.poisson(rate * X["years"]) * 1.0


X, CLAIMS = policies()
YEARS = X["years"].to_numpy()


def poisson(**options):
    usual = {"loss": "poisson", "exposure_column": "years", "n_estimators": 15, "random_state": 0}
    return qw.GradientBoostingRegressor(**usual | options)


def test_an_exposure_column_is_a_log_offset_and_no_feature():
    model, features = poisson().fit(X, CLAIMS), X.drop(columns="years")
    by_array = poisson(exposure_column=None).fit(features, CLAIMS, offset=np.log(YEARS))
    expected = by_array.predict(features, offset=np.log(YEARS))
    assert_allclose(model.predict(X), expected)
    assert_allclose([*model.staged_predict(X)][-1], expected)
    assert_allclose(model.predict(X.assign(years=1)), by_array.predict(features, offset=0))
    assert model.predict_one(X.iloc[3].to_dict()) == pytest.approx(expected[3])
    assert model.score(X, CLAIMS) == pytest.approx(r2_score(CLAIMS, expected))
    assert by_array.score(features, CLAIMS, offset=np.log(YEARS)) == model.score(X, CLAIMS)


def test_a_default_fit_is_proportional_to_the_exposure():
    model = poisson(n_estimators="auto").fit(X, CLAIMS)
    assert_allclose(model.predict(X), YEARS * model.predict(X.assign(years=1)))
    assert model.feature_importances_[1] == 0


@pytest.mark.parametrize("container", [np.array, scipy.sparse.csr_array, scipy.sparse.csc_matrix])
def test_an_array_names_its_column_by_position_and_is_left_unchanged(container):
    numbers = X.drop(columns="town")
    matrix = container(numbers.to_numpy())
    model = poisson(exposure_column=1).fit(matrix, CLAIMS)
    assert_allclose(model.predict(matrix), poisson().fit(numbers, CLAIMS).predict(numbers))


@pytest.mark.parametrize("n_classes", [2, 3])
def test_a_classifier_has_an_offset_column_for_each_raw_score(n_classes):
    labels, names = np.minimum(CLAIMS, n_classes - 1), ["a", "b", "c"][: 2 * n_classes - 3]
    offset = np.random.default_rng(0).normal(size=(len(X), len(names)))
    table = X.assign(**dict(zip(names, offset.T, strict=True)))
    options = {"n_estimators": 5, "random_state": 0}
    model = qw.GradientBoostingClassifier(offset_column=names, **options).fit(table, labels)
    by_array = qw.GradientBoostingClassifier(**options).fit(X, labels, offset=offset)
    assert_allclose(model.predict_proba(table), by_array.predict_proba(X, offset))
    assert_allclose(model.predict_log_proba(table), by_array.predict_log_proba(X, offset))
    assert model.score(table, labels) == by_array.score(X, labels, offset=offset)


def test_rows_with_no_exposure_teach_nothing_and_predict_nothing():
    table = pd.concat([X.head(50).assign(years=0.0), X], ignore_index=True)
    model = poisson().fit(table, np.append(np.zeros(50), CLAIMS))
    assert_array_equal(model.predict(X), poisson().fit(X, CLAIMS).predict(X))
    assert not model.predict(table.head(50)).any()


@pytest.mark.parametrize(
    ("years", "cause"), [(-1, "negative"), (np.nan, "missing"), (np.inf, "infinite")]
)
def test_a_bad_exposure_is_refused_with_its_row(years, cause):
    table, weights = X.assign(years=np.where(X.index == 7, years, YEARS)), np.ones(len(X))
    weights[2] = 0
    with pytest.raises(ValueError, match=f"exposure .*{cause}.* row 7"):
        poisson().fit(table, CLAIMS, weights)
    weights[7] = 0
    model = poisson().fit(table, CLAIMS, weights)
    with pytest.raises(ValueError, match=f"exposure .*{cause}.* row 7"):
        model.predict(table)


@pytest.mark.parametrize(
    ("options", "table", "cause"),
    [
        ({"loss": "squared_error"}, X, "exposure_column.*loss='poisson'"),
        ({"exposure_column": "days"}, X, "exposure_column='days' is not a column"),
        ({"exposure_column": "town"}, X, "exposure_column must hold numbers"),
        ({"offset_column": "years"}, X, "same column twice"),
        ({"offset_column": ["age", "power"]}, X, "for each of the 1 raw"),
        ({}, X.assign(years=0), "target above 0 from an exposure of 0"),
        ({}, X[["age", "years"]].to_numpy(), "give a position"),
    ],
)
def test_a_column_that_cannot_serve_is_refused(options, table, cause):
    with pytest.raises(ValueError, match=cause):
        poisson(**options).fit(table, CLAIMS)


def test_validation_rows_and_warm_starts_bring_their_exposure():
    model = poisson().fit(X, CLAIMS, X_val=X, y_val=CLAIMS)
    assert_allclose(model.validation_score_, model.train_score_)
    warm = poisson(n_estimators=5, warm_start=True).fit(X, CLAIMS)
    warm.set_params(n_estimators=15).fit(X, CLAIMS)
    assert_allclose(warm.predict(X), poisson().fit(X, CLAIMS).predict(X), rtol=1e-3)
    with pytest.raises(ValueError, match=r"warm_start.*exposure_column"):
        warm.set_params(n_estimators=20, exposure_column=None).fit(X, CLAIMS)


def test_a_search_scores_with_the_exposure():
    grid = {"gradientboostingregressor__n_estimators": [1, 30]}
    search = GridSearchCV(make_pipeline(poisson()), grid, cv=2).fit(X, CLAIMS)
    assert search.best_index_ == 1
    assert search.best_score_ > 0.6


@pytest.mark.parametrize(
    "predict",
    [lambda path: qw.load(path).predict(X), lambda path: predictions(read_model(path), X, 1)],
)
def test_a_file_keeps_the_column_and_the_need_for_an_array(predict, tmp_path):
    model, path = poisson(offset_column="power").fit(X, CLAIMS), tmp_path / "model.qw"
    model.save(path)
    assert_array_equal(predict(path), model.predict(X))
    poisson(exposure_column=None).fit(X, CLAIMS, offset=np.log(YEARS)).save(path)
    with pytest.raises(ValueError, match="needs offset="):
        predict(path)


@pytest.mark.parametrize(
    "use",
    [
        lambda model: model.predict(X),
        lambda model: model.predict_one(X.iloc[0].to_dict()),
        lambda model: next(model.staged_predict(X)),
        lambda model: model.score(X, CLAIMS),
        lambda model: qw.permutation_importance(model, X, CLAIMS),
        lambda model: model.set_params(warm_start=True, n_estimators=20).fit(X, CLAIMS),
    ],
)
def test_a_model_of_an_offset_array_does_nothing_without_one(use):
    model = poisson(exposure_column=None).fit(X, CLAIMS, offset=np.log(YEARS))
    with pytest.raises(ValueError, match="needs offset="):
        use(model)


def test_shap_values_give_the_exposure_its_part_and_add_up():
    model = poisson().fit(X, CLAIMS)
    values = model.shap_values(X)
    assert_allclose(np.exp(values.sum(axis=1) + model.expected_value_), model.predict(X))
    assert_allclose(values[:, 1], np.log(YEARS) - np.log(YEARS).mean())


def test_importances_and_dependence_keep_each_row_s_exposure():
    model = poisson().fit(X, CLAIMS)
    table = qw.permutation_importance(model, X, CLAIMS, scoring="r2", n_repeats=1)
    shuffled = X.assign(age=X["age"].to_numpy()[np.random.RandomState(0).permutation(len(X))])
    falls = dict(zip(table["column"], table["permutation"], strict=True))
    assert falls.keys() == {"age", "power", "town"}
    assert falls["age"] == pytest.approx(model.score(X, CLAIMS) - model.score(shuffled, CLAIMS))
    curves = qw.partial_dependence(model, X, "age", grid=[30]).individual
    assert_allclose(curves[:, 0], model.predict(X.assign(age=30)))


def test_the_report_sets_the_model_beside_the_overall_rate(tmp_path):
    model = poisson().fit(*policies(seed=1))
    table, claims = pd.concat([X, X.head(9).assign(years=0.0)]), np.append(CLAIMS, np.zeros(9))
    qw.report(model, table, claims, tmp_path / "report.html", rows="new")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    rate = CLAIMS.sum() / YEARS.sum()
    own, overall = (  # Rows without exposure add no deviance, but they count in its mean.
        mean_poisson_deviance(CLAIMS, predicted) * len(X) / len(table)
        for predicted in (model.predict(X), rate * YEARS)
    )
    assert f">{rounded(own)}<" in page
    assert f"overall rate gives {rounded(overall)}" in page


@pytest.mark.parametrize(
    "model",
    [
        qw.VotingRegressor([("a", poisson()), ("b", poisson(max_depth=2))]),
        qw.BaggingRegressor(poisson(), n_estimators=2),
        qw.StackingRegressor([("a", poisson())], LinearRegression(fit_intercept=False), cv=2),
    ],
    ids=lambda model: type(model).__name__,
)
def test_members_find_their_exposure_in_the_table(model):
    model.fit(X, CLAIMS)
    assert_allclose(model.predict(X), YEARS * model.predict(X.assign(years=1)))


def test_bagging_draws_no_columns_from_under_an_exposure():
    with pytest.raises(ValueError, match="exposure_column must reach"):
        qw.BaggingRegressor(poisson(), max_features=0.5).fit(X, CLAIMS)


def test_dates_and_text_leave_the_exposure_in_its_place():
    words = np.random.default_rng(0).choice(["old red van", "new blue car", "red car"], len(X))
    table = X.assign(
        day=pd.Timestamp("2020-01-01") + pd.to_timedelta(X.index, "D"),
        note=[f"{text} number {row}" for row, text in enumerate(words)],
        years=np.where(X.index % 50, YEARS, 0),
    )
    model = poisson(n_estimators="auto").fit(table, CLAIMS * (table["years"] > 0))
    assert_allclose(model.predict(table), table["years"] * model.predict(table.assign(years=1)))
    values = model.shap_values(table)
    assert_allclose(np.exp(values.sum(axis=1) + model.expected_value_), model.predict(table))
