"""Defaults on tables as people have them: with repeats, time order, heavy tails or few rows."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn.metrics import log_loss, mean_pinball_loss

import quickwood as qw
from quickwood.selection import trials

SEEDS = pytest.mark.parametrize("seed", range(3))


def classifier(seed, **options):
    return qw.GradientBoostingClassifier(random_state=seed, **options)


def regressor(seed, **options):
    return qw.GradientBoostingRegressor(random_state=seed, **options)


def noisy_classes(rng, n_rows):
    X = rng.normal(size=(n_rows, 5))
    return X, rng.random(n_rows) < expit(X[:, 0] + X[:, 1] * X[:, 2] - 1.5)


@SEEDS
def test_repeated_rows_are_fitted_as_single_ones(seed):
    rng = np.random.default_rng(seed)
    (X, y), (new, truth) = noisy_classes(rng, 1500), noisy_classes(rng, 5000)

    def loss(rows, weights=None):
        model = classifier(seed).fit(X[rows], y[rows], weights)
        return log_loss(truth, model.predict_proba(new))

    single = np.arange(1500)
    assert loss(np.tile(single, 5)) == pytest.approx(loss(single), rel=0.02)
    # An oversampled class still weighs more, as was meant.
    oversampled = rng.permutation(np.repeat(single, 1 + 3 * y))
    assert loss(oversampled) == pytest.approx(loss(single, 1 + 3 * y), rel=0.02)


def wandering(seed, n_rows=4000):
    """Columns and a target that wander, so that a row's neighbours give its target away."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(n_rows, 3)).cumsum(axis=0), columns=list("abc"))
    frame["x"] = rng.normal(size=n_rows)
    mood = np.convolve(rng.normal(size=n_rows), np.ones(60) / 60**0.5, "same")
    return frame, frame["x"] + 2 * mood > 0


@SEEDS
@pytest.mark.parametrize("is_dated", [False, True])
def test_rows_in_time_order_are_validated_on_later_ones(seed, is_dated):
    X, y = wandering(seed)
    X = X.assign(at=pd.date_range("2020-01-01", periods=len(X), freq="h")) if is_dated else X
    model, fooled = (
        classifier(seed, validation=v).fit(X[:3000], y[:3000]) for v in ("auto", "random")
    )
    assert (model.params_["validation"], fooled.params_["validation"]) == ("latest", "random")
    assert ("'at'" if is_dated else "neighbouring rows") in model.params_["validated_on"]
    loss, other = (log_loss(y[3000:], one.predict_proba(X[3000:])) for one in (model, fooled))
    constant = log_loss(y[3000:], np.full(1000, y[:3000].mean()))
    assert loss < min(1.1 * constant, other) and loss < -1.4 * model.validation_score_.max()


@pytest.mark.parametrize("options", [{}, {"n_estimators": 200, "early_stopping": True}])
def test_the_newest_rows_are_trained_on(options):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.normal(size=2000), "is_new": np.arange(2000) >= 1900})
    X["day"] = pd.date_range("2020-01-01", periods=2000)
    y = X["x"] + 10 * X["is_new"] + rng.normal(size=2000) / 10
    model = regressor(0, **options).fit(X, y)
    assert model.params_["validation"] == "latest"
    assert np.mean(model.predict(X[1900:]) - y[1900:]) == pytest.approx(0, abs=1.5)


@SEEDS
def test_a_trend_is_followed_a_little_way_and_no_further(seed, tmp_path):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"day": pd.date_range("2020-01-01", periods=3000), "x": rng.normal(size=3000)})
    y = np.arange(3000) / 100 + X["x"] + rng.normal(size=3000) / 5
    model, later = regressor(seed).fit(X[:1000], y[:1000]), X.assign(x=0.0)
    last, soon, far = (model.predict(later[at : at + 28]).mean() for at in (972, 1200, 2900))
    assert last + 0.3 < soon < y[1200] and far == pytest.approx(soon, abs=0.3)
    assert model.predict(X[:1000]).sum() == pytest.approx(y[:1000].sum())
    model.save(tmp_path / "model.qw")
    added = qw.load(tmp_path / "model.qw").shap_values(later[::100]).sum(axis=1)
    assert_allclose(added + model.expected_value_, model.predict(later[::100]))


@SEEDS
def test_stacking_keeps_copies_together_and_looks_forward(seed):
    rng = np.random.default_rng(seed)
    rows = rng.permutation(np.tile(np.arange(300), 3))
    X, y = rng.normal(size=(300, 4))[rows], rng.normal(size=300)[rows]
    members = [("tree", qw.DecisionTreeRegressor(random_state=0))]
    assert abs(qw.StackingRegressor(members).fit(X, y).final_estimator_.coef_[0]) < 0.2
    X, y = wandering(seed)
    weights = [
        qw.StackingRegressor(members, validation=v, cv=cv).fit(X, y * 1.0).final_estimator_.coef_[0]
        for v, cv in (("auto", None), ("random", [(np.arange(4000), np.arange(4000))]))
    ]
    assert weights[0] < 0.3 < 0.9 < weights[1]


@SEEDS
@pytest.mark.parametrize("loss", ["squared_error", "poisson", "gamma", "stacking"])
def test_huge_claims_keep_their_total(seed, loss):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(1500, 4))
    typical = 1000 + 150 * X[:, 0]
    y, is_huge = typical + rng.normal(size=1500) * 30, np.arange(1500) % 500 == 7
    y[is_huge] = 2e6
    for fourth in (X[:, 3].copy(), is_huge):
        X[:, 3] = fourth
        model = (
            regressor(seed, loss=loss)
            if loss != "stacking"
            else qw.StackingRegressor(random_state=0)
        )
        predicted = model.fit(X, y).predict(X)
        assert predicted.sum() == pytest.approx(y.sum(), rel=0.01)
        assert np.median(np.abs(predicted - typical)) < 60
    assert model.predict(X[is_huge] * [1, 0, 0, 1]) == pytest.approx(2e6, rel=0.2)


