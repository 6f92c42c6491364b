"""The shape of the code: shallow classes, one list of estimators, and no import circle."""

import ast
import functools
import graphlib
import inspect
import re
from pathlib import Path

import pytest
from sklearn.base import BaseEstimator

import quickwood as qw
import quickwood.dask
from quickwood.estimators.registry import ESTIMATORS
from quickwood.model.tasks import TASKS

ROOT = Path(__file__).parent.parent


def estimators_in(module):
    classes = filter(inspect.isclass, (getattr(module, name) for name in module.__all__))
    return [kind for kind in classes if issubclass(kind, BaseEstimator)]


@pytest.mark.parametrize("kind", estimators_in(qw) + estimators_in(quickwood.dask))
def test_an_estimator_has_at_most_five_of_our_classes(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("quickwood.")]
    assert len(ours) <= 5


def test_the_registry_has_every_estimator_under_its_task():
    assert {kind.__name__ for kind in estimators_in(qw)} == set(ESTIMATORS.values())
    for (_, task), name in ESTIMATORS.items():
        assert getattr(qw, name)._task is TASKS[task]


@functools.cache
def modules():
    """Each module's syntax tree, by its name."""
    found = {}
    for top, package in [(ROOT / "src", "quickwood"), (ROOT, "benchmarks")]:
        for path in (top / package).rglob("*.py"):
            name = ".".join(path.relative_to(top).with_suffix("").parts)
            found[name.removesuffix(".__init__")] = ast.parse(path.read_bytes())
    return found


def imported(node):
    """The dotted names that the code imports when it runs, in functions too."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert not node.level, "imports are absolute"
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imported(child)


def test_there_is_no_import_circle():
    trees = modules()
    needs = {
        module: {name if name in trees else name.rpartition(".")[0] for name in imported(tree)}
        for module, tree in trees.items()
    }
    assert len(list(graphlib.TopologicalSorter(needs).static_order())) > len(trees)


def test_nothing_private_is_imported_from_scikit_learn():
    names = {name for tree in modules().values() for name in imported(tree)}
    private = {name for name in names if re.match(r"sklearn\b.*\._", name)}
    assert private <= {"sklearn.utils._safe_indexing"}  # Which is in its API reference.
