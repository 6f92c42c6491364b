"""The formats in which tables are published, and a command's model on other readers' frames."""

import datetime
import io

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pytest

import quickwood as qw
from quickwood.cli.dataset import Roles, read_dataset
from quickwood.cli.tables.table import ReadOptions


@pytest.fixture
def read(tmp_path):
    def read(content, target="y", **options):
        (tmp_path / "table").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_dataset(str(tmp_path / "table"), ReadOptions(**options), Roles(target))

    return read


def test_aligned_numbers_before_a_tab(read):
    text = '18.5   8   130.0  3504.\t"a coupe"\n 9.5   4   ?      2372.\t"a wagon"\n' * 3
    with pytest.raises(ValueError, match="--no-header"):
        read(text, "1")
    assert read(text, "1", header=False).features.rows()[:2] == [
        (8, 130, 3504, "a coupe"),
        (4, None, 2372, "a wagon"),
    ]


def test_spaces_within_cells_part_nothing(read):
    assert read("full name\ty\nAnn 1\t2\nBo 2\t3\n").features["full name"][0] == "Ann 1"


ARFF = """% Made up.
@RELATION plots
@ATTRIBUTE 'soil depth' NUMERIC
@attribute zone {1,2}
@attribute sown DATE "MM/dd/yyyy"
@attribute remark string
@attribute y {'winter wheat',oats}
@DATA
17.5, 1, 02/01/2023, 'it\\'s wet, 5%', 'winter wheat'
% A comment, between rows.
?,2,?,?,oats
{2 03/01/2023, 3 "dry, flat"}
"""


def test_arff_keeps_its_declared_kinds(read):
    data = read(ARFF)
    assert data.kinds == {"soil depth": "number", "zone": "text", "sown": "date", "remark": "text"}
    assert data.features.rows() == [
        (17.5, "1", datetime.datetime(2023, 2, 1), "it's wet, 5%"),
        (None, "2", None, None),
        (0, "1", datetime.datetime(2023, 3, 1), "dry, flat"),
    ]
    assert data.labels.to_list() == ["winter wheat", "oats", "winter wheat"]


def test_libsvm_files_need_not_mention_the_same_columns(read, run, tmp_path):
    text = "+1 qid:1 2:0.5 7:1 # a comment\n-1 qid:2 3:2\n"
    data = read(text, "label")
    assert data.features.to_dicts() == [{"f2": 0.5, "f3": 0, "f7": 1}, {"f2": 0, "f3": 2, "f7": 0}]
    assert data.labels.to_list() == [1, -1] and "qid" in data.notes[0]
    (tmp_path / "new").write_text("0 3:2 9:1\n")
    run("fit table --target label --model tree --no-score --output m.qw")
    run("predict m.qw new --output out.csv")
    assert pl.read_csv("out.csv")["prediction"].to_list() == [-1]


@pytest.mark.parametrize("form", ["to_parquet", "to_csv"])
@pytest.mark.parametrize("zone", ["+05:30", "-03:00"])
def test_an_offset_from_utc_is_kept(read, form, zone):
    when = pd.date_range("2024-01-01 09:00", periods=3, tz=zone)
    getattr(pd.DataFrame({"when": when, "y": 1}), form)(data := io.BytesIO(), index=False)
    found = read(data.getvalue()).features["when"]
    assert found.to_list() == when.tolist() and found.dt.hour().to_list() == [9] * 3


@pytest.mark.parametrize("epoch", [datetime.datetime(1899, 12, 30), datetime.datetime(1904, 1, 1)])
def test_a_workbooks_times_durations_and_errors(read, epoch):
    book, hours = openpyxl.Workbook(), datetime.timedelta(hours=1)
    book.epoch, day = epoch, datetime.datetime(2024, 5, 6)
    book.active.append(["a", "day", "at", "took", "y"])
    book.active.append(["#NAME?", day, datetime.time(9, 30), 30 * hours, 0])
    book.active.append([2, day, datetime.time(0, 0), 2 * hours, 1])
    book.create_sheet().append(["timing", hours])
    book.save(data := io.BytesIO())
    start = datetime.datetime(1970, 1, 1)
    assert read(data.getvalue()).features.rows() == [
        (None, day, start + 9.5 * hours, start + 30 * hours),
        (2, day, start, start + 2 * hours),
    ]


COLUMNS = {
    "day": lambda n: f"{n % 28 + 1:02}/0{n % 3 + 1}/2024",
    "clock": lambda n: f"{n % 24:02}.30.00",
    "price": lambda n: "?" if n == 1 else f'"${n + 1},000.50"',
    "band": lambda n: f" '{n % 5}0-99' ",
    "member": lambda n: ["TRUE", "false", "?"][n % 3],
    "code": lambda n: f"00{n % 7}",
}


@pytest.mark.parametrize("name", COLUMNS)
def test_a_commands_model_takes_pandas_reading_of_its_file(run, tmp_path, name):
    rows = [f"{COLUMNS[name](n)},{n}.5\n" for n in range(60)]
    (tmp_path / "t.csv").write_text(f"{name},y\n" + "".join(rows))
    declared = " --categorical code" * (name == "code")
    run(f"fit t.csv --target y --model tree --no-score --output m.qw{declared}")
    run("predict m.qw t.csv --output out.csv")
    expected, frame = pl.read_csv("out.csv")["prediction"].to_numpy(), pd.read_csv("t.csv")
    model = qw.load("m.qw")
    assert np.ptp(expected) > 0
    np.testing.assert_allclose(model.predict(frame), expected)
    np.testing.assert_allclose(model.predict(frame.head(3)), expected[:3])
