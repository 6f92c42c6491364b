"""Every estimator, by family and task. Nothing is imported until a class is asked for."""

from typing import Any

import quickwood

# The families' names are those of the command line, and the tasks' those of model/tasks.py.
ESTIMATORS = {
    ("boosting", "classification"): "GradientBoostingClassifier",
    ("boosting", "regression"): "GradientBoostingRegressor",
    ("boosting", "ranking"): "GradientBoostingRanker",
    ("boosting", "survival"): "GradientBoostingSurvival",
    ("forest", "classification"): "RandomForestClassifier",
    ("forest", "regression"): "RandomForestRegressor",
    ("forest", "survival"): "RandomSurvivalForest",
    ("tree", "classification"): "DecisionTreeClassifier",
    ("tree", "regression"): "DecisionTreeRegressor",
    ("extra-trees", "classification"): "ExtraTreesClassifier",
    ("extra-trees", "regression"): "ExtraTreesRegressor",
    ("bagging", "classification"): "BaggingClassifier",
    ("bagging", "regression"): "BaggingRegressor",
    ("adaboost", "classification"): "AdaBoostClassifier",
    ("adaboost", "regression"): "AdaBoostRegressor",
    ("voting", "classification"): "VotingClassifier",
    ("voting", "regression"): "VotingRegressor",
    ("stacking", "classification"): "StackingClassifier",
    ("stacking", "regression"): "StackingRegressor",
    ("isolation", "anomaly"): "IsolationForest",
}
FAMILIES = list(dict.fromkeys(family for family, _ in ESTIMATORS))


def estimator_class(family: str, task: str) -> Any:
    """The family's estimator for the task."""
    if (family, task) not in ESTIMATORS:
        raise ValueError(f"There is no {family} model for {task}")
    return getattr(quickwood, ESTIMATORS[family, task])


def class_named(name: str) -> Any:
    """The estimator of this name, or None."""
    return getattr(quickwood, name) if name in ESTIMATORS.values() else None


def is_registered(estimator: Any) -> bool:
    """Whether it is one of ours, and not of a subclass, which may behave in any way."""
    return class_named(type(estimator).__name__) is type(estimator)
