"""The saved models in tests/fixtures, which every later release must open.

`python tests/saved_models.py` adds those of `recipes` that have no file, of any version.
It never replaces one.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
from dated_tables import support_tickets
from mixed_tables import members, mixed_table, scores
from sklearn.base import is_classifier

import quickwood as qw
from quickwood.model.files.container import VERSION

FOLDER = Path(__file__).parent / "fixtures"


def rows_to_predict():
    files = [FOLDER / "rows.json", FOLDER / "tickets.json"]
    return pd.concat([pd.DataFrame(json.loads(path.read_text())) for path in files], axis=1)


def recipes():
    """By name: the model, and the task that it is fitted on."""
    import lightgbm
    import xgboost

    small = {"n_estimators": 3, "max_depth": 3}
    tree = qw.DecisionTreeClassifier(max_depth=3)
    forest = qw.RandomForestClassifier(**small)
    return {
        "id3-tree": (
            qw.DecisionTreeClassifier(categorical_split="multiway", max_depth=3),
            "multiclass",
        ),
        "regression-tree": (
            qw.DecisionTreeRegressor(criterion="absolute_error", max_depth=3),
            "regression",
        ),
        "forest": (qw.RandomForestClassifier(**small, oob_score=True), "binary"),
        "quantile-forest": (qw.RandomForestRegressor(**small, quantiles=True), "regression"),
        "monotone-quantile-forest": (
            qw.RandomForestRegressor(**small, quantiles=True, monotonic_cst={"count": 1}),
            "regression",
        ),
        "many-class-forest": (qw.RandomForestClassifier(**small, class_weight={0: 9}), "many"),
        "voting-extra-trees": (qw.ExtraTreesClassifier(**small, aggregation="vote"), "multiclass"),
        "median-extra-trees": (qw.ExtraTreesRegressor(**small, aggregation="median"), "regression"),
        "bagged-trees": (qw.BaggingClassifier(tree, n_estimators=3, max_features=0.7), "binary"),
        "bagged-forests": (
            qw.BaggingRegressor(qw.RandomForestRegressor(**small), n_estimators=2),
            "regression",
        ),
        "samme": (qw.AdaBoostClassifier(n_estimators=4), "multiclass"),
        "adaboost-r2": (qw.AdaBoostRegressor(n_estimators=3), "regression"),
        "binary-booster": (qw.GradientBoostingClassifier(**small, derived_columns=True), "binary"),
        "multiclass-booster": (qw.GradientBoostingClassifier(**small), "multiclass"),
        "poisson-booster": (qw.GradientBoostingRegressor(**small, loss="poisson"), "regression"),
        "exposure-booster": (
            qw.GradientBoostingRegressor(
                **small, loss="poisson", exposure_column="time", offset_column="count"
            ),
            "regression",
        ),
        "quantile-booster": (
            qw.GradientBoostingRegressor(**small, quantiles=[0.1, 0.5, 0.9]),
            "regression",
        ),
        "two-target-booster": (qw.GradientBoostingRegressor(**small, shared_trees=True), "targets"),
        "two-label-booster": (qw.GradientBoostingClassifier(**small), "labels"),
        "text-forest": (qw.RandomForestClassifier(5, max_depth=4), "tickets"),
        "text-booster": (qw.GradientBoostingClassifier(**small), "tickets"),
        "shared-booster": (qw.GradientBoostingClassifier(**small, shared_trees=True), "multiclass"),
        "summing-booster": (qw.GradientBoostingRegressor(learning_rate=0.7, max_depth=2), "slant"),
        "soft-voting": (qw.VotingClassifier(members("Classifier"), voting="soft"), "multiclass"),
        "mean-voting": (qw.VotingRegressor(members("Regressor"), weights=[1, 0, 2]), "regression"),
        "class-stacking": (qw.StackingClassifier(members("Classifier"), cv=2), "binary"),
        "regression-stacking": (qw.StackingRegressor(members("Regressor"), cv=2), "regression"),
        "hard-voting": (
            qw.VotingClassifier(
                [("tree", tree), ("none", "drop"), ("forest", forest)], weights=[1, 5, 2]
            ),
            "multiclass",
        ),
        "tree-stacking": (qw.StackingClassifier([("forest", forest)], tree, cv=2), "multiclass"),
        "sampled-forests": (qw.BaggingClassifier(forest, 2, max_features=0.7), "binary"),
        "boosted-forests": (qw.AdaBoostClassifier(forest, n_estimators=2), "multiclass"),
        "from-xgboost": (xgboost.XGBClassifier(**small, enable_categorical=True), "multiclass"),
        "ranker": (qw.GradientBoostingRanker(**small, min_samples_leaf=5), "ranking"),
        "cox-booster": (qw.GradientBoostingSurvival(**small), "survival"),
        "survival-forest": (qw.RandomSurvivalForest(**small, oob_score=True), "survival"),
        "weibull-booster": (qw.GradientBoostingSurvival(**small, loss="weibull"), "survival"),
        "isolation-forest": (
            qw.IsolationForest(n_estimators=3, max_samples=16, contamination=0.1),
            "binary",
        ),
        "soft-label-booster": (
            qw.GradientBoostingClassifier(**small, loss="cross_entropy"),
            "soft",
        ),
        "any-quantile-booster": (
            qw.GradientBoostingRegressor(**small, quantiles=True),
            "regression",
        ),
        "lookup-booster": (qw.GradientBoostingClassifier(**small, derived_columns=True), "binary"),
        "tuned-booster": (qw.GradientBoostingRegressor(learning_rate=0.7, max_depth=2), "slant"),
        "from-xgboost-margin": (xgboost.XGBClassifier(**small, enable_categorical=True), "binary"),
        "from-lightgbm": (
            lightgbm.LGBMRegressor(**small, objective="poisson", verbose=-1, min_data_per_group=5),
            "regression",
        ),
    }


def add_missing():
    if not (FOLDER / "rows.json").exists():
        mixed_table(12, seed=1)[0].to_json(FOLDER / "rows.json", orient="records")
    if not (FOLDER / "tickets.json").exists():
        tickets = support_tickets(12, seed=1)[0]
        tickets.to_json(FOLDER / "tickets.json", orient="records", date_format="iso")
    for name, (model, task) in recipes().items():
        path = FOLDER / f"v{VERSION}-{name}.qw"
        if any(FOLDER.glob(f"v?-{name}.qw")):
            continue
        X, targets = mixed_table(600 if task == "slant" else 150)
        targets["slant"] = np.sign(X["the length"].fillna(0) - (X["time"] - 1_700_000_500) / 300)
        targets["soft"] = targets["multiclass"] / 2
        targets["ranking"] = np.c_[targets["multiclass"], np.arange(len(X)) % 15]
        targets["survival"] = np.c_[targets["binary"], 1 + np.abs(targets["regression"])]
        targets["targets"] = np.c_[targets["regression"], targets["multiclass"]]
        targets["labels"] = np.c_[targets["binary"], targets["multiclass"] == 1]
        model.set_params(random_state=0)
        if name.startswith("from-"):
            model = qw.convert(model.fit(X, targets[task]))
        elif task == "tickets":
            X, targets = support_tickets(300)
            model.fit(X, targets["multiclass"])
        elif task == "many":
            rows = np.tile(np.arange(len(X)), 2)  # Copies, which the bags record.
            model.fit(X.iloc[rows], np.argsort(np.argsort(targets["regression"]))[rows] // 4)
        else:
            y, has_labels = targets[task], is_classifier(model) and task != "soft"
            model.fit(X, np.array(["low", "mid", "high"])[y] if has_labels else y)
        model.save(path)
        rows = rows_to_predict()
        answers = {"predict": model.predict(rows), "scores": scores(model, rows)}
        if name == "quantile-booster":
            answers["quantiles"] = model.predict_quantiles(rows, model.quantiles)
        expected = {method: np.asarray(found).tolist() for method, found in answers.items()}
        path.with_suffix(".json").write_text(json.dumps(expected) + "\n")
        print(f"Added {path.name}")


if __name__ == "__main__":
    add_missing()
