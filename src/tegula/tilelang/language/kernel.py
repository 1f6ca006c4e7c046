"""Launching a kernel, and where a thread is within it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from math import prod
from pathlib import Path
from typing import Any

from tegula import ir
from tegula.hardware.devices import WARP, WARPGROUP
from tegula.ir.simplify import simplify
from tegula.tilelang.frontend import clusters, kernels
from tegula.tilelang.frontend.control import ThreadBinding
from tegula.tilelang.frontend.loops import UNNAMED
from tegula.tilelang.frontend.mistakes import KernelError
from tegula.tilelang.frontend.parameters import to_ir
from tegula.tilelang.frontend.trace import OpenKernel, current
from tegula.tilelang.frontend.values import PrimExpr, constant, index_of, plain, wrap

__all__ = [
    "CUDASourceCodeKernel", "ClusterKernel", "Kernel", "KernelLaunchFrame", "WarpSpecialize", "get_block_binding",
    "get_block_bindings", "get_block_extent", "get_block_extents", "get_lane_idx", "get_num_threads",
    "get_thread_binding", "get_thread_bindings", "get_thread_extent", "get_thread_extents", "get_warp_group_idx",
    "get_warp_idx", "get_warp_idx_sync", "import_source", "launch_thread", "thread_binding", "ws",
]  # fmt: skip


def _counts(value: Any, what: str) -> list[int]:
    return [constant(count, what) for count in (value if isinstance(value, Sequence) else [value])]


@contextmanager
def _launch(blocks: Sequence[Any], threads: Any, prelude: str | None, cluster: Sequence[int]) -> Iterator[Any]:
    shape = _counts(128 if threads is None else threads, "the number of threads")
    with kernels.launch(list(map(index_of, blocks)), shape) as kernel:
        kernel.cluster_shape = [*cluster, 1, 1][:3]
        import_source(prelude)
        ids = [wrap(var) for var in kernel.block_ids[: len(blocks)]]
        yield ids[0] if len(ids) == 1 else ids


def Kernel(
    *blocks: Any, threads: Any = None, prelude: str | None = None, cluster_dims: Any = 1, is_cpu: bool = False
) -> AbstractContextManager[Any]:
    """Launch a grid of blocks of `threads` threads (128 unless given). `as` binds the block's indices.

    `prelude` is C++ for `T.call_extern`.
    """
    current()
    cluster = _counts(cluster_dims or 1, "the size of a cluster")
    if len(cluster) > 3 or min(cluster) < 1:
        raise KernelError(f"cluster_dims must be one to three positive numbers, not {tuple(cluster)}")
    return _launch(blocks, 1 if is_cpu else threads, prelude, cluster)


ClusterKernel = Kernel


def import_source(source: str | None = None) -> None:
    """Add C++ for `T.call_extern` to call."""
    if source and source not in current().sources:
        current().sources.append(source)


def CUDASourceCodeKernel(
    *blocks: Any, source_code_or_path: str | os.PathLike[str], entry_name: str = "main_kernel", **launch: Any
) -> None:
    """Launch a `__global__` function, from text or a file, with the options of `Kernel`.

    It is passed the function's parameters in order, and then the symbols of their shapes and strides.
    """
    source = os.fspath(source_code_or_path)
    source = source if "__global__" in source else Path(source).expanduser().read_text(encoding="utf-8")
    source = re.sub(r"__launch_bounds__\s*\([^)]*\)", "", source)
    entries = re.findall(r"__global__\s+void\s+(\w+)", source)
    if entry_name not in entries:
        raise KernelError(f"the source has no kernel {entry_name}", f"set entry_name to one of: {', '.join(entries)}")
    params = [to_ir(param) for param in current().params.values()]
    tensors = [param for param in params if isinstance(param, ir.Buffer)]
    sizes = (size for tensor in tensors for size in (*tensor.shape, *tensor.strides))
    symbols = [node for node in ir.nodes(*sizes) if isinstance(node, ir.Var) and node not in params]
    arguments = [param.at(*[0] * len(param.shape)) if isinstance(param, ir.Buffer) else param for param in params]
    with Kernel(*blocks, **launch):
        import_source(source.replace("__global__", "__device__"))
        current().emit(ir.Extern(entry_name, (*arguments, *symbols)))


def _kernel() -> OpenKernel:
    return current().open_kernel("the index of a thread or a block")


def _thread_index(kernel: OpenKernel, dim: int) -> ir.Expr:
    return simplify(kernel.thread // prod(kernel.thread_shape[:dim]) % kernel.thread_shape[dim])


def get_thread_binding(dim: int = 0) -> PrimExpr:
    """The thread's index along one dimension of the block."""
    return wrap(_thread_index(_kernel(), dim))


def get_thread_bindings() -> list[PrimExpr]:
    """The thread's index along all three dimensions of the block."""
    return [get_thread_binding(dim) for dim in range(3)]


def get_thread_extent(dim: int = 0) -> int:
    """The block's size along one dimension."""
    return _kernel().thread_shape[dim]


def get_thread_extents() -> list[int]:
    """The block's size along all three dimensions."""
    return list(_kernel().thread_shape)


def get_num_threads() -> int:
    """How many threads a block has."""
    return prod(_kernel().thread_shape)


