"""Text that is plainly dates is dates, however it is spelled and however few rows are predicted."""

import datetime
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, strategies as st

import quickwood as qw
from quickwood.data.dates import find_dates, read_date, read_dates
from quickwood.data.schema import Column, Schema
from quickwood.data.training import training_table

SPELLINGS = {
    "2021-03-14T15:09:26": [
        "2021-03-14 15:09:26", "20210314T150926", "20210314T150926Z", "2021-073T15:09:26",
        "2021073T150926", "2021-W10-7T15:09:26", "2021W107T150926", "2021-03-14T20:39:26+05:30",
        "20210314T100926-05", "2021-03-14 16:09:26 +0100", "2021-03-14 15:09:26 UTC",
        "14/03/2021 15:09:26", "3/14/21 3:09:26 PM", "14.03.2021, 15.09.26", "14MAR2021:15:09:26",
        "Sun, 14 Mar 2021 15:09:26 GMT", "Sun Mar 14 15:09:26 2021", "14/Mar/2021:15:09:26 +0000",
        "Sun Mar 14 15:09:26 +0000 2021", " '2021/3/14 15:09:26' ",
    ],
    "2021-03-14T15:09:26.25": ["2021-03-14T15:09:26,25", "2021-03-14T15:09:26.250000000"],
    "2021-03-14T15:30": ["2021-03-14T15:30", "20210314T1530", "2021-03-14T15.5"],
    "2021-03-14T15": ["2021-03-14T15", "20210314T15", "March 14th, 2021 at 3 p.m."],
    "2021-03-14": [
        "2021-03-14", "2021-073", "2021-W10-7", "2021-03-13T24:00", "2021.03.14", "2021年3月14日",
        "14 March 2021", "14-Mar-21", "Mar. 14, 2021", "Sunday, March 14, 2021", "14. 3. 2021",
    ],
    "2021-03-08": ["2021-W10", "2021W10"],
    "2021-04-01": ["2021-04", "2021M04", "04/2021", "Apr 2021", "2021Q2", "2021-Q2", "Q2 2021"],
    "1970-01-01T00:30": ["00:30", "0:30:00", "T0030", "00.30.00", "12:30 AM", "01:30+01:00"],
}  # fmt: skip


def microseconds(moments):
    return np.array(moments, "datetime64[us]").astype(np.int64).astype(float)


def fitted(column, **options):
    table = column if hasattr(column, "shape") else pd.DataFrame({"when": column})
    return training_table(table, np.arange(table.shape[0]), classify=False, **options)


@pytest.mark.parametrize("moment", SPELLINGS)
def test_spellings(moment):
    for text in SPELLINGS[moment]:
        table = fitted([text, text])
        assert table.matrix[0, 0] == microseconds(moment), text
        assert table.schema.encode_record({"when": text})[0, 0] == microseconds(moment), text


@pytest.mark.parametrize(
    "text",
    ["2021-02-29", "2021-13-01", "2021-W53", "2021-366", "4711-08", "25:00", "12:61", "1.2.3",
     "20210314", "2021", "3.14", "10-19", "T12", "5 apples 20", "555-123-4567", "10.0.0.1", "May"],
)  # fmt: skip
def test_other_text_stays_text(text):
    assert fitted([text, text]).schema.columns[0].kind == "category"


@given(
    st.lists(
        st.datetimes(datetime.datetime(1700, 1, 9), datetime.datetime(2199, 1, 1)), min_size=1
    ),
    st.sampled_from(["%Y-%m-%d", "%G-W%V-%u", "%Y-%j", "%d/%m/%Y", "%a, %d %B %Y"]),
    st.sampled_from(["T%H%M%S.%f", " %I:%M:%S.%f %p"]),
)
def test_one_and_many_agree_with_pythons_calendar(moments, day, clock):
    texts = [moment.strftime(day + clock) for moment in moments]
    assert read_dates(texts, "day-first").tolist() == microseconds(moments).tolist()
    assert [read_date(text, "day-first") for text in texts] == microseconds(moments).tolist()


DAYS = pd.date_range("2024-01-01", periods=90)


