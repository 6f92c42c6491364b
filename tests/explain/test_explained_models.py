"""Explanations of fitted estimators, through the public names."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pytest
from handmade import shop_table
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LinearRegression
from sklearn.metrics import get_scorer, r2_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import quickwood as qw

X, AMOUNT = shop_table(500, seed=0)
X_NEW, AMOUNT_NEW = shop_table(300, seed=1)


def classes_of(amount, count):
    return np.array(["low", "high", "mid"])[np.digitize(amount, [1.5, 3][: count - 1])]


def fitted(model, n_classes=0):
    """The model, and the new rows' targets."""
    if not n_classes:
        return model.fit(X, AMOUNT), AMOUNT_NEW
    return model.fit(X, classes_of(AMOUNT, n_classes)), classes_of(AMOUNT_NEW, n_classes)


def forest(kind=qw.RandomForestRegressor, **parameters):
    return kind(10, random_state=0, **parameters)


def by_column(table, name):
    return dict(zip(table["column"], table[name], strict=True))


def logit(model, table):
    shares = model.predict_proba(table)
    return np.log(shares[:, 1] / shares[:, 0])


VOTERS = [("a", forest()), ("none", "drop"), ("b", qw.DecisionTreeRegressor(max_depth=3))]


@pytest.mark.parametrize(
    ("model", "n_classes", "total"),
    [
        (qw.DecisionTreeRegressor(), 0, lambda m, x: m.predict(x)),
        (
            qw.DecisionTreeClassifier(categorical_split="multiway"),
            3,
            lambda m, x: m.predict_proba(x),
        ),
        (forest(qw.RandomForestClassifier), 2, lambda m, x: m.predict_proba(x)[:, 1]),
        (forest(qw.ExtraTreesClassifier, aggregation="vote"), 3, lambda m, x: m.predict_proba(x)),
        (qw.AdaBoostClassifier(n_estimators=10), 2, logit),
        (qw.GradientBoostingClassifier(), 2, logit),
        (qw.GradientBoostingClassifier(), 3, lambda m, x: m.decision_function(x)),
        (qw.VotingRegressor(VOTERS, weights=[1, 5, 3]), 0, lambda m, x: m.predict(x)),
    ],
)
def test_shap_values_add_up(model, n_classes, total):
    model, _ = fitted(model, n_classes)
    values = model.shap_values(X_NEW[X_NEW.columns[::-1]])
    np.testing.assert_allclose(
        values.sum(axis=1) + model.expected_value_, total(model, X_NEW), atol=1e-9
    )


def test_shap_from_eight_threads():
    model, _ = fitted(forest())
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(model.shap_values, [X_NEW] * 8))
    assert all((values == model.shap_values(X_NEW)).all() for values in results)


def test_the_shap_package_draws_the_values():
    shap, plt = pytest.importorskip("shap"), pytest.importorskip("matplotlib.pyplot")
    model, _ = fitted(forest())
    values = shap.Explanation(
        model.shap_values(X_NEW),
        np.full(300, model.expected_value_),
        X_NEW.to_numpy(),
        feature_names=list(X),
    )
    assert shap.plots.beeswarm(values, show=False).collections
    assert shap.plots.waterfall(values[0], show=False)
    plt.close("all")


@pytest.mark.parametrize(
    "model", [forest(aggregation="median"), qw.StackingRegressor(VOTERS[::2], cv=2)]
)
def test_other_models_point_to_permutation_importance(model):
    model, y = fitted(model)
    with pytest.raises(ValueError, match="permutation_importance"):
        model.shap_values(X)
    assert not hasattr(model, "expected_value_")
    assert set(qw.permutation_importance(model, X_NEW, y, n_repeats=2)["column"][:2]) == {
        "size",
        "shop",
    }


