"""The boosters' features, through their public methods."""

import itertools

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from scipy.special import expit, softmax
from sklearn import metrics
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split

import quickwood as qw
from quickwood.estimators import boosting_base
from quickwood.grow.boost import rounds
from quickwood.model.nodes import node_table
from quickwood.selection import splits, trials

RNG = np.random.default_rng(0)
X = RNG.normal(size=(600, 4))
SIGNAL = np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2] / 2 + X[:, 3] / 2
VALUES = SIGNAL + RNG.normal(size=600) / 2
POSITIVE, BINARY, THREE = np.exp(VALUES / 2), (VALUES > 0) * 1, np.digitize(VALUES, [-0.5, 0.5])
WEIGHTS = RNG.uniform(1, 3, 600)


def squared(y, raw):
    return raw - y, np.ones_like(y)


def poisson(y, raw):
    return np.exp(raw) - y, np.exp(raw)


def log_loss(y, raw):
    shares = expit(raw) if raw.ndim == 1 else softmax(raw, axis=1)
    return shares - (y if raw.ndim == 1 else np.eye(3)[y.astype(int)]), shares * (1 - shares)


def booster(y, **options):
    kind = qw.GradientBoostingClassifier if y.dtype.kind == "i" else qw.GradientBoostingRegressor
    quick = {"n_estimators": 20, "learning_rate": 0.3, "max_leaf_nodes": 8, "random_state": 0}
    return kind(**quick | options)


def raw_scores(model, table, **options):
    if hasattr(model, "decision_function"):
        return model.decision_function(table, **options)
    predicted = model.predict(table, **options)
    return np.log(predicted) if model.ensemble_.link == "exp" else predicted


NAMED = ("squared_error", "absolute_error", "huber", "poisson", "gamma", "tweedie")
ONE_OUTPUT = [
    *(pytest.param(POSITIVE, {"loss": name}, id=name) for name in NAMED),
    pytest.param(POSITIVE, {"loss": "quantile", "quantile": 0.8}, id="quantile"),
    pytest.param(VALUES, {"loss": squared}, id="own"),
    pytest.param(BINARY, {}, id="binary"),
]
every_loss = pytest.mark.parametrize(
    ("y", "loss"), [*ONE_OUTPUT, pytest.param(THREE, {}, id="multiclass")]
)


def test_breast_cancer():
    table, labels = load_breast_cancer(return_X_y=True)
    parts = train_test_split(table, labels, test_size=0.2, random_state=42, stratify=labels)
    train, test, y_train, y_test = parts
    model = qw.GradientBoostingClassifier(n_estimators=100, max_depth=3, random_state=0)
    assert (model.fit(train, y_train).predict(test) == y_test).sum() >= 108


@every_loss
def test_stages_are_the_shorter_models(y, loss):
    model = booster(y, **loss).fit(X, y)
    short = booster(y, n_estimators=3, **loss).fit(X, y)
    for method in filter(dir(model).count, ["predict", "predict_proba", "decision_function"]):
        stages = list(getattr(model, f"staged_{method}")(X))
        assert len(stages) == model.n_iter_ == 20
        # Under a log link, each model is scaled at the end to keep the total.
        scale = np.exp(model.params_["score_shift"] - short.params_["score_shift"])
        assert_allclose(stages[2], getattr(short, method)(X) * scale, atol=1e-12)
        assert_allclose(stages[-1], getattr(model, method)(X), atol=1e-12)
    assert model.score(X, y) > max(short.score(X, y), 0.3)


@every_loss
def test_a_warm_start_continues_the_same_model(y, loss):
    whole = booster(y, n_estimators=6, subsample=0.8, **loss).fit(X, y)
    model = booster(y, n_estimators=2, subsample=0.8, warm_start=True, **loss).fit(X, y)
    model.set_params(n_estimators=6).fit(X, y).fit(X, y)
    assert_allclose(raw_scores(model, X), raw_scores(whole, X), atol=1e-4)
    with pytest.raises(ValueError, match="at least the 6 fitted"):
        model.set_params(n_estimators=5).fit(X, y)


@pytest.mark.parametrize("share", [0.1, 0.9])
def test_a_quantile_has_its_share_of_rows_below(share):
    model = booster(VALUES, loss="quantile", quantile=share).fit(X, VALUES)
    assert np.mean(model.predict(X) > VALUES) == pytest.approx(share, abs=0.03)


