"""Jobs that time whole processes of the command line."""

import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pyarrow as pa
from pyarrow import csv

from benchmarks.jobs import Figures, Run
from benchmarks.learners import PLAIN_BOOSTER

ROOT = Path(__file__).parent.parent
QUICKWOOD = ["-m", "quickwood"]

# A child's peak memory starts from its parent's, so a small process stands between.
_LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run([sys.executable, *sys.argv[1:]], stdout=subprocess.DEVNULL, check=True)
print(time.perf_counter() - start, 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def _python(run: Run, arguments: list, repeats: int = 1) -> dict[str, float]:
    command = [sys.executable, "-c", _LAUNCHER, *map(str, arguments)]
    environment = {"PYTHONDONTWRITEBYTECODE": ""}  # An installed package has its bytecode.
    options = {"cwd": run.scratch, "env": {**os.environ, **environment}, "text": True}
    outputs = [subprocess.check_output(command, **options).split() for _ in range(repeats)]
    seconds, peak = sorted((float(time), int(peak)) for time, peak in outputs)[repeats // 2]
    return {"command": seconds, "process memory": peak}


def _write_csv(run: Run, name: str, rows: int | None = None, copies: int = 1) -> str:
    frame = pd.DataFrame(run.table.X[:rows]).rename(columns=str).round(4)
    table = pa.Table.from_pandas(frame.assign(target=run.table.y[:rows]), preserve_index=False)
    csv.write_csv(pa.concat_tables([table] * copies), run.scratch / name)
    return name


def show_help(run: Run) -> Figures:
    yield run.library, {"--help": _python(run, [*QUICKWOOD, "--help"], repeats=3)["command"]}


def fit_penguins(run: Run) -> Figures:
    fit = [*QUICKWOOD, "fit", ROOT / "examples/penguins.csv", "--target", "species"]
    yield run.library, {"fit penguins": _python(run, fit, repeats=3)["command"]}


def _script(run: Run, name: str, file: str) -> list:
    if name == "compare":
        return [ROOT / "benchmarks/sklearn_script.py", file, repr(run.settings)]
    return [ROOT / "benchmarks/lightgbm_script.py", name, file, repr(run.settings)]


def _command_line(run: Run, name: str, file: str) -> list:
    if run.library != "quickwood":
        return _script(run, name, file)
    settings = run.settings if name == "compare" else PLAIN_BOOSTER | run.settings
    training = [file, "--target=target", *(f"--set={k}={v}" for k, v in settings.items())]
    arguments = {
        "fit": [*training, "--model=boosting", "--output=model.qw"],
        "cv": [*training, "--model=boosting"],
        "compare": training,
        "predict": ["model.qw", file, "--output=output.csv"],
        "explain": ["model.qw", file, "--output=output.csv"],
        "evaluate": ["model.qw", file],
        "report": ["model.qw", file],
        "show": ["model.qw"],
        "export": ["model.qw", "--output=model.onnx"],
        "convert": ["model.txt", "--output=model.qw"],
    }
    return [*QUICKWOOD, name, *arguments[name]]


def command(name: str, run: Run, copies: int = 1) -> Figures:
    """A command on the table as CSV, after a small one that fills the file cache."""
    sample = _write_csv(run, "sample.csv", rows=5_000)
    if name not in ("fit", "cv", "compare"):
        _python(run, (_script if name == "convert" else _command_line)(run, "fit", sample))
    if run.library == "quickwood":
        _python(run, _command_line(run, name, sample))
    file = _write_csv(run, "table.csv", copies=copies)
    yield run.library, _python(run, _command_line(run, name, file))
