"""Compiling a function to source text, without running it, and hooks on that text."""

from tegula.tilelang.engine.callback import register_c_postproc, register_cuda_postproc, register_hip_postproc
from tegula.tilelang.engine.lower import CompiledArtifact, lower
from tegula.tilelang.engine.param import KernelParam

__all__ = [
    "CompiledArtifact", "KernelParam", "lower", "register_c_postproc", "register_cuda_postproc",
    "register_hip_postproc",
]  # fmt: skip
