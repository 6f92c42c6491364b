"""What must hold for every task and option, on tables at the edges of the kernels' blocks."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st
from mixed_tables import onnx_outputs
from numpy.testing import assert_allclose, assert_array_equal
from random_tables import booster_options, pick, rising_column
from sklearn.base import clone, is_classifier
from sklearn.callback import FitCallback

import quickwood as qw
from quickwood.features.text import Text

pytestmark = pytest.mark.kernels

LEVELS, TIMES = [0.05, 0.5, 0.9], [0, 0.5, 1, 3, 1e9]
WORDS = ["late", "box", "refund", "Thanks,", "wrong", "size", "é", "退款", ":-)"]
ROWS = (1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65, 127, 129, 255, 257, 513, 1025)


def edge_frame(rng):
    """A frame, and a number for each row that its columns predict."""
    n_rows = pick(rng, *ROWS, *ROWS[-8:], int(rng.integers(20, 300)), 4099)
    signal = rng.normal(size=n_rows)

    def column():
        noisy = signal * pick(rng, -1, 0, 1) + rng.normal(size=n_rows)
        n_levels = pick(rng, 1, 2, 5, 31, 32, 33, 64, 65, 257)
        codes = noisy.argsort().argsort() * n_levels // n_rows
        steps = pick(rng, np.arange(n_rows), codes) * pick(rng, 60, 3600, 86400, 30 * 86400)
        kind = pick(rng, *["number"] * 5, "whole", "whole", *["level"] * 4, "date", "text")
        values = {
            "number": lambda: noisy * pick(rng, 1, 1, 1e-30, 1e30),
            "whole": lambda: codes,
            "level": lambda: rng.permutation(n_levels)[codes].astype(f"U{pick(rng, 3, 3, 1)}"),
            "date": lambda: np.datetime64("1968-02-27T00:00:00") + steps,
            "text": lambda: [" ".join([WORDS[c % 9], *rng.choice(WORDS, 3)]) for c in codes],
        }[kind]()
        if kind == "level":
            values = np.char.add("L", values)
        return pd.Series(values).mask(rng.random(n_rows) < pick(rng, 0, 0, 0, 0.2, 0.95))

    return pd.DataFrame({f"c{index}": column() for index in range(rng.integers(1, 10))}), signal


def graded(signal, n_grades):
    return signal.argsort().argsort() * n_grades // len(signal)


def several(rng, signal):
    return signal[:, None] + rng.normal(size=(len(signal), pick(rng, 2, 3, 8, 9)))


def booster(rng, kind, X, n_classes=0, **fixed):
    options = booster_options(rng, X, n_classes)
    if rng.random() < 0.3:  # The search runs in full only where little is set.
        options = {"learning_rate": 0.5, "effort": pick(rng, "normal", "normal", "best")}
    options["validation"] = pick(rng, "auto", "random", "latest")
    return kind(**options | fixed)


def regression(rng, X, signal):
    loss = pick(rng, "squared_error", "huber", "absolute_error", "poisson", "gamma", "tweedie")
    options = {"loss": loss, "quantiles": pick(rng, False, True, LEVELS)}
    model = booster(rng, qw.GradientBoostingRegressor, X, **options)
    if rng.random() < 0.4:
        X["offset"], model.offset_column = rng.normal(size=len(X)), "offset"
    if loss in ("poisson", "gamma", "tweedie") and rng.random() < 0.5:
        X["years"], model.exposure_column = rng.lognormal(size=len(X)), "years"
    return model, np.exp(signal * pick(rng, 0.1, 1, 4))


def targets(rng, X, signal):
    loss = pick(rng, "squared_error", "huber", "absolute_error", "poisson", "gamma", "tweedie")
    options = {"loss": loss, "shared_trees": pick(rng, "auto", True, False)}
    return booster(rng, qw.GradientBoostingRegressor, X, 3, **options), np.exp(several(rng, signal))


def labels(rng, X, signal):
    loss = pick(rng, "log_loss", "cross_entropy")
    y = several(rng, signal) if loss == "log_loss" or rng.random() < 0.5 else signal
    options = {"loss": loss, "shared_trees": pick(rng, "auto", True, False)}
    model = booster(rng, qw.GradientBoostingClassifier, X, y.ndim + 1, **options)
    return model, y > 0 if loss == "log_loss" else np.clip(y / 2 + 0.5, 0, 1)


def class_count(rng):
    return pick(rng, 2, 3, 4, 7, 8, 9, 16, 17, 31, 32, 33, 64, 65, 70, int(rng.integers(3, 71)))


def classes(rng, X, signal):
    n_classes = class_count(rng)
    options = {"shared_trees": pick(rng, "auto", True, True, False)}
    if n_classes * len(X) > 3000:  # A search would take too long.
        options |= {"n_estimators": pick(rng, 1, 3, 40 if options["shared_trees"] is True else 2)}
        options |= {"effort": "normal"}
    model = booster(rng, qw.GradientBoostingClassifier, X, n_classes, **options)
    return model, graded(signal, n_classes)


def long_fit(rng, X, signal):
    """More rounds than the engine's journal holds."""
    options = {"n_estimators": pick(rng, 63, 65, 129, 300), "effort": "normal"}
    options |= {"n_iter_no_change": pick(rng, 2, 300), "max_leaf_nodes": pick(rng, 2, 8, 70)}
    if n_classes := pick(rng, 0, 2, 3):
        options["shared_trees"] = pick(rng, True, False)
        model = booster(rng, qw.GradientBoostingClassifier, X, n_classes, **options)
        return model, graded(signal, n_classes)
    return booster(rng, qw.GradientBoostingRegressor, X, **options), signal


