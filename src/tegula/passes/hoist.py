"""Move integer divisions and float functions out of the loops that do not change them.

A C compiler will not move a division: to it that may trap, or is an opaque instruction. And it inlines a function into
each copy of an unrolled loop before it merges them, by when their branches are tangled with the loop's own work.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from math import prod

from tegula import ir
from tegula.passes.context import Context
from tegula.passes.rebind import substitute_everywhere

_DIVISIONS = frozenset({"floordiv", "floormod", "truncdiv", "truncmod"})
_ONE_INSTRUCTION = frozenset({"add", "sub", "mul", "neg", "abs", "min", "max", "select", "cast", "bitcast"})
_TABLE_REGISTERS = 32
"""How many registers one loop's tables of quotients may take."""


def hoist_invariants(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """For thread-level code."""
    return replace(kernel, body=_hoisted(kernel.body, context))


def _hoisted(block: ir.Block, context: Context) -> ir.Block:
    """Outer loops go first, so that each value moves once, as far as it can."""
    b = ir.Builder()
    for stmt in block:
        if isinstance(stmt, ir.For | ir.While):
            b.loc = stmt.loc
            (stmt,) = substitute_everywhere((stmt,), {value: b.let("fixed", value) for value in _slow_invariants(stmt)})
            is_unrolled = isinstance(stmt, ir.For) and stmt.unroll
            if not is_unrolled and (tables := dict(_tabulated(stmt, b, context))):
                (stmt,) = ir.substitute_in((stmt,), tables)
        b.emit(ir.map_blocks(stmt, lambda inner: _hoisted(inner, context)))
    return b.finish()


def _slow_invariants(loop: ir.Stmt) -> list[ir.Expr]:
    """The largest expressions in a loop that have a slow operator and that the loop does not change."""
    inside = list(ir.walk((loop,)))
    roots = [expr for stmt in inside for expr in ir.expressions(stmt)]
    roots += [part for buffer in ir.buffers((loop,)) if buffer.vars for part in buffer.parts]
    slow: set[ir.Expr] = set()
    for node in ir.nodes(*roots):
        if _is_slow(node) or not slow.isdisjoint(node.args):
            slow.add(node)
    changing = {var for stmt in inside for var in ir.bound_by(stmt)}

    def is_invariant(node: ir.Expr) -> bool:
        return node in slow and isinstance(node, ir.Apply) and not node.reads_memory and node.vars.isdisjoint(changing)

    return _outermost(roots, is_invariant)


def _tabulated(loop: ir.Stmt, b: ir.Builder, context: Context) -> Iterator[tuple[ir.Expr, ir.Load]]:
    """Work out the quotients that differ between a thread's registers but not between trips, and give their places."""
    inside, written = list(ir.walk((loop,))), ir.effects(loop).writes
    unrolled = {stmt.var for stmt in inside if isinstance(stmt, ir.For) and stmt.unroll and stmt.var.range.low == 0}
    changing = {var for stmt in inside for var in ir.bound_by(stmt)} - unrolled

    def is_steady(load: ir.Load) -> bool:
        if load.buffer.scope is not ir.Scope.LOCAL or load.buffer.root in written:
            return False
        return all(index.range.within(0, n - 1) for index, n in zip(load.args, load.buffer.extents, strict=True))

    def is_invariant(node: ir.Expr) -> bool:
        if not (node.dtype.is_integer and _is_slow(node) and node.vars.isdisjoint(changing)):
            return False
        return all(is_steady(part) for part in ir.nodes(node) if isinstance(part, ir.Load))

    def axes(value: ir.Expr) -> dict[ir.Var, int]:
        return {var: var.range.high + 1 for var in sorted(value.vars & unrolled, key=lambda var: var.order)}

    def registers(value: ir.Expr) -> int:
        return prod(axes(value).values()) * max(value.dtype.bits // 32, 1)

    room = _TABLE_REGISTERS
    for value in sorted(_outermost([e for stmt in inside for e in ir.expressions(stmt)], is_invariant), key=registers):
        if (room := room - registers(value)) < 0:
            text = "each trip divides again for each element: there are too many quotients to keep in registers"
            context.remark("repeated-division", text, loop.loc, missed=True)
            return
        own = axes(value)
        table = b.allocate("fixed", value.dtype, tuple(own.values()))
        with ExitStack() as loops:
            point = {var: ir.cast(loops.enter_context(b.unrolled(var.name, n)), var.dtype) for var, n in own.items()}
            b.store(table.at(*point.values()), ir.substitute(value, point))
        yield value, table[tuple(own)]


def _outermost(roots: list[ir.Expr], wanted: Callable[[ir.Expr], bool]) -> list[ir.Expr]:
    found: dict[ir.Expr, None] = {}

    def take(node: ir.Expr) -> bool:
        if node not in found and wanted(node):
            found[node] = None
        return node in found

    for _ in ir.nodes(*roots, skip=take):
        pass
    return list(found)


def _is_slow(node: ir.Expr) -> bool:
    if not isinstance(node, ir.Apply):
        return False
    if node.dtype.is_float:
        return node.op not in _ONE_INSTRUCTION
    return is_division(node)


def is_division(node: ir.Expr) -> bool:
    """Whether it divides integers by what is no constant."""
    return isinstance(node, ir.Apply) and node.op in _DIVISIONS and not isinstance(node.args[1], ir.Const)
