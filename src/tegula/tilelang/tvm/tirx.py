"""TVM's expressions, as the values of the language. Its statements and their visitors are refused by name."""

from typing import Any

from tegula.tilelang import refusals
from tegula.tilelang.frontend import vectors
from tegula.tilelang.frontend.buffers import Buffer, BufferLoad, BufferRegion
from tegula.tilelang.frontend.dtypes import DataType
from tegula.tilelang.frontend.functions import PrimFunc
from tegula.tilelang.frontend.values import FloatImm, IntImm, PrimExpr, Var, expr_of, size_symbol, wrap
from tegula.tilelang.language.builtin import call_extern, call_pure_extern
from tegula.tilelang.language.math_intrinsics import FUNCTIONS
from tegula.tilelang.language.rounding import Cast, cast

__all__ = [
    "Buffer", "BufferLoad", "BufferRegion", "Cast", "FloatImm", "IntImm", "PrimExpr", "PrimFunc", "SizeVar", "Var",
    "call_extern", "call_pure_extern", "cast", "const", "convert",
]  # fmt: skip

SizeVar = size_symbol


def const(value: Any, dtype: Any = None) -> Any:
    """A constant, of `dtype` or of the usual type for its value."""
    return wrap(expr_of(value)) if dtype is None else vectors.convert(value, DataType(dtype))


convert = const

__path__: list[str] = []
"""It has submodules in TVM; see `paths`."""


def __getattr__(name: str) -> Any:
    if name in FUNCTIONS:
        return FUNCTIONS[name]
    if name in ("stmt_functor", "decl_buffer", "call_intrin", "analysis", "transform"):
        return refusals.Refused(f"tvm.tirx.{name}", *refusals.INTERNAL)
    return refusals.internal("tvm.tirx", name)
