"""Joining neighbouring parallel loops, so that values pass between them in registers and not through tiles."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tegula import ir
from tegula.passes.context import Context
from tegula.passes.rebind import substitute_everywhere, with_new_bindings
from tegula.passes.tiles import coordinates

LONGEST_BODY = 48
"""Statements in a fused loop. Past this the registers run out, and the C compiler slows down."""


def fuse(block: ir.Block, context: Context) -> ir.Block:
    done: list[ir.Stmt] = []
    for stmt in block:
        last = done[-1] if done else None
        if isinstance(stmt, ir.Parallel):
            stmt = _without_unit_axes(stmt)
            if isinstance(last, ir.Parallel) and (joined := _joined(last, stmt, context)):
                done[-1] = joined
            else:
                done.append(stmt)
        elif isinstance(stmt, ir.Let) and isinstance(last, ir.Parallel) and _may_pass(stmt, last):
            done.insert(-1, stmt)
        else:
            done.append(ir.map_blocks(stmt, lambda inner: fuse(inner, context)))
    return tuple(replace(s, body=tuple(_forwarded(s.body))) if isinstance(s, ir.Parallel) else s for s in done)


def _without_unit_axes(loop: ir.Parallel) -> ir.Parallel:
    kept = coordinates(loop)
    body = substitute_everywhere(loop.body, {var: ir.Const(0, var.dtype) for var in loop.vars if var not in kept})
    return ir.Parallel(tuple(kept), tuple(kept.values()), body, loc=loop.loc)


def _has_globals(buffers: frozenset[ir.Buffer]) -> bool:
    return any(buffer.scope is ir.Scope.GLOBAL for buffer in buffers)


def _may_pass(let: ir.Let, loop: ir.Parallel) -> bool:
    """Whether a `Let` may move up past a loop."""
    mine, its = ir.effects(let), ir.effects(loop)
    if mine.conflicts(its) or let.var in ir.free_vars([loop]):
        return False
    return not let.value.reads_memory or (
        is_plain((let, *loop.body)) and not (_has_globals(mine.reads) and _has_globals(its.writes))
    )


def is_plain(body: ir.Block) -> bool:
    """Whether statements only compute, load and store, so that nothing but their dependences orders them."""
    return all(
        isinstance(stmt, ir.Let | ir.Store | ir.If | ir.For)
        and not any("volatile" in access.hints for access in ir.accesses(stmt))
        for stmt in ir.walk(body)
    )


def _joined(first: ir.Parallel, second: ir.Parallel, context: Context) -> ir.Parallel | None:
    """One loop for both, if each trip of the second depends on no trip of the first but its own."""
    if first.shape != second.shape or not first.shape or len(first.body) + len(second.body) > LONGEST_BODY:
        return None
    if any(a.dtype is not b.dtype for a, b in zip(first.vars, second.vars, strict=True)):
        return None
    body = first.body + with_new_bindings(
        substitute_everywhere(second.body, dict(zip(second.vars, first.vars, strict=True)))
    )
    if not is_plain(body):
        return None
    before, after = ir.effects(first), ir.effects(second)
    common = before.writes & after.touches | after.writes & before.reads
    accesses = [access for stmt in ir.walk(body) for access in ir.accesses(stmt) if access.buffer.root in common]
    for root in common:
        (buffer, indices), *others = {(each.buffer, each.args) for each in accesses if each.buffer.root is root}
        if others or buffer.scope in (ir.Scope.GLOBAL, ir.Scope.LOCAL) or not set(first.vars) <= set(indices):
            return None
    for one, other in ((before, after), (after, before)):
        if not context.assume_apart(one.writes, other.touches):
            return None
    return replace(first, body=body)


def _forwarded(body: ir.Block) -> Iterator[ir.Stmt]:
    """Use what a trip has stored in a tile in place of loading it again."""
    known: dict[ir.Load, ir.Expr] = {}
    for stmt in body:
        written = ir.effects(stmt).writes
        if ir.blocks(stmt):
            known = {load: value for load, value in known.items() if load.buffer.root not in written}
        (stmt,) = ir.substitute_in((stmt,), known) if known else (stmt,)
        known = {load: value for load, value in known.items() if load.buffer.root not in written}
        if isinstance(stmt, ir.Store) and _is_settled(stmt.target):
            value = known[stmt.target.load] = ir.Var(stmt.target.buffer.name, stmt.value.dtype, stmt.value.range)
            yield ir.Let(value, stmt.value, loc=stmt.loc)
            stmt = replace(stmt, value=value)
        yield stmt


def _is_settled(place: ir.Address) -> bool:
    """Whether only this block's own stores change what a load of the place gives."""
    return place.buffer.scope is not ir.Scope.GLOBAL and not place.hints and not place.reads_memory
