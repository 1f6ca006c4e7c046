"""What is particular to NVIDIA GPUs."""

from tegula.tilelang import language

__all__ = ["language"]