@pytest.mark.parametrize("loss", ["absolute_error", "huber"])
def test_robust_losses_ignore_wild_targets(loss):
    y = np.where(np.arange(600) % 30, VALUES, 1e9)
    assert metrics.r2_score(SIGNAL, booster(y, loss=loss).fit(X, y).predict(X)) > 0.6


@pytest.mark.parametrize(
    ("y", "own", "name"),
    [
        (VALUES + 1e6, squared, "squared_error"),
        (VALUES * 1e-20, squared, "squared_error"),
        (POSITIVE * 1000, poisson, "poisson"),
        (BINARY, log_loss, "log_loss"),
        (THREE, log_loss, "log_loss"),
    ],
)
def test_a_users_loss_starts_grows_and_stops_like_the_built_in_one(y, own, name):
    ours, theirs = (
        booster(y, loss=loss, n_estimators=200, early_stopping=True).fit(X, y, WEIGHTS)
        for loss in (name, own)
    )
    assert ours.n_iter_ == theirs.n_iter_ < 100
    expected = raw_scores(ours, X) - ours.params_["score_shift"]
    assert_allclose(raw_scores(theirs, X), expected, atol=expected.std() / 1000)
    gains = ours.validation_score_ - ours.validation_score_[0]
    assert_allclose(theirs.validation_score_, gains, atol=gains.max() / 20)


@pytest.mark.parametrize(("y", "loss"), ONE_OUTPUT)
@pytest.mark.parametrize("options", [{}, {"n_estimators": "auto", "l1_regularization": 0.1}])
def test_monotonic_constraints_hold(y, loss, options):
    table = np.where(np.arange(2400).reshape(X.shape) % 11, X, np.nan)
    model = booster(y, monotonic_cst=[1, -1, 0, 0], **loss, **options).fit(table, y, WEIGHTS)
    for column, sign in enumerate([1, -1]):
        grid = table[:30].repeat(100, axis=0)
        grid[:, column] = np.tile(np.linspace(-3, 3, 100), 30)
        steps = np.diff(raw_scores(model, grid).reshape(30, 100)) * sign
        assert steps.min() >= 0 < steps.max()


def path_columns(model):
    """For every leaf, the table's columns that it depends on."""
    ensemble = model.ensemble_
    sources = [(c,) for c in range(ensemble.n_columns)] + [d.sources for d in ensemble.derived]
    for tree in range(ensemble.n_trees):
        nodes, above = node_table(ensemble, tree), {0: frozenset()}
        for node in nodes.split_nodes:
            used = above.pop(node).union(sources[nodes.feature[node]])
            above[nodes.children_left[node]] = above[nodes.children_right[node]] = used
        yield from above.values()


@every_loss
def test_interaction_constraints_hold(y, loss):
    def paths(constraint):
        return set(path_columns(booster(y, interaction_cst=constraint, **loss).fit(X, y)))

    assert max(map(len, paths("no_interactions"))) == 1
    assert max(map(len, paths("pairwise"))) == 2
    found = paths([[0, 1], ["x1", 2]])
    assert all(path <= {0, 1} or path <= {1, 2} or path == {3} for path in found)
    assert {1, 2} in found or {0, 1} in found


def test_rows_and_columns_are_sampled_afresh_for_each_tree():
    trees = booster(VALUES, subsample=0.5, colsample_bytree=0.5).fit(X, VALUES).ensemble_.trees
    n_rows = np.add.reduceat(trees.leaf_rows, trees.split_start[:-1] + np.arange(20))
    assert 250 < n_rows.min() < n_rows.max() < 350
    used = {frozenset(part) for part in np.split(trees.column, trees.split_start[1:-1])}
    assert max(map(len, used)) == 2 < len(used)
    trees = booster(VALUES, max_features=0.25).fit(X, X[:, 0]).ensemble_.trees
    assert set(trees.column[trees.split_start[:-1]]) == {0, 1, 2, 3}


def test_max_depth_alone_lifts_the_leaf_limit():
    model = qw.GradientBoostingRegressor(n_estimators=1, max_depth=6, min_samples_leaf=1)
    assert len(model.fit(X[:, :1], X[:, 0]).ensemble_.trees.values) == 64


