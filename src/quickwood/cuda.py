"""The GPU's public names. See docs/gpu.md."""

from quickwood.backends.cuda import GPUError, require_gpu

__all__ = ["GPUError", "require_gpu"]
