"""The GPU's kernels against the CPU's, on a real GPU or with QUICKWOOD_SIMULATED_GPU=1.

pytest does not collect this file by itself: `test_gpu.py` and `benchmarks/gpu.py` run it.
"""

import concurrent.futures
import os
import re
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse
from mixed_tables import members, mixed_table
from numba import cuda
from random_ensembles import random_ensemble, random_table

import quickwood as qw
from quickwood.backends.cuda import GPUError, device, prediction, shared
from quickwood.backends.cuda.prediction import DeviceEnsemble
from quickwood.cli import main
from quickwood.estimators.gpu import gpu_booster
from quickwood.features.lookup import Lookup
from quickwood.features.weighted_sum import WeightedSum
from quickwood.grow.boost import planner
from quickwood.grow.boost.extension import Extension
from quickwood.grow.boost.problem import Problem
from quickwood.grow.boost.state import Rules
from quickwood.objectives.log_loss import log_loss
from quickwood.predict.scores import predict_raw

IS_SIMULATED = os.environ.get("QUICKWOOD_SIMULATED_GPU") == "1"
if IS_SIMULATED:
    import simulator

    simulator.install()
only_simulated = pytest.mark.skipif(not IS_SIMULATED, reason="it needs the simulated driver")
only_real = pytest.mark.skipif(IS_SIMULATED, reason="it is too large to simulate")

SIZES = [150] if IS_SIMULATED else [150, 60_000, 1_000_000]
SMALL = {
    "n_estimators": 2, "learning_rate": 0.5, "max_leaf_nodes": 5, "min_samples_leaf": 3,
    "max_bins": 40, "random_state": 0,
}  # fmt: skip
LARGER = {} if IS_SIMULATED else {"n_estimators": 8, "max_leaf_nodes": 63, "max_bins": 255}


def foreign_array(values, view=lambda values: values):
    """Another library's array on the current GPU, or a view of one."""
    array, seen = device.upload(values), view(values)
    address = array.address + seen.ctypes.data - values.ctypes.data
    interface = seen.__array_interface__ | {"data": (address, False), "version": 2}
    return SimpleNamespace(array=array, __cuda_array_interface__=interface)


def fit_both(kind, X, y, sample_weight=None, **settings):
    settings = SMALL | LARGER | settings
    return [kind(**settings, device=name).fit(X, y, sample_weight) for name in ("cpu", "cuda")]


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
@pytest.mark.parametrize("spread", [0.3, 4], ids=["mild", "wide"])
def test_weights_grow_the_same_trees(n_rows, spread):
    X, y = mixed_table(n_rows)
    weights = np.exp(spread * np.random.default_rng(0).normal(size=n_rows))
    assert_same_trees(*fit_both(qw.GradientBoostingRegressor, X, y["regression"], weights))


