import json
import pickle

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xgboost as xgb
from hypothesis import given, strategies as st
from mixed_tables import as_codes, mixed_table, on_thresholds, scores
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import ensemble, tree
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge

import quickwood as qw
from quickwood.model.convert.common import float32_thresholds

X, TARGETS = mixed_table()
NEW = mixed_table(300, seed=1)[0]
if tuple(map(int, xgb.__version__.split(".")[:2])) < (3, 4):  # It garbles names that are not ASCII.
    for frame in (X, NEW):
        frame["town"] = frame["town"].cat.rename_categories({"镇": "l"})
NEW.loc[::7, ["size", "time"]] = np.nan  # Columns that had no gaps in training.
CODES, NEW_CODES = as_codes(X), as_codes(NEW)
TARGETS["two"] = np.column_stack([TARGETS["binary"], TARGETS["multiclass"]])
XGB = {"n_estimators": 8, "max_depth": 4, "n_jobs": 1, "enable_categorical": True}
LGB = {"n_estimators": 8, "n_jobs": 1, "verbose": -1, "min_data_per_group": 5}
SMALL = {"n_estimators": 5, "random_state": 0}

TAKE_CATEGORIES = [
    (xgb.XGBClassifier(**XGB), "binary"),
    (xgb.XGBClassifier(**XGB, num_parallel_tree=2, subsample=0.8), "multiclass"),
    (xgb.XGBRegressor(**XGB, rate_drop=0.5, booster="dart"), "regression"),
    (xgb.XGBRegressor(**XGB), "two"),
    (xgb.XGBRegressor(**XGB, objective="reg:logistic"), "binary"),
    (lgb.LGBMClassifier(**LGB, sigmoid=0.7), "binary"),
    (lgb.LGBMClassifier(**LGB), "multiclass"),
    (lgb.LGBMClassifier(**LGB, boosting_type="rf", subsample=0.7, subsample_freq=1), "multiclass"),
    (lgb.LGBMRegressor(**LGB, boosting_type="dart", use_missing=False), "regression"),
    (lgb.LGBMRegressor(**LGB, min_child_samples=1000), "regression"),
    (ensemble.HistGradientBoostingClassifier(max_iter=5), "multiclass"),
    (ensemble.HistGradientBoostingClassifier(max_iter=5), "binary"),
    (ensemble.HistGradientBoostingRegressor(max_iter=5, loss="poisson"), "regression"),
]
XGB_OBJECTIVES = (
    "reg:squaredlogerror reg:pseudohubererror reg:absoluteerror binary:logitraw count:poisson "
    "reg:gamma reg:tweedie survival:cox"
)
LGB_OBJECTIVES = "l1 huber fair quantile mape poisson gamma tweedie"
TAKE_NUMBERS = [
    *[
        (xgb.XGBRegressor(**XGB, objective=name), "binary" if "binary" in name else "regression")
        for name in XGB_OBJECTIVES.split()
    ],
    *[(lgb.LGBMRegressor(**LGB, objective=name), "regression") for name in LGB_OBJECTIVES.split()],
    (lgb.LGBMRegressor(**LGB, objective="cross_entropy"), "binary"),
    (xgb.XGBRegressor(**XGB, objective="reg:quantileerror", quantile_alpha=0.8), "regression"),
    (xgb.XGBClassifier(**XGB, multi_strategy="multi_output_tree"), "multiclass"),
    (xgb.XGBRegressor(**SMALL, n_jobs=1, tree_method="exact", gamma=5), "regression"),
    (tree.DecisionTreeClassifier(criterion="log_loss", max_leaf_nodes=20), "multiclass"),
    (tree.ExtraTreeRegressor(random_state=0), "two"),
    (ensemble.RandomForestClassifier(**SMALL), "two"),
    (ensemble.RandomForestRegressor(**SMALL, monotonic_cst=[0, 0, 1, 0, 0, 0]), "regression"),
    (ensemble.ExtraTreesClassifier(**SMALL), "binary"),
]


