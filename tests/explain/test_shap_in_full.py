"""Interaction values and interventional values, against their definitions."""

import dataclasses
import itertools
import math
from types import SimpleNamespace

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from handmade import (
    coalition_worths,
    leaf,
    random_ensemble,
    random_rows,
    shapley_values,
    shop_table,
    split,
    tree,
)
from hypothesis import given, strategies as st
from scipy import sparse
from sklearn import clone

import quickwood as qw
from quickwood.data.schema import Schema
from quickwood.explain.shap import background as interventional
from quickwood.explain.shap.interactions import ranked_pairs, table_interactions
from quickwood.features.weighted_sum import WeightedSum
from quickwood.model.ensemble import Ensemble
from quickwood.predict.scores import predict_raw

pytestmark = pytest.mark.kernels

KINDS = [
    {},
    {"n_outputs": 3},
    {"combiner": "mean", "width": 2, "output_sizes": (2,)},
    {"combiner": "vote", "width": 3, "output_sizes": (3,)},
]


def subject_for(ensemble):
    schema = Schema.numeric(ensemble.n_columns)
    return SimpleNamespace(schema=schema, n_jobs=2, terms=lambda: [(1.0, ensemble)])


def interaction_values(worth, n_columns):
    own = shapley_values(worth, n_columns)
    pairs = np.zeros((len(own), n_columns, n_columns, own.shape[2]))
    for known in worth:
        for i, j in itertools.permutations(set(range(n_columns)) - known, 2):
            gain = worth[known | {i, j}] - worth[known | {i}] - worth[known | {j}] + worth[known]
            pairs[:, i, j] += gain / (2 * (n_columns - 1) * math.comb(n_columns - 2, len(known)))
    pairs[:, range(n_columns), range(n_columns)] = own - pairs.sum(axis=2)
    return pairs


def mixed_worths(predict, rows, background):
    """For each set of columns, the mean prediction with the others from each background row."""
    n_columns, worth = rows.shape[1], {}
    for is_known in itertools.product([False, True], repeat=n_columns):
        mixed = np.where(is_known, rows[:, None], background).reshape(-1, n_columns)
        means = predict(mixed).reshape(len(rows), len(background), -1).mean(axis=1)
        worth[frozenset(np.flatnonzero(is_known).tolist())] = means
    return worth


@given(st.integers(0, 2**32), st.integers(1, 5), st.sampled_from(KINDS))
def test_interaction_values_meet_their_definition(seed, n_columns, kind):
    rng = np.random.default_rng(seed)
    ensemble, rows = random_ensemble(rng, n_columns, **kind), random_rows(rng, 37, n_columns)
    expected = interaction_values(coalition_worths(ensemble, rows), n_columns)
    expected = expected[..., -1] if expected.shape[3] < 3 else expected
    np.testing.assert_allclose(
        table_interactions(subject_for(ensemble), rows), expected, atol=1e-12
    )


@given(st.integers(0, 2**32), st.integers(1, 5), st.sampled_from(KINDS), st.integers(1, 30))
def test_interventional_values_meet_their_definition(seed, n_columns, kind, n_background):
    rng = np.random.default_rng(seed)
    ensemble, rows = random_ensemble(rng, n_columns, **kind), random_rows(rng, 37, n_columns)
    background, subject = random_rows(rng, n_background, n_columns), subject_for(ensemble)
    worth = mixed_worths(lambda mixed: predict_raw(ensemble, mixed), rows, background)
    first = int(kind.get("output_sizes") == (2,))
    np.testing.assert_allclose(
        interventional.interventional_shap(subject, rows, background),
        shapley_values(worth, n_columns)[..., first:],
        atol=1e-12,
    )
    base = interventional.background_expectations(subject, background)
    np.testing.assert_allclose(base, worth[frozenset()][0, first:], atol=1e-12)


@pytest.mark.parametrize("depth", [25, 33, 150])
def test_columns_of_a_long_conjunction_share_equally(depth):
    root = leaf(1.0)
    for column in range(depth):
        root = split(column, 0, leaf(0.0, 2.0**column), root)
    subject, ones = subject_for(Ensemble(tree(root), depth, np.zeros(1))), np.ones((1, depth))
    values = interventional.interventional_shap(subject, np.vstack([ones, -ones]), -ones)
    np.testing.assert_allclose(values[..., 0], [ones[0] / depth, 0 * ones[0]], atol=1e-14)
    # Each known column doubles the chance: the integral of ((1 + t) / 2) ** (depth - 2) / 4.
    pair = (1 - 0.5 ** (depth - 1)) / (4 * (depth - 1))
    pairs = table_interactions(subject, ones)[0]
    np.testing.assert_allclose(pairs[~np.eye(depth, dtype=bool)], pair, atol=1e-14)


def test_many_rows_are_taken_in_turns(monkeypatch):
    rng = np.random.default_rng(0)
    subject = subject_for(random_ensemble(rng, 4, depth=7))
    rows, background = random_rows(rng, 50, 4), random_rows(rng, 30, 4)
    whole = interventional.interventional_shap(subject, rows, background)
    monkeypatch.setattr(interventional, "_MOST_ROWS", 7)
    parts = interventional.interventional_shap(subject, rows, background)
    np.testing.assert_allclose(parts, whole, atol=1e-12)
    assert interventional.interventional_shap(subject, rows[:0], background).shape == (0, 4, 1)
    assert table_interactions(subject, rows[:0]).shape == (0, 4, 4)


