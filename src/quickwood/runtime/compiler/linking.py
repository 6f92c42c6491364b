"""Links object files into a shared library, with the machine's C compiler or else with Zig's."""

import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from quickwood.runtime.builds import Platform

_SYSTEM_LINKER = ("cc", "-shared", "-s", "-Wl,-z,defs,-z,noexecstack")


@functools.cache
def has_system_linker() -> bool:
    """Only Linux's is trusted: on macOS, `cc` may be a stub that opens an installer."""
    if sys.platform != "linux":
        return False
    with tempfile.TemporaryDirectory() as folder:
        command = [*_SYSTEM_LINKER, "-o", "empty.so", "-lm"]
        try:
            return subprocess.run(command, cwd=folder, capture_output=True).returncode == 0
        except OSError:
            return False


def link(objects: Sequence[Path], platform: Platform, for_any_machine: bool) -> bytes:
    """The library. Zig links against an old C library, so its result runs on other machines too."""
    name, files = f"quickwood{platform.suffix}", [str(path.absolute()) for path in objects]
    if not for_any_machine and has_system_linker():
        command = [*_SYSTEM_LINKER, "-o", name, *files, "-lm"]
    else:
        command = [sys.executable, "-m", "ziglang", "build-lib", "-dynamic", f"-femit-bin={name}"]
        command += ["-target", platform.zig_target, "-OReleaseFast", "-fstrip", "-lc", *files]
        if platform.suffix != ".dll":
            command.append("-fno-compiler-rt")  # Or Zig's `memset` and `log` replace the system's.
    cache = str(objects[0].absolute().with_name("zig"))
    environment = os.environ | {"ZIG_GLOBAL_CACHE_DIR": cache, "ZIG_LOCAL_CACHE_DIR": cache}
    with tempfile.TemporaryDirectory() as folder:
        result = subprocess.run(command, cwd=folder, env=environment, capture_output=True)
        if result.returncode:
            raise RuntimeError(f"Linking failed: {result.stderr.decode(errors='replace')}")
        return Path(folder, name).read_bytes()
