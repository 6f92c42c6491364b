import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import report
from benchmarks.cases import SUITES
from benchmarks.targets import TARGETS, Target


def record(name, **results):
    return {"suite": "forest", "name": name, "results": results}


def test_every_suite_has_targets_and_distinct_cases():
    assert SUITES.keys() == TARGETS.keys()
    for cases in SUITES.values():
        assert len({case.name for case in cases}) == len(cases)


def test_verdicts_use_the_fastest_peer_and_the_first_peers_loss():
    exact, rough = {"fit": 40, "loss": 1.0}, {"fit": 8, "loss": 2.0}
    records = [
        record("a", quickwood={"fit": 1, "loss": 1.21}, exact=exact, rough=rough),
        record("b", quickwood={"fit": 4, "loss": 1.0}, exact=exact, rough=rough),
    ]
    target = Target("fit", mean=3, each=3)
    assert report.verdicts(target, report.rows_for(target, records)) == [
        "Geometric mean 4.00x, target 3x: met.",
        "Worst 2.00x, target 3x: **missed**.",
        "Loss +10.0% in geometric mean, target level: **missed**.",
    ]
    assert report.summary(target, report.rows_for(target, records)) == [
        "Geometric mean 4.00x, worst 2.00x.",
        "Loss +10.0% in geometric mean.",
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="the harness reads memory from /proc")
def test_a_small_run_prints_and_saves_both_libraries_figures(tmp_path):
    output = tmp_path / "results.json"
    command = [sys.executable, "-m", "benchmarks", "tree", "--only=entropy", "--scale=0.01"]
    root = Path(__file__).parent.parent
    printed = subprocess.check_output([*command, "--output", output], cwd=root, text=True)
    assert "| Case | quickwood | scikit-learn | Ratio | Our loss |" in printed
    (case,) = json.loads(output.read_text())["cases"]
    ours, theirs = case["results"].values()
    assert ours["loss"] == pytest.approx(theirs["loss"], rel=0.3)
