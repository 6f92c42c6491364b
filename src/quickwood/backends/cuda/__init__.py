"""Boosting and batch prediction on a CUDA GPU. Only the modules below import numba-cuda."""

import functools
import importlib.util


class GPUError(OSError):
    """There is no usable GPU, or its memory is too small."""


@functools.cache
def require_gpu() -> None:
    if importlib.util.find_spec("numba_cuda") is None:
        raise ImportError("The GPU needs numba-cuda: install Quickwood with its [cuda] extra")
    from numba import cuda

    if not cuda.is_available():
        reason = cuda.cuda_error() or "CUDA's compiler library, NVVM, was not found"
        raise GPUError(f"No CUDA GPU can be used: {' '.join(str(reason).split())}")
