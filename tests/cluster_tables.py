"""Tables for the tests on Dask, and fits of them there and on one machine."""

import itertools

import dask.dataframe as dd
import numpy as np
import pandas as pd

import quickwood as qw
import quickwood.dask as qd


def make_frame(n_rows, seed=0):
    """Sorted by label, with a class and a category that only the last rows have."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(n_rows, 3)), columns=["a", "b", "c"])
    town = rng.integers(30, size=n_rows)
    frame["town"] = [f"town {number}" for number in town]
    frame["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(900, size=n_rows), "D")
    frame["flag"] = rng.random(n_rows) < 0.3
    signal = frame.a * frame.b + frame.c + np.sin(town) + frame.flag
    frame["number"] = 1e6 + signal + rng.normal(size=n_rows) / 2
    frame["weight"] = rng.choice([0, 0.1, 0.7], n_rows)
    frame = frame.sort_values("number", ignore_index=True)
    frame["label"] = np.where(frame.number > 1e6, "high", "low")
    frame["grade"] = frame.label.mask(frame.index >= n_rows - 40, "top")
    frame.loc[n_rows - 30 :, "town"] = "far away"
    frame.loc[: n_rows // 10, "town"] = None
    frame.loc[rng.random(n_rows) < 0.1, "b"] = np.nan
    return frame


FEATURES = ["a", "b", "c", "town", "day", "flag"]


def spread(frame):
    """In uneven partitions, some empty."""
    bounds = (np.array([0, 0, 0.001, 0.05, 0.5, 0.5, 0.6, 0.7, 0.8, 0.9, 1]) * len(frame)).round()
    parts = [frame.iloc[int(start) : int(stop)] for start, stop in itertools.pairwise(bounds)]
    return dd.from_map(pd.DataFrame, parts, meta=frame[:0])


def fit_both(name, frame, target, weighted=False, validation=None, arguments=(), **settings):
    def fit(module, convert):
        table, extra = convert(frame), {}
        extra |= {name: table[name] for name in arguments}
        if validation is not None:
            held_out = convert(validation)
            extra = {"X_val": held_out[FEATURES], "y_val": held_out[target]}
        weights = table["weight"] if weighted else None
        model = getattr(module, name)(**settings)
        return model.fit(table[FEATURES], table[target], weights, **extra)

    return fit(qd, spread), fit(qw, pd.DataFrame)


def assert_identical(found, expected):
    assert found.schema_ == expected.schema_
    np.testing.assert_equal(tuple(found.ensemble_.trees), tuple(expected.ensemble_.trees))
    np.testing.assert_equal(found.ensemble_.base_score, expected.ensemble_.base_score)
