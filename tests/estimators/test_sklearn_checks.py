import inspect

import pytest
from sklearn import ensemble, tree
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.utils.estimator_checks import parametrize_with_checks

import quickwood as qw


def members(kind):
    forest = getattr(qw, f"RandomForest{kind}")(15, random_state=0)
    return [("tree", getattr(qw, f"DecisionTree{kind}")(random_state=0)), ("forest", forest)]


ESTIMATORS = [
    *(
        model
        for kind in ("Classifier", "Regressor")
        for model in (
            getattr(qw, f"DecisionTree{kind}")(),
            getattr(qw, f"RandomForest{kind}")(10),
            getattr(qw, f"ExtraTrees{kind}")(10),
            getattr(qw, f"Bagging{kind}")(),
            getattr(qw, f"AdaBoost{kind}")(n_estimators=5),
            getattr(qw, f"GradientBoosting{kind}")(n_estimators=20, min_samples_leaf=5),
            getattr(qw, f"GradientBoosting{kind}")(learning_rate=0.5),
            getattr(qw, f"Voting{kind}")(members(kind)),
            getattr(qw, f"Stacking{kind}")(members(kind)[1:]),
        )
    ),
    qw.BaggingRegressor(Ridge(), 2),
    qw.AdaBoostClassifier(LogisticRegression(), n_estimators=2),
]


def expected_failures(model):
    if isinstance(model, qw.DecisionTreeClassifier | qw.DecisionTreeRegressor):
        return {}
    if isinstance(model, qw.ExtraTreesClassifier | qw.ExtraTreesRegressor | qw.AdaBoostClassifier):
        return {}
    reason = "Rows are drawn, or gradients rounded, at random: weights are repeats only on average"
    failures = {
        f"check_sample_weight_equivalence_on_{kind}_data": reason for kind in ("dense", "sparse")
    }
    if isinstance(model, qw.GradientBoostingClassifier):
        failures["check_classifier_multioutput"] = (
            "It indexes classes_ as one array, which for several labels is a list, as in a forest"
        )
    return failures


@parametrize_with_checks(ESTIMATORS, expected_failed_checks=expected_failures)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("kind", ["Classifier", "Regressor"])
@pytest.mark.parametrize(
    "family",
    ["DecisionTree", "RandomForest", "ExtraTrees", "Bagging", "AdaBoost", "Voting", "Stacking"],
)
def test_parameters_keep_their_names_positions_and_defaults(family, kind):
    theirs = getattr(tree if family == "DecisionTree" else ensemble, family + kind)
    ours = inspect.signature(getattr(qw, family + kind)).parameters
    for position, (name, parameter) in enumerate(inspect.signature(theirs).parameters.items()):
        assert name in ours
        if parameter.kind != parameter.KEYWORD_ONLY:
            assert list(ours)[position] == name
        if name not in ("estimators", "voting"):
            assert ours[name].default == parameter.default
