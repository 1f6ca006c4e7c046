"""Operators that PyTorch has only for CUDA, or does better there, in terms of those that it has for the CPU."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch

from tegula.dropin.advice import Function

SUMMED_NARROWLY = frozenset({torch.layer_norm, torch.nn.functional.layer_norm, torch.nn.functional.cross_entropy})
"""On the CPU, their 16-bit sums or those of their gradients are rounded along the way."""


def in_float32(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call one of those so that it and its gradients round only once, as on a GPU."""
    dtype = (args[0] if args else kwargs["input"]).dtype
    if dtype not in (torch.float16, torch.bfloat16):
        return function(*args, **kwargs)

    def widened(value: Any) -> Any:
        return value.float() if isinstance(value, torch.Tensor) and value.dtype == dtype else value

    return function(*map(widened, args), **{name: widened(value) for name, value in kwargs.items()}).to(dtype)


def _with_out_dtype(name: str, operands: int) -> Function:
    """A product whose result is wider than its operands."""

    def product(*args: Any, **options: Any) -> Any:
        return getattr(torch, name)(*(operand.to(args[operands]) for operand in args[:operands]), **options)

    return product


@cache  # the operators last as long as the library
def install() -> Any:
    library = torch.library.Library("aten", "IMPL")
    for name, operands in (("mm", 2), ("bmm", 2), ("addmm", 3), ("baddbmm", 3)):
        for overload in (f"{name}.dtype", f"{name}.dtype_out"):
            if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{overload}", "CPU"):
                library.impl(overload, _with_out_dtype(name, operands), "CPU")
    return library
