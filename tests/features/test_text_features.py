"""Text features in fitted models: what they learn, what they must not, and where they work."""

import dataclasses
import pickle
import uuid

import numpy as np
import pandas as pd
import polars as pl
import pytest
from dated_tables import sentences, support_tickets

import quickwood as qw
from quickwood.data.training import training_table
from quickwood.features import text_choice
from quickwood.selection.expansion import Wanted, expand, learned_columns


def notes_with(word, n_rows=700, letters=None):
    rng = np.random.default_rng(0)
    labels = rng.random(n_rows) < 0.5
    if letters:
        texts = ["".join(row) for row in rng.choice(list(letters), (n_rows, 12))]
    else:
        texts = [f"{text} " for text in sentences(rng, n_rows)]
    notes = [
        text + word * int(label) + text[:4] * bool(letters)
        for text, label in zip(texts, labels, strict=True)
    ]
    return pd.DataFrame({"note": notes}), labels


@pytest.mark.parametrize(
    "model",
    [qw.RandomForestClassifier(10), qw.ExtraTreesClassifier(10), qw.BaggingClassifier(),
     qw.AdaBoostClassifier(n_estimators=3), qw.GradientBoostingClassifier()],
    ids=lambda model: type(model).__name__,
)  # fmt: skip
def test_one_word_decides_the_label(model):
    X, y = notes_with("refund")
    assert model.set_params(random_state=0).fit(X[:500], y[:500]).score(X[500:], y[500:]) > 0.97
    assert model.set_params(text_features=False).fit(X[:500], y[:500]).score(X[500:], y[500:]) < 0.6


@pytest.mark.parametrize(
    ("word", "letters"), [("退款", "我们的包裹很快到了退货付款"), ("คืนเงิน", "กขคงจนเมยรลว")]
)
def test_scripts_without_spaces(word, letters):
    X, y = notes_with(word, letters=letters)
    model = qw.RandomForestClassifier(10, random_state=0).fit(X[:500], y[:500])
    assert model.score(X[500:], y[500:]) > 0.93


def test_a_single_tree_reads_text_on_request_and_names_the_word():
    X, y = notes_with("REFUND")
    assert not qw.DecisionTreeClassifier().fit(X, y).schema_.features
    y = y ^ (np.random.default_rng(1).random(len(y)) < 0.1)
    model = qw.DecisionTreeClassifier(text_features=["note"], max_features=1, max_depth=1)
    printed = {qw.export_text(model.set_params(random_state=seed).fit(X, y)) for seed in range(12)}
    assert any('note has "refund" is true' in text for text in printed)
    assert any("score(note) <=" in text for text in printed)


def test_ids_codes_and_idle_words_leave_the_model_as_it_was():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "x": rng.normal(size=500),
            "key": [str(uuid.UUID(bytes=rng.bytes(16))) for _ in range(500)],
            "customer": [f"customer_{number}" for number in range(500)],
            "airport": ["".join(code) for code in rng.choice(list("ABCDEF"), (500, 3))],
            "idle": sentences(rng, 500),
        }
    )
    y = X["x"] + np.arange(500) / 200 + rng.normal(size=500)
    model = qw.RandomForestRegressor(3, random_state=0).fit(X, y)
    assert not model.schema_.features
    np.testing.assert_array_equal(
        model.predict(X), model.set_params(text_features=False).fit(X, y).predict(X)
    )


@pytest.mark.parametrize("n_copies", [1, 3])
def test_no_reported_score_finds_signal_in_noise(n_copies):
    rng = np.random.default_rng(0)
    rows = rng.permutation(np.arange(600).repeat(n_copies))
    X = pd.DataFrame(
        {"note": [f"{text} {uuid.UUID(int=i)}" for i, text in enumerate(sentences(rng, 600))]}
    ).iloc[rows]
    y = (rng.random(600) < 0.5)[rows]
    settings = {"text_features": ["note"], "random_state": 0}
    forest = qw.RandomForestClassifier(30, oob_score=True, **settings).fit(X, y)
    assert forest.oob_score_ < 0.58
    assert forest.oob_permutation_importance(X, y, scoring="accuracy")["oob_permutation"][0] < 0.08
    booster = qw.GradientBoostingClassifier(**settings).fit(X, y)
    assert booster.validation_score_.max() < -0.67


def test_held_out_targets_feed_no_feature():
    X, y = support_tickets(300)
    is_learned, found = np.arange(300) % 4 > 0, []
    for shift in (0, 0.9):  # Too small to change the folds, which follow the targets' order.
        targets = np.argsort(np.argsort(y["regression"])) + shift * ~is_learned
        table = expand(training_table(X, targets, classify=False), Wanted())
        columns = table.relearn(np.arange(300), is_learned)
        assert list(columns) == learned_columns(table.schema)
        score, *others = columns.values()
        found.append([(score - np.nanmean(score)) / np.nanstd(score), *others])  # In any units.
    np.testing.assert_allclose(*found, atol=1e-5)


def test_texts_beyond_the_memory_bound_are_scored_as_new(monkeypatch):
    monkeypatch.setattr(text_choice, "STUDIED_CHARACTERS", 6000)
    X, y = notes_with("refund")
    model = qw.RandomForestClassifier(10, random_state=0).fit(X[:500], y[:500])
    assert model.schema_.features[0].n_texts < 200
    assert model.score(X[500:], y[500:]) > 0.97


