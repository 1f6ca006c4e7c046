"""From tile IR to loops that one thread runs: the order of the CPU's passes."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from tegula import ir
from tegula.cpu.contraction import contract
from tegula.cpu.fusion import fuse
from tegula.cpu.halves import convert_rows
from tegula.cpu.loops import lower_parallel
from tegula.cpu.matmul import lower_products
from tegula.cpu.prefetch import prefetch
from tegula.cpu.tiles import lower_combining, lower_copies
from tegula.hardware.devices import Cpu
from tegula.hardware.operations import Among
from tegula.passes.bounds import guard_bounds
from tegula.passes.cleanup import clean
from tegula.passes.context import Context
from tegula.pipeline import TILES, Step


def needs_threads(kernel: ir.Kernel) -> bool:
    """Whether a block's threads do different things, so that one thread cannot stand for them all."""
    if kernel.cooperative or kernel.thread in ir.free_vars(kernel.body):
        return True
    return any(map(_is_thread_level, ir.walk(kernel.body))) or (kernel.threads > 1 and _counts_threads(kernel.body))


def _is_thread_level(stmt: ir.Stmt) -> bool:
    if isinstance(stmt, ir.Copy):
        return stmt.mode != "sync"
    return isinstance(stmt, ir.Threads | ir.Call | ir.Extern | ir.Asm | ir.InitBarriers) and not _only_waits(stmt)


def _counts_threads(block: ir.Block) -> bool:
    """Whether every thread does something that shows how many they are."""
    return any(
        isinstance(stmt, ir.Atomic | ir.Print)
        or (not isinstance(stmt, ir.Parallel) and any(map(_counts_threads, ir.blocks(stmt))))
        for stmt in block
    )


def _only_waits(stmt: ir.Stmt) -> bool:
    if isinstance(stmt, ir.Call):
        return stmt.operation.is_barrier and stmt.operation.together is Among.BLOCK and stmt.result is None
    return isinstance(stmt, ir.Barrier | ir.MatmulWait)


def lower(kernel: ir.Kernel, cpu: Cpu, context: Context) -> ir.Kernel:
    """The kernel as thread-level IR for a block of one thread. It must not be one that `needs_threads`."""
    steps: list[Step] = [
        partial(_lower_tile_ops, cpu=cpu, context=context),
        clean,
        partial(_fuse_loops, context=context),
        clean,  # drops the tiles that fusion left unread
        *([prefetch, clean] if context.options.pipeline and not context.options.draft else []),
        *([contract] if context.options.contract and not {"fma", "asimd"}.isdisjoint(cpu.features) else []),
        guard_bounds,  # before loops, which are split where the guards change
        _lower_loops,
        *([convert_rows] if "f16c" in cpu.features else []),
    ]
    return context.run(TILES, steps, kernel)


def _lower_tile_ops(kernel: ir.Kernel, cpu: Cpu, context: Context) -> ir.Kernel:
    body = ir.transform(kernel.body, lambda stmt: () if _only_waits(stmt) else stmt)
    body = lower_combining(lower_copies(body), cpu)
    body = lower_products(body, cpu, context)  # last, since it changes the type and the row length of its operands
    return replace(kernel, body=body, threads=1)


def _fuse_loops(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    return replace(kernel, body=fuse(kernel.body, context))


def _lower_loops(kernel: ir.Kernel) -> ir.Kernel:
    return replace(kernel, body=lower_parallel(kernel.body))
