"""The folder of compiled kernels. A file is named by its fingerprint, and never changes.

Numba and LLVM are imported only to make a file that is absent, as they take long to load.
"""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from quickwood.runtime.builds import Build, Platform, chosen_build, this_platform
from quickwood.runtime.compiler.fingerprint import fingerprint
from quickwood.runtime.compiler.linking import link
from quickwood.runtime.files import atomic_write
from quickwood.runtime.libraries import Export

PACKAGE = Path(__file__).parents[2]
_COMPILING = threading.RLock()

if hasattr(os, "register_at_fork"):
    # A child forked while another thread compiles would wait for the lock forever.
    os.register_at_fork(
        before=_COMPILING.acquire,
        after_in_parent=_COMPILING.release,
        after_in_child=_COMPILING._at_fork_reinit,  # type: ignore[attr-defined]
    )


@contextlib.contextmanager
def _turn_to_make(path: Path) -> Iterator[None]:
    """Keeps processes from making one file at once. That would waste time, but do no harm."""
    with _COMPILING:
        path.parent.mkdir(parents=True, exist_ok=True)
        if sys.platform == "win32":
            yield
            return
        import fcntl

        marker = path.with_name(f"{path.name}.lock")
        with open(marker, "w") as file:
            fcntl.lockf(file, fcntl.LOCK_EX)
            try:
                yield
            finally:
                marker.unlink(missing_ok=True)


def _stored(export: Export, ending: str, make: Callable[[], bytes]) -> Path:
    folder = Path(os.environ.get("QUICKWOOD_KERNELS") or PACKAGE / "__pycache__" / "kernels")
    path = folder.absolute() / f"{export.function.__name__}-{fingerprint(export)}{ending}"
    if not path.exists():
        with _turn_to_make(path):
            if not path.exists():
                content = make()
                with atomic_write(path) as file:
                    file.write(content)
    return path


@functools.cache
def _announce_compiling() -> None:
    if sys.stderr is not None and sys.stderr.isatty():
        print("Quickwood is compiling the kernels that are new to this checkout.", file=sys.stderr)


def object_file(export: Export, platform: Platform, build: Build) -> Path:
    def make_bitcode() -> bytes:
        from quickwood.runtime.compiler.frontend import bitcode

        return bitcode(export)

    def make_object() -> bytes:
        from quickwood.runtime.compiler.backend import object_code

        bitcode = _stored(export, ".bc", make_bitcode).read_bytes()
        return object_code(bitcode, export.symbol, platform, build)

    return _stored(export, f"-{platform.triple}-{build.cpu}.o", make_object)


def own_library(export: Export) -> Path:
    """A library of this one function, for this machine."""
    platform, build = this_platform(), chosen_build()

    def make() -> bytes:
        _announce_compiling()
        return link([object_file(export, platform, build)], platform, for_any_machine=False)

    return _stored(export, f"-{platform.triple}-{build.cpu}{platform.suffix}", make)
