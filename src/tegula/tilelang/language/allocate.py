"""Allocating buffers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tegula import ir
from tegula.tilelang.frontend.buffers import Buffer, Variable, VectorVariable
from tegula.tilelang.frontend.dtypes import DataType
from tegula.tilelang.frontend.mistakes import KernelError
from tegula.tilelang.frontend.parameters import check_hints, global_buffer
from tegula.tilelang.frontend.trace import current
from tegula.tilelang.frontend.values import constant, index_of, is_scalar

__all__ = [
    "alloc_barrier", "alloc_buffer", "alloc_cluster_barrier", "alloc_fragment", "alloc_global", "alloc_local",
    "alloc_shared", "alloc_var", "empty",
]  # fmt: skip

_SCOPES = {
    **dict.fromkeys(("shared", "shared.dyn", "shared.barrier", "shared.cluster_barrier"), ir.Scope.SHARED),
    **dict.fromkeys(("local", "local.var"), ir.Scope.LOCAL),
    "local.fragment": ir.Scope.FRAGMENT,
}


def alloc_buffer(shape: Any, dtype: Any = "float32", scope: str = "global", **hints: Any) -> Buffer:
    """A buffer in the memory that `scope` names. Its elements start with no value."""
    trace = current()
    check_hints(hints)
    if scope == "global":
        trace.allocated.append(global_buffer(trace.label or "workspace", shape, dtype))
        return trace.allocated[-1]  # type: ignore[no-any-return]
    if scope not in _SCOPES:
        raise KernelError(f"{scope!r} is not a memory that Tegula uses", f"use one of {', '.join(_SCOPES)}")
    kind = DataType(dtype)
    what = f"the shape of a {_SCOPES[scope].value} buffer"
    extents = [constant(extent, what) for extent in (shape if isinstance(shape, Sequence) else [shape])]
    if min(extents, default=0) < 0:
        raise KernelError(f"{what} cannot be negative, and is {tuple(extents)}")
    lanes = [kind.lanes] if kind.lanes > 1 else []
    name = trace.label or _SCOPES[scope].value
    stored = [1] * len(extents) if 0 in extents else extents  # the IR has no empty buffers
    storage = trace.allocate(name, kind.element, stored + lanes, _SCOPES[scope])
    return Buffer(storage, kind, scope, tuple(map(index_of, extents)))


def alloc_shared(shape: Any, dtype: Any, scope: str = "shared.dyn") -> Buffer:
    """A buffer that all threads of the block can index."""
    return alloc_buffer(shape, dtype, scope)


def alloc_fragment(shape: Any, dtype: Any, scope: str = "local.fragment") -> Buffer:
    """A tile that is spread over the registers of the block's threads."""
    return alloc_buffer(shape, dtype, scope)


def alloc_local(shape: Any, dtype: Any, scope: str = "local") -> Buffer:
    """An array of which each thread has its own."""
    return alloc_buffer(shape, dtype, scope)


def alloc_global(shape: Any, dtype: Any, scope: str = "global") -> Buffer:
    """A workspace in global memory, which all blocks and kernels of one call share."""
    return alloc_buffer(shape, dtype, scope)


def alloc_var(dtype: Any, *args: Any, scope: str = "local.var", init: Any = None) -> Any:
    """A scalar of each thread that assignment changes. It starts as `init`, or as zero."""
    values = [arg for arg in (*args, init) if arg is not None and not isinstance(arg, str)]
    if len(values) > 1:
        raise KernelError("T.alloc_var takes one initial value")
    if others := [name for name in (*args, scope) if isinstance(name, str) and not name.startswith("local")]:
        raise KernelError(f"T.alloc_var does not support the scope {others[0]!r}", "allocate a buffer of shape (1,)")
    kind = DataType(dtype)
    buffer = alloc_buffer((), "int64" if kind == "handle" else kind, "local.var")
    variable = VectorVariable(buffer, ()) if kind.lanes > 1 else Variable(buffer, ())
    variable.assign(values[0] if values else 0)
    return variable


def _barriers(arrive_count: Any, scope: str) -> Buffer:
    given = arrive_count if isinstance(arrive_count, Sequence) else [arrive_count]
    counts = tuple(constant(count, "a barrier's count") for count in given)
    buffer = alloc_buffer(len(counts), "uint64", scope)
    if not all(0 < count < 1 << 20 for count in counts):
        raise KernelError(f"a barrier awaits from 1 to {(1 << 20) - 1} arrivals, not {arrive_count}")
    current().open_kernel("T.alloc_barrier").prologue.append(ir.InitBarriers(buffer.storage, counts, loc=current().loc))
    return buffer


def alloc_barrier(arrive_count: Any) -> Buffer:
    """A barrier in shared memory that awaits so many arrivals in each phase, or one for each count in a list."""
    return _barriers(arrive_count, "shared.barrier")


def alloc_cluster_barrier(arrive_count: Any) -> Buffer:
    """As `alloc_barrier`, for barriers at which other blocks of the cluster arrive."""
    return _barriers(arrive_count, "shared.cluster_barrier")


def empty(*shape: Any, dtype: Any = "float32") -> Buffer:
    """A tensor that each call allocates, for the function to return."""
    if len(shape) == 2 and not is_scalar(shape[1]):
        return alloc_global(*shape)
    return alloc_global(shape[0] if len(shape) == 1 else shape, dtype)
