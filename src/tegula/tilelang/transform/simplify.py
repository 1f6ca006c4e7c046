"""The one effect of TileLang's simplifier that a caller can see: tensors that nothing uses stop being parameters."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tegula import ir
from tegula.tilelang.frontend.buffers import Buffer
from tegula.tilelang.frontend.functions import Body, PrimFunc


def apply_simplify(stmt: PrimFunc, inline_let: bool = False) -> PrimFunc:
    """A function without its unused tensor parameters."""
    program = stmt.program
    used = set().union(*(ir.free_vars(kernel.body) for kernel in program.kernels))
    tensors = (param.storage for param in stmt.params[: len(program.params)] if isinstance(param, Buffer))
    unused = [tensor for tensor in tensors if tensor.base not in used]
    kept = tuple(param for param in program.params if param not in unused)
    params = tuple(param for param in stmt.params if not (isinstance(param, Buffer) and param.storage in unused))
    return PrimFunc(params, Body(replace(program, params=kept)), attrs=stmt.attrs)


def simplify_prim_func(func: Callable[..., PrimFunc]) -> Callable[..., PrimFunc]:
    """Pass what a function returns through `apply_simplify`."""

    @functools.wraps(func)
    def simplified(*args: Any, **kwargs: Any) -> PrimFunc:
        return apply_simplify(func(*args, **kwargs))

    return simplified