def get_block_binding(dim: int = 0) -> PrimExpr:
    """The block's index along one dimension of the grid."""
    return wrap(_kernel().block_ids[dim])


def get_block_bindings() -> list[PrimExpr]:
    """The block's index along all three dimensions of the grid."""
    return [get_block_binding(dim) for dim in range(3)]


def get_block_extent(dim: int = 0) -> Any:
    """The grid's size along one dimension."""
    return plain(_kernel().grid[dim])


def get_block_extents() -> list[Any]:
    """The grid's size along all three dimensions."""
    return [get_block_extent(dim) for dim in range(3)]


def get_lane_idx(warp_size: Any = None) -> PrimExpr:
    """The thread's number within its warp."""
    return wrap(_kernel().thread % index_of(warp_size or WARP))


def get_warp_idx(warp_size: Any = None) -> PrimExpr:
    """The number of the thread's warp within the block."""
    return wrap(_kernel().thread // index_of(warp_size or WARP))


get_warp_idx_sync = get_warp_idx


def get_warp_group_idx(warp_size: Any = None, warps_per_group: Any = None) -> PrimExpr:
    """The number of the thread's group of four warps within the block."""
    return wrap(get_warp_idx(warp_size).expr // index_of(warps_per_group or WARPGROUP // WARP))


class KernelLaunchFrame:
    """The kernel being built, for code that asks it rather than `T`."""

    get_thread_binding = staticmethod(get_thread_binding)
    get_thread_bindings = staticmethod(get_thread_bindings)
    get_thread_extent = staticmethod(get_thread_extent)
    get_thread_extents = staticmethod(get_thread_extents)
    get_num_threads = staticmethod(get_num_threads)
    get_block_binding = staticmethod(get_block_binding)
    get_block_bindings = staticmethod(get_block_bindings)
    get_block_extent = staticmethod(get_block_extent)
    get_block_extents = staticmethod(get_block_extents)

    @classmethod
    def Current(cls) -> KernelLaunchFrame | None:
        """The open kernel, if there is one."""
        return cls() if current().kernel else None


@contextmanager
def WarpSpecialize(*warp_group_idx: Any) -> Iterator[None]:
    """Only the given groups of 128 threads run the body, and share its tile ops among them."""
    trace, threads = current(), get_num_threads()
    trace.collective("T.ws")
    groups = sorted({constant(group, "the number of a warp group") for group in warp_group_idx})
    if not groups or groups[0] < 0 or groups[-1] * WARPGROUP >= threads:
        raise KernelError(f"a block of {threads} threads has no warp groups {groups}", "raise `threads`")
    if groups[-1] - groups[0] >= len(groups):
        raise KernelError(f"the warp groups of T.ws must be neighbours, unlike {groups}", "use one T.ws for each")
    first = groups[0] * WARPGROUP
    with trace.threads(first, min(len(groups) * WARPGROUP, threads - first)), trace.nest("threads"):
        yield


ws = WarpSpecialize


@contextmanager
def _implied_kernel() -> Iterator[None]:
    """A kernel whose grid and block are given by the `T.thread_binding` loops inside it."""
    trace = current()
    with kernels.launch([], [1]) as kernel:
        threads = kernel.bound_threads = {}
        with trace.block() as body:
            yield
        kernel.thread = ir.index_var("thread", prod(kernel.thread_shape))
        trace.emit(*ir.substitute_in(tuple(body), {var: _thread_index(kernel, dim) for var, dim in threads.items()}))


@contextmanager
def _bound(start: ir.Expr, extent: ir.Expr, thread: str) -> Iterator[PrimExpr]:
    trace = current()
    level, _, axis = thread.partition(".")
    if level not in ("threadIdx", "blockIdx") or axis not in ("x", "y", "z"):
        raise KernelError(f"cannot bind a loop to {thread!r}", "use threadIdx or blockIdx, with .x, .y or .z")
    dim = "xyz".index(axis)
    with ExitStack() as stack:
        if trace.kernel is None:
            stack.enter_context(_implied_kernel())
        kernel = _kernel()
        index: ir.Expr
        if kernel.bound_threads is None:
            index = _thread_index(kernel, dim) if level == "threadIdx" else kernel.block_ids[dim]
            stack.enter_context(trace.when(simplify(index < extent)))
        elif level == "blockIdx":
            kernel.grid[dim], index = extent, clusters.block_id(extent)
            kernel.block_ids[dim] = index
        else:
            kernel.thread_shape[dim] = max(kernel.thread_shape[dim], constant(extent, "the number of threads"))
            index = ir.index_var(UNNAMED, extent)
            kernel.bound_threads[index] = dim
            stack.enter_context(trace.when(index < extent))
        stack.enter_context(trace.nest("threads"))
        yield wrap(start + index)


def thread_binding(start: Any, stop: Any = None, thread: str = "", *, annotations: Any = None) -> ThreadBinding:
    """A loop whose trips are the threads or the blocks along an axis such as "threadIdx.x"."""
    if isinstance(stop, str):
        stop, thread = None, stop
    first, last = map(index_of, (0, start) if stop is None else (start, stop))
    return ThreadBinding(_bound(first, simplify(last - first), thread))


def launch_thread(thread: str, extent: Any) -> ThreadBinding:
    """`thread_binding`, with the axis first."""
    return thread_binding(extent, thread)
