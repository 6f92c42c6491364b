import numpy as np
import pytest
from mixed_tables import mixed_table
from numpy.testing import assert_array_equal
from terminal import ROOT, in_a_new_process

import quickwood as qw


def test_saved_models_predict_with_numpy_alone():
    script = ROOT / "tests/serve_fixtures.py"
    in_a_new_process(script, "--compile")
    assert int(in_a_new_process(script).stdout.split()[1]) > 20


def served(model, tmp_path):
    model.save(tmp_path / "model.qw")
    return qw.serve.load(tmp_path / "model.qw")


def test_a_served_model_agrees_on_arrays_and_keeps_its_notes(tmp_path):
    X = np.random.default_rng(0).random((200, 3))
    model = qw.RandomForestClassifier(5, n_jobs=1).fit(X, np.where(X[:, 0] > X[:, 1], "a", "b"))
    model.metadata_ = {"owner": "me"}
    loaded = served(model, tmp_path)
    for rows in (X, X.astype(np.float32), X[:2].tolist()):
        assert_array_equal(loaded.predict_proba(rows), model.predict_proba(rows))
    assert (loaded.classes_.tolist(), loaded.metadata_) == (["a", "b"], {"owner": "me"})
    assert loaded.n_jobs == 1


def test_what_cannot_be_served_is_refused_by_name(tmp_path):
    X, y = mixed_table(100)
    model = qw.GradientBoostingRegressor(n_estimators=2)
    with pytest.raises(ValueError, match="GradientBoostingRegressor gives no probabilities"):
        served(model.fit(X, y["regression"]), tmp_path).predict_proba(X)
    with pytest.raises(ValueError, match="fitted with an offset array"):
        served(model.fit(X, y["regression"], offset=np.ones(100)), tmp_path)
