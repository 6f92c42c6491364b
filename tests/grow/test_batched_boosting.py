"""Trees grown in batches, from blocks of rows, are those of the threaded engine."""

import numpy as np
import pytest

import quickwood as qw
from quickwood.grow.boost import batched, planner
from quickwood.grow.boost.blocks import BlockRows, make_block
from quickwood.grow.boost.problem import Problem


def in_blocks(lookahead):
    def make_booster(table, loss, objective, rules, n_threads):
        n_rows, blocks = table.n_rows, []
        for start, stop in ((0, 13), (13, n_rows // 3), (n_rows // 3, n_rows)):
            bins = table._replace(
                n_rows=stop - start,
                by_row=table.by_row.reshape(n_rows, -1)[start:stop].flatten(),
                by_column=table.by_column.reshape(-1, n_rows)[:, start:stop].flatten(),
            )
            own = objective._replace(
                targets=objective.targets[start:stop],
                weights=objective.weights[start:stop],
                held_out=objective.held_out[start:stop],
                scores=objective.scores[:, start:stop].copy(),
                log_totals=objective.log_totals.copy(),
                first_row=start,
            )
            blocks.append(make_block(bins, own, rules))
        rows = BlockRows(blocks, rules, 2)
        return batched.BatchedBooster(rows, table.columns, objective, rules, lookahead)

    return make_booster


def table(n_rows):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, 6))
    X[:, 5] = rng.integers(20, size=n_rows)
    y = X[:, 0] * X[:, 1] + np.sin(X[:, 5]) + X[:, 2] + rng.normal(size=n_rows) / 3
    X[rng.random(n_rows) < 0.1, 1] = np.nan
    return X, y, rng.uniform(0.5, 3, n_rows)


CASES = {
    "plain": {},
    "classes": {"n_classes": 3, "early_stopping": True},
    "sampled": {"n_classes": 2, "subsample": 0.6, "max_features": 0.5, "is_weighted": True},
    "by depth": {"max_depth": 5, "colsample_bytree": 0.7},
    "constrained": {"monotonic_cst": [0, 0, 1, 0, 0, 0], "interaction_cst": "pairwise"},
    "outlier": {"outlier": 1e9, "is_weighted": True},
    "no pool": {"pool_bytes": 0, "max_leaf_nodes": 9},
}


def fit(monkeypatch, n_classes=0, is_weighted=False, outlier=0, pool_bytes=1 << 28, **settings):
    monkeypatch.setattr(planner, "_POOL_BYTES", pool_bytes)
    X, y, weights = table(20_000)
    y[7] += outlier
    family = qw.GradientBoostingClassifier if n_classes else qw.GradientBoostingRegressor
    model = family(n_estimators=5, categorical_features=[5], random_state=1, n_jobs=1, **settings)
    y = np.digitize(y, [0, 1][: n_classes - 1]) if n_classes else y
    return model.fit(X, y, weights if is_weighted else None)


@pytest.mark.parametrize("lookahead", [0.01, 1.0])
@pytest.mark.parametrize("case", CASES)
def test_batches_change_nothing(monkeypatch, case, lookahead):
    expected, setup = fit(monkeypatch, **CASES[case]), Problem.booster

    def booster(problem, kind, *arguments):
        return setup(problem, in_blocks(lookahead), *arguments)

    monkeypatch.setattr(Problem, "booster", booster)
    found = fit(monkeypatch, **CASES[case])
    np.testing.assert_equal(tuple(found.ensemble_.trees), tuple(expected.ensemble_.trees))
    np.testing.assert_allclose(found.validation_score_, expected.validation_score_, rtol=1e-12)
