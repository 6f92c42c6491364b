"""Running commands in tests, and tables to run them on."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl

from quickwood.cli import main

ROOT = Path(__file__).parents[1]
PENGUINS = pl.read_csv(ROOT / "examples/penguins.csv", null_values="NA")
SMALL = "--set n_estimators=10"


class Terminal:
    def __init__(self, capture):
        self._capture = capture

    def _run(self, line):
        status = main(shlex.split(line))
        self.out, self.err = self._capture.readouterr()
        return status

    def __call__(self, line):
        assert self._run(line) == 0, self.err
        return self.out

    def json(self, line):
        return json.loads(self(f"{line} --json"))

    def rows(self, line, **options):
        return pl.read_csv(self(line).encode(), **options)

    def error(self, line):
        assert self._run(line) != 0
        assert self.err.startswith("error: ") and self.err.count("\n") == 1
        return self.err


def noisy_table(n_rows=300, seed=0):
    random = np.random.default_rng(seed)
    x, z = random.normal(size=(2, n_rows))
    label = np.where(x + random.normal(size=n_rows) > 0.5, "yes", "no")
    return pl.DataFrame({"x": x, "z": z, "y": label})


def in_a_new_process(*arguments):
    command, environment = [sys.executable, *arguments], {"PYTHONPATH": str(ROOT / "src")}
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert result.returncode == 0, result.stderr
    return result