def test_class_weights_are_sample_weights_and_small_weights_are_scaled_up():
    expected = booster(BINARY).fit(X, BINARY, 1 + 3 * BINARY).predict_proba(X)
    assert_array_equal(
        booster(BINARY, class_weight={1: 4}).fit(X, BINARY).predict_proba(X), expected
    )
    plain, light = (booster(BINARY).fit(X, BINARY, weight) for weight in (None, 2.0**-40))
    assert_array_equal(light.predict_proba(X), plain.predict_proba(X))


def test_exposure_as_an_offset_is_a_rate_with_weights():
    exposure = np.append(0, WEIGHTS[1:])
    counts = np.random.default_rng(0).poisson(np.exp(SIGNAL) * exposure) * 1.0
    with np.errstate(divide="ignore", invalid="ignore"):
        offset, rate = np.log(exposure), counts / exposure
    model = booster(counts, loss="poisson", n_estimators=5, max_bins=600)
    expected = model.fit(X, rate, exposure).predict(X[1:]) * exposure[1:]
    model.fit(X, counts, exposure > 0, offset=offset)
    assert_allclose(model.predict(X[1:], offset=offset[1:]), expected, rtol=1e-3)
    assert_allclose([*model.staged_predict(X[1:], offset[1:])][-1], expected, rtol=1e-3)


@every_loss
def test_a_models_scores_as_the_offset_continue_it(y, loss):
    first = booster(y, n_estimators=2, **loss).fit(X, y)
    offset, validation = raw_scores(first, X), {"X_val": X, "y_val": y}
    model = booster(y, **loss).fit(X, y, offset=offset, offset_val=offset, **validation)
    assert_allclose(model.validation_score_, model.train_score_, atol=1e-9)
    assert model.train_score_[-1] > model.train_score_[0]
    assert_allclose(
        raw_scores(model, X, offset=offset), raw_scores(model, X, offset=0) + offset, atol=1e-12
    )


@pytest.mark.parametrize(
    ("y", "scoring", "score"),
    [
        (VALUES, "loss", lambda y, p, w: -metrics.mean_squared_error(y, p, sample_weight=w) / 2),
        (VALUES, None, lambda y, p, w: metrics.r2_score(y, p, sample_weight=w)),
        (THREE, "loss", lambda y, p, w: -metrics.log_loss(y, p, sample_weight=w)),
        (BINARY * 5, "roc_auc", lambda y, p, w: metrics.roc_auc_score(y, p[:, 1], sample_weight=w)),
    ],
)
def test_early_stopping_keeps_the_best_round_of_the_given_rows(y, scoring, score, tmp_path):
    model = booster(y, n_estimators=300, scoring=scoring, n_iter_no_change=4)
    model.fit(X[:400], y[:400], X_val=X[400:], y_val=y[400:], sample_weight_val=WEIGHTS[400:])
    history = model.validation_score_
    assert model.n_iter_ == history.argmax() == len(history) - 5 == model.params_["n_estimators"]
    stages = getattr(model, "staged_predict_proba", model.staged_predict)(X[400:])
    assert_allclose([score(y[400:], p, WEIGHTS[400:]) for p in stages], history[1:-4])
    plain = booster(y, n_estimators=model.n_iter_).fit(X[:400], y[:400])
    assert_allclose(raw_scores(model, X), raw_scores(plain, X), atol=1e-3)
    model.save(tmp_path / "model.qw")
    assert_array_equal(raw_scores(qw.load(tmp_path / "model.qw"), X), raw_scores(model, X))


@pytest.mark.parametrize(("fraction", "n_held_out"), [(0.25, 150), (0.7, 420), (60, 60)])
def test_the_internal_split_is_stratified(fraction, n_held_out):
    seen = {}

    def scoring(model, table, y):
        seen[len(y)] = np.bincount(y)
        return metrics.accuracy_score(y, model.predict(table))

    model = booster(THREE, early_stopping=True, validation_fraction=fraction, scoring=scoring)
    model.fit(X, THREE)
    assert_allclose(sorted(seen), sorted([n_held_out, 600 - n_held_out]), atol=1)
    for size, counts in seen.items():
        assert_allclose(counts, np.bincount(THREE) * size / 600, atol=1.5)


def test_groups_keep_copies_of_a_row_on_one_side():
    groups = np.arange(600) % 100
    model = booster(VALUES, n_estimators="auto", min_samples_leaf=1)
    noise = np.random.default_rng(0).normal(size=100)[groups]
    assert model.fit(X[groups], noise, groups=groups.astype(str)).n_iter_ < 5
    model.set_params(n_estimators=50, early_stopping=True)
    assert model.fit(X[groups], noise).n_iter_ < 5  # Exact copies are found without groups.
    near_copies = X[groups] + np.random.default_rng(1).normal(size=X.shape) * 1e-9
    assert model.fit(near_copies, noise).n_iter_ > 40
    assert model.fit(near_copies, noise, groups=groups).n_iter_ < 5


