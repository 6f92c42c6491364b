"""How a fit's CPU time and memory grow with the table: `python -m benchmarks.growth` (Linux)."""

import time

import numpy as np
import pandas as pd
from sklearn.base import clone

import quickwood as qw
from benchmarks.measure import measure

BASE = {"rows": 20_000, "columns": 10, "classes": 3, "categories": 100}
FIXED = {"n_jobs": 1, "random_state": 0}
MODELS = {
    "Tree": qw.DecisionTreeClassifier(),
    "Random forest": qw.RandomForestClassifier(10, **FIXED),
    "Extra trees": qw.ExtraTreesClassifier(10, **FIXED),
    "Bagging": qw.BaggingClassifier(n_estimators=3, **FIXED),
    "AdaBoost": qw.AdaBoostClassifier(n_estimators=10),
    "Boosting": qw.GradientBoostingClassifier(n_estimators=20, **FIXED),
    "Boosting, derived columns": qw.GradientBoostingClassifier(
        n_estimators=20, derived_columns=True, **FIXED
    ),
}


def table(rows, columns, classes, categories):
    rng = np.random.default_rng(0)
    X, level = (
        pd.DataFrame(rng.normal(size=(rows, columns - 1))),
        rng.integers(categories, size=rows),
    )
    score = X[0] + X[1] * X[2] + rng.normal(size=categories)[level] + rng.normal(size=rows)
    return X.add_prefix("x").assign(level=pd.Categorical(level)), pd.qcut(score, classes, False)


def cost(model, X, y):
    """CPU seconds, and peak megabytes beyond the table."""

    def fit():
        started = time.process_time()
        clone(model).fit(X, y)
        return time.process_time() - started

    measured = measure(fit, budget=0)
    return measured.result, measured.peak_bytes / 2**20


def main():
    tables = [table(**BASE), *(table(**BASE | {name: 10 * BASE[name]}) for name in BASE)]
    print("| Model | Base |", " | ".join(f"10x {name}" for name in BASE), "|\n" + "|---" * 6 + "|")
    for name, model in MODELS.items():
        base, *larger = (np.min([cost(model, *pair) for _ in range(3)], axis=0) for pair in tables)
        ratios = ["{:.1f}x, {:.1f}x".format(*costs / base) for costs in larger]
        print(f"| {name} | {base[0] * 1000:.0f} ms, {base[1]:.1f} MB |", " | ".join(ratios), "|")


if __name__ == "__main__":
    main()
