"""Launching kernels, and moving arrays to and from the GPU."""

import math
import threading
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numba import cuda
from numba.cuda.core import config
from numba.cuda.cudadrv.driver import CudaAPIError
from numpy.typing import DTypeLike

from quickwood.backends.cuda import GPUError
from quickwood.backends.cuda.rebinding import for_simulator, rebound
from quickwood.runtime.arrays import Array

DeviceArray: TypeAlias = Any

# The simulator starts a real thread for each of a block's. Its sizes are also small so that
# small tables span several blocks, passes and tiles.
IS_SIMULATED = bool(config.ENABLE_CUDASIM)
THREADS = 8 if IS_SIMULATED else 256

_launching = threading.Lock()


class DeviceKernel:
    """A decorator for CUDA kernels, which may call any `@inline` or `@subroutine` helper with
    scalars, C-contiguous arrays and named tuples. Launch one as `kernel(n_blocks, *arguments)`."""

    def __init__(self, function: Callable[..., None]) -> None:
        if IS_SIMULATED:
            self.dispatcher = cuda.jit(rebound(function, for_simulator))
        else:
            from quickwood.backends.cuda.compiler import for_device

            self.dispatcher = cuda.jit(rebound(function, for_device), lto=False)

    def __call__(self, n_blocks: int, *arguments: Any, n_threads: int = THREADS) -> None:
        with _launching:
            warns, config.CUDA_LOW_OCCUPANCY_WARNINGS = config.CUDA_LOW_OCCUPANCY_WARNINGS, 0
            try:
                if n_blocks > 0:
                    self.dispatcher[n_blocks, n_threads](*arguments)
            finally:
                config.CUDA_LOW_OCCUPANCY_WARNINGS = warns


def blocks_for(n_threads: int) -> int:
    return -(-n_threads // THREADS)


def allocate(shape: int | tuple[int, ...], dtype: DTypeLike) -> DeviceArray:
    try:
        return cuda.device_array(shape, dtype)
    except CudaAPIError as error:
        if "OUT_OF_MEMORY" not in str(error):
            raise
        wanted = math.ceil(np.prod(shape) * np.dtype(dtype).itemsize / 2**20)
        free, total = (size / 2**20 for size in cuda.current_context().get_memory_info())
        raise GPUError(
            f"The GPU has too little memory: the next array needs {wanted:,} MiB, and "
            f"{free:,.0f} of {total:,.0f} MiB are free. Use fewer rows or columns, or the CPU"
        ) from None


def upload(value: Any) -> Any:
    """An array as a flat one on the device, or a named tuple with all its arrays so."""
    if isinstance(value, tuple):
        return type(value)(*map(upload, value))
    if not isinstance(value, np.ndarray):
        return value
    return _filled(allocate(value.size, value.dtype), value)


def download(array: DeviceArray) -> Array:
    return array.copy_to_host()


def _filled(target: DeviceArray, values: Array) -> DeviceArray:
    if values.size:
        target.copy_to_device(values.ravel())
    return target


class Buffers:
    """Device arrays by name that are used again and again, as allocating one stalls the GPU."""

    def __init__(self) -> None:
        self._arrays: dict[str, DeviceArray] = {}

    def take(self, name: str, size: int, dtype: DTypeLike) -> DeviceArray:
        if size == 0:
            return allocate(0, dtype)
        if name not in self._arrays or self._arrays[name].size < size:
            self._arrays[name] = allocate(2 * size, dtype)
        return self._arrays[name][:size]

    def send(self, name: str, values: Array) -> DeviceArray:
        return _filled(self.take(name, values.size, values.dtype), values)
