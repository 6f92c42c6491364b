"""The disk cache of kernels, through processes that run a small copy of the package."""

import os
import shutil
import subprocess
import sys

import pytest

from quickwood.runtime.cache import PACKAGE

PROBE = """
from quickwood.constant import VALUE
from quickwood.runtime.jit import kernel

@kernel
def probe():
    return VALUE
"""
REPORT = "print(probe(), 'cached' if probe.stats.cache_hits else 'compiled')"


@pytest.fixture
def package(tmp_path):
    root = tmp_path / "quickwood"
    shutil.copytree(PACKAGE / "runtime", root / "runtime")
    (root / "__init__.py").touch()
    (root / "constant.py").write_text("VALUE = 1")
    (root / "probe.py").write_text(PROBE)
    return root


def start(package, first="pass"):
    home = str(package.parent / "home")
    environment = os.environ | {"NUMBA_CACHE_DIR": "", "HOME": home, "XDG_CACHE_HOME": home}
    code = f"from quickwood.probe import probe\n{first}\n{REPORT}"
    return subprocess.Popen(
        [sys.executable, "-c", code], cwd=package.parent, env=environment, text=True,
        stdout=subprocess.PIPE,
    )  # fmt: skip


def answer(process):
    return process.communicate(timeout=600)[0].strip()


def test_processes_that_compile_at_once_leave_one_file_and_damage_is_repaired(package):
    assert {answer(process)[0] for process in [start(package) for _ in range(3)]} == {"1"}
    (file,) = package.glob("__pycache__/kernels/*")
    assert answer(start(package)) == "1 cached"
    file.write_bytes(file.read_bytes()[:500])
    assert answer(start(package)) == "1 compiled"
    assert file.stat().st_size > 500


def test_an_upgrade_is_seen_even_if_it_came_under_a_running_process(package):
    upgrade = "import pathlib; pathlib.Path('quickwood/constant.py').write_text('VALUE = 22')"
    assert answer(start(package, upgrade)) == "1 compiled"
    assert answer(start(package)) == "22 compiled"


def test_an_install_that_cannot_be_written_uses_the_users_cache_or_none(package):
    (package / "__pycache__").touch()  # Unlike permissions, a file in the way also stops root.
    assert [answer(start(package)) for _ in range(2)] == ["1 compiled", "1 cached"]
    shutil.rmtree(package.parent / "home")
    (package.parent / "home").touch()
    assert answer(start(package)) == "1 compiled"
