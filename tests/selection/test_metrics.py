import numpy as np
import pytest
from hypothesis import given, strategies as st
from sklearn import metrics

import quickwood as qw
from quickwood.selection.metrics import LOG_LOSS, Decision, Scorecard, leading_metric


@given(st.integers(0, 1000), st.sampled_from([2, 3]))
def test_class_scores_match_scikit_learn(seed, n_classes):
    random = np.random.default_rng(seed)
    y, weights = random.permutation(20) % n_classes, random.uniform(size=20)
    shares = random.multinomial(5, random.dirichlet([9] * n_classes), 20) / 5
    weighted, is_pair = {"sample_weight": weights}, n_classes == 2
    card = Scorecard(LOG_LOSS, n_classes, Decision(1 if is_pair else None))
    f1 = metrics.f1_score(y, shares.argmax(1), average="binary" if is_pair else "macro", **weighted)
    claimed = shares[:, 1] if is_pair else shares
    assert card.scores(y, shares, weights) == pytest.approx(
        {
            "log_loss": metrics.log_loss(y, shares, **weighted),
            "brier": metrics.brier_score_loss(y, claimed, **weighted),
            "accuracy": metrics.accuracy_score(y, shares.argmax(1), **weighted),
            "f1" if is_pair else "macro_f1": f1,
            "auc": metrics.roc_auc_score(y, claimed, multi_class="ovr", **weighted),
        }
    )


def booster(**parameters):
    return qw.GradientBoostingRegressor(**parameters)


@pytest.mark.parametrize(
    ("model", "name", "oracle", "options"),
    [
        (booster(), "rmse", metrics.root_mean_squared_error, {}),
        (booster(loss="huber"), "mae", metrics.mean_absolute_error, {}),
        (
            booster(loss="quantile", quantile=0.9),
            "pinball_loss",
            metrics.mean_pinball_loss,
            {"alpha": 0.9},
        ),
        (booster(loss="gamma"), "gamma_deviance", metrics.mean_gamma_deviance, {}),
        (
            booster(loss="tweedie", tweedie_power=1.2),
            "tweedie_deviance",
            metrics.mean_tweedie_deviance,
            {"power": 1.2},
        ),
        (
            qw.RandomForestRegressor(criterion="poisson"),
            "poisson_deviance",
            metrics.mean_poisson_deviance,
            {},
        ),
        (
            qw.BaggingRegressor(booster(loss="poisson")),
            "poisson_deviance",
            metrics.mean_poisson_deviance,
            {},
        ),
    ],
)
def test_the_loss_decides_the_leading_score(model, name, oracle, options):
    y, predicted, weights = np.random.default_rng(0).gamma(2, size=(3, 50))
    y[:5] *= name == "gamma_deviance"
    card = Scorecard(leading_metric(model, []))
    scores = card.scores(y, predicted, weights)
    assert next(iter(scores)) == name
    assert scores[name] == pytest.approx(oracle(y, predicted, sample_weight=weights, **options))
    if "r2" in scores:
        assert scores["r2"] == pytest.approx(metrics.r2_score(y, predicted, sample_weight=weights))
    best = card.constant(y, weights)
    others = [card.baseline(y, weights, best * factor)[name] for factor in (0.9, 1.1)]
    assert card.baseline(y, weights)[name] < min(others)


def test_a_deviance_of_targets_outside_its_domain_is_missing():
    card, y = Scorecard(leading_metric(booster(loss="poisson"), [])), np.array([-1.0, 2.0])
    scores = card.scores(y, np.ones(2), np.ones(2))
    assert np.isnan(scores["poisson_deviance"]) and scores["mae"] == 1.5