def ranking(rng, X, signal):
    options = {"loss": pick(rng, "lambdamart", "softmax"), "ndcg_at": pick(rng, 1, 10, 100)}
    options |= {"gain": pick(rng, "linear", "exponential"), "query_column": "query"}
    model = booster(rng, qw.GradientBoostingRanker, X, **options)
    X["query"] = rng.integers(0, 1 + len(X) // pick(rng, 2, 8, 17, 70), len(X))
    return model, graded(signal, pick(rng, 2, 5, 31))


def outcomes(rng, signal):
    times = np.exp(-signal)
    times = pick(rng, times, np.ceil(times * 4), np.ceil(times) + 1, np.floor(times * 2) * 2)
    return pd.DataFrame({"event": rng.random(len(times)) < pick(rng, 0.1, 0.6, 1), "time": times})


def survival(rng, X, signal):
    loss = pick(rng, "cox", "cox", "cox", "weibull", "lognormal", "loglogistic")
    model = booster(rng, qw.GradientBoostingSurvival, X, loss=loss)
    if rng.random() < 0.3:
        X["offset"], model.offset_column = rng.normal(size=len(X)), "offset"
    return model, outcomes(rng, signal)


def forest(rng, kind, **fixed):
    choices = {
        "n_estimators": [1, 3, 9, 17],
        "max_depth": [None, None, None, 1, 5],
        "min_samples_leaf": [1, 1, 1, 2, 9],
        "max_features": [1, "sqrt", None],
        "max_samples": [None, None, 0.3],
        "min_category_rows": [1, 2],
        "oob_score": [False, True],
    }
    return kind(**{name: pick(rng, *values) for name, values in choices.items()} | fixed)


def survival_forest(rng, X, signal):
    return forest(rng, qw.RandomSurvivalForest), outcomes(rng, signal)


def class_forest(rng, X, signal):
    kind = pick(rng, qw.RandomForestClassifier, qw.RandomForestClassifier, qw.ExtraTreesClassifier)
    return forest(rng, kind, bootstrap=True), graded(signal, pick(rng, 2, class_count(rng)))


def number_forest(rng, X, signal):
    kind = pick(rng, qw.RandomForestRegressor, qw.RandomForestRegressor, qw.ExtraTreesRegressor)
    options = {"quantiles": pick(rng, False, True), "bootstrap": True}
    options["monotonic_cst"] = pick(rng, None, None, None, rising_column(X))
    return forest(rng, kind, **options), pick(rng, signal, signal.round(), np.exp(4 * signal))


def anomalies(rng, X, signal):
    choices = {
        "n_estimators": [1, 9, 17],
        "max_samples": ["auto", 1, 2, 33, 1.0],
        "max_features": [1.0, 0.5, 1],
        "contamination": ["auto", 0.01, 0.5],
        "bootstrap": [False, True],
    }
    return qw.IsolationForest(**{name: pick(rng, *one) for name, one in choices.items()}), None


class Watching(FitCallback):
    """Uses some of the models that a fit offers on its way."""

    def __init__(self, rows):
        self.rows = rows

    def on_fit_task_end(self, estimator, context, *, fitted_estimator=None):
        if context.task_id in (0, 5) and fitted_estimator is not None:
            assert len(fitted_estimator.predict(self.rows)) == len(self.rows)


def answers(model, X, like):
    """All that `model` predicts, by the methods that suit the estimator `like`."""
    found = {"predict": model.predict(X)}
    if is_classifier(like):
        shares = model.predict_proba(X)
        found["shares"] = np.stack(shares, 1) if isinstance(shares, list) else shares
    if getattr(like, "quantiles", False):
        found["quantiles"] = model.predict_quantiles(X, LEVELS)
    if hasattr(like, "predict_survival_function"):
        found["curves"] = model.predict_survival_function(X, TIMES)
    if isinstance(like, qw.IsolationForest):
        found["scores"] = model.score_samples(X)
    return found


def assert_same(other, X, model, expected):
    for name, found in answers(other, X, model).items():
        assert_array_equal(found, expected[name], err_msg=name)


def assert_in_range(found):
    assert all(np.isfinite(values).all() for values in found.values())
    if "shares" in found:
        assert found["shares"].min() >= 0
        assert_allclose(found["shares"].sum(axis=-1), 1)
    if "quantiles" in found:
        assert (np.diff(found["quantiles"]) >= 0).all()
    if "curves" in found:
        assert (np.diff(found["curves"], prepend=1, append=0) <= 1e-12).all()
    if "scores" in found:
        assert -1 <= found["scores"].min() <= found["scores"].max() <= 0


def assert_few_rows_agree(rng, model, X, expected):
    """Batches of different sizes take different walkers."""
    for rows in (slice(-1, None), slice(pick(rng, 2, 7, 9, 17, 33))):
        for name, found in answers(model, X[rows], model).items():
            if name != "predict" or len(expected) == 1:  # A tie's label may turn on rounding.
                assert_close(found, expected[name][rows])
    one = model.predict_one(X[-1:].to_dict("records")[0])
    assert_array_equal(one, model.predict(X[-1:])[0])


def assert_close(found, expected):
    assert_allclose(found, expected, rtol=1e-9, atol=1e-9 * np.abs(expected).max())


def assert_onnx_agrees(model, X, expected):
    if any(isinstance(feature, Text) for feature in model.schema_.features):
        with pytest.raises(ValueError, match="text"):
            qw.to_onnx(model)
        return
    outputs = onnx_outputs(qw.to_onnx(model), X)
    if "shares" in expected:
        assert_close(np.hstack(outputs[1::2]), expected["shares"].reshape(len(X), -1))
    elif "scores" in expected:
        assert_close(outputs[0], expected["scores"] / model.offset_)
    else:
        assert_close(outputs[0], expected["predict"])
    if getattr(model, "quantiles", False) == LEVELS:
        assert_close(outputs[1], expected["quantiles"])


def assert_shap_adds_up(model, X, expected):
    if "scores" in expected:
        raw = np.log(expected["scores"] / model.offset_)
    elif "shares" in expected:
        raw = model.decision_function(X) if hasattr(model, "loss") else expected["shares"]
        raw = raw[:, -1] if np.ndim(model.expected_value_) < raw.ndim - 1 else raw
    else:
        raw = expected["predict"]
        raw = np.log(raw) if model.ensemble_.link == "exp" else raw
    explained = model.shap_values(X[:9]).sum(axis=1) + model.expected_value_
    assert_allclose(explained, raw[:9], atol=1e-8 * (1 + np.abs(raw).max()))


def assert_rises(model, X):
    for name in getattr(model, "monotonic_cst", None) or ():
        values = np.sort(X[name].dropna())
        probe = X.iloc[[0] * len(values)].assign(**{name: values})
        found = answers(model, probe, model)
        rising = [found["shares"][:, -1] if "shares" in found else found["predict"]]
        for scores in [*rising, *found.get("quantiles", np.zeros((1, 0))).T]:
            assert (np.diff(scores) >= -1e-12 * np.abs(scores).max()).all()


def refusal(model, X, y, weights):
    """Fit, or say why not. A refusal is one of our own, and not NumPy's from deep in the fit."""
    try:
        model.fit(X, y, sample_weight=weights)
    except ValueError as error:
        last = pytest.ExceptionInfo.from_exception(error).traceback[-1]
        if "quickwood" in last.path.parts and str(last.statement).lstrip().startswith("raise"):
            return str(error)
        raise
    return None


def check_case(task, seed, path):
    rng = np.random.default_rng(seed)
    X, signal = edge_frame(rng)
    weights = pick(rng, None, None, 1 + rng.poisson(1, len(X)), rng.lognormal(0, 3, len(X)))
    if weights is not None:
        weights[1:] *= rng.random(len(X) - 1) > pick(rng, 0, 0.3)
    model, y = task(rng, X, signal)
    if why := refusal(model.set_params(n_jobs=1, random_state=0), X, y, weights):
        return why
    expected = answers(model, X, model)
    assert_in_range(expected)
    assert_few_rows_agree(rng, model, X, expected)
    assert_shap_adds_up(model, X, expected)
    assert_rises(model, X)
    assert_onnx_agrees(model, X, expected)
    model.save(path)
    for load in (qw.load, qw.serve.load):
        assert_same(load(path), X, model, expected)

    other = clone(model).set_params(n_jobs=pick(rng, 2, 3))
    if hasattr(other, "set_callbacks") and rng.random() < 0.3:
        other.set_callbacks(Watching(X[:3]))
    assert_same(other.fit(X, y, sample_weight=weights), X, model, expected)
    if hasattr(model, "frozen"):
        assert_in_range(answers(model.frozen().fit(X, y, sample_weight=weights), X, model))
    return None


TASKS = [regression, targets, labels, classes, long_fit, ranking, survival]
TASKS += [survival_forest, class_forest, number_forest, anomalies]


@pytest.mark.parametrize("task", TASKS)
@settings(max_examples=settings().max_examples // 5)
@given(seed=st.integers(0, 2**32 - 1))
def test_every_way_to_fit_and_predict_agrees(task, seed, tmp_path_factory):
    check_case(task, seed, tmp_path_factory.getbasetemp() / "model.qw")
