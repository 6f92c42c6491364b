import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from mixed_tables import as_codes, on_thresholds, onnx_outputs, scores
from numpy.testing import assert_allclose
from sklearn import ensemble

import quickwood as qw

TABLES = {
    "adult": "Classifier",
    "weather_aus": "Classifier",
    "soybean": "Classifier",
    "diamonds": "Regressor",
    "nyc_flights": "Regressor",
}


def sample(path, role):
    frame = pd.read_parquet(path)
    frame = frame.sample(min(len(frame), 3000), random_state=0)
    y, X = frame.pop("target"), frame.select_dtypes(exclude="datetime")
    X = X.astype(dict.fromkeys(X.select_dtypes(exclude=["number", "bool"]), "category"))
    return X, pd.factorize(y)[0] if role == "Classifier" else y.to_numpy()


def check(source, X, y):
    """The largest differences of the conversion from its source, and of ONNX from Quickwood."""
    half = len(X) * 2 // 3
    converted = qw.convert(source.fit(X[:half], y[:half]))
    new = on_thresholds(converted, X[half:]) if isinstance(X, np.ndarray) else X[half:]
    if hasattr(new, "columns") and "LGBM" in type(source).__name__:
        exported = new.rename(columns=lambda name: name.replace(" ", "_"))
    else:
        exported = new
    ours = scores(converted, new)
    others = scores(source, new), onnx_outputs(qw.to_onnx(converted), exported)[-1]
    return [np.abs(theirs - ours).max() / np.abs(ours).max() for theirs in others]


@pytest.mark.parametrize("name", TABLES)
def test_sources_quickwood_and_onnx_runtime_agree(name, shared_data):
    role = TABLES[name]
    X, y = sample(shared_data / f"{name}.parquet", role)
    codes, small = as_codes(X), {"n_estimators": 10, "n_jobs": 1}
    for source, tolerance, tables in [
        (getattr(xgboost, f"XGB{role}")(**small, enable_categorical=True), 2e-6, [X, codes]),
        (getattr(lightgbm, f"LGBM{role}")(**small, verbose=-1), 1e-13, [X, codes]),
        (getattr(ensemble, f"RandomForest{role}")(**small), 1e-13, [codes]),
        (getattr(ensemble, f"HistGradientBoosting{role}")(max_iter=5), 1e-13, [codes]),
    ]:
        for table in tables:
            from_source, from_onnx = check(source, table, y)
            assert from_source < tolerance and from_onnx < 1e-13, type(source)
    for ours in (
        getattr(qw, f"RandomForest{role}")(10, random_state=0),
        getattr(qw, f"GradientBoosting{role}")(n_estimators=10, derived_columns=True),
    ):
        exported = qw.to_onnx(ours.fit(X[::2], y[::2]))
        assert_allclose(onnx_outputs(exported, X)[-1], scores(ours, X), rtol=1e-12, atol=1e-12)
