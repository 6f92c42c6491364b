"""The GPU's kernels against the CPU's, on a real GPU or with NUMBA_ENABLE_CUDASIM=1.

pytest does not collect this file by itself: `test_gpu.py` and `benchmarks/gpu.py` run it.
"""

import os
import pickle
import sys
from pathlib import Path
from types import SimpleNamespace

import numba
import numpy as np
import pytest
import scipy.sparse
from mixed_tables import members, mixed_table, scores
from numba import cuda
from random_ensembles import random_ensemble, random_table
from sklearn.metrics import log_loss, mean_squared_error

import quickwood as qw
from quickwood.backends.cuda import GPUError, device, prediction
from quickwood.backends.cuda.device import IS_SIMULATED
from quickwood.backends.cuda.prediction import DeviceEnsemble
from quickwood.cli import main
from quickwood.features.lookup import Lookup
from quickwood.features.weighted_sum import WeightedSum
from quickwood.grow.boost import batched
from quickwood.predict.scores import predict_raw

SIZES = [80] if IS_SIMULATED else [80, 60_000]
SMALL = {
    "n_estimators": 2, "learning_rate": 0.5, "max_leaf_nodes": 5, "min_samples_leaf": 3,
    "max_bins": 20, "random_state": 0,
}  # fmt: skip


def outline(value):
    """An argument with its arrays cut down to their types."""
    if isinstance(value, tuple):
        return type(value)(*map(outline, value))
    if not hasattr(value, "copy_to_host"):
        return value
    return np.empty((2,) * value.ndim, value.dtype, "C" if value.is_c_contiguous() else "F")


def shared_array(memory, shape, dtype):
    """The simulator's own has a race, in which two threads of a block get different arrays."""
    caller = sys._getframe(1)
    return memory._allocations.setdefault((caller.f_code, caller.f_lineno), np.empty(shape, dtype))


@pytest.fixture(scope="module", autouse=True)
def recorded_launches():
    """Leave the arguments of each kind of launch where `compile_ptx.py` will read them."""
    sys.setswitchinterval(1e-5)  # The simulator's barriers poll while they hold the GIL.
    launches, launch = {}, device.DeviceKernel.__call__

    def record(kernel, n_blocks, *arguments, **options):
        function, outlines = kernel.dispatcher.py_func, tuple(map(outline, arguments))
        launches[function.__module__, function.__name__, numba.typeof(outlines).name] = outlines
        launch(kernel, n_blocks, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(device.DeviceKernel, "__call__", record)
        if IS_SIMULATED:
            patch.setattr(cuda, "as_cuda_array", lambda given: given.array, raising=False)
            patch.setattr(
                sys.modules["numba.cuda.simulator.kernelapi"].FakeCUDAShared, "array", shared_array
            )
        yield
    if path := os.environ.get("QUICKWOOD_LAUNCHES"):
        Path(path).write_bytes(pickle.dumps(launches))


def foreign_array(values):
    """Another library's array on the GPU."""
    array = cuda.to_device(values)
    interface = None if IS_SIMULATED else array.__cuda_array_interface__
    return SimpleNamespace(array=array, __cuda_array_interface__=interface)


def fit_both(kind, X, y, sample_weight=None, **settings):
    return [
        kind(**SMALL | settings, device=name).fit(X, y, sample_weight) for name in ("cpu", "cuda")
    ]


def assert_same_trees(cpu, gpu):
    assert len(cpu.ensemble_.trees.column) >= 2 * cpu.ensemble_.n_trees
    for name, expected in cpu.ensemble_.trees._asdict().items():
        np.testing.assert_array_equal(getattr(gpu.ensemble_.trees, name), expected, name)


@pytest.mark.parametrize("n_rows", SIZES)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"subsample": 0.7, "max_features": 0.6, "colsample_bytree": 0.9},
        {"max_leaf_nodes": None, "max_depth": 3, "l1_regularization": 0.3, "l2_regularization": 2,
         "monotonic_cst": {"count": 1}, "interaction_cst": "pairwise"},
    ],
    ids=["plain", "sampled", "constrained"],
)  # fmt: skip
def test_squared_error_grows_the_same_trees(n_rows, settings):
    X, y = mixed_table(n_rows)
    assert_same_trees(*fit_both(qw.GradientBoostingRegressor, X, y["regression"], **settings))


