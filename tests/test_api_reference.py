"""Every public name has full help, its examples run, and docs/api.md is made from it."""

import doctest
import inspect
import re

import numpy as np
import pytest
from api_reference import PAGE, entries, methods, page, sections
from matplotlib import pyplot

import quickwood as qw
import quickwood.dask
from quickwood.estimators.registry import ESTIMATORS

PUBLIC = [getattr(module, name) for module in (qw, quickwood.dask) for name in module.__all__]
CLASSES = [one for one in PUBLIC if one.__name__ in ESTIMATORS.values()]
FUNCTIONS = list(filter(inspect.isfunction, PUBLIC))


def each(things):
    return pytest.mark.parametrize("thing", things, ids=lambda t: f"{t.__module__}.{t.__name__}")


def described(thing, section):
    return [name.lstrip("*") for name, _, text in entries(sections(thing).get(section, "")) if text]


def assert_arguments_described(thing):
    arguments = [name for name in inspect.signature(thing).parameters if name != "self"]
    assert sections(thing)[""], thing
    assert described(thing, "Parameters") == arguments, thing


def test_the_reference_is_fresh():
    assert PAGE.read_text(encoding="utf-8") == page(), "run: python tests/api_reference.py"


@each(CLASSES + FUNCTIONS)
def test_every_parameter_is_described(thing):
    assert_arguments_described(thing)


@each([getattr(qw, name) for name in ESTIMATORS.values()])
def test_every_method_and_fitted_attribute_is_described(thing):
    for method in methods(thing).values():
        assert_arguments_described(method)
        gives_nothing = inspect.signature(method).return_annotation is None
        assert gives_nothing or sections(method).keys() & {"Returns", "Yields"}, method
    assert "Self" in str(inspect.signature(thing.fit).return_annotation)
    model = thing()
    if thing._task.name in ("classification", "regression") and "estimators" not in vars(model):
        model.fit(np.arange(12)[:, None], np.arange(12) % 2)
    fitted = {name for name in [*dir(thing), *vars(model)] if re.fullmatch(r"[a-z]\w*_", name)}
    assert fitted == set(described(thing, "Attributes"))


@each(CLASSES + FUNCTIONS)
def test_the_example_runs(thing, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    request.addfinalizer(lambda: pyplot.close("all"))
    test = doctest.DocTestParser().get_doctest(sections(thing)["Examples"], {}, "", None, None)
    outcome = doctest.DocTestRunner().run(test)
    assert outcome.attempted and not outcome.failed
