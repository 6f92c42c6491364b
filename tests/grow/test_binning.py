import numpy as np
from hypothesis import given, strategies as st
from numpy.testing import assert_array_equal, assert_equal
from scipy import sparse

from quickwood.data.binning import SAMPLE_ROWS, choose_bins, sample_rows
from quickwood.data.bins import bin_table

COLUMNS = st.lists(st.floats() | st.sampled_from([0.0, 1.0, 1 + 2**-52]), min_size=1, max_size=60)


def binned(X, max_bins, weights=None, n_levels=0):
    weights = np.ones(X.shape[0]) if weights is None else weights
    return choose_bins(X, weights, np.full(X.shape[1], n_levels), np.full(X.shape[1], max_bins), 1)


@given(values=COLUMNS, max_bins=st.sampled_from([2, 5, 255]))
def test_bins_are_ordered_never_empty_and_as_many_as_allowed(values, max_bins):
    X = np.array(values)[:, None]
    binning = binned(X, max_bins)
    marks, distinct = binning.marks, np.unique(X[X == X])
    assert marks[-1] == np.inf
    assert (marks[1:] > marks[:-1]).all()
    assert len(marks) <= max_bins
    assert len(distinct) > max_bins or len(marks) == max(len(distinct), 1)
    bins = bin_table(binning, [X], 1).by_row
    assert_array_equal(bins, np.searchsorted(marks, X[:, 0]))
    assert len(set(bins[X[:, 0] == X[:, 0]])) == min(len(marks), len(distinct))


@given(seed=st.integers(0, 99), max_bins=st.sampled_from([3, 40, 255, 400]))
def test_layouts_agree_and_weights_are_repeats(seed, max_bins):
    rng = np.random.default_rng(seed)
    X = (1e9 + rng.normal(size=(700, 3))) * (rng.random((700, 3)) < [1, 0.5, 0.05])
    X[::50], repeats = np.nan, rng.integers(1, 4, 700)
    binning = binned(X, max_bins, repeats)
    assert_equal(tuple(binned(X.repeat(repeats, 0), max_bins)), tuple(binning))
    assert_equal(tuple(binned(sparse.csr_array(X), max_bins, repeats)), tuple(binning))
    table = bin_table(binning, [X[:300], sparse.csc_array(X[300:])], 2)
    expected = list(map(np.searchsorted, np.split(binning.marks, binning.start[1:-1]), X.T))
    assert_array_equal(table.by_column.reshape(3, -1), expected)
    assert_array_equal(table.by_row.reshape(-1, 3).T, expected)


def test_tails_get_small_bins_and_a_heavy_value_takes_only_one():
    values = np.random.default_rng(0).normal(size=50_000)
    marks = binned(np.append(values, np.zeros(50_000))[:, None], 255).marks
    sizes = np.bincount(np.searchsorted(marks, values))
    assert len(marks) > 250
    assert max(sizes[0], sizes[-1]) < 10
    assert sizes.max() < 3 * 50_000 / 255


def test_the_commonest_categories_get_the_bins():
    X = np.repeat([0, 1, 2, 3, np.nan], [1, 5, 2, 4, 9])[:, None]
    binning = binned(X, 2, n_levels=4)
    assert binning.marks.tolist() == [1, 3]
    assert_array_equal(
        bin_table(binning, [X], 1).by_row, np.repeat([2, 0, 2, 1, 2], [1, 5, 2, 4, 9])
    )


def test_a_long_table_gets_the_bins_of_its_sample_in_any_layout():
    rng, n_rows = np.random.default_rng(0), SAMPLE_ROWS + 5000
    X = np.column_stack([rng.normal(size=n_rows), rng.integers(300, size=n_rows)])
    weights, rows = rng.uniform(1, 2, n_rows), sample_rows(n_rows)
    expected = binned(X[rows], 255, weights[rows], [0, 300])
    for table in (X, np.asfortranarray(X)):
        assert_equal(tuple(binned(table, 255, weights, [0, 300])), tuple(expected))


def test_a_long_table_is_sampled_from_end_to_end():
    assert_array_equal(sample_rows(7 * SAMPLE_ROWS) // 7, np.arange(SAMPLE_ROWS))
