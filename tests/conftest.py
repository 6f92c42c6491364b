import importlib.util
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from quickwood.runtime.compiler import store

TESTS = Path(__file__).parent
KERNEL_FOLDERS = {TESTS / name for name in ("grow", "predict", "runtime")}

os.environ["MPLBACKEND"] = "Agg"
# Other libraries' spinning OpenMP threads crawl when test processes share the cores.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

# A wheel is tested without Numba, where a test cannot define a kernel of its own.
if importlib.util.find_spec("numba") is None:
    store.own_library = lambda export: pytest.skip("its own kernel needs Numba")

# A test's first example may compile kernels, so nothing here depends on time.
settings.register_profile(
    "quick",
    max_examples=40,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=2000)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if KERNEL_FOLDERS.intersection(item.path.parents):
            item.add_marker(pytest.mark.kernels)


@pytest.fixture(autouse=True)
def threads_as_asked(monkeypatch):
    """Tests that ask for more threads than this machine has cores get them."""
    monkeypatch.setattr("quickwood.runtime.threads._most_threads", lambda: 8)


@pytest.fixture(scope="session")
def shared_data():
    """The folder of real tables, which are not in the repository."""
    folder = TESTS.parent / os.environ.get("QUICKWOOD_DATA", "../shared/data")
    if not folder.is_dir():
        pytest.skip("the real tables are absent: set QUICKWOOD_DATA to their folder")
    return folder.resolve()
