"""Casts and arithmetic that round in a chosen direction.

The IR rounds to nearest, and casts toward zero. The other directions start from such a result, find exactly on which
side of the true value it lies, and step to its neighbour if that is the wrong one.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from tegula import ir
from tegula.tilelang.frontend import vectors
from tegula.tilelang.frontend.dtypes import DataType
from tegula.tilelang.frontend.mistakes import KernelError
from tegula.tilelang.frontend.values import PrimExpr, as_float, expr_of, promoted, wrap
from tegula.tilelang.frontend.vectors import lanewise

__all__ = [
    "Cast", "cast", "ieee_add", "ieee_fdiv", "ieee_fmaf", "ieee_frcp", "ieee_frsqrt", "ieee_fsqrt", "ieee_mul",
    "ieee_sub",
]  # fmt: skip

_TO_WHOLE = {"rn": "rint", "rz": "trunc", "rp": "ceil", "rm": "floor"}


def _wide(value: ir.Expr) -> ir.Expr:
    return ir.cast(value, ir.FLOAT64)


def _rounded_cast(value: ir.Expr, dtype: ir.DType, mode: str) -> ir.Expr:
    if not dtype.is_float:
        return ir.cast(ir.apply(_TO_WHOLE[mode], value) if value.dtype.is_float else value, dtype)
    if mode == "rn":
        return ir.cast(value, dtype)
    if not value.dtype.is_float and value.dtype.bits == 64:
        raise KernelError(f"T.cast of {value.dtype} only rounds to nearest", "cast it to a 32-bit integer first")
    exact = value if value.dtype.is_float and value.dtype.bits >= 32 else _wide(value)
    inward = ir.Apply("cast_rz", (exact,), dtype)
    if mode == "rz":
        return inward
    back, largest = ir.cast(inward, exact.dtype), ir.cast(ir.Const(math.inf, dtype), exact.dtype)
    short = (back < exact if mode == "rp" else exact < back) & (ir.apply("abs", back) < largest)
    outward = ir.bitcast(ir.bitcast(inward, ir.integer_type(dtype.bits, signed=False)) + 1, dtype)
    return ir.select(short, outward, inward)


def cast(value: Any, dtype: Any, round: str = "", sat: bool = True, rbits: Any = None) -> Any:
    """A value converted to another type: a float to the nearest float, or toward zero to an integer.

    `round` chooses otherwise: "rn" to nearest, "rz" toward zero, "rp" up and "rm" down.
    """
    kind = DataType(dtype)
    if round == "rs" or rbits is not None:
        raise KernelError("stochastic rounding is a Blackwell feature, which Tegula does not compile for")
    if round and round not in _TO_WHOLE:
        raise KernelError(f"{round!r} is not a rounding mode of T.cast", f"use one of {', '.join(_TO_WHOLE)}")
    if not sat and kind.element.is_float and kind.bits <= 8:
        raise KernelError(f"a cast to {kind} always saturates", "drop sat=False")
    if round:
        value = lanewise(lambda lane: wrap(_rounded_cast(expr_of(lane), kind.element, round)))(value)
    return vectors.convert(value, kind)


def Cast(dtype: Any, value: Any) -> Any:
    """`cast`, with the type first."""
    return cast(value, dtype)


def _sum(*terms: ir.Expr) -> ir.Expr:
    return functools.reduce(lambda a, b: ir.apply("add_rn", a, b), terms)


def _shortfall(op: str, operands: list[ir.Expr], result: ir.Expr) -> ir.Expr:
    """A number with the sign of the true value less `result`. Products of float32 are exact in float64."""
    (a, *rest), near = map(_wide, operands), _wide(result)
    match op:
        case "mul_rn":
            return a * rest[0] - near
        case "div":
            return (a - near * rest[0]) * rest[0]
        case "sqrt":
            return a - near * near
    a, b = a * rest[0] if op == "fma" else a, rest[-1]
    total = _sum(a, b)
    from_b = _sum(total, -a)
    lost = _sum(_sum(a, -_sum(total, -from_b)), _sum(b, -from_b))
    return _sum(total, -near, lost)


def _nearest(op: str, operands: list[ir.Expr]) -> ir.Expr:
    """An unfused product with one marks a result that fast math must leave exact."""
    result = ir.apply(op, *operands)
    return ir.apply("mul_rn", result, 1.0) if f"fast_{op}" in ir.OPERATORS else result


def _directed(op: str, operands: list[ir.Expr], mode: str) -> ir.Expr:
    if mode == "rd" and op in ("add_rn", "fma"):  # so that a sum which cancels exactly is -0
        first, *middle, last = operands
        return -_directed(op, [-first, *middle, -last], "ru")
    result = _nearest(op, operands)
    short = _shortfall(op, operands, result)
    up = ir.select(short > 0, ir.apply("nextafter", result, math.inf), result)
    down = ir.select(short < 0, ir.apply("nextafter", result, -math.inf), result)
    return up if mode == "ru" else down if mode == "rd" else ir.select(ir.apply("signbit", result), up, down)


def _ieee(name: str, op: str, prepare: Callable[..., list[ir.Expr]] = lambda *args: list(args)) -> Callable[..., Any]:
    @lanewise
    def function(*args: Any, rounding_mode: str = "rn") -> PrimExpr:
        if isinstance(args[-1], str):
            args, rounding_mode = args[:-1], args[-1]
        if rounding_mode not in ("rn", "rz", "ru", "rd"):
            raise KernelError(f"{rounding_mode!r} is not a rounding mode of T.{name}", "use one of rn, rz, ru, rd")
        operands = prepare(*map(as_float, promoted(*args)))
        if rounding_mode == "rn":
            return wrap(_nearest(op, operands))
        if operands[0].dtype is not ir.FLOAT32:
            raise KernelError(f"T.{name} of {operands[0].dtype} only rounds to nearest", "use float32")
        return wrap(_directed(op, operands, rounding_mode))

    function.__name__ = function.__qualname__ = name
    function.__doc__ = 'The correctly rounded operation, never fused: "rn" to nearest, "rz", "ru" up or "rd" down.'
    return function


ieee_add = _ieee("ieee_add", "add_rn")
ieee_sub = _ieee("ieee_sub", "add_rn", lambda a, b: [a, -b])
ieee_mul = _ieee("ieee_mul", "mul_rn")
ieee_fmaf = _ieee("ieee_fmaf", "fma")
ieee_fdiv = _ieee("ieee_fdiv", "div")
ieee_frcp = _ieee("ieee_frcp", "div", lambda a: [ir.Const(1.0, a.dtype), a])
ieee_fsqrt = _ieee("ieee_fsqrt", "sqrt")


@lanewise
def ieee_frsqrt(x: Any) -> PrimExpr:
    """`1 / sqrt(x)`, worked out in float64."""
    value = as_float(expr_of(x))
    return wrap(ir.cast(ir.apply("div", 1.0, ir.apply("sqrt", _wide(value))), value.dtype))
