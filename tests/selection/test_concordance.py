import numpy as np
import pandas as pd
import polars as pl
import pytest

from quickwood.data.outcomes import read_outcomes, survival_table
from quickwood.selection.concordance import concordance_index


@pytest.mark.parametrize("seed", range(10))
def test_concordance_equals_a_count_of_all_pairs(seed):
    rng = np.random.default_rng(seed)
    events, times, risks, weights = rng.integers(0, [[2], [8], [6], [4]], (4, 60)) * 1.0
    outlasts = (times > times[:, None]) | ((times == times[:, None]) & (events == 0))
    pairs = outlasts * np.outer(weights * events, weights)
    expected = (pairs * (np.sign(risks[:, None] - risks) + 1) / 2).sum() / pairs.sum()
    assert concordance_index(np.c_[events, times], risks, weights) == pytest.approx(expected)


def test_concordance_with_no_comparable_pair_is_nan():
    assert np.isnan(concordance_index(np.array([[1.0, 5], [1, 5], [0, 2]]), np.arange(3.0)))


EVENTS, TIMES = [True, False, True], [3.0, 0.0, 7.5]


@pytest.mark.parametrize(
    "y",
    [
        np.array(list(zip(EVENTS, TIMES, strict=True)), [("died", bool), ("days", float)]),
        pd.DataFrame({"event": EVENTS, "time": TIMES}),
        pd.DataFrame({"time": TIMES, "event": [1, 0, 1]}),
        pd.DataFrame({"event": pd.array(EVENTS, "boolean"), "time": pd.array(TIMES, "Float64")}),
        pl.DataFrame({"time": TIMES, "event": EVENTS}),
        pl.DataFrame({"time": TIMES, "event": EVENTS}).to_arrow(),
        {"event": EVENTS, "time": TIMES},
        list(zip(EVENTS, TIMES, strict=True)),
    ],
)
def test_outcomes_come_in_many_forms(y):
    np.testing.assert_array_equal(read_outcomes(y), np.c_[EVENTS, TIMES])


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (TIMES, "two columns"),
        (pd.DataFrame({"e": [0, 0, 0], "t": TIMES}), "no events"),
        (pd.DataFrame({"e": EVENTS, "t": [1, -2, 3]}), "negative duration in row 1"),
        (pd.DataFrame({"e": EVENTS, "t": [1, 2, None]}), "time is missing in row 2"),
        (pd.DataFrame({"e": [True, None, False], "t": TIMES}), "event is missing in row 1"),
        (pd.DataFrame({"e": [1, 2, 1], "t": TIMES}), r"1 \(seen\) or 0"),
        (pd.DataFrame({"e": ["dead", "alive", "dead"], "t": TIMES}), "True where it was seen"),
        (pd.DataFrame({"e": EVENTS, "t": pd.to_timedelta(TIMES, "D")}), "by their unit"),
    ],
)
def test_bad_outcomes_are_refused_by_cause(y, message):
    with pytest.raises(ValueError, match=message):
        survival_table(np.ones((3, 1)), y)
