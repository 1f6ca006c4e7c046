"""Copies that the threads make themselves, as parallel loops."""

from __future__ import annotations

from dataclasses import replace

from tegula import ir
from tegula.cuda.layouts.coalescing import coalesced, splits_lines, wishes_of
from tegula.ir.simplify import simplify
from tegula.passes.context import Context
from tegula.passes.groups import Group, transform_groups
from tegula.passes.rebind import substitute_everywhere
from tegula.passes.tiles import copy_as_parallel


def expand_copies(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Turn every copy but the bulk ones into a loop, and lay out the loops that touch no fragment."""

    def rule(stmt: ir.Stmt, group: Group) -> ir.Stmt:
        if isinstance(stmt, ir.Copy) and stmt.mode != "bulk":
            stmt = copy_as_parallel(stmt)
        if isinstance(stmt, ir.Parallel) and (stmt.layout is None or stmt.layout.thread_count != group.count):
            return _laid_out(stmt, group.count, context)
        return stmt

    return replace(kernel, body=transform_groups(kernel.body, Group(0, kernel.threads), rule))


def _laid_out(loop: ir.Parallel, threads: int, context: Context) -> ir.Parallel:
    """Rows of 40 elements, say, do not divide among the threads. They then go as one long row."""
    wishes = wishes_of(loop, context)
    plain = replace(loop, layout=coalesced(loop.shape, threads, wishes, whole_vectors=loop.asynchronous))
    assert plain.layout
    if not splits_lines(plain.layout, wishes):
        return plain
    (*outer, rows, columns), (*others, row, column) = loop.shape, loop.vars
    place = ir.index_var(column.name, rows * columns)
    body = ir.map_exprs(substitute_everywhere(loop.body, {row: place // columns, column: place % columns}), simplify)
    shape = (*outer, rows * columns)
    along = [replace(wish, axis=len(outer)) for wish in wishes]
    return replace(
        loop,
        vars=(*others, place),
        shape=shape,
        body=body,
        layout=coalesced(shape, threads, along, whole_vectors=loop.asynchronous),
    )
