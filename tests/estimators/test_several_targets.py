"""Boosters of several targets or labels, and of soft labels."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import quickwood as qw

PLAIN = {"n_estimators": 6, "max_leaf_nodes": 6, "min_samples_leaf": 5, "random_state": 0}
LOSSES = [
    {"loss": "squared_error"}, {"loss": "poisson"}, {"loss": "huber"},
    {"loss": "quantile", "quantile": 0.8},
]  # fmt: skip


def table(n_rows=600, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 4))
    means = np.column_stack([X[:, 0], X[:, 0] + X[:, 1], -np.abs(X[:, 2])])
    return X, np.exp((means + rng.normal(size=means.shape) * 0.3) / 2) * [1, 100, 3]


@pytest.mark.parametrize("loss", LOSSES, ids=str)
def test_a_tree_for_each_target_is_a_booster_for_each(loss):
    X, Y = table()
    together = qw.GradientBoostingRegressor(**PLAIN, **loss).fit(X, Y).predict(X)
    alone = qw.GradientBoostingRegressor(**PLAIN, **loss).fit(X, Y[:, 1]).predict(X)
    # Their gradients are rounded by different draws.
    assert np.abs(together[:, 1] - alone).mean() < 0.02 * alone.std()


@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("loss", [*LOSSES[:2], LOSSES[3]], ids=str)
def test_shared_leaves_take_each_targets_own_step(loss, is_weighted):
    X, Y = table(601)
    weights = np.random.default_rng(1).integers(1, 4, len(X)) if is_weighted else np.ones(len(X))
    model = qw.GradientBoostingRegressor(**PLAIN, **loss, shared_trees=True, l2_regularization=2.0)
    model.fit(X, Y, weights)
    link = np.log if loss["loss"] == "poisson" else np.asarray
    stages = list(model.staged_predict(X))
    for before, after, leaves in zip(stages, stages[1:], model.apply(X).T[1:], strict=False):
        for leaf in np.unique(leaves):
            rows = leaves == leaf
            errors, own = (Y - before)[rows], weights[rows]
            if loss["loss"] == "quantile":
                step = np.quantile(errors, 0.8, axis=0, weights=own, method="inverted_cdf")
            else:
                hessians = before[rows] if loss["loss"] == "poisson" else np.ones_like(errors)
                step = own @ errors / (own @ hessians + 2)
            found = (link(after) - link(before))[rows][0]
            np.testing.assert_allclose(found, 0.1 * step, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("shared_trees", [False, True])
def test_validation_weighs_each_target_by_its_variance(shared_trees):
    (X, Y), (new, truth) = table(203), table(101, seed=1)
    weights = np.linspace(1, 3, len(new))
    model = qw.GradientBoostingRegressor(**PLAIN, shared_trees=shared_trees)
    model.fit(X, Y, X_val=new, y_val=truth, sample_weight_val=weights)
    for found, rows, y, own in [
        (model.train_score_, X, Y, None),
        (model.validation_score_, new, truth, weights),
    ]:
        errors = np.average((model.predict(rows) - y) ** 2, axis=0, weights=own)
        assert -found[model.n_iter_] == pytest.approx((errors / Y.var(axis=0)).mean(), rel=1e-5)


def test_defaults_learn_every_target_whatever_its_unit(tmp_path):
    (X, Y), (new, truth) = table(), table(seed=1)
    frame, new = (
        pd.DataFrame(a).add_prefix("x").assign(c=np.where(a[:, 0] > 0, "p", "n")) for a in (X, new)
    )
    model = qw.GradientBoostingRegressor(random_state=0).fit(frame, Y)
    found = model.predict(new)
    assert (((found - truth) ** 2).mean(axis=0) < 0.45 * truth.var(axis=0)).all()
    np.testing.assert_allclose(model.predict(frame).mean(axis=0), Y.mean(axis=0))
    np.testing.assert_allclose(model.shap_values(new).sum(axis=1) + model.expected_value_, found)
    np.testing.assert_array_equal(model.frozen().fit(frame, Y).predict(new), found)
    model.save(tmp_path / "m.qw")
    np.testing.assert_array_equal(qw.load(tmp_path / "m.qw").predict(new), found)


@pytest.mark.parametrize("shared_trees", [False, True])
def test_threads_and_sparse_tables_change_nothing(shared_trees):
    X, Y = table(6000)
    one, other = (
        qw.GradientBoostingRegressor(**PLAIN, shared_trees=shared_trees, n_jobs=n).fit(given, Y)
        for n, given in [(1, X), (2, sparse.csr_array(X))]
    )
    np.testing.assert_array_equal(one.predict(X), other.predict(X))


@pytest.mark.parametrize("shared_trees", [False, True])
def test_several_labels_predict_explain_save_and_export(shared_trees, tmp_path):
    X, Y = table()
    labels = np.where(np.column_stack([np.median(Y, axis=0) < Y, np.zeros(len(Y))]), "yes", "no")
    model = qw.GradientBoostingClassifier(n_estimators=40, shared_trees=shared_trees).fit(X, labels)
    shares, raw = model.predict_proba(X), model.decision_function(X)
    assert (model.predict(X) == labels).mean() > 0.85
    np.testing.assert_allclose(np.array(shares)[..., 1].T, 1 / (1 + np.exp(-raw)))
    np.testing.assert_allclose(list(model.staged_predict_proba(X))[-1], shares)
    np.testing.assert_allclose(model.shap_values(X).sum(axis=1) + model.expected_value_, raw)
    assert "log-odds of yes (target 1)" in qw.explain_prediction(model, X[0], output=1)
    assert qw.permutation_importance(model, X, labels)["column"][-1] == "x3"
    np.testing.assert_allclose(model.for_target(2).predict_proba(X), shares[2])
    model.for_target(2).save(tmp_path / "one.qw")
    model.save(tmp_path / "m.qw")
    np.testing.assert_array_equal(qw.serve.load(tmp_path / "m.qw").predict_proba(X), shares)
    runtime = pytest.importorskip("onnxruntime")
    session = runtime.InferenceSession(qw.to_onnx(model).SerializeToString())
    np.testing.assert_allclose(session.run(["probabilities_2"], {"X": X})[0], shares[2], 1e-6)


def test_a_soft_label_is_a_row_of_each_class_with_those_weights():
    X = np.repeat(np.arange(5.0), 8)[:, None]
    shares = np.random.default_rng(0).random(len(X))
    options = {"n_estimators": 30, "min_samples_leaf": 1}
    soft = qw.GradientBoostingClassifier(loss="cross_entropy", **options).fit(X, shares)
    both, weights = np.repeat([0, 1], len(X)), np.concatenate([1 - shares, shares])
    hard = qw.GradientBoostingClassifier(**options).fit(np.vstack([X, X]), both, weights)
    np.testing.assert_allclose(soft.predict_proba(X), hard.predict_proba(X), atol=2e-3)
    assert soft.classes_.tolist() == [0, 1]


def test_soft_labels_choose_their_defaults_and_answer_for_one_record():
    frame = pd.DataFrame(table()[0]).add_prefix("x")
    shares = 1 / (1 + np.exp(-frame["x0"]))
    model = qw.GradientBoostingClassifier(loss="cross_entropy", random_state=0).fit(frame, shares)
    found = model.predict_proba(frame)
    assert np.abs(found[:, 1] - shares).mean() < 0.02
    assert model.predict_proba_one(frame.iloc[0].to_dict()) == dict(enumerate(found[0]))


def test_bad_targets_are_refused_by_name():
    X, Y = table(60)
    classifier, regressor = qw.GradientBoostingClassifier, qw.GradientBoostingRegressor
    for model, y, more, message in [
        (classifier(), Y[:, 0] / Y[:, 0].max(), {}, "continuous"),
        (classifier(loss="cross_entropy"), Y[:, 0], {}, "outside 0 to 1 in row"),
        (classifier(), np.arange(120).reshape(60, 2) % 3, {}, "column 0 of y has 3"),
        (regressor(loss=lambda y, raw: (raw - y, y * 0 + 1)), Y, {}, "takes one target"),
        (regressor(), Y, {"X_val": X, "y_val": Y[:, 0]}, "same number of targets"),
        (regressor(), Y[:, 0], {"X_val": X, "y_val": Y}, "same number of targets"),
        (regressor(loss="poisson"), Y * [1, -1, 1], {}, "poisson"),
        (regressor(device="cuda"), Y, {}, "several targets"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.fit(X, y, **more)


def test_dask_refuses_them_by_name():
    pytest.importorskip("distributed")
    from quickwood import dask

    X, Y = table(60)
    for model, y, name in [
        (dask.GradientBoostingRegressor(), Y, "several targets or labels"),
        (dask.GradientBoostingRegressor(quantiles=[0.5]), Y[:, 0], "quantiles"),
        (dask.GradientBoostingClassifier(loss="cross_entropy"), Y[:, 0], "'cross_entropy'"),
    ]:
        with pytest.raises(ValueError, match=f"{name} is not supported on Dask"):
            model.fit(X, y)
