"""The GPU path with no GPU: its kernels under the simulator, their PTX, and its errors.

The simulator replaces CUDA's driver for a whole process, so each part has a process of its own.
"""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import quickwood as qw
from quickwood.cli import main

HERE = Path(__file__).parent
SOURCES = Path(qw.__file__).parent
needs_numba_cuda = pytest.mark.skipif(
    importlib.util.find_spec("numba_cuda") is None, reason="numba-cuda is not installed"
)


def run_python(*arguments, **variables):
    environment = {**os.environ, "PYTHONPATH": str(SOURCES.parent), **variables}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command,
        env=environment,
        cwd=HERE.parent.parent,
        capture_output=True,
        text=True,
        timeout=1200,
    )


@needs_numba_cuda
def test_the_kernels_agree_with_the_cpu_under_the_simulator():
    arguments = ["-m", "pytest", "-q", "-p", "no:cacheprovider", HERE / "device_checks.py"]
    outcome = run_python(*arguments, QUICKWOOD_SIMULATED_GPU="1")
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr


@needs_numba_cuda
def test_cuda_is_left_alone_until_asked_for_and_no_gpu_is_an_error():
    script = """
import sys, numpy as np, quickwood as qw
X = np.arange(50.0)[:, None]
model = qw.GradientBoostingRegressor(n_estimators=1).fit(X, X[:, 0])
model.set_params(device="cuda").predict(X)
print(sorted({"numba.cuda", "cuda.bindings"} & set(sys.modules)))
for use in (lambda: model.fit(X, X[:, 0]), lambda: qw.on_gpu(model)):
    try:
        use()
    except OSError as error:
        print(error)
"""
    outcome = run_python("-c", script, CUDA_VISIBLE_DEVICES="")
    assert outcome.returncode == 0, outcome.stderr
    modules, *errors = outcome.stdout.splitlines()
    assert modules == "[]"
    assert [error.partition(":")[0] for error in errors] == ["No CUDA GPU can be used"] * 2


@pytest.mark.parametrize("loss", ["absolute_error", lambda y, raw: (raw - y, np.ones_like(y))])
def test_losses_that_the_gpu_lacks_are_refused(loss):
    with pytest.raises(ValueError, match="device='cuda' does not support"):
        qw.GradientBoostingRegressor(loss=loss, device="cuda").fit([[0], [1]], [0, 1])


def test_the_command_line_refuses_to_train_a_forest_on_the_gpu(capsys):
    table = HERE.parent.parent / "examples" / "penguins.csv"
    assert main(["fit", str(table), "-t", "species", "-m", "forest", "--device", "cuda"]) == 1
    assert "--device cuda trains only --model boosting" in capsys.readouterr().err


@needs_numba_cuda
def test_a_kernel_is_compiled_once_unless_its_file_is_damaged(tmp_path):
    script = """
import sys, numpy as np
from quickwood.backends.cuda.cache import machine_code
from quickwood.backends.cuda.rows import take_rows
floats, ints = np.dtype(np.float64), np.dtype(np.int64)
code = machine_code(take_rows, (floats, ints, "int", "int", floats), 256, (8, 0))
print(code[1:4].decode(), "quickwood.backends.cuda.compiler" in sys.modules)
"""

    def run():
        return run_python("-c", script, QUICKWOOD_KERNELS=str(tmp_path)).stdout.split()

    assert [run(), run()] == [["ELF", "True"], ["ELF", "False"]]
    (path,) = tmp_path.glob("*.cubin")
    path.write_bytes(path.read_bytes()[:-9])
    assert run() == ["ELF", "True"]
