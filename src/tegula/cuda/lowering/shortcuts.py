"""A short way through a tile of `tanh`, for threads whose arguments are all small, as under a soft cap.

`tanh` is a polynomial near zero, and elsewhere takes an exponential and a reciprocal. Without a branch a thread works
out both for each element. Here it looks at its elements first. Both ways give the same bits, within 2 ulp of the truth.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import reduce
from math import e, log2

from tegula import ir
from tegula.cuda.lowering.nest import Nest

_SMALL = 0.6
_COEFFICIENTS = (0.0156124728, -0.0522117093, 0.133131146, -0.333325982)
"""Of x^9, x^7, x^5 and x^3, with the least greatest relative error up to `_SMALL`."""
_LEAST_TRIPS = 16


def ways_through(nest: Nest, body: ir.Block) -> Iterator[ir.Block]:
    """The bodies to lower for a loop. Each is given while the builder is in the branch that it belongs in."""
    if not (arguments := _arguments(nest, body)):
        yield body
        return
    b = nest.frame.b
    greatest = b.allocate("greatest", ir.FLOAT32)
    b.store(greatest.at(), 0.0)
    nest.emit([ir.Store(greatest.at(), ir.maximum(greatest[()], ir.apply("abs", x)), loc=b.loc) for x in arguments])
    with b.if_(greatest[()] < _SMALL):
        yield _with_tanh(body, _near_zero)
    with b.else_():
        yield _with_tanh(body, _anywhere)


def _is_tanh(node: ir.Expr) -> bool:
    return isinstance(node, ir.Apply) and node.op == "tanh" and node.dtype is ir.FLOAT32


def _arguments(nest: Nest, body: ir.Block) -> list[ir.Expr]:
    """Those of the loop's `tanh`, if it only computes on registers and they can be worked out before it."""
    in_registers = all(buffer.scope is ir.Scope.FRAGMENT for buffer in ir.effects(*body).touches)
    if not in_registers or nest.layout.register_count < _LEAST_TRIPS or nest.layout.padded_shape != nest.layout.shape:
        return []
    names: dict[ir.Var, ir.Expr] = {}
    found: list[ir.Expr] = []
    for place, stmt in enumerate(body):
        if not isinstance(stmt, ir.Let | ir.Store):
            return []
        own = [ir.substitute(node.args[0], names) for node in ir.nodes(stmt.value) if _is_tanh(node)]
        if (own and ir.effects(*body[:place]).writes) or any(map(_is_tanh, ir.nodes(*own))):
            return []
        found += own
        if isinstance(stmt, ir.Let):
            names[stmt.var] = ir.substitute(stmt.value, names)
    return found


def _with_tanh(body: ir.Block, formula: Callable[[ir.Expr], ir.Expr]) -> ir.Block:
    """Each is worked out before its statement. Under a mask, the C compiler would give every element a branch."""
    b = ir.Builder(body[0].loc)

    def rule(node: ir.Expr) -> ir.Expr:
        return b.let("tanh", formula(node.args[0])) if _is_tanh(node) else node

    for stmt in body:
        b.emit(ir.map_operands(stmt, lambda expr: ir.rewrite(expr, rule)))
    return b.finish()


def _near_zero(x: ir.Expr) -> ir.Expr:
    square = ir.apply("mul_rn", x, x)
    terms: list[ir.Expr] = [ir.Const(coefficient, ir.FLOAT32) for coefficient in (*_COEFFICIENTS, 0.0)]
    return ir.apply("fma", reduce(lambda total, term: ir.apply("fma", total, square, term), terms), x, x)


def _anywhere(x: ir.Expr) -> ir.Expr:
    size = ir.apply("abs", x)
    share = ir.apply("fast_rcp", ir.apply("fast_exp2", size * (2 * log2(e))) + 1.0)
    return ir.select(size >= _SMALL, ir.apply("copysign", ir.apply("fma", share, -2.0, 1.0), x), _near_zero(x))
