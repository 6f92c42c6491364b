"""Keeps the GPU's compiled kernels on disk, each named by a hash of all that it depends on."""

import contextlib
import hashlib
import importlib.metadata
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from numba.misc.appdirs import user_cache_dir

from quickwood.runtime.compiler.fingerprint import functions_reached
from quickwood.runtime.files import atomic_write

_PACKAGE = Path(__file__).parents[2]
_COMPILERS = ("runtime/compiler/*.py", "backends/cuda/compiler.py", "backends/cuda/instructions.py")
_PACKAGES = ("numba", "numba-cuda", "cuda-bindings")  # The last has the version of CUDA.
# Read now: after an upgrade, the files are no longer the code that this process compiles.
_SOURCES = [path.read_bytes() for pattern in _COMPILERS for path in sorted(_PACKAGE.glob(pattern))]


def _path_of(function: Callable[..., None], *settings: Any) -> Path:
    versions = [importlib.metadata.version(name) for name in _PACKAGES]
    code = list(functions_reached(function).values())
    key = repr((_SOURCES, versions, code, settings))
    folder = os.environ.get("QUICKWOOD_KERNELS") or user_cache_dir("quickwood", False)
    return Path(
        folder, f"{function.__name__}-{hashlib.sha256(key.encode()).hexdigest()[:24]}.cubin"
    )


def machine_code(
    function: Callable[..., None], outline: Any, block_size: int, capability: tuple[int, int]
) -> bytes:
    """The kernel from disk, or else compiled, and saved if the folder allows it.

    A file starts with a digest of the rest, since the driver would trust a damaged one.
    """
    path = _path_of(function, outline, block_size, capability)
    with contextlib.suppress(OSError):
        saved = path.read_bytes()
        if saved[:32] == hashlib.sha256(saved[32:]).digest():
            return saved[32:]
    from quickwood.backends.cuda.compiler import compile_kernel

    code = compile_kernel(function, outline, block_size, capability)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.write(hashlib.sha256(code).digest() + code)
    return code
