"""The losses over queries and risk sets, against slow and obvious versions."""

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import ndcg_score

from quickwood.objectives import failure_time, joint
from quickwood.objectives.cox import Cox, baseline_hazard
from quickwood.objectives.failure_time import FailureTime
from quickwood.objectives.ranking import LambdaMart, ListSoftmax
from quickwood.selection.ranking_metrics import Ranking

N = 150
NOISES = {"lognormal": stats.norm, "loglogistic": stats.logistic, "weibull": stats.gumbel_l}


def derive(loss, targets, weights, scores, held_out=None, n_threads=1):
    derivatives, out = loss.start(targets, weights, held_out), np.zeros((2, 1, len(scores)))
    derivatives.update(scores[None].copy(), out, n_threads)
    return *out[:, 0], derivatives.mean_loss(held_out is not None, n_threads)


def slopes(function, scores, step=1e-5):
    steps = np.eye(len(scores)) * step
    return np.array([function(scores + one) - function(scores - one) for one in steps]) / (2 * step)


def survival_rows(seed):
    rng = np.random.default_rng(seed)
    times = rng.integers(1, [5, 40, 10**6][seed % 3], N) * 1.0
    return (rng.random(N) < 0.6) * 1.0, times, rng.uniform(0.5, 2, N), rng.normal(size=N)


def efron(events, times, weights, scores):
    total, risks = -(events * weights) @ scores, weights * np.exp(scores)
    for time in np.unique(times[events > 0]):
        tied = (times == time) & (events > 0)
        shares = np.arange(tied.sum()) / tied.sum()
        at_risk = risks[times >= time].sum() - shares * risks[tied].sum()
        total += weights[tied].mean() * np.log(at_risk).sum()
    return total


@pytest.mark.parametrize("seed", range(3))
def test_cox_has_the_slopes_of_efrons_likelihood(seed, monkeypatch):
    monkeypatch.setattr(joint, "BLOCK_ROWS", 20)
    events, times, weights, scores = survival_rows(seed)
    gradient, hessian, value = derive(Cox(context=times), events, weights, scores, n_threads=2)
    expected = efron(events, times, weights, scores) - efron(events, times, weights, 0 * scores)
    assert value == pytest.approx(expected / weights.sum())
    expected = slopes(lambda s: efron(events, times, weights, s), scores)
    np.testing.assert_allclose(gradient * weights, expected, atol=1e-6)
    np.testing.assert_allclose(hessian, gradient + events)


def test_the_baseline_of_equal_risks_is_nelson_and_aalens():
    events, times, _, _ = survival_rows(2)
    found, hazard = baseline_hazard(events, times, np.ones(N), np.zeros(N), 1)
    np.testing.assert_array_equal(found, np.sort(times[events > 0]))
    np.testing.assert_allclose(hazard, np.cumsum([1 / (times >= time).sum() for time in found]))


@pytest.mark.parametrize("name", NOISES)
def test_failure_time_has_the_slopes_of_its_likelihood(name, monkeypatch):
    monkeypatch.setattr(failure_time, "BLOCK_ROWS", 20)
    events, times, weights, scores = survival_rows(1)

    def losses(scores):
        noise = NOISES[name](-scores, 0.7)
        return -np.where(events, noise.logpdf(np.log(times)), noise.logsf(np.log(times)))

    loss, scores = FailureTime(0.7, context=times, distribution=name), 2 * scores - 3
    gradient, hessian, value = derive(loss, events, weights, scores)
    constant = events * (name == "lognormal") * np.log(2 * np.pi) / 2
    assert value == pytest.approx(np.average(losses(scores) - constant, weights=weights))
    above, below = losses(scores + 1e-4), losses(scores - 1e-4)
    np.testing.assert_allclose(gradient, (above - below) / 2e-4, 1e-5, 1e-6)
    assert (hessian >= 0.999 * (above + below - 2 * losses(scores)) / 1e-8 - 1e-4).all()


