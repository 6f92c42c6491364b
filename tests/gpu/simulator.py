"""A stand-in for CUDA's driver, under the real numba-cuda, with two small GPUs.

Host memory stands for theirs. A kernel is compiled for the CPU from the same source, and runs on a
real thread for each of the GPU's, with its barriers, shared memory and atomics.
"""

import collections
import ctypes
import functools
import logging
import threading
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.cuda.cudadrv import driver as numba_driver

from quickwood.backends.cuda import device, instructions, threads  # noqa: F401
from quickwood.backends.cuda.rebinding import rebound
from quickwood.runtime.compiler.lowering import native
from quickwood.runtime.helpers import HELPERS, operation
from quickwood.runtime.jit import inline, kernel
from quickwood.runtime.machine import atomic_load, prefetch, yield_core

binding, LIBC = numba_driver.binding, ctypes.CDLL(None)
MEMORY_BYTES = 1 << 32
_BARRIER_BYTES = 64

# Small, so that small tables span several warps and blocks. Tests may change them.
SIZES = SimpleNamespace(warp_size=4, block_size=8, runs_kernels=True)
CALLS = collections.Counter()
LAUNCHED = set()  # Each kernel, with the outline of its arguments and its block size.
_allocations, _stacks, _kernels, _one_at_a_time = {}, threading.local(), [], threading.Lock()


class SimulatedThread(NamedTuple):
    number: int
    lane: int
    warp: int
    block: int
    warp_size: int
    block_size: int
    n_blocks: int
    shared: np.ndarray
    exchange: np.ndarray  # A word for each lane of the warp.
    wait: int  # The addresses of pthread_barrier_wait and its barriers.
    warp_barrier: int
    block_barrier: int


@operation
def call_c(function, argument):
    """Call the C function at an address."""


@native(call_c)
def _call_c(function, argument):
    def emit(context, builder, address, value):
        kind = ir.FunctionType(ir.IntType(32), [value.type])
        builder.call(builder.inttoptr(address, kind.as_pointer()), [value])

    return types.none, emit


@inline
def sync_warp(thread):
    call_c(thread.wait, thread.warp_barrier)


@inline
def sync_block(thread):
    call_c(thread.wait, thread.block_barrier)


@inline
def fence():
    """The barriers' own locks order memory."""


@inline
def from_lane(thread, value, lane):
    thread.exchange[thread.lane] = value
    sync_warp(thread)
    found = thread.exchange[lane]
    sync_warp(thread)
    return found


@inline
def lanes_where(thread, condition):
    thread.exchange[thread.lane], bits = condition, 0
    sync_warp(thread)
    for lane in range(thread.warp_size):
        bits |= thread.exchange[lane] << lane
    sync_warp(thread)
    return bits


@inline
def poll(span, index):
    yield_core()
    return atomic_load(span, index)


@inline
def preload(span, index):
    prefetch(span, index)


@inline
def afresh(thread):
    return thread


_SUBSTITUTES = {
    getattr(threads, own.__name__): own
    for own in (sync_warp, sync_block, fence, from_lane, lanes_where, poll, preload, afresh)
}


@functools.cache
def _for_cpu(helper):
    if helper in _SUBSTITUTES:
        return _SUBSTITUTES[helper]
    is_for_gpu = helper in HELPERS and helper.__module__.startswith("quickwood.backends.cuda")
    return inline(rebound(helper, _for_cpu)) if is_for_gpu else helper


@functools.cache
def _compiled(function):
    return kernel(rebound(function, _for_cpu))


def _current():
    return vars(_stacks).setdefault("contexts", [])


def gpu_of(address):
    for start, (memory, gpu) in list(_allocations.items()):
        if start <= address < start + len(memory):
            return gpu
    raise numba_driver.CudaAPIError(1, "CUDA_ERROR_INVALID_VALUE")


def _host_array(address, size, dtype):
    if size == 0:
        return np.zeros(0, dtype)
    assert gpu_of(address) == _current()[-1] - 1, "This memory is another GPU's"
    return np.frombuffer((ctypes.c_char * (size * dtype.itemsize)).from_address(address), dtype)


def _unpacked(outline, words):
    if isinstance(outline, tuple):
        return getattr(outline, "_make", tuple)([_unpacked(part, words) for part in outline])
    if isinstance(outline, np.dtype):
        return _host_array(next(words), next(words), outline)
    word = np.int64(next(words))
    return {"bool": bool(word), "int": int(word), "float": float(word.view(np.float64))}[outline]


def _words_at(addresses):
    while True:
        yield ctypes.c_int64.from_address(ctypes.c_int64.from_address(addresses).value).value
        addresses += 8


