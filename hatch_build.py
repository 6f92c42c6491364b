"""Compiles the kernels into a wheel, or gives an editable install the tools to compile them.

A wheel is for this machine, or for any machine of the platform that `QUICKWOOD_PLATFORM` names.
"""

import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SOURCES = str(Path(__file__).parent / "src")
sys.path.insert(0, SOURCES)

from quickwood.runtime.builds import PLATFORMS, this_platform  # noqa: E402
from quickwood.runtime.compiler.linking import has_system_linker  # noqa: E402

ZIG = "ziglang>=0.17,<0.18"
PLATFORM = os.environ.get("QUICKWOOD_PLATFORM")


def _wheel_tag() -> str:
    if PLATFORM or not has_system_linker():
        return (PLATFORMS[PLATFORM] if PLATFORM else this_platform()).wheel_tag
    return sysconfig.get_platform().replace("-", "_")  # It needs this machine's C library.


def _compile(libraries: Path, scratch: Path) -> None:
    environment = {"QUICKWOOD_KERNELS": str(scratch), **os.environ, "QUICKWOOD_CHECK_BOUNDS": ""}
    # pip keeps the build's dependencies on this path too.
    environment["PYTHONPATH"] = os.pathsep.join([SOURCES, os.environ.get("PYTHONPATH", SOURCES)])
    command = [sys.executable, "-m", "quickwood.runtime.compiler", "--libraries", str(libraries)]
    command += ["--platform", PLATFORM] if PLATFORM else []
    # pip drops SOURCES from that path if an editable install has it, but not the working folder.
    subprocess.run(command, cwd=SOURCES, env=environment, check=True)


class KernelHook(BuildHookInterface):
    def dependencies(self) -> list[str]:
        return [ZIG] if PLATFORM or not has_system_linker() else []

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._folder = tempfile.TemporaryDirectory()
        if version == "editable":
            numba = [line for line in self.metadata.build.requires if line.startswith("numba")]
            build_data["dependencies"] += numba + self.dependencies()
            return
        libraries = Path(self._folder.name, "lib")
        _compile(libraries, scratch=Path(self._folder.name, "objects"))
        build_data["force_include"][str(libraries)] = "quickwood/runtime/lib"
        build_data["pure_python"], build_data["tag"] = False, f"py3-none-{_wheel_tag()}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._folder.cleanup()