def ranking_rows(seed):
    rng = np.random.default_rng(seed)
    queries = rng.integers(0, [1, 3, 50][seed % 3], N) * 1.0
    return rng.integers(0, 4, N) * 1.0, queries, rng.normal(size=N)


def unequal_queries(grades, queries):
    every = (np.flatnonzero(queries == query) for query in np.unique(queries))
    return [rows for rows in every if np.ptp(grades[rows])]


@pytest.mark.parametrize("seed", range(3))
def test_lambdas_are_the_sums_over_pairs(seed, monkeypatch):
    monkeypatch.setattr(joint, "BLOCK_ROWS", 20)
    grades, queries, scores = ranking_rows(seed)
    expected, each = np.zeros((2, N)), []
    for rows in unequal_queries(grades, queries):
        rows, discounts = rows[np.argsort(-scores[rows])], 1 / np.log2(np.arange(len(rows)) + 2)
        gains, own, total = 2 ** grades[rows] - 1, scores[rows], 0
        each.append(ndcg_score([gains], [own], k=4))
        gains /= np.sort(gains)[::-1][:4] @ discounts[:4]
        for i, j in zip(*np.nonzero(gains[:, None] > gains), strict=True):
            swap = (gains[i] - gains[j]) * abs(discounts[i] - discounts[j]) * (min(i, j) < 12)
            wrong = 1 / (1 + np.exp(own[i] - own[j]))
            pull = wrong * swap / (0.01 + abs(own[i] - own[j]))
            expected[0, rows[[i, j]]] += -pull, pull
            expected[1, rows[[i, j]]] += pull * (1 - wrong)
            total += 2 * pull
        expected[:, rows] *= np.log2(1 + total) / total
    *found, value = derive(LambdaMart(4, context=queries), grades, np.ones(N), scores, n_threads=2)
    np.testing.assert_allclose(found, expected, 1e-4, 1e-5)
    assert -value == pytest.approx(np.mean(each))


@pytest.mark.parametrize("seed", range(3))
def test_softmax_has_the_slopes_of_its_cross_entropy(seed):
    grades, queries, scores = ranking_rows(seed)
    lists = unequal_queries(grades, queries)

    def total(s):
        return sum(np.logaddexp.reduce(s[r]) - np.average(s[r], weights=grades[r]) for r in lists)

    loss = ListSoftmax(10, context=queries, has_linear_gain=True)
    gradient, _, value = derive(loss, grades, np.ones(N), scores)
    assert value == pytest.approx(total(scores) / len(lists))
    np.testing.assert_allclose(gradient, slopes(total, scores), atol=1e-6)


@pytest.mark.parametrize("kind", [Cox, FailureTime, LambdaMart, ListSoftmax])
def test_held_out_rows_are_a_table_of_their_own(kind):
    targets, context, weights, scores = survival_rows(1)
    held_out, loss = context % 3 == 0, kind(2)
    *found, value = derive(loss.with_context(context), targets, weights, scores, held_out)
    trained, scored = (
        derive(loss.with_context(context[rows]), targets[rows], weights[rows], scores[rows])
        for rows in (~held_out, held_out)
    )
    np.testing.assert_allclose(np.array(found)[:, ~held_out], trained[:2], 1e-5, 1e-7)
    assert not np.array(found)[:, held_out].any()
    assert value == pytest.approx(scored[2])


@pytest.mark.parametrize("seed", range(3))
def test_ndcg_shares_ties_as_scikit_learn_does(seed):
    grades, queries, scores = ranking_rows(seed)
    scores, lists = scores.round(), unequal_queries(grades, queries)
    ranking = Ranking.of(grades, queries, scores, np.ones(N))
    expected = [ndcg_score([2 ** grades[rows] - 1], [scores[rows]], k=5) for rows in lists]
    np.testing.assert_allclose(ranking.each_ndcg(5), expected)
    firsts = [grades[r][scores[r] == scores[r].max()] == grades[r].max() for r in lists]
    assert ranking.best_first() == pytest.approx(np.mean(list(map(np.mean, firsts))))
