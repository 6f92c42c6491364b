import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import ensemble, tree
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression, LogisticRegression, RidgeClassifier, RidgeCV
from sklearn.model_selection import KFold
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import quickwood as qw
from quickwood.grow.adaboost import resampled

RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 4)).astype(np.float32)
VALUES = X[:, 0] + X[:, 1] ** 2 + RNG.normal(size=300) / 2
LABELS = np.array(["a", "b", "c"])[np.digitize(VALUES, [0, 1.5])]
WEIGHTS = RNG.uniform(0.5, 2, 300)
FRAME = pd.DataFrame({"size": X[:, 0], "shape": np.where(np.abs(X[:, 1]) > 1, "wide", "slim")})


def text_pipeline(final):
    encoder = make_column_transformer((OneHotEncoder(), ["shape"]), remainder="passthrough")
    return make_pipeline(encoder, final)


@pytest.mark.parametrize("y", [LABELS, VALUES > 1], ids=["three classes", "two classes"])
@pytest.mark.parametrize(
    "estimator",
    [None, tree.DecisionTreeClassifier(max_depth=2, min_samples_leaf=25), RidgeClassifier(1e-3)],
)
def test_samme_matches_scikit_learn(y, estimator):
    ours, theirs = (
        library.AdaBoostClassifier(estimator, n_estimators=12, learning_rate=0.7).fit(X, y, WEIGHTS)
        for library in (qw, ensemble)
    )
    assert_allclose(ours.estimator_weights_, theirs.estimator_weights_, atol=1e-5)
    assert_allclose(ours.estimator_errors_, theirs.estimator_errors_, atol=1e-5)
    assert_array_equal(ours.predict(X), theirs.predict(X))
    assert_array_equal(ours.estimators_[1].predict(X), theirs.estimators_[1].predict(X))
    for method in ("decision_function", "predict_proba"):
        assert_allclose(getattr(ours, method)(X), getattr(theirs, method)(X), atol=1e-4)
        stages = (list(getattr(model, f"staged_{method}")(X)) for model in (ours, theirs))
        assert_allclose(*stages, atol=1e-4)
    assert list(ours.staged_score(X, y)) == list(theirs.staged_score(X, y))


@pytest.mark.parametrize("resample", [False, True])
@pytest.mark.parametrize("loss", ["linear", "square", "exponential"])
def test_adaboost_r2_matches_a_plain_implementation(loss, resample):
    learner = qw.DecisionTreeRegressor(max_depth=3, min_samples_leaf=15)
    model = qw.AdaBoostRegressor(learner, n_estimators=6, loss=loss, resample=resample)
    model.set_params(learning_rate=0.8, random_state=0).fit(X, VALUES, WEIGHTS)
    weights, votes, columns = WEIGHTS / WEIGHTS.sum(), [], []
    for member, staged in zip(model.estimators_, model.staged_predict(X), strict=True):
        used = resampled(weights, member.random_state) if resample else weights
        columns.append(clone(learner).fit(X, VALUES, used).predict(X))
        errors = np.abs(columns[-1] - VALUES) / np.abs(columns[-1] - VALUES).max()
        errors = {"linear": errors, "square": errors**2, "exponential": 1 - np.exp(-errors)}[loss]
        beta = weights @ errors / (1 - weights @ errors)
        votes.append(0.8 * np.log(1 / beta))
        weights = weights * beta ** (0.8 * (1 - errors))
        weights /= weights.sum()
        assert_allclose(staged, np.quantile(columns, 0.5, 0, weights=votes, method="inverted_cdf"))
    assert_allclose(model.estimator_weights_, votes)
    assert_allclose(model.predict(X), staged)


