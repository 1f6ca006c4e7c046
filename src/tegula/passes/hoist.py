"""Move integer divisions and float functions out of the loops that do not change them.

A C compiler will not move a division: to it that may trap, or is an opaque instruction. And it inlines a function into
each copy of an unrolled loop before it merges them, by when their branches are tangled with the loop's own work.
"""

from __future__ import annotations

from dataclasses import replace

from tegula import ir

_DIVISIONS = frozenset({"floordiv", "floormod", "truncdiv", "truncmod"})
_ONE_INSTRUCTION = frozenset({"add", "sub", "mul", "neg", "abs", "min", "max", "select", "cast", "bitcast"})


def hoist_invariants(kernel: ir.Kernel) -> ir.Kernel:
    return replace(kernel, body=_hoisted(kernel.body))


def _hoisted(block: ir.Block) -> ir.Block:
    """Outer loops go first, so that each value moves once, as far as it can."""
    result: list[ir.Stmt] = []
    for stmt in block:
        if isinstance(stmt, ir.For | ir.While):
            names = {value: ir.Var("fixed", value.dtype, value.range) for value in _slow_invariants(stmt)}
            result += [ir.Let(var, value, loc=stmt.loc) for value, var in names.items()]
            stmt = ir.substitute_in((stmt,), names)[0] if names else stmt
        result.append(ir.map_blocks(stmt, _hoisted))
    return tuple(result)


def _slow_invariants(loop: ir.Stmt) -> list[ir.Expr]:
    """The largest expressions in a loop that have a slow operator and that the loop does not change."""
    inside = list(ir.walk((loop,)))
    roots = [expr for stmt in inside for expr in ir.expressions(stmt)]
    slow: set[ir.Expr] = set()
    for node in ir.nodes(*roots):
        if _is_slow(node) or not slow.isdisjoint(node.args):
            slow.add(node)
    changing = {var for stmt in inside for var in ir.bound_by(stmt)}
    found: dict[ir.Expr, None] = {}

    def settled(node: ir.Expr) -> bool:
        if node not in slow:
            return True
        if isinstance(node, ir.Apply) and not node.reads_memory and node.vars.isdisjoint(changing):
            found[node] = None
        return node in found

    for _ in ir.nodes(*roots, skip=settled):
        pass
    return list(found)


def _is_slow(node: ir.Expr) -> bool:
    if not isinstance(node, ir.Apply):
        return False
    if node.dtype.is_float:
        return node.op not in _ONE_INSTRUCTION
    return node.op in _DIVISIONS and not isinstance(node.args[1], ir.Const)
