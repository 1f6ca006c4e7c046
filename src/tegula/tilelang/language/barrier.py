"""Barriers, fences and the waits for asynchronous copies."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tegula import ir
from tegula.tilelang.frontend.buffers import address_of, neighbours
from tegula.tilelang.frontend.clusters import rank_in
from tegula.tilelang.frontend.control import select
from tegula.tilelang.frontend.mistakes import KernelError
from tegula.tilelang.frontend.trace import current
from tegula.tilelang.frontend.values import PrimExpr, constant, expr_of, truth, wrap
from tegula.tilelang.language.kernel import get_num_threads

__all__ = [
    "barrier_arrive", "barrier_wait", "block_rank_in_cluster", "cluster_arrive", "cluster_arrive_relaxed",
    "cluster_sync", "cluster_wait", "cp_async_barrier_noinc", "fence_proxy_async", "mbarrier_arrive",
    "mbarrier_arrive_expect_tx", "mbarrier_expect_tx", "mbarrier_wait_parity", "named_barrier_arrive", "pdl_sync",
    "pdl_trigger", "ptx_arrive_barrier", "ptx_arrive_barrier_expect_tx", "ptx_arrive_cluster_barrier",
    "ptx_commit_group", "ptx_cp_async", "ptx_cp_async_barrier", "ptx_wait_group", "sync_global", "sync_grid",
    "sync_threads", "syncthreads_and", "syncthreads_count", "syncthreads_or", "tma_store_arrive", "tma_store_wait",
    "tvm_storage_sync",
]  # fmt: skip


def _int(value: Any) -> ir.Expr:
    return expr_of(value, ir.INT32)


def _intrinsic(name: str, doc: str) -> Callable[[], None]:
    def function() -> None:
        current().call(name)

    function.__doc__ = doc
    return function


fence_proxy_async = _intrinsic("fence_proxy_async", "Show this thread's writes to the copy engine and tensor cores.")
ptx_commit_group = _intrinsic("cp_async_commit", "Make a group of the `ptx_cp_async` copies started so far.")
cluster_sync = _intrinsic("cluster_sync", "Wait for every thread of the cluster.")
cluster_arrive = cluster_arrive_relaxed = _intrinsic("cluster_arrive", "Arrive at the cluster's barrier.")
cluster_wait = _intrinsic("cluster_wait", "Wait until every thread of the cluster has arrived.")
pdl_trigger = _intrinsic("grid_dependency_launch", "Let a dependent kernel start.")
pdl_sync = _intrinsic("grid_dependency_wait", "Wait for the kernel that this one depends on.")


def sync_threads(barrier_id: Any = None, arrive_count: Any = None) -> None:
    """Wait for the threads that run this code, or at a numbered barrier for `arrive_count` or the whole block."""
    number = _int(0 if barrier_id is None else barrier_id)
    if arrive_count is None and number is ir.ZERO:
        current().emit(ir.Barrier())
    else:
        current().call("barrier_sync", number, _int(get_num_threads() if arrive_count is None else arrive_count))


def tvm_storage_sync(storage_scope: str) -> None:
    """`sync_threads`, or for "global" `sync_grid`."""
    (sync_grid if storage_scope == "global" else sync_threads)()


def named_barrier_arrive(barrier_id: Any, thread_count: Any) -> None:
    """Arrive at a numbered barrier that awaits `thread_count` threads, without waiting."""
    current().call("barrier_arrive", _int(barrier_id), _int(thread_count))


def predicate_of(value: Any) -> ir.Expr:
    if expr_of(value).dtype.is_float:
        raise KernelError("a vote's predicate must be an integer or a bool", "compare the float with something")
    return truth(value)


def _counting(kind: str, gives: str) -> Callable[[Any], PrimExpr]:
    def function(predicate: Any) -> PrimExpr:
        return wrap(current().call_for(ir.INT32, f"sync_threads_{kind}", predicate_of(predicate)))

    function.__doc__ = f"Wait for the whole block, and give {gives}."
    return function


syncthreads_and = _counting("and", "whether the predicate holds in all threads")
syncthreads_or = _counting("or", "whether the predicate holds in any thread")
syncthreads_count = _counting("count", "the number of threads in which the predicate holds")


def sync_grid() -> None:
    """Wait for every thread of the grid. All its blocks must fit on the device at once."""
    current().open_kernel("T.sync_grid").settings["cooperative"] = True
    current().call("grid_sync")


sync_global = sync_grid


def block_rank_in_cluster() -> PrimExpr:
    """The block's number within its cluster."""
    return wrap(rank_in(current().open_kernel("T.block_rank_in_cluster")))


