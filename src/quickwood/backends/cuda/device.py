"""GPUs, arrays on them, and launching kernels."""

import contextlib
import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
from cuda.bindings import driver as binding
from numba import cuda
from numba.cuda.cudadrv.driver import CudaAPIError, driver
from numpy.typing import DTypeLike

from quickwood.backends.cuda import GPUError
from quickwood.backends.cuda.cache import machine_code
from quickwood.backends.cuda.threads import SCRATCH_WORDS
from quickwood.runtime.arrays import Array

# A `DeviceSpan`. Named tuples hold one where their kernels see an array.
DeviceArray: TypeAlias = Any

SCRATCH_BYTES = 8 * SCRATCH_WORDS
_MOST_SHARED_BYTES = 97 << 10  # Enough for 256 bins. What a block leaves serves as cache.
_BLOCK_SIZE = 256
_BLOCKS_A_PROCESSOR = 8
_LOADING = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Gpu:
    number: int
    capability: tuple[int, int]
    n_processors: int
    shared_bytes: int  # The most that one block may have.

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Make it the calling thread's GPU, which all that follows in this file uses."""
        with cuda.gpus[self.number]:
            yield


@functools.cache
def _numbered_gpu(number: int) -> Gpu:
    device = cuda.gpus[number]
    shared_bytes = min(device.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, _MOST_SHARED_BYTES)
    return Gpu(number, device.compute_capability, device.MULTIPROCESSOR_COUNT, shared_bytes)


def current_gpu() -> Gpu:
    return _numbered_gpu(int(cuda.current_context().device.id))


def gpu_holding(address: int) -> Gpu:
    cuda.current_context()  # Starts the driver.
    try:
        ordinal = binding.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        return _numbered_gpu(int(driver.cuPointerGetAttribute(ordinal, address)))
    except CudaAPIError:
        raise ValueError("X has a __cuda_array_interface__, but no GPU holds its memory") from None


@dataclasses.dataclass(frozen=True)
class DeviceSpan:
    """A flat array on a GPU. Kernels see it as a span."""

    address: int
    size: int
    dtype: np.dtype[Any]
    owner: object  # Keeps the memory alive.

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def part(self, first_byte: int, size: int, dtype: DTypeLike) -> DeviceArray:
        return DeviceSpan(self.address + first_byte, size, np.dtype(dtype), self.owner)


def allocate(size: int, dtype: DTypeLike) -> DeviceArray:
    n_bytes = int(size) * np.dtype(dtype).itemsize
    if n_bytes == 0:
        return DeviceSpan(0, 0, np.dtype(dtype), None)
    context = cuda.current_context()
    try:
        memory = context.memalloc(n_bytes)
    except CudaAPIError as error:
        if "OUT_OF_MEMORY" not in str(error):
            raise
        free, total = (count / 2**20 for count in context.get_memory_info())
        raise GPUError(
            f"The GPU has too little memory: the next array needs {math.ceil(n_bytes / 2**20):,} "
            f"MiB, and {free:,.0f} of {total:,.0f} MiB are free. Use fewer rows or columns, or "
            "the CPU"
        ) from None
    return DeviceSpan(int(memory.device_pointer_value), int(size), np.dtype(dtype), memory)


def clear(array: DeviceArray) -> DeviceArray:
    if array.size:
        driver.cuMemsetD8(array.address, 0, array.nbytes)
    return array


def zeros(size: int, dtype: DTypeLike) -> DeviceArray:
    return clear(allocate(size, dtype))


def copy_to(target: DeviceArray, values: Array) -> DeviceArray:
    """Fill the front of `target` with the values in C order, and return that part."""
    values = np.ascontiguousarray(values)
    if values.size:
        driver.cuMemcpyHtoD(target.address, values.ctypes.data, values.nbytes)
    return target.part(0, values.size, values.dtype)


def upload(value: Any) -> Any:
    """An array as a flat one on the GPU, or a named tuple with all its arrays so."""
    if isinstance(value, tuple):
        return type(value)(*map(upload, value))
    if not isinstance(value, np.ndarray):
        return value
    return copy_to(allocate(value.size, value.dtype), value)


def download(array: DeviceArray) -> Array:
    """It waits for the kernels that were launched before."""
    values = np.empty(array.size, array.dtype)
    if array.size:
        driver.cuMemcpyDtoH(values.ctypes.data, array.address, array.nbytes)
    return values


def outline_of(value: Any) -> Any:
    """What a kernel is compiled for: an array's dtype, a scalar's name, or a tuple of outlines."""
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(outline_of, value))
    if isinstance(value, DeviceSpan):
        return value.dtype
    return {"b": "bool", "i": "int", "f": "float"}[np.asarray(value).dtype.kind]


def _words_of(value: Any) -> list[int]:
    """A word for each parameter of the compiled kernel."""
    if isinstance(value, tuple):
        return [word for member in value for word in _words_of(member)]
    if isinstance(value, DeviceSpan):
        return [value.address, value.size]
    return [int(np.float64(value).view(np.int64) if outline_of(value) == "float" else value)]


@functools.cache
def _loaded(gpu: Gpu, function: Callable[..., None], outline: Any, block_size: int) -> Any:
    module = driver.cuModuleLoadData(machine_code(function, outline, block_size, gpu.capability))
    handle = driver.cuModuleGetFunction(module, function.__name__.encode())
    most_shared = binding.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    driver.cuFuncSetAttribute(handle, most_shared, gpu.shared_bytes)
    return handle


class Launch:
    """A kernel on the current GPU with its arguments packed, to be launched again and again.

    The kernel is a helper that takes a `Thread`, and then scalars, arrays on the GPU and named
    tuples of those. All its blocks run at once, so they may wait for each other.
    """

    def __init__(
        self, function: Callable[..., None], *arguments: Any, n_blocks: int, block_size: int,
        shared_bytes: int = SCRATCH_BYTES,
    ) -> None:  # fmt: skip
        with _LOADING:
            handle = _loaded(current_gpu(), function, outline_of(arguments), block_size)
        self._arguments = arguments  # They own the memory.
        self._words = np.array(_words_of(arguments), np.int64)
        self._addresses = self._words.ctypes.data + 8 * np.arange(len(self._words))
        sizes = n_blocks, 1, 1, block_size, 1, 1, shared_bytes
        self._call = handle, *sizes, 0, self._addresses.ctypes.data

    def __call__(self, *last: int) -> None:
        """`last` replace the last arguments, which are integers."""
        self._words[len(self._words) - len(last) :] = last
        driver.cuLaunchCooperativeKernel(*self._call)

    def independently(self) -> None:
        """Launch blocks that never wait for each other, and so may be any number."""
        driver.cuLaunchKernel(*self._call, 0)


def for_each_row(function: Callable[..., None], n_rows: int, *arguments: Any) -> None:
    """Launch a kernel once, whose threads share out so many rows."""
    n_blocks = min(1 + n_rows // _BLOCK_SIZE, _BLOCKS_A_PROCESSOR * current_gpu().n_processors)
    Launch(function, *arguments, n_blocks=n_blocks, block_size=_BLOCK_SIZE).independently()
