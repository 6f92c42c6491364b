"""The GPU path with no GPU: its kernels under the simulator, their PTX, and its errors.

The simulator is chosen when numba-cuda is imported, so each part has a process of its own.
"""

import importlib.util
import json
import os
import re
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
        command, env=environment, cwd=HERE.parent.parent, capture_output=True, text=True
    )


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    """The outcome of `device_checks.py`, and the file of the launches that it made."""
    launches = tmp_path_factory.mktemp("gpu") / "launches"
    arguments = ["-m", "pytest", "-q", "-p", "no:cacheprovider", HERE / "device_checks.py"]
    variables = {"NUMBA_ENABLE_CUDASIM": "1", "QUICKWOOD_LAUNCHES": str(launches)}
    return run_python(*arguments, **variables), launches


@needs_numba_cuda
def test_the_kernels_agree_with_the_cpu_under_the_simulator(simulated):
    outcome, _ = simulated
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr


@needs_numba_cuda
def test_every_kernel_compiles_to_ptx(simulated):
    outcome = run_python(HERE / "compile_ptx.py", simulated[1], NUMBA_ENABLE_CUDASIM="0")
    assert outcome.returncode == 0, outcome.stderr
    compiled = json.loads(outcome.stdout)
    sources = "".join(path.read_text() for path in SOURCES.glob("backends/cuda/*.py"))
    names = re.findall(r"^@DeviceKernel\ndef (\w+)", sources, re.MULTILINE)
    ptx = {(kernel["name"], kernel["target"]): kernel["ptx"] for kernel in compiled}
    assert set(ptx) == {(name, target) for name in names for target in ("sm_80", "sm_90")}
    for (name, target), text in ptx.items():
        assert f".target {target}" in text and ".visible .entry" in text, name
        # Without a rounding mode, the assembler may fuse what the CPU does not.
        assert not re.search(r"\b(mul|add|sub)\.f(32|64)", text), name
        assert all(int(size) < 1024 for size in re.findall(r"local_depot\d+\[(\d+)\]", text)), name
    assert "atom.shared.add.u64" in ptx["build_histograms", "sm_80"]
    assert "fma.rn.f32" in ptx["search_pairs", "sm_80"]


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
    outcome = run_python("-c", script, CUDA_VISIBLE_DEVICES="", NUMBA_ENABLE_CUDASIM="0")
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
    assert main(["fit", str(table), "--target", "species", "--device", "cuda"]) == 1
    assert "--device cuda trains only --model boosting" in capsys.readouterr().err
