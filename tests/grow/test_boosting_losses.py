"""One battery for every loss: derivatives against differences, and values against scikit-learn."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import huber, logsumexp, softmax
from sklearn import metrics

from quickwood.data.binning import choose_bins
from quickwood.data.bins import bin_table
from quickwood.grow.boost.loss_rows import make_loss_rows
from quickwood.grow.boost.state import Rules
from quickwood.grow.boost.threaded import ThreadBooster
from quickwood.objectives.log_loss import log_loss
from quickwood.objectives.registry import REGRESSION_LOSSES, row_losses

RNG = np.random.default_rng(0)
N_ROWS = 21
POSITIVE, WEIGHTS = RNG.lognormal(size=N_ROWS), RNG.uniform(1, 2, N_ROWS)


def tweedie(power):
    return lambda y, raw: metrics.mean_tweedie_deviance(y, np.exp(raw), power=power) / 2


def pinball(share):
    return lambda y, raw: metrics.mean_pinball_loss(y, raw, alpha=share)


REGRESSION = {
    ("squared_error", None): lambda y, raw: metrics.mean_squared_error(y, raw) / 2,
    ("absolute_error", None): pinball(0.5),
    ("quantile", 0.9): pinball(0.9),
    ("huber", 0.7): lambda y, raw: huber(0.7, raw - y).mean(),
    ("poisson", None): tweedie(1),
    ("gamma", None): tweedie(2),
    ("tweedie", 1.2): tweedie(1.2),
}


def regression_loss(name, parameter):
    return REGRESSION_LOSSES[name].for_targets(parameter, POSITIVE, WEIGHTS)


LOSSES = [regression_loss(*key) for key in REGRESSION]
LOSSES += [log_loss(n_classes) for n_classes in (2, 3)]
every_loss = pytest.mark.parametrize("loss", LOSSES, ids=lambda loss: f"{loss.name}-{loss.link}")


def targets_of(loss):
    return np.arange(N_ROWS) % max(loss.n_outputs, 2) if not loss.name else POSITIVE


def booster_at(loss, scores, weights=WEIGHTS):
    X = np.zeros((N_ROWS, 1))
    table = bin_table(choose_bins(X, weights, np.zeros(1), np.full(1, 2), 1), [X], 1)
    problem = make_loss_rows(loss, targets_of(loss), weights, None, scores.copy(), 1)
    # Precise gradients are as good as unrounded.
    return ThreadBooster(table, loss, problem._replace(has_wide_weights=True), Rules(), 1)


def derivatives_at(loss, scores):
    """As the compiled engine finds them for the first output."""
    booster = booster_at(loss, scores)
    booster.add_round([0])
    (engine,) = booster._engines
    gradient, hessian, _ = engine.rows.packed.reshape(3, -1)[:, :N_ROWS]
    progress = engine.tree.progress[0]
    return gradient * progress["gradient_quantum"], hessian * progress["hessian_quantum"]


def test_the_battery_has_every_loss():
    assert {name for name, _ in REGRESSION} == set(REGRESSION_LOSSES)


@every_loss
def test_the_rows_losses_make_up_the_mean(loss):
    scores = RNG.normal(size=(loss.n_outputs, N_ROWS))
    found = np.average(row_losses(loss, targets_of(loss), scores.T), weights=WEIGHTS)
    assert found == pytest.approx(booster_at(loss, scores).mean_loss(False))


@every_loss
def test_derivatives_match_differences(loss):
    scores = np.random.default_rng(1).normal(size=(loss.n_outputs, N_ROWS)) * 2
    gradient, hessian = derivatives_at(loss, scores)
    steps = np.eye(scores.size)[:N_ROWS].reshape(N_ROWS, *scores.shape) * 1e-5
    up, down = ([booster_at(loss, scores + s).mean_loss(False) for s in steps * d] for d in (1, -1))
    assert_allclose(gradient, np.subtract(up, down) * WEIGHTS.sum() / 2e-5, atol=1e-6)
    if loss.leaf_quantile:
        expected = WEIGHTS
    elif loss.name == "huber":  # The curvature of the parabola that touches it from above.
        expected = gradient / (scores[0] - POSITIVE)
    else:
        up, down = (derivatives_at(loss, scores + steps.sum(0) * d)[0] for d in (1, -1))
        expected = (up - down) / 2e-5
    assert_allclose(hessian, expected, atol=1e-5)


@pytest.mark.parametrize(("key", "reference"), REGRESSION.items())
def test_values_match_up_to_a_constant(key, reference):
    loss, ones = regression_loss(*key), np.ones(N_ROWS)
    gaps = [
        booster_at(loss, scores, ones).mean_loss(False) - reference(POSITIVE, scores[0])
        for scores in RNG.normal(size=(3, 1, N_ROWS))
    ]
    assert np.ptp(gaps) < 1e-12


@pytest.mark.parametrize("loss", LOSSES[-2:], ids=["two classes", "three classes"])
@pytest.mark.parametrize("spread", [1, 1e4])
def test_log_loss_is_right_at_any_score(loss, spread):
    scores, y = RNG.normal(size=(loss.n_outputs, N_ROWS)) * spread, targets_of(loss)
    every = np.vstack([0 * scores, scores]) if loss.n_outputs == 1 else scores
    expected = np.average(logsumexp(every, 0) - every[y, np.arange(N_ROWS)], weights=WEIGHTS)
    assert booster_at(loss, scores).mean_loss(False) == pytest.approx(expected, 1e-12)
    first = len(every) - loss.n_outputs
    expected = (softmax(every, 0)[first] - (y == first)) * WEIGHTS
    assert_allclose(derivatives_at(loss, scores)[0], expected, atol=1e-9)


@pytest.mark.parametrize("loss", [loss for loss in LOSSES if loss.name != "huber"], ids=repr)
def test_the_first_score_is_the_best_constant(loss):
    best = loss.first_scores(targets_of(loss) * 1.0, WEIGHTS, None)[:, None]
    nudge = np.eye(loss.n_outputs)[:, :1] * 1e-3
    at, up, down = (
        booster_at(loss, np.repeat(best + d * nudge, N_ROWS, 1)).mean_loss(False)
        for d in (0, 1, -1)
    )
    assert at < min(up, down)
