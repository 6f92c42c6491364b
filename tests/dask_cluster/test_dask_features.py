"""Dates and free text on a cluster."""

import dask.dataframe as dd
import numpy as np
import pytest
from dated_tables import support_tickets

import quickwood as qw
import quickwood.dask as qd
from quickwood.backends.dask import expansion

X, TARGETS = support_tickets(900)
NEW, NEW_TARGETS = support_tickets(300, seed=1)


@pytest.fixture
def frame(client):
    return dd.from_pandas(X.assign(y=TARGETS["regression"]), npartitions=4)


def test_a_forest_is_the_one_that_one_machine_grows(frame):
    model = qd.RandomForestRegressor(4, random_state=0).fit(frame[list(X)], frame["y"])
    local = qw.RandomForestRegressor(4, random_state=0).fit(X, TARGETS["regression"])
    assert model.schema_ == local.schema_
    np.testing.assert_array_equal(model.predict(NEW), local.predict(NEW))
    np.testing.assert_array_equal(model.predict(frame[list(X)]).compute(), local.predict(X))
    assert model.shap_values(frame[list(X)]).compute().shape == X.shape


def test_a_booster_learns_text_from_a_sample_of_the_rows(frame, monkeypatch):
    monkeypatch.setattr(expansion, "STUDIED_CHARACTERS", 15_000)
    model = qd.GradientBoostingRegressor(n_estimators=10, learning_rate=0.5, random_state=0)
    model.fit(frame[list(X)], frame["y"])
    assert 200 < model.schema_.features[-1].n_texts < 450
    assert model.to_local().score(NEW, NEW_TARGETS["regression"]) > 0.85