@pytest.mark.parametrize(
    ("model", "n_classes", "scoring"),
    [
        (forest(), 0, None),
        (qw.GradientBoostingRegressor(), 0, None),
        (forest(), 0, "neg_mean_absolute_error"),
        (forest(), 0, "neg_max_error"),
        (forest(aggregation="median"), 0, "neg_mean_squared_error"),
        (forest(qw.RandomForestClassifier), 3, None),
        (forest(qw.RandomForestClassifier), 3, "f1_macro"),
        (forest(qw.RandomForestClassifier, min_samples_leaf=20), 2, "roc_auc"),
        (forest(qw.RandomForestClassifier), 3, "neg_brier_score"),
        (qw.AdaBoostClassifier(n_estimators=10), 2, "neg_log_loss"),
    ],
)
def test_permutation_importance_equals_shuffling_the_frame(model, n_classes, scoring):
    model, y = fitted(model, n_classes)
    weights = np.arange(300) % 3 + 1 if scoring != "neg_max_error" else None
    options = {} if weights is None else {"sample_weight": weights}
    score = get_scorer(scoring or ("neg_brier_score" if n_classes else "r2"))
    groups = {"both": ["shop", "member"]}
    table = qw.permutation_importance(
        model, X_NEW, y, scoring=scoring, n_repeats=2, groups=groups, **options
    )
    generator = np.random.RandomState(0)
    orders = [generator.permutation(300) for _ in range(2)]
    for name, found in by_column(table, "permutation").items():
        columns = groups.get(name, [name])
        tables = [X_NEW.assign(**{c: X_NEW[c].array[order] for c in columns}) for order in orders]
        fall = score(model, X_NEW, y, **options) - np.mean(
            [score(model, x, y, **options) for x in tables]
        )
        assert found == pytest.approx(fall, abs=1e-9)


@pytest.mark.parametrize("aggregation", ["mean", "median"])
def test_an_id_column_is_within_noise_out_of_bag(aggregation):
    model = qw.RandomForestRegressor(40, random_state=0, aggregation=aggregation).fit(X, AMOUNT)
    table = model.oob_permutation_importance(X, AMOUNT)
    ratio = dict(
        zip(table["column"], table["oob_permutation"] / table["standard_error"], strict=True)
    )
    assert abs(ratio["id"]) < 2.5 and ratio["size"] > 8
    in_sample = qw.permutation_importance(model, X, AMOUNT)
    assert (
        by_column(in_sample, "permutation")["id"] > 3 * by_column(in_sample, "standard_error")["id"]
    )
    assert list(qw.importances(model, X, AMOUNT)) == [
        "column",
        "impurity",
        "splits",
        "oob_permutation",
        "standard_error",
    ]


def test_out_of_bag_skips_rows_without_weight():
    weights = np.arange(500) % 2
    with_weights = forest().fit(X, AMOUNT, weights).oob_permutation_importance(X, AMOUNT)
    without = forest().fit(X[1::2], AMOUNT[1::2]).oob_permutation_importance(X[1::2], AMOUNT[1::2])
    np.testing.assert_allclose(with_weights["oob_permutation"], without["oob_permutation"])


def test_out_of_bag_needs_the_training_table():
    model, y = fitted(forest())
    with pytest.raises(ValueError, match="fitted on 500 rows, but X has 300"):
        model.oob_permutation_importance(X_NEW, y)
    with pytest.raises(ValueError, match="same order"):
        model.oob_permutation_importance(X[::-1], AMOUNT[::-1])
    with pytest.raises(ValueError, match="bootstrap=True"):
        fitted(forest(qw.ExtraTreesRegressor))[0].oob_permutation_importance(X, AMOUNT)


def test_sparse_and_dense_tables_and_thread_counts_agree():
    dense = np.random.default_rng(0).poisson(0.5, (600, 4)).astype(float)
    y = dense[:, 0] * dense[:, 1]
    model = forest(n_jobs=1).fit(dense, y)
    expected = qw.importances(model, dense, y)
    found = qw.importances(model.set_params(n_jobs=3), sparse.csc_array(dense), y)
    assert all((expected[name] == found[name]).all() for name in expected)
    assert repr(found).splitlines()[1].startswith("x")


