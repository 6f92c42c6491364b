"""The disk cache of compiled kernels.

Numba's own cache misses edits in the files that a kernel calls into, and its shared index can be
corrupted by two processes compiling at once. Here each compiled kernel is one file, named by a
hash of everything that it depends on, and renamed into place.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import config
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.runtime import rtsys
from numba.core.serialize import dumps
from numba.misc.appdirs import user_cache_dir

PACKAGE = Path(__file__).parent.parent
_IMPORT = re.compile(r"^from (quickwood[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


def cache_folders() -> list[Path]:
    """Kernels are read from any of these folders and written to the first that allows it."""
    if config.CACHE_DIR:
        return [Path(config.CACHE_DIR) / "quickwood"]
    return [PACKAGE / "__pycache__" / "kernels", Path(user_cache_dir("quickwood", False))]


@functools.cache
def _source(module: str) -> str:
    path = PACKAGE.joinpath(*module.split(".")[1:]).with_suffix(".py")
    return path.read_text(encoding="utf-8") if path.is_file() else ""


@functools.cache
def _imported_modules(module: str) -> frozenset[str]:
    """The module and every module of ours that it imports, directly or not."""
    found = {module}
    for parent, names in _IMPORT.findall(_source(module)):
        for candidate in [parent, *(f"{parent}.{name}" for name in re.findall(r"\w+", names))]:
            if _source(candidate):
                found |= _imported_modules(candidate)
    return frozenset(found)


@functools.cache
def _announce_compiling() -> None:
    if sys.stderr is not None and sys.stderr.isatty():
        print("Quickwood is compiling for this machine; this happens once.", file=sys.stderr)


class KernelCache(NullCache):
    """Takes the place of a Numba dispatcher's cache."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        # Read now: after an upgrade, the files are no longer the code that this process compiles.
        modules = sorted(_imported_modules(function.__module__))
        self._sources = [_source(name) for name in modules]

    def _file_name(self, signature: Any, codegen: Any) -> str:
        toolchain = (numba.__version__, sys.version_info[:2], codegen.magic_tuple())
        identity = repr(
            (self._sources, str(signature), toolchain, config.BOUNDSCHECK, int(config.OPT))
        )
        return f"{self._function.__name__}-{hashlib.sha256(identity.encode()).hexdigest()[:24]}"

    def load_overload(self, signature: Any, context: Any) -> Any:
        name = self._file_name(signature, context.codegen())
        for folder in cache_folders():
            with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):
                payload = pickle.loads((folder / name).read_bytes())
                rtsys.initialize(context)
                return CompileResult._rebuild(context, *payload)
        _announce_compiling()
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        if not all(self._sources):  # With no source, a stale file could not be told.
            return
        name = self._file_name(signature, result.codegen)
        payload = dumps(result._reduce())
        for folder in cache_folders():
            with contextlib.suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
                with tempfile.TemporaryDirectory(dir=folder) as scratch:
                    Path(scratch, name).write_bytes(payload)
                    os.replace(Path(scratch, name), folder / name)
                return
