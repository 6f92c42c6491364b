import datetime
import decimal
import json
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from quickwood.data.schema import FEW_ROWS, Column, Schema
from quickwood.data.training import training_table

NAN = np.nan
DAY = datetime.datetime(2024, 3, 1)
MICROSECONDS = 1_709_251_200e6
RECORDS = {
    "size": [1.5, None, -np.inf, 4.0] * 10,
    "count": [3, 1, None, 2] * 10,
    "colour": ["red", None, "NA", "None"] * 10,
    "flag": [True, False, None, True] * 10,
    "day": [DAY, None, DAY + datetime.timedelta(seconds=1), DAY] * 10,
    "wait": [datetime.timedelta(seconds=2), None, datetime.timedelta(0), None] * 10,
    "clock": [datetime.time(0, 1), None, datetime.time(0), None] * 10,
    "price": [decimal.Decimal("0.1"), None, decimal.Decimal("2.5"), None] * 10,
    "id": [f"row {number}" for number in range(40)],
    "empty": [None] * 40,
}
ENCODED = [
    [1.5, 3, 2, 1, MICROSECONDS, 2e6, 6e7, 0.1, NAN, NAN],
    [NAN, 1, NAN, 0, NAN, NAN, NAN, NAN, NAN, NAN],
    [-np.inf, NAN, 0, NAN, MICROSECONDS + 1e6, 0, 0, 2.5, NAN, NAN],
    [4, 2, 1, 1, MICROSECONDS, NAN, NAN, NAN, NAN, NAN],
] * 10
CONTAINERS = {
    "dict": dict,
    "pandas": pd.DataFrame,
    "pandas objects": lambda data: pd.DataFrame(data, dtype=object),
    "pandas nullable": lambda data: pd.DataFrame(data).convert_dtypes(),
    "pandas arrow": lambda data: pa.table(data).to_pandas(types_mapper=pd.ArrowDtype),
    "pandas categorical": lambda data: pd.DataFrame(data).apply(
        lambda column: column.astype("category") if column.name in ("colour", "c") else column
    ),
    "polars": pl.DataFrame,
    "polars lazy": pl.LazyFrame,
    "arrow": pa.table,
    "arrow batch": pa.record_batch,
    "arrow chunks": lambda data: pa.Table.from_batches(pa.table(data).to_batches(3)),
}
containers = pytest.mark.parametrize("container", CONTAINERS.values(), ids=CONTAINERS)
either_path = pytest.mark.parametrize("n_rows", [1, FEW_ROWS + 1])


def fitted(X, n_rows=None, **options):
    n_rows = n_rows or len(X)
    return training_table(X, np.arange(n_rows), classify=False, **options)  # No row is a copy.


@containers
def test_every_container_gives_the_same_table(container):
    table = fitted(container(RECORDS), 40)
    assert table.schema == fitted(RECORDS, 40).schema
    assert table.schema.columns[2] == Column("colour", "category", ("NA", "None", "red"))
    assert_array_equal(table.matrix, ENCODED)
    assert_array_equal(table.schema.encode(container(RECORDS)), ENCODED)
    few = {name: values[:4] for name, values in RECORDS.items()}
    assert_array_equal(table.schema.encode(container(few)), ENCODED[:4])


def test_long_columns_give_the_same_table_on_threads():
    long = {name: RECORDS[name] * 300 for name in ("size", "count", "colour", "flag")}
    as_categorical = pl.DataFrame(long).with_columns(pl.col("colour").cast(pl.Categorical))
    for X in (pl.DataFrame(long), as_categorical, pd.DataFrame(long), pa.table(long)):
        table = fitted(X, n_jobs=3)
        assert_array_equal(table.matrix, np.tile(ENCODED, (300, 1))[:, :4])
        assert_array_equal(table.schema.encode(X, 3), table.matrix)


@containers
@pytest.mark.parametrize("n_rows", [FEW_ROWS + 1, 5000])
def test_many_levels_get_the_same_codes_from_every_library(container, n_rows):
    rng = np.random.default_rng(0)
    words = [None, "", "é", "漢", *(f"w{number}" for number in range(2000))]
    train, new = (rng.choice(np.array(words), size).tolist() for size in (5000, n_rows))
    levels = sorted(word for word in set(train) - {None} if train.count(word) > 1)
    schema = fitted(container({"c": train}), 5000).schema
    assert schema.columns[0].levels == tuple(levels)
    expected = [levels.index(word) if word in levels else NAN for word in new]
    assert_array_equal(schema.encode(container({"c": new}))[:, 0], expected)


def test_a_slice_of_a_categorical_is_matched_by_value():
    words = [f"w{number:04}" for number in range(6000)]
    schema = fitted({"c": words * 2}, 12_000).schema
    for X in (pd.DataFrame({"c": pd.Categorical(words)}), pl.DataFrame({"c": words})):
        X = X.cast(pl.Categorical) if isinstance(X, pl.DataFrame) else X
        assert_array_equal(schema.encode(X[1000:])[:, 0], np.arange(1000, 6000))


