"""Time, memory and loss. Memory is read from /proc, so this runs on Linux."""

import ctypes
import gc
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow
from numba.core import event

REPEAT_SECONDS = 0.3  # A call is repeated until this much time is spent.
_libc = ctypes.CDLL(None)


class Measured(NamedTuple):
    result: Any
    seconds: float  # The median call.
    peak_bytes: int  # Beyond what the process held before.


def _resident(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _libraries() -> set[str]:
    return set(re.findall(r"/\S+\.so\b", Path("/proc/self/maps").read_text()))


def measure(call: Callable[[], Any], budget: float = REPEAT_SECONDS) -> Measured:
    """Calls that load a shared library, or in which Numba compiles, do not count."""
    for _ in range(5):
        result = None
        gc.collect()
        # Memory that allocators keep, and would reuse or give back during the call, hides its own.
        pyarrow.default_memory_pool().release_unused()
        _libc.malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        libraries = _libraries()
        before = _resident("VmRSS")
        with event.install_recorder("numba:compiler_lock") as compiling:
            start = time.perf_counter()
            result = call()
            times = [time.perf_counter() - start]
        if not compiling.buffer and _libraries() == libraries:
            break
    else:
        raise RuntimeError("every call compiles")
    peak = _resident("VmHWM") - before
    spent = times[0]
    while spent < budget and len(times) < 2_000:
        result = None
        start = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - start)
        spent += times[-1]
    # Of two calls the first, which meets cold caches, is left out.
    return Measured(result, statistics.median_low(times), peak)


def seconds(call: Callable[[], Any]) -> float:
    return measure(call, REPEAT_SECONDS / 2).seconds


def loss(y: np.ndarray, prediction: np.ndarray, classes: int, log_loss: bool) -> float:
    """RMSE for numbers. For classes log loss or, as forests give zero probabilities, Brier."""
    prediction = np.asarray(prediction, np.float64)
    if not classes:
        return float(np.sqrt(np.mean((prediction.ravel() - y) ** 2)))
    if prediction.size == len(y):
        prediction = np.column_stack([1 - prediction, prediction])
    if not log_loss:
        return float(np.mean(np.sum((prediction - np.eye(classes)[y]) ** 2, axis=1)))
    floored = np.maximum(prediction, 1e-6)
    return float(-np.mean(np.log(floored[np.arange(len(y)), y] / floored.sum(axis=1))))
