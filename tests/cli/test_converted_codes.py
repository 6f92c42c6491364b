import numpy as np
import polars as pl
import xgboost
from numpy.testing import assert_allclose


def test_a_code_that_no_split_names_is_not_taken_for_a_gap(run):
    codes = np.tile([0, 1, 2, np.nan], 20)[:, None]
    source = xgboost.XGBRegressor(n_estimators=3, feature_types=["c"], enable_categorical=True)
    source.fit(codes, np.tile([0, 5, 0, 5], 20)).save_model("source.json")
    run("convert source.json -o m.qw")
    new = np.array([0, 1, 2, 70, -1, np.nan])
    pl.DataFrame({"x0": new}).write_parquet("new.parquet")
    predicted = run.rows("predict m.qw new.parquet")["prediction"]
    assert_allclose(predicted, source.predict(new[:, None]), rtol=1e-6)
