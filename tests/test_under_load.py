"""Threads, processes, interrupts and memory. Nothing is timed: a limit only ends a hang."""

import _thread
import gc
import multiprocessing
import os
import signal
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.base import clone

import quickwood as qw
from quickwood.grow.boost.threaded import ThreadBooster
from quickwood.runtime import threads

X = np.random.default_rng(0).normal(size=(3000, 8))
Y = X[:, 0] * X[:, 1] + X[:, 2]
FOREST = qw.RandomForestRegressor(4, max_depth=6, n_jobs=3, random_state=0)
BOOSTER = qw.GradientBoostingRegressor(n_estimators=5, n_jobs=3, random_state=0)
MODELS = [
    qw.DecisionTreeRegressor(max_depth=6),
    FOREST,
    qw.ExtraTreesRegressor(4, max_depth=6, n_jobs=3, random_state=0),
    qw.BaggingRegressor(qw.DecisionTreeRegressor(max_depth=6), 4, n_jobs=3, random_state=0),
    qw.AdaBoostRegressor(n_estimators=3, random_state=0),
    BOOSTER,
    qw.GradientBoostingRegressor(learning_rate=1, n_jobs=3, random_state=0),
    qw.VotingRegressor([("forest", FOREST), ("booster", BOOSTER)]),
    qw.StackingRegressor([("forest", FOREST), ("booster", BOOSTER)], cv=2),
]
every_model = pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)


def fit_and_predict(model):
    return clone(model).fit(X, Y).predict(X)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
@every_model
def test_fits_agree_side_by_side_and_in_a_child_forked_meanwhile(model):
    expected = fit_and_predict(model)
    with ThreadPoolExecutor(2) as pool:
        running = pool.map(fit_and_predict, [model] * 2)
        with multiprocessing.get_context("fork").Pool(1) as child:
            forked = child.apply_async(fit_and_predict, [model]).get(600)
        assert_array_equal([*running, forked], [expected] * 3)


@pytest.fixture
def heeding_ctrl_c():
    """A shell starts its background jobs with Ctrl-C ignored, and then the fit would never end."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("heeding_ctrl_c")
@pytest.mark.parametrize("n_estimators", [10**6, "auto"])
@pytest.mark.parametrize("y", [Y > 0, np.digitize(Y, [-1, 1])], ids=["two", "three"])
def test_ctrl_c_keeps_the_booster_and_frees_its_threads(n_estimators, y, monkeypatch):
    model = qw.GradientBoostingClassifier(n_estimators=2, n_jobs=3, random_state=0)
    expected, add_tree, once = model.fit(X, y).predict_proba(X), ThreadBooster._grow, [1]

    def interrupting(*arguments):
        add_tree(*arguments)
        if threading.current_thread() is threading.main_thread() and once and once.pop():
            _thread.interrupt_main()

    monkeypatch.setattr(ThreadBooster, "_grow", interrupting)
    with pytest.raises(KeyboardInterrupt):
        model.set_params(n_estimators=n_estimators).fit(X, y)
    n_threads = len(threads._idle_threads()) + 1
    meeting = threading.Barrier(n_threads)  # Which no thread that is still at work would come to.
    assert len(threads.run_tasks(lambda *_: meeting.wait(600), n_threads, n_threads)) == n_threads
    assert_array_equal(model.predict_proba(X), expected)
    assert_array_equal(model.set_params(n_estimators=2).fit(X, y).predict_proba(X), expected)


def test_threads_follow_the_usable_cores_and_the_environment(monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(threads, "_cores_within_quota", threads._cores_within_quota.__wrapped__)
    monkeypatch.setattr(threads, "_openmp_runtimes", list)
    monkeypatch.setattr("joblib.cpu_count", lambda: 6)  # It reads the quota and the affinity.
    for limit, cores in [("", 6), ("4", 4), ("2,1", 2), ("64", 6), ("0", 6), ("many", 6)]:
        monkeypatch.setenv("OMP_NUM_THREADS", limit)
        counts = [threads.thread_count(n_jobs) for n_jobs in (None, -1, -2, -99, 5, 64)]
        assert counts == [cores, cores, cores - 1, 1, 5, 6]


def test_threads_follow_threadpoolctl_and_a_change_of_affinity():
    import sklearn.ensemble  # noqa: F401
    from threadpoolctl import threadpool_limits

    before = threads.thread_count()
    with threadpool_limits(1):
        assert threads.thread_count() == 1
    if hasattr(os, "sched_setaffinity"):
        allowed = os.sched_getaffinity(0)
        os.sched_setaffinity(0, [min(allowed)])
        try:
            assert threads.thread_count() == 1
        finally:
            os.sched_setaffinity(0, allowed)
    assert threads.thread_count() == before


def test_a_failed_task_stops_the_rest_and_is_raised():
    started = []

    def task(index, _):
        started.append(index)
        raise KeyError(index)

    with pytest.raises(KeyError):
        threads.run_tasks(task, 1000, 3)
    assert len(started) <= 3


@pytest.mark.parametrize("model", [FOREST, BOOSTER], ids=["forest", "booster"])
def test_fits_keep_no_memory_and_no_more_threads(model):
    def held_after(n_fits):
        for _ in range(n_fits):
            fit_and_predict(model)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    held_after(1)
    tracemalloc.start()
    try:
        before, n_threads = held_after(2), threading.active_count()
        assert held_after(10) - before < X.nbytes
        assert threading.active_count() <= n_threads
    finally:
        tracemalloc.stop()


def test_a_full_disk_leaves_the_old_model(tmp_path):
    resource, path = pytest.importorskip("resource"), tmp_path / "model.qw"
    model = clone(BOOSTER).fit(X, Y)
    model.save(path)
    old, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(old) // 2, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            model.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (path.read_bytes(), os.listdir(tmp_path)) == (old, ["model.qw"])


@every_model
def test_tables_past_the_limits_are_refused_unread(model):
    for shape, what in [((2 * 10**9 + 1, 1), "rows"), ((1, 5 * 10**6 + 1), "columns")]:
        with pytest.raises(ValueError, match=f"{what} are more than the limit"):
            clone(model).fit(np.broadcast_to(0.0, shape), np.broadcast_to(0.0, shape[:1]))