@pytest.mark.parametrize("seed", range(4))
def test_the_only_row_of_a_class_or_positive_count_is_learned(seed):
    table, y = X[: 40 + seed], np.arange(40 + seed) == 0
    options = {"early_stopping": True, "validation_fraction": 0.7, "min_samples_leaf": 1}
    assert booster(y * 1, **options).fit(table, y).ensemble_.base_score > -4
    for more in (options, {"n_estimators": "auto"}):
        assert booster(y, loss="poisson", **more).fit(table, y).predict(table).max() > 0.01


def test_a_huge_target_is_kept_and_leaves_the_other_rows_fitted():
    y = np.append(1e6, VALUES[1:])
    predicted = booster(y, n_estimators="auto").fit(X, y).predict(X)
    assert predicted[0] == pytest.approx(1e6) and predicted.sum() == pytest.approx(y.sum(), 1e-5)
    assert metrics.r2_score(SIGNAL[1:], predicted[1:]) > 0.6
    assert booster(y, early_stopping=True).fit(X, y).predict(X).mean() > 1000


def test_tol_stops_sooner():
    loose, strict = (
        booster(VALUES, learning_rate=0.05, early_stopping=True, tol=tol).fit(X, VALUES)
        for tol in (1, 0)
    )
    assert loose.n_iter_ == 1 < strict.n_iter_


def test_defaults_are_refitted_on_all_rows_and_repeat_on_any_threads():
    one, other = (
        qw.GradientBoostingRegressor(random_state=0, n_jobs=n_jobs).fit(X, VALUES)
        for n_jobs in (1, 7)
    )
    assert_equal(tuple(one.ensemble_.trees), tuple(other.ensemble_.trees))
    assert_array_equal(one.validation_score_, other.validation_score_)
    assert "auto" not in one.params_.values()
    assert metrics.r2_score(SIGNAL, one.predict(X)) > 0.75


@pytest.mark.parametrize("n_estimators", [10**6, "auto"])
def test_max_time_ends_the_rounds(n_estimators, monkeypatch):
    ticks = itertools.count()
    clock = type("Clock", (), {"monotonic": lambda: next(ticks)})
    for module in (boosting_base, trials, rounds):
        monkeypatch.setattr(module, "time", clock)
    model = booster(VALUES, n_estimators=n_estimators, learning_rate=0.001, max_time=60)
    assert 1 < model.fit(X, VALUES).n_iter_ <= 60
    assert next(ticks) < 70
    assert model.set_params(max_time=1e-9).fit(X, VALUES).n_iter_ == 1


def test_progress_goes_to_standard_error(capsys):
    booster(VALUES, verbose=1).fit(X, VALUES)
    out, err = capsys.readouterr()
    assert (out, "20/20" in err) == ("", True)


def paired_categories(n_rows=3000):
    """The target depends on a pair of categories, and on neither alone."""
    rng = np.random.default_rng(0)
    codes = rng.integers(20, size=(n_rows, 2))
    y = rng.normal(size=(20, 20))[tuple(codes.T)] + rng.normal(size=n_rows) / 2
    return pd.DataFrame(codes.astype(str), columns=["a", "b"]).assign(x=rng.random(n_rows)), y


def test_derived_columns_find_a_pair_unless_it_is_forbidden():
    frame, y = paired_categories()
    model = booster(y, derived_columns=True, monotonic_cst={"x": 1}).fit(frame[500:], y[500:])
    assert model.score(frame[:500], y[:500]) > 0.6
    assert {column.sources for column in model.ensemble_.derived} <= {(0,), (1,), (0, 1)}
    for constraint in ([["a", "x"], ["b", "x"]], "no_interactions"):
        model.set_params(interaction_cst=constraint).fit(frame, y)
        assert not any(path >= {0, 1} for path in path_columns(model))
    model.set_params(interaction_cst="pairwise").fit(frame, y)
    assert max(map(len, path_columns(model))) <= 2


