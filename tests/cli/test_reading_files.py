"""A file as people save it gives the clean file's table, or an error that names the cause."""

import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
import re

import openpyxl
import polars as pl
import pytest
from hypothesis import given, strategies as st
from polars.testing import assert_frame_equal

from quickwood.cli.dataset import Roles, read_dataset
from quickwood.cli.tables import formats
from quickwood.cli.tables.table import ReadOptions

NAMES = ["id", "name", "age", "fare", "booked", "member", "port", "survived"]
ROWS = [
    [
        float(n),
        f"Zoë, no. {n}",
        None if n % 7 == 3 else 20.5 + n % 9,
        n * 123.25 - 1500,
        datetime.datetime(2024, 1, 3) + datetime.timedelta(days=5 * n),
        n % 3 == 0,
        "SCQ"[n % 3],
        n % 2,
    ]
    for n in range(1, 41)
]
CLEAN = pl.DataFrame(ROWS, schema=NAMES, orient="row")


def spelled(value, number=str, day="%Y-%m-%d"):
    if isinstance(value, datetime.datetime):
        return value.strftime(day)
    return "" if value is None else number(value) if isinstance(value, float) else str(value)


def as_csv(rows=(NAMES, *ROWS), number=str, day="%Y-%m-%d", **dialect):
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n", **dialect)
    writer.writerows([spelled(value, number, day) for value in row] for row in rows)
    return text.getvalue()


def with_line(line, text):
    lines = as_csv().splitlines()
    return "\n".join([*lines[: line - 1], text, *lines[line - 1 :], ""])


def with_cell(line, name, value):
    rows = [NAMES, *map(list, ROWS)]
    rows[line - 1][NAMES.index(name)] = value
    return as_csv(rows)


