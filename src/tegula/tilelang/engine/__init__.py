"""Compiling a function to source text, without running it."""

from tegula.tilelang.engine.lower import CompiledArtifact, lower
from tegula.tilelang.engine.param import KernelParam

__all__ = ["CompiledArtifact", "KernelParam", "lower"]