def assert_agree(converted, source, table):
    tolerance = 1e-5 if "XGB" in type(source).__name__ else 1e-12
    ours, theirs = scores(converted, table), scores(source, table)
    if isinstance(theirs, list):
        ours, theirs = np.hstack(ours), np.hstack(theirs)
    assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)


def name_of(value):
    return value if isinstance(value, str) else type(value).__name__


@given(st.floats(allow_nan=False) | st.floats(allow_nan=False, width=32))
def test_thresholds_divide_float64_as_rounding_to_float32_does(threshold):
    bound = float32_thresholds([threshold])[0]
    with np.errstate(over="ignore"):
        assert float(np.float32(bound)) <= threshold
        assert bound == np.inf or float(np.float32(np.nextafter(bound, np.inf))) > threshold


@pytest.mark.filterwarnings("ignore:.*booster=dart")
@pytest.mark.parametrize(("source", "task"), TAKE_CATEGORIES, ids=name_of)
def test_models_of_frames_agree_also_after_saving(source, task, tmp_path):
    source = clone(source).fit(X, TARGETS[task])
    converted = qw.convert(source)
    assert is_classifier(converted) == is_classifier(source)
    assert_agree(converted, source, NEW)
    converted.save(tmp_path / "model.qw")
    shuffled = NEW[NEW.columns[::-1]].astype({"town": object})
    for copy in (qw.load(tmp_path / "model.qw"), pickle.loads(pickle.dumps(converted))):
        assert_array_equal(scores(copy, shuffled), scores(converted, NEW))
    assert_allclose(converted.predict_one(NEW.iloc[0].to_dict()), converted.predict(NEW)[0])


@pytest.mark.filterwarnings("ignore:.*booster=dart")
@pytest.mark.parametrize(("source", "task"), TAKE_CATEGORIES + TAKE_NUMBERS, ids=name_of)
def test_models_of_arrays_agree_on_thresholds(source, task):
    table = np.nan_to_num(CODES) if getattr(source, "monotonic_cst", None) else CODES
    source = clone(source).fit(table, TARGETS[task])
    converted = qw.convert(source)
    assert_agree(
        converted, source, on_thresholds(converted, NEW_CODES if table is CODES else table)
    )


@pytest.mark.parametrize(
    ("source", "task"),
    [
        (ensemble.GradientBoostingClassifier(**SMALL, loss="exponential"), "binary"),
        (ensemble.GradientBoostingClassifier(**SMALL), "multiclass"),
        (ensemble.GradientBoostingRegressor(**SMALL, loss="huber", init="zero"), "regression"),
        (ensemble.RandomForestRegressor(**SMALL, criterion="absolute_error"), "regression"),
    ],
    ids=name_of,
)
def test_scikit_learns_importances_carry_over(source, task):
    table = np.nan_to_num(CODES)
    converted = qw.convert(source.fit(table, TARGETS[task]))
    assert_agree(converted, source, on_thresholds(converted, table))
    assert_allclose(converted.feature_importances_, source.feature_importances_, atol=1e-9)


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize("family", ["RandomForestRegressor", "ExtraTreesClassifier"])
def test_scikit_learns_category_splits(family):
    source = getattr(ensemble, family)(**SMALL)
    if "categorical_features" not in source.get_params():
        pytest.skip("this scikit-learn has no category splits in forests")
    source.set_params(categorical_features="from_dtype").fit(X, TARGETS["binary"])
    assert_agree(qw.convert(source), source, NEW)


def test_category_codes_that_no_split_names():
    table = NEW_CODES.copy()
    table[::2, [1, 3]] = np.random.default_rng(0).choice([-3, 0, 1.5, 2, 12, 5000], (150, 2))
    first = xgb.XGBRegressor(**XGB, feature_types=list("qcqcqq")).fit(CODES, TARGETS["regression"])
    second = lgb.LGBMRegressor(**LGB).fit(CODES, TARGETS["regression"], categorical_feature=[1, 3])
    for source in (first, second):
        assert_agree(qw.convert(source), source, table)


