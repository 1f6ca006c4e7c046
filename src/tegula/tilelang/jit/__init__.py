"""Compiling traced functions, and the decorator that does so on demand."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tegula.tilelang.frontend.functions import PrimFunc
from tegula.tilelang.jit.decorator import JITImpl, compile_together
from tegula.tilelang.jit.kernel import JITKernel

__all__ = ["JITImpl", "JITKernel", "compile", "jit", "par_compile"]


def compile(func: PrimFunc, *args: Any, **options: Any) -> JITKernel:
    """A kernel for a `@T.prim_func`. The options are those of `JITKernel`: `out_idx`, `target`, `pass_configs`, ..."""
    return JITKernel(func, *args, **options)


def par_compile(
    funcs: Iterable[PrimFunc], *args: Any, num_workers: int | None = None, ignore_error: bool = False, **options: Any
) -> list[Any]:
    """`compile` for several functions, side by side."""
    return compile_together([JITKernel(func, *args, **options) for func in funcs], num_workers, ignore_error)


def jit(func: Any = None, *, debug_root_path: Any = None, **options: Any) -> Any:
    """Mark a kernel, or a function that returns a `@T.prim_func`. The options are those of `compile`."""
    return JITImpl(func, **options) if func is not None else lambda function: JITImpl(function, **options)
