"""Defaults on the real tables that once misled them. `test_real_tables.py` has made-up ones."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV

import quickwood as qw

pytestmark = pytest.mark.parametrize("seed", range(3))


@pytest.fixture
def read(shared_data):
    def table(name):
        X = pd.read_parquet(shared_data / f"{name}.parquet")
        return X, X.pop("target")

    return table


def halves(X, y, seed, n_train):
    order = np.random.default_rng(seed).permutation(len(y))
    X, y = X.iloc[order].reset_index(drop=True), y.to_numpy()[order]
    return X[:n_train], y[:n_train], X[n_train:], y[n_train:]


def loss_of(seed, X, y, new, truth, **given):
    model = qw.GradientBoostingClassifier(random_state=seed).fit(X, y, **given)
    return log_loss(truth, model.predict_proba(new))


def test_copies_of_adult(read, seed):
    X, y, *new = halves(*read("adult"), seed, 20_000)
    single, is_rare = np.arange(len(y)), y == pd.Series(y).value_counts().idxmin()
    for counts in (np.full(len(y), 2), 1 + 2 * is_rare):
        rows = np.random.default_rng(seed).permutation(np.repeat(single, counts))
        weighted = loss_of(seed, X, y, *new, sample_weight=counts / counts.min())
        assert loss_of(seed, X.iloc[rows], y[rows], *new) <= 1.02 * weighted


@pytest.mark.parametrize("is_dated", [False, True])
def test_electricity_in_row_order(read, seed, is_dated):
    X, y = read("electricity")
    if is_dated:
        X["at"] = pd.date_range("1996-05-07", periods=len(X), freq="30min")
    end = len(y) * 3 // 4
    # A random split scores 1.82 here, and the latest rows as `X_val` 0.73.
    assert loss_of(seed, X[:end], y[:end], X[end:], y[end:]) <= 0.73


def test_a_search_over_claims_with_exposure_finds_the_better_model(read, seed):
    X, y, *_ = halves(*read("fremtpl2_freq"), seed, 100_000)
    model = qw.GradientBoostingRegressor(
        loss="poisson", exposure_column="Exposure", max_leaf_nodes=4, random_state=seed
    )
    search = GridSearchCV(model, {"n_estimators": [1, 100]}, cv=3).fit(X, y)
    assert search.best_params_ == {"n_estimators": 100}
    assert search.predict(X).sum() == pytest.approx(y.sum(), rel=0.01)


@pytest.mark.parametrize("name", ["bike_sharing", "california_housing", "kc_house"])
def test_two_quantiles_cover_what_they_say(read, seed, name):
    X, y, new, truth = halves(*read(name), seed, 13_000)
    model = qw.GradientBoostingRegressor(loss="quantile", random_state=seed)
    low, high = (model.set_params(quantile=q).fit(X, y).predict(new) for q in (0.05, 0.95))
    assert 0.88 <= np.mean((low <= truth) & (truth <= high)) <= 0.92


def test_29_rows_of_higgs_are_no_worse_than_a_constant(read, seed):
    X, y, new, truth = halves(*read("higgs_7k"), seed, 29)
    shares = np.unique(y, return_counts=True)[1] / len(y)
    constant = log_loss(truth, np.tile(shares, (len(truth), 1)))
    assert loss_of(seed, X, y, new, truth) <= 1.05 * constant