def test_a_level_that_is_not_utf8_leaves_the_others_readable():
    schema = fitted({"c": ["a", "\ud800"] * 2}, 4).schema
    assert_array_equal(schema.encode(pa.table({"c": ["a"] * 40})), 0)


def test_few_rows_of_mixed_number_types_keep_their_places():
    X = pd.DataFrame({"a": [1, 2], "b": [0.1, NAN], "c": [3, 2**40], "d": np.float32([0.5, 1])})
    expected = [[1, 0.1, 3, 0.5], [2, NAN, 2**40, 1]]
    for new in (X, X[list("dcba")], X.assign(extra="text"), X.assign(extra=1)):
        assert_array_equal(fitted(X).schema.encode(new), expected)


def test_lists_and_records_give_the_same_table():
    rows = [list(row) for row in zip(*RECORDS.values(), strict=True)]
    assert_array_equal(fitted(rows).matrix, ENCODED)
    schema = fitted(RECORDS, 40).schema
    for row, expected in zip(rows, ENCODED, strict=True):
        assert_array_equal(schema.encode_record(dict(zip(RECORDS, row, strict=True))), [expected])
    assert fitted([[1.5, "a"], [2, "a"]]).schema.columns[0].kind == "number"


@containers
def test_zero_weight_rows_do_not_count_towards_levels(container):
    X = container({"colour": ["a", "a", "b", "b", "c"], "x": [1, 2, 3, 4, 5]})
    table = training_table(X, ["p", "q", "q", "r", None], [1, 2, 1, 0, 0], classify=True)
    assert table.schema.columns[0].levels == ("a",)
    assert_array_equal(table.matrix, [[0, 1], [0, 2], [NAN, 3]])
    assert_array_equal(table.kept, [0, 1, 2])
    assert_array_equal(table.classes[0], ["p", "q", "r"])


@containers
@either_path
def test_columns_are_matched_by_name_and_levels_by_value(container, n_rows):
    schema = fitted(pd.DataFrame({"c": list("aabb"), "x": [1, 2, 3, 4]})).schema
    new = {"extra": [0] * n_rows, "x": [7] * n_rows, "c": ["b"] * n_rows}
    assert_array_equal(schema.encode(container(new))[0], [1, 7])
    assert_array_equal(schema.encode(container({**new, "c": ["z"] * n_rows}))[0], [NAN, 7])
    assert np.isnan(schema.encode(container(dict.fromkeys("cx", [None] * n_rows)))).all()
    with pytest.raises(ValueError, match=r"lacks.*'c'"):
        schema.encode(container({"x": [1] * n_rows}))
    with pytest.raises(ValueError, match=r"'x'.*text.*numbers"):
        schema.encode(container({**new, "x": ["7"] * n_rows}))
    with pytest.raises(ValueError, match=r"'c'.*numbers.*text"):
        schema.encode(container({**new, "c": [0] * n_rows}))


@containers
@either_path
def test_declared_categories_match_by_exact_value(container, n_rows):
    big = 2**60
    X = container({"small": [1, 1, 5, 5, None], "big": [big, big, big + 1, big + 1, big]})
    schema = fitted(X, 5, categorical_features=["small", 1]).schema
    assert [column.levels for column in schema.columns] == [(1, 5), (big, big + 1)]
    new = container({"small": [5.0] * n_rows, "big": [big + 1] * n_rows})
    assert_array_equal(schema.encode(new)[0], [1, 1])


def test_ordered_categoricals_keep_their_order_and_others_are_sorted():
    order, values = ["low", "mid", "high"], ["high", "low", None] * 12
    for ordered, levels in ((True, tuple(order)), (False, ("high", "low"))):
        frame = pd.DataFrame({"c": pd.Categorical(values, order, ordered=ordered)})
        dtype = pl.Enum(order) if ordered else pl.Categorical
        for X in (frame, pa.table(frame), pl.DataFrame({"c": values}, {"c": dtype})):
            table = fitted(X)
            assert table.schema.columns[0].levels == levels
            assert_array_equal(
                table.matrix[:3, 0], [levels.index("high"), levels.index("low"), NAN]
            )


@either_path
def test_dates_agree_across_units_and_zones(n_rows):
    moments = pd.Series([DAY] * n_rows)
    schema = fitted(pd.DataFrame({"t": moments})).schema
    tokyo = moments.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")
    for column in (tokyo, moments.dt.as_unit("ns"), moments.dt.date, moments.dt.to_period("D")):
        assert schema.encode(pd.DataFrame({"t": column}))[0, 0] == MICROSECONDS
    for X in (pl.DataFrame({"t": tokyo}), pa.table({"t": tokyo}), pa.table({"t": moments.dt.date})):
        assert schema.encode(X)[0, 0] == MICROSECONDS
    assert schema.encode(np.full((n_rows, 1), DAY, "M8[ns]"))[0, 0] == MICROSECONDS
    with pytest.raises(ValueError, match="fitted on dates"):
        schema.encode(np.zeros((n_rows, 1)))