@pytest.mark.parametrize("kind", [qw.AdaBoostClassifier, qw.AdaBoostRegressor])
def test_adaboost_stays_finite_in_perfect_useless_and_steep_rounds(kind):
    y = np.arange(40) % 2
    perfect = kind(random_state=0).fit(y[:, None], y)
    assert_array_equal(perfect.predict(y[:, None]), y)
    useless = kind(resample=False).fit(np.ones((40, 1)), y)
    assert len(perfect.estimators_) == len(useless.estimators_) == 1
    steep = kind(learning_rate=1e4, random_state=0).fit(X, VALUES > 1)
    for model, table in ((useless, y[:, None]), (steep, X)):
        assert np.isfinite(model.estimator_weights_).all()
        assert np.isfinite(getattr(model, "predict_proba", model.predict)(table)).all()


@pytest.mark.parametrize(
    ("kind", "y", "tol"),
    [(qw.AdaBoostClassifier, VALUES > 1, 0.17), (qw.AdaBoostRegressor, VALUES, 0.2)],
)
def test_adaboost_stops_at_the_first_round_within_tol(kind, y, tol):
    model = kind(tol=tol, resample=True, random_state=0).fit(X, y)
    errors = 1 - np.array(list(model.staged_score(X, y)))
    assert errors[-1] <= tol < errors[:-1].min()


@pytest.mark.parametrize("estimator", [None, ensemble.ExtraTreesClassifier(3, max_depth=2)])
def test_adaboost_importances_find_the_columns_that_matter(estimator):
    model = qw.AdaBoostClassifier(estimator, n_estimators=8, random_state=0).fit(X, LABELS)
    assert model.feature_importances_.sum() == pytest.approx(1)
    assert set(model.feature_importances_.argsort()[2:]) == {0, 1}


def test_bagged_trees_keep_to_their_rows_and_columns():
    member = tree.DecisionTreeRegressor(max_depth=2)
    model = qw.BaggingRegressor(member, 6, max_features=2, max_samples=90, bootstrap=False)
    model.fit(X, VALUES)
    drawn = zip(
        model.estimators_, model.estimators_samples_, model.estimators_features_, strict=True
    )
    for fitted, rows, columns in drawn:
        assert (len(set(rows)), len(columns), fitted.get_depth()) == (90, 2, 2)
        assert set(fitted.tree_.feature) <= {-2, *columns}
        assert fitted.tree_.value[0, 0, 0] == pytest.approx(VALUES[rows].mean())


@pytest.mark.parametrize("frame", [FRAME, pl.DataFrame(FRAME)], ids=["pandas", "polars"])
@pytest.mark.parametrize("kind", [qw.BaggingClassifier, qw.AdaBoostClassifier])
def test_frames_reach_other_estimators_as_frames(kind, frame):
    model = kind(text_pipeline(LogisticRegression()), n_estimators=3, random_state=0)
    assert model.fit(frame, LABELS, WEIGHTS).score(frame, LABELS) > 0.65
    assert_array_equal(model.predict_proba(frame[["shape", "size"]]), model.predict_proba(frame))


def test_bagging_of_other_estimators_scores_out_of_bag():
    model = qw.BaggingRegressor(KNeighborsRegressor(1), 5, max_features=3, oob_score=True)
    model.fit(X, VALUES)
    predicted = []
    drawn = zip(model.estimators_samples_, model.estimators_features_, strict=True)
    for rows, columns in drawn:
        member = KNeighborsRegressor(1).fit(X[rows][:, columns], VALUES[rows])
        left_out = ~np.isin(np.arange(300), rows)
        predicted.append(np.ma.masked_array(member.predict(X[:, columns]), ~left_out))
    assert_allclose(model.predict(X), np.mean([part.data for part in predicted], axis=0))
    assert_allclose(model.oob_prediction_, np.ma.mean(np.ma.array(predicted), 0).filled(np.nan))
    assert model.oob_curve()[-1] == model.oob_score_


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("VotingClassifier", {"weights": [1, 2, 3]}),
        ("VotingClassifier", {"voting": "soft"}),
        ("StackingClassifier", {"cv": KFold(3)}),
    ],
)
def test_voting_and_stacking_match_scikit_learn(name, options):
    members = [
        ("forest", qw.RandomForestClassifier(5, random_state=0)),
        ("none", "drop"),
        ("linear", text_pipeline(LogisticRegression())),
    ]
    ours, theirs = (
        getattr(library, name)(members, **options).fit(FRAME, LABELS) for library in (qw, ensemble)
    )
    assert_array_equal(ours.predict(FRAME[["shape", "size"]]), theirs.predict(FRAME))
    assert_allclose(ours.transform(FRAME), theirs.transform(FRAME))
    assert_array_equal(ours.get_feature_names_out(), theirs.get_feature_names_out())
    assert ours.named_estimators_.none == "drop"