def _block_of_threads(block, n_blocks, shared_bytes):
    warp_size, size = SIZES.warp_size, SIZES.block_size
    shared = np.full(shared_bytes // 8, 0x3333333333333333)
    # The barriers lie behind the words that lanes exchange, which keep them alive.
    words = np.zeros(size + (size // warp_size + 1) * _BARRIER_BYTES // 8, np.int64)
    barriers = range(words[size:].ctypes.data, words.ctypes.data + words.nbytes, _BARRIER_BYTES)
    for address in barriers:
        count = size if address == barriers[-1] else warp_size
        LIBC.pthread_barrier_init(ctypes.c_void_p(address), None, count)
    wait = ctypes.cast(LIBC.pthread_barrier_wait, ctypes.c_void_p).value
    for number in range(size):
        warp, lane = divmod(number, warp_size)
        yield SimulatedThread(
            number, lane, warp, block, warp_size, size, n_blocks, shared,
            words[warp * warp_size :], wait, barriers[warp], barriers[-1],
        )  # fmt: skip


def _launch(handle, n_blocks, _y, _z, _size, _height, _depth, shared_bytes, _stream, addresses, *_):
    CALLS["launch"] += 1
    function, outline, gpu = _kernels[handle]
    assert gpu == _current()[-1] - 1, "This kernel was loaded on another GPU"
    if not SIZES.runs_kernels:
        return
    arguments, compiled = _unpacked(outline, _words_at(addresses)), _compiled(function)
    errors = []

    def run(thread):
        try:
            compiled(thread, *arguments)
        except Exception as error:
            errors.append(error)

    grid = [one for i in range(n_blocks) for one in _block_of_threads(i, n_blocks, shared_bytes)]
    workers = [threading.Thread(target=run, args=[thread], daemon=True) for thread in grid]
    with _one_at_a_time:
        for worker in workers:
            worker.start()
        for worker in workers:
            while worker.is_alive() and not errors:
                worker.join(0.1)
    if errors:
        raise errors[0]


def _machine_code(function, outline, block_size, capability):
    LAUNCHED.add((function, outline, block_size))
    _kernels.append((function, outline, _current()[-1] - 1))
    return len(_kernels) - 1


def _allocate(n_bytes):
    if n_bytes > MEMORY_BYTES:
        raise numba_driver.CudaAPIError(
            binding.CUresult.CUDA_ERROR_OUT_OF_MEMORY, "CUDA_ERROR_OUT_OF_MEMORY"
        )
    memory = np.full(n_bytes, 0x33, np.uint8)
    _allocations[memory.ctypes.data] = memory, _current()[-1] - 1
    return binding.CUdeviceptr(memory.ctypes.data)


def _copy(name, target, source, n_bytes):
    CALLS[name] += 1
    ctypes.memmove(int(target), int(source), n_bytes)


class _Device:
    compute_capability = (9, 0)
    MULTIPROCESSOR_COUNT = 2
    MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 64 << 10

    def __init__(self, number):
        self.id = number
        self.primary_context = numba_driver.Context(self, number + 1)

    def get_primary_context(self):
        return self.primary_context


def install():
    """For the rest of this process."""
    driver = numba_driver.driver
    driver.is_initialized, driver.initialization_error = True, None
    numba_driver._logger = logging.getLogger(__name__)
    devices = [_Device(0), _Device(1)]
    vars(driver).update(
        get_device=devices.__getitem__,
        get_device_count=devices.__len__,
        cuDriverGetVersion=lambda: 13000,
        cuCtxGetCurrent=lambda: (_current() or [0])[-1],
        cuCtxGetDevice=lambda: _current()[-1] - 1,
        cuCtxPushCurrent=lambda handle: _current().append(handle),
        cuCtxPopCurrent=lambda: _current().pop(),
        cuMemAlloc=_allocate,
        cuMemFree=lambda address: _allocations.pop(int(address)),
        cuMemGetInfo=lambda: (MEMORY_BYTES, MEMORY_BYTES),
        cuMemsetD8=ctypes.memset,
        cuMemcpyHtoD=functools.partial(_copy, "upload"),
        cuMemcpyDtoH=functools.partial(_copy, "download"),
        cuPointerGetAttribute=lambda _, address: gpu_of(address),
        cuModuleLoadData=lambda handle: handle,
        cuModuleGetFunction=lambda handle, _: handle,
        cuFuncSetAttribute=lambda *_: None,
        cuLaunchKernel=_launch,
        cuLaunchCooperativeKernel=_launch,
    )
    device.machine_code = _machine_code
