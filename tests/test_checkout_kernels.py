"""When a checkout compiles its kernels, and what a wheel's build needs of them."""

import os
import subprocess
import sys

import pytest
from terminal import ROOT, in_a_new_process

from quickwood.runtime.compiler.fingerprint import fingerprint
from quickwood.runtime.libraries import Export
from quickwood.runtime.signatures import declared_signatures

PROBE = '''
from typing import Annotated
import numpy as np
from quickwood.runtime.arrays import Array, record_type
from quickwood.runtime.jit import inline, kernel

STEP, TABLE, UNUSED = 1, np.arange(3), 5
ITEM = record_type(count=np.int32)

def plain():
    return UNUSED

@inline
def helper(number):
    """Adds a step."""
    return number + STEP + TABLE[0]

@kernel
def probe(items: Annotated[Array, ITEM]) -> int:
    return helper(items[0].count)
'''


def fingerprint_of(source):
    scope = {"__name__": "probe"}
    exec(source, scope)
    function = scope["probe"].function
    return fingerprint(Export(function, *declared_signatures(function)))


@pytest.mark.parametrize(
    ("old", "new", "compiles_again"),
    [
        ("UNUSED = 1,", "UNUSED = 2,", True),
        ("UNUSED = 1,", "UNUSED = 1.0,", True),
        ("arange(3)", "arange(1, 4)", True),
        ("np.int32", "np.int64", True),
        ("number + STEP", "number - STEP", True),
        ("items[0]", "items[1]", True),
        ("return UNUSED", "return -UNUSED", False),
        ("(3), 5", "(3), 6", False),
        ("Adds a step.", "Steps.", False),
        ("@inline", "# A comment.\n@inline", False),
    ],
)
def test_only_what_a_kernel_uses_changes_its_fingerprint(old, new, compiles_again):
    assert (fingerprint_of(PROBE.replace(old, new)) != fingerprint_of(PROBE)) == compiles_again


def test_processes_that_need_a_kernel_at_once_compile_it_once(tmp_path):
    (tmp_path / "probe.py").write_text(PROBE)
    code = "from probe import *; import sys; print(probe(np.ones(1, ITEM)), 'numba' in sys.modules)"
    variables = {"PYTHONPATH": str(ROOT / "src"), "QUICKWOOD_KERNELS": str(tmp_path / "kernels")}
    options = {"cwd": tmp_path, "env": os.environ | variables, "stdout": subprocess.PIPE}

    def answers(n):
        started = [subprocess.Popen([sys.executable, "-c", code], **options) for _ in range(n)]
        return [process.communicate(timeout=600)[0].decode().split() for process in started]

    assert [number for number, _ in answers(3)] == ["2"] * 3
    assert len(list(tmp_path.glob("kernels/probe-*"))) == 3  # The IR, the object and the library.
    assert answers(1) == [["2", "False"]]


EXPORTS = """
import sys
sys.modules.update(dict.fromkeys(["scipy", "sklearn", "narwhals", "polars", "joblib", "pandas"]))
from quickwood.runtime.compiler.package import package_exports
symbols = [export.symbol for export in package_exports()]
print(len(symbols), len(set(symbols)))
"""


def test_every_kernel_declares_its_signatures_and_imports_with_numpy_alone():
    n_exports, n_symbols = map(int, in_a_new_process("-c", EXPORTS).stdout.split())
    assert n_exports == n_symbols > 50