@pytest.mark.parametrize("is_given", [False, True])
def test_validation_rows_feed_neither_derived_columns_nor_trees(is_given, monkeypatch):
    frame, y = paired_categories()
    is_held_out = np.arange(3000) >= 2500
    fold = splits.Fold(np.arange(2500), np.arange(2500, 3000))
    monkeypatch.setattr(splits.Splitter, "folds", lambda *_: [fold])
    models = []
    for targets in (y, np.where(is_held_out, -y, y)):
        model = booster(y, n_estimators=1, derived_columns=True, early_stopping=True)
        given = {"X_val": frame[2500:], "y_val": targets[2500:]} if is_given else {}
        stop = 2500 if is_given else 3000
        models.append(model.fit(frame[:stop], targets[:stop], **given).ensemble_)
    assert models[0].derived
    assert_equal(*((model.derived, model.trees) for model in models))


def test_ids_and_rare_levels_of_noise_leak_nothing():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"id": np.arange(30_000), "level": rng.integers(5000, size=30_000)})
    frame, y = frame.astype(str), rng.integers(2, size=30_000)
    model = qw.GradientBoostingClassifier(random_state=0).fit(frame[:20_000], y[:20_000])
    assert metrics.log_loss(y[20_000:], model.predict_proba(frame[20_000:])) < 1.02 * np.log(2)


@pytest.mark.parametrize(
    ("options", "y", "arguments", "message"),
    [
        ({"loss": "poisson"}, POSITIVE * 0 - 2, {}, "non-negative y, but y has -2"),
        ({"loss": "tweedie"}, VALUES, {}, "'tweedie' needs non-negative"),
        ({"loss": "gamma"}, BINARY * 1.0, {}, "positive y, but y has 0"),
        ({"loss": "poisson"}, POSITIVE * 0, {}, "all are 0"),
        ({"loss": "gamma"}, POSITIVE, {"X_val": X, "y_val": VALUES}, "positive y"),
        ({"loss": "quantile"}, VALUES, {}, "needs the parameter quantile"),
        ({"huber_delta": 1}, VALUES, {}, "only for loss='huber'"),
        ({"loss": lambda y, raw: raw - y}, VALUES, {}, "two arrays of shape"),
        ({"loss": lambda y, raw: (y * np.nan, y)}, VALUES, {}, "not finite"),
        ({"learning_rate": 1e300}, VALUES, {}, "diverged"),
        ({"monotonic_cst": [1, 0, 0, 0]}, THREE, {}, "multiclass"),
        ({"interaction_cst": [[0, 9]]}, VALUES, {}, "groups of columns of X: 9"),
        ({"warm_start": True, "derived_columns": True}, VALUES, {}, "cannot be combined"),
        ({"early_stopping": False}, VALUES, {"X_val": X, "y_val": VALUES}, "early_stopping=False"),
        ({"n_estimators": 5}, VALUES, {"groups": BINARY}, "groups only guide"),
        ({"early_stopping": True}, VALUES, {"groups": np.ones(600)}, "too few groups"),
        ({"early_stopping": True}, VALUES, {"groups": [1, 2]}, "each of 600 rows"),
        ({"early_stopping": True, "scoring": lambda *_: np.nan}, VALUES, {}, "is NaN"),
        ({}, VALUES, {"X_val": X}, "together"),
        ({}, BINARY, {"X_val": X, "y_val": THREE}, "class 2"),
        ({}, VALUES, {"X_val": X, "y_val": VALUES, "offset": VALUES}, "offset_val"),
        ({}, THREE, {"offset": VALUES}, r"shape \(600, 3\)"),
        ({}, VALUES, {"offset": np.where(np.arange(600) == 7, np.nan, 0)}, "row 7"),
    ],
)
def test_a_refused_fit_names_the_cause(options, y, arguments, message):
    model = booster(y, **options)
    with pytest.raises(ValueError, match=message):
        model.fit(X, y, **arguments)
    assert not hasattr(model, "ensemble_")


def test_the_defaults_find_a_slope_for_each_of_many_levels():
    """The levels have one mean, so derived columns alone could not tell them apart."""
    rng = np.random.default_rng(0)
    shop, x = rng.integers(40, size=6000), rng.normal(size=6000)
    X, y = pd.DataFrame({"shop": shop.astype(str), "x": x}), rng.normal(size=40)[shop] * x
    model = qw.GradientBoostingRegressor(random_state=0).fit(X[:5000], y[:5000])
    assert model.score(X[5000:], y[5000:]) > 0.9  # About 0.6 without native splits.
