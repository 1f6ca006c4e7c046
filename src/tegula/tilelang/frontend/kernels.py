"""Opening and closing kernels, and sorting a function's statements into the kernels that it launches."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import prod
from typing import Any

from tegula import ir
from tegula.ir.simplify import simplify
from tegula.passes.private import with_private_fragments
from tegula.tilelang.frontend.clusters import block_id, folded
from tegula.tilelang.frontend.lending import settle_buffers
from tegula.tilelang.frontend.loops import UNNAMED
from tegula.tilelang.frontend.mistakes import KernelError
from tegula.tilelang.frontend.trace import OpenKernel, SizesFound, Trace, current

_MOST_THREADS = 1024
_MOST_LAUNCHES = 1024


@dataclass(frozen=True, eq=False)
class _Launch(ir.Stmt):
    """Stands for a kernel among the statements outside kernels."""

    kernel: ir.Kernel


def _begin(grid: Sequence[ir.Expr], threads: Sequence[int], settings: dict[str, Any]) -> OpenKernel:
    extents = [*grid, ir.ONE, ir.ONE, ir.ONE][:3]
    shape = [*threads, 1, 1, 1][:3]
    return OpenKernel(extents, list(map(block_id, extents)), shape, ir.index_var("thread", prod(shape)), settings)


def _finish(trace: Trace, kernel: OpenKernel, statements: Sequence[ir.Stmt]) -> ir.Kernel:
    body = (*kernel.prologue, *statements)
    body = _without_unused_results(ir.replace_buffers(body, kernel.views) if kernel.views else body)
    _check_loose_layouts(body, kernel)
    body = settle_buffers(body, kernel, trace.viewed)
    for var, name in zip(kernel.block_ids, ("block_x", "block_y", "block_z"), strict=True):
        var.name = name if var.name in (UNNAMED, "_") else var.name
    (x, y, z), (i, j, k) = kernel.grid, kernel.block_ids
    settings = {"loc": trace.loc, **kernel.settings}
    threads = prod(kernel.thread_shape)
    if threads != kernel.thread_shape[0]:
        _check_flat_calls(body, trace.sources)
    finished = ir.Kernel(trace.name, (x, y, z), (i, j, k), threads, kernel.thread, body, **settings)
    return with_private_fragments(folded(finished, kernel.cluster_shape, trace.sources))


def _check_loose_layouts(body: ir.Block, kernel: OpenKernel) -> None:
    """A fragment's layout that digits cannot say is passed over, which only a loop that reads its thread can tell."""
    unlaid = {fragment for fragment in kernel.loosely_laid if kernel.fragment_layouts[fragment] is None}
    for loop in ir.walk(body) if unlaid else ():
        if isinstance(loop, ir.Parallel) and kernel.thread in ir.free_vars(loop.body):
            for fragment in unlaid & ir.effects(loop).touches:
                message = f"this loop depends on which thread holds {fragment.name}, whose layout cannot be followed"
                raise KernelError(message, "make its threads plain digits of the indices", loop.loc)


def _check_flat_calls(body: ir.Block, sources: Sequence[str]) -> None:
    """A block is launched with one dimension, which C++ that asks for its own place would notice."""
    call = next((stmt for stmt in ir.walk(body) if isinstance(stmt, ir.Extern)), None)
    if call is not None and any(re.search(r"\b(threadIdx|blockDim)\b", source) for source in sources):
        hint = "give `threads` as one number, or pass the indices as arguments"
        raise KernelError("C++ that reads threadIdx or blockDim needs a block of one dimension", hint, call.loc)


@contextmanager
def launch(grid: Sequence[ir.Expr], threads: Sequence[int], **settings: Any) -> Iterator[OpenKernel]:
    trace = current()
    if trace.probing:
        raise SizesFound
    if trace.kernel is not None:
        raise KernelError("kernels cannot be nested", "close the outer `with T.Kernel` first")
    if len(grid) > 3 or len(threads) > 3:
        raise KernelError("a grid, and a block of threads, have at most three dimensions")
    if min(threads) <= 0 or prod(threads) > _MOST_THREADS:
        raise KernelError(f"threads must be positive and at most {_MOST_THREADS} in all, not {tuple(threads)}")
    if any(extent.reads_memory for extent in grid):
        raise KernelError("the size of a grid cannot be read from a tensor", "pass it as a scalar parameter")
    kernel = trace.kernel = _begin([simplify(extent) for extent in grid], threads, {**settings, "loc": trace.loc})
    with trace.block() as body, trace.nest("kernel"):
        yield kernel
    trace.kernel = None
    for undo in kernel.undo:
        undo()
    trace.emit(_Launch(_finish(trace, kernel, body)))


def _without_unused_results(body: ir.Block) -> ir.Block:
    """Programs give a type to calls of C functions that return nothing, so a result exists only if it is used."""
    if not any(isinstance(stmt, ir.Extern) for stmt in ir.walk(body)):
        return body
    used = {var for stmt in ir.walk(body) for expr in ir.expressions(stmt) for var in expr.vars}
    return ir.transform(
        body, lambda s: replace(s, result=None) if isinstance(s, ir.Extern) and s.result not in used else s
    )


def _launches(stmt: ir.Stmt) -> bool:
    return any(isinstance(inner, _Launch) for inner in ir.walk([stmt]))


def _under(condition: ir.Expr, kernel: ir.Kernel) -> ir.Kernel:
    return replace(kernel, body=(ir.If(condition, kernel.body, loc=kernel.loc),))


def _repeated(loop: ir.For, kernels: list[ir.Kernel]) -> Iterator[ir.Kernel]:
    bounds = [bound.value for bound in (loop.start, loop.stop, loop.step) if isinstance(bound, ir.Const)]
    if len(bounds) < 3 or len(range(*bounds)) > _MOST_LAUNCHES:
        message = f"a loop around T.Kernel must have a constant length of at most {_MOST_LAUNCHES}"
        raise KernelError(message, "move the loop into the kernel, or into the Python that calls it", loop.loc)
    for trip, kernel in itertools.product(range(*bounds), kernels):
        value = {loop.var: ir.Const(trip, loop.var.dtype)}
        x, y, z = (ir.substitute(extent, value) for extent in kernel.grid)
        yield replace(kernel, grid=(x, y, z), body=ir.substitute_in(kernel.body, value))


def _sorted_out(trace: Trace, block: ir.Block) -> Iterator[ir.Kernel]:
    for launches, group in itertools.groupby(block, _launches):
        if not launches:
            yield _finish(trace, _begin([], [1], {}), tuple(group))
            continue
        for stmt in group:
            if isinstance(stmt, _Launch):
                yield stmt.kernel
            elif isinstance(stmt, ir.If) and not stmt.condition.reads_memory:
                yield from (_under(stmt.condition, kernel) for kernel in _sorted_out(trace, stmt.then))
                yield from (_under(~stmt.condition, kernel) for kernel in _sorted_out(trace, stmt.otherwise))
            elif isinstance(stmt, ir.For):
                yield from _repeated(stmt, list(_sorted_out(trace, stmt.body)))
            else:
                raise KernelError("whether a kernel is launched can only depend on sizes and scalars", loc=stmt.loc)


def kernels_of(trace: Trace) -> tuple[ir.Kernel, ...]:
    """The launches of a finished trace. Statements outside any `T.Kernel` run as a kernel of one thread."""
    return tuple(
        replace(kernel, name=f"{trace.name}_{number}" if number else trace.name, sources=tuple(trace.sources))
        for number, kernel in enumerate(_sorted_out(trace, trace.finish()))
    )
