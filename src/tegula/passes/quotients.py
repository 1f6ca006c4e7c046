"""Find the quotients that are the same throughout a tile, as `(block * 128 + j) % n // group` is for most `group`.

A load at such an index, like that of a group's scale, is then made once for the tile and not once for each element.
A quotient such as `(start + k) // 8` becomes `start // 8 + k // 8`, which shows which elements share a packed word.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tegula import ir
from tegula.ir.simplify import simplify
from tegula.passes.arithmetic import Arithmetic, is_shallow
from tegula.passes.context import Context


def share_quotients(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """Only tiles inside a serial loop are worth the guards that this takes."""

    def visit(block: ir.Block, arithmetic: Arithmetic, repeated: bool) -> Iterator[ir.Stmt]:
        for stmt in block:
            if isinstance(stmt, ir.Parallel):
                yield _with_shared_quotients(stmt, arithmetic) if repeated else stmt
            elif any(_quotients(inner, context) for inner in ir.walk((stmt,)) if isinstance(inner, ir.Parallel)):
                inside = arithmetic.inside(stmt) if isinstance(stmt, ir.For) else arithmetic
                loops = repeated or isinstance(stmt, ir.For | ir.While)
                yield ir.map_blocks(stmt, lambda body, inside=inside, loops=loops: visit(body, inside, loops))  # type: ignore[misc]
            else:
                yield stmt

    return replace(kernel, body=tuple(visit(kernel.body, Arithmetic(kernel, context), False)))


def _quotients(tile: ir.Parallel, context: Context) -> list[ir.Apply]:
    """Those in the indices of its loads that take a division at run time, and may not have to."""
    loads = (access for stmt in ir.walk(tile.body) for access in ir.accesses(stmt) if isinstance(access, ir.Load))
    indices = [index for load in loads if load.buffer.scope is ir.Scope.GLOBAL for index in load.args]
    return [
        node
        for node in ir.nodes(*indices)
        if isinstance(node, ir.Apply)
        and node.op in ("floordiv", "truncdiv")
        and not node.reads_memory
        and not node.vars.isdisjoint(tile.vars)
        and context.known_at_launch(node.args[1])
        and (not isinstance(node.args[1], ir.Const) or node.op == "truncdiv" or _has_remainder(node.args[0]))
        and is_shallow(node)
    ]


def _has_remainder(value: ir.Expr) -> bool:
    return any(isinstance(node, ir.Apply) and node.op in ("floormod", "truncmod") for node in ir.nodes(value))


def _with_shared_quotients(tile: ir.Parallel, around: Arithmetic) -> ir.Parallel:
    arithmetic, context = around.over(tile), around.context
    shared: dict[ir.Expr, ir.Expr] = {}
    for quotient in _quotients(tile, context):
        top, divisor = quotient.args
        whole = arithmetic.value(top)
        fine, coarse = whole.split(lambda monomial, _: any(not atom.vars.isdisjoint(tile.vars) for atom in monomial))
        spread = arithmetic.static_range(fine)
        unit, corner = 1 << spread.high.bit_length(), arithmetic.expr(coarse, top.dtype)
        if isinstance(divisor, ir.Const) and divisor.value.bit_count() == 1:
            unit = min(unit, divisor.value)
        if (
            spread.within(0, ir.INT32.limits[1])
            and unit <= divisor.range.high
            and context.assume_multiple(corner, unit)
            and context.assume_multiple(divisor, unit)
            and context.assume(divisor > 0)
            and arithmetic.within(coarse, 0)
        ):
            within = arithmetic.expr(fine, top.dtype) // unit if spread.high >= unit else 0
            shared[quotient] = simplify(quotient.with_args((corner, divisor)) + within)
    return replace(tile, body=ir.substitute_in(tile.body, shared)) if shared else tile
