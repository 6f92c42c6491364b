import re
import shutil
from pathlib import Path

import polars as pl
import pytest
from terminal import ROOT, SMALL, noisy_table

from quickwood.cli.tables import formats


def test_the_manual_runs(run):
    shutil.copytree(ROOT / "examples", "examples")
    manual = (ROOT / "docs/command-line.md").read_text(encoding="utf-8")
    for line in re.findall(r"^quickwood (?!warmup)(.*)", manual, re.MULTILINE):
        run(line + (f" {SMALL}" if line.startswith("compare") or "boosting" in line else ""))
    assert Path("tree.png").read_bytes().startswith(b"\x89PNG")
    assert "bill_length_mm" in Path("penguins.html").read_text(encoding="utf-8")
    assert Path("penguins.onnx").stat().st_size > 1000


def test_a_folder_is_not_taken_for_the_training_file_or_written_over(run):
    for seed, folder in enumerate([Path("old"), Path("new")]):
        folder.mkdir()
        noisy_table(seed=seed).write_parquet(folder / "part.parquet")
    run(f"fit old -t y {SMALL} -o m.qw")
    assert "trained on this file" not in run("evaluate m.qw new")
    assert "also an input" in run.error("predict m.qw new -o new/part.parquet")
    assert pl.read_parquet("new/part.parquet").equals(noisy_table(seed=1))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit absent.csv -t a", "absent.csv: No such file"),
        ("fit p.csv", "--target"),
        ("fit p.csv -t specis", "did you mean 'species'"),
        ("fit p.csv -t 0", "positions run from 1 to 8"),
        ("fit p.csv -t 1 --set max_dept=2", "did you mean 'max_depth'"),
        ("fit p.csv -t 1 --set max_depth=-2 -o old.csv", "max_depth"),
        ("fit p.csv -t 1 --task regression", "'Adelie' on line 2 is not a number"),
        ("fit p.csv -t 1 --weight body_mass_g", "line 5 is missing"),
        ("fit p.csv -t 1 --sheet x", "--sheet does not apply"),
        ("fit p.csv -t 1 -o ./p.csv", "also an input"),
        ("fit p.csv -t 1 -o nowhere/m.qw", "no folder nowhere"),
        ("cv p.csv -t 1 --group island", "3 groups are too few for 5 folds"),
        ("predict m.qw p.csv -o m.qw", "also an input"),
        ("predict m.qw old.csv -o p.csv", "lacks 'island'"),
        ("predict m.qw p.csv --threshold 0.5", "needs --positive-label"),
        ("predict m.qw p.csv --quantiles 0.5 -o old.csv", "--set quantiles=true"),
        ("predict p.csv m.qw", "p.csv"),
        ("show m.qw --tree 2", "the model has 1"),
    ],
)
def test_an_error_is_one_line_and_changes_no_file(run, line, message):
    run("fit p.csv -t species -m tree --no-score -o m.qw")
    Path("old.csv").write_text("a,b\n1,2\n")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in run.error(line)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_late_fault_leaves_the_old_output(run, monkeypatch):
    run("fit p.csv -t species -m tree --no-score -o m.qw")
    monkeypatch.setattr(formats, "BLOCK_BYTES", 2000)
    Path("late.csv").write_text(Path("p.csv").read_text() + "Gentoo,Dream,long,1,1,1,male,2009\n")
    Path("o.csv").write_text("old")
    assert "'long' on line 346" in run.error("predict m.qw late.csv -o o.csv")
    assert Path("o.csv").read_text() == "old"