@pytest.mark.parametrize("as_table", [lambda x: x.set_index(x.index[::-1]), pl.from_pandas])
def test_members_from_other_libraries_get_the_callers_table(as_table):
    linear = make_pipeline(make_column_transformer((OneHotEncoder(), ["shop"])), LinearRegression())
    table = as_table(X[["shop", "size"]])
    model = qw.VotingRegressor([("linear", linear), ("forest", forest())]).fit(table, AMOUNT)
    found = by_column(qw.permutation_importance(model, table, AMOUNT, n_repeats=1), "permutation")
    shuffled = X[["shop", "size"]].assign(
        shop=X["shop"].array[np.random.RandomState(0).permutation(500)]
    )
    fall = model.score(table, AMOUNT) - r2_score(AMOUNT, model.predict(as_table(shuffled)))
    assert found["shop"] == pytest.approx(fall)
    assert len(qw.partial_dependence(model, table, "size").values) == 21


@pytest.mark.parametrize("column", ["size", "shop", "member", "day"])
def test_dependence_equals_setting_the_column(column):
    model, _ = fitted(forest(qw.RandomForestClassifier), 2)
    dependence = qw.partial_dependence(model, X_NEW, column, grid=4)
    for value, curve in zip(dependence.values, dependence.individual.T, strict=True):
        np.testing.assert_allclose(
            curve, model.predict_proba(X_NEW.assign(**{column: value}))[:, 1]
        )
    again = qw.partial_dependence(model, X_NEW, column, grid=dependence.values[::-1])
    np.testing.assert_allclose(again.average[::-1], dependence.individual.mean(axis=0))


def test_a_tree_tells_its_path():
    table = pd.DataFrame(
        {"sky": ["sun", "sun", "rain", "rain", "fog", "fog"], "wind": [1, 9, 1, 1, 1, 9]}
    )
    model = qw.DecisionTreeClassifier(categorical_split="multiway").fit(
        table, ["go", "stay", "stay", "stay", "go", "go"]
    )
    expected = (
        "Prediction: stay (100.0%)\n"
        "  Start: go (50%); 6 rows\n"
        "  sky = sun (is sun): go (50%); 2 rows\n"
    )
    for row in (table.iloc[[1]], table.iloc[1], ["sun", 9], {"wind": 9, "sky": "sun"}):
        assert qw.explain_prediction(model, row).startswith(expected)
    assert "sky is anything else" in qw.explain_prediction(model, {"wind": 9, "sky": "hail"})


@pytest.mark.parametrize("label", ["low", "high"])
def test_an_ensemble_lists_its_largest_contributions(label):
    model, _ = fitted(forest(qw.RandomForestClassifier), 2)
    _, *lines = qw.explain_prediction(model, X_NEW[:1], output=label, top=2).splitlines()
    figures = [float(line.split()[0]) for line in lines]
    share = model.predict_proba(X_NEW[:1])[0, list(model.classes_).index(label)]
    assert [sum(figures[:-1]), figures[-1]] == pytest.approx([share, share], abs=1e-3)
    assert lines[3].endswith("3 other columns") and lines[4].endswith(f"probability of {label}")


def test_mistakes_get_clear_errors():
    model, y = fitted(forest())
    for call in (
        qw.importances,
        qw.export_text,
        qw.plot_tree,
        lambda m: m.shap_values(X),
        lambda m: m.feature_importances_,
    ):
        with pytest.raises(NotFittedError):
            call(forest())
    for message, call in {
        "lacks columns.*'size'": lambda: model.shap_values(X.drop(columns="size")),
        "300 rows but y has 500": lambda: qw.importances(model, X_NEW, AMOUNT),
        "y has 2 targets": lambda: qw.importances(model, X_NEW, np.c_[y, y]),
        "no column 'sise'": lambda: qw.partial_dependence(model, X, "sise"),
        "in two groups": lambda: qw.importances(model, groups={"a": ["id"], "b": ["id"]}),
        "n_repeats": lambda: qw.importances(model, X_NEW, y, n_repeats=0),
        "one row, but got 500": lambda: qw.explain_prediction(model, X),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
