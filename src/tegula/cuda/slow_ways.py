"""Remarks on what a planned kernel does the slow way, where no single choice of the compiler is to blame."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from math import prod

from tegula import ir
from tegula.assumptions import Remark
from tegula.cuda.layouts.vectors import runs_along, widest_run
from tegula.passes.context import Context

_MANY_TRIPS = 64
_MANY_ELEMENTS = 4
"""For each thread."""


def slow_ways(kernel: ir.Kernel, context: Context) -> Iterator[Remark]:
    """This may put new questions to the context, so it is for a report and not for a compile."""
    for loop in ir.walk(kernel.body):
        if isinstance(loop, ir.Parallel) and loop.layout:
            yield from _few_threads(loop, loop.layout.thread_count)
            if loop.layout.register_count >= _MANY_ELEMENTS:
                yield from _narrow_accesses(loop, context)


def _few_threads(loop: ir.Parallel, threads: int) -> Iterator[Remark]:
    def trips(stmt: ir.Stmt) -> int:
        inside = max((trips(inner) for block in ir.blocks(stmt) for inner in block), default=1)
        counted = isinstance(stmt, ir.For) and isinstance(stmt.stop, ir.Const)
        return inside * (stmt.var.range.high + 1) if counted and isinstance(stmt, ir.For) else inside

    if 4 * (busy := prod(loop.shape)) <= threads and (each := trips(loop)) >= _MANY_TRIPS:
        yield Remark(
            "idle-threads", f"only {busy} of {threads} threads work here, for {each} trips each", loop.loc, missed=True
        )


def _narrow_accesses(loop: ir.Parallel, context: Context) -> Iterator[Remark]:
    """Those that no launch would make wide. The entries of a table that names rows are too few to matter."""
    hopeful = replace(context, witness=None, guards={})
    for stmt in ir.walk(loop.body):
        accesses = [a for a in ir.accesses(stmt) if a.buffer.scope is ir.Scope.GLOBAL and "volatile" not in a.hints]
        indices = set(ir.nodes(*(index for access in accesses for index in access.args)))
        for access in (a for a in accesses if a not in indices or a.vars.issuperset(loop.vars)):
            axes = [(var, n) for var, n in zip(loop.vars, loop.shape, strict=True) if runs_along(access, var, context)]
            if axes and axes[-1][1] % 2 == 0 and widest_run(access, ir.TRUE, *axes[-1], hopeful) is None:
                text = f"{access.buffer.root.name} is moved one element at a time: its alignment here is not known"
                yield Remark("unknown-alignment", text, stmt.loc, missed=True)
