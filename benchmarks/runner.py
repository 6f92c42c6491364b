"""Runs a case for one library at a time, each in a process of its own.

The processes are forked from one that has already imported the libraries and loaded the table, and
that never runs a peer, as their thread pools do not survive a fork.
"""

import collections
import gc
import hashlib
import importlib
import importlib.metadata
import json
import multiprocessing
import os
import platform
import re
import signal
import statistics
import tempfile
import traceback
import warnings
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from benchmarks import jobs, tables
from benchmarks.cases import Case
from benchmarks.learners import LEARNERS
from quickwood.runtime.threads import thread_count

CACHE = Path(__file__).parent.parent / ".benchmarks_cache"
PEER_PACKAGES = "scikit-learn scikit-learn-intelex lightgbm xgboost-cpu catboost ydf shap "
PEER_PACKAGES += "quantile-forest onnxruntime pandas numpy numba"
Results = dict[str, dict[str, Any]]  # Figures, or an "error", for each library.


class Options(NamedTuple):
    data: Path
    scale: float = 1
    trees: float = 1
    reuse_peers: bool = False
    slow_peers: bool = False
    timeout: float = 180


def describe_machine() -> dict[str, Any]:
    versions = {package.name: package.version for package in importlib.metadata.distributions()}
    return {
        "cpu": re.search(r"model name\s*: (.*)|$", Path("/proc/cpuinfo").read_text())[1],
        "threads": thread_count(),
        "python": platform.python_version(),
        "versions": {name: versions.get(name) for name in PEER_PACKAGES.split()},
    }


def run_case(case: Case, options: Options, machine: dict[str, Any]) -> Results:
    results: Results = {}
    peers = case.peers + (case.slow_peers if options.slow_peers else ())
    for library in peers:
        job = getattr(case.job, "func", case.job).__name__
        identity = (case.name, case.model, job, library, options.scale, options.trees, machine)
        cached = CACHE / f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:24]}.json"
        if options.reuse_peers and cached.exists():
            results |= json.loads(cached.read_text())
            continue
        results |= (figures := _in_child(case, library, options))
        if "error" not in figures[library]:
            CACHE.mkdir(exist_ok=True)
            cached.write_text(json.dumps(figures))
    if case.recorded and options.scale == 1:
        record = json.loads((options.data / "peer_defaults.json").read_text())["tables"][case.table]
        for library, name in case.recorded.items():
            figures = {"fit": record[name]["seconds"], "loss": record[name]["loss"]}
            results.setdefault(library, {**figures, "recorded": True})
    return _in_child(case, "quickwood", options) | results


def preload_kernels(cases: list[Case]) -> None:
    """Load the common kernels once, here, to spare every forked process the wait."""
    for kind in {case.model.kind for case in cases} & {"tree", "forest", "boosting"}:
        for made in [tables.Made(2, 500, 8), tables.Made(0, 500, 8, "text")]:
            (table,) = tables.load(made, Path(), 1, False)
            settings = {} if kind == "tree" else {"n_estimators": 2}
            LEARNERS["quickwood"](kind, settings, table, 1).predict(table.X)


def _folds(case: Case, options: Options) -> list[Any]:
    if not case.table:
        return [None]
    return tables.load(case.table, options.data, options.scale, bool(case.recorded))


def _in_child(case: Case, library: str, options: Options) -> Results:
    environment = case.environment if library == "quickwood" else None
    context = multiprocessing.get_context("spawn" if environment else "fork")
    _folds(case, options)
    if library != "YDF":  # Its import starts threads.
        importlib.import_module(LEARNERS[library].package)
    receiver, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as scratch, mock.patch.dict(os.environ, environment or {}):
        child = context.Process(target=_work, args=(case, library, options, Path(scratch), sender))
        child.start()
        sender.close()
        try:
            if not receiver.poll(options.timeout):
                return {library: {"error": f"took over {options.timeout:g} s"}}
            return receiver.recv()
        except EOFError:
            return {library: {"error": "crashed"}}
        finally:
            _stop(child)


def _stop(child: Any) -> None:
    """End the child and any command that it is running."""
    if os.getpgid(child.pid) == child.pid:
        os.killpg(child.pid, signal.SIGKILL)
    child.kill()
    child.join()


def _work(case: Case, library: str, options: Options, scratch: Path, sender: Any) -> None:
    os.setpgid(0, 0)
    gc.freeze()  # Else every collection would walk, and so copy, all that was inherited.
    warnings.simplefilter("ignore")
    importlib.import_module(LEARNERS[library].package)
    settings = jobs.resized(case.model.settings, options.trees)
    threads = case.threads or thread_count()
    seen: dict[str, Any] = collections.defaultdict(lambda: collections.defaultdict(list))
    failure = {}
    try:
        for table in _folds(case, options):
            if "polars" in str(case.table):
                import polars

                X, X_test = polars.from_pandas(table.X), polars.from_pandas(table.X_test)
                table = table._replace(X=X, X_test=X_test)
            run = jobs.Run(
                library, case.model.kind, settings, table, threads, options.scale, scratch
            )
            for engine, figures in case.job(run):
                for name, value in figures.items():
                    seen[engine][name].append(value)
    except Exception as error:  # One library's failure must not lose the others' figures.
        traceback.print_exc()
        failure = {"error": f"{type(error).__name__}: {error}".splitlines()[0][:200]}
    results = {
        engine: {name: statistics.fmean(values) for name, values in figures.items()}
        for engine, figures in seen.items()
    }
    results.setdefault(library, {}).update(failure)
    sender.send(results)
