"""TVM's expressions, as the values of the language. Its statements, but for calls, are refused by name."""

import sys
from typing import Any

from tegula import ir
from tegula.tilelang import refusals
from tegula.tilelang.frontend import vectors
from tegula.tilelang.frontend.buffers import Buffer, BufferLoad, BufferRegion
from tegula.tilelang.frontend.dtypes import DataType
from tegula.tilelang.frontend.functions import PrimFunc
from tegula.tilelang.frontend.values import FloatImm, IntImm, PrimExpr, Var, expr_of, size_symbol, wrap
from tegula.tilelang.language.builtin import call_extern, call_pure_extern
from tegula.tilelang.language.instructions import Op, call_intrin
from tegula.tilelang.language.math_intrinsics import FUNCTIONS
from tegula.tilelang.language.rounding import Cast, cast
from tegula.tilelang.tvm import stmt_functor
from tegula.tilelang.tvm.stmt_functor import Call, Evaluate, StringImm

__all__ = [
    "Buffer", "BufferLoad", "BufferRegion", "Call", "Cast", "Evaluate", "FloatImm", "IntImm", "Let", "Op",
    "PrimExpr", "PrimFunc", "SizeVar", "StringImm", "Var", "call_extern", "call_intrin", "call_pure_extern",
    "cast", "const", "convert", "stmt_functor",
]  # fmt: skip

SizeVar = size_symbol


def const(value: Any, dtype: Any = None) -> Any:
    """A constant, of `dtype` or of the usual type for its value."""
    return wrap(expr_of(value)) if dtype is None else vectors.convert(value, DataType(dtype))


convert = const


def Let(var: Var, value: Any, body: Any) -> PrimExpr:
    """An expression with a value in place of a variable."""
    return wrap(ir.substitute(expr_of(body), {var.expr: expr_of(value, var.expr.dtype)}))


__path__: list[str] = []
"""It has submodules in TVM; see `paths`."""


def __getattr__(name: str) -> Any:
    if name == "op":
        return sys.modules[__name__]
    if name in FUNCTIONS:
        return FUNCTIONS[name]
    if name in ("decl_buffer", "analysis", "transform"):
        return refusals.Refused(f"tvm.tirx.{name}", *refusals.INTERNAL)
    return refusals.internal("tvm.tirx", name)
