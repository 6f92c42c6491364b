import pytest
from distributed import Client, LocalCluster

from quickwood.backends.dask.cluster import Cluster


@pytest.fixture(scope="package")
def client(tmp_path_factory):
    """Three workers, of which one has two threads."""
    folder = str(tmp_path_factory.mktemp("workers"))
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": folder}
    with LocalCluster(n_workers=0, threads_per_worker=1, memory_limit="4GB", **options) as local:
        spec = local.new_spec
        for name, n_threads in enumerate([1, 2, 1]):
            local.worker_spec[name] = {
                **spec,
                "options": {**spec["options"], "nthreads": n_threads},
            }
        local.scale(3)
        with Client(local) as client:
            client.wait_for_workers(3)
            yield client


@pytest.fixture
def use_workers(monkeypatch):
    """A function that limits how many workers get a booster's rows."""
    workers = Cluster.workers
    return lambda count: monkeypatch.setattr(Cluster, "workers", lambda self: workers(self)[:count])


@pytest.fixture
def large(monkeypatch, use_workers):
    """Tables of over 500 rows count as too large for one machine's trials."""
    use_workers(1)  # A default grows many trees, and exchanges would take most of the time.
    for module in ("dask.estimators", "dask.boosting_fit", "selection.trials"):
        monkeypatch.setattr(f"quickwood.{module}.TRIAL_ROWS", 500)
