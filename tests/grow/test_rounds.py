"""Rounds that the engine grows many to a call, against the same rounds one at a time."""

import numpy as np
import pytest
from numpy.testing import assert_equal

from quickwood import GradientBoostingRegressor
from quickwood.grow.boost import allocation
from quickwood.grow.boost.booster import Booster, score_by_loss
from quickwood.grow.boost.extension import Extension
from quickwood.grow.boost.kinds import booster_kind
from quickwood.grow.boost.problem import Problem
from quickwood.grow.boost.rounds import Run, Stopping, boost
from quickwood.grow.boost.state import Rules
from quickwood.grow.boost.threaded import ThreadBooster
from quickwood.objectives.log_loss import log_loss

pytestmark = pytest.mark.kernels
N_ROWS = 5000


def boosted(n_classes, shares_trees, stopping, n_threads=1):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(N_ROWS, 6))
    X[:, 0] = rng.integers(7, size=N_ROWS)
    y = (X[:, 0] + (X[:, 1] + rng.normal(size=N_ROWS) > 0)) % n_classes
    loss, levels = log_loss(n_classes), np.array([7, 0, 0, 0, 0, 0])
    problem = Problem([X], levels, y, rng.random(N_ROWS) + 0.5, loss, 255, 1)
    booster = problem.booster(
        booster_kind(loss, shares_trees), problem.features(Extension()),
        Rules(learning_rate=0.4, max_leaves=9), 0.8, rng.random(N_ROWS) < 0.2,
        np.zeros((loss.n_outputs, N_ROWS)), n_threads,
    )  # fmt: skip
    run = Run(booster, 1 if shares_trees else loss.n_outputs, 0, score_by_loss, keeps_scores=True)
    best = boost([run], stopping, n_threads)
    assert run.n_rounds == best + stopping.patience
    assert sum(kept is not None for kept in run.history.kept) == 2
    return best, run.history[:3], run.held_out_scores(0), run.held_out_scores(best)


@pytest.mark.parametrize(("n_classes", "shares_trees"), [(2, False), (3, False), (11, True)])
def test_turns_journals_and_later_threads_change_nothing(n_classes, shares_trees, monkeypatch):
    stopping, looks = Stopping(500, patience=7), iter(range(10_000))
    widening = Stopping(500, patience=7, later_threads=lambda: min(next(looks), 3))
    found = [boosted(n_classes, shares_trees, one) for one in (stopping, widening)]
    monkeypatch.setattr(allocation, "_MOST_ROUNDS", 2)
    found.append(boosted(n_classes, shares_trees, stopping, 2))
    monkeypatch.setattr(ThreadBooster, "add_rounds", Booster.add_rounds)
    expected = boosted(n_classes, shares_trees, stopping)
    assert expected[0] > 3
    for one in found:
        assert_equal(one, expected)


@pytest.mark.parametrize("subsample", [1.0, 0.7])
def test_a_long_table_gets_each_step_once(subsample):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100_001, 3))
    y = np.sin(3 * X[:, 0]) + X[:, 1] * X[:, 2]
    model = GradientBoostingRegressor(
        n_estimators=3, subsample=subsample, early_stopping=True, n_jobs=1, random_state=0
    ).fit(X, y, X_val=X[:100], y_val=y[:100])
    assert model.train_score_[-1] == pytest.approx(-np.mean((model.predict(X) - y) ** 2) / 2)