def barrier_address(barrier: Any) -> ir.Address:
    place = address_of(barrier, "a barrier")
    if place.buffer.scope is not ir.Scope.SHARED or place.buffer.dtype is not ir.UINT64:
        raise KernelError(f"{place.buffer.name} is not a barrier", "allocate it with T.alloc_barrier")
    return place.moved(place.buffer, [current().snapshot("barrier", index) for index in place.args])


def mbarrier_wait_parity(mbarrier: Any, parity: Any) -> None:
    """Wait until the barrier's phase of this parity is over."""
    current().call("mbarrier_wait", barrier_address(mbarrier), _int(parity))


def mbarrier_arrive(mbarrier: Any, cta_id: Any = None) -> None:
    """Arrive at a barrier of this block, or of block `cta_id` of the cluster."""
    if cta_id is None:
        current().call("mbarrier_arrive", barrier_address(mbarrier))
    else:
        current().call("mbarrier_arrive_remote", barrier_address(mbarrier), _int(cta_id))


def mbarrier_expect_tx(mbarrier: Any, tx: Any) -> None:
    """Make a barrier's phase await `tx` more bytes."""
    current().call("mbarrier_expect", barrier_address(mbarrier), _int(tx))


def mbarrier_arrive_expect_tx(mbarrier: Any, tx: Any) -> None:
    """Make a barrier's phase await `tx` more bytes, and arrive."""
    current().call("mbarrier_arrive_expect", barrier_address(mbarrier), _int(tx))


barrier_wait, ptx_arrive_barrier_expect_tx = mbarrier_wait_parity, mbarrier_arrive_expect_tx
barrier_arrive = ptx_arrive_barrier = ptx_arrive_cluster_barrier = mbarrier_arrive


def ptx_cp_async(dst_access_ptr: Any, src_access_ptr: Any, num_elems: Any, predicate: Any = None) -> None:
    """Start this thread's copy of up to 16 bytes to shared memory. Where `predicate` is false it writes zeros."""
    target, source = address_of(dst_access_ptr, "the destination"), address_of(src_access_ptr, "the source")
    count = constant(num_elems, "num_elems")
    size = target.buffer.dtype.bytes_for(count)
    if size not in (1, 2, 4, 8, 16) or (source.buffer.scope, target.buffer.scope) != (ir.Scope.GLOBAL, ir.Scope.SHARED):
        raise KernelError(f"T.ptx_cp_async copies up to 16 bytes (not {size}), and only from global to shared memory")
    if size < 4:  # too narrow for the instruction, so it lands at once
        for into, value in zip(neighbours(dst_access_ptr, count), neighbours(src_access_ptr, count), strict=True):
            into.assign(value if predicate is None else select(predicate, value, 0))
        return
    inside = ir.all_of((i >= 0) & (i < extent) for i, extent in zip(source.args, source.buffer.shape, strict=True))
    current().call(
        "cp_async", target, source, inside if predicate is None else inside & truth(predicate), params=[size]
    )


def ptx_wait_group(num: Any) -> None:
    """Wait until at most so many of the latest groups of asynchronous copies are still running."""
    current().call("cp_async_wait", params=[constant(num, "the number of groups")])


def cp_async_barrier_noinc(barrier: Any) -> None:
    """Arrive at a barrier once this thread's asynchronous copies have landed."""
    current().call("cp_async_arrive", barrier_address(barrier), params=[1])


def ptx_cp_async_barrier(barrier: Any) -> None:
    """Make a barrier's phase also await this thread's asynchronous copies."""
    current().call("cp_async_arrive", barrier_address(barrier), params=[0])


def tma_store_arrive() -> None:
    """Make one group of the bulk stores that this thread's C++ has started. `T.tma_copy` makes its own groups."""
    current().call("tma_store_commit")


def tma_store_wait(count: Any = 0, read: bool = True) -> None:
    """Wait until at most `count` stores of `T.tma_copy` still read their source or, without `read`, still write."""
    current().call("tma_store_wait", params=[constant(count, "count"), int(bool(read))])
