import dataclasses
import datetime
import decimal
import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn.ensemble
import sklearn.tree
from mixed_tables import members, mixed_table, scores
from numpy.testing import assert_array_equal, assert_equal
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.model_selection import KFold
from sklearn.svm import SVC

import quickwood as qw
from quickwood.model.fitted import fitted_model
from quickwood.model.nodes import trees_from_nodes

X, TARGETS = mixed_table(200)
X['a[0], "b"<中'] = pd.Timestamp("2020-01-01") + pd.to_timedelta(np.arange(200), "D")
NUMBERS = np.random.default_rng(0).normal(size=(200, 3))


MODELS = [
    qw.DecisionTreeClassifier(categorical_split="multiway", class_weight={0: 2.5}),
    qw.DecisionTreeRegressor(criterion="absolute_error", monotonic_cst={"count": 1}),
    qw.RandomForestClassifier(5, oob_score=True, aggregation="vote"),
    qw.RandomForestRegressor(5, quantiles=True, categorical_features=X.columns[[2]]),
    qw.ExtraTreesRegressor(5, aggregation="median"),
    qw.BaggingClassifier(sklearn.tree.DecisionTreeClassifier(max_depth=3), max_features=0.5),
    qw.BaggingRegressor(qw.RandomForestRegressor(2), n_estimators=2, max_features=0.5),
    qw.AdaBoostClassifier(n_estimators=5),
    qw.AdaBoostRegressor(n_estimators=5),
    qw.VotingClassifier(members("Classifier"), voting="soft", weights=(1, 2, 0.5)),
    qw.GradientBoostingClassifier(n_estimators=4, derived_columns=True, early_stopping=True),
    qw.GradientBoostingRegressor(loss="tweedie", learning_rate=0.5),
    qw.VotingRegressor(members("Regressor")),
    qw.StackingClassifier(members("Classifier"), cv=2),
    qw.StackingRegressor(members("Regressor"), cv=2),
    qw.StackingRegressor(members("Regressor"), qw.DecisionTreeRegressor(), cv=2),
]


@pytest.fixture
def reloaded(tmp_path):
    def save_and_load(model):
        model.save(tmp_path / "model.qw")
        return qw.load(tmp_path / "model.qw")

    return save_and_load


@pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)
def test_a_loaded_model_is_the_saved_one(model, reloaded, tmp_path):
    y = TARGETS["multiclass" if is_classifier(model) else "regression"]
    model = clone(model).fit(X, y, sample_weight=np.arange(200) % 5)
    model.metadata_ = {"target": "y", "$array": ["NA", None]}
    loaded = reloaded(model)
    assert type(loaded) is type(model)
    assert fitted_model(loaded).records.keys() == fitted_model(model).records.keys()
    assert loaded.metadata_ == model.metadata_
    assert_array_equal(scores(loaded, X), scores(model, X), strict=True)
    if hasattr(model, "ensemble_"):
        assert_equal(tuple(loaded.ensemble_.trees), tuple(model.ensemble_.trees))
    if fitted_model(model).has_quantiles:
        assert_array_equal(loaded.predict_quantiles(X, 0.3), model.predict_quantiles(X, 0.3))
    loaded.save(tmp_path / "again.qw")
    assert (tmp_path / "again.qw").read_bytes() == (tmp_path / "model.qw").read_bytes()
    assert_array_equal(scores(pickle.loads(pickle.dumps(loaded)), X), scores(model, X))


@pytest.mark.parametrize(
    "labels",
    [
        np.array([False, True]),
        np.array([0, 2**63 + 1], np.uint64),
        np.array(["no", "是"]),
        np.array(["no", "yes"], object),
        np.array([b"no", b"yes"]),
        np.array(["2020-01-01", "2021-01-01"], "M8[D]"),
        np.array([datetime.date(2020, 1, 1), datetime.date(2021, 1, 1)]),
        np.array([decimal.Decimal(1), decimal.Decimal(2)]),
        np.asarray(pd.cut([0, 1], 2)),
    ],
    ids=lambda labels: type(labels[0]).__name__,
)
def test_labels_keep_their_type(labels, reloaded):
    model = qw.DecisionTreeClassifier().fit(NUMBERS, labels[TARGETS["binary"]])
    assert_array_equal(reloaded(model).predict(NUMBERS), model.predict(NUMBERS), strict=True)