@pytest.mark.parametrize("container", [pd.DataFrame, pl.DataFrame, pa.table, dict])
@pytest.mark.parametrize("spelling", ["%d/%m/%Y", "%m/%d/%Y", "%Y-%m-%d"])
def test_few_rows_are_read_as_in_training(container, spelling, tmp_path):
    texts, y = list(DAYS.strftime(spelling)), np.arange(90.0)
    qw.DecisionTreeRegressor().fit(container({"when": texts}), y).save(tmp_path / "m.qw")
    model = pickle.loads(pickle.dumps(qw.load(tmp_path / "m.qw")))
    for rows in (slice(None), slice(1, 3), slice(0, 40)):
        assert model.predict(container({"when": texts[rows]})).tolist() == y[rows].tolist()
    assert model.predict(pd.DataFrame({"when": DAYS})).tolist() == y.tolist()
    assert model.predict_one({"when": texts[1]}) == model.predict_one({"when": "20240102"}) == 1


def test_day_and_month_are_never_guessed():
    unclear, clear = ["01/02/2024", "01/03/2024"], ["01/02/2024", "13/02/2024"]
    with pytest.raises(ValueError, match=r"'when': '01/02/2024' reads two ways.*dayfirst"):
        fitted(unclear)
    table = fitted(pd.DataFrame({"when": unclear, "paid": clear}))
    assert table.matrix[:, 0].tolist() == microseconds(["2024-02-01", "2024-03-01"]).tolist()
    for n_rows in (1, 50):
        with pytest.raises(ValueError, match="'when': '01/02/2024' reads two ways"):
            fitted(DAYS.tolist()).schema.encode({"when": (unclear[:1] + clear[1:] * 49)[:n_rows]})
        with pytest.raises(ValueError, match=r"'02/13/2024'.*day-first, as in training"):
            fitted(clear).schema.encode({"when": ["02/13/2024"] * n_rows})
    assert find_dates(["01/01/2024"]).doubt is None


def test_gaps_strays_and_mixtures():
    texts = list(DAYS.strftime("%Y-%m-%d"))
    table = fitted([*texts, None, "", "N/A", DAYS[0].to_pydatetime()])
    assert np.isnan(table.matrix[90:93]).all() and table.matrix[93] == table.matrix[0]
    assert np.isnan(table.schema.encode({"when": [None, "N/A"] * 20})).all()
    with pytest.raises(ValueError, match="'when': it holds dates, but 'soon' is not one"):
        fitted([*texts, "soon"])
    assert fitted([*texts, *["soon"] * 20]).schema.columns[0].kind == "category"


def test_declared_categories_and_older_models_keep_text():
    texts = ["2024-01-01", "2024-01-02"] * 20
    frame = pd.DataFrame({"when": pd.Categorical(texts)})
    old = {"name": "when", "kind": "category", "levels": texts[:2]}
    for schema in (
        fitted(texts, categorical_features=["when"]).schema,
        *(fitted(table).schema for table in (frame, pl.from_pandas(frame), pa.table(frame))),
        Schema.from_json({"columns": [old], "has_names": True}),
    ):
        assert schema.encode({"when": texts})[:, 0].tolist() == [0, 1] * 20


def test_zones_are_remembered():
    zoned = pd.DataFrame({"when": DAYS.tz_localize("Europe/Oslo")})
    for table in (zoned, pl.from_pandas(zoned), pa.table(zoned), zoned.astype(object)):
        assert fitted(table).schema.columns[0].zone == "Europe/Oslo"
    fixed = pd.DataFrame({"when": DAYS.tz_localize("+05:30")})
    for table in (fixed, pa.table(fixed), fixed.astype(str)):
        assert fitted(table).schema.columns[0].zone == "+05:30"
    assert fitted(DAYS.tolist()).schema.columns[0].zone == ""


def test_a_column_of_clock_text_takes_times_and_no_other_numbers():
    schema = fitted(["09:30", "17:00"]).schema
    for n_rows in (1, 50):
        assert schema.encode({"when": [datetime.time(0, 1)] * n_rows})[0, 0] == 60e6
        with pytest.raises(ValueError, match="holds numbers"):
            schema.encode({"when": [3.0] * n_rows})


def test_a_damaged_spelling_is_refused():
    given = Schema((Column("when", "date", (), "sideways"),), True).to_json()
    with pytest.raises(ValueError, match="not valid"):
        Schema.from_json(given)