@pytest.mark.parametrize("n_rows", SIZES)
def test_precise_gradients_and_weights_grow_the_same_trees(n_rows):
    X, y = mixed_table(n_rows)
    weights = np.exp(4 * np.random.default_rng(0).normal(size=n_rows))
    models = fit_both(qw.GradientBoostingRegressor, X, y["regression"], weights, n_estimators=1)
    assert_same_trees(*models)


def test_a_column_of_two_byte_bins_that_spans_tiles_and_a_sparse_table():
    rng, settings = np.random.default_rng(0), {"n_estimators": 1, "max_leaf_nodes": 3}
    X = rng.normal(size=(260 if IS_SIMULATED else 30_000, 1))
    kind = qw.GradientBoostingRegressor
    assert_same_trees(*fit_both(kind, X, np.sin(3 * X[:, 0]), max_bins=9000, **settings))
    X = scipy.sparse.random(80, 5, 0.07, "csr", rng=rng, data_rvs=lambda n: rng.normal(size=n))
    cpu, gpu = fit_both(kind, X, X @ np.ones(5), min_samples_leaf=1, **settings)
    assert_same_trees(cpu, gpu)
    np.testing.assert_allclose(qw.on_gpu(gpu).predict(X.tocsc()), cpu.predict(X))


def test_histograms_that_do_not_fit_the_pool_are_rebuilt(monkeypatch):
    monkeypatch.setattr(batched, "_POOL_BYTES", 3000)
    X, y = mixed_table(80)
    settings = {"n_estimators": 1, "max_leaf_nodes": 9}
    assert_same_trees(*fit_both(qw.GradientBoostingRegressor, X, y["regression"], **settings))


@pytest.mark.parametrize("n_rows", SIZES)
@pytest.mark.parametrize(
    ("task", "loss"),
    [("binary", "log_loss"), ("multiclass", "log_loss")]
    + [("regression", loss) for loss in ["poisson", *["huber", "gamma"] * (not IS_SIMULATED)]],
)
def test_other_losses_come_within_a_thousandth(n_rows, task, loss):
    X, y = mixed_table(n_rows)
    kind, measure = qw.GradientBoostingClassifier, log_loss
    if task == "regression":
        kind, measure = qw.GradientBoostingRegressor, mean_squared_error
    settings = {"loss": loss, "max_leaf_nodes": 3, "early_stopping": True}
    cpu, gpu = fit_both(kind, X, y[task], validation_fraction=0.25, **settings)
    assert gpu.train_score_[-1] > gpu.train_score_[0]
    assert gpu.train_score_ == pytest.approx(cpu.train_score_, rel=1e-3)
    assert gpu.validation_score_ == pytest.approx(cpu.validation_score_, rel=1e-3)
    expected = measure(y[task], scores(cpu, X))
    assert measure(y[task], scores(gpu, X)) == pytest.approx(expected, rel=1e-3)


def test_a_scorer_sees_the_devices_scores():
    X, y = mixed_table(60)
    settings = {"n_estimators": 1, "early_stopping": True, "scoring": "r2"}
    cpu, gpu = fit_both(qw.GradientBoostingRegressor, X, y["regression"], **settings)
    np.testing.assert_array_equal(gpu.validation_score_, cpu.validation_score_)


@pytest.mark.parametrize(
    "options",
    [
        {"n_outputs": 3},
        {"width": 3},
        {"width": 3, "combiner": "mean"},
        {"width": 5, "combiner": "vote", "output_sizes": (2, 3)},
        {"width": 2, "combiner": "median"},
        {"combiner": "weighted_median"},
    ],
    ids=lambda options: options.get("combiner", "sum"),
)
def test_any_ensemble_predicts_as_on_the_cpu(options, monkeypatch):
    monkeypatch.setattr(prediction, "_BLOCK_CELLS", 200)
    rng = np.random.default_rng(0)
    table = random_table(rng, 30)
    ensemble = random_ensemble(rng, table, 6, 12, **options)
    found = predict_raw(DeviceEnsemble.of(ensemble), table)
    np.testing.assert_allclose(found, predict_raw(ensemble, table), rtol=1e-12, atol=1e-12)


def test_derived_columns_are_looked_up_on_the_device():
    rng = np.random.default_rng(1)
    table = random_table(rng, 40)
    table[::7, 0] = np.nan
    derived = [
        Lookup((0,), np.array([0, 2, 3]), rng.normal(size=3), 0.5),
        Lookup((0, 1), np.arange(6).repeat(20) << 32 | np.tile(np.arange(20) * 75 + 1, 6),
                      rng.normal(size=120), -1.0),
        WeightedSum((2, 4), -0.3, (0.0, 0.0)),
    ]  # fmt: skip
    ensemble = random_ensemble(rng, table, 20, 12)
    column = ensemble.trees.column
    is_number = np.flatnonzero(ensemble.trees.flags & 2 == 0)
    column[is_number], ensemble.trees.threshold[is_number] = 6 + is_number % 3, 0.1
    ensemble = type(ensemble)(ensemble.trees, 6, ensemble.base_score, derived=tuple(derived))
    expected = predict_raw(ensemble, table)
    np.testing.assert_allclose(predict_raw(DeviceEnsemble.of(ensemble), table), expected, 1e-12)


