"""Move integer divisions out of the loops that do not change them.

A C compiler will not: to it a division may trap, or is an opaque instruction. On a GPU one takes dozens of cycles.
"""

from __future__ import annotations

from dataclasses import replace

from tegula import ir

_DIVISIONS = frozenset({"floordiv", "floormod", "truncdiv", "truncmod"})


def hoist_divisions(kernel: ir.Kernel) -> ir.Kernel:
    return replace(kernel, body=_hoisted(kernel.body))


def _hoisted(block: ir.Block) -> ir.Block:
    """Outer loops go first, so that each value moves once, as far as it can."""
    result: list[ir.Stmt] = []
    for stmt in block:
        if isinstance(stmt, ir.For | ir.While):
            names = {value: ir.Var("fixed", value.dtype, value.range) for value in _invariant_divisions(stmt)}
            result += [ir.Let(var, value, loc=stmt.loc) for value, var in names.items()]
            stmt = ir.substitute_in((stmt,), names)[0] if names else stmt
        result.append(ir.map_blocks(stmt, _hoisted))
    return tuple(result)


def _invariant_divisions(loop: ir.Stmt) -> list[ir.Expr]:
    """The largest integer expressions in a loop that divide by a variable and that the loop does not change."""
    inside = list(ir.walk((loop,)))
    roots = [expr for stmt in inside for expr in ir.expressions(stmt)]
    divides: set[ir.Expr] = set()
    for node in ir.nodes(*roots):
        slow = isinstance(node, ir.Apply) and node.op in _DIVISIONS and not isinstance(node.args[1], ir.Const)
        if slow or not divides.isdisjoint(node.args):
            divides.add(node)
    changing = {var for stmt in inside for var in ir.bound_by(stmt)}
    found: dict[ir.Expr, None] = {}

    def settled(node: ir.Expr) -> bool:
        if node not in divides:
            return True
        whole = isinstance(node, ir.Apply) and not node.dtype.is_float
        if whole and not node.reads_memory and node.vars.isdisjoint(changing):
            found[node] = None
        return node in found

    for _ in ir.nodes(*roots, skip=settled):
        pass
    return list(found)
