"""scikit-learn's callbacks, scores by round, and what `verbose` prints."""

import inspect
import pickle
import re
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import config_context
from sklearn.callback import FitCallback, ProgressBar, ScoringMonitor
from sklearn.linear_model import Ridge
from sklearn.metrics import log_loss, mean_absolute_error, r2_score, roc_auc_score
from sklearn.model_selection import GridSearchCV

import quickwood as qw
import quickwood.dask
from quickwood.backends import local

RNG = np.random.default_rng(0)
X = RNG.normal(size=(400, 5))
Y = X[:, 0] + X[:, 1] * X[:, 2] + RNG.normal(size=400)
LABELS, QUERIES = np.where(Y > 0, "up", "down"), np.arange(400) // 10
Regressor, Classifier = qw.GradientBoostingRegressor, qw.GradientBoostingClassifier


class Recorder(FitCallback):
    """Keeps what it is told, and stops at the task of this name and number."""

    def __init__(self, *stop):
        self.stop, self.events, self.threads, self.models = stop, [], set(), []

    def _note(self, event, context):
        self.events.append((event, context.task_name, context.task_id))
        self.threads.add(threading.get_ident())

    def setup(self, estimator, context):
        self._note("setup", context)

    def teardown(self, estimator, context):
        self._note("teardown", context)

    def on_fit_task_begin(self, estimator, context):
        self._note("begin", context)

    def on_fit_task_end(self, estimator, context, *, fitted_estimator=None):
        self._note("end", context)
        if context.task_name in ("round", "step"):
            self.models.append(fitted_estimator)
        return (context.task_name, context.task_id) == self.stop

    def count(self, name):
        return sum(event[:2] == ("end", name) for event in self.events)


@pytest.mark.parametrize(
    ("model", "y", "options"),
    [
        (Classifier(n_estimators=9), np.digitize(Y, [-1, 1]), {}),
        (Regressor(n_estimators=30, early_stopping=True, validation="latest"), Y, {}),
        (Regressor(), Y, {"X_val": X[:50], "y_val": Y[:50]}),
        (Regressor(n_estimators=9, quantiles=[0.5]), Y, {}),
        (qw.GradientBoostingRanker(n_estimators=9), Y > 0, {"qid": QUERIES}),
        (qw.GradientBoostingSurvival(n_estimators=9), np.c_[Y > -1, np.exp(Y)], {}),
        (qw.AdaBoostRegressor(n_estimators=9), Y, {}),
    ],
)
def test_a_callback_changes_no_model_and_every_task_ends(model, y, options):
    expected = model.set_params(random_state=0).fit(X, y, **options).predict(X)
    model.set_callbacks(recorder := Recorder()).fit(X, y, **options)
    assert_array_equal(model.predict(X), expected)
    begun, ended = ([e[1:] for e in recorder.events if e[0] == one] for one in ("begin", "end"))
    assert sorted(begun) == sorted(ended) and len(begun) > 2 and begun.count(("fit", 0)) == 1


def test_a_default_fit_tells_the_same_story_from_its_own_thread_with_any_threads():
    expected, recorders = Regressor(random_state=0).fit(X, Y), [Recorder(), Recorder()]
    for n_jobs, recorder in zip((1, 4), recorders, strict=True):
        model = Regressor(random_state=0, n_jobs=n_jobs).set_callbacks(recorder).fit(X, Y)
        assert_array_equal(model.predict(X), expected.predict(X))
        assert recorder.threads == {threading.get_ident()}
    assert recorders[0].events == recorder.events
    assert recorder.count("trial") > 1 and recorder.count("step") == 20
    assert recorder.models[-1].n_iter_ == model.n_iter_ > recorder.models[9].n_iter_


@pytest.mark.parametrize(
    ("model", "table"),
    [
        (Regressor(n_estimators=9), X),
        (Regressor(n_estimators=9), sparse.hstack([sparse.csr_array((400, 900)), X], "csr")),
        (Regressor(n_estimators=9, offset_column=4), X),
        (qw.AdaBoostRegressor(n_estimators=9), X),
        (qw.AdaBoostRegressor(Ridge(), n_estimators=4, learning_rate=0.1), X),
    ],
)
def test_a_kept_model_and_a_stopped_one_are_those_of_so_many_rounds(model, table):
    model.set_params(random_state=0).set_callbacks(recorder := Recorder())
    expected = list(model.fit(table, Y).staged_predict(table))
    model.set_callbacks(Recorder("round", 2)).fit(table, Y)
    assert_allclose(model.predict(table), expected[2], atol=1e-12)
    assert_allclose(recorder.models[1].predict(table), expected[1], atol=1e-12)
    kept = recorder.models[0].set_callbacks()
    assert_allclose(pickle.loads(pickle.dumps(kept)).predict(table), expected[0], atol=1e-12)


def test_a_model_that_no_callback_uses_is_never_built(monkeypatch):
    calls, build = [], local.model_trees
    monkeypatch.setattr(local, "model_trees", lambda *given: calls.append(1) or build(*given))
    Regressor(n_estimators=9).set_callbacks(Recorder()).fit(X, Y)
    assert len(calls) == 1