def test_stacking_uses_out_of_bag_predictions_in_place_of_refits():
    forest = qw.RandomForestRegressor(30, random_state=0)
    model = qw.StackingRegressor([("forest", forest)]).fit(FRAME, VALUES)
    held_out = clone(forest).set_params(oob_score=True).fit(FRAME, VALUES).oob_prediction_
    assert_allclose(model.final_estimator_.coef_, RidgeCV().fit(held_out[:, None], VALUES).coef_)


@pytest.mark.parametrize("family", ["Voting", "Stacking"])
@pytest.mark.parametrize(("kind", "y"), [("Classifier", LABELS), ("Regressor", VALUES)])
def test_the_default_members_take_a_raw_table(family, kind, y):
    model = getattr(qw, family + kind)(random_state=0).fit(FRAME, y)
    assert list(model.named_estimators_) == ["forest", "extra_trees", "boosting"]
    assert hasattr(model, "predict_proba") == (kind == "Classifier")
    assert model.score(FRAME, y) > 0.6
    assert_array_equal(clone(model).fit(FRAME, y).predict(FRAME), model.predict(FRAME))
    assert model.predict_one(FRAME.iloc[0].to_dict()) == pytest.approx(model.predict(FRAME)[0])
    assert model.set_params(forest__max_depth=2).named_estimators.forest.max_depth == 2


@pytest.mark.parametrize("kind", [qw.VotingRegressor, qw.StackingRegressor])
def test_weights_are_routed_to_the_members_that_ask(kind):
    with sklearn.config_context(enable_metadata_routing=True):
        members = [
            ("weighted", qw.DecisionTreeRegressor(max_depth=2).set_fit_request(sample_weight=True)),
            ("plain", LinearRegression().set_fit_request(sample_weight=False)),
        ]
        weighted, plain = kind(members).fit(X, VALUES, sample_weight=WEIGHTS).estimators_
    assert weighted.tree_.weighted_n_node_samples[0] == pytest.approx(WEIGHTS.sum())
    assert_allclose(plain.coef_, LinearRegression().fit(X, VALUES).coef_, rtol=1e-4)


def test_voting_takes_new_weights_and_a_new_kind_of_vote_after_the_fit():
    members = [
        ("deep", qw.DecisionTreeClassifier()),
        ("stump", qw.DecisionTreeClassifier(max_depth=1)),
    ]
    model = qw.VotingClassifier(members).fit(X, LABELS).set_params(weights=[0, 1], voting="soft")
    assert_array_equal(model.predict_proba(X), model.named_estimators_.stump.predict_proba(X))


class Doubling(qw.DecisionTreeRegressor):
    def predict(self, X):
        return 2 * super().predict(X)


def test_a_member_of_a_subclass_predicts_in_its_own_way():
    model = qw.VotingRegressor([("double", Doubling())]).fit(FRAME, VALUES)
    assert_allclose(model.predict(FRAME), 2 * VALUES)


@pytest.mark.parametrize("kind", [qw.VotingRegressor, qw.StackingRegressor])
@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ([], "non-empty list"),
        ([RidgeCV()], "pairs"),
        ([("a", RidgeCV()), ("a", RidgeCV())], "not unique"),
        ([("a__b", RidgeCV())], "must not hold __"),
        ([("n_jobs", RidgeCV())], "a parameter's"),
        ([("a", "drop")], "dropped"),
        ([("a", RidgeClassifier())], "should be a regressor"),
    ],
)
def test_badly_named_members_are_refused(kind, members, cause):
    with pytest.raises(ValueError, match=cause):
        kind(members).fit(X, VALUES)
