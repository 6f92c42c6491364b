"""docs/api.md names everything that is public, with its true signature and defaults."""

import inspect
import re
from pathlib import Path

import pytest
from sklearn import base

import quickwood as qw

PAGE = (Path(__file__).parent.parent / "docs/api.md").read_text(encoding="utf-8")
SECTIONS = re.findall(r"^#+ (.*)\n((?:[^#\n].*\n|\n)*)", PAGE, re.MULTILINE)
ESTIMATORS = [name for name in qw.__all__ if name.endswith(("Classifier", "Regressor"))]
INHERITED = (base.BaseEstimator, base.ClassifierMixin, base.TransformerMixin)


def listed(*headings):
    """The code spans under the headings that name one of these."""
    texts = (text for heading, text in SECTIONS if set(headings) & set(heading.split(", ")))
    return set(re.findall(r"`([^`]+)`", "".join(texts)))


def as_written(name, function):
    parameters = inspect.signature(function).parameters.values()
    plain = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    return f"{name}{inspect.Signature(plain)}".replace("'", '"')


def public_parts(name):
    model = getattr(qw, name)()
    parameters = model.get_params(deep=False)
    parts = {name, *(f"{key}={value!r}".replace("'", '"') for key, value in parameters.items())}
    for key, value in inspect.getmembers(type(model)):
        if re.match(r"_|set_\w+_request", key) or any(hasattr(kind, key) for kind in INHERITED):
            continue
        if isinstance(value, property):
            parts.add(key)
        elif inspect.isfunction(value):
            parts.add(as_written(key, value.__get__(model)))
    return parts


@pytest.mark.parametrize("family", sorted({re.sub("[A-Z][a-z]+$", "", n) for n in ESTIMATORS}))
def test_a_family_is_listed_exactly(family):
    true = public_parts(f"{family}Classifier") | public_parts(f"{family}Regressor")
    written = listed("Every estimator", family)
    assert true - written == set()
    defaults = {span for span in written if re.match(r"\w+=", span)}
    assert defaults - true == {"out_of_bag=True"}


def test_every_other_name_is_listed():
    import quickwood.dask

    for module, heading in [(qw, "Functions"), (quickwood.dask, "quickwood.dask")]:
        for name in set(module.__all__) - set(ESTIMATORS if module is qw else ()):
            value = getattr(module, name)
            assert (name if inspect.isclass(value) else as_written(name, value)) in listed(heading)