@SEEDS
@pytest.mark.parametrize("loss", ["squared_error", "poisson", "gamma", "tweedie"])
@pytest.mark.parametrize("n_estimators", ["auto", 50])
def test_means_keep_their_totals_on_heavy_tails(seed, loss, n_estimators):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(2000, 4))
    y, weights = np.exp(X[:, 0] / 2) * (1 + rng.pareto(1.1, 2000)), rng.uniform(0.5, 2, 2000)
    model = regressor(seed, loss=loss, n_estimators=n_estimators).fit(X, y, weights)
    assert weights @ model.predict(X) == pytest.approx(weights @ y, rel=0.01)


def test_quantiles_cover_what_they_say():
    covered = []
    for seed in range(3):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(12_000, 6))
        y = 3 * np.sin(2 * X[:, :3]).sum(axis=1) + rng.normal(size=12_000) * np.exp(X[:, 3] / 3)
        models = [
            regressor(seed, loss="quantile", quantile=q).fit(X[:3000], y[:3000])
            for q in (0.05, 0.95)
        ]
        (low, high), new = (model.predict(X[3000:]) for model in models), y[3000:]
        covered.append(np.mean((low <= new) & (new <= high)))
        plain = high - models[1].params_["score_shift"]
        assert mean_pinball_loss(new, high, alpha=0.95) <= mean_pinball_loss(new, plain, alpha=0.95)
    # One calibration on 3,000 rows is off by about 0.006 by chance.
    assert 0.88 <= np.mean(covered) <= 0.92 and np.ptp(covered) < 0.03


def test_a_loss_that_ignores_a_shift_starts_from_zero():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(500, 3))
    days = rng.exponential(1000 * np.exp(-X[:, 0]))

    def cox(days, raw):
        order = np.argsort(days)
        risk = np.exp(raw[order])
        expected = np.empty(len(days))
        expected[order] = risk * np.cumsum(1 / np.cumsum(risk[::-1])[::-1])
        return expected - 1, expected

    for options in ({}, {"n_estimators": 30}):
        model = regressor(0, loss=cox, **options).fit(X, days)
        assert model.ensemble_.base_score == 0
        assert np.corrcoef(model.predict(X), X[:, 0])[0, 1] > 0.8


@pytest.mark.parametrize("n_rows", [600, 6000])
def test_trials_are_compared_at_their_best_rounds(n_rows, monkeypatch):
    compared, choose = [], trials.Search._members

    def spy(search, count):
        for trial in search._trials:
            compared.append((-search._losses(trial.raw()).mean(), trial.score))
        return choose(search, count)

    monkeypatch.setattr(trials.Search, "_members", spy)
    classifier(0).fit(*noisy_classes(np.random.default_rng(0), n_rows))
    assert len(compared) > 1
    assert_allclose(*zip(*compared, strict=True))


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.integers(0, 2**32 - 1),
    st.sampled_from([5, 9, 15, 29, 60, 200, 1000, 5000]),
    st.sampled_from(["log_loss", "rare", "squared_error", "poisson", "gamma", "tweedie"]),
    st.sampled_from([0.0, 0.3, 1.0]),
    st.sampled_from([1, 1, 2, 5]),
    st.booleans(),
    st.booleans(),
)
def test_a_default_is_never_clearly_worse_than_a_constant(
    seed, n_rows, task, strength, n_copies, drifts, has_heavy_tail
):
    rng, n_new = np.random.default_rng(seed), 2000
    X = rng.normal(size=(n_rows + n_new, 5))
    signal = strength * X[:, 0]
    if drifts:  # A level that wanders, and a column that tells when a row is from.
        slow = np.convolve(rng.normal(size=len(X) + 29), np.ones(30) / 30**0.5, "valid")
        X[:, 1], signal = np.arange(len(X)), signal + slow * (n_rows >= 200)
    if task in ("log_loss", "rare"):
        y = rng.random(len(X)) < expit(signal - 4 * (task == "rare"))
        y[:2], model = [False, True], classifier(seed)
    else:
        noise = 1 + rng.pareto(2.5, len(X)) if has_heavy_tail else rng.gamma(4, 0.25, len(X))
        y, model = np.exp(signal / 2) * noise, regressor(seed, loss=task)
    rows = np.repeat(np.arange(n_rows), n_copies)
    model.fit(X[rows], y[rows])
    new, truth, constant = X[n_rows:], y[n_rows:], np.full(n_new, y[rows].mean())
    if task in ("log_loss", "rare"):
        losses = [log_loss(truth, p, labels=[0, 1]) for p in (model.predict_proba(new), constant)]
    else:
        assert model.predict(X[rows]).sum() == pytest.approx(y[rows].sum(), rel=0.01)
        losses = [np.mean((truth - p) ** 2) ** 0.5 for p in (model.predict(new), constant)]
    assert losses[0] <= losses[1] * (1.05 if n_rows >= 1000 else 1.15)


def test_a_score_is_not_taken_on_a_span_of_time_that_holds_one_class():
    X = np.random.default_rng(0).normal(size=(600, 3))
    y = X[:, 0] > 0.5
    y[380:520] = False
    model = qw.GradientBoostingClassifier(scoring="roc_auc", validation="latest", random_state=0)
    assert model.fit(X, y).score(X[:380], y[:380]) > 0.85
