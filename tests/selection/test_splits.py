import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st
from scipy import sparse

from quickwood.data.copies import find_copies, first_equal_rows, row_hashes
from quickwood.data.training import training_table
from quickwood.selection.splits import plan_splits

SEEDS = pytest.mark.parametrize("seed", range(3))


def plan(X, y, classify=False, **options):
    return plan_splits(training_table(X, y, classify=classify), **options)


def series(seed, n_rows=2000):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.standard_normal((n_rows, 3)), columns=list("abc"))
    X["shop"] = rng.choice([f"shop{i}" for i in range(300)], n_rows)
    effect = X["shop"].map(dict(zip(X["shop"].unique(), rng.normal(0, 2, 300), strict=False)))
    return X, (2 * X["a"] + effect + rng.standard_normal(n_rows)).to_numpy(), rng


@pytest.mark.kernels
@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 2**32 - 1), st.integers(1, 600), st.integers(1, 4))
def test_equal_rows_are_found_in_every_layout(seed, n_rows, n_columns):
    X = np.random.default_rng(seed).choice([0.0, -0.0, 1, 2.5, np.nan], (n_rows, n_columns))
    seen = {}
    expected = [seen.setdefault(repr(row + 0.0), i) for i, row in enumerate(X)]
    for table in (X, np.asfortranarray(X, np.float32), sparse.csr_array(X)):
        assert first_equal_rows(row_hashes(table)).tolist() == expected


@SEEDS
def test_doubled_and_oversampled_rows_are_copies(seed):
    rng = np.random.default_rng(seed)
    X, y = rng.standard_normal((500, 4)), (rng.random(500) < 0.1) * 1.0
    assert find_copies(X, y) is None
    for extra in (np.arange(500), rng.choice(np.flatnonzero(y), 400), np.array([7])):
        rows = np.append(np.arange(500), extra)
        assert np.array_equal(find_copies(X[rows], y[rows]), rows)


@SEEDS
@pytest.mark.parametrize("n_values", [2, 5, 12])
@pytest.mark.parametrize("noise", [0, 0.2])
def test_rows_that_repeat_by_nature_are_not_copies(seed, n_values, noise):
    rng = np.random.default_rng(seed)
    X = rng.integers(n_values, size=(3000, 4)) * 1.0
    y = ((X[:, 0] > X[:, 1]) ^ (rng.random(3000) < noise)) * 1.0
    assert find_copies(X, y) is None
    if n_values == 12:  # Doubled, each row has one copy, and its natural twins are left alone.
        assert np.all(np.unique_counts(find_copies(np.tile(X, (2, 1)), np.tile(y, 2))).counts == 2)


@SEEDS
@pytest.mark.parametrize("n_levels", [12, 37, 300])
def test_a_target_that_follows_from_a_category_is_no_sign_of_copies(seed, n_levels):
    rng = np.random.default_rng(seed)
    prices, codes = (
        rng.normal(size=n_levels),
        (n_levels * rng.random(15 * n_levels) ** 2).astype(int),
    )
    assert find_copies(codes[:, None] * 1.0, prices[codes]) is None
    if n_levels < 100:
        codes = np.tile(np.arange(n_levels), 10)
        assert find_copies(rng.normal(size=(n_levels, 1))[codes], prices[codes]) is None


@SEEDS
@pytest.mark.parametrize("validation", ["random", "latest"])
def test_copies_and_groups_stay_on_one_side(seed, validation):
    X, y, rng = series(seed, 300)
    rows = rng.permutation(np.repeat(np.arange(300), 3))
    for groups in (None, rows // 4):
        splitter = plan(X.iloc[rows], y[rows], validation=validation, groups=groups)
        units, folds = rows if groups is None else groups, splitter.folds(4, seed)
        assert len(folds) == 4 and "600 repeated rows" in splitter.describe()
        assert not any(set(units[fold.train]) & set(units[fold.held_out]) for fold in folds)
        assert pd.Series(splitter.fold_numbers(5, seed)).groupby(units).nunique().max() == 1


@SEEDS
@pytest.mark.parametrize("key", [[], ["y"], ["shop"], ["a"], ["shop", "a"], ["class"]])
def test_shuffled_and_sorted_tables_are_split_at_random(seed, key):
    X, y, rng = series(seed)
    X["when"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.permutation(len(X)), "h")
    frame = X.assign(y=y, **{"class": y > 0})
    frame = frame.sort_values(key) if key else frame
    target = frame["class" if key == ["class"] else "y"]
    assert plan(frame[X.columns], target, key == ["class"]).kind == "random"


@SEEDS
@pytest.mark.parametrize("key", [["when"], ["shop", "when"], "newest first"])
def test_dated_rows_are_validated_on_later_ones(seed, key):
    X, y, rng = series(seed)
    X["when"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(200, size=len(X)), "D")
    X = X.sort_values("when", ascending=False) if key == "newest first" else X.sort_values(key)
    splitter = plan(X, y[X.index])
    assert splitter.kind == "latest" and "'when'" in splitter.describe()
    folds, when = splitter.folds(3, seed, 0.15), X["when"].to_numpy()
    assert len(folds) == 3 and when[folds[-1].held_out].max() == when.max()
    for train, held_out in folds:
        assert when[train].max() < when[held_out].min()
        assert len(held_out) == pytest.approx(300, abs=30)
    assert plan(X, y[X.index], validation="random").kind == "random"


@SEEDS
@pytest.mark.parametrize("counted", [False, True])
def test_neighbours_that_depend_on_each_other_are_in_time_order(seed, counted):
    X, y, rng = series(seed)
    X = X.assign(step=np.arange(len(X))) if counted else X
    y = y + np.cumsum(rng.standard_normal(len(y))) / 2
    assert plan(X, y).kind == plan(X, y > np.median(y), True).kind == "latest"
    assert plan(X, y, groups=np.arange(len(y)) // 10).kind == "random"


@SEEDS
def test_rows_that_are_listed_by_kind_are_not_in_time_order(seed):
    rng = np.random.default_rng(seed)
    kinds = np.repeat(rng.integers(6, size=(100, 2)), 20, axis=0)
    X = np.c_[kinds, rng.integers(8, size=(2000, 6))] * 1.0
    assert plan(X, kinds[:, 0] % 2, True).kind == "random"
    drifting = kinds[:, 0] % 2 + np.cumsum(rng.standard_normal(2000)) / 10
    assert plan(X, drifting).kind == "latest"


def test_a_class_is_never_held_out_whole():
    X, y = np.arange(100.0)[:, None], np.array([0, 1] * 49 + [2, 2])
    for validation in ("random", "latest"):
        for fold in plan(X, y, True, validation=validation).folds(3, 0):
            assert set(y[fold.train]) == {0, 1, 2}


def test_an_unknown_way_to_validate_is_refused():
    with pytest.raises(ValueError, match="validation must be"):
        plan(np.zeros((5, 1)), np.arange(5), validation="last")