@pytest.mark.parametrize("n_columns", [1, 13, 70])
def test_columns_of_any_number_fill_their_tiles(n_columns):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100 if IS_SIMULATED else 100_000, n_columns))
    y = X[:, -1] + X[:, n_columns // 2]
    assert_same_trees(*fit_both(qw.GradientBoostingRegressor, X, y, n_estimators=1))


@pytest.mark.parametrize("n_levels", [37] if IS_SIMULATED else [37, 250, 3000])
def test_a_category_of_many_levels_with_rare_ones_and_ties(n_levels):
    rng = np.random.default_rng(0)
    X = (n_levels * rng.random((25 * n_levels, 1)) ** 2).astype(int)
    y = rng.integers(9, size=n_levels)[X[:, 0]].astype(float)
    X = np.column_stack([X, rng.random(len(X))])  # So that no row is a copy.
    settings = {"categorical_features": [0], "max_bins": max(n_levels, 40), "n_estimators": 2}
    assert_same_trees(*fit_both(qw.GradientBoostingRegressor, X, y, **settings))


@only_real
def test_sums_of_many_equal_gradients_do_not_overflow_in_a_block():
    X = (np.arange(40_000_000) % 1000).clip(0, 2).astype(np.float32)[:, None]
    weights = np.where(X[:, 0] == 2, 1.999, 1e-7)
    settings = {"n_estimators": 1, "max_leaf_nodes": 3, "min_child_weight": 0}
    y = np.array([5.0, -3, 0])[X[:, 0].astype(int)]
    assert_same_trees(*fit_both(qw.GradientBoostingRegressor, X, y, weights, **settings))


@only_real
def test_trees_of_thousands_of_leaves():
    X, y = mixed_table(50_000)
    settings = {"n_estimators": 2, "max_leaf_nodes": None}
    assert_same_trees(*fit_both(qw.GradientBoostingRegressor, X, y["regression"], **settings))


@only_simulated
def test_full_warps_do_not_hang(monkeypatch):
    monkeypatch.setattr(simulator.SIZES, "warp_size", 32)
    monkeypatch.setattr(simulator.SIZES, "block_size", 64)
    X, y = mixed_table(100)
    settings = {"n_estimators": 1, "max_leaf_nodes": 3}
    models = fit_both(qw.GradientBoostingRegressor, X.iloc[:, :2], y["regression"], **settings)
    assert_same_trees(*models)


@only_simulated
@pytest.mark.parametrize(("task", "n_launches"), [("binary", 2), ("multiclass", 5)])
def test_a_round_takes_a_launch_a_tree_and_one_copy(task, n_launches):
    """The other launches sum the loss, and the exponents of several classes."""
    X, y = mixed_table(60)
    settings = SMALL | {"early_stopping": True, "device": "cuda", "shared_trees": False}
    counts = []
    for n_rounds in (1, 2):
        simulator.CALLS.clear()
        qw.GradientBoostingClassifier(**settings | {"n_estimators": n_rounds}).fit(X, y[task])
        counts.append(simulator.CALLS.copy())
    assert counts[1] - counts[0] == {"launch": n_launches, "download": 1}


def test_a_column_of_two_byte_bins_that_outgrows_shared_memory_and_a_sparse_table():
    rng, settings = np.random.default_rng(0), {"n_estimators": 1, "max_leaf_nodes": 3}
    X = rng.normal(size=(400 if IS_SIMULATED else 30_000, 1))
    kind = qw.GradientBoostingRegressor
    assert_same_trees(*fit_both(kind, X, np.sin(3 * X[:, 0]), max_bins=9000, **settings))
    X = scipy.sparse.random(80, 5, 0.07, "csr", rng=rng, data_rvs=lambda n: rng.normal(size=n))
    cpu, gpu = fit_both(kind, X, X @ np.ones(5), min_samples_leaf=1, **settings)
    assert_same_trees(cpu, gpu)
    np.testing.assert_allclose(qw.on_gpu(gpu).predict(X.tocsc()), cpu.predict(X))


def test_histograms_that_do_not_fit_the_pool_are_rebuilt(monkeypatch):
    monkeypatch.setattr(planner, "_POOL_BYTES", 3000)
    X, y = mixed_table(80)
    settings = {"n_estimators": 1, "max_leaf_nodes": 9}
    assert_same_trees(*fit_both(qw.GradientBoostingRegressor, X, y["regression"], **settings))


@pytest.mark.parametrize("n_rows", SIZES)
@pytest.mark.parametrize(
    ("task", "loss"),
    [("binary", "log_loss"), ("multiclass", "log_loss")]
    + [("regression", loss) for loss in ["poisson", "huber", "gamma"]],
)
def test_other_losses_and_held_out_rows_grow_the_same_trees(n_rows, task, loss):
    X, y = mixed_table(n_rows)
    kind = qw.GradientBoostingRegressor if task == "regression" else qw.GradientBoostingClassifier
    settings = {"loss": loss, "early_stopping": True, "validation_fraction": 0.25}
    cpu, gpu = fit_both(kind, X, y[task], **settings)
    assert_same_trees(cpu, gpu)
    assert gpu.train_score_ == pytest.approx(cpu.train_score_, rel=1e-9)
    assert gpu.validation_score_ == pytest.approx(cpu.validation_score_, rel=1e-9)


@pytest.mark.parametrize(
    ("n_rows", "n_classes"), [(150, 11)] if IS_SIMULATED else [(150, 3), (200_000, 5), (70_000, 40)]
)
def test_shared_trees_are_the_same_and_go_on_alike(n_rows, n_classes, monkeypatch):
    monkeypatch.setattr(shared, "_SUM_BYTES", 20_000)
    X, y = mixed_table(n_rows)
    labels = y["regression"].argsort().argsort() * n_classes // n_rows
    weights = np.random.default_rng(0).random(n_rows) + 0.5
    settings = {"shared_trees": True, "warm_start": True, "early_stopping": True}
    cpu, gpu = fit_both(qw.GradientBoostingClassifier, X, labels, weights, **settings)
    assert_same_trees(cpu, gpu)
    assert gpu.validation_score_ == pytest.approx(cpu.validation_score_, rel=1e-9)
    for model in (cpu, gpu):
        model.set_params(n_estimators=model.n_estimators + 2).fit(X, labels, weights)
    assert_same_trees(cpu, gpu)


@pytest.mark.parametrize("is_shared", [False, True])
def test_held_out_scores_are_kept_as_they_were(is_shared):
    rng = np.random.default_rng(0)
    X, labels, ones = rng.normal(size=(60, 2)), np.arange(60.0) % 3, np.ones(60)
    problem = Problem([X], np.zeros(2, np.int32), labels, ones, log_loss(3), 20, 1)
    booster = problem.booster(
        gpu_booster()(is_shared), problem.features(Extension()), Rules(max_leaves=2), 1.0,
        X[:, 0] > 1, rng.normal(size=(3, 60)), 1,
    )  # fmt: skip
    expected, kept = booster.scores(True), booster.keep_held_out_scores()
    booster.add_round([1] if is_shared else [1, 2, 3])
    np.testing.assert_array_equal(kept(), expected)
    assert not np.array_equal(booster.scores(True), expected)


@only_real
@pytest.mark.parametrize("task", ["regression", "multiclass"])
def test_the_default_model_is_the_cpus(task):
    X, y = mixed_table(150_000)
    kind = qw.GradientBoostingRegressor if task == "regression" else qw.GradientBoostingClassifier
    assert_same_trees(*(kind(random_state=0, device=on).fit(X, y[task]) for on in ("cpu", "cuda")))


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
    found = moved.predict_proba(foreign_array(X[:20].T.copy(), np.transpose))
    np.testing.assert_allclose(found, model.predict_proba(X[:20]))
    with pytest.raises(ValueError, match=r"in 2 columns, but X has shape \(4, 3\)"):
        moved.predict(foreign_array(np.zeros((4, 3))))
    X, y = mixed_table(60)
    with pytest.raises(ValueError, match="'town' was fitted on text"):
        qw.on_gpu(qw.DecisionTreeRegressor().fit(X, y["regression"])).predict(
            foreign_array(np.zeros(X.shape))
        )


@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.int8, np.uint64, np.bool_])
def test_arrays_on_the_device_may_have_any_type_and_strides(dtype):
    X = np.random.default_rng(0).integers(5, size=(40, 6)).astype(dtype)

    def view(values):
        return values[::-2, ::2]

    model = qw.DecisionTreeRegressor().fit(view(X).astype(float), np.arange(20.0))
    moved = qw.on_gpu(model)
    expected = model.predict(view(X).astype(float))
    np.testing.assert_allclose(moved.predict(foreign_array(X, view)), expected)


