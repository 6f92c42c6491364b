"""Indexes, stored row labels and chunks, as pandas and Arrow leave them."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.linear_model import LogisticRegression

import quickwood as qw
from quickwood.data.training import training_table

RANDOM = np.random.default_rng(0)
X = pd.DataFrame(RANDOM.normal(size=(60, 2)), columns=["a", "b"])
Y = (X.a > 0).astype(int)


def shuffled(series):
    return series.sample(frac=1, random_state=0)


@pytest.mark.parametrize(
    "index",
    [
        X.index,
        X.index.astype(str),
        X.index // 2,
        pd.MultiIndex.from_product([range(30), ["a", "b"]]),
    ],
)
def test_one_index_in_two_orders_is_refused(index):
    table, y, weights = X.set_axis(index), Y.set_axis(index), pd.Series(1.0, index)
    with pytest.raises(ValueError, match="X and y have the same index in different orders"):
        training_table(table, shuffled(y), classify=True)
    with pytest.raises(ValueError, match="y and sample_weight have the same index"):
        training_table(table.to_numpy(), y, shuffled(weights), classify=True)


@pytest.mark.parametrize("index", [X.index.astype("Int64"), X.index[::-1] * 2, X.index.astype(str)])
def test_equal_or_unrelated_indexes_pair_by_position(index):
    assert training_table(X, Y.set_axis(index), classify=True).targets[:, 0].tolist() == Y.tolist()


@pytest.mark.parametrize(
    "model",
    [
        qw.RandomForestClassifier(n_estimators=2),
        qw.GradientBoostingRegressor(n_estimators=2),
        qw.AdaBoostClassifier(LogisticRegression(), n_estimators=2),
        qw.VotingRegressor([("tree", qw.DecisionTreeRegressor())]),
        qw.StackingClassifier([("tree", qw.DecisionTreeClassifier())]),
    ],
)
def test_every_family_refuses_it_in_fit_and_score(model):
    for call in (model.fit, model.fit(X, Y).score):
        with pytest.raises(ValueError, match="same index in different orders"):
            call(X, shuffled(Y))


def test_so_do_the_other_arguments_of_each_row():
    booster, side = qw.GradientBoostingRegressor(n_estimators=2), shuffled(Y + 1.0)
    forest = qw.RandomForestClassifier(n_estimators=2).fit(X, Y)
    for call in (
        lambda: booster.fit(X, Y, offset=side),
        lambda: booster.fit(X, Y, groups=side),
        lambda: booster.fit(X, Y, X_val=X, y_val=side),
        lambda: booster.fit(X, Y, X_val=X, y_val=Y, sample_weight_val=side),
        lambda: booster.fit(X, Y, offset=Y).predict(X, side),
        lambda: qw.permutation_importance(forest, X, shuffled(Y)),
        lambda: qw.report(forest, X, shuffled(Y)),
    ):
        with pytest.raises(ValueError, match="same index in different orders"):
            call()


def test_stored_row_labels_are_no_feature():
    frame = shuffled(X)
    stored, text = pa.table(frame), frame.to_csv()
    assert "__index_level_0__" in stored.column_names
    tables = [
        stored,
        pl.from_arrow(stored),
        pd.read_csv(io.StringIO(text)),
        pl.read_csv(text.encode()),
    ]
    for table in tables:
        model = qw.DecisionTreeClassifier().fit(table, Y.to_numpy())
        assert model.feature_names_in_.tolist() == ["a", "b"]
        assert model.predict(table).tolist() == Y.tolist()
    foreign = qw.BaggingClassifier(LogisticRegression(), n_estimators=2).fit(tables[2], Y)
    assert foreign.n_features_in_ == 2 and len(foreign.predict(tables[2])) == 60
    from_r = X.assign(RowNames=X.index)
    assert training_table(from_r, Y, classify=True).schema.names == ("a", "b")
    named = pd.read_csv(io.StringIO(X.set_axis(["p", "q"] * 30).to_csv()))
    assert training_table(named, Y, classify=True).schema.names[0] == "Unnamed: 0"


def test_numbers_that_a_marked_gap_turned_into_text():
    frame = pd.read_csv(
        io.StringIO("paid,zip,code\n29.85,01234,1\n ,?,2\n?,10115,3\n1e3,?,1\n"), dtype=str
    )
    table = training_table(frame, np.arange(4), classify=False)
    assert [column.kind for column in table.schema.columns] == ["number", "category", "category"]
    for matrix in (table.matrix, table.schema.encode(pd.concat([frame] * 10))[:4]):
        np.testing.assert_array_equal(matrix[:, 0], [29.85, np.nan, np.nan, 1000])


def test_columns_with_two_levels_of_names():
    frame = X.assign(k=X.index // 3).groupby("k").agg({"a": ["mean", "max"]})
    y = np.arange(20.0)
    model = qw.DecisionTreeRegressor().fit(frame, y)
    assert model.predict(frame.iloc[:, ::-1]).tolist() == y.tolist()
    assert model.predict_one(frame.iloc[3].to_dict()) == 3


def chunked(*dictionaries, ordered):
    chunks = [
        pa.DictionaryArray.from_arrays(
            np.arange(len(levels), dtype=np.int8), levels, ordered=ordered
        )
        for levels in dictionaries
    ]
    table = pa.table({"size": pa.chunked_array(chunks)})
    return training_table(table, np.arange(len(table)), classify=False, min_category_rows=1)


def test_chunks_with_their_own_dictionaries():
    table = chunked(["M", "L"], ["S", "M"], ordered=True)
    assert table.schema.columns[0].levels == ("S", "M", "L")
    assert table.matrix[:, 0].tolist() == [1, 2, 0, 1]
    for unsettled in ([["S", "L"], ["S", "M"]], [["S", "L"], ["L", "S"]]):
        with pytest.raises(ValueError, match="'size': it is ordered, but its chunks"):
            chunked(*unsettled, ordered=True)
    levels = [f"{n:03}" for n in range(200)]
    assert chunked(levels[:100], levels[100:], ordered=False).matrix[:, 0].tolist() == [*range(200)]


@pytest.mark.parametrize("prefix", ["", "customer_", "x" * 60])
def test_thousands_of_levels_are_in_the_order_of_their_text(prefix):
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(list("abé字😀"), rng.integers(1, 14))) for _ in range(3000)]
    ids = [prefix + word for word in words] + ["odd one"]
    model = qw.DecisionTreeRegressor(max_depth=1, categorical_features=["id"])
    model.fit(pd.DataFrame({"id": ids * 2}), np.arange(2 * len(ids)))
    assert list(model.schema_.columns[0].levels) == sorted(set(ids))
