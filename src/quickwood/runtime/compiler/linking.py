"""Links object files into a shared library, with the machine's C compiler or else with Zig."""

import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from quickwood.runtime.builds import Platform

_SYSTEM_LINKER = ("cc", "-shared", "-s", "-Wl,-z,defs,-z,noexecstack")
_ZIG = (sys.executable, "-m", "ziglang")

# All that a kernel may need of Windows. Naming it spares Zig minutes of compiling a C runtime.
_MATHS = "ceil exp exp2 expm1 floor fmod log log10 log1p log2 pow rint round sqrt tanh trunc"
_WINDOWS_IMPORTS = {
    "kernel32": "SwitchToThread",
    "ntdll": "__chkstk _fltused",
    "ucrtbase": f"memcpy memmove memset frexp ldexp {_MATHS} {_MATHS.replace(' ', 'f ')}f",
}


@functools.cache
def has_system_linker() -> bool:
    """Only Linux's is trusted: on macOS, `cc` may be a stub that opens an installer."""
    if sys.platform != "linux":
        return False
    try:
        with tempfile.TemporaryDirectory() as folder:
            _run([*_SYSTEM_LINKER, "-o", "empty.so", "-lm"], Path(folder))
    except (OSError, RuntimeError):
        return False
    return True


def _run(command: Sequence[str], folder: Path) -> None:
    caches = dict.fromkeys(["ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"], str(folder))
    result = subprocess.run(command, cwd=folder, env=os.environ | caches, capture_output=True)
    if result.returncode:
        output = (result.stdout + result.stderr).decode(errors="replace")
        raise RuntimeError(f"Linking failed: {output}")


def _import_libraries(folder: Path) -> list[str]:
    for name, symbols in _WINDOWS_IMPORTS.items():
        lines = [f"LIBRARY {name}.dll", "EXPORTS", *symbols.split()]
        (folder / f"{name}.def").write_text("\n".join(lines))
        _run(
            [*_ZIG, "dlltool", "-m", "i386:x86-64", "-d", f"{name}.def", "-l", f"{name}.lib"],
            folder,
        )
    return [f"{name}.lib" for name in _WINDOWS_IMPORTS]


def link(objects: Sequence[Path], platform: Platform, for_any_machine: bool) -> bytes:
    """The library. Zig links against an old C library, so its result runs on other machines too."""
    name, files = f"quickwood{platform.suffix}", list(map(str, objects))
    with tempfile.TemporaryDirectory() as folder:
        if platform.zig_target is None:
            command = [*_ZIG, "lld-link", "-dll", "-noentry", f"-out:{name}", *files]
            command += _import_libraries(Path(folder))
        elif for_any_machine or not has_system_linker():
            command = [*_ZIG, "build-lib", "-dynamic", f"-femit-bin={name}", *files]
            command += ["-target", platform.zig_target, "-OReleaseFast", "-fstrip", "-lc"]
            command.append("-fno-compiler-rt")  # Or Zig's `memset` and `log` replace the system's.
        else:
            command = [*_SYSTEM_LINKER, "-o", name, *files, "-lm"]
        _run(command, Path(folder))
        return Path(folder, name).read_bytes()
