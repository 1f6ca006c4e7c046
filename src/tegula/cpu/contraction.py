"""Fusing multiplications with additions. The C compiler is left no such choice, so its effort changes no result."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from tegula import ir


def contract(kernel: ir.Kernel) -> ir.Kernel:
    """A product that its statement uses only once, in a sum or a difference, is not rounded."""
    return replace(kernel, body=ir.transform(kernel.body, _contracted))


def _contracted(stmt: ir.Stmt) -> ir.Stmt:
    roots = ir.expressions(stmt)
    nodes = list(ir.nodes(*roots))
    if not any(map(_is_product, nodes)):
        return stmt
    uses = Counter([*roots, *(arg for node in nodes for arg in node.args)])
    done: dict[ir.Expr, ir.Expr] = {}
    for node in nodes:
        args = tuple(done[arg] for arg in node.args)
        fusable = [_is_product(arg) and uses[arg] == 1 for arg in node.args]
        if isinstance(node, ir.Apply) and node.op in ("add", "sub") and any(fusable):
            side = fusable.index(True)
            (a, b), other = args[side].args, args[1 - side]
            if node.op == "sub":
                a, other = (-a, other) if side else (a, -other)
            done[node] = ir.apply("fma", a, b, other)
        else:
            done[node] = node.with_args(args)
    return ir.map_operands(stmt, lambda operand: done.get(operand, operand))


def _is_product(node: ir.Expr) -> bool:
    return isinstance(node, ir.Apply) and node.op == "mul" and node.dtype in (ir.FLOAT32, ir.FLOAT64)
