"""In a kernel with warp roles of its own, the copy engine makes the large stores of a role below a warpgroup."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tegula import ir
from tegula.assumptions import Unsuited
from tegula.cuda.schedule.feeds import schedules_itself
from tegula.cuda.schedule.order import Order
from tegula.cuda.schedule.tensor_maps import describe
from tegula.hardware.devices import WARPGROUP, Gpu
from tegula.hardware.operations import Among, Queue
from tegula.passes.context import Context

_LEAST_BYTES = 256
"""For each thread of the role."""


def delegate_stores(kernel: ir.Kernel, gpu: Gpu, context: Context) -> ir.Kernel:
    """The role goes on once its tile has been read. It awaits the rest before it touches that tensor again."""
    if not (gpu.tma and context.options.tma and schedules_itself(kernel)):
        return kernel
    order = Order(kernel.body)
    tells_others = bool(order.signals) or any(map(_reaches_other_blocks, ir.walk(kernel.body)))

    def delegated(role: ir.Threads) -> ir.Threads:
        inside = list(ir.walk(role.body))
        if role.count >= WARPGROUP or any(isinstance(s, ir.Threads) or _is_a_store_of_the_engine(s) for s in inside):
            return role
        if not (copies := [stmt for stmt in inside if isinstance(stmt, ir.Copy) and _suits(stmt, role, context)]):
            return role
        tensors = ir.effects(*copies).writes
        others = (s for s in order.around if role not in order.around[s] or isinstance(s, ir.While))
        elsewhere = {buffer for stmt in others for buffer in order.effects(stmt).touches}

        def visit(block: ir.Block) -> Iterator[ir.Stmt]:
            for stmt in block:
                if not context.assume_apart(tensors, order.effects(stmt).touches):
                    yield from _awaited(stmt, only_read=False)
                if isinstance(stmt, ir.Copy) and stmt in copies:
                    context.remark("tma-store", "stored by TMA", stmt.loc)
                    yield replace(stmt, mode="bulk")
                    is_private = context.assume_apart([stmt.target.buffer.root], elsewhere)
                    yield from _awaited(stmt, only_read=is_private and not tells_others)
                else:
                    yield stmt if isinstance(stmt, ir.TileOp) else ir.map_blocks(stmt, visit)

        return replace(role, body=tuple(visit(role.body)))

    body = ir.transform(kernel.body, lambda stmt: delegated(stmt) if isinstance(stmt, ir.Threads) else stmt)
    return replace(kernel, body=body)


def _awaited(stmt: ir.Stmt, only_read: bool) -> ir.Block:
    return ir.Call("tma_store_wait", params=(0, int(only_read)), loc=stmt.loc), ir.Barrier(loc=stmt.loc)


def _reaches_other_blocks(stmt: ir.Stmt) -> bool:
    if isinstance(stmt, ir.Call):
        return stmt.operation.concerns > Among.BLOCK or stmt.operation.fences == "memory"
    return isinstance(stmt, ir.Extern | ir.Asm) and not stmt.pure


def _is_a_store_of_the_engine(stmt: ir.Stmt) -> bool:
    """The program counts those in its own waits."""
    if isinstance(stmt, ir.Call):
        return Queue.STORES in (stmt.operation.awaits, stmt.operation.commits)
    return isinstance(stmt, ir.Copy) and stmt.mode == "bulk" and stmt.barrier is None


def _suits(copy: ir.Copy, role: ir.Threads, context: Context) -> bool:
    source, target = copy.source, copy.target
    leaves = source.buffer.scope is ir.Scope.SHARED and target.buffer.scope is ir.Scope.GLOBAL and copy.mode == "sync"
    if not leaves or target.corner.hints or source.buffer.dtype.bytes_for(source.size) < _LEAST_BYTES * role.count:
        return False
    try:
        describe(target, source, context, store=True)
    except Unsuited as reason:
        context.remark(reason.code, f"this store does not use TMA: {reason}", copy.loc, missed=True)
        return False
    return True