def test_an_array_that_no_gpu_holds_is_refused():
    X = np.arange(20.0)[:, None]
    moved = qw.on_gpu(qw.DecisionTreeRegressor().fit(X, X[:, 0]))
    with pytest.raises(ValueError, match="no GPU holds its memory"):
        moved.predict(SimpleNamespace(__cuda_array_interface__=X.__array_interface__))


def test_each_gpu_predicts_its_own_arrays_and_a_fit_stays_on_its_gpu():
    """The simulator refuses a launch with another GPU's memory."""
    if len(cuda.gpus) < 2:
        pytest.skip("it needs two GPUs")
    X = np.arange(40.0)[:, None]
    with cuda.gpus[1]:
        model = qw.GradientBoostingRegressor(**SMALL, device="cuda").fit(X, X[:, 0])
        moved, on_second = qw.on_gpu(model), foreign_array(X)
        found = [moved.predict(X)]
    with concurrent.futures.ThreadPoolExecutor(1) as other_thread:
        found += other_thread.map(moved.predict, [X, on_second, foreign_array(X)])
    np.testing.assert_allclose(found, [model.predict(X)] * 4)


def test_other_libraries_members_are_refused():
    from sklearn.linear_model import Ridge

    X = np.arange(20.0)[:, None]
    for model in (qw.BaggingRegressor(Ridge(), 2), qw.VotingRegressor([("ridge", Ridge())])):
        with pytest.raises(ValueError, match="not a Ridge"):
            qw.on_gpu(model.fit(X, X[:, 0]))


def test_too_little_memory_is_an_error_that_says_so():
    with pytest.raises(GPUError, match="too little memory: the next array needs 8,388,608 MiB"):
        device.allocate(2**40, np.int64)


def test_the_command_line_fits_and_predicts_on_the_device(tmp_path):
    pytest.importorskip("polars")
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


@only_simulated
def test_every_kernel_compiles_for_a_gpu():
    from quickwood.backends.cuda.compiler import ptx_of

    X, y = mixed_table(40)
    model = qw.GradientBoostingClassifier(**SMALL, early_stopping=True, device="cuda")
    qw.on_gpu(model.fit(X, y["multiclass"])).predict(X)
    launches = {function: rest for function, *rest in sorted(simulator.LAUNCHED, key=str)}
    ptx = {kernel.__name__: ptx_of(kernel, *rest, (8, 0)) for kernel, rest in launches.items()}
    for name, text in ptx.items():
        assert f".entry {name}(" in text
        # Without a rounding mode, the assembler may fuse what the CPU does not.
        assert not re.search(r"\b(mul|add|sub)\.f(32|64)", text), name
    assert set(re.findall(r"atom\.shared\.\S+", ptx["grow_tree"])) == {"atom.shared.add.u32"}
    assert "fma.rn.f32" in ptx["grow_tree"]
