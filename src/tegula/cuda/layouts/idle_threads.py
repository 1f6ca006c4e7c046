"""Launch no more threads than the largest tile has elements.

The others could only repeat the work of the first, take their places on the multiprocessor, and need barriers to keep
them from reading what the first have already overwritten.
"""

from __future__ import annotations

from dataclasses import replace
from math import prod

from tegula import ir
from tegula.hardware.devices import WARP
from tegula.passes.context import Context
from tegula.passes.tiles import steps

_Plain = ir.Let | ir.Store | ir.If | ir.For | ir.Barrier | ir.Return | ir.Parallel | ir.Copy | ir.Reduce | ir.Scan


def drop_idle_threads(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """For a kernel that cannot tell how many threads it has."""
    threads = -(-max(map(_size, steps(kernel.body)), default=0) // WARP) * WARP
    if not 0 < threads < kernel.threads or kernel.thread in ir.free_vars(kernel.body):
        return kernel
    if not all(map(_is_plain, ir.walk(kernel.body))) or any(buffer.layout for buffer in ir.buffers(kernel.body)):
        return kernel
    text = f"launched with {threads} threads, not {kernel.threads}: no tile has work for more"
    context.remark("fewer-threads", text, kernel.loc)
    return replace(kernel, threads=threads, thread=ir.index_var(kernel.thread.name, threads))


def _size(stmt: ir.Stmt) -> int:
    match stmt:
        case ir.Parallel():
            return prod(stmt.shape)
        case ir.Copy():
            return prod(stmt.source.shape)
        case ir.Reduce() | ir.Scan():
            return stmt.sources[0].size
    return 0


def _is_plain(stmt: ir.Stmt) -> bool:
    """Whether it has the same effect with any number of threads."""
    match stmt:
        case ir.Parallel():
            own = any(buffer.scope is ir.Scope.LOCAL for buffer in ir.effects(stmt).writes)
            return not (own or stmt.layout or stmt.personal or stmt.asynchronous)
        case ir.Copy():
            return stmt.mode == "sync"
    return isinstance(stmt, _Plain)