X, AMOUNT = shop_table(600, 0)
X["years"] = 0.5 + X["id"] % 3
X["note"] = [f"order {i} was {'late' if a > 2 else 'fine'} they said" for i, a in enumerate(AMOUNT)]
FEW = {"n_estimators": 8, "random_state": 0}


@pytest.mark.parametrize(
    ("model", "y", "raw"),
    [
        (qw.RandomForestRegressor(**FEW), np.c_[AMOUNT, -AMOUNT], lambda m, t: m.predict(t)),
        (qw.RandomForestClassifier(**FEW), X["id"] % 40, lambda m, t: m.predict_proba(t)),
        (
            qw.GradientBoostingRegressor(loss="poisson", exposure_column="years", **FEW),
            np.abs(AMOUNT),
            lambda m, t: np.log(m.predict(t)),
        ),
        (qw.GradientBoostingClassifier(**FEW), AMOUNT > 2, lambda m, t: m.decision_function(t)),
        (
            qw.VotingRegressor([(n, qw.ExtraTreesRegressor(**FEW)) for n in "ab"], weights=[1, 3]),
            AMOUNT,
            lambda m, t: m.predict(t),
        ),
    ],
)
def test_every_kind_of_model_and_column_adds_up(model, y, raw):
    model, rows, background = clone(model).fit(X, y), X[:20], X[20:50]
    pairs = model.shap_interaction_values(rows)
    np.testing.assert_allclose(pairs.sum(axis=2), model.shap_values(rows), atol=1e-10)
    np.testing.assert_allclose(pairs, pairs.swapaxes(1, 2), atol=1e-12)
    gaps = raw(model, rows) - raw(model, background).mean(axis=0)
    values = model.shap_values(rows, background=background)
    np.testing.assert_allclose(values.sum(axis=1), gaps, atol=1e-10)

    sizes = np.abs(pairs).mean(axis=0).reshape(X.shape[1], X.shape[1], -1).sum(axis=2)
    ranked = qw.interactions(model, rows, top=3)
    largest = np.sort(np.triu(sizes, 1), axis=None)[::-1][: len(ranked["strength"])]
    np.testing.assert_allclose(ranked["strength"], 2 * largest)


def test_a_date_or_a_text_is_known_as_a_whole():
    table = X[["day", "note", "size"]]
    model = qw.RandomForestRegressor(**FEW).fit(table, AMOUNT + table["day"].dt.day_of_week)
    assert len(model.schema_.features) == 2

    def predict(numbers):
        picked = {name: table[name].array[numbers[:, i]] for i, name in enumerate(table)}
        return model.predict(pd.DataFrame(picked))

    numbers = np.arange(15)[:, None].repeat(3, axis=1)
    expected = shapley_values(mixed_worths(predict, numbers[:5], numbers[5:]), 3)[..., 0]
    np.testing.assert_allclose(model.shap_values(table[:5], background=table[5:15]), expected)


def test_a_derived_sum_is_not_taken_for_an_interaction():
    rows = np.random.default_rng(0).normal(size=(2000, 4))
    total = rows[:, 0] + rows[:, 1]
    model = qw.GradientBoostingRegressor(n_estimators=100, random_state=1)
    model.fit(np.c_[rows, total], 3 * total + rows[:, 2] * rows[:, 3])
    derived = (WeightedSum((0, 1), 1.0, (0.0, 0.0)),)
    ensemble = dataclasses.replace(model.ensemble_, n_columns=4, derived=derived)
    ranked = ranked_pairs(subject_for(ensemble), rows[:100], 2)
    assert (ranked["first"][0], ranked["second"][0]) == ("x2", "x3")
    assert ranked["strength"][1] < ranked["strength"][0] / 2


def test_a_wide_table_is_ranked_though_its_values_are_refused():
    table = sparse.random(300, 5000, 0.002, "lil", random_state=0)
    table[:, [7, 4000]] = np.random.default_rng(0).integers(2, size=(300, 2))
    table = table.tocsr()
    y = (table[:, 7].multiply(table[:, 4000])).toarray()[:, 0]
    model = qw.DecisionTreeRegressor().fit(table, y)
    ranked = qw.interactions(model, table)
    assert (ranked["first"].tolist(), ranked["second"].tolist()) == (["x7"], ["x4000"])
    with pytest.raises(ValueError, match="fewer rows"):
        model.shap_interaction_values(table)
    with pytest.raises(ValueError, match="background has no rows"):
        model.shap_values(table, background=table[:0])


@pytest.mark.filterwarnings("ignore:All-NaN slice")
def test_the_shap_package_plots_an_explanation():
    shap = pytest.importorskip("shap")
    model = qw.RandomForestClassifier(**FEW).fit(X, np.array(["low", "mid", "high"])[X["id"] % 3])
    for background in (None, X[50:70]):
        explanation = qw.shap_explanation(model, X[:50], background=background)
        totals = explanation.base_values + explanation.values.sum(axis=1)
        np.testing.assert_allclose(totals, model.predict_proba(X[:50]), atol=1e-10)
    mid = explanation[:, :, "mid"]
    shap.plots.waterfall(mid[0], show=False)
    labels = [label.get_text() for label in plt.gcf().axes[0].get_yticklabels()]
    assert f"{X['shop'][0]} = shop" in labels
    shap.plots.scatter(mid[:, "shop"], show=False)
    assert {label.get_text() for label in plt.gca().get_xticklabels()} == set(X["shop"])
    shap.plots.beeswarm(mid, show=False)
    plt.close("all")
