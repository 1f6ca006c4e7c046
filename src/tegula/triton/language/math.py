"""Elementwise mathematics. On float32 it uses the GPU's fast approximations where Triton does."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from math import e as _e
from math import log2 as _log2
from typing import Any

from tegula import ir
from tegula.ir import maths
from tegula.triton.frontend import tile, types
from tegula.triton.frontend.arithmetic import as_arguments, convert, promoted, quotient
from tegula.triton.frontend.tile import from_expr, method, tensor, to_tensor
from tegula.triton.frontend.trace import current
from tegula.triton.language.basics import maximum, minimum

__all__ = [
    "abs", "ceil", "cos", "div_rn", "erf", "exp", "exp2", "fdiv", "floor", "fma", "log", "log2", "rsqrt", "sin",
    "sqrt", "sqrt_rn", "umulhi",
]  # fmt: skip


def on_floats(name: str, compute: Callable[..., ir.Expr], *operands: Any, widens: bool = True) -> tensor:
    """Apply a function of float expressions of one type. If it `widens`, that is float32 at least until the result."""
    values = [to_tensor(operand) for operand in operands]
    if not any(value.dtype.is_floating() for value in values):
        raise TypeError(f"{name} takes floats, not {', '.join(str(value.dtype) for value in values)}")
    kind = reduce(lambda a, b: promoted(a, b)[0], sorted(values, key=lambda v: not v.dtype.is_floating())).dtype
    wide = types.float32 if widens and not kind.is_fp64() else kind
    values = tile.broadcast_all(*(convert(operand, wide) for operand in operands))
    result = from_expr(compute(*(value.expr for value in values)), values[0].shape)
    return convert(result, kind) if result.dtype == wide else result


def _unary(name: str, doc: str, compute: Callable[[ir.Expr], ir.Expr] | None = None) -> Callable[[Any], tensor]:
    def function(x: Any) -> tensor:
        return on_floats(name, compute or maths.OF_FLOATS[name].build, x)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return method(function)


def _approximate(name: str, x: ir.Expr) -> ir.Expr:
    return maths.fast(name, x) if current().flushes else maths.OF_FLOATS[name].build(x)


def _exp(x: ir.Expr) -> ir.Expr:
    return _approximate("exp2", x * _log2(_e)) if x.dtype is ir.FLOAT32 else ir.apply("exp", x)


exp = _unary("exp", "e to a power.", _exp)
exp2 = _unary("exp2", "2 to a power.", partial(_approximate, "exp2"))
log = _unary("log", "The natural logarithm.")
log2 = _unary("log2", "The logarithm to base 2.")
sin = _unary("sin", "The sine.")
cos = _unary("cos", "The cosine.")
sqrt = _unary("sqrt", "The square root, approximately.", partial(_approximate, "sqrt"))
sqrt_rn = _unary("sqrt_rn", "The square root, correctly rounded.")
rsqrt = _unary("rsqrt", "The reciprocal of the square root.", partial(_approximate, "rsqrt"))
erf = _unary("erf", "The error function.")
floor = _unary("floor", "Round down.")
ceil = _unary("ceil", "Round up.")


@method
def abs(x: Any) -> tensor:
    """The absolute value."""
    value = to_tensor(x)
    tile.require_numbers("abs", value)
    if value.dtype.is_fp8e4b15():
        return value.like(value.expr & 0x7F)
    return value if value.dtype.is_int_unsigned() else value.like(ir.apply("abs", value.expr))


def fdiv(x: Any, y: Any, ieee_rounding: bool = False, approx: bool = False) -> tensor:
    """Float division: as fast as `/`, or correctly rounded. `approx` allows a rougher quotient, and gives `/`'s."""
    if ieee_rounding and approx:
        raise ValueError("approx and ieee_rounding cannot both be True")
    if current().dialect.weak_arguments:
        x, y = promoted(x, y, dividing=True)
    return div_rn(x, y) if ieee_rounding else on_floats("fdiv", quotient, x, y)


def div_rn(x: Any, y: Any) -> tensor:
    """Float division, correctly rounded."""
    return on_floats("div_rn", maths.OF_FLOATS["div_rn"].build, *as_arguments(x, y))


def fma(x: Any, y: Any, z: Any) -> tensor:
    """`x * y + z`, rounded once."""
    x, y, z = as_arguments(x, y, z)
    is_half = {operand.dtype for operand in (x, y, z)} in ({types.float16}, {types.bfloat16})
    return on_floats("fma", maths.OF_FLOATS["fma"].build, x, y, z, widens=not is_half)


def umulhi(x: Any, y: Any) -> tensor:
    """The upper half of the product of two 32-bit or 64-bit integers, read as unsigned."""
    a, b = promoted(*as_arguments(x, y))
    if not a.dtype.is_int() or a.dtype.int_bitwidth < 32:
        raise TypeError(f"umulhi takes 32-bit or 64-bit integers, not {a.dtype}")
    unsigned = ir.integer_type(a.dtype.int_bitwidth, signed=False)
    return a.like(ir.cast(ir.apply("mulhi", ir.cast(a.expr, unsigned), ir.cast(b.expr, unsigned)), a.expr.dtype))


def __getattr__(name: str) -> Any:
    """Triton 2.x kept `max`, `min` and all of libdevice here."""
    from tegula.triton.language.extra import libdevice

    if name in libdevice.__all__:
        return getattr(libdevice, name)
    if name in ("max", "min"):
        return maximum if name == "max" else minimum
    raise AttributeError(f"triton.language.math has no attribute {name!r}")
