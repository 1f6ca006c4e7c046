"""NVIDIA's mathematical library, by its own names, on every target.

Only what rounds up, down or toward zero is PTX, and needs a GPU.
"""

from __future__ import annotations

import math as _math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from tegula import ir
from tegula.errors import CompileError
from tegula.triton.frontend import types
from tegula.triton.frontend.arithmetic import convert, promoted, reinterpreted
from tegula.triton.frontend.tile import broadcast_all, from_expr, tensor, to_tensor
from tegula.triton.language import math
from tegula.triton.language.elementwise import inline_asm_elementwise

_f = ir.apply


def _fast(op: str, x: ir.Expr) -> ir.Expr:
    return _f(f"fast_{op}" if x.dtype is ir.FLOAT32 else op, x)


def _inverse(x: ir.Expr) -> ir.Expr:
    return _f("div", 1.0, x)


def _norm(*sides: ir.Expr) -> ir.Expr:
    return reduce(partial(_f, "hypot"), sides)


def _sinpi(x: ir.Expr, quarter_turns: int = 0) -> ir.Expr:
    """Reduce exactly to the nearest multiple of one half, so that the zeros are exact."""
    halves = _f("rint", _f("fmod", x, 2.0) * 2.0)
    angle, quadrant = (_f("fmod", x, 2.0) - halves * 0.5) * _math.pi, ir.cast(halves, ir.INT32) + quarter_turns
    value = ir.select(ir.equal(quadrant & 1, 0), _f("sin", angle), _f("cos", angle))
    return ir.select(ir.equal(quadrant & 2, 0), value, 0.0 - value)


def _in_float64(compute: Callable[..., ir.Expr]) -> Callable[..., ir.Expr]:
    return lambda *args: ir.cast(compute(*(ir.cast(arg, ir.FLOAT64) for arg in args)), args[0].dtype)


def _ilogb(x: ir.Expr) -> ir.Expr:
    return ir.select(_f("isnan", x), ir.INT32.limits[0], ir.cast(_f("logb", x), ir.INT32))


_OPERATORS = (
    "floor ceil trunc round rint sqrt rsqrt cbrt exp exp2 exp10 expm1 log log2 log10 log1p logb erf erfc erfinv lgamma "
    "tgamma sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh j0 j1 y0 y1 pow hypot fmod remainder "
    "copysign nextafter fdim fma isnan isinf signbit add_rn mul_rn"
)
_SYNONYMS = {"nearbyint": "rint", "finitef": "isfinite", "isfinited": "isfinite", "rsqrt_rn": "rsqrt"}
_SYNONYMS |= {"fma_rn": "fma", "div_rn": "div", "sqrt_rn": "sqrt", "fast_dividef": "fast_div"}

_OF_FLOATS: dict[str, Callable[..., ir.Expr]] = {
    **{op: partial(_f, op) for op in _OPERATORS.split()},
    **{name: partial(_f, op) for name, op in _SYNONYMS.items()},
    **{f"fast_{op}f": partial(_fast, op) for op in ("sin", "cos", "log", "log2", "exp", "tanh")},
    "fast_tanf": lambda x: _f("div", _fast("sin", x), _fast("cos", x)),
    "fast_exp10f": lambda x: _fast("exp2", x * _math.log2(10)),
    "fast_log10f": lambda x: _fast("log2", x) * _math.log10(2),
    "fast_powf": lambda x, y: _fast("exp2", y * _fast("log2", x)),
    "sub_rn": lambda x, y: _f("add_rn", x, -y),
    "rcp_rn": _inverse,
    "rcbrt": lambda x: _inverse(_f("cbrt", x)),
    "saturatef": lambda x: ir.minimum(ir.maximum(x, 0.0), 1.0),
    **dict.fromkeys(("norm3d", "norm4d"), _norm),
    **dict.fromkeys(("rhypot", "rnorm3d", "rnorm4d"), lambda *sides: _inverse(_norm(*sides))),
    "sinpi": _sinpi,
    "cospi": partial(_sinpi, quarter_turns=1),
    "normcdf": _in_float64(lambda x: _f("erfc", x * -_math.sqrt(0.5)) * 0.5),
    **dict.fromkeys(("ldexp", "scalbn"), ir.ldexp),
    "llrint": lambda x: ir.cast(_f("rint", x), ir.INT64),
    "llround": lambda x: ir.cast(_f("round", x), ir.INT64),
    "ilogb": _ilogb,
}


def _on_integers(compute: Callable[..., ir.Expr], *operands: Any) -> tensor:
    values = [to_tensor(operand) for operand in operands]
    if not all(value.dtype.is_int() and value.dtype.int_bitwidth >= 32 for value in values):
        raise TypeError(f"this takes 32-bit or 64-bit integers, not {', '.join(str(value.dtype) for value in values)}")
    kind = reduce(lambda a, b: promoted(a, b)[0], values).dtype
    values = broadcast_all(*(convert(value, kind) for value in values))
    return from_expr(compute(*(value.expr for value in values)), values[0].shape)


def _byte_permute(x: ir.Expr, y: ir.Expr, selector: ir.Expr) -> ir.Expr:
    low, high, chosen = (ir.cast(ir.cast(word, ir.UINT32), ir.UINT64) for word in (x, y, selector))
    picked = (((high << 32 | low) >> (chosen >> 4 * place & 7) * 8 & 255) << 8 * place for place in range(4))
    return ir.cast(reduce(lambda a, b: a | b, picked), x.dtype)


