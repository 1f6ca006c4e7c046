"""What a GPU's `.ftz` instructions do, spelled out for the targets that have none."""

from __future__ import annotations

from dataclasses import replace

from tegula import ir

_LEAST_NORMAL = 2.0**-126
_KEEP_THE_BITS = frozenset({"select", "bitcast", "copysign", "signbit"})


def _flushed(value: ir.Expr) -> ir.Expr:
    if value.dtype is not ir.FLOAT32:
        return value
    zero = ir.apply("copysign", ir.Const(0.0, ir.FLOAT32), value)
    return ir.select(ir.apply("abs", value) < _LEAST_NORMAL, zero, value)


def _rule(node: ir.Expr) -> ir.Expr:
    if isinstance(node, ir.Apply) and node.op not in _KEEP_THE_BITS:
        return _flushed(node.with_args(tuple(map(_flushed, node.args))))
    return node


def flush_subnormals(kernel: ir.Kernel) -> ir.Kernel:
    """Put zero in place of each subnormal operand and result of float32 arithmetic."""
    return replace(kernel, body=ir.map_exprs(kernel.body, lambda expr: ir.rewrite(expr, _rule)))
