"""Fast decision trees, forests and gradient boosting on raw tables."""

import ast
import importlib
import threading
from pathlib import Path
from typing import Any

# The stub lists the public names, for type checkers and for this module. Each is imported when it
# is first used, so the command line starts at once.
_MODULES = {
    alias.name: line.module
    for line in ast.parse(Path(__file__).with_suffix(".pyi").read_bytes()).body
    if isinstance(line, ast.ImportFrom)
    for alias in line.names
}

__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version(__name__)
    if name == "serve":
        return importlib.import_module("quickwood.serve")
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    registry = importlib.import_module("quickwood.estimators.registry")
    gives_estimator = name == "load" or name in registry.ESTIMATORS.values()
    # Another thread could meet a library that has been put off, so it must be the only one.
    if gives_estimator and threading.active_count() == 1:
        importlib.import_module("quickwood.runtime.imports").import_scikit_learn()
    value = globals()[name] = getattr(importlib.import_module(_MODULES[name]), name)
    return value


def __dir__() -> list[str]:
    return list(__all__)
