"""Names each kernel in a shared library, and opens the library of an installed package.

An installed package has one library for each build, in `lib/`. A checkout has none, and compiles
each kernel into a library of its own when it is first needed.
"""

import ctypes
import functools
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from quickwood.runtime import gateway
from quickwood.runtime.builds import CHECKS_BOUNDS, chosen_build, this_platform
from quickwood.runtime.signatures import Signature, describe

FOLDER = Path(__file__).parent / "lib"


class Export(NamedTuple):
    """A function of a library: a kernel for one signature or, with none, a C function of int64."""

    function: Callable[..., Any]
    signature: Signature | None

    @property
    def symbol(self) -> str:
        """It changes with the signature, so no library is called with types it was not made for."""
        kinds = describe(self.signature) if self.signature else ""
        name = f"{self.function.__module__}.{self.function.__name__}"
        return f"{name.replace('.', '_')}_{zlib.crc32(kinds.encode()):08x}"


GATEWAY = Export(gateway.enter, None)


@functools.cache
def installed_library() -> ctypes.CDLL | None:
    """The library for this CPU, or None in a checkout."""
    if not FOLDER.is_dir():
        return None
    if CHECKS_BOUNDS:
        raise ValueError("QUICKWOOD_CHECK_BOUNDS works only in a checkout of Quickwood")
    return ctypes.CDLL(str(FOLDER / (chosen_build().name + this_platform().suffix)))