def test_a_default_fit_stops_in_either_stage():
    whole, stopped = Recorder(), Recorder("trial", 0)
    full = Regressor(random_state=0, effort="best").set_callbacks(whole).fit(X[:60], Y[:60])
    full.set_callbacks(stopped).fit(X[:60], Y[:60])
    assert stopped.count("trial") < whole.count("trial") and stopped.count("step")

    model = Regressor(random_state=0).set_callbacks(recorder := Recorder("step", 4)).fit(X, Y)
    assert recorder.count("step") == 5 and model.n_iter_ == recorder.models[-1].n_iter_
    assert_array_equal(model.frozen().set_callbacks().fit(X, Y).predict(X), model.predict(X))


def test_an_error_in_a_callback_leaves_the_earlier_model():
    class Failing(Recorder):
        def on_fit_task_end(self, estimator, context):
            raise LookupError

    model, failing = Regressor(n_estimators=3).fit(X, Y), Failing()
    with pytest.raises(LookupError):
        model.set_params(n_estimators=5).set_callbacks(failing).fit(X, Y)
    assert model.n_iter_ == 3 and failing.events[-1][0] == "teardown"
    assert model.set_callbacks(recorder := Recorder()).fit(X, Y).n_iter_ == recorder.count("round")


def test_scikit_learns_callbacks_work_alone_and_from_a_search(capsys, tmp_path):
    is_newer = "scoring_train" in inspect.signature(ScoringMonitor).parameters  # From 1.10.
    monitor = ScoringMonitor(**{"scoring_train" if is_newer else "scoring": "r2"})
    weights = RNG.random(400)
    model = Regressor(n_estimators=4).set_callbacks(monitor).fit(X, Y, weights)
    rows = getattr(monitor.get_logs(), "train_scores" if is_newer else "data")
    logged = [row["r2"] for row in rows if row["task_name"] == "round"]
    assert_allclose(
        logged, [r2_score(Y, p, sample_weight=weights) for p in model.staged_predict(X)]
    )
    model.save(tmp_path / "model.qw")
    search = GridSearchCV(Regressor(), {"n_estimators": [2]}, cv=2)
    search.set_callbacks(ProgressBar()).fit(X, Y)
    assert "GradientBoostingRegressor - boosting" in capsys.readouterr().out
    assert not hasattr(quickwood.dask.GradientBoostingRegressor(), "set_callbacks")


def test_a_callback_need_not_ask_for_routed_weights():
    with config_context(enable_metadata_routing=True):
        Regressor(n_estimators=2).set_callbacks(recorder := Recorder()).fit(X, Y, np.abs(Y))
    assert recorder.count("round") == 2


def test_staged_scores_are_those_of_each_rounds_predictions():
    model, weights = Classifier(n_estimators=4).fit(X[:300], LABELS[:300]), RNG.random(100)
    sets = {"seen": (X[:300], LABELS[:300]), "new": (X[300:], LABELS[300:], weights)}
    found = model.staged_scores(sets, ["roc_auc", "neg_log_loss"])
    stages = list(model.staged_predict_proba(X[300:]))
    areas = [roc_auc_score(LABELS[300:], p[:, 1], sample_weight=weights) for p in stages]
    assert_allclose(found["new"]["roc_auc"], [0.5, *areas])
    loss = log_loss(LABELS[:300], model.predict_proba(X[:300]))
    assert found["seen"]["neg_log_loss"][model.n_iter_] == pytest.approx(-loss)
    with pytest.raises(ValueError, match="'new' must be"):
        model.staged_scores({"new": X})


def test_staged_scores_take_the_arguments_of_score():
    model = Regressor(n_estimators=3).fit(X, Y, offset=X[:, 0])
    given = {"all": {"X": X, "y": Y, "offset": X[:, 0]}}
    found = model.staged_scores(given, {"error": "neg_mean_absolute_error"})["all"]["error"]
    assert found[3] == pytest.approx(-mean_absolute_error(Y, model.predict(X, X[:, 0])))
    ranker = qw.GradientBoostingRanker(n_estimators=3).fit(X, Y > 0, qid=QUERIES)
    found = ranker.staged_scores({"all": {"X": X, "y": Y > 0, "qid": QUERIES}})["all"]["score"]
    assert found[3] == pytest.approx(ranker.score(X, Y > 0, qid=QUERIES))


@pytest.mark.parametrize("validation", ["random", "latest"])
def test_a_default_models_history_is_at_its_best_at_its_last_round(validation, capsys):
    y = Y + 2 * X[:, 0] + (validation == "latest") * np.arange(400) / 100
    model = Regressor(validation=validation, random_state=0, verbose=1)
    history = model.fit(np.c_[X, np.arange(400)], y).validation_score_
    assert history[model.n_iter_] == pytest.approx(history.max(), rel=0.02)
    assert len(model.train_score_) == len(history)
    first, *_, last = capsys.readouterr().err.splitlines()
    assert re.fullmatch(r"Validating \d+/\d+ held-out score \S+", first)
    assert last.startswith("Boosting") and last.endswith(f"{history[model.n_iter_]:.5g}")