@pytest.mark.parametrize(
    "name", [name for name in qw.__all__ if name.endswith(("Classifier", "Regressor"))]
)
def test_every_default_model_and_a_constant_target(name, reloaded):
    for y in (TARGETS["binary"][:60], np.ones(60))[: 1 if "StackingClassifier" in name else 2]:
        model = getattr(qw, name)().fit(X[:60], y)
        assert_array_equal(scores(reloaded(model), X), scores(model, X))


def test_several_targets(reloaded):
    y = np.column_stack([TARGETS["binary"], TARGETS["multiclass"]])
    for model in (qw.RandomForestClassifier(3), qw.RandomForestRegressor(3)):
        assert_array_equal(reloaded(model.fit(X, y)).predict(X), model.predict(X))


def test_a_loaded_forest_grows_on_as_the_saved_one_would(reloaded):
    model = qw.RandomForestRegressor(3, random_state=np.random.RandomState(1), warm_start=True)
    loaded = reloaded(model.set_params(oob_score=True).fit(X, TARGETS["regression"]))
    for forest in (model, loaded):
        forest.set_params(n_estimators=6).fit(X, TARGETS["regression"])
    assert_array_equal(loaded.oob_prediction_, model.oob_prediction_)


def test_code_among_the_parameters_is_only_needed_to_fit_again(reloaded):
    y = TARGETS["binary"]
    for model, name in [
        (qw.RandomForestClassifier(5, oob_score=f1_score), "f1_score"),
        (qw.StackingClassifier(members("Classifier"), cv=KFold(2)), "KFold"),
        (
            qw.GradientBoostingRegressor(n_estimators=2, loss=lambda y, raw: (raw - y, y * 0 + 1)),
            "lambda",
        ),
    ]:
        loaded = reloaded(model.fit(X, y))
        assert_array_equal(loaded.predict(X), model.predict(X))
        with pytest.raises(ValueError, match=f"NotSaved.*{name}"):
            loaded.fit(X, y)


class Subclass(qw.DecisionTreeClassifier):
    pass


@pytest.mark.parametrize(
    ("model", "named"),
    [
        (qw.VotingClassifier([("linear", LogisticRegression())]), "'linear'.*LogisticRegression"),
        (qw.VotingClassifier([("t", sklearn.tree.DecisionTreeClassifier())]), "'t'.*sklearn.tree"),
        (qw.StackingClassifier(members("Classifier"), SVC(), cv=2), "final_estimator.*SVC"),
        (qw.BaggingClassifier(SVC(), n_estimators=2), "estimator.*SVC"),
        (Subclass(), "Subclass"),
    ],
    ids=["member", "tree", "final", "bagged", "subclass"],
)
def test_a_foreign_class_is_refused_and_the_old_file_stays(model, named, tmp_path):
    (tmp_path / "model.qw").write_bytes(b"old")
    with pytest.raises(ValueError, match=f"Cannot save.*{named}"):
        model.fit(NUMBERS, TARGETS["binary"]).save(tmp_path / "model.qw")
    assert (tmp_path / "model.qw").read_bytes() == b"old"


def test_an_unfitted_model_is_refused(tmp_path):
    with pytest.raises(NotFittedError):
        qw.RandomForestRegressor().save(tmp_path / "model.qw")


def test_a_tree_of_70_000_levels(reloaded):
    n = 70_000
    leaves = np.full(n + 1, -1)
    left, right = np.append(np.arange(n) + n, leaves), np.append([*range(1, n), 2 * n], leaves)
    numbers = np.arange(2 * n + 1.0)
    model = qw.DecisionTreeRegressor().fit([[0.0]], [0.0])
    trees = trees_from_nodes(left, right, 0, numbers, numbers)
    model._hold(model._model.replace(body=dataclasses.replace(model.ensemble_, trees=trees)))
    assert_array_equal(reloaded(model).predict([[5], [n - 1], [n]]), [n + 5, 2 * n - 1, 2 * n])


def test_a_grown_forest_takes_a_fifth_of_scikit_learns_pickle(tmp_path):
    table = np.random.default_rng(0).normal(size=(3000, 4))
    qw.RandomForestRegressor(3).fit(table[:, 1:], table.sum(axis=1)).save(tmp_path / "model.qw")
    theirs = sklearn.ensemble.RandomForestRegressor(3).fit(table[:, 1:], table.sum(axis=1))
    assert 5 * (tmp_path / "model.qw").stat().st_size < len(pickle.dumps(theirs))