def test_models_predict_from_frames_and_still_save(tmp_path):
    X, y = mixed_table(60)
    model = qw.VotingClassifier(members("Classifier"), voting="soft").fit(X, y["multiclass"])
    moved = qw.on_gpu(model)
    assert isinstance(moved.estimators_[0].ensemble_, DeviceEnsemble)
    assert not isinstance(model.estimators_[0].ensemble_, DeviceEnsemble)
    np.testing.assert_allclose(moved.predict_proba(X[:20]), model.predict_proba(X[:20]))
    moved.save(tmp_path / "model.qw")
    assert not isinstance(qw.load(tmp_path / "model.qw").estimators_[0].ensemble_, DeviceEnsemble)


def test_a_converted_model_keeps_its_librarys_reading_of_a_table():
    xgboost = pytest.importorskip("xgboost")
    X = scipy.sparse.random(60, 2, density=0.5, format="csr", random_state=0)
    y = X.toarray()[:, 0]
    source = xgboost.XGBRegressor(n_estimators=2, max_depth=2).fit(X, np.where(y > 0, y, 2))
    moved = qw.on_gpu(qw.convert(source))
    np.testing.assert_allclose(moved.predict(X), source.predict(X), rtol=1e-5)


def test_arrays_on_the_device_are_matched_by_value():
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.choice([30, 5, 7], 200), rng.normal(size=200)]).astype(np.float32)
    model = qw.GradientBoostingClassifier(**SMALL, categorical_features=[0])
    moved = qw.on_gpu(model.fit(X, (X[:, 0] == 7) ^ (X[:, 1] > 1)))
    X[:3] = [[6, 0], [np.nan, 2], [7, np.nan]]
    found = moved.predict_proba(foreign_array(np.asfortranarray(X[:20])))
    np.testing.assert_allclose(found, model.predict_proba(X[:20]))
    with pytest.raises(ValueError, match=r"in 2 columns, but X has shape \(4, 3\)"):
        moved.predict(foreign_array(np.zeros((4, 3))))
    X, y = mixed_table(60)
    with pytest.raises(ValueError, match="'town' was fitted on text"):
        qw.on_gpu(qw.DecisionTreeRegressor().fit(X, y["regression"])).predict(
            foreign_array(np.zeros(X.shape))
        )


def test_other_libraries_members_are_refused():
    from sklearn.linear_model import Ridge

    X = np.arange(20.0)[:, None]
    for model in (qw.BaggingRegressor(Ridge(), 2), qw.VotingRegressor([("ridge", Ridge())])):
        with pytest.raises(ValueError, match="not a Ridge"):
            qw.on_gpu(model.fit(X, X[:, 0]))


def test_too_little_memory_is_an_error_that_says_so(monkeypatch):
    def refuse(*_):
        raise device.CudaAPIError(2, "Call to cuMemAlloc results in CUDA_ERROR_OUT_OF_MEMORY")

    if IS_SIMULATED:
        monkeypatch.setattr(cuda, "device_array", refuse)
    with pytest.raises(GPUError, match="too little memory: the next array needs 8,388,608 MiB"):
        device.allocate(2**40, np.int64)


def test_the_command_line_fits_and_predicts_on_the_device(tmp_path):
    X, y = mixed_table(40)
    X.assign(y=y["regression"]).to_csv(table := tmp_path / "table.csv", index=False)
    settings = ["--set=n_estimators=1", "--set=min_samples_leaf=12", "--no-score"]
    for name in ("cpu", "cuda"):
        model, output = f"{tmp_path}/{name}.qw", f"{tmp_path}/{name}.csv"
        fit = ["fit", str(table), "-t", "y", "-m", "boosting", "-o", model, *settings]
        assert main([*fit, "--device", name]) == 0
        assert qw.load(model).device == name
        assert main(["predict", model, str(table), "-o", output, "--device", name]) == 0
    assert (tmp_path / "cpu.csv").read_text() == (tmp_path / "cuda.csv").read_text()