def as_workbook(*sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(data := io.BytesIO())
    return data.getvalue()


def as_parquet(frame):
    frame.write_parquet(data := io.BytesIO())
    return data.getvalue()


def european(number):
    return f"{number:,}".translate(str.maketrans(",.", ".,"))


@pytest.fixture
def read(tmp_path):
    def read(content, target="survived", roles=None, **options):
        path = tmp_path / "table [1]"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_dataset(str(path), ReadOptions(**options), Roles(target, **roles or {}))

    return read


def table_of(dataset):
    return dataset.features.with_columns(dataset.labels)


SAME = {
    "clean": as_csv(),
    "title row": "Passengers of 1912\n\n" + as_csv(),
    "padded title row": "Passengers,,,,,,,\n,,,,,,,\n" + as_csv(),
    "export details": "# Exported: 2024-02-04\nSource,port office\n" + as_csv(),
    "group names": "who,who,who,trip,trip,trip,trip,end\n" + as_csv(),
    "separator line": "sep=;\n" + as_csv(delimiter=";"),
    "line of spaces": with_line(5, "   "),
    "empty rows": with_line(5, "\n,,,,,,,") + "\n\n",
    "units row": with_line(2, ",-,years,£,,,,"),
    "totals row": as_csv() + "Total,,800,41065,,,,20\n",
    "bare sums": as_csv() + "820,,,41065,,,,20\n",
    "repeated header": with_line(20, ",".join(NAMES)),
    "spaces after separators": re.sub(r",(?! )", ", ", as_csv()),
    "spaces around cells": as_csv(number=" {} ".format).replace(",S,", ", S ,"),
    "trailing separator": as_csv().replace("\n", ",\n"),
    "trailing separator below the header": as_csv([NAMES]) + as_csv(ROWS).replace("\n", ",\n"),
    "row labels": as_csv([["", *NAMES], *([n, *row] for n, row in enumerate(ROWS))]),
    "semicolons": as_csv(delimiter=";"),
    "tabs": as_csv(delimiter="\t"),
    "bars": as_csv(delimiter="|"),
    "all quoted": as_csv(quoting=csv.QUOTE_ALL),
    "decimal commas": as_csv(delimiter=";", number=lambda x: str(x).replace(".", ",")),
    "quoted decimal commas": as_csv(number=european),
    "thousands points": as_csv(delimiter=";", number=european),
    "thousands commas": as_csv(number="{:,}".format),
    "accountants' money": as_csv(number=lambda x: f"(${-x:,})" if x < 0 else f"${x:,}"),
    "minus sign": as_csv(number=lambda x: str(x).replace("-", "\u2212")),
    "n/a": with_cell(4, "age", "n/a"),
    "#DIV/0!": with_cell(4, "age", "#DIV/0!"),
    "NaN": with_cell(4, "age", "NaN"),
    "byte-order mark": as_csv().encode("utf-8-sig"),
    "UTF-16": as_csv(delimiter="\t").encode("utf-16"),
    "UTF-16, big end first": ("\ufeff" + as_csv()).encode("utf-16-be"),
    "decomposed accents": as_csv().replace("ë", "e\u0308"),
    "mixed line ends": as_csv().replace("0\n", "0\r\n").replace("1\n", "1\r", 5),
    "no last line end": as_csv().rstrip(),
    "day first": as_csv(day="%d/%m/%Y"),
    "month first": as_csv(day="%m/%d/%y"),
    "dotted dates": as_csv(day="%d.%m.%Y %H:%M"),
    "month names": as_csv(day="%d %b %Y"),
    "long dates": as_csv(day="%B %d, %Y"),
    "weeks": as_csv(day="%G-W%V-%u"),
    "basic ISO": as_csv(day="%Y%m%dT%H%M%S"),
    "single quotes": as_csv(quotechar="'", quoting=csv.QUOTE_ALL),
    "single quotes where needed": as_csv(quotechar="'"),
    "R's row names": as_csv([["rownames", *NAMES], *([n, *row] for n, row in enumerate(ROWS))]),
    "R's write.table": as_csv(
        [NAMES, *([n, *row] for n, row in enumerate(ROWS))], delimiter=" ", quoting=csv.QUOTE_ALL
    ),
    "aligned": as_csv(delimiter="\t", quoting=csv.QUOTE_ALL).replace("\t", "   "),
    "bzip2": bz2.compress(as_csv().encode()),
    "xz": lzma.compress(as_csv().encode()),
    "JSON array": CLEAN.write_json(),
    "JSON array in an object": json.dumps(
        {"n": 40, "rows": CLEAN.to_dicts()}, default=str, indent=1
    ),
    "gzip": gzip.compress(as_csv().encode()),
    "JSON Lines": CLEAN.write_ndjson(),
    "JSON Lines from Python": "\n\n".join(
        json.dumps(row, default=str).replace("null", "NaN") for row in CLEAN.to_dicts()
    ),
    "Parquet": as_parquet(CLEAN),
    "workbook": as_workbook([NAMES, *ROWS]),
    "workbook with a cover, a title and totals": as_workbook(
        [["About"]], [["Title"], [], NAMES, *ROWS, ["Total", None, 800]]
    ),
}


@pytest.mark.parametrize("form", SAME)
def test_form_gives_the_clean_table(read, form):
    assert_frame_equal(table_of(read(SAME[form])), CLEAN, check_exact=True)


@pytest.mark.parametrize("form", ["clean", "totals row", "UTF-16", "n/a", "JSON Lines"])
def test_blocks_do_not_show(read, monkeypatch, form):
    monkeypatch.setattr(formats, "BLOCK_BYTES", 701)
    assert_frame_equal(table_of(read(SAME[form])), CLEAN, check_exact=True)


AMBIGUOUS = {
    "word among numbers": (with_cell(6, "age", "about 30"), "'age': 'about 30' on line 6"),
    "word among dates": (with_cell(6, "booked", "soon"), "'booked': 'soon' on line 6"),
    "short row": (with_line(7, "1,Ann"), "line 7 should have 8 cells but has 2"),
    "long row": (with_line(7, "1,Ann,B,3,4,2024-01-01,True,S,"), "line 7 should have 8"),
    "open quote": (as_csv() + '1,"Ann\n2,Bo\n', "line 42: a quotation mark"),
    "second header": (with_line(2, "a,b,c,d,e,f,g,h"), "--skip-line 2"),
    "no header": (as_csv(ROWS), "line 1 looks like data"),
    "no header, letters": ("p,x,s\ne,x,y\ne,b,s\np,x,y\n", "line 1 looks like data"),
    "day or month": ("day,survived\n01/02/2024,1\n03/04/2024,0\n", "line 2 reads two ways"),
    "point or group": ("mass;survived\n1.234;1\n2.500;0\n", "line 2 depends on the decimal"),
    "comma or group": ('mass,survived\n12,1\n"2,500",0\n', "line 3 depends on the decimal"),
    "Windows text": (as_csv().encode("cp1252"), "--encoding"),
    "UTF-16 without a mark": ("a,survived\n1,2\n".encode("utf-16-le"), "--encoding utf-16-le"),
    "label or gap": ("a,survived\n1,yes\n2,NA\n3,no\n", "'NA' on line 3 may be a class"),
    "broken JSON": ('{"survived": 1}\n{"survived": 0,}\n', "line 2 is not a JSON object"),
    "broken JSON array": ('[{"survived": 1},\n{"survived": 0,}]', "line 2, character"),
    "JSON by columns": ('{"survived": {"0": 1}}', 'orient="records"'),
    "Feather": (CLEAN.write_ipc(None).getvalue(), "a binary file of another kind"),
    "many ragged rows": ("a,survived\n" + "1,2\n1,2,3\n1,2\n" * 9, "are wrong too; every row"),
    "broken libsvm": ("1 1:2\n0 1:x\n", "line 2 is not a label and index:value pairs"),
    "word in ARFF": ("@relation r\n@attribute survived real\n@data\n1\nx\n", "'x' on line 5"),
    "nested JSON": ('{"a": [1], "survived": 1}\n', "'a' holds lists"),
    "cut gzip": (gzip.compress(as_csv().encode())[:-20], "cannot process"),
    "cut Parquet": (as_parquet(CLEAN)[:-20], "cannot process"),
    "cut workbook": (as_workbook([NAMES])[:-200], "not a readable workbook"),
    "empty": ("", "the file is empty"),
    "header alone": (as_csv([NAMES]), "no rows"),
    "near miss": (as_csv().replace("survived", "survive"), "did you mean 'survive'"),
}


@pytest.mark.parametrize("form", AMBIGUOUS)
def test_doubt_is_an_error_that_names_the_cause(read, form):
    content, message = AMBIGUOUS[form]
    with pytest.raises(ValueError, match=re.escape(message)):
        read(content)


def test_options_settle_the_doubts(read):
    def column(form, name, **options):
        return table_of(read(AMBIGUOUS[form][0], **options))[name].to_list()

    assert column("word among numbers", "age", na=("about 30",))[4] is None
    assert column("word among numbers", "age", roles={"categorical": ["age"]})[4] == "about 30"
    assert column("day or month", "day", dates="day-first")[0].month == 2
    assert column("day or month", "day", dates="month-first")[0].month == 1
    assert column("point or group", "mass", decimal=",") == [1234, 2500]
    assert column("comma or group", "mass", decimal=",") == [12, 2.5]
    assert column("label or gap", "survived", na=("NA",)) == ["yes", "no"]
    assert column("no header, letters", "column_1", header=False, target="1") == list("peep")
    assert column("Windows text", "name", encoding="cp1252") == CLEAN["name"].to_list()
    for form, line in [("second header", 2), ("short row", 7)]:
        assert column(form, "age", skip_line=(line,)) == CLEAN["age"].to_list()


def test_header_in_another_case(read):
    dataset = read(as_csv([[f"{name.upper()} " for name in NAMES], *ROWS]))
    assert_frame_equal(table_of(dataset).rename(str.lower), CLEAN)


def test_under_95_percent_numbers_is_text_and_says_so(read, monkeypatch):
    monkeypatch.setattr(formats, "BLOCK_BYTES", 64)
    tickets = [f"00{n}" for n in range(37)] + ["PC 1", "PC 2", "PC 3"]
    dataset = read("ticket,survived\n" + "".join(f"{ticket},1\n" for ticket in tickets))
    assert dataset.features["ticket"].to_list() == tickets
    assert "only 92%" in dataset.notes[0] and "'PC 1' on line 39" in dataset.notes[0]


def test_empty_cell_is_missing_and_a_clock_is_a_time(read):
    features = read("survived,size,at\n1,,12:30\n0,2,9:05\n").features
    assert features["size"].to_list() == [None, 2]
    assert features["at"].dt.time().to_list() == [datetime.time(12, 30), datetime.time(9, 5)]


def test_inch_marks_do_not_join_lines(read):
    features = read('pipe,survived\n5" wide,1\nnone,0\n6" wide,1\n').features
    assert features["pipe"].to_list() == ['5" wide', "none", '6" wide']


def test_markers_among_text_are_categories(read):
    assert read("a,survived\nNA,1\nNone,0\nUS,1\n").features["a"].to_list() == ["NA", "None", "US"]


def test_numeric_marker_matches_any_spelling(read):
    dataset = read("a,survived\n-999.0,1\n3,0\n4,-999\n", na=("-999",))
    assert (dataset.features["a"].to_list(), dataset.n_unlabelled) == ([None, 3], 1)


def test_workbook_numbers_keep_every_digit(read):
    values = [1e-12, 0.123456789012345, 5.0]
    dataset = read(as_workbook([["a", "survived"], *([value, 1] for value in values)]))
    assert dataset.features["a"].to_list() == values


def test_a_row_called_total_among_others_is_data(read):
    assert len(read("brand,survived\nTotal,1\nBP,0\nShell,0\nTotal,1\n").labels) == 4


@pytest.mark.parametrize(
    ("labels", "task", "expected"),
    [
        (range(20), None, list(range(20))),
        (range(21), None, [float(n) for n in range(21)]),
        (range(21), "classification", list(range(21))),
        ([0, 1], "regression", [0.0, 1.0]),
        (["1.0", "2", "n/a", ""], None, [1, 2]),
        ([0.5, 1], None, [0.5, 1.0]),
        ([0.5, 1], "classification", ["0.5", "1"]),
        (["007", "12"], None, ["007", "12"]),
        (["TRUE", "false"], None, [True, False]),
    ],
)
def test_task_and_labels(read, labels, task, expected):
    dataset = read("a,survived\n" + "".join(f"1,{y}\n" for y in labels), roles={"task": task})
    assert repr(dataset.labels.to_list()) == repr(expected)
    assert dataset.classify != isinstance(expected[0], float)


@given(
    cells=st.lists(st.text('ab,"\n ', max_size=5).map("x{}x".format), min_size=1, max_size=12),
    block_bytes=st.integers(40, 90),
)
def test_quoted_text_and_line_numbers_survive_any_cut(tmp_path_factory, cells, block_bytes):
    rows = [["n", "text"], [0, "first"], *enumerate(cells)]
    path = tmp_path_factory.getbasetemp() / "quoted.csv"
    path.write_text(as_csv(rows))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(formats, "BLOCK_BYTES", block_bytes)
        with formats.open_table(str(path), ReadOptions(separator=",", header=True)) as table:
            blocks = list(table.blocks({"n"}))
    assert [cell for block in blocks for cell in block.columns["text"]] == ["first", *cells]
    lines = [as_csv(rows[:n]).count("\n") + 1 for n in range(1, len(rows))]
    assert [line for block in blocks for line in block.lines] == lines
