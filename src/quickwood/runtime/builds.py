"""The platforms and CPUs that kernels are compiled for, and which of them this machine is."""

import functools
import os
import sys
from typing import NamedTuple

CHECKS_BOUNDS = os.environ.get("QUICKWOOD_CHECK_BOUNDS") == "1"


class Build(NamedTuple):
    name: str
    cpu: str  # As LLVM calls it.
    needs: tuple[str, ...] = ()  # Features, as NumPy calls them.


class Platform(NamedTuple):
    name: str
    triple: str  # For LLVM.
    zig_target: str | None  # Windows is linked another way.
    wheel_tag: str
    suffix: str
    builds: tuple[Build, ...]  # The fastest last.


_X86 = (
    Build("baseline", "x86-64-v2", ("SSE42", "POPCNT")),
    Build("avx2", "x86-64-v3", ("AVX2", "FMA3")),
    Build("avx512", "x86-64-v4", ("AVX512F", "AVX512CD", "AVX512VL", "AVX512BW", "AVX512DQ")),
)
PLATFORMS = {
    platform.name: platform
    for platform in (
        Platform("linux-x86_64", "x86_64-unknown-linux-gnu", "x86_64-linux-gnu.2.17",
                 "manylinux_2_17_x86_64", ".so", _X86),
        Platform("linux-aarch64", "aarch64-unknown-linux-gnu", "aarch64-linux-gnu.2.17",
                 "manylinux_2_17_aarch64", ".so", (Build("baseline", "generic"),)),
        Platform("darwin-arm64", "arm64-apple-macosx11.0.0", "aarch64-macos.11.0",
                 "macosx_11_0_arm64", ".dylib", (Build("baseline", "apple-m1"),)),
        Platform("win-amd64", "x86_64-pc-windows-msvc", None, "win_amd64", ".dll", _X86),
    )
}  # fmt: skip


@functools.cache
def this_platform() -> Platform:
    if sys.platform == "win32":
        name = "win-amd64" if "AMD64" in sys.version else "win-other"
    else:
        name = f"{sys.platform}-{os.uname().machine}"
    if name not in PLATFORMS or sys.maxsize < 2**32:
        raise ImportError(f"Quickwood needs a 64-bit Python on {', '.join(PLATFORMS)}, not {name}")
    return PLATFORMS[name]


@functools.cache
def chosen_build() -> Build:
    """The fastest build that this CPU runs, or the one that `QUICKWOOD_BUILD` names."""
    from numpy._core._multiarray_umath import __cpu_features__ as features

    builds = this_platform().builds
    usable = {build.name: build for build in builds if all(map(features.get, build.needs))}
    if not usable:
        raise ImportError(f"Quickwood needs a CPU with {' and '.join(builds[0].needs)}")
    name = os.environ.get("QUICKWOOD_BUILD") or list(usable)[-1]
    if name not in usable:
        raise ValueError(f"QUICKWOOD_BUILD is {name!r}, but this CPU runs only {', '.join(usable)}")
    return usable[name]
