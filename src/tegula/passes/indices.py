"""Refuse an index that is known to pass the end of a shared, fragment or local buffer."""

from __future__ import annotations

from collections.abc import Iterator

from tegula import ir
from tegula.errors import CompileError
from tegula.passes.bounds import selected_when
from tegula.passes.points import Guarded, points


def check_indices(kernel: ir.Kernel) -> ir.Kernel:
    """Give the kernel back as it is, or raise. Expects it to be clean, so that indices are formulas."""
    bound = {var for stmt in ir.walk(kernel.body) for var in ir.bound_by(stmt)}
    blocks = (block for block, count in zip(kernel.block_ids, kernel.grid, strict=True) if isinstance(count, ir.Const))
    counters = {kernel.thread, *blocks}
    for site in Guarded(ir.If(ir.TRUE, kernel.body)).inside(kernel.thread):
        if isinstance(site.stmt, ir.Return):  # the threads that go on may be just those whose indices fit
            break
        if isinstance(site.stmt, ir.For | ir.Parallel):
            counters.update(ir.bound_by(site.stmt))
        for access, conditions in _elements(site.stmt):
            if (inside := _inside(access)) is not ir.TRUE and not any(map(_may_be_cut_short, site.around)):
                _check(site.stmt, access, inside, (*site.conditions, *conditions), counters, bound)
    return kernel


def _may_be_cut_short(stmt: ir.Stmt) -> bool:
    if not isinstance(stmt, ir.For):
        return False
    return ir.jumps(stmt.body) or any(isinstance(inner, ir.Return) for inner in ir.walk(stmt.body))


def _elements(stmt: ir.Stmt) -> Iterator[tuple[ir.Access, tuple[ir.Expr, ...]]]:
    """The elements that a statement touches, with the first and last of each region, and when it does so."""
    for root in ir.expressions(stmt):
        if root.reads_memory:
            chosen = selected_when(list(ir.nodes(root, skip=lambda node: not node.reads_memory)))
            yield from ((node, when) for node, when in chosen.items() if isinstance(node, ir.Load))
    if isinstance(stmt, ir.Store | ir.Atomic):
        yield stmt.target, tuple(ir.conjuncts(stmt.mask)) if isinstance(stmt, ir.Atomic) else ()
    for name, _ in ir.roles(type(stmt)):
        if isinstance(region := getattr(stmt, name), ir.Region):
            yield region.corner, ()
            yield region.at(*(extent - 1 for extent in region.shape)), ()


def _inside(access: ir.Access) -> ir.Expr:
    """The bounds that ranges do not prove. In memory an index may run on into the next row, as it may in C."""
    buffer = access.buffer
    if buffer.scope is ir.Scope.GLOBAL:
        return ir.TRUE
    axes = list(zip(access.args, buffer.extents, strict=True))
    if all(index.range.within(0, extent - 1) for index, extent in axes):
        return ir.TRUE
    if buffer.scope is not ir.Scope.FRAGMENT:
        terms = (ir.cast(index, ir.INT64) * stride for index, stride in zip(access.args, buffer.strides, strict=True))
        axes = [(ir.sum_of([buffer.offset, *terms]), buffer.root.nbytes * 8 // buffer.dtype.bits)]
    return ir.all_of((index >= 0) & (index < extent) for index, extent in axes)


def _check(
    stmt: ir.Stmt,
    access: ir.Access,
    inside: ir.Expr,
    conditions: tuple[ir.Expr, ...],
    counters: set[ir.Var],
    bound: set[ir.Var],
) -> None:
    # A condition on the launch's arguments alone is no excuse for an index that moves.
    relevant = [c for c in conditions if c.reads_memory or not inside.vars or c.vars & (bound | counters)]
    variables = inside.vars.union(*(condition.vars for condition in relevant))
    if not variables <= counters or any(part.reads_memory for part in (inside, *relevant)):
        return
    reached = points(variables, relevant)
    if all(map(reached.knows, (inside, *relevant))) and len(outside := (reached.of(inside) == 0).nonzero()[0]):
        buffer, indices = access.buffer, [int(reached.of(index)[outside[0]]) for index in access.args]
        message = f"the index {indices} is outside `{buffer.name}`, which has shape {list(buffer.extents)}"
        raise CompileError(message, stmt.loc, "shorten the loop, guard the access, or allocate a larger buffer")
