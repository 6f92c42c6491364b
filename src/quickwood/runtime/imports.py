"""Imports scikit-learn, and puts off the libraries that it imports but seldom uses."""

import contextlib
import importlib
import importlib.util
import sys
from types import ModuleType
from typing import Any

# `sklearn.base` imports these, itself or through SciPy, and spends most of its time on them.
_SELDOM_USED = ("pandas", "scipy.stats", "scipy.special", "numpy.f2py", "numpy.testing")


class _StandIn(ModuleType):
    """Passes for an imported module, and imports the real one when an attribute is read.

    `importlib.util.LazyLoader` cannot serve, as any `import` statement makes it load at once.
    """

    def _places(self) -> list[tuple[dict[str, Any], str]]:
        """Where an imported module is found: in `sys.modules`, and as its package's attribute."""
        package, _, name = self.__name__.rpartition(".")
        in_package = [(vars(sys.modules[package]), name)] if package else []
        return [(sys.modules, self.__name__), *in_package]

    def __enter__(self) -> None:
        for place, name in self._places():
            place[name] = self

    def __exit__(self, *_: object) -> None:
        for place, name in self._places():
            if place.get(name) is self:
                del place[name]

    def __getattr__(self, name: str) -> Any:
        self.__exit__()
        return getattr(importlib.import_module(self.__name__), name)


def import_scikit_learn() -> None:
    """Import the estimators' base classes. No other thread may be importing meanwhile."""
    with contextlib.ExitStack() as stand_ins:
        for name in _SELDOM_USED:
            if name not in sys.modules and importlib.util.find_spec(name):
                stand_ins.enter_context(_StandIn(name))
        importlib.import_module("sklearn.base")
