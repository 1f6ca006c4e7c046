"""Finding the loads from global memory in a statement's operands, each with its mask."""

from __future__ import annotations

from typing import NamedTuple

from tegula import ir


class MaskedLoad(NamedTuple):
    mask: ir.Expr
    load: ir.Load
    other: ir.Expr
    """What stands in where the mask is false. It reads no memory."""


def reads_global(value: ir.Expr) -> bool:
    return any(isinstance(node, ir.Load) and node.buffer.scope is ir.Scope.GLOBAL for node in ir.nodes(value))


def loading_parts(root: ir.Expr) -> list[ir.Expr]:
    """The outermost parts of an expression that load from global memory, or choose whether to."""
    found: dict[ir.Expr, None] = {}

    def take(node: ir.Expr) -> bool:
        is_load = isinstance(node, ir.Load) and node.buffer.scope is ir.Scope.GLOBAL
        if is_load or (isinstance(node, ir.Apply) and node.op == "select" and any(map(reads_global, node.args[1:]))):
            found[node] = None
        return node in found or not node.reads_memory

    for _ in ir.nodes(root, skip=take):
        pass
    return list(found)


def as_masked_load(part: ir.Expr) -> MaskedLoad | None:
    match part:
        case ir.Load():
            return MaskedLoad(ir.TRUE, part, ir.Const(0, part.dtype))
        case ir.Apply("select", (mask, ir.Load() as load, other)) if not other.reads_memory:
            return MaskedLoad(mask, load, other)
    return None


def tile_loads(tile: ir.Parallel) -> dict[ir.Expr, MaskedLoad]:
    """Those that all trips make and no other thread may be changing, as written and in the loop's own coordinates."""
    names: dict[ir.Var, ir.Expr] = {}
    parts: dict[ir.Expr, ir.Expr] = {}
    for stmt in tile.body:
        if isinstance(stmt, ir.Let) and not stmt.value.reads_memory:
            names[stmt.var] = ir.substitute(stmt.value, names)
        elif isinstance(stmt, ir.Let | ir.Store):
            parts |= {part: ir.substitute(part, names) for root in ir.expressions(stmt) for part in loading_parts(root)}
    inner = {var for stmt in ir.walk(tile.body) for var in ir.bound_by(stmt)}
    found = {written: as_masked_load(value) for written, value in parts.items() if inner.isdisjoint(value.vars)}
    return {written: each for written, each in found.items() if each and "volatile" not in each.load.hints}
