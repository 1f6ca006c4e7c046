"""Parallel loops as nests whose innermost loop the C compiler can vectorise.

That loop runs along the axis on which memory is contiguous. It is split where its masks change, so the trips inside
them have none, and their addresses are a fixed base plus the counter.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tegula import ir
from tegula.cpu.costs import is_contiguous
from tegula.cpu.fusion import is_plain
from tegula.cpu.splitting import split
from tegula.passes.rebind import with_new_bindings

SHORTEST_VECTOR = 4


def lower_parallel(block: ir.Block) -> ir.Block:
    def rule(stmt: ir.Stmt) -> ir.Block:
        if isinstance(stmt, ir.For):  # the program's own hint is not trusted: one thread's trips may share locals
            return (replace(stmt, vectorize=False),)
        return _nest(stmt) if isinstance(stmt, ir.Parallel) else (stmt,)

    return ir.transform(block, rule)


def _nest(loop: ir.Parallel) -> ir.Block:
    if not loop.vars:
        return with_new_bindings(loop.body)
    extents = dict(zip(loop.vars, loop.shape, strict=True))
    accesses = [access for stmt in ir.walk(loop.body) for access in ir.accesses(stmt)]
    inner = max(reversed(loop.vars), key=lambda var: (extents[var] >= SHORTEST_VECTOR, _contiguity(accesses, var)))

    def counted(var: ir.Var, body: ir.Block) -> ir.For:
        start, stop, step = (ir.Const(bound, var.dtype) for bound in (0, extents[var], 1))
        return ir.For(var, start, stop, body, step, loc=loop.loc)

    if extents[inner] >= SHORTEST_VECTOR and _has_independent_trips(loop.body, inner):
        before, body = _with_tile_loads_named(loop.body, inner)
        body = ir.map_exprs(body, lambda operand: ir.rewrite(operand, _as_logic))
        nest = (*before, *split(counted(inner, body)))
    else:
        nest = (counted(inner, loop.body),)
    for var in reversed(loop.vars):
        if var is not inner:
            nest = (counted(var, nest),)
    return nest


def _contiguity(accesses: list[ir.Access], var: ir.Var) -> int:
    """How much would be gained by stepping this variable innermost. Tiles are in the cache, so they count less."""
    return sum(2 if each.buffer.scope is ir.Scope.GLOBAL else 1 for each in accesses if is_contiguous(each, var))


def _has_independent_trips(body: ir.Block, var: ir.Var) -> bool:
    """Whether trips may run in the lanes of a vector: not if they share scratch space, a byte, or an element."""
    if not is_plain(body):
        return False
    read = ir.effects(*body).reads
    targets = [stmt.target for stmt in ir.walk(body) if isinstance(stmt, ir.Store)]
    return not any(
        target.buffer.scope is ir.Scope.LOCAL
        or target.buffer.dtype.bits < 8
        or (target.buffer.root in read and var not in target.vars)
        for target in targets
    )


def _with_tile_loads_named(body: ir.Block, var: ir.Var) -> tuple[ir.Block, ir.Block]:
    """Load from tiles unconditionally, since a vector has no branches, and before the loop where trips agree."""
    written = ir.effects(*body).writes
    varying = {var, *(bound for stmt in ir.walk(body) for bound in ir.bound_by(stmt))}
    before: dict[ir.Load, ir.Let] = {}

    def named(stmt: ir.Stmt) -> Iterator[ir.Stmt]:
        names: dict[ir.Expr, ir.Expr] = {}
        for load in filter(_is_harmless, ir.accesses(stmt)):
            assert isinstance(load, ir.Load)
            let = ir.Let(ir.Var(load.buffer.name, load.dtype), load, loc=stmt.loc)
            if load.vars.isdisjoint(varying) and load.buffer.root not in written:
                names[load] = before.setdefault(load, let).var
            elif any(isinstance(node, ir.Apply) and node.op == "select" for node in ir.nodes(*ir.expressions(stmt))):
                names[load] = let.var
                yield let
        yield ir.map_operands(stmt, lambda operand: ir.substitute(operand, names))

    body = ir.transform(body, named)
    return tuple(before.values()), body


def _as_logic(node: ir.Expr) -> ir.Expr:
    """A choice between bools without the branch, which GCC would not vectorise."""
    match node:
        case ir.Apply("select", (condition, a, b)) if node.dtype is ir.BOOL and not node.reads_memory:
            return condition & a | ~condition & b
    return node


def _is_harmless(access: ir.Access) -> bool:
    """Whether it is a load that lies inside a tile, whatever conditions stand around it."""
    buffer = access.buffer
    if not isinstance(access, ir.Load) or buffer.scope is ir.Scope.GLOBAL or buffer.offset is not ir.ZERO:
        return False
    axes = zip(access.args, buffer.extents, strict=True)
    return all(not index.reads_memory and index.range.within(0, extent - 1) for index, extent in axes)