@pytest.mark.parametrize("source", [xgb.XGBRegressor(**XGB), lgb.LGBMRegressor(**LGB)], ids=name_of)
def test_absent_sparse_entries_mean_what_they_meant(source):
    table = scipy.sparse.csr_matrix(np.nan_to_num(CODES))
    assert_agree(qw.convert(source.fit(table, TARGETS["regression"])), source, table)


def test_files_and_early_stopping(tmp_path):
    y, held_out = TARGETS["binary"], [(X[:100], TARGETS["binary"][100:200])]
    first = xgb.XGBClassifier(**XGB, early_stopping_rounds=3)
    first.fit(X, y, eval_set=held_out, verbose=False)
    assert first.best_iteration + 1 < first.get_booster().num_boosted_rounds()
    for name in ("model.json", "model.ubj"):
        first.save_model(tmp_path / name)
        assert_agree(qw.convert(tmp_path / name), first, NEW)
    every_round = first.get_booster().inplace_predict(NEW)
    assert_allclose(
        qw.convert(first.get_booster()).predict_proba(NEW)[:, 1], every_round, atol=1e-6
    )

    data = lgb.Dataset(X, y)
    second = lgb.train(
        {"objective": "binary", "verbose": -1, "num_threads": 1, "early_stopping_round": 3},
        data,
        valid_sets=[data.create_valid(*held_out[0])],
        keep_training_booster=True,
    )
    assert second.best_iteration < second.num_trees()
    second.save_model(tmp_path / "model.txt")
    for given_as in (second, str(tmp_path / "model.txt")):
        assert_allclose(qw.convert(given_as).predict_proba(NEW)[:, 1], second.predict(NEW))


def test_a_logistic_regressor_is_explained_as_one_target():
    X = np.random.default_rng(0).normal(size=(300, 2))
    y = 1 / (1 + np.exp(-2 * X[:, 0]))
    model = qw.convert(xgb.XGBRegressor(objective="reg:logistic", n_estimators=20).fit(X, y))
    shuffled = X.copy()
    shuffled[:, 0] = X[np.random.RandomState(0).permutation(300), 0]
    table = qw.permutation_importance(model, X, y, n_repeats=1)
    assert table["permutation"][0] == pytest.approx(model.score(X, y) - model.score(shuffled, y))
    assert "log-odds" in qw.explain_prediction(model, X[0])


def test_labels_are_kept():
    labels = np.array(["no", "yes"])[TARGETS["binary"]]
    source = lgb.LGBMClassifier(**LGB).fit(X, labels)
    assert_array_equal(qw.convert(source).predict(NEW), source.predict(NEW))


def test_the_frame_supplies_categories_that_the_model_has_not_kept(tmp_path):
    ordered = X.assign(size=X["size"].cat.as_ordered())
    source = lgb.LGBMRegressor(**LGB).fit(ordered, TARGETS["regression"])
    with pytest.raises(ValueError, match="training frame"):
        qw.convert(source)
    assert_agree(qw.convert(source, ordered), source, ordered)

    source = xgb.XGBRegressor(**XGB).fit(X, TARGETS["regression"])
    garbled, without = (json.loads(source.get_booster().save_raw("json")) for _ in range(2))
    garbled["version"] = [3, 3, 0]
    garbled["learner"]["gradient_booster"]["model"]["cats"]["enc"][1]["values"][:2] = "é".encode()
    del without["learner"]["gradient_booster"]["model"]["cats"]
    for older in (garbled, without):
        (tmp_path / "older.json").write_text(json.dumps(older))
        with pytest.raises(ValueError, match="training table"):
            qw.convert(tmp_path / "older.json")
        assert_agree(qw.convert(tmp_path / "older.json", X), source, NEW)


