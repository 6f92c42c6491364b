"""How a fit's CPU time and memory grow with the table: `python -m benchmarks.growth` (Linux)."""

import itertools
import time
from string import ascii_lowercase

import numpy as np
import pandas as pd
from sklearn.base import clone

import quickwood as qw
from benchmarks.measure import measure

BASE = {"rows": 20_000, "columns": 10, "classes": 3, "categories": 100}
FIXED = {"n_jobs": 1, "random_state": 0}
PLAIN = {"n_estimators": 20, **FIXED}
FEATURE_ROWS = 5_000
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


def numbers(rows):
    X = table(rows, 10, 3, 100)[0]
    return X, X["x0"] + X["x1"] * X["x2"] + np.random.default_rng(1).normal(size=rows)


def queries(rows, query_rows):
    X, y = numbers(rows)
    return X.assign(query=np.arange(rows) // query_rows), pd.qcut(y, 5, False)


def outcomes(rows, times=None):
    X, y = numbers(rows)
    days = 1 + y.rank() * (times or rows) // rows
    return X, pd.DataFrame({"event": X["x3"] < 0.5, "days": days})


def targets(rows, targets):
    X, y = numbers(rows)
    return X, y.to_numpy()[:, None] + np.random.default_rng(2).normal(size=(rows, targets))


def labels(rows, labels):
    X, Y = targets(rows, labels)
    return X, Y > 0


def soft_labels(rows):
    X, y = numbers(rows)
    return X, y.rank(pct=True)


def claims(rows):
    X, y = numbers(rows)
    return X.assign(years=np.exp(X["x3"] / 2)), np.exp(y / 2).round()


def classes(rows, classes):
    return table(rows, 10, classes, 100)


def dates(rows, dates):
    X, y = numbers(rows)
    seconds = np.random.default_rng(2).integers(10**8, size=(dates, rows))
    return X.assign(**{f"at{i}": one.astype("M8[s]") for i, one in enumerate(seconds)}), y


def texts(rows, words):
    X, y = numbers(rows)
    drawn = np.random.default_rng(2).zipf(1.3, (rows, words)) % 26**3
    vocabulary = np.array(["".join(one) for one in itertools.product(ascii_lowercase, repeat=3)])
    return X.assign(note=list(map(" ".join, vocabulary[drawn]))), y + (drawn[:, 0] == 1)


def regressor(**options):
    return qw.GradientBoostingRegressor(**PLAIN | options)


def classifier(**options):
    return qw.GradientBoostingClassifier(**PLAIN | options)


RANKER = qw.GradientBoostingRanker(query_column="query", **PLAIN)
SURVIVAL_FOREST = qw.RandomSurvivalForest(n_estimators=10, **FIXED)
# By name: the model, its table, and a size other than the rows that its cost may follow.
FEATURES = {
    "Ranker": (RANKER, queries, {"query_rows": 100}),
    "Ranker, softmax": (clone(RANKER).set_params(loss="softmax"), queries, {"query_rows": 100}),
    "Cox booster": (qw.GradientBoostingSurvival(**PLAIN), outcomes, {"times": 500}),
    "Weibull booster": (qw.GradientBoostingSurvival(loss="weibull", **PLAIN), outcomes, {}),
    "Survival forest": (SURVIVAL_FOREST, outcomes, {"times": 500}),
    "Isolation forest": (qw.IsolationForest(contamination=0.01, **FIXED), numbers, {}),
    "Booster's quantiles": (regressor(quantiles=True), numbers, {}),
    "Forest's quantiles": (qw.RandomForestRegressor(10, quantiles=True, **FIXED), numbers, {}),
    "Several targets": (regressor(), targets, {"targets": 3}),
    "Several targets, shared trees": (regressor(shared_trees=True), targets, {"targets": 3}),
    "Several labels": (classifier(), labels, {"labels": 3}),
    "Soft labels": (classifier(loss="cross_entropy"), soft_labels, {}),
    "Exposure": (regressor(loss="poisson", exposure_column="years"), claims, {}),
    "Many classes, shared trees": (classifier(shared_trees=True), classes, {"classes": 30}),
    "Many classes, forest": (MODELS["Random forest"], classes, {"classes": 40}),
    "Dates": (regressor(), dates, {"dates": 2}),
    "Text": (regressor(), texts, {"words": 10}),
    "Default booster": (regressor(n_estimators="auto"), numbers, {}),
    "Default booster, latest rows": (
        regressor(n_estimators="auto", validation="latest"),
        numbers,
        {},
    ),
    "Default booster, best effort": (regressor(n_estimators="auto", effort="best"), numbers, {}),
}


def cost(model, X, y):
    """The least CPU seconds, and peak megabytes beyond the table, of up to three fits."""

    def fit():
        started = time.process_time()
        clone(model).fit(X, y)
        return time.process_time() - started

    costs = []
    while len(costs) < 3 and sum(seconds for seconds, _ in costs) < 1:
        measured = measure(fit, budget=0)
        costs.append((measured.result, measured.peak_bytes / 2**20))
    return np.min(costs, axis=0)


def cells(model, base, *larger):
    """The cost on the first table, and how many times that each of the others costs."""
    first = cost(model, *base)
    ratios = ["{:.1f}x, {:.1f}x".format(*cost(model, *pair) / first) for pair in larger]
    return [f"{first[0] * 1000:,.0f} ms, {first[1]:.1f} MB", *ratios]


def show(*row):
    print("|", " | ".join(row), "|", flush=True)


def main():
    tables = [table(**BASE), *(table(**BASE | {name: 10 * BASE[name]}) for name in BASE)]
    show("Model", "Base", *(f"10x {name}" for name in BASE))
    print("|---" * 6 + "|")
    for name, model in MODELS.items():
        show(name, *cells(model, *tables))
    print()
    show("Feature", "Base", "10x rows", "Other size", "10x that")
    print("|---" * 5 + "|")
    for name, (model, make, other) in FEATURES.items():
        tables = [make(FEATURE_ROWS, **other), make(10 * FEATURE_ROWS, **other)]
        tables += [make(FEATURE_ROWS, **{key: 10 * size}) for key, size in other.items()]
        base, more_rows, *more = cells(model, *tables)
        sizes = [f"{size} {key.replace('_', ' ')}" for key, size in other.items()]
        show(name, base, more_rows, "".join(sizes), "".join(more))


if __name__ == "__main__":
    main()
