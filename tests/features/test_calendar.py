"""Calendar parts and elapsed times, against pandas."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from dated_tables import support_tickets
from mixed_tables import onnx_outputs

import quickwood as qw
from quickwood.features.calendar import PARTS, Calendar
from quickwood.features.zones import offset_table


def feature_names(model):
    names = model.schema_.names
    return [
        name
        for feature in model.schema_.features
        for name in feature.names([names[source] for source in feature.sources], str)
    ]


@pytest.mark.parametrize("zone", ["UTC", "+05:30", "America/New_York", "Australia/Lord_Howe"])
def test_parts_are_those_of_the_local_clock(zone):
    changes, offsets = offset_table(zone)
    seconds = np.random.default_rng(0).integers(-2_100_000_000, 4_000_000_000, 5000)
    seconds = np.concatenate([seconds, changes[changes < 4e9], changes[changes < 4e9] - 1])
    local = pd.to_datetime(seconds, unit="s", utc=True).tz_convert(zone)
    expected = [
        local.minute,
        (local.hour * 60 + local.minute) / 60,
        local.day_of_week,
        local.day,
        local.day_of_year + (~local.is_leap_year & (local.month > 2)),
        local.month,
    ]
    calendar = Calendar((0,), tuple(PARTS), changes, offsets)
    np.testing.assert_array_equal(calendar.compute([seconds * 1e6], 1), expected)
    assert np.isnan(calendar.compute([np.array([np.nan, np.inf, -1e300])], 1)).all()


@pytest.mark.parametrize(
    ("step", "count", "parts"),
    [
        ("h", 20, []),
        ("h", 100, ["hour"]),
        ("15min", 1000, ["minute", "hour", "weekday"]),
        ("D", 100, ["weekday", "day"]),
        ("W", 200, ["day", "day_of_year", "month"]),
        ("ME", 60, ["month"]),
        ("YS", 30, []),
    ],
)
def test_parts_follow_the_resolution_and_the_span(step, count, parts):
    X = pd.DataFrame({"t": pd.date_range("2020-01-01", periods=count, freq=step)})
    model = qw.DecisionTreeRegressor(max_depth=1).fit(X, np.arange(count))
    assert feature_names(model) == [f"{part}(t)" for part in parts]


def test_a_forest_forecasts_demand_by_hour_and_weekend():
    time = pd.date_range("2023-01-01", periods=3000, freq="h", tz="Europe/Berlin")
    demand = np.where(time.day_of_week >= 5, 3, 10) * ((time.hour >= 8) & (time.hour < 18))
    demand = demand + np.random.default_rng(0).normal(size=len(time)) / 2
    X = pd.DataFrame({"time": time})
    model = qw.RandomForestRegressor(20, random_state=0).fit(X[:2000], demand[:2000])
    assert model.score(X[2000:], demand[2000:]) > 0.95  # Over a change of the clocks.
    assert "hour(time) <=" in qw.export_text(model, max_depth=2)
    plain = model.set_params(date_features=False).fit(X[:2000], demand[:2000])
    assert plain.score(X[2000:], demand[2000:]) < 0.1


@pytest.fixture(scope="module")
def dated():
    X, y = support_tickets()
    X = X.drop(columns="note")
    return X, y["regression"], qw.RandomForestRegressor(5, random_state=0).fit(X, y["regression"])


def test_every_way_to_predict_agrees(dated, tmp_path):
    X, _, model = dated
    assert "days(closed - opened)" in feature_names(model)
    expected = model.predict(X)
    model.save(tmp_path / "model.qw")
    for copy in (qw.load(tmp_path / "model.qw"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(copy.predict(X), expected)
    in_tokyo = X.assign(opened=X["opened"].dt.tz_convert("Asia/Tokyo"))
    for table in (pl.from_pandas(X), in_tokyo, X[X.columns[::-1]]):
        np.testing.assert_array_equal(model.predict(table), expected)
    assert [model.predict_one(row) for row in X[:40].to_dict("records")] == expected[:40].tolist()
    assert model.predict(X[:0]).shape == (0,)


def test_onnx_computes_the_same_parts(dated):
    X, _, model = dated
    years = pd.to_timedelta(np.random.default_rng(0).integers(-30_000, 30_000, len(X)), "D")
    X = X.assign(opened=X["opened"] + years, closed=X["closed"] + years)
    naive = X.assign(**{name: X[name].dt.tz_convert(None) for name in ("opened", "closed")})
    (found,) = onnx_outputs(qw.to_onnx(model), naive)
    np.testing.assert_allclose(found, model.predict(X), rtol=1e-12)


def test_a_constrained_date_gets_no_parts(dated):
    X, y, _ = dated
    model = qw.RandomForestRegressor(5, monotonic_cst={"opened": 1}, random_state=0).fit(X, y)
    assert {name.split("(")[1] for name in feature_names(model)} == {"closed)"}
    curves = qw.partial_dependence(model, X.dropna(), "opened").individual
    assert (np.diff(curves, axis=1) >= 0).all()


def test_interaction_groups_keep_a_date_with_its_parts(dated):
    X, y, _ = dated
    model = qw.GradientBoostingRegressor(n_estimators=20, interaction_cst=[["opened"], ["closed"]])
    assert "hour(opened)" in feature_names(model.fit(X, y))
    other = X.assign(closed=X["closed"].array[::-1])
    np.testing.assert_allclose(
        model.shap_values(X)[:, 0], model.shap_values(other)[:, 0], atol=1e-9
    )
    assert model.feature_importances_[0] > 0.1


def test_dependence_on_a_date_moves_its_parts(dated):
    X, _, model = dated
    grid = pd.to_datetime(["2022-06-01 03:00", "2022-06-01 15:00"]).tz_localize("Europe/Berlin")
    found = qw.partial_dependence(model, X, "opened", grid=list(grid)).average
    np.testing.assert_allclose(found, [model.predict(X.assign(opened=t)).mean() for t in grid])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"date_features": ["amount"]}, "date_features has 'amount', which does not hold dates"),
        ({"date_features": ["shut"]}, "date_features has 'shut', which is not a column"),
        ({"text_features": ["opened"]}, "text_features has 'opened', which does not hold text"),
        ({"date_features": ["opened"], "monotonic_cst": {"opened": 1}}, "monotonic_cst has too"),
    ],
)
def test_wrong_columns_are_refused_by_name(dated, settings, message):
    with pytest.raises(ValueError, match=message):
        qw.RandomForestRegressor(2, **settings).fit(*dated[:2])