def test_shap_values_equal_the_sources_own():
    first = xgb.XGBClassifier(**XGB).fit(X, TARGETS["binary"])
    second = lgb.LGBMClassifier(**LGB).fit(X, TARGETS["binary"])
    matrix = xgb.DMatrix(NEW, enable_categorical=True)
    for source, theirs in [
        (first, first.get_booster().predict(matrix, pred_contribs=True)),
        (second, second.predict(NEW, pred_contrib=True)),
    ]:
        converted = qw.convert(source)
        assert_allclose(converted.shap_values(NEW), theirs[:, :-1], atol=1e-5)
        assert_allclose(converted.expected_value_, theirs[0, -1], atol=1e-5)


@pytest.mark.parametrize(
    ("source", "task", "named"),
    [
        (xgb.XGBRegressor(n_estimators=2, booster="gblinear"), "binary", "gblinear"),
        (xgb.XGBRegressor(**XGB, missing=0), "binary", "missing=0"),
        (xgb.XGBClassifier(**XGB, objective="binary:hinge"), "binary", "binary:hinge"),
        (lgb.LGBMRegressor(**LGB, linear_tree=True), "binary", "linear_tree"),
        (lgb.LGBMRegressor(**LGB, zero_as_missing=True), "binary", "zero_as_missing"),
        (lgb.LGBMRegressor(**LGB, reg_sqrt=True), "binary", "sqrt"),
        (lgb.LGBMClassifier(**LGB, objective="multiclassova"), "multiclass", "multiclassova"),
        (ensemble.GradientBoostingRegressor(**SMALL, init=Ridge()), "binary", "init=Ridge"),
        (ensemble.AdaBoostRegressor(n_estimators=2), "binary", "AdaBoostRegressor"),
    ],
    ids=name_of,
)
@pytest.mark.filterwarnings("ignore:.*gblinear")
def test_what_cannot_be_reproduced_is_refused_by_name(source, task, named):
    source.fit(np.nan_to_num(CODES), TARGETS[task])
    with pytest.raises(ValueError, match=f"Cannot convert.*{named}"):
        qw.convert(source)


def test_unfitted_models_and_other_files(tmp_path):
    for source in (xgb.XGBRegressor(), lgb.LGBMRegressor(), ensemble.RandomForestRegressor()):
        with pytest.raises(NotFittedError):
            qw.convert(source)
    for content in (b"", b"a,b\n1,2\n", b'{"a": 1}', b"tree\nversion=v4\n", pickle.dumps([])):
        (tmp_path / "file").write_bytes(content)
        with pytest.raises(ValueError, match="Cannot convert"):
            qw.convert(tmp_path / "file")


def test_lightgbm_s_categories_are_not_given_to_a_declared_integer_column():
    rng = np.random.default_rng(0)
    shop, size = rng.integers(0, 3, (2, 400))
    y = 3.0 * (shop == 1) + size
    for levels in ([5, 7, 300], [5, 7, 300, 400], ["s", "m", "l"]):
        frame = pd.DataFrame({"shop": shop, "size": pd.Categorical.from_codes(size, levels, True)})
        source = lgb.LGBMRegressor(**LGB).fit(frame, y, categorical_feature=["shop"])
        with pytest.raises(ValueError, match="training frame"):
            qw.convert(source).predict(frame)
        assert_agree(qw.convert(source, frame.head()), source, frame)


@pytest.mark.parametrize("levels", [[5, 7, 300], [1, 2, 3], [2, 1, 0]])
@pytest.mark.parametrize("n_used", [1, 2])
def test_an_ordered_column_that_uses_few_levels_does_not_lose_them(levels, n_used, tmp_path):
    rng = np.random.default_rng(0)
    shop, size = rng.integers(0, 3, 400), rng.integers(0, n_used, 400)
    frame = pd.DataFrame({"shop": shop, "size": pd.Categorical.from_codes(size, levels, True)})
    y, values = 3.0 * (shop == 1) + size, frame.astype(int)
    source = lgb.LGBMRegressor(**LGB).fit(frame, y, categorical_feature=["shop"])
    record = {"shop": 0, "size": levels[0]}
    for method, rows in [("predict", frame), ("predict", values), ("predict_one", record)]:
        with pytest.raises(ValueError, match="training frame"):
            qw.convert(source).save(tmp_path / "model.qw")
            getattr(qw.load(tmp_path / "model.qw"), method)(rows)
    assert_allclose(qw.convert(source, frame.head()).predict(values), source.predict(frame))