def test_float_data_is_not_copied_and_other_numbers_lose_nothing():
    X = np.arange(24.0).reshape(6, 4)
    schema = fitted(X).schema
    for same in (X, X.astype(np.float32), X.astype(np.uint8), np.asfortranarray(X), X[::-2]):
        assert schema.encode(same) is same
    frame = pd.DataFrame(X)
    assert np.shares_memory(fitted(frame).matrix, frame.to_numpy())
    assert schema.encode(X.astype(np.int16)).dtype == np.float32
    assert_array_equal(schema.encode(X.astype(">f8")), X)
    large = 1_700_000_000 + np.arange(8000).reshape(-1, 4)
    assert_array_equal(schema.encode(large), large)
    assert np.isnan(schema.encode(np.ma.masked_equal(X, 0))[0, 0])


def test_sparse_input_stays_sparse_and_untouched():
    messy = sparse.csr_array(([1, 2, 3], [2, 0, 2], [0, 3, 3]), shape=(2, 3))
    matrix = fitted(messy, 2).matrix
    assert matrix.has_canonical_format
    assert_array_equal(matrix.toarray(), [[2, 0, 4], [0, 0, 0]])
    assert_array_equal(messy.indices, [2, 0, 2])
    with pytest.raises(ValueError, match="sparse"):
        fitted(messy, 2, categorical_features=[0])


def test_numbered_columns_match_by_label_or_else_by_position():
    frame = pd.DataFrame([[1.0, 2.0]])
    assert_array_equal(fitted(frame).schema.encode(frame[[1, 0]]), [[1, 2]])
    assert_array_equal(Schema.numeric(2, ["a", "b"]).encode(frame), [[1, 2]])


def test_a_column_of_text_and_whole_numbers_is_a_category():
    X = pd.DataFrame({"ticket": ["A", "A", 17, 18]})
    table = fitted(X)
    assert_array_equal(table.schema.encode(X), table.matrix)
    with pytest.raises(ValueError, match=r"'x'.*mixes numbers.*'\?'"):
        fitted(pd.DataFrame({"x": [1.5, "?", 2.5]}))


def test_schema_survives_json_and_pickle():
    schema = fitted({**RECORDS, 'a[0], "b"<': pd.cut(range(40), 2)}, 40).schema
    schema.encode({**RECORDS, 'a[0], "b"<': [None] * 40})
    assert Schema.from_json(json.loads(json.dumps(schema.to_json()))) == schema
    assert pickle.loads(pickle.dumps(schema)) == schema


@pytest.mark.parametrize(
    "labels",
    [[2, 0, 2], [True, False, True], ["b", "a", "b"], [2.0, -1.0, 2.0]],
)
@pytest.mark.parametrize(
    "wrap", [list, np.array, pd.Series, pl.Series, pa.array, pd.Categorical, pd.array]
)
def test_classes_are_sorted_original_values(labels, wrap):
    table = training_table(np.eye(3), wrap(labels), classify=True)
    assert table.classes[0].tolist() == [labels[1], labels[0]]
    assert type(table.classes[0].tolist()[0]) is type(labels[0])
    assert_array_equal(table.targets, [[1], [0], [1]])


def test_class_weights_multiply_sample_weights():
    def weights(class_weight):
        options = {"classify": True, "class_weight": class_weight}
        return training_table(np.eye(3), list("aab"), [1, 2, 1], **options).weights

    assert_array_equal(weights({"b": 5}), [1, 2, 5])
    assert weights("balanced") == pytest.approx([2 / 3, 4 / 3, 2])
    with pytest.raises(ValueError, match="class_weight names 'B'"):
        weights({"B": 5})


@pytest.mark.parametrize(
    ("X", "y", "weights", "message"),
    [
        (np.eye(3), [0, NAN, 1], None, "missing in row 1"),
        (np.eye(3), ["a", "b", NAN], None, "missing in row 2"),
        (np.eye(3), pd.Series(["a", pd.NA, "b"]), None, "missing in row 1"),
        (np.eye(3), [0, 0.5, 1], None, "continuous"),
        (np.eye(3), [0, "a", 1], None, "cannot be sorted"),
        (np.eye(3), [0, 1], None, "X has 3 rows but y has 2"),
        (np.eye(3), [0, 1, 1], [1, 1, NAN], "NaN. in row 2"),
        (np.eye(3), [0, 1, 1], [1, -1, 1], "negative in row 1"),
        (np.eye(3), [0, 1, 1], [0, 0, 0], "weight of zero"),
        (np.empty((0, 3)), [], None, "empty"),
        ([[1, 2], [3]], [0, 1], None, "same length"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), [0], None, "same name: 'a'"),
        (np.zeros((10_001, 1)), np.arange(10_001), None, "10,001 classes"),
        (sparse.csr_array((1, 6_000_000)), [0], None, "6,000,000 columns"),
        (np.broadcast_to(0.0, (2**31, 1)), [0], None, "rows are more than"),
    ],
)
def test_bad_input_names_its_cause(X, y, weights, message):
    with pytest.raises(ValueError, match=message):
        training_table(X, y, weights, classify=True)
