"""Compiles every kernel of the package, on all cores."""

import functools
import importlib
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TypeVar

from quickwood.runtime.builds import Platform
from quickwood.runtime.compiler.fingerprint import functions_reached
from quickwood.runtime.compiler.linking import link
from quickwood.runtime.compiler.store import PACKAGE, object_file, own_library
from quickwood.runtime.jit import Kernel
from quickwood.runtime.libraries import GATEWAY, Export
from quickwood.runtime.signatures import declared_signatures

Result = TypeVar("Result")
_MOST_PROCESSES = 8  # Each takes some hundred megabytes.


@functools.cache
def package_exports() -> list[Export]:
    """Every signature of every kernel, and the gateway. Those with the most helpers come first."""
    exports = [GATEWAY]
    for path in sorted(PACKAGE.rglob("*.py")):
        if "\n@kernel\n" not in path.read_text(encoding="utf-8"):
            continue
        name = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
        module = importlib.import_module(name.removesuffix(".__init__"))
        for value in vars(module).values():
            if isinstance(value, Kernel) and value.function.__module__ == module.__name__:
                exports += [Export(value.function, s) for s in declared_signatures(value.function)]
    return sorted(exports, key=lambda export: -len(functions_reached(export.function)))


def _work_on(work: Callable[[Export], Result], number: int) -> Result:
    return work(package_exports()[number])


def _for_each_export(work: Callable[[Export], Result]) -> list[Result]:
    n_cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(min(n_cores or 1, _MOST_PROCESSES), context) as pool:
        return list(pool.map(functools.partial(_work_on, work), range(len(package_exports()))))


def compile_checkout() -> None:
    """Compile now what a checkout would compile on first use."""
    _for_each_export(own_library)


def _object_files(platform: Platform, export: Export) -> list[Path]:
    return [object_file(export, platform, build) for build in platform.builds]


def write_libraries(folder: Path, platform: Platform, for_any_machine: bool) -> None:
    """Write what a wheel holds: for each build, one library of all the kernels."""
    by_build = zip(*_for_each_export(functools.partial(_object_files, platform)), strict=True)
    folder.mkdir(parents=True, exist_ok=True)
    for build, objects in zip(platform.builds, by_build, strict=True):
        library = link(objects, platform, for_any_machine)
        (folder / (build.name + platform.suffix)).write_bytes(library)