@pytest.mark.parametrize(
    ("source", "task"),
    [
        (xgb.XGBRegressor(**XGB, objective="count:poisson"), "regression"),
        (xgb.XGBClassifier(**XGB), "binary"),
        (xgb.XGBClassifier(**XGB), "multiclass"),
    ],
    ids=name_of,
)
def test_an_offset_is_xgboost_s_base_margin(source, task, tmp_path):
    margin = np.random.default_rng(0).normal(size=(len(X), 3) if task == "multiclass" else len(X))
    source = clone(source).fit(X, TARGETS[task], base_margin=margin)
    qw.convert(source).save(tmp_path / "model.qw")
    converted, method = qw.load(tmp_path / "model.qw"), "predict" + "_proba" * is_classifier(source)
    expected = getattr(source, method)(X, base_margin=margin)
    assert_allclose(getattr(converted, method)(X, offset=margin), expected, rtol=1e-5)
    assert_agree(converted, source, NEW)
    with pytest.raises(ValueError, match="warm_start takes no offset"):
        converted.set_params(warm_start=True, n_estimators=9).fit(X, TARGETS[task], offset=margin)


@pytest.mark.parametrize(
    "source",
    [
        lgb.LGBMClassifier(**LGB, sigmoid=0.7),
        lgb.LGBMClassifier(**LGB, boosting_type="rf", subsample=0.7, subsample_freq=1),
        ensemble.GradientBoostingClassifier(**SMALL, loss="exponential"),
    ],
    ids=name_of,
)
def test_raw_scores_keep_the_source_s_unit(source, tmp_path):
    table = np.nan_to_num(CODES)
    qw.convert(source.fit(table, TARGETS["binary"])).save(tmp_path / "model.qw")
    converted, is_lightgbm = qw.load(tmp_path / "model.qw"), hasattr(source, "booster_")
    raw = source.predict(table, raw_score=True) if is_lightgbm else source.decision_function(table)
    assert_allclose(converted.decision_function(table), raw)
    assert_allclose(converted.decision_function(table, offset=2), raw + 2)
    assert_allclose([*converted.staged_decision_function(table)][-1], raw)


@pytest.mark.parametrize("source", [xgb.XGBRegressor(**XGB), lgb.LGBMRegressor(**LGB)], ids=name_of)
@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_codes_and_values_are_never_taken_for_each_other(source):
    frame, y = X[["size", "count"]], TARGETS["regression"]
    with pytest.raises(ValueError, match=r"'size'.*Pass a frame"):
        qw.convert(source.fit(frame, y)).predict(as_codes(frame))
    numbered = frame.assign(size=frame["size"].cat.rename_categories([0, 1, 2]))
    assert_agree(qw.convert(source.fit(numbered, y)), source, as_codes(frame))
    with pytest.raises(ValueError, match="'size' is categorical"):
        qw.convert(source.fit(frame.astype(int), y)).predict(frame)


@pytest.mark.parametrize("code", [-0.5, 2.99999999])
def test_a_code_that_the_libraries_round_differently_is_refused(code):
    source = lgb.LGBMRegressor(**LGB).fit(CODES, TARGETS["regression"], categorical_feature=[1])
    with pytest.raises(ValueError, match="category codes"):
        qw.convert(source).predict(np.full((1, 6), code))


def test_large_integers_are_rounded_as_lightgbm_rounds_them():
    seconds = 1_700_000_000 + 32 * np.arange(400)[:, None]
    source = lgb.LGBMRegressor(**LGB).fit(seconds, np.arange(400.0))
    assert_agree(qw.convert(source), source, 1_700_000_000 + np.arange(12_800)[:, None])
