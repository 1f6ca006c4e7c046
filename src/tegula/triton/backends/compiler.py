"""The target that `triton.compile` takes."""

from tegula.triton.device import GPUTarget

__all__ = ["GPUTarget"]
