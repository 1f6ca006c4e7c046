"""Divide a tile of integers by one run-time value with a multiplication, as compilers do for a constant.

With `m = (2^32 - 1) // d`, the upper half of `n * m` is the quotient of any unsigned `n`, or one less. That takes a
third of a division's instructions. It serves 64-bit operands too, where they fit 32 bits as they usually do.
"""

from __future__ import annotations

from dataclasses import replace
from math import prod

from tegula import ir
from tegula.passes.hoist import is_division

_LEAST_DIVISIONS = 4


def divide_by_reciprocals(kernel: ir.Kernel) -> ir.Kernel:
    """For thread-level code, once the divisions that a loop does not change have left it."""
    return replace(kernel, body=_in_block(kernel.body))


def _in_block(block: ir.Block) -> ir.Block:
    b = ir.Builder()
    for stmt in block:
        if isinstance(stmt, ir.For | ir.While):
            b.loc = stmt.loc
            stmt = _with_reciprocals(stmt, b)
        b.emit(ir.map_blocks(stmt, _in_block))
    return b.finish()


def _with_reciprocals(loop: ir.Stmt, b: ir.Builder) -> ir.Stmt:
    """For the divisors that the loop does not change. Their reciprocals go to the builder."""
    inside = list(ir.walk((loop,)))
    changing = {var for stmt in inside for var in ir.bound_by(stmt)}
    unrolled = {stmt.var for stmt in inside if isinstance(stmt, ir.For) and stmt.unroll}

    def suits(node: ir.Expr) -> bool:
        if not is_division(node) or node.dtype.bits < 32:
            return False
        dividend, divisor = node.args
        copies = prod(var.range.high - var.range.low + 1 for var in dividend.vars & unrolled)
        return copies >= _LEAST_DIVISIONS and not divisor.reads_memory and divisor.vars.isdisjoint(changing)

    found = [node for node in ir.nodes(*(e for stmt in inside for e in ir.expressions(stmt))) if suits(node)]
    sizes = dict.fromkeys(_magnitude(node.args[1]) for node in found)
    reciprocals = {size: b.let("reciprocal", ir.Const(size.dtype.limits[1], size.dtype) // size) for size in sizes}

    def rule(node: ir.Expr) -> ir.Expr:
        reciprocal = reciprocals.get(_magnitude(node.args[1])) if suits(node) else None
        return node if reciprocal is None else by_reciprocal(node, reciprocal)

    return ir.map_exprs((loop,), lambda expr: ir.rewrite(expr, rule))[0] if found else loop


def _magnitude(value: ir.Expr) -> ir.Expr:
    """Of a 64-bit value, its lower half."""
    unsigned = ir.cast(value, ir.UINT32)
    return unsigned if value.range.low >= 0 or value.dtype.bits > 32 else ir.select(value < 0, 0 - unsigned, unsigned)


def by_reciprocal(division: ir.Expr, reciprocal: ir.Expr) -> ir.Expr:
    """A quotient or a remainder, given the greatest unsigned number over the divisor's magnitude."""
    assert isinstance(division, ir.Apply)
    (dividend, divisor), (top, bottom) = division.args, map(_magnitude, division.args)
    if division.dtype.bits > 32:
        fits = ir.equal(ir.cast(dividend | divisor, ir.UINT64) >> 32, 0)
        narrow = by_reciprocal(ir.Apply(division.op, (top, bottom), ir.UINT32), reciprocal)
        return ir.select(fits, ir.cast(narrow, division.dtype), division)
    guess = ir.apply("mulhi", top, reciprocal)
    size = guess + ir.cast(top - guess * bottom >= bottom, guess.dtype)
    if dividend.range.low < 0 or divisor.range.low < 0:
        away = size + ir.cast(size * bottom < top, size.dtype) if division.op.startswith("floor") else size
        size = ir.select((dividend ^ divisor) < 0, 0 - away, size)
    quotient = ir.cast(size, division.dtype)
    return quotient if division.op.endswith("div") else dividend - quotient * divisor