@pytest.fixture(scope="module", params=["forest", "booster", "voting", "stacking"])
def fitted(request):
    X, y = support_tickets()
    forest = qw.RandomForestClassifier(10, random_state=0)
    members = [("forest", forest), ("extra", qw.ExtraTreesClassifier(5, random_state=0))]
    model = {
        "forest": forest,
        "booster": qw.GradientBoostingClassifier(n_estimators=15, random_state=0),
        "voting": qw.VotingClassifier(members, voting="soft"),
        "stacking": qw.StackingClassifier(members, cv=2),
    }[request.param]
    new, new_y = support_tickets(200, seed=1)
    return model.fit(X, y["multiclass"]), new, new_y["multiclass"]


def test_every_way_to_predict_agrees(fitted, tmp_path):
    model, X, y = fitted
    expected = model.predict_proba(X)
    assert model.score(X, y) > 0.75
    model.save(tmp_path / "model.qw")
    for copy in (qw.load(tmp_path / "model.qw"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(copy.predict_proba(X), expected)
    frame = pl.from_pandas(X)
    for table in (
        frame,
        frame.to_arrow(),
        X.astype({"note": "category"}),
        X.astype({"note": object}),
    ):
        np.testing.assert_array_equal(model.predict_proba(table), expected)
    np.testing.assert_allclose(model.predict_proba(X[:20]), expected[:20], rtol=1e-12)
    assert [model.predict_one(row) for row in X[:60].to_dict("records")] == list(
        model.predict(X[:60])
    )
    assert np.isfinite(model.predict_proba(X.assign(note=None))).all()


def test_onnx_says_which_setting_gives_a_graph(fitted):
    with pytest.raises(ValueError, match=r"'note' has text features.*text_features=False"):
        qw.to_onnx(fitted[0])


@pytest.fixture(scope="module")
def forest():
    X, y = support_tickets()
    return X, y["regression"], qw.RandomForestRegressor(20, random_state=0).fit(X, y["regression"])


def test_credit_goes_to_the_users_columns(forest):
    X, y, model = forest
    values = model.shap_values(X[:50])
    assert values.shape == (50, 4) and model.feature_importances_.shape == (4,)
    np.testing.assert_allclose(values.sum(axis=1) + model.expected_value_, model.predict(X[:50]))
    assert np.abs(values).mean(axis=0).argmax() == model.feature_importances_.argmax() == 1
    assert "note = text of " in qw.explain_prediction(model, X.dropna().iloc[0])
    table = qw.importances(model, X, y)
    assert table["column"][0] == "note" and table["oob_permutation"][0] > 0.5


@pytest.mark.parametrize("name", ["opened", "note"])
def test_shuffling_a_column_shuffles_its_features(forest, name):
    X, y = support_tickets(200, seed=1)
    model, y = forest[2], y["regression"]
    table = qw.permutation_importance(model, X, y, n_repeats=1, random_state=0)
    shuffled = X.assign(**{name: X[name].array[np.random.RandomState(0).permutation(200)]})
    found = dict(zip(table["column"], table["permutation"], strict=True))[name]
    assert found == pytest.approx(model.score(X, y) - model.score(shuffled, y))


def test_members_with_and_without_text_share_one_encoding(forest, tmp_path):
    X, y, _ = forest
    members = [
        ("tree", qw.DecisionTreeRegressor(max_depth=3)),
        ("booster", qw.GradientBoostingRegressor(learning_rate=0.5, text_features=False)),
        ("forest", qw.RandomForestRegressor(3)),
    ]
    model = qw.VotingRegressor(members, random_state=0).fit(X, y)
    expected = np.mean([member.predict(X[:40]) for member in model.estimators_], axis=0)
    model.save(tmp_path / "model.qw")
    model = qw.load(tmp_path / "model.qw")
    np.testing.assert_allclose(model.predict(X[:40]), expected)
    assert model.predict_one(dict(X.iloc[0])) == pytest.approx(expected[0])
    values = np.mean([member.shap_values(X[:40]) for member in model.estimators_], axis=0)
    np.testing.assert_allclose(model.shap_values(X[:40]), values, atol=1e-12)


def test_a_warm_start_goes_on_only_with_the_same_rows(forest):
    X, y, whole = forest
    model = qw.RandomForestRegressor(10, random_state=0).fit(X, y)
    model.set_params(warm_start=True, n_estimators=20)
    with pytest.raises(ValueError, match="text_features=False"):
        model.fit(X[1:], y[1:])
    np.testing.assert_array_equal(model.fit(X, y).predict(X), whole.predict(X))


@pytest.mark.parametrize(
    ("kind", "damage"),
    [
        ("text", {"word_numbers": np.array([10**6], np.int32), "words": ("x",)}),
        ("text", {"weights": np.zeros(3, np.float32)}),
        ("text", {"n_texts": 0}),
        ("text", {"sources": (2,)}),
        ("calendar", {"parts": ("fortnight",)}),
        ("calendar", {"offsets": np.zeros(1, np.int64)}),
        ("elapsed", {"sources": (0, 9)}),
    ],
)
def test_damaged_features_do_not_load(forest, tmp_path, kind, damage):
    model = pickle.loads(pickle.dumps(forest[2]))
    features = [
        dataclasses.replace(one, **damage) if one.kind == kind else one
        for one in model.schema_.features
    ]
    vars(model.schema_).update(width=model.schema_.width, features=tuple(features))
    model.save(tmp_path / "model.qw")
    with pytest.raises(qw.ModelFileError, match="is damaged"):
        qw.load(tmp_path / "model.qw")