_OF_INTEGERS: dict[str, Callable[..., ir.Expr]] = {
    "clz": lambda x: ir.cast(_f("clz", x), ir.INT32),
    "ffs": lambda x: ir.cast(_f("ffs", x), ir.INT32),
    "popc": lambda x: ir.cast(_f("popcount", x), ir.INT32),
    "brev": partial(_f, "brev"),
    "mulhi": partial(_f, "mulhi"),
    "mul24": lambda x, y: (x << 8 >> 8) * (y << 8 >> 8),
    "sad": lambda x, y, z: ir.maximum(x, y) - ir.minimum(x, y) + z,
    "hadd": lambda x, y: (x & y) + ((x ^ y) >> 1),
    "rhadd": lambda x, y: (x | y) - ((x ^ y) >> 1),
    "byte_perm": _byte_permute,
    "hiloint2double": lambda high, low: ir.bitcast(
        ir.cast(high, ir.UINT64) << 32 | ir.cast(ir.cast(low, ir.UINT32), ir.UINT64), ir.FLOAT64
    ),
}

_TYPES = {"float": types.float32, "double": types.float64, "int": types.int32, "uint": types.uint32}
_TYPES |= {"ll": types.int64, "ull": types.uint64}
_ROUNDINGS = {"rn": ("rint", "rn"), "rz": ("trunc", "rz"), "rd": ("floor", "rm"), "ru": ("ceil", "rp")}
"""By libdevice's suffix: the operator that rounds to a whole number in that way, and PTX's name for the mode."""


def _ptx_type(kind: types.dtype) -> tuple[str, str]:
    """A type's suffix in PTX, and the constraint for its registers."""
    wide = kind.primitive_bitwidth == 64
    letter = "f" if kind.is_floating() else "s" if kind.is_int_signed() else "u"
    return f"{letter}{kind.primitive_bitwidth}", ("fd" if kind.is_floating() else "rl")[wide]


def _ptx(instruction: str, result: types.dtype, values: list[tensor]) -> Any:
    operands = ", ".join(f"${number}" for number in range(len(values) + 1))
    constraints = "=" + ",".join(_ptx_type(kind)[1] for kind in (result, *(value.dtype for value in values)))
    return inline_asm_elementwise(f"{instruction} {operands};", constraints, values, result, is_pure=True, pack=1)


def _conversion(source: types.dtype, result: types.dtype, rounding: str, x: Any) -> Any:
    value, (op, mode) = convert(x, source), _ROUNDINGS[rounding]
    if result.is_int() or rounding == "rn":
        return convert(value.like(_f(op, value.expr)) if result.is_int() else value, result)
    return _ptx(f"cvt.{mode}.{_ptx_type(result)[0]}.{_ptx_type(source)[0]}", result, [value])


def _directed(instruction: str, rounding: str, *operands: Any) -> Any:
    kind = types.float64 if any(to_tensor(operand).dtype.is_fp64() for operand in operands) else types.float32
    values = [convert(operand, kind) for operand in operands]
    return _ptx(f"{instruction}.{_ROUNDINGS[rounding][1]}.{_ptx_type(kind)[0]}", kind, values)


def _reinterpretation(source: types.dtype, result: types.dtype, x: Any) -> tensor:
    return reinterpreted(convert(x, source), result)


def _word(shift: int, x: Any) -> tensor:
    return convert(_reinterpretation(types.float64, types.int64, x) >> shift, types.int32)


def _refusal(name: str, *operands: Any) -> tensor:
    raise CompileError(f"libdevice.{name} is not supported")


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": math.abs,
    **{name: partial(math.on_floats, name, compute) for name, compute in _OF_FLOATS.items()},
    **{name: partial(_on_integers, compute) for name, compute in _OF_INTEGERS.items()},
    **{
        f"{source}2{result}_{rounding}": partial(_conversion, _TYPES[source], _TYPES[result], rounding)
        for source in _TYPES
        for result in _TYPES
        for rounding in _ROUNDINGS
        if _TYPES[source].is_int() != _TYPES[result].is_int() or (source, result) == ("double", "float")
    },
    **{
        f"{instruction}_{rounding}": partial(_directed, instruction, rounding)
        for instruction in ("add", "sub", "mul", "div", "fma", "rcp", "sqrt")
        for rounding in ("rz", "rd", "ru")
    },
    **{
        f"{source}_as_{result}".replace("ll", "longlong"): partial(_reinterpretation, _TYPES[source], _TYPES[result])
        for pair in (("int", "float"), ("uint", "float"), ("ll", "double"))
        for source, result in (pair, pair[::-1])
    },
    "double2loint": partial(_word, 0),
    "double2hiint": partial(_word, 32),
    **{
        name: partial(_refusal, name)
        for name in ("jn", "yn", "cyl_bessel_i0", "cyl_bessel_i1", "erfcx", "erfcinv", "normcdfinv", "rcp64h")
    },
}
__all__ = list(_FUNCTIONS)


def __getattr__(name: str) -> Callable[..., Any]:
    if name not in _FUNCTIONS:
        raise AttributeError(f"libdevice has no function {name!r}")
    return _FUNCTIONS[name]
