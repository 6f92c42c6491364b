"""Sparse tables with many columns that no split can use."""

import pickle

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

import quickwood as qw
from quickwood.data.schema import NumberedColumns, Schema
from quickwood.data.splittable import splittable_columns

RNG = np.random.default_rng(0)
DENSE = RNG.normal(size=(400, 12)) * (RNG.random((400, 12)) < 0.3)
Y = DENSE[:, 0] - DENSE[:, 5] + DENSE[:, 7] * DENSE[:, 11] + 0.1 * RNG.normal(size=400)
PLACES, WIDTH = np.arange(12) * 5000 + 7, 2**16
NARROW = scipy.sparse.csr_array(DENSE)
WIDE = scipy.sparse.csr_array((NARROW.data, PLACES[NARROW.indices], NARROW.indptr), (400, WIDTH))
PLAIN = {"n_estimators": 8, "learning_rate": 0.3, "min_samples_leaf": 5, "random_state": 0}


@pytest.mark.parametrize("layout", ["csr", "csc"])
@pytest.mark.parametrize("min_rows", [1, 3, 50])
def test_the_kept_columns_are_those_with_enough_entries(layout, min_rows):
    X = scipy.sparse.random(50, 3000, 0.02, layout, random_state=0)
    expected = np.flatnonzero((X.toarray() != 0).sum(axis=0) >= min_rows)
    assert_array_equal(splittable_columns(X, min_rows), expected if len(expected) else [0])


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (qw.GradientBoostingRegressor, PLAIN),
        (qw.GradientBoostingRegressor, {"derived_columns": False, "random_state": 0}),
        (qw.DecisionTreeRegressor, {"random_state": 0}),
        (qw.RandomForestRegressor, {"n_estimators": 3, "max_features": 0.5, "random_state": 0}),
        (qw.ExtraTreesRegressor, {"n_estimators": 3, "random_state": 0}),
        (qw.AdaBoostRegressor, {"n_estimators": 3, "random_state": 0}),
    ],
)
def test_empty_columns_change_nothing(kind, options, tmp_path):
    model, narrow = kind(**options).fit(WIDE, Y), kind(**options).fit(NARROW, Y)
    expected = narrow.predict(NARROW)
    narrow.save(tmp_path / "narrow.qw")
    model.save(tmp_path / "wide.qw")
    assert (tmp_path / "wide.qw").stat().st_size < 1.5 * (tmp_path / "narrow.qw").stat().st_size
    for one in (model, qw.load(tmp_path / "wide.qw"), pickle.loads(pickle.dumps(model))):
        assert one.n_features_in_ == WIDTH
        assert_array_equal(one.predict(WIDE), expected)
    assert_array_equal(model.predict(WIDE[:3].toarray()), expected[:3])
    assert set(np.flatnonzero(model.feature_importances_)) <= set(PLACES)


def test_constraints_follow_their_columns():
    signs, wide_signs = RNG.integers(-1, 2, 12), np.ones(WIDTH, int)
    wide_signs[PLACES] = signs
    for kind, options in [(qw.GradientBoostingRegressor, PLAIN), (qw.DecisionTreeRegressor, {})]:
        options = {"random_state": 0} | options
        narrow = kind(**options, monotonic_cst=signs).fit(NARROW, Y)
        wide = kind(**options, monotonic_cst=wide_signs).fit(WIDE, Y)
        assert_array_equal(wide.predict(WIDE), narrow.predict(NARROW))
    narrow = qw.GradientBoostingRegressor(**PLAIN, interaction_cst=[[0, 7]]).fit(NARROW, Y)
    wide = qw.GradientBoostingRegressor(**PLAIN, interaction_cst=[[0, 1], ["x3", *PLACES[[0, 7]]]])
    assert_array_equal(wide.fit(WIDE, Y).predict(WIDE), narrow.predict(NARROW))


def test_a_warm_start_keeps_columns_that_the_new_rows_lack():
    first = qw.GradientBoostingRegressor(**PLAIN, warm_start=True).fit(WIDE, Y)
    earlier, rows = first.predict(WIDE), np.flatnonzero(DENSE[:, 0] == 0)
    first.set_params(n_estimators=12).fit(WIDE[rows], Y[rows])
    assert_array_equal(list(first.staged_predict(WIDE))[7], earlier)


def test_a_bagged_tree_keeps_to_its_columns_even_if_all_are_empty():
    model = qw.BaggingRegressor(n_estimators=12, max_features=0.1, random_state=0).fit(WIDE, Y)
    trees, n_splits = model.ensemble_.trees, np.diff(model.ensemble_.trees.split_start)
    assert n_splits.min() == 0 < n_splits.max()
    used = np.split(trees.column, trees.split_start[1:-1])
    for own, drawn in zip(used, model.estimators_features_, strict=True):
        assert np.isin(own, drawn).all()


def test_a_table_with_no_entries_gives_the_mean():
    X = scipy.sparse.csr_array((400, WIDTH))
    for model in (qw.GradientBoostingRegressor(**PLAIN), qw.DecisionTreeRegressor()):
        assert model.fit(X, Y).predict(X[:1]) == pytest.approx(Y.mean(), abs=1e-3)


def test_numbered_columns_are_the_listed_ones():
    assert tuple(NumberedColumns(5)) == NumberedColumns(5)[:] == Schema.numeric(5).columns
    names = ["x0", "x4", "x5", "x04", "y1", "x", ""]
    assert list(map(NumberedColumns(5).position_of, names)) == [0, 4, *[None] * 5]
    for count, has_names in [(0, False), (2**40, False), (2000, True)]:
        with pytest.raises(ValueError, match="count of columns"):
            Schema.from_json({"columns": count, "has_names": has_names})
