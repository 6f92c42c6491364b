import numpy as np
import pandas as pd
import pytest
from mixed_tables import on_thresholds, scores
from numpy.testing import assert_allclose, assert_array_equal

import quickwood as qw

catboost = pytest.importorskip("catboost")
Classifier, Regressor = catboost.CatBoostClassifier, catboost.CatBoostRegressor

RANDOM = np.random.default_rng(0)
X = pd.DataFrame(RANDOM.normal(size=(300, 4)), columns=["a", "b b", "c", "é"]).assign(same=1)
X.loc[::5, "b b"] = np.nan
AMOUNT = np.exp(X["a"] / 2 + X["b b"].isna() + X["c"] * X["é"] / 4).to_numpy()
LABELS = np.array(["low", "mid", "high"])[np.digitize(AMOUNT, [0.8, 1.6])]
SMALL = {"iterations": 5, "depth": 3, "verbose": 0, "thread_count": 1, "allow_writing_files": False}


@pytest.mark.parametrize(
    ("source", "y"),
    [
        (Regressor(**SMALL), AMOUNT),
        (Regressor(**SMALL, loss_function="Poisson", nan_mode="Max"), AMOUNT),
        (Regressor(**SMALL, loss_function="Quantile:alpha=0.9", ignored_features=[2]), AMOUNT),
        (Regressor(**SMALL, loss_function="MultiRMSE"), np.c_[AMOUNT, X["c"]]),
        (Regressor(**SMALL, grow_policy="Lossguide"), AMOUNT),
        (Classifier(**SMALL), AMOUNT > 1),
        (Classifier(**SMALL, loss_function="CrossEntropy"), AMOUNT / AMOUNT.max()),
        (Classifier(**SMALL, class_names=[7, 3]), np.where(AMOUNT > 1, 3, 7)),
        (Classifier(**SMALL, class_names=["low", "mid", "high"]), LABELS),
        (Classifier(**SMALL, grow_policy="Depthwise"), np.digitize(AMOUNT, [0.8, 1.6]) * 5),
    ],
)
def test_predictions_agree(source, y, tmp_path):
    model = qw.convert(source.fit(X, y))
    new = pd.DataFrame(on_thresholds(model, X.to_numpy()), columns=X.columns)
    new.loc[::7, "a"], new.loc[1::9, "b b"], new.loc[2::9, "b b"] = np.nan, np.inf, -np.inf
    expected = scores(source, new)
    if isinstance(source, Classifier):
        expected = expected[:, np.argsort(source.classes_)]
        assert_array_equal(model.predict(new), np.ravel(source.predict(new)))
    for kind in ("json", "cbm"):
        source.save_model(str(tmp_path / kind), format=kind)
    model.save(tmp_path / "model.qw")
    files = [qw.convert(tmp_path / "json"), qw.convert(tmp_path / "cbm")]
    for one in [model, qw.load(tmp_path / "model.qw"), *files]:
        assert_allclose(scores(one, new.iloc[:, ::-1]), expected, rtol=1e-12, atol=1e-14)
    assert model.feature_importances_.sum() == pytest.approx(1)


def test_scale_bias_and_shap_values_carry_over():
    source = Regressor(**SMALL).fit(X.to_numpy(), AMOUNT)
    expected = source.get_feature_importance(catboost.Pool(X.to_numpy()), type="ShapValues")
    assert_allclose(qw.convert(source).shap_values(X.to_numpy()), expected[:, :-1], atol=1e-10)
    source.set_scale_and_bias(2.5, -1.0)
    assert_allclose(qw.convert(source).predict(X.to_numpy()), source.predict(X.to_numpy()))


def test_the_rest_is_refused_by_name(tmp_path):
    source = Regressor(**SMALL).fit(X.assign(town=LABELS), AMOUNT, cat_features=["town"])
    source.save_model(str(tmp_path / "model.json"), format="json")
    (tmp_path / "cut.cbm").write_bytes(b"CBM1" + bytes(40))
    cautious = Classifier(**SMALL).fit(X, AMOUNT > 1)
    cautious.set_probability_threshold(0.9)
    for model, cause in [
        (source, r"categorical columns \('town'\)"),
        (tmp_path / "model.json", r"categorical columns \('town'\)"),
        (tmp_path / "cut.cbm", "damaged"),
        (Regressor(), "not fitted"),
        (cautious, "probability threshold of 0.9"),
        (Classifier(**SMALL, loss_function="MultiClassOneVsAll").fit(X, LABELS), "OneVsAll"),
        (Regressor(**SMALL, loss_function="RMSEWithUncertainty").fit(X, AMOUNT), "Uncertainty"),
        (Classifier(**SMALL, classes_count=5).fit(X, np.arange(300) % 3), "classes_count"),
    ]:
        with pytest.raises(ValueError, match=cause):
            qw.convert(model)
