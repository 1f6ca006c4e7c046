"""Questions about the tools and the device."""

from tegula.tilelang.contrib import nvcc

__all__ = ["nvcc"]
