import json
import os
import pickle
import subprocess
import sys

import pytest
from mixed_tables import scores
from numpy.testing import assert_allclose, assert_array_equal
from saved_models import FOLDER, rows_to_predict
from sklearn.base import is_classifier

import quickwood as qw
from quickwood.model.files.container import read_document, write_document
from quickwood.model.files.models import read_model, write_model
from quickwood.model.fitted import fitted_model
from quickwood.predict.answers import outputs

FOREST = FOLDER / "v1-forest.qw"


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.qw")), ids=lambda path: path.stem)
def test_files_of_earlier_releases_predict_as_they_did(path):
    model, rows = qw.load(path), rows_to_predict()
    expected = json.loads(path.with_suffix(".json").read_text())
    if expected["scores"] != expected["predict"] or not is_classifier(model):  # Not a hard vote.
        assert_allclose(scores(model, rows), expected["scores"], rtol=1e-12)
    if is_classifier(model):
        assert_array_equal(model.predict(rows), expected["predict"])


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.qw")), ids=lambda path: path.stem)
def test_a_model_read_without_its_estimator_is_the_same(path, tmp_path):
    model, plain, rows = qw.load(path), read_model(path), rows_to_predict()
    assert_array_equal(outputs(plain, rows, 1), outputs(fitted_model(model), rows, 1), strict=True)
    write_model(tmp_path / "again.qw", plain)
    assert repr(qw.load(tmp_path / "again.qw")) == repr(model)


@pytest.mark.kernels
@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory needs Linux")
def test_a_damaged_file_is_refused_or_loads_as_a_sound_model():
    result = subprocess.run(
        [sys.executable, FOLDER.parent / "damaged_files.py", "0", "1200"],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, f"seed {result.stdout.split()[-1:]}\n{result.stderr}"
    outcomes = json.loads(result.stdout.splitlines()[-1])
    assert min(outcomes["part: loaded"], outcomes["part: refused"], outcomes["bytes: refused"]) > 50


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda content: b"", "not a Quickwood model"),
        (pickle.dumps, "not a Quickwood model"),
        (lambda content: content[:-9], "truncated or altered"),
        (lambda content: content.replace(b"gini", b"loss"), "truncated or altered"),
        (lambda content: content.replace(b'"version":"1"', b'"version":"9"'), "version 9.*newer"),
    ],
)
@pytest.mark.parametrize("load", [qw.load, read_model])
def test_the_error_names_the_file_and_the_cause(load, change, cause, tmp_path):
    (tmp_path / "bad.qw").write_bytes(change(FOREST.read_bytes()))
    with pytest.raises(qw.ModelFileError, match=f"bad.qw.*{cause}"):
        load(tmp_path / "bad.qw")


@pytest.mark.parametrize(
    "change",
    [
        lambda document: document.update({"library": "os", "class": "system"}),
        lambda document: document.update({"library": "sklearn.svm", "class": "SVC"}),
        lambda document: document.update({"class": "load"}),
        lambda document: document["state"].update(predict=1),
        lambda document: document["state"].update(__class__=1),
    ],
)
def test_a_file_chooses_no_code(change, tmp_path):
    with read_document(FOREST) as document:
        change(document)
    write_document(tmp_path / "bad.qw", document)
    with pytest.raises(qw.ModelFileError, match=r"does not know|not a fitted attribute"):
        qw.load(tmp_path / "bad.qw")
