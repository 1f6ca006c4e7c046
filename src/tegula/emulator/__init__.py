"""Runs the CUDA that Tegula emits on the host, and checks it for races, deadlocks and stray accesses."""

from __future__ import annotations

from tegula import ir
from tegula.emulator.launch import MULTIPROCESSORS, Module, TensorMapValue, load

__all__ = ["MULTIPROCESSORS", "Module", "TensorMapValue", "build", "load", "source"]


def source(kernel: ir.Kernel, checked: bool = True) -> str:
    """A translation unit for the host's C++ compiler, of a kernel in thread-level IR."""
    from tegula.emulator.printing import host_source  # a process that finds its kernels cached prints none

    return host_source(kernel, checked)


def build(kernel: ir.Kernel, checked: bool = True) -> bytes:
    """A shared object for `load`. One that is not checked runs faster, and reports only deadlocks and assertions."""
    from tegula.emulator.printing import compile_kernel

    return compile_kernel(kernel, checked)
