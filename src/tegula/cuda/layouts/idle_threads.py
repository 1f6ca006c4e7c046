"""Launch no more threads than the largest tile has elements, or than a transposition has patches.

Idle threads could only repeat the work of the first, take their places on the multiprocessor, and need barriers to keep
them from reading what the first have already overwritten.
"""

from __future__ import annotations

from dataclasses import replace
from math import prod

from tegula import ir
from tegula.cuda.layouts.sites import find_sites, fragment_work_as_loops
from tegula.cuda.layouts.solve import wishes_of_largest
from tegula.hardware.devices import WARP
from tegula.passes.context import Context
from tegula.passes.tiles import steps

_PATCH, _FEW_ACCESSES = 32, 4
_Plain = ir.Let | ir.Store | ir.If | ir.For | ir.Barrier | ir.Return | ir.Parallel | ir.Copy | ir.Reduce | ir.Scan


def drop_idle_threads(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """For a kernel that cannot tell how many threads it has."""
    size, why = max(map(_size, steps(kernel.body)), default=0), "no tile has work for more"
    if not 0 < size < _PATCH * kernel.threads or kernel.thread in ir.free_vars(kernel.body):
        return kernel
    if not all(map(_is_plain, ir.walk(kernel.body))) or any(buffer.layout for buffer in ir.buffers(kernel.body)):
        return kernel
    if size >= _PATCH * WARP and _transposes_narrow_elements(kernel, context):
        size, why = size // _PATCH, "each then transposes a patch whose rows and columns are both vectors"
    if (threads := -(-size // WARP) * WARP) >= kernel.threads:
        return kernel
    text = f"launched with {threads} threads, not {kernel.threads}: {why}"
    context.remark("fewer-threads", text, kernel.loc)
    return replace(kernel, threads=threads, thread=ir.index_var(kernel.thread.name, threads))


def _transposes_narrow_elements(kernel: ir.Kernel, context: Context) -> bool:
    """And does little else, for which it would miss the other threads."""
    stmts = list(ir.walk(kernel.body))
    accesses = {a for stmt in stmts for a in ir.accesses(stmt) if a.buffer.scope is ir.Scope.GLOBAL}
    if len(accesses) > _FEW_ACCESSES or any(isinstance(stmt, ir.For | ir.Reduce | ir.Scan) for stmt in stmts):
        return False
    wishes = wishes_of_largest(list(find_sites(fragment_work_as_loops(kernel)).values()), context)
    are_narrow = all(wish.is_global and wish.bits <= 16 and wish.width > 1 for wish in wishes)
    return are_narrow and len({wish.axis for wish in wishes}) == 2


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
