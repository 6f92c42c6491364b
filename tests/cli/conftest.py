import shutil

import pytest
from terminal import ROOT, Terminal


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "examples/penguins.csv", "p.csv")
    return Terminal(capsys)
